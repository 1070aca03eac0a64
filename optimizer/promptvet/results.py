"""The results that the commands return. `--json` prints these objects, so their fields are a public format.

The fields use these terms:

- Train and holdout: the two sets of test cases. A search sees only the train cases.
- Baseline: the prompt, model and parameters that the user started with.
- Trial: one candidate with its scores on the train cases. A proposer is what wrote the candidate.
- Winner: the best candidate on the train cases, which is then compared with the baseline on the held-out cases.
- Attempt: one answer of the agent to one case.
- Objective: the figure that a search maximises. By default, it is the mean score.
- Veto: a metric that no answer may fail, however high the score.

For example:

    result = promptvet.optimize("experiment.yaml")
    if result.verdict == "confirmed":
        print(result.gain.mean, result.winner.prompts["main"])
"""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field

from promptvet.notices import Text
from promptvet.records import Attempt, Record

if TYPE_CHECKING:
    from pandas import DataFrame

Verdict = Literal["vetoed", "unchanged", "regressed", "confirmed", "overfit", "inconclusive"]
"""The conclusion of `optimize`, `vet` or `confirm`. It is the first of these that applies:

- `vetoed`: the best candidate breaks a veto.
- `unchanged`: no candidate beat the baseline on the train cases.
- `regressed`: the winner is significantly worse, on held-out or train cases, or it breaks a case from `cases add`.
- `confirmed`: the held-out cases prove the run's claim.
- `overfit`: the gain on the train cases did not carry over to the held-out cases.
- `inconclusive`: the cases prove nothing either way, or the scores are in doubt.
"""
ClaimName = Literal["better", "no_worse", "cheaper"]
"""What a run tries to prove about its winner, compared with the baseline."""
Where = Literal["prompt", "knowledge", "rule_or_tool", "case"]
"""Where the fix for a failure probably belongs."""
PriceSource = Literal["experiment", "table"]
"""Whether a price is the model's own `price`, or the provider's list price from the built-in table."""
Prompts = dict[str, str | list[dict[str, Any]]]
"""Each part of a prompt by its name: a text, or a list of chat messages."""


# Scores and costs, which every run has


class SliceSummary(Record, frozen=True):
    """The scores on one slice: the cases that share a field's value, such as those whose `language` is "fr"."""

    cases: int
    score: float | None
    pass_rate: float | None


class Summary(Record, frozen=True):
    """One version's scores on a set of cases.

    In an `eval`, means leave out the cases with errors, and are None if none is left. In a verdict, the score, the pass
    rate and the objective are over the same cases for both sides: an error scores 0, and the baseline's makes a tie.

    Attributes:
        metrics: Each metric's mean score.
        fields: For each `json-match` metric, its accuracy on each field. The JSON has it only if there are any.
        vetoes: How many cases break each veto.
        slices: The scores by slice field, and then by its value.
        pass_at_k: The chance that at least one of k attempts passes, by k.
        pass_hat_k: The chance that all of k attempts pass, by k.
        confusion: The attempts by expected label, and then by given label. Only a label objective has it.
        disagreements: For each judged metric, how many cases the judges of its panel scored differently.
        flaky: The ids of the cases that passed in some attempts and failed in others.
    """

    cases: int
    errors: int
    score: float | None
    pass_rate: float | None
    objective: float | None
    metrics: dict[str, float | None]
    fields: dict[str, dict[str, float]] = Field(default_factory=dict, exclude_if=lambda fields: not fields)
    vetoes: dict[str, int]
    slices: dict[str, dict[str, SliceSummary]]
    pass_at_k: dict[str, float]
    pass_hat_k: dict[str, float]
    confusion: dict[str, dict[str, int]] | None
    disagreements: dict[str, int]
    flaky: list[str]


class Gain(Record, frozen=True):
    """A paired difference, such as the winner's objective minus the baseline's on the held-out cases.

    `low` and `high` are one-sided confidence bounds, each at `alpha`, so with an alpha of 0.05 they form a 90%
    interval. `better` and `worse` count the independent cases that improved and that got worse.
    """

    mean: float
    low: float
    high: float
    better: int
    worse: int
    alpha: float


class Share(Record, frozen=True):
    """One model's share of the cost in one role, such as "agent" or "judge". `model` can be None for a user's agent."""

    role: str
    model: str | None
    calls: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    price_source: PriceSource | None = None


class Spent(Record, frozen=True):
    """What a command has cost. `calls` excludes the `cached` calls, and `usd` is None if any price is unknown."""

    calls: int
    cached: int
    input_tokens: int
    output_tokens: int
    usd: float | None
    seconds: float
    shares: list[Share]


class Failure(Record, frozen=True):
    """A failing case, as an example of its cause."""

    id: str
    input: str | list[dict[str, Any]]
    output: str | None
    reason: Text


