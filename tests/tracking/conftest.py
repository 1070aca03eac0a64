import socket
import sys

import pytest

from promptvet.runs.tracking import launcher, viewer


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
