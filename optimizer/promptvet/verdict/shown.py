"""Tracks the held-out cases that promptvet has shown, since whoever has read a case can write a rule for it.

A held-out case is shown if it breaks a veto, by `report --reveal`, and by an `eval` of it that has no baseline option.
It then counts as train for anything that a person may have written since: every `vet`, and a search that has
`guidance`, `prompts` or an edited first prompt. A plain search never read it, and may still be tested on it.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from promptvet.cases.identity import CaseIdentity, bare, input_hash, wording_hash
from promptvet.cases.lock import Lock, ShownCase
from promptvet.config.prompts import Content
from promptvet.verdict.locks import Locks, update_locks
from promptvet.verdict.looks import JudgedCase
from promptvet_metrics import Case
from promptvet_metrics.records import digest

# How many letters at each end of a case's text identify it, together with its id and its numbers.
END_LETTERS = 12


class CaseText(NamedTuple):
    """What a shown case is recognised by. `text` is all that the agent is shown. A `JudgedCase` serves as well."""

    id: str
    text: str
    input_hash: str

    @classmethod
    def of(cls, case: Case, identity: CaseIdentity) -> Self:
        """Returns it for a case of an experiment."""
        return cls(case.id, identity.as_text(case).text, input_hash(case))


def record_shown(lock_path: Path, cases: Sequence[CaseText | JudgedCase], prompts: Mapping[str, Content]) -> None:
    """Records in the lock that these held-out cases are shown. Call it first, and show nothing if it raises.

    `prompts` is the experiment's own prompt, which lets a later search tell whether it has been edited since.
    """
    if cases:
        update_locks(lock_path, lambda locks: add_shown(locks.own, cases, prompts))


def add_shown(lock: Lock, cases: Iterable[CaseText | JudgedCase], prompts: Mapping[str, Content]) -> None:
    """Does what `record_shown` does, to a lock that the caller will save."""
    prompt = digest(prompts)
    for case in cases:
        lock.shown.setdefault(wording_hash(case.text), ShownCase(id=case.id, prompt=prompt, marks=_marks(case)))


def shown_among(cases: Sequence[Case], identity: CaseIdentity, locks: Locks) -> dict[str, ShownCase]:
    """Returns the record of each of these cases that any lock lists as shown, by the case's id."""
    by_wording = {wording: record for lock in locks.all for wording, record in lock.shown.items()}
    if not by_wording:
        return {}
    by_mark = {(record.id, mark): record for record in by_wording.values() for mark in record.marks}
    shown = {}
    for case in (CaseText.of(case, identity) for case in cases):
        matches = [by_wording.get(wording_hash(case.text)), *(by_mark.get((case.id, mark)) for mark in _marks(case))]
        if record := next(filter(None, matches), None):
            shown[case.id] = record
    return shown


def held_out_elsewhere(cases: Sequence[Case], identity: CaseIdentity, locks: Locks) -> list[Case]:
    """Returns the cases that another experiment holds out, or has looked at and does not have in train now."""
    found = {}
    for lock in locks.others:
        held_out, in_train = set(lock.holdout.values()), set(lock.train.values())
        if not held_out and not lock.looked_at:
            continue
        for case in cases:
            hashed = input_hash(case)
            if hashed not in in_train and (hashed in held_out or identity.wording(case) in lock.looked_at):
                found[case.id] = case
    return list(found.values())


def _marks(case: CaseText | JudgedCase) -> list[str]:
    """Returns the hashes that recognise a case after a small edit: of its input, and of each end with its digits."""
    letters = bare(case.text)
    digits = "".join(filter(str.isdecimal, letters))
    return [case.input_hash, *(digest([digits, end], 8) for end in (letters[:END_LETTERS], letters[-END_LETTERS:]))]
