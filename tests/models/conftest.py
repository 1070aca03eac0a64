import threading

import pytest

from models.wires import ROUTES
from support import Raw


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def serve(route, server, monkeypatch):
    """Serves a script on the route, and gives the model's settings."""
    return lambda script: route.serve(server, monkeypatch, script)


@pytest.fixture
def never_answers():
    """A script that holds each request until the test is over."""
    over = threading.Event()
    yield lambda request: over.wait() and Raw(None)
    over.set()
