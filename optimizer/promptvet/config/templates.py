"""Template syntaxes for prompts. A "slot" is a place in a prompt that is filled in from a test case.

The experiment's `template` key picks the `Syntax`: plain by default, `format`, or `jinja` (in `jinja.py`).

    >>> case = Case("1", "Hello", fields={"price": "3.5"})
    >>> PLAIN.fill("{{input}} costs {{price}}", case)
    'Hello costs 3.5'
    >>> FormatSyntax().fill("{input} costs {price:.2f}", case)
    'Hello costs 3.50'

Besides filling a template, a syntax lists its slots and escapes text, so that the optimiser can rewrite a prompt
without breaking it. The last section detects a prompt that was written for another syntax, whose slots would
otherwise reach the model unfilled.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any, ClassVar, Literal, NamedTuple

from promptvet.errors import CaseError, at
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import PLACEHOLDER, as_text, from_cell, one_line, quote

Template = Literal["format", "jinja"]
"""The values of the experiment's `template`."""

MAX_FILLED_CHARS = 50_000_000
TOO_LONG = Notice("template.too_long", limit=MAX_FILLED_CHARS)

# A slot in any syntax: `{{x}}`, a Jinja tag or expression, `{x}` or `${x}`.
_ANY_SLOT = re.compile(PLACEHOLDER.pattern + r"|\{%[^{}%]*%\}|\{\{-?\s*[^\W\d][^{}]*\}\}|\$?\{[^\W\d][\w.]*\}")


class TemplateFault(CaseError):
    """A template that does not parse, or that a case cannot fill.

    `line` counts from the start of the template. `missing` is the field that the case lacks, if that is the cause.
    """

    def __init__(self, line: int, cause: str, missing: str | None = None) -> None:
        super().__init__(Notice("template.cannot_fill", cause=cause))
        self.line = line
        self.cause = cause
        self.missing = missing


