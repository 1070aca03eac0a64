"""The session behind the review page, which keeps the queues true to the files, and saves and undoes decisions."""

import ctypes
import json
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.files import Changes, FileVersion, has_content, sharing_rows
from promptvet.cases.lock import exclusive_access, lock_path
from promptvet.config.files import read_bytes
from promptvet.errors import InputError
from promptvet.notices import Language, say
from promptvet.outputs.review.cards import Card, Listing, QueueName, ReviewDecision, ReviewState, Undone, value_at
from promptvet.outputs.review.queues import (
    AnswerQueue,
    DraftQueue,
    ImportQueue,
    LabelFile,
    Labels,
    ReviewQueue,
    SuspectQueue,
    label_doubts,
    open_label_file,
)
from promptvet.outputs.review.sources import (
    DecisionRefused,
    ExperimentFiles,
    HoldoutFilter,
    QueueItem,
    ReviewedFile,
    RowKeys,
    Snapshot,
    all_run_ids,
    read_latest_runs,
)
from promptvet.runs.preflight.loading import open_experiment
from promptvet_metrics.records import Part, normal

# The latest decisions keep a snapshot, so that undoing them restores the file byte for byte. Past either limit, an
# older decision is undone by writing the old values back.
MAX_SNAPSHOTS = 20
MAX_SNAPSHOT_BYTES = 10_000_000


@dataclass
class _SavedDecision:
    """What it takes to undo a decision.

    Attributes:
        tab: The browser tab in which it was made. No other can undo it.
        key: The key of the row after the decision. Together with the index, `row`, it locates the row.
        old_values: The values that the decision replaced.
    """

    tab: str
    queue: QueueName
    key: str
    row: int
    old_values: Changes
    snapshot: Snapshot | None


