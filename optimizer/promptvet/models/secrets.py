"""Masks the environment's API keys and passwords in what is stored or shown.

Metrics and judges get a reply as it came, and a cached reply must score the same. So the cache holds each secret's mask
followed by a tag, by which a later run finds the secret in its own environment:

    as it came       The key is sk-live-12345678.
    shown            The key is sk-xxxx-xxxxxxxx.
    in the cache     The key is sk-xxxx-xxxxxxxx[secret 5b1e09c47a3d].
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from promptvet.config.keys import MIN_KEY_CHARS, holders_key
from promptvet_metrics import Transcript
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Message, as_text

# Shorter values are not masked: servers that check no key are given a placeholder such as EMPTY, which an answer may
# contain by chance.
MIN_SECRET_CHARS = 12
UNMASKED_CHARS = 3
TAGGED = "promptvet_tagged"
"""The key in a cached reply's `data` which says that every mask in it has a tag. Other text only looks like a mask."""

_SECRET_NAME = re.compile(r"(API_?KEY|ACCESS_KEY|SECRET_KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
# A shorter value is no ordinary word or number if it has eight characters, with both a letter and a digit.
_SHORT_PASSWORD = re.compile(r"(?=.*\d)(?=.*[^\W\d_]).{8}")
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_LIKE_A_MASK = re.compile(r"x(?:[\W_]{0,3}x){5}")
_FILE = re.compile(r"data:[\w/]+;base64,[\w+/=]++\Z", re.ASCII)
_TAG = re.compile(r"\[secret [0-9a-f]{12}\]")


class Secrets:
    """Masks secrets, in case an agent, a server or a metric repeats one.

    The secrets are the values of the environment variables in `variables`, and of any variable with a name like
    *_API_KEY or *_TOKEN, and the key to sealed cases.
    """

    def __init__(self, variables: Collection[str | None] = ()) -> None:
        values = {value.strip() for name, value in os.environ.items() if name in variables or _SECRET_NAME.search(name)}
        values = {value for value in values if len(value) >= MIN_SECRET_CHARS or _SHORT_PASSWORD.match(value)}
        key = holders_key() or ""
        if len(key) >= MIN_KEY_CHARS:
            values.add(key)
        # A tool call's arguments are JSON inside a text, where a quotation mark or a Chinese character may be escaped.
        escaped = {json.dumps(value, ensure_ascii=ascii_only)[1:-1] for value in values for ascii_only in (True, False)}
        # Longest first, in case one secret holds another.
        self._values = sorted(values | escaped, key=len, reverse=True)

    def __bool__(self) -> bool:
        return bool(self._values)

    def hide(self, value: Any) -> Any:
        """Returns a JSON value with every whole secret masked, at any depth and in keys too."""
        return _map_text(value, self._mask)

    def hide_in_reply(self, reply: Transcript) -> Transcript:
        """Returns a transcript with every whole secret masked."""
        return _map_reply(reply, self._mask)

    def hide_in_request(self, messages: list[Message]) -> list[Message]:
        """Returns messages with every secret masked, also where a text in them was shortened to fit."""
        return list(_map_text(messages, lambda text: text if _FILE.match(text) else self._mask_fragments(text)))

    def hide_in_message(self, text: str) -> str:
        """Masks every secret in an error or a reason, which may quote it cut short or in lower case.

        A notice (a message that keeps its arguments, for translation) has its arguments masked too, since they are
        stored. If a secret spans several arguments, it could be rebuilt from them, so plain text is returned instead.
        """
        masked = self._mask_fragments(text)
        if masked == text:
            return text
        if isinstance(text, Reason):
            notice = text.map_text(self._mask_fragments)
            if notice == masked:
                return notice
        return masked

    def to_cache(self, reply: Transcript) -> Transcript:
        """Returns a reply as the cache may hold it, with each secret masked and tagged."""
        stored = _map_reply(reply, self._mask_and_tag) if self else reply
        return replace(stored, data={**stored.data, TAGGED: True}) if self._has_mask(stored) else stored

    def from_cache(self, stored: Transcript) -> Transcript | None:
        """Returns a cached reply as it first came, or None if a secret in it cannot be put back.

        That is so if the environment no longer holds the secret, or if the mask has no tag, as in older journals.
        """
        if TAGGED not in stored.data:
            return None if self._has_mask(stored) else stored
        data = {name: value for name, value in stored.data.items() if name != TAGGED}
        reply = _map_reply(replace(stored, data=data), self._unmask)
        return None if _TAG.search(_text_of(reply)) else reply

    def _mask(self, text: str) -> str:
        for secret in self._values:
            if secret in text:
                text = text.replace(secret, _masked(secret))
        return text

    def _mask_and_tag(self, text: str) -> str:
        for secret in self._values:
            if secret in text:
                text = text.replace(secret, _tagged(secret))
        return text

    def _unmask(self, text: str) -> str:
        for secret in reversed(self._values):
            if _masked(secret) in text:
                text = text.replace(_tagged(secret), secret)
        return text

    def _has_mask(self, reply: Transcript) -> bool:
        text = _text_of(reply)
        if _LIKE_A_MASK.search(text) or _TAG.search(text):
            return True
        return any(_masked(secret) in text for secret in self._values)

    @cached_property
    def _fragments(self) -> set[str]:
        """Every run of `MIN_SECRET_CHARS` in a secret, and each shorter start of one that ends in an ellipsis."""
        fragments = set()
        for secret in self._values:
            starts = range(max(1, len(secret) - MIN_SECRET_CHARS + 1))
            fragments |= {secret[start : start + MIN_SECRET_CHARS] for start in starts}
            fragments |= {f"{secret[:end]}…" for end in range(UNMASKED_CHARS + 1, MIN_SECRET_CHARS)}
        return {fragment.lower() for fragment in fragments}

    def _mask_fragments(self, text: str) -> str:
        lower_case = text.lower()
        hidden: set[int] = set()
        for fragment in self._fragments:
            if fragment in lower_case:
                for match in re.finditer(re.escape(fragment), text, re.IGNORECASE):
                    hidden.update(range(match.start() + UNMASKED_CHARS, match.end()))
        if not hidden:
            return text
        return _LETTER_OR_DIGIT.sub(lambda match: "x" if match.start() in hidden else match[0], text)


@cache
def _masked(secret: str) -> str:
    """Returns a mask with the secret's shape, by which its owner can tell which one has leaked."""
    return secret[:UNMASKED_CHARS] + _LETTER_OR_DIGIT.sub("x", secret[UNMASKED_CHARS:])


@cache
def _tagged(secret: str) -> str:
    """Returns the mask and its tag. The hash is a slow one, so that a password cannot cheaply be guessed from it."""
    tag = hashlib.scrypt(secret.encode(errors="replace"), salt=b"promptvet", n=2**14, r=8, p=1, dklen=6)
    return f"{_masked(secret)}[secret {tag.hex()}]"


def _text_of(reply: Transcript) -> str:
    return as_text([reply.output, reply.messages, reply.data])


def _map_reply(reply: Transcript, change: Callable[[str], str]) -> Transcript:
    output, messages, data, replies = _map_text([reply.output, reply.messages, reply.data, reply.replies], change)
    return replace(reply, output=output, messages=messages, data=data, replies=tuple(replies))


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_text(key, change): _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
