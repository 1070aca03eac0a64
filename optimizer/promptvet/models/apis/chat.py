"""OpenAI's Chat Completions API, which most providers and every `base_url` use.

Requests and replies come first, then the reassembly of streamed replies, and then helpers for reading messages. The
other APIs share the helpers, since this API's message format is also promptvet's own.

"Provider data" is the part of a reply that has to be sent back with the results of its tool calls, such as the model's
signed reasoning. It is kept in the assistant's message, under the key PROVIDER_DATA.
"""

import re
from typing import Any

from promptvet.models.backend import PROVIDER_DATA, ApiToolCall, Json, Reply, TokenUsage, is_fault, without_nulls
from promptvet_metrics.records import Message, as_text, is_empty, parse_json

NAME = "chat"

SYSTEM_ROLES = ("system", "developer")
_PLAIN_CALL_FIELDS = ("id", "type", "function", "index")
# Matches the fields of a reply that hold reasoning, such as reasoning_content (DeepSeek), reasoning_details
# (OpenRouter) and extra_content (Gemini).
_THINKING_FIELD = re.compile(r"reasoning|thinking|thought|signature|encrypted|extra_content")
# Once a tool has been called, these models refuse an assistant's message that has no `reasoning_content`. The value is
# the filler to send. Kimi refuses an empty string.
_BLANK_REASONING = {r"deepseek-(chat|reasoner|v\d|flash|pro)": "", "kimi-": " "}
# Gemini puts its thinking before the answer in this block, and says so in `extra_content`.
_THOUGHT = re.compile(r"\A\s*<thought>.*?(</thought>\s*|\Z)", re.DOTALL)


def build_request(model_id: str, messages: list[Message], params: Json) -> Json:
    """Returns the request's JSON body. The parameters are passed through unchanged."""
    messages = [_with_provider_data(message) for message in messages]
    return {"model": model_id, "messages": _with_reasoning(model_id, messages), **params}


def _with_provider_data(message: Message) -> Message:
    """Returns a message with tool calls as its provider wrote it, by merging its provider data back in.

    The data's `tool_calls` has the extra fields of each call, in order. Its other fields belong to the message:

        {"tool_calls": [call], PROVIDER_DATA: {"chat": {"reasoning": "…", "tool_calls": [{"signature": "…"}]}}}
        ->  {"tool_calls": [call | {"signature": "…"}], "reasoning": "…"}
    """
    if not message.get("tool_calls"):
        return message
    provider_fields = provider_data(message, NAME) or {}
    extras = provider_fields.get("tool_calls") or [{}] * len(message["tool_calls"])
    # A call's `index` belongs to replies, and some providers refuse it in a request.
    calls = [
        without_nulls(call | extra, drop=["index"]) for call, extra in zip(message["tool_calls"], extras, strict=True)
    ]
    plain = {name: value for name, value in message.items() if name != PROVIDER_DATA}
    return plain | provider_fields | {"tool_calls": calls}


def _with_reasoning(model_id: str, messages: list[Message]) -> list[Message]:
    """Adds a blank `reasoning_content` to assistant messages that have none, if the model requires the field."""
    blank = next((blank for pattern, blank in _BLANK_REASONING.items() if re.match(pattern, model_id)), None)
    if blank is None or not any(message.get("tool_calls") for message in messages):
        return messages
    return [
        {"reasoning_content": blank} | message if message["role"] == "assistant" else message for message in messages
    ]


def parse_reply(body: Json) -> Reply:
    """Parses a response's JSON body. A wrong shape raises KeyError, TypeError or the like (`backend.MALFORMED`)."""
    choice = body["choices"][0]
    message = choice["message"]
    content = message.get("content") or ""
    calls = message.get("tool_calls") or []
    parts = content if isinstance(content, list) else [{"text": content}]
    refusals = [part["refusal"] for part in parts if part.get("type") == "refusal"]
    text = "".join(part.get("text") or "" for part in parts if _is_answer(part))
    finish = choice.get("finish_reason")
    # OpenRouter can report "stop" even when the provider behind it ended the reply with an error.
    if finish in ("stop", None) and is_fault(choice.get("native_finish_reason") or ""):
        finish = choice["native_finish_reason"]
    return Reply(
        text=_THOUGHT.sub("", text) if _has_thought(message) else text,
        calls=[
            ApiToolCall(id=call.get("id"), name=call["function"]["name"], arguments=call["function"].get("arguments"))
            for call in calls
        ],
        provider_data=_fields_to_send_back(message, content, calls),
        finish=finish,
        refusal=message.get("refusal") or "".join(refusals),
        usage=_usage(body.get("usage") or {}),
    )


def _is_answer(part: Json) -> bool:
    return part.get("type", "text") in ("text", "output_text") and not part.get("thought")


