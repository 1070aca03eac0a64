"""Converts whatever a user's function returns to JSON types.

An agent's worker process loads this file in the agent's own Python, so it needs only the standard library of 3.9.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from numbers import Integral, Rational, Real
from types import SimpleNamespace
from typing import Any

MAX_DEPTH = 100
# The most items that are read from an iterable, which may be endless.
MAX_ITEMS = 1_000_000


class NotJson(ValueError):
    """Raised for a value that has no JSON form. Its arguments are the kind of a `Reason`, and its `detail`."""


def _refuse(value: Any) -> Any:
    raise NotJson("shape.no_json_form", type(value).__name__)


def as_plain(value: Any, otherwise: Callable[[Any], Any] = _refuse, depth: int = 0) -> Any:
    """Converts a value to plain JSON types. Raises NotJson if the value is nested too deeply or is too long.

    `otherwise` converts any object of an unknown type, and by default raises NotJson too.

        >>> as_plain({"day": date(2025, 1, 31), "sizes": {3, 1}, "price": Decimal("9.50")})
        {'day': '2025-01-31', 'sizes': [1, 3], 'price': 9.5}
    """
    if depth > MAX_DEPTH:
        raise NotJson("shape.too_deep", MAX_DEPTH)

    def convert(child: Any) -> Any:
        return as_plain(child, otherwise, depth + 1)

    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_as_key(convert(key)): convert(item) for key, item in value.items()}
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


def _as_key(key: Any) -> str:
    return key if isinstance(key, str) else json.dumps(key, ensure_ascii=False)


def _numbers_first(item: Any) -> tuple[int, Any]:
    return (0, item) if type(item) in (int, float) else (1, repr(item))


def _simplify(value: Any, otherwise: Callable[[Any], Any]) -> Any:
    """Converts a value one step towards JSON, leaving any contents to `as_plain`.

    Objects of pydantic, numpy, pandas and DSPy are recognised by their attributes, so those are not imported.
    """
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str):
        # A subclass of str may override `__str__`. This gets the text itself.
        return str.__str__(value)
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    if isinstance(value, (date, time)):
        return value.isoformat()
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m") and not value.ndim:
        # numpy's datetime64 and timedelta64.
        return str(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Decimal):
        return _from_decimal(value)
    if isinstance(value, Rational):
        return float(value)
    if isinstance(value, Real):
        # Converted through text, since float32's 0.1 would otherwise become 0.10000000149.
        return float(str(value))
    if hasattr(type(value), "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "__fields_set__"):
        # A model of pydantic 1.
        return value.dict()
    if hasattr(value, "to_dict"):
        return value.to_dict("records") if hasattr(value, "columns") else value.to_dict()
    if hasattr(value, "keys") and hasattr(value, "items"):
        return dict(value.items())
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if isinstance(value, Iterable):
        return _bounded_list(value)
    if _overrides(value, "__str__"):
        return str(value)
    if isinstance(value, SimpleNamespace) or (not _overrides(value, "__repr__") and _public_attributes(value)):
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
        raise NotJson("shape.too_long", MAX_ITEMS)
    return items


def _public_attributes(value: Any) -> dict[str, Any]:
    return {name: attribute for name, attribute in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
