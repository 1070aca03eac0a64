"""Case files that are lists of objects: JSON, JSON Lines and YAML. `files.case_file` picks among these classes.

An edit replaces only the characters of one value, so the file's comments, spacing and spelling of numbers stay. Setting
`expected` to "returns" changes a YAML line like this:

    expected: billing  # checked    ->    expected: returns  # checked

To do that, the helpers after the classes find each value's span: its start and end in the text. The JSON helpers come
first, and then the YAML ones.
"""

import json
import re
import textwrap
from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

import yaml

from promptvet.cases.files import Keys, NewRows, Row, TextFile, line_end_of, without_lines
from promptvet.config.files import as_field, parse_json, parse_yaml, to_json, to_yaml
from promptvet.errors import InputError, Problems
from promptvet.notices import Notice
from promptvet_metrics.records import as_text

_JSON_DECODER = json.JSONDecoder()
_JSON_SEPARATORS = re.compile(r"[\s,:]*")
_TWO_JSON_LINES = re.compile(r"\s*\{.*\}\s*\n\{")
_BRACKET_ON_ITS_OWN_LINE = re.compile(r"\s*[\[{][ \r]*\n")
# An unquoted value with " #" in it. YAML reads the rest as a comment, and so cuts "order #12" to "order".
_BARE_VALUE_WITH_HASH = re.compile(r"""^[ -]*(\w+: +[^\s'"|>\[{#][^#\n]* #[^\s#])""", re.MULTILINE)
_REST_OF_LINE = re.compile(r"[^\r\n]*")
# Characters that JSON allows in a string, but that YAML rejects or reads as a line break.
_NEEDS_YAML_ESCAPE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class JsonFile(TextFile):
    """A JSON list of objects. Many tools write JSON Lines to a .json file, so that is accepted too."""

    def _is_json_lines(self, text: str) -> bool:
        """Returns whether the text is JSON Lines."""
        return not text.strip() or bool(_TWO_JSON_LINES.match(text))

    def _parse_text(self, stream: TextIO) -> list[Row]:
        text = stream.read()
        if self._is_json_lines(text):
            return self._parse_lines(text.split("\n"))
        items = _list_of_rows(parse_json(text, self.path), self)
        return [
            Row(Notice("phrase.place_case", file=str(self.path), number=number), item)
            for number, item in enumerate(items, 1)
        ]

    def _parse_lines(self, lines: Iterable[str]) -> list[Row]:
        rows = []
        problems = Problems()
        for number, line in enumerate(lines, 1):
            if line.strip():
                with problems.collect():
                    rows.append(Row(f"{self.path}:{number}", parse_json(line.rstrip("\n"), self.path, number), number))
        problems.raise_any()
        return rows

    def _new_text(self, rows: NewRows) -> str:
        return to_json(rows)

    def _addition(self, text: str, rows: NewRows) -> tuple[str, str]:
        return ("", _to_json_lines(rows)) if self._is_json_lines(text) else _addition_to_json_list(rows)

    def _set_value(self, text: str, index: int, keys: Keys, value: Any) -> str:
        """Sets one value. A key that the object lacks is added at its end, spaced like the one before."""
        first_row = 0 if self._is_json_lines(text) else text.index("[") + 1
        span = next(islice(_json_spans(text, first_row), index, None))
        file_escapes_non_ascii = text.isascii() and "\\u" in text
        new_text = json.dumps(value, ensure_ascii=file_escapes_non_ascii)
        for key in keys:
            members = list(_json_spans(text, span.start + 1))
            pairs = zip(members[::2], members[1::2], strict=True)
            matches = [value_span for key_span, value_span in pairs if key_span.value == key]
            if not matches:
                return _add_json_member(text, span.start, members, json.dumps(key, ensure_ascii=False), new_text)
            span = matches[0]
        return text[: span.start] + new_text + text[span.end :]

    def _text_without(self, text: str, rows: Sequence[Row], indexes: Collection[int]) -> str:
        if not self._is_json_lines(text):
            return _without_items(text, list(_json_spans(text, text.index("[") + 1)), indexes)
        text = without_lines(text, {rows[index].line for index in indexes})
        # In a .json file, a single line would not be read as JSON Lines.
        return text if self._is_json_lines(text) else f"[{text.strip()}]"


class JsonLinesFile(JsonFile):
    """One JSON object on each line. Another tool's file may hold one indented document under this suffix."""

    def _is_json_lines(self, text: str) -> bool:
        may_be_one_document = self.layout.foreign and _BRACKET_ON_ITS_OWN_LINE.match(text)
        return not may_be_one_document or super()._is_json_lines(text)

    def _parse_text(self, stream: TextIO) -> list[Row]:
        return super()._parse_text(stream) if self.layout.foreign else self._parse_lines(stream)

    def _new_text(self, rows: NewRows) -> str:
        return _to_json_lines(rows)


