"""The ways that a prompt can mark its slots. The experiment's `template` picks one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any, ClassVar

from promptvet.config.files import MOST_FILLED_CHARS
from promptvet.errors import CaseError
from promptvet_metrics import Case
from promptvet_metrics.values import PLACEHOLDER, as_text, from_cell, quote

TOO_LONG = f"it fills to over {MOST_FILLED_CHARS:,} characters. Shorten it"


class TemplateFault(CaseError):
    """A text that does not parse, or that a case cannot fill.

    `line` counts from the start of that text. `missing` is the field that the case lacks, if that is the cause.
    """

    def __init__(self, line: int, cause: str, missing: str | None = None) -> None:
        super().__init__(f"the prompt cannot be filled: {cause}")
        self.line = line
        self.cause = cause
        self.missing = missing


@dataclass(frozen=True)
class Syntax(ABC):
    """A method that reads a text raises TemplateFault if it does not parse."""

    input_column: str = "input"

    name: ClassVar[str | None]
    description: ClassVar[str]
    """For a model that rewrites such a text."""

    @abstractmethod
    def names(self, text: str) -> dict[str, int]:
        """The variables that the text reads, each with its first line."""

    @abstractmethod
    def slots(self, text: str) -> dict[str, str]:
        """What a rewrite must keep, as it is written, keyed by a spelling that ignores harmless differences."""

    @abstractmethod
    def fill(self, text: str, case: Case) -> str:
        """In one pass, so that braces inside a case stay text."""

    @abstractmethod
    def escape(self, text: str) -> str:
        """A template that fills to exactly `text`."""

    @abstractmethod
    def literal(self, text: str) -> str:
        """The text between the slots, as the model reads it."""

    def fields(self, text: str) -> list[str]:
        """The case's fields that filling reads. The input is `input`, under whichever name."""
        return list(dict.fromkeys("input" if self.is_input(name) else name for name in self.names(text)))

    def is_input(self, name: str) -> bool:
        """The user's own code knows the input by its column's name, and must be able to fill the export."""
        return name in ("input", self.input_column, self.input_column.split(".")[0])

    def parses(self, text: str) -> bool:
        try:
            self.names(text)
        except TemplateFault:
            return False
        return True

    def _values(self, names: Iterable[str], case: Case) -> dict[str, Any]:
        """Only the named fields, since the checks before a run have seen no others."""
        first, *inner = self.input_column.split(".")
        nested: Any = case.text
        for key in reversed(inner):
            nested = {key: nested}
        known = {**case.fields, first: nested, "input": case.text, "id": case.id}
        return {name: known[name] for name in names if name in known}


def as_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r" *[-+]?[0-9]{1,100}(\.[0-9]+)? *", value):
        return float(value) if "." in value else int(value)
    return value


def as_truth(value: Any) -> Any:
    """Only the spellings of a stored boolean. Other words, such as "no", may be a real answer."""
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


_JINJA = r"\{%[^{}%]*%\}|\{\{-?\s*[^\W\d][^{}]*\}\}"
_ANY_PLACEHOLDER = re.compile(rf"{PLACEHOLDER.pattern}|{_JINJA}|\$?\{{[^\W\d][\w.]*\}}")


class PlainSyntax(Syntax):
    name = None
    description = ""

    def names(self, text: str) -> dict[str, int]:
        lines: dict[str, int] = {}
        for number, line in enumerate(text.split("\n"), 1):
            for name in PLACEHOLDER.findall(line):
                lines.setdefault(name, number)
        return lines

    def slots(self, text: str) -> dict[str, str]:
        """`{x}`, `${x}` and Jinja's tags too, as the user's own code may fill them."""
        return {found[0]: found[0] for found in _ANY_PLACEHOLDER.finditer(text)}

    def fill(self, text: str, case: Case) -> str:
        return PLACEHOLDER.sub(lambda found: "" if (value := case.get(found[1])) is None else as_text(value), text)

    def escape(self, text: str) -> str:
        """This syntax has no escape. A text that holds a placeholder is turned away by the search's guards."""
        return text

    def literal(self, text: str) -> str:
        return PLACEHOLDER.sub(" ", text)


PLAIN = PlainSyntax()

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


# Matched first, so that \boxed{answer} and \frac{a}{b} are passed over.
_LATEX = r"\\[a-zA-Z]+(?:\{[^{}]*\})+"
_FORMAT_SPEC = r"(?:![rsa])?(?::.?[<>^]?[\d,.]+[a-z%]?|:[a-z%])?"
