"""Parses the parts of a chat message: the blocks of text, media, tool calls and tool results in its content.

Each API writes these differently. `read_part` reduces them all to a `ParsedPart`, from which `messages.py` builds
messages in OpenAI's format. The same call, as Anthropic and Gemini write it:

    >>> read_part({"type": "tool_use", "id": "c1", "name": "search", "input": {"query": "tea"}})
    [CallPart(id='c1', name='search', arguments={'query': 'tea'})]
    >>> read_part({"functionCall": {"name": "search", "args": {"query": "tea"}}})
    [CallPart(id='search', name='search', arguments={'query': 'tea'})]

Keys and types are compared by their "normal name", which has no capitals or separators, so that one table serves every
API. A part's "kind" is the normal name of its type.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Message, as_text, from_json, quote

# The keys under which a call may hold the tool's name, its arguments and its id, in order of preference.
NAME_KEYS = ("name", "toolname", "functionname", "tool")
ARGUMENT_KEYS = (
    "arguments",
    "args",
    "kwargs",
    "input",
    "parameters",
    "params",
    "toolinput",
    "toolkwargs",
    "rawinput",
    "inputparameters",
)
# `id` comes last: in OpenAI's Responses API a call has both, and its result refers to the `call_id`.
ID_KEYS = ("callid", "toolcallid", "tooluseid", "id")

# The kinds of part.
TEXTS = {"text", "inputtext", "outputtext", "refusal"}
MEDIA = {
    *("image", "imageurl", "inputimage", "audio", "audiourl", "inputaudio", "outputaudio", "video", "videourl"),
    "attachment",
    *("file", "inputfile", "filedata", "inlinedata", "document", "documenturl", "blob", "uri", "binary"),
}
# Thinking, and metadata: nothing that was said to the user.
IGNORED = {
    *("thinking", "redactedthinking", "reasoning", "reasoningcontent", "thought", "thoughtsignature", "compaction"),
    *("stepstart", "source", "sourceurl", "sourcedocument", "cachepoint", "mcplisttools", "videometadata"),
    *("mediaresolution", "partmetadata", "toolapprovalrequest", "toolapprovalresponse"),
}
CALLS = {
    *("toolcall", "tooluse", "functioncall", "function", "custom", "customtoolcall", "invalidtoolcall"),
    *("servertoolcall", "servertooluse", "mcptooluse", "builtintoolcall"),
}
RESULTS = {"functionresponse", "functionresult", "functioncallresult", "toolerror"}
RESULT_ENDINGS = ("toolresult", "toolreturn", "calloutput", "toolcallresponse")
# A call of one of OpenAI's built-in tools names the tool only by its type. This maps "websearchcall" to "web_search".
HOSTED_TOOLS = {
    name.replace("_", "") + "call": name
    for name in (
        *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
        *("computer", "shell", "local_shell", "apply_patch", "mcp"),
    )
}

_CALL_WORD = re.compile(r"(?:tool|function|call|action|invocation|intermediate)s?|(?:tool|function)(?:calls?|use)")
# Usage counts and provider metadata mention tools whether or not one was called, so `hides_call` skips them.
_METADATA_KEY = re.compile(r"usage|responsemetadata|toolchoice")

# A call as Qwen's and Hermes's chat templates write it. The last call in a text may lack its closing tag.
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


class UnknownShape(ValueError):
    """Raised for a message, or a part of one, in no format that is known."""

    def __init__(self, what: str, value: Any) -> None:
        super().__init__(Reason("shape.unknown", what=what, value=quote(value, 200)))


@dataclass(frozen=True)
class MediaPart:
    """A picture, a sound or a file, as it was written."""

    part: Any


@dataclass(frozen=True)
class CallPart:
    """A part that calls a tool."""

    id: Any
    name: str
    arguments: Any


@dataclass(frozen=True)
class ResultPart:
    """A part that holds a tool's result. `id` is that of the call."""

    id: Any
    content: str
    failed: bool = False


ParsedPart = str | MediaPart | CallPart | ResultPart
"""A part once it has been read. Text is a plain string."""


