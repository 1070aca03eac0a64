"""What the review page and its server exchange: a row as a card of fields, and a person's edits as changes to it."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from promptvet.cases.fields import BY_PERSON, LABELLED_BY, OWN_FIELDS, Conversation
from promptvet.cases.files import Changes, Keys, header_key
from promptvet.cases.reading import as_messages
from promptvet.config.settings import Settings
from promptvet.outputs.review.sources import DecisionRefused, QueueItem
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, from_cell, is_empty, parse_json

QueueName = Literal["drafts", "suspects", "answers"]

EXPECTATION_ROLES = ("expected", "rubric", "turns")
"""The roles of the fields that say what a good answer is."""


class CardField(BaseModel, frozen=True):
    """One field on a card.

    Attributes:
        role: What the field is, such as "input". The page has a word for each role, and else shows `name`.
        text: The value as it is edited.
        parts: For a conversation, each speaker and what they said, which is shown in place of the text.
    """

    name: str
    role: str | None = None
    text: str
    parts: list[tuple[str, str]] = []
    editable: bool = False


class Card(BaseModel, frozen=True):
    """One row as the page shows it.

    Attributes:
        key: A hash of the file's name and the row's values, which no longer fits once anyone has changed the row.
        row: The row's index, which tells equal rows apart.
        state: The action that was taken, or empty.
        notes: Keys under `notes` in the page's catalogue, each with the text that goes with it.
        suggestion: An answer that could be taken as the expected one.
    """

    key: str
    row: int
    id: str
    place: str
    state: str
    actions: list[str]
    fields: list[CardField]
    notes: list[tuple[str, str]] = []
    suggestion: str | None = None


class Listing(BaseModel, frozen=True):
    """The cards of one queue.

    Attributes:
        labels: The expected answers to choose from.
        withheld: The number of rows that are not shown, as they are held-out cases.
        command: The command to run once the queue is done.
    """

    cards: list[Card]
    labels: list[str] = []
    withheld: int = 0
    command: str | None = None


class ReviewState(BaseModel, frozen=True):
    """All that the page shows.

    Attributes:
        label_problem: Why the label file cannot be read.
        open_elsewhere: The files that a spreadsheet has open.
    """

    name: str
    queues: dict[QueueName, Listing]
    label_problem: str | None
    open_elsewhere: list[str]
    can_undo: bool


class ReviewDecision(BaseModel, frozen=True, extra="forbid"):
    """A person's action on a card. `edits` has the new text of each field that was changed, by its name."""

    queue: QueueName
    key: str
    row: int = 0
    action: str
    edits: dict[str, str] = {}


class Undone(BaseModel, frozen=True):
    """The card whose decision was taken back."""

    queue: QueueName
    key: str
    row: int


@dataclass(frozen=True)
class RowValue:
    """One value of a row, which a card shows as a field.

    For a rubric, `value` is all of the case's metrics, and `metric` is the name or index of the one that is shown.
    """

    keys: Keys
    role: str | None
    value: Any
    metric: str | int | None = None

    @property
    def name(self) -> str:
        """Its dotted path, by which the page names it in an edit."""
        path = self.keys if self.metric is None else (*self.keys, str(self.metric))
        return ".".join(path)

    def field(self, case: Case, editable: bool) -> CardField:
        """Returns the field that shows it. `case` is the row's."""
        value = self.value if self.metric is None else from_cell(self.value)[self.metric]["value"]
        parts = _turn_parts(case) if self.role == "turns" else message_parts(value)
        return CardField(name=self.name, role=self.role, text=display_text(value), parts=parts, editable=editable)


def card_for(item: QueueItem, **contents: Any) -> Card:
    """Returns an item's card, with the `contents` that its queue gives it."""
    place = item.place.replace(str(item.file.path), item.file.path.name)
    return Card(key=item.key, row=item.index, id=item.case.id, place=place, **contents)


def display_text(value: Any) -> str:
    """Returns a value as the page shows it. A list or an object is indented JSON."""
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False, indent=2)
    return "" if value is None else as_text(value)


def message_parts(value: Any) -> list[tuple[str, str]]:
    """Returns each speaker and their words if the value is a list of chat messages, and otherwise nothing."""
    return [
        (as_text(message["role"]), display_text(message.get("content") or message.get("tool_calls")))
        for message in as_messages(value) or []
    ]


def keys_of(values: Mapping[str, Any], path: str) -> Keys:
    """Returns the keys of a dotted path in the row's own spelling. A field that the row lacks keeps the name given."""
    if path in values:
        return (path,)
    spellings = {header_key(name): name for name in values}
    if header_key(path) in spellings:
        return (spellings[header_key(path)],)
    first, _, rest = path.partition(".")
    name = spellings.get(header_key(first), first)
    if rest and isinstance(values.get(name), dict):
        return (name, *keys_of(values[name], rest))
    return (path,)


