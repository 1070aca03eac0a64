"""Imports chat logs as recorded cases: cases whose `output` is the logged reply, so scoring them needs no agent.

A case's input is the conversation up to the user's last message, without the system prompt. This row:

    {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}], "response": "Hello"}

becomes `{"input": "Hi", "output": "Hello"}`. Messages in any provider's format are converted to OpenAI's. The trace
importers use `request_in`, `replies_in` and `recorded_case` too.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from promptvet.cases.files import Row
from promptvet.cases.importing.source import Fields, ImportedRow
from promptvet.cases.reading import INPUT_NAMES, as_messages
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.conversations import (
    UnknownShape,
    call_in_full,
    conversation_in,
    is_broken_log,
    is_message,
    text_of,
    to_openai,
)
from promptvet_metrics.records import Message, as_text, from_cell, quote

# The columns in which a log may keep its conversation.
COLUMNS = ["messages", "request", "conversations", "conversation", "contents"]
# The keys under which a request, or a traced function's arguments, may hold what the user said.
REQUEST_KEYS = ("messages", "contents", *INPUT_NAMES, "user_prompt", "inputs")
# What a case keeps of a request, besides its messages, and of each message.
KEPT_REQUEST_KEYS = ("model", "user", "metadata")
KEPT_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id", "function_call", "is_error")

PROMPT_ROLES = ("system", "developer")
ROLES = {*PROMPT_ROLES, "user", "assistant", "tool", "function"}


class UnreadableReply(InputError):
    """Raised for a logged reply that cannot be read.

    The input still makes a case. The case gets no `output`, since a partly read reply could be scored as if the agent
    had called no tool.
    """


def conversations_in(rows: list[Row]) -> Iterator[Row]:
    """Yields a row for each conversation. A row may be a bare list of messages, and so may the whole file."""
    objects = [row.values for row in rows]
    if is_message(objects[0]) and all(isinstance(fields, dict) and not fields.keys() & COLUMNS for fields in objects):
        rows = [Row(rows[0].place, objects)]
    for row in rows:
        yield Row(row.place, {"messages": row.values}) if isinstance(row.values, list) else row


def convert_chat(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for one row of a chat log. Raises InputError if the row holds no conversation."""
    conversation = _take_conversation(item)
    response = _take_response(item)
    tool_calls = item.take("tool_calls")

    def read_reply() -> list[Message]:
        reply = replies_in(response)
        if tool_calls and not any(message.get("tool_calls") for message in reply):
            return replies_in({"role": "assistant", "tool_calls": tool_calls}) + reply
        return reply

    yield recorded_case(item, request_in(conversation), read_reply)


def _take_conversation(item: ImportedRow) -> Any:
    """Removes and returns the row's conversation, which may be inside a logged request. Raises InputError if none."""
    request = from_cell(item.take("request", "body"))
    if isinstance(request, dict):
        conversation = next((request[key] for key in ("messages", "contents", "input") if request.get(key)), None)
        may_be_text = "input" in request
        item.values = {key: request[key] for key in KEPT_REQUEST_KEYS if key in request} | item.values
    elif conversation_in(request):
        return request
    else:
        conversation = item.take_input("messages", "conversations", "conversation", "contents", "input")
        may_be_text = bool(item.input)
    if conversation_in(conversation):
        return conversation
    # `request_in` gives the better error for a log that was cut short.
    if isinstance(conversation, str) and (may_be_text or is_broken_log(conversation)):
        return conversation
    raise InputError(Notice("importing.row_no_messages"))


def _take_response(item: ImportedRow) -> Any:
    """Removes and returns the row's response: OpenAI's `choices`, Gemini's `candidates`, or a plain field."""
    for key in ("choices", "candidates"):
        if choices := item.take(key):
            return {key: from_cell(choices)}
    return item.take("response", "completion", "output")


def request_in(value: Any) -> list[Message]:
    """Returns the messages of a conversation in any known shape, of a request that holds one, or of the user's text.

    Raises InputError if the value looks like messages and cannot be read.
    """
    parsed = from_cell(value)
    if conversation := conversation_in(parsed) or as_messages(parsed):
        try:
            return to_openai(conversation)
        except UnknownShape as error:
            raise InputError(Notice("importing.row_input_shape", error=str(error))) from None
    if isinstance(parsed, dict):
        inner = next((parsed[key] for key in REQUEST_KEYS if parsed.get(key)), None)
        # The object is unwrapped only if it is clearly a request. Otherwise the whole object is the user's input.
        if inner and (len(parsed) == 1 or "model" in parsed or "tools" in parsed or conversation_in(inner)):
            return request_in(inner)
    # LangChain has a list of messages for each prompt of a batch.
    if isinstance(parsed, list) and len(parsed) == 1 and isinstance(parsed[0], (list, str)):
        return request_in(parsed[0])
    if problem := _why_not_plain_text(parsed):
        raise InputError(Notice("importing.row_input", problem=problem))
    return [{"role": "user", "content": as_text(value)}]


def replies_in(value: Any) -> list[Message]:
    """Returns the messages of a response in any known shape. An error has none, and any other value is read as text.

    Raises UnreadableReply if the value looks like messages and cannot be read.
    """
    if value is None:
        return []
    parsed = from_cell(value)
    if isinstance(parsed, dict):
        if isinstance(parsed.get("body"), dict):
            return replies_in(parsed["body"])
        if parsed.get("error") or parsed.get("choices") == []:
            return []
    if conversation := conversation_in(parsed):
        try:
            return to_openai(conversation)
        except UnknownShape as error:
            raise UnreadableReply(Notice("importing.why_shape", error=str(error))) from None
    if problem := _why_not_plain_text(parsed):
        raise UnreadableReply(problem)
    return [{"role": "assistant", "content": as_text(value)}]


