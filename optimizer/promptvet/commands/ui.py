"""`ui`: the latest run in MLflow."""

from collections.abc import Iterator
from contextlib import contextmanager

from promptvet.journal.lookup import find_run
from promptvet.journal.store import open_journal
from promptvet.tracking.launcher import send_what_is_owed, uri_of
from promptvet.tracking.viewer import link, serve


@contextmanager
def ui(*, port: int | None = None) -> Iterator[str]:
    """Yields the link to the latest run in MLflow. A store on disk is served on loopback until the block ends."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None)
        if any("complete" not in journal.mirrored(each) for each in journal.run_ids()):
            send_what_is_owed(journal, run)
        uri, tracking = uri_of(run), journal.tracking(run)
    if uri.startswith(("http://", "https://")):
        yield link(run.tracking_uri, run.id, tracking)
    else:
        with serve(uri, journal.home, port) as address:
            yield link(address, run.id, tracking)
