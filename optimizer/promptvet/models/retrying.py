"""The retry policy and the pace of requests to one endpoint."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import tenacity

from promptvet.errors import CaseError, EvaluationError, OutOfBudget, TimedOut, Transient
from promptvet.models.prices import Accounts
from promptvet.notices import Notice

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


log = logging.getLogger(__name__)

TRIES = 9
# Each may be billed in full, and the next is likely to take as long.
TIMED_OUT_TRIES = 3
# A limit for each minute lifts within one. This waits out two, in case other callers use up the first.
THROTTLED_SECONDS = 130
THROTTLED_TRIES = 30
# Providers count refused requests too, so a throttle that lasts this many tries is asked less often.
BRIEF_THROTTLE_TRIES = 5
LASTING_THROTTLE_FACTOR = 3
NOTICE_EVERY_SECONDS = 30
BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=8)
MOST_RETRY_AFTER_SECONDS = 60
# This many calls in a row that fail every try mean that the endpoint is down, not that the cases are hard.
DEAD_AFTER = 16
# An agent's failure may be its provider's passing fault or its own bug, so it gets few tries.
AGENT_TRIES = 3

Result = TypeVar("Result")


class Retrier:
    """After a failure that no retry can cure, nothing more is sent, to anyone."""

    def __init__(self, ledger: Accounts) -> None:
        self._ledger = ledger
        self._stopped = threading.Event()
        self._why_stopped = "The run was stopped."
        self._noticed: dict[str, float] = {}

    def send(self, once: Callable[[], Result], pace: Pace, who: str) -> Result:
        """Raises CaseError for this call, EvaluationError for the run."""

        def paced() -> Result:
            with pace.turn(self.check):
                return once()

        patience = _Patience(pace, lambda text: self._notice(who, text))
        retrying = self._retrying(lambda error: isinstance(error, Transient), patience.has_run_out, patience.pause)
        try:
            return retrying(paced)
        except Transient as error:
            pace.given_up_in_a_row += 1
            if error.unreachable or patience.is_shut_out or pace.given_up_in_a_row >= DEAD_AFTER:
                raise self._stop(f"{who}: does not answer ({error}). {_advice(error)}") from None
            advice = f". {_advice(error)}" if isinstance(error, TimedOut) else ""
            raise CaseError(f"no answer in {patience.tries} tries: {error}{advice}", outage=True) from None
        except OutOfBudget:
            raise
        except EvaluationError as error:
            raise self._stop(f"{who}: {error}") from None

    def for_agent(self) -> tenacity.Retrying:
        """Tries again after the user's agent fails by itself."""
        return self._retrying(
            lambda error: isinstance(error, CaseError) and not error.outage,
            tenacity.stop_after_attempt(AGENT_TRIES),
            BACKOFF,
        )

    def close(self) -> None:
        self._stopped.set()

    def _retrying(
        self,
        passing: Callable[[BaseException], bool],
        stop: Callable[[tenacity.RetryCallState], bool],
        pause: Callable[[tenacity.RetryCallState], float],
    ) -> tenacity.Retrying:
        retry = tenacity.retry_if_exception(passing)
        return tenacity.Retrying(retry=retry, stop=stop, wait=pause, sleep=self._sleep, reraise=True)

    def _notice(self, who: str, kind: str) -> None:
        """Calls that wait together say so once."""
        now = time.monotonic()
        if now >= self._noticed.get(who, now):
            self._noticed[who] = now + NOTICE_EVERY_SECONDS
            log.info(Notice(kind, who=who))

    def _sleep(self, seconds: float) -> None:
        self._stopped.wait(min(seconds, self._ledger.seconds_left()))

    def check(self) -> None:
        """Raises EvaluationError if nothing more may be sent."""
        if self._stopped.is_set():
            raise EvaluationError(self._why_stopped)
        self._ledger.check_time()

    def _stop(self, why: str) -> EvaluationError:
        if not self._stopped.is_set():
            self._why_stopped = why
            self._stopped.set()
        return EvaluationError(self._why_stopped)


class _Patience:
    """Counts one call's tries. A 429 while other calls get answers is a queue, not a failure, and is not counted."""

    def __init__(self, pace: Pace, notice: Callable[[str], None]) -> None:
        self.tries = 0
        self._pace = pace
        self._notice = notice
        self._first_answers = self._answers = pace.answers
        self._failures = self._time_outs = self._throttles = 0
        self._throttled_seconds = 0.0

    @property
    def is_shut_out(self) -> bool:
        """Throttled for as long as it can wait, while no other call got an answer either."""
        return self._is_waited_out and self._pace.answers == self._first_answers

    @property
    def _is_waited_out(self) -> bool:
        return self._throttled_seconds >= THROTTLED_SECONDS or self._throttles >= THROTTLED_TRIES

    def pause(self, state: tenacity.RetryCallState) -> float:
        error, backoff = _error(state), BACKOFF(state)
        if error.throttled and self._throttles >= BRIEF_THROTTLE_TRIES:
            backoff *= LASTING_THROTTLE_FACTOR
        return min(error.retry_after or 0, MOST_RETRY_AFTER_SECONDS) + backoff

    def has_run_out(self, state: tenacity.RetryCallState) -> bool:
        error = _error(state)
        self.tries += 1
        if self._pace.answers > self._answers:
            self._answers, self._throttles, self._throttled_seconds = self._pace.answers, 0, 0
        if error.throttled:
            return self._has_waited_out(error, state.upcoming_sleep)
        self._failures += 1
        if isinstance(error, TimedOut):
            self._time_outs += 1
            self._notice("warning.timed_out")
        return self._failures >= TRIES or self._time_outs >= TIMED_OUT_TRIES

    def _has_waited_out(self, error: Transient, next_pause: float) -> bool:
        self._throttles += 1
        if self._is_waited_out:
            return True
        self._throttled_seconds += next_pause
        if error.retry_after or self._throttles > 1:
            self._notice("warning.throttled")
        return False


def _error(state: tenacity.RetryCallState) -> Transient:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Transient)
    return error


def _advice(error: Transient) -> str:
    if error.throttled:
        return "It stayed throttled for over two minutes. Check the account's limits, and set `rpm` below them."
    if isinstance(error, TimedOut):
        return "Raise the model's `timeout_s`, or make it think less."
    return "Check its address, and that it is up."