def _why_not_plain_text(value: Any) -> str | None:
    """Returns why a value must not be imported as plain text (it looks like broken messages), or else None."""
    if isinstance(value, str) and is_broken_log(value):
        return Notice("importing.why_cut_short", text=quote(value, 60))
    if _holds_messages(value):
        return Notice("importing.why_layout", text=quote(value, 60))
    return None


def _holds_messages(value: Any) -> bool:
    """Returns whether there are messages at any depth, as in a stream's chunks and a graph's updates."""
    if isinstance(value, list):
        return any(map(_holds_messages, value))
    if not isinstance(value, dict):
        return False
    is_response = bool(value.keys() & {"finish_reason", "finishReason", "promptFeedback"})
    is_chunk = isinstance(value.get("delta"), dict) or str(value.get("type")).endswith("delta")
    has_text = bool(value.keys() & {"content", "parts", "kwargs", "data", "tool_calls"})
    return is_response or is_chunk or (has_text and is_message(value)) or _holds_messages(list(value.values()))


def recorded_case(
    item: ImportedRow,
    request: Sequence[Message],
    read_reply: Callable[[], list[Message]],
    complete_reply: Callable[[list[Message]], list[Message]] = list,
    **fields: Any,
) -> Fields:
    """Returns a case whose `input` is the conversation so far, and whose `output` is what the agent did next.

    Raises InputError if the request has no user message. If either callback raises UnreadableReply, the case gets no
    `output`, and `item.lost` says why. `complete_reply` may add to the reply, as with calls that only a trace shows.
    """
    try:
        history, reply = split_exchange(request, read_reply())
        if unknown_roles := sorted({_role(message) for message in reply} - ROLES):
            raise UnreadableReply(Notice("importing.why_role", role=quote(unknown_roles[0])))
        reply = complete_reply(reply)
        if not reply:
            item.lost.append(Notice("importing.part_no_reply"))
    except UnreadableReply as error:
        history, _ = split_exchange(request, [])
        reply = []
        item.lost.append(Notice("importing.part_reply", why=str(error)))
    if _user_turns(reply):
        item.lost.append(Notice("importing.part_told"))

    history = [_simplified(message, item) for message in history if _role(message) not in PROMPT_ROLES]
    reply = [_simplified(message, item) for message in reply if _role(message) not in (*PROMPT_ROLES, "user")]
    is_only_text = len(reply) == 1 and reply[0].keys() == {"role", "content"}
    return item.case(
        input=history[0].get("content", "") if len(history) == 1 else history,
        expected=item.take_expected("expected"),
        output=reply[0]["content"] if is_only_text else reply or None,
        **fields,
    )


def split_exchange(request: Sequence[Message], reply: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Returns the history, which ends with the user's last message, and what the agent did after it.

    Raises InputError if the request has no message from the user.
    """
    user_turns = _user_turns(request)
    if not user_turns:
        raise InputError(Notice("importing.row_no_user"))
    history_end = user_turns[-1] + 1
    history = list(request[:history_end])

    # A logged reply may start by repeating the request. From a framework with memory, such as LangGraph, it may also
    # have earlier turns that the request lacks, and then it gives the fuller history.
    repeats = [index for index in _user_turns(reply) if text_of(reply[index]) == text_of(history[-1])]
    if not repeats:
        return history, [*request[history_end:], *reply]
    repeat_end = repeats[-1] + 1
    if len(_user_turns(reply[:repeat_end])) > len(user_turns):
        history = list(reply[:repeat_end])
    return history, list(reply[repeat_end:])


def _user_turns(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if _role(message) == "user"]


def _role(message: Message) -> str:
    return str(message["role"]).strip().lower()


def _simplified(message: Message, item: ImportedRow) -> Message:
    """Returns the message with its content as text, and with only the keys that a case keeps."""
    content = message.get("refusal") or message.get("content")
    if isinstance(content, list) and (_role(message) != "tool" or all(map(_is_content_part, content))):
        content = _text_of_parts(content, item)
    calls = [call_in_full(call) for call in message.get("tool_calls") or []]
    has_no_content = content is None or (calls and not content)
    fields = {
        **message,
        "role": _role(message),
        "content": None if has_no_content else as_text(content),
        "tool_calls": calls,
        "is_error": message.get("is_error") or message.get("status") == "error" or None,
    }
    return {key: fields[key] for key in KEPT_MESSAGE_KEYS if fields.get(key) not in (None, [])}


def _text_of_parts(parts: list[Any], item: ImportedRow) -> str:
    """Joins the text of a message's parts. A part without any, such as an image, is listed in `item.lost`."""
    texts = []
    for part in parts:
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else as_text(part)
        if text is None:
            item.lost.append(Notice("importing.part_of_type", type=str(part.get("type"))))
        else:
            texts.append(as_text(text))
    return "\n".join(texts)


def _is_content_part(value: Any) -> bool:
    """Tells a part of a message, such as `{type: text, text: ...}`, from an item of a list that a tool returned."""
    return isinstance(value, dict) and value.get("type") in value
