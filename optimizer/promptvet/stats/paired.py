"""Paired differences: each is a case's value after, less its value before."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from promptvet.results import Gain
from promptvet.stats.bounds import SEED, gaffke, holm, p_below

FLIPS = 20_000


def by_group(differences: Iterable[tuple[Hashable, float]], digits: int = 12) -> list[float]:
    """The mean difference of each group, since a group's cases are not independent."""
    groups = defaultdict(list)
    for group, difference in differences:
        groups[group].append(difference)
    return [round(fmean(each), digits) for each in groups.values()]


def paired_gain(differences: Sequence[float], alpha: float) -> Gain:
    low, high = gaffke(differences, alpha)
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    return Gain(mean=fmean(differences), low=low, high=high, better=better, worse=worse, alpha=alpha)


def significant_losses(differences: Mapping[str, Sequence[float]], alpha: float, tolerated: float = 0) -> list[str]:
    """The names whose mean loss is above `tolerated`, with Holm's correction for there being several."""
    return holm(
        {name: p_below(each, -tolerated) if fmean(each) < 0 else 1 for name, each in differences.items()}, alpha
    )


def spread(differences: Sequence[float]) -> float:
    """Their standard deviation. Rounded, so that equal values have none."""
    return round(float(np.std(differences)), 12) if differences else 0


def standard_error(differences: Sequence[float], unseen_share: float = 1) -> float:
    """Of their mean. For a sample of a fixed set, `unseen_share` is the part of the set that is not in it."""
    return spread(differences) * math.sqrt(unseen_share / len(differences)) if differences else 0


def is_below_zero(differences: Sequence[float], alpha: float) -> bool:
    """A sign-flip test of their mean, for values with no known bounds, such as costs."""
    # Imported late: it takes a second to load.
    from scipy.stats import permutation_test

    if len(differences) < 2:
        return False
    test = permutation_test(
        [differences], np.mean, permutation_type="samples", alternative="less", n_resamples=FLIPS, batch=1000, rng=SEED
    )
    return bool(test.pvalue <= alpha)
