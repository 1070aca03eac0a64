"""Where each convention for OpenTelemetry's attributes puts a span's kind, its input and its output.

MLflow's translation of these is private, reads no log records, and takes seconds to import.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from promptvet.cases.importing.source import Fields
from promptvet.cases.importing.spans import Kind
from promptvet_metrics.conversations import conversation_in, to_openai_where_known
from promptvet_metrics.values import from_cell, parse_json

Event = tuple[str, Fields]

KIND_KEYS = (
    *("openinference.span.kind", "langfuse.observation.type", "gen_ai.operation.name"),
    *("traceloop.span.kind", "gen_ai.span.kind", "llm.request.type", "ai.operationId"),
)
KINDS: dict[str, Kind] = {
    **dict.fromkeys(("llm", "generation", "chat", "completion", "text_completion", "generate_content"), "model"),
    **dict.fromkeys(("invoke_agent", "dogenerate", "dostream"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "toolcall"), "tool"),
    **dict.fromkeys(("retriever", "retrieval"), "retriever"),
    **dict.fromkeys(("chain", "agent", "workflow"), "chain"),
}
NEVER_A_CASE = ("embedding", "embeddings", "doembed", "create_agent", "reranker", "guardrail", "evaluator")
INPUT_KEYS = (
    *("gen_ai.input.messages", "gen_ai.prompt", "langfuse.observation.input", "input.value", "ai.prompt.messages"),
    *("gen_ai.tool.call.arguments", "ai.toolCall.args", "traceloop.entity.input", "langfuse.trace.input"),
)
OUTPUT_KEYS = (
    *("gen_ai.output.messages", "gen_ai.completion", "langfuse.observation.output", "output.value"),
    *("gen_ai.tool.call.result", "ai.toolCall.result", "traceloop.entity.output", "langfuse.trace.output"),
)
TOOL_NAME_KEYS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
FIELDS = {
    **dict.fromkeys(("llm.model_name", "langfuse.observation.model.name", "gen_ai.request.model"), "model"),
    "gen_ai.conversation.id": "conversation",
    "service.name": "service",
}
_METADATA = re.compile(r"^(?:langfuse\.(?:observation|trace)|ai\.telemetry)\.metadata\.")
_INSTRUMENTORS_OWN = re.compile(
    r"(?:gen_ai|telemetry|llm|openinference|input|output|langfuse|ai|operation|logfire|pydantic_ai|traceloop|event)\."
    r"|(?:langgraph|ls|lc)_|checkpoint_ns$|model_request_parameters$"
)
_MESSAGE_EVENT = re.compile(r"gen_ai\.(\w+)\.message")
# What OpenInference writes in place of content that it was told to hide.
HIDDEN = "__REDACTED__"


def kind_of(attributes: Fields) -> Kind | None:
    """None for a span that has no part in an answer."""
    names = [str(attributes[key]).lower().rpartition(".")[2] for key in KIND_KEYS if key in attributes]
    if any(each in NEVER_A_CASE for each in names):
        return None
    if kind := next((KINDS[each] for each in names if each in KINDS), None):
        return kind
    return "model" if any(key.startswith(("gen_ai.", "llm.input_messages.")) for key in attributes) else "other"


def fields_of(attributes: Fields) -> Fields:
    """The model's name, and what the program added itself."""
    metadata = from_cell(attributes.get("metadata"))
    own = {**attributes, "metadata": None, **metadata} if isinstance(metadata, dict) else attributes
    named = {FIELDS.get(key, _METADATA.sub("", key)): value for key, value in own.items()}
    return {key: value for key, value in named.items() if not _INSTRUMENTORS_OWN.match(key)}


def program_sides(attributes: Fields) -> tuple[Any, Any]:
    """The input and output of a span that is no call to a model."""
    given, returned = (_decoded(first_of(attributes, keys)) for keys in (INPUT_KEYS, OUTPUT_KEYS))
    # A decorator records a function's arguments as it was handed them.
    match given:
        case {"args": list(unnamed), "kwargs": dict(named)}:
            given = ({"input": unnamed[0] if len(unnamed) == 1 else unnamed} if unnamed else {}) | named
    documents = [each.get("document.content") for each in _numbered(attributes, "retrieval.documents")]
    return given, documents or returned


def model_sides(attributes: Fields, events: Sequence[Event]) -> tuple[Any, Any]:
    """A request and its reply. Of several choices, the first is the one that programs use."""
    own = {key: value for name, fields in events if not _is_message(name) for key, value in fields.items()} | attributes
    request, reply = program_sides(own)
    if not conversation_in(request):
        listed = _flattened(own, "llm.input_messages", "user") or _flattened(own, "gen_ai.prompt", "user")
        request = listed or _asked_in(events) or request
    if not conversation_in(reply):
        listed = _flattened(own, "llm.output_messages", "assistant")
        listed = listed or _flattened(own, "gen_ai.completion", "assistant")[:1]
        reply = listed or _chosen_in(events) or _vercel_reply(own) or reply
    return _without_tool_definitions(request), _first_choice(reply, own)


