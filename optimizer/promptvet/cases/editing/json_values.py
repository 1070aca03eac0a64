"""Sets one value in the text of a JSON or JSON Lines file."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class _Span:
    value: Any
    start: int
    end: int


def with_json_value(text: str, has_lines: bool, index: int, keys: Sequence[str], value: Any) -> str:
    """A key that the object lacks is added at its end, spaced like the one before."""
    start = next(islice(_spans(text, 0 if has_lines else text.index("[") + 1), index, None)).start
    written = json.dumps(value, ensure_ascii=text.isascii() and "\\u" in text)
    for key in keys:
        inner = list(_spans(text, start + 1))
        if not (found := [each for name, each in zip(inner[::2], inner[1::2], strict=True) if name.value == key]):
            return _added(text, start, inner, json.dumps(key, ensure_ascii=False), written)
        start, end = found[0].start, found[0].end
    return text[:start] + written + text[end:]


def _spans(text: str, position: int) -> Iterator[_Span]:
    """The items of a list, or an object's keys and values in turn."""
    while (gap := _BETWEEN.match(text, position)) and text[gap.end() : gap.end() + 1] not in ("", "]", "}"):
        value, position = _DECODER.raw_decode(text, gap.end())
        yield _Span(value, gap.end(), position)


def _added(text: str, start: int, inner: Sequence[_Span], key: str, value: str) -> str:
    if not inner:
        return f"{text[: start + 1]}{key}: {value}{text[start + 1 :]}"
    name, last = inner[-2:]
    comma = text[inner[-3].end : name.start] if len(inner) > 2 else "," + (text[start + 1 : name.start] or " ")
    return text[: last.end] + comma + key + text[name.end : last.start] + value + text[last.end :]
