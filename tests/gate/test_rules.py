"""The gate's rules, on results that are made up."""

from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.config.settings import Gate
from promptvet.evaluation.objectives import MacroF1, Objective, Recall
from promptvet.records import Attempt, CaseResult, OldAttempt
from promptvet.verdict.baseline_file import Baseline, standings
from promptvet.verdict.gate import Pairing, below_minimums, new_failures, over_max_drop, proven_drops, worse_vetoes
from promptvet_metrics import Case, Grade, Transcript

FRAUD = Recall("recall of fraud", "output", False, "fraud")
F1 = MacroF1("macro-F1", "output", False)


def result(name, expected="a", output="a", **other):
    passed = expected == output
    own = {"id": str(name), "group": str(name), "expected": expected, "output": output, "content": expected}
    usual = {"score": float(passed), "passed": passed, "error": None, "metrics": {}, "vetoes": [], "slices": {}}
    return Attempt.model_construct(**own | usual | {"messages": [], "data": {}} | other)


def right_on(numbers, of=40):
    return [result(n, output="a" if n in numbers else "b") for n in range(of)]


def fraud_traded_for_others():
    """Of 10 frauds and 50 others, 52 are right on both sides, but recall falls from 1 to 0.2."""
    before = [result(n, "fraud" if n < 10 else "ok", "fraud" if n < 10 else "?" if n < 18 else "ok") for n in range(60)]
    return before, [result(n, "fraud" if n < 10 else "ok", "fraud" if n < 2 else "ok") for n in range(60)]


def pair(before, after, objective=Objective("score"), added=()):  # noqa: B008
    return Pairing(standings(before, objective, added), after, objective)


def drops(pairing):
    return list(proven_drops(pairing, 0.05))


def past_limit(pairing, limit, saved=(), objectives=(None, None)):
    baseline = SimpleNamespace(cases=saved, objective=objectives[0])
    summary = SimpleNamespace(cases=len(pairing.pairs), objective=objectives[1])
    return list(over_max_drop(Gate(max_drop=limit), baseline, pairing, summary))


@pytest.mark.parametrize(("worse", "fails"), [(5, False), (6, True)])
def test_six_cases_must_get_worse_to_prove_a_drop(worse, fails):
    assert bool(drops(pair(right_on(range(40)), right_on(range(worse, 40))))) == fails


def test_a_group_counts_once():
    assert not drops(pair(right_on(range(40)), [result(n, output="b", group=str(n % 5)) for n in range(40)]))


def test_recall_is_tested_on_the_cases_in_common():
    before, after = fraud_traded_for_others()
    pairing = pair(before, after[:-1], FRAUD)
    assert drops(pairing) == ["The objective fell from 1.000 to 0.200, which is more than noise."]
    assert past_limit(pairing, 0.1) == ["The objective fell by 0.800, and `gate.max_drop` is 0.1."]


def test_macro_f1_is_tested_on_the_cases_in_common():
    before = [result(n, "rare" if n < 20 else "ok", "rare" if n < 20 else "?" if n < 40 else "ok") for n in range(300)]
    after = [result(n, "rare" if n < 20 else "ok", "ok") for n in range(299)]
    assert drops(pair(before, after, F1)) == ["The objective fell from 0.981 to 0.483, which is more than noise."]


def test_the_pass_rate_is_tested_though_the_score_rises():
    before = [result(n, score=0.8 if n < 10 else 0.1, passed=n < 10) for n in range(40)]
    after = [result(n, score=0.7, passed=False) for n in range(39)]
    assert list(pair(before, after, Objective("pass_rate")).drops(0.05)) == ["objective"]


def test_pass_hat_k_is_tested_though_as_many_attempts_pass():
    before = [result(n, output="a" if n < 10 else "b") for n in range(20) for _ in range(2)]
    after = [result(n, output=output) for n in range(20) for output in "ab"]
    assert list(pair(before, after, Objective("pass^2")).drops(0.05)) == ["objective"]


def test_a_label_is_read_where_the_objective_points():
    before, after = ([result(n, "fraud", "fraud", data={"is": it}) for n in range(8)] for it in ("fraud", "ok"))
    assert drops(pair(before, after, Recall("recall of fraud", "data.is", False, "fraud")))


def test_an_objective_that_equals_the_score_is_named_once():
    assert list(pair(right_on(range(40)), right_on(range(6, 40)), Objective("pass_rate")).drops(0.05)) == ["score"]


def test_deleting_the_cases_that_passed_is_no_drop_in_the_objective():
    before = [result(n, "fraud", "fraud" if n < 10 else "ok") for n in range(20)]
    assert not past_limit(pair(before, before[10:], FRAUD), 0)


