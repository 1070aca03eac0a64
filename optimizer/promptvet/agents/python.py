"""The `python` agent. Each concurrent call has its own process, so a hung one can be ended."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptvet.errors import CaseError
from promptvet.files.limits import MOST_REPLY_BYTES, too_large
from promptvet_metrics.processes import kill_tree

START_SECONDS = 300


class Worker:
    def __init__(self, path: Path, function: str) -> None:
        """Raises CaseError if the agent's file cannot be imported."""
        command = [sys.executable, "-P", "-m", "promptvet.agents.worker", str(path), function]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        try:
            self._exchange(b"", START_SECONDS)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any, timeout_seconds: float) -> Any:
        return self._exchange(json.dumps(request).encode() + b"\n", timeout_seconds)

    def _exchange(self, request: bytes, timeout_seconds: float) -> Any:
        assert self._process.stdin and self._process.stdout
        deadline = time.monotonic() + timeout_seconds
        timer = threading.Timer(timeout_seconds, kill_tree, [self._process])
        timer.daemon = True
        timer.start()
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(request)
                self._process.stdin.flush()
            line = self._process.stdout.readline(MOST_REPLY_BYTES + 1)
        finally:
            timer.cancel()
        if len(line) > MOST_REPLY_BYTES:
            self.close()
            raise too_large("the agent's reply")
        if not line.endswith(b"\n"):
            self.close()
            if time.monotonic() >= deadline:
                raise CaseError(f"the agent timed out: no reply in {timeout_seconds:g} s (`run.timeout_s`)")
            raise CaseError(f"the agent's process exited with code {self._process.returncode}")
        message = json.loads(line)
        if "error" in message:
            raise CaseError(message["error"], answered=message.get("answered", False))
        return message["reply"]

    def close(self) -> None:
        """An idle worker exits by itself when its input ends, which lets the agent flush its files."""
        with suppress(BrokenPipeError, subprocess.TimeoutExpired):
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait(0.5)
        kill_tree(self._process)
        self._process.wait()


class PythonTransport:
    def __init__(self, path: Path, function: str, timeout_seconds: float) -> None:
        self._target = path, function
        self._timeout_seconds = timeout_seconds
        self._workers: list[Worker] = []
        self._own = threading.local()

    def prepare(self) -> None:
        if not (worker := getattr(self._own, "worker", None)) or not worker.alive:
            self._own.worker = Worker(*self._target)
            self._workers.append(self._own.worker)

    def send(self, request: Any) -> Any:
        return self._own.worker.ask(request, self._timeout_seconds)

    def close(self) -> None:
        closing = [threading.Thread(target=worker.close) for worker in self._workers if worker.alive]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
