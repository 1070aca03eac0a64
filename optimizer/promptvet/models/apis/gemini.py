"""Google's Gemini API."""

import mimetypes
import re
from itertools import groupby
from typing import Any
from urllib.parse import quote

from promptvet.models.apis import protocol
from promptvet.models.apis.protocol import ApiToolCall, Json, Reply, Usage, given, merged
from promptvet.models.backend import max_tokens
from promptvet_metrics.records import Message

NAME = "gemini"
# Gemini 3 refuses a call without its signature. Google documents this one for calls that it did not write.
NO_SIGNATURE = "skip_thought_signature_validator"
_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\.|gemma")
_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_UNKNOWN = ("parallel_tool_calls", "user", "logprobs", "top_logprobs", "prompt_cache_key")
_RESPELT = (*protocol.LIMIT_PARAMS, "reasoning_effort", "response_format", "stop", "tools", "tool_choice")
# Any other parameter goes inside generationConfig.
_TOP_LEVEL = ("generationConfig", "safetySettings", "toolConfig", "cachedContent", "labels", "serviceTier", "store")


def path(model_id: str) -> str:
    return f"/models/{quote(model_id.removeprefix('models/'))}:generateContent"


def headers(key: str | None) -> dict[str, str]:
    return given({"x-goog-api-key": key})


def output_limit(model_id: str, params: Json) -> int | None:
    match _vendor_fields(params):
        case {"generationConfig": {"maxOutputTokens": int(limit)}}:
            return limit
    return max_tokens(params)


def write(model_id: str, messages: list[Message], params: Json) -> Json:
    params = protocol.without_unknown(given(params), _UNKNOWN, model_id)
    system, turns = protocol.system_and_turns(messages)
    config = {
        "maxOutputTokens": max_tokens(params),
        "stopSequences": protocol.as_list(params["stop"]) if "stop" in params else None,
        "thinkingConfig": _thinking(model_id, params.get("reasoning_effort")),
        **_output_format(params.get("response_format")),
    }
    body = {
        "systemInstruction": {"parts": [_part(each) for each in system]} if system else None,
        "contents": _contents(model_id, turns),
        "generationConfig": given(config),
        "tools": _tools(params.get("tools", [])) or None,
        "toolConfig": _tool_config(params.get("tool_choice")),
    }
    return merged(given(body), _vendor_fields(params))


def _vendor_fields(params: Json) -> Json:
    """Google's guides spell each name in two ways, and the API refuses a field that is given in both."""
    fields = _camel_keys(given(params, but=_RESPELT))
    top = {name: value for name, value in fields.items() if name in _TOP_LEVEL}
    top |= {name: _camel_keys(top[name]) for name in top.keys() & {"generationConfig", "toolConfig"}}
    return merged({"generationConfig": given(fields, but=_TOP_LEVEL)}, top)


def _camel_keys(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {re.sub(r"_(\w)", lambda found: found[1].upper(), name): each for name, each in value.items()}


def _thinking(model_id: str, effort: Any) -> Json | None:
    if effort is None:
        return None
    if effort == "none":
        return {"thinkingBudget": 0}
    if _BEFORE_GEMINI_3.search(model_id) and (budget := protocol.THINKING_TOKENS.get(str(effort))):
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
    return given(function | {"parametersJsonSchema": function.get("parameters")}, but=["parameters", "strict"])


def _tool_config(choice: Any) -> Json | None:
    match choice:
        case None:
            return None
        case {"function": {"name": name}}:
            return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [name]}}
    return {"functionCallingConfig": {"mode": _MODES.get(str(choice), choice)}}


def _contents(model_id: str, turns: list[Message]) -> list[Json]:
    """A result names its call's function, and the results of parallel calls share one turn."""
    contents: list[Json] = []
    calls: list[tuple[str, Json]] = []
    for role, run in groupby(turns, key=lambda each: each["role"]):
        if role == "tool":
            contents.append({"role": "user", "parts": [_result(each, calls) for each in run]})
        elif role != "assistant":
            parts = [_part(part) for each in run for part in protocol.parts_of(each)]
            contents.append({"role": "user", "parts": parts or [{"text": ""}]})
        else:
            said = list(run)
            parts = [part for each in said for part in protocol.own_message(each, NAME) or _model_parts(model_id, each)]
            ids = [call["id"] for each in said for call in each.get("tool_calls") or []]
            calls = list(zip(ids, (part["functionCall"] for part in parts if "functionCall" in part), strict=True))
            contents.append({"role": "model", "parts": parts or [{"text": ""}]})
    return contents


def _model_parts(model_id: str, message: Message) -> list[Json]:
    calls: list[Json] = [
        {"functionCall": {"name": call["function"]["name"], "args": protocol.arguments_of(call)}}
        for call in message.get("tool_calls") or []
    ]
    if calls and not _BEFORE_GEMINI_3.search(model_id):
        calls[0]["thoughtSignature"] = NO_SIGNATURE
    return [_part(each) for each in protocol.parts_of(message)] + calls


def _result(message: Message, calls: list[tuple[str, Json]]) -> Json:
    call = dict(calls)[message["tool_call_id"]]
    response = {"output": protocol.text_of(message)}
    return {"functionResponse": given({"id": call.get("id"), "name": call["name"], "response": response})}


def _part(part: Json) -> Json:
    match part:
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"image_url": {"url": url}} | {"file": {"file_data": url}}:
            if inline := protocol.inline_data(url):
                return {"inlineData": {"mimeType": inline[0], "data": inline[1]}}
            return {"fileData": given({"mimeType": mimetypes.guess_type(url)[0], "fileUri": url})}
        case {"input_audio": {"data": data, "format": kind}}:
            return {"inlineData": {"mimeType": f"audio/{kind}", "data": data}}
    return part


def read(body: Json) -> Reply:
    usage = _usage(body.get("usageMetadata") or {})
    if blocked := (body.get("promptFeedback") or {}).get("blockReason"):
        return Reply(refusal=f"the prompt was blocked ({blocked})", usage=usage)
    candidate = body["candidates"][0]
    parts = (candidate.get("content") or {}).get("parts") or []
    return Reply(
        text="".join(part.get("text", "") for part in parts if not part.get("thought")),
        calls=[
            ApiToolCall(id=call.get("id"), name=call["name"], arguments=call.get("args"))
            for part in parts
            if (call := part.get("functionCall"))
        ],
        own=parts,
        finish=candidate.get("finishReason") if parts else candidate["finishReason"],
        usage=usage,
    )


def _usage(counts: Json) -> Usage:
    """Gemini leaves out a count that is zero."""
    if "promptTokenCount" not in counts:
        return Usage()
    return Usage(
        input_tokens=counts["promptTokenCount"] + counts.get("toolUsePromptTokenCount", 0),
        output_tokens=counts.get("candidatesTokenCount", 0) + counts.get("thoughtsTokenCount", 0),
        cached_input_tokens=counts.get("cachedContentTokenCount"),
    )
