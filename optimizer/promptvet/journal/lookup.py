"""Finds a run in the journal, and its result."""

from typing import TypeVar

from promptvet.errors import InputError
from promptvet.journal.records import Run
from promptvet.journal.store import Journal
from promptvet.results import EvalResult, OptimizeResult


def find_run(journal: Journal, run: str | None, searches: bool = False) -> Run:
    """The named run, or else the latest. With `searches`, an `eval` does not count."""
    if not (ids := [run] if run else journal.run_ids(["optimize", "confirm"] if searches else [])):
        raise InputError(f"{journal.home}: holds no such run yet. Run `promptvet optimize FILE` first.")
    return journal.run(ids[0])


Result = TypeVar("Result", EvalResult, OptimizeResult)


def stored_result(journal: Journal, run: Run, kind: type[Result]) -> Result:
    if not isinstance(result := finished_result(journal, run), kind):
        raise InputError(f"Run {run.id} is an `{run.kind}`, which has no winner. Name an `optimize` run.")
    return result


def finished_result(journal: Journal, run: Run) -> EvalResult | OptimizeResult:
    """The result, with where it is in MLflow by now."""
    if not run.result:
        advice = (
            f"Go on with `promptvet optimize {run.experiment} --resume`" if run.kind == "optimize" else "Run it again"
        )
        raise InputError(f"Run {run.id} has not finished. {advice}, or name an earlier run.")
    return run.result.model_copy(update={"mlflow": journal.tracking(run)})
