"""Divides cases into train and held out, by whole groups, and never moves one that the lock has placed."""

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
from promptvet.notices import Notice, Warn, log_warning
from promptvet_metrics import Case
from promptvet_metrics.records import digest, labels_of, normal

DEFAULT_SHARE = 0.3
# By default at least this many cases are held out, unless that is over half of them.
MIN_HELD_OUT = 30
# Near duplicates join groups until they hold this share of all cases, or MIN_JOINED_CASES if that is more.
MAX_JOINED_SHARE = 0.25
MIN_JOINED_CASES = 4

Stratum = tuple[str, ...]
"""A case's label, and then its value for each slice."""


@dataclass(frozen=True)
class Split:
    """The train cases and the held-out cases. Each side is sorted by id, so the order of rows changes nothing.

    Attributes:
        waiting: The ids of train cases that may be held out once a draft in their group is approved or rejected.
        returning: Those of the waiting whose group has its place among the held-out cases already.
    """

    train: list[Case]
    holdout: list[Case]
    waiting: frozenset[str] = field(default=frozenset(), kw_only=True)
    returning: frozenset[str] = field(default=frozenset(), kw_only=True)

    def __post_init__(self) -> None:
        for side in (self.train, self.holdout):
            side.sort(key=lambda case: case.id)

    def side(self, name: str) -> list[Case]:
        """Returns the cases in "train", "holdout" or "all". Raises InputError if there are none."""
        cases = {"train": self.train, "holdout": self.holdout, "all": self.train + self.holdout}.get(name)
        if not cases:
            raise InputError(f'--split: no case is in "{name}". Use train or all, or raise `cases.holdout`.')
        return cases


@dataclass(frozen=True)
class CaseSet(Split):
    """An experiment's cases: their split, and the rules that tell them apart.

    Attributes:
        locations: Each case's file and line, by id.
        rejected: The cases that a reviewer has rejected, which are on neither side.
    """

    identity: CaseIdentity
    locations: dict[str, str]
    rejected: list[Case] = field(default_factory=list)

    @property
    def all(self) -> list[Case]:
        """The cases of both sides."""
        return self.train + self.holdout

    @cached_property
    def near(self) -> list[list[str]]:
        """The sets of ids of cases that are the same or nearly so."""
        return self.identity.near(self.all)

    @cached_property
    def confirmable(self) -> list[Case]:
        """The held-out cases that are no copy of a train case, exact or near, and share no group with one."""
        return self.identity.unseen(self.holdout, self.train)

    @cached_property
    def observations(self) -> dict[str, str]:
        """The independent observation that each confirmable case is part of, by id."""
        return self.identity.observations(self.confirmable)

    def holdout_and(self, ids: Collection[str]) -> list[Case]:
        """Returns the held-out cases, and the train cases with these ids."""
        return self.holdout + [case for case in self.train if case.id in ids]

    def held_out_with(self, trained: Sequence[Case], added: Sequence[Case]) -> list[Case]:
        """Returns the held-out cases that are among the `trained`, nearly copy one, or share a group with such a case.

        `added` are cases that are about to join the set.
        """
        cases = [*self.all, *added]
        trained_ids = {case.id for case in trained}
        copies = [ids for ids in self.identity.near(cases) if trained_ids.intersection(ids)]
        related_ids = trained_ids.union(*copies)
        groups = {self.identity.group(case) for case in cases if case.id in related_ids}
        return [case for case in self.holdout if self.identity.group(case) in groups]


@dataclass(frozen=True)
class TrainOnly:
    """The ids of the cases that cannot be held out, in whole groups.

    Attributes:
        for_good: Those that a run has used as drafts, or that derive from a train case that is gone.
        for_now: Those that wait for a draft's approval.
    """

    for_good: frozenset[str]
    for_now: frozenset[str]

    def __contains__(self, case: Case) -> bool:
        return case.id in self.for_good or case.id in self.for_now


