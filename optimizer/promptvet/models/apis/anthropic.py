"""Translates between OpenAI's chat format and Anthropic's Messages API.

For example, a system message "Be brief." and a user message "Hi", with `stop: END`, become:

    {"model": "claude-sonnet-4-5", "max_tokens": 32000, "system": "Be brief.", "stop_sequences": ["END"],
     "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}
"""

import re
from typing import Any

from promptvet.errors import EvaluationError
from promptvet.models.apis import chat
from promptvet.models.backend import (
    LIMIT_PARAMS,
    THINKING_TOKENS,
    ApiToolCall,
    Json,
    Reply,
    TokenUsage,
    max_tokens,
    merged,
    without_nulls,
    without_unknown,
)
from promptvet.notices import Notice, Warn
from promptvet_metrics.records import Message, wrap_in_list

NAME = "anthropic"
VERSION = "2023-06-01"
MAX_TEMPERATURE = 1
# The API requires `max_tokens`. Every model since Claude 3.7 can write this many tokens.
DEFAULT_LIMIT = 32_000
_OLD_LIMITS = {"claude-3-5": 8192, "claude-3-haiku": 4096, "claude-3-sonnet": 4096, "claude-3-opus": 4096}
# Matches the models that take a thinking budget in tokens. Claude 4.6 and later take an effort level.
_TAKES_THINKING_BUDGET = re.compile(r"claude-(3-|[a-z]+-4(-[015])?(-\d{8}|-latest|@.*)?$)")
_UNSUPPORTED_PARAMS = (
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "logprobs",
    "top_logprobs",
    "store",
    "prompt_cache_key",
)
# `build_request` rewrites these, and drops the unsupported ones with a warning. All others are passed through.
_TRANSLATED_PARAMS = (
    *LIMIT_PARAMS,
    *("reasoning_effort", "response_format", "temperature", "stop", "user"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


def url_path(model_id: str) -> str:
    """Returns the path to append to the provider's base URL."""
    return "/messages"


def headers(key: str | None) -> dict[str, str]:
    """Returns the headers that carry the key and the API's version."""
    return without_nulls({"x-api-key": key, "anthropic-version": VERSION})


def output_limit(model_id: str, params: Json) -> int:
    """Returns the `max_tokens` to send, which for Claude covers the thinking and the answer together.

    The thinking budget is added to the limit in two cases: when the budget would leave no room for an answer, and when
    it comes from `reasoning_effort` while the user has set a limit, which is then taken to be for the answer.
    """
    default = next((limit for name, limit in _OLD_LIMITS.items() if name in model_id), DEFAULT_LIMIT)
    limit = max_tokens(params) or default
    match params.get("thinking") or _thinking_fields(model_id, params).get("thinking"):
        case {"budget_tokens": int(budget)} if budget >= limit or (max_tokens(params) and not params.get("thinking")):
            return limit + budget
    return limit


def build_request(model_id: str, messages: list[Message], params: Json, warn: Warn) -> Json:
    """Returns the request's body. Raises EvaluationError for a `response_format` that Claude cannot follow."""
    params = without_unknown(without_nulls(params), _UNSUPPORTED_PARAMS, model_id, warn)
    system, turns = chat.system_and_turns(messages)
    body = {
        "model": model_id,
        "max_tokens": output_limit(model_id, params),
        "system": _system(system),
        "messages": _messages(turns),
        "temperature": _temperature(model_id, params.get("temperature"), warn),
        "stop_sequences": wrap_in_list(params["stop"]) if "stop" in params else None,
        "metadata": {"user_id": params["user"]} if "user" in params else None,
        "tools": [_tool(tool) for tool in params.get("tools", [])] or None,
        "tool_choice": _tool_choice(params),
    }
    translated = merged(_thinking_fields(model_id, params), _output_format(params.get("response_format")))
    return merged(without_nulls(body) | translated, without_nulls(params, drop=_TRANSLATED_PARAMS))


def _system(parts: list[Json]) -> list[Json] | str | None:
    """Returns the system prompt as one text, unless a part is marked for the provider's cache."""
    if any("cache_control" in part for part in parts):
        return parts
    return "\n\n".join(part["text"] for part in parts) or None


def _thinking_fields(model_id: str, params: Json) -> Json:
    """Translates `reasoning_effort` into Claude's fields. A `thinking` parameter from the user takes precedence."""
    effort = params.get("reasoning_effort")
    if effort is None:
        return {}
    if effort == "none":
        return {} if "thinking" in params else {"thinking": {"type": "disabled"}}
    if _TAKES_THINKING_BUDGET.search(model_id) and (budget := THINKING_TOKENS.get(str(effort))):
        return {} if "thinking" in params else {"thinking": {"type": "enabled", "budget_tokens": budget}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low" if effort == "minimal" else effort}}


def _temperature(model_id: str, temperature: Any, warn: Warn) -> Any:
    if isinstance(temperature, (int, float)) and temperature > MAX_TEMPERATURE:
        warn(Notice("warning.temperature", model=model_id, most=MAX_TEMPERATURE))
        return MAX_TEMPERATURE
    return temperature


def _output_format(response_format: Any) -> Json:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"json_schema": {"schema": schema}}:
            return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    raise EvaluationError("Claude takes `response_format` only with a schema. Give it a `json_schema`, or remove it.")


def _tool(tool: Json) -> Json:
    function = tool.get("function")
    if not function:
        return tool
    schema = function.get("parameters") or {"type": "object"}
    return without_nulls(function, drop=["parameters"]) | {"input_schema": schema}


def _tool_choice(params: Json) -> Any:
    """Translates `tool_choice` and `parallel_tool_calls`, which Claude takes together in one field."""
    is_serial = params.get("parallel_tool_calls") is False and "tools" in params
    serial = {"disable_parallel_tool_use": True} if is_serial else {}
    choice = params.get("tool_choice", "auto" if is_serial else None)
    match choice:
        case "none":
            return {"type": "none"}
        case "auto":
            return {"type": "auto"} | serial
        case "required":
            return {"type": "any"} | serial
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name} | serial
    return choice


def _messages(turns: list[Message]) -> list[Json]:
    """Translates the messages, merging consecutive ones of the same role and dropping empty ones.

    Claude takes tool results as a user message, and requires the results of parallel calls to share one message.
    """
    messages: list[Json] = []
    for turn in turns:
        role = "assistant" if turn["role"] == "assistant" else "user"
        blocks = _blocks(turn)
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    return messages


def _blocks(message: Message) -> list[Json]:
    """Returns a message's content blocks. Claude's own tool calls go back as it wrote them, with its thinking."""
    if original := chat.provider_data(message, NAME):
        # Claude can write a blank text block in a reply, but refuses one in a request.
        return [block for block in original if block["type"] != "text" or block["text"].strip()]
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": chat.text_of(message)}]
    parts = [_block(part) for part in chat.parts_of(message)]
    calls = [
        {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": chat.arguments_of(call)}
        for call in message.get("tool_calls") or []
    ]
    return parts + calls


def _block(part: Json) -> Json:
    match part:
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": url}}:
            return {"type": "document", "source": _source(url)}
    return part


def _source(url: str) -> Json:
    inline = chat.inline_data(url)
    return {"type": "base64", "media_type": inline[0], "data": inline[1]} if inline else {"type": "url", "url": url}


def parse_reply(body: Json) -> Reply:
    """Parses a response's JSON body. A wrong shape raises KeyError, TypeError or the like (`backend.MALFORMED`)."""
    blocks = body["content"]
    usage = body.get("usage") or {}
    cached = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    return Reply(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        calls=[
            ApiToolCall(id=block["id"], name=block["name"], arguments=block["input"])
            for block in blocks
            if block["type"] == "tool_use"
        ],
        provider_data=blocks,
        finish=body.get("stop_reason"),
        usage=TokenUsage(
            input_tokens=usage["input_tokens"] + cached + written if "input_tokens" in usage else None,
            output_tokens=usage.get("output_tokens"),
            cached_input_tokens=cached,
            cache_write_tokens=written,
        ),
    )
