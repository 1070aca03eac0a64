from dataclasses import replace

import pytest

from fakes import FakeRunner, numbered, outcome, scorer_for, task_for
from promptvet.evaluation.objectives import FALSE_POSITIVES
from promptvet.search.ranking import ranking_for
from promptvet.search.strategy import dominates, pareto_front
from promptvet.stats import ComingLook
from promptvet_metrics.metric import MaxRate
from searching import data_of

CASES = numbered(range(20))
ALL = [case.id for case in CASES]


def prompt(right=(), breaks=(), errors=(), tokens=10):
    """The numbers of the cases that a prompt gets right, breaks the veto on, and has an error on."""
    return lambda case, veto: outcome(
        case, None if int(case.id) in errors else int(case.id) in right, {veto: int(case.id) in breaks}, tokens
    )


def ranked(*prompts, veto="safe", rule=True, goal="quality", margin=0):
    """A ranking, and a fully scored trial for each prompt. The first is the baseline."""
    texts = [str(index) for index in range(len(prompts))]
    task = replace(task_for(CASES, "0", {veto: rule}, goal=goal), look=ComingLook(100, 0.05, margin))
    scorer, trials = scorer_for(task, FakeRunner(lambda text, case: prompts[int(text)](case, veto)), texts[1:])
    scorer.score(trials, CASES)
    return ranking_for(task, scorer.baseline), *scorer.trials


def test_the_order_is_by_vetoes_then_score_then_cost():
    ranking, baseline, leaky, expensive, cheap, best = ranked(
        prompt(),
        prompt(range(20), breaks=[0]),
        prompt(range(5), tokens=20),
        prompt(range(5)),
        prompt(range(6), tokens=99),
    )
    order = sorted([leaky, expensive, cheap, best], key=lambda trial: ranking.rank(trial, baseline, ALL))
    assert order == [best, cheap, expensive, leaky]


def test_a_vetoed_trial_is_rejected_even_with_the_top_score():
    ranking, baseline, leaky = ranked(prompt(), prompt(range(20), breaks=[3]))
    why = ranking.rejection(leaky, baseline, ALL)
    assert data_of(why) == ("why_veto", {"veto": "safe", "violations": 1, "cases": 20})
    assert not ranking.is_perfect(leaky)


def test_an_error_breaks_a_veto_unless_the_baseline_has_it_too():
    ranking, _, same, new = ranked(prompt(errors=[0]), prompt(errors=[0]), prompt(errors=[1]))
    assert ranking.excess_violations(same, ALL) == 0
    assert ranking.excess_violations(new, ALL) == 1


def test_nothing_is_gained_where_the_rival_has_an_error():
    ranking, baseline, trial = ranked(prompt(errors=[0]), prompt([0]))
    assert ranking.lead(trial, baseline, ALL).gain == 0


@pytest.mark.parametrize("side", [0, 1])
def test_neither_sides_examples_count(side):
    ranking, *trials = ranked(prompt(), prompt(range(12)))
    trials[side].example_ids = frozenset(ALL[:10])
    assert ranking.lead(trials[1], trials[0], ALL).gain == pytest.approx(2 / 10)


def test_a_small_loss_is_forgiven_until_the_last_case():
    ranking, baseline, trial = ranked(prompt([0, 1, 2]), prompt([3, 4]))
    assert ranking.rejection(trial, baseline, ALL[:8]) is None
    assert data_of(ranking.rejection(trial, baseline, ALL)) == ("why_behind", {"loss": 0.05, "trial": 0, "cases": 20})


def test_a_clear_loss_is_rejected_early():
    ranking, baseline, trial = ranked(prompt(range(6)), prompt())
    assert data_of(ranking.rejection(trial, baseline, ALL[:8])) == (
        "why_behind",
        {"loss": 0.75, "trial": 0, "cases": 8},
    )


