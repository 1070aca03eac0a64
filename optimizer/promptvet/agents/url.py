"""The `url` agent: a POST of the request."""

from typing import Any

from promptvet.agents.protocol import parse_body, tail
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.models.http import Http

# These come from a proxy or a limiter. Any other failure is the agent's own, on this case.
PASSING = (429, 502, 503, 504)


class UrlTransport:
    def __init__(self, url: str, key: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._http = Http(url, key, timeout_seconds)

    def prepare(self) -> None:
        pass

    def send(self, request: Any) -> Any:
        try:
            response = self._http.post(request)
        except TimedOut:
            raise CaseError(f"the agent timed out: no reply in {self._timeout_seconds:g} s (`run.timeout_s`)") from None
        except Transient as error:
            if error.unreachable:
                raise
            raise CaseError(f"the agent dropped the connection: {error}") from None
        if response.is_success:
            return parse_body(response.text, "Return the reply as the whole body")
        cause = f"HTTP {response.status}: {tail(response.text)}"
        if response.status in (401, 403):
            raise EvaluationError(f"the key was refused ({cause}). Check `agent.api_key_env`.")
        if response.status in PASSING:
            raise Transient(cause, response.retry_after, throttled=response.status == 429)
        raise CaseError(f"the agent answered {cause}")

    def close(self) -> None:
        self._http.close()
