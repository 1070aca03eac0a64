"""The test and the interval for macro-F1, which is no mean of cases."""

from collections.abc import Sequence

import numpy as np

from promptvet.evaluation.objectives import MacroF1
from promptvet.evaluation.records import Outcome
from promptvet_metrics.grading import ROUNDING

DRAWS = 20_000
BATCH = 500
SEED = 0

Group = Sequence[tuple[Outcome, Outcome]]


def resample(objective: MacroF1, groups: Sequence[Group], alpha: float) -> tuple[float, float]:
    """A paired bootstrap's bounds, by group. One leaves out 0 only if a paired permutation test agrees."""
    labels = objective.labels([old for group in groups for old, _ in group])
    before, after = (
        np.array([objective.tally([pair[side] for pair in group], labels) for group in groups]) for side in (0, 1)
    )
    f1, size, random = objective.of_tallies, len(groups), np.random.default_rng(SEED)
    observed = f1(after.sum(0)) - f1(before.sum(0))
    # SciPy's `permutation_test` takes four to seven times as long as this. Its `bootstrap` is quicker, but up
    # to 1,000 groups saves no more than its import takes, and its other draws would move the bounds of a rerun.
    resampled, permuted = [], []
    for _ in range(DRAWS // BATCH):
        weights = random.multinomial(size, np.full(size, 1 / size), BATCH)
        resampled.append(f1(np.tensordot(weights, after, 1)) - f1(np.tensordot(weights, before, 1)))
        swapped = np.tensordot(random.integers(0, 2, (BATCH, size)), after - before, 1)
        permuted.append(f1(after.sum(0) - swapped) - f1(before.sum(0) + swapped))
    low, high = map(float, np.quantile(np.concatenate(resampled), [alpha, 1 - alpha]))
    chance = np.concatenate([*permuted, [observed]])
    better, worse = np.mean(chance >= observed - ROUNDING), np.mean(chance <= observed + ROUNDING)
    return low if better <= alpha else min(low, 0), high if worse <= alpha else max(high, 0)
