"""What each trial is called, and where it stands. MLflow itself is not needed for that."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from promptvet.notices import Notice
from promptvet.results import Summary, TrialResult
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking import layout
from promptvet.runs.tracking.layout import rank_trials, read_trials
from promptvet.runs.tracking.traces import choose_traces
from searching import with_every_proposer
from support import Raw, right_when, tickets


def trial(number, score, cases=40, errors=0, kept=False, why=""):
    summary = Summary.model_construct(objective=score, cases=cases, errors=errors)
    return TrialResult.model_construct(number=number, summary=summary, kept=kept, why=why)


def in_order(found):
    return [(each.trial.number, each.role) for each in sorted(found, key=lambda each: each.rank)]


def test_the_winner_leads_even_a_replaced_trial_with_a_higher_score():
    trials = [trial(0, 0.2, kept=True), trial(1, 0.9, kept=True), trial(2, 1, cases=16), trial(3, 0.8, kept=True)]
    assert in_order(rank_trials(trials, 3, 3, 0)) == [(3, "winner"), (1, "replaced"), (0, "baseline"), (2, "dropped")]


def test_a_perfect_score_on_the_few_cases_without_an_error_does_not_lead():
    trials = [trial(0, 0.6, kept=True), trial(1, 1, errors=24), trial(2, 0.5)]
    assert [number for number, _ in in_order(rank_trials(trials, None, 0, 0))] == [0, 2, 1]


def test_a_vetoed_trial_outscores_no_other():
    trials = [
        trial(0, 0.2, kept=True),
        trial(1, 0.5, kept=True),
        trial(2, 1, why=Notice("trial.why_veto", veto="v", violations=1, cases=40)),
    ]
    assert [each.is_outscored for each in rank_trials(trials, None, 1, 0)] == [True, False, False]


@pytest.mark.parametrize("line", ["Route it. " * 90, "把工单分给正确的团队。" * 60, "x" * 900, "a\tb" * 200])
def test_a_long_line_of_the_description_is_wrapped_whole_and_stays_code(line):
    entry = layout.MlflowRun("", {})
    entry.add_note([line], {"main": f"{line}\r# Heading"})
    lines = entry.tags["mlflow.note.content"].split("\n")
    assert all(each.startswith("    ") and cell_len(each) <= 80 for each in lines)
    assert "".join("".join(lines).split()) == "".join(f"{line}{line}# Heading".split())


@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from([16, 32, 40])), max_size=20))
def test_no_score_on_fewer_cases_outranks_one_on_more(others):
    trials = [trial(0, 0, kept=True), *(trial(number, *each) for number, each in enumerate(others, 1))]
    order = sorted(rank_trials(trials, None, 0, 0), key=lambda each: each.rank)
    cases = [each.trial.summary.cases for each in order]
    assert cases == sorted(cases, reverse=True)
    assert [each.rank for each in order] == list(range(1, len(trials) + 1))


def latest():
    """The latest run's trials as MLflow lists them, and its traces."""
    with open_journal() as journal:
        run = journal.run(journal.run_ids()[0])
        found = read_trials(journal, run)
    entries = [layout.trial_run(run, each, "parent") for each in sorted(found, key=lambda each: each.rank)]
    sides = {each.side for each in choose_traces(run, found)} if run.result else set()
    return SimpleNamespace(entries=entries, names=[each.name for each in entries], sides=sides)


@pytest.fixture
def small(project, server):
    project.write("train.jsonl", tickets(range(8)))
    project.write("holdout.jsonl", tickets(range(100, 110)))
    project.variants("Nothing.", "MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    return project


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["native", "gepa", "miprov2"])
def test_every_strategys_winner_comes_first_with_its_own_prompt(project, strategy):
    with_every_proposer(project, strategy=strategy)
    project.configure(budget={"calls": 400})
    result = project.optimize().json
    first, *others = latest().entries
    assert first.name.startswith(f"{result['winner_trial']:03}: ★ winner, {result['verdict']}, ")
    assert first.metrics["holdout.score"] == result["winner"]["holdout"]["score"]
    assert first.metrics["score"] == result["winner"]["train"]["score"]
    assert [each.name for each in others if "winner" in each.name or "best" in each.name] == []


@pytest.mark.slow
def test_a_vet_names_its_winner_and_a_confirm_lists_the_two_sides(small):
    small.run("vet", "experiment.yaml", "--prompt", "variant0.md", "--prompt", "variant1.md")
    names = [
        "002: ★ winner, confirmed, variant1.md, 1.000 on 8",
        "000: baseline, 0.000 on 8",
        "001: variant0.md, 0.000 on 8",
    ]
    assert latest().names == names

    small.write("fresh.jsonl", tickets(range(200, 205)))
    assert small.run("confirm", "--cases", "fresh.jsonl", "--json").json["winner_trial"] == 2
    assert latest().names == names[:2]
    assert latest().entries[0].metrics["holdout.cases"] == 15


@pytest.mark.slow
def test_a_challenger_that_met_no_held_out_case_is_no_winner_but_has_traces(small):
    small.run("vet", "experiment.yaml", "--prompt", "variant1.md", "--train-only")
    assert latest().names[0] == "001: best on train, variant1.md, 1.000 on 8"
    assert latest().sides == {"best", "baseline"}


def test_a_challenger_that_lost_to_a_veto_says_so(small, server):
    small.configure(
        metrics={"correct": {"type": "contains"}, "calm": {"type": "not-contains", "value": "!", "veto": True}}
    )
    server.script = lambda request: f"{request.label}!" if "MAGIC" in request.prompt and request.number == 1 else "no"
    small.run("vet", "experiment.yaml", "--prompt", "variant0.md", "--prompt", "variant1.md", "--train-only")
    (vetoed,) = [each for each in latest().entries if each.name.startswith("002")]
    assert vetoed.name.startswith("002: vetoed, variant1.md, ")
    assert vetoed.tags["promptvet.why"] == 'breaks veto "calm" on 1 of 8 cases'


def test_a_challenger_below_the_baseline_is_not_the_best_on_train(small, server):
    server.script = right_when(lambda request: "MAGIC" not in request.prompt or request.number)
    small.run("vet", "experiment.yaml", "--prompt", "variant1.md", "--train-only")
    assert latest().names == ["000: baseline, 1.000 on 8", "001: chosen, variant1.md, 0.875 on 8"]


@pytest.mark.slow
def test_a_stopped_run_has_no_winner_until_it_is_resumed(small, server):
    script = server.script
    server.script = lambda request: Raw(401) if request.number >= 100 else script(request)
    assert small.optimize().code == 3
    assert latest().names[0] == "002: best so far, 1.000 on 8"

    server.script = script
    small.optimize("--resume")
    assert latest().names[0] == "002: ★ winner, confirmed, 1.000 on 8"


@pytest.mark.slow
def test_against_saved_scores_the_first_trial_is_not_the_baseline(small, server):
    small.eval("--split", "all", "--save-baseline", "old.json")
    small.write("prompt.md", "MAGIC, already.")
    small.optimize("--baseline", "old.json")
    assert latest().names[0] == "000: ★ winner, confirmed, 1.000 on 8"
