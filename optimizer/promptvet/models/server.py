"""The back end for models that are reached over HTTP, at a provider or on any OpenAI-compatible server.

`routing` builds a `Server` for each such model, and the gateway calls it once for each try. The `Server` combines a
`Provider` (the address and quirks of one service), an `Api` (the wire format, from `apis`) and an `Http` client.
`Http`, in the second half of the file, knows nothing of models, and is also used for agents that are URLs.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3
from urllib3 import exceptions

from promptvet.config.files import MAX_REPLY_BYTES, MAX_STREAM_BYTES, too_large
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.models import error_classes
from promptvet.models.apis import chat, responses
from promptvet.models.backend import (
    LIMIT_PARAMS,
    MALFORMED,
    PROVIDER_DATA,
    Api,
    Embeddings,
    Json,
    Reply,
    error_in,
    without_nulls,
    without_unknown,
)
from promptvet.notices import Warn
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, as_text, parse_json, replace_surrogates

MAX_IDLE_CONNECTIONS = 1024
MAX_CONNECT_SECONDS = 20
READ_BYTES = 65536
SHOWN_CHARS = 200
# Shorter words in a header's value, such as "Bearer" or "true", are not secrets, and are left in error messages.
MIN_SECRET_CHARS = 7
EMBEDDINGS_PATH = "/embeddings"

# The fields of a request body that are content and not parameters, and the fields that hold more parameters.
_NOT_PARAMS = ("model", "messages", "input", "contents", "system", "systemInstruction")
_NESTING_PARAMS = ("generationConfig", "thinkingConfig", "output_config", "reasoning")
_CONNECTION_ERRORS = (exceptions.ConnectTimeoutError, exceptions.SSLError, exceptions.ProxyError)


@dataclass(frozen=True)
class Provider:
    """A service that hosts models: its address, and how it departs from OpenAI's chat API.

    Attributes:
        url: The base URL.
        key_variables: The environment variables that may hold the API key, in order of preference.
        api: The module in `apis` that has the provider's wire format.
        limit_param: The provider's name for `max_tokens`, or None to send the limit as the user wrote it.
        unknown_params: Parameters that the provider refuses, which are dropped with a warning.
        translate: Rewrites any other parameters that the provider spells differently.
        is_openai: Whether the provider also serves OpenAI's Responses API.
        requires_user_message: Whether the provider refuses a request that has only system messages.
    """

    url: str
    key_variables: tuple[str, ...] = ()
    api: Api = chat
    limit_param: str | None = "max_tokens"
    unknown_params: tuple[str, ...] = ()
    translate: Callable[[Json], Json] | None = None
    is_openai: bool = False
    requires_user_message: bool = True

    def params(self, model_id: str, params: Json, warn: Warn) -> Json:
        """Returns the parameters as this provider takes them."""
        params = without_unknown(params, self.unknown_params, model_id, warn)
        limits = [params[name] for name in LIMIT_PARAMS if params.get(name) is not None]
        if self.limit_param and limits:
            params = without_nulls(params, drop=LIMIT_PARAMS) | {self.limit_param: limits[0]}
        return self.translate(params) if self.translate else params


@dataclass(frozen=True)
class Response:
    """An HTTP response. `retry_after` is the pause that it asks for, in seconds."""

    status: int
    text: str
    retry_after: float | None

    @property
    def is_success(self) -> bool:
        """Whether the status is 2xx."""
        return 200 <= self.status < 300


class Server:
    """The back end for a chat or embedding model that is reached over HTTP.

    A model's name does not tell whether it needs the Responses API or streaming. So the first request is an ordinary
    one. If the server's error asks for either feature, that request is sent again with it, and so are all later ones.
    """

    def __init__(self, name: str, model_id: str, provider: Provider, http: "Http", key: str | None, warn: Warn) -> None:
        self._origin = f"{name} {provider.url}"
        self._provider = provider
        self._model_id = model_id
        self._http = http
        self._key = key
        self._warn = warn
        self._api = provider.api
        self._streams = False

    def complete(self, messages: list[Message], params: Json, attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError or EvaluationError, as `error_classes` decides."""
        params = self._provider.params(self._model_id, params, self._warn)
        needs_responses = self._provider.is_openai and params.keys() & responses.EXCLUSIVE_PARAMS
        api = responses if needs_responses else self._api
        request = self._request(api, messages, params)
        response = self._post(api, request)
        if response.is_success:
            return self._read_answer(api, request, response)
        if api is chat and error_classes.wants_responses(response.status, response.text):
            self._api = responses
        elif api is chat and not request.get("stream") and error_classes.wants_stream(response.status, response.text):
            self._streams = True
        else:
            raise self._failure(response.status, response.text, response, request)
        return self.complete(messages, params, attempt)

    def embed(self, texts: list[str], params: Json) -> Embeddings:
        """Makes one try for the texts' vectors. Raises as `complete` does."""
        request = {**params, "model": self._model_id, "input": texts}
        response = self._post(chat, request, EMBEDDINGS_PATH)
        if not response.is_success:
            raise self._failure(response.status, response.text, response, request)
        with self._reading(response, "a list of embeddings"):
            body = parse_json(response.text)
            self._check_body(body, request, response)
            items = sorted(body["data"], key=lambda item: item.get("index") or 0)
            usage = body.get("usage") or {}
            tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
            return Embeddings.of([item["embedding"] for item in items], len(texts), tokens and int(tokens))

    def close(self) -> None:
        """Closes its connections."""
        self._http.close()

    def _request(self, api: Api, messages: list[Message], params: Json) -> Json:
        try:
            if self._provider.requires_user_message:
                messages = chat.ensure_user_message(messages)
            if api is chat and self._streams:
                params = params | chat.STREAMED
            return api.build_request(self._model_id, messages, params, self._warn)
        except MALFORMED as error:
            raise CaseError(f"the messages or tools are not in OpenAI's chat format ({error!r})") from None

    def _post(self, api: Api, request: Json, path: str | None = None) -> Response:
        """Posts a request to `path`, which by default is the API's chat path."""
        address = urlsplit(self._provider.url)
        # The user may have given the whole endpoint, with "/chat/completions", as the base URL.
        root = address.path.rstrip("/").removesuffix(self._provider.api.url_path(self._model_id))
        headers = api.headers(self._key)
        if address.query and self._key:
            # A query (`?api-version=…`) indicates Azure's older API, which takes the key in this header.
            headers["api-key"] = self._key
        url = address._replace(path=root + (path or api.url_path(self._model_id))).geturl()
        return self._http.post_to(url, headers, request)

    def _read_answer(self, api: Api, request: Json, response: Response) -> Transcript:
        """Returns the transcript in a 2xx response. Raises if the body is malformed, an error or a refusal."""
        with self._reading(response, "a chat completion"):
            body = chat.join_stream(response.text) if chat.is_stream(response.text) else parse_json(response.text)
            # Half of a surrogate pair cannot be encoded as UTF-8. Only a JSON escape such as \ud83d can produce one.
            if "\\ud" in response.text.lower():
                body = replace_surrogates(body)
            self._check_body(body, request, response)
            reply = api.parse_reply(body)
        reply.check()
        return Transcript(
            reply.text,
            messages=_tool_call_messages(reply, api),
            truncated=reply.is_cut_short,
            **reply.usage.model_dump(exclude_none=True),
        )

    @contextmanager
    def _reading(self, response: Response, what: str) -> Iterator[None]:
        """Turns a body of the wrong shape into a transient error."""
        try:
            yield
        except MALFORMED:
            shown = self._http.without_secrets(response.text)[:SHOWN_CHARS]
            raise Transient(f"the reply is not {what}: {shown!r}") from None

    def _check_body(self, body: Any, request: Json, response: Response) -> None:
        """Raises if the body holds an error, which some servers send with the status 200."""
        if error := error_in(body):
            status = error_classes.implied_status(error)
            raise self._failure(status, self._http.without_secrets(as_text(body)), response, request)

    def _failure(self, status: int, body: str, response: Response, request: Json) -> Exception:
        return error_classes.failure(status, body, response.retry_after, [*_param_names(request)], self._origin)