class YamlFile(TextFile):
    """A YAML list of mappings."""

    def _parse_text(self, stream: TextIO) -> list[Row]:
        text = stream.read()
        document = parse_yaml(text, self.path)
        cut_value = _BARE_VALUE_WITH_HASH.search(text)
        if cut_value and cut_value[1] not in as_text(document.value):
            line = text.count("\n", 0, cut_value.end()) + 1
            raise InputError(Notice("case_file.cut_by_hash", place=f"{self.path}:{line}"))
        has_aliases = set(re.findall(r"&([\w-]+)", text)) & set(re.findall(r"\*([\w-]+)", text))
        # YAML counts these characters as line ends, which nothing else does.
        rows_stand_alone = not has_aliases and not re.search("[\x85\u2028\u2029]", text)
        rows = []
        for index, item in enumerate(_list_of_rows(document.value or [], self)):
            # `as_field` keeps a label such as `no` or `007` as it was typed. Another tool's file nests its labels
            # deeper, so there the importer applies `as_field` itself.
            if isinstance(item, dict) and not self.layout.foreign:
                item = {name: as_field(value) for name, value in item.items()}
            line = document.line([index])
            rows.append(Row(f"{self.path}:{line}", item, line if rows_stand_alone else 0))
        return rows

    def _new_text(self, rows: NewRows) -> str:
        return to_yaml(rows)

    def _addition(self, text: str, rows: NewRows) -> tuple[str, str]:
        root = parse_yaml(text, self.path).root
        if root and not getattr(root, "flow_style", False):
            return "", textwrap.indent(to_yaml(rows), " " * root.start_mark.column)
        return _addition_to_json_list(rows)

    def _set_value(self, text: str, index: int, keys: Keys, value: Any) -> str:
        """Sets one value. If the path leads through a YAML alias, nothing changes, and `edit` reports the failure."""
        events = yaml.parse(text, yaml.SafeLoader)
        root_event = next(event for event in events if isinstance(event, yaml.NodeEvent))
        span = _yaml_span(root_event, events, text).children[index]
        for key in keys:
            mapping = span
            if not mapping.children:
                return text
            pairs = zip(mapping.children[::2], mapping.children[1::2], strict=True)
            matches = [pair for pair in pairs if getattr(pair[0].event, "value", None) == key]
            if not matches:
                return _add_yaml_entry(text, mapping, key, value)
            key_span, span = matches[0]
        # A comment after the value, or a stray space, would become part of a block scalar.
        is_followed = _end_of_line(text, span.end) > span.end
        new_text = _yaml_value(value, mapping, line_end_of(text), on_one_line=is_followed)
        return f"{text[: key_span.end]}:{new_text}{text[span.end :]}"

    def _text_without(self, text: str, rows: Sequence[Row], indexes: Collection[int]) -> str:
        events = yaml.parse(text, yaml.SafeLoader)
        root = _yaml_span(next(event for event in events if isinstance(event, yaml.NodeEvent)), events, text)
        if root.event.flow_style:
            return _without_items(text, root.children, indexes)
        line_starts = [0, *(line_end.end() for line_end in re.finditer(r"\r\n?|\n", text))]
        numbers: set[int] = set()
        for span in (root.children[index] for index in indexes):
            dash = text.rindex("-", 0, span.start)
            numbers.update(range(bisect(line_starts, dash), bisect(line_starts, span.end) + 1))
        return without_lines(text, numbers)


def _without_items(text: str, spans: "Sequence[_JsonSpan | _YamlSpan]", indexes: Collection[int]) -> str:
    """Returns the text of a list in brackets without some of its items."""
    kept = [index for index in range(len(spans)) if index not in indexes]
    # Each item but the last keeps the comma that follows it.
    items = [text[spans[index].start : spans[index + 1].start] for index in kept[:-1]]
    items += [text[spans[index].start : spans[index].end] for index in kept[-1:]]
    return text[: spans[0].start] + "".join(items) + text[spans[-1].end :].removeprefix(",")


def _list_of_rows(value: Any, file: TextFile) -> list[Any]:
    """Returns a parsed file's rows. Raises InputError unless it is a list, or a single object from another tool."""
    if isinstance(value, dict) and file.layout.foreign:
        return [value]
    if not isinstance(value, list):
        raise InputError(Notice("case_file.not_a_list", file=str(file.path)))
    return value


def _to_json_lines(rows: NewRows) -> str:
    return "".join(as_text(row) + "\n" for row in rows)


def _addition_to_json_list(rows: NewRows) -> tuple[str, str]:
    return "]", to_json(rows).removeprefix("[\n")


@dataclass(frozen=True)
class _JsonSpan:
    """A JSON value, and where it is in the text."""

    value: Any
    start: int
    end: int


