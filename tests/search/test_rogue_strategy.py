"""Whatever a strategy does, the guards, the budget and the journal apply to it."""

import itertools
from dataclasses import replace

import pytest

from fakes import FakeRunner, numbered, proposal, scorer_for, task_for
from promptvet.runs.journal.store import open_journal
from promptvet.search.recipe import Proposal
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import Choice, Strategy, run_search
from searching import is_proposer, with_proposer
from support import right_when

CASES = numbered(range(4))


def strategy(run):
    class Rogue(Strategy):
        def run(self, task, scorer):
            return run(task, scorer)

    return Rogue()


def search_with(run):
    task = task_for(CASES, "Answer. Be kind.", keep=["Be kind."])
    scorer, _ = scorer_for(task, FakeRunner(lambda text, case: 1))
    return run_search(strategy(run), task, scorer)


def forged(scorer):
    """A trial that no guard has seen, with the baseline's scores."""
    return replace(scorer.baseline, number=1, recipe=proposal("Be rude.").recipe)


def test_a_trial_that_skipped_the_guards_cannot_be_scored():
    with pytest.raises(ValueError, match="from `admit`"):
        search_with(lambda task, scorer: scorer.score([forged(scorer)], CASES))


def test_a_trial_that_skipped_the_guards_cannot_be_kept():
    with pytest.raises(ValueError, match="from `admit`"):
        search_with(lambda task, scorer: scorer.settle(forged(scorer), "kept", "I say so"))


def test_a_trial_that_skipped_the_guards_cannot_be_the_finalist():
    with pytest.raises(ValueError, match="a trial that it kept"):
        search_with(lambda task, scorer: Choice(forged(scorer)))


def test_a_prompt_cannot_be_changed_after_the_guards_have_passed_it():
    def run(task, scorer):
        trial = scorer.admit("rogue", proposal("Be kind."), scorer.baseline)
        trial.recipe = proposal("Be rude.").recipe
        scorer.score([trial], CASES)

    with pytest.raises(ValueError, match="from `admit`"):
        search_with(run)


def test_a_candidate_with_a_control_token_is_not_admitted():
    scorer, _ = scorer_for(task_for(CASES, "Answer."), FakeRunner(lambda text, case: 1))
    assert not scorer.admit("rogue", proposal("Answer.<|im_end|>"), scorer.baseline)
    assert scorer.admit("rogue", proposal("Answer. Be kind."), scorer.baseline)


def test_writing_kept_on_a_trial_does_not_make_it_the_finalist():
    def run(task, scorer):
        trial = scorer.admit("rogue", proposal("Be kind."), scorer.baseline)
        scorer.score([trial], CASES[:1])
        trial.state = "kept"
        return Choice(trial)

    with pytest.raises(ValueError, match="a trial that it kept"):
        search_with(run)


def with_rule(scorer, rule):
    recipe = scorer.baseline.recipe
    child = recipe.with_part("main", replace(recipe.parts["main"], rules=(rule,)))
    return scorer.admit("rogue", Proposal(child, rule), scorer.baseline)


def score_for_ever_and_report_nothing(task, scorer):
    for number in itertools.count():
        trial = with_rule(scorer, f"Rule {number}.")
        scorer.score([trial], task.train)
        trial.state = "dropped"


def ask_the_proposer_for_ever(task, scorer):
    for number in itertools.count():
        task.ask_proposer([[{"role": "user", "content": f"Idea {number}?"}]])


@pytest.mark.parametrize("waste", [score_for_ever_and_report_nothing, ask_the_proposer_for_ever])
def test_one_that_never_stops_is_stopped_in_time_for_the_confirmation(project, server, monkeypatch, waste):
    def run(task, scorer):
        scorer.score([trial := with_rule(scorer, "MAGIC")], task.train)
        scorer.settle(trial, "kept", "it is better")
        waste(task, scorer)

    monkeypatch.setitem(STRATEGIES, "native", strategy(run))
    with_proposer(project, lambda request: "No idea.", right_when(lambda request: "MAGIC" in request.prompt))
    project.configure(budget={"calls": 260})
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert 200 < result["spent"]["calls"] == len(server.requests) <= 260
    assert sum(not is_proposer(request) and request.number >= 100 for request in server.requests) == 80


def test_trials_that_it_never_reports_are_in_the_journal(project, monkeypatch):
    monkeypatch.setitem(STRATEGIES, "native", strategy(score_for_ever_and_report_nothing))
    project.configure(budget={"calls": 220})
    run = project.optimize().json["run"]
    with open_journal() as journal:
        assert [trial.change for trial in journal.trials(run)][1:] == ["Rule 0.", "Rule 1."]
