"""Statistics on plain numbers: confidence bounds and tests for paired differences, power, and stratified sampling."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from promptvet_metrics import Case
from promptvet_metrics.records import digest

# Every simulation starts from this seed, so that the same scores always give the same verdict.
SEED = 0
DIRICHLET_DRAWS = 200_000
SIGN_FLIPS = 20_000
# The chance of showing a true gain that `cases_needed` plans for.
POWER = 0.8
# A candidate with at least this chance of being confirmed counts as likely to be.
LIKELY = 0.8

StratumOf = Callable[[Case], Hashable]
"""Names the stratum that a case belongs to, such as its label."""


def by_group(differences: Iterable[tuple[Hashable, float]], digits: int = 12) -> list[float]:
    """Returns the mean difference of each group, since a group's cases are not independent."""
    groups = defaultdict(list)
    for group, difference in differences:
        groups[group].append(difference)
    return [round(fmean(members), digits) for members in groups.values()]


def spread(differences: Sequence[float]) -> float:
    """Returns their standard deviation. It is rounded, so that equal values have none."""
    return round(float(np.std(differences)), 12) if differences else 0


def standard_error(differences: Sequence[float], unseen_share: float = 1) -> float:
    """Returns the standard error of their mean. For a sample of a fixed set, `unseen_share` is the part left out."""
    return spread(differences) * math.sqrt(unseen_share / len(differences)) if differences else 0


def gaffke(differences: Sequence[float], alpha: float) -> tuple[float, float]:
    """Returns Gaffke's one-sided bounds on the mean, each at `alpha`. They assume only differences in [-1, 1]."""
    low = np.quantile(_dirichlet_means(differences, worst_case=-1), alpha)
    high = np.quantile(_dirichlet_means(differences, worst_case=1), 1 - alpha)
    return float(low), float(high)


def _dirichlet_means(differences: Sequence[float], worst_case: float) -> NDArray[np.float64]:
    """Returns means of the differences and one worst case, with random Dirichlet(1, …, 1) weights."""
    # Equal values share one draw, as the sum of their weights has a gamma distribution too.
    values, counts = np.unique(np.round([*differences, worst_case], 9), return_counts=True)
    random = np.random.default_rng(SEED)
    weighted_sums = np.zeros(DIRICHLET_DRAWS)
    total_weights = np.zeros(DIRICHLET_DRAWS)
    for value, count in zip(values, counts, strict=True):
        weights = random.standard_gamma(count, DIRICHLET_DRAWS)
        weighted_sums += value * weights
        total_weights += weights
    return weighted_sums / total_weights


def significant_losses(differences: Mapping[str, Sequence[float]], alpha: float, tolerated: float = 0) -> list[str]:
    """Returns the names whose mean loss is significantly above `tolerated`, with Holm's correction."""
    p_values = {name: _p_below(values, -tolerated) if fmean(values) < 0 else 1 for name, values in differences.items()}
    return holm(p_values, alpha)


def _p_below(differences: Sequence[float], limit: float) -> float:
    """Returns the smallest alpha at which Gaffke's upper bound is below `limit`."""
    return float(np.mean(_dirichlet_means(differences, worst_case=1) >= limit))


def holm(p_values: dict[str, float], alpha: float) -> list[str]:
    """Returns the names that stay significant under Holm's correction for multiple tests."""
    significant: list[str] = []
    for name in sorted(p_values, key=lambda name: p_values[name]):
        if p_values[name] > alpha / (len(p_values) - len(significant)):
            break
        significant.append(name)
    return significant


def is_below_zero(differences: Sequence[float], alpha: float) -> bool:
    """Returns whether a sign-flip test finds their mean below 0. It is for values with no known bounds, like costs."""
    # Imported late: it takes a second to load.
    from scipy.stats import permutation_test

    if len(differences) < 2:
        return False
    test = permutation_test(
        [differences],
        np.mean,
        permutation_type="samples",
        alternative="less",
        n_resamples=SIGN_FLIPS,
        batch=1000,
        rng=SEED,
    )
    return bool(test.pvalue <= alpha)


