"""Reads the JSON objects in a reply, whatever surrounds them, and however the reply ends."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from promptvet.cases.usual_names import named
from promptvet_metrics.values import is_too_deep, normal, whole_characters

Found = dict[str, Any]
Ask = Callable[[str, Sequence[str], list[str]], list[str]]
"""Puts requests to the generator side by side, for a phase. A useful reply has an object with one of the keys."""

_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def objects_with(keys: list[str], reply: str) -> list[Found]:
    """Those that have the first key: one to a line, in a list, or inside another object. A cut one is passed over.

    The other keys are other names for it. The name that most objects have is taken, as a wrapper may have one too.
    """
    values, position = [], 0
    while start := _START.search(reply, position):
        try:
            value, position = _DECODER.raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
        else:
            values += [] if is_too_deep(value) else [whole_characters(value)]
    return max(([each | {keys[0]: held} for each, held in _within(values, key)] for key in keys), key=len)


def number_in(found: Found, key: str) -> int | None:
    digits = re.fullmatch(r"\D{0,10}([0-9]{1,6})", normal(found.get(key)))
    return int(digits[1]) if digits else None


def _within(value: Any, key: str) -> Iterator[tuple[Found, Any]]:
    if isinstance(value, dict) and (spelt := named(value, [key])):
        yield value, value[key if key in value else spelt[0]]
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each, key)
