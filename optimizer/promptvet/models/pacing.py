"""How fast one endpoint is sent requests."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from promptvet.errors import Transient

ANSWERS_TO_WIDEN = 4
POLL_SECONDS = 0.02


class Pace:
    """Keeps to `rpm`. A 429 halves the requests that may be in flight, and every few answers allow one more."""

    def __init__(self, concurrency: int, rpm: int | None = None) -> None:
        self.answers = 0
        self.given_up_in_a_row = 0
        self._most = concurrency
        self._width = float(concurrency)
        self._in_flight = 0
        self._halvings = 0
        self._limiter = _limiter(rpm) if rpm else None
        self._change = threading.Condition()

    @contextmanager
    def turn(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """`check` raises if the request should no longer go."""
        with self._change:
            self._change.wait_for(lambda: self._in_flight + 1 <= self._width)
            self._in_flight += 1
            halvings = self._halvings
        try:
            while self._limiter and not self._limiter.try_acquire(blocking=False):
                check()
                time.sleep(POLL_SECONDS)
            check()
            yield
        except Transient as error:
            with self._change:
                # Requests that were sent together are refused together, and count once.
                if error.throttled and halvings == self._halvings:
                    self._width, self._halvings = max(1, self._width / 2), halvings + 1
            raise
        else:
            with self._change:
                self.answers, self.given_up_in_a_row = self.answers + 1, 0
                self._width = min(self._most, self._width + 1 / ANSWERS_TO_WIDEN)
        finally:
            with self._change:
                self._in_flight -= 1
                self._change.notify_all()


def _limiter(rpm: int) -> Any:
    from pyrate_limiter import Limiter, Rate

    # Evenly spaced, because providers enforce a limit per minute over shorter windows too.
    burst = max(1, rpm // 600)
    return Limiter(Rate(burst, round(60_000 * burst / rpm)), buffer_ms=1)
