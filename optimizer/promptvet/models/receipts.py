"""What one call cost, and where it is counted."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from promptvet.experiment.schema import Experiment
from promptvet.models.prices import tariff_of
from promptvet.results import PriceSource
from promptvet_metrics.records import Transcript

LOST = {"lost": True}


@dataclass(frozen=True)
class Receipt:
    """One request that may be billed. `usd` is what it counts against the budget.

    A refusal, a malformed reply or a time-out has an `error`.
    """

    run: str
    role: str
    model: str | None
    reply: Transcript
    usd: float
    error: str | None = None
    price_source: PriceSource | None = None

    @property
    def is_lost(self) -> bool:
        """A try that may be billed though it gave no answer, as after a time-out. It is not one of the `calls`."""
        return bool(self.error) and self.reply.data == LOST


def priced(receipt: Receipt, settings: Experiment) -> Receipt:
    """At today's price. Without a price or the usage, it keeps the charge that it has."""
    tariff = tariff_of(settings.endpoint(receipt.model)) if receipt.model else None
    usd = tariff.of(receipt.reply) if tariff else None
    if tariff and usd is None and receipt.error and receipt.usd:
        # Shown at its worst case, or one time-out would leave the whole run's cost unknown.
        usd = receipt.usd
    charge, source = receipt.usd if usd is None else usd, tariff.source if tariff else None
    return replace(receipt, reply=replace(receipt.reply, usd=usd), usd=charge, price_source=source)


class Accounts(Protocol):
    """What the gateway needs of a run's ledger."""

    def reserve(self, model: str | None, costs: Sequence[float], is_guess: bool) -> AbstractContextManager[int]: ...

    def pay(self, receipt: Receipt, reserved_usd: float) -> None: ...

    def use(self, receipt: Receipt, worst_usd: float, *, cached: bool, first_use: bool) -> None: ...

    def seconds_left(self) -> float: ...

    def check_time(self) -> None: ...
