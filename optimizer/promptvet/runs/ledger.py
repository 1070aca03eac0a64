"""The ledger: counts what a run spends, and refuses a call that could pass its budget."""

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
    """The sums over some calls. It is `unpriced` if the cost of any of them is unknown."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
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
        self.price_source = receipt.price_source

    def figures(self) -> dict[str, Any]:
        """Returns the sums as a result shows them."""
        return {
            "calls": self.calls,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "usd": None if self.unpriced else round(self.usd, 10),
        }


class Ledger:
    """A run's spending against its budget. It is safe to share among threads.

    Each call first `reserve`s its worst case, and then `pay`s what it cost. A resumed run starts from what was
    `paid_before`, and from the `seconds_before`.

    Attributes:
        paid: What the run's calls cost.
        used: What they would have cost with an empty cache. The search plans by this, so neither a warm cache nor a
            resume changes where it goes.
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
        # For each model that has been paid for, the most by which a call passed its worst case.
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
        """Holds room for one call while the block runs. Raises OutOfBudget if there is none.

        `costs` are the worst cases of the ways to make the call, with the preferred one first. It holds the first that
        fits, and yields its index. They are a guess if the user's own agent makes the call.
        """
        with self._condition:
            self._condition.wait_for(lambda: not self._must_wait(model, costs[0], is_guess))
            amounts = [self._corrected(model, cost, is_guess) for cost in costs]
            choice = next((index for index, usd in enumerate(amounts) if not self._cap_passed_by(usd)), -1)
            reserved = amounts[choice]
            if cap := self._cap_passed_by(reserved):
                raise OutOfBudget(Notice("budget.cap", cap=cap))
            self._add_in_flight(model, 1, reserved)
        try:
            yield choice
        finally:
            with self._condition:
                self._add_in_flight(model, -1, -reserved)
                self._condition.notify_all()

    def pay(self, receipt: Receipt, reserved_usd: float) -> None:
        """Counts a call that was made, and notes by how much it passed its worst case, `reserved_usd`."""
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
        """Keeps so much of the budget from being spent, in place of what was kept before."""
        with self._condition:
            self._set_aside = Tally(calls=calls, usd=usd)

    def _must_wait(self, model: str | None, worst_usd: float, is_guess: bool) -> bool:
        # A worst case can be wrong, so under a cap in USD each model's first call goes alone, and shows by how much.
        if self.budget.usd and model not in self._overshoots and self._in_flight_by_model[model]:
            return True
        # Calls in flight may fail, or cost less than they reserved, so one that does not fit yet waits for them.
        return bool(self._in_flight.calls and self._cap_passed_by(self._corrected(model, worst_usd, is_guess)))

    def _corrected(self, model: str | None, worst_usd: float, is_guess: bool) -> float:
        """Returns a call's worst case, raised by what earlier calls have shown."""
        if is_guess:
            # The user's agent may spend anything, so it is taken to cost as much as the most expensive call so far.
            return max(worst_usd, self._max_call_usd)
        return worst_usd + OVERSHOOT_SAFETY * self._overshoots.get(model, 0)

    def _cap_passed_by(self, worst_usd: float) -> Notice | None:
        """Returns the cap that one more call could pass, or None if it fits."""
        budget = self.budget
        committed = (self.paid, self._in_flight, self._set_aside)
        if budget.calls and sum(tally.calls for tally in committed) >= budget.calls:
            return Notice("budget.limit_calls", calls=budget.calls)
        # Lost tries take nothing from a search that gets its answers in the end, but must not run on without a bound.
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
