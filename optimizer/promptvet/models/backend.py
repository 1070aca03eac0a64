"""The interfaces of back ends, the values that pass through them, and the helpers that back ends share.

A back end is one way to reach a model: over HTTP (`server.py` and `apis/native.py`), as a program (`command.py`) or in
this process (`local.py`). It sends a single request each time that the gateway calls it, and leaves caching, budgets
and retries to the gateway. A back end reports a failure with one of three exceptions:

- `Transient`: a retry may succeed, as after a rate limit.
- `CaseError`: this request cannot be answered, as when the prompt is too long. The run goes on.
- `EvaluationError`: no request will succeed, as with a wrong API key. The run stops.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from promptvet.errors import CaseError, Transient
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, as_text

Json = dict[str, Any]

PROVIDER_DATA = "promptvet_own"
"""The key under which a message with tool calls keeps what its provider needs back, such as signed thinking."""

MALFORMED = (ValueError, LookupError, TypeError, AttributeError)
"""What code raises when it reads a request or a reply of the wrong shape."""

# The two names that OpenAI's chat format has for the limit on output tokens.
LIMIT_PARAMS = ("max_tokens", "max_completion_tokens")
# The parameters that ask for a streamed reply with its token counts.
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
# Cosines are rounded, since vectors are float32 and a text's similarity to itself must be exactly 1.
COSINE_DIGITS = 6

# Matches a leading `<think>…</think>` block. Some chat templates write the opening tag themselves, so the reply has
# only the closing tag. A lone closing tag in mid-line, after a space or a backtick, is only being mentioned. Text is
# skipped in runs (`[^<]++`), since the regex engine keeps about 70 bytes for each step.
_THINKING = re.compile(
    r"\A(?:\s*<think>.*?(?:</think>\s*|\Z)|(?:[^<]++|<(?!think>))*?(?:(?<![ `])</think>|</think>$)\s*)", re.S | re.M
)

# Finish reasons, as the providers spell them. One that matches none of these is an error.
_WHOLE = re.compile(
    r"|null|none|normal|eos(_token)?|end(_turn|_of_turn)?|finish(ed)?|completed?"
    r"|stop(_sequence|_words?)?|(tool|function)_(calls?|use)",
    re.IGNORECASE,
)
_CUT_SHORT = re.compile(r"length|max_(output_)?tokens|context_window|continuation|deadline_exceeded", re.IGNORECASE)
_BLOCKED = re.compile(
    r"content_filter|refusal|safety|sensitive|recitation|blocklist|prohibited|spii|armor|guardrail|escalation"
    r"|^language$",
    re.IGNORECASE,
)
_MODEL_FAULT = re.compile(
    r"malformed|unexpected_tool|too_many_tool|missing_thought|pause_turn|schema_enforcement|other$", re.IGNORECASE
)
_SERVER_FAULT = re.compile(
    r"error|abort|insufficient_system|failed|cancel|timeout|incomplete|in_progress|queued|overloaded", re.IGNORECASE
)


class Backend(Protocol):
    """A way to reach a chat model."""

    def complete(self, messages: list[Message], params: Json, attempt: int) -> Transcript:
        """Sends one request, with no retry. Raises Transient, CaseError or EvaluationError.

        `attempt` numbers the repeats of one case, so that a back end that seeds its sampling can vary the reply.
        """
        ...


@dataclass(frozen=True)
class Embeddings:
    """The embeddings of some texts. `directions` is a NumPy matrix whose rows are unit vectors, one for each text."""

    directions: Any
    input_tokens: int | None

    @classmethod
    def of(cls, vectors: Any, texts: int, input_tokens: int | None) -> "Embeddings":
        """Normalises the vectors of `texts` texts. Raises ValueError for a missing, zero or wrongly sized vector."""
        rows = np.array(vectors, dtype=float)
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
        if rows.ndim != 2 or len(rows) != texts or not (np.isfinite(lengths).all() and lengths.all()):
            raise ValueError("it gave no usable vector for each text")
        return cls(rows / lengths, input_tokens)


class Embedder(Protocol):
    """A way to reach an embedding model."""

    def embed(self, texts: list[str], params: Json) -> Embeddings:
        """Sends one request for the texts' vectors. Raises as `Backend.complete` does."""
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

    def transcript(self, api_name: str) -> Transcript:
        """Returns the reply as the gateway takes it. Tool arguments stay the text that the model sent.

        Raises as `_check` does. The provider data is kept under `api_name`, so that only the same API gets it back.
        """
        self._check()
        calls = [
            {
                "id": call.id or f"call_{number}",
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": "{}" if call.arguments is None else as_text(call.arguments),
                },
            }
            for number, call in enumerate(self.calls, 1)
        ]
        message: Message = {"role": "assistant", "tool_calls": calls}
        if self.provider_data:
            message[PROVIDER_DATA] = {api_name: self.provider_data}
        return Transcript(
            self.text,
            messages=[message] if calls else [],
            truncated=bool(_CUT_SHORT.search(self.finish or "")),
            **self.usage.model_dump(exclude_none=True),
        )

    def _check(self) -> None:
        """Raises CaseError if the model refused or misbehaved, and Transient if the server failed or sent nothing.

        The exception carries the reply's token counts, since a failed reply may still be billed.
        """
        finish = self.finish or ""
        tokens = self.usage.input_tokens, self.usage.output_tokens
        details: Json = {
            "cache_tokens": (self.usage.cached_input_tokens, self.usage.cache_write_tokens),
            "reasoning_tokens": self.usage.reasoning_tokens,
        }
        if self.refusal or _BLOCKED.search(finish):
            why = self.refusal or finish.replace("_", " ")
            raise CaseError(Notice("error.refused", why=why), answered=True, tokens=tokens, **details)
        if _MODEL_FAULT.search(finish) or not (_WHOLE.fullmatch(finish) or is_fault(finish)):
            raise CaseError(Notice("error.model_ended", finish=finish), answered=True, tokens=tokens, **details)
        billed = tokens if any(tokens) else None
        if _SERVER_FAULT.search(finish):
            raise Transient(Notice("error.ended", finish=finish), tokens=billed, **details)
        if not (finish or self.text or self.calls):
            raise Transient(Notice("error.blank"), tokens=billed, **details)


def is_fault(finish: str) -> bool:
    """Returns whether a finish reason is known to mean anything but a whole answer."""
    return any(words.search(finish) for words in (_CUT_SHORT, _BLOCKED, _MODEL_FAULT, _SERVER_FAULT))


def cosine_similarities(embedder: Embedder, texts: list[str], params: Json) -> Transcript:
    """Embeds the texts, and returns the cosine similarity of the first to each of the others, in `data["cosines"]`.

    The result is a transcript so that the gateway can cache it like any reply. Only the cosines are kept: vectors are
    large, and a cached vector is not comparable with a new one if the model has changed.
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


def merged(base: Json, overrides: Json) -> Json:
    """Returns a deep merge, so that a user's provider-specific parameter adds to an object and does not replace it.

    Example: `merged({"config": {"a": 1}}, {"config": {"b": 2}})` is `{"config": {"a": 1, "b": 2}}`.
    """
    result = dict(base)
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            result[name] = merged(base[name], value)
        else:
            result[name] = value
    return result
