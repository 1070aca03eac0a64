"""Bounds on a gain, and what a number of cases can show."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

DRAWS = 200_000
SEED = 0
POWER = 0.8


def _weighted_means(differences: Sequence[float], added: float) -> NDArray[np.float64]:
    """Dirichlet(1, …, 1)-weighted means of the differences and one more. Equal values share one draw."""
    values, counts = np.unique(np.round([*differences, added], 9), return_counts=True)
    random = np.random.default_rng(SEED)
    total, weight = np.zeros(DRAWS), np.zeros(DRAWS)
    for value, count in zip(values, counts, strict=True):
        drawn = random.standard_gamma(count, DRAWS)
        total += value * drawn
        weight += drawn
    return total / weight


def gaffke(differences: Sequence[float], alpha: float) -> tuple[float, float]:
    """One-sided bounds on the mean, each at `alpha`. They assume only that differences lie in [-1, 1]."""
    low = np.quantile(_weighted_means(differences, -1), alpha)
    high = np.quantile(_weighted_means(differences, 1), 1 - alpha)
    return float(low), float(high)


def p_below(differences: Sequence[float], limit: float) -> float:
    """The smallest alpha at which the upper bound is below `limit`."""
    return float(np.mean(_weighted_means(differences, 1) >= limit))


def holm(p_values: dict[str, float], alpha: float) -> list[str]:
    """Those that stay significant once Holm's correction has allowed for there being several."""
    significant: list[str] = []
    for name in sorted(p_values, key=p_values.__getitem__):
        if p_values[name] > alpha / (len(p_values) - len(significant)):
            break
        significant.append(name)
    return significant


def unseen_rate(cases: int, alpha: float) -> float:
    """The highest true rate that is compatible with seeing something in none of `cases` cases."""
    return float(1 - alpha ** (1 / cases)) if cases else 1.0


def smallest_gain(cases: int, alpha: float, bar: float) -> float | None:
    """The gain whose lower bound clears `bar` when every case gains alike. None if no gain does."""
    rate = unseen_rate(cases, alpha)
    return (bar + rate) / (1 - rate) if bar + 2 * rate < 1 else None


def cases_needed(headroom: float, spread: float, alpha: float) -> int:
    """About how many cases show a gain that is `headroom` above the bar, four times in five."""
    z = NormalDist().inv_cdf(1 - alpha) + NormalDist().inv_cdf(POWER)
    noise_free = math.log(alpha) / math.log(1 - headroom / (1 + headroom))
    return math.ceil(noise_free + (z * spread / headroom) ** 2)


def cases_to_show_a_loss(alpha: float) -> int:
    """With fewer, even losing every case is not significant."""
    return math.ceil(math.log2(1 / alpha))


def luck_of_the_best(standard_error: float, candidates: int, alpha: float) -> float:
    """The luckiest of so many candidates is flattered by more than this at most `alpha` of the time."""
    return standard_error * NormalDist().inv_cdf(1 - alpha / max(1, candidates))
