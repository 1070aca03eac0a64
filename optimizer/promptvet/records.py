"""The records of running a candidate on test cases. The search, the verdict, the gate and the journal all use them.

A candidate is a prompt with its model and parameters. A veto is a metric that acts as a hard rule, which no score can
outweigh. `evaluation/evaluator.py` makes the records, and they nest like this:

    Evaluation              one candidate on many cases
      CaseResult            one case
        Attempt             one run of the case (`run.repeat` asks for several)
          MetricResult      one metric's score
"""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, Field, SkipValidation

from promptvet.config.prompts import Candidate
from promptvet.notices import Notice, Text
from promptvet_metrics import Case, Mark, Transcript
from promptvet_metrics.attachments import with_names
from promptvet_metrics.records import Message, as_text
from promptvet_metrics.tool_calls import calls_in

MAX_REPR_CHARS = 200

Work = Sequence[tuple[Candidate, Sequence[Case]]]
"""Candidates, each with the cases to score it on."""


class Record(BaseModel, frozen=True, defer_build=True):
    """The base of everything that a command returns or the journal stores."""

    in_repr: ClassVar[tuple[str, ...]] = ()
    """The fields that `repr` gives. By default, it gives the first ones that fit."""

    def __repr__(self) -> str:
        shown: list[str] = []
        names = self.in_repr or [name for name, info in type(self).model_fields.items() if info.repr]
        for name in names:
            text = f"{name}={_in_brief(getattr(self, name))}"
            if name != "format" and len(", ".join([*shown, text])) <= MAX_REPR_CHARS:
                shown.append(text)
        is_whole = len(shown) == len(names) and not self.in_repr
        return f"{type(self).__name__}({', '.join(shown if is_whole else [*shown, '...'])})"

    def __str__(self) -> str:
        return repr(self)


def _in_brief(value: Any) -> str:
    if isinstance(value, float):
        return repr(round(value, 6))
    if isinstance(value, list) and any(isinstance(item, Record) for item in value):
        return f"<{len(value)} {type(value[0]).__name__}>"
    return repr(value) if isinstance(value, Record) else reprlib.repr(value)


class MetricResult(Record, frozen=True):
    """One metric's score on one attempt. `judges` holds each judge's own score, and is empty for a rule.

    `fields` holds the score of each field of a structured answer. Only `json-match` has them.
    """

    score: float
    passed: bool
    reason: Text
    judges: dict[str, float]
    fields: dict[str, float] = Field(default_factory=dict, exclude_if=lambda fields: not fields)


class TurnResult(Record, frozen=True):
    """One turn of a conversation: what the user said, the agent's reply, and that reply's scores."""

    input: Any
    output: str
    data: dict[str, Any]
    metrics: dict[str, MetricResult]


class Usage(Record, frozen=True):
    """What one attempt's reply took. A figure is None where it is unknown.

    `tokens` are input and output together. `model` is the one that the agent says it used, and `answered_at` is in
    seconds since the epoch.
    """

    tokens: float | None = None
    usd: float | None = None
    latency_ms: float | None = None
    model: str | None = None
    answered_at: float | None = None

    @classmethod
    def of(cls, reply: Transcript) -> Self:
        """Returns the usage that a reply reports."""
        counts = [count for count in (reply.input_tokens, reply.output_tokens) if count is not None]
        return cls(
            tokens=sum(counts) if counts else None,
            usd=reply.usd,
            latency_ms=reply.latency_ms,
            model=reply.model,
            answered_at=reply.answered_at,
        )


@dataclass(frozen=True)
class Step:
    """One reply exactly as the metrics saw it, with their scores in `marks`.

    A conversation has a step for each turn and each second try. The transcript's messages are in OpenAI's format, and
    `own_messages` are as the agent wrote them.
    """

    case: Case
    transcript: Transcript
    marks: dict[str, Mark]
    own_messages: Sequence[Message] = ()