def held_out_size(total: int, share: float | None) -> int:
    """Returns how many of `total` cases to hold out, for the user's `share` or by default."""
    if share is not None:
        return min(round(total * share), total - 1)
    return min(max(round(total * DEFAULT_SHARE), MIN_HELD_OUT), total // 2)


def own_split(train: Sequence[Case], held_out: Sequence[Case], lock: Lock) -> Split:
    """Returns the split that the user's own files make, but with the cases from `cases add` in train."""
    if not lock.added:
        return Split(list(train), list(held_out))
    added_inputs = set(lock.added.values())
    input_counts = Counter(map(input_hash, held_out))

    def was_added(case: Case) -> bool:
        # With no id column, editing any field changes the id. An input that no other case has still tells which it is.
        hashed = input_hash(case)
        return hashed in added_inputs and (case.id in lock.added or input_counts[hashed] == 1)

    moved = [case for case in held_out if was_added(case)]
    moved_ids = {case.id for case in moved}
    return Split([*train, *moved], [case for case in held_out if case.id not in moved_ids])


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
    """Places the cases that are new to `lock`, whole groups at a time, records them in it, and returns the split.

    Args:
        near: Gives sets of near duplicates. A new one joins the others' side, but none that is placed moves for that.
        placed_elsewhere: Gives the sides that new cases already have in other experiments, which they keep.
        target: Replaces the number of cases that the settings would hold out.
    """
    sides = _locked_sides(cases, lock)
    unplaced = [case for case in cases if not sides[case.id]]
    if unplaced and settings.holdout != 0:
        sides |= placed_elsewhere(unplaced)
    train, held_out, new_groups = _sort_groups(cases, group_of, sides, lock)
    if moved := [case for case in train if sides[case.id] == "holdout"]:
        warn(Notice("warning.moved_to_train", count=len(moved)))

    if new_groups:
        followers, new_groups = _follow_near_duplicates(new_groups, near(cases), train, held_out)
        held_out += followers
    share = settings.holdout if isinstance(settings.holdout, float) else None
    held_out += _draw(new_groups, held_out, target or held_out_size(len(cases), share), cases, settings.slices)
    held_out_ids = {case.id for case in held_out}
    train = [case for case in cases if case.id not in held_out_ids]
    lock.place({case.id: input_hash(case) for case in train}, {case.id: input_hash(case) for case in held_out})

    if share is not None and not settings.group_by and not target:
        tolerance = 1 + len(cases) / 20
        if abs(len(held_out) - share * len(cases)) > tolerance:
            warn(Notice("warning.locked_share", share=share, held=len(held_out), cases=len(cases)))
    return Split(train, held_out)


def train_only(
    cases: Sequence[Case], identity: CaseIdentity, lock: Lock, others: Sequence[Lock], searched: Collection[str]
) -> TrainOnly:
    """Returns the cases that cannot be held out, because of a draft or a lost source in their group.

    Args:
        others: Other experiments' locks. Their ids may mean other cases, unless a generator made them.
        searched: The ids that searches had in train, which the lock of a split of the user's own does not keep.
    """
    used_wordings = {wording for any_lock in (lock, *others) for wording in any_lock.used_drafts.values()}
    used_elsewhere = {case_id for other in others for case_id in other.used_drafts}
    present_ids = {case.id for case in cases}

    def is_used(case: Case) -> bool:
        if case.id in lock.used_drafts or (is_generated(case) and case.id in used_elsewhere):
            return True
        return bool(used_wordings) and identity.wording(case) in used_wordings

    def has_lost_its_source(case: Case) -> bool:
        source = source_of(case)
        return source not in present_ids and any(source in ids for ids in (lock.train, lock.used_drafts, searched))

    seen = [case for case in cases if is_used(case) or has_lost_its_source(case)]
    drafts = [case for case in cases if status_of(case) == DRAFT]
    for_good = with_their_groups(seen, cases, identity)
    return TrainOnly(for_good, with_their_groups(drafts, cases, identity) - for_good)


def derived_from(ids: Collection[str], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    """Returns the ids of the cases whose source is one of `ids`, and of the others in their groups."""
    return with_their_groups([case for case in cases if source_of(case) in ids], cases, identity)


def with_their_groups(members: Sequence[Case], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    """Returns the ids of those `cases` that share a group with one of the `members`."""
    groups = set(map(identity.group, members))
    if not groups:
        return frozenset()
    return frozenset(case.id for case in cases if identity.group(case) in groups)


def record_use(scored: Iterable[Case], cases: CaseSet, lock_path: Path) -> None:
    """Records the drafts, and the cases that wait for one, that are about to be scored, with their groups.

    They go in the lock and not the journal, since the lock outlasts `clean` and is committed.
    """
    if used := [case for case in scored if status_of(case) == DRAFT or case.id in cases.waiting]:
        ids = with_their_groups(used, cases.train, cases.identity)
        with open_lock(lock_path) as lock:
            lock.used_drafts |= {case.id: cases.identity.wording(case) for case in cases.train if case.id in ids}


def _locked_sides(cases: Sequence[Case], lock: Lock) -> dict[str, str | None]:
    """Returns each case's side in the lock. Rows get renumbered, so its input counts for more than its id alone."""
    sides = {"train": lock.train, "holdout": lock.holdout}
    inputs = {side: set(entries.values()) for side, entries in sides.items()}

    def side_of(case: Case) -> str | None:
        hashed = input_hash(case)
        by_input = [side for side in sides if hashed in inputs[side]]
        by_id = [side for side in sides if case.id in sides[side]]
        by_both = [side for side in by_id if sides[side][case.id] == hashed]
        if by_both:
            return by_both[0]
        if len(by_input) == 1:
            return by_input[0]
        return by_id[0] if by_id else None

    return {case.id: side_of(case) for case in cases}


def _sort_groups(
    cases: Sequence[Case], group_of: Callable[[Case], str], sides: Mapping[str, str | None], lock: Lock
) -> tuple[list[Case], list[Case], list[list[Case]]]:
    """Returns the cases of the groups that are in train, those of the held-out groups, and the groups with no side."""
    groups = defaultdict(list)
    for case in cases:
        groups[group_of(case)].append(case)
    train = []
    held_out = []
    new_groups = []
    for name in sorted(groups, key=digest):
        group = groups[name]
        # A new id does not move the group that it joins.
        known = [case for case in group if case.id in lock.train or case.id in lock.holdout]
        group_sides = {sides[case.id] for case in known or group}
        if "train" in group_sides:
            train += group
        elif "holdout" in group_sides:
            held_out += group
        else:
            new_groups.append(group)
    return train, held_out, new_groups


def _follow_near_duplicates(
    groups: list[list[Case]], near: list[list[str]], train: list[Case], held_out: list[Case]
) -> tuple[list[Case], list[list[Case]]]:
    """Returns the cases of the new `groups` that follow a held-out near duplicate, and the groups left to draw from.

    Groups with near duplicates in common become one. Those that nearly copy a train case are in neither list.
    """
    group_index = {case.id: index for index, group in enumerate(groups) for case in group}
    ids_by_side = {"train": {case.id for case in train}, "holdout": {case.id for case in held_out}}
    max_joined = max(MIN_JOINED_CASES, (len(group_index) + len(train) + len(held_out)) * MAX_JOINED_SHARE)
    partition = disjoint_set(range(len(groups)))
    sides_near: defaultdict[int, set[str]] = defaultdict(set)
    for ids in near:
        indexes = [group_index[case_id] for case_id in ids if case_id in group_index]
        sides = {side for side, side_ids in ids_by_side.items() if not side_ids.isdisjoint(ids)}
        for index in dict.fromkeys(indexes):
            sides_near[index] |= sides
            # Through `group_by`, common phrases could chain every case into one group.
            joined = partition.subset(indexes[0]) | partition.subset(index)
            if sum(len(groups[member]) for member in joined) <= max_joined:
                partition.merge(indexes[0], index)
    followers = []
    free_groups = []
    for indexes in sets_of(partition):
        members = [case for index in indexes for case in groups[index]]
        sides = {side for index in indexes for side in sides_near[index]}
        if sides == {"holdout"}:
            followers += members
        elif not sides:
            free_groups.append(members)
    return followers, free_groups


def _draw(
    groups: list[list[Case]], held_out: list[Case], target: int, cases: Sequence[Case], slices: list[str]
) -> list[Case]:
    """Returns the cases of the groups to hold out, so that with those `held_out` already they number about `target`.

    It is a stratified sample: each group comes from the stratum that is furthest below its share.
    """
    labels = labels_of(cases)
    strata = {case.id: (labels[case.id], *(normal(case.get(name)) for name in slices)) for case in cases}
    stratum_sizes = Counter(strata.values())
    stratum_taken = Counter(strata[case.id] for case in held_out)
    label_sizes = Counter(labels.values())
    label_taken = Counter(labels[case.id] for case in held_out)
    groups_by_stratum = defaultdict(list)
    for group in groups:
        groups_by_stratum[min(strata[case.id] for case in group)].append(group)

    def stratum_priority(stratum: Stratum) -> tuple[float, str, Stratum]:
        surplus = stratum_taken[stratum] - target / len(cases) * stratum_sizes[stratum]
        return round(surplus, 9), digest(stratum), stratum

    def label_priority(label: str) -> tuple[float, float, str, str]:
        stratum_surplus, tie_breaker, _ = stratum_heaps[label][0]
        surplus = label_taken[label] - target / len(cases) * label_sizes[label]
        return stratum_surplus, surplus, tie_breaker, label

    # There is a heap of strata for each label, under a heap of labels, so that a draw makes few entries stale.
    stratum_heaps: defaultdict[str, list[tuple[float, str, Stratum]]] = defaultdict(list)
    for stratum in groups_by_stratum:
        heapq.heappush(stratum_heaps[stratum[0]], stratum_priority(stratum))
    label_heap = sorted(map(label_priority, stratum_heaps))

    drawn: list[Case] = []
    while label_heap and len(held_out) + len(drawn) < target:
        label_entry = heapq.heappop(label_heap)
        label = label_entry[-1]
        is_label_current = label_entry == label_priority(label)
        stratum_entry = heapq.heappop(stratum_heaps[label])
        stratum = stratum_entry[-1]
        # A stale entry is only put back, with its priority as it is now.
        if is_label_current and stratum_entry == stratum_priority(stratum):
            group = groups_by_stratum[stratum].pop()
            taken = len(held_out) + len(drawn)
            # A group is taken if that comes closer to the target, and leaves a case to train on.
            if len(group) < 2 * (target - taken) and taken + len(group) < len(cases):
                drawn += group
                stratum_taken.update(strata[case.id] for case in group)
                label_taken.update(labels[case.id] for case in group)
        if groups_by_stratum[stratum]:
            heapq.heappush(stratum_heaps[label], stratum_priority(stratum))
        if stratum_heaps[label]:
            heapq.heappush(label_heap, label_priority(label))
    return drawn
