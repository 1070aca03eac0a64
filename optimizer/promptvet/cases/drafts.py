"""Keeps out of the held-out set every draft, every case that a run used as a draft, and all that derives from train."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptvet.cases.case_set import CaseSet
from promptvet.cases.identity import CaseIdentity
from promptvet.cases.lock import Lock, open_lock
from promptvet.cases.own_fields import DRAFT, is_generated, source_of, status_of
from promptvet_metrics import Case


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