def _param_names(request: Json) -> Iterator[str]:
    """Yields the names of a request's parameters, nested ones too, so that an error that blames one is recognised."""
    for name, value in request.items():
        if name not in _NOT_PARAMS:
            yield name
        if name in _NESTING_PARAMS and isinstance(value, dict):
            yield from _param_names(value)


def _tool_call_messages(reply: Reply, api: Api) -> list[Message]:
    """Returns one message with the reply's tool calls, or none. Arguments stay the text that the model sent."""
    if not reply.calls:
        return []
    calls = [
        {
            "id": call.id or f"call_{number}",
            "type": "function",
            "function": {"name": call.name, "arguments": "{}" if call.arguments is None else as_text(call.arguments)},
        }
        for number, call in enumerate(reply.calls, 1)
    ]
    message: Message = {"role": "assistant", "tool_calls": calls}
    if reply.provider_data:
        message[PROVIDER_DATA] = {api.NAME: reply.provider_data}
    return [message]


class Http:
    """A client that posts JSON to one host, from any number of threads. Every request carries `headers`."""

    def __init__(self, url: str, key: str | None, timeout_seconds: float, headers: Mapping[str, str] = {}) -> None:
        self._url = url
        self._key = key
        self._timeout_seconds = timeout_seconds
        self._headers = headers
        self._pool = _connection_pool(url, timeout_seconds)

    def post(self, body: Any) -> Response:
        """Posts to the client's own URL, with the key as a bearer token. Raises as `post_to` does."""
        return self.post_to(self._url, chat.headers(self._key), body)

    def post_to(self, url: str, key_headers: Mapping[str, str], body: Any) -> Response:
        """Posts to a URL on the host. Raises Transient, or CaseError for a reply that is too large."""
        headers = urllib3.HTTPHeaderDict(key_headers)
        headers.update(self._headers)
        deadline = time.monotonic() + self._timeout_seconds
        try:
            with self._pool.request("POST", url, json=body, headers=headers, preload_content=False) as response:
                text = self._read_text(url, response, deadline)
        except exceptions.ReadTimeoutError:
            raise TimedOut(f"{url}: no reply in {self._timeout_seconds:g} s") from None
        except exceptions.HTTPError as error:
            raise Transient(f"{url}: {error}", unreachable=isinstance(error, _CONNECTION_ERRORS)) from None
        if response.status >= 300:
            text = self.without_secrets(text)
        return Response(response.status, text, _retry_after(response.headers))

    def without_secrets(self, error: str) -> str:
        """Returns an error's text without the key or any header's value, which a server may quote as it refuses one."""
        if self._key:
            error = error.replace(self._key, "[key]")
        for value in self._headers.values():
            for word in value.split():
                if len(word) >= MIN_SECRET_CHARS:
                    error = error.replace(word, "[header]")
        return error

    def close(self) -> None:
        """Closes its connections."""
        self._pool.clear()

    def _read_text(self, url: str, response: urllib3.BaseHTTPResponse, deadline: float) -> str:
        """Reads the response's body. Raises CaseError if it is too large, and TimedOut at the deadline."""
        is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
        max_bytes = MAX_STREAM_BYTES if is_stream else MAX_REPLY_BYTES
        content = bytearray()
        while piece := response.read1(READ_BYTES):
            content += piece
            if len(content) > max_bytes:
                raise too_large(f"the reply from {url}", max_bytes)
            # The pool's time limit applies to each read, so a reply that trickles in would never time out.
            if time.monotonic() > deadline:
                raise TimedOut(f"{url}: the reply did not end in {self._timeout_seconds:g} s")
        return content.decode("utf-8-sig", errors="replace")


