"""How an experiment scores: its metrics, thresholds, vetoes and objective on each case, and the summary of them all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from promptvet.cases.fields import TURN_METRICS, slice_value, steps_of
from promptvet.errors import InputError
from promptvet.evaluation.objectives import LabelObjective, Objective, pass_at_k, pass_hat_k
from promptvet.records import Attempt, CaseResult, Evaluation, Step
from promptvet.results import SliceSummary, Summary
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, MetricError, Transcript
from promptvet_metrics.grading import judged_in, mark, mark_all, total
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import Veto
from promptvet_metrics.values import as_text, is_empty

# The fields in which a case can hold metrics of its own.
OWN_METRICS = ("metrics", TURN_METRICS)
# The confusion matrix's column for an output that is none of the labels.
NO_LABEL = "(no label)"


@dataclass(frozen=True)
class Scoring:
    """All that turns a reply into a score."""

    shared: dict[str, Metric]
    """The experiment's metrics."""
    own: dict[str, dict[str, Metric]]
    """The cases' own metrics, by the text that they are written as."""
    names: dict[str, Metric]
    """One metric of each name, shared or not."""
    judged: list[tuple[str, Judged]]
    """Every use of a judge."""
    judge_models: list[str]
    vetoes: dict[str, Veto]
    objective: Objective
    pass_threshold: float
    tools: list[dict[str, Any]]
    has_own_agent: bool
    embedder: str | None = None
    """None unless a metric uses it."""

    def metrics_for(self, case: Case) -> dict[str, Metric]:
        """Returns the experiment's metrics and the case's own."""
        return self.shared | own_metrics(case, self.own) if self.own else self.shared

    def all_metrics(self) -> list[tuple[str, Metric]]:
        """Returns every metric with its name: the experiment's, then the cases' own."""
        return [named for metrics in (self.shared, *self.own.values()) for named in metrics.items()]

    def judged_for(self, case: Case) -> dict[str, Judged]:
        """Returns the judged metrics and checkpoints that apply to a case."""
        judged: dict[str, Judged] = {}
        for name, metric in self.metrics_for(case).items():
            judged |= judged_in(name, metric, case)
        return judged

    def threshold(self, case: Case) -> float:
        """Returns the score at which a case passes."""
        threshold = own_threshold(case)
        return self.pass_threshold if threshold is None else threshold

    def mark(self, case: Case, transcript: Transcript, judges: Judges, per: str | None = None) -> dict[str, Mark]:
        """Scores a reply by each metric. With `per`, only by those for each "turn", or for the "conversation"."""
        metrics = {name: metric for name, metric in self.metrics_for(case).items() if per in (None, metric.per)}
        return mark_all(case, replace(transcript, tools=self.tools), metrics, judges)

    def total(self, case: Case, marks: dict[str, Mark]) -> Grade:
        """Returns the weighted mean of a case's marks, or 0 if one breaks a veto."""
        return total(case, marks, self.metrics_for(case), self.threshold(case))

    def violated(self, step: Step, is_unfinished: bool = False) -> set[str]:
        """Returns the vetoes that a reply is known to break. If an error left no marks, the rules are run again.

        A conversation that `is_unfinished` may yet have met a demand, so it can only break a prohibition.
        """
        broken = set()
        transcript = replace(step.transcript, tools=self.tools)
        for name, metric in self.metrics_for(step.case).items():
            can_tell = metric.inverted if is_unfinished else metric.per == "turn" or bool(transcript.replies)
            if not metric.veto or not can_tell:
                continue
            with suppress(MetricError):
                marked = step.marks.get(name) or mark(name, metric, step.case, transcript, judges=None)
                if marked and not marked.passed:
                    broken.add(name)
        return broken

    def case_result(self, case: Case, attempts: Sequence[Attempt]) -> CaseResult:
        """Returns a case's attempts as one result, with the vetoes that apply to it."""
        has_error = any(attempt.score is None for attempt in attempts)
        vetoes = {}
        for step in steps_of(case):
            for name, metric in self.metrics_for(step).items():
                if not metric.veto or not metric.applies(step):
                    continue
                # An error leaves no marks, so it is taken to concern every veto of the case.
                if has_error or any(name in attempt.metrics for attempt in attempts):
                    vetoes[name] = any(name in attempt.vetoes for attempt in attempts)
        return CaseResult(case, tuple(attempts), vetoes | self.objective.vetoes(case, attempts))


