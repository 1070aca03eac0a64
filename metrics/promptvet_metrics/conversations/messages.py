"""Finds a conversation inside what a framework wraps around it, and turns its messages into OpenAI's chat format."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from promptvet_metrics.conversations.parts import (
    MEDIA,
    UNSAID,
    Media,
    Piece,
    ToolCall,
    ToolResult,
    UnknownShape,
    bare,
    by_bare_key,
    first_of,
    hides_call,
    is_result,
    is_tool_part,
    kind_of,
    read_call,
    read_invocation,
    read_part,
    read_result,
    speaks_of_calls,
)
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, from_cell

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


ASKING_ROLES = ("system", "developer", "user")
RESULT_ROLES = ("tool", "function")
# In the spelling that `bare` gives.
PART_KEYS = ("parts", "blocks", "contentblocks")
CALL_KEYS = ("toolcalls", "invalidtoolcalls", "toolcall", "functioncall", "functioncalls")
SILENT_KEYS = {"role", "name", "id", "type", "refusal", "audio", "annotations", "finishreason", *CALL_KEYS, *UNSAID}


def to_openai(items: Iterable[Any]) -> list[Message]:
    """A message that is in OpenAI's format already stays exactly as it is. Raises UnknownShape."""
    return _joined((item, _read(item)) for item in items)


def to_openai_where_known(items: Iterable[Any]) -> list[Message]:
    """A message that is not understood stays as it is, so that whatever needs its calls still fails on it."""

    def read(item: Any) -> list[Message]:
        with suppress(UnknownShape):
            return _read(item)
        return [item]

    return _joined((item, read(item)) for item in items)


def is_message(item: Any) -> bool:
    """Whether it is surely an item of a conversation, and not data that happens to have a `role` or a `type`."""
    if is_tool_part(item):
        return kind_of(item) != "custom" and (kind_of(item) != "function" or "function" in item)
    return any("content" in each or bare(each["role"]) in ROLES for each in unwrapped(item))


def text_of(message: Message) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    return "".join(as_text((part.get("text") if isinstance(part, dict) else part) or "") for part in parts)


def call_in_full(call: Any) -> Any:
    """As a model's server takes it. `to_openai` lets a short form, such as `{name, args}`, stay as it is."""
    return (
        call if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping) else _written(read_call(call))
    )


def _joined(readings: Iterable[tuple[Any, list[Message]]]) -> list[Message]:
    """The Responses API lists calls that were made together as separate items."""
    messages: list[Message] = []
    follows_call = False
    for item, read in readings:
        is_call = len(read) == 1 and read[0] is not item and "tool_calls" in read[0] and is_tool_part(item)
        if is_call and follows_call:
            messages[-1]["tool_calls"] += read[0]["tool_calls"]
        else:
            messages += read
        follows_call = is_call
    return messages


def _read(item: Any) -> list[Message]:
    if _is_plain_text(item):
        return [item]
    # In OpenAI's Harmony format and ChatGPT's exports, a call is a message that is addressed to the tool.
    if isinstance(item, Mapping) and item.get("recipient") not in (None, "all", "user", "assistant"):
        raise UnknownShape("a message that may hold a tool call", item)
    if messages := unwrapped(item):
        return [each for message in messages for each in _read_message(message)]
    if is_tool_part(item) or (isinstance(item, Mapping) and kind_of(item) in UNSAID):
        return _assembled("assistant", read_part(item))
    raise UnknownShape("a message", item)


def _is_plain_text(item: Any) -> bool:
    """Nearly every message is, and reading it in full would take a tenth of a case's time."""
    return (
        isinstance(item, dict)
        and item.keys() == {"role", "content"}
        and item["role"] in ("system", "user", "assistant")
        and isinstance(item["content"], str)
    )


