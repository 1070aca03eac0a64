import gc
import os
from unittest.mock import Mock

import pytest
import tenacity
from hypothesis import HealthCheck, settings

from promptvet.models import retrying
from promptvet.runs import session
from promptvet.runs.tracking import launcher
from promptvet.verdict.locks import CI_VARIABLES, WORKSPACE_VARIABLES
from support import ChatServer, Project

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "mlflow: writes to a real MLflow store, which takes seconds")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("mlflow"):
            item.add_marker("slow")


def pytest_collection_finish():
    # The imported libraries live to the end, so the garbage collector need not walk them again and again.
    gc.freeze()


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    """In CI, a verdict pushes its evidence. A test that wants that says so."""
    for name in (*CI_VARIABLES, *WORKSPACE_VARIABLES):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def project(tmp_path, server, monkeypatch, capfd, request):
    monkeypatch.chdir(tmp_path)
    for name in ("PROMPTVET_HOME", "PROMPTVET_LANG", "MLFLOW_TRACKING_URI", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(retrying, "BACKOFF", tenacity.wait_none())
    if not request.node.get_closest_marker("mlflow"):
        for module in (session, launcher):
            monkeypatch.setattr(module, "Mirror", Mock())
    return Project(tmp_path, server, capfd)


@pytest.fixture
def git_identity(monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.com")


@pytest.fixture(autouse=True)
def without_key(monkeypatch, tmp_path_factory):
    """The holder of a key keeps files in the user's state folder."""
    monkeypatch.delenv("PROMPTVET_KEY", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def pytest_sessionstart():
    """A cloud's SDK that finds no credentials asks a metadata address. Google's reads this switch as it is imported."""
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
