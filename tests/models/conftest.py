import threading

import pytest

from models.wires import HELLO, ROUTES, answer_on_any_api, by_name, complete
from support import Raw


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


@pytest.fixture
def serve(route, server, monkeypatch):
    """Serves a script on the route, and gives the model's settings."""
    return lambda script: route.serve(server, monkeypatch, script)


@pytest.fixture
def sent(server, monkeypatch):
    """The request that a provider's model is sent."""

    def send(name, messages=HELLO, **params):
        server.script = answer_on_any_api
        complete(by_name(name, server, monkeypatch), messages, **params)
        return server.requests[-1]

    return send


@pytest.fixture
def never_answers():
    """A script that holds each request until the test is over."""
    over = threading.Event()
    yield lambda request: over.wait() and Raw(None)
    over.set()