@pytest.mark.parametrize("objective", [FRAUD, F1])
def test_without_each_cases_share_the_objective_is_estimated_from_what_passed(objective):
    before, after = fraud_traded_for_others()
    pairing = Pairing(standings(before), after[:-1], objective)
    assert past_limit(pairing, 0.1)[0].startswith("The objective, as estimated from the cases that passed, fell by")
    assert not past_limit(Pairing(standings(after), after[:-1], objective), 0)


def test_a_whole_sets_stored_objective_is_preferred_to_an_estimate():
    before, after = fraud_traded_for_others()
    assert not past_limit(Pairing(standings(before), after, FRAUD), 0.1, saved=before, objectives=(0.9, 0.85))
    assert past_limit(Pairing(standings(before), after, FRAUD), 0.1, saved=before, objectives=(None, 0.85))


LABELS = st.sampled_from(["fraud", "ok", "007", "7", "退货"])


@given(st.lists(st.tuples(LABELS, LABELS, LABELS), min_size=1), st.sampled_from([FRAUD, F1, Objective("pass^2")]))
def test_a_saved_file_gives_back_the_objective_exactly(rows, objective):
    rows = [("fraud", "ok", "fraud"), *rows]
    results = [result(n, expected, each, score=0) for n, (expected, *outputs) in enumerate(rows) for each in outputs]
    outcomes = [
        CaseResult(
            Case("", "", right), tuple(OldAttempt(Transcript(o), Grade(0, o == right, {}, ())) for o in outputs), {}
        )
        for right, *outputs in rows
    ]
    text = Baseline(format=2, scored_by={"metrics": ""}, objective=None, cases=standings(results, objective)).text()
    changes = Pairing(Baseline.model_validate_json(text).cases, results, objective).changes
    change = changes.get("objective", changes["score"])
    assert change.before == change.after == pytest.approx(objective.value(outcomes), abs=1e-6)


@pytest.mark.parametrize("objective", [FRAUD, F1])
@pytest.mark.slow
def test_noise_seldom_reads_as_a_drop_in_the_objective(objective):
    random = Random(0)

    def run():
        return [result(n, each, each if random.random() < 0.7 else "ok") for n, each in enumerate(["fraud", "ok"] * 20)]

    assert sum(bool(drops(pair(run(), run(), objective))) for _ in range(40)) <= 2


@pytest.mark.parametrize(("in_file", "in_lock"), [(["0"], []), ([], ["0"])])
def test_keep_fixed_fails_on_an_added_case_that_newly_fails(in_file, in_lock):
    pairing = pair(right_on(range(40)), right_on(range(2, 40)), added=in_file)
    (why,) = list(new_failures(Gate(keep_fixed=True), pairing, in_lock))
    assert why.endswith("`gate.keep_fixed` forbids: 0.")
    assert not list(new_failures(Gate(), pairing, in_lock))


def test_keep_fixed_allows_an_added_case_that_was_never_fixed():
    pairing = pair(right_on(range(1, 40)), right_on(range(2, 40)), added=["0"])
    assert not list(new_failures(Gate(keep_fixed=True), pairing, ["0"]))


def test_a_case_that_was_edited_or_has_an_error_is_not_compared():
    assert list(pair(right_on(range(3), of=3), [result(0), result(1, "b"), result(2, error="down")]).pairs) == ["0"]


@pytest.mark.parametrize(("rule", "now", "fails"), [("no-worse", 2, False), ("no-worse", 3, True), (True, 3, False)])
def test_only_a_no_worse_veto_is_held_to_the_baseline(rule, now, fails):
    before, after = ([result(n, vetoes=["leak"] * (n < count)) for n in range(9)] for count in (2, now))
    assert bool(list(worse_vetoes(pair(before, after), {"leak": rule}))) == fails


def test_a_known_failure_failed_before_and_breaks_no_further_veto():
    after = [result(0, output="b"), result(1, output="b"), result(2, output="b", vetoes=["leak"]), result(3)]
    assert pair(right_on([0], of=4), after).known_failures == ["1"]


@pytest.mark.parametrize("key", ["pass_rate", "score", "objective"])
@pytest.mark.parametrize(("figure", "fails"), [(0.3, False), (0.7 - 0.4, False), (0.29, True)])
def test_a_minimum_is_met_by_an_equal_figure(key, figure, fails):
    summary = SimpleNamespace(**{"pass_rate": 1, "score": 1, "objective": 1, key: figure})
    assert bool(list(below_minimums(Gate(**{f"min_{key}": 0.3}), summary))) == fails