class Cause(Record, frozen=True):
    """A group of train `cases` that fail the same `metrics`. `where` says what probably needs fixing."""

    where: Where
    metrics: list[str]
    cases: list[str]
    examples: list[Failure]


class Tracking(Record, frozen=True):
    """A run's place in MLflow. The ids are None if MLflow could not be reached."""

    uri: str
    experiment_id: str | None = None
    run_id: str | None = None


# `eval`


class EvalResult(Record, frozen=True):
    """The result of `eval`: one version's scores, and whether they pass the gate (the run's pass/fail conditions).

    Attributes:
        reasons: Why the gate failed, if it did.
        cases: Every attempt, in the order of the cases' ids.
        newly_failing: The ids of the cases that passed in the `--baseline` file, and fail now.
        diagnosis: The failing train cases, grouped by probable cause.
        fresh_replies: How many of the agent's replies were not cached. It is None for recorded replies.
        gated: Whether the run had a `gate` or a `--baseline` to pass.
    """

    in_repr: ClassVar[tuple[str, ...]] = ("run", "split", "outcome", "score")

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
    gated: bool = False
    warnings: list[Text] = []

    @property
    def outcome(self) -> str:
        """The result in one word: "errors" if any case has one, or else "passed" or "failed"."""
        if self.summary.errors:
            return "errors"
        return "passed" if self.passed else "failed"

    @property
    def score(self) -> float | None:
        """The mean score, as in `summary`."""
        return self.summary.score

    def to_pandas(self) -> "DataFrame":
        """Returns a row for each attempt. A hidden case has its id and its scores, and no text."""
        from promptvet.outputs import notebook

        return notebook.attempts_frame(self.cases)

    def _repr_html_(self) -> str:
        from promptvet.outputs import notebook

        return notebook.as_html(self)


# `optimize`, `vet` and `confirm`


class Side(Record, frozen=True):
    """One side of the comparison, baseline or winner, with its scores. `holdout` is None if it was not tested there.

    After a search, `train` may be for a sample of the train cases, which is the same for both sides.
    """

    prompts: Prompts
    model: str | None
    params: dict[str, Any]
    train: Summary
    holdout: Summary | None


class Saving(Record, frozen=True):
    """How much less the winner cost on the held-out cases: in USD if the replies have prices, or else in tokens."""

    percent: float
    usd_per_1000: float | None = None
    tokens_per_1000: float | None = None


class SavedScores(Record, frozen=True):
    """The `--baseline` file whose scores stood in for the baseline. `model` is None if the file does not name it."""

    file: str
    model: str | None
    saved_on: str
    days_old: int


class AnchorTest(Record, frozen=True):
    """The test against the anchor: the earlier version, from `run`, that every "no worse" must also hold against.

    `gain` is None if the anchor is the baseline itself. `reset` says that this run made it so, in place of another.
    """

    run: str
    gain: Gain | None = None
    reset: bool = False


