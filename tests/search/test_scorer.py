from dataclasses import replace
from types import SimpleNamespace

import pytest

from fakes import FakeRunner, numbered, proposal, scorer_for, task_for
from promptvet.errors import OutOfBudget
from promptvet.search.recipe import Proposal
from promptvet.search.strategy import run_search

CASES = numbered(range(4))
TASK = task_for(CASES)


@pytest.fixture
def runner():
    return FakeRunner(lambda text, case: text == "Good.")


def test_a_case_is_paid_for_once_and_earlier_outcomes_stay(runner):
    scorer, (trial,) = scorer_for(TASK, runner, ["Good."])
    scorer.score([trial], CASES[:2])
    scorer.score([trial], CASES[1:3])
    assert [case for text, case in runner.asked if text == "Good."] == ["0", "1", "2"]
    assert list(trial.evaluation.results) == ["0", "1", "2"]


@pytest.mark.parametrize("case", [*numbered([9]), replace(CASES[0], input="another question")])
def test_only_train_cases_are_scored(runner, case):
    scorer, trials = scorer_for(TASK, runner, ["Good."])
    with pytest.raises(ValueError, match="train cases"):
        scorer.score(trials, [CASES[1], case])
    assert len(runner.asked) == len(CASES)


def test_a_refused_proposal_is_reported_with_its_proposer_and_becomes_no_trial(runner):
    drops = []
    scorer, _ = scorer_for(TASK, runner, on_drop=lambda *drop: drops.append(drop))
    assert scorer.admit("rewrite", proposal("Answer."), scorer.baseline) is None
    assert scorer.admit("rule", Proposal(None, "no reply"), scorer.baseline) is None
    (proposer, why), unusable = drops
    assert (proposer, why.kind, why.arguments["change"]) == ("rewrite", "trial.why_refused", "Answer.")
    assert why.arguments["why"].kind == "trial.why_repeats"
    assert unusable == ("rule", "no reply")
    assert scorer.trials == [scorer.baseline]


def test_trials_are_numbered_in_order_and_name_their_parent(runner):
    scorer, (first,) = scorer_for(TASK, runner, ["Good."])
    scorer.admit("rule", proposal("Better."), first)
    assert {trial.number: trial.parent for trial in scorer.trials} == {0: None, 1: 0, 2: 1}


def test_a_trial_that_lacks_a_case_cannot_be_kept(runner):
    scorer, (trial,) = scorer_for(TASK, runner, ["Good."])
    scorer.score([trial], CASES[:-1])
    with pytest.raises(ValueError, match="all the cases of the best"):
        scorer.settle(trial, "kept", "")
    assert scorer.best is scorer.baseline


def test_every_settled_trial_is_reported_and_only_a_kept_one_is_the_best(runner):
    reported = []
    scorer, (good, bad) = scorer_for(TASK, runner, ["Good.", "Bad."], on_trial=lambda trial: reported.append(trial.why))
    scorer.score([good, bad], CASES)
    scorer.settle(good, "kept", "ahead")
    scorer.settle(bad, "dropped", "behind")
    assert scorer.best is good
    assert (reported[0].kind, *reported[1:]) == ("trial.why_baseline", "ahead", "behind")


def test_when_the_budget_ends_a_search_the_last_trial_kept_is_the_finalist(runner):
    scorer, (good, racing, _unscored) = scorer_for(TASK, runner, ["Good.", "Racing.", "Unscored."])

    def run(task, scorer):
        scorer.score([good], CASES)
        scorer.settle(good, "kept", "ahead")
        scorer.score([racing], CASES[:1])
        raise OutOfBudget("spent")

    found = run_search(SimpleNamespace(run=run), TASK, scorer)
    assert found.best is good
    assert found.gain == 1
    assert found.out_of_budget
    assert found.trials == [scorer.baseline, good, racing]
    assert racing.state == "dropped"
