"""The inputs of a run: the loaded `Experiment`, the `Baseline` to beat, and the `Plan` that adds a claim to them.

The claim is what a `confirmed` verdict would mean: that the finalist, the candidate picked on the train cases, is
better than the baseline, no worse, or cheaper. `commands/verdicts.py` builds a plan for `pipeline.py`. By default:

    Plan(experiment, claim_for(experiment.settings), Baseline(experiment.baseline))
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from promptvet.cases.lock import lock_path
from promptvet.cases.split import CaseSet, excluding
from promptvet.config.keys import Cipher
from promptvet.config.loading import Source
from promptvet.config.parts import belongs_to
from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import Model, Settings
from promptvet.errors import some
from promptvet.evaluation.agents.copies import Code
from promptvet.evaluation.agents.workspace import folder_for, task_hash
from promptvet.evaluation.scoring import Scoring
from promptvet.evaluation.summary import summarize
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.results import ClaimName, SavedScores, Summary
from promptvet.verdict.decision import Claim
from promptvet_metrics import Case, Metric
from promptvet_metrics.attachments import by_content_alone
from promptvet_metrics.records import digest


@dataclass(frozen=True)
class Experiment:
    """An experiment that has been loaded and checked, with its cases split into train and holdout.

    `baseline` is the experiment's current prompt, model and parameters. `variants` are the other prompts that it lists.
    `shown` are the held-out cases that count as train in this run, and so are among `cases.train` unless they are
    sealed. `hidden` are the paths that the agent must not find, such as the case files. There is `code` if candidates
    differ in theirs, or run in copies of the repository.
    """

    source: Source
    baseline: Candidate
    variants: dict[str, dict[str, Content]]
    metrics: dict[str, Metric]
    scoring: Scoring
    cases: CaseSet
    shown: Sequence[Case] = ()
    hidden: frozenset[Path] = frozenset()
    code: Code | None = None
    baseline_version: str | None = None
    """A hash of the baseline's code. If it is set, runs share the baseline's replies as `agent.version` has them do."""
    is_sealed: bool = False
    """Whether the held-out cases are in a sealed file. Without its `cipher`, `cases.holdout` is empty."""
    cipher: Cipher | None = None
    locked_away: int = 0
    """How many held-out cases are missing from `cases`, for want of the key."""
    task_folders: frozenset[Path] = frozenset()
    """The cases' workspaces and tests."""

    @property
    def settings(self) -> Settings:
        """The validated contents of the experiment file."""
        return self.source.settings

    @property
    def lock_path(self) -> Path:
        """The path of the lock file, which pins the train/holdout split."""
        return lock_path(self.source.path)

    @property
    def part_names(self) -> list[str]:
        """The names of today's parts, or of their files. A baseline from git may have other parts."""
        names = []
        for part in self.settings.prompt:
            names += [name for name in self.baseline.prompts if belongs_to(name, part)] or [part]
        return list(dict.fromkeys(names))

    def summarize(self, evaluation: Evaluation, baseline: Evaluation | None = None) -> Summary:
        """Returns an evaluation's figures, alone or beside a `baseline`, with this experiment's metrics and slices."""
        if baseline and not baseline.candidate.prompts:
            # Saved scores have no prompt. They may lack many train cases, which would pull both figures towards 0.
            baseline = baseline.on(result.case.id for result in baseline.answered)
        return summarize(evaluation, self.scoring, self.settings.cases.slices, baseline)

    def with_shown(self, shown: Sequence[Case]) -> "Experiment":
        """Returns the experiment with some held-out cases in train, together with their copies and groups.

        Sealed ones count as train, but stay out of it, where they would be stored in the clear and reach the proposer.
        """
        if not shown:
            return self
        moved = self.cases.held_out_with(shown, added=[])
        holdout = excluding(self.cases.holdout, moved)
        train = self.cases.train if self.is_sealed else self.cases.train + moved
        return replace(self, cases=replace(self.cases, train=train, holdout=holdout), shown=moved)

    def workspaces(self) -> dict[str, Path]:
        """Returns each case's workspace by its id, if the agent has one."""
        template = self.settings.agent.workspace
        return {case.id: path for case in self.cases.all if (path := folder_for(template, self.source.folder, case))}

    def shared_workspaces(self) -> set[Path]:
        """Returns the workspaces that several cases have."""
        return {folder for folder, count in Counter(self.workspaces().values()).items() if count > 1}

    def workspace_hashes(self, shared: bool = True) -> dict[str, str]:
        """Returns a hash of each case's workspace by its id, with or without those that are `shared`."""
        workspaces = self.workspaces()
        folders = set(workspaces.values()) - (set() if shared else self.shared_workspaces())
        hashes = {folder: self.folder_hash(folder) for folder in folders}
        return {case_id: hashes[folder] for case_id, folder in workspaces.items() if folder in hashes}

    def folder_hash(self, folder: Path) -> str:
        """Returns a hash of one of the `task_folders`."""
        return task_hash(folder, self.source.parts, {*self.hidden, self.source.path.resolve()})

    def fingerprint(self) -> dict[str, str]:
        """Returns a hash of each thing that a result depends on, as in `{"prompt": ..., "metrics": ..., "cases": ...}`.

        Comparing fingerprints shows what changed between two runs. Budgets, API keys, prices and speeds are left out.
        """
        return dict(self._fingerprint)

    @cached_property
    def _fingerprint(self) -> dict[str, str]:
        settings = self.settings
        # Defaults are left out, so that adding a key in a new release does not change earlier runs' hashes.
        written = settings.model_dump(exclude_defaults=True, exclude={"metrics"})
        # `confirm.repeat` may differ between looks that are pooled, so only a plan's fingerprint has it.
        written["confirm"] = settings.confirm.model_dump(exclude_defaults=True, exclude={"repeat"}) or None
        models = {
            alias: [model.name, model.base_url, model.params, *model.command]
            for alias, model in settings.models.items()
        }
        # Showing a case does not change the experiment, so it is hashed on its side of the split.
        train = excluding(self.cases.train, self.shown)
        holdout = sorted([*self.cases.holdout, *self.shown], key=attrgetter("id"))
        parts: dict[str, Any] = {
            "prompt": replace(self.baseline, code="").id,
            "template": settings.template,
            "models": [models],
            "cases": [[self._case_hash(case) for case in side] for side in (train, holdout)],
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
        if self.code:
            parts["code"] = self.code.today.candidate.code
        # These go by their names, so that an error can say which has changed. Only they have a "/".
        untuned = self.source.parts.untuned(self.baseline.prompts, self.hidden)
        parts |= untuned | {
            f"{os.path.relpath(folder, self.source.folder.resolve())}/": self.folder_hash(folder)
            for folder in sorted(self.task_folders)
        }
        if any(path.is_dir() for path in self.source.parts.whole_files()):
            parts["the list of a part's files"] = sorted(untuned)
        if self.scoring.embedder:
            parts["embedder"] = _identity(settings.endpoint(self.scoring.embedder))
        return {name: digest(value) for name, value in parts.items()}

    def _case_hash(self, case: Case) -> str:
        return digest(by_content_alone(asdict(case)) if self.settings.cases.attachments else asdict(case))


def _identity(model: Model) -> list[Any]:
    return [model.name, model.params]


@dataclass(frozen=True)
class Baseline:
    """What the finalist is tested against: a candidate that is run live, as it is now or as of a git `revision`.

    `url` is where that revision's agent is served, and `code_diff` is how today's code differs from it. `without` is
    the part that is left out, if the baseline is today's agent but for that. `not_compared` are the workspaces' files
    that have changed since the revision.

    The methods have trivial answers here, and exist for `SavedBaseline` to override.
    """

    candidate: Candidate
    revision: str | None = None
    url: str | None = None
    code_diff: str | None = None
    without: str | None = None
    not_compared: Sequence[str] = ()

    @property
    def is_called(self) -> bool:
        """Whether the baseline is run to get its results. If not, they come from `saved_results`."""
        return True

    @property
    def origin(self) -> SavedScores | None:
        """The file of saved scores, or None for a live baseline."""
        return None

    def covers(self, case: Case) -> bool:
        """Returns whether the baseline can be scored on a case."""
        return True

    def saved_results(self, ids: Iterable[str]) -> Evaluation | None:
        """Returns the saved results on these cases, or None for a live baseline."""
        return None

    def remarks(self, cases: Sequence[Case]) -> Iterator[Notice]:
        """Yields what a reader of the verdict should know about the baseline."""
        if self.not_compared:
            yield Notice("verdict.not_compared", files=some(self.not_compared))


@dataclass(frozen=True, kw_only=True)
class SavedBaseline(Baseline):
    """A baseline that is never called, such as a retired model. Its scores are from `eval --save-baseline`.

    `covered` are the ids of the cases that the file has scores for. `results` has every case: the others have an error,
    which makes them ties.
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
        """The file of saved scores."""
        return self.file

    def covers(self, case: Case) -> bool:
        """Returns whether the file has a score for the case as it is now."""
        return case.id in self.covered

    def saved_results(self, ids: Iterable[str]) -> Evaluation:
        """Returns the saved results on these cases."""
        return self.results.on(ids)

    def remarks(self, cases: Sequence[Case]) -> Iterator[Notice]:
        """Yields how old the scores are, and how many of the cases have none."""
        yield Notice("verdict.saved_scores", file=self.file.file, date=self.file.saved_on, days=self.file.days_old)
        if lacking := sum(not self.covers(case) for case in cases):
            yield Notice("verdict.not_saved", cases=lacking)


@dataclass(frozen=True)
class Plan:
    """The question that a run answers: on this `experiment`, does the `claim` hold against this `baseline`?

    With `resets_anchor`, the baseline becomes the anchor, against which a claim with a margin must hold too.
    """

    experiment: Experiment
    claim: Claim
    baseline: Baseline
    resets_anchor: bool = False

    @property
    def testable(self) -> list[Case]:
        """The held-out cases that the verdict can rest on."""
        return [case for case in self.experiment.cases.confirmable if self.baseline.covers(case)]

    @property
    def own_repeat(self) -> int | None:
        """The attempts at each held-out case, if they differ from `run.repeat`."""
        settings = self.experiment.settings
        return settings.confirm_repeat if settings.confirm_repeat != settings.run.repeat else None

    def fingerprint(self, selector_parts: Mapping[str, Any]) -> dict[str, str]:
        """Returns the experiment's fingerprint, plus a hash of each command option in use, for `--resume` to check."""
        options = {
            "--no-worse": self.claim.name == "no_worse",
            "--reset-anchor": self.resets_anchor,
            "--repeat": self.own_repeat,
            "--baseline": self.baseline.origin and self.baseline.candidate.id,
            "--against": self.baseline.revision and self.baseline.candidate.code,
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
