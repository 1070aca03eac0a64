"""The ledger, which counts what a run spends and refuses any call that could exceed the budget.

A budget caps calls, USD and minutes. A call's cost is known only afterwards, so the model gateway first reserves its
worst case (the most that it could cost), and then pays the real amount:

    with ledger.reserve("small", costs=[0.02], is_guess=False):  # may raise OutOfBudget
        receipt = ...  # make the call
        ledger.pay(receipt, reserved_usd=0.02)
    ledger.use(receipt, worst_usd=0.02, cached=False, first_use=True)

A cached reply goes through `use` alone. A lost try is a request that may have been billed, but gave no reply.
"""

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

# A provider that once billed more than a call's worst case may overshoot further, so this multiple is reserved on top.
OVERSHOOT_SAFETY = 2


@dataclass
class Tally:
    """Running totals over some calls. `unpriced` is set if the cost of any of the calls is unknown.

    `cache_saving` is the USD that the providers' prompt caches have taken off `usd`. Writes make it negative.
    """

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    cache_saving: float = 0
    unpriced: bool = False
    price_source: PriceSource | None = None

    def add(self, receipt: Receipt) -> None:
        """Adds a call. A try whose reply was lost adds its cost, but does not count as a call."""
        if not receipt.is_lost:
            self.calls += 1
        self.input_tokens += receipt.reply.input_tokens or 0
        self.output_tokens += receipt.reply.output_tokens or 0
        self.usd += receipt.usd
        if receipt.reply.usd is None:
            self.unpriced = True
        else:
            self.cache_saving += receipt.reply.usd - receipt.usd
        self.price_source = receipt.price_source

    def figures(self) -> dict[str, Any]:
        """Returns the totals as keyword arguments for `Spent` or `Share`. `usd` is None if any cost is unknown."""
        return {
            "calls": self.calls,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "usd": None if self.unpriced else round(self.usd, 10),
        }


