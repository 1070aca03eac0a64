"""Finds the strings of a YAML or JSON file by their dotted keys, and spells new texts for them."""

import json
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import yaml

from promptvet.config.literals.found import UNPRINTABLE, WRAP_CHARS, Found, Literal, Refusal
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.records import MAX_DEPTH

_NOT_A_STRING = Notice("literal.not_string")
_COLLECTION = Notice("literal.collection")
_ALIAS = Notice("literal.alias")

_JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}\n]|[^\s"\[\]{}:,]+')
_ESCAPED_NON_ASCII = re.compile(r"\\u(?!00[0-7])")
_ANCHOR_AND_TAG = re.compile(r"(?:[&!]\S*\s+(?:#.*\s+)*)*")
_REST_OF_LINE = re.compile(r"[^\r\n]*")
_BLOCK_HEADER = re.compile(r"[|>][-+\d]*([^\r\n]*)")
# Text that every YAML loader reads as a string without quotes: it starts with a letter, and is no boolean or null.
_PLAIN = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)$)(?!.*(?:: | #|\t))[^\W\d_].*(?<![ :])", re.IGNORECASE)
_STRING_TAG = "tag:yaml.org,2002:str"


@dataclass
class _Collection:
    """A mapping or a list that is being read. `count` is of the nodes so far, both keys and values."""

    prefix: str
    is_mapping: bool
    in_flow: bool = False
    shared_on_line: int = 0
    count: int = 0
    key: str = ""
    key_column: int = 0

    def next_key(self, text: str, column: int = 0) -> str | None:
        """Returns the dotted key of the next node, or None if that node is itself a key."""
        self.count += 1
        if not self.is_mapping:
            return f"{self.prefix}{self.count - 1}"
        if self.count % 2:
            self.key, self.key_column = text, column
            return None
        return self.prefix + self.key


def _double_quoted(text: str, ascii_only: bool = False) -> str:
    """Returns a JSON string, which is valid YAML too."""
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=ascii_only))


