"""The `scale` metric: named axes, each rated from 1 to 5."""

from collections.abc import Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from promptvet_metrics.judging.judged import Judged
from promptvet_metrics.judging.panel import Judge
from promptvet_metrics.judging.ready_rubrics import RUBRICS, ready_made
from promptvet_metrics.metric import Share
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import from_cell, is_empty, numbered

ADVICE = "write the axes as {name: description} or {name: {description: text, weight: 2}}"


class Axis(BaseModel, frozen=True, extra="forbid", defer_build=True):
    name: str
    description: str = ""
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)

    def describe(self, case: Case) -> str:
        return f"{self.name}: {self.description or ready_made(self.name, case)}"


def _options(axis: Any) -> Mapping[str, Any]:
    return axis if isinstance(axis, Mapping) else {} if is_empty(axis) else {"description": axis}


class Scale(Judged, frozen=True):
    value: Any = Field(validation_alias=AliasChoices("value", "axes"))
    threshold: Share = 0.75

    def prepare(self, value: Any) -> list[Axis]:
        if isinstance(value := from_cell(value), Mapping):
            value = [{"name": name, **_options(each)} for name, each in value.items()]
        if not isinstance(value, list):
            raise ValueError(ADVICE)
        try:
            axes = [Axis.model_validate({"name": each} if isinstance(each, str) else each) for each in value]
        except ValidationError:
            raise ValueError(ADVICE) from None
        if bare := [axis.name for axis in axes if not axis.description and axis.name not in RUBRICS]:
            raise ValueError(f'the axis "{bare[0]}" is no ready-made rubric. Give it a description')
        if not any(axis.weight for axis in axes):
            raise ValueError("no axis has a weight. Give one")
        return axes

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        from promptvet_metrics.judging import forms

        axes: list[Axis] = self.wanted(case)
        listing = numbered(axis.describe(case) for axis in axes)
        reply = self.fill_in(judge, forms.scale(len(axes)), case, transcript, axes=listing, output=output)
        ratings = [(axis, reply[f"rating_{n}"]) for n, axis in enumerate(axes, 1)]
        mean = sum(axis.weight * (rating - 1) / 4 for axis, rating in ratings) / sum(axis.weight for axis in axes)
        summary = ", ".join(f"{axis.name} {rating}/5" for axis, rating in ratings)
        return Score(mean, f"{summary}. {reply['reasoning']}")
