"""Calls a function of the user's, plain or async, with a time limit."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from promptvet.errors import CaseError
from promptvet_metrics import event_loop


class Raised(Exception):
    """The function raised an exception. The message is its type and text."""


def call_in_time(call: Callable[[], Any], timeout_seconds: float, who: str, read: Callable[[Any], Any]) -> Any:
    """Returns what `read` makes of the result. Raises Raised, TimeoutError, or the CaseError that `read` raises.

    The call has a thread of its own, which is left behind if it hangs. An async call that hangs is cancelled.
    """
    outcome: Future[Any] = Future()
    awaiting: list[event_loop.Call] = []

    def run() -> None:
        try:
            if inspect.isawaitable(result := call()):
                awaiting.append(event_loop.Call(result))
                result = awaiting[0].outcome.result()
            outcome.set_result(read(result))
        except CaseError as error:
            outcome.set_exception(error)
        except event_loop.USER_FAULTS as error:
            outcome.set_exception(Raised(f"{type(error).__name__}: {error}"))

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(timeout_seconds)
    except TimeoutError:
        for each in awaiting:
            each.cancel()
            if not each.began:
                raise CaseError(
                    f"{who} could not start, as an async tool or metric blocks the event loop. "
                    "In that function, await what is slow, or make it a plain `def`"
                ) from None
        raise
