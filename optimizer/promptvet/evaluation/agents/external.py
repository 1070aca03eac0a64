"""The user's own agent: a Python function, a command or a URL."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from promptvet.cases.fields import Conversation
from promptvet.cases.reading import variables
from promptvet.config.files import MOST_REPLY_BYTES, too_large, write_files
from promptvet.config.prompts import Candidate, write_prompt
from promptvet.config.settings import Settings
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.evaluation.agents.protocol import State, build_request, parse_body, read_reply, tail
from promptvet.hashing import digest
from promptvet.models.backend import max_tokens
from promptvet.models.command import Program
from promptvet.models.gateway import Gateway, ModelCall
from promptvet.models.prices import pricing_of
from promptvet.models.reply_limits import LEAST_TOKENS, most_input_tokens
from promptvet.models.server import Http
from promptvet_metrics import Case, Transcript
from promptvet_metrics.execution import kill_tree
from promptvet_metrics.values import as_text


class Transport(Protocol):
    def prepare(self) -> None:
        """Does this thread's start-up work, which is no part of a reply's latency."""
        ...

    def send(self, request: Any) -> Any:
        """Returns the reply's JSON value. Raises CaseError."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class ExternalAgent:
    settings: Settings
    transport: Transport
    identity: Any
    gateway: Gateway

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        model = self.settings.endpoint(candidate.model) if candidate.model else None
        request = build_request(candidate, model, case, variables(case, self.settings.cases.columns))
        # Another run's turns are never reused, since an agent that keeps state would not have heard them.
        if isinstance(case, Conversation):
            request["session"] = digest([self.gateway.run, candidate.id, case.id, attempt])
        if state:
            request["state"] = state.as_json()

        def connect() -> Callable[[], Transcript]:
            self.transport.prepare()
            return lambda: read_reply(self.transport.send(request), candidate.model, model)

        # promptvet cannot see the agent's code change, so only a version lets replies outlive the run.
        version = self.settings.agent.version
        tariff, output_tokens = model and pricing_of(model), max_tokens(candidate.params) or LEAST_TOKENS
        usd = tariff.most(most_input_tokens([request], candidate.params), output_tokens) if tariff else 0
        identity = [self.identity, version, request, attempt]
        reply = self.gateway.call_agent(
            ModelCall(identity, connect, candidate.model, "agent", usd, is_own_agent=True, shared=version is not None)
        )
        if state:
            # Were it taken as unchanged, an agent that forgets to return it would pass every "must not refund".
            if not isinstance(changed := reply.data.get("state"), dict):
                raise CaseError("the agent's reply has no `data.state`. Return the request's `state`, changed or not")
            state.value = changed
        return reply

    def close(self) -> None:
        self.transport.close()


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


class CommandTransport:
    def __init__(self, command: Sequence[str], folder: Path, files: Mapping[str, str], timeout_seconds: float) -> None:
        """`files` names each prompt part's file."""
        self._program = Program(command, folder, timeout_seconds, "the agent")
        self._files = files

    def prepare(self) -> None:
        pass

    def send(self, request: Any) -> Any:
        with TemporaryDirectory(ignore_cleanup_errors=True) as prompts:
            parts = request["prompts"]
            write_files({Path(prompts, file): write_prompt(parts[part], file) for part, file in self._files.items()})
            status, out, err = self._program.run(as_text(request) + "\n", {"PROMPTVET_PROMPT_DIR": prompts})
        if status is None:
            limit = f"no reply in {self._program.timeout_seconds:g} s (`run.timeout_s`)"
            raise CaseError(f"the agent timed out: {limit}{err.strip() and f'. It said: {tail(err)}'}")
        if status:
            raise CaseError(f"the agent exited with code {status}: {tail(err.strip() or out) or 'no message'}")
        return parse_body(out, f"Print logs to standard error{err.strip() and f', where it said: {tail(err)}'}")

    def close(self) -> None:
        self._program.close()


# These come from a proxy or a limiter. Any other failure is the agent's own, on this case.
PASSING = (429, 502, 503, 504)


class UrlTransport:
    def __init__(self, url: str, key: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._http = Http(url, key, timeout_seconds)

    def prepare(self) -> None:
        pass

    def send(self, request: Any) -> Any:
        try:
            response = self._http.post(request)
        except TimedOut:
            raise CaseError(f"the agent timed out: no reply in {self._timeout_seconds:g} s (`run.timeout_s`)") from None
        except Transient as error:
            if error.unreachable:
                raise
            raise CaseError(f"the agent dropped the connection: {error}") from None
        if response.is_success:
            return parse_body(response.text, "Return the reply as the whole body")
        cause = f"HTTP {response.status}: {tail(response.text)}"
        if response.status in (401, 403):
            raise EvaluationError(f"the key was refused ({cause}). Check `agent.api_key_env`.")
        if response.status in PASSING:
            raise Transient(cause, response.retry_after, throttled=response.status == 429)
        raise CaseError(f"the agent answered {cause}")

    def close(self) -> None:
        self._http.close()
