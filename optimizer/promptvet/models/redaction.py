"""Keeps API keys out of what is stored and shown, when an agent or a server repeats one."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from promptvet_metrics import Transcript
from promptvet_metrics.reasons import Reason

# Servers that check no key are given a word, such as EMPTY, which an answer may rightly hold.
MIN_SECRET_CHARS = 12
SHOWN_CHARS = 3

_SECRET_NAME = re.compile(r"(API_?KEY|ACCESS_KEY|SECRET_KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_LONG_WORD = re.compile(rf"[\w-]{{{MIN_SECRET_CHARS},}}", re.ASCII)


class Secrets:
    """The secrets to mask: the values of the given environment variables, and of any that is named like a secret."""

    def __init__(self, variables: Collection[str | None] = ()) -> None:
        values = {value.strip() for name, value in os.environ.items() if name in variables or _SECRET_NAME.search(name)}
        # Longest first, in case one secret holds another.
        self._values = sorted((value for value in values if len(value) >= MIN_SECRET_CHARS), key=len, reverse=True)

    def hide_in_message(self, text: str) -> str:
        """Returns a message with every secret masked, and any long piece of one, as left where a text was cut.

        A notice stays a notice, with its arguments masked too, since they are stored. Only if a secret is not inside
        one argument, so that it could be put together again from them, does the notice become plain text.
        """
        if not self._values:
            return text
        masked = self._hide_with_pieces(text)
        if masked == text:
            return text
        if isinstance(text, Reason):
            notice = text.map_text(self._hide_with_pieces)
            if notice == masked:
                return notice
        return masked

    def hide_in_reply(self, reply: Transcript) -> Transcript:
        """Returns a transcript with every whole secret masked in its output, messages and data."""
        if not self._values:
            return reply
        output, messages, data = self._hide([reply.output, reply.messages, reply.data])
        return replace(reply, output=output, messages=messages, data=data)

    def _hide_with_pieces(self, text: str) -> str:
        def hide_piece(word: re.Match[str]) -> str:
            return _masked(word[0]) if any(word[0] in secret for secret in self._values) else word[0]

        return _LONG_WORD.sub(hide_piece, self._hide(text))

    def _hide(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if isinstance(value, str):
            for secret in self._values:
                if secret in value:
                    value = value.replace(secret, _masked(secret))
        return value


def _masked(secret: str) -> str:
    """Returns a mask of the same shape as the secret, so that a veto on leaked keys still sees one."""
    return secret[:SHOWN_CHARS] + re.sub(r"[^\W_]", "x", secret[SHOWN_CHARS:])
