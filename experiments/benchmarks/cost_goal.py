"""How often `goal: cost` finds and confirms a cheaper model that is good enough, on simulated scores."""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from experiments.benchmarks.harness.files import print_table
from experiments.benchmarks.harness.simulation import SimulatedModels, search_for_cost, verdict_on_model

# The large model is the baseline, and the middle one is the right choice.
ACCURACIES = {"large": 0.83, "middle": 0.82, "small": 0.62}
PRICES = {"large": 1, "middle": 0.1, "small": 0.03}
CASES = 800
TRAIN = range(200)
HELD_OUT = range(200, CASES)
BUDGET = 2000


class CostRun(NamedTuple):
    """What came of one search. `confirmable` is whether the middle model would be confirmed as the finalist."""

    chose_middle: bool
    confirmed_middle: bool
    confirmable: bool
    small_share_of_calls: float


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--runs", type=int, default=200, help="for each row")


def run(options):
    """Prints a row for each way in which the models' answers are related."""
    header = ["Models", "Middle is the finalist", "Confirmed", "If always the finalist", "Small's calls, mean", "Most"]
    scenarios = {"Share their luck on 4 of 5": sharing_luck, "Differ on 1 of 5": often_differing}
    print_table(header, (_row(name, scenario, options.runs) for name, scenario in scenarios.items()))


def sharing_luck(random):
    """Returns which cases each model passes. On four of five they share one draw, and on the fifth each has its own."""
    is_shared = random.random(CASES) < 0.8
    shared = random.random(CASES)
    return {
        model: np.where(is_shared, shared, random.random(CASES)) < accuracy for model, accuracy in ACCURACIES.items()
    }


def often_differing(random):
    """Returns which cases each model passes. On one of five, exactly one of the large and the middle model does."""
    draw = random.random(CASES)
    return {
        "large": draw < ACCURACIES["large"],
        "middle": (draw > 0.105) & (draw < 0.925),
        "small": draw < ACCURACIES["small"],
    }


def simulate(scenario, seed):
    """Returns what came of one search and its verdict."""
    right = scenario(np.random.default_rng(seed))
    runner = SimulatedModels(right, PRICES, budget=BUDGET - 2 * len(HELD_OUT))
    finalist = search_for_cost(runner, list(PRICES), TRAIN, HELD_OUT, seed)
    is_confirmed = finalist != "large" and _is_confirmed(runner, finalist)
    return CostRun(
        chose_middle=finalist == "middle",
        confirmed_middle=finalist == "middle" and is_confirmed,
        confirmable=_is_confirmed(SimulatedModels(right, PRICES), "middle"),
        small_share_of_calls=runner.calls["small"] / runner.calls.total(),
    )


def _is_confirmed(runner, model):
    return verdict_on_model(runner, "large", model, HELD_OUT, "cheaper") == "confirmed"


def _row(name, scenario, runs):
    outcomes = [simulate(scenario, seed) for seed in range(runs)]
    means = [fmean(column) for column in zip(*outcomes, strict=True)]
    largest_share = max(outcome.small_share_of_calls for outcome in outcomes)
    return [name, *(f"{figure:.1%}" for figure in [*means, largest_share])]
