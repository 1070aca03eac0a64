"""Outputs give a held-out case's id and scores, and its text only for a veto or with `report --reveal`."""

import json
import re
from pathlib import Path

import pytest

import promptvet
from support import LABELS, Raw, calling, form, tool_call

HELD_OUT = range(100, 112)
VET = ("vet", "experiment.yaml", "--prompt", "variant0.md")
SAVE_ALL = ("eval", "experiment.yaml", "--split", "all", "--save-baseline", "scores.json")


def mark(part, number):
    """A word that occurs in one part of one case, and nowhere else."""
    return f"zq{part}x{number}"


def held_out_marks(text):
    """The marks of held-out cases in a text, as the parts that were found for each case's number."""
    found = {}
    for part, number in re.findall(r"zq([a-z]+)x(\d{3})", text):
        found.setdefault(int(number), set()).add(part)
    return found


def cases(numbers):
    return [
        {
            "id": f"t{n:03}",
            "input": f"ticket number {n} says {mark('input', n)}",
            "expected": mark("answer", n),
            "city": mark("field", n),
            "tier": "gold" if n % 2 else "free",
        }
        for n in numbers
    ]


def script(request):
    """The old prompt is always wrong. The new one is right, but for cases 100 and 101, and only calls a tool on 102."""
    if "<verdict>" in request["messages"][0]["content"]:
        number = re.search(r"ticket number (\d+)", request.question)[1]
        return form(mark("reason", number), verdict="fail" if "zqreply" in request.question else "pass")
    number = request.number
    if "MAGIC" not in request.prompt and number == 102:
        return calling(tool_call("look_up", {"query": mark("call", number)}))
    return mark("answer" if "MAGIC" in request.prompt and number not in (100, 101) else "reply", number)


@pytest.fixture
def marked(project):
    project.write("prompt.md", "Route the ticket from {{city}}.")
    for name, numbers in (("train", range(12)), ("holdout", HELD_OUT), ("fresh", range(200, 206))):
        project.write(f"{name}.jsonl", cases(numbers))
    project.configure(
        metrics={"correct": {"type": "equals"}, "kind": {"type": "llm-rubric", "value": "It is kind."}},
        cases=project.settings["cases"] | {"slices": ["city", "tier", "expected"]},
    )
    project.variants("MAGIC for {{city}}.")
    project.server.script = script
    return project


def printed(project, *arguments):
    ran = project.run(*arguments)
    assert ran.code in (0, 1, 3), ran.err
    return ran.out + ran.err


def report(project, name, *options):
    return printed(project, "report", "--out", name, *options) + Path(name).read_text("utf-8")


def every_view(project):
    """All that the commands print or write about the latest run."""
    views = [printed(project, command, *options) for command in ("show", "runs") for options in ([], ["--json"])]
    return "\n".join([*views, report(project, "r.html"), report(project, "r.md")])


def shown_in_lock():
    lock = Path("experiment.lock")
    shown = json.loads(lock.read_text("utf-8")).get("shown", {}) if lock.exists() else {}
    return sorted(case["id"] for case in shown.values())


@pytest.mark.parametrize("command", [VET, ("optimize", "experiment.yaml"), SAVE_ALL])
def test_no_view_of_a_run_has_a_held_out_cases_text(marked, command):
    text = printed(marked, *command) + every_view(marked)
    assert held_out_marks(text) == {}
    assert "t100" in text and mark("input", 3) in text
    assert shown_in_lock() == []


def test_no_view_of_a_confirm_has_a_fresh_or_an_earlier_cases_text(marked):
    marked.run(*VET)
    text = printed(marked, "confirm", "--cases", "fresh.jsonl") + every_view(marked)
    assert (held_out_marks(text), "t200" in text, "t100" in text) == ({}, True, True)


def test_the_cause_of_an_error_on_a_held_out_case_is_not_shown(marked):
    def rejects_one(request):
        is_rejected = "MAGIC" in request.prompt and "number 105 " in request.question
        return Raw(400, {"error": {"message": mark("error", 105)}}) if is_rejected else script(request)

    marked.server.script = rejects_one
    text = printed(marked, *VET) + every_view(marked)
    assert held_out_marks(text) == {}
    assert re.search('data-id="t105" data-tags="[^"]*flag=error', text)


def test_compare_and_runs_name_the_held_out_cases_that_flipped_and_quote_none(marked):
    marked.configure(metrics={"correct": {"type": "equals"}})
    first = marked.run(*VET, "--json").json["run"]
    marked.write("variant0.md", "MAGIC again for {{city}}.")
    marked.server.script = lambda request: mark("reply", 105) if request.number == 105 else script(request)
    second = marked.run(*VET, "--json").json["run"]

    assert [flip["id"] for flip in marked.run("compare", first, second, "--json").json["broken"]] == ["t105"]
    assert "t105" in printed(marked, "compare", first, second)
    views = [
        printed(marked, *command, *options)
        for command in (["compare", first, second], ["compare", second, first], ["runs"])
        for options in ([], ["--json"])
    ]
    assert held_out_marks("\n".join(views)) == {}


def test_a_slice_that_several_cases_share_keeps_its_name_and_no_figure_is_lost(marked):
    slices = marked.run(*VET, "--json").json["winner"]["holdout"]["slices"]
    assert {name: scores["cases"] for name, scores in slices["tier"].items()} == {"free": 6, "gold": 6}
    assert sorted(scores["score"] for scores in slices["city"].values()) == [0] * 2 + [1] * 10
    assert held_out_marks(json.dumps(slices)) == {}


