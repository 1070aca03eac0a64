"""Metrics of a whole task: `progress` through checkpoints, and `corrected` for a conversation."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from promptvet_metrics.grading import passes
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import fields_in, fill, from_cell


def by_name(metrics: Any) -> Any:
    """A list of metrics' options, with each named by its type and position. Anything else as it is."""
    if not isinstance(metrics := from_cell(metrics), list):
        return metrics
    return {f"{each.get('type') if isinstance(each, dict) else ''}-{n}": each for n, each in enumerate(metrics, 1)}


class Progress(Metric, frozen=True):
    """`value` holds the checkpoints, or names the field of the case that does."""

    value: Any = "{{expected}}"
    _build_metric: Callable[[Any], Metric] = PrivateAttr()
    _fixed: dict[str, Metric] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _build_fixed(self, info: ValidationInfo) -> Self:
        assert info.context, "built by `build_metric`, which hands itself over for the checkpoints"
        self._build_metric = info.context["build"]
        self._fixed = None if self.fields() else self._build(self.value)
        return self

    def _build(self, value: Any) -> dict[str, Metric]:
        if not isinstance(options := by_name(value), Mapping):
            raise ValueError("value must hold the checkpoints. Write each as a metric, such as {type: calls-tool}")
        checkpoints = {}
        for name, each in options.items():
            try:
                inherited = {"of": self.of} if self.of != "output" else {}
                checkpoints[name] = self._build_metric(inherited | each if isinstance(each, dict) else each)
            except ValidationError as error:
                first = error.errors()[0]
                raise ValueError(f"checkpoint {'.'.join(map(str, (name, *first['loc'])))}: {first['msg']}") from None
        return checkpoints

    def fields(self) -> list[str]:
        return fields_in(self.value) if isinstance(self.value, str) else []

    def identity(self) -> Any:
        return [super().identity(), [each.identity() for each in (self._fixed or {}).values()]]

    def inner(self, case: Case) -> dict[str, Metric]:
        checkpoints = self._build(fill(self.value, case)) if self._fixed is None else self._fixed
        return {name: each for name, each in checkpoints.items() if each.applies(case)}

    def applies(self, case: Case) -> bool:
        return any(each.applies(case) for each in self._fixed.values()) if self._fixed else super().applies(case)

    def check(self, case: Case) -> None:
        for each in self.inner(case).values():
            each.check(case)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        if not self.applies(case):
            return None
        checkpoints = self.inner(case)
        scores = {name: each.score(case, transcript, judges, attempt) for name, each in checkpoints.items()}
        counted = {name: each for name, each in scores.items() if each}
        missed = [f"{name} ({s.reason})" for name, s in counted.items() if not passes(checkpoints[name], s.value)]
        votes = {model: vote for each in counted.values() for model, vote in each.judges.items()}
        reason = f"not reached: {'; '.join(missed)}" if missed else "reached every checkpoint"
        return Score(1 - len(missed) / (len(counted) or 1), reason, votes)


class Corrected(Metric, frozen=True):
    weight: float = Field(default=0, ge=0, allow_inf_nan=False)
    """With a weight, failing first and then obeying can outscore failing less."""

    def fields(self) -> list[str]:
        return ["correction"]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> None:
        return None

    def of_second_tries(self, faults: list[str | None]) -> Score:
        """One item for each first failure: what was still wrong after the correction, or None."""
        left = [each for each in faults if each]
        reason = f"still wrong after a correction: {'; '.join(left)}" if left else "no correction was ignored"
        return Score(1 - len(left) / (len(faults) or 1), reason)
