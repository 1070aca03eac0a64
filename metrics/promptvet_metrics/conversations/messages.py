"""Converts chat messages from other APIs and frameworks to OpenAI's chat format, the only one used elsewhere.

The tool metrics and the importer of chat logs call this module. It reads the formats of Anthropic, Gemini, Bedrock,
OpenAI's Responses API, LangChain, pydantic-ai and others. An "item" is one entry of a conversation as it was written,
and a "part" is one block of a message's content (see `parts.py`).

    >>> to_openai([{"role": "model", "parts": [{"text": "Hello"}]}, ("human", "Hi")])
    [{'role': 'assistant', 'content': 'Hello'}, {'role': 'user', 'content': 'Hi'}]

An item that might hold a tool call in an unknown format raises UnknownShape. If that call were skipped, a metric that
forbids the tool would wrongly pass.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from promptvet_metrics.conversations.parts import (
    IGNORED,
    MEDIA,
    CallPart,
    MediaPart,
    ParsedPart,
    ResultPart,
    UnknownShape,
    by_normal_key,
    first_of,
    hides_call,
    is_result,
    is_tool_part,
    kind_of,
    normal_name,
    read_call,
    read_invocation,
    read_part,
    read_result,
    speaks_of_calls,
)
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Message, as_text, from_cell, from_json, wrap_in_list

# OpenAI's name for each role. All roles and keys here are written as `normal_name` gives them.
ROLES = {
    **{name: name for name in ("system", "developer", "user", "assistant", "tool", "function")},
    "human": "user",
    **dict.fromkeys(("ai", "model", "gpt", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "toolresponse", "toolresult", "functionresponse"), "tool"),
    **dict.fromkeys(("toolcall", "functioncall", "tooluse"), "tool_call"),
}
# The roles that talk to the agent. Their messages are not expected to hold tool calls.
PROMPT_ROLES = ("system", "developer", "user")
RESULT_ROLES = ("tool", "function")
# The keys under which a message may hold its parts, and those under which it may list its tool calls.
PART_KEYS = ("parts", "blocks", "contentblocks")
CALL_KEYS = ("toolcalls", "invalidtoolcalls", "toolcall", "functioncall", "functioncalls")
# The keys that a message with no content may have, without being suspected of hiding a call.
HARMLESS_KEYS = {"role", "name", "id", "type", "refusal", "audio", "annotations", "finishreason", *CALL_KEYS, *IGNORED}

# Where a request or a response holds its conversation.
LIST_KEYS = ("messages", "contents", "conversations", "output")
# Where a response lists alternative answers to one request. Programs use the first, so only that one is read.
CHOICE_KEYS = ("choices", "candidates", "generations")

# The start of a conversation that is not valid JSON. In order: Python's repr of message objects, a list of messages,
# a response with choices, and a single assistant message.
_BROKEN_LOG = re.compile(
    r"""\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[*\s*"""
    r"""(?:(?:Human|AI|System|Chat)Message|Model(?:Request|Response)|ChatCompletion\w*)\("""
    r"""|\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[+\s*"""
    r"""\{.*?["'](?:role|type)["']: *["'](?:system|user|assistant|model|human|ai|tool_use|function_call)["']"""
    r"""|\s*\{.*?["'](?:choices|candidates)["']: *\[\s*\{\s*["'](?:message|finish_reason|index|content)["']"""
    r"""|\s*\{.*?["']role["']: *["']assistant["'], *["'](?:content|tool_calls)["']""",
    re.DOTALL,
)
# Only this much of a text is matched against `_BROKEN_LOG`, whose running time is worse than linear.
_MAX_CHARS_SEARCHED = 2000


def conversation_in(value: Any) -> list[Any] | None:
    """Returns the unconverted items of the conversation in a value, or None if the value holds no conversation.

    The value may be a list, one message, a whole API request or response, or JSON text of any of these.
    """
    value = from_json(value)
    if isinstance(value, list):
        return value if any(map(is_message, value)) else None
    if not isinstance(value, dict):
        return None
    if is_message(value):
        return [value]
    for key in CHOICE_KEYS:
        if isinstance(value.get(key), list) and (conversation := _first_choice(value[key])):
            return conversation
    for key in LIST_KEYS:
        if conversation := conversation_in(value.get(key)):
            return conversation
    return None


def to_openai(items: Iterable[Any]) -> list[Message]:
    """Returns the items as messages in OpenAI's format. Raises UnknownShape.

    A message that is in that format already stays exactly as it is.
    """
    return _merge_parallel_calls((item, _convert_item(item)) for item in items)


def to_openai_where_known(items: Iterable[Any]) -> list[Message]:
    """Returns the items as messages in OpenAI's format, leaving any item of an unknown format unchanged.

    Such an item is kept so that code which needs every tool call still raises an error on reaching it.
    """

    def read(item: Any) -> list[Message]:
        with suppress(UnknownShape):
            return _convert_item(item)
        return [item]

    return _merge_parallel_calls((item, read(item)) for item in items)


def is_message(item: Any) -> bool:
    """Returns whether an item surely belongs to a conversation, and is not data that has a `role` or a `type`."""
    if is_tool_part(item):
        return kind_of(item) != "custom" and (kind_of(item) != "function" or "function" in item)
    return any("content" in message or normal_name(message["role"]) in ROLES for message in _unwrap(item))


def is_broken_log(text: str) -> bool:
    """Returns whether text that is not JSON is messages as Python prints them, or JSON that was cut short."""
    return bool(_BROKEN_LOG.match(text[:_MAX_CHARS_SEARCHED]))


def text_of(message: Message) -> str:
    """Returns the text of a message in OpenAI's format, without its media and calls."""
    parts = wrap_in_list(message.get("content"))
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return ("\n" if message.get("role") in PROMPT_ROLES else "").join(as_text(text) for text in texts if text)


def call_in_full(call: Any) -> Any:
    """Returns a tool call as `{id, type, function}`, which servers require. `to_openai` also allows `{name, args}`."""
    if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping):
        return call
    return _to_openai_call(read_call(call))


def _first_choice(choice: Any) -> list[Any] | None:
    """Returns the items of a response's first answer, adding the role where the API leaves it out."""
    # LangChain has a list of generations for each prompt of a batch.
    if isinstance(choice, list):
        return _first_choice(choice[0]) if choice else None
    if not isinstance(choice, dict):
        return None
    message = choice.get("message")
    if isinstance(message, dict):
        return [message if is_message(message) else {"role": "assistant", **message}]
    content = choice.get("content")
    if isinstance(content, dict) and "parts" in content:
        return [{"role": "model", **content}]
    return conversation_in(choice)


def _merge_parallel_calls(conversions: Iterable[tuple[Any, list[Message]]]) -> list[Message]:
    """Returns all converted messages in one list. `conversions` pairs each item with the messages made from it.

    The Responses API writes parallel tool calls as consecutive items. Those become one assistant message.
    """
    messages: list[Message] = []
    follows_call = False
    for item, converted in conversions:
        is_call = (
            len(converted) == 1 and converted[0] is not item and "tool_calls" in converted[0] and is_tool_part(item)
        )
        if is_call and follows_call:
            messages[-1]["tool_calls"] += converted[0]["tool_calls"]
        else:
            messages += converted
        follows_call = is_call
    return messages


def _convert_item(item: Any) -> list[Message]:
    """Returns the messages in OpenAI's format that one item stands for. Raises UnknownShape."""
    if _is_plain_text(item):
        return [item]
    # In OpenAI's Harmony format and ChatGPT's exports, a call is a message that is addressed to the tool.
    if isinstance(item, Mapping) and item.get("recipient") not in (None, "all", "user", "assistant"):
        raise UnknownShape(Reason("shape.message"), item)
    if messages := _unwrap(item):
        return [converted for message in messages for converted in _convert_message(message)]
    if is_tool_part(item) or (isinstance(item, Mapping) and kind_of(item) in IGNORED):
        return _build_messages("assistant", read_part(item))
    raise UnknownShape("a message", item)


def _is_plain_text(item: Any) -> bool:
    """Returns whether an item is a plain OpenAI text message.

    This is a shortcut: most messages are, and converting them would take a tenth of the time spent on a case.
    """
    return (
        isinstance(item, dict)
        and item.keys() == {"role", "content"}
        and item["role"] in ("system", "user", "assistant")
        and isinstance(item["content"], str)
    )


def _unwrap(item: Any) -> list[Message]:
    """Returns the messages inside a framework's wrapper, each with a `role` key, or [] if the item has no speaker.

    The roles and the content are not yet converted: ShareGPT's `{"from": "gpt", "value": "Hi"}` becomes
    `{"role": "gpt", "content": "Hi"}`.
    """
    if isinstance(item, (list, tuple)) and len(item) == 2 and isinstance(item[0], str) and item[0] in ROLES:
        return [{"role": item[0], "content": item[1]}]
    if not isinstance(item, dict):
        return []
    if item.get("role") and isinstance(item["role"], str):
        return [item]
    if isinstance(item.get("parts"), list):
        return (
            _split_pydantic_ai_request(item["parts"])
            if _is_pydantic_ai_request(item)
            else [{**item, "role": _implied_role(item)}]
        )
    if isinstance(item.get("from"), str) and "value" in item:
        rest = {key: value for key, value in item.items() if key not in ("from", "value")}
        return [{**rest, "role": item["from"], "content": item["value"]}]
    # A choice, a candidate and an event in an agent's log each hold one message.
    for inner in (item.get("message"), item.get("content")):
        if isinstance(inner, dict) and (messages := _unwrap(inner)):
            return messages
    return _unwrap_langchain(item)


def _unwrap_langchain(item: Message) -> list[Message]:
    """Returns the message in what LangChain's `dumpd`, `messages_to_dict` or `model_dump` wrote, if it is one."""
    kind = item.get("type")
    fields = item.get("data")
    class_path = item.get("id")
    if kind == "constructor" and isinstance(class_path, list) and class_path:
        kind = class_path[-1]
        fields = item.get("kwargs")
    fields = fields if isinstance(fields, dict) else item
    role = fields.get("role") or ROLES.get(normal_name(kind).removesuffix("chunk").removesuffix("message"))
    if not isinstance(role, str) or role == "tool_call" or not fields.keys() & {"content", "tool_calls"}:
        return []
    if fields is item and is_result(normal_name(kind)):
        return []
    rest = {key: value for key, value in fields.items() if key != "type"}
    # `_convert_message` keeps a message unchanged if its role is spelt as OpenAI's. Upper case forces a rebuild,
    # which drops LangChain's own keys.
    return [{**rest, "role": role.upper() if role in ROLES else role}]


def _is_pydantic_ai_request(item: Message) -> bool:
    prompts = [part for part in item["parts"] if isinstance(part, Mapping) and kind_of(part).endswith("prompt")]
    return item.get("kind") == "request" or bool(prompts)


def _implied_role(item: Message) -> str:
    """Returns the role of a message with none: pydantic-ai's responses lack one, and so may Gemini's user turns."""
    is_response = any(isinstance(part, Mapping) and "part_kind" in part for part in item["parts"])
    return "assistant" if is_response or item.get("kind") == "response" else "user"


def _split_pydantic_ai_request(parts: list[Any]) -> list[Message]:
    """Returns a message for each part of a pydantic-ai request, since each has a speaker of its own."""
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


def _convert_message(message: Message) -> list[Message]:
    """Returns the messages in OpenAI's format for one unwrapped message. Raises UnknownShape.

    A message that is in OpenAI's format already is returned unchanged. Any other is parsed into text, media, calls and
    results, and rebuilt from those. That can give several messages, since OpenAI's format has a separate message for
    each tool result.
    """
    role = ROLES.get(normal_name(message["role"])) or str(message["role"])
    fields = by_normal_key(message)
    content = first_of(fields, PART_KEYS) or fields.get("content")
    if isinstance(content, Mapping) and isinstance(content.get("parts"), list):
        content = content["parts"]
    is_as_written = role == message["role"] and content is message.get("content")
    if role == "tool_call":
        return _build_messages("assistant", _calls_in_text(content, message))
    if role in RESULT_ROLES and not (isinstance(content, list) and any(map(is_tool_part, content))):
        if is_as_written:
            return [message]
        return _build_messages(role, [read_result({**message, "id": None, "content": content})])
    pieces = _read_content(content, role)
    listed = _listed_calls(fields)
    if role not in PROMPT_ROLES and not listed and not any(isinstance(piece, CallPart) for piece in pieces):
        _refuse_hidden_calls(message, role, content)
    if is_as_written and _is_openai(message, listed):
        return [message]
    # LangChain and the Vercel AI SDK list a call beside the parts, and may have it among them too.
    ids_in_parts = [piece.id for piece in pieces if isinstance(piece, CallPart)]
    added = [piece for piece in listed if isinstance(piece, (CallPart, ResultPart)) and piece.id not in ids_in_parts]
    # If the listed calls have results already, the message's text was written after them.
    has_results = any(isinstance(piece, ResultPart) for piece in added)
    return _build_messages(role, [*added, *pieces] if has_results else [*pieces, *added])


def _read_content(content: Any, role: str) -> list[ParsedPart]:
    """Parses a message's content, which is text, one part or a list of parts. Raises UnknownShape."""
    if content is None:
        return []
    if not isinstance(content, list):
        return read_part(content) if is_tool_part(content) else [as_text(content)]
    pieces: list[ParsedPart] = []
    for part in content:
        try:
            pieces += read_part(part)
        except UnknownShape:
            # An unknown part from the user or the system is kept as an attachment, unless it looks like a tool call.
            if role not in PROMPT_ROLES or hides_call(part):
                raise
            pieces.append(MediaPart(part))
    return pieces


def _calls_in_text(content: Any, message: Message) -> list[ParsedPart]:
    """Returns the calls of a message whose role is a call, with JSON as its content, as in fine-tuning data."""
    calls = from_json(content)
    if isinstance(calls, list):
        return [read_call(call) for call in calls]
    return [read_call(calls if isinstance(calls, Mapping) else message)]


def _listed_calls(fields: Mapping[str, Any]) -> list[ParsedPart]:
    """Returns the tool calls, and any results, that a message holds outside its content, as under `tool_calls`."""
    invocations = fields.get("toolinvocations")
    if isinstance(invocations, list) and invocations:
        return [piece for invocation in invocations for piece in read_invocation(invocation)]
    calls: list[ParsedPart] = []
    for key in CALL_KEYS:
        written = from_cell(fields.get(key) or [])
        if not isinstance(written, (list, Mapping)):
            raise UnknownShape(Reason("shape.calls"), written)
        names = {call.name for call in calls if isinstance(call, CallPart)}
        read = [read_call(call) for call in wrap_in_list(written)]
        # Some servers repeat a tool call in the older `function_call`.
        calls += [call for call in read if key != "functioncall" or call.name not in names]
    # LangChain and LlamaIndex keep the provider's own calls here, which may be the only copy.
    provider_fields = fields.get("additionalkwargs")
    if not calls and isinstance(provider_fields, Mapping):
        return _listed_calls(by_normal_key(provider_fields))
    return calls


def _refuse_hidden_calls(message: Message, role: str, content: Any) -> None:
    """Raises UnknownShape if a message in which no call was found may still hold one."""
    rest = {key: value for key, value in message.items() if normal_name(key) not in ("content", "name", *PART_KEYS)}
    has_unknown_keys = content is None and "content" not in message and by_normal_key(rest).keys() - HARMLESS_KEYS
    is_suspect_role = role not in ROLES.values() and (speaks_of_calls(role) or hides_call(from_cell(content)))
    is_call = isinstance(content, Mapping) and hides_call(content)
    if role not in RESULT_ROLES and (has_unknown_keys or is_suspect_role or is_call or hides_call(rest)):
        raise UnknownShape(Reason("shape.message"), message)


def _is_openai(message: Message, listed: list[ParsedPart]) -> bool:
    """Returns whether a message's content and all its `listed` calls are written in OpenAI's format already."""
    content = message.get("content")
    calls = message.get("tool_calls") or []
    if is_tool_part(content) or not isinstance(calls, list):
        return False
    if isinstance(content, list) and not all(map(_is_openai_part, content)):
        return False
    if not calls and message.get("function_call"):
        calls = [message["function_call"]]
    return len(calls) == len(listed) and all(map(_is_openai_call, calls))


def _is_openai_part(part: Any) -> bool:
    """Returns whether a part is OpenAI's. An unknown one counts, as servers add their own types of attachment."""
    if not isinstance(part, Mapping):
        return True
    kind = kind_of(part)
    if kind in ("text", "refusal"):
        return "content" not in part
    try:
        return [type(piece) for piece in read_part(part)] == [MediaPart] and kind in MEDIA
    except UnknownShape:
        return True


def _is_openai_call(call: Any) -> bool:
    """Returns whether a call is in OpenAI's format. A name alone, or `{name, args}`, is close enough."""
    if not isinstance(call, Mapping):
        return True
    inner = call.get("function") or call
    if not isinstance(inner, Mapping) or "name" not in inner:
        return False
    arguments = read_call(call).arguments
    return arguments is None or any(inner.get(key) is arguments for key in ("arguments", "args", "kwargs"))


def _build_messages(role: str, pieces: Iterable[ParsedPart]) -> list[Message]:
    """Builds OpenAI messages from parsed parts.

    Each tool result becomes a `tool` message, and each run of parts between results becomes one other message.
    """
    messages: list[Message] = []
    pending: list[ParsedPart] = []
    for piece in pieces:
        if isinstance(piece, ResultPart):
            result: Message = {"role": "tool", "tool_call_id": piece.id, "content": piece.content}
            if piece.failed:
                result["is_error"] = True
            messages += [*_build_message(role, pending), result]
            pending = []
        else:
            pending.append(piece)
    return messages + _build_message(role, pending)


def _build_message(role: str, pieces: list[ParsedPart]) -> list[Message]:
    """Returns the one message that text, media and calls make up, or none if there are no such parts."""
    texts = [piece for piece in pieces if isinstance(piece, str) and piece]
    content: Any = ("\n" if role in PROMPT_ROLES else "").join(texts)
    if media := [piece.part for piece in pieces if isinstance(piece, MediaPart)]:
        content = [*({"type": "text", "text": text} for text in texts), *media]
    if calls := [_to_openai_call(piece) for piece in pieces if isinstance(piece, CallPart)]:
        return [{"role": "assistant", "content": content or None, "tool_calls": calls}]
    return [{"role": role, "content": content}] if any(isinstance(piece, (str, MediaPart)) for piece in pieces) else []


def _to_openai_call(call: CallPart) -> dict[str, Any]:
    function = {"name": call.name, "arguments": as_text(call.arguments or {})}
    return {"id": call.id, "type": "function", "function": function}
