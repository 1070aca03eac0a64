"""MLflow as a command sees it: the process that writes it, what that still owes, its names and its local store.

Only that process imports MLflow, so MLflow never holds up or spoils a run.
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

from promptvet.config.loading import read_source
from promptvet.config.settings import TrackingSettings
from promptvet.errors import EvaluationError, InputError
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.journal.records import RunHeader, local_uri
from promptvet.runs.journal.store import Journal
from promptvet_metrics.records import digest

FINISH_SECONDS = 300
TRACES_SECONDS = 1
POLL_SECONDS = 0.05
NICENESS = 10
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}

Mirrored = Mapping[str, tuple[str, str]]
"""The journal's record of what MLflow has of one run: an id and a version for each item, such as these."""

TRIALS = "trials"
"""The item for a finished run with all its trials."""
COMPLETE = "complete"
"""The item for a finished run with its traces too."""
LAYOUT = "2"
"""The version of those two items. It is empty where MLflow's trials have no ranks and no traces of their own."""
REGISTRY = "registry"
"""The item for an exported winner. Its id is the prompt's name, and its version is `OWED` until it is registered."""
OWED = "owed"

ARTIFACTS = "mlflow-artifacts"
LOCKS = "mlflow-locks"
# By name, as the folder may be one that the user has other files in.
STORE_FILES = ("mlflow.db", "mlflow.db-journal", "mlflow.db-wal", "mlflow.db-shm", ARTIFACTS, "mlflow.log")
# The columns in which MLflow keeps absolute paths of artifacts, by table. It has no call that changes them.
PATH_COLUMNS = {"runs": "artifact_uri", "trace_tags": "value", "experiments": "artifact_location"}


class Mirror:
    """Starts the process that copies runs from the journal in `home` to the MLflow store at `uri`.

    MLflow keeps global state and is slow to import, which is why it gets a process and not a thread. A failure never
    raises: it goes to `warn`, and the journal owes MLflow the rest.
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
                env=QUIET_MLFLOW | dict(os.environ) | {"MLFLOW_TRACKING_URI": uri},
                start_new_session=True,
            )
            if sys.platform != "win32":
                os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)

    def poke(self, run_id: str) -> None:
        """Tells the process that the journal has news of a run."""
        self._run_id = run_id
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{run_id}\n".encode())

    def finish(self, wait: bool = True) -> None:
        """Tells the process that no more news will come, and with `wait`, waits until MLflow has everything.

        For the command line, it waits only for what the result needs, and leaves the rest until that is printed.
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
            # A CI job's machine may be gone a moment later, and the journal with it.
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
        """Leaves the traces to the process, which outlives this one. What it cannot finish stays owed."""
        self._wait_until(_has_all_but_traces)
        with suppress(subprocess.TimeoutExpired):
            if not self._process or self._process.wait(TRACES_SECONDS) != 0:
                self._warn_of_failure()

    def _wait_until(self, is_enough: Callable[[Mirrored], bool]) -> None:
        """Waits until MLflow has enough of the run, or the process ends, or the time is up."""
        deadline = time.monotonic() + FINISH_SECONDS
        with closing(Journal(self._home)) as journal:
            while self._process and self._process.poll() is None and time.monotonic() < deadline:
                if is_enough(journal.mirrored(self._run_id)):
                    return
                time.sleep(POLL_SECONDS)

    def _warn_of_failure(self) -> None:
        self._warn(Notice("warning.mlflow", uri=without_password(self._uri), log=str(self._log)))


def send_what_is_owed(journal: Journal, run: RunHeader) -> None:
    """Brings a run's MLflow store up to date, with that run first. A failure is logged as a warning."""
    mirror = Mirror(journal.home, uri_of(run))
    mirror.poke(run.id)
    mirror.finish()


# What MLflow has of a run


def is_owed(mirrored: Mirrored) -> bool:
    """Returns whether MLflow lacks anything of a run. That is always so until the run has finished."""
    return COMPLETE not in mirrored or owes_registry(mirrored)


def owes_registry(mirrored: Mirrored) -> bool:
    """Returns whether a run's winner was exported, and is not in the prompt registry yet."""
    return REGISTRY in mirrored and mirrored[REGISTRY][1] == OWED


def is_ranked(mirrored: Mirrored) -> bool:
    """Returns whether a run's trials have their ranks in MLflow."""
    return TRIALS in mirrored and mirrored[TRIALS][1] == LAYOUT


def has_old_layout(mirrored: Mirrored) -> bool:
    """Returns whether MLflow has a whole run, but in another layout than today's."""
    # A run that was deleted with its store is complete too, and has no id.
    mlflow_id, version = mirrored.get(COMPLETE, ("", ""))
    return bool(mlflow_id) and version != LAYOUT


def _has_run_id(mirrored: Mirrored) -> bool:
    return "run" in mirrored and bool(mirrored["run"][0])


def _has_all_but_traces(mirrored: Mirrored) -> bool:
    return (TRIALS in mirrored or COMPLETE in mirrored) and not owes_registry(mirrored)


# Addresses and names


def without_password(uri: str) -> str:
    """Returns a tracking address as it may be stored and shown."""
    parts = urlsplit(uri)
    # On the web, a name with no password is a token.
    has_secret = parts.password or (parts.username and parts.scheme in ("http", "https"))
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1) if has_secret else uri


