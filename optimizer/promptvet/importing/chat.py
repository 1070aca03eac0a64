"""Chat logs: conversations, or requests with their responses."""

from collections.abc import Iterator

from promptvet.cases.tables import Row
from promptvet.errors import InputError
from promptvet.importing.exchange import recorded, replies_in, request_in
from promptvet.importing.source import Fields, Item
from promptvet_metrics.conversations import conversation_in, is_broken_log, is_message
from promptvet_metrics.records import Message
from promptvet_metrics.values import from_cell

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
