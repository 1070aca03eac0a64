"""`ui`: the latest run in MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context

from promptvet.journal.lookup import find_run
from promptvet.journal.store import open_journal
from promptvet.tracking.launcher import has_old_layout, is_owed, is_ranked, send_what_is_owed, uri_of
from promptvet.tracking.names import experiment_name, is_databricks
from promptvet.tracking.viewer import link, serve, workspace_link


@contextmanager
def ui(*, port: int | None = None) -> Iterator[str]:
    """Yields the link to the latest run in MLflow. A store on disk is served on loopback until the block ends."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None)
        if has_old_layout(journal.mirrored(run.id)) or any(
            is_owed(journal.mirrored(each)) for each in journal.run_ids()
        ):
            # In a context of its own, where no wait is put off: the link needs it all.
            Context().run(send_what_is_owed, journal, run)
        uri, tracking, ranked = uri_of(run), journal.tracking(run), is_ranked(journal.mirrored(run.id))
    if is_databricks(uri):
        yield workspace_link(experiment_name(run), tracking)
    elif uri.startswith(("http://", "https://")):
        yield link(run.tracking_uri, run, tracking, ranked)
    else:
        with serve(uri, journal.home, port) as address:
            yield link(address, run, tracking, ranked)
