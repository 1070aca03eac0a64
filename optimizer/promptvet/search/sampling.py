"""Which train cases the proposer model may read, and which of them a search pays to score.

A rewrite tends to do well on the cases that its author has read, whether it learned from them or memorised them. So a
third of train is kept blind: the proposer model does not read it, and rewrites are judged there.

A search starts with the baseline scored on an `Opening` sample, and scores more cases only when it needs them. A
challenger is compared with the best trial so far on all the cases that the latter has been scored on.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from promptvet.stats import stratified
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of

BLIND_SHARE = 1 / 3


class TrainSplit(NamedTuple):
    """The train cases in two parts. Any prefix of either is a sample that is stratified by label."""

    readable: list[Case]
    blind: list[Case]


class Opening(NamedTuple):
    """How many cases of each part of a `TrainSplit` the baseline is scored on, before a strategy starts."""

    readable: int
    blind: int

    def cases(self, split: TrainSplit) -> list[Case]:
        """Returns those cases."""
        return split.readable[: self.readable] + split.blind[: self.blind]


def split_train(
    train: Sequence[Case], seed: int, group_of: Callable[[Case], str], blind_size: int | None = None
) -> TrainSplit:
    """Keeps up to `blind_size` cases blind, by default a third. Related cases, which share a group, stay together."""
    if blind_size is None:
        blind_size = round(BLIND_SHARE * len(train))
    labels = labels_of(train)
    order = stratified(train, lambda case: labels[case.id], Random(seed))
    groups = defaultdict(list)
    for case in order:
        groups[group_of(case)].append(case.id)
    blind_ids: set[str] = set()
    for ids in groups.values():
        if len(blind_ids) + len(ids) <= blind_size:
            blind_ids.update(ids)
    return TrainSplit(
        readable=[case for case in order if case.id not in blind_ids],
        blind=[case for case in order if case.id in blind_ids],
    )