def _read_message(message: Message) -> list[Message]:
    role, fields = ROLES.get(bare(message["role"])) or str(message["role"]), by_bare_key(message)
    content = first_of(fields, PART_KEYS) or fields.get("content")
    if isinstance(content, Mapping) and isinstance(content.get("parts"), list):
        content = content["parts"]
    if role == "tool_call":
        return _assembled("assistant", _calls_in_text(content, message))
    if role in RESULT_ROLES and not (isinstance(content, list) and any(map(is_tool_part, content))):
        if role == message["role"] and content is message.get("content"):
            return [message]
        return _assembled(role, [read_result({**message, "id": None, "content": content})])
    pieces = _read_content(content, role)
    listed = _listed_calls(fields)
    if role not in ASKING_ROLES and not listed and not any(isinstance(each, ToolCall) for each in pieces):
        _refuse_hidden_calls(message, role, content)
    if role == message["role"] and content is message.get("content") and _is_openai(message, listed):
        return [message]
    # LangChain and the Vercel AI SDK list a call beside the parts, and may have it among them too.
    known = [each.id for each in pieces if isinstance(each, ToolCall)]
    added = [each for each in listed if isinstance(each, (ToolCall, ToolResult)) and each.id not in known]
    is_finished = any(isinstance(each, ToolResult) for each in added)
    return _assembled(role, [*added, *pieces] if is_finished else [*pieces, *added])


def _read_content(content: Any, role: str) -> list[Piece]:
    if not isinstance(content, list):
        return read_part(content) if is_tool_part(content) else [] if content is None else [as_text(content)]
    pieces: list[Piece] = []
    for part in content:
        try:
            pieces += read_part(part)
        except UnknownShape:
            # Whatever else a user attaches, it is no call of the agent's.
            if role not in ASKING_ROLES or hides_call(part):
                raise
            pieces.append(Media(part))
    return pieces


def _calls_in_text(content: Any, message: Message) -> list[Piece]:
    """Data sets for fine-tuning give a call a role of its own, and spell it as JSON."""
    calls = from_cell(content)
    if isinstance(calls, list):
        return [read_call(each) for each in calls]
    return [read_call(calls if isinstance(calls, Mapping) else message)]


def _listed_calls(fields: Mapping[str, Any]) -> list[Piece]:
    """The calls that a message lists beside its content."""
    if isinstance(invocations := fields.get("toolinvocations"), list) and invocations:
        return [each for invocation in invocations for each in read_invocation(invocation)]
    calls: list[Piece] = []
    for key in CALL_KEYS:
        written = from_cell(fields.get(key) or [])
        if not isinstance(written, (list, Mapping)):
            raise UnknownShape("a list of tool calls", written)
        names = {each.name for each in calls if isinstance(each, ToolCall)}
        read = [read_call(each) for each in (written if isinstance(written, list) else [written])]
        # Some servers repeat a tool call in the older `function_call`.
        calls += [each for each in read if key != "functioncall" or each.name not in names]
    # LangChain and LlamaIndex keep the provider's own calls here, which may be the only copy.
    if not calls and isinstance(own := fields.get("additionalkwargs"), Mapping):
        return _listed_calls(by_bare_key(own))
    return calls


def _refuse_hidden_calls(message: Message, role: str, content: Any) -> None:
    """For a message in which no call was found."""
    rest = {key: value for key, value in message.items() if bare(key) not in ("content", "name", *PART_KEYS)}
    is_empty = content is None and "content" not in message and by_bare_key(rest).keys() - SILENT_KEYS
    is_stranger = role not in ROLES.values() and (speaks_of_calls(role) or hides_call(from_cell(content)))
    is_call = isinstance(content, Mapping) and hides_call(content)
    if role not in RESULT_ROLES and (is_empty or is_stranger or is_call or hides_call(rest)):
        raise UnknownShape("a message that may hold a tool call", message)


def _is_openai(message: Message, listed: list[Piece]) -> bool:
    content, calls = message.get("content"), message.get("tool_calls") or []
    if is_tool_part(content) or not isinstance(calls, list):
        return False
    if isinstance(content, list) and not all(map(_is_openai_part, content)):
        return False
    calls = calls or [each for each in [message.get("function_call")] if each]
    return len(calls) == len(listed) and all(map(_is_openai_call, calls))


