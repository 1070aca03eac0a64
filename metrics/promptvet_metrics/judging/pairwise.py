"""The `pairwise` metric: the output against another answer, in both orders."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from promptvet_metrics.judging.judged import Example, Judged
from promptvet_metrics.judging.panel import Judge, Worked
from promptvet_metrics.metric import read
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.values import as_text, fields_in, fill, is_empty, normal

CRITERIA = "The better answer does what the input asks, and is correct."


class Pairwise(Judged, frozen=True):
    questions: ClassVar[int] = 2

    against: Literal["reference", "baseline"] = "reference"
    criteria: str = CRITERIA

    @model_validator(mode="after")
    def _check_rival(self) -> Self:
        if self.against == "baseline" and "value" in self.model_fields_set:
            raise ValueError("`value` is the reference answer, and the baseline's replaces it. Use `criteria`")
        return self

    @property
    def takes_value(self) -> bool:
        return self.against == "reference"

    def targets(self, transcript: Transcript) -> list[Any]:
        """The other side is one answer, so of a conversation this is the last one."""
        return [read(transcript, self.of)]

    def fields(self) -> list[str]:
        return [*super().fields(), *fields_in(self.criteria)]

    def worked(self, example: Example) -> Worked:
        """In both orders, so that it teaches no position. A pass means that `output` is the better one."""
        if not example.against or example.verdict not in ("pass", "fail"):
            return []
        better, worse = (example.output, example.against)[:: 1 if example.verdict == "pass" else -1]
        return [
            {
                "input": example.input,
                "output_a": first,
                "output_b": second,
                "reasoning": f"{example.reason} Output {winner} is better.".strip(),
                "winner": winner,
            }
            for first, second, winner in ((better, worse, "A"), (worse, better, "B"))
        ]

    def spare(self) -> Worked:
        return self.worked(Example(input="What is 2 + 2?", output="4", against="5", verdict="pass", reason="It is 4."))

    def rival(self, case: Case, judge: Judge) -> str:
        if self.takes_value:
            return as_text(self.wanted(case)).strip()
        if not judge.judges.baseline:
            raise MetricError("`against: baseline` needs the baseline's answer. Give the judges a `baseline`")
        answer = read(judge.judges.baseline(case), self.of)
        return "" if is_empty(answer) else as_text(answer).strip()

    def prefers_first(self, judge: Judge, outputs: tuple[str, str], case: Case, transcript: Transcript) -> Score:
        """1 if the judge picks the answer that it is shown first."""
        from promptvet_metrics.judging import forms

        inputs: dict[str, Any] = {"criteria": as_text(fill(self.criteria, case))}
        inputs |= {"output_a": outputs[0] or "(empty)", "output_b": outputs[1] or "(empty)"}
        reply = self.fill_in(judge, forms.PAIRWISE, case, transcript, **inputs)
        return Score(reply["winner"] == "A", reply["reasoning"])

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        rival, name = self.rival(case, judge), f"the {self.against}'s answer"
        if normal(rival) == normal(output):
            return Score(0.5, f"is the same as {name}")
        first = self.prefers_first(judge, (output, rival), case, transcript)
        second = self.prefers_first(judge, (rival, output), case, transcript)
        if first.value == second.value:
            return Score(0.5, f"as good as {name}: the judge's choice followed the order")
        return Score(first.value, f"{'beats' if first.value else 'loses to'} {name} (A is this one): {first.reason}")
