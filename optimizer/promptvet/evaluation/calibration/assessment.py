"""Measures how well a judge agrees with people's labels, and decides whether the judge passes calibration.

The figure that must reach MIN_AGREEMENT depends on the kind of label:

- "yes/no": the share of rows on which the judge's pass or fail matches the label.
- "score": Spearman's rank correlation between the judge's scores and the labels.
- "pairs": the share of comparisons that the preferred answer wins. Each pair is shown in both orders.

For example, a judge that matches 18 of 20 yes/no labels passes with 0.9, but is warned that 20 rows are few.
"""

from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean
from typing import Any, Literal

from promptvet.evaluation.calibration.labels import LabelKind, LabelledRow
from promptvet.evaluation.calibration.probes import Bias, JudgedRow, RowJudgement, Winner
from promptvet.notices import Notice, Text
from promptvet.records import Record
from promptvet.results import Gain, Spent, Verdict
from promptvet_metrics.metric import ROUNDING, passes

# The agreement, or for scores the rank correlation, that a judge needs to pass.
MIN_AGREEMENT = 0.8
# A pass gets a warning if it rests on fewer rows, or has a lower Cohen's kappa (agreement corrected for chance).
MIN_ROWS = 30
MIN_KAPPA = 0.4
# A row is listed as a difference if its score is further than this from its label: one step of a five-point scale.
MAX_SCORE_GAP = 0.25


class Orders(Record, frozen=True):
    """Counts of the pairs in which the judge chose the preferred answer, with the answers as given and swapped.

    A pair is `consistent` if the judge made the same choice in both orders, whether right or wrong.
    """

    right_as_given: int
    right_swapped: int
    right_in_both: int
    consistent: int
    kappa_as_given: float | None
    kappa_swapped: float | None


class Difference(Record, frozen=True):
    """A row on which the judge and the label differ.

    For a pair, `label` and `score` run from 0 (the second output is better) to 1 (the first is). A row that could not
    be judged has no `score`, and has the error as its `reason`. `judges` has each judge's own score.
    """

    place: Text
    id: Text
    input: str | list[dict[str, Any]]
    outputs: list[str]
    label: float
    score: float | None
    reason: Text
    judges: dict[str, float]


class JudgeResult(Record, frozen=True):
    """The calibration of one metric. A statistic or a bias is None if it cannot be computed from the rows."""

    metric: str
    kind: LabelKind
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
    """The result of `calibrate`. `reasons` say why it failed, and `skipped` counts rows with no label or a tie."""

    format: Literal[1] = 1
    passed: bool
    reasons: list[Text]
    warnings: list[Text]
    skipped: int
    metrics: list[JudgeResult]
    spent: Spent


class Improvement(Calibration, frozen=True):
    """The result of `calibrate --improve`: the verdict on the new `rubric`, whose `gain` is in macro-F1.

    `before` and `after` are on the held-out rows. If no rubric did better on train, `before` is on the train rows.
    `passed` says that the verdict is `confirmed`, and `metrics` is empty.
    """

    run: str
    verdict: Verdict
    before: JudgeResult
    after: JudgeResult | None
    gain: Gain | None
    rubric: str | None


class Sheet(Record, frozen=True):
    """The result of `calibrate --sample`: the file that was written for a person to label."""

    format: Literal[1] = 1
    out: str
    rows: int
    spent: Spent
    warnings: list[Text]


def assess(
    kind: LabelKind, judged: Sequence[JudgedRow], judges: list[str], biases: dict[str, Bias | None]
) -> JudgeResult:
    """Returns one metric's result. It passes if no row has an error and it reaches MIN_AGREEMENT."""
    answered = [(row, judgement) for row, judgement in judged if not judgement.error]
    correlation = _rank_correlation([row.label for row, _ in answered], [judgement.score for _, judgement in answered])
    orders = None
    if kind == "pairs":
        preferred = [_preferred_output(row) for row, _ in judged]
        as_given = [judgement.winners[0] for _, judgement in judged]
        swapped = [judgement.winners[1] for _, judgement in judged]
        orders = count_orders(preferred, as_given, swapped)
        agreement = _agreement(preferred + preferred, as_given + swapped)
        kappa = orders.kappa_as_given
    else:
        people = [passes(row.metric, row.label) if kind == "score" else bool(row.label) for row, _ in answered]
        judge = [passes(row.metric, judgement.score) for row, judgement in answered]
        agreement = _agreement(people, judge)
        kappa = _cohens_kappa(people, judge)
    deciding_figure = correlation if kind == "score" else agreement
    agrees_enough = deciding_figure is not None and deciding_figure >= MIN_AGREEMENT - ROUNDING
    return JudgeResult(
        metric=judged[0][0].name,
        kind=kind,
        judges=judges,
        rows=len(judged),
        errors=len(judged) - len(answered),
        passed=len(answered) == len(judged) and agrees_enough,
        agreement=agreement,
        kappa=kappa,
        correlation=correlation,
        orders=orders,
        biases=biases,
        differences=[_difference(row, judgement) for row, judgement in judged if _differs(kind, row, judgement)],
    )


