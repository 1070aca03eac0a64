"""Any OpenAI-compatible chat server. The request goes out as written, vendor fields included."""

from typing import Any

from pydantic import BaseModel, Field

from promptvet.errors import CaseError, Transient
from promptvet.models.backend import failure, with_calls
from promptvet.models.http import Http
from promptvet_metrics.records import Message, Transcript
from promptvet_metrics.values import parse_json, whole_characters

SERVER_FAULTS = ("error", "abort", "insufficient_system_resource")


class _Part(BaseModel):
    text: str = ""


class _Function(BaseModel):
    name: str
    arguments: Any = ""


class _ToolCall(BaseModel, extra="allow"):
    id: str | None = None
    type: str = "function"
    function: _Function


class _Message(BaseModel):
    tool_calls: list[_ToolCall] | None = None
    content: str | list[_Part] | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class Server:
    def __init__(self, base_url: str, model_id: str, key: str | None, timeout_seconds: float) -> None:
        url = base_url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._http = Http(url, key, timeout_seconds)
        self._model_id = model_id

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        response = self._http.post({"model": self._model_id, "messages": messages, **params})
        if not response.is_success:
            raise failure(response.status, response.text, response.retry_after)
        try:
            completion = _Completion.model_validate(whole_characters(parse_json(response.text)))
        except ValueError:
            raise Transient(f"the reply is not a chat completion: {response.text[:200]!r}") from None
        choice, usage = completion.choices[0], completion.usage or _Usage()
        if choice.finish_reason in SERVER_FAULTS:
            raise Transient(f"the server ended the reply with: {choice.finish_reason}")
        if choice.message.refusal or choice.finish_reason == "content_filter":
            why, tokens = choice.message.refusal or "content filter", (usage.prompt_tokens, usage.completion_tokens)
            raise CaseError(f"the model refused: {why}", answered=True, tokens=tokens)
        content = choice.message.content or ""
        return Transcript(
            content if isinstance(content, str) else "".join(part.text for part in content),
            messages=with_calls([each.model_dump() for each in choice.message.tool_calls or []]),
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            truncated=choice.finish_reason == "length",
        )

    def close(self) -> None:
        self._http.close()
