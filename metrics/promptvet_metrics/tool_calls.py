"""Extracts the tool calls from an agent's messages, and matches them with the calls that a test case expects.

The metrics in `tool_metrics.py` are built on this module. A `ToolCall` is a call that the agent made, and an
`ExpectedCall` is one that the user listed in a metric's `value` option.

    >>> [call] = all_calls_in([{"role": "assistant", "tool_calls": [{"name": "search", "args": {"q": "tea", "n": 5}}]}])
    >>> [expected] = expected_calls([{"name": "search", "args": {"q": {"$any_of": ["tea", "chai"]}}}])
    >>> expected.accepts(call, "subset"), expected.accepts(call, "exact")
    (True, False)
"""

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
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import (
    Case,
    Message,
    Score,
    Transcript,
    as_list,
    as_text,
    from_cell,
    from_json,
    is_empty,
    quote,
    same_json,
)

# The keys under which a call may hold its arguments, and the other keys that an expected call may have.
ARGUMENT_KEYS = ("args", "arguments", "kwargs")
KNOWN_KEYS = {"name", "id", "type", "function"}
# An expected argument written as {$any_of: [1, 2], $optional: true} may be either value, or be left out.
ANY_OF = "$any_of"
OPTIONAL = "$optional"

Strictness = Literal["exact", "subset", "ignore"]
"""Whether a call needs exactly the expected arguments, at least those, or only the right name."""

# How the text of a failed result starts.
_ERROR = re.compile(r"\s*(?:(?i:error)\b|\w*(?:Error|Exception):|(?:错误|失败|超时)(?:[:：]|$))")


@dataclass
class ToolCall:
    """A call that the agent made, with its result once there is one.

    `args` is the text that the model sent if that is not a JSON object. `step` is the position of the call's message
    in the conversation.
    """

    name: str
    args: Any
    step: int
    id: Any = None
    result: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.name}({as_text(self.args)[:200] if self.args else ''})"

    @property
    def content(self) -> Any:
        """The content of the result, parsed if it is JSON. None without a result."""
        return from_cell(self.result.get("content")) if self.result else None

    @property
    def failed(self) -> bool:
        """Whether the result is marked as an error, or reads as one."""
        if self.result and (self.result.get("is_error") or self.result.get("status") == "error"):
            return True
        content = self.content
        if isinstance(content, Mapping):
            return bool(content.get("error"))
        return isinstance(content, str) and bool(_ERROR.match(content))


@dataclass(frozen=True)
class ExpectedCall:
    """A call that a case expects. `args` is None where any arguments will do."""

    name: str
    args: Mapping[str, Any] | None

    def __str__(self) -> str:
        return f"{self.name}({as_text(self.args)[:200]})" if self.args else self.name

    def right_args(self, call: ToolCall) -> list[str]:
        """Returns the names of the expected arguments that a call has right."""
        if call.name != self.name or not isinstance(call.args, Mapping):
            return []
        return [key for key, wanted in (self.args or {}).items() if _key_fits(call.args, key, wanted)]

    def accepts(self, call: ToolCall, strictness: Strictness) -> bool:
        """Returns whether an actual call matches this one: by its name, and by its arguments as `strictness` says."""
        if call.name != self.name:
            return False
        if self.args is None or strictness == "ignore":
            return True
        if strictness == "exact":
            return _fits(call.args, self.args)
        return len(self.right_args(call)) == len(self.args)


class ToolMetric(Metric, frozen=True):
    """A metric that scores the tool calls in a transcript.

    Attributes:
        of: A JMESPath to messages, or to a list of calls.
    """

    of: TranscriptPath = "messages"

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the score. An agent that neither answered nor called a tool gets 0, even from a `not-` metric."""
        silent = self.of == "messages" and is_empty(transcript.output) and not all_calls_in(transcript.messages)
        if silent and self.applies(case):
            return Score(0, Reason("metric.silent"))
        return super().score(case, transcript, judges, attempt)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        """Returns the score of the calls in the target. Raises ValueError if they cannot all be read."""
        return self.measure_calls(all_calls_in(from_json(target)), case, transcript)

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        """Returns the score of the calls that were made."""
        raise NotImplementedError


def calls_in(messages: list[Message]) -> list[ToolCall]:
    """Returns the tool calls in the messages, skipping any that cannot be read.

    Use it to display or execute calls. Metrics must use `all_calls_in`, which never skips one.
    """
    calls: list[ToolCall] = []
    for step, message in enumerate(to_openai_where_known(messages)):
        with suppress(ValueError):
            for converted in to_openai([message]):
                _record_message(converted, step, calls)
    return calls


def all_calls_in(items: Any) -> list[ToolCall]:
    """Returns every call in a conversation of any known format, or in a plain list of calls.

    Raises ValueError if anything cannot be read. A metric that forbids a tool would otherwise pass on a missed call.
    """
    conversation = items if isinstance(items, list) else conversation_in(items) or [items]
    calls: list[ToolCall] = []
    for step, message in enumerate(to_openai(map(_as_message, conversation))):
        _record_message(message, step, calls)
    return calls


def expected_calls(value: Any) -> list[ExpectedCall]:
    """Returns the calls that a metric's `value` lists. Raises ValueError if one is malformed."""
    items = as_list(value)
    for item in items:
        lacks_args = isinstance(item, Mapping) and item.keys().isdisjoint(ARGUMENT_KEYS)
        # An unknown key there is probably a misspelling, which would let any arguments pass.
        if lacks_args and (unknown := item.keys() - KNOWN_KEYS):
            raise ValueError(Reason("metric_option.call_key", key=min(unknown)))
    calls = [ExpectedCall(*name_and_args(item)) for item in items]
    if wrong := [call.name for call in calls if call.args is not None and not isinstance(call.args, Mapping)]:
        raise ValueError(Reason("metric_option.call_arguments", tool=wrong[0]))
    return calls


