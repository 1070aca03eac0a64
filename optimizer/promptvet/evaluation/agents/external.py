"""Calls the user's own agent: a Python function, a command or a URL.

`ExternalAgent` builds a JSON request from a candidate (the prompts, model and parameters under test) and a case. It
makes the call through the gateway, which caches, budgets and retries it. A `Transport`, of which there is one for each
kind of agent, delivers the request. A request looks like this:

    {"prompts": {"system": "Route the ticket."}, "model": {"name": "openai/gpt-4o", "base_url": null}, "params": {},
     "messages": [{"role": "user", "content": "I was charged twice"}], "vars": {"plan": "pro"}}

A conversation adds a `session` id, and `agent.state` adds `state`. `protocol.read_reply` describes the reply.
"""

from dataclasses import dataclass
from typing import Any

from promptvet.cases.fields import Conversation
from promptvet.cases.reading import variables
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Model, Settings
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.evaluation.agents.protocol import State, Transport, excerpt, parse_reply, read_reply
from promptvet.models.backend import max_tokens
from promptvet.models.gateway import Gateway, ModelCall, Send
from promptvet.models.prices import pricing_of
from promptvet.models.reply_limits import MIN_TOKENS, max_input_tokens
from promptvet.models.routing import redirected_url
from promptvet.models.server import Http
from promptvet.notices import Notice
from promptvet_metrics import Case, Transcript
from promptvet_metrics.records import digest

# These come from a proxy or a rate limiter. Any other status is the agent's own failure on this case.
TRANSIENT_STATUSES = (429, 502, 503, 504)


@dataclass(frozen=True)
class ExternalAgent:
    """The user's own agent, called through the gateway. `identity` distinguishes it from other agents in cache keys."""

    settings: Settings
    transport: Transport
    identity: Any
    gateway: Gateway

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Sends the agent one request. If there is a `state`, it is updated from the reply's `data.state`."""
        model = self.settings.endpoint(candidate.model) if candidate.model else None
        request: dict[str, Any] = {
            "prompts": candidate.prompts,
            "model": {"name": model and model.name, "base_url": model and model.base_url},
            "params": candidate.params,
            "messages": case.messages,
            "vars": variables(case, self.settings.cases.columns),
        }
        # The session id includes the run's id, so cached turns of another run are never reused. An agent that
        # remembers its sessions would not have received those turns.
        if isinstance(case, Conversation):
            request["session"] = digest([self.gateway.run, candidate.id, case.id, attempt])
        if state:
            request["state"] = state.as_json()

        def connect() -> Send:
            self.transport.prepare()
            return lambda: read_reply(self.transport.send(request, case), candidate.model, model)

        # promptvet cannot tell when the agent's code changes, so runs share replies only if `agent.version` is set.
        version = self.settings.agent.version
        key = [self.identity, version, request, attempt, *candidate.extras]
        # The agent inherits the environment, and with it any other address for its model.
        if model and (url := redirected_url(model)):
            key.append(url)
        call = ModelCall(
            request=key,
            connect=connect,
            alias=candidate.model,
            role="agent",
            worst_usd=_guess_worst_usd(model, request, candidate.params),
            is_own_agent=True,
            shared=version is not None,
        )
        reply = self.gateway.call_agent(call)
        if state:
            changed = reply.data.get("state")
            # If a missing state counted as unchanged, an agent that forgets to return it would pass every check such
            # as "must not refund".
            if not isinstance(changed, dict):
                raise CaseError(Notice("error.state_not_returned"))
            state.value = changed
        return reply

    def close(self) -> None:
        """Closes its transport."""
        self.transport.close()


def _guess_worst_usd(model: Model | None, request: dict[str, Any], params: dict[str, Any]) -> float:
    """Returns the most that the agent costs if it makes one call to its model with the whole request."""
    pricing = pricing_of(model) if model else None
    if not pricing:
        return 0
    return pricing.most(max_input_tokens([request], params), max_tokens(params) or MIN_TOKENS)


class UrlTransport:
    """Posts each request to a URL, with the key as a bearer token."""

    def __init__(self, url: str, key: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._http = Http(url, key, timeout_seconds)

    def prepare(self) -> None:
        """Does nothing, as there is nothing to start ahead of a request."""

    def send(self, request: Any, case: Case) -> Any:
        """Returns the JSON of the response.

        Raises Transient if the agent cannot be reached just now, EvaluationError if it refuses the key, and CaseError
        for any other failure.
        """
        try:
            response = self._http.post(request)
        except TimedOut:
            raise CaseError(Notice("error.no_reply", seconds=self._timeout_seconds)) from None
        except Transient as error:
            if error.unreachable:
                raise
            raise CaseError(f"the agent dropped the connection: {error}") from None
        if response.is_success:
            return parse_reply(response.text, "Return the reply as the whole body")
        cause = f"HTTP {response.status}: {excerpt(response.text)}"
        if response.status in (401, 403):
            raise EvaluationError(f"the key was refused ({cause}). Check `agent.api_key_env`.")
        if response.status in TRANSIENT_STATUSES:
            raise Transient(cause, response.retry_after, throttled=response.status == 429)
        raise CaseError(f"the agent answered {cause}")

    def close(self) -> None:
        """Closes its connections."""
        self._http.close()
