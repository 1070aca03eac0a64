"""The `python` metric, and how a function of the user's is loaded, awaited, and its result read."""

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
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import MOST_DEPTH, as_text

# The one event loop on which users' async tools and metrics run.
#
# It lasts as long as the process, since a connection is tied to the loop that opened it.

USER_FAULTS = (Exception, SystemExit, asyncio.CancelledError)
"""What a user's function may raise that ends only its own call."""

_starting = threading.Lock()


class PendingCall:
    """An awaitable, under way on the shared loop."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.began = False
        with _starting:
            loop = _loop()
        self._task = asyncio.run_coroutine_threadsafe(self._run(awaitable), loop)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, awaitable: Awaitable[Any]) -> None:
        self.began = True
        try:
            self.outcome.set_result(await awaitable)
        except USER_FAULTS as error:
            self.outcome.set_exception(error)


def awaited(result: Any) -> Any:
    """What a user's function returned, once it is awaited if it needs to be."""
    return PendingCall(result).outcome.result() if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # A task that calls exit() stops the loop, which other calls still need.
            with suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="promptvet-async", daemon=True).start()
    return loop


MOST_ITEMS = 1_000_000


class NotJson(ValueError):
    """Its text continues a sentence such as "The reply …"."""


def _refuse(value: Any) -> Any:
    raise NotJson(f"holds a {type(value).__name__}, which has no JSON form. Return a dict, a list or text for it")


def as_plain(value: Any, otherwise: Callable[[Any], Any] = _refuse, depth: int = 0) -> Any:
    """Raises NotJson. `otherwise` gets any object of no known kind."""
    if depth > MOST_DEPTH:
        raise NotJson(f"is nested over {MOST_DEPTH} deep, or holds itself. Flatten it")

    def inner(each: Any) -> Any:
        return as_plain(each, otherwise, depth + 1)

    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {as_text(inner(key)): inner(item) for key, item in value.items()}
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, Set):
        # A set's order differs between processes, and would change the request that follows.
        return sorted(map(inner, value), key=lambda item: (0, item) if type(item) in (int, float) else (1, repr(item)))
    simpler = _simpler(value, otherwise)
    return as_plain(simpler, otherwise, depth + (not isinstance(simpler, (Mapping, list))))


def _simpler(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """One step nearer to JSON. numpy, pandas and DSPy are known by their methods, so none needs importing."""
    match value:
        case Enum():
            return value.value
        case str():
            return str.__str__(value)
        case bytes() | bytearray():
            return value.decode(errors="replace")
        case date() | time():
            return value.isoformat()
        case _ if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and not value.ndim:
            return str(value)
        case Integral():
            return int(value)
        case Decimal():
            return _exactly(value)
        case Rational():
            return float(value)
        case Real():
            # By its text, or float32's 0.1 would be 0.10000000149.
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
            return _listed(value)
        case _ if _defines(value, "__str__"):
            return str(value)
        case _ if isinstance(value, SimpleNamespace) or (not _defines(value, "__repr__") and _attributes(value)):
            return _attributes(value)
    return otherwise(value)


def _defines(value: Any, method: str) -> bool:
    return getattr(type(value), method) is not getattr(object, method)


def _exactly(number: Decimal) -> int | float | str:
    """Text where a float would lose digits."""
    if not number.is_finite() or Decimal(str(float(number))) != number:
        return str(number)
    return int(number) if number == int(number) else float(number)


def _listed(values: Iterable[Any]) -> list[Any]:
    if len(items := list(islice(values, MOST_ITEMS + 1))) > MOST_ITEMS:
        raise NotJson(f"holds a sequence of over {MOST_ITEMS:,} items. Return fewer")
    return items


def _attributes(value: Any) -> dict[str, Any]:
    return {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


SCORE_KEYS = ("score", "value", "passed", "pass")


def locate(reference: str, folder: Path) -> tuple[Path, str]:
    """Splits "file.py:function". Raises ValueError if it has another shape or the file is missing."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f'"{reference}" names no function. Write it as "file.py:function"')
    if not (folder / file).is_file():
        raise ValueError(f"{folder / file} does not exist. Paths are relative to the experiment file")
    return (folder / file).resolve(), name


def load_function(path: Path, name: str) -> Callable[..., Any]:
    """Imports a user's file, which can import the modules beside it. Raises ValueError."""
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
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # Under a name of its own, so that two users' `metrics.py` never meet.
    name = f"_promptvet_{path.stem}_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


class Python(Metric, frozen=True):
    value: str
    _path: Path = PrivateAttr()
    _source: bytes = PrivateAttr()

    @model_validator(mode="after")
    def _load(self, info: ValidationInfo) -> Self:
        if self.of != "output":
            raise ValueError("a python metric gets the whole transcript. Remove `of`, and read it in the function")
        path, name = locate(self.value, (info.context or {}).get("folder", Path()))
        load_function(path, name)
        self._path, self._source = path, path.read_bytes()
        return self

    def identity(self) -> Any:
        return [super().identity(), self._source.hex()]

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        job = partial(_score, self._path, self._source, self.value, case, transcript)
        return judges.elsewhere(job) if judges and judges.elsewhere else job()


def _score(path: Path, source: bytes, reference: str, case: Case, transcript: Transcript) -> Score | None:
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
    """From a number, a pair of a number and a reason, or an object with those fields."""
    value, reason = result, None
    match result if hasattr(result, "__float__") else as_plain(result, otherwise=repr):
        case [first, str() as second]:
            value, reason = first, second
        case dict() as fields:
            value, reason = next((fields[key] for key in SCORE_KEYS if key in fields), None), fields.get("reason")
        case plain:
            value = plain
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(
            f"it returned {result!r:.200}. Return a bool, a number from 0 to 1, a Score, {{score, reason}} or None"
        )
    return Score(float(value), reason or f"{reference} returned {value}")
