import os
import socket
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from promptvet.runs import tracking
from promptvet.runs.tracking import launcher, viewer

WRITERS = ("mirror", "traces")


@pytest.fixture
def reserved_port():
    """Nothing listens on it, and no other test can be given it. Linux lets a server share it with this socket."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port


@pytest.fixture(autouse=True)
def patience_with_mlflow(monkeypatch):
    """A busy machine must not pass for a server that hangs."""
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "600")
    monkeypatch.setattr(launcher, "FINISH_SECONDS", 1200)
    monkeypatch.setattr(viewer, "START_SECONDS", 600)


@pytest.fixture
def client_for(monkeypatch):
    """Returns MLflow's own client for the store of a command's result."""
    for name, value in launcher.QUIET_MLFLOW.items():
        monkeypatch.setenv(name, os.environ.get(name, value))
    from mlflow import MlflowClient

    return lambda result: MlflowClient(result["mlflow"]["uri"])


@pytest.fixture
def mlflow(monkeypatch):
    """A fake in place of MLflow, for the modules that write it. Import those inside the test."""
    fake = MagicMock()
    client = fake.MlflowClient()
    client.get_experiment_by_name.return_value = client.get_prompt.return_value = None
    client.create_experiment.return_value = "7"
    client.create_run.return_value.info.run_id = "run"
    client.get_run.return_value.info.artifact_uri = "file:///artifacts"
    fake.MlflowException = type("MlflowException", (Exception,), {})
    fake.TracingClient().tracking_uri = "databricks"
    fake.TracingClient().start_trace = lambda info: info
    fake.TraceInfo = SimpleNamespace
    for name in ("", ".entities", ".exceptions", ".tracing.client", ".utils"):
        monkeypatch.setitem(sys.modules, f"mlflow{name}", fake)
    for name in WRITERS:
        monkeypatch.delitem(sys.modules, f"promptvet.runs.tracking.{name}", raising=False)
    yield fake
    for name in WRITERS:
        sys.modules.pop(f"promptvet.runs.tracking.{name}", None)
        vars(tracking).pop(name, None)
