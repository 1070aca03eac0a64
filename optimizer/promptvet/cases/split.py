"""Splits cases into a train set, which a search learns from, and a held-out set, which tests the search's result.

`verdict.holdout.Splitter` calls `split_cases` when an experiment is loaded. A case that the lock file lists keeps its
side, unless a train case or a draft is in its group. New cases are drawn as a deterministic stratified sample. With 100
new cases, of which 60 expect "billing" and 40 "returns", the default holds out 18 and 12.

- A side is "train" or "holdout".
- A group is a set of cases that are not independent, such as one customer's tickets. A group is never divided.
- A slice is a field by which results are broken down, such as the language.
- A draft is a case that no person has approved yet. Its whole group stays in train (see `TrainOnly`).
- A case's source is the case that it was derived from, as a paraphrase is.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from promptvet.cases.disjoint_sets import DisjointSets
from promptvet.cases.fields import DRAFT, is_generated, source_of, status_of
from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.lock import Lock, open_lock, read_lock
from promptvet.config.settings import Cases
from promptvet.errors import InputError
from promptvet.notices import Notice, Warn, log_warning
from promptvet_metrics import Case
from promptvet_metrics.records import digest, labels_of, normal

DEFAULT_SHARE = 0.3
# By default at least this many cases are held out, unless that is over half of them.
MIN_HELD_OUT = 30
# Near duplicates join groups that have other cases too, until they hold this share of all cases, or MIN_JOINED_CASES.
MAX_JOINED_SHARE = 0.25
MIN_JOINED_CASES = 4
# The user is warned if the held-out set misses the configured size by over one case, plus one in this many.
CASES_PER_TOLERATED_MISS = 20

Stratum = tuple[str, ...]
"""A case's class label, followed by its value for each slice field, such as `("billing", "en")`."""


@dataclass(frozen=True)
class Split:
    """The train cases and the held-out cases. Each side is sorted by id, so the order of rows changes nothing.

    Attributes:
        waiting_ids: The ids of the cases that are in train only until a draft in their group is approved or rejected.
        returning_ids: The `waiting_ids` whose group was held out before the draft joined it, and is due to go back.
    """

    train: list[Case]
    holdout: list[Case]
    waiting_ids: frozenset[str] = field(default=frozenset(), kw_only=True)
    returning_ids: frozenset[str] = field(default=frozenset(), kw_only=True)

    def __post_init__(self) -> None:
        for side in (self.train, self.holdout):
            side.sort(key=lambda case: case.id)

    def side(self, name: str) -> list[Case]:
        """Returns the cases in "train", "holdout" or "all". Raises InputError if there are none."""
        cases = {"train": self.train, "holdout": self.holdout, "all": self.train + self.holdout}.get(name)
        if not cases and name == "train":
            raise InputError(Notice("warning.no_train", fix=Notice("warning.no_train_to_score")))
        if not cases:
            raise InputError(Notice("option.empty_side", name=name))
        return cases


