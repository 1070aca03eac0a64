"""A review session: keeps the three queues in step with the files, and saves and undoes decisions."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from promptvet.cases.editing import Changes
from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.lock import lock_path, taking_turns
from promptvet.config.files import read_bytes
from promptvet.errors import InputError
from promptvet.outputs.review.fields import Card, QueueName, Refused, ReviewDecision, ReviewState, Undone, value_at
from promptvet.outputs.review.queues import (
    AnswerQueue,
    Drafts,
    LabelFile,
    Queue,
    QueueItem,
    Suspects,
    doubts_in,
    open_labels,
)
from promptvet.outputs.review.sources import CaseFiles, FileVersion, RowFile, Showable, read_history, run_ids
from promptvet.runs.preflight.loading import load

# So many of the latest decisions keep the whole file as it was, to be undone byte for byte.
WHOLE_FILES_KEPT = 20


@dataclass
class _Step:
    """A saved decision. `key` and `row` find its row, and `undoing` has the values that it replaced."""

    queue: QueueName
    key: str
    row: int
    undoing: Changes
    before_and_after: tuple[FileVersion, bytes] | None


class Desk:
    """Raises InputError for a mistake in the files, and Refused for a decision that no longer fits them."""

    def __init__(self, experiment: Path, labels: LabelFile) -> None:
        self._experiment, self._labels = experiment, labels
        self._turn = threading.Lock()
        self._steps: list[_Step] = []
        self._decided: set[str] = set()
        self._runs = run_ids()
        self.label_problem: str | None = None
        self._load()

    def state(self) -> ReviewState:
        with self._current():
            self._fill_queues()
            return ReviewState(
                name=self._cases.setup.settings.name or self._experiment.name,
                queues={name: queue.listing() for name, queue in self._queues.items()},
                label_problem=self.label_problem,
                open_elsewhere=[each.path.name for each in self._files() if each.is_open_elsewhere()],
                can_undo=bool(self._steps),
            )

    def decide(self, decision: ReviewDecision) -> Card:
        with self._current():
            queue = self._queues[decision.queue]
            item = _find(queue.items(), decision.key, decision.row)
            if decision.action not in queue.card(item).actions:
                raise Refused("changed")
            changes, before = queue.changes(item, decision), item.file.now
            undoing = {keys: value_at(item.values, keys) for keys in changes}
            after = before.edited([item.index, *item.more], changes)
            if decision.queue != "answers" and (decision.edits or status_of(item.case) == REJECTED):
                self._cases.admit(item, after)
            item.file.save(after)
            self._decided.add(key := after.keys[item.index])
            self._steps.append(_Step(decision.queue, key, item.index, undoing, (before, after.content)))
            for step in self._steps[:-WHOLE_FILES_KEPT]:
                step.before_and_after = None
            return queue.card(_find(queue.items(), key, item.index))

    def undo(self) -> Undone:
        """Takes back the latest decision, and nothing that anyone has changed since."""
        with self._current():
            if not self._steps:
                raise Refused("nothing_to_undo")
            step = self._steps[-1]
            try:
                item = _find(self._queues[step.queue].items(), step.key, step.row)
            except Refused:
                self._steps.pop()
                raise Refused("changed_since") from None
            if step.before_and_after and step.before_and_after[1] == item.file.now.content:
                restored = step.before_and_after[0]
            else:
                restored = item.file.now.edited([item.index, *item.more], step.undoing)
            item.file.save(restored)
            self._steps.pop()
            return Undone(queue=step.queue, key=item.key, row=item.index)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """One request at a time, and in turn with `cases add` and other pages, on the files as they are now."""
        with self._turn, taking_turns(self._experiment):
            if (runs := run_ids()) != self._runs:
                # That run may have tested an approved case, which must not be taken back for its result.
                self._runs = runs
                self._steps.clear()
                self._decided.clear()
            if self._settings != self._read_settings() or self._cases.have_changed():
                self._load()
            elif self._sheet and self._sheet.has_changed():
                self._fill_queues()
            yield

    def _load(self) -> None:
        # Should this fail, the next request tries again.
        self._settings: list[bytes] = []
        self._cases = CaseFiles(load(self._experiment, searching=False, calling=False))
        self._fill_queues()
        self._settings = self._read_settings()

    def _read_settings(self) -> list[bytes]:
        return [read_bytes(each) for each in (self._experiment, lock_path(self._experiment)) if each.exists()]

    def _fill_queues(self) -> None:
        setup, history = self._cases.setup, read_history(self._experiment)
        showable = Showable(setup.cases)
        doubts = doubts_in(history.runs, showable)
        failures = [each.result for each in doubts.values()]
        try:
            sheet = open_labels(setup, self._labels, history, showable)
            answers, self.label_problem = AnswerQueue(setup, sheet, showable, failures), None
        except InputError as error:
            # The other two queues do not need that file.
            sheet, answers, self.label_problem = None, AnswerQueue(setup, None, showable, []), str(error)
        self._queues: dict[QueueName, Queue] = {
            "drafts": Drafts(self._cases, self._decided),
            "suspects": Suspects(self._cases, doubts),
            "answers": answers,
        }
        self._sheet = sheet

    def _files(self) -> list[RowFile]:
        return [*self._cases.files, *filter(None, [self._sheet])]


def _find(items: Sequence[QueueItem], key: str, row: int) -> QueueItem:
    """Rows may have moved. Of several equal ones, it is the nearest."""
    if not (found := [each for each in items if each.key == key]):
        raise Refused("changed")
    return min(found, key=lambda each: abs(each.index - row))
