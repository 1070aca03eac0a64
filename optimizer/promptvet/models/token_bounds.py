"""The most tokens that a request can be billed, which is what the gateway reserves under `budget.usd`.

The input is bounded by its bytes and its pictures. The output is bounded by the request's limit, except where thinking
comes on top of that. `reply_limits` adds a limit to a request that needs one.
"""

import base64
import re
from functools import lru_cache
from typing import Literal

from promptvet.config.settings import Model
from promptvet.errors import CaseError
from promptvet.models.apis.chat import parts_of
from promptvet.models.backend import Json, max_tokens
from promptvet.models.prices import Pricing
from promptvet.models.routing import endpoint_of, model_id, prefix_of, provider_of
from promptvet.notices import Notice
from promptvet_metrics.attachments import page_count
from promptvet_metrics.records import Message, as_text

# The lowest limit that promptvet chooses, and what a `command` is taken to write.
MIN_TOKENS = 1024
# Providers add instructions of their own to a request with tools.
TOOLS_PREAMBLE_TOKENS = 700
# The most tokens that a picture is billed as. GPT-4o mini counts many more, each of them cheaper.
PICTURE_TOKENS = 16_384
MINI_PICTURE_TOKENS = 50_000
# Thinking that no parameter can bound is assumed to stop here.
UNBOUNDED_THINKING_TOKENS = 32_768

# These match a model's name and address. Only DashScope serves Qwen's commercial models, and only Volcengine Doubao.
_DASHSCOPE = re.compile(r"dashscope|aliyuncs\.com|qwen[\d.]*-(max|plus|flash|turbo)")
_VOLCENGINE = re.compile(r"volcengine/|volces\.com|bytepluses\.com|doubao")
# These match its id. Any other model at those two providers may think without being asked.
_THINKS_IF_ASKED = re.compile(
    r"^qwen(-|2|3-(max|coder|vl|omni))(?!.*thinking)|instruct|doubao-(1.5-)?(pro|lite|vision)"
)
_HAS_NO_THINKING_BUDGET = re.compile(r"qwq|qvq|deepseek|minimax")


def output_limit(model: Model, params: Json) -> int | None:
    """Returns the most output tokens that a request allows. None if it sets no limit."""
    endpoint = endpoint_of(model)
    if endpoint and endpoint.provider.api != "chat":
        from promptvet.models.apis import conversion

        return conversion.output_limit(endpoint, params)
    # Qwen's thinking has a budget beside the answer's.
    limit, thinking = max_tokens(params), params.get("thinking_budget")
    return limit + thinking if limit and isinstance(thinking, int) and thinking > 0 else limit


def needs_a_limit(model: Model, pricing: Pricing, params: Json) -> bool:
    """Returns whether `budget.usd` can only be enforced by adding a token limit to these parameters.

    Many servers ignore `max_completion_tokens`, so one that is not known to read it gets `max_tokens` too.
    """
    if model.command or pricing.is_free:
        return False
    provider = provider_of(model)
    is_read = not provider or provider.limit_param or _VOLCENGINE.search(_origin(model))
    has_limit = max_tokens(params) if is_read else max_tokens({"max_tokens": params.get("max_tokens")})
    return not has_limit or thinking_param(model, params) is not None


def max_input_tokens(messages: list[Message], params: Json, model_name: str = "") -> int:
    """Returns an upper bound on a request's input tokens. No tokenizer makes more tokens than there are bytes."""
    tokens = len(as_text([messages, params]).encode())
    for part in (part for message in messages for part in parts_of(message)):
        match part:
            case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}}:
                each_picture = MINI_PICTURE_TOKENS if "gpt-4o-mini" in model_name else PICTURE_TOKENS
                tokens += _pages(url) * each_picture - len(url)
    return tokens + TOOLS_PREAMBLE_TOKENS if params.get("tools") else tokens


def max_output_tokens(model: Model, params: Json, unlimited: int) -> int:
    """Returns the most output tokens that a request can be billed. `unlimited` is assumed if it has no limit."""
    if model.command:
        return MIN_TOKENS
    limit = output_limit(model, params) or unlimited
    return limit + UNBOUNDED_THINKING_TOKENS if _thinks_beyond_the_limit(model, params) else limit


def _thinks_beyond_the_limit(model: Model, params: Json) -> bool:
    """Returns whether thinking comes on top of the limit, which at xAI, DashScope and Volcengine is for the answer."""
    origin, name = _origin(model), model_id(model).lower()
    is_off = params.get("reasoning_effort") == "none"
    # Only under the provider's own prefix is that parameter rewritten as its switch for thinking.
    is_switched_off = is_off and not model.base_url and prefix_of(model) in ("dashscope", "volcengine")
    if origin.startswith("xai/") or "api.x.ai" in origin:
        return "non-reasoning" not in name and not (is_off and name.startswith("grok-4.3"))
    thinks = not _THINKS_IF_ASKED.search(name)
    if _DASHSCOPE.search(origin):
        can_stop = not re.search(r"thinking|qwq|qvq|-r1", name)
        thinks = params.get("enable_thinking", thinks and not (is_switched_off and can_stop))
        return bool(thinks) and not (params.get("thinking_budget") and not _HAS_NO_THINKING_BUDGET.search(name))
    if _VOLCENGINE.search(origin):
        is_off = is_switched_off or params.get("thinking") == {"type": "disabled"}
        return thinks and not is_off and not params.get("max_completion_tokens")
    return False


def thinking_param(model: Model, params: Json) -> Literal["thinking_budget", "max_completion_tokens"] | None:
    """Returns the parameter that can bound the thinking, if these parameters do not."""
    if not _thinks_beyond_the_limit(model, params):
        return None
    if _DASHSCOPE.search(_origin(model)):
        return None if _HAS_NO_THINKING_BUDGET.search(model_id(model).lower()) else "thinking_budget"
    return "max_completion_tokens" if _VOLCENGINE.search(_origin(model)) else None


def _origin(model: Model) -> str:
    """Returns the model's name and the address in force, by which its provider is recognised."""
    endpoint = endpoint_of(model)
    origin = (endpoint.origin if endpoint else model.name).lower()
    # OpenRouter's `max_tokens` covers the thinking of every model.
    return "" if "openrouter" in origin else origin


@lru_cache(maxsize=16)
def _pages(url: str) -> int:
    """Returns the pages of a PDF in a `data:` URL, each of which is billed as a picture and its text. Otherwise 1."""
    if not url.startswith("data:application/pdf"):
        return 1
    try:
        return page_count(base64.b64decode(url.partition(",")[2]))
    except ValueError as error:
        raise CaseError(Notice("error.not_chat_format", cause=repr(error))) from None
