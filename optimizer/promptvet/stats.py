"""The statistics behind the verdict and the search, in three sections: tests, planning, and stratified sampling.

Two prompts are compared on the same test cases. A "difference" is the new prompt's score on a case minus the old
prompt's, so it lies in [-1, 1], and the "gain" is the mean difference. A gain is confirmed when its lower confidence
bound is above a "bar", such as 0. `alpha` is the significance level. For 12 wins, 1 loss and 37 ties, a gain of 0.22:

    >>> low, high = gaffke([Draw(1)] * 12 + [Draw(-1)] + [Draw(0)] * 37, alpha=0.05)
    >>> round(low, 2), round(high, 2)
    (0.09, 0.35)
"""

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


class Draw(NamedTuple):
    """One independent observation: the mean `difference` on a group of related cases, and the group's `size`."""

    difference: float
    size: int = 1


def by_group(differences: Iterable[tuple[Hashable, float]], digits: int = 12) -> list[Draw]:
    """Returns one draw for each group in the (group, difference) pairs, since related cases are not independent."""
    groups = defaultdict(list)
    for group, difference in differences:
        groups[group].append(difference)
    return [Draw(round(fmean(members), digits), len(members)) for members in groups.values()]


def mean_over_cases(draws: Sequence[Draw]) -> float:
    """Returns the mean difference over all the cases of the draws, so each draw is weighted by its size."""
    return fmean([draw.difference for draw in draws], weights=[draw.size for draw in draws])


def spread(differences: Sequence[float]) -> float:
    """Returns the standard deviation of the differences. Rounding makes it exactly 0 when they are all equal."""
    return round(float(np.std(differences)), 12) if differences else 0


def standard_error(differences: Sequence[float], unseen_share: float = 1) -> float:
    """Returns the standard error of the mean difference.

    For a sample of a fixed set, `unseen_share` is the share not sampled: the finite population correction.
    """
    return spread(differences) * math.sqrt(unseen_share / len(differences)) if differences else 0


def gaffke(draws: Sequence[Draw], alpha: float) -> tuple[float, float]:
    """Returns Gaffke's lower and upper confidence bounds on the mean difference, each one-sided at `alpha`.

    The method is a Bayesian bootstrap with one extra draw at the worst possible value. It assumes only that the
    differences lie in [-1, 1], and not that they are normally distributed.

    Draws are weighted by their size. Each bound must also hold with equal weights, or luck on one large group, such as
    60 copies of a question, could pass for proof.
    """
    low = min(np.quantile(means, alpha) for means in _dirichlet_means(draws, worst_case=-1))
    high = max(np.quantile(means, 1 - alpha) for means in _dirichlet_means(draws, worst_case=1))
    return float(low), float(high)


def _dirichlet_means(draws: Sequence[Draw], worst_case: float) -> list[NDArray[np.float64]]:
    """Returns many means of the draws and `worst_case`, with random Dirichlet(1, …, 1) weights.

    If the draws differ in size, a second array has the same means with each weight multiplied by the size. The worst
    case then has the mean size.
    """
    sizes = [draw.size for draw in draws] or [1]
    has_one_size = len(set(sizes)) == 1
    # Dirichlet weights are gamma variates divided by their sum. For speed, equal draws share one variate, since a sum
    # of gamma variates has a gamma distribution too.
    distinct, counts = np.unique(np.round([*draws, (worst_case, fmean(sizes))], 9), axis=0, return_counts=True)
    random = np.random.default_rng(SEED)
    sums, weights, sized_sums, sized_weights = np.zeros((4, DIRICHLET_DRAWS))
    for (difference, size), count in zip(distinct, counts, strict=True):
        variates = random.standard_gamma(count, DIRICHLET_DRAWS)
        sums += difference * variates
        weights += variates
        if not has_one_size:
            sized_sums += difference * size * variates
            sized_weights += size * variates
    return [sums / weights] if has_one_size else [sums / weights, sized_sums / sized_weights]


def significant_losses(draws: Mapping[str, Sequence[Draw]], alpha: float, tolerated: float = 0) -> list[str]:
    """Returns the names of the sets of draws whose mean loss is significantly above `tolerated`.

    Holm's correction accounts for the number of sets.
    """
    p_values = {name: _p_below(group, -tolerated) if mean_over_cases(group) < 0 else 1 for name, group in draws.items()}
    return holm(p_values, alpha)


def _p_below(draws: Sequence[Draw], limit: float) -> float:
    """Returns the p-value for a mean below `limit`: the smallest alpha at which Gaffke's upper bound is below it."""
    return max(float(np.mean(means >= limit)) for means in _dirichlet_means(draws, worst_case=1))


def holm(p_values: dict[str, float], alpha: float) -> list[str]:
    """Returns the names that stay significant under Holm's correction for multiple tests."""
    significant: list[str] = []
    for name in sorted(p_values, key=lambda name: p_values[name]):
        if p_values[name] > alpha / (len(p_values) - len(significant)):
            break
        significant.append(name)
    return significant


