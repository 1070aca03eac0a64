"""Runs Python functions that users write, as metrics, agents or tools.

The module has four sections, in this order:

- The `python` metric, which turns the result of a user's function into a `Score`.
- Loading a function from a reference such as "checks.py:polite".
- Awaiting async functions from ordinary threads, on one shared event loop.
- `as_plain`, which converts whatever a function returns to JSON types.
"""

import asyncio
import copy
import dataclasses
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from concurrent.futures import Future
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import cache, partial
from itertools import islice
from numbers import Integral, Rational, Real
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from pydantic import BaseModel, PrivateAttr, ValidationInfo, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import MAX_DEPTH, Case, Score, Transcript, as_text

# The keys under which a function's result may hold its score.
SCORE_KEYS = ("score", "value", "passed", "pass")


class Python(Metric, frozen=True):
    """`python`: a user's function of the case and the transcript. `value` names it, as "file.py:function"."""

    value: str
    _path: Path = PrivateAttr()
    _source: bytes = PrivateAttr()

    @model_validator(mode="after")
    def _load(self, info: ValidationInfo) -> Self:
        if self.of != "output":
            raise ValueError("a python metric gets the whole transcript. Remove `of`, and read it in the function")
        path, name = locate(self.value, (info.context or {}).get("folder", Path()))
        load_function(path, name)
        self._path = path
        self._source = path.read_bytes()
        return self

    def identity(self) -> Any:
        """Returns the options and the file's source, so that editing the function changes the identity."""
        return [super().identity(), self._source.hex()]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the function's result as a score, or None if it returns None."""
        job = partial(_run_metric_function, self._path, self._source, self.value, case, transcript)
        return judges.elsewhere(job) if judges and judges.elsewhere else job()


def _run_metric_function(path: Path, source: bytes, reference: str, case: Case, transcript: Transcript) -> Score | None:
    """Calls the user's function and returns its score. This is not a method, as it may be sent to another machine."""
    function = getattr(_import(path, source), reference.rpartition(":")[2])
    # Copies, so that a function that changes its arguments cannot change later scores.
    try:
        result = awaited(function(copy.deepcopy(case), copy.deepcopy(transcript)))
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code}). Return a score") from None
    except asyncio.CancelledError:
        raise RuntimeError("it was cancelled. Return a score") from None
    return result if result is None or isinstance(result, Score) else _as_score(result, reference)


def _as_score(result: Any, reference: str) -> Score:
    """Converts a function's result to a score. Raises TypeError if the result holds no number.

    It accepts `True`, `0.5`, `(0.5, "too long")`, and a dict or an object with a score and a `reason`.
    """
    value = result if hasattr(result, "__float__") else as_plain(result, otherwise=repr)
    reason = None
    match value:
        case [number, str() as text]:
            value = number
            reason = text
        case dict() as fields:
            value = next((fields[key] for key in SCORE_KEYS if key in fields), None)
            reason = fields.get("reason")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(
            f"it returned {result!r:.200}. Return a bool, a number from 0 to 1, a Score, {{score, reason}} or None"
        )
    return Score(float(value), reason or Reason("metric.python_returned", function=reference, value=f"{value}"))


# --- Loading a function ---


def locate(reference: str, folder: Path) -> tuple[Path, str]:
    """Returns the path and the name in "file.py:function". Raises ValueError if it is malformed or has no file."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f'"{reference}" names no function. Write it as "file.py:function"')
    if not (folder / file).is_file():
        raise ValueError(f"{folder / file} does not exist. Paths are relative to the experiment file")
    return (folder / file).resolve(), name


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Returns a function from a user's file, which can import the modules beside it. Raises ValueError."""
    try:
        module = _import(path, path.read_bytes())
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {path.name} raised {type(error).__name__}: {error}. Fix that file") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if function is None or not callable(function):
        raise ValueError(f'{path.name} has no function "{name}". Define it, or correct the name')
    return function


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


class PendingCall:
    """An awaitable that is running on the shared event loop.

    `outcome` is the future that receives its result or error. `began` stays False until the loop starts the awaitable,
    which lets a caller tell a slow function from a blocked loop.
    """

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.began = False
        with _loop_lock:
            loop = _loop()
        self._task = asyncio.run_coroutine_threadsafe(self._run(awaitable), loop)

    def cancel(self) -> None:
        """Asks the awaitable to stop, without waiting for it."""
        self._task.cancel()

    async def _run(self, awaitable: Awaitable[Any]) -> None:
        self.began = True
        try:
            self.outcome.set_result(await awaitable)
        except USER_ERRORS as error:
            self.outcome.set_exception(error)


