"""Two metrics that score a whole task, and not a single answer.

`progress` is the share of "checkpoints" that the agent reached. Each checkpoint is itself a metric. Either the
experiment gives the same checkpoints for all cases, or each case has its own in a field:

    shared:
      type: progress
      value:
        found: {type: calls-tool, value: search_order}
        refunded: {type: equals, of: data.status, value: refunded}
    per_case: {type: progress, value: "{{milestones}}"}

`corrected` is the share of a conversation's failed turns that the agent got right after the user's correction.
"""

from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, cause_of, passes
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Score, Transcript, fields_in, fill, from_cell


class Progress(Metric, frozen=True):
    """`progress`: the share of checkpoints that pass.

    Attributes:
        value: The checkpoints, each a metric, or the field that holds them.
    """

    value: Any = "{{expected}}"
    _build_metric: Callable[[Any], Metric] = PrivateAttr()
    # None if each case supplies its own checkpoints.
    _shared_checkpoints: dict[str, Metric] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _build_shared_checkpoints(self, info: ValidationInfo) -> Self:
        assert info.context, "create a progress metric with `build_metric`, which is needed to build its checkpoints"
        self._build_metric = info.context["build"]
        self._shared_checkpoints = None if self.fields() else self._build_checkpoints(self.value)
        return self

    def _build_checkpoints(self, value: Any) -> dict[str, Metric]:
        """Builds the checkpoints by name. Each inherits this metric's `of` by default. Raises ValueError."""
        named = by_name(value)
        if not isinstance(named, Mapping):
            raise ValueError(Reason("metric_option.checkpoints"))
        inherited = {"of": self.of} if self.of != "output" else {}
        checkpoints = {}
        for name, options in named.items():
            try:
                checkpoints[name] = self._build_metric(inherited | options if isinstance(options, dict) else options)
            except ValidationError as error:
                first = error.errors()[0]
                place = ".".join(map(str, (name, *first["loc"])))
                raise ValueError(Reason("metric_option.checkpoint", place=place, cause=cause_of(first))) from None
        return checkpoints

    def fields(self) -> list[str]:
        """Returns the field that holds the checkpoints, if the case supplies them."""
        return fields_in(self.value) if isinstance(self.value, str) else []

    def identity(self) -> Any:
        checkpoints = self._shared_checkpoints or {}
        return [super().identity(), [checkpoint.identity() for checkpoint in checkpoints.values()]]

    def description(self) -> Any:
        checkpoints = self._shared_checkpoints or {}
        return [super().description(), [checkpoint.description() for checkpoint in checkpoints.values()]]

    def inner(self, case: Case) -> dict[str, Metric]:
        """Returns the checkpoints that apply to the case."""
        checkpoints = self._shared_checkpoints
        if checkpoints is None:
            checkpoints = self._build_checkpoints(fill(self.value, case))
        return {name: checkpoint for name, checkpoint in checkpoints.items() if checkpoint.applies(case)}

    def applies(self, case: Case) -> bool:
        if self._shared_checkpoints:
            return any(checkpoint.applies(case) for checkpoint in self._shared_checkpoints.values())
        return super().applies(case)

    def check(self, case: Case) -> None:
        for checkpoint in self.inner(case).values():
            checkpoint.check(case)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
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


def by_name(metrics: Any) -> Any:
    """Names a list of metric options by type and position: `[{"type": "equals"}]` gives `{"equals-1": {...}}`.

    The list may be JSON text. Anything but a list is returned as it is, once parsed.
    """
    metrics = from_cell(metrics)
    if not isinstance(metrics, list):
        return metrics
    named = {}
    for position, options in enumerate(metrics, 1):
        metric_type = options.get("type") if isinstance(options, dict) else ""
        named[f"{metric_type}-{position}"] = options
    return named


class Corrected(Metric, frozen=True):
    """`corrected`: the share of a conversation's failed turns that a correction fixed.

    Attributes:
        weight: With a weight, a case that needed no correction earns 1, and an agent that fails and then obeys can
            outscore one that fails less.
    """

    weight: float = Field(default=0, ge=0, allow_inf_nan=False)

    def fields(self) -> list[str]:
        return ["correction"]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> None:
        """Returns None ("does not apply"): one transcript shows no retries. `of_second_tries` gives the score."""
        return

    def of_second_tries(self, faults: list[str | None]) -> Score:
        """Returns the share of failed turns that a correction fixed.

        `promptvet.evaluation.conversation` calls this when a conversation ends. `faults` has an item for each turn that
        was corrected: what was still wrong on the second try, or None.
        """
        remaining = [fault for fault in faults if fault]
        if remaining:
            return Score(1 - len(remaining) / len(faults), Reason("metric.still_wrong", faults=remaining))
        return Score(1, Reason("metric.corrected"))
