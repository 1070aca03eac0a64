"""Finds the strings of a Python file by name, and spells new texts for them. The code is parsed, and never run.

libcst does the parsing, since an agent may be written for a later Python than the one that promptvet runs on.
"""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import libcst as cst
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from promptvet.config.literals.found import UNPRINTABLE, WRAP_CHARS, Found, Literal, Refusal
from promptvet.errors import InputError
from promptvet.notices import Notice

FIELD_FUNCTIONS = ("Field", "InputField", "OutputField")
_DESCRIPTION_KEYWORDS = ("desc", "description")
_QUOTES = ('"', "'", '"""', "'''")
# libcst nests each piece of a string in the one before, so it cannot read very many.
_MAX_PIECES = 150
_LINE_END = re.compile(r"\r\n?|\n")

_NO_DESCRIPTION = Notice("literal.no_description")

_String = cst.SimpleString | cst.FormattedString
_Scope = cst.Module | cst.ClassDef | cst.FunctionDef


def parse_python(code: str, path: Path) -> cst.Module:
    """Returns a file's syntax tree. Raises InputError if it is not valid Python."""
    try:
        return cst.parse_module(code)
    except (cst.ParserSyntaxError, cst.CSTValidationError, cst.CSTLogicError, SyntaxError):
        pass
    # Python's own parser is better at saying where and why.
    place = str(path)
    cause: str = Notice("literal.cannot_parse")
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(code)
    except SyntaxError as error:
        place, cause = f"{path}:{error.lineno or 1}", error.msg
    except ValueError as error:
        cause = str(error)
    raise InputError(Notice("literal.not_python", place=place, cause=cause))


def find_in_python(code: str, path: Path) -> Found:
    """Returns what each name is set to. Raises InputError if the file is not valid Python."""
    try:
        return _Finder(parse_python(code, path), code).found
    except RecursionError:
        raise InputError(Notice("literal.too_many_pieces", path=path)) from None


def last_name(node: cst.CSTNode | None) -> str:
    """Returns the last part of a dotted name, or of what is called: "Field" for `pydantic.Field(...)`."""
    return ((get_full_name_for_node(node) if node else None) or "").rpartition(".")[2]


