"""Calls the user's own agent: a Python function, a command or a URL.

`ExternalAgent` builds a JSON request from a candidate (the prompts, model and parameters under test) and a case. It
makes the call through the gateway, which caches, budgets and retries it. A `Transport`, of which there is one for each
kind of agent, delivers the request. A request looks like this:

    {"prompts": {"system": "Route the ticket."}, "model": {"name": "openai/gpt-4o", "base_url": null}, "params": {},
     "messages": [{"role": "user", "content": "I was charged twice"}], "vars": {"plan": "pro"}}

A conversation adds a `session` id, and `agent.state` adds `state`. `protocol.read_reply` describes the reply.
"""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from promptvet.cases.fields import Conversation
from promptvet.cases.reading import variables
from promptvet.config.files import MAX_REPLY_BYTES, too_large, write_files
from promptvet.config.prompts import Candidate, prompt_file_text
from promptvet.config.settings import Model, Settings
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.evaluation.agents.protocol import State, excerpt, read_reply
from promptvet.models.backend import max_tokens
from promptvet.models.command import Program
from promptvet.models.gateway import Gateway, ModelCall, Send
from promptvet.models.prices import pricing_of
from promptvet.models.reply_limits import MIN_TOKENS, max_input_tokens
from promptvet.models.routing import redirected_url
from promptvet.models.server import Http
from promptvet.notices import Notice
from promptvet_metrics import Case, Transcript
from promptvet_metrics.processes import Processes
from promptvet_metrics.records import as_text, digest, parse_json

# How long a worker process may take to import the agent's file, and to exit by itself before it is killed.
START_SECONDS = 300
EXIT_SECONDS = 0.5
# These come from a proxy or a rate limiter. Any other status is the agent's own failure on this case.
TRANSIENT_STATUSES = (429, 502, 503, 504)


class Transport(Protocol):
    """A way to get a request to the user's agent, and its reply back."""

    def prepare(self) -> None:
        """Does this thread's start-up work, which is no part of a reply's latency."""
        ...

    def send(self, request: Any) -> Any:
        """Returns the reply's JSON value. Raises CaseError if the agent fails."""
        ...

    def close(self) -> None:
        """Ends the transport's processes and connections."""
        ...


@dataclass(frozen=True)
class ExternalAgent:
    """The user's own agent, called through the gateway. `identity` distinguishes it from other agents in cache keys."""

    settings: Settings
    transport: Transport
    identity: Any
    gateway: Gateway

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Sends the agent one request. If there is a `state`, it is updated from the reply's `data.state`."""
        model = self.settings.endpoint(candidate.model) if candidate.model else None
        request: dict[str, Any] = {
            "prompts": candidate.prompts,
            "model": {"name": model and model.name, "base_url": model and model.base_url},
            "params": candidate.params,
            "messages": case.messages,
            "vars": variables(case, self.settings.cases.columns),
        }
        # The session id includes the run's id, so cached turns of another run are never reused. An agent that
        # remembers its sessions would not have received those turns.
        if isinstance(case, Conversation):
            request["session"] = digest([self.gateway.run, candidate.id, case.id, attempt])
        if state:
            request["state"] = state.as_json()

        def connect() -> Send:
            self.transport.prepare()
            return lambda: read_reply(self.transport.send(request), candidate.model, model)

        # promptvet cannot tell when the agent's code changes, so runs share replies only if `agent.version` is set.
        version = self.settings.agent.version
        key = [self.identity, version, request, attempt, *candidate.extras]
        # The agent inherits the environment, and with it any other address for its model.
        if model and (url := redirected_url(model)):
            key.append(url)
        call = ModelCall(
            request=key,
            connect=connect,
            alias=candidate.model,
            role="agent",
            worst_usd=_guess_worst_usd(model, request, candidate.params),
            is_own_agent=True,
            shared=version is not None,
        )
        reply = self.gateway.call_agent(call)
        if state:
            changed = reply.data.get("state")
            # If a missing state counted as unchanged, an agent that forgets to return it would pass every check such
            # as "must not refund".
            if not isinstance(changed, dict):
                raise CaseError(Notice("error.state_not_returned"))
            state.value = changed
        return reply

    def close(self) -> None:
        """Closes its transport."""
        self.transport.close()