def uri_of(run: RunHeader) -> str:
    """Returns a run's tracking address. Its password is never stored, and is added if the environment has it."""
    with_password = os.environ.get("MLFLOW_TRACKING_URI", "")
    return with_password if without_password(with_password) == run.tracking_uri else run.tracking_uri


def is_databricks(uri: str) -> bool:
    """Returns whether a tracking address is a Databricks workspace."""
    return uri == "databricks" or uri.startswith("databricks:")


def chosen_names(run: RunHeader) -> TrackingSettings:
    """Returns the `tracking` settings in the run's experiment file, or the defaults if that cannot be read.

    They are read as the file is now, so that a name can be put right after the run.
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
        fix = "Set it to a path in your workspace, such as /Shared/support-router"
        return f'Databricks needs a path for the experiment, and "{name}" is none. {fix}.'
    return None


def prompt_problem(uri: str, name: str | None) -> Notice | None:
    """Returns why the prompt registry would refuse a name, with the fix, or None."""
    if is_databricks(uri) and not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", name or "", re.ASCII):
        return Notice("warning.databricks_name")
    return None


def prompt_name(uri: str, name: str, part: str) -> str:
    """Returns the name in the registry of one part of a prompt.

    The registry allows few characters. A name that has to change gets a hash, to stay distinct.
    """
    if is_databricks(uri):
        if part == "main":
            return name
        # A dot would make a fourth part of the name.
        slug = re.sub(r"[^a-zA-Z0-9_]+", "_", part).strip("_")
        return f"{name}_{slug}" if slug == part else f"{name}_{slug}{digest(part, 6)}"
    full_name = name if part == "main" else f"{name}.{part}"
    slug = re.sub(r"[^a-zA-Z0-9_.-]+", "-", full_name).strip("-")[:200]
    return slug if slug == full_name else f"{slug or 'prompt'}-{digest(full_name, 6)}"


# The local store, beside the journal in `home`


def mirror_lock(home: Path, run_id: str, wait: bool = True) -> BaseFileLock:
    """Returns the lock for writing one run. Each has its own, so that none waits behind an earlier one's traces."""
    return FileLock(home / LOCKS / run_id, timeout=-1 if wait else 0)


def shared_lock(home: Path) -> BaseFileLock:
    """Returns the lock for what runs have in common: the store's tables, the experiment and the registry."""
    return FileLock(home / "mlflow.lock")


@contextmanager
def kept_from_writers(home: Path) -> Iterator[None]:
    """Keeps every writer out of the store while the block runs. Raises InputError if a run is being written."""
    # Every writer passes through this lock before it touches the store.
    with shared_lock(home):
        for path in (home / LOCKS).glob("*"):
            try:
                with mirror_lock(home, path.name, wait=False):
                    pass
            except Timeout:
                raise InputError(
                    f"Run {path.name} is still being written to MLflow, so nothing was removed. Try again shortly."
                ) from None
        yield


def size(home: Path) -> int:
    """Returns the bytes that the store takes."""
    return size_of(home / name for name in STORE_FILES)


def size_of(paths: Iterable[Path]) -> int:
    """Returns the bytes in some files and folders. One that is not there, or vanishes meanwhile, has none."""
    total = 0
    for path in paths:
        for file in (path, *path.rglob("*")):
            with suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() else 0
    return total


def delete(home: Path) -> None:
    """Deletes the store. Raises EvaluationError if a file of it cannot be removed."""
    for name in STORE_FILES:
        path = home / name
        try:
            if path.is_dir():
                shutil.rmtree(path)
            path.unlink(missing_ok=True)
        except OSError as error:
            raise EvaluationError(f"{path}: {error.strerror}. Stop `promptvet ui`, and run this again.") from None


def repoint_artifacts(home: Path) -> None:
    """Corrects the store's paths, if its folder has moved.

    Otherwise the old artifacts would be missing, and new ones would go where the folder used to be.
    """
    if not (home / "mlflow.db").exists():
        return
    current = (home / ARTIFACTS).as_uri()
    # A store that is busy or half made is seen to next time.
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(home / "mlflow.db")) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        locations = {location for (location,) in store.execute(query, [f"file:%/{ARTIFACTS}"])}
        for old in locations - {current}:
            for table, column in PATH_COLUMNS.items():
                store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, current])


# Lets the command line print a result before it waits for MLflow.
#
# The command line imports this as it starts, so it imports nothing that is slow to load.


@dataclass
class DeferredWaits:
    """The waits that were put off. A result that is `for_a_script` has MLflow's ids in it."""

    for_a_script: bool
    waits: list[Callable[[], None]] = field(default_factory=list)


DEFERRED_WAITS: ContextVar[DeferredWaits | None] = ContextVar("deferred_waits", default=None)


def defer_waits(for_a_script: bool) -> list[Callable[[], None]]:
    """Has this thread's runs return without waiting for MLflow, so that the command line can print the result first.

    Returns a list, which gathers the waits that the caller must then run.
    """
    deferred = DeferredWaits(for_a_script)
    DEFERRED_WAITS.set(deferred)
    return deferred.waits
