"""What a run is asked to do: a loaded experiment, and the plan that says what to claim against which baseline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from promptvet.cases.lock import lock_path
from promptvet.cases.split import CaseSet
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import Model, Settings
from promptvet.evaluation.scoring import Scoring, summarize
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.results import ClaimName, SavedScores, Summary
from promptvet.verdict.decision import Claim
from promptvet_metrics import Case, Metric
from promptvet_metrics.records import digest


@dataclass(frozen=True)
class Experiment:
    """An experiment that is loaded and checked, with its cases split.

    `baseline` is its own prompt, model and parameters, and `variants` are the other prompts that it lists.
    """

    source: Source
    baseline: Candidate
    variants: dict[str, dict[str, Content]]
    metrics: dict[str, Metric]
    scoring: Scoring
    cases: CaseSet

    @property
    def settings(self) -> Settings:
        """Its keys, as the user wrote them."""
        return self.source.settings

    @property
    def lock_path(self) -> Path:
        """Where its lock file is."""
        return lock_path(self.source.path)

    def summarize(self, evaluation: Evaluation) -> Summary:
        """Returns an evaluation's figures, with this experiment's metrics and slices."""
        return summarize(evaluation, self.scoring, self.settings.cases.slices)

    def fingerprint(self) -> dict[str, str]:
        """Returns a hash of each thing that a result depends on. That leaves out budgets, keys, prices and speeds."""
        return dict(self._fingerprint)

    @cached_property
    def _fingerprint(self) -> dict[str, str]:
        settings = self.settings
        # Without defaults, so that a release that adds a key leaves earlier runs' hashes as they were.
        written = settings.model_dump(exclude_defaults=True)
        models = {
            alias: [model.name, model.base_url, model.params, *model.command]
            for alias, model in settings.models.items()
        }
        parts: dict[str, Any] = {
            "prompt": self.baseline.id,
            "template": settings.template,
            "models": [models],
            "cases": [[digest(asdict(case)) for case in side] for side in (self.cases.train, self.cases.holdout)],
            "metrics": {name: metric.identity() for name, metric in self.metrics.items()},
            "judge": [settings.endpoint(alias).name for alias in self.scoring.judge_models],
            "search": [written.get("search") or {}, self.variants, settings.proposer],
            "run.repeat": settings.run.repeat,
            "cases.slices": [settings.cases.slices, settings.cases.group_by],
            **{key: written.get(key) for key in ("agent", "history", "pass_threshold", "objective", "confirm")},
        }
        user = settings.simulated_user
        if user and settings.user_model:
            model = settings.endpoint(settings.user_model)
            parts["simulated_user"] = [_identity(model), user.goal, user.max_turns, user.stop]
        if self.scoring.embedder:
            parts["embedder"] = _identity(settings.endpoint(self.scoring.embedder))
        return {name: digest(value) for name, value in parts.items()}


def _identity(model: Model) -> list[Any]:
    return [model.name, model.params]


@dataclass(frozen=True)
class Baseline:
    """What the finalist is tested against: a candidate that is called, as it is now or as of a git `revision`."""

    candidate: Candidate
    revision: str | None = None

    @property
    def is_called(self) -> bool:
        """Whether its results come from running it. If not, they come from `saved_results`."""
        return True

    @property
    def origin(self) -> SavedScores | None:
        """Which file its scores are from, if it is not called."""
        return None

    def covers(self, case: Case) -> bool:
        """Returns whether it can have a score on a case."""
        return True

    def saved_results(self, ids: Iterable[str]) -> Evaluation | None:
        """Returns its results on some cases if they are known without a call."""
        return None

    def remarks(self, cases: Sequence[Case]) -> Iterator[Notice]:
        """Yields what a reader of the verdict should know about it."""
        yield from ()


@dataclass(frozen=True, kw_only=True)
class SavedBaseline(Baseline):
    """A baseline that is never called, such as a retired model. Its scores are from `eval --save-baseline`.

    `results` has every case. One that is not `covered` by the file has an error, and so is a tie.
    """

    results: Evaluation
    covered: frozenset[str]
    file: SavedScores

    @property
    def is_called(self) -> bool:
        """Always False."""
        return False

    @property
    def origin(self) -> SavedScores:
        """Which file its scores are from."""
        return self.file

    def covers(self, case: Case) -> bool:
        """Returns whether the file has a score for the case as it is now."""
        return case.id in self.covered

    def saved_results(self, ids: Iterable[str]) -> Evaluation:
        """Returns its saved results on some cases."""
        return self.results.on(ids)

    def remarks(self, cases: Sequence[Case]) -> Iterator[Notice]:
        """Yields how old the scores are, and how many of the cases have none."""
        yield Notice("verdict.saved_scores", file=self.file.file, date=self.file.saved_on, days=self.file.days_old)
        if lacking := sum(not self.covers(case) for case in cases):
            yield Notice("verdict.not_saved", cases=lacking)


@dataclass(frozen=True)
class Plan:
    """What a verdict is about: on an `experiment`, a `claim` for some finalist against a `baseline`."""

    experiment: Experiment
    claim: Claim
    baseline: Baseline

    @property
    def testable(self) -> list[Case]:
        """The held-out cases that the verdict can rest on."""
        return [case for case in self.experiment.cases.confirmable if self.baseline.covers(case)]

    def fingerprint(self, selector_parts: Mapping[str, Any]) -> dict[str, str]:
        """Returns the experiment's fingerprint, with a hash of each option that is set, the selector's included."""
        options = {
            "--no-worse": self.claim.name == "no_worse",
            "--baseline": self.baseline.origin and self.baseline.candidate.id,
            **selector_parts,
        }
        return self.experiment.fingerprint() | {name: digest(value) for name, value in options.items() if value}


def claim_for(settings: Settings, no_worse: bool = False) -> Claim:
    """Returns the claim that `--no-worse` or the experiment's `search.goal` asks for."""
    name: ClaimName = "better"
    if no_worse:
        name = "no_worse"
    elif settings.search.goal == "cost":
        name = "cheaper"
    return Claim.named(name, settings.confirm)
