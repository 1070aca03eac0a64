"""What a case can hold beyond one input: turns, attempts, slices, and promptvet's own fields."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from promptvet.cases.tables import header_key
from promptvet.errors import InputError, some, suggest
from promptvet_metrics import Case
from promptvet_metrics.records import Message
from promptvet_metrics.values import from_cell, is_empty, normal, quote

TURN_METRICS = "turn_metrics"


@dataclass(frozen=True)
class Turn:
    """`case` has this turn's input and expectations, over the conversation's fields."""

    case: Case
    reference: str | None
    correction: str | None


@dataclass(frozen=True)
class Conversation(Case):
    """Its `input` is all of the user's turns."""

    turns: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class Simulated(Case):
    """A conversation with a simulated user. Its `input` is the first message, and may be empty.

    `goal_field` is the one of its `fields` that holds the `goal`.
    """

    goal: str = ""
    goal_field: str = ""

    def user_calls(self, turns: int) -> int:
        """The user answers each reply, and writes the first message if the case has none."""
        return turns + (not self.input)

    def for_agent(self, messages: list[Message]) -> Conversation:
        """The conversation so far, with neither the goal nor what is expected."""
        fields = {name: value for name, value in self.fields.items() if name != self.goal_field}
        return Conversation(self.id, messages, None, fields)


@dataclass(frozen=True)
class Attempts(Case):
    """Recorded rows that share an id. The first stands for them all."""

    rows: tuple[Case, ...] = ()


def with_goal(case: Case) -> Case:
    """The case as it is told from others: a simulated user's goal is part of its input. It is never for the agent."""
    if not isinstance(case, Simulated):
        return case
    return Case(case.id, f"{case.text}\n{case.goal}".strip(), case.expected, case.fields)


def rows_of(case: Case) -> tuple[Case, ...]:
    return case.rows if isinstance(case, Attempts) else (case,)


def steps_of(case: Case) -> list[Case]:
    """Each part of a case that is scored by itself."""
    return [
        step
        for row in rows_of(case)
        for step in ([t.case for t in row.turns] if isinstance(row, Conversation) else [row])
    ]


STATUS = "promptvet_status"
SOURCE = "promptvet_source"
"""The id of the case that this one was derived from."""
GENERATOR = "promptvet_generator"
"""The model that wrote the case. It stays after approval, so that a verdict can count such cases."""
LABELLED_BY = "promptvet_labelled_by"
"""BY_MODEL, or BY_PERSON once someone has changed what is expected."""
TESTS = "promptvet_tests"
"""The rule or passage that a draft tests."""
PASSAGE = "promptvet_passage"
"""A hash of the passage that a draft was written from, by which a later run knows it."""
KIND = "promptvet_kind"
"""The kind of input: ordinary, borderline, out-of-scope or misleading."""
DOUBT = "promptvet_doubt"
"""What the second call said, if it disagreed with the expected answer. Empty if it agreed."""
CHECKED = "promptvet_checked"
"""Whether a person kept or corrected an expected answer that a search had doubted."""
OWN_FIELDS = (STATUS, SOURCE, GENERATOR, LABELLED_BY, TESTS, PASSAGE, KIND, DOUBT, CHECKED)

DRAFT, APPROVED, REJECTED = STATUSES = ("draft", "approved", "rejected")
BY_MODEL, BY_PERSON = "model", "person"


def status_of(case: Case) -> str:
    return _status(case.fields)


def source_of(case: Case) -> str | None:
    return None if is_empty(value := case.fields.get(SOURCE)) else normal(value)


def is_generated(case: Case) -> bool:
    return not is_empty(case.fields.get(GENERATOR))


def check_own_fields(row: Mapping[str, Any]) -> None:
    """A misspelt name or status would let a draft pass as approved."""
    for name in row:
        is_like_ours = str(name).casefold().startswith("promptv") and name not in OWN_FIELDS
        if is_like_ours and (meant := get_close_matches(name.casefold(), OWN_FIELDS, 1, cutoff=0.85)):
            raise InputError(f'has a field "{name}". Did you mean "{meant[0]}"?')
    if _status(row) not in STATUSES:
        raise InputError(f"{STATUS}: {quote(row[STATUS])} is not a status. Write draft, approved or rejected.")
    if isinstance(row.get(SOURCE), (list, dict)):
        raise InputError(f"{SOURCE}: must be one id. Name the case that this one was derived from.")


def _status(row: Mapping[str, Any]) -> str:
    return APPROVED if is_empty(value := row.get(STATUS)) else normal(value, ignore_case=True)


NO_VALUE = "(none)"


def slice_value(case: Case, field: str) -> str:
    return NO_VALUE if is_empty(value := case.get(field)) else normal(value)


def field_named(name: str, cases: Sequence[Case], option: str) -> str:
    """The cases' own spelling of a field."""
    if any(case.get(name) is not None for case in cases):
        return name
    fields = {header_key(each): each for case in cases for each in case.fields}
    if header_key(name) not in fields:
        raise InputError(f'{option}: no case has "{name}". {suggest(name, fields.values(), "fields")}')
    return fields[header_key(name)]


def assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise InputError(f'{option}: "{text}" is not FIELD=VALUE. Write it as category=billing.')
    return name.strip(), value


def matching(cases: Sequence[Case], conditions: Sequence[str]) -> list[Case]:
    """Those that have, for each field that is named, one of the values given for it."""
    wanted = defaultdict(set)
    for name, value in (assignment(each, "--where") for each in conditions):
        wanted[field_named(name, cases, "--where")].add(normal(value))
    chosen = list(cases)
    for name, values in wanted.items():
        present = {each for case in cases for each in _values(case, name)}
        if unknown := values - present:
            raise InputError(f"--where: no case has {name}={min(unknown)}. Values include: {some(sorted(present))}.")
        chosen = [case for case in chosen if values & _values(case, name)]
    if not chosen:
        raise InputError("--where: no case meets all of the conditions. Drop one.")
    return chosen


def _values(case: Case, name: str) -> set[str]:
    value = case.id if name == "id" else from_cell(case.get(name))
    return {"" if is_empty(each) else normal(each) for each in (value if isinstance(value, list) else [value])}
