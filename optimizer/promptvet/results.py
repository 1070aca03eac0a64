"""What the commands return. `--json` prints these objects."""

from typing import Any, Literal

from promptvet.notices import Text
from promptvet.records import Attempt, Record

ClaimName = Literal["better", "no_worse", "cheaper"]


class Saving(Record, frozen=True):
    """How much less the winner cost on the held-out cases. In USD if every reply has a price, and else in tokens."""

    percent: float
    usd_per_1000: float | None = None
    tokens_per_1000: float | None = None


class SavedScores(Record, frozen=True):
    """The `--baseline` file that stood in for the baseline. `model` is None if the file does not name it."""

    file: str
    model: str | None
    saved_on: str
    days_old: int


class Lesson(Record, frozen=True):
    """One change on the way to the winner, with the ids of the train cases that it `fixed` and `broke`.

    `findings` are the proposer model's own words, and are empty for a change that no model wrote.
    """

    trial: int
    proposer: str
    change: Text
    findings: str
    fixed: list[str]
    broke: list[str]


class Suspect(Record, frozen=True):
    """A train case whose expected answer contradicts the policy that the proposer found."""

    id: str
    input: str | list[dict[str, Any]]
    expected: Any
    why: Text


Verdict = Literal["vetoed", "unchanged", "regressed", "confirmed", "overfit", "inconclusive"]
Where = Literal["prompt", "knowledge", "rule_or_tool", "case"]
Prompts = dict[str, str | list[dict[str, Any]]]


class SliceSummary(Record, frozen=True):
    cases: int
    score: float | None
    pass_rate: float | None


class Summary(Record, frozen=True):
    """Means leave out the cases with errors, and are None when no case is left.

    `confusion` counts attempts by expected label, then by given label. Only label objectives have it.
    `disagreements` counts, for each judged metric, the cases that its panel's judges scored differently.
    `flaky` lists the cases that passed in some attempts and failed in others.
    """

    cases: int
    errors: int
    score: float | None
    pass_rate: float | None
    objective: float | None
    metrics: dict[str, float | None]
    vetoes: dict[str, int]
    slices: dict[str, dict[str, SliceSummary]]
    pass_at_k: dict[str, float]
    pass_hat_k: dict[str, float]
    confusion: dict[str, dict[str, int]] | None
    disagreements: dict[str, int]
    flaky: list[str]


PriceSource = Literal["experiment", "table"]
"""Whether a price is the model's own `price`, or the provider's list price from the built-in table."""


class Share(Record, frozen=True):
    """What one model cost as the "agent", the "proposer" or a "judge". An agent of the user's may have no model."""

    role: str
    model: str | None
    calls: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    price_source: PriceSource | None = None


class Spent(Record, frozen=True):
    """`calls` leaves out the `cached` ones. `usd` is None where a price is unknown."""

    calls: int
    cached: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    seconds: float
    shares: list[Share]


class Failure(Record, frozen=True):
    id: str
    input: str | list[dict[str, Any]]
    output: str | None
    reason: Text


class Cause(Record, frozen=True):
    """Train `cases` that fail the same `metrics`, and `where` their fix probably belongs."""

    where: Where
    metrics: list[str]
    cases: list[str]
    examples: list[Failure]


class Tracking(Record, frozen=True):
    """Where a run is in MLflow. The ids are None if MLflow could not be reached."""

    uri: str
    experiment_id: str | None = None
    run_id: str | None = None


class EvalResult(Record, frozen=True):
    """`fresh_replies` counts the agent's replies that were not cached. It is None for recorded ones."""

    format: Literal[1] = 1
    run: str
    split: str
    prompts: Prompts
    model: str | None
    params: dict[str, Any]
    passed: bool
    reasons: list[Text]
    summary: Summary
    spent: Spent
    cases: list[Attempt]
    newly_failing: list[str]
    diagnosis: list[Cause]
    mlflow: Tracking
    fresh_replies: int | None = None
    warnings: list[Text] = []

    @property
    def outcome(self) -> str:
        return "errors" if self.summary.errors else "passed" if self.passed else "failed"


class Side(Record, frozen=True):
    prompts: Prompts
    model: str | None
    params: dict[str, Any]
    train: Summary
    holdout: Summary | None


def changed_settings(before: EvalResult | Side, after: EvalResult | Side) -> list[tuple[str, Any, Any]]:
    """The model and each parameter that differs: its name, and both values."""
    old, new = ({"model": each.model, **each.params} for each in (before, after))
    return [(name, old.get(name), new.get(name)) for name in old | new if old.get(name) != new.get(name)]


class Gain(Record, frozen=True):
    """The winner's objective less the baseline's on the held-out cases. Each bound holds at `alpha`."""

    mean: float
    low: float
    high: float
    better: int
    worse: int
    alpha: float


