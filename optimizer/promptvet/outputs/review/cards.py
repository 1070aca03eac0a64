"""Turns a row of a case file into a card for the review page, and a person's edits back into changes to that row.

The page shows one card at a time, from one of the queues (see `queues.py`). The first half of this file has the JSON
messages that the page and the server exchange. The second half converts between rows and cards.

For example, the row `{"input": "Hi", "expected": "greeting"}` becomes a card with the fields "input" and "expected". If
the person corrects the second and approves, the page sends this `ReviewDecision`:

    {"queue": "drafts", "key": "<the card's key>", "action": "approve", "edits": {"expected": "other"}}

`changes_from` turns those edits into `{("expected",): "other"}`. Each key there is a path of keys into the row.
"""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from promptvet.cases.attachments import detached
from promptvet.cases.fields import BY_PERSON, LABELLED_BY_FIELD, OWN_FIELDS, Conversation
from promptvet.cases.files import Changes, Keys, header_key
from promptvet.cases.reading import as_messages
from promptvet.config.settings import Settings
from promptvet.notices import kind_of
from promptvet.outputs.review.sources import DecisionRefused, QueueItem
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, from_cell, is_empty, parse_json

QueueName = Literal["drafts", "imports", "suspects", "answers"]

EXPECTATION_ROLES = ("expected", "rubric", "turns")
"""The roles of the fields that say what a good answer is."""


class CardField(BaseModel, frozen=True):
    """One field on a card.

    Attributes:
        role: What the field is for, such as "input". The page labels a field by its role, or by `name` if it has none.
        text: The value as editable text.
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
        key: Names the row by its content (see `RowKeys`). A decision on a row that has since changed is refused.
        row: The row's index, which tells equal rows apart.
        place: The file and line.
        state: The action that was taken, or "" if the card is undecided.
        actions: The actions that the person can take, such as "approve" and "reject".
        notes: Remarks to show, each as the catalogue key of its heading, and its text.
        suggestion: An answer that the page offers as a replacement for the expected answer.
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
    attachments: list[dict[str, Any]] = []


class Listing(BaseModel, frozen=True):
    """The cards of one queue.

    Attributes:
        cards: Each is made only as it is sent, since together they can be larger than the case files.
        labels: The expected answers to choose from.
        digits: The label that each digit key chooses.
        withheld: The number of rows that are not shown, as they are held-out cases.
        known_failures: The number that are not shown, as the queue of suspect labels says that they failed.
        command: The command to run once the queue is done.
    """

    cards: Iterable[Card]
    labels: list[str] = []
    digits: dict[str, str] = {}
    withheld: int = 0
    known_failures: int = 0
    command: str | None = None


class ReviewState(BaseModel, frozen=True):
    """All that the page shows.

    Attributes:
        revision: A number that changes when anything but this tab changes what the page shows.
        label_problem: Why the label file cannot be read.
        open_elsewhere: The names of the files that Excel or LibreOffice has open.
    """

    name: str
    revision: int
    queues: dict[QueueName, Listing]
    label_problem: str | None
    open_elsewhere: list[str]
    can_undo: bool


class ReviewDecision(BaseModel, frozen=True, extra="forbid"):
    """A person's action on a card. `edits` has the new text of each field that was changed, by its name.

    `adds_label` says that the person has confirmed an expected answer that is none of the known labels.
    """

    queue: QueueName
    key: str
    row: int = 0
    action: str
    edits: dict[str, str] = {}
    adds_label: bool = False


class Undone(BaseModel, frozen=True):
    """The card whose decision was taken back."""

    queue: QueueName
    key: str
    row: int


@dataclass(frozen=True)
class RowValue:
    """One value of a row, which a card shows as a field. `keys` is the path to the value in the row.

    A rubric (the text of an `llm-rubric` metric) is a special case: `value` is then the row's whole `metrics` value,
    and `metric` is the name or index of the metric to show.
    """

    keys: Keys
    role: str | None
    value: Any
    metric: str | int | None = None

    @property
    def name(self) -> str:
        """The dotted path, such as "vars.question", by which the page names this value in an edit."""
        path = self.keys if self.metric is None else (*self.keys, str(self.metric))
        return ".".join(path)

    def field(self, case: Case, editable: bool) -> CardField:
        """Returns the card field that shows this value. `case` is the case that the row holds."""
        value = self.value if self.metric is None else from_cell(self.value)[self.metric]["value"]
        parts = _turn_parts(case) if self.role == "turns" else message_parts(value)
        return CardField(name=self.name, role=self.role, text=display_text(value), parts=parts, editable=editable)


def card_for(item: QueueItem, **contents: Any) -> Card:
    """Returns an item's card. `contents` are the `Card` fields that depend on the queue, such as `actions`."""
    # A place or an id that is made of words, such as "row 3", is given as a number, which suits both languages.
    number = f"#{item.index + 1}"
    name = item.file.path.name
    place = f"{name} {number}" if kind_of(item.place) else item.place.replace(str(item.file.path), name)
    case_id = number if kind_of(item.case.id) else item.case.id
    return Card(key=item.key, row=item.index, id=case_id, place=place, attachments=item.case.attachments, **contents)


