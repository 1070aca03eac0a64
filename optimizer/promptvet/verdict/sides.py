"""Puts each case in train or holds it out, by the lock, by what other experiments did, and by its status."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from promptvet.cases.fields import DRAFT, source_of, status_of
from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.lock import Lock, lock_path, open_lock, other_locks, read_lock
from promptvet.cases.split import Split, TrainOnly, derived_from, own_split, split_cases, train_only, with_their_groups
from promptvet.notices import Notice
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.verdict.inherited_split import inherited_sides
from promptvet.verdict.past import remembered_searches
from promptvet_metrics import Case

log = logging.getLogger(__name__)


def take_sides(cases: Sequence[Case], held_out: Sequence[Case], identity: CaseIdentity, path: Path) -> Split:
    """`held_out` are those of the user's own file of them. Records new cases in the lock at `path`, but no draft."""
    if isinstance(identity.settings.cases.holdout, list):
        lock = read_lock(path)
        barred, split = _train_only([*cases, *held_out], identity, lock, path), own_split(cases, held_out, lock)
        _warn_of_moves(moved := [case for case in split.holdout if case in barred])
        returning = with_their_groups(moved, [*cases, *held_out], identity) & barred.for_now
        staying = [case for case in split.holdout if case not in barred]
        return Split(split.train + moved, staying, waiting=returning, returning=returning)
    with open_lock(path) as lock:
        barred = _train_only(cases, identity, lock, path)
        _warn_of_moves(moved := [case for case in cases if case in barred and case.id in lock.holdout])
        # They get no place in the lock, so that they can still be held out once they are approved.
        waiting = barred.for_now.difference(lock.train)
        unplaced = waiting | {case.id for case in cases if status_of(case) == DRAFT}
        lock.place({case.id: input_hash(case) for case in cases if case.id in barred.for_good}, {})
        ready, elsewhere = [c for c in cases if c.id not in unplaced], partial(inherited_sides, path, identity)
        split = split_cases(ready, identity.settings.cases, identity.group, lock, identity.near, elsewhere)
    train = split.train + [case for case in cases if case.id in unplaced]
    return Split(train, split.holdout, waiting=waiting, returning=with_their_groups(moved, cases, identity) & waiting)


def fit_to_hold_out(cases: Sequence[Case], train: Sequence[Case], identity: CaseIdentity, path: Path) -> list[Case]:
    """Of cases from outside the experiment, those that are no draft, never served as one, and derive from no train."""
    barred = _train_only(cases, identity, read_lock(path), path)
    derived = derived_from({case.id for case in train}, cases, identity)
    return [case for case in cases if case not in barred and case.id not in derived]


def _train_only(cases: Sequence[Case], identity: CaseIdentity, lock: Lock, path: Path) -> TrainOnly:
    experiments: list[str] = []
    if has_journal():
        with open_journal() as journal:
            experiments = journal.experiments()
    has_lost_sources = set(filter(None, map(source_of, cases))) - {case.id for case in cases}
    records = [run.findings for run in remembered_searches() if run.findings] if has_lost_sources else []
    searched = {case.id for each in records for case in each.train["baseline"]}
    others = other_locks(path, [lock_path(Path(each)) for each in experiments])
    return train_only(cases, identity, lock, others, searched)


def _warn_of_moves(moved: Sequence[Case]) -> None:
    if moved:
        log.warning(Notice("warning.drafts_in_train", count=len(moved)))
