"""How often the search and the verdict confirm a gain, on simulated scores where the truth is known."""

import json
from collections import Counter

import numpy as np
from scipy.stats import norm

from experiments.benchmarks.harness.files import add_work_option, print_table
from experiments.benchmarks.harness.simulation import (
    STRATEGY_NAMES,
    SimulatedPrompts,
    candidate_of,
    search_prompts,
    verdict_on_search,
)

TRAIN_CASES = 100
HELD_OUT_SIZES = (30, 100, 300)
VARIANTS = 8
BASELINE_ACCURACY = 0.6
BUDGET = 2000
# The share of what makes an answer right that is the case's own, and so the same for every prompt.
SHARED_VARIANCE = 0.5


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--strategies", nargs="+", choices=STRATEGY_NAMES, default=["native"])
    parser.add_argument("--gains", type=int, nargs="+", default=[0, 5, 10, 20], help="true gains, in points")
    parser.add_argument("--runs", type=int, default=1000, help="at each gain")
    add_work_option(parser)


def run(options):
    """Prints a table for each strategy. A row that has finished is kept in the work folder."""
    options.work.mkdir(parents=True, exist_ok=True)
    header = ["True gain", *(f"{size} cases" for size in HELD_OUT_SIZES), "Found on train", "Called overfit"]
    for strategy in options.strategies:
        print(strategy, end="\n\n")
        print_table(header, (_row(strategy, gain, options) for gain in options.gains))


def simulate(gain, seed, strategy):
    """Returns one run's verdict on each size of held-out set, or nothing if the baseline won on train.

    One variant is `gain` points better than the baseline, and the others are as good as it. Where there is a gain,
    a run that chooses another variant has no verdicts either.
    """
    random = np.random.default_rng([gain, seed])
    better = int(random.integers(1, VARIANTS + 1))
    accuracy = np.full(VARIANTS + 1, BASELINE_ACCURACY)
    accuracy[better] += gain / 100
    cases = TRAIN_CASES + sum(HELD_OUT_SIZES)
    shared = SHARED_VARIANCE**0.5 * random.normal(size=cases)
    noise = (1 - SHARED_VARIANCE) ** 0.5 * random.normal(size=(VARIANTS + 1, cases))
    runner = SimulatedPrompts((shared + noise < norm.ppf(accuracy)[:, None]).tolist(), BUDGET)

    search = search_prompts(runner, range(VARIANTS + 1), range(TRAIN_CASES), seed, strategy)
    finalist = runner.number(candidate_of(search.best))
    if finalist == 0 or (gain and finalist != better):
        return {}
    verdicts = {}
    start = TRAIN_CASES
    for size in HELD_OUT_SIZES:
        verdicts[size] = verdict_on_search(runner, search, range(start, start + size))
        start += size
    return verdicts


def _row(strategy, gain, options):
    saved = options.work / f"false-verdicts-{strategy}-{gain}-{options.runs}.json"
    if not saved.exists():
        saved.write_text(json.dumps(_count_outcomes(strategy, gain, options.runs)))
    counts = Counter(json.loads(saved.read_text()))
    return [
        f"{gain} points" if gain else "None",
        *(f"{counts[f'confirmed on {size}'] / options.runs:.1%}" for size in HELD_OUT_SIZES),
        f"{counts['found'] / options.runs:.1%}" if gain else "–",
        f"{counts[f'overfit on {HELD_OUT_SIZES[-1]}']} of {counts['found']}",
    ]


def _count_outcomes(strategy, gain, runs):
    counts = Counter()
    for seed in range(runs):
        if verdicts := simulate(gain, seed, strategy):
            counts["found"] += 1
            counts.update(f"{verdict} on {size}" for size, verdict in verdicts.items())
    return counts
