"""The commands on stored runs: `show`, `runs`, `compare` and `clean`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal

from pydantic import Field

from promptvet.config.prompts import Candidate, diff
from promptvet.config.settings import Confirm
from promptvet.errors import InputError
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.notices import Notice, Text
from promptvet.records import Record, worst_by_id
from promptvet.results import EvalResult, Gain, OptimizeResult, Side, Summary, changed_settings
from promptvet.runs.journal.records import Run, local_uri
from promptvet.runs.journal.store import find_run, finished_result, open_journal
from promptvet.runs.journal.upkeep import compact, shrink
from promptvet.runs.tracking import launcher
from promptvet.verdict.gate import RegressionTest


class Version(Record, frozen=True):
    """A run, with a search's winner. `version` hashes the prompt, model and parameters.

    Against the run before, `lower` names what fell at all, and `regressed` what fell by more than noise.
    """

    run: str
    command: str
    experiment: str
    started: str
    outcome: str
    version: str | None = None
    model: str | None = None
    split: str | None = None
    summary: Summary | None = None
    lower: list[str] = Field(default_factory=list)
    regressed: list[str] = Field(default_factory=list)


class History(Record, frozen=True):
    format: Literal[1] = 1
    runs: list[Version]


class Move(Record, frozen=True):
    before: float
    after: float
    regressed: bool


class Flip(Record, frozen=True):
    """Both outputs, and the reason against the one that failed."""

    id: str
    input: str | list[dict[str, Any]]
    before: str | None
    after: str | None
    reason: Text


class Comparison(Record, frozen=True):
    """Two runs on the `cases` that both scored. `gain` is in their scores."""

    format: Literal[1] = 1
    before: Version
    after: Version
    cases: int
    gain: Gain
    changes: dict[str, Move]
    fixed: list[Flip]
    broken: list[Flip]
    diff: str
    settings: list[tuple[str, Any, Any]]
    warnings: list[Text]


class Cleaned(Record, frozen=True):
    """How many cached `replies` and `evals` were removed, or in a `dry_run` would be. Sizes include MLflow's."""

    format: Literal[1] = 1
    folder: str
    dry_run: bool
    replies: int
    evals: int
    bytes_before: int
    bytes_after: int
    mlflow_bytes: int


ALPHA = Confirm().alpha


def best_of(run: Run) -> EvalResult | Side:
    assert run.result
    return run.result if isinstance(run.result, EvalResult) else run.result.winner or run.result.baseline


def pair_runs(old: Run, new: Run) -> RegressionTest:
    objective = new.build_objective() if old.scored_by == new.scored_by else BY_SCORE
    return RegressionTest.between(old.final_evaluation(), new.final_evaluation(), objective)


def version_of(run: Run, previous: Run | None) -> Version:
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(run.started))
    version = Version(run=run.id, command=run.kind, experiment=run.name, started=started, outcome="unfinished")
    if not (result := run.result):
        return version
    best = best_of(run)
    if isinstance(result, EvalResult):
        split, summary, outcome = result.split, result.summary, result.outcome
    else:
        assert isinstance(best, Side)
        split, summary, outcome = "holdout" if best.holdout else "train", best.holdout or best.train, result.verdict
    own = {"version": Candidate(best.prompts, best.model, best.params).id[:8], "model": best.model}
    own_figures = {"outcome": outcome, "split": split, "summary": summary}
    if not previous or previous.scored_by != run.scored_by:
        return version.model_copy(update=own | own_figures)
    pairing = pair_runs(previous, run)
    lower = [name for name, each in pairing.changes.items() if each.after < each.before]
    return version.model_copy(update=own | own_figures | {"lower": lower, "regressed": list(pairing.drops(ALPHA))})


def show(run: str | None = None) -> OptimizeResult | EvalResult:
    """The result that a run returned; by default, the latest run's."""
    with open_journal(create=False) as journal:
        return finished_result(journal, find_run(journal, run))


