"""Anthropic's Messages API."""

import re
from itertools import groupby
from typing import Any

from promptvet.errors import EvaluationError
from promptvet.models.apis import protocol
from promptvet.models.apis.protocol import ApiToolCall, Json, Reply, Usage, given, merged
from promptvet.models.backend import max_tokens
from promptvet.notices import Notice
from promptvet_metrics.records import Message

NAME = "anthropic"
VERSION = "2023-06-01"
MOST_TEMPERATURE = 1
# The API needs a limit. Every model since Claude 3.7 can write this much.
USUAL_LIMIT = 32_000
_OLD_LIMITS = {"claude-3-5": 8192, "claude-3-haiku": 4096, "claude-3-sonnet": 4096, "claude-3-opus": 4096}
# These think to a number of tokens. Claude 4.6 and later take an effort.
_THINKS_TO_A_BUDGET = re.compile(r"claude-(3-|[a-z]+-4(-[015])?(-\d{8}|-latest|@.*)?$)")
_UNKNOWN = ("seed", "frequency_penalty", "presence_penalty", "logprobs", "top_logprobs", "store", "prompt_cache_key")
_RESPELT = (
    *protocol.LIMIT_PARAMS,
    *("reasoning_effort", "response_format", "temperature", "stop", "user"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


def path(model_id: str) -> str:
    return "/messages"


def headers(key: str | None) -> dict[str, str]:
    return given({"x-api-key": key, "anthropic-version": VERSION})


def output_limit(model_id: str, params: Json) -> int:
    """The API's limit covers thinking and answer, so the thinking that an effort asks for is added to the user's."""
    usual = next((limit for name, limit in _OLD_LIMITS.items() if name in model_id), USUAL_LIMIT)
    limit = max_tokens(params) or usual
    match params.get("thinking") or _effort(model_id, params).get("thinking"):
        case {"budget_tokens": int(budget)} if budget >= limit or (max_tokens(params) and not params.get("thinking")):
            return limit + budget
    return limit


def write(model_id: str, messages: list[Message], params: Json) -> Json:
    params = protocol.without_unknown(given(params), _UNKNOWN, model_id)
    system, turns = protocol.system_and_turns(messages)
    is_marked = any("cache_control" in part for part in system)
    body = {
        "model": model_id,
        "max_tokens": output_limit(model_id, params),
        "system": system if is_marked else "\n\n".join(part["text"] for part in system) or None,
        "messages": _messages(turns),
        "temperature": _temperature(model_id, params.get("temperature")),
        "stop_sequences": protocol.as_list(params["stop"]) if "stop" in params else None,
        "metadata": {"user_id": params["user"]} if "user" in params else None,
        "tools": [_tool(each) for each in params.get("tools", [])] or None,
        "tool_choice": _tool_choice(params),
    }
    respelt = merged(_effort(model_id, params), _output_format(params.get("response_format")))
    return merged(given(body) | respelt, given(params, but=_RESPELT))


def _effort(model_id: str, params: Json) -> Json:
    if (effort := params.get("reasoning_effort")) is None:
        return {}
    if effort == "none":
        return {} if "thinking" in params else {"thinking": {"type": "disabled"}}
    if _THINKS_TO_A_BUDGET.search(model_id) and (budget := protocol.THINKING_TOKENS.get(str(effort))):
        return {} if "thinking" in params else {"thinking": {"type": "enabled", "budget_tokens": budget}}
    return {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low" if effort == "minimal" else effort}}


def _temperature(model_id: str, temperature: Any) -> Any:
    if isinstance(temperature, (int, float)) and temperature > MOST_TEMPERATURE:
        protocol.warn_once(Notice("warning.temperature", model=model_id, most=MOST_TEMPERATURE))
        return MOST_TEMPERATURE
    return temperature


def _output_format(response_format: Any) -> Json:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"json_schema": {"schema": schema}}:
            return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    raise EvaluationError("Claude takes `response_format` only with a schema. Give it a `json_schema`, or remove it.")


def _tool(tool: Json) -> Json:
    if not (function := tool.get("function")):
        return tool
    return given(function, but=["parameters"]) | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(params: Json) -> Any:
    is_serial = params.get("parallel_tool_calls") is False and "tools" in params
    serial = {"disable_parallel_tool_use": True} if is_serial else {}
    match choice := params.get("tool_choice", "auto" if is_serial else None):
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
    """The results of parallel calls must share one message, and none may be empty."""
    spoken = [("assistant" if each["role"] == "assistant" else "user", _blocks(each)) for each in turns]
    return [
        {"role": role, "content": [block for _, blocks in run for block in blocks]}
        for role, run in groupby((each for each in spoken if each[1]), key=lambda each: each[0])
    ]


def _blocks(message: Message) -> list[Json]:
    if own := protocol.own_message(message, NAME):
        # Claude can write a blank text block, and refuses one.
        return [block for block in own if block["type"] != "text" or block["text"].strip()]
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": protocol.text_of(message)}]
    return [_block(part) for part in protocol.parts_of(message)] + [
        {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": protocol.arguments_of(call)}
        for call in message.get("tool_calls") or []
    ]


def _block(part: Json) -> Json:
    match part:
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": url}}:
            return {"type": "document", "source": _source(url)}
    return part


def _source(url: str) -> Json:
    inline = protocol.inline_data(url)
    return {"type": "base64", "media_type": inline[0], "data": inline[1]} if inline else {"type": "url", "url": url}


def read(body: Json) -> Reply:
    blocks, usage = body["content"], body.get("usage") or {}
    cached, written = usage.get("cache_read_input_tokens") or 0, usage.get("cache_creation_input_tokens") or 0
    return Reply(
        text="".join(block["text"] for block in blocks if block["type"] == "text"),
        calls=[
            ApiToolCall(id=block["id"], name=block["name"], arguments=block["input"])
            for block in blocks
            if block["type"] == "tool_use"
        ],
        own=blocks,
        finish=body.get("stop_reason"),
        usage=Usage(
            input_tokens=usage["input_tokens"] + cached + written if "input_tokens" in usage else None,
            output_tokens=usage.get("output_tokens"),
            cached_input_tokens=cached,
            cache_write_tokens=written,
        ),
    )
