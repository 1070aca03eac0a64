"""Metrics of a whole task: `progress` through checkpoints, and `corrected` for a conversation."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, passes
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Score, Transcript, fields_in, fill, from_cell


def by_name(metrics: Any) -> Any:
    """Returns a list of metrics' options as a mapping, named by type and position. Anything else stays as it is."""
    metrics = from_cell(metrics)
    if not isinstance(metrics, list):
        return metrics
    named = {}
    for position, options in enumerate(metrics, 1):
        metric_type = options.get("type") if isinstance(options, dict) else ""
        named[f"{metric_type}-{position}"] = options
    return named


class Progress(Metric, frozen=True):
    """`progress`: how far a task got. `value` holds its checkpoints, each a metric, or names the field that does."""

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
        named = by_name(value)
        if not isinstance(named, Mapping):
            raise ValueError("value must hold the checkpoints. Write each as a metric, such as {type: calls-tool}")
        inherited = {"of": self.of} if self.of != "output" else {}
        checkpoints = {}
        for name, options in named.items():
            try:
                checkpoints[name] = self._build_metric(inherited | options if isinstance(options, dict) else options)
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, (name, *first["loc"])))
                raise ValueError(f"checkpoint {place}: {first['msg']}") from None
        return checkpoints

    def fields(self) -> list[str]:
        """Returns the field that holds the checkpoints, if the case supplies them."""
        return fields_in(self.value) if isinstance(self.value, str) else []

    def identity(self) -> Any:
        """Returns this metric's identity, and that of each fixed checkpoint."""
        return [super().identity(), [checkpoint.identity() for checkpoint in (self._fixed or {}).values()]]

    def inner(self, case: Case) -> dict[str, Metric]:
        """Returns the checkpoints that apply to the case."""
        checkpoints = self._build(fill(self.value, case)) if self._fixed is None else self._fixed
        return {name: checkpoint for name, checkpoint in checkpoints.items() if checkpoint.applies(case)}

    def applies(self, case: Case) -> bool:
        """Returns whether any fixed checkpoint applies, or else whether the case supplies its own."""
        if self._fixed:
            return any(checkpoint.applies(case) for checkpoint in self._fixed.values())
        return super().applies(case)

    def check(self, case: Case) -> None:
        """Raises ValueError if a checkpoint cannot use what the case supplies."""
        for checkpoint in self.inner(case).values():
            checkpoint.check(case)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the share of the checkpoints that pass, or None if the metric does not apply."""
        if not self.applies(case):
            return None
        counted = 0
        missed = []
        votes: dict[str, float] = {}
        for name, checkpoint in self.inner(case).items():
            score = checkpoint.score(case, transcript, judges, attempt)
            if score is None:
                continue
            counted += 1
            votes.update(score.judges)
            if not passes(checkpoint, score.value):
                missed.append(Reason("metric_phrase.checkpoint", name=str(name), reason=score.reason))
        if missed:
            return Score(1 - len(missed) / counted, Reason("metric.checkpoints_missed", checkpoints=missed), votes)
        return Score(1, Reason("metric.checkpoints_reached"), votes)


class Corrected(Metric, frozen=True):
    """`corrected`: whether the agent gets a turn right once the user has corrected it."""

    weight: float = Field(default=0, ge=0, allow_inf_nan=False)
    """0 by default, since with a weight, failing first and then obeying can outscore failing less."""

    def fields(self) -> list[str]:
        """Returns the field that holds the user's correction."""
        return ["correction"]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> None:
        """Returns None, since one transcript does not show it. See `of_second_tries`."""

    def of_second_tries(self, faults: list[str | None]) -> Score:
        """Returns the share of first failures that a correction fixed.

        `faults` has an item for each first failure: what was still wrong after the correction, or None.
        """
        remaining = [fault for fault in faults if fault]
        if remaining:
            return Score(1 - len(remaining) / len(faults), Reason("metric.still_wrong", faults=remaining))
        return Score(1, Reason("metric.corrected"))
