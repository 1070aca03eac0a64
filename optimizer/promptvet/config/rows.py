"""Turns cases that are given in Python into JSON Lines, which are then read as any case file is.

They can be a pandas DataFrame, or any iterable of dictionaries or `dspy.Example`s. Neither library is imported.

    >>> Rows.of([{"input": "Hi", "order": 7.0}, {"input": "Bye", "order": float("nan")}], "cases").content
    b'{"input": "Hi", "order": 7}\\n{"input": "Bye", "order": null}'
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, time
from os import PathLike
from typing import Any

from promptvet.errors import InputError, Problems
from promptvet.notices import Notice
from promptvet_metrics.plain import NotJson, as_plain
from promptvet_metrics.records import MAX_DEPTH

# Above this, a float no longer says which integer it was.
MAX_EXACT_INTEGER = 2**53


@dataclass(frozen=True)
class Rows:
    """A copy of some cases, with each row's place for messages. `columns` are those that `dspy.Example`s declare."""

    name: str
    content: bytes
    places: list[str]
    columns: dict[str, str]

    @classmethod
    def of(cls, cases: Any, name: str) -> "Rows":
        """Copies the cases, which messages call `name`. Raises InputError for a value that no file could hold."""
        is_frame = hasattr(cases, "iloc") and hasattr(cases, "columns")
        items = _rows_of_frame(cases, name) if is_frame else list(cases)
        places = [f"{name}.loc[{label!r}]" for label in cases.index.tolist()] if is_frame else []
        places = places or [f"{name}[{index}]" for index in range(len(items))]
        rows = [dict(item.items()) if hasattr(item, "items") else item for item in items]
        integers = _integer_columns([row for row in rows if isinstance(row, dict)], is_frame)
        lines = []
        problems = Problems()
        for place, row in zip(places, rows, strict=True):
            try:
                values = _plain(row)
            except NotJson:
                problems.append(Notice("python.not_data", place=place))
                continue
            if integers and isinstance(values, dict):
                values |= {key: int(values[key]) for key in integers if values.get(key) is not None}
            lines.append(json.dumps(values))
        problems.raise_any()
        return cls(name, "\n".join(lines).encode(), places, _declared_columns(items[0]) if items else {})


def are_rows(value: Any) -> bool:
    """Returns whether a value holds cases themselves, and not the paths of their files."""
    if isinstance(value, list | tuple):
        return not value or not all(isinstance(item, str | PathLike) for item in value)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _rows_of_frame(frame: Any, name: str) -> list[dict[str, Any]]:
    """Returns a DataFrame's rows. An index that has a name is a column, and any other is only a position."""
    if levels := [level for level in frame.index.names if level is not None and level not in frame.columns]:
        frame = frame.reset_index(levels)
    keys = [str(key) for key in frame.columns]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise InputError(Notice("python.repeated_column", place=name, column=repeated[0]))
    # As a Python float, float32's 0.1 would be 0.10000000149.
    columns = [
        list(column.to_numpy()) if str(column.dtype).lower() in ("float16", "float32") else column.tolist()
        for _, column in frame.items()
    ]
    return [{key: column[index] for key, column in zip(keys, columns, strict=True)} for index in range(len(frame))]


def _integer_columns(rows: list[dict[Any, Any]], is_frame: bool) -> list[str]:
    """Returns the columns of integers that gaps have made floats. In a DataFrame, the gaps may be gone by now."""
    integers = []
    for key in {key for row in rows for key, value in row.items() if isinstance(value, float)}:
        values = [row[key] for row in rows if row.get(key) is not None]
        filled = [value for value in values if not _is_missing(value)]
        are_whole = all(isinstance(x, float) and x.is_integer() and abs(x) <= MAX_EXACT_INTEGER for x in filled)
        if are_whole and (is_frame or len(filled) < len(values)):
            integers.append(key)
    return integers


def _is_missing(value: Any) -> bool:
    if type(value).__name__ in ("NAType", "NaTType"):
        return True
    # NaN and NumPy's NaT differ from themselves.
    return (isinstance(value, float) or getattr(value, "ndim", None) == 0) and bool(value != value)


def _plain(value: Any, depth: int = 0) -> Any:
    """Returns a value as JSON types, with None for whatever is missing. Raises NotJson."""
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_DEPTH or callable(value):
        raise NotJson
    if isinstance(value, dict):
        return {key if type(key) is str else str(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (hasattr(value, "tobytes") and getattr(value, "ndim", None)):
        return [_plain(item, depth + 1) for item in value]
    if _is_missing(value):
        return None
    if isinstance(value, datetime) and not value.tzinfo and value.time() == time():
        # pandas has no type for a day.
        return value.date().isoformat()
    return as_plain(value)


def _declared_columns(example: Any) -> dict[str, str]:
    """Returns the `cases.columns` of a `dspy.Example` that has one input, and with one other field, its answer too."""
    inputs = list(getattr(example, "_input_keys", None) or ())
    if len(inputs) != 1:
        return {}
    labels = [key for key in example.keys() if key not in (*inputs, "id")]  # noqa: SIM118 (it is no dict)
    return {"input": inputs[0]} | ({"expected": labels[0]} if len(labels) == 1 else {})
