"""Removes from the journal what no verdict, resume or MLflow still needs."""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from filelock import FileLock, Timeout

from promptvet.errors import EvaluationError, InputError
from promptvet.results import EvalResult
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import DISK_ADVICE, Journal

# Without a held-out pair's replies, a rerun would be a fresh draw on the same cases.
NOT_OF_A_PAIR = "(key IS NULL OR key NOT LIKE 'pair %')"


@dataclass(frozen=True)
class Removed:
    replies: int
    evals: int


def shrink(journal: Journal, before: float, mlflow_uri: str | None, dry_run: bool) -> Removed:
    """Works on the runs that started `before` that time. Raises InputError while a run is going.

    `mlflow_uri` names a store that is about to be deleted. Only the later runs are owed to the next one.
    """
    with _connection(journal) as db:
        # A run saves its record before it reads a reply, so none can start until this ends.
        db.execute("BEGIN IMMEDIATE")
        runs = [journal.run(each, most_cases=0) for each in journal.run_ids()]
        _refuse_while_going(journal, runs)
        old = [run for run in runs if run.state == "finished" and run.started < before]
        resumable = _experiments_to_resume(runs, before)
        unneeded = [run for run in old if run.experiment not in resumable and not _shares_its_pairs(run)]
        statement = f"DELETE FROM replies WHERE run = ? AND {NOT_OF_A_PAIR}"
        replies = sum(db.execute(statement, [run.id]).rowcount for run in unneeded)
        if mlflow_uri:
            _forget_store(db, [run for run in runs if run.tracking_uri == mlflow_uri], {run.id for run in old})
        sent = {run for (run,) in db.execute("SELECT run FROM mirrored WHERE item = 'complete'")}
        evals = [[run.id] for run in unneeded if run.id in sent and _saw_only_train(run)]
        for table, column in (("runs", "id"), ("cases", "run"), ("mirrored", "run")):
            db.executemany(f"DELETE FROM {table} WHERE {column} = ?", evals)
        db.execute("ROLLBACK" if dry_run else "COMMIT")
    return Removed(replies, len(evals))


def compact(journal: Journal) -> None:
    """SQLite keeps the room of deleted rows until it is asked to give it back."""
    with _connection(journal) as db:
        db.execute("VACUUM")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@contextmanager
def _connection(journal: Journal) -> Iterator[sqlite3.Connection]:
    path = journal.home / "journal.db"
    try:
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db:
            yield db
    except sqlite3.Error as error:
        raise EvaluationError(f"{path}: {error}. {DISK_ADVICE}.") from None


def _refuse_while_going(journal: Journal, runs: Sequence[Run]) -> None:
    """A run may rest on any cached reply. One that was killed is still marked as running, but holds no lock."""
    for run in [each for each in runs if each.state == "running"]:
        try:
            with FileLock(journal.home / "running" / run.id, timeout=0):
                pass
        except Timeout:
            raise InputError(f"Run {run.id} is still going, so nothing was removed. Try again when it ends.") from None


def _experiments_to_resume(runs: Sequence[Run], before: float) -> set[str]:
    """An unfinished run also rests on the replies that it found in the cache. `runs` are newest first."""
    latest = {(run.experiment, run.kind): run for run in reversed(runs)}
    unfinished = [run for run in latest.values() if run.state != "finished"]
    return {run.experiment for run in unfinished if run.kind != "eval" or run.started >= before}


def _shares_its_pairs(run: Run) -> bool:
    """An early release kept a look's replies among all the others."""
    return bool(run.findings and run.findings.holdout.get("winner") and not run.findings.look)


def _saw_only_train(run: Run) -> bool:
    return isinstance(run.result, EvalResult) and run.result.split == "train"


def _forget_store(db: sqlite3.Connection, runs: Sequence[Run], old: Collection[str]) -> None:
    for run in runs:
        if run.id in old:
            db.execute("DELETE FROM mirrored WHERE run = ?", [run.id])
            db.execute("INSERT INTO mirrored VALUES (?, 'complete', '', '')", [run.id])
        else:
            db.execute("DELETE FROM mirrored WHERE run = ? AND item != 'registry'", [run.id])