class ReviewSession:
    """The queues of one experiment, and the decisions that can be undone.

    Each public method first reloads any file that has changed on disk. It raises InputError for a mistake in the files,
    and DecisionRefused for a decision that no longer fits them. `label_problem` says why the label file cannot be read.
    """

    def __init__(self, experiment: Path, labels: LabelFile) -> None:
        self._path = experiment
        self._wanted_labels = labels
        self._mutex = threading.Lock()
        self._undo_stack: list[_SavedDecision] = []
        self._decided_keys: dict[QueueName, set[str]] = defaultdict(set)
        self._final_keys: set[str] = set()
        self._row_keys: dict[Path, RowKeys] = defaultdict(RowKeys)
        self._versions: dict[Path, FileVersion] = {}
        self._labels = Labels()
        # How often each tab has changed the files. None stands for every other program.
        self._changes: Counter[str | None] = Counter()
        self._open_elsewhere: list[str] = []
        self._run_ids = all_run_ids()
        self.label_problem: str | None = None
        _free_large_blocks_at_once()
        self._load()

    def state(self, tab: str, language: Language) -> Iterator[str]:
        """Returns the JSON of a `ReviewState`, in pieces."""
        with self._up_to_date():
            self._fill_queues()
            state = ReviewState(
                name=self._case_files.experiment.settings.name or self._path.name,
                revision=self._changes.total() - self._changes[tab],
                queues={name: queue.listing() for name, queue in self._queues.items()},
                label_problem=self.label_problem and say(self.label_problem, language),
                open_elsewhere=self._open_elsewhere,
                can_undo=any(saved.tab == tab for saved in self._undo_stack),
            )
        pieces = _json_pieces(state)

        def next_pieces() -> str:
            # No card is made in the middle of a save, and no save waits for a slow browser.
            with self._mutex:
                return "".join(islice(pieces, 50))

        return iter(next_pieces, "")

    def revision(self, tab: str) -> int:
        """Returns the `revision` that `state` would."""
        with self._up_to_date():
            return self._changes.total() - self._changes[tab]

    def attachments(self) -> list[Part]:
        """Returns the attachments of the cases in the queues. The page may fetch no others."""
        with self._up_to_date():
            return [part for queue in self._queues.values() for item in queue.items() for part in item.case.attachments]

    def decide(self, tab: str, decision: ReviewDecision) -> Card:
        """Saves a decision in its file, and returns the row's new card."""
        with self._up_to_date(), self._editing(decision.queue, decision.key, decision.row) as item:
            queue = self._queues[decision.queue]
            if decision.action not in queue.card(item).actions:
                raise DecisionRefused("changed")
            changes = queue.changes(item, decision)
            old_values = {keys: value_at(item.values, keys) for keys in changes}
            before = item.file.current
            after = before.edited(item.indexes, changes)
            # An edited case must be checked again. So must a rejected case, which loading the experiment skipped.
            self._save(tab, item, after, needs_check=bool(decision.edits) or status_of(item.case) == REJECTED)

            key = item.key
            self._decided_keys[decision.queue].add(key)
            self._remember(_SavedDecision(tab, decision.queue, key, item.index, old_values, Snapshot(before, after)))
            new_item = self._find_item(decision.queue, key, item.index)
            if decision.adds_label and new_item.case.expected is not None:
                self._labels.add([normal(new_item.case.expected)])
            return queue.card(new_item)

    def undo(self, tab: str) -> Undone:
        """Takes back a tab's latest decision. What other tabs and programs have changed since then is kept."""
        with self._up_to_date():
            position = max((index for index, saved in enumerate(self._undo_stack) if saved.tab == tab), default=None)
            if position is None:
                raise DecisionRefused("nothing_to_undo")
            latest, *later = self._undo_stack[position:]
            try:
                # Another tab may have made the same decision again, which leaves the row as it was.
                if any((saved.key, saved.row) == (latest.key, latest.row) for saved in later):
                    raise DecisionRefused("changed")
                with self._editing(latest.queue, latest.key, latest.row) as item:
                    current = item.file.current
                    before = latest.snapshot.restored(current) if latest.snapshot else None
                    self._save(tab, item, before or current.edited(item.indexes, latest.old_values), needs_check=False)
            except DecisionRefused:
                del self._undo_stack[position]
                raise DecisionRefused("changed_since") from None
            del self._undo_stack[position]
            return Undone(queue=latest.queue, key=item.key, row=item.index)

    def _save(self, tab: str, item: QueueItem, version: FileVersion, needs_check: bool) -> None:
        if item.file is self._label_file:
            item.file.save(version)
        else:
            self._case_files.save(item, version, needs_check)
        self._versions[item.file.path] = version
        self._changes[tab] += 1

    def _remember(self, decision: _SavedDecision) -> None:
        """Adds a decision to those that can be undone, and drops the snapshots that are past the limits."""
        size = 0
        for count, older in enumerate(reversed(self._undo_stack), 2):
            size += len(older.snapshot.old_bytes) if older.snapshot else 0
            if count > MAX_SNAPSHOTS or size > MAX_SNAPSHOT_BYTES:
                older.snapshot = None
        self._undo_stack.append(decision)

    @contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Reloads whatever has changed on disk, and makes other requests and this experiment's `cases add` wait."""
        with self._mutex, exclusive_access(self._path):
            run_ids = all_run_ids()
            if run_ids != self._run_ids:
                # A new run may have scored an approved case. Withdrawing a case after seeing its result would bias
                # the scores, so earlier decisions become final.
                self._run_ids = run_ids
                self._undo_stack.clear()
                for keys in self._decided_keys.values():
                    self._final_keys |= keys
                    keys.clear()
                self._changes[None] += 1
            if self._loaded_from != self._experiment_and_lock() or self._case_files.have_changed():
                self._load()
            elif self._label_file and self._label_file.has_changed():
                self._fill_queues()
                self._changes[None] += 1
            files = [*self._case_files.files, *filter(None, [self._label_file])]
            open_elsewhere = [file.path.name for file in files if file.is_open_elsewhere()]
            if open_elsewhere != self._open_elsewhere:
                self._open_elsewhere = open_elsewhere
                self._changes[None] += 1
            yield

    @contextmanager
    def _editing(self, queue: QueueName, key: str, row: int) -> Iterator[QueueItem]:
        """Yields an item as it is on disk. Its file's other writers wait."""
        item = self._find_item(queue, key, row)
        with exclusive_access(item.file.path):
            if item.file.has_changed():
                self._load()
                item = self._find_item(queue, key, row)
            yield item

    def _find_item(self, queue: QueueName, key: str, row: int) -> QueueItem:
        """Returns the item with this key, even if its row has moved. Among equal rows, it is the nearest to `row`."""
        matches = [item for item in self._queues[queue].items() if item.key == key]
        if not matches:
            raise DecisionRefused("final" if key in self._final_keys and queue != "answers" else "changed")
        return min(matches, key=lambda item: abs(item.index - row))

    def _load(self) -> None:
        # This is cleared first, so that if loading fails, the next request tries again.
        self._loaded_from: list[bytes] = []
        for path in [path for path, version in self._versions.items() if not has_content(path, version.content)]:
            del self._versions[path]
            # Each would keep the rows of an older load in memory.
            for saved in self._undo_stack:
                saved.snapshot = None
        with sharing_rows(self._versions):
            experiment = open_experiment(self._path, searching=False, calling=False)
            self._case_files = ExperimentFiles(experiment, self._row_keys)
        self._labels.add(self._case_files.labels())
        self._fill_queues()
        self._loaded_from = self._experiment_and_lock()
        self._changes[None] += 1

    def _experiment_and_lock(self) -> list[bytes]:
        """Returns the content of the experiment file and its lock file, to detect changes to either."""
        return [read_bytes(path) for path in (self._path, lock_path(self._path)) if path.exists()]

    def _fill_queues(self) -> None:
        """Rebuilds the queues from the loaded case files, the latest runs and the label file."""
        experiment = self._case_files.experiment
        latest = read_latest_runs(self._path)
        holdout_filter = HoldoutFilter(experiment.cases, experiment.scoring)
        doubts = label_doubts(latest.runs, holdout_filter)
        try:
            with sharing_rows(self._versions):
                label_file = open_label_file(experiment, self._wanted_labels, latest, holdout_filter, self._row_keys)
            doubted = [doubt.attempt for doubt in doubts.values() if doubt.attempt]
            answers = AnswerQueue(experiment, label_file, holdout_filter, doubted)
            self.label_problem = None
        except InputError as error:
            # A bad label file only empties the answers queue. The other queues still work.
            label_file = None
            answers = AnswerQueue(experiment, None, holdout_filter, [])
            self.label_problem = str(error)
        self._label_file: ReviewedFile | None = label_file
        self._queues: dict[QueueName, ReviewQueue] = {
            "drafts": DraftQueue(self._case_files, self._labels, self._decided_keys["drafts"]),
            "imports": ImportQueue(self._case_files, self._labels, self._decided_keys["imports"]),
            "suspects": SuspectQueue(self._case_files, self._labels, doubts),
            "answers": answers,
        }


def _json_pieces(value: Any) -> Iterator[str]:
    """Yields a value's JSON, with each card of a state as a piece of its own."""
    if isinstance(value, ReviewState | Listing | dict):
        yield "{"
        for number, (name, member) in enumerate(dict(value).items()):
            yield f"{',' if number else ''}{json.dumps(name)}:"
            yield from _json_pieces(member)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for number, card in enumerate(value):
            yield ("," if number else "") + _to_json(card)
        yield "]"
    else:
        yield _to_json(value)


def _to_json(value: Any) -> str:
    # Pydantic's own encoder would leave a UTF-8 copy attached to each text that is not ASCII.
    return json.dumps(value, ensure_ascii=False, default=vars)


def _free_large_blocks_at_once() -> None:
    """Stops glibc from keeping freed copies of a large file, of which it would keep two for each thread."""
    if sys.platform == "linux":
        mmap_threshold_option = -3
        with suppress(AttributeError):
            ctypes.CDLL(None).mallopt(mmap_threshold_option, 1 << 20)
