"""Shuffles cases so that the first few are a fair sample of them all."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from random import Random

from promptvet_metrics import Case


def stratified(cases: Sequence[Case], stratum_of: Callable[[Case], Hashable], random: Random) -> list[Case]:
    """Spreads each stratum evenly along the order."""
    strata = defaultdict(list)
    for case in random.sample(cases, len(cases)):
        strata[stratum_of(case)].append(case)
    places: dict[str, float] = {}
    for members in strata.values():
        offset = random.random()
        places |= {case.id: (index + offset) / len(members) for index, case in enumerate(members)}
    return sorted(cases, key=lambda case: places[case.id])
