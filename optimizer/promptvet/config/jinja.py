"""`template: jinja`: Jinja's sandbox, with limits on time and size."""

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

from promptvet.config.files import MOST_FILLED_CHARS, MOST_TEMPLATE_STEPS
from promptvet.config.templates import TOO_LONG, Syntax, TemplateFault, as_number, as_truth
from promptvet_metrics import Case
from promptvet_metrics.values import from_cell

MOST_POWER_BITS = 10_000

_steps: ContextVar[int] = ContextVar("steps", default=0)


class _Missing(StrictUndefined):
    """A field that a case lacks may be tested, but not shown: a silent blank would hide a misspelt name."""

    __slots__ = ()
    __bool__ = Undefined.__bool__  # type: ignore[assignment]
    __eq__ = Undefined.__eq__  # type: ignore[assignment]
    __ne__ = Undefined.__ne__  # type: ignore[assignment]
    __hash__ = Undefined.__hash__  # type: ignore[assignment]


class _Sandbox(SandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and isinstance(left, int) and left.bit_length() * right > MOST_POWER_BITS:
            raise OverflowError("a power is too large")
        for items, times in ((left, right), (right, left)):
            if isinstance(items, Sized) and isinstance(times, int) and len(items) * times > MOST_FILLED_CHARS:
                raise ValueError(TOO_LONG)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _step()
        return super().call(context, function, *args, **kwargs)


def _step() -> None:
    _steps.set(steps := _steps.get() + 1)
    if steps > MOST_TEMPLATE_STEPS:
        raise ValueError(f"it takes over {MOST_TEMPLATE_STEPS:,} loop steps and calls. Simplify it")


# Jinja works out a filter that needs no context while it compiles, where no steps are counted.
@pass_context
def _counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


SANDBOX = _Sandbox(undefined=_Missing)
SANDBOX.filters["_counted"] = _counted


def compile_counted(text: str) -> Template:
    tree = SANDBOX.parse(text)
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = nodes.Filter(loop.iter, "_counted", [], [], None, None, lineno=loop.lineno, environment=SANDBOX)
    return SANDBOX.from_string(tree)


def generate(template: Template, values: dict[str, Any]) -> Iterator[str]:
    _steps.set(0)
    return template.generate(values)


Reading = Callable[[Any], Any]

# Jinja drops one newline at the very end, and turns a carriage return into a newline.
_SPECIAL = re.compile(r"\{[{%#]|\{(?=\r|\n\Z)|\r|\n\Z")
_LIST_FILTERS = ("join", "map", "select", "reject", "selectattr", "rejectattr", "sort", "dictsort", "items", "unique")


@dataclass(frozen=True)
class _Compiled:
    template: Template
    names: dict[str, int]
    readings: list[tuple[str, Reading]]
    literal: str


class JinjaSyntax(Syntax):
    name = "jinja"
    description = "a Jinja template: each {{ expression }} and {% tag %} is filled in later"

    def names(self, text: str) -> dict[str, int]:
        return dict(_compiled(text).names)

    def slots(self, text: str) -> dict[str, str]:
        """Every tag and expression, but for an escape such as `{{ '{{' }}`."""
        _compiled(text)
        slots, tag = {}, list[tuple[str, str]]()
        for _, kind, value in SANDBOX.lex(text):
            tag = [*([] if kind in ("variable_begin", "block_begin") else tag), (kind, value)]
            if kind in ("variable_end", "block_end"):
                inner = [each for each in tag[1:-1] if each[0] != "whitespace"]
                if [kind for kind, _ in inner] != ["string"]:
                    key = " ".join([kind, *(value.replace('"', "'") for _, value in inner)])
                    slots[key] = "".join(value for _, value in tag).strip()
        return slots

    def fill(self, text: str, case: Case) -> str:
        compiled = _compiled(text)
        # A template may change a list that it is given.
        values = deepcopy(self._values(compiled.names, case))
        for name, reading in compiled.readings:
            if name in values:
                values[name] = reading(values[name])
        filled, size = [], 0
        try:
            for piece in generate(compiled.template, values):
                if (size := size + len(piece)) > MOST_FILLED_CHARS:
                    raise ValueError(TOO_LONG)
                filled.append(piece)
        except Exception as error:
            raise _fault(error, compiled.names.keys() - values.keys()) from None
        return "".join(filled)

    def escape(self, text: str) -> str:
        return _SPECIAL.sub(lambda found: "{{ " + repr(found[0]) + " }}", text)

    def literal(self, text: str) -> str:
        return _compiled(text).literal


def _fault(error: Exception, lacking: set[str]) -> TemplateFault:
    lines = [1, *(each.lineno or 1 for each in extract_tb(error.__traceback__) if each.filename == "<template>")]
    missing = next((name for name in lacking if str(error) == f"{name!r} is undefined"), None)
    return TemplateFault(lines[-1], f"{type(error).__name__}: {error}".removesuffix(": "), missing)


@lru_cache(maxsize=256)
def _compiled(text: str) -> _Compiled:
    try:
        tree = SANDBOX.parse(text)
        if other := next(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)), None):
            raise TemplateFault(other.lineno, "a prompt cannot load another file. Put that file's text here")
        written = [each for output in tree.find_all(nodes.Output) for each in output.nodes]
        literal, readings = "".join(map(_literal, written)), list(_readings(tree))
        undeclared, names = _undeclared(tree), dict[str, int]()
        for name in tree.find_all(nodes.Name):
            if name.name in undeclared:
                names.setdefault(name.name, name.lineno)
        return _Compiled(compile_counted(text), names, readings, literal)
    except TemplateSyntaxError as error:
        raise TemplateFault(error.lineno, str(error.message).rstrip(".")) from None
    except (RecursionError, SyntaxError):
        raise TemplateFault(1, "it is nested too deeply for Jinja. Flatten it") from None


