"""Asks for prompt caching at the providers that cache only when asked, which is wherever Claude is served.

A search sends one prompt with hundreds of cases. Writing it to the provider's cache costs a quarter more, and each read
then costs a tenth. So the part of a request that every case shares is marked with `cache_control`, and the first
request with that part goes alone, since requests that are sent together would all write it.
"""

import os.path
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from promptvet.config.settings import Model
from promptvet.models.apis.chat import SYSTEM_ROLES, parts_of, text_of
from promptvet.models.backend import Json
from promptvet.models.routing import endpoint_of
from promptvet_metrics.records import Message, as_text, digest

# No provider caches fewer than about 500 tokens.
MIN_BYTES = 1500
# An entry lasts five minutes from its last use.
LIFETIME_SECONDS = 280
# A text is split at the end of a line, if there is one this near to where the shared part ends.
LINE_CHARS = 200
_MARK = {"cache_control": {"type": "ephemeral"}}


def caches_if_asked(model: Model) -> bool:
    """Returns whether the model's provider caches a prompt only where it is marked."""
    endpoint = endpoint_of(model)
    if not endpoint:
        return False
    is_resold = endpoint.provider.is_cloud or "openrouter" in endpoint.origin
    return endpoint.provider.api == "anthropic" or (endpoint.is_claude and is_resold)


def with_cache_marks(
    model: Model, messages: list[Message], params: Json, template: list[Message] | None
) -> tuple[list[Message], str | None]:
    """Returns the messages with their shared part marked, and a key for that part, or None if nothing is marked.

    `template` is the prompt before a case fills it. Without one, the system messages are taken to be shared. A request
    that has marks of the user's own is left as it is.
    """
    if not caches_if_asked(model) or any("cache_control" in fields for fields in [params, *_all_parts(messages)]):
        return messages, None
    shared = shared_texts(messages, template or [message for message in messages if message["role"] in SYSTEM_ROLES])
    # The model's own turns cannot carry a mark.
    places = [index for index, text in enumerate(shared) if text.strip() and messages[index]["role"] != "assistant"]
    prefix = as_text([params.get("tools"), shared])
    if not places or len(prefix.encode()) < MIN_BYTES:
        return messages, None
    # The system text has a mark of its own, as candidates that differ only in their examples share it.
    marked = {places[-1], *[index for index in places if messages[index]["role"] in SYSTEM_ROLES][-1:]}
    messages = [
        _marked(message, shared[index]) if index in marked else message for index, message in enumerate(messages)
    ]
    return messages, digest([model.name, prefix])


def _all_parts(messages: list[Message]) -> list[Json]:
    return [part for message in messages for part in parts_of(message)]


def shared_texts(messages: list[Message], template: list[Message]) -> list[str]:
    """Returns the text of each message up to the first place where the case has changed the template."""
    shared: list[str] = []
    for message, original in zip(messages, template, strict=False):
        parts = parts_of(message)
        text = parts[0].get("text", "") if parts else ""
        common = os.path.commonprefix([text, text_of(original)])  # noqa: RUF071
        if text[len(common) :].strip():
            line_end = common.rfind("\n", max(0, len(common) - LINE_CHARS)) + 1
            return [*shared, common[: line_end or len(common)]]
        shared.append(text)
        if len(parts) > 1:
            break
    return shared


def _marked(message: Message, shared: str) -> Message:
    first, *others = parts_of(message)
    rest = first["text"][len(shared) :]
    parts = [{"type": "text", "text": shared, **_MARK}, *([{"type": "text", "text": rest}] if rest else []), *others]
    return message | {"content": parts}


class FirstWrites:
    """Makes requests wait while the first one with their shared part writes it to the provider's cache."""

    def __init__(self) -> None:
        self._locks: dict[str, threading.Lock] = {}
        self._expiries: dict[str, float] = {}

    @contextmanager
    def turn(self, key: str | None) -> Iterator[None]:
        """Waits until a request with this key from `with_cache_marks` may be sent."""
        if key:
            with self._locks.setdefault(key, threading.Lock()):
                if self._expiries.get(key, 0) < time.monotonic():
                    try:
                        yield
                    finally:
                        self._expiries[key] = time.monotonic() + LIFETIME_SECONDS
                    return
                self._expiries[key] = time.monotonic() + LIFETIME_SECONDS
        yield