def seconds_in(retry_after: str) -> float | None:
    """Returns the pause that a Retry-After header asks for, as a number or a date. None if it holds neither."""
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after)
    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except ValueError:
        return None


def _retry_after(headers: Mapping[str, str]) -> float | None:
    milliseconds = seconds_in(headers.get("retry-after-ms", ""))
    return seconds_in(headers.get("retry-after", "")) if milliseconds is None else milliseconds / 1000


def _connection_pool(url: str, timeout_seconds: float) -> urllib3.PoolManager:
    """Returns a pool that uses the environment's proxy, and trusts the system's certificates and certifi's."""
    address = urlsplit(url)
    tls = urllib3.util.create_urllib3_context()
    if address.scheme == "https":
        tls.load_default_certs()
        tls.load_verify_locations(certifi.where())
    timeout = urllib3.Timeout(connect=min(timeout_seconds, MAX_CONNECT_SECONDS), read=timeout_seconds)
    options: dict[str, Any] = {"maxsize": MAX_IDLE_CONNECTIONS, "retries": False, "timeout": timeout}
    proxy = getproxies().get(address.scheme)
    if not proxy or proxy_bypass(address.netloc):
        return urllib3.PoolManager(ssl_context=tls, **options)
    try:
        login = urllib3.make_headers(proxy_basic_auth=unquote(urllib3.util.parse_url(proxy).auth or "") or None)
        return urllib3.ProxyManager(proxy, proxy_headers=login, ssl_context=tls, **options)
    except exceptions.LocationValueError:
        variable = f"{address.scheme.upper()}_PROXY"
        raise EvaluationError(f"{variable} must start with http:// or https://. Correct it.") from None
