"""Any provider that DSPy knows, without DSPy's prompt format, cache or retries."""

import logging
from functools import cache
from typing import Any

import dspy
from dspy.lm15 import request_from_openai_chat
from dspy.utils import exceptions

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.backend import with_calls
from promptvet_metrics.records import Message, Transcript

log = logging.getLogger(__name__)


class Provider:
    def __init__(self, name: str, key: str | None, timeout_seconds: float) -> None:
        self._key = key
        options = {"api_key": key} if key else {}
        self._lm = dspy.LM(
            name, model_type="chat", engine="lm15", cache=False, num_retries=0, timeout=timeout_seconds, **options
        )

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        try:
            request = request_from_openai_chat({"model": self._lm.model, "messages": messages, **params})
        except Exception as error:
            raise CaseError(f"DSPy cannot send this request: {error}. With `base_url` it goes as written") from None
        try:
            with dspy.context(disable_history=True):
                reply = self._lm(request)
        except exceptions.LMError as error:
            raise self._translated(error) from None
        for adaptation in reply.adaptations:
            _warn_once(f"DSPy changed the request to {self._lm.model}: {adaptation}")
        if reply.finish_reason == "content_filter":
            tokens = reply.usage.input_tokens, reply.usage.output_tokens
            raise CaseError("the model refused: content filter", answered=True, tokens=tokens)
        if (reply.provider_data or {}).get("choices") == []:
            raise Transient("the reply has no choices")
        return Transcript(
            reply.text or "",
            messages=with_calls(_tool_calls(reply)),
            input_tokens=reply.usage.input_tokens,
            output_tokens=reply.usage.output_tokens,
            truncated=reply.finish_reason == "length",
        )

    def _translated(self, error: Any) -> Exception:
        cause = str(error).replace(self._key, "[key]") if self._key else str(error)
        if dspy.is_retryable_lm_error(error):
            return Transient(cause, error.retry_after, throttled=isinstance(error, exceptions.LMRateLimitError))
        if type(error) in (exceptions.LMInvalidRequestError, exceptions.ContextWindowExceededError):
            return CaseError(f"the request was rejected ({cause})")
        return EvaluationError(f"{cause.rstrip('.')}. Check the model's name, its key and its account.")


def _tool_calls(reply: Any) -> list[dict[str, Any]]:
    """From the provider's own reply where it is in OpenAI's format, since DSPy repairs malformed arguments."""
    if choices := (reply.provider_data or {}).get("choices"):
        return list(choices[0].get("message", {}).get("tool_calls") or [])
    return [
        {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": dict(each.input)}}
        for each in reply.tool_calls
    ]


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