def statements_in(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yields a scope's statements, also those under `if`, `try` and the like, but not those of an inner scope."""
    for child in node.children:
        if isinstance(child, cst.BaseSmallStatement | cst.ClassDef | cst.FunctionDef):
            yield child
        elif not isinstance(child, cst.BaseExpression | cst.EmptyLine | cst.TrailingWhitespace | cst.Decorator):
            if isinstance(child, cst.For | cst.WithItem):
                yield child
            yield from statements_in(child)


# --- Finding ---


class _Finder:
    """Walks a module's scopes, and keeps in `found` each value that a name is given."""

    def __init__(self, module: cst.Module, code: str) -> None:
        self.module = module
        self.code = code
        self.positions = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        self.line_starts = [0, *(line_end.end() for line_end in _LINE_END.finditer(code))]
        self.found: Found = {}
        self.keywords: list[tuple[str, str]] = []
        self.bare_fields: Found = {}
        self._scope(module, "")
        for name, keyword in self.keywords:
            # If the name is set again, the call that had this keyword may not be the one in use.
            if len(self.found[name]) > 1:
                self.found[f"{name}.{keyword}"] = self.found[name]
        self.found |= {key: values for key, values in self.bare_fields.items() if key not in self.found}

    def _add(self, key: str, value: Literal | Refusal) -> None:
        self.found.setdefault(key, []).append(value)

    def _refusal(self, node: cst.CSTNode, why: str) -> Refusal:
        return Refusal(self.positions[node].start.line, why)

    def _scope(self, scope: _Scope, prefix: str) -> None:
        body = scope if isinstance(scope, cst.Module) else scope.body
        statements = list(statements_in(body))
        self._add(f"{prefix}__doc__", self._docstring(scope))
        global_names = {item.name.value for node in statements if isinstance(node, cst.Global) for item in node.names}
        for statement in statements:
            if isinstance(statement, cst.ClassDef | cst.FunctionDef):
                self._definition(statement, prefix)
                continue
            for target in _targets(statement):
                name = get_full_name_for_node(target) or ""
                key = name if name in global_names else prefix + name
                self._assignment(statement, target, key, in_class=isinstance(scope, cst.ClassDef))

    def _definition(self, node: cst.ClassDef | cst.FunctionDef, prefix: str) -> None:
        if any(last_name(decorator) in ("overload", "setter", "deleter") for decorator in node.decorators):
            return
        key = prefix + node.name.value
        why = Notice("literal.is_class" if isinstance(node, cst.ClassDef) else "literal.is_function", key=key)
        self._add(key, self._refusal(node, why))
        self._scope(node, f"{key}.")

    def _docstring(self, scope: _Scope) -> Literal | Refusal:
        first: cst.CSTNode | None = next(iter(scope.body if isinstance(scope, cst.Module) else scope.body.body), None)
        if isinstance(first, cst.SimpleStatementLine):
            first = first.body[0]
        if isinstance(first, cst.Expr):
            pieces = _pieces(first.value)
            if pieces and all(isinstance(piece, cst.SimpleString) for piece in pieces):
                return self._value(first.value)
        return self._refusal(scope, Notice("literal.no_docstring"))

    def _assignment(self, statement: cst.CSTNode, target: cst.CSTNode, key: str, in_class: bool) -> None:
        if isinstance(statement, cst.Import | cst.ImportFrom):
            self._add(key, self._refusal(statement, Notice("literal.imported")))
            return
        is_unpacked = isinstance(statement, cst.Assign) and all(target is not one.target for one in statement.targets)
        if is_unpacked or not isinstance(statement, cst.Assign | cst.AnnAssign):
            self._add(key, self._refusal(target, Notice("literal.computed")))
            return
        value = statement.value
        calls = [call for call in (value, *_annotated(statement)) if isinstance(call, cst.Call)]
        fields = [call for call in calls if last_name(call) in FIELD_FUNCTIONS]
        descriptions = [
            arg.value for call in fields for arg in call.args if last_name(arg.keyword) in _DESCRIPTION_KEYWORDS
        ]
        if descriptions:
            found = self._value(descriptions[0])
            self._add(key, found._replace(is_description=True) if isinstance(found, Literal) else found)
        elif value is None:
            if in_class:
                self.bare_fields[key] = [self._refusal(statement, _NO_DESCRIPTION)]
        elif value in fields:
            self._add(key, self._refusal(statement, _NO_DESCRIPTION))
        else:
            self._add(key, self._value(value))
        for arg in value.args if isinstance(value, cst.Call) else ():
            if arg.keyword and arg.value not in descriptions:
                self._add(f"{key}.{arg.keyword.value}", self._value(arg.value))
                self.keywords.append((key, arg.keyword.value))

    def _value(self, value: cst.BaseExpression) -> Literal | Refusal:
        node = _unwrapped(value)
        pieces = _pieces(node)
        if not pieces:
            return self._refusal(value, _why_no_literal(node))
        if "b" in pieces[0].prefix:
            return self._refusal(value, Notice("literal.bytes"))
        try:
            parts = [part for piece in pieces for part in self._parts(piece)]
        except (SyntaxError, ValueError):
            return self._refusal(value, Notice("literal.bad_escape"))
        text = "".join(part for part, _ in parts)
        in_order = [part for part, is_expression in parts if is_expression]
        expressions = tuple(dict.fromkeys(in_order))
        if _split(text, expressions)[1::2] != in_order:
            return self._refusal(value, Notice("literal.ambiguous_braces"))
        start, end = self._span(pieces[0], pieces[-1])
        # libcst drops a few rare kinds of space, and then its positions on that line are wrong.
        written = self.code[start:end]
        if not (written.lower().startswith(pieces[0].prefix + pieces[0].quote) and written.endswith(pieces[-1].quote)):
            return self._refusal(value, Notice("literal.not_located"))
        line = self.positions[pieces[0]].start.line
        spellings = partial(_spellings, self._style(pieces, expressions))
        parentheses = self._span(node.lpar[0], node.rpar[-1]) if node.lpar else None
        return Literal(text, line, start, end, spellings, expressions, parentheses=parentheses)

    def _span(self, first: cst.CSTNode, last: cst.CSTNode) -> tuple[int, int]:
        start, end = self.positions[first].start, self.positions[last].end
        return self.line_starts[start.line - 1] + start.column, self.line_starts[end.line - 1] + end.column

    def _parts(self, piece: _String) -> Iterator[tuple[str, bool]]:
        """Yields each stretch of a string's text, and whether it is an expression."""
        if isinstance(piece, cst.SimpleString):
            yield _evaluate(piece.value), False
            return
        for part in piece.parts:
            if isinstance(part, cst.FormattedStringText):
                inside = part.value.replace("{{", "{").replace("}}", "}")
                # The full stop keeps a last quote or backslash away from the closing quote.
                yield _evaluate(f"{piece.prefix.replace('f', '')}{piece.quote}{inside}.{piece.quote}")[:-1], False
            else:
                yield _LINE_END.sub("\n", self.module.code_for_node(part)), True

    def _style(self, pieces: Sequence[_String], expressions: tuple[str, ...]) -> "_Style":
        spans = [self._span(piece, piece) for piece in pieces]
        start = spans[0][0]
        prefix, quote = self.code[start : start + len(pieces[0].prefix)], pieces[0].quote
        continued = self.code.startswith(("\\\n", "\\\r"), start + len(prefix + quote)) and "r" not in prefix.lower()
        gaps = "".join(self.code[end:start] for (_, end), (start, _) in pairwise(spans))
        comments = re.findall(r"#[^\r\n]*", gaps)
        margin = None
        if comments or re.search(r"(?<![\\\r])[\r\n]", gaps):
            last_line = self.code[self.line_starts[self.positions[pieces[-1]].start.line - 1] : spans[-1][0]]
            margin = last_line.removesuffix(last_line.lstrip())
        if len(pieces) > 1:
            prefix = re.sub("[fF]", "", prefix)
        return _Style(prefix, quote, continued, expressions, margin, comments)


def _targets(node: cst.CSTNode | None) -> Iterator[cst.CSTNode]:
    """Yields the names that a statement sets."""
    match node:
        case cst.Name() | cst.Attribute():
            yield node
        case cst.Assign(targets=children) | cst.Tuple(elements=children) | cst.List(elements=children):
            for child in children:
                yield from _targets(child)
        case cst.AssignTarget() | cst.AnnAssign() | cst.AugAssign() | cst.For():
            yield from _targets(node.target)
        case cst.Element() | cst.StarredElement():
            yield from _targets(node.value)
        case cst.WithItem(asname=cst.AsName(name=name)):
            yield from _targets(name)
        case cst.ImportFrom(names=[*aliases]):
            yield from (alias.asname.name if alias.asname else alias.name for alias in aliases)


def _annotated(statement: cst.CSTNode) -> list[cst.BaseExpression]:
    """Returns what follows the type in `name: Annotated[type, ...]`, the last first, as it overrides the others."""
    annotation = statement.annotation.annotation if isinstance(statement, cst.AnnAssign) else None
    if not isinstance(annotation, cst.Subscript) or last_name(annotation.value) != "Annotated":
        return []
    return [item.slice.value for item in annotation.slice[:0:-1] if isinstance(item.slice, cst.Index)]


def _unwrapped(node: cst.BaseExpression) -> cst.BaseExpression:
    """Returns what is inside any `dedent(...)`, `cleandoc(...)` and `.strip()`."""
    match node:
        case cst.Call(func=cst.Attribute(value=inner, attr=cst.Name("strip" | "lstrip" | "rstrip"))):
            return _unwrapped(inner)
        case cst.Call(args=[cst.Arg(value=inner, star="")]) if last_name(node) in ("dedent", "cleandoc"):
            return _unwrapped(inner)
    return node


def _pieces(node: cst.BaseExpression) -> list[_String]:
    """Returns the quoted pieces of a string literal, or none for any other expression."""
    pieces: list[cst.BaseExpression] = []
    while isinstance(node, cst.ConcatenatedString):
        pieces.append(node.left)
        node = node.right
    return [piece for piece in (*pieces, node) if isinstance(piece, _String)]


def _why_no_literal(node: cst.BaseExpression) -> str:
    match node:
        case cst.Name(name) | cst.Attribute(attr=cst.Name(name)) if name not in ("None", "True", "False"):
            return Notice("literal.other_name", name=name)
        case cst.BinaryOperation():
            return Notice("literal.operator")
        case cst.Call() if last_name(node) == "format":
            return Notice("literal.formatted")
        case cst.Call():
            return Notice("literal.call")
    return Notice("literal.not_literal")


def _evaluate(literal: str) -> str:
    # An unknown escape, such as \d, stands for itself, with a warning.
    with warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(literal))


