"""DeepEval's goldens, Inspect's samples and OpenAI Evals' samples."""

from collections.abc import Iterator
from typing import Any

from promptvet.cases.inputs import as_messages
from promptvet.errors import InputError
from promptvet.files.yaml import as_field
from promptvet.importing.exchange import request_in
from promptvet.importing.source import Fields, Item
from promptvet_metrics.values import from_cell, is_empty


def deepeval(item: Item) -> Iterator[Fields]:
    turns = from_cell(item.take("turns"))
    if not turns and item.values.get("scenario") and not item.values.get("input"):
        raise InputError("is a scenario for a simulated user, with no turns. Write its turns.")
    said = {"turns": [_turn(each, item) for each in turns]} if turns else {"input": item.take_input("input")}
    yield item.case(
        **said,
        expected=as_field(item.take_expected("expected_output")),
        output=item.take("actual_output"),
        context=_texts(item.take("context"), "|"),
        retrieval_context=_texts(item.take("retrieval_context"), "|"),
        expected_tools=_calls(item.take("expected_tools")),
        tools_called=_calls(item.take("tools_called")),
    )


def inspect(item: Item) -> Iterator[Fields]:
    item.lost += [f"its {name}" for name in ("sandbox", "files", "setup") if item.take(name)]
    yield item.case(
        input=_said(item.take_input("input", "question")),
        expected=_answers(item.take_expected("target", "answer")),
        choices=_texts(item.take("choices"), ","),
    )


def openai_evals(item: Item) -> Iterator[Fields]:
    yield item.case(input=_said(item.take_input("input")), expected=_answers(item.take_expected("ideal")))


def _said(value: Any) -> Any:
    messages = as_messages(value)
    return request_in(messages) if messages else as_field(value)


def _answers(value: Any) -> Any:
    """A list means any of its answers."""
    value = as_field(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _texts(value: Any, separator: str) -> Any:
    value = from_cell(value)
    return [each.strip() for each in value.split(separator)] if isinstance(value, str) else value


def _calls(value: Any) -> list[Any] | None:
    if value is None:
        return None
    calls = []
    for each in _texts(value, ";"):
        args = (each.get("inputParameters") or each.get("input_parameters")) if isinstance(each, dict) else None
        calls.append({"name": each["name"] if isinstance(each, dict) else each} | ({"args": args} if args else {}))
    return calls


def _turn(turn: Fields, item: Item) -> Fields:
    """Of the assistant's turn, only its text has a place: it is the reference answer."""
    filled = {key: value for key, value in turn.items() if not is_empty(value)}
    if turn.get("role") != "assistant":
        return filled
    item.lost += [f"the {key} of the assistant's turns" for key in filled if key not in ("role", "content")]
    return {"role": "assistant", "content": turn.get("content")}
