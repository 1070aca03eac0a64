"""Chooses the answers that are most worth a person's label."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from promptvet.evaluation.outcome import Evaluation
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet_metrics import Case, Mark, Transcript
from promptvet_metrics.judging.judged import Judged
from promptvet_metrics.judging.pairwise import Pairwise
from promptvet_metrics.values import as_text

COLUMNS = ("id", "metric", "input", "context", "output", "output_1", "output_2", "label", "model", "model_1", "model_2")


def choose(evaluation: Evaluation, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    """First where a panel disagreed, then scores near the threshold, then passes and failures in turn.

    The rows come shuffled and without the judge's verdict, which would sway the person.
    """
    ranked = []
    clear_so_far: Counter[tuple[str, bool]] = Counter()
    for case, transcript, name, metric, mark in sorted(_marks(evaluation, scoring), key=lambda m: digest(m[0].id)):
        spread = max(mark.judges.values()) - min(mark.judges.values())
        # A score of 0 or 1 is a clear verdict, even where the threshold is 1.
        distance = abs(mark.score - metric.threshold) if 0 < mark.score < 1 else 1
        clear_so_far[name, mark.passed] += distance == 1
        row = _row(case, transcript, metric, evaluation.candidate.model or "") | {"metric": name}
        ranked.append(((-spread, distance, clear_so_far[name, mark.passed]), row))
    rows = sorted((row for _, row in sorted(ranked, key=lambda each: each[0])[:size]), key=digest)
    columns = [name for name in COLUMNS if name == "label" or any(row.get(name) for row in rows)]
    columns += sorted({name for row in rows for name in row} - set(COLUMNS))
    return [{name: row.get(name, "") for name in columns} for row in rows]


def _marks(evaluation: Evaluation, scoring: Scoring) -> Iterator[tuple[Case, Transcript, str, Judged, Mark]]:
    for step in [step for outcome in evaluation.answered for step in outcome.attempts[0].steps]:
        for name, metric in scoring.judged_for(step.case).items():
            # Only the baseline has run, so a metric that compares with the baseline has no second answer to show.
            has_rival = not isinstance(metric, Pairwise) or metric.takes_value
            if has_rival and (mark := step.marks.get(name)) and mark.judges:
                yield step.case, step.transcript, name, metric, mark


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
