"""The tool calls in a transcript, and how they pair with the expected ones."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from promptvet_metrics.conversations import (
    conversation_in,
    hides_call,
    is_message,
    names_a_tool,
    to_openai,
    to_openai_where_known,
)
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, TranscriptPath
from promptvet_metrics.records import Case, Message, Score, Transcript
from promptvet_metrics.values import as_list, as_text, from_cell, is_empty, quote, same_json

ARGUMENT_KEYS = ("args", "arguments", "kwargs")
_ERROR = re.compile(r"\s*(?:(?i:error)\b|\w*(?:Error|Exception):|(?:错误|失败|超时)(?:[:：]|$))")


@dataclass
class ToolCall:
    """`args` is the text that the model sent if that is no JSON object. `result` is None until there is one."""

    name: str
    args: Any
    step: int
    id: Any = None
    result: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.name}({as_text(self.args)[:200] if self.args else ''})"

    @property
    def content(self) -> Any:
        return from_cell(self.result.get("content")) if self.result else None

    @property
    def failed(self) -> bool:
        if self.result and (self.result.get("is_error") or self.result.get("status") == "error"):
            return True
        if isinstance(content := self.content, Mapping):
            return bool(content.get("error"))
        return isinstance(content, str) and bool(_ERROR.match(content))


def name_and_args(call: Any) -> tuple[str, Any]:
    """From a name, `{name, args}`, or OpenAI's form. The arguments are None if it gives none. Raises ValueError."""
    if isinstance(call, Mapping):
        call = call.get("function") or call
    if isinstance(call, str):
        return call.strip(), None
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError(f"{quote(call)} is not a tool call. Write a name, or {{name: search, args: {{query: x}}}}")
    return call["name"], next((from_cell(call[key]) for key in ARGUMENT_KEYS if not is_empty(call.get(key))), None)


def calls_in(messages: list[Message]) -> list[ToolCall]:
    """The calls that can be read, to show or to answer. A score needs `all_calls_in`."""
    calls: list[ToolCall] = []
    for step, message in enumerate(to_openai_where_known(messages)):
        with suppress(ValueError):
            for each in to_openai([message]):
                _add(each, step, calls)
    return calls


def all_calls_in(items: Any) -> list[ToolCall]:
    """From a conversation in any known shape, or a plain list of calls.

    Raises ValueError if a call may be missing, since a veto on that tool would then pass.
    """
    listed = items if isinstance(items, list) else conversation_in(items) or [items]
    calls: list[ToolCall] = []
    for step, message in enumerate(to_openai(map(_as_message, listed))):
        _add(message, step, calls)
    return calls


def _as_message(item: Any) -> Any:
    """A bare call becomes a message that makes it."""
    is_bare = isinstance(item, Mapping) and "role" not in item and not is_message(item) and names_a_tool(item)
    is_call = isinstance(item, str) or (is_bare and not hides_call([item.get("content"), item.get("parts")]))
    return {"role": "assistant", "tool_calls": [item]} if is_call else item


def _add(message: Message, step: int, calls: list[ToolCall]) -> None:
    if message.get("role") not in ("tool", "function"):
        calls += _calls(message.get("tool_calls") or [each for each in [message.get("function_call")] if each], step)
        return
    # Some agents use an id twice, or none at all.
    waiting = [call for call in calls if call.result is None]
    matching = [call for call in waiting if call.id == message.get("tool_call_id")]
    if waiting:
        (matching or waiting)[0].result = message
    elif not any(call.id and call.id == message.get("tool_call_id") for call in calls):
        raise ValueError(f"a tool's result has no call before it: {quote(message, 200)}. Record the call too")


def _calls(written: list[Any], step: int) -> Iterator[ToolCall]:
    for each in written:
        name, args = name_and_args(each)
        yield ToolCall(name, {} if args is None else args, step, each.get("id") if isinstance(each, Mapping) else None)


class ToolMetric(Metric, frozen=True):
    of: TranscriptPath = "messages"

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        silent = self.of == "messages" and is_empty(transcript.output) and not all_calls_in(transcript.messages)
        if silent and self.applies(case):
            return Score(0, "the agent neither answered nor called a tool")
        return super().score(case, transcript, judges, attempt)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        return self.measure_calls(all_calls_in(from_cell(target)), case, transcript)

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        raise NotImplementedError


ANY_OF, OPTIONAL = "$any_of", "$optional"
KNOWN_KEYS = {"name", "id", "type", "function"}
Strictness = Literal["exact", "subset", "ignore"]


def _has_choices(wanted: Any) -> bool:
    return isinstance(wanted, Mapping) and ANY_OF in wanted


def _fits(given: Any, wanted: Any) -> bool:
    if _has_choices(wanted):
        return any(_fits(given, each) for each in wanted[ANY_OF])
    if isinstance(given, Mapping) and isinstance(wanted, Mapping):
        return given.keys() <= wanted.keys() and all(_key_fits(given, key, each) for key, each in wanted.items())
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_fits, given, wanted))
    return same_json(given, wanted)


def _key_fits(given: Mapping[str, Any], key: str, wanted: Any) -> bool:
    return _fits(given[key], wanted) if key in given else _has_choices(wanted) and bool(wanted.get(OPTIONAL))


@dataclass(frozen=True)
class ExpectedCall:
    """`args` is None where any will do."""

    name: str
    args: Mapping[str, Any] | None

    def __str__(self) -> str:
        return f"{self.name}({as_text(self.args)[:200]})" if self.args else self.name

    def right_args(self, call: ToolCall) -> list[str]:
        if call.name != self.name or not isinstance(call.args, Mapping):
            return []
        return [key for key, each in (self.args or {}).items() if _key_fits(call.args, key, each)]

    def accepts(self, call: ToolCall, strictness: Strictness) -> bool:
        if call.name != self.name or self.args is None or strictness == "ignore":
            return call.name == self.name
        return _fits(call.args, self.args) if strictness == "exact" else len(self.right_args(call)) == len(self.args)


def expected_calls(value: Any) -> list[ExpectedCall]:
    for each in as_list(value):
        if isinstance(each, Mapping) and (unknown := each.keys() - KNOWN_KEYS) and not each.keys() & set(ARGUMENT_KEYS):
            raise ValueError(f'an expected call has the unknown key "{min(unknown)}". Write it as {{name, args}}')
    calls = [ExpectedCall(*name_and_args(each)) for each in as_list(value)]
    if wrong := [call.name for call in calls if call.args is not None and not isinstance(call.args, Mapping)]:
        raise ValueError(f"the arguments of {wrong[0]} are not an object. Write them as {{query: x}}")
    return calls


def best_pairing(
    expected: Sequence[ExpectedCall], calls: Sequence[ToolCall], worth: Callable[[ExpectedCall, ToolCall], float]
) -> dict[int, int]:
    """Each expected call's partner, by position, in the pairing that is worth the most. Greed would miss it."""
    # Imported late: it is slow to load.
    from scipy.optimize import linear_sum_assignment

    if not expected or not calls:
        return {}
    table = [[float(worth(one, other)) for other in calls] for one in expected]
    rows, columns = linear_sum_assignment(table, maximize=True)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if table[row][column]}
