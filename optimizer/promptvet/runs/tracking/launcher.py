"""Starts and waits for the process that copies runs to MLflow, and looks after MLflow's local files.

Runs are saved in the journal, promptvet's own database. A child process (`mirror.py`) copies them from there to MLflow.
Only that process imports MLflow, so MLflow can neither slow a run down nor make it fail. Whatever has not been copied
yet is "owed", and a later command sends it.

This file has everything about MLflow that the commands need without importing it, in five sections: the child process,
deferred waits, the record of what has been copied, addresses and names, and the local store.
"""

import os
import re
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from filelock import BaseFileLock, FileLock, Timeout

from promptvet.config.keys import KEY_VARIABLE
from promptvet.config.loading import read_source
from promptvet.config.settings import TrackingSettings
from promptvet.errors import EvaluationError, InputError
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.journal.records import RunHeader, local_uri
from promptvet.runs.journal.store import Journal
from promptvet_metrics.records import digest

# The child process

FINISH_SECONDS = 300  # The longest wait for MLflow at the end of a command.
TRACES_SECONDS = 1  # How long a command that need not wait for traces still watches for the process to fail.
POLL_SECONDS = 0.05
# Environment defaults that stop MLflow's telemetry and background jobs, and make a dead server fail quickly.
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "OPENBLAS_NUM_THREADS": "1",  # MLflow imports NumPy, whose idle threads cost CPU.
}


def mlflow_environment() -> dict[str, str]:
    """Returns the environment for a process that runs MLflow, which never gets the key to sealed cases."""
    return QUIET_MLFLOW | {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}


