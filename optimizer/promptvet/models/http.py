"""The HTTP client for models and for agents that are URLs. It knows nothing of either.

It keeps its connections, honours the environment's proxy, bounds the size and the time of a reply, and never retries.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import urllib3
from urllib3 import exceptions

from promptvet.config.files import MAX_REPLY_BYTES, MAX_STREAM_BYTES, too_large
from promptvet.errors import EvaluationError, TimedOut, Transient
from promptvet.notices import Notice

MAX_IDLE_CONNECTIONS = 1024
MAX_CONNECT_SECONDS = 20
READ_BYTES = 65536
# Shorter words in a header's value, such as "Bearer" or "true", are not secrets, and are left in error messages.
MIN_SECRET_CHARS = 7

# A cloud's sign-in puts its tokens here.
_SIGN_IN_HEADERS = ("authorization", "x-amz-security-token")
_CONNECTION_ERRORS = (exceptions.ConnectTimeoutError, exceptions.SSLError, exceptions.ProxyError)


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
        return self.post_to(self._url, bearer(self._key), body)

    def post_to(self, url: str, key_headers: Mapping[str, str], body: Any) -> Response:
        """Posts JSON, or bytes as they are, to a URL on the host. Raises Transient, or CaseError for a huge reply."""
        content: dict[str, Any] = {"body": body} if isinstance(body, bytes) else {"json": body}
        headers = urllib3.HTTPHeaderDict(key_headers)
        headers.update(self._headers)
        deadline = time.monotonic() + self._timeout_seconds
        try:
            with self._pool.request("POST", url, headers=headers, preload_content=False, **content) as response:
                text = self._read_text(url, response, deadline)
        except exceptions.ReadTimeoutError:
            raise TimedOut(Notice("call.no_reply", url=url, seconds=self._timeout_seconds)) from None
        except exceptions.HTTPError as error:
            raise Transient(f"{url}: {error}", unreachable=isinstance(error, _CONNECTION_ERRORS)) from None
        if response.status >= 300:
            text = self.without_secrets(text, *(headers.get(name, "") for name in _SIGN_IN_HEADERS))
        return Response(response.status, text, _retry_after(response.headers))

    def without_secrets(self, error: str, *header_values: str) -> str:
        """Returns an error's text without the key or any header's value, which a server may quote as it refuses one."""
        if self._key:
            error = error.replace(self._key, "[key]")
        for value in (*self._headers.values(), *header_values):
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
                raise too_large(Notice("call.reply_from", url=url), max_bytes)
            # The pool's time limit applies to each read, so a reply that trickles in would never time out.
            if time.monotonic() > deadline:
                raise TimedOut(Notice("call.no_end", url=url, seconds=self._timeout_seconds))
        return content.decode("utf-8-sig", errors="replace")


def bearer(key: str | None) -> dict[str, str]:
    """Returns the header that carries a key, if there is one."""
    return {"Authorization": f"Bearer {key}"} if key else {}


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
        raise EvaluationError(Notice("call.bad_proxy", variable=variable)) from None
