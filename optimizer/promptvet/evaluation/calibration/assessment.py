"""What `calibrate` returns."""

from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

from promptvet.evaluation.calibration.labels import Kind, Labelled
from promptvet.evaluation.calibration.probes import Bias, Judged, Judgement, Winner
from promptvet.notices import Notice
from promptvet.records import Record
from promptvet.results import Spent
from promptvet_metrics.grading import ROUNDING, passes


class Orders(Record, frozen=True):
    """Counts of pairs. A `consistent` pair ends the same way in both orders."""

    right_as_given: int
    right_swapped: int
    right_in_both: int
    consistent: int
    kappa_as_given: float | None
    kappa_swapped: float | None


class Difference(Record, frozen=True):
    """A row where the judge and the label differ. For a pair, `label` and `score` are the first output's share."""

    place: str
    id: str
    input: str | list[dict[str, Any]]
    outputs: list[str]
    label: float
    score: float | None
    reason: str
    judges: dict[str, float]


class JudgeResult(Record, frozen=True):
    """One metric against its labels. A figure or a bias is None where the rows cannot give it."""

    metric: str
    kind: Literal["yes/no", "score", "pairs"]
    judges: list[str]
    rows: int
    errors: int
    passed: bool
    agreement: float | None
    kappa: float | None
    correlation: float | None
    orders: Orders | None
    biases: dict[str, Bias | None]
    differences: list[Difference]


class Calibration(Record, frozen=True):
    format: Literal[1] = 1
    passed: bool
    reasons: list[str]
    warnings: list[str]
    skipped: int
    metrics: list[JudgeResult]
    spent: Spent


class Sheet(Record, frozen=True):
    format: Literal[1] = 1
    out: str
    rows: int
    spent: Spent


def agreement(people: Sequence[Hashable], judge: Sequence[Hashable]) -> float | None:
    """Over the rows that the judge answered. Like every figure here, None where it has no meaning."""
    same = [ours == theirs for ours, theirs in zip(people, judge, strict=True) if theirs is not None]
    return fmean(same) if same else None


def kappa(people: Sequence[Hashable], judge: Sequence[Hashable]) -> float | None:
    """Cohen's: 0 is the agreement that chance gives, and 1 is full agreement."""
    # Imported late, as is SciPy: each takes a second to load.
    from sklearn.metrics import cohen_kappa_score

    pairs = [(ours, theirs) for ours, theirs in zip(people, judge, strict=True) if theirs is not None]
    if len({each for pair in pairs for each in pair}) < 2:
        return None
    return float(cohen_kappa_score(*zip(*pairs, strict=True)))


def correlation(people: Sequence[float], judge: Sequence[float]) -> float | None:
    """Spearman's, by rank."""
    from scipy.stats import spearmanr

    if len(set(people)) < 2 or len(set(judge)) < 2:
        return None
    return float(spearmanr(people, judge).statistic)


def count_orders(preferred: Sequence[int], as_given: Sequence[Winner], swapped: Sequence[Winner]) -> Orders:
    rows = list(zip(preferred, as_given, swapped, strict=True))
    return Orders(
        right_as_given=sum(label == first for label, first, _ in rows),
        right_swapped=sum(label == second for label, _, second in rows),
        right_in_both=sum(label == first == second for label, first, second in rows),
        consistent=sum(first == second for _, first, second in rows),
        kappa_as_given=kappa(preferred, as_given),
        kappa_swapped=kappa(preferred, swapped),
    )


# The agreement, or rank correlation, that a judge needs to pass.
ENOUGH = 0.8
FEW_ROWS = 30
WEAK_KAPPA = 0.4
# One step of a five-point scale.
NEAR = 0.25


def assess(kind: Kind, judged: Sequence[Judged], judges: list[str], biases: dict[str, Bias | None]) -> JudgeResult:
    answered = [(row, each) for row, each in judged if not each.error]
    ranked = correlation([row.label for row, _ in answered], [each.score for _, each in answered])
    if kind == "pairs":
        preferred = [2 - int(row.label) for row, _ in judged]
        as_given, swapped = ([each.winners[order] for _, each in judged] for order in (0, 1))
        orders = count_orders(preferred, as_given, swapped)
        agreed, beyond_chance = agreement(preferred * 2, as_given + swapped), orders.kappa_as_given
    else:
        people = [passes(row.metric, row.label) if kind == "score" else bool(row.label) for row, _ in answered]
        judge = [passes(row.metric, each.score) for row, each in answered]
        orders, agreed, beyond_chance = None, agreement(people, judge), kappa(people, judge)
    figure = ranked if kind == "score" else agreed
    return JudgeResult(
        metric=judged[0][0].name,
        kind=kind,
        judges=judges,
        rows=len(judged),
        errors=len(judged) - len(answered),
        passed=len(answered) == len(judged) and figure is not None and figure >= ENOUGH - ROUNDING,
        agreement=agreed,
        kappa=beyond_chance,
        correlation=ranked,
        orders=orders,
        biases=biases,
        differences=[_difference(*each) for each in judged if _differs(kind, each)],
    )


def _differs(kind: Kind, judged: Judged) -> bool:
    row, each = judged
    if each.error or kind == "pairs":
        return bool(each.error) or each.winners != (2 - int(row.label),) * 2
    if kind == "yes/no":
        return bool(row.label) != passes(row.metric, each.score)
    return abs(row.label - each.score) > NEAR + ROUNDING or passes(row.metric, row.label) != passes(
        row.metric, each.score
    )


def _difference(row: Labelled, each: Judgement) -> Difference:
    return Difference(
        place=row.place,
        id=row.case.id,
        input=row.case.input,
        outputs=list(row.outputs),
        label=row.label,
        score=None if each.error else each.score,
        reason=each.error or each.reason,
        judges=dict(each.judges),
    )


def failures(result: JudgeResult) -> Iterator[str]:
    metric, is_score = result.metric, result.kind == "score"
    measure = Notice("calibration.measure_correlation" if is_score else "calibration.measure_agreement")
    figure = result.correlation if is_score else result.agreement
    if result.errors:
        first = next(each for each in result.differences if each.score is None)
        yield Notice(
            "calibration.errors",
            metric=metric,
            errors=result.errors,
            rows=result.rows,
            place=first.place,
            error=first.reason,
        )
    if figure is None and result.errors < result.rows:
        yield Notice("calibration.all_the_same", metric=metric, measure=measure)
    elif figure is not None and figure < ENOUGH - ROUNDING:
        yield Notice("calibration.too_low", metric=metric, measure=measure, figure=figure, least=ENOUGH)


def weakness(result: JudgeResult) -> str | None:
    """Why a pass proves less than it seems to."""
    if not result.passed:
        return None
    if result.kind == "score" and (result.agreement or 0) < ENOUGH - ROUNDING:
        return Notice("calibration.weak_threshold", agreement=result.agreement or 0)
    if result.kind != "score" and (result.kappa or 0) < WEAK_KAPPA:
        return Notice("calibration.weak_kappa")
    return Notice("calibration.weak_rows", rows=result.rows, least=FEW_ROWS) if result.rows < FEW_ROWS else None


def cautions(result: JudgeResult) -> Iterator[str]:
    if weak := weakness(result):
        yield Notice("calibration.caution", metric=result.metric, weakness=weak)
    for bias, found in result.biases.items():
        if found and found.notable:
            yield Notice(
                "calibration.biased",
                metric=result.metric,
                bias=Notice(f"calibration.bias_{bias}"),
                shift=found.shift,
                rows=found.rows,
            )
