"""The types in which the journal, the database of runs, stores a run. `Run` is the central one.

`home` is the folder that holds the journal.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, InstanceOf

from promptvet.config.prompts import Candidate
from promptvet.evaluation.objectives import MacroF1, Objective, Recall
from promptvet.notices import Text, kind_of, to_data
from promptvet.records import Attempt, Evaluation, ExampleBlock, Record
from promptvet.results import EvalResult, OptimizeResult, Prompts
from promptvet.runs.journal.hiding import HiddenCases
from promptvet.verdict.decision import Decision
from promptvet.verdict.looks import Look, scoring_parts
from promptvet_metrics import Case

Kind = Literal["eval", "optimize", "vet", "confirm"]
# The kinds of run that end in a verdict.
VERDICT_RUNS = ("optimize", "vet", "confirm")

# `calibrate --improve` runs an experiment that has no file. Its path is the user's experiment's, with this suffix.
TUNING_SUFFIX = ".rubric.tuning"

SQLITE = "sqlite:///"


class Endpoint(Record, frozen=True):
    """How to reach a model. `id` is the name that its server knows it by."""

    name: str
    id: str
    base_url: str | None


class Dropped(Record, frozen=True):
    """A proposal that was refused before any call was spent on it."""

    proposer: str
    why: Text


@dataclass(frozen=True)
class Findings:
    """The data behind a verdict that is not in the public result.

    `train` and `holdout` map "baseline" and "winner" to their evaluations. Without a winner, there is only
    `train["baseline"]`, and no `look`. `train_keys` hash the train cases, and `endpoint` is the winner's model.
    `unscored` are the train cases that a search could read and did not score: only their input and expected answer.
    `example_blocks` say, by part, where a search wrote examples into the winner's text. Earlier releases kept none.
    """

    decision: Decision
    train_gain: float
    train_keys: list[str]
    train: dict[str, Evaluation]
    holdout: dict[str, Evaluation]
    look: Look | None
    endpoint: Endpoint | None
    dropped: list[Dropped]
    unscored: list[Case] = field(default_factory=list)
    example_blocks: dict[str, ExampleBlock] = field(default_factory=dict)


class RunHeader(BaseModel):
    """What is known of a run from its start. A header is small, so listing every run's header is cheap."""

    id: str
    kind: Kind
    name: str
    experiment: str
    """The path of the experiment file."""
    started: float
    fingerprint: dict[str, str]
    """A hash of each part of the experiment that a result depends on."""
    objective: str
    objective_fields: dict[str, str | bool]
    """The objective's dataclass fields, for `build_objective`."""
    files: dict[str, str]
    """The name of each prompt part's file."""
    places: dict[str, str] = {}
    """The experiment's `prompt` setting, which says where each part lives. A run of an earlier release has none."""
    export_to: str | None
    tracking_uri: str
    state: Literal["running", "stopped", "finished"] = "running"
    seconds: float = 0
    warnings: list[Text] = []
    options: list[str] = []
    """The command-line options with which to resume the run."""
    split: str | None = None
    """Which cases an `eval` scored."""
    against: str | None = None
    """The git commit that the baseline is from, with `vet --against`."""
    against_url: str | None = None
    """Where the agent of that commit is served."""
    alpha: float | None = None
    """The significance level that was assumed when choosing the winner."""
    inherited: Prompts | None = None
    """The best prompt so far of an unfinished search that was migrated. The resumed search must try it."""
    finalist: Candidate | None = None
    """The winner of a migrated search whose held-out test had begun. A resume finishes that test, with no search."""
    search: str | None = None
    """For a `confirm`, the id of the run whose winner it tests."""
    cases_file: str | None = None
    """For a `confirm`, the path of the file of fresh cases."""
    seal: str | None = None
    """The salt of the cipher under which the run's text is stored, if its held-out cases are sealed."""

    @property
    def tunes_rubric(self) -> bool:
        """Whether the run is of `calibrate --improve`, so that its winner is a rubric and not the user's prompt."""
        return self.experiment.endswith(TUNING_SUFFIX)

    @property
    def scored_by(self) -> dict[str, str]:
        """The parts of the fingerprint that give a score its meaning."""
        return scoring_parts(self.fingerprint)

    def build_objective(self) -> Objective:
        """Returns the run's objective, ready to measure its cases again."""
        fields: dict[str, Any] = self.objective_fields
        if "label" in fields:
            return Recall(**fields)
        return MacroF1(**fields) if "of" in fields else Objective(**fields)


