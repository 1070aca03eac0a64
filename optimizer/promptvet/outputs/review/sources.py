"""What a review reads: the experiment's case files row by row, and what the latest runs found."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from promptvet.cases.fields import REJECTED, source_of, status_of
from promptvet.cases.identity import copies_among, input_hash
from promptvet.cases.lock import open_lock
from promptvet.cases.reading import CaseReader, Entry
from promptvet.cases.split import CaseSet
from promptvet.outputs.review.fields import QueueItem
from promptvet.outputs.review.row_file import FileVersion, Refused, RowFile
from promptvet.records import Attempt
from promptvet.results import EvalResult
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, has_journal, open_journal
from promptvet.runs.preflight.loading import admit, case_reader
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import as_text, normal

LONGEST_LABEL = 80


class CaseFiles:
    def __init__(self, setup: Experiment) -> None:
        self.setup = setup
        self.files = [RowFile(path, self._reader().layout) for path in self._paths()]

    def have_changed(self) -> bool:
        return self._paths() != [each.path for each in self.files] or any(each.has_changed() for each in self.files)

    def items(self, edited: FileVersion | None = None) -> list[QueueItem]:
        """With `edited`, the cases are as they would be once that is saved."""
        reader, rows = self._reader(), defaultdict(list)
        for file in self.files:
            for index, row in enumerate((edited if edited and edited.path == file.path else file.now).rows):
                case = reader.case(row)
                rows[file, case.id].append((index, case))
        return [
            QueueItem(file, index, case, tuple(number for number, _ in others))
            for (file, _), ((index, case), *others) in rows.items()
        ]

    def labels(self) -> list[str]:
        """Empty unless the expected answers are a few short classes."""
        cases = [case for case in self.setup.cases.all if case.expected is not None]
        found = sorted({normal(case.expected) for case in cases})
        are_short = all(len(each) <= LONGEST_LABEL and "\n" not in each for each in found)
        return found if are_short and any(labels_of(cases).values()) else []

    def admit(self, item: QueueItem, edited: FileVersion) -> None:
        """Raises InputError unless the experiment would still run. The case keeps its place in the lock."""
        items, setup = self.items(edited), self.setup
        entries = [
            Entry(each.case, each.file.now.rows[each.index].place) for each in items if status_of(each.case) != REJECTED
        ]
        admit(setup.source, setup.baseline, setup.metrics, entries, calling=False)
        new = next(each.case for each in items if (each.file, each.index) == (item.file, item.index))
        if new.id != item.case.id:
            self._hand_over(item.case, new, [each.case for each in items])

    def _hand_over(self, old: Case, new: Case, cases: Sequence[Case]) -> None:
        """With no id column, an edit makes a new id, and a case that a search has seen could then be held out."""
        if old.id in map(source_of, cases):
            raise Refused("is_a_source")
        with open_lock(self.setup.lock_path) as lock:
            if old.id in lock.used_drafts:
                lock.used_drafts[new.id] = self.setup.cases.identity.wording(new)
            for side in (lock.train, lock.holdout, lock.added):
                if old.id in side:
                    side[new.id] = input_hash(new)

    def _reader(self) -> CaseReader:
        return case_reader(self.setup.source, self.setup.baseline, self.setup.metrics)

    def _paths(self) -> list[Path]:
        settings = self.setup.settings.cases
        held_out = settings.holdout if isinstance(settings.holdout, list) else []
        return self._reader().files([*settings.path, *settings.train, *held_out])


@dataclass(frozen=True)
class RunFindings:
    """`runs` are the latest finished `eval` and search, newest first. `sheet` is from `calibrate --sample`."""

    runs: Sequence[Run] = ()
    sheet: Path | None = None


def run_ids() -> list[str]:
    """Of every experiment, as several may read one case file."""
    if not has_journal():
        return []
    with open_journal() as journal:
        return journal.run_ids()


def read_history(experiment: Path) -> RunFindings:
    if not has_journal():
        return RunFindings()
    with open_journal() as journal:
        name = str(experiment.resolve())
        latest = [_latest(journal, journal.run_ids(kinds, name)) for kinds in (["eval"], ["optimize", "vet"])]
        return RunFindings(sorted(filter(None, latest), key=lambda run: -run.started), journal.label_sheet(name))


def _latest(journal: Journal, ids: Iterable[str]) -> Run | None:
    for run in map(journal.run, ids):
        if run.result and not (isinstance(run.result, EvalResult) and run.result.split == "holdout"):
            return run
    return None


def model_of(run: Run) -> str:
    """The one that wrote the answers in `run.final_attempts()`."""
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

    def results(self, run: Run) -> list[Attempt]:
        """The id may have gone to another case since the run, so the input must match too."""
        return [
            each
            for each in run.final_attempts()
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
