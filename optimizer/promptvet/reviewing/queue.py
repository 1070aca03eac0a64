"""What the three queues have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from promptvet.cases.editing import Changes
from promptvet.reviewing.row_file import RowFile
from promptvet.reviewing.shapes import Card, Decision, Listing
from promptvet_metrics import Case


@dataclass(frozen=True)
class Item:
    """A row of a file, and the case that it holds. A case of recorded attempts has `more` rows."""

    file: RowFile
    index: int
    case: Case
    more: tuple[int, ...] = ()

    @property
    def values(self) -> dict[str, Any]:
        return dict(self.file.now.rows[self.index].values)

    @property
    def key(self) -> str:
        return self.file.now.keys[self.index]

    def card(self, **contents: Any) -> Card:
        place = self.file.now.rows[self.index].place.replace(str(self.file.path), Path(self.file.path).name)
        return Card(key=self.key, row=self.index, id=self.case.id, place=place, **contents)


class Queue(Protocol):
    def items(self) -> Sequence[Item]:
        """Only these can be seen or decided."""

    def card(self, item: Item) -> Card: ...

    def listing(self) -> Listing: ...

    def changes(self, item: Item, decision: Decision) -> Changes: ...
