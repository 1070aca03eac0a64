"""What a back end is: the interfaces that a way to reach a model implements, and the values that pass through them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from promptvet.errors import CaseError, Transient
from promptvet.notices import Notice, Warn
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message

Json = dict[str, Any]

PROVIDER_DATA = "promptvet_own"
"""The key under which a message with tool calls keeps what its provider needs back, such as signed thinking."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What code raises when it reads a request or a reply of the wrong shape."""

LIMIT_PARAMS = ("max_tokens", "max_completion_tokens")
# What `reasoning_effort` means to a model that takes a number of tokens instead.
THINKING_TOKENS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576, "max": 32768}
# Cosines are rounded, since vectors are float32 and a text must come out as exactly like itself.
COSINE_DIGITS = 6

# Some chat templates open the block themselves, so the reply has only the closing tag. After a space, the tag is only
# being mentioned. Text is skipped in runs, since the regex engine keeps about 70 bytes for each step.
_THINKING = re.compile(
    r"\A(?:\s*<think>.*?(?:</think>\s*|\Z)|(?:[^<]++|<(?!think>))*?(?:(?<![ `])</think>|</think>$)\s*)", re.S | re.M
)

# Finish reasons, as the providers spell them.
_CUT_SHORT = re.compile(r"length|max_(output_)?tokens|context_window", re.IGNORECASE)
_BLOCKED = re.compile(
    r"content_filter|refusal|safety|sensitive|recitation|blocklist|prohibited|spii|armor|guardrail|^language$",
    re.IGNORECASE,
)
_MODEL_FAULT = re.compile(r"malformed|unexpected_tool|too_many_tool|missing_thought|pause_turn|other$", re.IGNORECASE)
_SERVER_FAULT = re.compile(
    r"error|abort|insufficient_system|failed|cancel|timeout|incomplete|in_progress|queued|overloaded", re.IGNORECASE
)