def is_below_zero(draws: Sequence[Draw], alpha: float) -> bool:
    """Returns whether a sign-flip test finds the mean difference below 0. It suits unbounded values, such as costs."""
    # Imported late: it takes a second to load.
    from scipy.stats import permutation_test

    if len(draws) < 2:
        return False
    test = permutation_test(
        [[draw.difference * draw.size for draw in draws]],
        np.mean,
        permutation_type="samples",
        alternative="less",
        n_resamples=SIGN_FLIPS,
        batch=1000,
        rng=SEED,
    )
    return bool(test.pvalue <= alpha)


def winners_curse(standard_error: float, candidates: int, alpha: float) -> float:
    """Returns a bound on the winner's curse: how far picking the best of several candidates can overstate its gain.

    The bound holds with probability 1 - `alpha`, by Bonferroni's correction.
    """
    return standard_error * NormalDist().inv_cdf(1 - alpha / max(1, candidates))


# --- Planning: what a number of cases can show ---

# The statistical power that `cases_needed` plans for: the chance of confirming a true gain.
POWER = 0.8
# A candidate with at least this chance of being confirmed counts as likely to be.
LIKELY = 0.8


def unseen_rate(cases: int, alpha: float) -> float:
    """Returns the upper confidence bound on the rate of an event that occurred in none of so many cases.

    At an alpha of 0.05 this is the "rule of three": about 3 / `cases`.
    """
    return float(1 - alpha ** (1 / cases)) if cases else 1.0


def smallest_gain(cases: int, alpha: float, bar: float) -> float | None:
    """Returns the smallest gain that so many cases can confirm above `bar`, or None if they can confirm none.

    It assumes that every case gains the same. The bound still allows for a total loss on `unseen_rate` of all cases.
    """
    rate = unseen_rate(cases, alpha)
    return (bar + rate) / (1 - rate) if bar + 2 * rate < 1 else None


def cases_needed(headroom: float, spread: float, alpha: float, bar: float = 0) -> int:
    """Estimates how many cases would confirm a gain that is `headroom` above the `bar`, with probability `POWER`.

    It adds the cases needed if all gained the same (`smallest_gain`, inverted) to the usual sample size for differences
    with the standard deviation `spread`.
    """
    z_score = NormalDist().inv_cdf(1 - alpha) + NormalDist().inv_cdf(POWER)
    # A margin of 1 would leave no rate at all.
    rate = min(0.5, headroom / (1 + bar + headroom))
    without_noise = math.log(alpha) / math.log(1 - rate)
    return math.ceil(without_noise + (z_score * spread / headroom) ** 2)


def cases_to_show_a_loss(alpha: float) -> int:
    """Returns the fewest cases on which losing every one is significant. By chance, n losses have probability 2^-n."""
    return math.ceil(math.log2(1 / alpha))


@dataclass(frozen=True)
class ComingLook:
    """The "look" that the search's best candidate will face: one significance test on the held-out cases.

    The test has `cases` independent cases, and passes if the gain's lower bound at `alpha` is above `-margin`.
    """

    cases: int
    alpha: float
    margin: float

    def chance(self, gain: float, spread: float, seen: int) -> float:
        """Estimates the chance of passing, from a candidate's mean `gain` and its `spread` on `seen` train cases."""
        if not self.cases or not seen:
            return 0
        normal = NormalDist()
        one_case = 1 / self.cases
        # Approximates how far Gaffke's bound, with its one extra lost case, lies below the mean. It is exact when all
        # cases tie.
        noise = normal.inv_cdf(1 - self.alpha) * spread * math.sqrt(one_case)
        bound_below_mean = one_case + math.hypot(noise, unseen_rate(self.cases, self.alpha) - one_case)
        # Both the train and the held-out mean are noisy. The variance gets an extra 1 / seen, since the train cases
        # may have missed a rare difference.
        error = math.sqrt((spread**2 + 1 / seen) * (1 / seen + one_case))
        return normal.cdf((gain + self.margin - bound_below_mean) / error)


def shortfall(chance: float) -> float:
    """Returns how far a chance is below `LIKELY`. It is 0 for all likely candidates, so cost decides among those."""
    return max(0, LIKELY - chance)


# --- Stratified sampling ---

StratumOf = Callable[[Case], Hashable]
"""A function that returns a case's stratum: the class, such as its label, that a sample should represent."""


def stratified(cases: Sequence[Case], stratum_of: StratumOf, random: Random) -> list[Case]:
    """Shuffles the cases so that each stratum is spread evenly. Any prefix of the result is a stratified sample."""
    shuffled = random.sample(cases, len(cases))
    positions = {place.case_id: place.position for place in _even_places(shuffled, stratum_of, random.random)}
    return sorted(cases, key=lambda case: positions[case.id])


def stable_sample(cases: Sequence[Case], size: int, stratum_of: StratumOf) -> list[Case]:
    """Returns a stratified sample of `size` cases: first one from each stratum, and then the rest in proportion.

    Cases are picked by the hash of their id, so adding a few cases changes few of the picks.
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
    """Yields a place for each case. A stratum's cases are evenly spaced, starting from an offset drawn for it.

    With an offset of 0.5, a stratum of two cases gets the positions 0.25 and 0.75.
    """
    strata = defaultdict(list)
    for case in cases:
        strata[stratum_of(case)].append(case)
    for members in strata.values():
        offset = draw_offset()
        for index, case in enumerate(members):
            yield _Place(case.id, is_first=index == 0, position=(index + offset) / len(members))
