"""One part of a message, as each API spells it: Anthropic's and Bedrock's blocks, Gemini's parts and others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, from_cell, quote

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
# A Responses item has an `id` of its own, but its result refers to the `call_id`.
ID_KEYS = ("callid", "toolcallid", "tooluseid", "id")

_CALL_WORD = re.compile(r"(?:tool|function|call|action|invocation|intermediate)s?|(?:tool|function)(?:calls?|use)")
# Counts and the provider's notes speak of tools whether or not one was called.
_NOTES = re.compile(r"usage|responsemetadata|toolchoice")


class UnknownShape(ValueError):
    def __init__(self, what: str, value: Any) -> None:
        super().__init__(f"cannot read {what}: {quote(value, 200)}. Write the conversation in OpenAI's chat format")


def bare(name: Any) -> str:
    """`tool_call`, `tool-call` and `toolCall` are all `toolcall`."""
    return str(name).strip().lower().replace("_", "").replace("-", "")


def by_bare_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, as an SDK's dump lists every key that an object could have."""
    return {bare(key): value for key, value in fields.items() if value is not None}


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def names_a_tool(item: Mapping[str, Any]) -> bool:
    return first_of(by_bare_key(item), (*NAME_KEYS, "function", "custom")) is not None


def speaks_of_calls(name: Any) -> bool:
    return any(_CALL_WORD.fullmatch(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name)))


def hides_call(value: Any) -> bool:
    """Whether anything in it, at any depth, looks like a tool call."""
    if isinstance(value, list):
        return any(map(hides_call, value))
    if not isinstance(value, Mapping):
        return False
    filled = {key: each for key, each in value.items() if each and not _NOTES.search(bare(key))}
    fields = by_bare_key(filled)
    if isinstance(fields.get("name"), str) and any(bare(key) in ARGUMENT_KEYS for key in value):
        return True
    if fields.keys() & {"tool", "toolname", "function", "functionname", "functioncall", "toolcall", "toolcalls"}:
        return True
    if isinstance(kind := fields.get("type"), str) and speaks_of_calls(kind):
        return True
    nested = {key: each for key, each in filled.items() if isinstance(each, (list, Mapping))}
    return any(speaks_of_calls(key) or hides_call(each) for key, each in nested.items())


