"""An experiment's case files, row by row."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from promptvet.cases.lock import open_lock
from promptvet.cases.own_fields import REJECTED, source_of, status_of
from promptvet.cases.reading import CaseReader, Entry
from promptvet.cases.split import input_hash
from promptvet.preflight.loading import admit, case_reader
from promptvet.reviewing.queue import Item
from promptvet.reviewing.row_file import RowFile, Version
from promptvet.reviewing.shapes import Refused
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import normal

LONGEST_LABEL = 80


class CaseFiles:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.files = [RowFile(path, self._reader().layout) for path in self._paths()]

    def have_changed(self) -> bool:
        return self._paths() != [each.path for each in self.files] or any(each.has_changed() for each in self.files)

    def items(self, edited: Version | None = None) -> list[Item]:
        """With `edited`, the cases are as they would be once that is saved."""
        reader, rows = self._reader(), defaultdict(list)
        for file in self.files:
            for index, row in enumerate((edited if edited and edited.path == file.path else file.now).rows):
                case = reader.case(row)
                rows[file, case.id].append((index, case))
        return [
            Item(file, index, case, tuple(number for number, _ in others))
            for (file, _), ((index, case), *others) in rows.items()
        ]

    def labels(self) -> list[str]:
        """Empty unless the expected answers are a few short classes."""
        cases = [case for case in self.setup.cases.all if case.expected is not None]
        found = sorted({normal(case.expected) for case in cases})
        are_short = all(len(each) <= LONGEST_LABEL and "\n" not in each for each in found)
        return found if are_short and any(labels_of(cases).values()) else []

    def admit(self, item: Item, edited: Version) -> None:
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
