"""How often `--no-worse` confirms a challenger that is worse by exactly the margin, on simulated scores."""

from statistics import fmean

import numpy as np
from scipy.stats import norm

from experiments.benchmarks.harness.files import print_table
from experiments.benchmarks.harness.simulation import DEFAULTS, SimulatedModels, choose_no_worse, verdict_on_model

BASELINE_ACCURACY = 0.83
TRAIN_CASES = 100
HELD_OUT_SIZES = (100, 600)
CHALLENGERS = (1, 8)


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--runs", type=int, default=1000, help="for each figure")


def run(options):
    """Prints the rate of false confirmations."""
    header = ["Challengers", *(f"{size} held-out cases" for size in HELD_OUT_SIZES)]
    print_table(header, (_row(challengers, options.runs) for challengers in CHALLENGERS))


def confirms_a_loss(challengers, held_out_size, seed):
    """Returns whether one run ends in `confirmed`. Half of what makes an answer right is the case's own."""
    random = np.random.default_rng([challengers, held_out_size, seed])
    cases = TRAIN_CASES + held_out_size
    accuracies = {"baseline": BASELINE_ACCURACY}
    accuracies |= {str(number): BASELINE_ACCURACY - DEFAULTS.margin for number in range(challengers)}
    shared = random.normal(size=cases)
    right = {
        model: (shared + random.normal(size=cases)) / 2**0.5 < norm.ppf(accuracy)
        for model, accuracy in accuracies.items()
    }
    runner = SimulatedModels(right, prices=dict.fromkeys(right, 1))
    held_out = range(TRAIN_CASES, cases)
    finalist = choose_no_worse(runner, list(right), range(TRAIN_CASES), held_out)
    return verdict_on_model(runner, "baseline", finalist, held_out, "no_worse") == "confirmed"


def _row(challengers, runs):
    rates = [fmean(confirms_a_loss(challengers, size, seed) for seed in range(runs)) for size in HELD_OUT_SIZES]
    return [challengers, *(f"{rate:.1%}" for rate in rates)]
