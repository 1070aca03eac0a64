"""The data behind the review page: the files that it edits, and the results of the latest runs.

`session.py` and `queues.py` use the three subjects of this file, in this order:

- Files. Case files and label files are edited row by row, while other programs may be changing them too. An edit
  makes a new `FileVersion` in memory, and saving it is refused if the file on disk has changed:

      version = file.current.edited([3], {("expected",): "refund"})  # Changes one field of the row at index 3.
      file.save(version)

- Runs. The latest runs supply the agent's answers, and the doubts about expected answers.
- `HoldoutFilter`, which hides the answers to held-out cases: the cases that are kept back to test a winning prompt.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from promptvet.cases.fields import REJECTED, source_of, status_of
from promptvet.cases.files import FileVersion, Row, case_file, has_content, spliced
from promptvet.cases.identity import copies_among, input_hash
from promptvet.cases.lock import open_lock
from promptvet.cases.reading import CaseEntry, CaseReader
from promptvet.cases.split import CaseSet
from promptvet.config.files import write_files
from promptvet.errors import InputError
from promptvet.evaluation.calibration.labels import LabelledRow, LabelQuestion
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.records import Attempt
from promptvet.results import EvalResult
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, has_journal, open_journal
from promptvet.runs.preflight.loading import case_reader, check_cases, holdout_patterns, train_patterns
from promptvet_metrics import Case
from promptvet_metrics.attachments import is_same_input
from promptvet_metrics.records import as_text, digest, labels_of, normal

MAX_LABEL_CHARS = 80  # A longer expected answer is free text, and not a class to choose from.
_BLOCK_BYTES = 4096


class DecisionRefused(Exception):
    """Raised when a person's decision cannot be saved.

    `why` is a key under `errors` in the page's catalogue, and `facts` are sent to the page with it.
    """

    def __init__(self, why: str, **facts: str | None) -> None:
        super().__init__(why)
        self.why = why
        self.facts = facts


class Snapshot:
    """What it takes to restore a file byte for byte after one change. It keeps only the blocks that differ."""

    def __init__(self, before: FileVersion, after: FileVersion) -> None:
        old, new = before.content, after.content
        self._start = 0
        while self._start + _BLOCK_BYTES <= len(old) and new.startswith(
            old[self._start : self._start + _BLOCK_BYTES], self._start
        ):
            self._start += _BLOCK_BYTES
        old_end, self._end = len(old), len(new)
        while min(old_end, self._end) - _BLOCK_BYTES >= self._start and new.endswith(
            old[old_end - _BLOCK_BYTES : old_end], 0, self._end
        ):
            old_end, self._end = old_end - _BLOCK_BYTES, self._end - _BLOCK_BYTES
        self.old_bytes = old[self._start : old_end]
        self._old_rows = before.rows
        self._new_hash = hash(new)

    def restored(self, current: FileVersion) -> FileVersion | None:
        """Returns the version before the change, or None if the file has changed again since."""
        if hash(current.content) != self._new_hash:
            return None
        content = spliced(current.content, self._start, self._end, self.old_bytes)
        return FileVersion(current.file, content, self._old_rows)


class RowKeys:
    """Gives each row of one file the key by which the page refers to it. A key follows its row, until that changes.

    Equal rows share a key. If another program removes or changes one of them, there is no telling which, so the rest
    get a new key. Otherwise, a decision on the one that is gone would be written to its twin.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._losses: Counter[str] = Counter()

    def key(self, row: Row) -> str:
        """Returns the key of the rows with these values."""
        return f"{row.content_hash}-{self._losses.get(row.content_hash, 0)}"

    def note(self, version: FileVersion, is_ours: bool) -> None:
        """Takes note of a version that the page wrote, or else of one from disk."""
        counts = Counter(row.content_hash for row in version.rows)
        if not is_ours:
            self._losses.update((self._counts - counts).keys() & counts.keys())
        self._counts = counts


class ReviewedFile:
    """A file that the page edits, and that other programs may change meanwhile. `current` is its latest version.

    If the file `is_new`, it does not exist yet, and is created by the first `save`.
    """

    def __init__(self, version: FileVersion, keys: Mapping[Path, RowKeys], is_new: bool = False) -> None:
        self.path = version.file.path
        self.key = digest(str(self.path), 8)
        self.keys = keys[self.path]
        self.current = version
        self._is_new = is_new
        self.keys.note(version, is_ours=False)

    def has_changed(self) -> bool:
        """Returns whether another program has written, created or deleted the file."""
        return not has_content(self.path, None if self._is_new else self.current.content)

    def is_open_elsewhere(self) -> bool:
        """Returns whether Excel or LibreOffice has the file open, and so might save an older copy over it."""
        lock_names = (f"~${self.path.name}", f".~lock.{self.path.name}#")
        return any(self.path.with_name(name).exists() for name in lock_names)

    def save(self, version: FileVersion) -> None:
        """Replaces the file atomically. Raises InputError if it cannot be written, or has just changed."""
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(Notice("case_file.read_only", file=str(self.path)))
        if self.has_changed():
            raise InputError(Notice("case_file.just_changed", file=str(self.path)))
        write_files({self.path: version.content})
        self.current = version
        self._is_new = False
        self.keys.note(version, is_ours=True)


