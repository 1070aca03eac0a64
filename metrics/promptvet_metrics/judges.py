"""The models that judge, and how one is asked again when its reply cannot be read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Message, MetricError, Score, Transcript, excerpt

REMINDER = "\n\nReply in exactly this format: every field, each with one of its allowed values. Keep it brief."

Worked = list[dict[str, str]]
"""Worked examples for a judge: each gives a value to the signature's input and output fields."""


@dataclass(frozen=True)
class Question:
    """One request to one judge. Equal messages with another `attempt` call for a fresh reply.

    `readable` tells whether a reply holds a verdict. If it does not, and this is the last try, the metric fails.
    """

    model: str
    messages: list[Message]
    attempt: int
    is_last_try: bool
    readable: Callable[[Transcript], bool]


@dataclass(frozen=True)
class Judges:
    """The models and services that metrics may call on.

    `ask` answers a Question. `models` are those that judge a metric that names none of its own. `baseline` gives the
    baseline's own transcript, for `against: baseline`. `elsewhere` runs a `python` metric's function on another
    machine. `cosines` compares a text with each of several others, for `similar`.
    """

    ask: Callable[[Question], Transcript | str]
    models: Sequence[str] = ("judge",)
    baseline: Callable[[Case], Transcript] | None = None
    elsewhere: Callable[[Callable[[], Score | None]], Score | None] | None = None
    cosines: Callable[[str, list[str]], Sequence[float]] | None = None


@dataclass(frozen=True)
class Judge:
    """One judge model, on one attempt."""

    judges: Judges
    model: str
    attempt: int = 0

    def fill_in(self, signature: Any, inputs: Mapping[str, str], worked: Worked, spare: Worked) -> dict[str, Any]:
        """Returns the signature's output fields as the judge fills them in. Raises MetricError after two bad
        replies.

        The second try shows the format by the `spare` examples if there are no `worked` ones, and otherwise adds a
        reminder of it.
        """
        from promptvet_metrics.judge_forms import messages_for, parse_reply

        def read(reply: Transcript) -> dict[str, Any] | None:
            return None if reply.truncated else parse_reply(signature, reply.output)

        def is_readable(reply: Transcript) -> bool:
            return bool(read(reply))

        for examples, is_last_try in ((worked, False), (worked or spare, True)):
            *earlier, last = messages_for(signature, inputs, examples)
            reminder = REMINDER if is_last_try and examples == worked else ""
            messages = [*earlier, {**last, "content": last["content"] + reminder}]
            question = Question(self.model, messages, self.attempt, is_last_try, is_readable)
            answer = self.judges.ask(question)
            reply = Transcript(answer) if isinstance(answer, str) else answer
            if fields := read(reply):
                return fields
        if reply.truncated:
            raise MetricError(Reason("metric_error.judge_cut_short", model=self.model))
        raise MetricError(Reason("metric_error.judge_unreadable", model=self.model, reply=excerpt(reply.output)))
