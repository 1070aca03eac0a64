"""The one event loop on which users' async tools and metrics run.

It lasts as long as the process, since a connection is tied to the loop that opened it.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

USER_FAULTS = (Exception, SystemExit, asyncio.CancelledError)
"""What a user's function may raise that ends only its own call."""

_starting = threading.Lock()


class Call:
    """An awaitable, under way on the shared loop."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self.outcome: Future[Any] = Future()
        self.began = False
        with _starting:
            loop = _loop()
        self._task = asyncio.run_coroutine_threadsafe(self._run(awaitable), loop)

    def cancel(self) -> None:
        self._task.cancel()

    async def _run(self, awaitable: Awaitable[Any]) -> None:
        self.began = True
        try:
            self.outcome.set_result(await awaitable)
        except USER_FAULTS as error:
            self.outcome.set_exception(error)


def awaited(result: Any) -> Any:
    """What a user's function returned, once it is awaited if it needs to be."""
    return Call(result).outcome.result() if inspect.isawaitable(result) else result


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        while not loop.is_closed():
            # A task that calls exit() stops the loop, which other calls still need.
            with suppress(SystemExit):
                loop.run_forever()

    threading.Thread(target=run, name="promptvet-async", daemon=True).start()
    return loop
