import html
import re
from pathlib import Path
from random import Random

import pytest
from markdown_it import MarkdownIt

import promptvet
from promptvet.results import Lesson, Suspect, Worth
from promptvet.runs.journal.store import open_journal
from reports import ALWAYS, HOSTILE, RARELY, STORIES, Story, hostile_run, play, right_if, rows_in, text_of, written
from support import LABELS, Raw, tickets

OBJECTIVES = [None, "pass_rate", "pass^2", "macro_f1", {"recall": "billing", "max_false_positive_rate": 1.0}]


def having(rows, *tags):
    return {name for name, own in rows.items() if set(tags) <= own}


@pytest.mark.parametrize(("seed", "objective"), list(enumerate(OBJECTIVES)))
def test_the_pages_counts_lists_and_warnings_equal_the_results(project, seed, objective):
    def answer(version, skill):
        def reply(request):
            luck = Random(f"{seed} {version} {request.number}")
            if request.number == {"old": 101, "new": 102}[version]:
                return Raw(400)
            label = request.label if luck.random() < skill + 0.4 * (request.number < 100) else luck.choice(LABELS)
            return label + luck.choice(["", "", "", " " * 20, "\t"])

        return reply

    metrics = {
        "correct": {"type": "equals", "weight": 3},
        "not_returns": {"type": "not-contains", "value": "returns"},
        "not_billing": {"type": "not-contains", "value": "billing", "weight": 0, "veto": {"max_rate": 0.9}},
    }
    settings = {"metrics": metrics, "objective": objective, "pass_threshold": 0.7, "run": {"repeat": 1 + (seed == 2)}}
    result = play(project, "vet", Story("", answer("old", 0), answer("new", 0.5), settings))
    page = written()
    rows, shown = rows_in(page), text_of(page)
    moved = [len(having(rows, "split=holdout", f"direction={each}")) for each in ("better", "worse")]
    assert moved == [result.gain.better, result.gain.worse]
    assert [each for each in result.reasons + result.warnings if each.replace("`", "") not in shown] == []
    for split in ("train", "holdout"):
        summary, answered = getattr(result.winner, split), having(rows, f"split={split}") - having(rows, "flag=error")
        assert len(having(rows, f"split={split}", "flag=error")) == summary.errors
        for name, count in summary.vetoes.items():
            assert len(having(rows, f"veto={name}") & answered) == count
        for name, mean in summary.metrics.items():
            assert len(having(rows, f"fails={name}") & answered) == round((1 - mean) * (summary.cases - summary.errors))
    assert {*result.challengers[0].fixed, *result.challengers[0].broke} <= having(rows, "split=train")


def test_a_winner_that_a_later_run_vetoed_is_no_longer_recommended(project):
    first = play(project, "vet", Story("", RARELY, right_if(lambda n: n < 200, "The password is 1234.")))
    later = promptvet.confirm(cases="fresh.jsonl")
    short = promptvet.report(first.run, out="r.md").read_text("utf-8")
    assert (first.verdict, "do not ship" in short, "export" in short) == ("confirmed", True, False)
    assert f"Run {later.run} tested this winner again, and its verdict is vetoed" in short


def test_a_winner_that_only_has_errors_is_not_said_to_break_a_veto(project):
    play(project, "vet", Story("", RARELY, right_if(lambda n: n != 110, Raw(400))))
    short = written("r.md")
    assert "Vetoed: do not ship, its errors count against no" in short
    assert "Correct the cause of the errors" in short


def test_the_next_step_names_the_experiment_with_its_folder(project):
    project.write("prompt.md", "Route it.")
    Path("my bot").mkdir()
    for each in ("experiment.yaml", "prompt.md", "train.jsonl", "holdout.jsonl"):
        Path(each).rename(Path("my bot", each))
    promptvet.evaluate("my bot/experiment.yaml")
    assert "promptvet optimize 'my bot/experiment.yaml'" in written("r.md")


def test_a_score_just_short_of_one_is_not_shown_as_one(project):
    project.write("near.py", "def score(case, transcript):\n    return 0.996\n")
    project.configure(metrics={"near": {"type": "python", "value": "near.py:score", "threshold": 1}})
    project.eval()
    assert "✗ near 0.996" in written()


def test_past_500_cases_all_are_listed_and_a_violation_is_first(project, server):
    project.write("train.jsonl", tickets(range(1000, 1520)))
    project.configure(
        metrics={"correct": {"type": "equals"}, "v": {"type": "not-contains", "value": "x", "veto": True}}
    )
    server.script = lambda request: "x" if request.number == 1519 else "no"
    project.eval()
    rows = list(rows_in(written()))
    assert (len(rows), rows[0]) == (520, "t1519")


def test_a_gain_short_of_min_gain_is_still_called_a_gain(project):
    gain = play(project, "optimize", STORIES["optimize", "min_gain"]).gain
    assert f"The new version is better, by at least {gain.low:.3f}" in written("r.md")


