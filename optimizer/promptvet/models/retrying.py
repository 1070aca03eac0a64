"""The retry policy: which failures get another try, how soon, and which stop the run."""

import threading
from collections.abc import Callable
from typing import TypeVar

import tenacity

from promptvet.errors import CaseError, EvaluationError, OutOfBudget, Transient
from promptvet.models.pacing import Pace
from promptvet.models.receipts import Accounts

TRIES = 9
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

    def send(self, once: Callable[[], Result], pace: Pace, who: str) -> Result:
        """Raises CaseError for this call, EvaluationError for the run."""

        def paced() -> Result:
            with pace.turn(self._check):
                return once()

        try:
            return self._retrying(lambda error: isinstance(error, Transient), _Patience(pace))(paced)
        except Transient as error:
            pace.given_up_in_a_row += 1
            if not error.unreachable and pace.given_up_in_a_row < DEAD_AFTER:
                raise CaseError(f"no answer in {TRIES} tries: {error}", outage=True) from None
            raise self._stop(f"{who}: does not answer ({error}). Check its address, and that it is up.") from None
        except OutOfBudget:
            raise
        except EvaluationError as error:
            raise self._stop(f"{who}: {error}") from None

    def for_agent(self) -> tenacity.Retrying:
        """Tries again after the user's agent fails by itself."""
        return self._retrying(
            lambda error: isinstance(error, CaseError) and not error.outage, tenacity.stop_after_attempt(AGENT_TRIES)
        )

    def close(self) -> None:
        self._stopped.set()

    def _retrying(
        self, passing: Callable[[BaseException], bool], stop: Callable[[tenacity.RetryCallState], bool]
    ) -> tenacity.Retrying:
        retry = tenacity.retry_if_exception(passing)
        return tenacity.Retrying(retry=retry, stop=stop, wait=_pause, sleep=self._sleep, reraise=True)

    def _sleep(self, seconds: float) -> None:
        self._stopped.wait(min(seconds, self._ledger.seconds_left()))

    def _check(self) -> None:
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

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._answers = pace.answers
        self._tries = 0

    def __call__(self, state: tenacity.RetryCallState) -> bool:
        error = _error(state)
        queueing = isinstance(error, Transient) and error.throttled and self._pace.answers > self._answers
        self._answers = self._pace.answers
        self._tries += not queueing
        return self._tries >= TRIES


def _error(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _pause(state: tenacity.RetryCallState) -> float:
    asked = error.retry_after if isinstance(error := _error(state), Transient) else None
    return min(asked or 0, MOST_RETRY_AFTER_SECONDS) + BACKOFF(state)
