"""The gate's rules, on results that are made up."""

from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fakes import attempt, evaluation_of, identity_with, scoring_with
from promptvet.cases.identity import expectation_hash
from promptvet.config.settings import Gate
from promptvet.evaluation.objectives import BY_SCORE, MacroF1, Objective, Recall
from promptvet.records import CaseResult, MetricResult, attempts_by_id
from promptvet.verdict.baseline_file import BaselineFile, saved_lines
from promptvet.verdict.gate import (
    RegressionTest,
    below_minimums,
    can_fail,
    known_failures,
    new_failures,
    over_max_drop,
    proven_drops,
    worse_vetoes,
    worst_run,
)
from promptvet_metrics import Case

FRAUD = Recall("recall of fraud", "output", False, "fraud")
F1 = MacroF1("macro-F1", "output", False)
IDENTITY = identity_with()


def answer(name, expected="a", output="a", **fields):
    case = Case(str(name), f"question {name}", expected)
    usual = {"score": float(expected == output), "passed": expected == output, "content": expectation_hash(case)}
    return attempt(case, output=output, **usual | fields)


def evaluation(attempts):
    return evaluation_of(CaseResult.from_attempts(of_case, {}) for of_case in attempts_by_id(attempts).values())


def right_on(numbers, of=40):
    return [answer(n, output="a" if n in numbers else "b") for n in range(of)]


def fraud_traded_for_others():
    """Of 10 frauds and 50 others, 52 are right on both sides, but recall falls from 1 to 0.2."""
    before = [answer(n, "fraud" if n < 10 else "ok", "fraud" if n < 10 else "?" if n < 18 else "ok") for n in range(60)]
    return before, [answer(n, "fraud" if n < 10 else "ok", "fraud" if n < 2 else "ok") for n in range(60)]


def saved(attempts, objective=BY_SCORE, added=(), whole=None):
    """A baseline file, written and read back. Saved by the score, it lacks each case's share in any other objective."""
    lines = saved_lines(evaluation(attempts), objective, added)
    file = BaselineFile(format=2, scored_by={"metrics": ""}, objective=whole, cases=lines)
    return BaselineFile.model_validate_json(file.text())


def against(file, after, objective=BY_SCORE):
    return RegressionTest.against_file(file, evaluation(after), scoring_with(objective), IDENTITY)


def pair(before, after, objective=BY_SCORE):
    return against(saved(before, objective), after, objective)


def drops(test):
    """What fell by more than noise, from which figure, and to which."""
    said = [notice.arguments for notice in proven_drops(test, 0.05)]
    return [(drop["what"].kind, round(drop["before"], 3), round(drop["after"], 3)) for drop in said]


def past_limit(file, after, objective, limit, whole=None):
    """What fell by more than `limit`, and by how much. `whole` is the objective on all of today's cases."""
    summary = SimpleNamespace(cases=len(after), objective=whole)
    notices = over_max_drop(Gate(max_drop=limit), file, against(file, after, objective), summary)
    return [(notice.arguments["what"].kind, round(notice.arguments["drop"], 3)) for notice in notices]


@pytest.mark.parametrize(("worse", "fails"), [(5, False), (6, True)])
def test_six_cases_must_get_worse_to_prove_a_drop(worse, fails):
    assert bool(drops(pair(right_on(range(40)), right_on(range(worse, 40))))) == fails


def test_a_group_counts_once():
    assert not drops(pair(right_on(range(40)), [answer(n, output="b", group=str(n % 5)) for n in range(40)]))


def test_recall_is_tested_on_the_cases_in_common():
    before, after = fraud_traded_for_others()
    assert drops(pair(before, after[:-1], FRAUD)) == [("gate.objective", 1, 0.2)]
    assert past_limit(saved(before, FRAUD), after[:-1], FRAUD, 0.1) == [("gate.objective", 0.8)]


