"""Chooses the answers that are most worth a person's label."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from promptvet.evaluation.outcome import Evaluation
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.results import CaseResult, MetricResult
from promptvet.results.attempts import attempts_by_id
from promptvet_metrics import Case, Mark, Transcript
from promptvet_metrics.judging.judged import Judged
from promptvet_metrics.judging.pairwise import Pairwise
from promptvet_metrics.values import as_text

COLUMNS = ("id", "metric", "input", "context", "output", "output_1", "output_2", "label", "model", "model_1", "model_2")


Answer = tuple[Case, Transcript, Mapping[str, Mark | MetricResult]]


def choose(evaluation: Evaluation, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    steps = [step for outcome in evaluation.answered for step in outcome.attempts[0].steps]
    answers: list[Answer] = [(step.case, step.transcript, step.marks) for step in steps]
    return _chosen(answers, evaluation.candidate.model or "", scoring, size)


def choose_from_results(
    results: Sequence[CaseResult], cases: Mapping[str, Case], model: str, scoring: Scoring, size: int
) -> list[dict[str, Any]]:
    """From a stored run. It lacks some of what the judge was shown in a conversation, so those are left out."""
    answers: list[Answer] = [
        (cases[each.id], Transcript(each.output or "", each.messages, each.data), each.metrics)
        for each, *_ in attempts_by_id(results).values()
        if not each.turns
    ]
    return _chosen(answers, model, scoring, size)


def _chosen(answers: Sequence[Answer], model: str, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    """First where a panel disagreed, then scores near the threshold, then passes and failures in turn.

    The rows come shuffled and without the judge's verdict, which would sway the person.
    """
    ranked = []
    clear_so_far: Counter[tuple[str, bool]] = Counter()
    for case, transcript, name, metric, mark in sorted(_marks(answers, scoring), key=lambda m: digest(m[0].id)):
        spread = max(mark.judges.values()) - min(mark.judges.values())
        # A score of 0 or 1 is a clear verdict, even where the threshold is 1.
        distance = abs(mark.score - metric.threshold) if 0 < mark.score < 1 else 1
        clear_so_far[name, mark.passed] += distance == 1
        row = _row(case, transcript, metric, model) | {"metric": name}
        ranked.append(((-spread, distance, clear_so_far[name, mark.passed]), row))
    rows = sorted((row for _, row in sorted(ranked, key=lambda each: each[0])[:size]), key=digest)
    columns = [name for name in COLUMNS if name == "label" or any(row.get(name) for row in rows)]
    columns += sorted({name for row in rows for name in row} - set(COLUMNS))
    return [{name: row.get(name, "") for name in columns} for row in rows]


def _marks(
    answers: Sequence[Answer], scoring: Scoring
) -> Iterator[tuple[Case, Transcript, str, Judged, Mark | MetricResult]]:
    for case, transcript, marks in answers:
        for name, metric in scoring.judged_for(case).items():
            # Only the baseline has run, so a metric that compares with the baseline has no second answer to show.
            has_rival = not isinstance(metric, Pairwise) or metric.takes_value
            if has_rival and (mark := marks.get(name)) and mark.judges:
                yield case, transcript, name, metric, mark


def _row(case: Case, transcript: Transcript, metric: Judged, model: str) -> dict[str, Any]:
    row = {
        "id": case.id,
        "input": case.input,
        "context": metric.evidence(case, transcript) or "(none)" * metric.needs_context,
    }
    output = as_text(metric.targets(transcript)[0]).strip()
    if not isinstance(metric, Pairwise):
        return {name: case.get(name) for name in metric.fields()} | row | {"output": output, "model": model}
    first, second = sorted([output, as_text(metric.wanted(case)).strip()], key=digest)
    return row | {"output_1": first, "output_2": second, "model_1" if first == output else "model_2": model}
