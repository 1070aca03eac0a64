"""An experiment that is loaded and checked."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from promptvet.cases.lock import lock_path
from promptvet.cases.split import CaseSet
from promptvet.config.agent_settings import Model
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import Settings
from promptvet.evaluation.records import Evaluation
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.results import Claim, SavedScores
from promptvet_metrics import Case, Metric


@dataclass(frozen=True)
class SavedBaseline:
    """Saved scores as an evaluation of every case. One that is not `covered` has an error, and so is a tie."""

    evaluation: Evaluation
    covered: frozenset[str]
    origin: SavedScores


@dataclass(frozen=True)
class Experiment:
    """The fields with defaults come from a command's options. With `against`, a commit, `baseline` is as of then."""

    source: Source
    baseline: Candidate
    variants: dict[str, dict[str, Content]]
    metrics: dict[str, Metric]
    scoring: Scoring
    cases: CaseSet
    no_worse: bool = False
    saved: SavedBaseline | None = None
    against: str | None = None
    challengers: dict[str, Candidate] = field(default_factory=dict)
    train_only: bool = False

    @property
    def claim(self) -> Claim:
        """What `confirmed` will mean."""
        return "no_worse" if self.no_worse else "cheaper" if self.settings.search.goal == "cost" else "better"

    @property
    def testable(self) -> list[Case]:
        """The held-out cases that a verdict can rest on."""
        return [case for case in self.cases.confirmable if not self.saved or case.id in self.saved.covered]

    @property
    def settings(self) -> Settings:
        return self.source.settings

    @property
    def lock_path(self) -> Path:
        return lock_path(self.source.path)

    def fingerprint(self) -> dict[str, str]:
        """A hash of each thing that a result depends on. Budgets, keys, prices and speeds are not among them."""
        settings = self.settings
        # Without defaults, so that a release that adds a key leaves earlier runs' hashes as they were.
        written = settings.model_dump(exclude_defaults=True)
        models = settings.models.items()
        parts: dict[str, Any] = {
            "prompt": self.baseline.id,
            "template": settings.template,
            "models": [{alias: [each.name, each.base_url, each.params, *each.command] for alias, each in models}],
            "cases": [[digest(asdict(case)) for case in side] for side in (self.cases.train, self.cases.holdout)],
            "metrics": {name: metric.identity() for name, metric in self.metrics.items()},
            "judge": [settings.endpoint(each).name for each in self.scoring.judge_models],
            "search": [written.get("search") or {}, self.variants, settings.proposer],
            "run.repeat": settings.run.repeat,
            "cases.slices": [settings.cases.slices, settings.cases.group_by],
            **{key: written.get(key) for key in ("agent", "history", "pass_threshold", "objective", "confirm")},
        }
        if (user := settings.simulated_user) and settings.user_model:
            parts["simulated_user"] = [
                _identity(settings.endpoint(settings.user_model)),
                user.goal,
                user.max_turns,
                user.stop,
            ]
        if self.scoring.embedder:
            parts["embedder"] = _identity(settings.endpoint(self.scoring.embedder))
        options = {
            "--no-worse": self.no_worse,
            "--baseline": self.saved and self.saved.evaluation.candidate.id,
            "--train-only": self.train_only,
            "challengers": [each.id for each in self.challengers.values()],
        }
        parts |= {name: value for name, value in options.items() if value}
        return {name: digest(value) for name, value in parts.items()}


def _identity(model: Model) -> list[Any]:
    return [model.name, model.params]
