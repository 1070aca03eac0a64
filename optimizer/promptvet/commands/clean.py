"""`clean`: shrinks the state folder, and keeps the record of looks."""

import time
from contextlib import nullcontext

from promptvet.errors import InputError
from promptvet.journal.shrinking import compact, shrink
from promptvet.journal.store import open_journal
from promptvet.results.cleaning import Cleaned
from promptvet.tracking import local_store
from promptvet.tracking.launcher import local_uri

DAY_SECONDS = 24 * 3600


def clean(*, older_than: float = 30, mlflow: bool = False, dry_run: bool = False) -> Cleaned:
    """`older_than` is in days. Raises InputError, and removes nothing, while a run is going."""
    if not older_than >= 0:
        raise InputError("--older-than: give a number of days, 0 or more.")
    with open_journal(create=False) as journal:
        home, before = journal.home, time.time() - older_than * DAY_SECONDS
        size = local_store.size_of(home.glob("journal.db*")) + local_store.size(home)
        with local_store.kept_from_writers(home) if mlflow else nullcontext():
            removed = shrink(journal, before, local_uri(home) if mlflow else None, dry_run)
            if mlflow and not dry_run:
                local_store.delete(home)
        if not dry_run:
            compact(journal)
        return Cleaned(
            folder=str(home),
            dry_run=dry_run,
            replies=removed.replies,
            evals=removed.evals,
            bytes_before=size,
            bytes_after=local_store.size_of(home.glob("journal.db*")) + local_store.size(home),
            mlflow_bytes=local_store.size(home),
        )
