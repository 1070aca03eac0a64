"""Lets the command line print a result before it waits for MLflow.

The command line imports this as it starts, so it imports nothing that is slow to load.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class DeferredWaits:
    """The waits that were put off. A result that is `for_a_script` has MLflow's ids in it."""

    for_a_script: bool
    waits: list[Callable[[], None]] = field(default_factory=list)


DEFERRED_WAITS: ContextVar[DeferredWaits | None] = ContextVar("deferred_waits", default=None)


@contextmanager
def putting_off_waits(for_a_script: bool) -> Iterator[list[Callable[[], None]]]:
    """Yields a list, which gathers the waits that the caller should run once it has printed."""
    deferred = DeferredWaits(for_a_script)
    token = DEFERRED_WAITS.set(deferred)
    try:
        yield deferred.waits
    finally:
        DEFERRED_WAITS.reset(token)
