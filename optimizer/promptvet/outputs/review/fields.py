"""The review page's three queues: drafts to approve, suspect labels to check, and answers to label."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from promptvet.cases.editing import Changes, Keys
from promptvet.cases.fields import BY_PERSON, LABELLED_BY, OWN_FIELDS, Conversation
from promptvet.cases.reading import as_messages
from promptvet.cases.tables import header_key
from promptvet.config.settings import Settings
from promptvet.outputs.review.row_file import Refused, RowFile
from promptvet_metrics import Case
from promptvet_metrics.values import as_text, from_cell, is_empty, parse_json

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


class ReviewState(BaseModel, frozen=True):
    """`label_problem` says why the label file cannot be read. A spreadsheet has the files `open_elsewhere`."""

    name: str
    queues: dict[QueueName, Listing]
    label_problem: str | None
    open_elsewhere: list[str]
    can_undo: bool


class ReviewDecision(BaseModel, frozen=True, extra="forbid"):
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


EXPECTATIONS = ("expected", "rubric", "turns")
"""The roles of the fields that say what a good answer is."""


@dataclass(frozen=True)
class Slot:
    """One value of a row. A rubric is the text of the metric at `inside` in that value."""

    keys: Keys
    role: str | None
    value: Any
    inside: str | int | None = None

    @property
    def name(self) -> str:
        return ".".join([*self.keys, *([] if self.inside is None else [str(self.inside)])])

    def field(self, case: Case, editable: bool) -> Field:
        value = self.value if self.inside is None else from_cell(self.value)[self.inside]["value"]
        parts = _turns(case) if self.role == "turns" else said_in(value)
        return Field(name=self.name, role=self.role, text=shown(value), parts=parts, editable=editable)


@dataclass(frozen=True)
class QueueItem:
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


def shown(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False, indent=2)
    return "" if value is None else as_text(value)


def said_in(value: Any) -> list[tuple[str, str]]:
    """Each speaker's words, if the value is a list of chat messages."""
    messages = as_messages(value) or []
    return [(as_text(each["role"]), shown(each.get("content") or each.get("tool_calls"))) for each in messages]


def _turns(case: Case) -> list[tuple[str, str]]:
    turns = case.turns if isinstance(case, Conversation) else ()
    parts = [
        part
        for turn in turns
        for part in (("user", turn.case.text), ("expected", shown(turn.case.expected) or turn.reference or ""))
    ]
    return [part for part in parts if part[1]]


def keys_of(values: Mapping[str, Any], path: str) -> Keys:
    """The way to a field in the row's own spelling. One that the row lacks keeps the name given."""
    spelling = {header_key(name): name for name in values}
    if path in values or header_key(path) in spelling:
        return (path if path in values else spelling[header_key(path)],)
    first, _, rest = path.partition(".")
    if rest and isinstance(inner := values.get(name := spelling.get(header_key(first), first)), dict):
        return (name, *keys_of(inner, rest))
    return (path,)


def value_at(values: Any, keys: Keys) -> Any:
    return value_at(values.get(keys[0]), keys[1:]) if keys else values


def slots_of(item: QueueItem, settings: Settings) -> list[Slot]:
    """The input, its other fields, then what is expected. Neither the id nor a recorded answer is among them."""
    values, columns = item.values, settings.cases.columns
    paths = {"input": columns.input, "turns": "turns", "expected": columns.expected, "metrics": "metrics"}
    known = {role: keys_of(values, path) for role, path in paths.items()}
    hidden = [keys_of(values, each) for each in (columns.id, settings.agent.recorded, *OWN_FIELDS) if each]

    def slot(role: str) -> Slot:
        return Slot(known[role], role, value_at(values, known[role]))

    asked = [each for each in (slot("input"), slot("turns")) if not is_empty(each.value)]
    return [*asked, *_others(values, (), [*known.values(), *hidden]), slot("expected"), *_rubrics(slot("metrics"))]


def _others(values: Mapping[str, Any], way: Keys, taken: Sequence[Keys]) -> Iterator[Slot]:
    for name, value in values.items():
        if (keys := (*way, name)) in taken:
            continue
        if any(each[: len(keys)] == keys for each in taken):
            yield from _others(value, keys, taken)
        else:
            yield Slot(keys, "context" if keys == ("context",) else None, value)


def _rubrics(metrics: Slot) -> list[Slot]:
    """A case's own rubrics are shown as plain sentences. Other metrics stay JSON."""
    parsed = from_cell(metrics.value)
    by_name = parsed if isinstance(parsed, dict) else dict(enumerate(parsed)) if isinstance(parsed, list) else {}
    if by_name and all(map(_is_a_rubric, by_name.values())):
        return [Slot(metrics.keys, "rubric", metrics.value, name) for name in by_name]
    return [] if is_empty(metrics.value) else [Slot(metrics.keys, None, metrics.value)]


def _is_a_rubric(metric: Any) -> bool:
    return isinstance(metric, dict) and metric.get("type") == "llm-rubric" and isinstance(metric.get("value"), str)


def changes_from(edits: Mapping[str, str], slots: Sequence[Slot], item: QueueItem) -> Changes:
    """Only those that make a difference. A model's label becomes a person's once they change it."""
    by_name, changes = {each.name: each for each in slots}, dict[Keys, Any]()
    if edits.keys() - by_name.keys():
        raise Refused("changed")
    for name, text in edits.items():
        slot, text = by_name[name], text.strip()
        if text == slot.field(item.case, True).text.strip():
            continue
        if slot.inside is None:
            changes[slot.keys] = _typed(text, slot.value)
        else:
            changes[slot.keys] = _with_rubric(changes.get(slot.keys, slot.value), slot.inside, text)
        if slot.role in EXPECTATIONS and not is_empty(item.case.fields.get(LABELLED_BY)):
            changes[keys_of(item.values, LABELLED_BY)] = BY_PERSON
    return changes


def _typed(text: str, old: Any) -> Any:
    """A number stays a number, and a list a list."""
    try:
        return text if parse_json(text) is None or old is None or isinstance(old, str) else parse_json(text)
    except ValueError:
        if isinstance(from_cell(old), (list, dict)) and text.startswith(("[", "{")):
            raise Refused("not_json") from None
        return text


def _with_rubric(old: Any, inside: str | int, text: str) -> Any:
    metrics = copy.deepcopy(from_cell(old))
    metrics[inside]["value"] = text
    return as_text(metrics) if isinstance(old, str) else metrics
