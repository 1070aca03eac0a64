"""`show`: a run's result, again."""

from promptvet.journal.lookup import find_run, finished_result
from promptvet.journal.store import open_journal
from promptvet.results import EvalResult, OptimizeResult


def show(run: str | None = None) -> OptimizeResult | EvalResult:
    """The result that a run returned; by default, the latest run's."""
    with open_journal(create=False) as journal:
        return finished_result(journal, find_run(journal, run))