def display_text(value: Any) -> str:
    """Returns a value as the page shows it. A list or an object is indented JSON."""
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False, indent=2)
    return "" if value is None else as_text(value)


def message_parts(value: Any) -> list[tuple[str, str]]:
    """Returns each speaker and their words if the value is a list of chat messages, and otherwise nothing."""
    return [
        (as_text(message["role"]), display_text(message.get("content") or message.get("tool_calls")))
        for message in as_messages(detached(as_messages(value) or [])) or []
    ]


def keys_of(values: Mapping[str, Any], path: str) -> Keys:
    """Resolves a dotted path to the keys that the row really uses, whose spelling may differ.

    A path that the row lacks is returned as one key, so that a new field can be written under it.

        >>> keys_of({"Vars": {"question": "Hi"}}, "vars.question")
        ('Vars', 'question')
        >>> keys_of({"input": "Hi"}, "expected")
        ('expected',)
    """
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
    """Returns the values that a case's card shows, in order: the input, any other fields, and what is expected.

    The id, a recorded answer and promptvet's bookkeeping fields (`promptvet_*`) are left out.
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
    """Converts the page's edits to changes to the row, skipping any edit that leaves the text as it was.

    If a model wrote the expected answer and the person changes it, the row is marked as labelled by a person. Raises
    DecisionRefused for a field that is not `editable`, or for JSON that no longer parses.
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
        if old.role in EXPECTATION_ROLES and not is_empty(item.case.fields.get(LABELLED_BY_FIELD)):
            changes[keys_of(item.values, LABELLED_BY_FIELD)] = BY_PERSON
    return changes


def _turn_parts(case: Case) -> list[tuple[str, str]]:
    """Returns each turn of a multi-turn case as the user's message, followed by the expected reply if it has one."""
    parts = []
    for turn in case.turns if isinstance(case, Conversation) else ():
        parts.append(("user", turn.case.text))
        parts.append(("expected", display_text(turn.case.expected) or turn.reference or ""))
    return [(speaker, text) for speaker, text in parts if text]


def _other_values(values: Mapping[str, Any], parent: Keys, taken: Sequence[Keys]) -> Iterator[RowValue]:
    """Yields the row's values, except those at the `taken` paths.

    An object that contains a taken path is opened up: if ("vars", "question") is taken, ("vars", "topic") is still
    yielded.
    """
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
    """Parses edited text according to the `old` value, so that a string stays a string and a number a number.

    Raises DecisionRefused if the old value was a list or an object, and the text looks like JSON but does not parse.
    """
    try:
        parsed = parse_json(text)
    except ValueError:
        if isinstance(from_cell(old), (list, dict)) and text.startswith(("[", "{")):
            raise DecisionRefused("not_json") from None
        return text
    return text if parsed is None or old is None or isinstance(old, str) else parsed


def _with_rubric(old_metrics: Any, metric: str | int, text: str) -> Any:
    """Returns a copy of a row's metrics with one rubric replaced. Metrics stored as JSON text, as in CSV, stay text."""
    metrics = copy.deepcopy(from_cell(old_metrics))
    metrics[metric]["value"] = text
    return as_text(metrics) if isinstance(old_metrics, str) else metrics
