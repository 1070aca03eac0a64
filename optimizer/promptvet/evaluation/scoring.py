"""An experiment's metrics, thresholds, vetoes and objective, as they apply to each case."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from promptvet.cases.fields import TURN_METRICS, steps_of
from promptvet.errors import InputError
from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.records import Attempt, Outcome, Step
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, MetricError, Transcript
from promptvet_metrics.grading import judged_in, mark, mark_all, total
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import Veto
from promptvet_metrics.values import as_text, is_empty

OWN_METRICS = ("metrics", TURN_METRICS)


@dataclass(frozen=True)
class Scoring:
    """`shared` are the experiment's metrics, and `own` are the cases' own, by the text that they are written as.

    `names` has one metric of each name, and `judged` every use of a judge. `embedder` is None unless a metric
    uses it.
    """

    shared: dict[str, Metric]
    own: dict[str, dict[str, Metric]]
    names: dict[str, Metric]
    judged: list[tuple[str, Judged]]
    judge_models: list[str]
    vetoes: dict[str, Veto]
    objective: Objective
    pass_threshold: float
    tools: list[dict[str, Any]]
    has_own_agent: bool
    embedder: str | None = None

    def metrics_for(self, case: Case) -> dict[str, Metric]:
        return self.shared | own_metrics(case, self.own) if self.own else self.shared

    def all_metrics(self) -> list[tuple[str, Metric]]:
        """The experiment's, then the cases' own."""
        return [each for metrics in (self.shared, *self.own.values()) for each in metrics.items()]

    def judged_for(self, case: Case) -> dict[str, Judged]:
        metrics = self.metrics_for(case).items()
        return {found: each for name, metric in metrics for found, each in judged_in(name, metric, case).items()}

    def threshold(self, case: Case) -> float:
        own = own_threshold(case)
        return self.pass_threshold if own is None else own

    def mark(self, case: Case, transcript: Transcript, judges: Judges, per: str | None = None) -> dict[str, Mark]:
        """With `per`, only by the metrics that score each "turn", or those that score the "conversation"."""
        metrics = {name: each for name, each in self.metrics_for(case).items() if per in (None, each.per)}
        return mark_all(case, replace(transcript, tools=self.tools), metrics, judges)

    def violated(self, step: Step, is_unfinished: bool = False) -> set[str]:
        """The vetoes that a reply is known to break. If an error left no marks, those with no judge are run again.

        A conversation that `is_unfinished` may yet have met a demand, so it can only break a prohibition.
        """
        broken, transcript = set(), replace(step.transcript, tools=self.tools)
        for name, metric in self.metrics_for(step.case).items():
            if metric.veto and (metric.inverted if is_unfinished else metric.per == "turn" or transcript.replies):
                with suppress(MetricError):
                    found = step.marks.get(name) or mark(name, metric, step.case, transcript, judges=None)
                    broken |= {name} if found and not found.passed else set()
        return broken

    def total(self, case: Case, marks: dict[str, Mark]) -> Grade:
        return total(case, marks, self.metrics_for(case), self.threshold(case))

    def outcome(self, case: Case, attempts: Sequence[Attempt]) -> Outcome:
        grades = [attempt.grade for attempt in attempts if attempt.grade]
        vetoes = {
            name: any(name in each.vetoes for each in grades) or any(name in each.violated for each in attempts)
            for step in steps_of(case)
            for name, metric in self.metrics_for(step).items()
            if metric.veto and metric.applies(step)
            if len(grades) < len(attempts) or any(name in each.marks for each in grades)
        }
        return Outcome(case, tuple(attempts), vetoes | self.objective.vetoes(case, attempts))


def own_metrics(case: Case, by_text: Mapping[str, dict[str, Metric]]) -> dict[str, Metric]:
    found = [by_text.get(as_text(case.fields.get(key)), {}) for key in OWN_METRICS]
    return {name: metric for each in found for name, metric in each.items()}


def own_threshold(case: Case) -> float | None:
    value: Any = case.fields.get("pass_threshold")
    if is_empty(value):
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise InputError(f'pass_threshold: "{value}" is not a number from 0 to 1. Write one such as 0.75.')
