"""`calibrate --improve`, and the size of the sheet that `--sample` writes."""

import csv
import io
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import promptvet
from support import arguments_of, form, journal_text, kinds, shown, tickets

RULE = "Fail any answer that makes a promise."
RUBRIC = {"type": "llm-rubric", "value": "Is good."}
WORDS = [
    "apple",
    "river",
    "stone",
    "cloud",
    "tiger",
    "lemon",
    "piano",
    "window",
    "garden",
    "rocket",
    "candle",
    "forest",
]


def labelled(count=40, **columns):
    """Two answers to each question. The one with a promise fails."""
    rows = []
    for n, words in zip(range(count), itertools.combinations(WORDS, 3), strict=False):
        output = f"{' '.join(words)} {n} {'we guarantee it' if n % 2 else 'we will look'}"
        row = {"input": f"question {n // 2}", "output": output, "label": "不通过" if n % 2 else "通过"}
        rows.append(row | {"备注": f"note-{n}-end"} | columns)
    return rows


def models(request, rule=RULE):
    if request["model"] == "writer":
        return f"<findings>Promises fail.</findings><rule>{rule}</rule>"
    if request["model"] != "judge":
        return request.label if "MAGIC" in request.prompt else "unsure"
    is_caught = RULE in shown(request["messages"], "rubric") and "guarantee" in shown(request["messages"], "output")
    return form(verdict="fail" if is_caught else "pass")


@pytest.fixture
def project(project):
    aliases = {name: project.model(name) for name in ("main", "writer")}
    aliases["judge"] = project.model("judge", params={"temperature": 0.25})
    project.configure(models=aliases, judge="judge", proposer="writer", metrics={"good": RUBRIC})
    project.server.script = models
    project.write("labels.jsonl", labelled())
    return project


def calibrate(project, *options, labels="labels.jsonl"):
    return project.run("calibrate", "experiment.yaml", "--labels", labels, *options)


def improve():
    return promptvet.calibrate("experiment.yaml", labels="labels.jsonl", improve=True)


def sent_to(project, model):
    return [json.dumps(request, ensure_ascii=False) for request in project.server.requests if request["model"] == model]


def train_rows(project):
    """The numbers of the rows that were judged before the proposer was first asked."""
    judged = json.dumps(list(itertools.takewhile(lambda sent: sent["model"] != "writer", project.server.requests)))
    return {n for n, row in enumerate(labelled()) if row["output"] in judged}


@pytest.mark.slow
@pytest.mark.parametrize(
    "metric",
    [
        RUBRIC,
        {"type": "llm-rubric", "value": "file://rubric.md", "of": "data.reply"},
        {"type": "llm-rubric", "rubric": "tone"},
        {"type": "llm-rubric", "rubric": "tone", "value": "Is good."},
        {
            "type": "llm-rubric",
            "value": "Agrees with {{expected}} for {{tier}}.",
            "examples": [{"output": "Go away.", "verdict": "fail"}],
        },
    ],
)
def test_the_printed_command_ships_the_rubric_that_was_tested(project, metric):
    project.write("rubric.md", "Is good.\n")
    project.write("train.jsonl", tickets(range(40), tier=str))
    project.write("holdout.jsonl", tickets(range(100, 140), tier=str))
    project.write("labels.jsonl", labelled(expected="a refund", tier="gold", context="Refunds take a week."))
    project.configure(metrics={"good": metric})
    calibrate(project, "--probe", 0)
    by_old_metric = set(sent_to(project, "judge"))
    shutil.rmtree(".promptvet")
    project.server.requests.clear()
    files = {path: path.read_bytes() for path in Path().iterdir()}

    ran = calibrate(project, "--improve")
    tested = set(sent_to(project, "judge"))
    assert ran.code == 0, ran.out + ran.err
    assert RULE in ran.out
    assert {request for request in tested if RULE not in request} == by_old_metric
    assert files == {path: path.read_bytes() for path in files}

    exported = project.run(*shlex.split(re.search(r"promptvet (export .*)", ran.out)[1]))
    assert exported.code == 0, exported.err
    assert not Path("promptvet.json").exists()
    shutil.rmtree(".promptvet")
    project.server.requests.clear()
    assert calibrate(project, "--probe", 0).code == 0
    assert set() < set(sent_to(project, "judge")) <= tested