def _guess_worst_usd(model: Model | None, request: dict[str, Any], params: dict[str, Any]) -> float:
    """Returns the most that the agent costs if it makes one call to its model with the whole request."""
    pricing = pricing_of(model) if model else None
    if not pricing:
        return 0
    return pricing.most(max_input_tokens([request], params), max_tokens(params) or MIN_TOKENS)


class PythonTransport:
    """Calls a Python function. Each calling thread has a worker process of its own."""

    def __init__(self, path: Path, function: str, timeout_seconds: float) -> None:
        self._target = path, function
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

    def send(self, request: Any) -> Any:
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


class CommandTransport:
    """Runs a command once for each request, with the request as its input and the prompt's parts as files."""

    def __init__(self, command: Sequence[str], folder: Path, files: Mapping[str, str], timeout_seconds: float) -> None:
        """`files` names each prompt part's file. Raises ValueError if there is no such program."""
        self._program = Program(command, folder, timeout_seconds, "the agent")
        self._files = files

    def prepare(self) -> None:
        """Does nothing, as there is nothing to start ahead of a request."""

    def send(self, request: Any) -> Any:
        """Returns the JSON that the command prints. Raises CaseError if it fails, hangs or prints anything else."""
        with TemporaryDirectory(ignore_cleanup_errors=True) as prompts:
            parts = request["prompts"]
            write_files(
                {Path(prompts, file): prompt_file_text(parts[part], file) for part, file in self._files.items()}
            )
            result = self._program.run(as_text(request) + "\n", {"PROMPTVET_PROMPT_DIR": prompts})
        log = result.stderr.strip()
        if result.status is None:
            no_reply = Notice("error.no_reply", seconds=self._program.timeout_seconds)
            raise CaseError(Notice("error.with_log", cause=no_reply, log=excerpt(result.stderr)) if log else no_reply)
        if result.status:
            said = excerpt(log or result.stdout) or "no message"
            raise CaseError(f"the agent exited with code {result.status}: {said}")
        advice = "Print logs to standard error"
        if log:
            advice += f", where it said: {excerpt(result.stderr)}"
        return _parse_reply(result.stdout, advice)

    def close(self) -> None:
        """Ends every run of the command that is under way."""
        self._program.close()


class UrlTransport:
    """Posts each request to a URL, with the key as a bearer token."""

    def __init__(self, url: str, key: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._http = Http(url, key, timeout_seconds)

    def prepare(self) -> None:
        """Does nothing, as there is nothing to start ahead of a request."""

    def send(self, request: Any) -> Any:
        """Returns the JSON of the response.

        Raises Transient if the agent cannot be reached just now, EvaluationError if it refuses the key, and CaseError
        for any other failure.
        """
        try:
            response = self._http.post(request)
        except TimedOut:
            raise CaseError(Notice("error.no_reply", seconds=self._timeout_seconds)) from None
        except Transient as error:
            if error.unreachable:
                raise
            raise CaseError(f"the agent dropped the connection: {error}") from None
        if response.is_success:
            return _parse_reply(response.text, "Return the reply as the whole body")
        cause = f"HTTP {response.status}: {excerpt(response.text)}"
        if response.status in (401, 403):
            raise EvaluationError(f"the key was refused ({cause}). Check `agent.api_key_env`.")
        if response.status in TRANSIENT_STATUSES:
            raise Transient(cause, response.retry_after, throttled=response.status == 429)
        raise CaseError(f"the agent answered {cause}")

    def close(self) -> None:
        """Closes its connections."""
        self._http.close()


def _parse_reply(text: str, advice: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        raise CaseError(f'the agent\'s reply is not JSON: "{excerpt(text)}". {advice}', answered=True) from None
