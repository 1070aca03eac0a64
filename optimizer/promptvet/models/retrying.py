"""Retries of failed requests (`Retrier`), rate limiting (`Pace`), and giving up on a model (`UselessReplies`).

The gateway sends every call through them. A call is made of one or more tries, and an endpoint is one model or agent.
Transient errors are retried with exponential backoff. A try is "throttled" if the endpoint reports a rate limit or an
overload, as with HTTP 429. Throttled tries have separate, more patient limits, since waiting usually cures them.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import tenacity

from promptvet.errors import CaseError, EvaluationError, OutOfBudget, TimedOut, Transient, at
from promptvet.models.prices import Accounts
from promptvet.notices import Notice, Warn

log = logging.getLogger(__name__)

# The most tries that one call may lose to transient errors, not counting throttled tries.
TRIES = 9
# Fewer after time-outs: each such try may be billed in full, and the next is likely to take as long.
TIMED_OUT_TRIES = 3
# An agent's failure may be its provider's transient error or its own bug, so it gets few tries.
AGENT_TRIES = 3
BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=8)
MAX_RETRY_AFTER_SECONDS = 60
# This many calls in a row that fail every try mean that the endpoint is down, not that the cases are hard.
DEAD_AFTER = 16

# How long a throttled call waits. A per-minute limit resets within one minute. This covers two, in case other callers
# use up the first.
THROTTLED_SECONDS = 130
THROTTLED_TRIES = 30
# Providers count refused requests too, so after this many throttled tries the backoff is multiplied by the factor.
BRIEF_THROTTLE_TRIES = 5
LASTING_THROTTLE_FACTOR = 3
LOG_INTERVAL_SECONDS = 30

# A run stops once a model has given this many useless replies in one role, and no useful reply.
MAX_USELESS_REPLIES = 8
# The limit is lower for a proposer, which makes only a few calls in each round of the search.
MAX_USELESS_PROPOSALS = 3

# After throttling, one more request may be in flight for every this many answers.
ANSWERS_PER_INCREASE = 4
POLL_SECONDS = 0.02

Result = TypeVar("Result")


class Pace:
    """The rate limiter for one endpoint: at most `rpm` requests a minute, and at most `concurrency` in flight.

    The limit on requests in flight adapts as in TCP (additive increase, multiplicative decrease). For example, with a
    `concurrency` of 16, a 429 lowers the limit to 8, and every four answers then raise it by one, back up to 16.

    Attributes:
        answers: How many requests have been answered.
        given_up_in_a_row: How many calls have failed every try since the last answer.
    """

    def __init__(self, concurrency: int, rpm: int | None = None) -> None:
        self.answers = 0
        self.given_up_in_a_row = 0
        self._concurrency = concurrency
        self._max_in_flight = float(concurrency)
        self._in_flight = 0
        self._halvings = 0
        self._limiter = _rate_limiter(rpm) if rpm else None
        self._change = threading.Condition()

    @contextmanager
    def turn(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Waits until a request may be sent, and counts it as in flight. `check` can raise to abandon the wait."""
        with self._change:
            self._change.wait_for(lambda: self._in_flight + 1 <= self._max_in_flight)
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
                # Requests that were sent together are refused together, so only the first refusal halves the limit.
                if error.throttled and halvings == self._halvings:
                    self._max_in_flight = max(1, self._max_in_flight / 2)
                    self._halvings += 1
            raise
        else:
            with self._change:
                self.answers += 1
                self.given_up_in_a_row = 0
                self._max_in_flight = min(self._concurrency, self._max_in_flight + 1 / ANSWERS_PER_INCREASE)
        finally:
            with self._change:
                self._in_flight -= 1
                self._change.notify_all()


