"""Reads a span's kind, input and output from its OpenTelemetry attributes. `traces` uses this for OTLP files.

Each instrumentation library names the attributes differently. This file reads OpenTelemetry's GenAI conventions, and
those of OpenInference, OpenLLMetry, Langfuse and Vercel's AI SDK. For example, these are the same request:

    {"gen_ai.input.messages": '[{"role": "user", "content": "Hi"}]'}
    {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Hi"}

MLflow can translate these conventions too, but its code is private, reads no log records, and takes seconds to import.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from promptvet.cases.importing.source import Fields
from promptvet.cases.importing.spans import SpanKind
from promptvet_metrics.conversations import conversation_in, to_openai_where_known
from promptvet_metrics.records import from_cell, parse_json

Event = tuple[str, Fields]
"""The name and the attributes of a span's event, or of a log record."""

# Each *_KEYS tuple lists the attributes in which the conventions keep one thing, in order of preference.
KIND_KEYS = (
    "openinference.span.kind",
    "langfuse.observation.type",
    "gen_ai.operation.name",
    "traceloop.span.kind",
    "gen_ai.span.kind",
    "llm.request.type",
    "ai.operationId",
)
KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("llm", "generation", "chat", "completion", "text_completion", "generate_content"), "model"),
    **dict.fromkeys(("dogenerate", "dostream"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "toolcall"), "tool"),
    **dict.fromkeys(("retriever", "retrieval"), "retriever"),
    **dict.fromkeys(("chain", "agent", "workflow", "invoke_workflow"), "chain"),
}
IGNORED_KINDS = ("embedding", "embeddings", "doembed", "create_agent", "reranker", "guardrail", "evaluator")
# A span of no known kind is a model call if it has such an attribute. Others, such as a conversation's id, are on any.
CALL_KEYS = (
    *("gen_ai.request.", "gen_ai.response.", "gen_ai.usage.", "gen_ai.input.", "gen_ai.output."),
    *("gen_ai.prompt", "gen_ai.completion", "llm.input_messages."),
)
INPUT_KEYS = (
    "gen_ai.input.messages",
    "gen_ai.prompt",
    "langfuse.observation.input",
    "input.value",
    "ai.prompt.messages",
    "gen_ai.tool.call.arguments",
    "ai.toolCall.args",
    "traceloop.entity.input",
    "langfuse.trace.input",
)
OUTPUT_KEYS = (
    "gen_ai.output.messages",
    "gen_ai.completion",
    "langfuse.observation.output",
    "output.value",
    "gen_ai.tool.call.result",
    "ai.toolCall.result",
    "traceloop.entity.output",
    "langfuse.trace.output",
)
TOOL_NAME_KEYS = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
MODEL_PARAMS_KEYS = ("llm.invocation_parameters", "langfuse.observation.model.parameters")
# The standard attributes that a case keeps, and the name of the field for each.
FIELD_NAMES = {
    **dict.fromkeys(("llm.model_name", "langfuse.observation.model.name", "gen_ai.request.model"), "model"),
    "gen_ai.conversation.id": "conversation",
    "service.name": "service",
}
# What OpenInference writes in place of content that it was told to hide.
REDACTED = "__REDACTED__"

_METADATA_PREFIX = re.compile(r"^(?:langfuse\.(?:observation|trace)|ai\.telemetry)\.metadata\.")
# The attributes that tracing libraries add, as opposed to those that the traced program adds.
_INSTRUMENTOR_KEY = re.compile(
    r"(?:gen_ai|telemetry|llm|openinference|input|output|langfuse|ai|operation|logfire|pydantic_ai|traceloop|event)\."
    r"|(?:langgraph|ls|lc)_|checkpoint_ns$|model_request_parameters$"
)
_MESSAGE_EVENT = re.compile(r"gen_ai\.(?P<role>\w+)\.message")


def span_kind(attributes: Fields) -> SpanKind | None:
    """Returns a span's kind, or None for one that has no part in an answer, such as an embedding.

    An `invoke_agent` span counts as a model call, since for a remote agent it is all that there is.
    """
    names = _kind_names(attributes)
    if any(name in IGNORED_KINDS or "memory" in name for name in names):
        return None
    for name in names:
        if name in KINDS:
            return KINDS[name]
    return "model" if any(key.startswith(CALL_KEYS) for key in attributes) else "other"