def test_a_tie_goes_to_the_cheaper_trial_and_else_to_the_incumbent():
    ranking, _, incumbent, same, cheaper = ranked(prompt(), prompt([0]), prompt([1]), prompt([1], tokens=9))
    assert data_of(ranking.rejection(same, incumbent, ALL)) == ("why_no_better", {"trial": 1})
    assert ranking.rejection(cheaper, incumbent, ALL) is None
    assert data_of(ranking.why_it_wins(cheaper, incumbent)) == ("why_cheaper", {"trial": 1, "gain": 0})


def test_being_cheaper_is_not_enough_to_replace_the_baseline():
    ranking, baseline, cheaper = ranked(prompt([0]), prompt([0], tokens=1))
    assert ranking.rejection(cheaper, baseline, ALL).kind == "trial.why_no_better_than_baseline"


def test_repairing_a_veto_wins_with_a_lower_score():
    ranking, baseline, trial = ranked(prompt(range(20), breaks=[0, 1]), prompt(range(10), breaks=[0]))
    assert ranking.rejection(trial, baseline, ALL) is None
    assert data_of(ranking.why_it_wins(trial, baseline)) == ("why_repairs", {"trial": 0, "gain": -0.5})


def test_showing_the_violating_case_as_an_example_is_no_repair():
    ranking, baseline, trial = ranked(prompt(range(20), breaks=[0]), prompt(range(10)))
    trial.example_ids = frozenset(["0"])
    why = ranking.rejection(trial, baseline, ALL)
    assert (why.kind, why.arguments["trial"]) == ("trial.why_behind", 0)


def test_the_first_cases_may_hold_all_the_violations_that_train_allows():
    ranking, _, trial = ranked(prompt(), prompt(breaks=range(5)), rule=MaxRate(max_rate=0.2))
    assert ranking.excess_violations(trial, ALL[:4]) == 0
    assert ranking.excess_violations(trial, ALL[:5]) == 1


def test_the_cap_on_false_positives_is_a_standard_error_lower_on_train():
    ranking, _, trial = ranked(prompt(), prompt(breaks=range(4)), veto=FALSE_POSITIVES, rule=MaxRate(max_rate=0.2))
    assert ranking.excess_violations(trial, ALL) == 2


def test_for_cost_a_trial_must_be_cheaper_and_have_a_real_chance():
    ranking, baseline, fine, poor, expensive = ranked(
        prompt(range(20)),
        prompt(range(18), tokens=5),
        prompt(range(10), tokens=1),
        prompt(range(20)),
        goal="cost",
        margin=0.2,
    )
    assert ranking.rejection(fine, baseline, ALL) is None
    assert ranking.rejection(poor, baseline, ALL).kind == "trial.why_hopeless"
    assert data_of(ranking.rejection(expensive, baseline, ALL)) == ("why_no_cheaper", {"trial": 0})
    assert sorted([poor, baseline, fine], key=lambda trial: ranking.rank(trial, baseline, ALL)) == [
        fine,
        baseline,
        poor,
    ]


@pytest.mark.parametrize(("goal", "perfect"), [("quality", True), ("cost", False)])
def test_a_full_score_is_perfect_only_when_the_goal_is_quality(goal, perfect):
    ranking, baseline = ranked(prompt(range(20)), goal=goal)
    assert ranking.is_perfect(baseline) is perfect


def test_the_front_leaves_out_a_trial_that_is_vetoed_or_both_more_expensive_and_worse():
    ranking, *trials = ranked(
        prompt(range(5)), prompt(range(9), tokens=20), prompt(range(4), tokens=15), prompt(range(20), [0], tokens=1)
    )
    assert [point.trial for point in pareto_front(task_for(CASES), trials, trials[1], ranking)] == [0, 1]


def test_a_trial_that_is_much_slower_or_saw_fewer_cases_pushes_none_off_the_front():
    ranking, baseline = ranked(prompt(range(5)))
    point = pareto_front(task_for(CASES), [baseline], baseline, ranking)[0].model_copy(update={"latency_ms": 100})
    better = {"objective": 1, "trial": 1}
    assert dominates(point.model_copy(update=better | {"latency_ms": 120}), point)
    assert not dominates(point.model_copy(update=better | {"latency_ms": 130}), point)
    assert not dominates(point.model_copy(update=better | {"cases": 16}), point)