class Retrier:
    """Retries one run's calls. After a failure that no retry can cure, it sends nothing more, to any endpoint."""

    def __init__(self, ledger: Accounts) -> None:
        self._ledger = ledger
        self._stopped = threading.Event()
        self._why_stopped: str = Notice("call.stopped")
        self._quiet_until: dict[str, float] = {}

    def send(self, once: Callable[[], Result], pace: Pace, who: str, may_stop: bool = True) -> Result:
        """Calls `once` until it raises no transient error, and returns its result. `who` names the endpoint.

        Raises CaseError if this call alone failed, and EvaluationError if the run cannot go on. Unless `may_stop`,
        that leaves the other endpoints open.
        """
        stop = self._stop if may_stop else EvaluationError

        def paced() -> Result:
            with pace.turn(self.check):
                return once()

        tries = _TryCounter(pace, partial(self._report_wait, who))
        retrying = self._retrying(lambda error: isinstance(error, Transient), tries.have_run_out, tries.pause)
        try:
            return retrying(paced)
        except Transient as error:
            pace.given_up_in_a_row += 1
            if error.unreachable or tries.is_shut_out or pace.given_up_in_a_row >= DEAD_AFTER:
                raise stop(_with_advice(Notice("call.dead", who=who, cause=error), error)) from None
            cause = _with_advice(str(error), error) if isinstance(error, TimedOut) else str(error)
            raise CaseError(Notice("error.no_answer", tries=tries.count, cause=cause), outage=True) from None
        except OutOfBudget:
            raise
        except EvaluationError as error:
            raise stop(at(who, str(error))) from None

    def for_agent(self) -> tenacity.Retrying:
        """Returns the retry policy for errors of the user's agent itself, as opposed to outages."""
        return self._retrying(
            lambda error: isinstance(error, CaseError) and not error.outage,
            tenacity.stop_after_attempt(AGENT_TRIES),
            BACKOFF,
        )

    def check(self) -> None:
        """Raises EvaluationError if nothing more may be sent."""
        if self._stopped.is_set():
            raise EvaluationError(self._why_stopped)
        self._ledger.check_time()

    def close(self) -> None:
        """Stops all sending, and wakes the calls that are waiting to try again."""
        self._stopped.set()

    def _retrying(
        self,
        is_worth_a_retry: Callable[[BaseException], bool],
        stop: Callable[[tenacity.RetryCallState], bool],
        pause: Callable[[tenacity.RetryCallState], float],
    ) -> tenacity.Retrying:
        retry = tenacity.retry_if_exception(is_worth_a_retry)
        return tenacity.Retrying(retry=retry, stop=stop, wait=pause, sleep=self._sleep, reraise=True)

    def _report_wait(self, who: str, kind: str) -> None:
        """Logs why a call is waiting, at most once for each endpoint in LOG_INTERVAL_SECONDS."""
        now = time.monotonic()
        if now >= self._quiet_until.get(who, now):
            self._quiet_until[who] = now + LOG_INTERVAL_SECONDS
            log.info(Notice(kind, who=who))

    def _sleep(self, seconds: float) -> None:
        """Waits before a retry, but wakes early if the run is stopped or its time budget ends."""
        self._stopped.wait(min(seconds, self._ledger.seconds_left()))

    def _stop(self, why: str) -> EvaluationError:
        """Stops all sending, and returns the error to raise. Every caller gets the first reason."""
        if not self._stopped.is_set():
            self._why_stopped = why
            self._stopped.set()
        return EvaluationError(self._why_stopped)


