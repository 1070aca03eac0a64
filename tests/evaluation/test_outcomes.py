from fakes import attempt, evaluation_of, scoring_with
from promptvet.evaluation.comparison import allowed_violations
from promptvet.evaluation.summary import summarize
from promptvet.records import CaseResult
from promptvet_metrics import Case
from promptvet_metrics.metric import MaxRate


def repeated(name, *scores):
    case = Case(name, name)
    return CaseResult(case, tuple(attempt(case, score) for score in scores), {})


def test_an_attempt_with_an_error_scores_nothing():
    assert repeated("a", 1, None).score == 0.5


def test_only_a_case_that_both_passes_and_fails_is_flaky():
    evaluation = evaluation_of([repeated("yes", 1, 1), repeated("no", 0, 0), repeated("both", 1, 0)])
    assert summarize(evaluation, scoring_with(), slices=[]).flaky == ["both"]


def test_a_rate_allows_its_exact_share_despite_rounding():
    assert 0.29 * 100 < 29
    assert allowed_violations(MaxRate(max_rate=0.29), cases=100, baseline_violations=0) == 29