class Breach(Record, frozen=True):
    """A veto that has more violations than it allows, on train or on the held-out cases."""

    veto: str
    held_out: bool
    violations: int
    baseline_violations: int
    description: Text

    @property
    def is_acceptable(self) -> bool:
        """Whether the baseline is no better, so that an export may set the veto aside."""
        return self.violations <= self.baseline_violations


class Decision(Record, frozen=True):
    """A verdict with its reasons. `without_vetoes` is the verdict that the other rules give."""

    verdict: Verdict
    without_vetoes: Verdict
    breaches: list[Breach]
    reasons: list[Text] = []

    def because(self, *reasons: str) -> "Decision":
        """Returns a copy with further reasons."""
        return self.model_copy(update={"reasons": [*self.reasons, *reasons]})


class Worth(Record, frozen=True):
    """A rule or an example that the search added. An example's `text` is its input.

    Without it, the objective on so many train `cases` falls by `gain`, and vetoes have so many more `violations`.
    `gain` is None if the budget left no calls to weigh it.
    """

    part: str
    kind: Literal["rule", "example"]
    text: str
    gain: float | None
    violations: int
    cases: int


class FrontPoint(Record, frozen=True):
    """A trial on the train `cases` that it saw: its mean tokens and USD, and its median latency, for one reply."""

    trial: int
    model: str | None
    objective: float
    cases: int
    tokens: float
    usd: float | None
    latency_ms: float | None


class OptimizeResult(Record, frozen=True):
    """`claim` is what `confirmed` means in this run. `winner_trial` is the winner's number among the trials."""

    format: Literal[1] = 1
    run: str
    verdict: Verdict
    reasons: list[Text]
    baseline: Side
    winner: Side | None
    gain: Gain | None
    trials: int
    spent: Spent
    mlflow: Tracking
    pieces: list[Worth] = []
    front: list[FrontPoint] = []
    diagnosis: list[Cause] = []
    learned: list[Lesson] = []
    suspects: list[Suspect] = []
    claim: ClaimName = "better"
    saving: Saving | None = None
    saved_scores: SavedScores | None = None
    # Of the held-out cases that the verdict rests on, how many a model wrote.
    generated_cases: int = 0
    winner_trial: int | None = None
    warnings: list[Text] = []


class TrialResult(Record, frozen=True):
    """A candidate with its results on the train cases that it saw. The baseline is number 0.

    `calls` are the run's so far, cached ones included.
    """

    number: int
    candidate: str
    parent: int | None
    proposer: str
    change: Text
    prompts: Prompts
    model: str | None
    params: dict[str, Any]
    calls: int
    kept: bool
    why: Text
    summary: Summary
    tokens: int
    usd: float | None
    cases: list[Attempt]


class ModelPrice(Record, frozen=True):
    """USD per million tokens, for a short request. All are None if the model has no price."""

    model: str
    source: PriceSource | None = None
    input: float | None = None
    output: float | None = None


class Ping(Record, frozen=True):
    """One model that answered in one role. An agent of the user's may have no model."""

    model: str | None
    role: str
    calls: int
    latency_ms: float
    usd: float | None


class Validation(Record, frozen=True):
    """`smallest_gain` is what the held-out cases could confirm with no noise; None if nothing.

    `ready_for` is "eval" for an experiment with nothing to search, and None if its search cannot run.
    `expected_from` says where the lengths of replies behind `expected_usd` came from.
    """

    format: Literal[1] = 1
    name: str
    cases: int
    train: int
    holdout: int
    lock: str
    metrics: list[str]
    vetoes: list[str]
    min_calls: int
    max_calls: int
    max_usd: float | None
    expected_calls: int = 0
    expected_usd: float | None = None
    expected_from: Literal["typical", "journal"] = "typical"
    prices: list[ModelPrice] = []
    pings: list[Ping] = []
    alpha: float
    smallest_gain: float | None
    veto_rate_bound: float | None
    ready_for: Literal["optimize", "eval"] | None = "optimize"
    warnings: list[Text]


class Challenger(Record, frozen=True):
    """One prompt on one model, on the train cases. `gain`, `fixed` and `broke` are against the baseline.

    Only the `chosen` one goes on to the held-out cases. `latency_ms` is the median for one reply.
    """

    name: Text
    model: str | None
    train: Summary
    gain: Gain | None
    usd_per_1000: float | None
    tokens_per_1000: float
    latency_ms: float | None
    fixed: list[str]
    broke: list[str]
    chosen: bool


class VetResult(OptimizeResult, frozen=True):
    challengers: list[Challenger]


class ExportResult(Record, frozen=True):
    """`files` maps each prompt file's name to its SHA-256. `changed` names those that no longer match.

    `experiment_keys` are those in which the `experiment` file differed from the winner.
    """

    format: Literal[1] = 1
    run: str
    verdict: Verdict
    to: str
    files: dict[str, str]
    changed: list[str]
    branch: str | None = None
    commit: str | None = None
    experiment: str | None = None
    experiment_keys: list[str] = []
    experiment_updated: bool = False
