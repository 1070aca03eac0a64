"""The `python` metric: a function of the user's own."""

import asyncio
import copy
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from promptvet_metrics.event_loop import awaited
from promptvet_metrics.judging.panel import Judges
from promptvet_metrics.metric import Metric
from promptvet_metrics.objects import as_plain
from promptvet_metrics.records import Case, Score, Transcript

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