def _split(text: str, expressions: Sequence[str]) -> list[str]:
    """Returns the text cut at its expressions, which are at the odd indexes."""
    if not expressions:
        return [text]
    return re.split(f"({'|'.join(map(re.escape, expressions))})", text)


# --- Spelling ---


@dataclass(frozen=True)
class _Style:
    """How a literal is written.

    Attributes:
        continued: It opens with a backslash and a line break.
        margin: The indentation of its pieces, if it has one on each line, within brackets.
        comments: Those between its pieces.
    """

    prefix: str
    quote: str
    continued: bool
    expressions: tuple[str, ...]
    margin: str | None
    comments: list[str]


def _spellings(style: _Style, text: str) -> Iterator[str]:
    parts = _split(text, style.expressions)
    # Before Python 3.12, an expression cannot have its string's own quote, or a line break outside triple quotes.
    used = "".join(parts[1::2])
    quotes = [quote for quote in _QUOTES if quote not in used and (len(quote) == 3 or "\n" not in used)]
    lines = [parts] if style.margin is None else _lines(parts)
    in_one_piece = style.margin is None or len(lines) > _MAX_PIECES
    triple = in_one_piece and (len(style.quote) == 3 or "\n" in text.rstrip("\n"))
    quotes.sort(key=lambda quote: ((len(quote) == 3) != triple, quote in text, quote[0] != style.quote[0]))
    for quote in quotes[:1]:
        for prefix in dict.fromkeys([style.prefix, re.sub("[rR]", "", style.prefix)]):
            if "r" in prefix.lower() and not _can_be_raw(text, quote):
                continue
            pieces = [_quoted(line, prefix, quote, style.continued) for line in ([parts] if in_one_piece else lines)]
            if style.comments:
                pieces = [f"{pieces[0]}  {style.comments[0]}", *style.comments[1:], *(pieces[1:] or [quote * 2])]
            yield f"\n{style.margin}".join(pieces)