def read_part(part: Any) -> list[ParsedPart]:
    """Returns the text, media, calls and results in a part. Thinking gives none. Raises UnknownShape."""
    if isinstance(part, str):
        return [part]
    if not isinstance(part, Mapping):
        raise UnknownShape(Reason("shape.part"), part)
    kind = kind_of(part)
    fields = by_normal_key(part)
    if not kind:
        if fields.get("thought"):
            return []
        return [piece for key in fields for piece in _read_keyed(key, fields, part)]
    if kind == "toolinvocation":
        return read_invocation(fields.get("toolinvocation"))
    if {"toolcallid", "state"} <= fields.keys():
        return read_invocation({"toolName": str(part.get("type")).removeprefix("tool-"), **part})
    if kind in TEXTS:
        return [as_text(first_of(fields, ("text", "content", "refusal")) or "")]
    if kind in CALLS:
        return [read_call(part)]
    if is_result(kind):
        return [read_result(part)]
    if kind in HOSTED_TOOLS:
        return _read_hosted(kind, fields)
    if kind in MEDIA:
        return [MediaPart(part)]
    if kind in IGNORED or str(part.get("type")).startswith("data-"):
        return []
    raise UnknownShape(Reason("shape.part"), part)


def read_call(call: Any) -> CallPart:
    """Returns a tool call in any known format. Raises UnknownShape.

    A call with no id gets its name as one, which is how Gemini's results refer to it.
    """
    if isinstance(call, str) and call.strip():
        return CallPart(call.strip(), call.strip(), None)
    fields = by_normal_key(call) if isinstance(call, Mapping) else {}
    inner = first_of(fields, ("function", "custom", "servertoolcall", "functioncall", "tooluse"))
    if isinstance(inner, Mapping) and "name" in fields:
        # The outer object has the name, so the inner one is the arguments, unless either has an `arguments` key.
        fields = {"arguments": inner} | by_normal_key(inner) | fields
    elif isinstance(inner, Mapping):
        fields |= by_normal_key(inner)
    name = first_of(fields, (*NAME_KEYS, "function"))
    if not isinstance(name, str):
        raise UnknownShape(Reason("shape.call"), call)
    return CallPart(first_of(fields, ID_KEYS) or name, name, first_of(fields, ARGUMENT_KEYS))


def read_result(result: Any) -> ResultPart:
    """Returns a tool's result in any known format. Raises UnknownShape."""
    if not isinstance(result, Mapping):
        raise UnknownShape("a tool's result", result)
    fields = by_normal_key(result)
    value = first_of(fields, ("content", "output", "result", "response", "errortext", "error"))
    states = [fields.get(key) for key in ("type", "status", "state", "outcome")]
    # The Vercel AI SDK wraps a result as {type: json, value: …} or {type: error-text, value: …}.
    if "output" in fields and isinstance(value, Mapping) and value.keys() == {"type", "value"}:
        states.append(value["type"])
        value = value["value"]
    failed = any(word in str(states).lower() for word in ("error", "failed", "denied"))
    call_id = first_of(fields, ID_KEYS) or first_of(fields, NAME_KEYS)
    return ResultPart(call_id, _result_text(value), failed or bool(fields.get("iserror") or fields.get("error")))


def read_invocation(invocation: Any) -> list[ParsedPart]:
    """Parses the Vercel AI SDK's tool invocation: one object that holds a call and, once it has come, the result."""
    call = read_call(invocation)
    state = str(invocation.get("state", "result")) if isinstance(invocation, Mapping) else ""
    return [call, read_result(invocation)] if state.startswith(("result", "output")) else [call]


def with_calls_from_text(message: Message) -> Message:
    """Returns a logged message with the calls that it writes as text turned into parts.

    A database may hold a message's blocks as JSON, and a data set for fine-tuning has calls between tags. This is
    for logs only: a live model that writes a call as text has called nothing.
    """
    text = message.get("content")
    if not isinstance(text, str) or message.get("tool_calls"):
        return message
    blocks = from_json(text)
    if isinstance(blocks, list) and any(map(_is_tool_block, blocks)):
        return {**message, "content": blocks}
    if message.get("role") != "assistant" or not _TAGGED_CALL.search(text):
        return message
    content: list[Any] = [_TAGGED_CALL.sub("", text).strip()]
    for tagged in _TAGGED_CALL.findall(text):
        call = from_json(tagged)
        if not isinstance(call, dict):
            # Kept as a call with no name, so that a metric which reads the calls raises an error.
            call = {"text": tagged}
        content.append({**call, "type": "tool_call"})
    return {**message, "content": content}


def kind_of(part: Mapping[str, Any]) -> str:
    """Returns the normal name of a part's type, or "" if it has none."""
    return normal_name(part.get("type") or part.get("part_kind") or part.get("block_type") or "")


def is_result(kind: str) -> bool:
    """Returns whether a type of part is a tool's result."""
    return kind in RESULTS or kind.endswith(RESULT_ENDINGS)


def is_tool_part(part: Any) -> bool:
    """Returns whether a part says, by its type or its key, that it is a call or a result."""
    if not isinstance(part, Mapping):
        return False
    if kind := kind_of(part):
        return kind in CALLS or kind in HOSTED_TOOLS or is_result(kind)
    return bool(by_normal_key(part).keys() & {"functioncall", "functionresponse", "tooluse", "toolresult"})


