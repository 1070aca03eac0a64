"""Supports `promptvet ui`: builds the link to a run in the MLflow UI, and serves that UI for a store on disk.

A remote MLflow server or a Databricks workspace already has a UI, and only needs the link. For a store on disk, `serve`
starts `mlflow server` on the loopback interface.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import urllib3

from promptvet.errors import EvaluationError, InputError
from promptvet.notices import Notice, log
from promptvet.results import Tracking
from promptvet.runs.journal.records import RunHeader
from promptvet.runs.tracking.launcher import ARTIFACTS, mlflow_environment, repoint_artifacts

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
START_SECONDS = 120


def link(server: str, run: RunHeader, tracking: Tracking, is_ranked: bool) -> str:
    """Returns the link to an `eval`'s page or, for any other run, to the list of its trials (candidate prompts).

    If the trials have a `rank` metric in MLflow, the list starts with the winner. Otherwise it starts with the trials
    that were scored on the most cases.
    """
    if not tracking.experiment_id:
        return server
    page = f"{server.rstrip('/')}/#/experiments/{tracking.experiment_id}/runs"
    if run.kind == "eval" and tracking.run_id:
        return f"{page}/{tracking.run_id}"
    order, ascending = ("rank", "true") if is_ranked else ("cases", "false")
    view = {
        "searchFilter": f"tags.promptvet.run='{run.id}'",
        "orderByKey": f"metrics.`{order}`",
        "orderByAsc": ascending,
    }
    return f"{page}?{urlencode(view)}"


def workspace_link(experiment: str, tracking: Tracking) -> str:
    """Returns the link to an experiment in Databricks. Raises InputError unless DATABRICKS_HOST is set."""
    host = os.environ.get("DATABRICKS_HOST", "").removeprefix("https://").rstrip("/")
    if not host:
        raise InputError(Notice("tracking.needs_host", experiment=experiment))
    return f"https://{host}/ml/experiments/{tracking.experiment_id or ''}"


@contextmanager
def serve(uri: str, home: Path, port: int | None) -> Iterator[str]:
    """Starts the MLflow UI, yields its address once it answers, and stops it afterwards.

    Raises InputError if the `port` is in use, and EvaluationError if the server does not start.
    """
    port = _free_port(port)
    repoint_artifacts(home)
    log.info(Notice("terminal.starting_mlflow"))
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1", "--host", HOST, "--port", str(port)]
    command += ["--artifacts-destination", str(home / ARTIFACTS), "--allowed-hosts", f"{HOST}:*,localhost:*"]
    # Settings that are meant for the user's own server could open this one, which has no password, to any web page.
    environment = {name: value for name, value in mlflow_environment().items() if not name.startswith("MLFLOW_SERVER_")}
    # With `docker` on its PATH, the server would contact the Docker socket as it starts, so those folders are left out.
    paths = [folder for folder in os.get_exec_path() if not (Path(folder) / "docker").exists()]
    environment |= {
        "PATH": os.pathsep.join(paths) or str(home),
        "MLFLOW_BACKEND_STORE_URI": uri,  # On the command line, other users could read its password.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
    }
    log_file = home / "mlflow-ui.log"
    with log_file.open("wb") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, cwd=home, start_new_session=True
        )
    try:
        address = f"http://{HOST}:{port}"
        deadline = time.monotonic() + START_SECONDS
        while not _is_healthy(address):
            if server.poll() is not None or time.monotonic() > deadline:
                raise EvaluationError(Notice("tracking.ui_failed", log_file=log_file))
            time.sleep(0.25)
        yield address
    finally:
        # The server has child processes, so its whole process group is stopped.
        if sys.platform != "win32":
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
        server.terminate()
        server.wait()


def _free_port(wanted: int | None) -> int:
    """Returns the `wanted` port, or else the default or any free port. Raises InputError if `wanted` is in use."""
    # Port 0 has the system choose one.
    ports = [wanted] if wanted else [DEFAULT_PORT, 0]
    for port in ports:
        with suppress(OSError), socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    raise InputError(Notice("tracking.port_in_use", port=str(wanted)))


def _is_healthy(address: str) -> bool:
    try:
        return urllib3.request("GET", f"{address}/health", retries=False).status == 200
    except urllib3.exceptions.HTTPError:
        return False
