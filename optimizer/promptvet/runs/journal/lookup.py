"""Finds a run in the journal, and its result."""

import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from promptvet.config.prompts import Candidate
from promptvet.errors import InputError
from promptvet.results import EvalResult, OptimizeResult
from promptvet.runs.journal.moves import FolderMove, found_under
from promptvet.runs.journal.records import SEARCHES, Run
from promptvet.runs.journal.store import Journal

TELLS_AN_EXPERIMENT = ("prompt", "agent", "cases", "metrics")


def find_run(journal: Journal, run: str | None, searches: bool = False) -> Run:
    """The named run, or else the latest. With `searches`, an `eval` does not count."""
    if not (ids := [run] if run else journal.run_ids(SEARCHES if searches else [])):
        raise InputError(f"{journal.home}: holds no such run yet. Run `promptvet optimize FILE` first.")
    # With PROMPTVET_HOME, a project can move and leave its journal behind.
    return found_under(journal.run(ids[0]), Path.cwd())


def adopt_moved_runs(journal: Journal, experiment: Path, fingerprint: Mapping[str, str]) -> None:
    """An experiment with no runs takes over those of one just like it whose file is gone."""
    if str(experiment) in (known := journal.experiments()):
        return
    for gone in [Path(each) for each in known if not Path(each).exists()]:
        ids = journal.run_ids(experiment=str(gone))
        latest = journal.run(ids[0], most_cases=0)
        if all(latest.fingerprint[part] == fingerprint[part] for part in TELLS_AN_EXPERIMENT):
            journal.move_runs(ids, partial(_move_between(gone, experiment).applied, experiment=str(experiment)))
            return


def _move_between(old: Path, new: Path) -> FolderMove:
    """Of the working directory if the file has the same place in it, or else of the file's own folder."""
    if new.is_relative_to(Path.cwd()) and old.parts[-len(inner := new.relative_to(Path.cwd()).parts) :] == inner:
        return FolderMove(old.parents[len(inner) - 1], Path.cwd())
    return FolderMove(old.parent, new.parent)


Result = TypeVar("Result", bound=EvalResult | OptimizeResult)


def stored_result(journal: Journal, run: Run, kind: type[Result]) -> Result:
    if not isinstance(result := finished_result(journal, run), kind):
        raise InputError(f"Run {run.id} is an `{run.kind}`, which has no winner. Name an `optimize` or `vet` run.")
    return result


def finished_result(journal: Journal, run: Run) -> EvalResult | OptimizeResult:
    """The result, with where it is in MLflow by now."""
    if not run.result:
        command = shlex.join(["promptvet", run.kind, run.experiment, *run.options, "--resume"])
        advice = f"Go on with `{command}`" if run.kind in ("optimize", "vet") else "Run it again"
        raise InputError(f"Run {run.id} has not finished. {advice}, or name an earlier run.")
    result = run.result.model_copy(update={"mlflow": journal.tracking(run)})
    if isinstance(result, OptimizeResult):
        return result.model_copy(update={"winner_trial": winner_trial(journal, run)})
    return result


def winner_trial(journal: Journal, run: Run) -> int | None:
    """For a `confirm`, the number that the winner had in its search."""
    if not isinstance(run.result, OptimizeResult) or not (winner := run.result.winner):
        return None
    return journal.trial_numbers(run.search or run.id).get(Candidate(winner.prompts, winner.model, winner.params).id)
