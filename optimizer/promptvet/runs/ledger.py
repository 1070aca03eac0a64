"""Counts what a run spends, and refuses a call that could pass its budget."""

import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from promptvet.config.settings import Budget
from promptvet.errors import OutOfBudget
from promptvet.models.prices import Receipt
from promptvet.notices import Notice
from promptvet.results import PriceSource, Share, Spent

# A provider that once billed past the limit it was sent may go further the next time.
OVERSHOOT_SAFETY = 2


@dataclass
class Tally:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    unpriced: bool = False
    price_source: PriceSource | None = None

    def add(self, receipt: Receipt) -> None:
        self.calls += not receipt.is_lost
        self.input_tokens += receipt.reply.input_tokens or 0
        self.output_tokens += receipt.reply.output_tokens or 0
        self.usd += receipt.usd
        self.unpriced |= receipt.reply.usd is None
        self.price_source = receipt.price_source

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
        self._models_in_flight: Counter[str | None] = Counter()
        # For each model that has been paid for, the most by which a call passed its worst case.
        self._overshoots: dict[str | None, float] = {}
        self._cached = 0
        self._lost = 0
        self._dearest_call = 0.0
        self._started = time.monotonic() - seconds_before
        self._change = threading.Condition()
        for receipt in paid_before:
            self._count(receipt)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def spent(self) -> Spent:
        with self._change:
            shares = [
                Share(role=role, model=model or None, price_source=tally.price_source, **tally.figures())
                for (role, model), tally in sorted(self._shares.items())
            ]
            figures = self.paid.figures() | ({"usd": None} if self.used.unpriced else {})
            return Spent(**figures, cached=self._cached, seconds=round(self.seconds, 2), shares=shares)

    def pay(self, receipt: Receipt, reserved_usd: float) -> None:
        with self._change:
            self._count(receipt)
            self._lost += receipt.is_lost
            self._overshoots[receipt.model] = max(self._overshoots.get(receipt.model, 0), receipt.usd - reserved_usd)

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
    def reserve(self, model: str | None, costs: Sequence[float], is_guess: bool) -> Iterator[int]:
        """Holds the first of a call's possible worst cases that fits, and gives its index. Raises OutOfBudget.

        A worst case can be wrong, so under a cap in USD each model's first call goes alone, and shows by how much.
        """

        def reserved(cost: float) -> float:
            return self._corrected(model, cost, is_guess)

        def may_go() -> bool:
            if self.budget.usd and model not in self._overshoots and self._models_in_flight[model]:
                return False
            # Calls in flight may fail, or cost less than they reserved, so their outcome decides.
            return not self._in_flight.calls or not self._passed_cap(reserved(costs[0]))

        with self._change:
            self._change.wait_for(may_go)
            choice = next((index for index, each in enumerate(costs) if not self._passed_cap(reserved(each))), -1)
            usd = reserved(costs[choice])
            if cap := self._passed_cap(usd):
                raise _out_of(cap)
            self._add_in_flight(model, 1, usd)
        try:
            yield choice
        finally:
            with self._change:
                self._add_in_flight(model, -1, -usd)
                self._change.notify_all()

    def _add_in_flight(self, model: str | None, calls: int, usd: float) -> None:
        self._models_in_flight[model] += calls
        self._in_flight.calls += calls
        self._in_flight.usd += usd

    def _count(self, receipt: Receipt) -> None:
        self.paid.add(receipt)
        self._dearest_call = max(self._dearest_call, receipt.usd)
        self._shares[receipt.role, receipt.model or ""].add(receipt)

    def _corrected(self, model: str | None, worst_usd: float, is_guess: bool) -> float:
        """The user's agent may spend anything, so a guess is raised to the dearest call so far."""
        if is_guess:
            return max(worst_usd, self._dearest_call)
        return worst_usd + OVERSHOOT_SAFETY * self._overshoots.get(model, 0)

    def _passed_cap(self, worst_usd: float) -> str | None:
        budget, tallies = self.budget, (self.paid, self._in_flight, self._set_aside)
        if budget.calls and sum(each.calls for each in tallies) >= budget.calls:
            return Notice("budget.limit_calls", calls=budget.calls)
        # Lost tries take nothing from a search that gets its answers in the end, but must not run on without a bound.
        if budget.calls and self._lost > budget.calls:
            return Notice("budget.limit_lost", calls=budget.calls, lost=self._lost)
        if budget.usd and sum(each.usd for each in tallies) + worst_usd > budget.usd:
            return Notice("budget.limit_usd", usd=budget.usd, worst=worst_usd)
        return None


def _out_of(cap: str) -> OutOfBudget:
    return OutOfBudget(Notice("budget.cap", cap=cap))
