"""Calls an agent that is Python code: a live function in this process, or a file's in worker processes.

`worker.py` is the other end of the workers' pipes.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from promptvet.config.files import MAX_REPLY_BYTES, too_large
from promptvet.config.keys import holders_key
from promptvet.config.settings import AgentSettings
from promptvet.errors import CaseError
from promptvet.evaluation.agents import frameworks
from promptvet.evaluation.agents.protocol import (
    Checkout,
    FunctionRaised,
    Transport,
    call_in_time,
    excerpt,
    no_json_form,
)
from promptvet.evaluation.agents.worker import MAX_ERROR_CHARS
from promptvet.notices import Notice
from promptvet_metrics import Case, plain
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.custom import locate, takes
from promptvet_metrics.processes import Processes
from promptvet_metrics.records import as_text, fields_in, fill, text_in

# How long a worker process may take to import the agent's file, and to exit by itself before it is killed.
START_SECONDS = 300
EXIT_SECONDS = 0.5
# A new worker gets this share of the time that it took to start, to clear the queue before another one is started.
CATCH_UP_SHARE = 0.1
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

# Imports keep a core busy, so all the candidates' workers share these.
_start_slots = threading.Semaphore(CORES)


def agent_file(agent: AgentSettings, folder: Path) -> Path:
    """Returns the file that `agent.python` names. Raises ValueError if the reference is malformed or has no file."""
    reference = agent.python or ""
    file, colon, name = reference.rpartition(":")
    if colon and all(attribute.isidentifier() for attribute in name.split(".")):
        reference = f"{file}:{name.partition('.')[0]}"
    return locate(reference, folder)[0]


class FunctionTransport(Transport):
    """Calls a function of this process, on a thread for each request. It gets and returns what one in a file does."""

    def __init__(self, function: Callable[..., Any], timeout_seconds: float) -> None:
        """Raises ValueError if the function cannot take a request."""
        if not takes(function, 1):
            raise ValueError(Notice("python.agent_arguments"))
        self._function = function
        self._timeout_seconds = timeout_seconds

    def send(self, request: Any, case: Case) -> Any:
        """Returns the function's reply. It gets a copy of the request, which it may change."""
        call = partial(self._function, json.loads(json.dumps(request)))
        try:
            return call_in_time(call, self._timeout_seconds, Notice("call.the_agent"), partial(self._read, request))
        except FunctionRaised as error:
            raise CaseError(Notice("error.raised", exception=str(error)[:MAX_ERROR_CHARS])) from None
        except TimeoutError:
            raise CaseError(Notice("error.no_reply", seconds=self._timeout_seconds)) from None

    def _read(self, request: Any, value: Any) -> Any:
        try:
            # Observing a framework patches it, which is not for the user's own process.
            result = frameworks.read(value, self._function, False, findings={})
            if result is None:
                reply = plain.as_plain(value)
            else:
                output = plain.as_plain(result.pop("output"))
                reply = _as_reply(plain.as_plain(result, otherwise=repr) | {"output": output}, request)
        except plain.NotJson as error:
            raise no_json_form(Notice("agent_error.reply"), error.args, answered=True) from None
        if len(as_text(reply).encode(errors="replace")) > MAX_REPLY_BYTES:
            raise too_large(Notice("agent_error.reply"))
        return reply


