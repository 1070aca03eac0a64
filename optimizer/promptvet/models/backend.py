"""What the gateway asks of a way to reach a model."""

import re
from dataclasses import replace
from typing import Any, Protocol

from promptvet_metrics.records import Message, Transcript

OWN = "promptvet_own"
"""The key under which a message with tool calls keeps what its provider needs back, such as signed thinking."""

# Some chat templates open the block themselves, so the reply has only its end. After a space, it is a mention.
# Text is skipped in runs, since the engine keeps about 70 bytes for each step.
_THINKING = re.compile(
    r"\A(?:\s*<think>.*?(?:</think>\s*|\Z)|(?:[^<]++|<(?!think>))*?(?:(?<![ `])</think>|</think>$)\s*)", re.S | re.M
)


class Backend(Protocol):
    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError (this request is at fault) or EvaluationError."""
        ...


def without_thinking(reply: Transcript) -> Transcript:
    return replace(reply, output=_THINKING.sub("", reply.output))


def max_tokens(params: dict[str, Any]) -> int | None:
    limit = params.get("max_output_tokens") or params.get("max_tokens") or params.get("max_completion_tokens")
    return limit if isinstance(limit, int) and limit > 0 else None
