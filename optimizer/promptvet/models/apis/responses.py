"""OpenAI's Responses API, through which alone its newest models take tools."""

from typing import Any

from promptvet.models.apis import chat
from promptvet.models.apis.protocol import (
    LIMIT_PARAMS,
    ApiToolCall,
    Json,
    Reply,
    Usage,
    given,
    merged,
    own_message,
    parts_of,
    text_of,
    without_unknown,
)
from promptvet.models.backend import max_tokens
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text

NAME = "responses"
ONLY_HERE = ("reasoning", "text", "max_output_tokens", "include")
_UNKNOWN = ("seed", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")
_RESPELT = (*LIMIT_PARAMS, "reasoning_effort", "response_format", "verbosity", "tools", "tool_choice")

headers = chat.headers


def path(model_id: str) -> str:
    return "/responses"


def output_limit(model_id: str, params: Json) -> int | None:
    return max_tokens(params)


def write(model_id: str, messages: list[Message], params: Json) -> Json:
    params = without_unknown(given(params), _UNKNOWN, model_id)
    effort = params.get("reasoning_effort")
    body = {
        "model": model_id,
        "input": [item for message in messages for item in _items(message)],
        # Nothing is left with OpenAI, so the thinking comes encrypted, and goes back with the tools' results.
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": max_tokens(params),
        "reasoning": {"effort": effort} if effort else None,
        "text": given({"format": _flat(params.get("response_format")), "verbosity": params.get("verbosity")}) or None,
        "tools": [_tool(each) for each in params.get("tools", [])] or None,
        "tool_choice": _flat(params.get("tool_choice")),
    }
    return merged(given(body), given(params, but=_RESPELT))


def _flat(value: Any) -> Any:
    """Chat nests an object's fields under the name of its type, and this API does not."""
    if isinstance(value, dict) and isinstance(fields := value.get(value.get("type")), dict):
        return {"type": value["type"], **fields}
    return value


def _tool(tool: Json) -> Json:
    # Strict is this API's default, and would make optional arguments required.
    return {"strict": False, **_flat(tool)} if "function" in tool else tool


def _items(message: Message) -> list[Json]:
    if own := own_message(message, NAME):
        return list(own)
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": text_of(message)}]
    is_text = all(part.get("type") == "text" for part in parts_of(message))
    content = text_of(message) if is_text else [_part(each) for each in parts_of(message)]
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


def read(body: Json) -> Reply:
    items, usage = body["output"], body.get("usage") or {}
    said = [each for each in items if each["type"] == "message"]
    answers = [each for each in said if each.get("phase") != "commentary"] or said
    parts = [part for each in answers for part in each["content"]]
    details = usage.get("input_tokens_details") or {}
    return Reply(
        text="".join(part["text"] for part in parts if part["type"] == "output_text"),
        calls=[
            ApiToolCall(id=each["call_id"], name=each["name"], arguments=each.get("arguments"))
            for each in items
            if each["type"] == "function_call"
        ],
        own=items,
        finish=(body.get("incomplete_details") or {}).get("reason") or body.get("status"),
        refusal="".join(part["refusal"] for part in parts if part["type"] == "refusal"),
        usage=Usage(
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            cached_input_tokens=details.get("cached_tokens"),
            cache_write_tokens=details.get("cache_write_tokens"),
        ),
    )
