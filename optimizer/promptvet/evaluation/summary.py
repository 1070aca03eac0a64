"""Reduces an evaluation to the figures in a result."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from promptvet.cases.fields import slice_value
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import LabelObjective, pass_at_k, pass_hat_k
from promptvet.evaluation.scoring import Scoring, means_by_name
from promptvet.records import CaseResult, Evaluation
from promptvet.results import SliceSummary, Summary

# The confusion matrix's column for an output that is none of the labels.
NO_LABEL = "(no label)"


def summarize(
    evaluation: Evaluation, scoring: Scoring, slices: Sequence[str], baseline: Evaluation | None = None
) -> Summary:
    """Returns an evaluation's figures, overall and by the fields in `slices`.

    Alone, its means leave out the cases with errors. Beside a `baseline`, which may be the evaluation itself, the
    score, pass rate and objective count errors as `compare` does, so the two sides' figures differ by just the gain.
    """
    results = list(evaluation.results.values())
    answered = evaluation.answered
    counted = [pair.after for pair in compare(baseline, evaluation, scoring.objective).pairs] if baseline else answered
    objective = scoring.objective
    return Summary(
        **dict(_overall(results, counted)),
        errors=len(evaluation.errors),
        objective=objective.value(counted),
        metrics={
            name: _mean(result.metrics[name] for result in answered if name in result.metrics)
            for name in scoring.metric_by_name
        },
        fields={name: means for name in scoring.metric_by_name if (means := _field_means(answered, name))},
        vetoes={name: sum(result.vetoes.get(name, False) for result in results) for name in scoring.vetoes},
        slices={field: _by_slice(results, counted, field) for field in slices},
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


def _field_means(results: Sequence[CaseResult], metric: str) -> dict[str, float]:
    """Returns a metric's accuracy on each field of a structured answer, over the cases that expect the field."""
    return means_by_name(
        means_by_name(attempt.metrics[metric].fields for attempt in result.attempts if metric in attempt.metrics)
        for result in results
    )


def _overall(results: Sequence[CaseResult], counted: Sequence[CaseResult]) -> SliceSummary:
    return SliceSummary(
        cases=len(results),
        score=_mean(result.score for result in counted),
        pass_rate=_mean(result.pass_rate for result in counted),
    )


def _by_slice(results: Sequence[CaseResult], counted: Sequence[CaseResult], field: str) -> dict[str, SliceSummary]:
    members = defaultdict(list)
    counted_members = defaultdict(list)
    for result in results:
        members[slice_value(result.case, field)].append(result)
    for result in counted:
        counted_members[slice_value(result.case, field)].append(result)
    return {value: _overall(members[value], counted_members[value]) for value in sorted(members)}


def _by_k(results: Sequence[CaseResult], chance: Callable[[int, int, int], float]) -> dict[str, float]:
    """Returns the mean pass@k or pass^k for each k, up to the fewest attempts that any case has."""
    max_k = min((len(result.attempts) for result in results), default=0)
    return {
        str(k): fmean(chance(result.passes, len(result.attempts), k) for result in results) for k in range(1, max_k + 1)
    }


def _disputed_metrics(result: CaseResult) -> list[str]:
    """Returns the metrics whose judges gave different scores in some attempt."""
    scored = [named for attempt in result.attempts for named in attempt.metrics.items()]
    return sorted({name for name, metric in scored if len(set(metric.judges.values())) > 1})