def _check_depth(depth: int, path: Path, line: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(Notice("file.too_deep", place=f"{path}:{line}", limit=MAX_DEPTH))


# --- JSON ---


def find_in_json(code: str, path: Path) -> Found:
    """Returns what each key holds. Raises InputError if the file is not valid JSON."""
    ascii_only = code.isascii() and bool(_ESCAPED_NON_ASCII.search(code))

    def spellings(text: str) -> Iterator[str]:
        yield _double_quoted(text, ascii_only)

    try:
        json.loads(code, parse_int=str)
    except json.JSONDecodeError as error:
        raise InputError(Notice("literal.not_json", path=path, line=error.lineno, cause=error.msg)) from None
    except RecursionError:
        _check_depth(MAX_DEPTH + 1, path, 1)
    found: Found = {}
    parents: list[_Collection] = []
    line = 1
    for token in _JSON_TOKEN.finditer(code):
        if token[0] == "\n":
            line += 1
            continue
        if token[0] in ("}", "]"):
            parents.pop()
            continue
        text = json.loads(token[0]) if token[0].startswith('"') else None
        key = parents[-1].next_key(text or "") if parents else None
        value: Literal | Refusal = Refusal(line, _NOT_A_STRING)
        if token[0] in ("{", "["):
            parents.append(_Collection("" if key is None else f"{key}.", token[0] == "{"))
            value = Refusal(line, _COLLECTION)
        elif text is not None:
            value = Literal(text, line, token.start(), token.end(), spellings)
        if key is not None:
            found.setdefault(key, []).append(value)
    return found


# --- YAML ---


def find_in_yaml(code: str, path: Path) -> Found:
    """Returns what each key holds, in any of the file's documents. Raises InputError if it is not valid YAML."""
    events = _yaml_events(code, path)
    alias_lines = {event.anchor: _line(event) for event in events if isinstance(event, yaml.AliasEvent)}
    found: Found = {}
    parents: list[_Collection] = []
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            parents.pop()
        if not isinstance(event, yaml.NodeEvent):
            continue
        parent = parents[-1] if parents else _Collection("", is_mapping=True)
        key = parent.next_key(getattr(event, "value", ""), _marks(event)[0].column)
        shared_on_line = alias_lines.get(event.anchor, parent.shared_on_line)
        value: Literal | Refusal = Refusal(_line(event), _COLLECTION)
        if isinstance(event, yaml.CollectionStartEvent):
            prefix = f"{key}." if parents else ""
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            parents.append(_Collection(prefix, is_mapping, bool(event.flow_style), shared_on_line))
        if key is None:
            continue
        if isinstance(event, yaml.AliasEvent):
            value = Refusal(_line(event), _ALIAS)
            found[f"{key.partition('.<<')[0]}.*"] = [value]
        elif isinstance(event, yaml.ScalarEvent) and shared_on_line:
            value = Refusal(_line(event), Notice("literal.shared", line=shared_on_line))
        elif isinstance(event, yaml.ScalarEvent):
            value = _yaml_scalar(code, event, parent)
        found.setdefault(key, []).append(value)
    return found


def _yaml_events(code: str, path: Path) -> list[yaml.Event]:
    events = []
    depth = 0
    try:
        for event in yaml.parse(code, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _check_depth(depth, path, _line(event))
            events.append(event)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(Notice("literal.not_yaml", path=path, line=line, cause=str(error.problem))) from None
    except yaml.reader.ReaderError as error:
        line = code.count("\n", 0, error.position) + 1
        raise InputError(Notice("literal.control_character", path=path, line=line)) from None
    except (ValueError, OverflowError):
        raise InputError(Notice("literal.escape_is_no_character", path=path, line=_line(events[-1]))) from None
    return events


def _marks(event: yaml.Event) -> tuple[yaml.Mark, yaml.Mark]:
    return event.start_mark, event.end_mark  # type: ignore[return-value]


def _line(event: yaml.Event) -> int:
    return _marks(event)[0].line + 1


def _match(pattern: re.Pattern[str], code: str, position: int) -> re.Match[str]:
    match = pattern.match(code, position)
    assert match
    return match


def _yaml_scalar(code: str, event: yaml.ScalarEvent, parent: _Collection) -> Literal | Refusal:
    """Returns a scalar as a literal. That takes in the comment on its line, which a `|` block has before its text."""
    tag = event.tag or yaml.resolver.Resolver().resolve(yaml.ScalarNode, event.value, event.implicit)
    if tag != _STRING_TAG or not (event.value or event.style):
        return Refusal(_line(event), _NOT_A_STRING)
    start_mark, end_mark = _marks(event)
    start, end = _match(_ANCHOR_AND_TAG, code, start_mark.index).end(), end_mark.index
    parent_column = parent.key_column
    if not parent.is_mapping and not parent.in_flow:
        dash = code.rfind("-", 0, start_mark.index)
        parent_column = dash - code.rfind("\n", 0, dash) - 1
    indent = 2
    comment = ""
    if event.style in ("|", ">"):
        header = _match(_BLOCK_HEADER, code, start)
        comment = header[1]
        body = code[header.end() : end].rstrip(" \r\n")
        end = _match(_REST_OF_LINE, code, header.end() + len(body)).end()
        if first_line := re.search(r"^ +(?=\S)", body, re.MULTILINE):
            indent = min(max(len(first_line[0]) - parent_column, 1), 8)
    elif not parent.in_flow:
        comment = _match(_REST_OF_LINE, code, end)[0]
        end += len(comment)
    style = _YamlStyle(event.style or "", parent.in_flow, parent_column, indent, comment)
    return Literal(event.value, _line(event), start, end, partial(_yaml_spellings, style), comment=comment)


@dataclass(frozen=True)
class _YamlStyle:
    """How a scalar is written. `mark` is its quote or block sign, and `indent` counts from its parent's column."""

    mark: str
    in_flow: bool
    parent_column: int
    indent: int
    comment: str


def _yaml_spellings(style: _YamlStyle, text: str) -> Iterator[str]:
    if not UNPRINTABLE.search(text):
        body = text.removesuffix("\n")
        if style.mark == ">" and "\n" not in body and body.strip():
            lines = textwrap.wrap(body, WRAP_CHARS, break_long_words=False, break_on_hyphens=False)
            yield _block(style, ">", lines, text)
        if (style.mark in ("|", ">") or "\n" in text) and not style.in_flow and body.strip():
            yield _block(style, "|", body.split("\n"), text)
        if not style.mark and _PLAIN.fullmatch(text) and not (style.in_flow and re.search(r"[][{},:?]", text)):
            yield text + style.comment
        if style.mark == "'" and "\n" not in text:
            yield "'" + text.replace("'", "''") + "'" + style.comment
    yield _double_quoted(text) + style.comment


def _block(style: _YamlStyle, mark: str, lines: list[str], text: str) -> str:
    # A loader takes the first line's indentation for the block's, unless the header gives it.
    indent = str(style.indent) if text.lstrip("\n")[0] in " \t" else ""
    chomping = "" if text.endswith("\n") else "-"
    margin = " " * (style.parent_column + style.indent)
    return "\n".join([f"{mark}{indent}{chomping}{style.comment}", *(line and margin + line for line in lines)])
