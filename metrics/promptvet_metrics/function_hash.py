"""Hashes a live function, so that an edited one is never taken for the one that an earlier run used.

The hash covers the function's bytecode and what it reads: its closure, its defaults, its globals, and in turn the
user's own functions and objects among those. It is the same in another process, wherever the function is written.

    >>> def at_most(limit):
    ...     return lambda text: len(text) <= limit
    >>> function_hash(at_most(5)) == function_hash(at_most(5)), function_hash(at_most(5)) == function_hash(at_most(9))
    (True, False)

Two things are left out, since they change while the function stays the same. One is whatever the function itself writes
to, such as a counter or a cache. The other is the inner state of a library's object, such as a client.
"""

import dis
import inspect
import marshal
import re
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from enum import Enum
from functools import partial
from hashlib import sha256
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from promptvet_metrics.records import digest

MAX_DEPTH = 50
CHANGING_METHODS = ("add", "append", "appendleft", "clear", "extend", "insert", "pop", "setdefault", "update")

_SCALARS = (str, bytes, Number, Enum, PurePath, date, timedelta, range, type(None))

# For each hash that a function had after a run, the one that it had before.
_before_use: dict[str, str] = {}


def function_hash(function: Callable[..., Any]) -> str:
    """Returns the hash."""
    hashed = _hash_now(function)
    return _before_use.get(hashed, hashed)


def _hash_now(function: Callable[..., Any]) -> str:
    hasher = _Hasher()
    # An object counts by the attributes that some code names, and a method among those can name more.
    while True:
        known = len(hasher.names), len(hasher.written)
        hasher.hashes.clear()
        hashed = hasher.hash(function, depth=0)
        if known == (len(hasher.names), len(hasher.written)):
            return hashed


@contextmanager
def in_use(function: Callable[..., Any]) -> Iterator[None]:
    """Takes what changes during the block for the function's own doing, which its code does not always show."""
    before = function_hash(function)
    try:
        yield
    finally:
        _before_use[_hash_now(function)] = before


