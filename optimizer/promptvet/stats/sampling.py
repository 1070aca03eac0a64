"""Stratified sampling: orders of cases in which the first few stand for them all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from random import Random

from promptvet.hashing import digest
from promptvet_metrics import Case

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
