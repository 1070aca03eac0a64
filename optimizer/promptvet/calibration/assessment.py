"""One metric's calibration: its figures, the rows where judge and people differ, and what to make of it."""

from collections.abc import Iterator, Sequence

from promptvet.calibration.agreement import agreement, correlation, count_orders, kappa
from promptvet.calibration.judging import Judgement
from promptvet.calibration.labels import Kind, Labelled
from promptvet.calibration.probes import Judged
from promptvet.results.calibration import Bias, Difference, JudgeResult
from promptvet.results.reasons import english, reason
from promptvet_metrics.grading import ROUNDING, passes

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
    measure = reason("calibration.measure_correlation" if is_score else "calibration.measure_agreement")
    figure = result.correlation if is_score else result.agreement
    if result.errors:
        first = next(each for each in result.differences if each.score is None)
        yield english(
            "calibration.errors",
            metric=metric,
            errors=result.errors,
            rows=result.rows,
            place=first.place,
            error=first.reason,
        )
    if figure is None and result.errors < result.rows:
        yield english("calibration.all_the_same", metric=metric, measure=measure)
    elif figure is not None and figure < ENOUGH - ROUNDING:
        yield english("calibration.too_low", metric=metric, measure=measure, figure=figure, least=ENOUGH)


def weakness(result: JudgeResult) -> str | None:
    """Why a pass proves less than it seems to."""
    if not result.passed:
        return None
    if result.kind == "score" and (result.agreement or 0) < ENOUGH - ROUNDING:
        return english("calibration.weak_threshold", agreement=result.agreement or 0)
    if result.kind != "score" and (result.kappa or 0) < WEAK_KAPPA:
        return english("calibration.weak_kappa")
    return english("calibration.weak_rows", rows=result.rows, least=FEW_ROWS) if result.rows < FEW_ROWS else None


def cautions(result: JudgeResult) -> Iterator[str]:
    if weak := weakness(result):
        yield english("calibration.caution", metric=result.metric, weakness=weak)
    for bias, found in result.biases.items():
        if found and found.notable:
            yield english(
                "calibration.biased",
                metric=result.metric,
                bias=reason(f"calibration.bias_{bias}"),
                shift=found.shift,
                rows=found.rows,
            )
