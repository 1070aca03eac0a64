"""What `calibrate` returns."""

from typing import Any, Literal

from promptvet.results import Record, Spent


class Orders(Record, frozen=True):
    """Counts of pairs. A `consistent` pair ends the same way in both orders."""

    right_as_given: int
    right_swapped: int
    right_in_both: int
    consistent: int
    kappa_as_given: float | None
    kappa_swapped: float | None


class Bias(Record, frozen=True):
    """`shift` is what a trait that should count for nothing adds to a score, on average."""

    rows: int
    shift: float
    notable: bool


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
