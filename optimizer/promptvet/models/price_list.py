"""Looks up a provider's list price for a model, offline.

Prices come from the data that is installed with genai-prices. `price_list.csv` goes over those. It has what the library
lacks: some providers, such as DashScope and Volcengine, some of their models' other names, and some higher tiers.
"""

import csv
import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptvet.models.providers import OTHER_SPELLINGS

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

# The library's id for each provider that it has prices for.
_LIBRARY_IDS = {
    "anthropic": "anthropic",
    "azure": "azure",
    "bedrock": "aws",
    "cerebras": "cerebras",
    "deepseek": "deepseek",
    "fireworks": "fireworks",
    "gemini": "google",
    "groq": "groq",
    "minimax": "minimax",
    "mistral": "mistral",
    "moonshotai": "moonshotai",
    "openai": "openai",
    "openrouter": "openrouter",
    "together": "together",
    "vertex_ai": "google",
    "xai": "x-ai",
    "zai": "zai",
    "zhipu": "zhipuai",
}
# The end of a name that picks a snapshot of a model, and not another model: "-20250929-v1:0", "@001", "-preview".
_SNAPSHOT = re.compile(r"([-@](latest|preview|default|v\d|\d{3,}|\d\d-\d\d(\d\d)?)|:\d)+$")
# The library gives these regions of Bedrock the lower prices of its US regions.
_COSTS_MORE_THAN_LISTED = re.compile(r"bedrock/(us-gov\.|(eu|apac|ca|jp|au|in)\.(?!anthropic))")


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

    @classmethod
    def of(cls, **given: float) -> "Rates":
        """Returns the rates that are given. Those of the cache default to `input`, and that of thinking to `output`."""
        usual = {"cached_input": given["input"], "cache_write": given["input"], "thinking_output": given["output"]}
        return cls(**usual | given)


@cache
def list_rates(name: str, options: tuple[tuple[str, str], ...] = ()) -> tuple[Rates, ...]:
    """Returns the tiers of a model such as "openai/gpt-4o", from the shortest requests up. Empty if it is not listed.

    `options` are those with a price of their own, as in `(("service_tier", "priority"),)`. Each must be listed too.
    """
    prefix, _, model_id = name.lower().partition("/")
    provider = "vertex_ai" if prefix.startswith("vertex") else OTHER_SPELLINGS.get(prefix, prefix)
    if _COSTS_MORE_THAN_LISTED.match(name):
        return ()
    if tiers := _own_list().get(f"{provider}/{model_id}"):
        return () if options else tuple(tiers)
    library_id = _LIBRARY_IDS.get(provider)
    if provider == "huggingface":
        # Its price is that of the host which is named after a colon.
        model_id, _, host = model_id.partition(":")
        library_id = f"huggingface_{host}"
    model = _find(library_id, model_id, may_be_resold=not options) if library_id else None
    if not model:
        return ()
    conditions = [variant.when for variant in model.price_variants or ()]
    if any(dict([option]) not in conditions for option in options):
        return ()
    # A price that depends on the hour is taken at its peak, so that the time of a call decides no comparison.
    now = datetime.now(UTC)
    by_hour = [_tiers(model.get_prices(now.replace(hour=hour), dict(options)), model_id) for hour in range(24)]
    return max(by_hour, key=lambda tiers: [tier.output for tier in tiers])


def _find(library_id: str, model_id: str, may_be_resold: bool) -> "ModelInfo | None":
    """Returns the library's entry for this very model. A cloud that resells one has only its standard price."""
    from genai_prices.data import providers

    provider = next((provider for provider in providers if provider.id == library_id), None)
    model = provider.find_model(model_id, all_providers=providers if may_be_resold else None) if provider else None
    if not model:
        return None
    # The library matches many names by their start, and so would give a later "-pro" the price of the plain model.
    stem = _SNAPSHOT.sub("", model_id)
    has_unknown_end = model.is_match(f"{model_id}?") and model.is_match(stem[:-1])
    return None if has_unknown_end and not model_id.endswith(model.id.lower()) else model


def _tiers(price: "ModelPrice", model_id: str) -> tuple[Rates, ...]:
    """Returns the library's prices as tiers. Empty unless the model is billed by the token alone."""
    if price.requests_kcount or not (price.input_mtok or model_id.endswith(":free")):
        return ()
    fields: dict[str, Any] = {
        "input": price.input_mtok or 0,
        "output": price.output_mtok or 0,
        "cached_input": price.cache_read_mtok,
        "cache_write": price.cache_write_mtok,
        "thinking_output": price.output_reasoning_mtok,
    }

    def rate(field: Any, above: int) -> float:
        if not hasattr(field, "tiers"):
            return float(field)
        return float([field.base, *(tier.price for tier in field.tiers if tier.start <= above)][-1])

    starts = {0, *(tier.start for field in fields.values() for tier in getattr(field, "tiers", ()))}
    return tuple(
        Rates.of(above=above, **{name: rate(field, above) for name, field in fields.items() if field is not None})
        for above in sorted(starts)
    )


@cache
def _own_list() -> dict[str, list[Rates]]:
    """Reads `price_list.csv`, which has a row for each tier of the `models` that share a price."""
    tiers = defaultdict(list)
    lines = Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        provider, models = row.pop("provider"), row.pop("models")
        for model in models.lower().split():
            tiers[f"{provider}/{model}"].append(Rates.of(**{name: float(cell) for name, cell in row.items() if cell}))
    return tiers
