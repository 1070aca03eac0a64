"""What passes between the page and its server. Nothing else of a case or a run reaches the browser."""

from typing import Literal

from pydantic import BaseModel

QueueName = Literal["drafts", "suspects", "answers"]


class Field(BaseModel, frozen=True):
    """The page has a word for each `role`, and shows `name` where there is none.

    `text` is what is edited. A conversation is shown as its `parts`: each speaker, and what they said.
    """

    name: str
    role: str | None = None
    text: str
    parts: list[tuple[str, str]] = []
    editable: bool = False


class Card(BaseModel, frozen=True):
    """`key` hashes the file's name and the row's values, so it no longer fits once anyone has changed the row.

    `row` tells equal rows apart. `state` is the action that was taken, or empty. `notes` are keys of the catalogue,
    each with the user's text that goes with it. `suggestion` could be taken as the expected answer.
    """

    key: str
    row: int
    id: str
    place: str
    state: str
    actions: list[str]
    fields: list[Field]
    notes: list[tuple[str, str]] = []
    suggestion: str | None = None


class Listing(BaseModel, frozen=True):
    """`labels` are the expected answers to choose from. `withheld` counts the rows that are held-out cases."""

    cards: list[Card]
    labels: list[str] = []
    withheld: int = 0
    command: str | None = None


class State(BaseModel, frozen=True):
    """`label_problem` says why the label file cannot be read. A spreadsheet has the files `open_elsewhere`."""

    name: str
    queues: dict[QueueName, Listing]
    label_problem: str | None
    open_elsewhere: list[str]
    can_undo: bool


class Decision(BaseModel, frozen=True, extra="forbid"):
    """`edits` has the new text of each field that was changed, by its name."""

    queue: QueueName
    key: str
    row: int = 0
    action: str
    edits: dict[str, str] = {}


class Undone(BaseModel, frozen=True):
    queue: QueueName
    key: str
    row: int


class Refused(Exception):
    """Nothing was saved. `why` is a key of the catalogue."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why
