"""What every API's module provides, and the parts of a request that they all read."""

import logging
import re
from collections.abc import Collection
from functools import cache
from typing import Any, Protocol

from pydantic import BaseModel, NonNegativeInt

from promptvet.models.backend import OWN
from promptvet.notices import Notice
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, from_cell, is_empty

Json = dict[str, Any]


class Usage(BaseModel):
    """As it is billed: the input includes what was cached, and the output includes the thinking."""

    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    cached_input_tokens: NonNegativeInt | None = None
    cache_write_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class ApiToolCall(BaseModel):
    id: str | None
    name: str
    arguments: Any


class Reply(BaseModel):
    """`text` holds no thinking. `finish` is in the provider's words, and `own` is what it needs back with the calls."""

    text: str = ""
    calls: list[ApiToolCall] = []
    own: Any = None
    finish: str | None = None
    refusal: str | None = None
    usage: Usage = Usage()


class Api(Protocol):
    NAME: str

    def path(self, model_id: str) -> str: ...

    def headers(self, key: str | None) -> dict[str, str]: ...

    def write(self, model_id: str, messages: list[Message], params: Json) -> Json: ...

    def read(self, body: Json) -> Reply:
        """Raises one of MALFORMED if the body is no reply of this API."""
        ...

    def output_limit(self, model_id: str, params: Json) -> int | None: ...


MALFORMED = (ValueError, LookupError, TypeError, AttributeError)

log = logging.getLogger(__name__)

SYSTEM_ROLES = ("system", "developer")
LIMIT_PARAMS = ("max_tokens", "max_completion_tokens")
# What `reasoning_effort` means to a model that takes a number of tokens instead.
THINKING_TOKENS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)


def own_message(message: Message, api_name: str) -> Any:
    """The provider's own form of the message, if this API wrote it."""
    return message.get(OWN, {}).get(api_name)


def parts_of(message: Message) -> list[Json]:
    content = message.get("content")
    if isinstance(content, list):
        return [each if isinstance(each, dict) else {"type": "text", "text": as_text(each)} for each in content]
    return [] if is_empty(content) else [{"type": "text", "text": as_text(content)}]


def text_of(message: Message) -> str:
    return "".join(part.get("text", "") for part in parts_of(message))


def with_a_question(messages: list[Message]) -> list[Message]:
    """Most providers refuse an empty system message, and a request in which nobody but the system speaks."""
    kept = [each for each in messages if each["role"] not in SYSTEM_ROLES or text_of(each).strip()] or messages
    if all(each["role"] in SYSTEM_ROLES for each in kept):
        return [*kept[:-1], {**kept[-1], "role": "user"}]
    return kept


def system_and_turns(messages: list[Message]) -> tuple[list[Json], list[Message]]:
    """The parts of the system messages, and all the other messages."""
    messages = with_a_question(messages)
    system = [part for each in messages if each["role"] in SYSTEM_ROLES for part in parts_of(each)]
    return system, [each for each in messages if each["role"] not in SYSTEM_ROLES]


def arguments_of(call: Json) -> Json:
    """Providers refuse a history with malformed arguments in it, so those go back as an empty object."""
    arguments = from_cell(call["function"].get("arguments"))
    return arguments if isinstance(arguments, dict) else {}


def inline_data(url: str) -> tuple[str, str] | None:
    """The media type and base64 text in a `data:` URL."""
    found = _DATA_URL.fullmatch(url)
    return (found[1], found[2]) if found else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def given(params: Json, but: Collection[str] = ()) -> Json:
    return {name: value for name, value in params.items() if value is not None and name not in but}


def merged(ours: Json, theirs: Json) -> Json:
    """What the user wrote in the provider's own words wins, without losing the rest of the same object."""
    return ours | {
        name: merged(ours[name], value) if isinstance(value, dict) and isinstance(ours.get(name), dict) else value
        for name, value in theirs.items()
    }


def without_unknown(params: Json, unknown: Collection[str], model_id: str) -> Json:
    """So that one experiment can compare models whose providers lack each other's sampling parameters."""
    for name in params.keys() & unknown:
        warn_once(Notice("warning.unknown_parameter", model=model_id, name=name))
    return {name: value for name, value in params.items() if name not in unknown}


@cache
def warn_once(message: str) -> None:
    log.warning("%s", message)
