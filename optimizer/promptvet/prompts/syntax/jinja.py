"""`template: jinja`: Jinja's sandbox, with its default settings."""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from traceback import extract_tb
from typing import Any

from jinja2 import Template, TemplateSyntaxError, meta, nodes

from promptvet.files.limits import MOST_FILLED_CHARS
from promptvet.prompts.syntax.base import TOO_LONG, Syntax, TemplateFault
from promptvet.prompts.syntax.cells import as_number, as_truth
from promptvet.prompts.syntax.sandbox import SANDBOX, compile_counted, generate
from promptvet_metrics.records import Case
from promptvet_metrics.values import from_cell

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
