"""Tracks the held-out cases that promptvet has shown, since whoever has read a case can write a rule for it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from promptvet.cases.identity import wording_hash
from promptvet.cases.lock import ShownCase, open_lock
from promptvet.config.prompts import Content
from promptvet_metrics import Case
from promptvet_metrics.records import digest


def record_shown(lock_path: Path, cases: Iterable[Case], prompts: Mapping[str, Content]) -> None:
    """Records in the lock that these held-out cases are shown. Call it first, and show nothing if it raises.

    Each case's text must be all that the agent is shown, as from `CaseIdentity.as_text` or `JudgedCase.as_case`.
    `prompts` is the experiment's own prompt, which lets a later search tell whether it has been edited since.
    """
    with open_lock(lock_path) as lock:
        for case in cases:
            lock.shown.setdefault(wording_hash(case.text), ShownCase(id=case.id, prompt=digest(prompts)))