@dataclass(frozen=True)
class QueueItem:
    """A case under review, and the `index` of its row in the file.

    A case with several recorded answers has one row for each. `further_indexes` are the rows after the first.
    """

    file: ReviewedFile
    index: int
    case: Case
    further_indexes: tuple[int, ...] = ()

    @property
    def indexes(self) -> list[int]:
        """The indexes of all of its rows."""
        return [self.index, *self.further_indexes]

    @property
    def place(self) -> str:
        """Its file and line."""
        return self.file.current.rows[self.index].place

    @property
    def values(self) -> dict[str, Any]:
        """The row's values, in the file's own spelling."""
        return dict(self.file.current.rows[self.index].values)

    @property
    def key(self) -> str:
        """The name by which the page refers to the case. It changes if any of the case's rows does."""
        rows = self.file.current.rows
        return " ".join([self.file.key, *(self.file.keys.key(rows[index]) for index in self.indexes)])


class ExperimentFiles:
    """All of an experiment's case files, opened for review. `items` has an item for each case."""

    def __init__(self, experiment: Experiment, keys: Mapping[Path, RowKeys]) -> None:
        self.experiment = experiment
        layout = self._reader().layout
        self.files = [ReviewedFile(case_file(path, layout).read_version(), keys) for path in self._paths()]
        self.items = self._read_items()

    def have_changed(self) -> bool:
        """Returns whether another program has changed, added or removed a case file."""
        return self._paths() != [file.path for file in self.files] or any(file.has_changed() for file in self.files)

    def labels(self) -> list[str]:
        """Returns the train cases' distinct expected answers if they are a few short class labels, or else none."""
        cases = [case for case in self.experiment.cases.all if case.expected is not None]
        labels = sorted({normal(case.expected) for case in self.experiment.cases.train if case.expected is not None})
        are_short = all(len(label) <= MAX_LABEL_CHARS and "\n" not in label for label in labels)
        return labels if are_short and any(labels_of(cases).values()) else []

    def save(self, item: QueueItem, edited: FileVersion, needs_check: bool) -> None:
        """Saves a version of an item's file in which only that item has changed. Raises as `_accept` does."""
        # Two readers, as one would number the second case as a copy of the first.
        old, new = (self._reader().case(version.rows[item.index]) for version in (item.file.current, edited))
        if old.id == new.id:
            new_item = replace(item, case=replace(new, id=item.case.id))
            items = [new_item if other is item else other for other in self.items]
        else:
            # Copies are numbered in order, so other ids may change with this one.
            items = self._read_items(edited)
        if needs_check:
            self._accept(item, items)
        item.file.save(edited)
        self.items = items

    def _read_items(self, edited: FileVersion | None = None) -> list[QueueItem]:
        """Returns an item for each case. If `edited` is given, that unsaved version is read in place of its file."""
        reader = self._reader()
        rows_by_case = defaultdict(list)
        for file in self.files:
            version = edited if edited and edited.file.path == file.path else file.current
            for index, row in enumerate(version.rows):
                case = reader.case(row)
                rows_by_case[file, case.id].append((index, case))
        items = []
        for (file, _), rows in rows_by_case.items():
            first_index, case = rows[0]
            items.append(QueueItem(file, first_index, case, tuple(index for index, _ in rows[1:])))
        return items

    def _accept(self, item: QueueItem, items: Sequence[QueueItem]) -> None:
        """Checks the `items` as they will be after an edit, and updates the lock file if that changes the item's id.

        Raises InputError if the experiment would no longer load. Raises DecisionRefused if the id would change while
        other cases name it as the case that they were derived from.
        """
        experiment = self.experiment
        entries = [CaseEntry(other.case, other.place) for other in items if status_of(other.case) != REJECTED]
        check_cases(
            experiment.source,
            experiment.baseline,
            experiment.metrics,
            entries,
            calling=False,
            is_whole=not experiment.is_sealed,
        )
        new_case = next(other.case for other in items if (other.file, other.index) == (item.file, item.index))
        if new_case.id != item.case.id:
            if any(source_of(other.case) == item.case.id for other in items):
                raise DecisionRefused("is_a_source")
            self._copy_lock_entries(item.case, new_case)

    def _copy_lock_entries(self, old: Case, new: Case) -> None:
        """Copies the old id's entries in the lock file, which pins the train/holdout split, to the new id.

        Without an id column, a case's id comes from its content, so an edit changes it. The edited case would then look
        new, and could be held out although a search has already seen it.
        """
        with open_lock(self.experiment.lock_path) as lock:
            if old.id in lock.used_drafts:
                lock.used_drafts[new.id] = self.experiment.cases.identity.wording(new)
            for hashes_by_id in (lock.train, lock.holdout, lock.added):
                if old.id in hashes_by_id:
                    hashes_by_id[new.id] = input_hash(new)

    def _reader(self) -> CaseReader:
        return case_reader(self.experiment.source, self.experiment.baseline, self.experiment.metrics)

    def _paths(self) -> list[Path]:
        source = self.experiment.source
        reader = self._reader()
        paths = reader.files([*train_patterns(source), *holdout_patterns(source)])
        # Sealing may have emptied a file.
        return [path for path in paths if not self.experiment.is_sealed or case_file(path, reader.layout).has_rows()]