def test_the_proposer_reads_notes_of_train_rows_and_the_judge_reads_none(project):
    result = improve()
    assert (result.verdict, result.before.rows, result.before.agreement, result.after.kappa) == (
        "confirmed",
        20,
        0.5,
        1,
    )
    assert not re.search("note-|通过", "".join(sent_to(project, "judge")))
    read = "".join(sent_to(project, "writer"))
    noted = {int(n) for n in re.findall(r"note-(\d+)-end", read)}
    # The other third of the train rows is blind, and the first rewrite leaves no failure to read there.
    assert (len(noted), len(train_rows(project))) == (14, 20)
    assert noted < train_rows(project)
    assert noted == {n ^ 1 for n in noted} == {n for n, row in enumerate(labelled()) if row["output"] in read}


def test_a_new_rubric_cannot_read_the_label_or_the_note(project):
    project.server.script = lambda request: models(request, rule="Answer {{expected}}, as {{备注}} says.")
    ran = calibrate(project, "--improve", "--json")
    assert (ran.code, ran.json["verdict"], ran.json["rubric"], ran.json["after"]) == (1, "unchanged", None, None)
    assert "note-" not in "".join(sent_to(project, "judge"))


def test_too_few_rows_prove_nothing_and_confirm_is_not_advised(project):
    project.write("labels.jsonl", labelled(10))
    ran = calibrate(project, "--improve")
    assert (ran.code, "promptvet confirm" in ran.out) == (1, False)
    assert project.run(*shlex.split(re.search(r"promptvet (export .*)", ran.out)[1])).code == 0


def test_a_spreadsheet_in_another_encoding_with_an_empty_answer(project):
    rows = [*labelled(30), {"input": "hello", "output": "", "label": "不通过", "备注": ""}]
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(row.values() for row in rows)])
    project.write("labels.csv", text.getvalue().encode("gbk"))
    ran = calibrate(project, "--improve", "--encoding", "gbk", "--lang", "zh", labels="labels.csv")
    assert ran.code == 0, ran.out + ran.err


@pytest.mark.slow
def test_looks_are_counted_and_rows_keep_their_sides_without_the_journal(project):
    first = improve()
    train = train_rows(project)
    project.forget()
    project.write("labels.jsonl", labelled()[::-1])
    project.server.script = lambda request: models(request, rule=f"{RULE} Be strict.")
    assert (first.gain.alpha, improve().gain.alpha) == (0.05, 0.025)
    assert train_rows(project) == train
    assert set() < {int(n) for n in re.findall(r"note-(\d+)", "".join(sent_to(project, "writer")))} < train


@pytest.mark.slow
def test_the_experiment_s_own_cases_and_latest_winner_are_left_alone(project):
    metrics = {"correct": {"type": "equals"}, "good": RUBRIC}
    project.write("cases.jsonl", tickets(range(80)))
    project.configure(cases="cases.jsonl", metrics=metrics)
    project.write("edit.md", "MAGIC")
    winner = promptvet.vet("experiment.yaml", prompts="edit.md")
    lock = Path("experiment.lock").read_text()
    held_out = json.loads(lock)["holdout"]
    rows = [
        row | {"input": case["input"], "metric": "good"}
        for row, case in zip(labelled(80), tickets(range(80)), strict=True)
    ]
    project.write("labels.jsonl", rows)

    result = improve()
    assert result.verdict == "confirmed"
    assert arguments_of(result.warnings, "calibration.held_out_rows") == {"count": len(held_out)}
    seen = journal_text() + "".join(sent_to(project, "writer"))
    assert [row for n, row in enumerate(rows) if f"t{n:03}" in held_out and row["output"] in seen] == []
    assert Path("experiment.lock").read_text() == lock
    assert promptvet.export().run == winner.run
    assert project.run("confirm", result.run, "--cases", "holdout.jsonl").code == 2

    project.write("prompt.md", "Route the ticket.")
    project.write("edit.md", "MAGIC again")
    again = promptvet.vet("experiment.yaml", prompts="edit.md")
    assert (again.winner.holdout.cases, again.gain.alpha) == (len(held_out), 0.025)