def own_metrics(case: Case, by_text: Mapping[str, dict[str, Metric]]) -> dict[str, Metric]:
    """Returns the metrics that a case holds in its own fields."""
    metrics: dict[str, Metric] = {}
    for field in OWN_METRICS:
        metrics |= by_text.get(as_text(case.fields.get(field)), {})
    return metrics


def own_threshold(case: Case) -> float | None:
    """Returns the case's `pass_threshold`, if it has one. Raises InputError unless that is from 0 to 1."""
    value: Any = case.fields.get("pass_threshold")
    if is_empty(value):
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise InputError(f'pass_threshold: "{value}" is not a number from 0 to 1. Write one such as 0.75.')


def summarize(evaluation: Evaluation, scoring: Scoring, slices: Sequence[str]) -> Summary:
    """Returns an evaluation's figures. Its means leave out the cases with errors."""
    results = list(evaluation.results.values())
    answered = evaluation.answered
    objective = scoring.objective
    return Summary(
        **dict(_overall(results)),
        errors=len(evaluation.errors),
        objective=objective.value(answered),
        metrics={
            name: _mean(result.metrics[name] for result in answered if name in result.metrics) for name in scoring.names
        },
        vetoes={name: sum(result.vetoes.get(name, False) for result in results) for name in scoring.vetoes},
        slices={field: _by_slice(results, field) for field in slices},
        pass_at_k=_by_k(answered, pass_at_k),
        pass_hat_k=_by_k(answered, pass_hat_k),
        confusion=confusion(objective, answered) if isinstance(objective, LabelObjective) else None,
        disagreements=Counter(name for result in answered for name in _disputed_metrics(result)),
        flaky=sorted(result.case.id for result in answered if 0 < result.pass_rate < 1),
    )


def confusion(objective: LabelObjective, results: Sequence[CaseResult]) -> dict[str, dict[str, int]]:
    """Returns the confusion matrix, which counts attempts by expected label and then by given label."""
    table: dict[str, Counter[str]] = {label: Counter() for label in objective.labels(results)}
    for result in results:
        if result.case.expected is not None:
            given = [label if label in table else NO_LABEL for label in objective.given(result.attempts)]
            table[objective.label_text(result.case.expected)].update(given)
    return {label: dict(sorted(row.items())) for label, row in table.items()}


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _overall(results: Sequence[CaseResult]) -> SliceSummary:
    answered = [result for result in results if not result.error]
    return SliceSummary(
        cases=len(results),
        score=_mean(result.score for result in answered),
        pass_rate=_mean(result.pass_rate for result in answered),
    )


def _by_slice(results: Sequence[CaseResult], field: str) -> dict[str, SliceSummary]:
    members = defaultdict(list)
    for result in results:
        members[slice_value(result.case, field)].append(result)
    return {value: _overall(members[value]) for value in sorted(members)}


def _by_k(results: Sequence[CaseResult], chance: Callable[[int, int, int], float]) -> dict[str, float]:
    max_k = min((len(result.attempts) for result in results), default=0)
    return {
        str(k): fmean(chance(result.passes, len(result.attempts), k) for result in results) for k in range(1, max_k + 1)
    }


def _disputed_metrics(result: CaseResult) -> list[str]:
    """Returns the metrics whose judges gave different scores in some attempt."""
    scored = [named for attempt in result.attempts for named in attempt.metrics.items()]
    return sorted({name for name, metric in scored if len(set(metric.judges.values())) > 1})