class Backend(Protocol):
    """A way to reach a chat model."""

    def complete(self, messages: list[Message], params: Json, attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError if this request is at fault, or EvaluationError."""
        ...


@dataclass(frozen=True)
class Embeddings:
    """The vectors of some texts. `directions` is a matrix with a row of length 1 for each text."""

    directions: Any
    input_tokens: int | None

    @classmethod
    def of(cls, vectors: Any, texts: int, input_tokens: int | None) -> "Embeddings":
        """Normalises the vectors. Raises ValueError unless each text has one, all of one size, and none is zero."""
        rows = np.array(vectors, dtype=float)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        if rows.ndim != 2 or len(rows) != texts or not (np.isfinite(lengths).all() and lengths.all()):
            raise ValueError("it gave no usable vector for each text")
        return cls(rows / lengths, input_tokens)


class Embedder(Protocol):
    """A way to reach an embedding model."""

    def embed(self, texts: list[str], params: Json) -> Embeddings:
        """Makes one try. Raises as `Backend.complete` does."""
        ...


class TokenUsage(BaseModel):
    """A reply's tokens as they are billed: the input includes what was cached, and the output includes the thinking."""

    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    cached_input_tokens: NonNegativeInt | None = None
    cache_write_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class ApiToolCall(BaseModel):
    """A tool call in a reply, with its arguments as the provider sent them."""

    id: str | None
    name: str
    arguments: Any


class Reply(BaseModel):
    """A provider's reply, in a form that is the same for every API.

    Attributes:
        text: The answer, without any thinking.
        provider_data: What the provider needs back with the results of `calls`.
        finish: The finish reason, in the provider's words.
    """

    text: str = ""
    calls: list[ApiToolCall] = []
    provider_data: Any = None
    finish: str | None = None
    refusal: str | None = None
    usage: TokenUsage = TokenUsage()

    @property
    def is_cut_short(self) -> bool:
        """Whether it ended at a token limit."""
        return bool(_CUT_SHORT.search(self.finish or ""))

    def check(self) -> None:
        """Raises CaseError or Transient unless this is the model's answer. The error has the tokens that are billed."""
        finish = self.finish or ""
        tokens = self.usage.input_tokens, self.usage.output_tokens
        details: Json = {
            "cache_tokens": (self.usage.cached_input_tokens, self.usage.cache_write_tokens),
            "reasoning_tokens": self.usage.reasoning_tokens,
        }
        if self.refusal or _BLOCKED.search(finish):
            why = self.refusal or finish.replace("_", " ")
            raise CaseError(f"the model refused: {why}", answered=True, tokens=tokens, **details)
        if _MODEL_FAULT.search(finish):
            raise CaseError(f"the model ended the reply with: {finish}", answered=True, tokens=tokens, **details)
        billed = tokens if any(tokens) else None
        if _SERVER_FAULT.search(finish):
            raise Transient(Notice("error.ended", finish=finish), tokens=billed, **details)
        if not (finish or self.text or self.calls):
            raise Transient(Notice("error.blank"), tokens=billed, **details)


class Api(Protocol):
    """An HTTP API that models are served with. Each module in `apis` is one."""

    NAME: str

    def path(self, model_id: str) -> str:
        """Returns the path that requests go to, after the provider's address."""
        ...

    def headers(self, key: str | None) -> dict[str, str]:
        """Returns the headers that the API needs, with the key if there is one."""
        ...

    def write(self, model_id: str, messages: list[Message], params: Json, warn: Warn) -> Json:
        """Returns the request's body, and warns of a parameter that it has to drop or change."""
        ...

    def read(self, body: Json) -> Reply:
        """Returns the reply in a body. Raises one of MALFORMED if it is no reply of this API."""
        ...

    def output_limit(self, model_id: str, params: Json) -> int | None:
        """Returns the most output tokens that a request with these parameters allows, or None if it sets no limit."""
        ...


def compare(embedder: Embedder, texts: list[str], params: Json) -> Transcript:
    """Returns a transcript whose `data.cosines` compares the first text with each of the others.

    Only the cosines are cached. Vectors are large, and an old one is no match for a new one if the model has changed.
    """
    embeddings = embedder.embed(texts, params)
    cosines = (embeddings.directions[1:] @ embeddings.directions[0]).round(COSINE_DIGITS).tolist()
    return Transcript("", data={"cosines": cosines}, input_tokens=embeddings.input_tokens, output_tokens=0)


def without_thinking(reply: Transcript) -> Transcript:
    """Returns the reply without the `<think>` block that its output may start with."""
    return replace(reply, output=_THINKING.sub("", reply.output))


def error_in(body: Any) -> Any:
    """Returns the error in a response's body, wherever its provider puts one, or None."""
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"base_resp": {"status_code": code} as error} if code:
            return error
        case {"object": "error"} | {"success": False}:
            return body
    return None


def max_tokens(params: Json) -> int | None:
    """Returns the limit on output tokens that the parameters set, under any of its three names."""
    limit = params.get("max_output_tokens") or params.get("max_tokens") or params.get("max_completion_tokens")
    return limit if isinstance(limit, int) and limit > 0 else None


def without_nulls(fields: Json, drop: Collection[str] = ()) -> Json:
    """Returns the fields that have a value, except for those named in `drop`."""
    return {name: value for name, value in fields.items() if value is not None and name not in drop}


def without_unknown(params: Json, unknown: Collection[str], model_id: str, warn: Warn) -> Json:
    """Returns the parameters without those that the provider lacks, and warns of each that is dropped.

    This lets one experiment compare models whose providers lack each other's sampling parameters.
    """
    for name in params:
        if name in unknown:
            warn(Notice("warning.unknown_parameter", model=model_id, name=name))
    return {name: value for name, value in params.items() if name not in unknown}


def merged(base: Json, overrides: Json) -> Json:
    """Returns a deep merge, so that what the user wrote in the provider's own words keeps the rest of its object."""
    result = dict(base)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            result[name] = merged(base[name], value)
        else:
            result[name] = value
    return result


def as_list(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]
