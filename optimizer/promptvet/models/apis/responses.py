"""Translates between OpenAI's chat format and its Responses API, through which alone its newest models take tools.

This API has a flat list of "items" in place of messages: each text, tool call and tool result is a separate item.
"""

from typing import Any

from promptvet.models.apis import chat
from promptvet.models.backend import (
    LIMIT_PARAMS,
    ApiToolCall,
    Json,
    Reply,
    TokenUsage,
    max_tokens,
    merged,
    without_nulls,
    without_unknown,
)
from promptvet.notices import Warn
from promptvet_metrics.records import Message, as_text

NAME = "responses"
# Chat Completions has none of these, so a request with one goes to this API.
EXCLUSIVE_PARAMS = ("reasoning", "text", "max_output_tokens", "include")
_UNSUPPORTED_PARAMS = ("seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")
_TRANSLATED_PARAMS = (*LIMIT_PARAMS, "reasoning_effort", "response_format", "verbosity", "tools", "tool_choice")

headers = chat.headers


def url_path(model_id: str) -> str:
    """Returns the path to append to the provider's base URL."""
    return "/responses"


def output_limit(model_id: str, params: Json) -> int | None:
    """Returns the most output tokens that the request allows."""
    return max_tokens(params)


def build_request(model_id: str, messages: list[Message], params: Json, warn: Warn) -> Json:
    """Returns the request's body."""
    params = without_unknown(without_nulls(params), _UNSUPPORTED_PARAMS, model_id, warn)
    effort = params.get("reasoning_effort")
    text_options = without_nulls({"format": _flat(params.get("response_format")), "verbosity": params.get("verbosity")})
    body = {
        "model": model_id,
        "input": [item for message in messages for item in _items(message)],
        # OpenAI is asked to store nothing, so it returns the reasoning encrypted, to be sent back with tool results.
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": max_tokens(params),
        "reasoning": {"effort": effort} if effort else None,
        "text": text_options or None,
        "tools": [_tool(tool) for tool in params.get("tools", [])] or None,
        "tool_choice": _flat(params.get("tool_choice")),
    }
    return merged(without_nulls(body), without_nulls(params, drop=_TRANSLATED_PARAMS))


def _flat(value: Any) -> Any:
    """Lifts the fields that Chat Completions nests under the name of an object's type to the top level.

    Example: `{"type": "function", "function": {"name": "look"}}` becomes `{"type": "function", "name": "look"}`.
    """
    if isinstance(value, dict) and isinstance(fields := value.get(value.get("type")), dict):
        return {"type": value["type"], **fields}
    return value


def _tool(tool: Json) -> Json:
    # Strict is this API's default, and would make optional arguments required.
    return {"strict": False, **_flat(tool)} if "function" in tool else tool


def _items(message: Message) -> list[Json]:
    """Returns the items for one message. The model's own tool calls go back as it wrote them, with its reasoning."""
    if original := chat.provider_data(message, NAME):
        return list(original)
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": chat.text_of(message)}]
    parts = chat.parts_of(message)
    is_text = all(part.get("type") == "text" for part in parts)
    content = chat.text_of(message) if is_text else [_part(part) for part in parts]
    calls = [
        {
            "type": "function_call",
            "call_id": call["id"],
            "name": call["function"]["name"],
            "arguments": as_text(call["function"].get("arguments") or {}),
        }
        for call in message.get("tool_calls") or []
    ]
    return [{"role": message["role"], "content": content}, *calls] if content or not calls else calls


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"type": "input_text", "text": text}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"type": "input_image", "image_url": url}
        case {"type": "file", "file": dict(file)}:
            return {"type": "input_file", **file}
    return part


def parse_reply(body: Json) -> Reply:
    """Parses a response's JSON body. A wrong shape raises KeyError, TypeError or the like (`backend.MALFORMED`)."""
    items = body["output"]
    usage = body.get("usage") or {}
    messages = [item for item in items if item["type"] == "message"]
    # "Commentary" is what the model says on the way to its answer. It is used only if there is nothing else.
    answers = [item for item in messages if item.get("phase") != "commentary"] or messages
    parts = [part for answer in answers for part in answer["content"]]
    details = usage.get("input_tokens_details") or {}
    return Reply(
        text="".join(part["text"] for part in parts if part["type"] == "output_text"),
        calls=[
            ApiToolCall(id=item["call_id"], name=item["name"], arguments=item.get("arguments"))
            for item in items
            if item["type"] == "function_call"
        ],
        provider_data=items,
        finish=(body.get("incomplete_details") or {}).get("reason") or body.get("status"),
        refusal="".join(part["refusal"] for part in parts if part["type"] == "refusal"),
        usage=TokenUsage(
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            cached_input_tokens=details.get("cached_tokens"),
            cache_write_tokens=details.get("cache_write_tokens"),
        ),
    )
