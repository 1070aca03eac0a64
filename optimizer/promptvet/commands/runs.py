"""`runs`: the history of versions."""

from collections.abc import Sequence

from promptvet.gate.versions import version_of
from promptvet.journal.records import Run
from promptvet.journal.store import open_journal
from promptvet.results.history import History

LOOK_BACK = 10


def list_runs(*, limit: int = 20) -> History:
    """The latest runs, oldest first. Each is compared with its experiment's one before, on shared cases."""
    with open_journal(create=False) as journal:
        found = [journal.run(each) for each in reversed(journal.run_ids()[: limit + LOOK_BACK])]
    return History(runs=[version_of(run, _previous(run, found[:index])) for index, run in enumerate(found)][-limit:])


def _previous(run: Run, earlier: Sequence[Run]) -> Run | None:
    """The latest that was scored alike on at least half of its cases, so that a quick sample hides no drop."""
    ids = {each.id for each in run.final_cases()} if run.result else set()
    for other in reversed(earlier):
        alike = other.result and (other.experiment, other.scored_by) == (run.experiment, run.scored_by)
        if alike and 2 * len(ids & {each.id for each in other.final_cases()}) >= len(ids):
            return other
    return None