def value_at(values: Any, keys: Keys) -> Any:
    """Returns the value under `keys`, which is None if the last key is missing."""
    for key in keys:
        values = values.get(key)
    return values


def row_values(item: QueueItem, settings: Settings) -> list[RowValue]:
    """Returns what a case's card shows: the input, its other fields, and then what is expected.

    The id, a recorded answer and promptvet's own fields are not among them.
    """
    values = item.values
    columns = settings.cases.columns
    paths = {"input": columns.input, "turns": "turns", "expected": columns.expected, "metrics": "metrics"}
    by_role = {}
    for role, path in paths.items():
        keys = keys_of(values, path)
        by_role[role] = RowValue(keys, role, value_at(values, keys))
    hidden = [keys_of(values, path) for path in (columns.id, settings.agent.recorded, *OWN_FIELDS) if path]
    inputs = [by_role[role] for role in ("input", "turns") if not is_empty(by_role[role].value)]
    others = _other_values(values, (), [*(value.keys for value in by_role.values()), *hidden])
    return [*inputs, *others, by_role["expected"], *_metric_values(by_role["metrics"])]


def changes_from(edits: Mapping[str, str], editable: Sequence[RowValue], item: QueueItem) -> Changes:
    """Returns the changes for the edits that make a difference. A model's label becomes a person's once changed.

    Raises DecisionRefused for a field that is not `editable`, or for JSON that no longer parses.
    """
    by_name = {value.name: value for value in editable}
    if edits.keys() - by_name.keys():
        raise DecisionRefused("changed")
    changes: dict[Keys, Any] = {}
    for name, typed in edits.items():
        old = by_name[name]
        text = typed.strip()
        if text == old.field(item.case, editable=True).text.strip():
            continue
        if old.metric is None:
            changes[old.keys] = _parse_like(old.value, text)
        else:
            changes[old.keys] = _with_rubric(changes.get(old.keys, old.value), old.metric, text)
        if old.role in EXPECTATION_ROLES and not is_empty(item.case.fields.get(LABELLED_BY)):
            changes[keys_of(item.values, LABELLED_BY)] = BY_PERSON
    return changes


def _turn_parts(case: Case) -> list[tuple[str, str]]:
    parts = []
    for turn in case.turns if isinstance(case, Conversation) else ():
        parts.append(("user", turn.case.text))
        parts.append(("expected", display_text(turn.case.expected) or turn.reference or ""))
    return [(speaker, text) for speaker, text in parts if text]


def _other_values(values: Mapping[str, Any], parent: Keys, taken: Sequence[Keys]) -> Iterator[RowValue]:
    """Yields the values that are not `taken`. An object that holds a taken one is yielded key by key."""
    for name, value in values.items():
        keys = (*parent, name)
        if keys in taken:
            continue
        if any(taken_keys[: len(keys)] == keys for taken_keys in taken):
            yield from _other_values(value, keys, taken)
        else:
            yield RowValue(keys, "context" if keys == ("context",) else None, value)


def _metric_values(metrics: RowValue) -> list[RowValue]:
    """Returns a case's own metrics: as plain sentences if all are rubrics, and otherwise as one JSON value."""
    if is_empty(metrics.value):
        return []
    parsed = from_cell(metrics.value)
    if isinstance(parsed, list):
        parsed = dict(enumerate(parsed))
    if isinstance(parsed, dict) and parsed and all(map(_is_rubric, parsed.values())):
        return [RowValue(metrics.keys, "rubric", metrics.value, name) for name in parsed]
    return [RowValue(metrics.keys, None, metrics.value)]


def _is_rubric(metric: Any) -> bool:
    return isinstance(metric, dict) and metric.get("type") == "llm-rubric" and isinstance(metric.get("value"), str)


def _parse_like(old: Any, text: str) -> Any:
    """Returns the value for an edited text, so that a number stays a number, and a list a list."""
    try:
        parsed = parse_json(text)
    except ValueError:
        if isinstance(from_cell(old), (list, dict)) and text.startswith(("[", "{")):
            raise DecisionRefused("not_json") from None
        return text
    return text if parsed is None or old is None or isinstance(old, str) else parsed


def _with_rubric(old_metrics: Any, metric: str | int, text: str) -> Any:
    metrics = copy.deepcopy(from_cell(old_metrics))
    metrics[metric]["value"] = text
    return as_text(metrics) if isinstance(old_metrics, str) else metrics
