"""What the latest runs have to show, of the cases that are safe to show beside an answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from promptvet.cases.case_set import CaseSet
from promptvet.cases.likeness import copies_among
from promptvet.journal.records import Run
from promptvet.journal.store import Journal, has_journal, open_journal
from promptvet.results import CaseResult, EvalResult
from promptvet_metrics import Case
from promptvet_metrics.values import as_text, normal


@dataclass(frozen=True)
class History:
    """`runs` are the latest finished `eval` and search, newest first. `sheet` is from `calibrate --sample`."""

    runs: Sequence[Run] = ()
    sheet: Path | None = None


def run_ids() -> list[str]:
    """Of every experiment, as several may read one case file."""
    if not has_journal():
        return []
    with open_journal() as journal:
        return journal.run_ids()


def read_history(experiment: Path) -> History:
    if not has_journal():
        return History()
    with open_journal() as journal:
        name = str(experiment.resolve())
        latest = [_latest(journal, journal.run_ids(kinds, name)) for kinds in (["eval"], ["optimize", "vet"])]
        return History(sorted(filter(None, latest), key=lambda run: -run.started), journal.label_sheet(name))


def _latest(journal: Journal, ids: Iterable[str]) -> Run | None:
    for run in map(journal.run, ids):
        if run.result and not (isinstance(run.result, EvalResult) and run.result.split == "holdout"):
            return run
    return None


def model_of(run: Run) -> str:
    """The one that wrote the answers in `run.final_cases()`."""
    assert run.result
    return (run.result if isinstance(run.result, EvalResult) else run.result.winner or run.result.baseline).model or ""


@dataclass(frozen=True)
class Showable:
    """Whoever corrects a held-out label after seeing an answer to it biases the verdict. So these decide what is shown.

    They go by the split as it is now, which may not be the one that a run had. A case that a decision on the page
    could hold out counts as held out.
    """

    cases: CaseSet

    @cached_property
    def train(self) -> dict[str, Case]:
        """By id, without any that repeat a held-out case."""
        question = self.cases.identity.question
        held_out = set(map(question, self.cases.holdout_and(self.cases.waiting)))
        return {case.id: case for case in self.cases.train if question(case) not in held_out}

    def results(self, run: Run) -> list[CaseResult]:
        """The id may have gone to another case since the run, so the input must match too."""
        return [
            each
            for each in run.final_cases()
            if (case := self.train.get(each.id)) and normal(case.input) == normal(each.input) and not each.error
        ]

    def among(self, rows: Sequence[Case]) -> list[bool]:
        """Which rows of a label file are no held-out case, nor a near copy of one."""
        held_out = [*self.cases.holdout_and(self.cases.waiting), *self.cases.rejected]
        held_ids = {case.id for case in held_out}
        copies = copies_among(list(map(_opening, rows)), list(map(_opening, held_out)))

        def is_safe(row: Case, is_a_copy: bool) -> bool:
            if (case := self.train.get(row.id)) and _opening(case).text == _opening(row).text:
                return True
            # A simulated user's words are in no case, so only the id tells.
            return not is_a_copy and not (row.id in held_ids and not isinstance(row.input, str))

        return [is_safe(row, bool(found)) for row, found in zip(rows, copies, strict=True)]


def _opening(case: Case) -> Case:
    """The user's first message, which a row for any later turn has too."""
    said = [each.get("content") for each in case.messages if each.get("role") == "user"]
    return Case(case.id, normal(as_text(said[0]) if said else case.text))
