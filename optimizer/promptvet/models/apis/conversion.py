"""Converts a request in OpenAI's chat format to pydantic-ai's types, and the library's response to a `Reply`.

The library then spells the request for each provider, and leaves out what a model would refuse. A parameter that is
neither OpenAI's nor the library's is the vendor's own, and is added to the request's body as it is.
"""

import re
from dataclasses import dataclass
from typing import Any, cast

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP, anthropic_model_profile
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from promptvet.errors import EvaluationError
from promptvet.models.apis import chat, history
from promptvet.models.backend import (
    LIMIT_PARAMS,
    ApiToolCall,
    Json,
    Reply,
    TokenUsage,
    max_tokens,
    merged,
    without_nulls,
)
from promptvet.models.providers import EFFORTS, Endpoint
from promptvet.notices import Notice
from promptvet_metrics.attachments import media_in
from promptvet_metrics.records import Message, wrap_in_list

# Claude requires a limit. Every model since Claude 3.7 can write this many tokens, and the earlier ones 4,096.
CLAUDE_LIMIT = 32_000
EARLY_CLAUDE_LIMIT = 4096
CLAUDE_MAX_TEMPERATURE = 1

# The library has these under the same names.
_SHARED_PARAMS = (
    *("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "parallel_tool_calls"),
)
_CONVERTED_PARAMS = (
    *(*LIMIT_PARAMS, "max_output_tokens", "stop", "reasoning_effort", "response_format", "tools", "tool_choice"),
    *("user", "verbosity", "logprobs", "top_logprobs", "stream", "stream_options"),
)
# Gemini takes these at the top of the body, and any other parameter inside generationConfig.
_GEMINI_TOP_LEVEL = (
    "generationConfig",
    "safetySettings",
    "toolConfig",
    "cachedContent",
    "labels",
    "serviceTier",
    "store",
)
# Bedrock takes these at the top of the body, from the library's settings with these names.
_BEDROCK_TOP_LEVEL = {
    "guardrailConfig": "bedrock_guardrail_config",
    "performanceConfig": "bedrock_performance_configuration",
    "requestMetadata": "bedrock_request_metadata",
    "serviceTier": "bedrock_service_tier",
    "service_tier": "service_tier",
}


@dataclass(frozen=True)
class Request:
    """The arguments of one request to the library, and the fields to add to the body that it writes."""

    messages: list[ai.ModelMessage]
    settings: ModelSettings
    parameters: ModelRequestParameters
    vendor_fields: Json


def to_request(endpoint: Endpoint, messages: list[Message], params: Json) -> Request:
    """Converts a request. Raises one of `backend.MALFORMED` if it is not in OpenAI's chat format."""
    params = without_nulls(params)
    settings = _settings(endpoint, params)
    vendor_fields = _vendor_fields(endpoint, params)
    if endpoint.provider.api == "bedrock":
        # A signed body cannot be added to afterwards.
        settings |= _bedrock_settings(endpoint, messages, params, vendor_fields)
        vendor_fields = {}
    tools = [_tool(tool["function"]) for tool in params.get("tools", []) if "function" in tool]
    parameters = ModelRequestParameters(function_tools=tools, **_output(endpoint, params.get("response_format")))
    if endpoint.provider.api != "responses":
        # The other APIs take system text only before the conversation.
        system = [
            part for message in messages if message["role"] in chat.SYSTEM_ROLES for part in chat.parts_of(message)
        ]
        messages = [message for message in messages if message["role"] not in chat.SYSTEM_ROLES]
        parameters.instruction_parts = _instructions(system)
        if marks := [part["cache_control"] for part in system if "cache_control" in part]:
            settings["cache"] = {"messages": False, "retention": marks[-1].get("ttl", "5m")}
    return Request(history.to_history(endpoint, messages), cast(ModelSettings, settings), parameters, vendor_fields)


def output_limit(endpoint: Endpoint, params: Json) -> int | None:
    """Returns the limit on output tokens that is sent, which covers the thinking and the answer together.

    Claude's thinking budget is added in two cases: when it would leave no room for an answer, and when it comes from
    `reasoning_effort` while the user has set a limit, which is then taken to be for the answer.
    """
    match _vendor_fields(endpoint, params):
        case {"generationConfig": {"maxOutputTokens": int(limit)}}:
            return limit
    if not endpoint.is_claude and endpoint.provider.api != "anthropic":
        return max_tokens(params)
    name = "".join(endpoint.model_id.partition("claude")[1:])
    limit = max_tokens(params) or (EARLY_CLAUDE_LIMIT if re.match(r"claude-3-(?!7)", name) else CLAUDE_LIMIT)
    match params:
        case {"thinking": {"budget_tokens": int(budget)}}:
            return limit + budget if budget >= limit else limit
        case {"reasoning_effort": str(effort)} if "thinking" not in params:
            is_adaptive = (anthropic_model_profile(name) or {}).get("anthropic_supports_adaptive_thinking")
            budget = 0 if is_adaptive else ANTHROPIC_THINKING_BUDGET_MAP.get(cast(Any, effort), 0)
            return limit + budget if budget >= limit or max_tokens(params) else limit
    return limit


def to_reply(response: ai.ModelResponse) -> Reply:
    """Converts the library's response. Its parts are kept to go back with the results of its tool calls."""
    details, usage = response.provider_details or {}, response.usage
    texts = [part for part in response.parts if isinstance(part, ai.TextPart)]
    # "Commentary" is what OpenAI's models say on the way to their answer. It is used only if there is nothing else.
    answers = [part for part in texts if (part.provider_details or {}).get("phase") != "commentary"] or texts
    blocked = details.get("block_reason")
    return Reply(
        text="".join(part.content for part in answers),
        calls=[
            ApiToolCall(id=call.tool_call_id, name=call.tool_name, arguments=call.args) for call in response.tool_calls
        ],
        provider_data=history.to_provider_data(response),
        finish=details.get("finish_reason") or response.finish_reason,
        refusal=details.get("refusal") or (blocked and f"the prompt was blocked ({blocked})"),
        # The library gives zeros for a reply that has no counts.
        usage=TokenUsage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cached_input_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        if usage.input_tokens
        else TokenUsage(),
    )


def _settings(endpoint: Endpoint, params: Json) -> Json:
    """Returns the library's settings. Each API ignores those that start with another's name."""
    settings = {name: params.get(name) for name in _SHARED_PARAMS}
    if endpoint.is_claude and isinstance(settings["temperature"], (int, float)):
        settings["temperature"] = min(settings["temperature"], CLAUDE_MAX_TEMPERATURE)
    effort = params.get("reasoning_effort")
    if endpoint.provider.api == "responses":
        # The effort decides whether the model takes `temperature`.
        effort = params.get("reasoning", {}).get("effort", effort)
    if effort and effort not in EFFORTS:
        raise EvaluationError(Notice("error.parameters", cause=f"reasoning_effort: {effort}"))
    if "thinking" in params or "thinkingConfig" in _vendor_fields(endpoint, params).get("generationConfig", {}):
        # The vendor's own setting takes precedence.
        settings["anthropic_thinking"] = params.get("thinking")
        settings["anthropic_effort"] = {"none": None, "minimal": "low"}.get(str(effort), effort)
    else:
        settings["thinking"] = False if effort == "none" else effort
    settings |= {
        # For some models, the library would put a notice of its own before the user's prompt.
        "framing_announcement": "never",
        # The library asks Gemini for its thoughts at every effort but "none". Asking alike shows if that is its lowest.
        "thinking_summary": True if effort and _is_gemini(endpoint) else None,
        "max_tokens": output_limit(endpoint, params),
        "stop_sequences": wrap_in_list(params["stop"]) if "stop" in params else None,
        "tool_choice": _tool_choice(params.get("tool_choice")) if params.get("tools") else None,
        "anthropic_metadata": {"user_id": params["user"]} if "user" in params else None,
        "openai_user": params.get("user"),
        "openai_text_verbosity": params.get("verbosity"),
        # OpenAI is asked to store nothing, so it returns the reasoning encrypted, to be sent back with tool results.
        "openai_store": False,
        "openai_send_reasoning_ids": True,
    }
    return without_nulls(settings)


def _bedrock_settings(endpoint: Endpoint, messages: list[Message], params: Json, vendor_fields: Json) -> Json:
    """Returns the settings that only Bedrock has. They hold the vendor's own parameters too."""
    settings = {setting: vendor_fields.get(name) for name, setting in _BEDROCK_TOP_LEVEL.items()}
    fields = without_nulls(vendor_fields, drop=_BEDROCK_TOP_LEVEL)
    settings["bedrock_additional_model_requests_fields"] = fields.pop("additionalModelRequestFields", {}) | fields
    # Without citations, Bedrock gives Claude only a PDF's text, and a scan has none. They cannot go with a forced call.
    has_pdf = any("file" in part for part in media_in(messages))
    settings["citations"] = has_pdf and endpoint.is_claude and params.get("tool_choice", "auto") in ("auto", "none")
    return without_nulls(settings)


def _vendor_fields(endpoint: Endpoint, params: Json) -> Json:
    """Returns the parameters that the library has no setting for, each at its place in the body."""
    api = endpoint.provider.api
    unknown = {"responses": (), "gemini": ("prompt_cache_key",)}.get(api, ("store", "prompt_cache_key"))
    fields = without_nulls(params, drop=(*_SHARED_PARAMS, *_CONVERTED_PARAMS, *unknown))
    choice = params.get("tool_choice")
    own_choice = choice if _tool_choice(choice) is None else None
    if _is_gemini(endpoint):
        if own_choice:
            fields, own_choice = {"toolConfig": {"functionCallingConfig": {"mode": own_choice}}} | fields, None
        # Google's guides use both snake case and camel case, and the API refuses a field that is given in both.
        fields = _camel_keys(fields)
        top = {name: _camel_keys(value) if "Config" in name else value for name, value in fields.items()}
        top = {name: value for name, value in top.items() if name in _GEMINI_TOP_LEVEL}
        config = without_nulls(fields, drop=_GEMINI_TOP_LEVEL)
        fields = merged({"generationConfig": config} if config else {}, top)
    own_tools = [tool for tool in params.get("tools") or [] if "function" not in tool]
    return fields | without_nulls({"tool_choice": own_choice, "tools": own_tools or None})


def _is_gemini(endpoint: Endpoint) -> bool:
    return endpoint.provider.api == "gemini" or (endpoint.provider.api == "vertex" and not endpoint.is_claude)


def _camel_keys(fields: Json) -> Json:
    return {re.sub(r"_(\w)", lambda match: match[1].upper(), name): value for name, value in fields.items()}


def _tool(function: Json) -> ToolDefinition:
    return ToolDefinition(
        name=function["name"],
        description=function.get("description"),
        parameters_json_schema=function.get("parameters") or {"type": "object", "properties": {}},
        strict=function.get("strict", False),
    )


def _tool_choice(choice: Any) -> Any:
    """Returns the library's form of OpenAI's `tool_choice`, or None for any other."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"function": {"name": name}}:
            return [name]
    return None


def _output(endpoint: Endpoint, response_format: Any) -> Json:
    """Returns the library's parameters for a `response_format`. They add no text to the prompt."""
    needs_strict_schema = endpoint.is_claude or endpoint.provider.api in ("anthropic", "bedrock")
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"json_schema": {"schema": schema} as given}:
            if needs_strict_schema and _has_open_object(schema):
                raise EvaluationError(Notice("error.open_schema"))
            strict = needs_strict_schema or given.get("strict", False)
            # For Gemini, the library would write the name over the schema's title.
            name = None if _is_gemini(endpoint) else given.get("name")
            definition = OutputObjectDefinition(schema, name, given.get("description"), strict)
            return {"output_mode": "native", "output_object": definition, "prompted_output_template": False}
    if needs_strict_schema:
        raise EvaluationError(Notice("error.needs_schema"))
    return {"output_mode": "prompted", "prompted_output_template": False}


def _has_open_object(schema: Any) -> bool:
    """Returns whether a schema has an object of any keys. A strict schema would allow it none."""
    if isinstance(schema, list):
        return any(map(_has_open_object, schema))
    if not isinstance(schema, dict):
        return False
    is_described = schema.get("properties") or schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}
    if "object" in wrap_in_list(schema.get("type")) and not is_described:
        return schema.get("additionalProperties") is not False
    return _has_open_object([*schema.values()])


def _instructions(system: list[Json]) -> list[ai.InstructionPart]:
    """Returns the system text. The library caches the static instructions, so those end at the last marked part."""
    end = max((number for number, part in enumerate(system, 1) if "cache_control" in part), default=0)
    static, dynamic = ("\n\n".join(part["text"] for part in parts) for parts in (system[:end], system[end:]))
    return [
        ai.InstructionPart(text, dynamic=is_dynamic) for text, is_dynamic in ((static, False), (dynamic, True)) if text
    ]
