"""Jinja prompt templates (`template: jinja`). `JinjaSyntax` fills a prompt in with the fields of a test case.

Two things are added to plain Jinja, each in a section below:

- Limits. Templates run in Jinja's sandbox, with caps on the number of steps and the size of the result.
- Type conversion. A spreadsheet gives every field as text, so a field is converted according to how the template uses
  it. `age > 18` makes `age` a number, and `for item in items` parses `items` as a list.

For example:

    >>> case = Case("1", "Hello", fields={"age": "20"})
    >>> JinjaSyntax().fill("{% if age > 18 %}Adult{% else %}Child{% endif %}: {{ input }}", case)
    'Adult: Hello'
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from traceback import extract_tb
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, Undefined, meta, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from promptvet.config.templates import MAX_FILLED_CHARS, TOO_LONG, Syntax, TemplateFault, as_number
from promptvet.errors import at
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import from_cell, quote

# What Jinja would change in plain text: its delimiters, a carriage return (which becomes a newline), and one newline
# at the very end (which it drops). After those come the starts of what would be refused as another syntax's slot.
_NEEDS_ESCAPE = re.compile(r"\{[{%#]|\{(?=\r|\n\Z)|\r|\n\Z|\{(?=[ \u3000]*[^\W\d])|｛|\$(?=[a-z{])|%(?=\()")

_Conversion = Callable[[Any], Any]


class JinjaSyntax(Syntax):
    """`template: jinja`: Jinja with its default settings. A template cannot load other files."""

    name = "jinja"
    description = "a Jinja template: each {{ expression }} and {% tag %} is filled in later"

    def names(self, text: str) -> dict[str, int]:
        return dict(_compile(text).names)

    def slots(self, text: str) -> dict[str, str]:
        """Returns each slot as written, under a key that ignores spacing and quote style.

        An escape such as `{{ '{{' }}` is fixed text, and not a slot.
        """
        _compile(text)  # Raises if it does not parse.
        slots = {}
        tokens: list[tuple[str, str]] = []
        for _, token_type, token_text in _SANDBOX.lex(text):
            if token_type in ("variable_begin", "block_begin"):
                tokens = []
            tokens.append((token_type, token_text))
            if token_type in ("variable_end", "block_end"):
                inner = [(kind, value) for kind, value in tokens[1:-1] if kind != "whitespace"]
                is_escape = [kind for kind, _ in inner] == ["string"]
                if not is_escape:
                    key = " ".join([token_type, *(value.replace('"', "'") for _, value in inner)])
                    slots[key] = "".join(value for _, value in tokens).strip()
        return slots

    def fill(self, text: str, case: Case) -> str:
        compiled = _compile(text)
        # A template may change a list that it is given.
        values = deepcopy(self._values(compiled.names, case))
        for name, convert in compiled.conversions:
            if name in values:
                values[name] = convert(values[name])
        missing_names = compiled.names.keys() - values.keys()
        # Otherwise Jinja's own function would stand in for a missing field called `range`.
        values |= {name: _MissingField(name=name) for name in missing_names}
        try:
            return _render(compiled.template, values)
        except Exception as error:
            raise _as_fault(error, missing_names) from None

    def escape(self, text: str) -> str:
        """Escapes text so that Jinja renders it unchanged. For example, `{%` becomes `{{ '{%' }}`."""
        return _NEEDS_ESCAPE.sub(lambda match: "{{ " + repr(match[0]) + " }}", text)

    def literal(self, text: str) -> str:
        """Returns the fixed text of every branch, with a space in place of each expression."""
        return _compile(text).literal

    def unescaped(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields the text outside tags, expressions, comments and `{% raw %}` blocks."""
        previous_type = None
        for line, token_type, token_text in _SANDBOX.lex(text):
            if token_type == "data" and previous_type != "raw_begin":
                yield line, token_text
            previous_type = token_type


# --- Rendering within limits ---

# The most loop steps and calls in filling one template.
MAX_STEPS = 1_000_000
# The largest result of `**`, in bits.
MAX_POWER_BITS = 10_000

_steps_taken: ContextVar[int] = ContextVar("steps_taken", default=0)


def _render(template: Template, values: dict[str, Any]) -> str:
    _steps_taken.set(0)
    pieces = []
    size = 0
    for piece in template.generate(values):
        size += len(piece)
        if size > MAX_FILLED_CHARS:
            raise ValueError(TOO_LONG)
        pieces.append(piece)
    return "".join(pieces)


