"""What a model's tokens cost: at the user's `price`, or else at its provider's list price."""

import re
from dataclasses import dataclass
from functools import cache

from promptvet.experiment.models import Model, Price
from promptvet.models.price_table import Row, row_for
from promptvet.results import PriceSource
from promptvet_metrics.records import Transcript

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
class Tariff:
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


_listed: dict[str, Tariff | None] = {}


def tariff_of(model: Model) -> Tariff | None:
    if model.price:
        return _own(model.price)
    if not (row := row_for(model)) or model.name in _ROUTERS:
        return None
    if model.name not in _listed:
        _listed[model.name] = _from_row(row)
    return _listed[model.name]


@cache
def _own(price: Price) -> Tariff:
    cached, written = (price.input if each is None else each for each in (price.cached_input, price.cache_write))
    return Tariff("experiment", (Rates(price.input, cached, written, price.output, price.output),))


def _from_row(row: Row) -> Tariff | None:
    """The table writes a price that rises with the input's length in two ways."""
    tiers = {each["range"][0]: each for each in row.get("tiered_pricing", [])} or {0: row}
    for found in filter(None, map(_LONG_INPUT.fullmatch, row)):
        tiers[1000 * int(found[2])] = row | {
            key.removesuffix(found[1]): row[key] for key in row if key.endswith(found[1])
        }
    if 0 not in tiers or not all({"input_cost_per_token", "output_cost_per_token"} <= set(t) for t in tiers.values()):
        return None
    return Tariff("table", tuple(_rates(tiers[above], above) for above in sorted(tiers)))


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
