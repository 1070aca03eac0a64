"""Model prices (`Pricing`), and the record of what one request cost (`Receipt`).

A model's price is the `price` in the experiment file, or else its list price in the table that is installed with DSPy.
The gateway uses prices to reserve a request's worst-case cost, and to write a receipt afterwards. It gives each receipt
to the run's ledger, which enforces the budget. `Accounts` is the ledger's interface.
"""

import gzip
import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from promptvet.config.settings import Model, Price, Settings
from promptvet.models.providers import OTHER_SPELLINGS, PROVIDERS
from promptvet.results import PriceSource
from promptvet_metrics import Transcript

Row = dict[str, Any]
"""A model's entry in the price table that is installed with DSPy."""

MILLION = 1e6
LOST = {"lost": True}
"""The `data` of the reply on a receipt whose try was lost. See `Receipt.is_lost`."""

# The providers that the price table has under a different name.
_SPELLINGS_IN_TABLE = {"fireworks": "fireworks_ai", "moonshotai": "moonshot", "together": "together_ai"}
_LONG_INPUT_KEY = re.compile(r"input_cost_per_token(?P<suffix>_above_(?P<thousands>\d+)k_tokens)")
# Models that forward each request to some other model, whose price applies. The table wrongly lists them as free.
_ROUTERS = ("azure/model-router",)


@dataclass(frozen=True)
class Rates:
    """One tier of prices, in USD per million tokens. It applies to requests with more than `above` input tokens.

    `cached_input` and `cache_write` are for input that the provider reads from or writes to its prompt cache.
    `thinking_output` replaces `output` for the whole of a reply that has any thinking, which is how Qwen bills.
    """

    input: float
    cached_input: float
    cache_write: float
    output: float
    thinking_output: float
    above: float = 0


@dataclass(frozen=True)
class Pricing:
    """A model's prices, and where they come from. `tiers` run from the shortest requests to the longest.

    Example: at $2 for input and $10 for output, a reply with 1,000 input tokens and 10 output tokens costs $0.0021.
    """

    source: PriceSource
    tiers: tuple[Rates, ...]

    @property
    def is_free(self) -> bool:
        """Whether every call costs nothing."""
        return not any(tier.input or tier.cache_write or tier.output for tier in self.tiers)

    def of(self, reply: Transcript) -> float | None:
        """Returns a reply's cost in USD, or None if it came without its usage and the model is not free."""
        if reply.input_tokens is None or reply.output_tokens is None:
            return 0 if self.is_free else None
        rates = self._tiers_reached(reply.input_tokens)[-1]
        cached = min(reply.cached_input_tokens or 0, reply.input_tokens)
        written = min(reply.cache_write_tokens or 0, reply.input_tokens - cached)
        uncached = reply.input_tokens - cached - written
        input_cost = uncached * rates.input + cached * rates.cached_input + written * rates.cache_write
        output_cost = reply.output_tokens * (rates.thinking_output if reply.reasoning_tokens else rates.output)
        return (input_cost + output_cost) / MILLION

    def most(self, input_tokens: int, output_tokens: int) -> float:
        """Returns the worst-case cost in USD of a request with at most these numbers of tokens."""
        tiers = self._tiers_reached(input_tokens)
        input_rate = max(max(tier.input, tier.cached_input, tier.cache_write) for tier in tiers)
        output_rate = max(max(tier.output, tier.thinking_output) for tier in tiers)
        return (input_tokens * input_rate + output_tokens * output_rate) / MILLION

    def _tiers_reached(self, input_tokens: int) -> list[Rates]:
        return [tier for tier in self.tiers if not tier.above or input_tokens > tier.above]


@dataclass(frozen=True)
class Receipt:
    """The record of one request that may be billed: its reply or its error, and its cost.

    Attributes:
        run: The id of the run that made the request or used the reply.
        role: What the model was called as, such as "agent" or "judge".
        model: The model's key under `models` in the experiment file, or None for an agent that names no model.
        usd: The charge against the budget. If the true cost is unknown, this is an estimate and `reply.usd` may be
            None.
        error: Why there is no answer, after a refusal, a malformed reply or a time-out.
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
        """Whether the request may be billed though no reply arrived, as after a time-out. It counts as no call."""
        return bool(self.error) and self.reply.data == LOST


class Accounts(Protocol):
    """What the gateway needs of a run's ledger."""

    def reserve(self, model: str | None, costs: Sequence[float], is_guess: bool) -> AbstractContextManager[int]:
        """Reserves the first of `costs` that fits the budget, and yields its index. Raises OutOfBudget if none fits."""
        ...

    def pay(self, receipt: Receipt, reserved_usd: float) -> None:
        """Records a request that was sent."""
        ...

    def use(self, receipt: Receipt, worst_usd: float, *, cached: bool, first_use: bool) -> None:
        """Records that the run used a reply, whether it was sent for or came from the cache."""
        ...

    def seconds_left(self) -> float:
        """Returns the time left under the budget's cap on minutes."""
        ...

    def check_time(self) -> None:
        """Raises OutOfBudget if no time is left."""
        ...


