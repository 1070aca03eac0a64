"""From a case's metrics to its score, with weights, thresholds and vetoes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from promptvet_metrics.judged import Judged
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.records import Case, MetricError, Score, Transcript

# A mean such as 0.3 / 0.4 must reach a threshold of 0.75.
ROUNDING = 1e-9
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
    """The weighted mean of the metrics that apply, or 0 if a veto fails.

    Raises MetricError, naming the metric and the case, if one of them cannot score.
    """
    return total(case, mark_all(case, transcript, metrics, judges), metrics, pass_threshold)


def judged_in(name: str, metric: Metric, case: Case) -> dict[str, Judged]:
    """The metric if it is judged, or else those of its checkpoints that are."""
    if not metric.applies(case):
        return {}
    if isinstance(metric, Judged):
        return {name: metric}
    return {
        found: each
        for key, inner in metric.inner(case).items()
        for found, each in judged_in(f"{name}.{key}", inner, case).items()
    }


def mark_all(
    case: Case, transcript: Transcript, metrics: Mapping[str, Metric], judges: Judges | None
) -> dict[str, Mark]:
    """Rules come first, so that a case that has failed a veto costs only the judges that are vetoes too."""
    judged = {name for name, metric in metrics.items() if judged_in(name, metric, case)}
    found: dict[str, Mark] = {}
    for name in sorted(metrics, key=lambda name: (name in judged, not metrics[name].veto)):
        if name in judged and not metrics[name].veto and _failed_vetoes(found, metrics):
            continue
        if result := mark(name, metrics[name], case, transcript, judges):
            found[name] = result
    return {name: found[name] for name in metrics if name in found}


def total(case: Case, marks: dict[str, Mark], metrics: Mapping[str, Metric], pass_threshold: float) -> Grade:
    if vetoes := _failed_vetoes(marks, metrics):
        return Grade(0.0, False, marks, vetoes)
    weight = sum(metrics[name].weight for name in marks)
    if not weight:
        raise MetricError(f"no metric with a weight applies to case {case.id}")
    mean = min(1.0, sum(metrics[name].weight / weight * each.score for name, each in marks.items()))
    return Grade(round(mean, 12), mean >= pass_threshold - ROUNDING, marks, ())


def _failed_vetoes(marks: Mapping[str, Mark], metrics: Mapping[str, Metric]) -> tuple[str, ...]:
    return tuple(name for name, each in marks.items() if metrics[name].veto and not each.passed)


def mark(name: str, metric: Metric, case: Case, transcript: Transcript, judges: Judges | None) -> Mark | None:
    """None where the metric does not apply."""
    # What else a judge's `ask` raises, such as a spent budget, is for its owner to handle.
    faults = MetricError if judged_in(name, metric, case) else Exception
    try:
        score = metric.score(case, transcript, judges)
        if score and score.judges and metric.veto and not passes(metric, score.value):
            again = [metric.score(case, transcript, judges, attempt) for attempt in range(1, VETO_JUDGINGS)]
            score = _majority([score, *filter(None, again)])
    except faults as error:
        cause = str(error) if isinstance(error, MetricError) else f"{type(error).__name__}: {error}"
        raise MetricError(f'metric "{name}" failed on case {case.id}: {cause}') from error
    return Mark(score.value, passes(metric, score.value), score.reason, score.judges) if score else None


def passes(metric: Metric, score: float) -> bool:
    return score >= metric.threshold - ROUNDING


def _majority(scores: list[Score]) -> Score:
    """The median, which passes exactly when most do."""
    return sorted(scores, key=lambda each: each.value)[len(scores) // 2]
