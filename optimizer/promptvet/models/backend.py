"""What the gateway asks of a way to reach a model."""

import re
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from promptvet_metrics import Transcript
from promptvet_metrics.records import Message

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


ROLE = "embedder"
# Vectors are float32, and a text must come out as exactly like itself.
DIGITS = 6


@dataclass(frozen=True)
class Embeddings:
    """A row of length 1 for each text."""

    directions: Any
    input_tokens: int | None

    @classmethod
    def of(cls, vectors: Any, texts: int, input_tokens: int | None) -> "Embeddings":
        """Raises ValueError unless there is a vector for each text, all of one size, and none is zero."""
        rows = np.array(vectors, dtype=float)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        if rows.ndim != 2 or len(rows) != texts or not (np.isfinite(lengths).all() and lengths.all()):
            raise ValueError("it gave no usable vector for each text")
        return cls(rows / lengths, input_tokens)


class Embedder(Protocol):
    def embed(self, texts: list[str], params: dict[str, Any]) -> Embeddings:
        """Makes one try. Raises as `Backend.complete` does."""
        ...


def compare(embedder: Embedder, texts: list[str], params: dict[str, Any]) -> Transcript:
    """`data.cosines` compares the first text with each of the others.

    Only these are cached. Vectors are large, and an old one is no match for a new one if the model has changed.
    """
    found = embedder.embed(texts, params)
    cosines = (found.directions[1:] @ found.directions[0]).round(DIGITS).tolist()
    return Transcript("", data={"cosines": cosines}, input_tokens=found.input_tokens, output_tokens=0)