def priced(receipt: Receipt, settings: Settings) -> Receipt:
    """Returns the receipt at the current prices. Without a price or token counts, its existing charge is kept."""
    pricing = pricing_of(settings.endpoint(receipt.model)) if receipt.model else None
    usd = pricing.of(receipt.reply) if pricing else None
    if pricing and usd is None and receipt.error and receipt.usd:
        # A failed request is reported at its worst-case cost, or one time-out would leave the run's cost unknown.
        usd = receipt.usd
    return replace(
        receipt,
        reply=replace(receipt.reply, usd=usd),
        usd=receipt.usd if usd is None else usd,
        price_source=pricing.source if pricing else None,
    )


def pricing_of(model: Model) -> Pricing | None:
    """Returns the price that the experiment gives a model, or else its list price, or None if it has neither."""
    if model.price:
        return _experiment_pricing(model.price)
    if not row_for(model) or model.name in _ROUTERS:
        return None
    return _list_pricing(model.name)


def row_for(model: Model) -> Row:
    """Returns the model's row in the price table.

    It is empty unless a provider lists this very name, since the same weights cost something else on another server.
    """
    return {} if model.base_url or model.command else _row(model.name)


@cache
def _experiment_pricing(price: Price) -> Pricing:
    rates = Rates(
        input=price.input,
        cached_input=price.input if price.cached_input is None else price.cached_input,
        cache_write=price.input if price.cache_write is None else price.cache_write,
        output=price.output,
        thinking_output=price.output,
    )
    return Pricing("experiment", (rates,))


@cache
def _list_pricing(name: str) -> Pricing | None:
    return _from_row(_row(name))


@cache
def _row(name: str) -> Row:
    """Returns the table's row for a name such as "openai/gpt-4o", following any alias. Empty if there is none."""
    prefix, _, model_id = name.partition("/")
    provider = OTHER_SPELLINGS.get(prefix, prefix)
    # A provider that takes no API key, such as Ollama, is a server that the user runs, and has no list price.
    if provider not in PROVIDERS or not PROVIDERS[provider].key_variables:
        return {}
    provider = _SPELLINGS_IN_TABLE.get(provider, provider)
    table = _table()
    for key in (f"{provider}/{model_id}", model_id):
        row = table.get(table.get(key, {}).get("alias_of", key), {})
        if row.get("litellm_provider") == provider and row.get("mode") in ("chat", "responses", "embedding"):
            return row
    return {}


@cache
def _table() -> dict[str, Row]:
    """Reads DSPy's price table from its file. Importing DSPy for it would take several times as long."""
    dspy = find_spec("dspy")
    assert dspy and dspy.origin
    path = Path(dspy.origin).parent / "clients" / "model_metadata" / "snapshot.json.gz"
    table: dict[str, Row] = json.loads(gzip.decompress(path.read_bytes()))
    return table


def _from_row(row: Row) -> Pricing | None:
    """Returns a row's prices, or None if they are incomplete.

    The table has two ways to write a price that rises with the input's length: a list in `tiered_pricing`, and keys
    with a suffix such as `_above_200k_tokens`.
    """
    tiers = {tier["range"][0]: tier for tier in row.get("tiered_pricing", [])} or {0: row}
    for name in row:
        if match := _LONG_INPUT_KEY.fullmatch(name):
            suffix = match["suffix"]
            higher_prices = {key.removesuffix(suffix): row[key] for key in row if key.endswith(suffix)}
            tiers[1000 * int(match["thousands"])] = row | higher_prices
    is_complete = all("input_cost_per_token" in tier and "output_cost_per_token" in tier for tier in tiers.values())
    if 0 not in tiers or not is_complete:
        return None
    return Pricing("table", tuple(_rates(tiers[above], above) for above in sorted(tiers)))


def _rates(row: Row, above: float) -> Rates:
    def per_million(*keys: str) -> float:
        """Returns the first non-zero price. A cache price of 0 means "no surcharge" or "not offered", not "free"."""
        return round(MILLION * next((float(row[key]) for key in keys if row.get(key)), 0), 9)

    return Rates(
        input=per_million("input_cost_per_token"),
        cached_input=per_million(
            "cache_read_input_token_cost", "input_cost_per_token_cache_hit", "input_cost_per_token"
        ),
        cache_write=per_million("cache_creation_input_token_cost", "input_cost_per_token"),
        output=per_million("output_cost_per_token"),
        thinking_output=per_million("output_cost_per_reasoning_token", "output_cost_per_token"),
        above=above,
    )