def test_macro_f1_is_tested_on_the_cases_in_common():
    before = [answer(n, "rare" if n < 20 else "ok", "rare" if n < 20 else "?" if n < 40 else "ok") for n in range(300)]
    after = [answer(n, "rare" if n < 20 else "ok", "ok") for n in range(299)]
    assert drops(pair(before, after, F1)) == [("gate.objective", 0.981, 0.483)]


def test_the_pass_rate_is_tested_though_the_score_rises():
    before = [answer(n, score=0.8 if n < 10 else 0.1, passed=n < 10) for n in range(40)]
    after = [answer(n, score=0.7, passed=False) for n in range(39)]
    assert list(pair(before, after, Objective("pass_rate")).drops(0.05)) == ["objective"]


def test_pass_hat_k_is_tested_though_as_many_attempts_pass():
    before = [answer(n, output="a" if n < 10 else "b") for n in range(20) for _ in range(2)]
    after = [answer(n, output=output) for n in range(20) for output in "ab"]
    assert list(pair(before, after, Objective("pass^2")).drops(0.05)) == ["objective"]


def test_a_label_is_read_where_the_objective_points():
    before, after = ([answer(n, "fraud", "fraud", data={"is": it}) for n in range(8)] for it in ("fraud", "ok"))
    assert drops(pair(before, after, Recall("recall of fraud", "data.is", False, "fraud")))


def test_an_objective_that_equals_the_score_is_named_once():
    assert list(pair(right_on(range(40)), right_on(range(6, 40)), Objective("pass_rate")).drops(0.05)) == ["score"]


def test_deleting_the_cases_that_passed_is_no_drop_in_the_objective():
    before = [answer(n, "fraud", "fraud" if n < 10 else "ok") for n in range(20)]
    assert not past_limit(saved(before, FRAUD), before[10:], FRAUD, 0)


@pytest.mark.parametrize("objective", [FRAUD, F1])
def test_without_each_cases_share_the_objective_is_estimated_from_what_passed(objective):
    before, after = fraud_traded_for_others()
    ((what, _),) = past_limit(saved(before), after[:-1], objective, 0.1)
    assert what == "gate.estimated_objective"
    assert not past_limit(saved(after), after[:-1], objective, 0)


def test_a_whole_sets_stored_objective_is_preferred_to_an_estimate():
    before, after = fraud_traded_for_others()
    assert not past_limit(saved(before, whole=0.9), after, FRAUD, 0.1, whole=0.85)
    assert past_limit(saved(before), after, FRAUD, 0.1, whole=0.85)


LABELS = st.sampled_from(["fraud", "ok", "007", "7", "退货"])


@given(st.lists(st.tuples(LABELS, LABELS, LABELS), min_size=1), st.sampled_from([FRAUD, F1, Objective("pass^2")]))
def test_a_saved_file_gives_back_the_objective_exactly(rows, objective):
    rows = [("fraud", "ok", "fraud"), *rows]
    attempts = [answer(n, label, output, score=0) for n, (label, *outputs) in enumerate(rows) for output in outputs]
    changes = pair(attempts, attempts, objective).changes
    change = changes.get("objective", changes["score"])
    assert change.before == change.after == pytest.approx(objective.value(evaluation(attempts).answered), abs=1e-6)


@pytest.mark.slow
def test_noise_between_equal_prompts_seldom_fails_the_gate():
    random = Random(0)

    def noisy(number):
        marks = {name: MetricResult(score=random.random() < 0.7, passed=True, reason="", judges={}) for name in "ab"}
        score = (marks["a"].score + marks["b"].score) / 2
        return answer(number, score=score, metrics=marks, slices={"tier": str(number % 3)})

    def run():
        return evaluation(map(noisy, range(60)))

    assert sum(bool(RegressionTest.between(run(), run(), BY_SCORE).drops(0.05)) for _ in range(60)) <= 3


