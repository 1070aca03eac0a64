"""Translates between OpenAI's chat format and Google's Gemini API.

For example, a system message "Be brief." and a user message "Hi", with `top_k: 5`, become:

    {"systemInstruction": {"parts": [{"text": "Be brief."}]},
     "contents": [{"role": "user", "parts": [{"text": "Hi"}]}], "generationConfig": {"topK": 5}}
"""

import mimetypes
import re
from itertools import groupby
from typing import Any
from urllib.parse import quote

from promptvet.models.apis import chat
from promptvet.models.backend import (
    LIMIT_PARAMS,
    THINKING_TOKENS,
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
from promptvet_metrics.records import Message, wrap_in_list

NAME = "gemini"
# Gemini 3 signs its tool calls, and refuses a history with an unsigned call. Google documents this placeholder for
# calls that Gemini did not write.
NO_SIGNATURE = "skip_thought_signature_validator"
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\.|gemma")
_TOOL_CHOICE_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_UNSUPPORTED_PARAMS = ("parallel_tool_calls", "user", "logprobs", "top_logprobs", "prompt_cache_key")
_TRANSLATED_PARAMS = (*LIMIT_PARAMS, "reasoning_effort", "response_format", "stop", "tools", "tool_choice")
# The parameters that go at the top level of the body. Any other goes inside generationConfig.
_TOP_LEVEL = ("generationConfig", "safetySettings", "toolConfig", "cachedContent", "labels", "serviceTier", "store")


def url_path(model_id: str) -> str:
    """Returns the path to append to the provider's base URL."""
    return f"/models/{quote(model_id.removeprefix('models/'))}:generateContent"


def headers(key: str | None) -> dict[str, str]:
    """Returns the header that carries the key, if there is one."""
    return without_nulls({"x-goog-api-key": key})


def output_limit(model_id: str, params: Json) -> int | None:
    """Returns the most output tokens that the request allows. Google's `maxOutputTokens` overrides `max_tokens`."""
    match _passed_through_fields(params):
        case {"generationConfig": {"maxOutputTokens": int(limit)}}:
            return limit
    return max_tokens(params)


def build_request(model_id: str, messages: list[Message], params: Json, warn: Warn) -> Json:
    """Returns the request's body."""
    params = without_unknown(without_nulls(params), _UNSUPPORTED_PARAMS, model_id, warn)
    system, turns = chat.system_and_turns(messages)
    config = {
        "maxOutputTokens": max_tokens(params),
        "stopSequences": wrap_in_list(params["stop"]) if "stop" in params else None,
        "thinkingConfig": _thinking(model_id, params.get("reasoning_effort")),
        **_output_format(params.get("response_format")),
    }
    body = {
        "systemInstruction": {"parts": [_part(part) for part in system]} if system else None,
        "contents": _contents(model_id, turns),
        "generationConfig": without_nulls(config),
        "tools": _tools(params.get("tools", [])) or None,
        "toolConfig": _tool_config(params.get("tool_choice")),
    }
    return merged(without_nulls(body), _passed_through_fields(params))


def _passed_through_fields(params: Json) -> Json:
    """Returns the parameters that need no translation, in camel case and each at its place in the body.

    Google's guides use both snake case and camel case, and the API refuses a field that is given in both.
    """
    fields = _camel_keys(without_nulls(params, drop=_TRANSLATED_PARAMS))
    top = {name: value for name, value in fields.items() if name in _TOP_LEVEL}
    top |= {name: _camel_keys(top[name]) for name in top.keys() & {"generationConfig", "toolConfig"}}
    return merged({"generationConfig": without_nulls(fields, drop=_TOP_LEVEL)}, top)


def _camel_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {re.sub(r"_(\w)", lambda match: match[1].upper(), name): item for name, item in value.items()}


def _thinking(model_id: str, effort: Any) -> Json | None:
    """Translates `reasoning_effort` into a `thinkingConfig`: a token budget before Gemini 3, and a level since."""
    if effort is None:
        return None
    if effort == "none":
        return {"thinkingBudget": 0}
    if _BEFORE_GEMINI_3.search(model_id) and (budget := THINKING_TOKENS.get(str(effort))):
        return {"thinkingBudget": budget}
    return {"thinkingLevel": "high" if effort in ("xhigh", "max") else effort}


def _output_format(response_format: Any) -> Json:
    match response_format:
        case None | {"type": "text"}:
            return {}
        case {"json_schema": {"schema": schema}}:
            return {"responseMimeType": "application/json", "responseJsonSchema": schema}
    return {"responseMimeType": "application/json"}


def _tools(tools: list[Json]) -> list[Json]:
    functions = [_declaration(tool["function"]) for tool in tools if "function" in tool]
    built_in = [tool for tool in tools if "function" not in tool]
    return [{"functionDeclarations": functions}, *built_in] if functions else built_in


def _declaration(function: Json) -> Json:
    # Gemini's own `parameters` would refuse much of JSON Schema, such as additionalProperties.
    return without_nulls(function | {"parametersJsonSchema": function.get("parameters")}, drop=["parameters", "strict"])


def _tool_config(choice: Any) -> Json | None:
    match choice:
        case None:
            return None
        case {"function": {"name": name}}:
            return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [name]}}
    return {"functionCallingConfig": {"mode": _TOOL_CHOICE_MODES.get(str(choice), choice)}}