class Ledger:
    """A run's spending against its budget. It is safe to share among threads.

    A resumed run passes in its earlier receipts as `paid_before`, and its earlier running time as `seconds_before`.

    Attributes:
        paid: What the run's calls cost.
        used: What the run would have cost with an empty cache. The search plans by this, so neither a warm cache nor
            a resume changes its decisions.
        max_reservation: The largest worst case of any call so far, cached or not, in USD.
    """

    def __init__(self, budget: Budget, paid_before: Iterable[Receipt] = (), seconds_before: float = 0) -> None:
        self.budget = budget
        self.paid = Tally()
        self.used = Tally()
        self.max_reservation = 0.0
        self._set_aside = Tally()
        self._by_role_and_model: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        self._in_flight = Tally()
        self._in_flight_by_model: Counter[str | None] = Counter()
        # For each model that has been paid for, the largest amount by which a call exceeded its worst case.
        self._overshoots: dict[str | None, float] = {}
        self._cached_replies = 0
        self._lost_tries = 0
        self._max_call_usd = 0.0
        self._started = time.monotonic() - seconds_before
        self._condition = threading.Condition()
        for receipt in paid_before:
            self._add_paid(receipt)

    @property
    def seconds(self) -> float:
        """How long the run has taken, with its time before a resume."""
        return time.monotonic() - self._started

    def seconds_left(self) -> float:
        """Returns the time until the budget's minutes are up, which is infinite if it sets none."""
        return 60 * self.budget.minutes - self.seconds if self.budget.minutes else math.inf

    def check_time(self) -> None:
        """Raises OutOfBudget once the minutes are up."""
        if self.budget.minutes and self.seconds_left() <= 0:
            raise OutOfBudget(Notice("budget.cap", cap=Notice("budget.limit_minutes", minutes=self.budget.minutes)))

    def spent(self) -> Spent:
        """Returns what has been paid so far, in all and for each model in each role."""
        with self._condition:
            shares = [
                Share(role=role, model=model or None, price_source=tally.price_source, **tally.figures())
                for (role, model), tally in sorted(self._by_role_and_model.items())
            ]
            figures = self.paid.figures()
            if self.used.unpriced:
                figures["usd"] = None
            return Spent(**figures, cached=self._cached_replies, seconds=round(self.seconds, 2), shares=shares)

    @contextmanager
    def reserve(self, model: str | None, costs: Sequence[float], is_guess: bool) -> Iterator[int]:
        """Reserves budget for one call while the `with` block runs. Raises OutOfBudget if the call does not fit.

        `costs` lists the worst case, in USD, of each way to make the call (such as with different output limits), the
        preferred way first. The first that fits is reserved, and its index is yielded. `is_guess` means that the user's
        own agent makes the call, so that its cost has no known bound.
        """
        with self._condition:
            self._condition.wait_for(lambda: not self._must_wait(model, costs[0], is_guess))
            amounts = [self._corrected(model, cost, is_guess) for cost in costs]
            choice = next((index for index, usd in enumerate(amounts) if not self._cap_exceeded_by(usd)), -1)
            reserved = amounts[choice]
            if cap := self._cap_exceeded_by(reserved):
                raise OutOfBudget(Notice("budget.cap", cap=cap))
            self._add_in_flight(model, 1, reserved)
        try:
            yield choice
        finally:
            with self._condition:
                self._add_in_flight(model, -1, -reserved)
                self._condition.notify_all()

    def pay(self, receipt: Receipt, reserved_usd: float) -> None:
        """Records a call that was made, and by how much its cost exceeded `reserved_usd`, if at all."""
        with self._condition:
            self._add_paid(receipt)
            if receipt.is_lost:
                self._lost_tries += 1
            self._overshoots[receipt.model] = max(self._overshoots.get(receipt.model, 0), receipt.usd - reserved_usd)

    def use(self, receipt: Receipt, worst_usd: float, *, cached: bool, first_use: bool) -> None:
        """Counts a reply that the run used, whether new or `cached`. Only its `first_use` adds to `used`."""
        with self._condition:
            self.max_reservation = max(self.max_reservation, worst_usd)
            if cached:
                self._cached_replies += 1
            if first_use:
                self.used.add(receipt)

    def set_aside(self, calls: int, usd: float) -> None:
        """Withholds this much of the budget from further calls. It replaces any amount that was set aside before."""
        with self._condition:
            self._set_aside = Tally(calls=calls, usd=usd)

    def _must_wait(self, model: str | None, worst_usd: float, is_guess: bool) -> bool:
        """Returns whether a call must wait for calls in flight to end, before it is admitted or refused."""
        # A worst case can be too low. So under a cap in USD, each model's first call runs alone, to measure the error.
        if self.budget.usd and model not in self._overshoots and self._in_flight_by_model[model]:
            return True
        # Calls in flight may fail, or cost less than they reserved, so one that does not fit yet waits for them.
        return bool(self._in_flight.calls and self._cap_exceeded_by(self._corrected(model, worst_usd, is_guess)))

    def _corrected(self, model: str | None, worst_usd: float, is_guess: bool) -> float:
        """Returns the USD to reserve for a call: its worst case, raised if earlier calls cost more than expected."""
        if is_guess:
            # The user's agent may spend anything, so it is taken to cost as much as the most expensive call so far.
            return max(worst_usd, self._max_call_usd)
        return worst_usd + OVERSHOOT_SAFETY * self._overshoots.get(model, 0)

    def _cap_exceeded_by(self, worst_usd: float) -> Notice | None:
        """Returns a description of the cap that one more call could exceed, or None if the call fits."""
        budget = self.budget
        committed = (self.paid, self._in_flight, self._set_aside)
        if budget.calls and sum(tally.calls for tally in committed) >= budget.calls:
            return Notice("budget.limit_calls", calls=budget.calls)
        # Lost tries do not count as calls, so that retries do not shorten a search. They have this separate bound.
        if budget.calls and self._lost_tries > budget.calls:
            return Notice("budget.limit_lost", calls=budget.calls, lost=self._lost_tries)
        if budget.usd and sum(tally.usd for tally in committed) + worst_usd > budget.usd:
            return Notice("budget.limit_usd", usd=budget.usd, worst=worst_usd)
        return None

    def _add_in_flight(self, model: str | None, calls: int, usd: float) -> None:
        self._in_flight_by_model[model] += calls
        self._in_flight.calls += calls
        self._in_flight.usd += usd

    def _add_paid(self, receipt: Receipt) -> None:
        self.paid.add(receipt)
        self._max_call_usd = max(self._max_call_usd, receipt.usd)
        self._by_role_and_model[receipt.role, receipt.model or ""].add(receipt)