def names_a_tool(item: Mapping[str, Any]) -> bool:
    """Returns whether an object has a key that holds a tool's name."""
    return first_of(by_normal_key(item), (*NAME_KEYS, "function", "custom")) is not None


def speaks_of_calls(name: Any) -> bool:
    """Returns whether a key, a type or a role has a word such as "tool" or "call" in it."""
    return any(_CALL_WORD.fullmatch(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name)))


def hides_call(value: Any) -> bool:
    """Returns whether anything in a value, at any depth, looks like a tool call.

    This is a cautious guess, for deciding whether data of an unknown format is safe to skip. The signs are a name
    beside arguments, a key such as `tool`, and a type or a nested object named with a word such as "call".
    """
    if isinstance(value, list):
        return any(map(hides_call, value))
    if not isinstance(value, Mapping):
        return False
    relevant = {key: child for key, child in value.items() if child and not _METADATA_KEY.search(normal_name(key))}
    fields = by_normal_key(relevant)
    if isinstance(fields.get("name"), str) and any(normal_name(key) in ARGUMENT_KEYS for key in value):
        return True
    if fields.keys() & {"tool", "toolname", "function", "functionname", "functioncall", "toolcall", "toolcalls"}:
        return True
    if isinstance(fields.get("type"), str) and speaks_of_calls(fields["type"]):
        return True
    nested = {key: child for key, child in relevant.items() if isinstance(child, (list, Mapping))}
    return any(speaks_of_calls(key) or hides_call(child) for key, child in nested.items())


def normal_name(name: Any) -> str:
    """Returns a key or a type without case or separators: `tool_call`, `tool-call` and `toolCall` are `toolcall`."""
    return str(name).strip().lower().replace("_", "").replace("-", "")


def by_normal_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields by normal name, without nulls: an SDK's dump lists every key that an object could have."""
    return {normal_name(key): value for key, value in fields.items() if value is not None}


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Returns the value of the first of the keys that is present, or None."""
    return next((fields[key] for key in keys if key in fields), None)


def _read_keyed(key: str, fields: Mapping[str, Any], part: Any) -> list[ParsedPart]:
    """Reads a part of Gemini's or Bedrock's, which has no type: its key says what it is."""
    value = fields[key]
    if key in ("text", "json"):
        return [as_text(value)]
    if key in ("functioncall", "tooluse"):
        return [read_call(value)]
    if key in ("functionresponse", "toolresult"):
        return [read_result(value)]
    if key == "executablecode":
        return [CallPart("code_execution", "code_execution", value)]
    if key == "codeexecutionresult":
        return [ResultPart("code_execution", as_text(value))]
    if key == "citationscontent" and isinstance(value, Mapping):
        return [_result_text(value.get("content"))]
    if key in MEDIA:
        return [MediaPart({"type": key, **part})]
    if key in IGNORED:
        return []
    raise UnknownShape(Reason("shape.part"), part)


def _read_hosted(kind: str, fields: Mapping[str, Any]) -> list[ParsedPart]:
    """Reads a call of a tool that OpenAI provides, with its result if OpenAI ran it."""
    name = str(fields.get("name") or HOSTED_TOOLS[kind])
    request = {key: fields[key] for key in ("queries", "code") if key in fields}
    call = CallPart(first_of(fields, ID_KEYS), name, first_of(fields, ("arguments", "action", "operation")) or request)
    # A `call_id` means that the client runs the tool, and the result comes later as a separate item.
    if "callid" in fields:
        return [call]
    output = first_of(fields, ("output", "outputs", "results", "error"))
    return [call, ResultPart(call.id, _result_text(output), "error" in fields or fields.get("status") == "failed")]


def _result_text(value: Any) -> str:
    """Returns a result as text. Blocks of text give their text, and any other list is the tool's own JSON."""
    if isinstance(value, list) and value and all(map(_is_text_block, value)):
        return "\n".join(as_text(first_of(block, ("text", "json"))) for block in value)
    return "" if value is None else as_text(value)


def _is_text_block(block: Any) -> bool:
    if not isinstance(block, Mapping):
        return False
    return ("text" in block and kind_of(block) in TEXTS) or list(block) in (["text"], ["json"])


def _is_tool_block(block: object) -> bool:
    """Returns whether parsed JSON is a call or a result. Ordinary data may have the type "custom" or "function" too."""
    return isinstance(block, dict) and is_tool_part(block) and block.get("type") not in ("custom", "function")
