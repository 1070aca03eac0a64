"""A case's input and an agent's reply, as the lines of a chat."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from promptvet.evaluation.objectives import SAVED_LABEL
from promptvet.results import CaseResult
from promptvet_metrics.conversations import UnknownShape, call_in_full, text_of
from promptvet_metrics.values import as_text, from_cell

SPEAKERS = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system", "tool": "result"}


class Line(NamedTuple):
    """`speaker` is one of SPEAKERS' values, "call" or "other". A call and its result name their `tool`."""

    speaker: str
    text: str
    tool: str = ""


def asked(case: CaseResult) -> list[Line]:
    return [Line("user", case.input)] if isinstance(case.input, str) else list(_lines(case.input))


def goal(case: CaseResult) -> str:
    """A simulated conversation that was given no first message has its user's goal as its input."""
    is_goal = case.turns and isinstance(case.input, str) and case.input != case.turns[0].input
    return str(case.input) if is_goal else ""


def opening(case: CaseResult) -> str:
    """What the case is about: a conversation's first message, or the one that the agent is to answer."""
    said = [each.text for each in [*asked(case), *answered(case)] if each.speaker == "user" and each.text]
    return said[0 if case.turns else -1] if said else ""


def answered(case: CaseResult) -> list[Line]:
    """A conversation has the user's turns too."""
    lines = list(_lines(case.messages))
    if not lines:
        for turn in case.turns:
            lines += [Line("user", as_text(turn.input)), Line("assistant", turn.output)]
    if case.output and Line("assistant", case.output) not in lines[-1:]:
        lines.append(Line("assistant", case.output))
    return lines


def data_of(case: CaseResult) -> dict[str, str]:
    """The final `state` and the rest of the `data`, where there is any."""
    rest = {name: value for name, value in case.data.items() if name not in ("state", SAVED_LABEL)}
    found = {"state": case.data.get("state"), "data": rest or None}
    return {name: json.dumps(each, ensure_ascii=False, indent=2) for name, each in found.items() if each is not None}


def _lines(messages: Sequence[Mapping[str, Any]]) -> Iterator[Line]:
    tools: dict[str, str] = {}
    for message in messages:
        if not (speaker := SPEAKERS.get(as_text(message.get("role")))):
            yield Line("other", as_text(message))
            continue
        text, calls = _text(message), message.get("tool_calls") or []
        if speaker == "result":
            yield Line(speaker, _readable(text), tools.get(as_text(message.get("tool_call_id")), ""))
        elif text or not calls:
            yield Line(speaker, text)
        for call in calls if isinstance(calls, list) else [calls]:
            yield (line := _call(call))
            if isinstance(call, Mapping):
                tools[as_text(call.get("id"))] = line.tool


def _text(message: Mapping[str, Any]) -> str:
    """A picture or a file is only named."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    others = [f"[{each.get('type', '…')}]" for each in parts if isinstance(each, dict) and "text" not in each]
    return " ".join(filter(None, [as_text(content) if isinstance(content, dict) else text_of(dict(message)), *others]))


def _call(call: Any) -> Line:
    try:
        function = call_in_full(call)["function"]
    except (UnknownShape, ValueError):
        return Line("call", as_text(call))
    return Line("call", _readable(function.get("arguments") or ""), as_text(function.get("name") or ""))


def _readable(value: Any) -> str:
    """JSON from a model or a tool often has its Chinese as escape codes."""
    return as_text(from_cell(value))
