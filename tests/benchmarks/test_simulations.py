"""The simulations call internals of the search and the verdict, so these show that they still fit."""

import pytest

from experiments.benchmarks import cost_goal, false_verdicts, no_worse
from experiments.benchmarks.harness.simulation import STRATEGY_NAMES


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_the_simulation_lets_every_strategy_find_a_finalist(strategy):
    assert any(false_verdicts.simulate(0, seed, strategy) for seed in range(5))


def test_a_large_simulated_gain_is_found_and_confirmed():
    assert false_verdicts.simulate(35, 0, "native")[300] == "confirmed"


def test_a_challenger_that_loses_the_whole_margin_is_seldom_confirmed():
    assert sum(no_worse.confirms_a_loss(8, 100, seed) for seed in range(20)) <= 3


def test_a_good_cheaper_model_is_chosen_and_confirmed():
    assert cost_goal.simulate(cost_goal.sharing_luck, 0).confirmed_middle
