"""The interface between metrics and the LLMs that judge answers.

This package calls no model itself. The caller passes in `Judges`, whose `ask` function sends a `Question` to a model
and returns the reply. `Judge` uses that function to get one verdict, and retries once if the reply cannot be parsed.

    judges = Judges(ask=lambda question: my_llm(question.messages))
    grade(case, transcript, metrics, judges=judges)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Message, MetricError, Score, Transcript, excerpt

REMINDER = "\n\nReply in exactly this format: every field, each with one of its allowed values. Keep it brief."

Worked = list[dict[str, str]]
"""Few-shot examples for a judge. Each maps the input and output fields of a DSPy signature to their values."""


@dataclass(frozen=True)
class Question:
    """One request to one judge model.

    A request with the same messages and another `attempt` number needs a fresh reply, not a cached one. `readable`
    returns whether a reply holds a verdict. If it holds none and `is_last_try` is set, the metric raises an error.
    """

    model: str
    messages: list[Message]
    attempt: int
    is_last_try: bool
    readable: Callable[[Transcript], bool]


@dataclass(frozen=True)
class Judges:
    """The models and services that the caller provides to metrics.

    Attributes:
        ask: Sends a question to a judge, and returns the reply.
        models: The default judges, for metrics that have no `judge` option.
        baseline: Returns the original prompt's transcript for a case, for `pairwise` with `against: baseline`.
        elsewhere: Runs a `python` metric's function on another machine.
        cosines: Returns the embedding similarity of a text to each of several others, for `similar`.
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

    def fill_in(
        self, signature: Any, inputs: Mapping[str, str], worked: Worked, format_examples: Worked
    ) -> dict[str, Any]:
        """Asks the judge, and returns the signature's output fields. Raises MetricError after two unreadable replies.

        If there are no `worked` examples, the retry shows the `format_examples`. If that would leave the request
        unchanged, the retry adds REMINDER instead.
        """
        # Imported late, since DSPy is slow to load.
        from promptvet_metrics.judge_forms import messages_for, parse_reply

        def read(reply: Transcript) -> dict[str, Any] | None:
            return None if reply.truncated else parse_reply(signature, reply.output)

        def is_readable(reply: Transcript) -> bool:
            return bool(read(reply))

        for examples, is_last_try in ((worked, False), (worked or format_examples, True)):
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