# All in the spelling that `bare` gives.
TEXTS = {"text", "inputtext", "outputtext", "refusal"}
MEDIA = {
    *("image", "imageurl", "inputimage", "audio", "audiourl", "inputaudio", "outputaudio", "video", "videourl"),
    *("file", "inputfile", "filedata", "inlinedata", "document", "documenturl", "blob", "uri", "binary"),
}
UNSAID = {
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
# The tools that OpenAI provides have no name but their item's type.
HOSTED_TOOLS = {
    f"{bare(name)}call": name
    for name in (
        *("web_search", "file_search", "tool_search", "code_interpreter", "image_generation"),
        *("computer", "shell", "local_shell", "apply_patch", "mcp"),
    )
}


@dataclass(frozen=True)
class Media:
    """A picture, a sound or a file, as it was written."""

    part: Any


@dataclass(frozen=True)
class ToolCall:
    id: Any
    name: str
    arguments: Any


@dataclass(frozen=True)
class ToolResult:
    id: Any
    content: str
    failed: bool = False


Piece = str | Media | ToolCall | ToolResult


def kind_of(part: Mapping[str, Any]) -> str:
    return bare(part.get("type") or part.get("part_kind") or part.get("block_type") or "")


def is_result(kind: str) -> bool:
    return kind in RESULTS or kind.endswith(RESULT_ENDINGS)


def is_tool_part(part: Any) -> bool:
    """Whether it says, by its type or its key, that it is a call or a result."""
    if not isinstance(part, Mapping):
        return False
    if kind := kind_of(part):
        return kind in CALLS or kind in HOSTED_TOOLS or is_result(kind)
    return bool(by_bare_key(part).keys() & {"functioncall", "functionresponse", "tooluse", "toolresult"})


def read_part(part: Any) -> list[Piece]:
    """Thinking gives nothing. Raises UnknownShape."""
    if isinstance(part, str):
        return [part]
    if not isinstance(part, Mapping):
        raise UnknownShape("a part of a message", part)
    kind, fields = kind_of(part), by_bare_key(part)
    if not kind:
        return [] if fields.get("thought") else [each for key in fields for each in _read_keyed(key, fields, part)]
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
        return [Media(part)]
    if kind in UNSAID or str(part.get("type")).startswith("data-"):
        return []
    raise UnknownShape("a part of a message", part)


def _read_keyed(key: str, fields: Mapping[str, Any], part: Any) -> list[Piece]:
    """Gemini and Bedrock give a part no type: its key says what it is."""
    value = fields[key]
    if key in ("text", "json"):
        return [as_text(value)]
    if key in ("functioncall", "tooluse"):
        return [read_call(value)]
    if key in ("functionresponse", "toolresult"):
        return [read_result(value)]
    if key == "executablecode":
        return [ToolCall("code_execution", "code_execution", value)]
    if key == "codeexecutionresult":
        return [ToolResult("code_execution", as_text(value))]
    if key == "citationscontent" and isinstance(value, Mapping):
        return [_result_text(value.get("content"))]
    if key in MEDIA:
        return [Media({"type": key, **part})]
    if key in UNSAID:
        return []
    raise UnknownShape("a part of a message", part)


def read_call(call: Any) -> ToolCall:
    """A call with no id gets its name as one, which is how Gemini's results refer to it. Raises UnknownShape."""
    if isinstance(call, str) and call.strip():
        return ToolCall(call.strip(), call.strip(), None)
    fields = by_bare_key(call) if isinstance(call, Mapping) else {}
    if isinstance(
        inner := first_of(fields, ("function", "custom", "servertoolcall", "functioncall", "tooluse")), Mapping
    ):
        fields = {"arguments": inner} | by_bare_key(inner) | fields if "name" in fields else fields | by_bare_key(inner)
    if not isinstance(name := first_of(fields, (*NAME_KEYS, "function")), str):
        raise UnknownShape("a tool call", call)
    return ToolCall(first_of(fields, ID_KEYS) or name, name, first_of(fields, ARGUMENT_KEYS))


def read_result(result: Any) -> ToolResult:
    if not isinstance(result, Mapping):
        raise UnknownShape("a tool's result", result)
    fields = by_bare_key(result)
    value = first_of(fields, ("content", "output", "result", "response", "errortext", "error"))
    states = [fields.get(key) for key in ("type", "status", "state", "outcome")]
    # The Vercel AI SDK wraps a result as {type: json, value: …} or {type: error-text, value: …}.
    if "output" in fields and isinstance(value, Mapping) and value.keys() == {"type", "value"}:
        states, value = [*states, value["type"]], value["value"]
    failed = any(word in str(states).lower() for word in ("error", "failed", "denied"))
    call_id = first_of(fields, ID_KEYS) or first_of(fields, NAME_KEYS)
    return ToolResult(call_id, _result_text(value), failed or bool(fields.get("iserror") or fields.get("error")))


def _result_text(value: Any) -> str:
    """Blocks of text give their text. Any other list is the tool's own JSON."""
    if isinstance(value, list) and value and all(map(_is_text_block, value)):
        return "\n".join(as_text(first_of(each, ("text", "json"))) for each in value)
    return "" if value is None else as_text(value)


def _is_text_block(block: Any) -> bool:
    if not isinstance(block, Mapping):
        return False
    return ("text" in block and kind_of(block) in TEXTS) or list(block) in (["text"], ["json"])


def read_invocation(invocation: Any) -> list[Piece]:
    """In the Vercel AI SDK's messages for a page, one object is the call and, once it has come, the result."""
    call = read_call(invocation)
    state = str(invocation.get("state", "result")) if isinstance(invocation, Mapping) else ""
    return [call, read_result(invocation)] if state.startswith(("result", "output")) else [call]


def _read_hosted(kind: str, fields: Mapping[str, Any]) -> list[Piece]:
    name = str(fields.get("name") or HOSTED_TOOLS[kind])
    asked = {key: fields[key] for key in ("queries", "code") if key in fields}
    call = ToolCall(first_of(fields, ID_KEYS), name, first_of(fields, ("arguments", "action", "operation")) or asked)
    # With a `call_id`, the program runs the tool, and the result is an item of its own.
    if "callid" in fields:
        return [call]
    output = first_of(fields, ("output", "outputs", "results", "error"))
    return [call, ToolResult(call.id, _result_text(output), "error" in fields or fields.get("status") == "failed")]


# Qwen's and Hermes's chat templates. The last one may lack its end.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def with_spelt_calls(message: Message) -> Message:
    """For logs only: a live model that writes a call as text has called nothing.

    A database may hold a message's blocks as JSON, and a data set for fine-tuning has calls between tags.
    """
    if not isinstance(text := message.get("content"), str) or message.get("tool_calls"):
        return message
    if isinstance(blocks := from_cell(text), list) and any(map(_is_tool_block, blocks)):
        return {**message, "content": blocks}
    if message.get("role") != "assistant" or not (tagged := _TAGGED.findall(text)):
        return message
    # What is not a JSON object becomes a call with no name, which is an error where a metric needs it.
    calls = [call if isinstance(call := from_cell(each), dict) else {"text": each} for each in tagged]
    return {**message, "content": [_TAGGED.sub("", text).strip(), *({**each, "type": "tool_call"} for each in calls)]}


def _is_tool_block(block: object) -> bool:
    return isinstance(block, dict) and is_tool_part(block) and block.get("type") not in ("custom", "function")
