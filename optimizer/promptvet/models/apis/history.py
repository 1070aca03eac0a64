"""Converts a conversation in OpenAI's chat format to pydantic-ai's messages.

A file at a URL is left for the provider to fetch, and promptvet never downloads it. The library has no type for a part
in a vendor's own format, so such a part passes through it as a text, and `with_vendor_parts` puts it back in the body.
"""

import base64
import mimetypes
from secrets import token_hex
from typing import Any, cast
from urllib.parse import urlsplit

from pydantic import TypeAdapter
from pydantic_ai import messages as ai

from promptvet.errors import CaseError
from promptvet.models.apis import chat
from promptvet.models.backend import Json
from promptvet.models.providers import Endpoint
from promptvet.notices import Notice
from promptvet_metrics.attachments import PDF
from promptvet_metrics.records import Message, as_text, excerpt, from_json, parse_json

NAME = "pydantic-ai"
VENDOR_PART = f"vendor-part-{token_hex()}:"
"""The start of a text that stands for a vendor's own part. The part follows as JSON."""

_RESPONSE = TypeAdapter(ai.ModelResponse)


def to_history(endpoint: Endpoint, messages: list[Message]) -> list[ai.ModelMessage]:
    """Converts the conversation. What comes between two of the model's turns is one request, as parallel calls need."""
    history: list[ai.ModelMessage] = []
    tool_names: dict[str, str] = {}
    for message in messages:
        if message["role"] == "assistant":
            tool_names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or []}
            history.append(_response(message))
            continue
        parts = [*history.pop().parts] if history and isinstance(history[-1], ai.ModelRequest) else []
        history.append(ai.ModelRequest(cast(Any, [*parts, _request_part(endpoint, message, tool_names)])))
    return history


def to_provider_data(response: ai.ModelResponse) -> Any:
    """Returns what must go back with the results of a response's tool calls, or None if it has none."""
    kept = {"parts", "model_name", "provider_name", "canonical_system"}
    return _RESPONSE.dump_python(response, mode="json", include=kept) if response.tool_calls else None


def with_vendor_parts(body: Any) -> Any:
    """Returns a request's body with each vendor's own part in place of the text that stood for it."""
    match body:
        case {"text": str(text)} if text.startswith(VENDOR_PART):
            return parse_json(text.removeprefix(VENDOR_PART))
        case dict():
            return {name: with_vendor_parts(value) for name, value in body.items()}
        case list():
            return list(map(with_vendor_parts, body))
    return body


def _response(message: Message) -> ai.ModelResponse:
    """Converts the model's turn. Its own tool calls go back as it wrote them, with its signed thinking."""
    if original := chat.provider_data(message, NAME):
        response = _RESPONSE.validate_python(original)
    else:
        calls = [
            ai.ToolCallPart(call["function"]["name"], from_json(call["function"].get("arguments")) or {}, call["id"])
            for call in message.get("tool_calls") or []
        ]
        response = ai.ModelResponse([ai.TextPart(chat.text_of(message)), *calls])
    # Claude can write a blank text in a reply, but refuses one in a request.
    response.parts = [part for part in response.parts if not isinstance(part, ai.TextPart) or part.content.strip()]
    return response


def _request_part(endpoint: Endpoint, message: Message, tool_names: dict[str, str]) -> ai.ModelRequestPart:
    if message["role"] == "tool":
        # Claude refuses an empty block of text. Given an empty list, the library writes no block.
        result: Any = chat.text_of(message) or ([] if endpoint.is_claude and endpoint.provider.api != "bedrock" else "")
        return ai.ToolReturnPart(tool_names[message["tool_call_id"]], result, message["tool_call_id"])
    if message["role"] in chat.SYSTEM_ROLES:
        return ai.SystemPromptPart(chat.text_of(message))
    if isinstance(message.get("content"), str):
        return ai.UserPromptPart(message["content"])
    contents: list[ai.UserContent] = []
    for part in chat.parts_of(message):
        contents.append(_content(endpoint, part))
        if "cache_control" in part:
            contents.append(ai.CachePoint(ttl=part["cache_control"].get("ttl", "5m")))
    return ai.UserPromptPart(contents)


def _content(endpoint: Endpoint, part: Json) -> ai.UserContent:
    match part:
        case {"text": str(text)}:
            return text
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}} if url.startswith("data:"):
            return ai.BinaryContent.from_data_uri(url)
        case {"image_url": {"url": str(url)}}:
            return _linked_file(endpoint, url, mimetypes.guess_type(urlsplit(url).path)[0] or "image/jpeg")
        case {"file": {"file_data": str(url)}}:
            return _linked_file(endpoint, url, PDF)
        case {"file": {"file_id": str(file_id)}} if endpoint.provider.api == "responses":
            return ai.UploadedFile(file_id, "openai")
        case {"input_audio": {"data": data, "format": kind}}:
            return ai.BinaryContent(base64.b64decode(data), media_type=f"audio/{kind}")
    if endpoint.provider.api == "bedrock":
        # A signed body cannot be changed afterwards.
        raise ValueError(f"a part of type {part.get('type')}")
    return VENDOR_PART + as_text(part)


def _linked_file(endpoint: Endpoint, url: str, media_type: str) -> ai.UserContent:
    """Returns a file at a URL, in a form that the library does not download. Raises CaseError if there is none."""
    api = endpoint.provider.api
    if api == "gemini" and url.startswith("https://"):
        return ai.UploadedFile(url, "google", media_type=media_type)
    if api == "gemini" or (api == "bedrock" and not url.startswith("s3://")):
        raise CaseError(Notice("error.file_url", url=excerpt(url, 80)))
    return (ai.DocumentUrl if media_type == PDF else ai.ImageUrl)(url, media_type=media_type)
