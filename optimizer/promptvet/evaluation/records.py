"""What came of running a candidate on cases."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, median

from promptvet.config.prompts import Candidate
from promptvet_metrics import Case, Grade, Mark, Transcript
from promptvet_metrics.records import Message

Work = Sequence[tuple[Candidate, Sequence[Case]]]
"""Candidates, each with the cases to score it on."""


@dataclass(frozen=True)
class Step:
    """One reply with its marks. A conversation has one for each turn and second try.

    The transcript's messages are in OpenAI's format, and `own_messages` are as the agent wrote them.
    """

    case: Case
    transcript: Transcript
    marks: dict[str, Mark]
    own_messages: Sequence[Message] = ()


@dataclass(frozen=True)
class Attempt:
    """Has a grade or an error, never both. In an `outage` the candidate is not at fault.

    `violated` names the vetoes that it was seen to break before its error. A simulated conversation is marked as
    one step, and `turns` has its replies one by one.
    """

    transcript: Transcript | None
    grade: Grade | None
    error: str | None = None
    outage: bool = False
    steps: tuple[Step, ...] = ()
    violated: frozenset[str] = frozenset()
    turns: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """All attempts at one case. `vetoes` has each veto that applies to it, and whether it was broken."""

    case: Case
    attempts: tuple[Attempt, ...]
    vetoes: dict[str, bool]

    @cached_property
    def error(self) -> str | None:
        return next((attempt.error for attempt in self.attempts if attempt.error), None)

    @cached_property
    def score(self) -> float:
        """An attempt with an error counts as 0, as it must for a challenger."""
        return fmean(attempt.grade.score if attempt.grade else 0 for attempt in self.attempts)

    @cached_property
    def passes(self) -> int:
        return sum(attempt.grade.passed for attempt in self.attempts if attempt.grade)

    @property
    def pass_rate(self) -> float:
        return self.passes / len(self.attempts)

    @property
    def transcripts(self) -> list[Transcript]:
        return [each.transcript for each in self.attempts if each.transcript]

    @cached_property
    def worst(self) -> Attempt:
        return min(self.attempts, key=lambda attempt: attempt.grade.score if attempt.grade else 1)

    @cached_property
    def reasons(self) -> dict[str, str]:
        """Why each metric fell short in the worst attempt."""
        marks = self.worst.grade.marks if self.worst.grade else {}
        return {name: mark.reason for name, mark in marks.items() if mark.score < 1}


@dataclass(frozen=True)
class Evaluation:
    """One candidate's outcomes by case id."""

    candidate: Candidate
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def on(self, ids: Iterable[str]) -> "Evaluation":
        return Evaluation(self.candidate, {each: self.outcomes[each] for each in ids})

    @property
    def errors(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.error]

    @property
    def answered(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if not outcome.error]

    @property
    def transcripts(self) -> list[Transcript]:
        return [each for outcome in self.outcomes.values() for each in outcome.transcripts]

    @property
    def tokens(self) -> int:
        return sum((each.input_tokens or 0) + (each.output_tokens or 0) for each in self.transcripts)

    @property
    def usd(self) -> float | None:
        costs = [each.usd for each in self.transcripts]
        return None if None in costs or not costs else sum(filter(None, costs))

    @property
    def latency_ms(self) -> float | None:
        """The median, for one reply."""
        latencies = [each.latency_ms for each in self.transcripts if each.latency_ms is not None]
        return median(latencies) if latencies else None

    def cost(self, priced: bool) -> float:
        """Per reply: USD if every model in the run is `priced`, else tokens."""
        return ((self.usd or 0) if priced else self.tokens) / max(1, len(self.transcripts))


def pair_up(incumbent: Evaluation, challenger: Evaluation) -> list[tuple[Outcome, Outcome]]:
    """Each of the challenger's cases, before and after. Where the incumbent has an error, it is a tie."""
    pairs = [(incumbent.outcomes[each], outcome) for each, outcome in challenger.outcomes.items()]
    return [(before, before if before.error else after) for before, after in pairs]
