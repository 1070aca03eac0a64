"""Lets the command line print a result before it waits for MLflow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Afterwards:
    """The waits that were put off. A result that is `for_a_script` has MLflow's ids in it."""

    for_a_script: bool
    waits: list[Callable[[], None]] = field(default_factory=list)


AFTERWARDS: ContextVar[Afterwards | None] = ContextVar("afterwards", default=None)


@contextmanager
def putting_off_waits(for_a_script: bool) -> Iterator[list[Callable[[], None]]]:
    """Yields a list, which gathers what the caller should run once it has printed."""
    token = AFTERWARDS.set(afterwards := Afterwards(for_a_script))
    try:
        yield afterwards.waits
    finally:
        AFTERWARDS.reset(token)