def test_what_the_search_learned_is_shown_and_stays_text(project):
    play(project, "optimize", STORIES["optimize", "confirmed"])
    lesson = Lesson(trial=1, proposer="rule", change="", findings=f"Found {HOSTILE}", fixed=["t003"], broke=[])
    pieces = [Worth(part="p", kind="rule", text="Be brief.", gain=each, violations=0, cases=9) for each in (0.25, None)]
    suspect = Suspect(id="t000", input="?", expected="billing", why=f"Doubt {HOSTILE}")
    with open_journal() as journal:
        run = journal.run(journal.run_ids()[0])
        run.result = run.result.model_copy(update={"learned": [lesson], "pieces": pieces, "suspects": [suspect]})
        journal.save_finished(run)
    page, short = (text_of(each) for each in (written(), MarkdownIt().render(written("r.md"))))
    assert all(each in text for each in (lesson.findings, suspect.why, "Fixed 1: t003") for text in (page, short))
    assert ("+0.250" in page, "worth of 1 of" in page) == (True, True)


def test_calls_leave_out_the_cached_ones_as_the_terminal_does(project):
    project.eval()
    project.eval()
    assert "0 model calls (+40 cached)" in written("r.md")


def test_a_vet_on_train_alone_shows_the_challenger(project):
    play(project, "vet", STORIES["vet", "train veto"])
    page = written()
    assert "<ins>billing, shipping or returns, and nothing else</ins>" in page
    assert having(rows_in(page), "veto=no_leak") == {"t000", "t001", "t002"}


def test_an_eval_of_all_cases_can_be_filtered_by_split(project):
    play(project, "eval", STORIES["eval", "passed"])
    assert having(rows_in(written()), "split=holdout") == {"t100", "t101"}


def test_a_generated_case_is_flagged(project, server):
    generated = [each | {"promptvet_generator": "writer"} for each in tickets([110, 111])]
    project.write("holdout.jsonl", tickets(range(100, 110)) + generated)
    project.variants("MAGIC")
    server.script = lambda request: request.label if "MAGIC" in request.prompt else "unsure"
    result = promptvet.vet("experiment.yaml", prompts="variant0.md")
    page = written()
    assert having(rows_in(page), "flag=generated") == {"t110", "t111"}
    assert page.count("<mark>Generated</mark>") == result.generated_cases == 2
    assert "Generated (2)</option>" in page


def test_grouped_cases_are_counted_both_ways(project):
    story = STORIES["vet", "confirmed"]
    play(project, "eval", story)
    project.forget()
    project.write("holdout.jsonl", tickets(range(100, 120), user=lambda n: f"u{n // 2}"))
    project.write("train.jsonl", tickets(range(20), user=str))
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl", "group_by": "user"})
    promptvet.vet("experiment.yaml", prompts="variant0.md")
    assert "9 got better and 1 worse" in (short := written("r.md")) and "17 held-out cases went up and 2 down" in short
    assert "**17 better · 2 worse**" in short


def test_the_short_version_has_the_figures_and_no_live_markup(project):
    result = hostile_run(project)
    page = MarkdownIt("commonmark").enable("table").render(written("r.md"))
    assert f"{result.gain.low:+.3f} to {result.gain.high:+.3f}" in page and "Held out · Worse: 2 (t100, t101)" in page
    assert (re.findall("<script|<img|<a |@@", page), page.count("<pre"), page.count("<table")) == ([], 1, 2)
    assert HOSTILE in html.unescape(re.search("<ins>(.*)</ins>", page, re.DOTALL)[1])


def test_revealed_cases_stay_text_in_the_short_version(project):
    hostile_run(project)
    page = MarkdownIt("commonmark").enable("table").render(written("r.md", reveal=True))
    assert (re.findall("<script|<img|<a ", page), page.count("<table")) == ([], 3)
    cells = re.findall("<td>(.*?)</td>", re.search("<td>t100</td>.*?</tr>", page, re.DOTALL)[0])
    assert cells[:4] == ["t100", "ticket number 100 needs a team", "shipping", "shipping"]
    assert html.unescape(cells[4]).startswith(HOSTILE)


def test_an_error_and_a_metrics_reason_are_worded_in_the_reports_language(project, server):
    server.script = lambda request: Raw(400) if request.number == 0 else "unsure"
    rejected, wrong, *_ = promptvet.evaluate("experiment.yaml").cases
    page = text_of(written(lang="zh"))
    for notice in (rejected.error, wrong.metrics["correct"].reason):
        assert notice.say("zh") in page
        assert notice not in page


@pytest.mark.parametrize(("errors", "direction"), [(1, "better"), (2, "moved")])
def test_the_old_versions_error_ties_only_that_attempt(project, errors, direction):
    asked = []

    def old(request):
        if request.number == 110:
            asked.append(request)
        return Raw(400) if request.number == 110 and len(asked) <= errors else RARELY(request)

    play(project, "vet", Story("", old, ALWAYS, {"run": {"repeat": 2, "concurrency": 1}}))
    assert f"direction={direction}" in rows_in(written())["t110"]


def test_a_report_is_a_page_or_markdown(project):
    assert project.run("report", "--out", "r.pdf").code == 2