class Run(RunHeader):
    """A whole run. Once it has finished it has a `result`, with `findings` for a verdict or else an `evaluation`.

    It holds the text of held-out cases, so whatever is printed or written must come from `visible`.
    """

    result: OptimizeResult | EvalResult | None = None
    findings: InstanceOf[Findings] | None = None
    evaluation: InstanceOf[Evaluation] | None = None
    held_out: list[str] = []
    """The ids of the held-out cases in an `eval` of both splits."""
    hidden: list[str] = []
    """The ids of the held-out cases that an `eval` scored and did not show. Only `evaluation` has their text."""
    revealed: list[str] = []
    """The ids of the sealed cases that the key's holder has asked to see. They are never stored."""

    def add_warnings(self, warnings: Iterable[str]) -> bool:
        """Adds warnings to the run and its result, without duplicates. Returns whether any was new."""
        before = len(self.warnings)
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))
        if self.result:
            self.result = self.result.model_copy(update={"warnings": self.warnings})
        return len(self.warnings) > before

    def broken_vetoes(self) -> set[str]:
        """Returns the names of the vetoes that a finished run breaks."""
        if self.findings:
            return {breach.veto for breach in self.findings.decision.breaches}
        assert self.result
        failures = [to_data(reason) for reason in self.result.reasons if kind_of(reason) == "gate.veto"]
        return {failure["arguments"]["breach"]["arguments"]["veto"] for failure in failures}

    def hidden_violators(self) -> list[str]:
        """Returns the ids of the hidden cases that count against a broken veto, by a violation or by an error."""
        broken = self.broken_vetoes()
        return [
            result.case.id
            for result in self.hidden_cases().results
            if any(result.vetoes[veto] or result.error for veto in broken & result.vetoes.keys())
        ]

    def hidden_cases(self) -> HiddenCases:
        """Returns the cases that must not be shown. A verdict shows those that break a veto, unless they are sealed."""
        if self.findings and self.findings.holdout:
            results = self.findings.holdout["winner"].results
            shows = self.findings.decision.shows
            ids = {case_id for case_id, result in results.items() if self.seal or not shows(result)}
            others = list(self.findings.train["winner"].results.values())
        else:
            results = self.evaluation.results if self.evaluation else {}
            ids = set(self.hidden)
            others = []
        ids.difference_update(self.revealed)
        others += [result for case_id, result in results.items() if case_id not in ids]
        hidden = [result for case_id, result in results.items() if case_id in ids]
        return HiddenCases(ids, hidden, others, are_sealed=bool(self.seal))

    def visible(self) -> "Run":
        """Returns a copy without the text of the hidden cases.

        Its stored figures are right, but new ones that need an expected answer must be computed from the run itself.
        """
        hidden = self.hidden_cases()
        findings = self.findings
        if findings and findings.look:
            judged = [
                case._replace(text="", expected=None) if case.id in hidden.ids else case for case in findings.look.cases
            ]
            reasons = list(map(hidden.reason, findings.decision.reasons))
            findings = replace(
                findings,
                decision=findings.decision.model_copy(update={"reasons": reasons}),
                holdout={side: hidden.evaluation(evaluation) for side, evaluation in findings.holdout.items()},
                look=findings.look.model_copy(update={"cases": judged}),
            )
        evaluation = self.evaluation and hidden.evaluation(self.evaluation)
        return self.model_copy(update={"result": self.visible_result(), "findings": findings, "evaluation": evaluation})

    def visible_result(self) -> OptimizeResult | EvalResult | None:
        """Returns the result of `visible`."""
        result = self.result
        hidden = self.hidden_cases()
        if not result or not hidden.ids:
            return result
        result = result.model_copy(update={"reasons": list(map(hidden.reason, result.reasons))})
        if isinstance(result, EvalResult):
            return result.model_copy(
                update={"cases": hidden.attempts(result.cases), "summary": hidden.summary(result.summary)}
            )
        sides = {
            name: side.model_copy(update={"holdout": hidden.summary(side.holdout)})
            for name, side in (("baseline", result.baseline), ("winner", result.winner))
            if side and side.holdout
        }
        return result.model_copy(update=sides)

    def visible_attempts(self) -> list[Attempt]:
        """Returns an `eval`'s attempts as its result gives them: those at `hidden` cases have no text."""
        assert self.evaluation
        return self.hidden_cases().attempts(self.evaluation.attempts)

    def final_evaluation(self) -> Evaluation:
        """Returns an `eval`'s results, or else the winner's: on train, then on the held-out cases that this run ran.

        A run without a winner gives the baseline's results on train.
        """
        if self.evaluation:
            return self.evaluation.sorted()
        assert self.findings
        train, look = self.findings.train, self.findings.look
        if not look:
            return train["baseline"]
        asked = self.findings.holdout["winner"].on(case.id for case in look.cases if case.was_asked)
        results = dict(train["winner"].results)
        for case_id, result in asked.results.items():
            # The fresh cases of a `confirm` may reuse the ids of train cases.
            results[f"{case_id} (held out)" if case_id in results else case_id] = result
        return Evaluation(asked.candidate, results)

    def final_attempts(self) -> list[Attempt]:
        """Returns the attempts of `final_evaluation`, in its order. Those at hidden cases have no text."""
        results = self.visible().final_evaluation().results
        return [attempt for result in results.values() for attempt in result.attempts]


def run_lock(run_id: str, home: Path) -> BaseFileLock:
    """Returns the lock that a run's process holds while it runs. Taking it raises Timeout at once if it is held."""
    return FileLock(home / "running" / run_id, timeout=0)


def is_running(run_id: str, home: Path) -> bool:
    """Returns whether a live process has the run. A killed run is still marked as running, but holds no lock."""
    try:
        with run_lock(run_id, home):
            return False
    except Timeout:
        return True


def local_uri(home: Path) -> str:
    """Returns the URI of the MLflow store that is kept beside the journal."""
    return f"{SQLITE}{(home / 'mlflow.db').as_posix()}"