def first_of(attributes: Fields, keys: Sequence[str]) -> Any:
    return next((attributes[key] for key in keys if attributes.get(key) not in (None, "", HIDDEN)), None)


def _decoded(value: Any) -> Any:
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return parse_json(value)
    return from_cell(value)


def _numbered(attributes: Fields, prefix: str) -> list[Fields]:
    found: defaultdict[int, Fields] = defaultdict(dict)
    pattern = re.compile(rf"{re.escape(prefix)}\.([0-9]+)\.(?:message\.|message_content\.|tool_call\.)?(.+)")
    for key, value in attributes.items():
        if (match := pattern.fullmatch(key)) and value != HIDDEN:
            found[int(match[1])][match[2]] = value
    return [found[number] for number in sorted(found)]


def _flattened(attributes: Fields, prefix: str, role: str) -> list[Fields]:
    """Messages that have an attribute for each of their values."""
    return [_unflattened(fields, role) for fields in _numbered(attributes, prefix)]


def _unflattened(fields: Fields, role: str) -> Fields:
    calls = [_call(each) for each in _numbered(fields, "tool_calls")]
    if name := first_of(fields, ("function_call.name", "function_call_name")):
        calls.append(
            {"name": name, "args": first_of(fields, ("function_call.arguments", "function_call_arguments_json"))}
        )
    parts = [{"type": "text", **_call(each)} for each in _numbered(fields, "contents")]
    # OpenLLMetry spells a message's blocks as JSON.
    blocks = from_cell(fields.get("content"))
    kinds = (
        {each.get("type") if isinstance(each, dict) else None for each in blocks} if isinstance(blocks, list) else ()
    )
    content = blocks if {"text", "tool_use", "tool_result"}.intersection(kinds) else fields.get("content")
    message = {"role": fields.get("role") or role, "content": content or parts or None, "tool_calls": calls}
    return message | {"tool_call_id": fields.get("tool_call_id")}


def _call(fields: Fields) -> Fields:
    return {key.removeprefix("function."): value for key, value in fields.items()}


def _is_message(name: str) -> bool:
    return name == "gen_ai.choice" or bool(_MESSAGE_EVENT.fullmatch(name))


def _asked_in(events: Sequence[Event]) -> list[Fields]:
    return [_from_event(fields, found[1]) for name, fields in events if (found := _MESSAGE_EVENT.fullmatch(name))]


def _chosen_in(events: Sequence[Event]) -> list[Fields]:
    choices = [fields for name, fields in events if name == "gen_ai.choice"]
    return [_from_event(min(choices, key=lambda each: int(each.get("index") or 0)), "assistant")] if choices else []


def _from_event(fields: Fields, role: str) -> Fields:
    body = from_cell(fields.get("gen_ai.event.content", fields))
    body = from_cell(body.get("message", body)) if isinstance(body, dict) else body
    own = body if isinstance(body, dict) else {"content": body}
    kept = {key: value for key, value in own.items() if "." not in key}
    return {"tool_call_id": own.get("id") if role == "tool" else None, "content": None, **kept, "role": role}


def _vercel_reply(attributes: Fields) -> list[Fields]:
    text, calls = (
        first_of(attributes, ("ai.response.text", "ai.response.object")),
        attributes.get("ai.response.toolCalls"),
    )
    return [{"role": "assistant", "content": text, "tool_calls": from_cell(calls)}] if text or calls else []


def _without_tool_definitions(request: Any) -> Any:
    """Langfuse's handler for LangChain lists each tool on offer as a message from a tool."""

    def is_definition(message: Any) -> bool:
        is_tools = isinstance(message, dict) and message.get("role") == "tool" and "tool_call_id" not in message
        content = message.get("content") if is_tools else None
        return isinstance(content, dict) and bool(content.keys() & {"function", "input_schema", "parameters"})

    return [each for each in request if not is_definition(each)] if isinstance(request, list) else request


def _first_choice(reply: Any, attributes: Fields) -> Any:
    """A list may also be the steps of one reply: the Responses API's items, or an agent's messages."""
    if not isinstance(reply, list) or not all(isinstance(each, dict) and "type" not in each for each in reply):
        return reply
    messages = to_openai_where_known(reply)
    if len(messages) < 2 or any(each.get("role") != "assistant" for each in messages):
        return reply
    options = from_cell(first_of(attributes, ("llm.invocation_parameters", "langfuse.observation.model.parameters")))
    count = attributes.get("gen_ai.request.choice.count") or (options.get("n") if isinstance(options, dict) else None)
    calls_later = any(each.get("tool_calls") for each in messages)
    return reply[:1] if int(count or 1) > 1 or not calls_later else reply
