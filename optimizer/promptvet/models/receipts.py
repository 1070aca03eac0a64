"""What one call cost, and where it is counted."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from promptvet.experiment.schema import Experiment
from promptvet_metrics.records import Transcript


@dataclass(frozen=True)
class Receipt:
    """One answered call. `usd` is what it counts against the budget. A refusal or a malformed reply has an `error`."""

    run: str
    role: str
    model: str | None
    reply: Transcript
    usd: float
    error: str | None = None


def priced(receipt: Receipt, settings: Experiment) -> Receipt:
    """At today's price. Without a price or the usage, it keeps the charge that it has."""
    price, reply = settings.endpoint(receipt.model).price if receipt.model else None, receipt.reply
    if not price or reply.input_tokens is None or reply.output_tokens is None:
        return replace(receipt, reply=replace(reply, usd=None))
    usd = price.of(reply.input_tokens, reply.output_tokens)
    return replace(receipt, reply=replace(reply, usd=usd), usd=usd)


class Accounts(Protocol):
    """What the gateway needs of a run's ledger."""

    def reserve(self, worst_usd: float, is_guess: bool) -> AbstractContextManager[None]: ...

    def pay(self, receipt: Receipt) -> None: ...

    def use(self, receipt: Receipt, worst_usd: float, *, cached: bool, first_use: bool) -> None: ...

    def seconds_left(self) -> float: ...

    def check_time(self) -> None: ...
