"""A model behind HTTP: a provider's, or any OpenAI-compatible server's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from promptvet.errors import CaseError, Transient
from promptvet.models import error_classes
from promptvet.models.apis import chat, responses
from promptvet.models.apis.protocol import MALFORMED, Api, Json, Reply, with_a_question
from promptvet.models.backend import OWN, Embeddings
from promptvet.models.http import Http, Response
from promptvet.models.providers import Provider
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, parse_json, whole_characters

EMBEDDINGS_PATH = "/embeddings"
_NOT_PARAMS = ("model", "messages", "input", "contents", "system", "systemInstruction")
_NESTING_PARAMS = ("generationConfig", "thinkingConfig", "output_config", "reasoning")


class Server:
    """Which models need Responses or a stream cannot be told from their names, so it does as their refusal says."""

    def __init__(self, name: str, model_id: str, provider: Provider, http: Http, key: str | None) -> None:
        self._origin = f"{name} {provider.url}"
        self._provider = provider
        self._model_id = model_id
        self._http = http
        self._key = key
        self._api = provider.api
        self._streams = False

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        params = self._provider.params(self._model_id, params)
        api = responses if self._provider.is_openai and params.keys() & responses.ONLY_HERE else self._api
        request = self._request(api, messages, params)
        response = self._post(api, request)
        if api is chat and error_classes.wants_responses(response.status, response.text):
            self._api = responses
        elif api is chat and not request.get("stream") and error_classes.wants_stream(response.status, response.text):
            self._streams = True
        else:
            return self._answer(api, request, response)
        return self.complete(messages, params, attempt)

    def embed(self, texts: list[str], params: dict[str, Any]) -> Embeddings:
        request = {**params, "model": self._model_id, "input": texts}
        response = self._post(chat, request, EMBEDDINGS_PATH)
        if not response.is_success:
            raise self._failure(response.status, response.text, response, request)
        with self._reading(response, "a list of embeddings"):
            body = self._body(parse_json(response.text), request, response)
            items, usage = sorted(body["data"], key=lambda each: each.get("index") or 0), body.get("usage") or {}
            tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
            return Embeddings.of([each["embedding"] for each in items], len(texts), tokens and int(tokens))

    def close(self) -> None:
        self._http.close()

    def _request(self, api: Api, messages: list[Message], params: Json) -> Json:
        try:
            if self._provider.needs_a_question:
                messages = with_a_question(messages)
            if api is chat and self._streams:
                params = params | chat.STREAMED
            return api.write(self._model_id, messages, params)
        except MALFORMED as error:
            raise CaseError(f"the messages or tools are not in OpenAI's chat format ({error!r})") from None

    def _post(self, api: Api, request: Json, path: str | None = None) -> Response:
        address = urlsplit(self._provider.url)
        root = address.path.rstrip("/").removesuffix(self._provider.api.path(self._model_id))
        headers = api.headers(self._key)
        if address.query and self._key:
            # Azure's dated API takes a key in a header of its own.
            headers["api-key"] = self._key
        url = address._replace(path=root + (path or api.path(self._model_id))).geturl()
        return self._http.post_to(url, headers, request)

    def _answer(self, api: Api, request: Json, response: Response) -> Transcript:
        if not response.is_success:
            raise self._failure(response.status, response.text, response, request)
        with self._reading(response, "a chat completion"):
            is_stream = chat.is_stream(response.text)
            body = chat.joined(response.text) if is_stream else parse_json(response.text)
            # Only an escape can leave half of a character.
            body = whole_characters(body) if "\\ud" in response.text.lower() else body
            reply = api.read(self._body(body, request, response))
        error_classes.check_reply(reply)
        return Transcript(
            reply.text,
            messages=_with_calls(reply, api),
            truncated=error_classes.is_cut_short(reply),
            **reply.usage.model_dump(exclude_none=True),
        )

    @contextmanager
    def _reading(self, response: Response, what: str) -> Iterator[None]:
        try:
            yield
        except MALFORMED:
            shown = self._http.without_secrets(response.text)[:200]
            raise Transient(f"the reply is not {what}: {shown!r}") from None

    def _body(self, body: Any, request: Json, response: Response) -> Any:
        """Some servers send an error with the status 200."""
        if status := error_classes.status_within(body):
            raise self._failure(status, self._http.without_secrets(as_text(body)), response, request)
        return body

    def _failure(self, status: int, body: str, response: Response, request: Json) -> Exception:
        return error_classes.failure(status, body, response.retry_after, [*_param_names(request)], self._origin)


def _param_names(request: Json) -> Iterator[str]:
    for name, value in request.items():
        if name not in _NOT_PARAMS:
            yield name
        if name in _NESTING_PARAMS and isinstance(value, dict):
            yield from _param_names(value)


def _with_calls(reply: Reply, api: Api) -> list[Message]:
    """None, or one with the tool calls, whose arguments stay the text that the model sent."""
    calls = [
        {
            "id": call.id or f"call_{number}",
            "type": "function",
            "function": {"name": call.name, "arguments": "{}" if call.arguments is None else as_text(call.arguments)},
        }
        for number, call in enumerate(reply.calls, 1)
    ]
    own = {OWN: {api.NAME: reply.own}} if reply.own else {}
    return [{"role": "assistant", "tool_calls": calls, **own}] if calls else []
