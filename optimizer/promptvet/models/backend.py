"""What the gateway asks of a way to reach a model."""

import re
from dataclasses import replace
from typing import Any, Protocol

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet_metrics.records import Message, Transcript
from promptvet_metrics.values import as_text

# Some chat templates open the block themselves, so the reply has only its end. After a space, it is a mention.
_THINKING = re.compile(
    r"\A(?:\s*<think>.*?(?:</think>\s*|\Z)|(?:(?!<think>).)*?(?:(?<![ `])</think>|</think>$)\s*)", re.S | re.M
)
_NO_QUOTA = re.compile(r"insufficient_quota|arrearage|credit balance|insufficient balance", re.IGNORECASE)
_BAD_KEY = re.compile(r"API key not valid|(incorrect|invalid)[ _]api[ _]key", re.IGNORECASE)
_NO_MODEL = re.compile(r"model_not_found|model\b.{0,80}(does not exist|not found)", re.IGNORECASE)


class Backend(Protocol):
    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError (this request is at fault) or EvaluationError."""
        ...


def failure(status: int, body: str, retry_after: float | None = None) -> Exception:
    """The error that an HTTP status calls for."""
    cause = f"HTTP {status}: {' '.join(body.split())[:300]}"
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(body)):
        return EvaluationError(f"the API key was refused ({cause}). Check the variable named in `api_key_env`.")
    if status == 402 or _NO_QUOTA.search(body):
        return EvaluationError(f"the account's quota is spent ({cause}). Top it up.")
    if status in (408, 409, 429) or status >= 500:
        return Transient(cause, retry_after, throttled=status == 429)
    if status in (404, 405) or status < 400 or _NO_MODEL.search(body):
        return EvaluationError(f"no such model or address ({cause}). Check `name` and `base_url`.")
    return CaseError(f"the request was rejected ({cause})")


def without_thinking(reply: Transcript) -> Transcript:
    return replace(reply, output=_THINKING.sub("", reply.output))


def with_calls(calls: list[dict[str, Any]]) -> list[Message]:
    """A reply's messages: none, or one with its tool calls, whose arguments stay the text that the model sent."""
    complete = [
        {
            **call,
            "id": call.get("id") or f"call_{number}",
            "function": {**call["function"], "arguments": as_text(call["function"].get("arguments") or "")},
        }
        for number, call in enumerate(calls, 1)
    ]
    return [{"role": "assistant", "tool_calls": complete}] if calls else []


def max_tokens(params: dict[str, Any]) -> int | None:
    limit = params.get("max_tokens") or params.get("max_completion_tokens")
    return limit if isinstance(limit, int) and limit > 0 else None
