"""Imports the test cases of other evaluation tools: DeepEval, Inspect and OpenAI Evals.

`cases import` calls a `convert_*` function for each row. Anything without an equivalent is added to the row's `lost`
list, and reported.
"""

from collections.abc import Iterator
from typing import Any

from promptvet.cases.importing.chat_logs import request_in
from promptvet.cases.importing.source import Fields, ImportedRow
from promptvet.cases.reading import as_messages
from promptvet.config.files import as_field
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.records import from_cell, is_empty


def convert_deepeval(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for a DeepEval "golden" (a test case). Raises InputError if it has no input and no turns."""
    turns = from_cell(item.take("turns"))
    if turns:
        opening = {"turns": [_deepeval_turn(turn, item) for turn in turns]}
    elif item.values.get("scenario") and not item.values.get("input"):
        raise InputError(Notice("importing.row_scenario"))
    else:
        opening = {"input": item.take_input("input")}
    yield item.case(
        **opening,
        expected=as_field(item.take_expected("expected_output")),
        output=item.take("actual_output"),
        context=_as_list(item.take("context"), "|"),
        retrieval_context=_as_list(item.take("retrieval_context"), "|"),
        expected_tools=_deepeval_tool_calls(item.take("expected_tools")),
        tools_called=_deepeval_tool_calls(item.take("tools_called")),
    )


def _deepeval_turn(turn: Fields, item: ImportedRow) -> Fields:
    """Returns one turn of a conversation. Only the text of an assistant's turn is kept, as the reference reply."""
    filled = {key: value for key, value in turn.items() if not is_empty(value)}
    if turn.get("role") != "assistant":
        return filled
    item.lost += [Notice("importing.part_of_turns", key=key) for key in filled if key not in ("role", "content")]
    return {"role": "assistant", "content": turn.get("content")}


def _deepeval_tool_calls(value: Any) -> list[Fields] | None:
    if value is None:
        return None
    calls = []
    for tool in _as_list(value, ";"):
        if not isinstance(tool, dict):
            calls.append({"name": tool})
        elif args := tool.get("inputParameters") or tool.get("input_parameters"):
            calls.append({"name": tool["name"], "args": args})
        else:
            calls.append({"name": tool["name"]})
    return calls


def convert_inspect(item: ImportedRow) -> Iterator[Fields]:
    for name in ("sandbox", "files", "setup"):
        if item.take(name):
            item.lost.append(Notice("importing.part_own", name=name))
    yield item.case(
        input=_text_or_messages(item.take_input("input", "question")),
        expected=_accepted_answers(item.take_expected("target", "answer")),
        choices=_as_list(item.take("choices"), ","),
    )


def convert_openai_evals(item: ImportedRow) -> Iterator[Fields]:
    yield item.case(
        input=_text_or_messages(item.take_input("input")),
        expected=_accepted_answers(item.take_expected("ideal")),
    )


def _text_or_messages(value: Any) -> Any:
    messages = as_messages(value)
    return request_in(messages) if messages else as_field(value)


def _accepted_answers(value: Any) -> Any:
    """Returns the one right answer, or a list of which any is right."""
    value = as_field(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _as_list(value: Any, separator: str) -> Any:
    """Returns a list that a table's cell holds, as JSON or with a separator."""
    value = from_cell(value)
    return [text.strip() for text in value.split(separator)] if isinstance(value, str) else value