def _contents(model_id: str, turns: list[Message]) -> list[Json]:
    """Translates the messages, merging consecutive ones of a role, as parallel calls' results must share a turn."""
    contents: list[Json] = []
    # A result has to name its call's function, so the model's latest calls are kept by id.
    calls: dict[str, Json] = {}
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        messages = list(group)
        if role == "tool":
            parts = [_result(message, calls) for message in messages]
        elif role == "assistant":
            parts = [part for message in messages for part in _model_parts(model_id, message)]
            ids = [call["id"] for message in messages for call in message.get("tool_calls") or []]
            calls = dict(zip(ids, (part["functionCall"] for part in parts if "functionCall" in part), strict=True))
        else:
            parts = [_part(part) for message in messages for part in chat.parts_of(message)]
        contents.append({"role": "model" if role == "assistant" else "user", "parts": parts or [{"text": ""}]})
    return contents


def _model_parts(model_id: str, message: Message) -> list[Json]:
    """Returns an assistant message's parts. Gemini's own tool calls go back as it wrote them, with signatures."""
    if original := chat.provider_data(message, NAME):
        return list(original)
    calls: list[Json] = [
        {"functionCall": {"name": call["function"]["name"], "args": chat.arguments_of(call)}}
        for call in message.get("tool_calls") or []
    ]
    if calls and not _BEFORE_GEMINI_3.search(model_id):
        calls[0]["thoughtSignature"] = NO_SIGNATURE
    return [_part(part) for part in chat.parts_of(message)] + calls


def _result(message: Message, calls: dict[str, Json]) -> Json:
    call = calls[message["tool_call_id"]]
    response = {"output": chat.text_of(message)}
    return {"functionResponse": without_nulls({"id": call.get("id"), "name": call["name"], "response": response})}


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"image_url": {"url": url}} | {"file": {"file_data": url}}:
            if inline := chat.inline_data(url):
                return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
            return {"fileData": without_nulls({"mimeType": mimetypes.guess_type(url)[0], "fileUri": url})}
        case {"input_audio": {"data": data, "format": kind}}:
            return {"inlineData": {"mimeType": f"audio/{kind}", "data": data}}
    return part


def parse_reply(body: Json) -> Reply:
    """Parses a response's JSON body. A wrong shape raises KeyError, TypeError or the like (`backend.MALFORMED`)."""
    usage = _usage(body.get("usageMetadata") or {})
    if blocked := (body.get("promptFeedback") or {}).get("blockReason"):
        return Reply(refusal=f"the prompt was blocked ({blocked})", usage=usage)
    candidate = body["candidates"][0]
    parts = (candidate.get("content") or {}).get("parts") or []
    calls = [part["functionCall"] for part in parts if part.get("functionCall")]
    return Reply(
        text="".join(part.get("text", "") for part in parts if not part.get("thought")),
        calls=[ApiToolCall(id=call.get("id"), name=call["name"], arguments=call.get("args")) for call in calls],
        provider_data=parts,
        # A candidate with neither content nor a finish reason is malformed, and the lookup raises KeyError.
        finish=candidate.get("finishReason") if parts else candidate["finishReason"],
        usage=usage,
    )


def _usage(counts: Json) -> TokenUsage:
    """Reads the token counts, of which Gemini leaves out any that is zero."""
    if "promptTokenCount" not in counts:
        return TokenUsage()
    return TokenUsage(
        input_tokens=counts["promptTokenCount"] + counts.get("toolUsePromptTokenCount", 0),
        output_tokens=counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
        cached_input_tokens=counts.get("cachedContentTokenCount"),
    )
