"""`compare`, which pairs two evaluations for the search, the verdict, the gate and the report."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fakes import attempt, evaluation_of, outcome
from promptvet.evaluation.comparison import compare, count_vetoes
from promptvet.evaluation.objectives import BY_SCORE, MacroF1, Objective, Recall
from promptvet.records import CaseResult
from promptvet_metrics import Case

ERROR = None
MEANS = [BY_SCORE, Objective("pass_rate"), Objective("pass^2"), Recall("recall of a", "output", False, "a")]
F1 = MacroF1("macro-F1", "output", False)

LABEL = st.sampled_from("abc")
ANSWERS = st.tuples(LABEL, LABEL)
ANSWERS_OR_ERRORS = st.tuples(LABEL | st.just(ERROR), LABEL | st.just(ERROR))


def rows_of(answers):
    """Each row is a case: its expected label, and both attempts before and after."""
    return st.lists(st.tuples(LABEL, answers, answers), min_size=1, max_size=12)


def labelled(number, expected, answers):
    case = Case(str(number), f"question {number}", expected)
    attempts = [
        attempt(case, None) if answer is ERROR else attempt(case, float(answer == expected), output=answer)
        for answer in answers
    ]
    return CaseResult(case, tuple(attempts), {})


def sides(rows):
    return [evaluation_of(labelled(n, row[0], row[side]) for n, row in enumerate(rows)) for side in (1, 2)]


def scored(**scores):
    return evaluation_of(outcome(Case(name, name), score) for name, score in scores.items())


@given(rows_of(ANSWERS), st.sampled_from([*MEANS, F1]))
def test_with_no_errors_swapping_the_sides_negates_the_gain(rows, objective):
    before, after = sides(rows)
    forward, backward = compare(before, after, objective), compare(after, before, objective)
    assert forward.gain == -backward.gain
    assert forward.differences() == [-difference for difference in backward.differences()]
    assert (forward.fixed, forward.newly_passing) == (backward.broken, backward.newly_failing)


@given(rows_of(ANSWERS_OR_ERRORS), st.sampled_from(MEANS), st.data())
def test_an_error_in_place_of_an_answer_never_helps_the_challenger(rows, objective, data):
    index = data.draw(st.integers(0, len(rows) - 1))
    expected, old, new = rows[index]
    crashed = [*rows[:index], (expected, old, (ERROR, new[1])), *rows[index + 1 :]]
    assert compare(*sides(crashed), objective).gain <= compare(*sides(rows), objective).gain


@given(rows_of(ANSWERS_OR_ERRORS), st.sampled_from([*MEANS, F1]))
def test_nothing_is_gained_where_the_baseline_has_an_error(rows, objective):
    paired = compare(*sides([(expected, (ERROR, ERROR), new) for expected, _, new in rows]), objective)
    assert (paired.gain, any(paired.differences()), paired.fixed, paired.newly_passing) == (0, False, [], [])


@given(rows_of(ANSWERS_OR_ERRORS), st.sampled_from([*MEANS, F1]))
def test_an_error_in_one_of_the_baselines_attempts_ties_that_attempt_alone(rows, objective):
    one_error = [(expected, (ERROR, old[1]), new) for expected, old, new in rows if old[1] != ERROR]
    tied = [(expected, old, (ERROR, new[1])) for expected, old, new in one_error]
    assert compare(*sides(one_error), objective).gain == compare(*sides(tied), objective, errors_tie=False).gain


@given(rows_of(ANSWERS_OR_ERRORS), st.sampled_from(MEANS))
def test_the_gain_is_the_mean_of_the_differences(rows, objective):
    paired = compare(*sides(rows), objective)
    assert paired.gain * len(paired.differences()) == pytest.approx(sum(paired.differences()), abs=1e-9)


def test_only_the_cases_that_both_have_seen_are_paired():
    paired = compare(scored(a=1, b=0), scored(b=1, c=1), BY_SCORE)
    assert ([pair.id for pair in paired.pairs], paired.gain) == (["b"], 1)


def test_a_group_is_one_difference():
    paired = compare(scored(a1=0, a2=0, a3=1, b1=1), scored(a1=1, a2=1, a3=0, b1=0), BY_SCORE)
    assert paired.draws(lambda result: result.case.id[0]) == [(pytest.approx(1 / 3), 3), (-1, 1)]


def test_a_case_that_newly_breaks_a_veto_is_broken_whatever_its_score():
    case = Case("a", "a")
    before, after = outcome(case, 0.2, {"leak": False}), outcome(case, 0.9, {"leak": True})
    assert compare(evaluation_of([before]), evaluation_of([after]), BY_SCORE).broken == ["a"]


@pytest.mark.parametrize(("baseline_score", "violators"), [(1, ("a",)), (ERROR, ())])
def test_an_error_breaks_a_veto_unless_the_baseline_has_one_too(baseline_score, violators):
    case = Case("a", "a")
    before, after = (evaluation_of([outcome(case, score, {"leak": False})]) for score in (baseline_score, ERROR))
    (count,) = count_vetoes({"leak": True}, after, before)
    assert (count.violators, count.answered) == (violators, ())