class TrialResult(Record, frozen=True):
    """A candidate with its results on the train cases that it was scored on. The baseline is number 0.

    Attributes:
        candidate: A hash of the prompts, model and parameters.
        parent: The number of the trial that this candidate was derived from.
        change: How the candidate differs from its parent.
        calls: How many calls the run had made by then, cached calls included.
        kept: Whether the search accepted the candidate as its best so far.
        why: Why the candidate was kept or dropped.
        tokens: The total tokens of the candidate's replies.
        usd: The total cost of those replies.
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


class BlindScore(Record, frozen=True):
    """The objective of the `baseline` and the `winner` on train `cases` that the proposer model had not read.

    `trial` is the one that was measured: the winner, or its last ancestor from before the proposer read every case.
    It was chosen on these cases, so its score there is still a little high.
    """

    trial: int
    cases: int
    baseline: float
    winner: float


class Worth(Record, frozen=True):
    """The value of one rule or few-shot example that the search added, measured by removing it from the prompt.

    Attributes:
        part: The part of the prompt that it is in.
        text: The rule, or the example's input.
        gain: How far the objective falls without it. None if the search did not measure that.
        violations: How many more veto violations there are without it.
        cases: How many train cases it was measured on.
    """

    part: str
    kind: Literal["rule", "example"]
    text: str
    gain: float | None
    violations: int
    cases: int


class FrontPoint(Record, frozen=True):
    """A trial on the Pareto front of quality, cost and latency, measured on the train `cases` that it saw.

    `tokens` and `usd` are the mean for one reply, and `latency_ms` is the median.
    """

    trial: int
    model: str | None
    objective: float
    cases: int
    tokens: float
    usd: float | None
    latency_ms: float | None


class Suspect(Record, frozen=True):
    """A train case that may be mislabelled: its expected answer contradicts the rules that the proposer inferred."""

    id: str
    input: str | list[dict[str, Any]]
    expected: Any
    why: Text


class PartCost(Record, frozen=True):
    """What a part costs, from `vet --without`. Each pair is for one reply: without the part, and then with it.

    The figures are from the train cases. `tokens` and `usd` are means, and are None unless the agent reports its usage.
    `latency_ms` has the medians.
    """

    part: str
    chars: int
    tokens: tuple[float, float] | None
    usd: tuple[float, float] | None
    latency_ms: tuple[float, float] | None


class OptimizeResult(Record, frozen=True):
    """The result of `optimize` or `confirm`: a verdict, with the evidence for it.

    Attributes:
        reasons: Why the verdict is what it is. The main reason is first.
        winner: The candidate that was tested on the held-out cases, if any was.
        trials: How many candidates were tried.
        front: The Pareto front of the trials.
        pieces: What each added rule and example is worth.
        diagnosis: Why train cases still fail.
        learned: The changes that led from the baseline to the winner.
        claim: What `confirmed` means in this run.
        generated_cases: Of the held-out cases that the verdict rests on, how many a model wrote.
        winner_trial: The winner's number among the trials.
        anchor: How the winner of a claim with a margin compares with the anchor.
        code_diff: With `vet --against`, the git diff of the agent's code since that revision, if any of it changed.
        without: With `vet --without`, what the part costs. What it adds is the `gain`.
        blind: The score on train cases that the proposer model had not read, if a rewrite won there.
        unspent_calls: How many calls the search left of its budget, if it had nothing more worth trying.
    """

    in_repr: ClassVar[tuple[str, ...]] = ("run", "verdict", "claim", "gain")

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
    generated_cases: int = 0
    winner_trial: int | None = None
    anchor: AnchorTest | None = None
    code_diff: str | None = None
    without: PartCost | None = None
    blind: BlindScore | None = None
    unspent_calls: int | None = None
    warnings: list[Text] = []

    def to_pandas(self, rows: Literal["cases", "trials"] = "cases") -> "DataFrame":
        """Returns a row for each case or each trial, from the journal. A held-out case has only its id and scores."""
        from promptvet.outputs import notebook

        return notebook.frame_of_run(self.run, rows)

    def _repr_html_(self) -> str:
        from promptvet.outputs import notebook

        return notebook.as_html(self)


class Challenger(Record, frozen=True):
    """A prompt and model that the user gave `vet` to try, with its results on the train cases.

    `gain`, `fixed` and `broke` are relative to the baseline. Only the `chosen` challenger goes on to the held-out
    cases. `usd_per_1000` and `tokens_per_1000` are per 1,000 replies, and `latency_ms` is the median for one reply.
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


class TrainFlip(Record, frozen=True):
    """A train case that a challenger fixed or broke, with the worst attempt of the baseline and of the challenger."""

    id: str
    change: Literal["fixed", "broke"]
    before: Attempt
    after: Attempt


class VetResult(OptimizeResult, frozen=True):
    """The result of `vet`: a verdict on the best of its `challengers`. With `--train-only`, `flips` are that one's."""

    challengers: list[Challenger]
    flips: list[TrainFlip] = []


# `validate` and `export`


class ModelPrice(Record, frozen=True):
    """A model's price in USD per million tokens, for a short request. If it is unknown, only `model` is set."""

    model: str
    source: PriceSource | None = None
    input: float | None = None
    output: float | None = None


class Ping(Record, frozen=True):
    """A model's answer to `validate --ping`, in one role. A user's agent may have no model."""

    model: str | None
    role: str
    calls: int
    latency_ms: float
    usd: float | None


class Validation(Record, frozen=True):
    """The result of `validate`: the train/holdout split, what a search would cost, and what it could prove.

    Attributes:
        lock: The path of the lock file, which pins the split.
        expected_from: Whether `expected_usd` assumes typical reply lengths, or uses those of earlier runs.
        smallest_gain: The smallest gain that the held-out cases could confirm if every case gained equally. None if
            there are too few cases to confirm any gain.
        veto_rate_bound: How often a veto could still be broken in truth, if no held-out case breaks it.
        ready_for: The command that can run next: "eval" if there is nothing to search, "vet" if every case is held
            out, and None if a search is intended but cannot run.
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
    ready_for: Literal["optimize", "vet", "eval"] | None = "optimize"
    warnings: list[Text]


class ExportResult(Record, frozen=True):
    """The result of `export`: what was written, or with `--check`, what has changed since.

    Attributes:
        to: The folder that the names start from. For an export in place, it is the experiment's.
        files: The SHA-256 of each file by its name, and of each string by `file::KEY`.
        changed: The names of those that no longer match, and of the text files added to a folder part.
        experiment_keys: The keys in which the `experiment` file differed from the winner.
        experiment_updated: Whether the winner's values for those keys were written into that file.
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
