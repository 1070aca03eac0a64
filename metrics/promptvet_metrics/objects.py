"""The objects that users' agents, tools and metrics return, as JSON values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from numbers import Integral, Rational, Real
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from promptvet_metrics.values import MOST_DEPTH, as_text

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