def test_figures_from_expected_answers_stay_right_while_the_answers_are_hidden(marked):
    labels = {n: LABELS[n % 3] for n in [*range(12), *HELD_OUT]} | {111: mark("answer", 111)}
    for name, numbers in (("train", range(12)), ("holdout", HELD_OUT)):
        marked.write(
            f"{name}.jsonl", [case | {"expected": labels[n]} for n, case in zip(numbers, cases(numbers), strict=True)]
        )
    marked.configure(metrics={"correct": {"type": "equals"}}, objective="macro_f1")
    marked.server.script = lambda request: labels[request.number] if "MAGIC" in request.prompt else "billing"

    result = marked.run(*VET, "--json").json
    before = result["baseline"]["holdout"]
    # Three of twelve answers "billing" are right, so its F1 is 0.4, and that of the three other labels is 0.
    assert before["objective"] == pytest.approx(0.1)
    assert sorted(row["billing"] for row in before["confusion"].values()) == [1, 3, 4, 4]
    assert set(LABELS) < before["confusion"].keys()
    text = every_view(marked)
    assert text.count('data-tags="direction=better split=holdout') == result["gain"]["better"] == 9
    assert held_out_marks(text) == {}
    assert not re.search('split=holdout[^"]*slice=', text)


def test_only_the_case_on_which_the_winner_breaks_a_veto_is_shown(marked):
    # The baseline alone breaks the second veto.
    vetoes = {f"v{n}": {"type": "not-contains", "value": mark("reply", n), "veto": True} for n in (100, 107)}
    marked.configure(metrics=marked.settings["metrics"] | vetoes)
    assert marked.run(*VET, "--json").json["verdict"] == "vetoed"
    assert held_out_marks(every_view(marked)) == {100: {"input", "answer", "field", "reply"}}


@pytest.mark.parametrize("command", [VET, SAVE_ALL])
@pytest.mark.parametrize("name", ["r.html", "r.md"])
def test_reveal_shows_every_held_out_case_records_them_and_says_the_cost(marked, command, name):
    marked.run(*command)
    ran = marked.run("report", "--reveal", "--out", name, "--json")
    found = held_out_marks(Path(name).read_text("utf-8"))
    assert (ran.code, sorted(found)) == (0, list(HELD_OUT))
    assert found[100] >= {"input", "answer", "reply", "reason"}
    assert shown_in_lock() == [f"t{n}" for n in HELD_OUT]
    assert "count as train" in ran.err
    assert held_out_marks(every_view(marked)) == {}


def test_an_eval_and_a_verdict_record_a_revealed_case_alike(marked):
    saving = marked.run(*SAVE_ALL, "--json").json["run"]
    marked.run(*VET)
    promptvet.report(out="r.html", reveal=True)
    recorded = Path("experiment.lock").read_text("utf-8")
    promptvet.report(saving, out="r.html", reveal=True)
    assert (len(shown_in_lock()), Path("experiment.lock").read_text("utf-8")) == (len(HELD_OUT), recorded)


def test_reveal_has_the_held_out_cases_that_simply_pass(marked):
    marked.write("prompt.md", "MAGIC for {{city}}.")
    marked.run(*SAVE_ALL)
    assert "t111" not in report(marked, "r.html")
    assert mark("input", 111) in report(marked, "r.html", "--reveal")


@pytest.mark.parametrize("damage", ["no lock", "bad lock", "no experiment"])
def test_nothing_is_revealed_unless_the_lock_records_it(marked, damage):
    marked.run(*VET)
    if damage == "bad lock":
        marked.write("experiment.lock", "<<<<<<< HEAD")
    else:
        Path("experiment.lock" if damage == "no lock" else "experiment.yaml").unlink()
    ran = marked.run("report", "--reveal", "--out", "r.html")
    assert (ran.code, Path("r.html").exists()) == (2, False)
    assert re.search(r"experiment\.(lock|yaml): ", ran.err)


@pytest.mark.parametrize("name", ["r.pdf", "prompt.md", "prompt.md/r.html", "folder.html"])
def test_no_case_is_spent_on_a_report_that_cannot_be_written(marked, name):
    marked.run(*VET)
    Path("folder.html").mkdir()
    ran = marked.run("report", "--reveal", "--out", name)
    assert (ran.code, name in ran.err, shown_in_lock()) == (2, True, [])


@pytest.mark.mlflow
def test_mlflow_has_held_out_ids_and_scores_and_no_text_even_after_a_reveal(marked):
    promptvet.evaluate("experiment.yaml", split="all", save_baseline="scores.json")
    promptvet.vet("experiment.yaml", prompts="variant0.md")
    marked.run("report", "--reveal", "--out", "r.html")
    promptvet.export(to="exported", unconfirmed=True)

    files = [path for folder in (".promptvet", "exported") for path in Path(folder).rglob("*") if path.is_file()]
    text = "\n".join(path.read_bytes().decode(errors="ignore") for path in files if "journal.db" not in path.name)
    assert held_out_marks(text) == {}
    assert mark("reason", 3) in text
    (table,) = [json.loads(path.read_text("utf-8")) for path in files if path.name == "winner-holdout.json"]
    scores = {row[0]: row[table["columns"].index("score")] for row in table["data"]}
    assert scores == {f"t{n}": float(n > 101) for n in HELD_OUT}