class PythonTransport(Transport):
    """Calls a Python agent in a pool of warm workers. With a `checkout`, they run that copy of the repository.

    A thread borrows a worker for one request. In a conversation it keeps the worker, so all turns reach one process.
    """

    def __init__(
        self, agent: AgentSettings, folder: Path, timeout_seconds: float, checkout: Checkout | None = None
    ) -> None:
        """`folder` is the experiment's own. Raises ValueError if the agent's file or its interpreter does not exist."""
        file, _, name = str(agent.python).rpartition(":")
        if checkout and file:
            # The file may be in only one version of the repository.
            path = checkout.path(folder / file)
            if not path.is_file():
                raise ValueError(Notice("agent_error.no_file", path=folder / file))
        else:
            path = agent_file(agent, folder)
        environment = checkout.environment() if checkout else dict(os.environ)
        interpreter = sys.executable
        if agent.interpreter:
            interpreter = _find_interpreter(agent.interpreter, folder)
            environment = _activated(environment, Path(interpreter))
        root = next((parent for parent in path.parents if (parent / ".git").exists()), folder)
        here = None
        if checkout:
            root = checkout.copy
            here = checkout.path(Path.cwd()) if Path.cwd().is_relative_to(checkout.root) else checkout.copy
            # The copy lacks a folder that is empty, or holds only cases.
            here.mkdir(parents=True, exist_ok=True)
        self._args = agent.args
        self._timeout_seconds = timeout_seconds
        self._pool = _Pool(partial(Worker, path, name, root=root, interpreter=interpreter, env=environment, cwd=here))
        self._thread = threading.local()

    def prepare(self) -> None:
        """Gets this thread a worker, unless it has one. Raises CaseError if the agent cannot be imported."""
        worker = getattr(self._thread, "worker", None)
        if not worker or not worker.alive:
            self._thread.worker = self._pool.borrow()

    def send(self, request: Any, case: Case) -> Any:
        self.prepare()
        worker = self._thread.worker
        try:
            if self._args is None:
                return worker.ask(request, self._timeout_seconds)
            # An agent that is sent the whole conversation each time must not remember it as well.
            session = None if "messages" in fields_in(self._args) else request.get("session")
            brief = {"model": request.get("model"), "session": session}
            return worker.ask(brief, self._timeout_seconds, _filled(self._args, request, case))
        finally:
            if "session" not in request:
                self._thread.worker = None
                self._pool.give_back(worker)

    def close(self) -> None:
        self._pool.close()


def _find_interpreter(name: str, folder: Path) -> str:
    """Returns the path of `agent.interpreter`. A symlink is kept, since a virtualenv's Python is known by its place."""
    found = shutil.which(name if Path(name).name == name else folder / Path(name).expanduser())
    if not found:
        raise ValueError(Notice("agent_error.no_interpreter", name=name))
    return os.path.normpath(Path(found).absolute())


def _activated(environment: dict[str, str], interpreter: Path) -> dict[str, str]:
    """Returns the environment as it is once the interpreter's own is activated, without promptvet's packages."""
    own = {Path(sysconfig.get_path("purelib")), Path(__file__).parents[3], Path(plain.__file__).parents[1]}
    paths = [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path and Path(path) not in own]
    changed = {name: value for name, value in environment.items() if name not in ("PYTHONHOME", "VIRTUAL_ENV")}
    changed["PYTHONPATH"] = os.pathsep.join(paths)
    changed["PATH"] = os.pathsep.join([str(interpreter.parent), environment.get("PATH", os.defpath)])
    if (interpreter.parent.parent / "pyvenv.cfg").is_file():
        changed["VIRTUAL_ENV"] = str(interpreter.parent.parent)
    return changed


def _filled(args: Any, request: Any, case: Case) -> Any:
    """Returns `agent.args` for one request. `{{input}}` is the user's latest text, and `{{messages}}` all turns."""
    messages = to_openai_where_known(request["messages"])
    asked = [text_in(message.get("content")) for message in messages if message.get("role") == "user"]
    return fill(args, Case(case.id, asked[-1] if asked else "", fields={**case.fields, "messages": messages}))


def _as_reply(result: dict[str, Any], request: Any) -> dict[str, Any]:
    """Returns a worker's `result` as a reply. An answer that is not text becomes JSON, with its fields in `data`."""
    output = result["output"]
    reply = {key: value for key, value in result.items() if key != "models"} | {"output": as_text(output)}
    if isinstance(output, dict):
        reply["data"] = (result.get("data") or {}) | output
    if isinstance(result.get("messages"), list):
        messages = to_openai_where_known(result["messages"])
        reply["messages"] = [item for item in messages if not isinstance(item, dict) or item.get("role") != "system"]
    asked = (request.get("model") or {}).get("name")
    return {"model": _model_used(result.get("models") or [], asked)} | reply


def _model_used(names: list[Any], asked: str | None) -> str | None:
    """Returns the experiment's model if the agent called it, and otherwise those that it did call.

    Each framework has its own prefixes for providers, so names are compared without them.
    """
    used = sorted({name.rpartition("/")[2] for name in names if isinstance(name, str)})
    if asked and asked.rpartition("/")[2] in used:
        return asked
    return ", ".join(used) or None


