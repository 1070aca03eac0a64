"""The Jinja template syntax, run in Jinja's sandbox with limits on time and size."""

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
from promptvet_metrics import Case
from promptvet_metrics.records import from_cell

# The most loop steps and calls in filling one template.
MAX_STEPS = 1_000_000
MAX_POWER_BITS = 10_000

# Besides reading its own delimiters, Jinja drops one newline at the very end, and turns a carriage return into one.
_NEEDS_ESCAPE = re.compile(r"\{[{%#]|\{(?=\r|\n\Z)|\r|\n\Z")
_LIST_FILTERS = ("join", "map", "select", "reject", "selectattr", "rejectattr", "sort", "dictsort", "items", "unique")
# Methods of `str` that are more likely to be the keys of an object.
_LIKELY_KEYS = ("title", "count", "index")

_steps_taken: ContextVar[int] = ContextVar("steps_taken", default=0)

_Conversion = Callable[[Any], Any]


class JinjaSyntax(Syntax):
    """`template: jinja`: Jinja with its default settings. A template cannot load other files."""

    name = "jinja"
    description = "a Jinja template: each {{ expression }} and {% tag %} is filled in later"

    def names(self, text: str) -> dict[str, int]:
        """Returns the variables that the template reads and does not set itself, each with its first line."""
        return dict(_compile(text).names)

    def slots(self, text: str) -> dict[str, str]:
        """Returns every tag and expression but an escape such as `{{ '{{' }}`. Keys ignore spacing and quote style."""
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
        """Returns the template rendered for a case. Raises TemplateFault if that fails or passes a limit."""
        compiled = _compile(text)
        # A template may change a list that it is given.
        values = deepcopy(self._values(compiled.names, case))
        for name, convert in compiled.conversions:
            if name in values:
                values[name] = convert(values[name])
        try:
            return _render(compiled.template, values)
        except Exception as error:
            raise _as_fault(error, missing_names=compiled.names.keys() - values.keys()) from None

    def escape(self, text: str) -> str:
        """Returns the text with all that Jinja would change written as string expressions."""
        return _NEEDS_ESCAPE.sub(lambda match: "{{ " + repr(match[0]) + " }}", text)

    def literal(self, text: str) -> str:
        """Returns the fixed text of every branch, with a space in place of each expression."""
        return _compile(text).literal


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
    line = 1
    for frame in extract_tb(error.__traceback__):
        if frame.filename == "<template>":
            line = frame.lineno or 1
    # Jinja's error has no attribute for the variable's name.
    missing = next((name for name in missing_names if str(error) == f"{name!r} is undefined"), None)
    return TemplateFault(line, f"{type(error).__name__}: {error}".removesuffix(": "), missing)


class _MissingField(StrictUndefined):
    """A field that a case lacks. It may be tested, but not shown: a silent blank would hide a misspelt name."""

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
            raise OverflowError("a power is too large")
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
        raise ValueError(f"it takes over {MAX_STEPS:,} loop steps and calls. Simplify it")


# Without `pass_context`, Jinja could run this filter while it compiles, when no steps are counted.
@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _count_step()
        yield item


_SANDBOX = _Sandbox(undefined=_MissingField)
_SANDBOX.filters["_counted"] = _counted


@dataclass(frozen=True)
class _CompiledTemplate:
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
            raise TemplateFault(loader.lineno, "a prompt cannot load another file. Put that file's text here")
        literal = _literal_text(tree)
        conversions = list(_conversions(tree))
        # This comes after the others, since Jinja folds the tree's constants while it looks for variables.
        names = _variables(tree)
        return _CompiledTemplate(_with_counted_loops(text), names, conversions, literal)
    except TemplateSyntaxError as error:
        raise TemplateFault(error.lineno, str(error.message).rstrip(".")) from None
    except (RecursionError, SyntaxError):
        raise TemplateFault(1, "it is nested too deeply for Jinja. Flatten it") from None


def _with_counted_loops(text: str) -> Template:
    tree = _SANDBOX.parse(text)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None, lineno=loop.lineno, environment=_SANDBOX)
    return _SANDBOX.from_string(tree)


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


def _conversions(tree: nodes.Template) -> Iterator[tuple[str, _Conversion]]:
    """Yields each variable that is used as a collection, a number or a boolean, with the function that makes it one.

    A spreadsheet gives every field as text, which would silently give another result.
    """
    for node in tree.find_all(nodes.Node):
        operands, convert = _typed_operands(node)
        for operand in operands:
            if isinstance(operand, nodes.Name):
                yield operand.name, convert


def _typed_operands(node: nodes.Node) -> tuple[list[Any], _Conversion]:
    """Returns the operands that a node needs to be of some type, and the conversion to that type."""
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
        case nodes.Compare():
            return _typed_by_constant([node.expr, *(operand.expr for operand in node.ops)])
        case nodes.Add() | nodes.Sub() | nodes.Mul() | nodes.Div() | nodes.FloorDiv() | nodes.Mod():
            return _typed_by_constant([node.left, node.right])
    return [], from_cell


def _typed_by_constant(operands: list[Any]) -> tuple[list[Any], _Conversion]:
    """Gives the operands the type of a boolean or numeric constant among them, as in `age > 18`."""
    constant_types = {type(operand.value) for operand in operands if isinstance(operand, nodes.Const)}
    if bool in constant_types:
        return operands, _as_boolean
    if constant_types & {int, float}:
        return operands, as_number
    return [], from_cell


def _as_boolean(value: Any) -> Any:
    """Reads only "true" and "false" as booleans. Other words, such as "no", may be a real answer."""
    if not isinstance(value, str):
        return value
    return {"true": True, "false": False}.get(value.strip().lower(), value)