def luck_of_the_best(standard_error: float, candidates: int, alpha: float) -> float:
    """Returns how far picking the best of so many candidates can overstate its gain, all but `alpha` of the time."""
    return standard_error * NormalDist().inv_cdf(1 - alpha / max(1, candidates))


def unseen_rate(cases: int, alpha: float) -> float:
    """Returns the highest true rate that is compatible with seeing something in none of so many cases."""
    return float(1 - alpha ** (1 / cases)) if cases else 1.0


def smallest_gain(cases: int, alpha: float, bar: float) -> float | None:
    """Returns the gain whose lower bound clears `bar` when every case gains alike, or None if no gain does."""
    rate = unseen_rate(cases, alpha)
    return (bar + rate) / (1 - rate) if bar + 2 * rate < 1 else None


def cases_needed(headroom: float, spread: float, alpha: float) -> int:
    """Returns about how many cases show a gain that is `headroom` above the bar, four times in five."""
    z_score = NormalDist().inv_cdf(1 - alpha) + NormalDist().inv_cdf(POWER)
    without_noise = math.log(alpha) / math.log(1 - headroom / (1 + headroom))
    return math.ceil(without_noise + (z_score * spread / headroom) ** 2)


def cases_to_show_a_loss(alpha: float) -> int:
    """Returns the fewest cases on which losing every one is significant."""
    return math.ceil(math.log2(1 / alpha))


@dataclass(frozen=True)
class ComingLook:
    """The test on held-out cases that a finalist will face.

    It will have so many independent `cases`, and confirm a gain whose lower bound at `alpha` is above minus `margin`.
    """

    cases: int
    alpha: float
    margin: float

    def chance(self, gain: float, spread: float, seen: int) -> float:
        """Returns the chance of being confirmed, for a mean `gain` and standard deviation on `seen` train cases."""
        if not self.cases or not seen:
            return 0
        normal = NormalDist()
        one_case = 1 / self.cases
        # Close to Gaffke's bound, which adds one lost case, and is exact where all cases tie.
        noise = normal.inv_cdf(1 - self.alpha) * spread * math.sqrt(one_case)
        bound_below_mean = one_case + math.hypot(noise, unseen_rate(self.cases, self.alpha) - one_case)
        # The train cases may have missed a difference too.
        error = math.sqrt((spread**2 + 1 / seen) * (1 / seen + one_case))
        return normal.cdf((gain + self.margin - bound_below_mean) / error)


def doubt(chance: float) -> float:
    """Returns how far a chance is below `LIKELY`. It is 0 for all likely candidates, so cost decides among those."""
    return max(0, LIKELY - chance)


def stratified(cases: Sequence[Case], stratum_of: StratumOf, random: Random) -> list[Case]:
    """Returns the cases in a random order, along which each stratum is spread evenly."""
    shuffled = random.sample(cases, len(cases))
    positions = {place.case_id: place.position for place in _even_places(shuffled, stratum_of, random.random)}
    return sorted(cases, key=lambda case: positions[case.id])


def stable_sample(cases: Sequence[Case], size: int, stratum_of: StratumOf) -> list[Case]:
    """Returns a sample with one case of each stratum, and then each in proportion.

    The hash of a case's id decides, so a few new cases change few picks.
    """
    by_hash = sorted(cases, key=lambda case: digest(case.id))
    places = sorted(
        _even_places(by_hash, stratum_of, draw_offset=lambda: 0.5),
        key=lambda place: (not place.is_first, place.position, digest(place.case_id), place.case_id),
    )
    chosen = {place.case_id for place in places[:size]}
    return [case for case in cases if case.id in chosen]


class _Place(NamedTuple):
    """A case's `position` from 0 to 1, and whether it `is_first` in its stratum."""

    case_id: str
    is_first: bool
    position: float


def _even_places(cases: Iterable[Case], stratum_of: StratumOf, draw_offset: Callable[[], float]) -> Iterator[_Place]:
    """Yields a place for each case. Those of a stratum are evenly spaced, from an offset that is drawn for it."""
    strata = defaultdict(list)
    for case in cases:
        strata[stratum_of(case)].append(case)
    for members in strata.values():
        offset = draw_offset()
        for index, case in enumerate(members):
            yield _Place(case.id, is_first=index == 0, position=(index + offset) / len(members))
