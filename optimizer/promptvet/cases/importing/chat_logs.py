"""Requests and their replies from production, as recorded cases."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from promptvet.cases.importing.source import Fields, Item
from promptvet.cases.reading import INPUT_NAMES, as_messages
from promptvet.cases.tables import Row
from promptvet.errors import InputError
from promptvet_metrics.conversations import (
    UnknownShape,
    call_in_full,
    conversation_in,
    is_broken_log,
    is_message,
    text_of,
    to_openai,
)
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, from_cell, quote

REQUEST_KEYS = ("messages", "contents", *INPUT_NAMES, "user_prompt", "inputs")
MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "is_error")
PROMPT_ROLES = ("system", "developer")
ROLES = {*PROMPT_ROLES, "user", "assistant", "tool", "function"}


class UnreadableReply(InputError):
    """The input still makes a case. With no `output`, it cannot pass for a reply that called no tool."""


def request_in(value: Any) -> list[Message]:
    """From a conversation in any known shape, a request that holds one, or the user's text. Raises InputError."""
    parsed = from_cell(value)
    if items := conversation_in(parsed) or as_messages(parsed):
        try:
            return to_openai(items)
        except UnknownShape as error:
            raise InputError(f"has an input in an unknown shape: {error}.") from None
    if isinstance(parsed, dict) and (key := next((each for each in REQUEST_KEYS if parsed.get(each)), None)):
        inner = parsed[key]
        if len(parsed) == 1 or "model" in parsed or "tools" in parsed or conversation_in(inner):
            return request_in(inner)
    # LangChain has a list of messages for each prompt of a batch.
    if isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], (list, str)):
        return request_in(parsed[0])
    if problem := _why_no_text(parsed):
        raise InputError(f"has an input that {problem}.")
    return [{"role": "user", "content": as_text(value)}]


def replies_in(value: Any) -> list[Message]:
    """From a response or messages in any known shape, or any other value as text. An error is none.

    Raises UnreadableReply.
    """
    parsed = from_cell(value)
    if isinstance(parsed, dict) and isinstance(parsed.get("body"), dict):
        return replies_in(parsed["body"])
    if value is None or (isinstance(parsed, dict) and (parsed.get("error") or parsed.get("choices") == [])):
        return []
    if items := conversation_in(parsed):
        try:
            return to_openai(items)
        except UnknownShape as error:
            raise UnreadableReply(f"is in an unknown shape: {error}") from None
    if problem := _why_no_text(parsed):
        raise UnreadableReply(problem)
    return [{"role": "assistant", "content": as_text(value)}]


def _why_no_text(value: Any) -> str | None:
    if isinstance(value, str) and is_broken_log(value):
        return f"is cut short, or is not JSON: {quote(value, 60)}"
    return f"holds messages in an unknown layout: {quote(value, 60)}" if _holds_messages(value) else None


def _holds_messages(value: Any) -> bool:
    """At any depth, as a stream's chunks and a graph's updates do."""
    if isinstance(value, list):
        return any(map(_holds_messages, value))
    if not isinstance(value, dict):
        return False
    is_response = bool(value.keys() & {"finish_reason", "finishReason", "promptFeedback"})
    is_chunk = isinstance(value.get("delta"), dict) or str(value.get("type")).endswith("delta")
    has_text = bool(value.keys() & {"content", "parts", "kwargs", "data", "tool_calls"})
    return is_response or is_chunk or (has_text and is_message(value)) or _holds_messages(list(value.values()))


