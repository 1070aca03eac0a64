"""`template: format`: Python's `str.format`, with the case's fields as keywords."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any

from promptvet.files.limits import MOST_FILLED_CHARS
from promptvet.prompts.syntax.base import TOO_LONG, Syntax, TemplateFault
from promptvet.prompts.syntax.cells import as_number
from promptvet_metrics.records import Case
from promptvet_metrics.values import from_cell, quote

_STEP = re.compile(r"\.([^\W_]\w*)|\[([^\]]+)\]")
_FIELD = re.compile(rf"((?!\d+\b)\w(?:[\w -]*\w)?)((?:{_STEP.pattern})*)")
_DOUBLE = "Write a literal brace twice: {{ or }}"


@dataclass(frozen=True)
class _Piece:
    """Literal text, and then a slot as it is written, or none."""

    literal: str
    slot: str
    line: int
    names: list[str]


class FormatSyntax(Syntax):
    name = "format"
    description = "a template for Python's str.format: {name} is filled in later, and a literal brace is written twice"

    def names(self, text: str) -> dict[str, int]:
        lines: dict[str, int] = {}
        for piece in _pieces(text):
            for name in piece.names:
                lines.setdefault(name, piece.line)
        return lines

    def slots(self, text: str) -> dict[str, str]:
        return {piece.slot: piece.slot for piece in _pieces(text) if piece.slot}

    def fill(self, text: str, case: Case) -> str:
        filled, size = [], 0
        for piece in _pieces(text):
            values = self._values(piece.names, case)
            if missing := [name for name in piece.names if name not in values]:
                raise TemplateFault(piece.line, f'the case has no "{missing[0]}". Add it', missing[0])
            try:
                filled.append(piece.literal + _Filler().vformat(piece.slot, (), values))
            except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
                raise TemplateFault(piece.line, f"{piece.slot}: {type(error).__name__}: {error}") from None
            if (size := size + len(filled[-1])) > MOST_FILLED_CHARS:
                raise TemplateFault(piece.line, TOO_LONG)
        return "".join(filled)

    def escape(self, text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}")

    def literal(self, text: str) -> str:
        return "".join(piece.literal + " " * bool(piece.slot) for piece in _pieces(text))


def _pieces(text: str) -> Iterator[_Piece]:
    """Python's parser gives no positions, so they are counted from what it returns."""
    end, line = 0, 1
    try:
        for literal, field, spec, conversion in Formatter().parse(text):
            start = end = end + len(literal) + literal.count("{") + literal.count("}")
            line += literal.count("\n")
            if field is not None:
                end += 1 + len(field) + 2 * bool(conversion)
                end += 1 + (1 + len(spec or "") if text[end] == ":" else 0)
            yield _Piece(literal, text[start:end], line, _names(text[start:end], line))
    except ValueError:
        line += re.split("[{}]", text[end:], maxsplit=1)[0].count("\n")
        raise TemplateFault(line, f"a brace is not part of a {{name}}. {_DOUBLE}") from None


def _names(slot: str, line: int, nested: bool = False) -> list[str]:
    """The slot's own variable, and any in its format, as in `{price:.{digits}f}`."""
    names = []
    for _, field, spec, conversion in Formatter().parse(slot):
        if field is None:
            continue
        if not (found := _FIELD.fullmatch(field)) or conversion not in (None, "r", "s", "a") or "\n" in slot:
            raise TemplateFault(line, f"{quote(' '.join(slot.split()), 40)} does not name a field. {_DOUBLE}")
        if nested and "{" in (spec or ""):
            raise ValueError("str.format nests slots only one deep")
        names += [found[1], *_names(spec or "", line, nested=True)]
    return names


class _Filler(Formatter):
    """A case's JSON object stands for whatever the user's code passes, so `.key` reaches into it as `[key]` does."""

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        found = _FIELD.fullmatch(field_name)
        assert found
        value = kwargs[found[1]]
        for attribute, key in _STEP.findall(found[2]):
            value = from_cell(value)[int(key) if key.isdecimal() else attribute or key]
        return value, found[1]

    def format_field(self, value: Any, format_spec: str) -> str:
        if any(int(each) > MOST_FILLED_CHARS for each in re.findall(r"\d+", format_spec)):
            raise ValueError(TOO_LONG)
        try:
            return format(value, format_spec)
        except ValueError:
            return format(as_number(value), format_spec)
