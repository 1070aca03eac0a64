"""The records that a metric reads, a case and a transcript, and the score that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
"""A chat message in OpenAI's format."""


class MetricError(Exception):
    """Raised when a metric cannot score a case. That is an error, never a score of 0."""


@dataclass(frozen=True)
class Case:
    """One input, with what is expected of it. `fields` holds the rest of its row."""

    id: str
    input: str | list[Message]
    expected: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def messages(self) -> list[Message]:
        """The input as chat messages."""
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def text(self) -> str:
        """The input as text. A conversation has one line for each turn."""
        if isinstance(self.input, str):
            return self.input
        return "\n".join(f"{message['role']}: {message.get('content') or ''}" for message in self.input)

    def get(self, name: str) -> Any:
        """Returns a field by name or dotted path, or None if the case lacks it."""
        return reach({**self.fields, "id": self.id, "input": self.text, "expected": self.expected}, name)


@dataclass(frozen=True)
class Transcript:
    """What an agent did with a case. Usage and cost are None where they are unknown.

    `model` is the one that the agent says it used, and `tools` are those declared to it, in OpenAI's format.
    `input_tokens` includes those read from the provider's prompt cache and those written to it.
    `output_tokens` includes the thinking, and `reasoning_tokens` is that part, where a chat API gives it.
    `answered_at` is when the last reply came, in seconds since the epoch.
    A conversation that is scored as a whole has all of the agent's `replies`, of which `output` is the last. It is
    `out_of_turns` if its user still had more to say.
    """

    output: str
    messages: list[Message] = field(default_factory=list)
    data: Mapping[str, Any] = field(default_factory=dict)
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    latency_ms: float | None = None
    truncated: bool = False
    model: str | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    cached_input_tokens: int | None = None
    cache_write_tokens: int | None = None
    answered_at: float | None = field(default=None, compare=False)
    reasoning_tokens: int | None = field(default=None, compare=False)
    replies: tuple[str, ...] = ()
    out_of_turns: bool = False


@dataclass(frozen=True)
class Score:
    """A number from 0 to 1, and a reason that says what to fix. `judges` holds each judge's own number.

    A built-in metric's reason is a `Reason`. A judge's or a user's own words are plain text.
    """

    value: float
    reason: str = ""
    judges: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not 0 <= self.value <= 1:
            raise ValueError(f"a score is a number from 0 to 1, not {self.value}")
        object.__setattr__(self, "value", float(self.value))
        # `str` leaves a Reason as it is.
        object.__setattr__(self, "reason", str(self.reason))


def reach(row: Mapping[str, Any], path: str) -> Any:
    """Returns the value under a key, or else along a dotted path of keys and list positions. None if it is absent."""
    if path in row:
        return row[path]
    value: Any = row
    for step in path.split("."):
        if isinstance(value, Mapping):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def labels_of(cases: Sequence[Case]) -> dict[str, str]:
    """Returns the class label of each case, by id.

    The label is `expected`. Where that seldom repeats, the task is not classification, and every label is "".
    """
    labels = {case.id: "" if case.expected is None else str(case.expected).strip() for case in cases}
    if 2 * len(set(labels.values())) > len(cases):
        return dict.fromkeys(labels, "")
    return labels
