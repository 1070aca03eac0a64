"""Has the judges score a labelled row, as they would in a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from promptvet.calibration.labels import Labelled
from promptvet.errors import CaseError
from promptvet.results.reasons import english
from promptvet_metrics import Judges, Mark, MetricError, Transcript
from promptvet_metrics.grading import mark
from promptvet_metrics.judging.pairwise import Pairwise
from promptvet_metrics.judging.panel import Judge
from promptvet_metrics.values import one_line

Winner = int | None
"""The output that won, 1 or 2; 0 for a tie; None for an error."""


@dataclass(frozen=True)
class Judgement:
    """For a pair, `score` is the first output's share, and `winners` has one for each order."""

    score: float = 0
    reason: str = ""
    judges: Mapping[str, float] = field(default_factory=dict)
    winners: tuple[Winner, Winner] = (None, None)
    error: str | None = None


def judge_row(row: Labelled, judges: Judges) -> Judgement:
    try:
        if len(row.outputs) == 1:
            found = _mark(row, row.outputs[0], judges)
            return Judgement(found.score, found.reason, found.judges)
        if isinstance(row.metric, Pairwise):
            return _in_both_orders(row, row.metric, judges)
        return _one_by_one(row, judges)
    except (CaseError, MetricError) as error:
        return Judgement(error=str(error))


def _mark(row: Labelled, output: str, judges: Judges) -> Mark:
    found = mark(row.name, row.metric, row.case, Transcript(output), judges)
    assert found
    return found


def _winner(share: float) -> int:
    return 0 if share == 0.5 else 1 if share > 0.5 else 2


def _one_by_one(row: Labelled, judges: Judges) -> Judgement:
    """A metric that scores single answers prefers the one with the higher score."""
    first, second = (_mark(row, output, judges) for output in row.outputs)

    def share(one: float, other: float) -> float:
        return 0.5 if one == other else float(one > other)

    score = share(first.score, second.score)
    votes = {model: share(each, second.judges.get(model, 0)) for model, each in first.judges.items()}
    return Judgement(score, f"1: {first.reason} | 2: {second.reason}", votes, (_winner(score), _winner(score)))


def _in_both_orders(row: Labelled, metric: Pairwise, judges: Judges) -> Judgement:
    """An error in one order leaves the other's winner standing."""
    one, other = row.outputs
    models, shares, reasons, errors = metric.panel(judges.models), {}, [], []
    for swapped, outputs in enumerate([(one, other), (other, one)]):
        try:
            scores = [metric.prefers_first(Judge(judges, each), outputs, row.case, Transcript("")) for each in models]
        except (CaseError, MetricError) as error:
            errors.append(str(error))
        else:
            shares[swapped] = [abs(swapped - each.value) for each in scores]
            reasons.append(english("calibration.order", number=swapped + 1, reasoning=one_line(scores[0].reason)))
    as_given, reversed_ = (_winner(fmean(shares[order])) if order in shares else None for order in (0, 1))
    if errors:
        return Judgement(winners=(as_given, reversed_), error=errors[0])
    votes = {model: fmean(each) for model, *each in zip(models, shares[0], shares[1], strict=True)}
    return Judgement(fmean(votes.values()), " | ".join(reasons), votes, (as_given, reversed_))
