"""How often 50 cases confirm a real gain of a noisy agent, by the number of attempts at each."""

import numpy as np

from experiments.benchmarks.harness.files import add_data_argument, print_table, read_jsonl
from experiments.benchmarks.harness.simulation import verdict_on_attempts

MATRIX = "tau2-prompt-scores/matrix.jsonl"
BASELINE = "seed"
BETTER = "cand_0007"


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--repeats", type=int, nargs="+", default=[1, 3, 5], help="attempts at each case")
    parser.add_argument("--runs", type=int, default=500, help="for each figure")


def run(options):
    """Prints the share of resamples that are confirmed, for the better candidate and for the baseline itself."""
    rates = pass_rates(read_jsonl(options.data / MATRIX))
    print(f"{BETTER} gains {np.mean(rates[BETTER] - rates[BASELINE]):+.3f} on {len(rates[BASELINE])} cases\n")

    def row(repeat):
        shares = (
            confirmed_share(rates[BASELINE], rates[name], repeat, draws_cases, options.runs)
            for name in (BETTER, BASELINE)
            for draws_cases in (False, True)
        )
        return [repeat, *(f"{share:.1%}" for share in shares)]

    header = ["Attempts", "Better: same cases", "Better: drawn cases", "Equal: same cases", "Equal: drawn cases"]
    print_table(header, map(row, options.repeats))


def pass_rates(rows):
    """Returns each candidate's pass rates, in the order of the cases' numbers."""
    return {
        row["id"]: np.array([row["pass_rates"][case] for case in sorted(row["pass_rates"], key=int)]) for row in rows
    }


def confirmed_share(before, after, repeat, draws_cases, runs):
    """Returns how often the verdict is `confirmed`, when each attempt passes with its case's rate.

    With `draws_cases`, each run also draws its cases, with replacement.
    """
    confirmed = 0
    for seed in range(runs):
        random = np.random.default_rng([repeat, draws_cases, seed])
        cases = random.integers(len(before), size=len(before)) if draws_cases else np.arange(len(before))
        passes = [random.random((len(cases), repeat)) < rates[cases, None] for rates in (before, after)]
        confirmed += verdict_on_attempts(*(side.tolist() for side in passes)) == "confirmed"
    return confirmed / runs