def joined(asked: Sequence[Message], reply: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The history, which ends with the user's last message, and what the agent did next. Raises InputError.

    A reply may repeat the request, and the state of a graph with a memory has the earlier turns too.
    """
    if not (asks := _turns_of_user(asked)):
        raise InputError("has no message from the user.")
    history, begun = list(asked[: asks[-1] + 1]), list(asked[asks[-1] + 1 :])
    repeated = _turns_of_user(reply)
    if same := [index for index in repeated if text_of(reply[index]) == text_of(history[-1])]:
        remembered = list(reply[: same[-1] + 1])
        return remembered if len(_turns_of_user(remembered)) > len(asks) else history, list(reply[same[-1] + 1 :])
    return history, begun + list(reply)


def _turns_of_user(messages: Sequence[Message]) -> list[int]:
    return [index for index, each in enumerate(messages) if _role(each) == "user"]


def recorded(
    item: Item,
    asked: Sequence[Message],
    read_reply: Callable[[], list[Message]],
    complete: Callable[[list[Message]], list[Message]] = list,
    **own: Any,
) -> Fields:
    """The history is the `input`, and the rest the `output`, to which `complete` may add. Raises InputError."""
    try:
        history, reply = joined(asked, read_reply())
        if strangers := sorted({_role(each) for each in reply} - ROLES):
            raise UnreadableReply(f"has the role {quote(strangers[0])}. Call the agent `assistant`")
        reply = complete(reply)
        if not reply:
            item.lost.append("a reply: none is recorded, so the case needs a live agent")
    except UnreadableReply as error:
        history, reply = joined(asked, [])[0], []
        item.lost.append(f"its reply, which {error}")
    if _turns_of_user(reply):
        item.lost.append("what the program told the model, as the user, in the course of its reply")
    history = [_plain(each, item) for each in history if _role(each) not in PROMPT_ROLES]
    reply = [_plain(each, item) for each in reply if _role(each) not in (*PROMPT_ROLES, "user")]
    is_text = len(reply) == 1 and reply[0].keys() == {"role", "content"}
    return item.case(
        input=history[0].get("content", "") if len(history) == 1 else history,
        expected=item.take_expected("expected"),
        output=reply[0]["content"] if is_text else reply or None,
        **own,
    )


def _role(message: Message) -> str:
    return str(message["role"]).strip().lower()


def _plain(message: Message, item: Item) -> Message:
    content = message.get("refusal") or message.get("content")
    if isinstance(content, list) and (_role(message) != "tool" or all(map(_is_part, content))):
        parts = [each if isinstance(each, dict) else {"text": as_text(each)} for each in content]
        texts = [each.get("text", each.get("refusal")) for each in parts]
        item.lost += [f"a part of type {p.get('type')}" for p, text in zip(parts, texts, strict=True) if text is None]
        content = "\n".join(as_text(each) for each in texts if each is not None)
    calls = [call_in_full(each) for each in message.get("tool_calls") or []]
    own = {
        **message,
        "role": _role(message),
        "content": None if content is None or (calls and not content) else as_text(content),
        "tool_calls": calls,
        "is_error": message.get("is_error") or message.get("status") == "error" or None,
    }
    return {key: own[key] for key in MESSAGE_KEYS if own.get(key) not in (None, [])}


def _is_part(value: Any) -> bool:
    """As opposed to an item of the list that a tool returned."""
    return isinstance(value, dict) and value.get("type") in value


COLUMNS = ["messages", "request", "conversations", "conversation", "contents"]
REQUEST_FIELDS = ("model", "user", "metadata")


def conversations_in(rows: list[Row]) -> Iterator[Row]:
    """A file may be one conversation's messages, and a row may be a bare list of them."""
    whole = [row.values for row in rows]
    if is_message(whole[0]) and all(isinstance(each, dict) and not each.keys() & COLUMNS for each in whole):
        rows = [Row(rows[0].place, whole)]
    return (Row(row.place, {"messages": row.values}) if isinstance(row.values, list) else row for row in rows)


def convert(item: Item) -> Iterator[Fields]:
    request = from_cell(item.take("request", "body"))
    if isinstance(request, dict):
        said = next((request[key] for key in ("messages", "contents", "input") if request.get(key)), None)
        is_text = "input" in request
        item.values = {key: request[key] for key in REQUEST_FIELDS if key in request} | item.values
    elif conversation_in(request):
        said, is_text = request, False
    else:
        said, is_text = item.take_input("messages", *COLUMNS[2:], "input"), bool(item.input)
    if not (conversation_in(said) or (isinstance(said, str) and (is_text or is_broken_log(said)))):
        raise InputError("has no list of {role, content} messages.")
    response = _response(item)
    calls = item.take("tool_calls")

    def read_reply() -> list[Message]:
        reply = replies_in(response)
        if calls and not any(each.get("tool_calls") for each in reply):
            return replies_in({"role": "assistant", "tool_calls": calls}) + reply
        return reply

    yield recorded(item, request_in(said), read_reply)


def _response(item: Item) -> object:
    for key in ("choices", "candidates"):
        if choices := item.take(key):
            return {key: from_cell(choices)}
    return item.take("response", "completion", "output")
