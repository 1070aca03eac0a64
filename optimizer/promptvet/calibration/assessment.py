"""One metric's calibration: its figures, the rows where judge and people differ, and what to make of it."""

from collections.abc import Iterator, Sequence

from promptvet.calibration.agreement import agreement, correlation, count_orders, kappa
from promptvet.calibration.judging import Judgement
from promptvet.calibration.labels import Kind, Labelled
from promptvet.calibration.probes import Judged
from promptvet.results.calibration import Bias, Difference, JudgeResult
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
    name = f'"{result.metric}"'
    measure, figure = (
        ("rank correlation", result.correlation) if result.kind == "score" else ("agreement", result.agreement)
    )
    if result.errors:
        first = next(each for each in result.differences if each.score is None)
        yield f"{name}: {result.errors} of {result.rows} rows have errors. {first.place}: {first.reason}"
    if figure is None and result.errors < result.rows:
        yield f"{name}: there is no {measure}, since the labels or the judge's scores are all the same."
    elif figure is not None and figure < ENOUGH - ROUNDING:
        yield f"{name}: the {measure} is {figure:.3f}, under {ENOUGH}. Sharpen its rubric, or use a stronger judge."


def weakness(result: JudgeResult) -> str | None:
    """Why a pass proves less than it seems to."""
    if not result.passed:
        return None
    if result.kind == "score" and (result.agreement or 0) < ENOUGH - ROUNDING:
        return f"it ranks as people do, but passes and fails only {result.agreement:.0%} alike. Move its `threshold`"
    if result.kind != "score" and (result.kappa or 0) < WEAK_KAPPA:
        return "one fixed verdict would agree about as often. Label more rows of the rarer verdict"
    return f"{result.rows} rows prove little. Label at least {FEW_ROWS}" if result.rows < FEW_ROWS else None


def cautions(result: JudgeResult) -> Iterator[str]:
    name = f'"{result.metric}"'
    if weak := weakness(result):
        yield f"{name}: {weak}."
    for bias, found in result.biases.items():
        if found and found.notable:
            yield f"{name}: {bias.replace('_', '-')} bias moves a score by {found.shift:+.2f}, on {found.rows} rows."