def count_orders(preferred: Sequence[int], as_given: Sequence[Winner], swapped: Sequence[Winner]) -> Orders:
    """Compares the judge's winners in each order with the outputs that people `preferred` (1 or 2)."""
    rows = list(zip(preferred, as_given, swapped, strict=True))
    return Orders(
        right_as_given=sum(label == first for label, first, _ in rows),
        right_swapped=sum(label == second for label, _, second in rows),
        right_in_both=sum(label == first == second for label, first, second in rows),
        consistent=sum(first == second for _, first, second in rows),
        kappa_as_given=_cohens_kappa(preferred, as_given),
        kappa_swapped=_cohens_kappa(preferred, swapped),
    )


def failures(result: JudgeResult) -> Iterator[Notice]:
    """Yields the reasons why a metric failed its calibration."""
    is_score = result.kind == "score"
    measure = Notice("calibration.measure_correlation" if is_score else "calibration.measure_agreement")
    figure = result.correlation if is_score else result.agreement
    if result.errors:
        first = next(difference for difference in result.differences if difference.score is None)
        yield Notice(
            "calibration.errors",
            metric=result.metric,
            errors=result.errors,
            rows=result.rows,
            place=first.place,
            error=first.reason,
        )
    if figure is None and result.errors < result.rows:
        yield Notice("calibration.all_the_same", metric=result.metric, measure=measure)
    elif figure is not None and figure < MIN_AGREEMENT - ROUNDING:
        yield Notice("calibration.too_low", metric=result.metric, measure=measure, figure=figure, least=MIN_AGREEMENT)


def weakness(result: JudgeResult) -> Notice | None:
    """Returns why a pass is weak evidence. Returns None for a sound pass, and for a failure."""
    if not result.passed:
        return None
    if result.kind == "score" and (result.agreement or 0) < MIN_AGREEMENT - ROUNDING:
        return Notice("calibration.weak_threshold", agreement=result.agreement or 0)
    if result.kind != "score" and (result.kappa or 0) < MIN_KAPPA:
        return Notice("calibration.weak_kappa")
    if result.rows < MIN_ROWS:
        return Notice("calibration.weak_rows", rows=result.rows, least=MIN_ROWS)
    return None


def cautions(result: JudgeResult) -> Iterator[Notice]:
    """Yields the warnings about a metric: a weak pass, and each notable bias."""
    if weak := weakness(result):
        yield Notice("calibration.caution", metric=result.metric, weakness=weak)
    for name, bias in result.biases.items():
        if bias and bias.notable:
            yield Notice(
                "calibration.biased",
                metric=result.metric,
                bias=Notice(f"calibration.bias_{name}"),
                shift=bias.shift,
                rows=bias.rows,
            )


def _agreement(people: Sequence[Hashable], judge: Sequence[Hashable]) -> float | None:
    """Returns the share of agreement over the rows that the judge answered. None if there are none."""
    matches = [label == verdict for label, verdict in zip(people, judge, strict=True) if verdict is not None]
    return fmean(matches) if matches else None


def _cohens_kappa(people: Sequence[Hashable], judge: Sequence[Hashable]) -> float | None:
    """Returns Cohen's kappa: 0 for chance agreement, 1 for full. None if all labels and verdicts are the same."""
    # Imported late, as is SciPy: each takes a second to load.
    from sklearn.metrics import cohen_kappa_score

    pairs = [(label, verdict) for label, verdict in zip(people, judge, strict=True) if verdict is not None]
    if len({value for pair in pairs for value in pair}) < 2:
        return None
    return float(cohen_kappa_score(*zip(*pairs, strict=True)))


def _rank_correlation(people: Sequence[float], judge: Sequence[float]) -> float | None:
    """Returns Spearman's correlation. None if either side has only one value."""
    from scipy.stats import spearmanr

    if len(set(people)) < 2 or len(set(judge)) < 2:
        return None
    return float(spearmanr(people, judge).statistic)


def _preferred_output(row: LabelledRow) -> int:
    return 1 if row.label == 1 else 2


def _differs(kind: LabelKind, row: LabelledRow, judgement: RowJudgement) -> bool:
    """Returns whether to list a row as a difference: it has an error, or the judge disagrees with its label."""
    if judgement.error:
        return True
    if kind == "pairs":
        return any(winner != _preferred_output(row) for winner in judgement.winners)
    judge_passes = passes(row.metric, judgement.score)
    if kind == "yes/no":
        return bool(row.label) != judge_passes
    return abs(row.label - judgement.score) > MAX_SCORE_GAP + ROUNDING or passes(row.metric, row.label) != judge_passes


def _difference(row: LabelledRow, judgement: RowJudgement) -> Difference:
    return Difference(
        place=row.place,
        id=row.case.id,
        input=row.case.input,
        outputs=list(row.outputs),
        label=row.label,
        score=None if judgement.error else judgement.score,
        reason=judgement.error or judgement.reason,
        judges=dict(judgement.judges),
    )
