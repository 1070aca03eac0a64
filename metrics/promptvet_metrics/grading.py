"""The entry points of the metrics package: `build_metric` makes a metric, and `grade` applies metrics to a case.

One metric's result is a `Mark`. A case's `Grade` is the weighted mean of its marks. A "veto" is a metric that is a hard
rule: if it fails, the case scores 0. A "judged" metric asks an LLM, the judge, for its score.

    >>> metrics = {
    ...     "correct": build_metric({"type": "equals", "weight": 3}),
    ...     "short": build_metric({"type": "length", "max": 5}),
    ... }
    >>> result = grade(Case("1", "Where is my parcel?", "shipping"), Transcript("shipping"), metrics)
    >>> result.score, result.passed, result.marks["short"].reason
    (0.75, True, 'too long: 8 characters, and the most is 5')
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from promptvet_metrics import custom, execution, grounding, json_metrics, progress, rubrics, text, tool_metrics
from promptvet_metrics.judged import Judged
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import ROUNDING, Metric, passes
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, MetricError, Transcript, storable

# --- Building a metric ---

# The class for each `type` in a metric's options.
TYPES: dict[str, type[Metric]] = {
    "equals": text.Equals,
    "starts-with": text.StartsWith,
    "one-of": text.OneOf,
    "contains": text.Contains,
    "contains-all": text.ContainsAll,
    "contains-any": text.ContainsAny,
    "regex": text.Regex,
    "length": text.Length,
    "is-json": json_metrics.IsJson,
    "json-match": json_metrics.JsonMatch,
    "set-recall": json_metrics.SetRecall,
    "set-precision": json_metrics.SetPrecision,
    "number": text.Number,
    "token-f1": text.TokenF1,
    "similar": text.Similar,
    "sections": text.Sections,
    "citations": grounding.Citations,
    "grounded-numbers": grounding.GroundedNumbers,
    "code-runs": execution.CodeRuns,
    "command": execution.Command,
    "latency": tool_metrics.Latency,
    "tokens": tool_metrics.Tokens,
    "cost": tool_metrics.Cost,
    "steps": tool_metrics.Steps,
    "python": custom.Python,
    "tool-trajectory": tool_metrics.ToolTrajectory,
    "calls-tool": tool_metrics.CallsTool,
    "tool-selection": tool_metrics.ToolSelection,
    "tool-args": tool_metrics.ToolArgs,
    "tool-schema": tool_metrics.ToolSchema,
    "tool-result-used": tool_metrics.ToolResultUsed,
    "progress": progress.Progress,
    "recovery": tool_metrics.Recovery,
    "efficiency": tool_metrics.Efficiency,
    "corrected": progress.Corrected,
    "llm-rubric": rubrics.LlmRubric,
    "checklist": rubrics.Checklist,
    "scale": rubrics.Scale,
    "faithfulness": rubrics.Faithfulness,
    "pairwise": rubrics.Pairwise,
}


def build_metric(options: Mapping[str, Any], folder: Path = Path()) -> Metric:
    """Builds a metric from its options in an experiment file. Raises ValueError if they are wrong.

    Files that the options name are looked for in `folder`.
    """
    # The validators read these. `progress` needs "build" for its nested metrics, as it cannot import this module.
    context = {"folder": folder, "build": partial(build_metric, folder=folder)}
    return metric_class(options).model_validate(options, context=context)


def metric_class(options: Any) -> type[Metric]:
    """Returns the class for the `type` in a metric's options. Raises ValueError if it is missing or unknown."""
    if not isinstance(options, Mapping) or not isinstance(options.get("type"), str):
        raise ValueError(Reason("metric_option.no_type"))
    name = options["type"].removeprefix("not-")
    if name not in TYPES:
        close = get_close_matches(name, TYPES, n=1)
        choices = Reason("metric_option.types", names=", ".join(TYPES))
        advice = Reason("metric_option.did_you_mean", name=close[0]) if close else choices
        raise ValueError(Reason("metric_option.unknown_type", type=options["type"], advice=advice))
    if name != options["type"] and not TYPES[name].yes_or_no:
        raise ValueError(Reason("metric_option.not_invertible", name=name))
    return TYPES[name]


# --- Grading a case ---

# When a judged veto fails, its judges are asked this many times in all, and the majority decides.
VETO_JUDGINGS = 3


@dataclass(frozen=True)
class Mark:
    """One metric's result on one case. `judges` and `fields` are as in its `Score`."""

    score: float
    passed: bool
    reason: str
    judges: Mapping[str, float] = field(default_factory=dict)
    fields: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Grade:
    """The combined result of all metrics on one case. `marks` is by metric name, and `vetoes` names failed vetoes."""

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
    """Returns the judged metrics within `metric` that apply to the case, by name.

    That is the metric itself or, for `progress`, its nested metrics, with names such as "milestones.polite".
    """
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

    Metrics that need no judge run first, and vetoes go first within each group. Once a veto has failed, the case scores
    0 anyway, so judged metrics are skipped unless they are vetoes too.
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
        return Grade(score=0.0, passed=False, marks=marks, vetoes=vetoes)
    total_weight = sum(metrics[name].weight for name in marks)
    if not total_weight:
        raise MetricError(Reason("metric_error.no_weight", case=str(case.id)))
    mean = min(1.0, sum(metrics[name].weight / total_weight * result.score for name, result in marks.items()))
    return Grade(score=round(mean, 12), passed=mean >= pass_threshold - ROUNDING, marks=marks, vetoes=())


def mark(name: str, metric: Metric, case: Case, transcript: Transcript, judges: Judges | None) -> Mark | None:
    """Returns one metric's mark, or None if it does not apply. Raises MetricError, naming the metric and the case."""
    # A judge's call can raise errors that are not the metric's fault, such as a spent budget. Those reach the caller.
    caught = MetricError if judged_in(name, metric, case) else Exception
    try:
        score = metric.score(case, transcript, judges)
        if score and score.judges and metric.veto and not passes(metric, score.value):
            again = [metric.score(case, transcript, judges, attempt) for attempt in range(1, VETO_JUDGINGS)]
            # The median passes exactly when most of the scores pass.
            scores = sorted([score, *filter(None, again)], key=lambda score: score.value)
            score = scores[len(scores) // 2]
    except caught as error:
        cause = str(error)
        if not isinstance(error, MetricError):
            cause = Reason("list.named", name=type(error).__name__, reason=cause)
        raise MetricError(
            Reason("metric_error.metric", name=str(name), case=str(case.id), cause=storable(cause))
        ) from error
    return Mark(score.value, passes(metric, score.value), score.reason, score.judges, score.fields) if score else None


def _failed_vetoes(marks: Mapping[str, Mark], metrics: Mapping[str, Metric]) -> tuple[str, ...]:
    return tuple(name for name, result in marks.items() if metrics[name].veto and not result.passed)