def _as_fault(error: Exception, missing_names: set[str]) -> TemplateFault:
    """Converts an error in rendering to a TemplateFault, with the template's line and any field that was missing."""
    line = 1
    for frame in extract_tb(error.__traceback__):
        if frame.filename == "<template>":
            line = frame.lineno or 1
    # Jinja's error has no attribute for the variable's name.
    missing = next((name for name in missing_names if str(error) == f"{name!r} is undefined"), None)
    kind = type(error).__name__
    return TemplateFault(line, at(kind, str(error)) if str(error) else kind, missing)


class _MissingField(StrictUndefined):
    """A field that a case lacks. `{% if field %}` works, but printing it raises: a blank would hide a misspelt name."""

    __slots__ = ()
    __bool__ = Undefined.__bool__  # type: ignore[assignment]
    __eq__ = Undefined.__eq__  # type: ignore[assignment]
    __ne__ = Undefined.__ne__  # type: ignore[assignment]
    __hash__ = Undefined.__hash__  # type: ignore[assignment]


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, which also counts calls and refuses huge powers and repetitions."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and left.bit_length() * right > MAX_POWER_BITS:
            raise OverflowError(Notice("template.large_power"))
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > MAX_FILLED_CHARS:
                raise ValueError(TOO_LONG)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_step()
        return super().call(context, function, *args, **kwargs)


def _count_step() -> None:
    steps = _steps_taken.get() + 1
    _steps_taken.set(steps)
    if steps > MAX_STEPS:
        raise ValueError(Notice("template.too_many_steps", limit=MAX_STEPS))


# Without `pass_context`, Jinja could run this filter while it compiles, when no steps are counted.
@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in _as_collection(items):
        _count_step()
        yield item


def _as_collection(value: Any) -> Any:
    """Parses a list or an object. Raises ValueError for text that only looks like one, or a loop would spell it out."""
    value = from_cell(value)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "(")):
        raise ValueError(Notice("template.not_a_list", value=quote(value, 40)))
    return value


def _printable(value: Any) -> Any:
    """Refuses to print a function. To Jinja, `order.items` is the method of a dictionary, even if it has that key."""
    if callable(value) and not isinstance(value, Undefined):
        name = getattr(value, "__name__", "it")
        raise TypeError(Notice("template.is_function", name=name))
    return value


_SANDBOX = _Sandbox(undefined=_MissingField, finalize=_printable)
_SANDBOX.filters["_counted"] = _counted
_SANDBOX.filters["_as_collection"] = _as_collection


# --- Compiling ---


@dataclass(frozen=True)
class _CompiledTemplate:
    """A template that is ready to render, with its variables, their type conversions and its fixed text."""

    template: Template
    names: dict[str, int]
    conversions: list[tuple[str, _Conversion]]
    literal: str


@lru_cache(maxsize=256)
def _compile(text: str) -> _CompiledTemplate:
    """Compiles and analyses a template. Raises TemplateFault if it does not parse, or loads another file."""
    try:
        tree = _SANDBOX.parse(text)
        if loader := next(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)), None):
            raise TemplateFault(loader.lineno, Notice("template.loads_file"))
        literal = _literal_text(tree)
        conversions = list(_conversions(tree))
        # This comes after the others, since Jinja folds the tree's constants while it looks for variables.
        names = _variables(tree)
        return _CompiledTemplate(_with_counted_loops(text), names, conversions, literal)
    except TemplateSyntaxError as error:
        raise TemplateFault(error.lineno, str(error.message).rstrip(".")) from None
    except (RecursionError, SyntaxError):
        raise TemplateFault(1, Notice("template.too_deep")) from None


def _with_counted_loops(text: str) -> Template:
    """Compiles a template with each `for x in items` changed to `for x in items | _counted`, to count its steps.

    What a filter such as `join` loops over goes through `_as_collection`, as a loop's items do.
    """
    tree = _SANDBOX.parse(text)
    for call in list(tree.find_all(nodes.Filter)):
        if call.node and call.name in _LOOPING_FILTERS:
            call.node = _filtered(call.node, "_as_collection")
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = _filtered(loop.iter, "_counted")
    return _SANDBOX.from_string(tree)


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno, environment=_SANDBOX)


def _literal_text(tree: nodes.Template) -> str:
    pieces = []
    for output in tree.find_all(nodes.Output):
        for node in output.nodes:
            if isinstance(node, nodes.TemplateData):
                pieces.append(node.data)
            elif isinstance(node, nodes.Const):
                pieces.append(str(node.value))
            else:
                pieces.append(" ")
    return "".join(pieces)


