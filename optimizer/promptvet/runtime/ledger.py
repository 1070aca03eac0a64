"""Counts what a run spends, and refuses a call that could pass its budget."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from promptvet.errors import OutOfBudget
from promptvet.experiment.run import Budget
from promptvet.models.receipts import Receipt
from promptvet.results import Share, Spent


@dataclass
class Tally:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    unpriced: bool = False

    def add(self, receipt: Receipt) -> None:
        self.calls += 1
        self.input_tokens += receipt.reply.input_tokens or 0
        self.output_tokens += receipt.reply.output_tokens or 0
        self.usd += receipt.usd
        self.unpriced |= receipt.reply.usd is None

    def figures(self) -> dict[str, Any]:
        counts = {"calls": self.calls, "input_tokens": self.input_tokens, "output_tokens": self.output_tokens}
        return counts | {"usd": None if self.unpriced else round(self.usd, 10)}


class Ledger:
    """`paid` is what the run's calls cost. `used` is what they would have cost with an empty cache.

    The search plans by `used`, so neither a warm cache nor a resume changes where it goes.
    """

    def __init__(self, budget: Budget, paid_before: Iterable[Receipt] = (), seconds_before: float = 0) -> None:
        self.budget = budget
        self.paid, self.used = Tally(), Tally()
        self._set_aside = Tally()
        self.dearest_reservation = 0.0
        self._shares: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        self._in_flight = Tally()
        self._cached = 0
        self._dearest_call = 0.0
        self._started = time.monotonic() - seconds_before
        self._change = threading.Condition()
        for receipt in paid_before:
            self.pay(receipt)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def spent(self) -> Spent:
        with self._change:
            shares = [
                Share(role=role, model=model or None, **tally.figures())
                for (role, model), tally in sorted(self._shares.items())
            ]
            figures = self.paid.figures() | ({"usd": None} if self.used.unpriced else {})
            return Spent(**figures, cached=self._cached, seconds=round(self.seconds, 2), shares=shares)

    def pay(self, receipt: Receipt) -> None:
        with self._change:
            self.paid.add(receipt)
            self._dearest_call = max(self._dearest_call, receipt.usd)
            self._shares[receipt.role, receipt.model or ""].add(receipt)

    def use(self, receipt: Receipt, worst_usd: float, *, cached: bool, first_use: bool) -> None:
        with self._change:
            self.dearest_reservation = max(self.dearest_reservation, worst_usd)
            self._cached += cached
            if first_use:
                self.used.add(receipt)

    def set_aside(self, calls: int, usd: float) -> None:
        """Keeps so much of the budget from being spent, in place of what was kept before."""
        with self._change:
            self._set_aside = Tally(calls=calls, usd=usd)

    def seconds_left(self) -> float:
        return 60 * self.budget.minutes - self.seconds if self.budget.minutes else math.inf

    def check_time(self) -> None:
        """Raises OutOfBudget once the minutes are up."""
        if self.seconds_left() <= 0:
            raise _out_of(f"{self.budget.minutes:g} minutes")

    @contextmanager
    def reserve(self, worst_usd: float, is_guess: bool) -> Iterator[None]:
        """Holds one call's worst case while it is in flight. Raises OutOfBudget if it cannot fit.

        The user's agent may spend anything, so a guess is raised to the dearest call so far, and the first goes alone.
        """
        with self._change:
            if is_guess and self.budget.usd:
                self._change.wait_for(lambda: self.paid.calls or not self._in_flight.calls)
                worst_usd = max(worst_usd, self._dearest_call)
            # Calls in flight may fail, or cost less than they reserved, so their outcome decides.
            self._change.wait_for(lambda: not self._in_flight.calls or not self._passed_cap(worst_usd))
            if cap := self._passed_cap(worst_usd):
                raise _out_of(cap)
            self._in_flight.calls += 1
            self._in_flight.usd += worst_usd
        try:
            yield
        finally:
            with self._change:
                self._in_flight.calls -= 1
                self._in_flight.usd -= worst_usd
                self._change.notify_all()

    def _passed_cap(self, worst_usd: float) -> str | None:
        budget, tallies = self.budget, (self.paid, self._in_flight, self._set_aside)
        if budget.calls and sum(each.calls for each in tallies) >= budget.calls:
            return f"{budget.calls} calls"
        if budget.usd and sum(each.usd for each in tallies) + worst_usd > budget.usd:
            return f"{budget.usd:g} USD"
        return None


def _out_of(cap: str) -> OutOfBudget:
    return OutOfBudget(f"The next call could pass the cap of {cap}. Raise it in `budget`.")