def _is_openai_part(part: Any) -> bool:
    """What `read_part` does not know counts, as servers add types of their own for what a user attaches."""
    if not isinstance(part, Mapping):
        return True
    if (kind := kind_of(part)) in ("text", "refusal"):
        return "content" not in part
    try:
        return [type(each) for each in read_part(part)] == [Media] and kind in MEDIA
    except UnknownShape:
        return True


def _is_openai_call(call: Any) -> bool:
    """A name alone, or `{name, args}`, is close enough."""
    if not isinstance(call, Mapping):
        return True
    inner = call.get("function") or call
    if not isinstance(inner, Mapping) or "name" not in inner:
        return False
    arguments = read_call(call).arguments
    return arguments is None or any(inner.get(key) is arguments for key in ("arguments", "args", "kwargs"))


def _assembled(role: str, pieces: Iterable[Piece]) -> list[Message]:
    """A result ends the message that it is in, and is a message of its own."""
    messages: list[Message] = []
    run: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, ToolResult):
            result = {"role": "tool", "tool_call_id": piece.id, "content": piece.content}
            messages += [*_said(role, run), result | {"is_error": True} if piece.failed else result]
            run = []
        else:
            run.append(piece)
    return messages + _said(role, run)


def _said(role: str, pieces: list[Piece]) -> list[Message]:
    texts = [each for each in pieces if isinstance(each, str) and each]
    content: Any = ("\n" if role in ASKING_ROLES else "").join(texts)
    if media := [each.part for each in pieces if isinstance(each, Media)]:
        content = [*({"type": "text", "text": each} for each in texts), *media]
    if calls := [_written(each) for each in pieces if isinstance(each, ToolCall)]:
        return [{"role": "assistant", "content": content or None, "tool_calls": calls}]
    return [{"role": role, "content": content}] if any(isinstance(each, (str, Media)) for each in pieces) else []


def _written(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": as_text(call.arguments or {})}
    return {"id": call.id, "type": "function", "function": function}


LIST_KEYS = ("messages", "contents", "conversations", "output")
# Each lists other answers to one request, and the first is the one that programs use.
CHOICE_KEYS = ("choices", "candidates", "generations")
_BROKEN_LOG = re.compile(
    r"""\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[*\s*"""
    r"""(?:(?:Human|AI|System|Chat)Message|Model(?:Request|Response)|ChatCompletion\w*)\("""
    r"""|\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[+\s*"""
    r"""\{.*?["'](?:role|type)["']: *["'](?:system|user|assistant|model|human|ai|tool_use|function_call)["']"""
    r"""|\s*\{.*?["'](?:choices|candidates)["']: *\[\s*\{\s*["'](?:message|finish_reason|index|content)["']"""
    r"""|\s*\{.*?["']role["']: *["']assistant["'], *["'](?:content|tool_calls)["']""",
    re.DOTALL,
)
# The pattern's time grows faster than the text.
_START_CHARS = 2000


def is_broken_log(text: str) -> bool:
    """For text that is not JSON: whether it is messages as Python prints them, or JSON that was cut short."""
    return bool(_BROKEN_LOG.match(text[:_START_CHARS]))


def conversation_in(value: Any) -> list[Any] | None:
    """Its items, as they are written. None if it is no conversation. A cell may spell it as JSON."""
    value = from_cell(value)
    if isinstance(value, list):
        return value if any(map(is_message, value)) else None
    if not isinstance(value, dict):
        return None
    if is_message(value):
        return [value]
    for key in CHOICE_KEYS:
        if isinstance(choices := value.get(key), list) and choices and (found := _first_choice(choices[0])):
            return found
    return next(filter(None, (conversation_in(value[key]) for key in LIST_KEYS if key in value)), None)


def _first_choice(choice: Any) -> list[Any] | None:
    # LangChain has a list of generations for each prompt of a batch.
    if isinstance(choice, list):
        return _first_choice(choice[0]) if choice else None
    if not isinstance(choice, dict):
        return None
    if isinstance(message := choice.get("message"), dict):
        return [message if is_message(message) else {"role": "assistant", **message}]
    if isinstance(content := choice.get("content"), dict) and "parts" in content:
        return [{"role": "model", **content}]
    return conversation_in(choice)
