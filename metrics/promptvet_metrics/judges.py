"""The models that judge, and the rule for a reply that cannot be read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet_metrics.records import Case, Message, MetricError, Score, Transcript
from promptvet_metrics.values import quote

REMINDER = "\n\nReply in exactly this format: every field, each with one of its allowed values. Keep it brief."

Worked = list[dict[str, str]]
"""Examples as a form's fields, filled in."""


@dataclass(frozen=True)
class Question:
    """One request to one judge. Equal messages with another `attempt` call for a fresh reply."""

    model: str
    messages: list[Message]
    attempt: int
    is_last_try: bool
    readable: Callable[[Transcript], bool]


@dataclass(frozen=True)
class Judges:
    """`ask` answers a Question. `models` are those that judge a metric that names none of its own.

    `baseline` gives the baseline's own transcript, for `against: baseline`. `elsewhere` runs a `python` metric's
    function on another machine. `cosines` compares a text with each of several others, for `similar`.
    """

    ask: Callable[[Question], Transcript | str]
    models: Sequence[str] = ("judge",)
    baseline: Callable[[Case], Transcript] | None = None
    elsewhere: Callable[[Callable[[], Score | None]], Score | None] | None = None
    cosines: Callable[[str, list[str]], Sequence[float]] | None = None


@dataclass(frozen=True)
class Judge:
    """One model, on one attempt."""

    judges: Judges
    model: str
    attempt: int = 0

    def fill_in(self, signature: Any, inputs: Mapping[str, str], worked: Worked, spare: Worked) -> dict[str, Any]:
        """The signature's output fields. Asks once more if need be, then raises MetricError.

        The second try shows the format by the `worked` examples, or else the `spare` ones, or else says it again.
        """
        from promptvet_metrics.judge_forms import messages_for, parse_reply

        def read(reply: Transcript) -> dict[str, Any] | None:
            return None if reply.truncated else parse_reply(signature, reply.output)

        for examples, is_last_try in ((worked, False), (worked or spare, True)):
            *earlier, last = messages_for(signature, inputs, examples)
            reminder = REMINDER if is_last_try and examples == worked else ""
            messages = [*earlier, {**last, "content": last["content"] + reminder}]
            question = Question(self.model, messages, self.attempt, is_last_try, lambda each: bool(read(each)))
            answer = self.judges.ask(question)
            reply = Transcript(answer) if isinstance(answer, str) else answer
            if fields := read(reply):
                return fields
        if reply.truncated:
            raise MetricError(f'judge "{self.model}" was cut short twice. Raise `max_tokens` in its `params`')
        raise MetricError(f'judge "{self.model}" twice gave no valid verdict; its last reply was {quote(reply.output)}')
