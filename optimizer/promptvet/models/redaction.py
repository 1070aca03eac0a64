"""Keeps API keys out of what is stored and shown, when an agent or a server repeats one."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from promptvet_metrics import Transcript

# Servers that check no key are given a word, such as EMPTY, which an answer may rightly hold.
LEAST_CHARS = 12
SHOWN_CHARS = 3
_SECRET_NAME = re.compile(r"(API_?KEY|ACCESS_KEY|SECRET_KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_WORD = re.compile(rf"[\w-]{{{LEAST_CHARS},}}", re.ASCII)


class Secrets:
    def __init__(self, variables: Collection[str | None] = ()) -> None:
        """The values of these environment variables, and of any that is named like a secret."""
        values = {value.strip() for name, value in os.environ.items() if name in variables or _SECRET_NAME.search(name)}
        self._values = sorted((each for each in values if len(each) >= LEAST_CHARS), key=len, reverse=True)

    def hide_in_message(self, text: str) -> str:
        """Also hides a piece of a key, as a long message is cut."""
        return _WORD.sub(
            lambda word: _masked(word[0]) if any(word[0] in each for each in self._values) else word[0],
            self._hide(text),
        )

    def hide_in_reply(self, reply: Transcript) -> Transcript:
        if not self._values:
            return reply
        output, messages, data = self._hide([reply.output, reply.messages, reply.data])
        return replace(reply, output=output, messages=messages, data=data)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        for secret in self._values if isinstance(value, str) else ():
            value = value.replace(secret, _masked(secret)) if secret in value else value
        return value


def _masked(secret: str) -> str:
    """Keeps the key's shape, so that a veto on leaked keys still sees one."""
    return secret[:SHOWN_CHARS] + re.sub(r"[^\W_]", "x", secret[SHOWN_CHARS:])
