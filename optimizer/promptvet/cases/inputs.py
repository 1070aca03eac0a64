"""Reads what a row says to the agent: one input, or a conversation's turns."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from promptvet.cases.shapes import TURN_METRICS, Conversation, Simulated, Turn
from promptvet.errors import InputError, suggest
from promptvet.experiment.cases import Columns
from promptvet_metrics.conversations import UnknownShape, conversation_in, to_openai, to_openai_where_known
from promptvet_metrics.records import Case, Message, reach
from promptvet_metrics.values import as_text, from_cell, is_empty

TEXT_KEYS = ("input", "user", "content")


def as_messages(value: Any) -> list[Message] | None:
    """Chat messages, which a cell may spell as JSON. None for anything else."""
    value = from_cell(value)
    if not isinstance(value, list) or not value or not all(isinstance(each, dict) and "role" in each for each in value):
        return None
    return [
        {**each, "content": as_text(each["content"])} if isinstance(each.get("content"), (int, float)) else each
        for each in value
    ]


def read_input(values: Mapping[str, Any], column: str) -> str | list[Message]:
    value = reach(values, column)
    if value is None and column.split(".")[0] not in values:
        raise InputError(f'has no "{column}". Set `cases.columns.input`. {suggest(column, values, "fields")}')
    if is_empty(value) or value == []:
        raise InputError(f'"{column}" is empty. Fill it in, or remove the case.')
    if messages := as_messages(value):
        return messages
    if isinstance(value, list) and conversation_in(value):
        try:
            if messages := to_openai(value):
                return messages
        except UnknownShape as error:
            raise InputError(f'"{column}": {error}.') from None
    if isinstance(value, (list, dict)):
        raise InputError(f'"{column}" must be text, or a list of {{role, content}} messages.')
    return as_text(value)


def first_question(recorded: Any) -> str | None:
    """The user's first message in a recorded conversation of any shape."""
    # As it is written, where that serves: a case's id is made from it.
    for messages in (as_messages(recorded) or [], to_openai_where_known(conversation_in(recorded) or [])):
        for each in messages:
            if isinstance(each, dict) and each.get("role") == "user" and each.get("content"):
                return as_text(each["content"])
    return None


def has_turns(values: Mapping[str, Any]) -> bool:
    turns = values.get("turns")
    return bool(turns) and (isinstance(turns, list) or (isinstance(turns, str) and turns.lstrip().startswith("[")))


def read_conversation(values: Mapping[str, Any], columns: Columns, expected: Any) -> Conversation:
    """A row's own input comes before its turns, and its `expected` is the last turn's."""
    if not isinstance(items := from_cell(values["turns"]), list):
        raise InputError('"turns" is not a JSON list. Write it as ["first message", {"input": "second"}].')
    fields = {key: value for key, value in values.items() if key != "turns"}
    opening = [] if is_empty(first := reach(values, columns.input)) else [{"input": first}]
    turns: list[Turn] = []
    for number, item in enumerate(opening + items, 1 - len(opening)):
        item = item if isinstance(item, dict) else {"input": item}
        if item.get("role") == "assistant" and turns and not turns[-1].reference:
            turns[-1] = replace(turns[-1], reference=_text(item.get("content")))
        elif item.get("role", "user") == "user":
            turns.append(_turn(item, fields, columns, number))
        else:
            raise InputError(f"turn {number}: must be the user's message, or the one reply that follows it.")
    if not turns:
        raise InputError('"turns" is empty. Fill it in, or remove the case.')
    if turns[-1].case.expected is None:
        turns[-1] = replace(turns[-1], case=replace(turns[-1].case, expected=expected))
    turns = [
        replace(t, reference=t.reference or (t.case.expected if isinstance(t.case.expected, str) else None))
        for t in turns
    ]
    said = [message for turn in turns for message in turn.case.messages]
    return Conversation("", said, turns[-1].case.expected, fields, tuple(turns))


def read_simulated(values: Mapping[str, Any], columns: Columns, expected: Any, field: str) -> Simulated | None:
    """None for a row with no goal, which is an ordinary case."""
    has_input = not is_empty(first := reach(values, columns.input)) and first != []
    if is_empty(goal := reach(values, field)):
        if has_input or has_turns(values):
            return None
        advice = "Fill one in, or remove the case." if field in values else suggest(field, values, "fields")
        raise InputError(f'has no "{field}" (`simulated_user.goal`) and no "{columns.input}". {advice}')
    if has_turns(values):
        raise InputError(f'has both "turns" and "{field}". A conversation is scripted or simulated: keep one.')
    opening = read_input(values, columns.input) if has_input else ""
    return Simulated(
        "", opening, expected, values, as_text(goal).strip(), field if field in values else field.split(".")[0]
    )


def _turn(item: Mapping[str, Any], shared: Mapping[str, Any], columns: Columns, number: int) -> Turn:
    key = next((each for each in (*TEXT_KEYS, columns.input) if not is_empty(item.get(each))), None)
    if not key:
        raise InputError(f'turn {number}: has no message. Give it an "input".')
    if misplaced := item.keys() & {"tool_faults", "tool_results"}:
        raise InputError(f'turn {number}: "{min(misplaced)}" holds for a whole case. Move it beside "turns".')
    own = {
        TURN_METRICS if name == "metrics" else name: each for name, each in item.items() if name not in (key, "role")
    }
    expected = next(
        (each for each in (reach(item, columns.expected), item.get("expected")) if not is_empty(each)), None
    )
    case = Case("", read_input(item, key), expected, {**shared, "correction": None, **own})
    return Turn(case, _text(item.get("reference")), _text(item.get("correction")))


def _text(value: Any) -> str | None:
    return None if is_empty(value) else as_text(value)
