"""An experiment that is loaded and checked."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from promptvet.cases.identity import CaseIdentity
from promptvet.cases.lock import lock_path
from promptvet.cases.split import Split
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.loading import Source
from promptvet.experiment.schema import Experiment
from promptvet.hashing import digest
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content
from promptvet_metrics import Case, Metric


@dataclass(frozen=True)
class Setup:
    source: Source
    baseline: Candidate
    variants: dict[str, dict[str, Content]]
    metrics: dict[str, Metric]
    scoring: Scoring
    identity: CaseIdentity
    split: Split
    places: dict[str, str]

    @property
    def settings(self) -> Experiment:
        return self.source.settings

    @property
    def lock_path(self) -> Path:
        return lock_path(self.source.path)

    @property
    def cases(self) -> list[Case]:
        return self.split.train + self.split.holdout

    @cached_property
    def judges(self) -> list[str]:
        """The models that some metric asks."""
        return list(
            {each: None for _, metric in self.scoring.judged for each in metric.panel(self.settings.judge_models)}
        )

    @cached_property
    def near(self) -> list[list[str]]:
        return self.identity.near(self.cases)

    @cached_property
    def confirmable(self) -> list[Case]:
        """The held-out cases that neither repeat a train case nor share a group with one."""
        return self.identity.unseen(self.split.holdout, self.identity.keys(self.split.train))

    def fingerprint(self) -> dict[str, str]:
        """A hash of each thing that a result depends on. Budgets, keys, prices and speeds are not among them."""
        settings = self.settings
        # Without defaults, so that a release that adds a key leaves earlier runs' hashes as they were.
        written = settings.model_dump(exclude_defaults=True)
        parts: dict[str, Any] = {
            "prompt": self.baseline.id,
            "models": [{alias: [each.name, each.base_url, each.params] for alias, each in settings.models.items()}],
            "cases": [[digest(asdict(case)) for case in side] for side in (self.split.train, self.split.holdout)],
            "metrics": {name: metric.identity() for name, metric in self.metrics.items()},
            "judge": [settings.endpoint(each).name for each in self.judges],
            "search": [written.get("search") or {}, self.variants, settings.proposer],
            "run.repeat": settings.run.repeat,
            "cases.slices": [settings.cases.slices, settings.cases.group_by],
            **{key: written.get(key) for key in ("agent", "history", "pass_threshold", "objective", "confirm")},
        }
        return {name: digest(value) for name, value in parts.items()}