def _json_spans(text: str, position: int) -> Iterator[_JsonSpan]:
    """Yields the items of a list, or an object's keys and values in turn, from `position` to the closing bracket."""
    while True:
        separators = _JSON_SEPARATORS.match(text, position)
        assert separators
        start = separators.end()
        if text[start : start + 1] in ("", "]", "}"):
            return
        value, position = _JSON_DECODER.raw_decode(text, start)
        yield _JsonSpan(value, start, position)


def _add_json_member(text: str, object_start: int, members: Sequence[_JsonSpan], key: str, value: str) -> str:
    """Returns the text with `key: value` added to an object, with the same spacing as the object's last member.

    `members` are the object's keys and values, alternating. `key` and `value` are JSON text already.
    """
    inside = object_start + 1
    if not members:
        return f"{text[:inside]}{key}: {value}{text[inside:]}"
    last_key, last_value = members[-2:]
    colon = text[last_key.end : last_value.start]
    if len(members) > 2:
        comma = text[members[-3].end : last_key.start]
    else:
        indent = text[inside : last_key.start]
        comma = "," + (indent or " ")
    return text[: last_value.end] + comma + key + colon + value + text[last_value.end :]


@dataclass(frozen=True)
class _YamlSpan:
    """Where a YAML value is in the text. PyYAML's own nodes will not do, as an alias has the place of its anchor.

    `event` is the parser's first event for the value. A mapping's `children` are its keys and values in turn.
    """

    event: Any
    end: int
    children: list["_YamlSpan"]

    @property
    def start(self) -> int:
        """The position of its first character."""
        return int(self.event.start_mark.index)

    @property
    def indent(self) -> str:
        """As many spaces as there are characters before it on its line."""
        return " " * int(self.event.start_mark.column)

    @property
    def ends_in_block_scalar(self) -> bool:
        """Whether the span ends in a block scalar: multi-line text that is introduced by `|` or `>`."""
        if self.children:
            return self.children[-1].ends_in_block_scalar
        return getattr(self.event, "style", None) in ("|", ">")


def _yaml_span(first_event: Any, events: Iterator[Any], text: str) -> _YamlSpan:
    """Returns the span of the value that `first_event` opens, and takes the rest of that value from `events`."""
    if not isinstance(first_event, yaml.CollectionStartEvent):
        # A block scalar takes in the blank lines after it.
        start = first_event.start_mark.index
        return _YamlSpan(first_event, start + len(text[start : first_event.end_mark.index].rstrip()), [])
    children = []
    event = next(events)
    while not isinstance(event, yaml.CollectionEndEvent):
        children.append(_yaml_span(event, events, text))
        event = next(events)
    last_event: Any = event
    return _YamlSpan(first_event, last_event.end_mark.index if first_event.flow_style else children[-1].end, children)


def _add_yaml_entry(text: str, mapping: _YamlSpan, key: str, value: Any) -> str:
    """Returns the text with `key: value` added to a mapping, in the mapping's style (flow or block)."""
    line_end = line_end_of(text)
    last_key, last_value = mapping.children[-2:]
    entry = f"{_yaml_flow_value(key)}:{_yaml_value(value, mapping, line_end, on_one_line=True)}"
    new_line = line_end + last_key.indent
    if mapping.event.flow_style:
        position = last_value.end
        addition = f", {entry}"
    elif last_value.ends_in_block_scalar:
        # A line after a block scalar could change the scalar's trailing newlines, so the entry goes before its key.
        position = last_key.start
        addition = entry + new_line
    else:
        position = _end_of_line(text, last_value.end)
        addition = new_line + entry
    return text[:position] + addition + text[position:]


def _yaml_value(value: Any, mapping: _YamlSpan, line_end: str, on_one_line: bool) -> str:
    """Returns the YAML for a value in `mapping`: everything after the key's colon, indented to fit."""
    first_line, *other_lines = to_yaml({"key": value}).removeprefix("key:").removesuffix("\n").split("\n")
    ends_in_space = isinstance(value, str) and value != value.rstrip()
    if mapping.event.flow_style or ends_in_space or (on_one_line and other_lines):
        return f" {_yaml_flow_value(value)}"
    indent = mapping.children[0].indent
    return line_end.join([first_line, *(indent + line if line else "" for line in other_lines)])


def _yaml_flow_value(value: Any) -> str:
    """Returns the value on one line: as a bare word where YAML reads that as text, and otherwise as JSON."""
    if isinstance(value, str) and re.fullmatch(r"\w+", value) and to_yaml([value]) == f"- {value}\n":
        return value
    return _NEEDS_YAML_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False))


def _end_of_line(text: str, position: int) -> int:
    rest = _REST_OF_LINE.match(text, position)
    assert rest
    return rest.end()
