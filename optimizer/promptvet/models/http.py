"""HTTP for model servers and `url` agents. urllib3 takes half the CPU of httpx, which shows at high concurrency."""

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

from promptvet.config.files import MOST_REPLY_BYTES, MOST_STREAM_BYTES, too_large
from promptvet.errors import EvaluationError, TimedOut, Transient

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