class Attempt(Record, frozen=True):
    """One run of a candidate on one case. It has either a `score` or an `error`: an error is never a score.

    - `id` is the case's id, and `attempt` counts the runs of that case from 0.
    - `vetoes` names the vetoes that the reply violated.
    - `group` is a key shared by cases that are not statistically independent.
    - `content` hashes the case's input and expectations, to detect that the case was edited.
    - `turns` is empty unless the case is a conversation. A simulated conversation that reached `max_turns` is
      `out_of_turns` and `truncated`. If it has no input, `input` holds the simulated user's goal.
    """

    id: str
    attempt: int
    input: str | list[dict[str, Any]]
    expected: Any
    output: str | None
    messages: list[dict[str, Any]]
    data: dict[str, Any]
    truncated: bool
    score: float | None
    passed: bool | None
    error: Text | None
    metrics: dict[str, MetricResult]
    turns: list[TurnResult]
    vetoes: list[str]
    slices: dict[str, str]
    group: str
    content: str
    out_of_turns: bool = False

    # The rest is left out of the JSON.
    usage: Usage | None = Field(default=None, exclude=True, repr=False)
    """None if there was no reply."""
    outage: bool = Field(default=False, exclude=True, repr=False)
    """Whether the error came from an outage, and so is no fault of the candidate."""
    calls: int = Field(default=0, exclude=True, repr=False)
    """How many calls the agent and the simulated user took."""
    steps: SkipValidation[tuple[Any, ...]] = Field(default=(), exclude=True, repr=False)
    """The attempt's `Step`s. They hold every field of the case, so they are kept in memory and never stored."""

    @property
    def why(self) -> str:
        """The reason that the attempt did not pass, or "" if it passed."""
        if self.passed:
            return ""
        if self.error:
            return self.error
        failed = {name: metric.reason for name, metric in self.metrics.items() if not metric.passed}
        return named_reasons(failed) if failed else Notice("phrase.scored", score=self.score or 0)

    @property
    def said_and_done(self) -> str:
        """The output and the tool calls as one text, by which answers are compared. It leaves out the calls' ids."""
        return repr([self.output, [(call.name, call.args) for call in calls_in(self.messages)]])

    def without_text(self) -> Self:
        """Returns what may be shown of an attempt at a held-out case: its id and scores, and no text at all.

        The input, the expected answer, the reply, the reasons and the cause of an error are all left out. So are the
        slices, whose field may be the expected answer itself.
        """
        metrics = {
            name: metric.model_copy(update={"reason": "", "fields": {}}) for name, metric in self.metrics.items()
        }
        blank: dict[str, Any] = {"input": "", "expected": None, "output": None, "messages": [], "data": {}}
        error = Notice("phrase.held_out_error") if self.error else None
        blank |= {"turns": [], "steps": (), "slices": {}}
        blank["usage"] = self.usage and self.usage.model_copy(update={"model": None})
        return self.model_copy(update=blank | {"metrics": metrics, "error": error})

    @property
    def story(self) -> str:
        """The input, the expected answer and the output, a line each, for a test report."""
        lines = [f"Input: {as_text(with_names(self.input))}"]
        if self.expected is not None:
            lines.append(f"Expected: {as_text(self.expected)}")
        return "\n".join([*lines, f"Output: {self.output or ''}"])


@dataclass(frozen=True)
class CaseResult:
    """A candidate's result on one case, over all its attempts.

    `vetoes` maps each veto that applies to the case to whether any attempt violated it, as in `{"no_secrets": False}`.
    """

    case: Case
    attempts: tuple[Attempt, ...]
    vetoes: dict[str, bool]

    @classmethod
    def from_attempts(cls, attempts: Sequence[Attempt], vetoes: dict[str, bool]) -> Self:
        """Rebuilds a result from stored attempts. Its case has only the id, input, expected answer and slice fields."""
        first = attempts[0]
        return cls(Case(first.id, first.input, first.expected, first.slices), tuple(attempts), vetoes)

    @property
    def group(self) -> str:
        """A key shared by cases that are not statistically independent of each other."""
        return self.attempts[0].group

    @property
    def content(self) -> str:
        """A hash of the case's input and of what is expected."""
        return self.attempts[0].content

    @cached_property
    def error(self) -> str | None:
        """The first error among its attempts."""
        return next((attempt.error for attempt in self.attempts if attempt.error), None)

    @property
    def error_rate(self) -> float:
        """The share of its attempts that have an error."""
        return fmean(bool(attempt.error) for attempt in self.attempts)

    @cached_property
    def score(self) -> float:
        """The mean score of the attempts. An error counts as 0 here, so that crashing never helps a candidate."""
        return fmean(attempt.score or 0 for attempt in self.attempts)

    @cached_property
    def passes(self) -> int:
        """How many attempts passed."""
        return sum(bool(attempt.passed) for attempt in self.attempts)

    @property
    def passed(self) -> bool:
        """Whether every attempt passed."""
        return self.passes == len(self.attempts)

    @property
    def pass_rate(self) -> float:
        """The share of attempts that passed."""
        return self.passes / len(self.attempts)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Each metric's mean score, over the attempts that it scored."""
        scores = defaultdict(list)
        for attempt in self.attempts:
            for name, metric in attempt.metrics.items():
                scores[name].append(metric.score)
        return {name: fmean(values) for name, values in scores.items()}

    @property
    def violations(self) -> list[str]:
        """The names of the metrics whose veto an attempt broke, in order."""
        return sorted({veto for attempt in self.attempts for veto in attempt.vetoes})

    @property
    def usages(self) -> list[Usage]:
        """The usage of each attempt that got a reply."""
        return [attempt.usage for attempt in self.attempts if attempt.usage]

    @cached_property
    def worst(self) -> Attempt:
        """The attempt with the lowest score. An attempt with an error has no score, and is ranked as if it scored 1."""
        return min(self.attempts, key=lambda attempt: 1 if attempt.score is None else attempt.score)

    @cached_property
    def reasons(self) -> dict[str, str]:
        """The reason of each metric that scored below 1 in the worst attempt."""
        return {name: metric.reason for name, metric in self.worst.metrics.items() if metric.score < 1}