@dataclass(frozen=True)
class Syntax(ABC):
    """A template syntax. A method that reads a template raises TemplateFault if it does not parse."""

    input_column: str = "input"
    """What the case files call the input. A template may use that name too."""

    name: ClassVar[str | None]
    """The value of `template` that picks this syntax."""
    description: ClassVar[str]
    """What a model that rewrites such a template is told about it."""

    @abstractmethod
    def names(self, text: str) -> dict[str, int]:
        """Returns the variables that a template reads, each with the first line that it is on."""

    @abstractmethod
    def slots(self, text: str) -> dict[str, str]:
        """Returns the slots that a rewritten prompt must keep. Each value is a slot as written.

        The keys are for comparing two templates, so they may ignore differences such as spacing.
        """

    @abstractmethod
    def fill(self, text: str, case: Case) -> str:
        """Returns the template filled in from a case. It takes one pass, so braces inside a case stay text."""

    @abstractmethod
    def escape(self, text: str) -> str:
        """Returns a template that fills to exactly `text`."""

    @abstractmethod
    def literal(self, text: str) -> str:
        """Returns the text as the model reads it, with a space in place of each slot."""

    def unescaped(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields each stretch of fixed text that its author has not marked as literal, as (first line, text)."""
        yield 1, self.literal(text)

    def fields(self, text: str) -> list[str]:
        """Returns the fields of a case that a template reads. The input is `input`, whatever the template calls it."""
        return list(dict.fromkeys("input" if self.is_input(name) else name for name in self.names(text)))

    def is_input(self, name: str) -> bool:
        """Returns whether a variable stands for the case's input: `input`, or the input column's name.

        The column's name is allowed because the user's own code fills the exported prompt, and uses that name.
        """
        return name in ("input", self.input_column, self.input_column.split(".")[0])

    def parses(self, text: str) -> bool:
        """Returns whether the text is a valid template."""
        try:
            self.names(text)
        except TemplateFault:
            return False
        return True

    def _values(self, names: Iterable[str], case: Case) -> dict[str, Any]:
        """Returns the case's value for each of `names` that it has.

        No other field is exposed, since the checks before a run have covered only these names.
        """
        # An input column such as `info.question` is reached by the same path in the template.
        outer_key, *inner_keys = self.input_column.split(".")
        nested_input: Any = case.text
        for key in reversed(inner_keys):
            nested_input = {key: nested_input}
        available = {**case.fields, outer_key: nested_input, "input": case.text, "id": case.id}
        return {name: available[name] for name in names if name in available}


class PlainSyntax(Syntax):
    """The default syntax: `{{name}}` is replaced by the case's field, and all else is text."""

    name = None
    description = ""

    def names(self, text: str) -> dict[str, int]:
        first_lines: dict[str, int] = {}
        for number, line in enumerate(text.split("\n"), 1):
            for name in PLACEHOLDER.findall(line):
                first_lines.setdefault(name, number)
        return first_lines

    def slots(self, text: str) -> dict[str, str]:
        """Returns each `{{x}}`, and also `{x}`, `${x}` and Jinja's tags, which the user's own code may fill."""
        return {match[0]: match[0] for match in _ANY_SLOT.finditer(text)}

    def fill(self, text: str, case: Case) -> str:
        """Returns the template filled in. A field that the case lacks is left blank."""

        def field_text(match: re.Match[str]) -> str:
            value = case.get(match[1])
            return "" if value is None else as_text(value)

        return PLACEHOLDER.sub(field_text, text)

    def escape(self, text: str) -> str:
        """Returns the text unchanged. This syntax has no escapes, so the optimiser refuses added text with a slot."""
        return text

    def literal(self, text: str) -> str:
        return PLACEHOLDER.sub(" ", text)


PLAIN = PlainSyntax()


# --- The `format` syntax ---

# A `str.format` field, such as `order.items[0]`: a variable, and the lookups that follow it.
_LOOKUP = re.compile(r"\.([^\W_]\w*)|\[([^\]]+)\]")
_FORMAT_FIELD = re.compile(rf"(?P<variable>(?!\d+\b)\w(?:[\w -]*\w)?)(?P<lookups>(?:{_LOOKUP.pattern})*)")


class FormatSyntax(Syntax):
    """`template: format`: the syntax of Python's `str.format`."""

    name = "format"
    description = "a template for Python's str.format: {name} is filled in later, and a literal brace is written twice"

    def names(self, text: str) -> dict[str, int]:
        first_lines: dict[str, int] = {}
        for segment in _segments(text):
            for name in segment.names:
                first_lines.setdefault(name, segment.line)
        return first_lines

    def slots(self, text: str) -> dict[str, str]:
        return {segment.slot: segment.slot for segment in _segments(text) if segment.slot}

    def fill(self, text: str, case: Case) -> str:
        """Returns the template filled in. Raises TemplateFault if a field is missing or does not fit its slot."""
        pieces = []
        size = 0
        for segment in _segments(text):
            piece = segment.literal + self._fill_slot(segment, case)
            size += len(piece)
            if size > MAX_FILLED_CHARS:
                raise TemplateFault(segment.line, TOO_LONG)
            pieces.append(piece)
        return "".join(pieces)

    def escape(self, text: str) -> str:
        return text.replace("{", "{{").replace("}", "}}")

    def literal(self, text: str) -> str:
        return "".join(f"{segment.literal} " if segment.slot else segment.literal for segment in _segments(text))

    def unescaped(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields the text as written, without its slots. `{{name}}` is an escape, but may have been meant as a slot."""
        yield 1, "".join(self.escape(segment.literal) + " " * bool(segment.slot) for segment in _segments(text))

    def _fill_slot(self, segment: "_Segment", case: Case) -> str:
        values = self._values(segment.names, case)
        for name in segment.names:
            if name not in values:
                raise TemplateFault(segment.line, Notice("template.missing_field", name=name), missing=name)
        try:
            return _CaseFormatter().vformat(segment.slot, (), values)
        except (LookupError, AttributeError, TypeError, ValueError, OverflowError) as error:
            raise TemplateFault(segment.line, at(f"{segment.slot}: {type(error).__name__}", str(error))) from None


class _Segment(NamedTuple):
    """A stretch of a `str.format` template: literal text, and then one slot as written, or "" if none follows.

    `line` is the line that the slot is on, and `names` are the variables that it reads.
    """

    literal: str
    slot: str
    line: int
    names: list[str]


def _segments(text: str) -> Iterator[_Segment]:
    """Splits a `str.format` template into segments. Raises TemplateFault if it does not parse.

    Python's parser gives no positions, so they are rebuilt from the lengths of the pieces that it returns.
    """
    position = 0
    line = 1
    try:
        for literal, field, spec, conversion in Formatter().parse(text):
            # Each literal brace was written twice.
            position += len(literal) + literal.count("{") + literal.count("}")
            line += literal.count("\n")
            slot_start = position
            if field is not None:
                position += len("{") + len(field)
                if conversion:
                    position += len("!") + len(conversion)
                if text[position] == ":":
                    position += len(":") + len(spec or "")
                position += len("}")
            slot = text[slot_start:position]
            yield _Segment(literal, slot, line, _variables_in(slot, line))
    except ValueError:
        before_next_brace = re.split("[{}]", text[position:], maxsplit=1)[0]
        line += before_next_brace.count("\n")
        raise TemplateFault(line, Notice("template.stray_brace")) from None


def _variables_in(slot: str, line: int, nested: bool = False) -> list[str]:
    """Returns a slot's own variable, and any in its format spec, as in `{price:.{digits}f}`."""
    names = []
    for _, field, spec, conversion in Formatter().parse(slot):
        if field is None:
            continue
        match = _FORMAT_FIELD.fullmatch(field)
        if not match or conversion not in (None, "r", "s", "a") or "\n" in slot:
            raise TemplateFault(line, Notice("template.not_a_field", slot=quote(one_line(slot), 40)))
        if nested and "{" in (spec or ""):
            raise ValueError("str.format nests slots only one deep")
        names += [match["variable"], *_variables_in(spec or "", line, nested=True)]
    return names


class _CaseFormatter(Formatter):
    """A formatter for a case's values, which are JSON or a spreadsheet's text, and not Python objects.

    `{order.id}` reads a key, parsing JSON text if needed, and `{price:.2f}` works on the text "3.5".
    """

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # `.key` reaches into a JSON object just as `[key]` does.
        match = _FORMAT_FIELD.fullmatch(field_name)
        assert match
        value = kwargs[match["variable"]]
        for attribute, key in _LOOKUP.findall(match["lookups"]):
            value = from_cell(value)[int(key) if key.isdecimal() else attribute or key]
        return value, match["variable"]

    def format_field(self, value: Any, format_spec: str) -> str:
        if any(int(width) > MAX_FILLED_CHARS for width in re.findall(r"\d+", format_spec)):
            raise ValueError(TOO_LONG)
        try:
            return format(value, format_spec)
        except ValueError:
            return format(as_number(value), format_spec)


def as_number(value: Any) -> Any:
    """Returns the number that a text spells, and any other value as it is."""
    if isinstance(value, str) and re.fullmatch(r" *[-+]?[0-9]{1,100}(\.[0-9]+)? *", value):
        return float(value) if "." in value else int(value)
    return value


# --- Detecting another syntax ---

_JINJA_TAG = r"\{%[-+]?\s*(?:if|for|set|raw|macro|with|filter|block|include|extends)\b.{0,200}?%\}|\{#.{1,200}?#\}"
_JINJA_EXPRESSION = r"\{\{(?:-\s|\s*[^\W\d][\w.]*\s*(?:[|\[(~+*]|if\b|or\b))[^{}]{0,200}\}\}"
_LATEX_COMMAND = r"\\[a-zA-Z]{2,}(?:\{[^{}]*\})+"
_FORMAT_SPEC = r"(?:![rsa])?(?::.?[<>^]?[\d,.]+[a-z%]?|:[a-z%])?"
# LaTeX is matched first, so that \boxed{answer} and \frac{a}{b} are passed over.
_FORMAT_SLOT = _LATEX_COMMAND + r"|(?<![{$])\{(?P<variable>[^\W\d]\w*)(?:\.\w+|\[\w+\])*" + _FORMAT_SPEC + r"\}"
_JSON_WITH_DOUBLED_BRACES = r'\{\{\s*"[^"\n]{1,200}"\s*:'


class Sign(NamedTuple):
    """Evidence of another syntax: the text `written` would reach the model unchanged, but is markup in `template`."""

    written: str
    template: Template


def signs_in(text: str, syntax: Syntax, is_field: Callable[[str], bool]) -> Iterator[Sign]:
    """Yields the pieces of a template that `syntax` leaves unfilled, but that look like another syntax's markup.

    A name in braces counts only if `is_field` accepts it, since prompts also use braces to describe an answer.

        >>> list(signs_in("Answer {question} as {label}", PLAIN, is_field=lambda name: name == "question"))
        [Sign(written='{question}', template='format')]
    """
    literal = syntax.literal(text)
    if syntax.name != "jinja":
        for written in re.findall(f"{_JINJA_TAG}|{_JINJA_EXPRESSION}", literal, re.DOTALL):
            yield Sign(written, "jinja")
    if syntax.name == "format":
        # To `str.format`, {{name}} is escaped braces, and not a slot.
        for match in PLACEHOLDER.finditer(text):
            if is_field(match[1]):
                yield Sign(match[0], "jinja")
    else:
        for match in re.finditer(_FORMAT_SLOT, literal):
            if match["variable"] and is_field(match["variable"]):
                yield Sign(match[0], "format")
    if syntax.name is None:
        # JSON with doubled braces, as in {{"key": 1}}, was escaped for `str.format`.
        for written in re.findall(_JSON_WITH_DOUBLED_BRACES, literal):
            yield Sign(written, "format")


# A slot in any common syntax, in one of the named groups. The first alternatives pass over what is not one: LaTeX,
# and a JSON object in doubled braces.
_FOREIGN_SLOT = re.compile(
    rf"{_LATEX_COMMAND}|\^\{{\w+\}}|\{{\{{\s*(?:\"[^\"]*\"|'[^']*'|\w+)\s*:"
    r"|\{\{#(?P<dify_path>[\w.-]{1,200})#\}\}|(?P<tag>\{\{[^{}]{1,500}\}\}|\{%.{1,500}?%\})"
    rf"|\$?\{{(?P<name>[^\W\d](?:[\w -]{{0,100}}\w)?)(?:\.\w+|\[[^\]\n]{{1,100}}\])*{_FORMAT_SPEC}\}}"
    r"|\$\{ *(?P<in_dollar_braces>\w+)[^{}\n]{0,100}\}|%\((?P<after_percent>\w+)\)[\d.]*[sdfr]"
    r"|[{｛][ \u3000]*(?P<in_loose_braces>[^\W\d](?:[\w .-]{0,100}\w)?)[ \u3000]*[}｝]"
    r"|(?<![\\$])\$(?P<after_dollar>[a-z][a-z\d_]++)(?![$A-Z])",
    re.DOTALL,
)
# A variable in a tag, in the group. A quoted text, an attribute and a filter are passed over.
_VARIABLE_IN_TAG = re.compile(r""""[^"]*"|'[^']*'|(?<=[\w\])])\.\w+|\|\s*\w+|([^\W\d]\w*)""")


class RawSlot(NamedTuple):
    """A slot for the field `name` that would reach the model as it is `written`. `template` would fill it, if any."""

    written: str
    line: int
    name: str
    template: Template | None


def raw_slots(text: str, syntax: Syntax, is_field: Callable[[str], bool]) -> Iterator[RawSlot]:
    """Yields the slots of other syntaxes that name a field, and that `syntax` would leave unfilled.

    >>> list(raw_slots('Use ${context}, and reply as {"label": {label}}', PLAIN, lambda name: name == "context"))
    [RawSlot(written='${context}', line=1, name='context', template=None)]
    """
    # Whoever writes both {name} and {{name}} for `str.format` means the second as an escape.
    escaped = syntax.names(text) if syntax.name == "format" else {}
    for first_line, stretch in syntax.unescaped(text):
        for match in _FOREIGN_SLOT.finditer(stretch):
            if not match.lastgroup:
                continue
            names = _VARIABLE_IN_TAG.findall(match[0]) if match["tag"] else match[match.lastgroup].split(".")
            name = next((name for name in names if name and name not in escaped and is_field(name)), None)
            if name:
                line = first_line + stretch.count("\n", 0, match.start())
                template: Template | None = "format" if match["name"] and match[0].startswith("{") else None
                yield RawSlot(match[0], line, name, "jinja" if match["tag"] else template)
