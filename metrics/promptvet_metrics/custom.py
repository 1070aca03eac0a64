"""Runs Python functions that users write, as metrics, agents or tools.

The module has three sections, in this order:

- The `python` metric, which turns the result of a user's function into a `Score`.
- Loading a function from a reference such as "checks.py:polite".
- Awaiting async functions from ordinary threads, on one shared event loop or on the caller's own.
"""

import asyncio
import copy
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, ValidationInfo, model_validator

from promptvet_metrics.function_hash import function_hash
from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.plain import NotJson, as_plain
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Score, Transcript

# The keys under which a function's result may hold its score.
SCORE_KEYS = ("score", "value", "passed", "pass")


class Python(Metric, frozen=True):
    """`python`: what your own function of the case and the transcript returns.

    Attributes:
        value: The function, as `file.py:function`.
    """

    # In Python, `value` can be the function itself. It is then kept in `_function`, and `value` has its name.

    value: str
    _path: Path = PrivateAttr(default=Path())
    _source: bytes = PrivateAttr()
    _function: Callable[..., Any] | None = PrivateAttr(default=None)

    @model_validator(mode="wrap")
    @classmethod
    def _load(cls, options: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        given = options.get("value") if isinstance(options, dict) else None
        if callable(given):
            options = options | {"value": getattr(given, "__name__", type(given).__name__)}
        metric = validate(options)
        if metric.of != "output":
            raise ValueError(Reason("metric_option.python_target"))
        if callable(given):
            if not takes(given, 2):
                raise ValueError(Reason("metric_error.arguments"))
            metric._function, metric._source = given, function_hash(given).encode()
        else:
            metric._path, name = locate(metric.value, (info.context or {}).get("folder", Path()))
            load_function(metric._path, name)
            metric._source = metric._path.read_bytes()
        return metric

    def identity(self) -> Any:
        """Returns the options and the file's source or the function's hash, so that an edit changes the identity."""
        return [super().identity() | ({"value": ""} if self._function is not None else {}), self._source.hex()]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the function's result as a score, or None if it returns None."""
        if self._function is not None:
            return _run_metric(self._function, self.value, case, transcript)
        job = partial(_run_metric_file, self._path, self._source, self.value, case, transcript)
        return judges.elsewhere(job) if judges and judges.elsewhere else job()


def _run_metric_file(path: Path, source: bytes, reference: str, case: Case, transcript: Transcript) -> Score | None:
    """Calls the user's function and returns its score. This is not a method, as it may be sent to another machine."""
    return _run_metric(getattr(_import(path, source), reference.rpartition(":")[2]), reference, case, transcript)


def _run_metric(function: Callable[..., Any], reference: str, case: Case, transcript: Transcript) -> Score | None:
    # Copies, so that a function that changes its arguments cannot change later scores.
    try:
        result = awaited(function(copy.deepcopy(case), copy.deepcopy(transcript)))
    except SystemExit as error:
        raise RuntimeError(Reason("metric_error.exited", code=str(error.code))) from None
    except asyncio.CancelledError:
        raise RuntimeError(Reason("metric_error.cancelled")) from None
    return result if result is None or isinstance(result, Score) else _as_score(result, reference)


def _as_score(result: Any, reference: str) -> Score:
    """Converts a function's result to a score. Raises TypeError if the result holds no number.

    It accepts `True`, `0.5`, `(0.5, "too long")`, and a dict or an object with a score and a `reason`.
    """
    try:
        value = result if hasattr(result, "__float__") else as_plain(result, otherwise=repr)
    except NotJson as error:
        raise TypeError(Reason(error.args[0], detail=error.args[1])) from None
    reason = None
    match value:
        case [number, str() as text]:
            value = number
            reason = text
        case dict() as fields:
            value = next((fields[key] for key in SCORE_KEYS if key in fields), None)
            reason = fields.get("reason")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(Reason("metric_error.not_a_score", value=repr(result)[:200]))
    return Score(float(value), reason or Reason("metric.python_returned", function=reference, value=f"{value}"))


# --- Loading a function ---

import_check: ContextVar[Callable[[Path], None] | None] = ContextVar("import_check", default=None)
"""Is called with each file that `load_function` is about to import, and raises if that must not run."""


def locate(reference: str, folder: Path) -> tuple[Path, str]:
    """Returns the path and the name in "file.py:function". Raises ValueError if it is malformed or has no file."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(Reason("metric_option.not_a_reference", reference=reference))
    if not (folder / file).is_file():
        raise ValueError(Reason("metric_option.no_file", path=str(folder / file)))
    return (folder / file).resolve(), name


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Returns a function from a user's file, which can import the modules beside it. Raises ValueError."""
    if check := import_check.get():
        check(path)
    try:
        module = _import(path, path.read_bytes())
    except (Exception, SystemExit) as error:
        raise ValueError(
            Reason("metric_option.import_failed", file=path.name, type=type(error).__name__, message=str(error))
        ) from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise ValueError(Reason("metric_option.no_function", file=path.name, name=name))
    return function


def takes(function: Callable[..., Any], count: int) -> bool:
    """Returns whether a function can be called with this many arguments, as far as its signature tells."""
    try:
        with suppress(ValueError):
            inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    return True


@cache
def _import(path: Path, source: bytes) -> ModuleType:
    """Returns the module for a file's source, which is run only once unless it changes."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # The name is unique, so that two files called `metrics.py` do not replace each other in `sys.modules`.
    name = f"_promptvet_{path.stem}_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


# --- Awaiting async functions ---

USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
"""The exceptions from a user's function that fail only that call, and not the whole run."""

# Keeps two threads from each starting an event loop.
_loop_lock = threading.Lock()
_borrowed_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("borrowed_loop", default=None)


class PendingCall:
    """An awaitable that is running on the borrowed event loop, or else the shared one.

    `outcome` is the future that receives its result or error. `began` stays False until the loop starts the awaitable,
    which lets a caller tell a slow function from a blocked loop.
    """

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.began = False
        with _loop_lock:
            loop = _borrowed_loop.get() or _loop()
        self._task = asyncio.run_coroutine_threadsafe(self._run(awaitable), loop)

    def cancel(self) -> None:
        """Asks the awaitable to stop, without waiting for it."""
        self._task.cancel()

    async def _run(self, awaitable: Awaitable[Any]) -> None:
        self.began = True
        try:
            self.outcome.set_result(await awaitable)
        except (*USER_ERRORS, KeyboardInterrupt) as error:
            self.outcome.set_exception(error)


def awaited(result: Any) -> Any:
    """Returns what a user's function returned, after awaiting it if it is awaitable."""
    return PendingCall(result).outcome.result() if inspect.isawaitable(result) else result


@contextmanager
def borrowing_running_loop() -> Iterator[None]:
    """If this thread is inside an event loop, as a notebook's cell is, has another thread run that loop for the block.

    A client that has been used there works on no other loop, and this thread is about to block it. asyncio has no
    public way to hand a loop over. One that is not asyncio's own, such as uvloop's, is left alone.
    """
    loop: Any = asyncio._get_running_loop()
    if not hasattr(loop, "_run_once"):
        yield
        return
    task, owner, ready = asyncio.current_task(), loop._thread_id, len(loop._ready)
    returned = threading.Event()
    postponed: list[asyncio.Handle] = []

    def run() -> None:
        asyncio._set_running_loop(loop)
        loop._thread_id = threading.get_ident()
        while not returned.is_set():
            # Whatever shares the caller's context cannot run until the caller is done. Jupyter's next cells do.
            for callback in [callback for callback in list(loop._ready) if _is_in_use(callback._context)]:
                loop._ready.remove(callback)
                postponed.append(callback)
            # A task that raises one of these keeps it as its result. If this thread ended, every call would hang.
            with suppress(SystemExit, KeyboardInterrupt):
                loop._run_once()

    thread = threading.Thread(target=run, name="promptvet-borrowed-loop", daemon=True)
    if task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    token = _borrowed_loop.set(loop)
    thread.start()
    try:
        yield
    finally:
        returned.set()
        try:
            loop.call_soon_threadsafe(returned.set)
            thread.join()
        finally:
            _borrowed_loop.reset(token)
            loop._thread_id = owner
            asyncio._set_running_loop(loop)
            if task:
                asyncio._enter_task(loop, task)
            loop._ready.extendleft(reversed(postponed))
            # The iteration of the loop that this thread is in still expects as many callbacks as were ready.
            for _ in range(ready):
                loop.call_soon(returned.set)


def _is_in_use(context: Context) -> bool:
    with suppress(RuntimeError):
        return context.run(bool)
    return True


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop on which users' async functions run.

    It lasts as long as the process, since a connection is tied to the loop that opened it.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # A task that raises one of these stops the loop, which other calls still need.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=run, name="promptvet-async", daemon=True).start()
    return loop