LOOK_BACK = 10


def list_runs(*, limit: int = 20) -> History:
    """The latest runs, oldest first. Each is compared with its experiment's one before, on shared cases."""
    with open_journal(create=False) as journal:
        found = [journal.run(each) for each in reversed(journal.run_ids()[: limit + LOOK_BACK])]
    return History(runs=[version_of(run, _previous(run, found[:index])) for index, run in enumerate(found)][-limit:])


def _previous(run: Run, earlier: Sequence[Run]) -> Run | None:
    """The latest that was scored alike on at least half of its cases, so that a quick sample hides no drop."""
    ids = {each.id for each in run.final_attempts()} if run.result else set()
    for other in reversed(earlier):
        alike = other.result and (other.experiment, other.scored_by) == (run.experiment, run.scored_by)
        if alike and 2 * len(ids & {each.id for each in other.final_attempts()}) >= len(ids):
            return other
    return None


def compare(before: str, after: str) -> Comparison:
    """A search stands for its winner. This is no verdict: it counts no look at the held-out cases."""
    with open_journal(create=False) as journal:
        old, new = journal.run(before), journal.run(after)
        for run in (old, new):
            finished_result(journal, run)
    pairing = pair_runs(old, new)
    if not (gain := pairing.gain(ALPHA)):
        raise InputError(f"Runs {before} and {after} share no scored case. Run `eval` on the same cases for both.")
    earlier, later, drops = worst_by_id(old.final_attempts()), worst_by_id(new.final_attempts()), pairing.drops(ALPHA)

    def flips(ids: Sequence[str]) -> list[Flip]:
        pairs = [(earlier[each], later[each]) for each in ids]
        return [Flip(id=b.id, input=b.input, before=a.output, after=b.output, reason=a.why or b.why) for a, b in pairs]

    return Comparison(
        before=version_of(old, None),
        after=version_of(new, old),
        cases=len(pairing.paired.pairs),
        gain=gain,
        changes={k: Move(before=v.before, after=v.after, regressed=k in drops) for k, v in pairing.changes.items()},
        fixed=flips(pairing.paired.newly_passing),
        broken=flips(pairing.paired.newly_failing),
        diff=diff(best_of(old).prompts, best_of(new).prompts),
        settings=changed_settings(best_of(old), best_of(new)),
        warnings=list(_doubts(old, new, pairing)),
    )


def _doubts(old: Run, new: Run, pairing: RegressionTest) -> Iterator[str]:
    if old.scored_by != new.scored_by:
        yield Notice("warning.other_metrics")
    for run in (old, new):
        tuned = set(run.findings.train["winner"].results) if run.findings and run.findings.look else set()
        if count := len(tuned & {pair.id for pair in pairing.paired.pairs}):
            yield Notice("warning.tuned_on", run=run.id, count=count)


DAY_SECONDS = 24 * 3600


def clean(*, older_than: float = 30, mlflow: bool = False, dry_run: bool = False) -> Cleaned:
    """`older_than` is in days. Raises InputError, and removes nothing, while a run is going."""
    if not older_than >= 0:
        raise InputError("--older-than: give a number of days, 0 or more.")
    with open_journal(create=False) as journal:
        home, before = journal.home, time.time() - older_than * DAY_SECONDS
        size = launcher.size_of(home.glob("journal.db*")) + launcher.size(home)
        with launcher.kept_from_writers(home) if mlflow else nullcontext():
            removed = shrink(journal, before, local_uri(home) if mlflow else None, dry_run)
            if mlflow and not dry_run:
                launcher.delete(home)
        if not dry_run:
            compact(journal)
        return Cleaned(
            folder=str(home),
            dry_run=dry_run,
            replies=removed.replies,
            evals=removed.evals,
            bytes_before=size,
            bytes_after=launcher.size_of(home.glob("journal.db*")) + launcher.size(home),
            mlflow_bytes=launcher.size(home),
        )