def _has_thought(message: Json) -> bool:
    match message:
        case {"extra_content": {"google": {"thought": True}}}:
            return True
    return False


def _fields_to_send_back(message: Json, content: str | list[Json], calls: list[Json]) -> Json:
    """Returns a reply's provider data: its reasoning, and any non-standard fields of its tool calls.

    The whole message is not kept, since providers refuse some of a reply's fields in a request, such as `refusal`.
    """
    fields = {name: value for name, value in without_nulls(message).items() if _THINKING_FIELD.search(name)}
    if isinstance(content, list) or "</think>" in content:
        fields["content"] = content
    extras = [without_nulls(call, drop=_PLAIN_CALL_FIELDS) for call in calls]
    if any(extras):
        fields["tool_calls"] = extras
    return fields


def _usage(usage: Json) -> TokenUsage:
    """Reads the token counts. Providers differ in where they report cached tokens."""
    input_tokens = usage.get("prompt_tokens")
    output_tokens = usage.get("completion_tokens")
    details = usage.get("prompt_tokens_details") or {}
    thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    if input_tokens is not None and output_tokens is not None:
        # xAI and Gemini bill thinking that `completion_tokens` leaves out.
        if thinking > output_tokens:
            output_tokens += thinking
        output_tokens = max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens)
    return TokenUsage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        reasoning_tokens=thinking or None,
        cached_input_tokens=details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
        or usage.get("num_cached_tokens"),
        cache_write_tokens=details.get("cache_write_tokens") or details.get("cache_creation_input_tokens"),
    )


def is_stream(text: str) -> bool:
    """Returns whether a response's text is a stream of server-sent events."""
    return text.lstrip().startswith(("data:", "event:", "id:", ":"))


def join_stream(text: str) -> Json:
    """Reassembles a streamed reply into the body of an ordinary response. An error event is returned as the body.

    Raises one of `backend.MALFORMED` if the stream cannot be read, or ended early.
    """
    message: Json = {}
    calls: dict[int, Json] = {}
    usage = finish = None
    # Not splitlines(), which also splits at characters that JSON leaves unescaped.
    events = [line.removeprefix("data:").strip() for line in text.split("\n") if line.startswith("data:")]
    for chunk in (parse_json(event) for event in events if event != "[DONE]"):
        if chunk.get("error"):
            return dict(chunk)
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or []:
            finish = choice.get("finish_reason") or finish
            delta = choice.get("delta") or {}
            _append_delta(message, without_nulls(delta, drop=["role", "tool_calls"]))
            for piece in delta.get("tool_calls") or []:
                _append_call(calls.setdefault(piece.get("index", 0), {"function": {}}), piece)
    if not finish:
        raise ValueError("the stream has no end")
    choice = {"message": message | {"tool_calls": [*calls.values()]}, "finish_reason": finish}
    return {"choices": [choice], "usage": usage}


def _append_delta(whole: Json, pieces: Json) -> None:
    """Adds a chunk's fields to `whole` in place. Text and lists are concatenated, and other values replaced."""
    for name, piece in pieces.items():
        whole[name] = whole[name] + piece if isinstance(whole.get(name), (str, list)) else piece


def _append_call(call: Json, piece: Json) -> None:
    """Adds a chunk to a call. Only the arguments come in pieces: later chunks repeat the id and name, or omit them."""
    function = piece.get("function") or {}
    call |= {name: value for name, value in piece.items() if value and name != "function"}
    if function.get("name"):
        call["function"]["name"] = function["name"]
    _append_delta(call["function"], {"arguments": function.get("arguments") or ""})


def parts_of(message: Message) -> list[Json]:
    """Returns a message's content as a list of parts, whichever way it is written."""
    content = message.get("content")
    if isinstance(content, list):
        return [part if isinstance(part, dict) else {"type": "text", "text": as_text(part)} for part in content]
    return [] if is_empty(content) else [{"type": "text", "text": as_text(content)}]


def text_of(message: Message) -> str:
    """Returns the text of all of a message's parts."""
    return "".join(part.get("text", "") for part in parts_of(message))


def provider_data(message: Message, api_name: str) -> Any:
    """Returns the message's provider data if the reply came through the API called `api_name`, or else None."""
    return message.get(PROVIDER_DATA, {}).get(api_name)


def ensure_user_message(messages: list[Message]) -> list[Message]:
    """Drops empty system messages. If only system messages remain, the last becomes a user message.

    Most providers refuse an empty system message, and a request that has nothing but system messages.
    """
    kept = [message for message in messages if message["role"] not in SYSTEM_ROLES or text_of(message).strip()]
    kept = kept or messages
    if all(message["role"] in SYSTEM_ROLES for message in kept):
        return [*kept[:-1], {**kept[-1], "role": "user"}]
    return kept