def names_a_call(attributes: Fields) -> bool:
    """Returns whether a span says that it is a model call, and does not merely have the attributes of one."""
    return any(KINDS.get(name) == "model" for name in _kind_names(attributes))


def _kind_names(attributes: Fields) -> list[str]:
    return [str(attributes[key]).lower().rpartition(".")[2] for key in KIND_KEYS if key in attributes]


def case_fields(attributes: Fields) -> Fields:
    """Returns the attributes that a case keeps: those in `FIELD_NAMES`, and those that the program added itself."""
    metadata = from_cell(attributes.get("metadata"))
    if isinstance(metadata, dict):
        attributes = {**attributes, "metadata": None, **metadata}
    renamed = {FIELD_NAMES.get(key, _METADATA_PREFIX.sub("", key)): value for key, value in attributes.items()}
    return {key: value for key, value in renamed.items() if not _INSTRUMENTOR_KEY.match(key)}


def input_and_output(attributes: Fields) -> tuple[Any, Any]:
    """Returns the input and the output of a span that is not a model call."""
    span_input = _decoded(first_of(attributes, INPUT_KEYS))
    span_output = _decoded(first_of(attributes, OUTPUT_KEYS))
    # A tracing decorator records a function's arguments as {"args": [...], "kwargs": {...}}.
    match span_input:
        case {"args": [], "kwargs": dict(keywords)}:
            span_input = keywords
        case {"args": list(positional), "kwargs": dict(keywords)}:
            span_input = {"input": positional[0] if len(positional) == 1 else positional} | keywords
    documents = [document.get("document.content") for document in _numbered(attributes, "retrieval.documents")]
    return span_input, documents or span_output


def request_and_reply(attributes: Fields, events: Sequence[Event]) -> tuple[Any, Any]:
    """Returns the request and the reply of a model call, from whichever convention recorded them.

    If the model returned several choices (alternative replies), only the first is kept, as programs mostly use that.
    """
    from_events: Fields = {}
    for name, fields in events:
        if name != "gen_ai.choice" and not _MESSAGE_EVENT.fullmatch(name):
            from_events |= fields
    attributes = from_events | attributes

    request, reply = input_and_output(attributes)
    if not conversation_in(request):
        request = (
            _flattened_messages(attributes, "llm.input_messages", "user")
            or _flattened_messages(attributes, "gen_ai.prompt", "user")
            or _request_in_events(events)
            or request
        )
    if not conversation_in(reply):
        reply = (
            _flattened_messages(attributes, "llm.output_messages", "assistant")
            or _flattened_messages(attributes, "gen_ai.completion", "assistant")[:1]
            or _reply_in_events(events)
            or _vercel_reply(attributes)
            or reply
        )
    return _without_tool_definitions(request), _first_choice(reply, attributes)


def first_of(attributes: Fields, keys: Sequence[str]) -> Any:
    """Returns the first of these attributes that has content, or None."""
    return next((attributes[key] for key in keys if attributes.get(key) not in (None, "", REDACTED)), None)


def _decoded(value: Any) -> Any:
    """Returns the value of an attribute that holds JSON, which may be a quoted string."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return parse_json(value)
    return from_cell(value)


def _numbered(attributes: Fields, prefix: str) -> list[Fields]:
    """Returns the list that was flattened into attributes such as `prefix.0.role` and `prefix.1.role`."""
    items: defaultdict[int, Fields] = defaultdict(dict)
    pattern = re.compile(rf"{re.escape(prefix)}\.([0-9]+)\.(?:message\.|message_content\.|tool_call\.)?(.+)")
    for key, value in attributes.items():
        match = pattern.fullmatch(key)
        if match and value != REDACTED:
            number, inner_key = match.groups()
            items[int(number)][inner_key] = value
    return [items[number] for number in sorted(items)]


def _flattened_messages(attributes: Fields, prefix: str, default_role: str) -> list[Fields]:
    """Returns messages that were stored with an attribute for each of their values."""
    return [
        {
            "role": fields.get("role") or default_role,
            "content": _flattened_content(fields),
            "tool_calls": _flattened_calls(fields),
            "tool_call_id": fields.get("tool_call_id"),
        }
        for fields in _numbered(attributes, prefix)
    ]


def _flattened_content(fields: Fields) -> Any:
    """Returns a flattened message's content: its text, its list of content blocks, or None."""
    # OpenLLMetry writes a message's blocks as JSON.
    blocks = from_cell(fields.get("content"))
    if isinstance(blocks, list):
        block_types = {block.get("type") for block in blocks if isinstance(block, dict)}
        if block_types & {"text", "tool_use", "tool_result"}:
            return blocks
    parts = [{"type": "text", **_without_function_prefix(part)} for part in _numbered(fields, "contents")]
    return fields.get("content") or parts or None


