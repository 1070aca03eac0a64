"""Grading: combines a case's metrics into its score, with weights, thresholds and vetoes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from promptvet_metrics.judged import Judged
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, MetricError, Score, Transcript

# A mean such as 0.3 / 0.4 must reach a threshold of 0.75.
ROUNDING = 1e-9
# A judged veto that fails is asked this many times in all, and the majority decides.
VETO_JUDGINGS = 3


@dataclass(frozen=True)
class Mark:
    """One metric's result on one case. `judges` holds each judge's own score."""

    score: float
    passed: bool
    reason: str
    judges: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Grade:
    """All metrics' results on one case. `vetoes` names those that failed."""

    score: float
    passed: bool
    marks: dict[str, Mark]
    vetoes: tuple[str, ...]


def grade(
    case: Case,
    transcript: Transcript,
    metrics: Mapping[str, Metric],
    pass_threshold: float = 0.75,
    judges: Judges | None = None,
) -> Grade:
    """Returns the case's grade: the weighted mean of the metrics that apply, or 0 if a veto fails.

    Raises MetricError, naming the metric and the case, if one of them cannot score.
    """
    return total(case, mark_all(case, transcript, metrics, judges), metrics, pass_threshold)


def judged_in(name: str, metric: Metric, case: Case) -> dict[str, Judged]:
    """Returns the judged metrics that apply to the case, by name: the metric itself, or its checkpoints."""
    if not metric.applies(case):
        return {}
    if isinstance(metric, Judged):
        return {name: metric}
    judged: dict[str, Judged] = {}
    for key, checkpoint in metric.inner(case).items():
        judged |= judged_in(f"{name}.{key}", checkpoint, case)
    return judged


def mark_all(
    case: Case, transcript: Transcript, metrics: Mapping[str, Metric], judges: Judges | None
) -> dict[str, Mark]:
    """Returns the mark of each metric that applies, in the order of `metrics`. Raises MetricError.

    Rules are scored first. Once a veto has failed, only the judges that are vetoes too are still asked.
    """
    judged = {name for name, metric in metrics.items() if judged_in(name, metric, case)}
    marks: dict[str, Mark] = {}
    for name in sorted(metrics, key=lambda name: (name in judged, not metrics[name].veto)):
        if name in judged and not metrics[name].veto and _failed_vetoes(marks, metrics):
            continue
        if result := mark(name, metrics[name], case, transcript, judges):
            marks[name] = result
    return {name: marks[name] for name in metrics if name in marks}


def total(case: Case, marks: dict[str, Mark], metrics: Mapping[str, Metric], pass_threshold: float) -> Grade:
    """Returns the grade that the marks add up to. Raises MetricError if none has a weight and no veto failed."""
    if vetoes := _failed_vetoes(marks, metrics):
        return Grade(0.0, False, marks, vetoes)
    total_weight = sum(metrics[name].weight for name in marks)
    if not total_weight:
        raise MetricError(Reason("metric_error.no_weight", case=str(case.id)))
    mean = min(1.0, sum(metrics[name].weight / total_weight * result.score for name, result in marks.items()))
    return Grade(round(mean, 12), mean >= pass_threshold - ROUNDING, marks, ())


def mark(name: str, metric: Metric, case: Case, transcript: Transcript, judges: Judges | None) -> Mark | None:
    """Returns one metric's mark, or None if it does not apply. Raises MetricError, naming the metric and the case."""
    # What else a judge's `ask` raises, such as a spent budget, is for its owner to handle.
    caught = MetricError if judged_in(name, metric, case) else Exception
    try:
        score = metric.score(case, transcript, judges)
        if score and score.judges and metric.veto and not passes(metric, score.value):
            again = [metric.score(case, transcript, judges, attempt) for attempt in range(1, VETO_JUDGINGS)]
            score = _majority([score, *filter(None, again)])
    except caught as error:
        cause = str(error) if isinstance(error, MetricError) else f"{type(error).__name__}: {error}"
        raise MetricError(Reason("metric_error.metric", name=str(name), case=str(case.id), cause=cause)) from error
    return Mark(score.value, passes(metric, score.value), score.reason, score.judges) if score else None


def passes(metric: Metric, score: float) -> bool:
    """Returns whether a score reaches the metric's threshold."""
    return score >= metric.threshold - ROUNDING


def _failed_vetoes(marks: Mapping[str, Mark], metrics: Mapping[str, Metric]) -> tuple[str, ...]:
    return tuple(name for name, result in marks.items() if metrics[name].veto and not result.passed)


def _majority(scores: list[Score]) -> Score:
    """Returns the median score, which passes exactly when most do."""
    return sorted(scores, key=lambda score: score.value)[len(scores) // 2]
