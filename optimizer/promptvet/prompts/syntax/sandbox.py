"""Jinja's sandbox keeps a template from Python's insides. These additions keep it from running for ever."""

from collections.abc import Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import Any

from jinja2 import StrictUndefined, Template, Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from promptvet.files.limits import MOST_FILLED_CHARS, MOST_TEMPLATE_STEPS
from promptvet.prompts.syntax.base import TOO_LONG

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
