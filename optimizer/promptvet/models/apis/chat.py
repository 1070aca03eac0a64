"""OpenAI's Chat Completions, which most providers and every `base_url` speak."""

import re

from promptvet.models.apis.protocol import ApiToolCall, Json, Reply, Usage, given, own_message
from promptvet.models.backend import OWN, max_tokens
from promptvet_metrics.records import Message
from promptvet_metrics.values import parse_json

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def is_stream(text: str) -> bool:
    return text.lstrip().startswith(("data:", "event:", "id:", ":"))


def joined(text: str) -> Json:
    """An error that the stream holds is returned instead. Raises one of MALFORMED, also if the stream broke off."""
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
            finish, delta = choice.get("finish_reason") or finish, choice.get("delta") or {}
            _append(message, given(delta, but=["role", "tool_calls"]))
            for piece in delta.get("tool_calls") or []:
                _append_call(calls.setdefault(piece.get("index", 0), {"function": {}}), piece)
    if not finish:
        raise ValueError("the stream has no end")
    choice = {"message": message | {"tool_calls": [*calls.values()]}, "finish_reason": finish}
    return {"choices": [choice], "usage": usage}


def _append(whole: Json, pieces: Json) -> None:
    for name, piece in pieces.items():
        whole[name] = whole[name] + piece if isinstance(whole.get(name), (str, list)) else piece


def _append_call(call: Json, piece: Json) -> None:
    """Only the arguments come in pieces. Later chunks repeat the id and name, or leave them empty."""
    function = piece.get("function") or {}
    call |= {name: value for name, value in piece.items() if value and name != "function"}
    call["function"] |= {"name": function["name"]} if function.get("name") else {}
    _append(call["function"], {"arguments": function.get("arguments") or ""})


NAME = "chat"
# Such as reasoning_content (DeepSeek), reasoning_details (OpenRouter) and extra_content (Gemini).
_THINKING_FIELD = re.compile(r"reasoning|thinking|thought|signature|encrypted|extra_content")
# Once a tool was called, these refuse an assistant's message without `reasoning_content`. Kimi refuses an empty one.
_NEEDS_REASONING = {r"deepseek-(chat|reasoner|v\d|flash|pro)": "", "kimi-": " "}
# Gemini puts its thinking before the answer in this block, and says so in `extra_content`.
_THOUGHT = re.compile(r"\A\s*<thought>.*?(</thought>\s*|\Z)", re.DOTALL)
_PLAIN_CALL_FIELDS = ("id", "type", "function", "index")


def path(model_id: str) -> str:
    return "/chat/completions"


def headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def output_limit(model_id: str, params: Json) -> int | None:
    limit, thinking = max_tokens(params), params.get("thinking_budget")
    # Qwen's thinking has a budget of its own, beside the answer's.
    return limit + thinking if limit and isinstance(thinking, int) and thinking > 0 else limit


def write(model_id: str, messages: list[Message], params: Json) -> Json:
    return {"model": model_id, "messages": _with_reasoning(model_id, [*map(_message, messages)]), **params}


def _with_reasoning(model_id: str, messages: list[Message]) -> list[Message]:
    """A message from a case's own history has none, so it gets a blank."""
    blank = next((blank for name, blank in _NEEDS_REASONING.items() if re.match(name, model_id)), None)
    if blank is None or not any(each.get("tool_calls") for each in messages):
        return messages
    return [{"reasoning_content": blank} | each if each["role"] == "assistant" else each for each in messages]


def _message(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    own = own_message(message, NAME) or {}
    extras = own.get("tool_calls") or [{}] * len(message["tool_calls"])
    # A call's `index` belongs to replies, and some providers refuse it in a request.
    calls = [given(call | extra, but=["index"]) for call, extra in zip(message["tool_calls"], extras, strict=True)]
    return {name: value for name, value in message.items() if name != OWN} | own | {"tool_calls": calls}


def read(body: Json) -> Reply:
    choice = body["choices"][0]
    message, finish = choice["message"], choice.get("finish_reason")
    content, calls = message.get("content") or "", message.get("tool_calls") or []
    parts = content if isinstance(content, list) else [{"text": content}]
    refusals = [part["refusal"] for part in parts if part.get("type") == "refusal"]
    text = "".join(part.get("text") or "" for part in parts if _is_answer(part))
    return Reply(
        text=_THOUGHT.sub("", text) if _has_thought(message) else text,
        calls=[
            ApiToolCall(id=each.get("id"), name=each["function"]["name"], arguments=each["function"].get("arguments"))
            for each in calls
        ],
        own=_own(message, content, calls),
        # OpenRouter can report as "stop" what the provider behind it ended with a fault.
        finish=choice.get("native_finish_reason") or finish if finish in ("stop", None) else finish,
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


def _own(message: Json, content: str | list[Json], calls: list[Json]) -> Json:
    """Only what the plain message lacks. Providers refuse some of their replies' other fields, such as `refusal`."""
    own = {name: value for name, value in given(message).items() if _THINKING_FIELD.search(name)}
    if isinstance(content, list) or "</think>" in content:
        own["content"] = content
    if any(extras := [given(call, but=_PLAIN_CALL_FIELDS) for call in calls]):
        own["tool_calls"] = extras
    return own


def _usage(usage: Json) -> Usage:
    sent, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    details = usage.get("prompt_tokens_details") or {}
    thinking = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    if sent is not None and written is not None:
        # xAI and Gemini bill thinking that `completion_tokens` leaves out.
        written = max(written + thinking if thinking > written else written, (usage.get("total_tokens") or 0) - sent)
    return Usage(
        input_tokens=sent,
        output_tokens=written,
        reasoning_tokens=thinking or None,
        cached_input_tokens=details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
        or usage.get("num_cached_tokens"),
        cache_write_tokens=details.get("cache_write_tokens") or details.get("cache_creation_input_tokens"),
    )
