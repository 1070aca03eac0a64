"""Frees space in the journal, the SQLite database of runs and cached replies, for the `clean` command and for sealing.

Whatever a verdict or a resume still needs is kept, and so is any run that is still to be copied to MLflow.
"""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from promptvet.errors import EvaluationError, InputError
from promptvet.notices import Notice
from promptvet.runs.journal.records import RunHeader, is_running
from promptvet.runs.journal.store import Journal
from promptvet.runs.journal.tables import (
    JSON_COLUMNS,
    RECEIPT_COLUMNS,
    Reader,
    Writer,
    blob_text,
    references_in,
    usage_only,
)

# The replies of a baseline and finalist pair on held-out cases are never deleted. Without them, a rerun would get new
# replies, and so a second chance on the same cases.
NOT_OF_A_PAIR = "(key IS NULL OR key NOT LIKE 'pair %')"
# `cases generate` and `calibrate` save no run, so only the id, which starts with the time, gives their replies' age.
# A judge's reply is kept while any run can be resumed, as that run may have used it.
DELETE_WITHOUT_A_RUN = f"""DELETE FROM replies WHERE run < ? AND (role = 'generator' OR ?) AND {NOT_OF_A_PAIR}
    AND run NOT IN (SELECT id FROM runs UNION SELECT run FROM unscoped_pairs)"""


def delete_old_entries(journal: Journal, before: float, mlflow_uri: str | None, dry_run: bool) -> tuple[int, int]:
    """Removes the unneeded cached replies and `eval` runs from `before` a time, and returns how many of each.

    `mlflow_uri` names an MLflow store that is about to be deleted. Only newer runs will be copied to its replacement.
    """
    with rewriting(journal) as (db, runs):
        old = [run for run in runs if run.state == "finished" and run.started < before]
        resumable = _experiments_to_resume(runs, before)
        with_pairs = {run_id for (run_id,) in db.execute("SELECT run FROM unscoped_pairs")}
        unneeded = [run for run in old if run.experiment not in resumable and run.id not in with_pairs]
        statement = f"DELETE FROM replies WHERE run = ? AND {NOT_OF_A_PAIR}"
        replies = sum(db.execute(statement, [run.id]).rowcount for run in unneeded)
        latest_id = time.strftime("%Y%m%d-%H%M%S-~", time.localtime(max(before, 0)))
        replies += db.execute(DELETE_WITHOUT_A_RUN, [latest_id, not resumable]).rowcount

        if mlflow_uri:
            _forget_store(db, [run for run in runs if run.tracking_uri == mlflow_uri], {run.id for run in old})
        in_mlflow = {run_id for (run_id,) in db.execute("SELECT run FROM mirrored WHERE item = 'complete'")}
        evals = [[run.id] for run in unneeded if run.id in in_mlflow and run.split == "train"]
        for table, column in (("runs", "id"), ("evaluations", "run"), ("mirrored", "run")):
            db.executemany(f"DELETE FROM {table} WHERE {column} = ?", evals)

        remove_unused_blobs(db)
        db.execute("ROLLBACK" if dry_run else "COMMIT")
    return replies, len(evals)


@contextmanager
def rewriting(journal: Journal) -> Iterator[tuple[sqlite3.Connection, list[RunHeader]]]:
    """Yields a transaction for the caller to commit, and every run. Raises InputError while any run is going."""
    path = journal.home / "journal.db"
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
            # A run saves its header before it reads a reply, so none can start until this ends.
            db.execute("BEGIN IMMEDIATE")
            runs = list(journal.headers())
            for run in runs:
                # A running process may depend on any cached reply.
                if run.state == "running" and is_running(run.id, journal.home):
                    raise InputError(Notice("upkeep.running", run=run.id))
            yield db, runs
    except sqlite3.Error as error:
        raise EvaluationError(Notice("journal.disk", path=path, cause=error)) from None


def forget_replies(db: sqlite3.Connection, but_of: Collection[str]) -> None:
    """Removes the text of every readable reply, but for those of some runs. What each cost is kept."""
    statement = f"SELECT rowid, {RECEIPT_COLUMNS} FROM replies WHERE json_extract(reply, '$.sealed') IS NULL"
    for rowid, run, *columns in db.execute(statement).fetchall():
        if run not in but_of:
            db.execute("DELETE FROM replies WHERE rowid = ?", [rowid])
            Writer(db).reply(None, usage_only(Reader(db).receipt(run, *columns)))


def _experiments_to_resume(runs: Sequence[RunHeader], before: float) -> set[str]:
    """Returns the experiments whose latest run of some kind is unfinished, unless that is an old `eval`.

    All their replies are kept, since a resume also needs those that earlier runs cached. `runs` are newest first.
    """
    latest = {(run.experiment, run.kind): run for run in reversed(runs)}
    unfinished = [run for run in latest.values() if run.state != "finished"]
    return {run.experiment for run in unfinished if run.kind != "eval" or run.started >= before}


def _forget_store(db: sqlite3.Connection, runs: Sequence[RunHeader], old: Collection[str]) -> None:
    """Forgets what was copied to an MLflow store. The `old` runs are marked complete, so they are not copied again."""
    for run in runs:
        if run.id in old:
            db.execute("DELETE FROM mirrored WHERE run = ?", [run.id])
            db.execute("INSERT INTO mirrored VALUES (?, 'complete', '', '')", [run.id])
        else:
            db.execute("DELETE FROM mirrored WHERE run = ? AND item != 'registry'", [run.id])


def remove_unused_blobs(db: sqlite3.Connection) -> None:
    """Keeps each blob that a row refers to, directly or through other blobs, and deletes the rest."""
    unused = {blob for (blob,) in db.execute("SELECT id FROM blobs")}
    to_visit: set[int] = set()
    for table, columns in JSON_COLUMNS.items():
        for row in db.execute(f"SELECT {', '.join(columns)} FROM {table}"):
            to_visit.update(*(references_in(stored) for stored in row if stored))
    while to_visit:
        blob = to_visit.pop()
        if blob in unused:
            unused.remove(blob)
            to_visit |= references_in(blob_text(db, blob))
    db.executemany("DELETE FROM blobs WHERE id = ?", [[blob] for blob in unused])