class Mirror:
    """A handle on the child process that copies runs from the journal in `home` to the MLflow store at `uri`.

    Creating a `Mirror` starts the process. Call `poke` whenever more of a run has been saved, and `finish` at the end.
    MLflow keeps global state and is slow to import, which is why it gets a process and not a thread. A failure never
    raises: `warn` is called, and the rest of the run stays owed.
    """

    def __init__(self, home: Path, uri: str, warn: Warn = log_warning) -> None:
        self._home = home
        self._uri = uri
        self._warn = warn
        self._run_id = ""
        self._log = home / "mlflow.log"
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError), self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "promptvet.runs.tracking.mirror", str(home)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                env=mlflow_environment() | {"MLFLOW_TRACKING_URI": uri},
                start_new_session=True,
            )

    def poke(self, run_id: str) -> None:
        """Tells the process that more of this run has been saved in the journal."""
        self._run_id = run_id
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{run_id}\n".encode())

    def finish(self, wait: bool = True) -> None:
        """Tells the process that no more run ids will come and, with `wait`, waits until MLflow has everything.

        After `defer_waits`, the wait is queued instead, and its length depends on the store:

        - Any store but SQLite: until everything is copied.
        - The user's own SQLite store, or any SQLite store with `--json`: until everything but the traces is copied.
        - Otherwise there is no wait, and the process finishes in the background.
        """
        if self._process and self._process.stdin:
            self._process.stdin.close()
        if not wait:
            return
        deferred = DEFERRED_WAITS.get()
        if not deferred:
            self._wait_for_all()
            return
        if deferred.for_a_script:
            self._wait_until(_has_run_id)
        if not self._uri.startswith("sqlite:"):
            # A CI job's machine may be deleted right after the command, along with whatever the journal still owes.
            deferred.waits.append(self._wait_for_all)
        elif deferred.for_a_script or self._uri != local_uri(self._home):
            deferred.waits.append(self._wait_for_all_but_traces)

    def _wait_for_all(self) -> None:
        if not self._process:
            self._warn_of_failure()
            return
        try:
            self._process.wait(FINISH_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        if self._process.wait() != 0:
            self._warn_of_failure()

    def _wait_for_all_but_traces(self) -> None:
        """Waits for the run and its trials. The process writes the traces after this command has exited."""
        self._wait_until(_has_all_but_traces)
        with suppress(subprocess.TimeoutExpired):
            if not self._process or self._process.wait(TRACES_SECONDS) != 0:
                self._warn_of_failure()

    def _wait_until(self, is_enough: Callable[["Mirrored"], bool]) -> None:
        """Polls the journal until `is_enough` accepts what has been copied, the process ends, or the time is up."""
        deadline = time.monotonic() + FINISH_SECONDS
        with closing(Journal(self._home)) as journal:
            while self._process and self._process.poll() is None and time.monotonic() < deadline:
                if is_enough(journal.mirrored(self._run_id)):
                    return
                time.sleep(POLL_SECONDS)

    def _warn_of_failure(self) -> None:
        self._warn(Notice("warning.mlflow", uri=without_password(self._uri), log=str(self._log)))


def send_what_is_owed(journal: Journal, run: RunHeader) -> None:
    """Copies whatever the run's MLflow store lacks, starting with this run. A failure is logged as a warning."""
    mirror = Mirror(journal.home, uri_of(run))
    mirror.poke(run.id)
    mirror.finish()


# Deferred waits, which let the command line print a result before it waits for MLflow


@dataclass
class DeferredWaits:
    """The waits for MLflow that the command line will run after it has printed the result.

    `for_a_script` is true with `--json`. That output includes the run's MLflow ids, so the wait for them comes first.
    """

    for_a_script: bool
    waits: list[Callable[[], None]] = field(default_factory=list)


DEFERRED_WAITS: ContextVar[DeferredWaits | None] = ContextVar("deferred_waits", default=None)


def defer_waits(for_a_script: bool) -> list[Callable[[], None]]:
    """Makes `Mirror.finish` in this thread queue its wait instead of blocking, and returns that queue.

    The caller must run the queued functions before it exits.
    """
    deferred = DeferredWaits(for_a_script)
    DEFERRED_WAITS.set(deferred)
    return deferred.waits


# The record of what has been copied

Mirrored = Mapping[str, tuple[str, str]]
"""The journal's record of what has been copied of one run: for each item, its MLflow id and a version.

For a finished run that MLflow has in full, it includes:

    {"run": (mlflow_run_id, content_hash), "trials": (mlflow_run_id, "2"), "complete": (mlflow_run_id, "2")}
"""

TRIALS = "trials"
"""The item that is recorded once all the trials of a finished run are copied."""
COMPLETE = "complete"
"""The item that is recorded once the run's traces are copied too."""
LAYOUT = "2"
"""The current version of TRIALS and COMPLETE. In the older layout, "", trials have no ranks and no linked traces."""
REGISTRY = "registry"
"""The item for an exported winner. Its id is the prompt's name, and its version is OWED until it is registered."""
OWED = "owed"


def is_owed(mirrored: Mirrored) -> bool:
    """Returns whether any of a run has yet to be copied to MLflow. An unfinished run is always owed."""
    return COMPLETE not in mirrored or owes_registry(mirrored)


def owes_registry(mirrored: Mirrored) -> bool:
    """Returns whether a run's winner was exported, and is not in the prompt registry yet."""
    return REGISTRY in mirrored and mirrored[REGISTRY][1] == OWED


def is_ranked(mirrored: Mirrored) -> bool:
    """Returns whether a run's trials have their ranks in MLflow."""
    return TRIALS in mirrored and mirrored[TRIALS][1] == LAYOUT


def has_old_layout(mirrored: Mirrored) -> bool:
    """Returns whether a run was copied in full, but in an older layout than LAYOUT."""
    # `clean --mlflow` marks the runs of a deleted store as complete with no id, so that they are not copied again.
    mlflow_id, version = mirrored.get(COMPLETE, ("", ""))
    return bool(mlflow_id) and version != LAYOUT


def _has_run_id(mirrored: Mirrored) -> bool:
    return "run" in mirrored and bool(mirrored["run"][0])


def _has_all_but_traces(mirrored: Mirrored) -> bool:
    return (TRIALS in mirrored or COMPLETE in mirrored) and not owes_registry(mirrored)


# Addresses and names


def without_password(uri: str) -> str:
    """Returns a tracking URI that is safe to store and show: "https://me:secret@host" becomes "https://host"."""
    parts = urlsplit(uri)
    # In an HTTP URL, a user name with no password is an access token.
    has_secret = parts.password or (parts.username and parts.scheme in ("http", "https"))
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1) if has_secret else uri


def uri_of(run: RunHeader) -> str:
    """Returns a run's tracking URI. The journal stores no password, so that comes from MLFLOW_TRACKING_URI, if set."""
    with_password = os.environ.get("MLFLOW_TRACKING_URI", "")
    return with_password if without_password(with_password) == run.tracking_uri else run.tracking_uri


def is_databricks(uri: str) -> bool:
    """Returns whether a tracking address is a Databricks workspace."""
    return uri == "databricks" or uri.startswith("databricks:")


def chosen_names(run: RunHeader) -> TrackingSettings:
    """Returns the `tracking` settings in the run's experiment file, or the defaults if the file cannot be read.

    The file is read as it is now, so that the user can correct a name after the run.
    """
    with suppress(InputError):
        return read_source(Path(run.experiment), {}).settings.tracking
    return TrackingSettings()


