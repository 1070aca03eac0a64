"""Starts and stops the process that writes MLflow, so that MLflow never holds up or spoils a run."""

import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from promptvet.journal.moves import local_uri as local_uri
from promptvet.journal.records import Run
from promptvet.journal.store import Journal

log = logging.getLogger(__name__)

FINISH_SECONDS = 300
# In the journal's record of what MLflow has, this item asks for the winner to be registered.
REGISTRY = "registry"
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

    def __init__(self, home: Path, uri: str) -> None:
        self._uri = uri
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
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{run}\n".encode())

    def finish(self, wait: bool = True) -> None:
        """Waits until MLflow has everything. If that fails there is one warning, and the journal owes the rest."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
        if wait and not self._succeeds():
            log.warning(
                "MLflow at %s could not be written; see %s. Nothing is lost: `promptvet ui` or the next run sends it.",
                without_password(self._uri),
                self._log,
            )

    def _succeeds(self) -> bool:
        if not self._process:
            return False
        try:
            return not self._process.wait(FINISH_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            return False


def uri_of(run: Run) -> str:
    """With its password, which is never stored, if the environment has it."""
    with_password = os.environ.get("MLFLOW_TRACKING_URI", "")
    return with_password if without_password(with_password) == run.tracking_uri else run.tracking_uri


def send_what_is_owed(journal: Journal, run: Run) -> None:
    mirror = Mirror(journal.home, uri_of(run))
    mirror.poke(run.id)
    mirror.finish()
