"""A model behind HTTP: a provider's, or any OpenAI-compatible server's."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3
from urllib3 import exceptions

from promptvet.config.files import MOST_REPLY_BYTES, MOST_STREAM_BYTES, too_large
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.models import error_classes
from promptvet.models.apis import chat, responses
from promptvet.models.apis.protocol import MALFORMED, Api, Json, Reply, with_a_question
from promptvet.models.backend import OWN, Embeddings
from promptvet.models.providers import Provider
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, parse_json, whole_characters

MOST_IDLE_CONNECTIONS = 1024
MOST_CONNECT_SECONDS = 20
READ_BYTES = 65536
# A shorter word of a header, such as "Bearer" or "true", is no secret, and an error may rightly hold it.
LEAST_SECRET_CHARS = 7


@dataclass(frozen=True)
class Response:
    status: int
    text: str
    retry_after: float | None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


class Http:
    """Posts JSON to one host, from any number of threads. Every request carries `headers`."""

    def __init__(self, url: str, key: str | None, timeout_seconds: float, headers: Mapping[str, str] = {}) -> None:
        self._url = url
        self._key = key
        self._timeout_seconds = timeout_seconds
        self._headers = headers
        self._pool = _pool(url, timeout_seconds)

    def post(self, body: Any) -> Response:
        """Raises Transient."""
        return self.post_to(self._url, {"Authorization": f"Bearer {self._key}"} if self._key else {}, body)

    def post_to(self, url: str, key_headers: Mapping[str, str], body: Any) -> Response:
        """Raises Transient, or CaseError for a reply that is too large."""
        headers = urllib3.HTTPHeaderDict(key_headers)
        headers.update(self._headers)
        deadline, content = time.monotonic() + self._timeout_seconds, bytearray()
        try:
            with self._pool.request("POST", url, json=body, headers=headers, preload_content=False) as response:
                is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
                most_bytes = MOST_STREAM_BYTES if is_stream else MOST_REPLY_BYTES
                while piece := response.read1(READ_BYTES):
                    content += piece
                    if len(content) > most_bytes:
                        raise too_large(f"the reply from {url}", most_bytes)
                    # The pool's time limit is for each read, which a reply that trickles never reaches.
                    if time.monotonic() > deadline:
                        raise TimedOut(f"{url}: the reply did not end in {self._timeout_seconds:g} s")
        except exceptions.ReadTimeoutError:
            raise TimedOut(f"{url}: no reply in {self._timeout_seconds:g} s") from None
        except exceptions.HTTPError as error:
            unreachable = isinstance(
                error, (exceptions.ConnectTimeoutError, exceptions.SSLError, exceptions.ProxyError)
            )
            raise Transient(f"{url}: {error}", unreachable=unreachable) from None
        text = content.decode("utf-8-sig", errors="replace")
        text = self.without_secrets(text) if response.status >= 300 else text
        return Response(response.status, text, _asked_pause(response.headers))

    def without_secrets(self, error: str) -> str:
        """Servers quote a key or a header that they refuse."""
        error = error.replace(self._key, "[key]") if self._key else error
        for word in (word for value in self._headers.values() for word in value.split()):
            error = error.replace(word, "[header]") if len(word) >= LEAST_SECRET_CHARS else error
        return error

    def close(self) -> None:
        self._pool.clear()


def _asked_pause(headers: Mapping[str, str]) -> float | None:
    if (milliseconds := seconds_in(headers.get("retry-after-ms", ""))) is not None:
        return milliseconds / 1000
    return seconds_in(headers.get("retry-after", ""))


def seconds_in(retry_after: str) -> float | None:
    """The header holds seconds or a date."""
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return None


def _pool(url: str, timeout_seconds: float) -> urllib3.PoolManager:
    """Through the proxy that the environment names, trusting the system's certificates and certifi's."""
    parts, tls = urlsplit(url), urllib3.util.create_urllib3_context()
    if parts.scheme == "https":
        tls.load_default_certs()
        tls.load_verify_locations(certifi.where())
    timeout = urllib3.Timeout(connect=min(timeout_seconds, MOST_CONNECT_SECONDS), read=timeout_seconds)
    options: dict[str, Any] = {"maxsize": MOST_IDLE_CONNECTIONS, "retries": False, "timeout": timeout}
    if not (proxy := getproxies().get(parts.scheme)) or proxy_bypass(parts.netloc):
        return urllib3.PoolManager(ssl_context=tls, **options)
    try:
        login = urllib3.make_headers(proxy_basic_auth=unquote(urllib3.util.parse_url(proxy).auth or "") or None)
        return urllib3.ProxyManager(proxy, proxy_headers=login, ssl_context=tls, **options)
    except exceptions.LocationValueError:
        raise EvaluationError(
            f"{parts.scheme.upper()}_PROXY must start with http:// or https://. Correct it."
        ) from None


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