def experiment_name(run: RunHeader) -> str:
    """Returns the name of the MLflow experiment that a run goes in."""
    return chosen_names(run).experiment or run.name


def experiment_problem(uri: str, name: str) -> str | None:
    """Returns why the store would refuse an experiment's name, with the fix, or None."""
    if is_databricks(uri) and not name.startswith("/"):
        return Notice("tracking.needs_path", name=name)
    return None


def prompt_problem(uri: str, name: str | None) -> Notice | None:
    """Returns why the prompt registry would refuse a name, with the fix, or None."""
    if is_databricks(uri) and not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", name or "", re.ASCII):
        return Notice("warning.databricks_name")
    return None


def prompt_name(uri: str, name: str, part: str) -> str:
    """Returns the name under which one part of a prompt goes into MLflow's prompt registry.

    For the prompt "router", the part "main" is "router", and the part "system" is "router.system", or "router_system"
    on Databricks. Characters that the registry forbids are replaced, and a hash is then appended to keep names
    distinct.
    """
    if is_databricks(uri):
        if part == "main":
            return name
        # A Databricks name is "catalog.schema.prompt", so it cannot take another dot.
        slug = re.sub(r"[^a-zA-Z0-9_]+", "_", part).strip("_")
        return f"{name}_{slug}" if slug == part else f"{name}_{slug}{digest(part, 6)}"
    full_name = name if part == "main" else f"{name}.{part}"
    slug = re.sub(r"[^a-zA-Z0-9_.-]+", "-", full_name).strip("-")[:200]
    return slug if slug == full_name else f"{slug or 'prompt'}-{digest(full_name, 6)}"


# The local store: MLflow's SQLite database and artifacts, beside the journal in `home`

ARTIFACTS = "mlflow-artifacts"
LOCKS = "mlflow-locks"
# The files are listed by name because the user may keep other files in the same folder.
STORE_FILES = ("mlflow.db", "mlflow.db-journal", "mlflow.db-wal", "mlflow.db-shm", ARTIFACTS, "mlflow.log")
# The column of each table in which MLflow keeps absolute paths to artifacts. MLflow has no API to change them.
PATH_COLUMNS = {"runs": "artifact_uri", "trace_tags": "value", "experiments": "artifact_location"}


def mirror_lock(home: Path, run_id: str, wait: bool = True) -> BaseFileLock:
    """Returns the file lock for copying one run. Locks are per run, so that none waits for another run's traces."""
    return FileLock(home / LOCKS / run_id, timeout=-1 if wait else 0)


def shared_lock(home: Path) -> BaseFileLock:
    """Returns the file lock for what all runs share: the store's tables, the MLflow experiment and the registry."""
    return FileLock(home / "mlflow.lock")


@contextmanager
def lock_store(home: Path) -> Iterator[None]:
    """Keeps every writer out of the store while the block runs. Raises InputError if a run is being written."""
    # Every writer passes through this lock before it touches the store.
    with shared_lock(home):
        for path in (home / LOCKS).glob("*"):
            try:
                with mirror_lock(home, path.name, wait=False):
                    pass
            except Timeout:
                raise InputError(Notice("tracking.still_writing", run=path.name)) from None
        yield


def store_size(home: Path) -> int:
    """Returns the size of the local store in bytes."""
    return size_of(home / name for name in STORE_FILES)


def size_of(paths: Iterable[Path]) -> int:
    """Returns the total size of these files and folders in bytes. A missing file counts as 0."""
    total = 0
    for path in paths:
        for file in (path, *path.rglob("*")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() else 0
    return total


def delete_store(home: Path) -> None:
    """Deletes the local store. Raises EvaluationError if one of its files cannot be removed."""
    for name in STORE_FILES:
        path = home / name
        try:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        except OSError as error:
            raise EvaluationError(Notice("tracking.cannot_delete", path=path, cause=str(error.strerror))) from None


def repoint_artifacts(home: Path) -> None:
    """Rewrites the absolute artifact paths in the local store if the project folder has moved.

    Otherwise the old artifacts would be missing, and new ones would go where the folder used to be.
    """
    if not (home / "mlflow.db").exists():
        return
    current = (home / ARTIFACTS).as_uri()
    # A store that is busy or half made is skipped, and the next call corrects it.
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(home / "mlflow.db")) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        locations = {location for (location,) in store.execute(query, [f"file:%/{ARTIFACTS}"])}
        for old in locations - {current}:
            for table, column in PATH_COLUMNS.items():
                store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, current])