def _flattened_calls(fields: Fields) -> list[Fields]:
    """Returns a flattened message's tool calls, including one in OpenAI's older `function_call` form."""
    calls = [_without_function_prefix(call) for call in _numbered(fields, "tool_calls")]
    if name := first_of(fields, ("function_call.name", "function_call_name")):
        args = first_of(fields, ("function_call.arguments", "function_call_arguments_json"))
        calls.append({"name": name, "args": args})
    return calls


def _without_function_prefix(fields: Fields) -> Fields:
    return {key.removeprefix("function."): value for key, value in fields.items()}


def _request_in_events(events: Sequence[Event]) -> list[Fields]:
    messages = []
    for name, fields in events:
        if match := _MESSAGE_EVENT.fullmatch(name):
            messages.append(_event_message(fields, match["role"]))
    return messages


def _reply_in_events(events: Sequence[Event]) -> list[Fields]:
    choices = [fields for name, fields in events if name == "gen_ai.choice"]
    if not choices:
        return []
    first_choice = min(choices, key=lambda choice: int(choice.get("index") or 0))
    return [_event_message(first_choice, "assistant")]


def _event_message(fields: Fields, role: str) -> Fields:
    """Returns the chat message in an event such as `gen_ai.user.message`, whose body may be nested or JSON text."""
    body = from_cell(fields.get("gen_ai.event.content", fields))
    if isinstance(body, dict):
        body = from_cell(body.get("message", body))
    if not isinstance(body, dict):
        body = {"content": body}
    # A key with a dot is an attribute of the event, and no part of its message.
    message = {key: value for key, value in body.items() if "." not in key}
    return {"tool_call_id": body.get("id") if role == "tool" else None, "content": None, **message, "role": role}


def _vercel_reply(attributes: Fields) -> list[Fields]:
    text = first_of(attributes, ("ai.response.text", "ai.response.object"))
    calls = attributes.get("ai.response.toolCalls")
    return [{"role": "assistant", "content": text, "tool_calls": from_cell(calls)}] if text or calls else []


def _without_tool_definitions(request: Any) -> Any:
    """Drops the available tools, which Langfuse's handler for LangChain lists as messages from a tool."""
    if not isinstance(request, list):
        return request
    return [message for message in request if not _is_tool_definition(message)]


def _is_tool_definition(message: Any) -> bool:
    if not isinstance(message, dict) or message.get("role") != "tool" or "tool_call_id" in message:
        return False
    content = message.get("content")
    return isinstance(content, dict) and bool(content.keys() & {"function", "input_schema", "parameters"})


def _first_choice(reply: Any, attributes: Fields) -> Any:
    """Returns only the first item if `reply` is a list of alternative choices, and otherwise the whole reply.

    A list may also be the steps of one reply, as the Responses API's items and an agent's messages are. A list of
    assistant messages counts as choices if several choices were requested, or if no message calls a tool.
    """
    if not isinstance(reply, list) or not all(isinstance(entry, dict) and "type" not in entry for entry in reply):
        return reply
    messages = to_openai_where_known(reply)
    if len(messages) < 2 or any(message.get("role") != "assistant" for message in messages):
        return reply
    calls_tools = any(message.get("tool_calls") for message in messages)
    return reply[:1] if _choices_requested(attributes) > 1 or not calls_tools else reply


def _choices_requested(attributes: Fields) -> int:
    count = attributes.get("gen_ai.request.choice.count")
    params = from_cell(first_of(attributes, MODEL_PARAMS_KEYS))
    if not count and isinstance(params, dict):
        count = params.get("n")
    return int(count or 1)
