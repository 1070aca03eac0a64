"""Model prices (`Pricing`), and the record of what one request cost (`Receipt`).

A model's price is the `price` in the experiment file, or else its list price with the surcharges that a request incurs.
The gateway uses prices to reserve a request's worst-case cost, and to write a receipt afterwards. It gives each receipt
to the run's ledger, which enforces the budget. `Accounts` is the ledger's interface.

A reply has two costs. The receipt has what was billed. The reply itself has what it costs without the provider's prompt
cache, and comparisons use that, since whether a cache was warm depends on the order and the timing of the calls.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from promptvet.config.settings import Model, Settings
from promptvet.models.price_list import Rates, list_rates
from promptvet.notices import Notice
from promptvet.results import PriceSource
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message

MILLION = 1e6
LOST = {"lost": True}
"""The `data` of the reply on a receipt whose try was lost. See `Receipt.is_lost`."""

# What Claude charges to write to its prompt cache for five minutes or an hour, as multiples of the price of input.
CLAUDE_CACHE_WRITE = 1.25
HOUR_CACHE_WRITE = 2
# Anthropic, OpenAI and Vertex charge this multiple of every price for a request that must stay in one region.
REGIONAL = 1.1
# The parameters that choose a level of service, and the levels that never cost more than the standard one.
_SERVICE_PARAMS = ("service_tier", "speed", "serviceTier", "performanceConfig")
_STANDARD_LEVELS = (None, "auto", "default", "standard", "standard_only", "on_demand")
# The parameters with which a provider does work that the request does not bound, or calls another model.
_UNBOUNDED_PARAMS = (
    *("web_search_options", "enable_search", "search_parameters", "plugins", "mcp_servers", "container"),
    *("fallbacks", "models"),
)
# The parameters that ask for several replies, each of which is billed up to the limit.
_REPLY_COUNTS = ("best_of", "candidateCount", "candidate_count")
_SEARCHING_MODELS = re.compile(r":online$|-search-(preview|api)|deep-research|groq/compound|perplexity/sonar")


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
        usd: The charge against the budget, with any reads and writes of the prompt cache. If the true cost is unknown,
            this is an estimate and `reply.usd` may be None.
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


def priced(receipt: Receipt, pricing: Pricing | None) -> Receipt:
    """Returns the receipt at these prices. Without a price or token counts, its existing charge is kept."""
    reply = receipt.reply
    billed = uncached = None
    if pricing:
        billed = pricing.of(reply)
        uncached = pricing.of(replace(reply, cached_input_tokens=None, cache_write_tokens=None))
        if billed is None and receipt.error and receipt.usd:
            # A failed request is reported at its worst-case cost, or one time-out would leave the run's cost unknown.
            uncached = receipt.usd
    return replace(
        receipt,
        reply=replace(reply, usd=uncached),
        usd=receipt.usd if billed is None else billed,
        price_source=pricing.source if pricing else None,
    )


def repriced(receipt: Receipt, settings: Settings) -> Receipt:
    """Returns a stored receipt at the experiment's current prices."""
    if not receipt.model:
        return priced(receipt, None)
    model = settings.endpoint(receipt.model)
    params = settings.agent_params(receipt.model) if receipt.role == "agent" else model.params
    return priced(receipt, pricing_of(model, params))


def pricing_of(model: Model, params: Mapping[str, Any] = {}, messages: Sequence[Message] = ()) -> Pricing | None:
    """Returns the prices of a request with these parameters and messages, or None if they are unknown.

    The experiment's own `price` is taken to include any surcharge for a level of service or a region.
    """
    source: PriceSource = "experiment" if model.price else "table"
    if model.price:
        usual = {"cache_write": CLAUDE_CACHE_WRITE * model.price.input} if "claude" in model.name.lower() else {}
        tiers = [Rates.of(**usual | model.price.model_dump(exclude_none=True))]
    elif model.base_url or model.command:
        # The same weights cost something else on another server.
        return None
    else:
        tiers = _list_tiers(model.name, params)
    if _caches_for_an_hour([params, *messages]):
        tiers = [replace(tier, cache_write=max(tier.cache_write, HOUR_CACHE_WRITE * tier.input)) for tier in tiers]
    if params.get("enable_thinking"):
        # Not every reply says how much of it was thinking.
        tiers = [replace(tier, output=tier.thinking_output) for tier in tiers]
    return Pricing(source, tuple(tiers)) if tiers else None


def cap_obstacle(model: Model, params: Mapping[str, Any]) -> Notice | None:
    """Returns why `budget.usd` could not be kept if the model were sent these parameters, or None if it can."""
    tools = params.get("tools") or ()
    has_server_tools = any(not isinstance(tool, dict) or not {"function", "input_schema"} & set(tool) for tool in tools)
    unbounded = ["tools"] if has_server_tools else [name for name in _UNBOUNDED_PARAMS if params.get(name)]
    gemini_config = params.get("generationConfig") or params.get("generation_config")
    nested = {**params, **(gemini_config if isinstance(gemini_config, dict) else {})}
    unbounded += [name for name in _REPLY_COUNTS if nested.get(name) not in (None, 1)]
    if unbounded or _SEARCHING_MODELS.search(model.name):
        return Notice("budget.unbounded", cause=[*unbounded, model.name][0])
    if pricing_of(model, params):
        return None
    if pricing_of(model):
        return Notice("budget.unpriced_level", params=", ".join(_service_levels(params)))
    return Notice("budget.unpriced")


def _list_tiers(name: str, params: Mapping[str, Any]) -> list[Rates]:
    """Returns a model's list prices for the level of service and the region that a request asks for."""
    levels = _service_levels(params)
    tiers = list_rates(name, tuple(levels.items()))
    if not tiers and levels == {"service_tier": "flex"}:
        # It is a discount, so the standard price is a safe one.
        tiers = list_rates(name)
    if not _is_regional(name, params):
        return list(tiers)
    return [
        Rates(**{key: REGIONAL * rate for key, rate in vars(tier).items()} | {"above": tier.above}) for tier in tiers
    ]


def _service_levels(params: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(params[name]) for name in _SERVICE_PARAMS if params.get(name) not in _STANDARD_LEVELS}


def _is_regional(name: str, params: Mapping[str, Any]) -> bool:
    """Returns whether a request pays the surcharge for a region. On Bedrock, that is in the list price."""
    if name.startswith("vertex"):
        location = os.environ.get("VERTEXAI_LOCATION") or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        return location.strip() != "global" and not re.search(r"gemini-2|claude-3", name)
    if name.startswith("openai/"):
        return any(".api.openai.com" in os.environ.get(f"OPENAI_{end}", "") for end in ("API_BASE", "BASE_URL"))
    return params.get("inference_geo") not in (None, "global")


def _caches_for_an_hour(value: Any) -> bool:
    """Returns whether any part of a request has a cache marker such as `cache_control: {ttl: 1h}`."""
    if isinstance(value, dict):
        return value.get("ttl") == "1h" or _caches_for_an_hour([*value.values()])
    return isinstance(value, list) and any(map(_caches_for_an_hour, value))