@dataclass(frozen=True)
class LatestRuns:
    """An experiment's latest finished `eval` and search, newest first, and the last file from `calibrate --sample`."""

    runs: Sequence[Run] = ()
    sheet: Path | None = None


def all_run_ids() -> list[str]:
    """Returns the ids of the runs of every experiment, as several may read one case file."""
    if not has_journal():
        return []
    with open_journal() as journal:
        return journal.run_ids()


def read_latest_runs(experiment: Path) -> LatestRuns:
    """Returns the latest runs of an experiment file, without any `eval` of only the held-out cases."""
    if not has_journal():
        return LatestRuns()
    name = str(experiment.resolve())
    with open_journal() as journal:
        runs = [_latest_finished(journal, journal.run_ids(kinds, name)) for kinds in (["eval"], ["optimize", "vet"])]
        return LatestRuns(sorted(filter(None, runs), key=lambda run: -run.started), journal.label_sheet(name))


def model_of(run: Run) -> str:
    """Returns the model that wrote the answers in a finished run's `final_attempts()`."""
    assert run.result
    if isinstance(run.result, EvalResult):
        return run.result.model or ""
    return (run.result.winner or run.result.baseline).model or ""


def _latest_finished(journal: Journal, run_ids: Iterable[str]) -> Run | None:
    for run in map(journal.run, run_ids):
        if run.result and not (isinstance(run.result, EvalResult) and run.result.split == "holdout"):
            return run
    return None


@dataclass(frozen=True)
class HoldoutFilter:
    """Keeps answers to held-out cases off the page, as correcting a label after seeing one would bias the verdict.

    It uses the current split, which may differ from the split that a run had. A "waiting" train case, which may move to
    the holdout once a related draft is approved or rejected, is treated as held out too.
    """

    cases: CaseSet
    scoring: Scoring

    @cached_property
    def train(self) -> dict[str, Case]:
        """The train cases by id, without any that repeat a held-out case."""
        question_of = self.cases.identity.question
        held_out_questions = set(map(question_of, self.cases.holdout_and(self.cases.waiting_ids)))
        return {case.id: case for case in self.cases.train if question_of(case) not in held_out_questions}

    def attempts(self, run: Run) -> list[Attempt]:
        """Returns a run's answers to the `train` cases, without any case that the run held out and did not show."""
        unshown_ids = set(run.hidden)
        for evaluation in run.findings.holdout.values() if run.findings else ():
            unshown_ids.update(evaluation.results)
        attempts = []
        for attempt in run.final_attempts():
            case = None if attempt.id in unshown_ids else self.train.get(attempt.id)
            # The id may have gone to another case since the run, so the input must match too.
            if case and is_same_input(case.input, attempt.input) and not attempt.error:
                attempts.append(attempt)
        return attempts

    def can_show(self, rows: Sequence[LabelQuestion | LabelledRow]) -> list[bool]:
        """Returns, for each row of a label file, whether it may be shown.

        A row is hidden if its metric may be a held-out case's own. Otherwise, it is shown if it matches a train case by
        both id and first message. Any other row is hidden if it is a copy or near copy of a held-out or rejected case,
        or is a conversation with such a case's id.
        """
        held_out = [*self.cases.holdout_and(self.cases.waiting_ids), *self.cases.rejected]
        held_out_ids = {case.id for case in held_out}
        held_out_metrics = {name for case in self.cases.holdout for name in self.scoring.judged_for(case)}
        copies = copies_among([_first_message_only(row.case) for row in rows], list(map(_first_message_only, held_out)))

        def is_safe(case: Case, metric: str, is_a_copy: bool) -> bool:
            # A row whose own case has no metric of that name borrows another case's.
            if metric in held_out_metrics and metric not in self.scoring.judged_for(case):
                return False
            train_case = self.train.get(case.id)
            if train_case and _first_message_only(train_case).text == _first_message_only(case).text:
                return True
            # A simulated user's messages are not in the case file, so such a conversation is recognised by its id.
            is_held_out_conversation = case.id in held_out_ids and not isinstance(case.input, str)
            return not is_a_copy and not is_held_out_conversation

        return [is_safe(row.case, row.name, bool(row_copies)) for row, row_copies in zip(rows, copies, strict=True)]


def _first_message_only(case: Case) -> Case:
    """Reduces a case to the user's first message, so that a row for any turn of a conversation matches its case."""
    user_texts = [message.get("content") for message in case.messages if message.get("role") == "user"]
    return Case(case.id, normal(as_text(user_texts[0]) if user_texts else case.text))
