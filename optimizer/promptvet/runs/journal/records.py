"""What the journal keeps of a run. These shapes are part of its format."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, model_validator

from promptvet.evaluation.objectives import MacroF1, Objective, Recall
from promptvet.hashing import digest
from promptvet.notices import Language, Text, say
from promptvet.results import CaseResult, EvalResult, OptimizeResult, Prompts, VetResult
from promptvet.verdict.records import Decision

Kind = Literal["eval", "optimize", "vet", "confirm"]
SEARCHES = ("optimize", "vet", "confirm")
"""The kinds of run that end in a verdict."""


class Endpoint(BaseModel, frozen=True):
    """How to reach a model. `id` is the name that its server knows it by."""

    name: str
    id: str
    base_url: str | None


class Dropped(BaseModel, frozen=True):
    proposer: str
    why: str


class LookRecord(BaseModel, frozen=True):
    """What a later look needs of this one, beyond the held-out cases' results. Cases are by id.

    `asked` are the cases that this look ran; the others came from earlier looks. `texts` has all that the agent was
    shown, where that is more than the input. `costs` has each side's tokens and USD. `vetoes` hashes each veto's rule.
    `generated` are the cases that a model wrote.
    """

    number: int
    asked: list[str]
    texts: dict[str, str]
    costs: dict[str, dict[str, tuple[float, float | None]]]
    vetoes: dict[str, str]
    generated: list[str] = []


class VerdictRecord(BaseModel, frozen=True):
    """What a verdict rests on, beyond its result.

    The cases are by side ("baseline", "winner"). `known` hashes the train cases' contents and groups.
    """

    decision: Decision
    goal: Literal["quality", "cost"]
    train_gain: float
    endpoint: Endpoint | None
    train: dict[str, list[CaseResult]]
    holdout: dict[str, list[CaseResult]]
    dropped: list[Dropped]
    known: list[str]
    look: LookRecord | None = None


class Run(BaseModel):
    """`fingerprint` hashes each part of the experiment that a result depends on. `files` names each part's.

    A `confirm` has the `cases_file` that it read, and the `search` whose winner it tested. `objective_fields` are
    what it takes to measure the objective again. Early runs have none.

    `options` are those to resume it with, `against` is the commit of its baseline, and `alpha` is the one that its
    finalist was chosen for. `inherited` is the best prompt that an earlier release's search had found.

    The reasons of the `python_metrics` are the user's own words, and are never translated. An `eval` of both splits
    has the ids that are `held_out`.
    """

    id: str
    kind: Kind
    name: str
    experiment: str
    started: float
    fingerprint: dict[str, str]
    objective: str
    objective_fields: dict[str, str | bool] = {}
    files: dict[str, str]
    export_to: str | None
    tracking_uri: str
    state: Literal["running", "stopped", "finished"] = "running"
    seconds: float = 0
    result: VetResult | OptimizeResult | EvalResult | None = None
    findings: VerdictRecord | None = None
    cases_file: str | None = None
    search: str | None = None
    gate_reasons: list[Text] = []
    options: list[str] = []
    against: str | None = None
    alpha: float | None = None
    inherited: Prompts | None = None
    warnings: list[Text] = []
    held_out: list[str] = []
    python_metrics: list[str] = []

    @model_validator(mode="after")
    def _claim_of_an_early_run(self) -> Self:
        is_for_cost = self.findings and self.findings.goal == "cost"
        if is_for_cost and isinstance(self.result, OptimizeResult) and self.result.claim == "better":
            self.result = self.result.model_copy(update={"claim": "cheaper"})
        return self

    def add_warnings(self, more: Iterable[str]) -> bool:
        """Each is kept once, in the result too. Returns whether any was new."""
        before = len(self.warnings)
        self.warnings = list({each: each for each in (*self.warnings, *more)}.values())
        if self.result:
            self.result = self.result.model_copy(update={"warnings": list(self.warnings)})
        return len(self.warnings) > before

    def hash_of(self, part: str) -> str:
        """A run from before a key existed had it unset."""
        return self.fingerprint.get(part, digest(None))

    @property
    def scored_by(self) -> dict[str, str]:
        """The parts of the fingerprint that give a score its meaning."""
        parts = ("metrics", "judge", "pass_threshold", "objective", "simulated_user", "embedder")
        return {each: self.fingerprint[each] for each in parts if each in self.fingerprint}

    def reasons(self, language: Language) -> list[str]:
        """The result's reasons. An early run has them only as English text."""
        assert self.result
        return [say(each, language) for each in self.result.reasons]

    def final_cases(self) -> list[CaseResult]:
        """An `eval`'s cases, or those of the best candidate: train, then the held-out ones that this run asked."""
        if isinstance(self.result, EvalResult):
            return self.result.cases
        assert self.findings
        side = "winner" if "winner" in self.findings.train else "baseline"
        held_out, look = self.findings.holdout.get(side, []), self.findings.look
        asked = set(look.asked) if look else {each.id for each in held_out}
        return self.findings.train[side] + [each for each in held_out if each.id in asked]


def objective_of(run: Run) -> Objective:
    """An early run kept only its name. That is too little for a label objective, so the score stands in."""
    fields: dict[str, Any] = run.objective_fields
    if not fields:
        return Objective(run.objective if run.objective.startswith("pass") else "score")
    kind = Recall if "label" in fields else MacroF1 if "of" in fields else Objective
    return kind(**fields)