@dataclass(frozen=True)
class CaseSet(Split):
    """All of an experiment's cases, split into train and held out.

    Attributes:
        identity: The rules for which cases are duplicates, and which share a group.
        locations: Each case's file and line, by id.
        rejected: The cases that a reviewer has rejected, which are on neither side.
        left_out: The ids of the sealed cases that once had their like in train, where the author could read it.
    """

    identity: CaseIdentity
    locations: dict[str, str]
    rejected: list[Case] = field(default_factory=list)
    left_out: frozenset[str] = frozenset()

    @property
    def all(self) -> list[Case]:
        """The cases of both sides."""
        return self.train + self.holdout

    @property
    def typical(self) -> list[Case]:
        """The cases to forecast costs from: train, or the held-out ones if there is no train and so no search."""
        return self.train or self.holdout

    @cached_property
    def near(self) -> list[list[str]]:
        """The ids of the cases that are duplicates or near duplicates, as one list for each cluster."""
        return self.identity.near(self.all)

    @cached_property
    def confirmable(self) -> list[Case]:
        """The held-out cases that a verdict may use: they neither (nearly) copy a train case nor share its group."""
        return [case for case in self.identity.unseen(self.holdout, self.train) if case.id not in self.left_out]

    @cached_property
    def observations(self) -> dict[str, str]:
        """Maps each confirmable case's id to its independent observation. Related cases share one, and count once."""
        return self.identity.observations(self.confirmable)

    def holdout_and(self, ids: Collection[str]) -> list[Case]:
        """Returns the held-out cases, and the train cases with these ids."""
        return self.holdout + [case for case in self.train if case.id in ids]

    def held_out_with(self, trained: Sequence[Case], added: Sequence[Case]) -> list[Case]:
        """Returns the held-out cases that must move to train when the `trained` cases are put in train.

        A held-out case moves if it is one of `trained`, is a near duplicate of one, or shares a group with either.
        `added` are new cases that are not in this set yet.
        """
        cases = [*self.all, *added]
        trained_ids = {case.id for case in trained}
        copies = [ids for ids in self.identity.near(cases) if trained_ids.intersection(ids)]
        related_ids = trained_ids.union(*copies)
        groups = {self.identity.group(case) for case in cases if case.id in related_ids}
        return [case for case in self.holdout if self.identity.group(case) in groups]


@dataclass(frozen=True)
class TrainOnly:
    """The ids of the cases that cannot be held out. If one case of a group is here, the whole group is.

    Attributes:
        permanent: In train for ever, because a run scored the case as a draft, or its source is a deleted train case.
        until_reviewed: In train until every draft in the group has been approved or rejected.
    """

    permanent: frozenset[str]
    until_reviewed: frozenset[str]

    def __contains__(self, case: Case) -> bool:
        return case.id in self.permanent or case.id in self.until_reviewed


def excluding(cases: Iterable[Case], others: Iterable[Case]) -> list[Case]:
    """Returns the cases whose id is not that of one of the `others`."""
    ids = {case.id for case in others}
    return [case for case in cases if case.id not in ids]