class _Pool:
    """The workers of one agent. It grows while threads wait for one, and a thread takes whichever is free first."""

    def __init__(self, start_worker: Callable[[Processes], "Worker"]) -> None:
        self._start_worker = start_worker
        self._processes = Processes()
        self._workers: list[Worker] = []
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self._failures: list[Exception] = []
        self._waiting = 0
        self._starting = 0

    def borrow(self) -> "Worker":
        """Waits for a free worker. Raises CaseError if a new one cannot import the agent."""
        with self._changed:
            self._waiting += 1
            try:
                while True:
                    self._idle = [worker for worker in self._idle if worker.alive]
                    if self._idle:
                        return self._idle.pop()
                    if self._failures:
                        raise self._failures.pop()
                    if self._starting < min(self._waiting, CORES):
                        self._starting += 1
                        threading.Thread(target=self._grow, daemon=True).start()
                    self._changed.wait()
            finally:
                self._waiting -= 1
                del self._failures[self._waiting :]

    def give_back(self, worker: "Worker") -> None:
        with self._changed:
            self._idle.append(worker)
            self._changed.notify()

    def _grow(self) -> None:
        try:
            with _start_slots:
                if not self._waiting:
                    return
                started = time.monotonic()
                worker = self._start_worker(self._processes)
            self._workers.append(worker)
            self.give_back(worker)
            time.sleep(CATCH_UP_SHARE * (time.monotonic() - started))
        except Exception as error:
            with self._changed:
                if self._waiting:
                    self._failures.append(error)
        finally:
            with self._changed:
                self._starting -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Ends all the workers at the same time, and then any that is still importing the agent's file."""
        closing = [threading.Thread(target=worker.close) for worker in self._workers if worker.alive]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
        self._processes.close()


class Worker:
    """A process that runs the agent on one request at a time. Its code is in `worker.py`."""

    def __init__(
        self,
        path: Path,
        name: str,
        processes: Processes | None = None,
        root: Path | None = None,
        interpreter: str = sys.executable,
        **options: Any,
    ) -> None:
        """Starts the process, as one of `processes`. Raises CaseError if the agent cannot be imported.

        `root` is the top of the agent's project, and the `options` are those of `Popen`.
        """
        script = Path(__file__).with_name("worker.py")
        command = [interpreter, str(script), plain.__file__, str(path), name, str(root or path.parent)]
        self._processes = processes or Processes()
        if holders_key():
            # The worker may be given sealed cases, and could print them at any time until it exits.
            options["stderr"] = subprocess.DEVNULL
        try:
            self._process = self._processes.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        except OSError as error:
            raise CaseError(Notice("agent_error.cannot_start", interpreter=interpreter, cause=error)) from None
        try:
            self._exchange(b"", START_SECONDS)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any, timeout_seconds: float, args: Any = None) -> Any:
        """Returns the agent's reply. Raises CaseError if it fails, and also ends the process if it hangs."""
        message = self._exchange(json.dumps({"request": request, "args": args}).encode() + b"\n", timeout_seconds)
        return _as_reply(message["result"], request) if "result" in message else message["reply"]

    def _exchange(self, request: bytes, timeout_seconds: float) -> Any:
        """Writes one line to the worker, and returns its next line. Raises CaseError on failure.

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
            raise too_large(Notice("agent_error.reply"))
        if not line.endswith(b"\n"):
            self.close()
            if time.monotonic() >= deadline:
                raise CaseError(Notice("error.no_reply", seconds=timeout_seconds))
            raise CaseError(Notice("agent_error.process_exited", code=self._process.returncode))
        try:
            message = json.loads(line)
        except ValueError:
            self.close()
            printed = excerpt(line.decode(errors="replace"))
            raise CaseError(Notice("agent_error.printed", printed=printed)) from None
        if "raised" in message:
            raise CaseError(_raised_notice(**message["raised"]))
        if "error" in message:
            raise CaseError(Notice(message.pop("error"), **message))
        if "not_json" in message:
            raise no_json_form(Notice("agent_error.reply"), message["not_json"], answered=True)
        return message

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