def _undeclared(tree: nodes.Template) -> set[str]:
    """A field may share its name with one of Jinja's functions, such as `namespace`, if the text never calls that."""
    called = {each.node.name for each in tree.find_all(nodes.Call) if isinstance(each.node, nodes.Name)}
    assigned = {each.name for each in tree.find_all(nodes.Name) if each.ctx != "load"}
    return meta.find_undeclared_variables(tree) | (SANDBOX.globals.keys() - called - assigned)


def _literal(node: nodes.Node) -> str:
    if isinstance(node, nodes.TemplateData):
        return node.data
    return str(node.value) if isinstance(node, nodes.Const) else " "


def _readings(tree: nodes.Template) -> Iterator[tuple[str, Reading]]:
    """The variables that are used as lists, numbers or truths. As text, they would silently give something else."""
    for node in tree.find_all(nodes.Node):
        operands, reading = _operands(node)
        yield from ((each.name, reading) for each in operands if isinstance(each, nodes.Name))


def _operands(node: nodes.Node) -> tuple[list[Any], Reading]:
    match node:
        case nodes.For():
            return [node.iter], from_cell
        case nodes.Getattr() if not hasattr("", node.attr) or node.attr in ("title", "count", "index"):
            return [node.node], from_cell
        case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
            return [node.node], from_cell
        case nodes.Filter() if node.name in _LIST_FILTERS:
            return [node.node], from_cell
        case nodes.Filter() if node.name in ("round", "abs"):
            return [node.node], as_number
        case nodes.If() | nodes.CondExpr():
            return [node.test], as_truth
        case nodes.Not() | nodes.And() | nodes.Or():
            return list(node.iter_child_nodes()), as_truth
        case nodes.Compare():
            return _beside_a_constant([node.expr, *(each.expr for each in node.ops)])
        case nodes.Add() | nodes.Sub() | nodes.Mul() | nodes.Div() | nodes.FloorDiv() | nodes.Mod():
            return _beside_a_constant([node.left, node.right])
    return [], from_cell


def _beside_a_constant(operands: list[Any]) -> tuple[list[Any], Reading]:
    kinds = {type(each.value) for each in operands if isinstance(each, nodes.Const)}
    return (operands, as_truth) if bool in kinds else (operands if kinds & {int, float} else [], as_number)
