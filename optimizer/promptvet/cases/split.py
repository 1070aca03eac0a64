"""Divides cases into train and held out, and never moves one that the lock has placed."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from promptvet.cases.fields import DRAFT, is_generated, source_of, status_of
from promptvet.cases.identity import CaseIdentity, disjoint_set, input_hash, sets_of
from promptvet.cases.lock import Lock, open_lock
from promptvet.config.settings import Cases
from promptvet.errors import InputError
from promptvet.hashing import digest
from promptvet.notices import Notice, Warn, log_warning
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import normal

DEFAULT_SHARE = 0.3
ENOUGH_HELD_OUT = 30
MOST_JOINED_SHARE = 0.25
FEW_CASES = 4


@dataclass(frozen=True)
class Split:
    """Each side is sorted by id, so the order of a file's rows changes nothing.

    `waiting` are the ids of train cases that may be held out once a draft in their group is approved or rejected.
    Of those, the `returning` are in a group that has its place among the held-out cases already.
    """

    train: list[Case]
    holdout: list[Case]
    waiting: frozenset[str] = field(default=frozenset(), kw_only=True)
    returning: frozenset[str] = field(default=frozenset(), kw_only=True)

    def __post_init__(self) -> None:
        for side in (self.train, self.holdout):
            side.sort(key=lambda case: case.id)

    def side(self, name: str) -> list[Case]:
        if not (cases := {"train": self.train, "holdout": self.holdout, "all": self.train + self.holdout}.get(name)):
            raise InputError(f'--split: no case is in "{name}". Use train or all, or raise `cases.holdout`.')
        return cases


def held_out_size(total: int, share: float | None) -> int:
    if share is not None:
        return min(round(total * share), total - 1)
    return min(max(round(total * DEFAULT_SHARE), ENOUGH_HELD_OUT), total // 2)


def own_split(train: Sequence[Case], held_out: Sequence[Case], lock: Lock) -> Split:
    """The user's two files, but for the held-out cases that `cases add` has put in train."""
    # With no id column, editing any field changes the id. An input that no other case has still tells which it is.
    added, counts = set(lock.added.values()), Counter(map(input_hash, held_out) if lock.added else ())
    moved = {
        c.id for c in held_out if added and (key := input_hash(c)) in added and (c.id in lock.added or counts[key] == 1)
    }
    return Split([*train, *(c for c in held_out if c.id in moved)], [c for c in held_out if c.id not in moved])


def split_cases(
    cases: Sequence[Case],
    settings: Cases,
    group_of: Callable[[Case], str],
    lock: Lock,
    near: Callable[[Sequence[Case]], list[list[str]]] = lambda cases: [],
    placed_elsewhere: Callable[[Sequence[Case]], Mapping[str, str]] = lambda cases: {},
    target: int | None = None,
    warn: Warn = log_warning,
) -> Split:
    """Places the cases that are new to `lock`, whole groups at a time, and records them in it.

    `near` gives sets of near duplicates. A new one joins the others' side, but none that is placed moves for that.
    `placed_elsewhere` gives the sides that new cases already have in other experiments, which they keep.
    `target` replaces the number of cases that the settings would hold out.
    """
    groups = defaultdict(list)
    for case in cases:
        groups[group_of(case)].append(case)
    placed = _placed(cases, lock)
    if settings.holdout != 0 and (unplaced := [case for case in cases if not placed[case.id]]):
        placed |= placed_elsewhere(unplaced)
    train, held_out, new = [], [], []
    for name in sorted(groups, key=digest):
        group = groups[name]
        # A new id does not move the group that it joins.
        known = [case for case in group if case.id in lock.train or case.id in lock.holdout]
        sides = {placed[case.id] for case in known or group}
        if "train" in sides:
            train += group
        elif "holdout" in sides:
            held_out += group
        else:
            new.append(group)
    if moved := [case for case in train if placed[case.id] == "holdout"]:
        warn(Notice("warning.moved_to_train", count=len(moved)))

    if new:
        joining, new = _beside_near(new, near(cases), {case.id for case in train}, {case.id for case in held_out})
        held_out += joining
    share = settings.holdout if isinstance(settings.holdout, float) else None
    held_out += _draw(new, held_out, target or held_out_size(len(cases), share), cases, settings.slices)
    held_ids = {case.id for case in held_out}
    train = [case for case in cases if case.id not in held_ids]
    lock.place(*({case.id: input_hash(case) for case in side} for side in (train, held_out)))
    if (
        share is not None
        and not (settings.group_by or target)
        and abs(len(held_out) - share * len(cases)) > 1 + len(cases) / 20
    ):
        warn(Notice("warning.locked_share", share=share, held=len(held_out), cases=len(cases)))
    return Split(train, held_out)