class _TryCounter:
    """Counts one call's failed tries, and tells tenacity how long to wait and when to give up.

    While other calls are getting answers, a throttled call is only queuing, so each such answer resets its count of
    throttled tries.
    """

    def __init__(self, pace: Pace, report_wait: Callable[[str], None]) -> None:
        self.count = 0
        self._pace = pace
        self._report_wait = report_wait
        self._answers_at_start = pace.answers
        self._answers_seen = pace.answers
        self._failures = 0
        self._time_outs = 0
        self._throttles = 0
        self._throttled_seconds = 0.0

    @property
    def is_shut_out(self) -> bool:
        """Whether the call reached its limit of throttling while no other call got an answer either."""
        return self._has_waited_too_long and self._pace.answers == self._answers_at_start

    @property
    def _has_waited_too_long(self) -> bool:
        return self._throttled_seconds >= THROTTLED_SECONDS or self._throttles >= THROTTLED_TRIES

    def pause(self, state: tenacity.RetryCallState) -> float:
        """Returns the seconds to wait before the next try."""
        error = _last_error(state)
        backoff = BACKOFF(state)
        if error.throttled and self._throttles >= BRIEF_THROTTLE_TRIES:
            backoff *= LASTING_THROTTLE_FACTOR
        return min(error.retry_after or 0, MAX_RETRY_AFTER_SECONDS) + backoff

    def have_run_out(self, state: tenacity.RetryCallState) -> bool:
        """Counts a failed try, and returns whether to give up."""
        error = _last_error(state)
        self.count += 1
        if self._pace.answers > self._answers_seen:
            self._answers_seen = self._pace.answers
            self._throttles = 0
            self._throttled_seconds = 0
        if error.throttled:
            return self._count_throttle(error, state.upcoming_sleep)
        self._failures += 1
        if isinstance(error, TimedOut):
            self._time_outs += 1
            self._report_wait("warning.timed_out")
        return self._failures >= TRIES or self._time_outs >= TIMED_OUT_TRIES

    def _count_throttle(self, error: Transient, next_pause: float) -> bool:
        """Counts a throttled try, and returns whether to give up."""
        self._throttles += 1
        if self._has_waited_too_long:
            return True
        self._throttled_seconds += next_pause
        if error.retry_after or self._throttles > 1:
            self._report_wait("warning.throttled")
        return False


def _last_error(state: tenacity.RetryCallState) -> Transient:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Transient)
    return error


def _with_advice(cause: str, error: Transient) -> str:
    """Returns the cause, followed by what the user can do about this kind of error."""
    if error.throttled:
        return Notice("call.stayed_throttled", cause=cause)
    if isinstance(error, TimedOut):
        return Notice("error.timed_out", cause=cause)
    return Notice("call.check_address", cause=cause)


def _rate_limiter(rpm: int) -> Any:
    from pyrate_limiter import Limiter, Rate

    # Requests are evenly spaced, because providers enforce a per-minute limit over shorter windows too. A burst is
    # what the limit allows in a tenth of a second (1/600 of a minute). `Rate` takes its window in milliseconds.
    burst = max(1, rpm // 600)
    return Limiter(Rate(burst, round(60_000 * burst / rpm)), buffer_ms=1)


class UselessReplies:
    """Stops a run early if a model has given only useless replies in some role.

    A reply is useless if a `command` model failed, or if it was truncated in any role but the agent's. Cached replies
    count too. Otherwise a resumed run, which sends only the cases that failed before, would look hopeless.
    """

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._useful: set[tuple[str, str]] = set()
        self._useless: Counter[tuple[str, str]] = Counter()
        self._lock = threading.Lock()

    def note_useful(self, alias: str, role: str) -> None:
        """Records a useful reply, after which the model's useless ones in this role no longer count."""
        self._useful.add((alias, role))

    def note_useless(self, alias: str, role: str, why: str, may_stop: bool = True) -> None:
        """Records a useless reply. Warns of the first. If `may_stop`, raises EvaluationError at the role's limit."""
        if (alias, role) in self._useful:
            return
        with self._lock:
            self._useless[alias, role] += 1
            count = self._useless[alias, role]
        limit = MAX_USELESS_PROPOSALS if role == "proposer" else MAX_USELESS_REPLIES
        details = {"alias": alias, "role": Notice(f"phrase.role_{role}"), "why": why}
        if may_stop and count >= limit:
            raise EvaluationError(Notice("call.useless", **details))
        if count == 1:
            self._warn(Notice("warning.useless_reply", **details))
