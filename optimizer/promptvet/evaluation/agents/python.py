"""Calls an agent that is a Python function, in worker processes. `worker.py` is the other end of their pipes."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptvet.config.files import MAX_REPLY_BYTES, too_large
from promptvet.config.settings import AgentSettings
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import Checkout
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.custom import locate
from promptvet_metrics.processes import Processes

# How long a worker process may take to import the agent's file, and to exit by itself before it is killed.
START_SECONDS = 300
EXIT_SECONDS = 0.5


def agent_file(agent: AgentSettings, folder: Path) -> Path:
    """Returns the file that `agent.python` names. Raises ValueError if there is none."""
    return locate(agent.python or "", folder)[0]


class PythonTransport:
    """Calls a Python function. Each calling thread has a worker process of its own."""

    def __init__(
        self, agent: AgentSettings, folder: Path, timeout_seconds: float, checkout: Checkout | None = None
    ) -> None:
        """Raises ValueError if the agent's file does not exist."""
        path, function = locate(agent.python or "", folder)
        self._target = checkout.path(path) if checkout else path, function
        self._timeout_seconds = timeout_seconds
        self._processes = Processes()
        self._workers: list[Worker] = []
        self._thread = threading.local()

    def prepare(self) -> None:
        """Starts this thread's worker, unless it is running."""
        worker = getattr(self._thread, "worker", None)
        if not worker or not worker.alive:
            self._thread.worker = Worker(*self._target, self._processes)
            self._workers.append(self._thread.worker)

    def send(self, request: Any, case: Case) -> Any:
        """Returns the reply of this thread's worker."""
        return self._thread.worker.ask(request, self._timeout_seconds)

    def close(self) -> None:
        """Ends all the workers at the same time, and then any that is still importing the agent's file."""
        closing = [threading.Thread(target=worker.close) for worker in self._workers if worker.alive]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
        self._processes.close()


class Worker:
    """A process that runs the agent's function on one request at a time. Its code is in `worker.py`."""

    def __init__(self, path: Path, function: str, processes: Processes | None = None) -> None:
        """Starts the process, as one of `processes`. Raises CaseError if the agent's file cannot be imported."""
        command = [sys.executable, "-P", "-m", "promptvet.evaluation.agents.worker", str(path), function]
        self._processes = processes or Processes()
        self._process = self._processes.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            self._exchange(b"", START_SECONDS)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    def ask(self, request: Any, timeout_seconds: float) -> Any:
        """Returns the agent's reply. Raises CaseError if it fails, and also ends the process if it hangs."""
        return self._exchange(json.dumps(request).encode() + b"\n", timeout_seconds)

    def _exchange(self, request: bytes, timeout_seconds: float) -> Any:
        """Writes one line to the worker, and returns the reply in its next line. Raises CaseError on failure.

        Reading a pipe has no time limit, so a timer kills the process at the deadline, which ends the read. An empty
        request only waits for the worker's first line, which says whether the agent could be imported.
        """
        assert self._process.stdin and self._process.stdout
        deadline = time.monotonic() + timeout_seconds
        timer = threading.Timer(timeout_seconds, self._processes.end, [self._process])
        timer.daemon = True
        timer.start()
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(request)
                self._process.stdin.flush()
            line = self._process.stdout.readline(MAX_REPLY_BYTES + 1)
        finally:
            timer.cancel()
        if len(line) > MAX_REPLY_BYTES:
            self.close()
            raise too_large("the agent's reply")
        if not line.endswith(b"\n"):
            self.close()
            if time.monotonic() >= deadline:
                raise CaseError(Notice("error.no_reply", seconds=timeout_seconds))
            raise CaseError(f"the agent's process exited with code {self._process.returncode}")
        message = json.loads(line)
        if "raised" in message:
            raise CaseError(_raised_notice(**message["raised"]))
        if "error" in message:
            raise CaseError(message["error"], answered=message.get("answered", False))
        return message["reply"]

    def close(self) -> None:
        """Ends the process. An idle one exits by itself when its input ends, which lets the agent flush its files."""
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait(EXIT_SECONDS)
        self._processes.end(self._process)


def _raised_notice(type: str, message: str, file: str, line: int | None) -> Notice:
    if line is None:
        return Notice("error.raised", exception=f"{type}: {message}")
    return Notice("error.raised_at", type=type, file=file, line=line, message=message)
