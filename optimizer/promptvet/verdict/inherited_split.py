"""The split belongs to the cases: one that another experiment has placed, or a search has used, keeps its side."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from promptvet.cases.identity import CaseIdentity, copies_among, input_hash
from promptvet.cases.lock import Lock, lock_path, other_locks
from promptvet.notices import Notice
from promptvet.runs.journal.records import Run
from promptvet.verdict.past import past_looks, remembered_searches
from promptvet_metrics import Case

log = logging.getLogger(__name__)


def inherited_sides(own_lock: Path, identity: CaseIdentity, cases: Sequence[Case]) -> dict[str, str]:
    """Each side, "train" or "holdout", by id. Where the records differ it is train, as a search may have seen it."""
    searches = [run for run in remembered_searches() if run.kind != "confirm"]
    locks = other_locks(own_lock, [lock_path(Path(run.experiment)) for run in searches])
    # An experiment that holds nothing out has made no split.
    found = [each for lock in locks if lock.holdout for each in _in_lock(cases, lock)]
    found += _in_journal(cases, identity, searches)
    sides = dict(sorted(found, key=lambda each: each[1] == "train"))
    if sides:
        log.warning(Notice("warning.inherited_sides", count=len(sides)))
    return sides


def _in_lock(cases: Sequence[Case], lock: Lock) -> Iterator[tuple[str, str]]:
    """By input, as another file's ids may mean other cases. The id decides between cases with one input."""
    sides = {"train": lock.train, "holdout": lock.holdout}
    inputs = {side: set(entries.values()) for side, entries in sides.items()}
    for case in cases:
        key = input_hash(case)
        exact = [side for side in sides if sides[side].get(case.id) == key]
        yield from ((case.id, side) for side in exact or [side for side in sides if key in inputs[side]])


def _in_journal(cases: Sequence[Case], identity: CaseIdentity, searches: Sequence[Run]) -> Iterator[tuple[str, str]]:
    records = [run.findings for run in searches if run.findings]
    tuned_on = [Case(c.id, c.input, c.expected) for each in records for c in each.train["baseline"]]
    held_out = [case for look in past_looks(searches) for case in look.asked]
    known, texts = {key for each in records for key in each.known}, [identity.as_text(case) for case in cases]
    for case, in_train, in_holdout in zip(
        cases, copies_among(texts, tuned_on), copies_among(texts, held_out), strict=True
    ):
        if in_train or identity.content(case) in known:
            yield case.id, "train"
        elif in_holdout:
            yield case.id, "holdout"