def awaited(result: Any) -> Any:
    """Returns what a user's function returned, after awaiting it if it is awaitable."""
    return PendingCall(result).outcome.result() if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop on which users' async functions run.

    It lasts as long as the process, since a connection is tied to the loop that opened it.
    """
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # A task that calls exit() stops the loop, which other calls still need.
            with suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="promptvet-async", daemon=True).start()
    return loop


# --- Converting a result to JSON types ---

# The most items that are read from an iterable, which may be endless.
MAX_ITEMS = 1_000_000


class NotJson(ValueError):
    """Raised for a value that has no JSON form. Its text continues a sentence such as "The reply …"."""


def _refuse(value: Any) -> Any:
    raise NotJson(f"holds a {type(value).__name__}, which has no JSON form. Return a dict, a list or text for it")


def as_plain(value: Any, otherwise: Callable[[Any], Any] = _refuse, depth: int = 0) -> Any:
    """Converts a value to plain JSON types. Raises NotJson if the value is nested too deeply or is too long.

    `otherwise` converts any object of an unknown type, and by default raises NotJson too.

        >>> as_plain({"day": date(2025, 1, 31), "sizes": {3, 1}, "price": Decimal("9.50")})
        {'day': '2025-01-31', 'sizes': [1, 3], 'price': 9.5}
    """
    if depth > MAX_DEPTH:
        raise NotJson(f"is nested over {MAX_DEPTH} deep, or holds itself. Flatten it")

    def convert(child: Any) -> Any:
        return as_plain(child, otherwise, depth + 1)

    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {as_text(convert(key)): convert(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert(item) for item in value]
    if isinstance(value, Set):
        # A set's order differs between processes, and would change the request that follows.
        return sorted(map(convert, value), key=_numbers_first)
    simpler = _simplify(value, otherwise)
    if isinstance(simpler, (Mapping, list)):
        return as_plain(simpler, otherwise, depth)
    # This step counts as a level, so that a value that never gets simpler still ends.
    return convert(simpler)


def _numbers_first(item: Any) -> tuple[int, Any]:
    return (0, item) if type(item) in (int, float) else (1, repr(item))


def _simplify(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """Converts a value one step towards JSON, leaving any contents to `as_plain`.

    Objects of numpy, pandas and DSPy are recognised by their attributes, so those libraries are not imported.
    """
    match value:
        case Enum():
            return value.value
        case str():
            # A subclass of str may override `__str__`. This gets the text itself.
            return str.__str__(value)
        case bytes() | bytearray():
            return value.decode(errors="replace")
        case date() | time():
            return value.isoformat()
        case _ if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and not value.ndim:
            # numpy's datetime64 and timedelta64.
            return str(value)
        case Integral():
            return int(value)
        case Decimal():
            return _from_decimal(value)
        case Rational():
            return float(value)
        case Real():
            # Converted through text, since float32's 0.1 would otherwise become 0.10000000149.
            return float(str(value))
        case BaseModel():
            return value.model_dump()
        case _ if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        case _ if hasattr(value, "to_dict"):
            return value.to_dict("records") if hasattr(value, "columns") else value.to_dict()
        case _ if hasattr(value, "keys") and hasattr(value, "items"):
            return dict(value.items())
        case _ if getattr(value, "ndim", None) == 0:
            return value.item()
        case Iterable():
            return _bounded_list(value)
        case _ if _overrides(value, "__str__"):
            return str(value)
        case _ if isinstance(value, SimpleNamespace) or (
            not _overrides(value, "__repr__") and _public_attributes(value)
        ):
            return _public_attributes(value)
    return otherwise(value)


def _overrides(value: Any, method: str) -> bool:
    return getattr(type(value), method) is not getattr(object, method)


def _from_decimal(number: Decimal) -> int | float | str:
    """Returns a decimal as a number, or as text where a float would lose digits."""
    if not number.is_finite() or Decimal(str(float(number))) != number:
        return str(number)
    return int(number) if number == int(number) else float(number)


def _bounded_list(values: Iterable[Any]) -> list[Any]:
    items = list(islice(values, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise NotJson(f"holds a sequence of over {MAX_ITEMS:,} items. Return fewer")
    return items


def _public_attributes(value: Any) -> dict[str, Any]:
    return {name: attribute for name, attribute in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
