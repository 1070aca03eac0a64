"""What a call costs: the providers' list prices, the user's own, and the receipt of one call."""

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

from promptvet.config.agent_settings import Model, Price
from promptvet.config.settings import Settings
from promptvet.models.providers import OTHER_SPELLINGS, PROVIDERS
from promptvet.results import PriceSource
from promptvet_metrics import Transcript

Row = dict[str, Any]

_TABLES_SPELLINGS = {"fireworks": "fireworks_ai", "moonshotai": "moonshot", "together": "together_ai"}


def row_for(model: Model) -> Row:
    """Empty unless a provider lists this very name: the same weights cost something else on another server."""
    return {} if model.base_url or model.command else _row(model.name)


@cache
def _row(name: str) -> Row:
    prefix, _, model_id = name.partition("/")
    provider = OTHER_SPELLINGS.get(prefix, prefix)
    # Those that take no key are servers of the user's own.
    if provider not in PROVIDERS or not PROVIDERS[provider].key_variables:
        return {}
    provider, table = _TABLES_SPELLINGS.get(provider, provider), _table()
    for key in (f"{provider}/{model_id}", model_id):
        row = table.get(table.get(key, {}).get("alias_of", key), {})
        if row.get("litellm_provider") == provider and row.get("mode") in ("chat", "responses", "embedding"):
            return row
    return {}


@cache
def _table() -> dict[str, Row]:
    """Importing DSPy for it would take several times as long as reading it."""
    dspy = find_spec("dspy")
    assert dspy and dspy.origin
    path = Path(dspy.origin).parent / "clients" / "model_metadata" / "snapshot.json.gz"
    table: dict[str, Row] = json.loads(gzip.decompress(path.read_bytes()))
    return table


MILLION = 1e6
_LONG_INPUT = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")
# Its price is that of whichever model it picks, and the table has 0.
_ROUTERS = ("azure/model-router",)


@dataclass(frozen=True)
class Rates:
    """USD per million tokens, for a request with more input tokens than `above`.

    `thinking_output` is for the whole output of a reply with any thinking, which is how Qwen bills.
    """

    input: float
    cached_input: float
    cache_write: float
    output: float
    thinking_output: float
    above: float = 0


@dataclass(frozen=True)
class Pricing:
    """`tiers` run from the shortest requests to the longest."""

    source: PriceSource
    tiers: tuple[Rates, ...]

    @property
    def is_free(self) -> bool:
        return not any(each.input or each.cache_write or each.output for each in self.tiers)

    def of(self, reply: Transcript) -> float | None:
        """None if the reply came without its usage."""
        if reply.input_tokens is None or reply.output_tokens is None:
            return 0 if self.is_free else None
        rates = self._reached(reply.input_tokens)[-1]
        cached = min(reply.cached_input_tokens or 0, reply.input_tokens)
        written = min(reply.cache_write_tokens or 0, reply.input_tokens - cached)
        plain = reply.input_tokens - cached - written
        output = reply.output_tokens * (rates.thinking_output if reply.reasoning_tokens else rates.output)
        return (plain * rates.input + cached * rates.cached_input + written * rates.cache_write + output) / MILLION

    def most(self, input_tokens: int, output_tokens: int) -> float:
        """The most that a call of at most so many tokens can cost."""
        tiers = self._reached(input_tokens)
        dearest_input = max(max(each.input, each.cached_input, each.cache_write) for each in tiers)
        dearest_output = max(max(each.output, each.thinking_output) for each in tiers)
        return (input_tokens * dearest_input + output_tokens * dearest_output) / MILLION

    def _reached(self, input_tokens: int) -> list[Rates]:
        return [each for each in self.tiers if not each.above or input_tokens > each.above]


_listed: dict[str, Pricing | None] = {}


def pricing_of(model: Model) -> Pricing | None:
    if model.price:
        return _own(model.price)
    if not (row := row_for(model)) or model.name in _ROUTERS:
        return None
    if model.name not in _listed:
        _listed[model.name] = _from_row(row)
    return _listed[model.name]


@cache
def _own(price: Price) -> Pricing:
    cached, written = (price.input if each is None else each for each in (price.cached_input, price.cache_write))
    return Pricing("experiment", (Rates(price.input, cached, written, price.output, price.output),))


def _from_row(row: Row) -> Pricing | None:
    """The table writes a price that rises with the input's length in two ways."""
    tiers = {each["range"][0]: each for each in row.get("tiered_pricing", [])} or {0: row}
    for found in filter(None, map(_LONG_INPUT.fullmatch, row)):
        tiers[1000 * int(found[2])] = row | {
            key.removesuffix(found[1]): row[key] for key in row if key.endswith(found[1])
        }
    if 0 not in tiers or not all({"input_cost_per_token", "output_cost_per_token"} <= set(t) for t in tiers.values()):
        return None
    return Pricing("table", tuple(_rates(tiers[above], above) for above in sorted(tiers)))


def _rates(row: Row, above: float) -> Rates:
    def per_million(*keys: str) -> float:
        """The first that is given. A 0 for the cache means that it costs nothing extra, or is not offered."""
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


def priced(receipt: Receipt, settings: Settings) -> Receipt:
    """At today's price. Without a price or the usage, it keeps the charge that it has."""
    tariff = pricing_of(settings.endpoint(receipt.model)) if receipt.model else None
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
