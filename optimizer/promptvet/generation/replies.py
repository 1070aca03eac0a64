"""Reads the JSON objects in a reply, whatever surrounds them, and however the reply ends."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from promptvet_metrics.values import is_too_deep, normal, whole_characters

Found = dict[str, Any]
Ask = Callable[[str, Sequence[str], str], list[str]]
"""Puts requests to the generator side by side, for a phase. A useful reply has an object with the given key."""

_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def objects_with(key: str, reply: str) -> list[Found]:
    """Those that have `key`: one to a line, in a list, or inside another object. One that is cut off is passed over."""
    found, position = list[Found](), 0
    while start := _START.search(reply, position):
        try:
            value, position = _DECODER.raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
        else:
            found += [] if is_too_deep(value) else _within(whole_characters(value), key)
    return found


def number_in(found: Found, key: str) -> int | None:
    digits = re.fullmatch(r"\D{0,10}([0-9]{1,6})", normal(found.get(key)))
    return int(digits[1]) if digits else None


def _within(value: Any, key: str) -> Iterator[Found]:
    if isinstance(value, dict) and key in value:
        yield value
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each, key)