@pytest.mark.slow
@pytest.mark.parametrize("has_key", [True, False])
def test_answers_to_sealed_cases_are_left_out(project, monkeypatch, has_key):
    key = project.run("seal", "experiment.yaml", "--json").json["key"]
    if has_key:
        monkeypatch.setenv("PROMPTVET_KEY", key)
    cases = tickets([*range(40), *range(100, 110)])
    rows = [row | {"input": case["input"]} for row, case in zip(labelled(50), cases, strict=True)]
    project.write("labels.jsonl", rows)
    result = improve()
    assert (result.verdict, arguments_of(result.warnings, "calibration.held_out_rows")) == ("confirmed", {"count": 10})
    seen = journal_text() + str(project.server.requests)
    assert [row for row in rows[40:] if row["input"] in seen] == []


@pytest.mark.slow
def test_rows_that_tuned_a_rubric_do_not_calibrate_it(project):
    run = improve().run
    assert calibrate(project, "--json").json["metrics"][0]["rows"] == 40
    report = promptvet.report(run, out="report.md").read_text()
    assert f"promptvet export {run}" in report
    promptvet.export(run)
    result = promptvet.calibrate("experiment.yaml", labels="labels.jsonl")
    assert (result.metrics[0].rows, kinds(result.warnings)[0]) == (20, "calibration.tuning_rows")
    recorded = json.loads(Path("experiment.lock").read_text())["calibrations"].values()
    assert [(record["rows"], bool(record["weakness"])) for record in recorded if record["passed"]] == [(20, True)]

    read = "".join(sent_to(project, "writer"))
    project.write("labels.jsonl", [row for row in labelled() if row["output"] in read])
    assert calibrate(project).code == 2


@pytest.mark.parametrize(
    ("settings", "rows", "kind"),
    [
        ({"judge": ["judge", "main"]}, labelled(), "panel_not_tunable"),
        ({"proposer": "none"}, labelled(), "needs_proposer"),
        ({"metrics": {"good": {"type": "checklist", "value": ["Kind?"]}}}, labelled(), "not_tunable"),
        ({"metrics": {"a": RUBRIC, "b": RUBRIC}}, labelled(metric="a") + labelled(metric="b"), "several_tunable"),
        ({}, labelled(label=4), "not_tunable"),
        ({}, labelled(label="pass"), "too_few_to_tune"),
        ({}, labelled(6), "too_few_to_tune"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_any_call(project, settings, rows, kind):
    project.configure(**settings)
    project.write("labels.jsonl", rows)
    with pytest.raises(promptvet.InputError) as raised:
        improve()
    assert (kinds(raised.value.args), project.server.requests) == ([f"calibration.{kind}"], [])


def test_a_judge_experiment_takes_the_words_of_a_label_file(project):
    project.write("prompt.md", RULE)
    project.write("cases.jsonl", labelled())
    cases = {"path": "cases.jsonl", "columns": {"expected": "label"}}
    project.configure(agent={"judge": "output"}, model="judge", cases=cases, metrics={"agrees": {"type": "equals"}})
    assert project.eval().json["summary"]["score"] == 1


def sample(project):
    project.write("train.jsonl", tickets(range(20)))
    return promptvet.sample_for_labels("experiment.yaml", size=30, out="sheet.jsonl")


def test_a_sample_asks_too_few_cases_again(project):
    numbers = itertools.count()
    project.server.script = lambda request: models(request) if request["model"] == "judge" else f"reply {next(numbers)}"
    sheet = sample(project)
    rows = [json.loads(line) for line in Path("sheet.jsonl").read_text().splitlines()]
    assert (sheet.rows, len({row["output"] for row in rows}), sheet.warnings) == (30, 30, [])
    assert {row["id"] for row in rows} <= {case["id"] for case in tickets(range(20))}


def test_a_sample_has_answers_that_broke_a_veto_and_says_why_it_is_short(project):
    project.configure(metrics={"good": RUBRIC, "sure": {"type": "not-contains", "value": "unsure", "veto": True}})
    sheet = sample(project)
    assert arguments_of(sheet.warnings, "calibration.short_sheet") == {"rows": 20, "size": 30, "cases": 20}
