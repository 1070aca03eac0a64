"""Ways to test a time limit that hold on a busy machine: only work that hangs ever runs under a short one."""

import json
import threading
import time
from concurrent.futures import Future

from promptvet.errors import TimedOut
from promptvet.evaluation.agents import protocol
from promptvet.evaluation.agents.python import Worker
from promptvet.models.command import Runner
from promptvet.models.http import Http
from support import PATIENCE_SECONDS, Raw

SHORT_SECONDS = 0.2
TIMES_OUT = Raw(598)


def with_instant_time_outs(monkeypatch):
    """A reply of TIMES_OUT counts as a time-out, so that no real limit has to be short."""
    post_to = Http.post_to

    def post(self, url, *arguments):
        if (response := post_to(self, url, *arguments)).status == TIMES_OUT.status:
            raise TimedOut(f"{url}: no reply")
        return response

    monkeypatch.setattr(Http, "post_to", post)


def limit_only(monkeypatch, hangs):
    """Keeps the user's agent to its time limit for the requests that `hangs` picks, and is patient with the rest.

    It is for one request at a time.
    """
    ask, run, post = Worker.ask, Runner.run, Http.post

    def ask_worker(self, request, timeout_seconds, args=None):
        return ask(self, request, timeout_seconds if hangs(request) else PATIENCE_SECONDS, args)

    def run_program(self, command, folder, environment, timeout_seconds, text, within):
        seconds = timeout_seconds if hangs(json.loads(text)) else PATIENCE_SECONDS
        return run(self, command, folder, environment, seconds, text, within=within)

    def post_to_url(self, request):
        return post(self if hangs(request) else Http(self._url, self._key, PATIENCE_SECONDS), request)

    monkeypatch.setattr(Worker, "ask", ask_worker)
    monkeypatch.setattr(Runner, "run", run_program)
    monkeypatch.setattr(Http, "post", post_to_url)


def start_limits_when(monkeypatch, is_hanging):
    """Starts the clock of a Python agent, a command or a tool only once it has got as far as its hang."""
    wait_for_program = Runner._wait

    def wait(self, *arguments):
        _wait_until(is_hanging)
        return wait_for_program(self, *arguments)

    class LateTimer(threading.Timer):
        def run(self):
            _wait_until(lambda: is_hanging() or self.finished.is_set())
            super().run()

    class LateFuture(Future):
        def result(self, timeout=None):
            _wait_until(lambda: is_hanging() or self.done())
            return super().result(timeout)

    monkeypatch.setattr(Runner, "_wait", wait)
    monkeypatch.setattr(threading, "Timer", LateTimer)
    monkeypatch.setattr(protocol, "Future", LateFuture)


def _wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the work never began to hang"
        time.sleep(0.01)