def name_and_args(call: Any) -> tuple[str, Any]:
    """Returns the name and arguments of a call written as a name, as `{name, args}` or in OpenAI's form.

    The arguments are None if it gives none. Raises ValueError if it is not a call.
    """
    if isinstance(call, Mapping):
        call = call.get("function") or call
    if isinstance(call, str):
        return call.strip(), None
    if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
        raise ValueError(Reason("metric_option.not_a_call", call=quote(call)))
    for key in ARGUMENT_KEYS:
        if not is_empty(call.get(key)):
            return call["name"], from_json(call[key])
    return call["name"], None


def best_pairing(
    expected: Sequence[ExpectedCall], calls: Sequence[ToolCall], worth: Callable[[ExpectedCall, ToolCall], float]
) -> dict[int, int]:
    """Pairs expected and actual calls one to one, so that the total `worth` of the pairs is highest.

    Returns a map from an index in `expected` to an index in `calls`, without pairs that are worth 0. It is solved as an
    assignment problem, since pairing greedily can miss the best result.
    """
    # Imported late: it is slow to load.
    from scipy.optimize import linear_sum_assignment

    if not expected or not calls:
        return {}
    table = [[float(worth(wanted, call)) for call in calls] for wanted in expected]
    rows, columns = linear_sum_assignment(table, maximize=True)
    return {int(row): int(column) for row, column in zip(rows, columns, strict=True) if table[row][column]}


def _as_message(item: Any) -> Any:
    """Returns a bare call as a message that makes it, and any other item as it is."""
    is_bare = isinstance(item, Mapping) and "role" not in item and not is_message(item) and names_a_tool(item)
    is_call = isinstance(item, str) or (is_bare and not hides_call([item.get("content"), item.get("parts")]))
    return {"role": "assistant", "tool_calls": [item]} if is_call else item


def _record_message(message: Message, step: int, calls: list[ToolCall]) -> None:
    """Appends a message's calls to `calls` or, if it is a result, attaches it to the call that it answers."""
    if message.get("role") not in ("tool", "function"):
        if message.get("tool_calls"):
            calls += _parse_calls(message["tool_calls"], step)
        elif message.get("function_call"):
            calls += _parse_calls([message["function_call"]], step)
        return
    # Some agents use an id twice, or none at all. So a result goes to the first unanswered call with its id, or else
    # to the first unanswered call.
    waiting = [call for call in calls if call.result is None]
    matching = [call for call in waiting if call.id == message.get("tool_call_id")]
    if waiting:
        (matching or waiting)[0].result = message
    elif not any(call.id and call.id == message.get("tool_call_id") for call in calls):
        raise ValueError(Reason("shape.result_without_call", message=quote(message, 200)))


def _parse_calls(written: list[Any], step: int) -> Iterator[ToolCall]:
    for call in written:
        name, args = name_and_args(call)
        call_id = call.get("id") if isinstance(call, Mapping) else None
        yield ToolCall(name, {} if args is None else args, step, call_id)


def _has_choices(wanted: Any) -> bool:
    return isinstance(wanted, Mapping) and ANY_OF in wanted


def _fits(given: Any, wanted: Any) -> bool:
    """Returns whether an argument equals the expected value, in which `$any_of` may appear at any depth."""
    if _has_choices(wanted):
        return any(_fits(given, choice) for choice in wanted[ANY_OF])
    if isinstance(given, Mapping) and isinstance(wanted, Mapping):
        return given.keys() <= wanted.keys() and all(_key_fits(given, key, value) for key, value in wanted.items())
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_fits, given, wanted))
    return same_json(given, wanted)


def _key_fits(given: Mapping[str, Any], key: str, wanted: Any) -> bool:
    """Returns whether `given[key]` fits the expected value, or is absent and marked `$optional`."""
    if key in given:
        return _fits(given[key], wanted)
    return _has_choices(wanted) and bool(wanted.get(OPTIONAL))