def _placed(cases: Sequence[Case], lock: Lock) -> dict[str, str | None]:
    """Each case's side in the lock. Rows get renumbered, so its input counts for more than its id alone."""
    sides = {"train": lock.train, "holdout": lock.holdout}
    inputs = {side: set(entries.values()) for side, entries in sides.items()}

    def side_of(name: str, content: str) -> str | None:
        by_input = [side for side in sides if content in inputs[side]]
        by_id = [side for side in sides if name in sides[side]]
        by_both = [side for side in by_id if sides[side][name] == content]
        found = by_both or (by_input if len(by_input) == 1 else by_id)
        return found[0] if found else None

    return {case.id: side_of(case.id, input_hash(case)) for case in cases}


def _beside_near(
    groups: list[list[Case]], near: list[list[str]], train: set[str], held_out: set[str]
) -> tuple[list[Case], list[list[Case]]]:
    """Of the new groups: the cases that follow a held-out one, and the groups left to draw from. The rest are train."""
    number_of = {case.id: number for number, group in enumerate(groups) for case in group}
    most = max(FEW_CASES, (len(number_of) + len(train) + len(held_out)) * MOST_JOINED_SHARE)
    partition, sides = disjoint_set(range(len(groups))), defaultdict[int, set[str]](set)
    for ids in near:
        numbers = [number_of[each] for each in ids if each in number_of]
        placed = {side for side, own in (("train", train), ("holdout", held_out)) if not own.isdisjoint(ids)}
        for number in dict.fromkeys(numbers):
            sides[number] |= placed
            # Through `group_by`, common phrases could chain every case into one group.
            if sum(len(groups[n]) for n in partition.subset(numbers[0]) | partition.subset(number)) <= most:
                partition.merge(numbers[0], number)
    joining, free = [], []
    for numbers in sets_of(partition):
        members, beside = [case for n in numbers for case in groups[n]], set().union(*(sides[n] for n in numbers))
        if beside == {"holdout"}:
            joining += members
        elif not beside:
            free.append(members)
    return joining, free


def _draw(
    groups: list[list[Case]], held_out: list[Case], target: int, cases: Sequence[Case], slices: list[str]
) -> list[Case]:
    """Holds out groups until the target is met, each from the stratum that is furthest below its share."""
    labels = labels_of(cases)
    strata = {case.id: (labels[case.id], *(normal(case.get(name)) for name in slices)) for case in cases}
    sizes, taken = Counter(strata.values()), Counter(strata[case.id] for case in held_out)
    label_sizes, label_taken = Counter(labels.values()), Counter(labels[case.id] for case in held_out)
    waiting = defaultdict(list)
    for group in groups:
        waiting[min(strata[case.id] for case in group)].append(group)

    def surplus(stratum: tuple[str, ...]) -> tuple[float, str, tuple[str, ...]]:
        return round(taken[stratum] - target / len(cases) * sizes[stratum], 9), digest(stratum), stratum

    queues: defaultdict[str, list[tuple[float, str, tuple[str, ...]]]] = defaultdict(list)
    for stratum in waiting:
        heapq.heappush(queues[stratum[0]], surplus(stratum))

    def turn(label: str) -> tuple[float, float, str, str]:
        own, name, _ = queues[label][0]
        return own, label_taken[label] - target / len(cases) * label_sizes[label], name, label

    # A queue of strata for each label, under a queue of labels, so that a draw makes few entries stale.
    order, drawn = sorted(map(turn, queues)), list[Case]()
    while order and (missing := target - len(held_out) - len(drawn)) > 0:
        entry = heapq.heappop(order)
        is_due, queue = entry == turn(entry[-1]), queues[entry[-1]]
        stratum = (first := heapq.heappop(queue))[-1]
        if is_due and first == surplus(stratum):
            group = waiting[stratum].pop()
            if len(group) < 2 * missing and len(held_out) + len(drawn) + len(group) < len(cases):
                drawn += group
                taken.update(strata[case.id] for case in group)
                label_taken.update(labels[case.id] for case in group)
        if waiting[stratum]:
            heapq.heappush(queue, surplus(stratum))
        if queue:
            heapq.heappush(order, turn(entry[-1]))
    return drawn


