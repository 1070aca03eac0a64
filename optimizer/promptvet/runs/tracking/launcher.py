"""Starts and stops the process that writes MLflow, so that MLflow never holds up or spoils a run."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from filelock import BaseFileLock, FileLock, Timeout

from promptvet.config.loading import read_source
from promptvet.config.settings import TrackingSettings
from promptvet.errors import EvaluationError, InputError
from promptvet.hashing import digest
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.records import local_uri as local_uri
from promptvet.runs.journal.store import Journal
from promptvet.runs.tracking.waiting import AFTERWARDS

EXPERIMENT_ADVICE = "Set it to a path in your workspace, such as /Shared/support-router"
PROMPT_ADVICE = "Set it to catalog.schema.name, such as main.default.support_router"


def chosen_names(run: Run) -> TrackingSettings:
    """From the experiment's file as it is now, so that a name can be put right after the run. None, if it is gone."""
    with suppress(InputError):
        return read_source(Path(run.experiment), {}).settings.tracking
    return TrackingSettings()


def experiment_name(run: Run) -> str:
    return chosen_names(run).experiment or run.name


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks:")


def experiment_problem(uri: str, name: str) -> str | None:
    if is_databricks(uri) and not name.startswith("/"):
        return f'Databricks needs a path for the experiment, and "{name}" is none. {EXPERIMENT_ADVICE}.'
    return None


def prompt_problem(uri: str, name: str | None) -> str | None:
    if is_databricks(uri) and not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", name or "", re.ASCII):
        return f"Databricks needs a name of three parts for the prompt, in letters, digits, _ and -. {PROMPT_ADVICE}."
    return None


def prompt_name(uri: str, name: str, part: str) -> str:
    """The registry allows few characters. A changed name gets a hash, to stay distinct."""
    if is_databricks(uri):
        # A dot would make a fourth part.
        slug = re.sub(r"[^a-zA-Z0-9_]+", "_", part).strip("_")
        return name if part == "main" else f"{name}_{slug if slug == part else slug + digest(part, 6)}"
    name = name if part == "main" else f"{name}.{part}"
    slug = re.sub(r"[^a-zA-Z0-9_.-]+", "-", name).strip("-")[:200]
    return slug if slug == name else f"{slug or 'prompt'}-{digest(name, 6)}"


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


FINISH_SECONDS = 300
TRACES_SECONDS = 1
POLL_SECONDS = 0.05
Mirrored = Mapping[str, tuple[str, str]]
# In the journal's record of what MLflow has, this holds the prompt's name, and is OWED until it is registered.
REGISTRY, OWED = "registry", "owed"
# A finished run with all its trials; and with its traces too.
TRIALS, COMPLETE = "trials", "complete"
# The version of those two. The first release, which ranked no trials and gave them no traces, left it empty.
LAYOUT = "2"
NICENESS = 10
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "10",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def without_password(uri: str) -> str:
    """A tracking address as it may be stored and shown."""
    parts = urlsplit(uri)
    # On the web, a name with no password is a token.
    secret = parts.password or (parts.username and parts.scheme in ("http", "https"))
    return uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1) if secret else uri


class Mirror:
    """MLflow keeps global state and is slow to import, which is why it gets a process and not a thread."""

    def __init__(self, home: Path, uri: str, warn: Warn = log_warning) -> None:
        self._report = warn
        self._home = home
        self._uri = uri
        self._run = ""
        self._log = home / "mlflow.log"
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError), self._log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "promptvet.tracking.mirror", str(home)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                env=QUIET_MLFLOW | dict(os.environ) | {"MLFLOW_TRACKING_URI": uri},
                start_new_session=True,
            )
            if sys.platform != "win32":
                os.setpriority(os.PRIO_PROCESS, self._process.pid, NICENESS)

    def poke(self, run: str) -> None:
        """Says that the journal has news of a run."""
        self._run = run
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{run}\n".encode())

    def finish(self, wait: bool = True) -> None:
        """Waits until MLflow has everything. If that fails there is one warning, and the journal owes the rest.

        For the command line, it waits only for what the result needs, and leaves the rest until that is printed.
        """
        if self._process and self._process.stdin:
            self._process.stdin.close()
        if not wait:
            return
        if not (afterwards := AFTERWARDS.get()):
            self._wait_for_all()
            return
        if afterwards.for_a_script:
            self._wait_until(lambda known: bool(known.get("run", ("", ""))[0]))
        if not self._uri.startswith("sqlite:"):
            # A CI job's machine may be gone a moment later, and the journal with it.
            afterwards.waits.append(self._wait_for_all)
        elif afterwards.for_a_script or self._uri != local_uri(self._home):
            afterwards.waits.append(self._wait_for_all_but_traces)

    def _wait_for_all_but_traces(self) -> None:
        """The process outlives this one, and what it cannot finish stays owed."""
        self._wait_until(lambda known: bool(known.keys() & {TRIALS, COMPLETE}) and not owes_registry(known))
        with suppress(subprocess.TimeoutExpired):
            if not self._process or self._process.wait(TRACES_SECONDS):
                self._warn()

    def _wait_for_all(self) -> None:
        try:
            if not self._process or self._process.wait(FINISH_SECONDS):
                self._warn()
        except subprocess.TimeoutExpired:
            assert self._process
            self._process.kill()
            self._process.wait()
            self._warn()

    def _wait_until(self, is_enough: Callable[[Mirrored], bool]) -> None:
        """Or until the process ends."""
        deadline = time.monotonic() + FINISH_SECONDS
        with closing(Journal(self._home)) as journal:
            while self._process and self._process.poll() is None and time.monotonic() < deadline:
                if is_enough(journal.mirrored(self._run)):
                    return
                time.sleep(POLL_SECONDS)

    def _warn(self) -> None:
        self._report(Notice("warning.mlflow", uri=without_password(self._uri), log=str(self._log)))


def owes_registry(known: Mirrored) -> bool:
    return REGISTRY in known and known[REGISTRY][1] == OWED


def is_owed(known: Mirrored) -> bool:
    return COMPLETE not in known or owes_registry(known)


def is_ranked(known: Mirrored) -> bool:
    return TRIALS in known and known[TRIALS][1] == LAYOUT


def has_old_layout(known: Mirrored) -> bool:
    """A run that was deleted with its store is complete too, and has no id."""
    mlflow_id, version = known.get(COMPLETE, ("", ""))
    return bool(mlflow_id) and version != LAYOUT


def uri_of(run: Run) -> str:
    """With its password, which is never stored, if the environment has it."""
    with_password = os.environ.get("MLFLOW_TRACKING_URI", "")
    return with_password if without_password(with_password) == run.tracking_uri else run.tracking_uri


def send_what_is_owed(journal: Journal, run: Run) -> None:
    mirror = Mirror(journal.home, uri_of(run))
    mirror.poke(run.id)
    mirror.finish()