class _Hasher:
    def __init__(self) -> None:
        self.names = {"__call__", "__wrapped__", "forward"}
        # The names of attributes, and for a variable, the id of its cell or its module's globals with its name.
        self.written: set[str | tuple[int, str]] = set()
        # By id. Each value is kept, so that no other gets its id.
        self.hashes: dict[int, tuple[Any, str]] = {}

    def hash(self, value: Any, depth: int) -> str:
        if isinstance(value, _SCALARS):
            return repr(value)
        if id(value) not in self.hashes:
            # The blank is what a value that holds itself finds.
            self.hashes[id(value)] = value, ""
            if depth < MAX_DEPTH:
                self.hashes[id(value)] = value, digest([self.hash(part, depth + 1) for part in self._parts(value)])
        return self.hashes[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        """Returns what a value consists of."""
        match value:
            case FunctionType():
                return self._parts_of_function(value)
            case CodeType():
                return [value.co_code, value.co_exceptiontable, value.co_names, value.co_consts]
            case MethodType():
                return [value.__func__, value.__self__]
            case BuiltinMethodType():
                return [value.__qualname__, value.__self__]
            case partial():
                return [value.func, value.args, *sorted(value.keywords.items())]
            case property():
                return [value.fget]
            case staticmethod() | classmethod():
                return [value.__func__]
            case re.Pattern():
                return [value.pattern, value.flags]
            case tuple():
                return list(value)
            case frozenset():
                return sorted(self.hash(item, depth=1) for item in value)
        return [*self._contents(value), *self._parts_of_object(value)]

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, dict | list):
            items = [*value, *value.values()] if isinstance(value, dict) else list(value)
            # One number at a time, a list of embeddings would take minutes.
            is_flat = set(map(type, items)) <= {str, int, float}
            return [sha256(marshal.dumps(items, 2)).digest()] if is_flat else items
        if isinstance(value, Set):
            return [frozenset(value)]
        if hasattr(type(value), "iloc") and type(value).__module__.startswith("pandas"):
            return list(value.items()) if value.ndim == 2 else [value.index.tolist(), value.tolist()]
        if hasattr(type(value), "tobytes") and hasattr(value, "dtype"):
            return [value.tolist() if value.dtype == object else sha256(value.tobytes()).digest()]
        return []

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        variables = {}
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for name, cell in cells.items():
            with suppress(ValueError):  # The variable has no value yet.
                variables[name] = cell.cell_contents
        is_own = not _is_library(function.__globals__.get("__name__"))
        instructions = list(_instructions(code))
        if is_own:
            self.names.update(step.argval for step in instructions if step.opcode in dis.hasname)
            used = {step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
            variables |= {name: function.__globals__[name] for name in sorted(used & function.__globals__.keys())}
        places = {name: (id(cells.get(name, function.__globals__)), name) for name in variables}
        for step in _written_to(instructions):
            # What a constructor sets is an object's options, and not its memory.
            if step.opname.endswith("_ATTR") and is_own and code.co_name != "__init__":
                self.written.add(step.argval)
            elif step.opname.endswith(("_GLOBAL", "_DEREF")) and step.argval in places:
                self.written.add(places[step.argval])
        defaults = [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
        return [code, *defaults, *(item for item in variables.items() if places[item[0]] not in self.written)]

    def _parts_of_object(self, value: Any) -> list[Any]:
        """Returns the name of a module, a class or an object's class and, if that is the user's, its attributes."""
        if isinstance(value, ModuleType):
            module = name = value.__name__
        else:
            kind = value if isinstance(value, type) else type(value)
            module, name = kind.__module__, kind.__name__
        names = {"__wrapped__"}
        if not _is_library(module) or isinstance(value, SimpleNamespace):
            names = (self.names & set(dir(value)) | _fields_of(value)) - self.written
            names |= {"__init__"} if isinstance(value, type) else set()
        elif not isinstance(value, ModuleType | type):
            names |= _options_of(value)
        parts: list[Any] = [name]
        for attribute in sorted(names):
            with suppress(AttributeError):
                found = inspect.getattr_static(value, attribute)
                parts += [attribute, getattr(value, attribute) if inspect.ismemberdescriptor(found) else found]
        return parts


def _fields_of(value: Any) -> set[str]:
    """Returns the fields of a record, which code can pass on without naming them, as in `**config.model_dump()`."""
    if isinstance(value, SimpleNamespace):
        return set(vars(value))
    return {*getattr(type(value), "__dataclass_fields__", ()), *getattr(type(value), "__pydantic_fields__", ())}


def _options_of(value: Any) -> set[str]:
    """Returns the names of a library's object's public numbers, such as a scorer's threshold, and of its model."""
    attributes = vars(value) if type(value).__dictoffset__ else {}
    # Its other texts may be a key, or an id that is drawn afresh in each process.
    numbers = {name for name, item in attributes.items() if isinstance(item, Number) and not name.startswith("_")}
    return numbers | (attributes.keys() & {"model", "model_name"})


def _is_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    is_installed = module != "__main__" and ("site-packages" in file or "dist-packages" in file)
    return is_installed or (module or "").partition(".")[0] in sys.stdlib_module_names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _written_to(instructions: list[dis.Instruction]) -> Iterator[dis.Instruction]:
    """Yields the instructions that name something that the code assigns to, or changes in place.

    In `self.log.append(1)` and `self.log[0] = 1`, that is `log`: the last name in an expression with the same start.
    """
    latest: dict[object, dis.Instruction] = {}
    for step in instructions:
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        calls_change = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in CHANGING_METHODS
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            yield step
        elif (calls_change or step.opname == "STORE_SUBSCR") and start in latest:
            yield latest[start]
        elif step.opname.startswith("LOAD_"):
            latest[start] = step
