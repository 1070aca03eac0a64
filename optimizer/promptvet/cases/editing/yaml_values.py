"""Sets one value in the text of a YAML file, so that its comments and layout stay."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from promptvet.cases.writing import line_end_of
from promptvet.config.files import to_yaml

_REST_OF_LINE = re.compile(r"[^\r\n]*")
_NEEDS_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


@dataclass(frozen=True)
class _Span:
    """Where a value is written. PyYAML's own nodes will not do: an alias has the place of its anchor."""

    first: Any
    end: int
    inner: list["_Span"]

    @property
    def start(self) -> int:
        return int(self.first.start_mark.index)

    @property
    def ends_in_block_text(self) -> bool:
        return self.inner[-1].ends_in_block_text if self.inner else getattr(self.first, "style", None) in ("|", ">")


def with_yaml_value(text: str, index: int, keys: Sequence[str], value: Any) -> str:
    """The text is left as it is if the way to the value leads through an alias."""
    events = yaml.parse(text, yaml.SafeLoader)
    first = next(each for each in events if isinstance(each, yaml.NodeEvent))
    span = _span(first, events, text).inner[index]
    for key in keys:
        if not (mapping := span).inner:
            return text
        pairs = zip(mapping.inner[::2], mapping.inner[1::2], strict=True)
        if not (found := [pair for pair in pairs if getattr(pair[0].first, "value", None) == key]):
            return _added(text, mapping, key, value)
        name, span = found[0]
    # A comment after the value, or a stray space, would become part of a block of text.
    written = _written(value, mapping, line_end_of(text), on_one_line=_line_end(text, span.end) > span.end)
    return f"{text[: name.end]}:{written}{text[span.end :]}"


def _span(first: Any, events: Iterator[Any], text: str) -> _Span:
    if not isinstance(first, yaml.CollectionStartEvent):
        # A block of text takes in the blank lines after it.
        start = first.start_mark.index
        return _Span(first, start + len(text[start : first.end_mark.index].rstrip()), [])
    inner = []
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        inner.append(_span(event, events, text))
    last: Any = event
    return _Span(first, last.end_mark.index if first.flow_style else inner[-1].end, inner)


def _added(text: str, mapping: _Span, key: str, value: Any) -> str:
    line_end, (name, last) = line_end_of(text), mapping.inner[-2:]
    entry = f"{_in_flow(key)}:{_written(value, mapping, line_end, on_one_line=True)}"
    new_line = line_end + " " * name.first.start_mark.column
    if mapping.first.flow_style:
        at, addition = last.end, f", {entry}"
    elif last.ends_in_block_text:
        # A line after it could change how that text ends.
        at, addition = name.start, entry + new_line
    else:
        at, addition = _line_end(text, last.end), new_line + entry
    return text[:at] + addition + text[at:]


def _written(value: Any, mapping: _Span, line_end: str, on_one_line: bool) -> str:
    """All that follows the key's colon."""
    lines = to_yaml({"key": value}).removeprefix("key:").removesuffix("\n").split("\n")
    ends_in_blank = isinstance(value, str) and value != value.rstrip()
    if mapping.first.flow_style or ends_in_blank or (on_one_line and len(lines) > 1):
        return f" {_in_flow(value)}"
    indent = " " * mapping.inner[0].first.start_mark.column
    return line_end.join([lines[0], *(line and indent + line for line in lines[1:])])


def _in_flow(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"\w+", value) and to_yaml([value]) == f"- {value}\n":
        return value
    return _NEEDS_ESCAPE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _line_end(text: str, position: int) -> int:
    found = _REST_OF_LINE.match(text, position)
    assert found
    return found.end()
