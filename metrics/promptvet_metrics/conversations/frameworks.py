"""Finds who speaks in a message, and takes off what a framework wraps around it."""

from collections.abc import Mapping
from typing import Any

from promptvet_metrics.conversations.keys import bare
from promptvet_metrics.conversations.parts import is_result, kind_of
from promptvet_metrics.records import Message

# By the spelling that `bare` gives.
ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(("ai", "model", "gpt", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "toolresponse", "toolresult", "functionresponse"), "tool"),
    **dict.fromkeys(("toolcall", "functioncall", "tooluse"), "tool_call"),
}


def unwrapped(item: Any) -> list[Message]:
    """The messages that an item stands for, each with a `role`. There are none if no speaker can be found."""
    if isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[0], str) and item[0] in ROLES:
        return [{"role": item[0], "content": item[1]}]
    if not isinstance(item, dict):
        return []
    if item.get("role") and isinstance(item["role"], str):
        return [item]
    if isinstance(parts := item.get("parts"), list):
        return _pydantic_ai_request(parts) if _is_request(item) else [{**item, "role": _speaker_of_parts(item)}]
    if isinstance(item.get("from"), str) and "value" in item:
        rest = {key: value for key, value in item.items() if key not in ("from", "value")}
        return [{**rest, "role": item["from"], "content": item["value"]}]
    # A choice, a candidate and an event in an agent's log each hold one message.
    for inner in (item.get("message"), item.get("content")):
        if isinstance(inner, dict) and (found := unwrapped(inner)):
            return found
    return _langchain(item)


def _langchain(item: Message) -> list[Message]:
    """From `dumpd`, `messages_to_dict` or `model_dump`."""
    kind, fields = item.get("type"), item.get("data")
    if kind == "constructor" and isinstance(path := item.get("id"), list) and path:
        kind, fields = path[-1], item.get("kwargs")
    fields = fields if isinstance(fields, dict) else item
    role = fields.get("role") or ROLES.get(bare(kind).removesuffix("chunk").removesuffix("message"))
    if not isinstance(role, str) or role == "tool_call" or not fields.keys() & {"content", "tool_calls"}:
        return []
    if fields is item and is_result(bare(kind)):
        return []
    rest = {key: value for key, value in fields.items() if key != "type"}
    # No role is spelt so in OpenAI's format, so the message is written anew, without LangChain's own keys.
    return [{**rest, "role": role.upper() if role in ROLES else role}]


def _is_request(item: Message) -> bool:
    prompts = [each for each in item["parts"] if isinstance(each, Mapping) and kind_of(each).endswith("prompt")]
    return item.get("kind") == "request" or bool(prompts)


def _speaker_of_parts(item: Message) -> str:
    """pydantic-ai's responses have no role, and Gemini lets the user's be left out."""
    is_response = any(isinstance(each, Mapping) and "part_kind" in each for each in item["parts"])
    return "assistant" if is_response or item.get("kind") == "response" else "user"


def _pydantic_ai_request(parts: list[Any]) -> list[Message]:
    """Each part has a speaker of its own."""
    messages: list[Message] = []
    for part in parts:
        kind = kind_of(part) if isinstance(part, Mapping) else ""
        if kind == "retryprompt" and part.get("tool_name"):
            messages.append({"role": "user", "parts": [{**part, "part_kind": "tool-error", "is_error": True}]})
        elif kind.endswith("prompt"):
            # A retry is the framework's complaint about an answer, and no turn of the user's.
            messages.append({"role": "user" if kind == "userprompt" else "system", "content": part.get("content")})
        else:
            messages.append({"role": "user", "parts": [part]})
    return messages