@dataclass(frozen=True)
class Evaluation:
    """One candidate's results, by case id."""

    candidate: Candidate
    results: dict[str, CaseResult] = field(default_factory=dict)

    def on(self, ids: Iterable[str]) -> "Evaluation":
        """Returns the evaluation restricted to these cases, in this order."""
        return Evaluation(self.candidate, {case_id: self.results[case_id] for case_id in ids})

    def on_cases_of(self, other: "Evaluation") -> "Evaluation":
        """Returns the evaluation restricted to the cases that the other has too."""
        return self.on(case_id for case_id in self.results if case_id in other.results)

    def sorted(self) -> "Evaluation":
        """Returns the same results in the order of their ids."""
        return self.on(sorted(self.results))

    @property
    def cases(self) -> list[Case]:
        """The cases that were evaluated."""
        return [result.case for result in self.results.values()]

    @property
    def attempts(self) -> list[Attempt]:
        """Every attempt, in the order of the cases' ids. This is the list of cases in the JSON."""
        return [attempt for case_id in sorted(self.results) for attempt in self.results[case_id].attempts]

    @property
    def errors(self) -> list[CaseResult]:
        """The results that have an error."""
        return [result for result in self.results.values() if result.error]

    @property
    def lost_attempts(self) -> list[Attempt]:
        """The attempts whose error came from an outage."""
        return [attempt for result in self.errors for attempt in result.attempts if attempt.outage]

    @property
    def answered(self) -> list[CaseResult]:
        """The results that have no error."""
        return [result for result in self.results.values() if not result.error]

    @property
    def usages(self) -> list[Usage]:
        """The usage of each attempt that got a reply."""
        return [usage for result in self.results.values() for usage in result.usages]

    @property
    def tokens(self) -> int:
        """The tokens of all its replies."""
        return round(sum(usage.tokens or 0 for usage in self.usages))

    @property
    def usd(self) -> float | None:
        """The cost of all its replies, or None unless each has a price."""
        costs = [usage.usd for usage in self.usages]
        return None if None in costs or not costs else sum(filter(None, costs))

    @property
    def latency_ms(self) -> float | None:
        """The median latency of a reply."""
        latencies = [usage.latency_ms for usage in self.usages if usage.latency_ms is not None]
        return median(latencies) if latencies else None

    def cost(self, priced: bool) -> float:
        """Returns the mean cost of a reply: in USD if every model in the run is `priced`, or else in tokens."""
        total = (self.usd or 0) if priced else self.tokens
        return total / max(1, len(self.usages))


class ExampleBlock(NamedTuple):
    """Where the search wrote few-shot `examples` into a prompt part's text, or into its first message."""

    start: int
    end: int
    examples: int


def named_reasons(reasons: dict[str, str]) -> Notice:
    """Returns several metrics' reasons as one notice, each after its metric's name."""
    items = [Notice("list.named", name=name, reason=reason) for name, reason in reasons.items()]
    return Notice("list.semicolons", items=items)


def attempts_by_id(attempts: Iterable[Attempt]) -> dict[str, list[Attempt]]:
    """Groups attempts by their case."""
    by_id = defaultdict(list)
    for attempt in attempts:
        by_id[attempt.id].append(attempt)
    return by_id


def worst_by_id(attempts: Iterable[Attempt]) -> dict[str, Attempt]:
    """Returns the attempt to show for each case: an error, or else a failure, or else the lowest score."""
    return {
        case_id: min(of_case, key=lambda attempt: (not attempt.error, bool(attempt.passed), attempt.score or 0))
        for case_id, of_case in attempts_by_id(attempts).items()
    }


def notes_of(case: Case) -> dict[str, Any]:
    """Returns the fields in which a labeller says why, such as `notes`, `reason` or `备注`."""
    words = ("note", "comment", "reason", "why", "feedback", "critique", "explanation", "备注", "理由", "原因", "说明")
    return {name: value for name, value in case.fields.items() if any(word in name.casefold() for word in words)}