@dataclass(frozen=True)
class CaseSet(Split):
    """`locations` gives each case's file and line, by its id. The `rejected` cases are on neither side."""

    identity: CaseIdentity
    locations: dict[str, str]
    rejected: list[Case] = field(default_factory=list)

    @property
    def all(self) -> list[Case]:
        return self.train + self.holdout

    def holdout_and(self, ids: Collection[str]) -> list[Case]:
        return self.holdout + [case for case in self.train if case.id in ids]

    @cached_property
    def near(self) -> list[list[str]]:
        return self.identity.near(self.all)

    @cached_property
    def confirmable(self) -> list[Case]:
        """The held-out cases that are no copy of a train case, exact or near, and share no group with one."""
        return self.identity.unseen(self.holdout, self.train)

    def held_out_with(self, trained: Sequence[Case], added: Sequence[Case]) -> list[Case]:
        """The held-out cases that are among the `trained`, nearly copy one, or share a group with such a case."""
        ids, everything = {case.id for case in trained}, [*self.all, *added]
        ids |= {each for near in self.identity.near(everything) if ids.intersection(near) for each in near}
        groups = {self.identity.group(case) for case in everything if case.id in ids}
        return [case for case in self.holdout if self.identity.group(case) in groups]

    @cached_property
    def observations(self) -> dict[str, str]:
        """Which independent observation each confirmable case is part of."""
        return self.identity.observations(self.confirmable)


@dataclass(frozen=True)
class TrainOnly:
    """Ids of cases that cannot be held out, in whole groups.

    `for_good` have been used, or derive from a train case that is gone. `for_now` wait for a draft's approval.
    """

    for_good: frozenset[str]
    for_now: frozenset[str]

    def __contains__(self, case: Case) -> bool:
        return case.id in self.for_good or case.id in self.for_now


def train_only(
    cases: Sequence[Case], identity: CaseIdentity, lock: Lock, others: Sequence[Lock], searched: Collection[str]
) -> TrainOnly:
    """`others` are other experiments' locks. Their ids may mean other cases, unless a generator made them.

    `searched` are the ids that searches had in train, which the lock of a split of the user's own does not keep.
    """
    wordings = {each for one in (lock, *others) for each in one.used_drafts.values()}
    used_elsewhere = {name for one in others for name in one.used_drafts}
    present = {case.id for case in cases}

    def is_used(case: Case) -> bool:
        if case.id in lock.used_drafts or (is_generated(case) and case.id in used_elsewhere):
            return True
        return bool(wordings) and identity.wording(case) in wordings

    def has_lost_its_source(case: Case) -> bool:
        source = source_of(case)
        return source not in present and any(source in each for each in (lock.train, lock.used_drafts, searched))

    for_good = with_their_groups([c for c in cases if is_used(c) or has_lost_its_source(c)], cases, identity)
    for_now = with_their_groups([case for case in cases if status_of(case) == DRAFT], cases, identity)
    return TrainOnly(for_good, for_now - for_good)


def derived_from(ids: Collection[str], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    return with_their_groups([case for case in cases if source_of(case) in ids], cases, identity)


def record_use(scored: Iterable[Case], cases: CaseSet, lock_path: Path) -> None:
    """Notes the drafts, and the cases that wait for one, that are about to be scored, with their groups.

    The lock outlasts `clean`, and is committed.
    """
    if used := [case for case in scored if status_of(case) == DRAFT or case.id in cases.waiting]:
        ids = with_their_groups(used, cases.train, cases.identity)
        with open_lock(lock_path) as lock:
            lock.used_drafts |= {case.id: cases.identity.wording(case) for case in cases.train if case.id in ids}


def with_their_groups(some: Sequence[Case], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    groups = set(map(identity.group, some))
    return frozenset(case.id for case in cases if groups and identity.group(case) in groups)
