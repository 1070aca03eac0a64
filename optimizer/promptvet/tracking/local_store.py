"""MLflow's files in the state folder, and the locks that its writers hold."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from promptvet.errors import EvaluationError, InputError

LOCKS = "mlflow-locks"
# By name, as the folder may be one that the user has other files in.
FILES = ("mlflow.db", "mlflow.db-journal", "mlflow.db-wal", "mlflow.db-shm", "mlflow-artifacts", "mlflow.log")


def run_lock(home: Path, run: str, wait: bool = True) -> BaseFileLock:
    """One for each run, so that a command does not wait behind an earlier one's traces."""
    return FileLock(home / LOCKS / run, timeout=-1 if wait else 0)


@contextmanager
def kept_from_writers(home: Path) -> Iterator[None]:
    """Raises InputError if a run is being written."""
    # Every writer passes through this lock before it touches the store.
    with shared_lock(home):
        for path in (home / LOCKS).glob("*"):
            try:
                with run_lock(home, path.name, wait=False):
                    pass
            except Timeout:
                raise InputError(
                    f"Run {path.name} is still being written to MLflow, so nothing was removed. Try again shortly."
                ) from None
        yield


def shared_lock(home: Path) -> BaseFileLock:
    """For what runs have in common: the store's tables, the experiment and the registry."""
    return FileLock(home / "mlflow.lock")


def size(home: Path) -> int:
    return size_of(home / each for each in FILES)


def size_of(paths: Iterable[Path]) -> int:
    total = 0
    for file in (each for path in paths for each in (path, *path.rglob("*"))):
        with suppress(FileNotFoundError):
            total += file.stat().st_size if file.is_file() else 0
    return total


def delete(home: Path) -> None:
    for path in (home / each for each in FILES):
        try:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        except OSError as error:
            raise EvaluationError(f"{path}: {error.strerror}. Stop `promptvet ui`, and run this again.") from None