@pytest.mark.parametrize("objective", [FRAUD, F1])
@pytest.mark.slow
def test_noise_seldom_reads_as_a_drop_in_the_objective(objective):
    random, labels = Random(0), ["fraud", "ok"] * 20

    def run():
        return [answer(n, label, label if random.random() < 0.7 else "ok") for n, label in enumerate(labels)]

    assert sum(bool(drops(pair(run(), run(), objective))) for _ in range(40)) <= 2


@pytest.mark.parametrize(("in_file", "in_lock"), [(["0"], []), ([], ["0"])])
def test_keep_fixed_fails_on_an_added_case_that_newly_fails(in_file, in_lock):
    file = saved(right_on(range(40)), added=in_file)
    test = against(file, right_on(range(2, 40)))
    (why,) = new_failures(Gate(keep_fixed=True), file, test, in_lock)
    assert (why.kind, why.arguments) == ("gate.no_longer_fixed", {"cases": "0"})
    assert not list(new_failures(Gate(keep_fixed=False), file, test, in_lock))


def test_keep_fixed_allows_an_added_case_that_was_never_fixed():
    file = saved(right_on(range(1, 40)), added=["0"])
    assert not list(new_failures(Gate(keep_fixed=True), file, against(file, right_on(range(2, 40))), ["0"]))


def test_a_case_that_was_edited_or_has_an_error_is_not_compared():
    before, after = right_on(range(3), of=3), [answer(0), answer(1, "b"), answer(2, error="down")]
    for test in (pair(before, after), RegressionTest.between(evaluation(before), evaluation(after), BY_SCORE)):
        assert [compared.id for compared in test.paired.pairs] == ["0"]


@pytest.mark.parametrize(("rule", "now", "fails"), [("no-worse", 2, False), ("no-worse", 3, True), (True, 3, False)])
def test_only_a_no_worse_veto_is_held_to_the_baseline(rule, now, fails):
    before, after = ([answer(n, vetoes=["leak"] if n < count else []) for n in range(9)] for count in (2, now))
    assert bool(list(worse_vetoes(pair(before, after), {"leak": rule}))) == fails


def test_a_known_failure_failed_before_and_breaks_no_further_veto():
    after = [answer(0, output="b"), answer(1, output="b"), answer(2, output="b", vetoes=["leak"]), answer(3)]
    assert known_failures(saved(right_on([0], of=4)), evaluation(after).answered) == {"1"}


@pytest.mark.parametrize("key", ["pass_rate", "score", "objective"])
@pytest.mark.parametrize(("figure", "fails"), [(0.3, False), (0.7 - 0.4, False), (0.29, True)])
def test_a_minimum_is_met_by_an_equal_figure(key, figure, fails):
    summary = SimpleNamespace(**{"pass_rate": 1, "score": 1, "objective": 1, key: figure})
    assert bool(list(below_minimums(Gate(**{f"min_{key}": 0.3}), summary))) == fails


@pytest.mark.parametrize(("k", "passes", "attempts"), [(2, 3, 5), (7, 7, 20), (10, 11, 25)])
def test_a_run_is_no_drop_from_its_own_saved_scores(k, passes, attempts):
    objective = Objective(f"pass^{k}")
    run = evaluation([answer(0, output="a" if n < passes else "b", attempt=n) for n in range(attempts)])
    file = BaselineFile(format=2, scored_by={"metrics": "same"}, objective=None, cases=saved_lines(run, objective))
    test = RegressionTest.against_file(file, run, replace(scoring_with(), objective=objective), IDENTITY)
    assert test.changes["objective"].before == test.changes["objective"].after > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_gate_can_fail_exactly_if_some_run_drops_from_its_baseline(seed):
    random = Random(seed)
    size = random.randint(3, 14)
    before = right_on(random.sample(range(size), random.randint(0, size)), of=size)
    file, scoring = saved(before), scoring_with()
    worst = worst_run(evaluation(before).cases, scoring, IDENTITY)
    runs = [right_on([], of=size), right_on(random.sample(range(size), 2), of=size)]
    assert can_fail(worst, scoring, IDENTITY, file, []) == any(drops(against(file, run)) for run in runs)