def _variables(tree: nodes.Template) -> dict[str, int]:
    """Returns the variables that a template needs from the case, each with its first line."""
    # A field may share its name with one of Jinja's functions, such as `namespace`, if the template never calls that.
    called = {call.node.name for call in tree.find_all(nodes.Call) if isinstance(call.node, nodes.Name)}
    assigned = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    undeclared = meta.find_undeclared_variables(tree) | (_SANDBOX.globals.keys() - called - assigned)
    first_lines: dict[str, int] = {}
    for node in tree.find_all(nodes.Name):
        if node.name in undeclared:
            first_lines.setdefault(node.name, node.lineno)
    return first_lines


# --- Converting text fields by their use ---

_LOOPING_FILTERS = (
    *("join", "map", "select", "reject", "selectattr", "rejectattr", "sort", "dictsort", "items", "unique", "groupby"),
    *("list", "sum", "min", "max", "batch", "slice"),
)
# The filters that imply a list. Those added here also work on text, so `_as_collection` does not guard them.
_LIST_FILTERS = (*_LOOPING_FILTERS, "length", "count", "first", "last", "reverse")
# `name.upper` shows that `name` is text. These are methods of `str` too, but `book.title` more likely reads a key.
_LIKELY_KEYS = ("title", "count", "index")


def _conversions(tree: nodes.Template) -> Iterator[tuple[str, _Conversion]]:
    """Yields each variable that is used as a collection, a number or a boolean, with the function that converts it.

    Left as text, such a field would silently give a wrong result: the text "false" is true in an `if`.
    """
    assigned = {
        node.target.name: node.node for node in tree.find_all(nodes.Assign) if isinstance(node.target, nodes.Name)
    }
    for node in tree.find_all(nodes.Node):
        typed = _typed_operands(node)
        if typed is None:
            continue
        operands, convert = typed
        for operand in operands:
            for name in _sources(operand, convert, dict(assigned)):
                yield name, convert


def _sources(operand: Any, convert: _Conversion, assigned: dict[str, Any]) -> Iterator[str]:
    """Yields the variables whose type an operand has: `tags` for `tags[:3]`, or for `x` after `set x = tags`."""
    while operand:
        if isinstance(operand, nodes.Name):
            yield operand.name
            operand = assigned.pop(operand.name, None)
        else:
            operand = operand.node if convert is from_cell and _keeps_type(operand) else None


def _keeps_type(node: nodes.Node) -> bool:
    is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    return is_slice or (isinstance(node, nodes.Filter) and node.name in ("default", "d"))


def _typed_operands(node: nodes.Node) -> tuple[list[Any], _Conversion] | None:
    """Returns the operands whose type a node implies, and the conversion to that type. None if it implies none.

    The conversion `from_cell` parses a cell's text into a list or an object.
    """
    match node:
        case nodes.For():
            return [node.iter], from_cell
        case nodes.Getattr() if not hasattr("", node.attr) or node.attr in _LIKELY_KEYS:
            return [node.node], from_cell
        case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
            return [node.node], from_cell
        case nodes.Filter() if node.name in _LIST_FILTERS:
            return [node.node], from_cell
        case nodes.Filter() if node.name in ("round", "abs"):
            return [node.node], as_number
        case nodes.If() | nodes.CondExpr():
            return [node.test], _as_boolean
        case nodes.Not() | nodes.And() | nodes.Or():
            return list(node.iter_child_nodes()), _as_boolean
        case nodes.Operand() if node.op in ("in", "notin"):
            return [node.expr], _as_list
        case nodes.Compare():
            return _typed_by_constant([node.expr, *(operand.expr for operand in node.ops)])
        case nodes.Add() | nodes.Sub() | nodes.Mul() | nodes.Div() | nodes.FloorDiv() | nodes.Mod():
            return _typed_by_constant([node.left, node.right])
    return None


def _typed_by_constant(operands: list[Any]) -> tuple[list[Any], _Conversion] | None:
    """Gives the operands the type of a boolean or numeric constant among them, as in `age > 18`."""
    constant_types = {type(operand.value) for operand in operands if isinstance(operand, nodes.Const)}
    if bool in constant_types:
        return operands, _as_boolean
    if constant_types & {int, float}:
        return operands, as_number
    return None


def _as_list(value: Any) -> Any:
    """Parses only a list. `"word" in text` searches any other text, even an object's."""
    parsed = from_cell(value)
    return parsed if isinstance(parsed, list) else value


def _as_boolean(value: Any) -> Any:
    """Reads only "true", "false" and an empty list or object. Other words, such as "no", may be a real answer."""
    if not isinstance(value, str):
        return value
    return {"true": True, "false": False, "[]": [], "{}": {}}.get(value.strip().lower(), value)
