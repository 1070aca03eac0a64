"""Metrics that cap what an answer took."""

from typing import Any, ClassVar

from pydantic import Field

from promptvet_metrics.metric import Metric
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.tools.calls import all_calls_in


class Cap(Metric, frozen=True):
    yes_or_no: ClassVar[bool] = True
    unit: ClassVar[str]
    if_unknown: ClassVar[str] = "Have the agent report its `usage`"

    max: float = Field(ge=0, allow_inf_nan=False)

    def amount(self, transcript: Transcript) -> float | None:
        raise NotImplementedError

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        if (amount := self.amount(transcript)) is None:
            raise ValueError(f"the reply does not say how many {self.unit} it took. {self.if_unknown}")
        return Score(round(amount, 12) <= self.max, f"took {amount:.10g} {self.unit}, and the most is {self.max:.10g}")


class Latency(Cap, frozen=True):
    unit: ClassVar[str] = "milliseconds"
    if_unknown: ClassVar[str] = "Give the transcript its `latency_ms`"

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.latency_ms


class Tokens(Cap, frozen=True):
    unit: ClassVar[str] = "tokens"

    def amount(self, transcript: Transcript) -> float | None:
        if transcript.input_tokens is None or transcript.output_tokens is None:
            return None
        return transcript.input_tokens + transcript.output_tokens


class Cost(Cap, frozen=True):
    unit: ClassVar[str] = "USD"

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.usd


class Steps(Cap, frozen=True):
    unit: ClassVar[str] = "tool calls"

    def amount(self, transcript: Transcript) -> float | None:
        return len(all_calls_in(transcript.messages))
