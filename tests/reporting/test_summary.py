"""The first screen, the cost of a change, the history, and that each count says what it is of."""

import re
import shutil

import pytest
from markdown_it import MarkdownIt

import promptvet
from promptvet.notices import Notice
from promptvet.outputs.report.summary import figure
from reports import ALWAYS, METRICS, OWN_VETO, RARELY, STORIES, Story, play, right_if, rows_in, text_of, written
from stored.restoring import restore
from support import Raw, completion, tickets


def first_screens(run=None):
    """The text that comes before the evidence, in the page and in the Markdown."""
    page, short = (promptvet.report(run, out=name).read_text("utf-8") for name in ("r.html", "r.md"))
    pages = page.partition("<body")[2], MarkdownIt().enable("table").render(short)
    return [text_of(each.partition("Evidence and next step")[0]) for each in pages]


def table(page, name):
    """The cells of each row of one of the page's tables."""
    body = re.search(rf'<table id="{name}">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    return [list(map(text_of, re.findall("<td.*?>(.*?)</td>", row))) for row in re.findall("<tr>.*?</tr>", body)]


def price(dollars):
    return {} if dollars is None else {"price": {"input": dollars, "output": dollars}}


def vet_models(project, old, new, **options):
    """Each reply has 12 tokens. The model "leaky" breaks the veto on 12 train cases."""
    project.server.script = lambda r: completion("password" if r["model"] == "leaky" and r.number < 12 else r.label)
    prices = {"main": old, "other": new, "leaky": 1}
    models = {name: project.model(name, **price(dollars)) for name, dollars in prices.items()}
    project.configure(models=models, metrics=METRICS, confirm={"margin": 0.2})
    return promptvet.vet("experiment.yaml", models=["other", "leaky"], no_worse=True, **options)


@pytest.mark.parametrize(
    ("old", "new", "cost"),
    [
        (100, 140, "$1.20 → $1.68 (+40%)"),
        (100, 101, "$1.20 → $1.21 (+1%)"),
        (100, 15, "$1.20 → $0.180 (-85%)"),
        (0, 100, "$0.00 → $1.20"),
        (100, None, "$1.20 → unknown"),
        (None, None, "unknown → unknown"),
    ],
)
def test_a_change_of_model_has_its_cost_before_and_after(project, old, new, cost):
    vet_models(project, old, new)
    for text in first_screens():
        assert cost in text
        assert ("12,000 → 12,000" in text) == (new is None)
        assert (Notice("summary.more_usd", rise=0.4) in text) == (new == 140)
        assert (Notice("headline.costlier") in text, "safe to ship" in text) == (new == 140, new != 140)


def test_the_cost_is_given_with_no_held_out_case_and_with_no_train_case(project):
    vet_models(project, 100, 140, train_only=True)
    assert "(+40%)Cost of 1,000 cases, measured on 40 train cases" in first_screens()[0]
    project.forget()
    project.configure(cases={"path": "holdout.jsonl", "holdout": 1})
    promptvet.vet("experiment.yaml", models="other", no_worse=True)
    assert "(+40%)Cost of 1,000 cases, measured on 40 held-out cases" in first_screens()[0]


def test_saved_scores_are_not_said_to_be_free(project):
    vet_models(project, 100, 140)
    project.eval("--split", "all", "--save-baseline", "old.json")
    promptvet.vet("experiment.yaml", models="other", baseline="old.json")
    assert "unknown → $1.68" in first_screens()[0]
    name, *_, usd, tokens, latency = table(written(), "challengers")[0]
    assert (name.partition(" · ")[0], usd, tokens, latency) == ("Old version", "–", "–", "–")


def test_the_challengers_begin_with_the_current_model_and_no_sentence_denies_their_violations(project):
    vet_models(project, 100, 140)
    current, other, leaky = table(page := written(), "challengers")
    assert current[:7] == ["Current version · main", "1.000", "–", "0", "0", "$1.20", "12,000"]
    assert (other[5], leaky[3]) == ("$1.68", "12")
    for text in (text_of(page), written("r.md")):
        assert "Current version · main" in text and "No answer breaks" not in text
        assert "for the old version (before) and the new one (after) alone" in text


@pytest.mark.parametrize(("input_tokens", "is_said"), [(10, False), (100, True)])
def test_a_more_expensive_prompt_is_called_so_beside_the_verdict(project, input_tokens, is_said):
    answer = lambda version, tokens: lambda request: completion(version(request), input_tokens=tokens)  # noqa: E731
    play(project, "vet", Story("", answer(RARELY, 10), answer(ALWAYS, input_tokens)))
    assert ["more than the old one" in text for text in first_screens()] == [is_said] * 2


def test_an_error_on_an_expensive_case_is_no_saving(project):
    def old(request):
        return completion(RARELY(request), input_tokens=5000 if request.number == 110 else 10)

    play(
        project, "vet", Story("", old, lambda request: Raw(400) if request.number == 110 else completion(request.label))
    )
    assert "$0.0360 → $0.0360 (+0%)" in first_screens()[0]


def test_a_run_of_the_first_release_has_its_cost_too(project):
    restore("release-1-cost", project.folder)
    search = next(row.run for row in promptvet.list_runs().runs if row.outcome == "confirmed")
    assert all("$1.20 → $0.0120 (-99%)" in text for text in first_screens(search))


@pytest.mark.parametrize(("dollars", "text"), [(0.00004321, "$0.0000432"), (0.5, "$0.500"), (12345.6, "$12,345.60")])
def test_dollars_are_never_in_scientific_notation_or_rounded_to_nothing(dollars, text):
    assert figure(dollars, "$") == text


def test_a_candidate_that_was_dropped_for_a_veto_is_named(project):
    assert play(project, "optimize", Story("", RARELY, OWN_VETO)).verdict == "unchanged"
    assert all(Notice("summary.unsafe_trials", count=1) in text for text in first_screens())
    ((name, violations, _),) = table(written(), "unsafe")
    assert name.startswith("Trial 1 · variant0.md · no_leak · t00") and int(violations) == name.count("t00")
    short = written("r.md")
    assert "Trial 1 · variant0.md" in short and "forbid them in the prompt" in short.partition("**Next:**")[2]


def test_a_veto_from_an_earlier_test_is_not_passed_off_as_this_ones(project):
    play(project, "vet", STORIES["vet", "vetoed"])
    shutil.rmtree(".promptvet")  # As in another clone, which has only the lock file.
    project.write("holdout.jsonl", tickets(range(300, 320), tier=lambda n: "free"))
    assert promptvet.vet("experiment.yaml", prompts="variant0.md").verdict == "vetoed"
    assert all(Notice("summary.vetoed_before") in text for text in first_screens())


def test_a_case_that_passes_or_has_an_error_is_not_marked_as_failing(project, server):
    def script(request):
        answer = request.label if request.number < 25 else "unsure"
        return Raw(400) if request.number == 39 else answer + " sorry" * (request.number < 10)

    server.script = script
    metrics = {
        "correct": {"type": "not-contains", "value": "unsure", "weight": 3},
        "firm": {"type": "not-contains", "value": "sorry"},
    }
    project.configure(metrics=metrics, pass_threshold=0.7)
    project.eval()
    directions = [tag for tags in rows_in(written()).values() for tag in tags if tag.startswith("direction=")]
    assert [directions.count(f"direction={name}") for name in ("failing", "flawed", "error")] == [14, 10, 1]
    assert all("14 fail · 1 with an error" in text for text in first_screens())


def test_newly_failing_cases_count_among_the_failing_ones(project, server):
    server.script = right_if(lambda n: n > 4)
    project.eval("--save-baseline", "old.json")
    server.script = right_if(lambda n: n > 7)
    project.eval("--baseline", "old.json")
    short = written("r.md")
    assert "**8 fail**" in short and "Newly failing: 3 " in short and "Train · Failing: 8 " in short


def test_the_first_screen_counts_what_each_metric_fixed_and_broke(project):
    play(project, "vet", STORIES["vet", "vetoed"])
    short = written("r.md").partition("Evidence")[0]
    assert "| correct | 16 | 0 | 1 |" in short and "| no\\_leak | 0 | 1 | 0 |" in short
    assert "**0 → 1** · Violations of no\\_leak, on 20 held-out cases" in short


def test_examples_with_blank_lines_are_not_shown_as_instructions_after_a_search_or_its_confirm(project, server):
    def letters(numbers):
        return [row | {"expected": f"{row['expected']}\n\nKind regards"} for row in tickets(numbers)]

    for name, numbers in (("train", range(12)), ("holdout", range(100, 110)), ("fresh", range(200, 204))):
        project.write(f"{name}.jsonl", letters(numbers))
    server.script = lambda request: f"{request.label}\n\nKind regards" if "Examples:" in request.prompt else "unsure"
    project.configure(search={"strategy": "random-examples", "examples": 2}, budget={"calls": 120})
    promptvet.optimize("experiment.yaml")
    pages = [written()]
    promptvet.confirm(cases="fresh.jsonl")
    for page in [*pages, written()]:
        wording, _, examples = page.partition('id="changes"')[2].partition('<details class="examples">')
        assert "The wording is the same." in wording and "Kind regards" not in wording
        assert examples.partition("</details>")[0].count("Kind regards") == 2 and "Examples added: 2" in examples


def test_the_history_has_earlier_versions_that_were_scored_alike_and_no_later_one(project):
    project.configure(metrics={"other": {"type": "not-contains", "value": "x"}})
    project.eval()
    project.configure(metrics=None)
    first = play(project, "vet", STORIES["vet", "confirmed"])
    second = promptvet.confirm(cases="fresh.jsonl")
    rows = table(written(), "history")
    assert [row[0].split(" · ")[2:] for row in rows] == [
        ["baseline", first.run],
        ["confirmed", first.run],
        ["baseline", "this run"],
        ["confirmed", "this run"],
    ]
    assert rows[1][1:] == ["0.950 (20)", "0.950 (20)"]
    assert rows[3][1] == f"{second.winner.holdout.score:.3f} (26)"
    assert first.run in written("r.md")
    assert 'id="history"' not in promptvet.report(first.run, out="r.html").read_text("utf-8")
