"""Joins a streamed chat completion into the reply that it would be unstreamed."""

from promptvet.models.apis.plain import given
from promptvet.models.apis.protocol import Json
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
