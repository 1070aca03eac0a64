from types import SimpleNamespace

from promptvet.evaluation.summary import summarize

from fakes import outcome
from promptvet.evaluation.comparison import allowed_violations
from promptvet.evaluation.objectives import Objective
from promptvet.records import CaseResult, Evaluation
from promptvet_metrics import Case
from promptvet_metrics.metric import MaxRate


def repeated(name, *scores):
    case = Case(name, name)
    return CaseResult(case, tuple(outcome(case, each).attempts[0] for each in scores), {})


def test_an_attempt_with_an_error_scores_nothing():
    assert repeated("a", 1, None).score == 0.5


def test_only_a_case_that_both_passes_and_fails_is_flaky():
    outcomes = {name: repeated(name, *scores) for name, scores in {"yes": (1, 1), "no": (0, 0), "both": (1, 0)}.items()}
    scoring = SimpleNamespace(objective=Objective("score"), names={}, vetoes={})
    assert summarize(Evaluation(None, outcomes), scoring, slices=[]).flaky == ["both"]


def test_a_rate_allows_its_exact_share_despite_rounding():
    assert 0.29 * 100 < 29
    assert allowed_violations(MaxRate(max_rate=0.29), cases=100, baseline_violations=0) == 29