def _can_be_raw(text: str, quote: str) -> bool:
    if UNPRINTABLE.search(text) or quote in text or text.endswith((quote[0], "\\")):
        return False
    return len(quote) == 3 or "\n" not in text


def _lines(parts: list[str]) -> list[list[str]]:
    """Returns the parts in lines, which end at the text's own line breaks, or after a word once they are full."""
    lines = [[""]]
    for index, part in enumerate(parts):
        for word in [part] if index % 2 else re.findall(r"[^ \n。，；]*[ 。，；]*\n*", part):
            so_far = "".join(lines[-1])
            if word and so_far and (so_far.endswith("\n") or _width(so_far + word) > WRAP_CHARS):
                lines.append([""])
            if index % 2:
                lines[-1] += [word, ""]
            else:
                lines[-1][-1] += word
    return lines


def _width(text: str) -> int:
    """Returns about how many columns a text takes. A Chinese character has three bytes, and takes two."""
    return (len(text) + len(text.encode(errors="replace"))) // 2


def _quoted(parts: list[str], prefix: str, quote: str, continued: bool = False) -> str:
    """Returns one literal, in which only the parts at odd indexes are expressions."""
    if len(parts) > 1 and "f" not in prefix.lower():
        prefix += "f"
    inside = ""
    for index, part in enumerate(parts):
        if index % 2 == 0 and "r" not in prefix.lower():
            part = _escaped(part, quote)
        if index % 2 == 0 and "f" in prefix.lower():
            part = part.replace("{", "{{").replace("}", "}}")
        inside += part
    opening = "\\\n" if continued and len(quote) == 3 else ""
    return f"{prefix}{quote}{opening}{inside}{quote}"


def _escaped(text: str, quote: str) -> str:
    mark = quote[0]
    text = UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\\", "\\\\"))
    if len(quote) == 3:
        return re.sub(rf"{mark}(?={mark}{mark}|\Z)", rf"\\{mark}", text)
    return text.replace(mark, f"\\{mark}").replace("\n", "\\n").replace("\t", "\\t")
