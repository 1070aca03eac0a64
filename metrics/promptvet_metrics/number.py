"""The `number` metric."""

import re
from decimal import Decimal
from typing import Any, ClassVar

from pydantic import Field

from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.numerals import Lone, numbers_in, written
from promptvet_metrics.numerals.latex import last_box
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import normal, quote


def _numbers(value: Any) -> list[Decimal]:
    if type(value) in (int, float):
        return [Decimal(str(value))]
    text = normal(value)
    without_footnotes = re.sub(r"\[\^?\d{1,2}\]", " ", text)
    return numbers_in(without_footnotes, Lone.ABOVE_ONE) or numbers_in(text, Lone.ALL)


class Number(ValueMetric, frozen=True):
    yes_or_no: ClassVar[bool] = True

    tolerance: float = Field(default=0, ge=0, allow_inf_nan=False)

    def prepare(self, value: Any) -> Decimal:
        if len(numbers := _numbers(value)) != 1 or not numbers[0].is_finite():
            raise ValueError(f"{quote(value)} is not one number. Write it as 1280.5")
        return numbers[0]

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted, tolerance = self.wanted(case), Decimal(str(self.tolerance))
        goal = written(wanted) + f" ± {written(tolerance)}" * bool(tolerance)
        boxed = _numbers(last_box(normal(target)))
        if not (numbers := boxed or _numbers(target)):
            return Score(0, f"expected {goal}, and there is no number in {quote(target)}")
        found = f"the {'boxed' if boxed else 'last'} number is {written(numbers[-1])}"
        if numbers[-1].is_finite() and abs(numbers[-1] - wanted) <= tolerance:
            return Score(1, found)
        return Score(0, f"expected {goal}, and {found}")