def held_out_size(total: int, share: float | None) -> int:
    """Returns how many of `total` cases to hold out, for the user's `share` or by default."""
    if share == 1:
        return total
    if share is not None:
        return min(round(total * share), total - 1)
    return min(max(round(total * DEFAULT_SHARE), MIN_HELD_OUT), total // 2)


def own_split(train: Sequence[Case], held_out: Sequence[Case], lock: Lock) -> Split:
    """Returns the split for a user who gives separate train and holdout files.

    A case that `cases add` put in train goes to train even if the holdout file still has it.
    """
    if not lock.added:
        return Split(list(train), list(held_out))
    added_inputs = set(lock.added.values())
    input_counts = Counter(map(input_hash, held_out))

    def was_added(case: Case) -> bool:
        # Without an id column, editing a field changes the id. A unique input still identifies the case.
        hashed = input_hash(case)
        return hashed in added_inputs and (case.id in lock.added or input_counts[hashed] == 1)

    moved = [case for case in held_out if was_added(case)]
    return Split([*train, *moved], excluding(held_out, moved))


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
    """Assigns a side to each group that is new to `lock`, records the sides in `lock`, and returns the split.

    Args:
        group_of: Returns the name of a case's group.
        near: Returns clusters of near duplicates, as ids. A new case joins its near duplicates' side. A case that has a
            side already is never moved for being a near duplicate.
        placed_elsewhere: Returns the sides, by id, that new cases have in other experiments. They keep those sides.
        target: The number of cases to hold out, in place of the number that the settings give.
    """
    input_hashes = {case.id: input_hash(case) for case in cases}
    sides = _locked_sides(input_hashes, lock)
    unplaced = [case for case in cases if not sides[case.id]]
    if unplaced and settings.holdout != 0:
        sides |= placed_elsewhere(unplaced)
    train, held_out, new_groups = _partition_groups(cases, group_of, sides, lock)
    if moved := [case for case in train if sides[case.id] == "holdout"]:
        warn(Notice("warning.moved_to_train", count=len(moved)))

    if new_groups:
        followers, new_groups = _follow_near_duplicates(new_groups, near(cases), train, held_out)
        held_out += followers
    share = settings.holdout if isinstance(settings.holdout, float) else None
    wanted_size = target or held_out_size(len(cases), share)
    held_out += _draw_stratified(new_groups, held_out, wanted_size, cases, settings.slices, keeps_train=share != 1)
    train = excluding(cases, held_out)
    if drawn_to_train := excluding((case for group in new_groups for case in group), held_out):
        lock.unscored = sorted({*lock.unscored, *(input_hashes[case.id] for case in drawn_to_train)})
    lock.place(
        {case.id: input_hashes[case.id] for case in train}, {case.id: input_hashes[case.id] for case in held_out}
    )

    if share == 1:
        if train and not target:
            warn(Notice("warning.stay_in_train", count=len(train)))
    elif share is not None and not settings.group_by and not target:
        tolerance = 1 + len(cases) / CASES_PER_TOLERATED_MISS
        if abs(len(held_out) - share * len(cases)) > tolerance:
            warn(Notice("warning.locked_share", share=share, held=len(held_out), cases=len(cases)))
    return Split(train, held_out)


def find_train_only(
    cases: Sequence[Case], identity: CaseIdentity, lock: Lock, others: Sequence[Lock], searched: Collection[str]
) -> TrainOnly:
    """Returns the cases that cannot be held out, since their group has a draft or derives from a deleted train case.

    Args:
        others: Other experiments' locks. An id there may name another case, so only generated cases match by id.
        searched: The ids that earlier searches trained on. The lock lacks them if the user gives a holdout file.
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
    permanent = with_their_groups(seen, cases, identity)
    return TrainOnly(permanent, with_their_groups(drafts, cases, identity) - permanent)


def derived_from(ids: Collection[str], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    """Returns the ids of the cases whose source is one of `ids`, and of the others in their groups."""
    return with_their_groups([case for case in cases if source_of(case) in ids], cases, identity)


def with_their_groups(members: Sequence[Case], cases: Sequence[Case], identity: CaseIdentity) -> frozenset[str]:
    """Returns the ids of those `cases` that share a group with one of the `members`."""
    groups = set(map(identity.group, members))
    if not groups:
        return frozenset()
    return frozenset(case.id for case in cases if identity.group(case) in groups)


def record_train_use(scored: Sequence[Case], cases: CaseSet, lock_path: Path) -> None:
    """Records in the lock that train cases are about to be scored or read, so that they are never held out afterwards.

    For a draft, or a case that waits for one, that goes for its whole group. The record is in the lock and not the
    journal (the database of runs), because the lock is committed and outlasts `promptvet clean`.
    """
    unscored = read_lock(lock_path).unscored
    if hashes := unscored and set(map(input_hash, scored)).intersection(unscored):
        with open_lock(lock_path) as lock:
            lock.unscored = [hashed for hashed in lock.unscored if hashed not in hashes]
    if used := [case for case in scored if status_of(case) == DRAFT or case.id in cases.waiting_ids]:
        ids = with_their_groups(used, cases.train, cases.identity)
        with open_lock(lock_path) as lock:
            lock.used_drafts |= {case.id: cases.identity.wording(case) for case in cases.train if case.id in ids}


def _locked_sides(input_hashes: Mapping[str, str], lock: Lock) -> dict[str, str | None]:
    """Returns each case's side in the lock, by id, or None for a new case.

    The best match has both the id and the input. Next comes the input alone, because rows get renumbered, and last the
    id alone.
    """
    sides = {"train": lock.train, "holdout": lock.holdout}
    inputs = {side: set(entries.values()) for side, entries in sides.items()}

    def side_of(case_id: str, hashed: str) -> str | None:
        by_input = [side for side in sides if hashed in inputs[side]]
        by_id = [side for side in sides if case_id in sides[side]]
        by_both = [side for side in by_id if sides[side][case_id] == hashed]
        if by_both:
            return by_both[0]
        if len(by_input) == 1:
            return by_input[0]
        return by_id[0] if by_id else None

    return {case_id: side_of(case_id, hashed) for case_id, hashed in input_hashes.items()}


def _partition_groups(
    cases: Sequence[Case], group_of: Callable[[Case], str], sides: Mapping[str, str | None], lock: Lock
) -> tuple[list[Case], list[Case], list[list[Case]]]:
    """Returns the cases of the train groups, the cases of the held-out groups, and the groups with no side yet.

    A group with cases on both sides goes to train. Groups come in the order of their hashes, as a repeatable shuffle.
    """
    groups = defaultdict(list)
    for case in cases:
        groups[group_of(case)].append(case)
    train = []
    held_out = []
    new_groups = []
    for name in sorted(groups, key=digest):
        group = groups[name]
        # Only the cases that the lock knows by id decide, so a new case cannot move the group that it joins.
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
    """Keeps each of the new `groups` on the same side as its near duplicates.

    Returns the cases that must be held out, because they nearly copy a held-out case, and the groups that are free to
    be drawn. New groups that nearly copy each other are merged first. A group that nearly copies a train case is in
    neither result, and so ends up in train.
    """
    group_index = {case.id: index for index, group in enumerate(groups) for case in group}
    ids_by_side = {"train": {case.id for case in train}, "holdout": {case.id for case in held_out}}
    max_joined = max(MIN_JOINED_CASES, (len(group_index) + len(train) + len(held_out)) * MAX_JOINED_SHARE)
    partition = DisjointSets(range(len(groups)))
    sides_near: defaultdict[int, set[str]] = defaultdict(set)
    for ids in near:
        indexes = [group_index[case_id] for case_id in ids if case_id in group_index]
        sides = {side for side, side_ids in ids_by_side.items() if not side_ids.isdisjoint(ids)}
        counts = Counter(indexes)
        # Groups that hold nothing but these copies always join.
        only_copies = [index for index, count in counts.items() if count == len(groups[index])]
        for index in only_copies:
            partition.merge(only_copies[0], index)
        for index in counts:
            sides_near[index] |= sides
            if partition.connected(indexes[0], index):
                continue
            # The size is capped: with `group_by`, common phrases could otherwise chain all the groups into one.
            joined = partition.subset(indexes[0]) | partition.subset(index)
            if sum(len(groups[member]) for member in joined) <= max_joined:
                partition.merge(indexes[0], index)
    followers = []
    free_groups = []
    for indexes in partition.sets():
        members = [case for index in indexes for case in groups[index]]
        sides = {side for index in indexes for side in sides_near[index]}
        if sides == {"holdout"}:
            followers += members
        elif not sides:
            free_groups.append(members)
    return followers, free_groups


def _draw_stratified(
    groups: list[list[Case]],
    held_out: list[Case],
    target: int,
    cases: Sequence[Case],
    slices: list[str],
    keeps_train: bool,
) -> list[Case]:
    """Draws `groups` until, with the cases already `held_out`, about `target` are held out. Returns the drawn cases.

    Each group comes from the stratum with the lowest surplus: the stratum's held-out cases minus its proportional share
    of `target`. Ties go to the label with the lowest surplus, and then by hash.

    Priority queues keep this fast for many strata. A draw changes priorities, so an entry is checked when it is popped.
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
        # Rounded, so that floating-point error does not break a tie.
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
        # Nothing is drawn for a stale entry. It is pushed back below, with its current priority.
        if is_label_current and stratum_entry == stratum_priority(stratum):
            group = groups_by_stratum[stratum].pop()
            taken = len(held_out) + len(drawn)
            comes_closer_to_target = len(group) < 2 * (target - taken)
            leaves_a_train_case = taken + len(group) < len(cases)
            if comes_closer_to_target and (leaves_a_train_case or not keeps_train):
                drawn += group
                stratum_taken.update(strata[case.id] for case in group)
                label_taken.update(labels[case.id] for case in group)
        if groups_by_stratum[stratum]:
            heapq.heappush(stratum_heaps[label], stratum_priority(stratum))
        if stratum_heaps[label]:
            heapq.heappush(label_heap, label_priority(label))
    return drawn
