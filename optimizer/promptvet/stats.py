"""Statistics on plain numbers: confidence bounds, paired differences, power and stratified sampling."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import NormalDist, fmean

import numpy as np
from numpy.typing import NDArray

from promptvet.hashing import digest
from promptvet_metrics import Case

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


FLIPS = 20_000


def by_group(differences: Iterable[tuple[Hashable, float]], digits: int = 12) -> list[float]:
    """The mean difference of each group, since a group's cases are not independent."""
    groups = defaultdict(list)
    for group, difference in differences:
        groups[group].append(difference)
    return [round(fmean(each), digits) for each in groups.values()]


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


LIKELY = 0.8


@dataclass(frozen=True)
class ComingLook:
    """It will have so many independent `cases`, and confirm a gain whose lower bound is above minus `margin`."""

    cases: int
    alpha: float
    margin: float

    def chance(self, gain: float, spread: float, seen: int) -> float:
        """For a mean `gain` on `seen` train cases, whose differences have the standard deviation `spread`."""
        if not self.cases or not seen:
            return 0
        normal, one_case = NormalDist(), 1 / self.cases
        # Close to Gaffke's bound, which adds one lost case, and is exact where all cases tie.
        noise = normal.inv_cdf(1 - self.alpha) * spread * math.sqrt(one_case)
        below_mean = one_case + math.hypot(noise, unseen_rate(self.cases, self.alpha) - one_case)
        # The train cases may have missed a difference too.
        error = math.sqrt((spread**2 + 1 / seen) * (1 / seen + one_case))
        return normal.cdf((gain + self.margin - below_mean) / error)


def doubt(chance: float) -> float:
    """0 for all that are likely to be confirmed, so that cost decides among those."""
    return max(0, LIKELY - chance)


StratumOf = Callable[[Case], Hashable]


def stratified(cases: Sequence[Case], stratum_of: StratumOf, random: Random) -> list[Case]:
    """A random order, along which each stratum is spread evenly."""
    spread = _spread(random.sample(cases, len(cases)), stratum_of, random.random)
    positions = {case.id: position for case, _, position in spread}
    return sorted(cases, key=lambda case: positions[case.id])


def stable_sample(cases: Sequence[Case], size: int, stratum_of: StratumOf) -> list[Case]:
    """One of each stratum, then each in proportion. A case's id decides, so a few new cases change few picks."""
    spread = _spread(sorted(cases, key=lambda case: digest(case.id)), stratum_of, lambda: 0.5)
    order = sorted((index > 0, position, digest(case.id), case.id) for case, index, position in spread)
    chosen = {case_id for *_, case_id in order[:size]}
    return [case for case in cases if case.id in chosen]


def _spread(
    cases: Iterable[Case], stratum_of: StratumOf, draw_offset: Callable[[], float]
) -> Iterator[tuple[Case, int, float]]:
    """Each case with its index in its stratum, and an evenly spaced position from 0 to 1."""
    strata = defaultdict(list)
    for case in cases:
        strata[stratum_of(case)].append(case)
    for members in strata.values():
        offset = draw_offset()
        yield from ((case, index, (index + offset) / len(members)) for index, case in enumerate(members))
