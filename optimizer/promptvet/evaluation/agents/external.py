"""Calls the user's own agent: a Python function, a command or a URL.

`ExternalAgent` builds a JSON request from a candidate and a case, and makes the call through the gateway, which caches,
budgets and retries it. A `Transport`, of which there is one for each kind of agent, delivers the request:

    {"prompts": {"system": "Route the ticket."}, "model": {"name": "openai/gpt-4o", "base_url": null}, "params": {},
     "messages": [{"role": "user", "content": "I was charged twice"}], "vars": {"plan": "pro"}}

A conversation adds a `session` id, and `agent.state` adds `state`. `protocol.read_reply` describes the reply.
"""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptvet.cases.fields import Conversation
from promptvet.cases.reading import variables
from promptvet.config.loading import Source
from promptvet.config.parts import Parts
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Model
from promptvet.config.validation import sentence
from promptvet.errors import CaseError, EvaluationError, InputError, TimedOut, Transient, at
from promptvet.evaluation.agents.command import CommandTransport
from promptvet.evaluation.agents.copies import Code, Copies, Scratch
from promptvet.evaluation.agents.protocol import (
    Agent,
    Checkout,
    State,
    Transport,
    by_content,
    excerpt,
    parse_reply,
    read_reply,
    send_with_files,
)
from promptvet.evaluation.agents.python import FunctionTransport, PythonTransport, agent_file
from promptvet.evaluation.agents.workspace import Workspaces
from promptvet.evaluation.scoring import Scoring
from promptvet.models.backend import max_tokens
from promptvet.models.gateway import Gateway, ModelCall, Send
from promptvet.models.http import Http
from promptvet.models.prices import pricing_of
from promptvet.models.routing import redirected_url
from promptvet.models.token_bounds import MIN_TOKENS, max_input_tokens
from promptvet.notices import Notice
from promptvet_metrics import Case, Transcript
from promptvet_metrics.records import as_text, digest, fields_in

if TYPE_CHECKING:
    from promptvet.evaluation.agents.cluster import Cluster

# These come from a proxy or a rate limiter. Any other status is the agent's own failure on this case.
TRANSIENT_STATUSES = (429, 502, 503, 504)


class ExternalAgent(Agent):
    """The user's own agent, called through the gateway. With `code`, a candidate runs the version that it names."""

    def __init__(
        self,
        source: Source,
        gateway: Gateway,
        scoring: Scoring,
        hidden: Collection[Path] = (),
        code: Code | None = None,
        cluster: "Cluster | None" = None,
    ) -> None:
        """`hidden` are the paths that must be in no copy and no workspace. With a `cluster`, the agent runs there."""
        self._source = source
        self._settings = source.settings
        self._gateway = gateway
        self._versions = {name: version.source for name, version in code.versions.items()} if code else {"": source}
        self._workspaces: dict[str, Workspaces] = {}
        """By the `code` of the candidates that they are for, as are the transports."""
        self._copies = None
        self.known_versions: dict[str, str] = {}
        """By a candidate's id, a hash of its code that takes the place of `agent.version`."""
        self._transports: dict[str, Transport] = {}
        with ExitStack() as stack:
            self._scratch = scratch = stack.enter_context(closing(Scratch()))
            for name, version in self._versions.items():
                if version.settings.agent.workspace:
                    self._workspaces[name] = Workspaces(version, scoring.metrics_for, hidden, scratch.folder)
            if code and self._settings.agent.is_code:
                self._copies = stack.enter_context(closing(Copies(code, hidden, scratch, self._open)))
                self._check_starts(code)
            else:
                for name in self._versions:
                    self._transports[name] = stack.enter_context(closing(self._open(name, cluster=cluster)))
            self._stack = stack.pop_all()

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Sends the agent one request. If there is a `state`, it is updated from the reply's `data.state`."""
        model = self._settings.endpoint(candidate.model) if candidate.model else None
        request: dict[str, Any] = {
            "prompts": candidate.prompts,
            "model": {"name": model and model.name, "base_url": model and model.base_url},
            "params": candidate.params,
            "messages": case.messages,
            "vars": variables(case, self._settings.cases.columns),
        }
        # The session id includes the run's id, so cached turns of another run are never reused. An agent that
        # remembers its sessions would not have received those turns.
        if isinstance(case, Conversation):
            request["session"] = digest([self._gateway.run, candidate.id, case.id, attempt])
        if state:
            request["state"] = state.as_json()

        def connect() -> Send:
            transport = self._transport(candidate)
            transport.prepare()
            return partial(send, transport)

        def send(transport: Transport) -> Transcript:
            value = send_with_files(transport, request, case, self._settings.cases.columns, self._scratch.folder)
            reply = read_reply(value, candidate.model, model)
            # The time that a workspace's tests take is no part of the agent's latency.
            return replace(reply, latency_ms=value["latency_ms"]) if self._workspaces else reply

        # An agent depends on more than its files, so runs share replies only if `agent.version` is set.
        version = self._settings.agent.version
        extras = candidate.extras
        if known := self.known_versions.get(candidate.id):
            version, extras = f"{version} {known}", replace(candidate, code="").extras
        key = [
            *self._identity(candidate, case),
            version,
            by_content(request, case, self._settings.cases.columns),
            attempt,
            *extras,
        ]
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
        reply = self._gateway.call_agent(call)
        if state:
            changed = reply.data.get("state")
            # If a missing state counted as unchanged, an agent that forgets to return it would pass every check such
            # as "must not refund".
            if not isinstance(changed, dict):
                raise CaseError(Notice("error.state_not_returned"))
            state.value = changed
        return reply

    def close(self) -> None:
        """Ends the agent's processes and connections, and removes its copies and workspaces."""
        self._stack.close()

    def _check_starts(self, code: Code) -> None:
        """Raises InputError unless each version of the agent starts in its copy, where it then stays warm."""
        for version in filter(None, (code.today, code.earlier)):
            try:
                self._transport(version.candidate).prepare()
            except CaseError as error:
                place = self._source.place("agent", version.source.settings.agent.kind)
                if version is code.earlier:
                    place = Notice("against.cannot_start")
                raise InputError(at(place, sentence(str(error)))) from None

    def _identity(self, candidate: Candidate, case: Case) -> list[Any]:
        """Returns what tells this agent from others in a cache key, and what else it is given besides the request."""
        agent = self._versions[candidate.code].settings.agent
        identity: list[Any] = [agent.url or [self._gateway.first_path, agent.python, agent.command]]
        if setup := agent.model_dump(include={"args", "interpreter", "workspace", "install"}, exclude_defaults=True):
            identity.append(as_text(setup))
        if "id" in fields_in([agent.args, agent.command]):
            identity.append(case.id)
        if self._workspaces:
            identity.append(self._workspaces[candidate.code].key(case))
        return identity

    def _transport(self, candidate: Candidate) -> Transport:
        try:
            return self._copies.transport(candidate) if self._copies else self._transports[candidate.code]
        except ValueError as error:
            raise CaseError(str(error)) from None

    def _open(self, code: str, checkout: Checkout | None = None, cluster: "Cluster | None" = None) -> Transport:
        source = self._versions[code]
        agent, timeout_seconds = source.settings.agent, source.settings.run.timeout_s
        if agent.url:
            key = os.environ[agent.api_key_env].strip() if agent.api_key_env else None
            return UrlTransport(agent.url, key, timeout_seconds)
        open_here = transport_opener(source, checkout, self._workspaces.get(code))
        if not cluster:
            return open_here()
        folder = source.folder.resolve()
        files = [agent_file(agent, folder)] if agent.python else _files_named_in(agent.command, folder)
        return cluster.transport(open_here, files)


def transport_opener(
    source: Source, checkout: Checkout | None = None, workspaces: Workspaces | None = None
) -> Callable[[], Transport]:
    """Returns what opens the transport to a function or a command, and raises ValueError if there is no such thing."""
    settings, folder = source.settings, source.folder.resolve()
    if source.objects.agent is not None:
        return partial(FunctionTransport, source.objects.agent, settings.run.timeout_s)
    if settings.agent.python:
        return partial(PythonTransport, settings.agent, folder, settings.run.timeout_s, checkout)
    parts = Parts(settings.prompt, folder)
    return partial(CommandTransport, settings.agent, parts, settings.run.timeout_s, checkout, workspaces)


def _files_named_in(command: Sequence[str], folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_file() and {path.name, f"./{path.name}"} & set(command)]


def _guess_worst_usd(model: Model | None, request: dict[str, Any], params: dict[str, Any]) -> float:
    """Returns the most that the agent costs if it makes one call to its model with the whole request."""
    pricing = pricing_of(model) if model else None
    if not pricing:
        return 0
    return pricing.most(max_input_tokens([request], params), max_tokens(params) or MIN_TOKENS)


class UrlTransport(Transport):
    """Posts each request to a URL, with the key as a bearer token."""

    def __init__(self, url: str, key: str | None, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._http = Http(url, key, timeout_seconds)

    def send(self, request: Any, case: Case) -> Any:
        """Raises Transient if the agent cannot be reached just now, and EvaluationError if it refuses the key."""
        try:
            response = self._http.post(request)
        except TimedOut:
            raise CaseError(Notice("error.no_reply", seconds=self._timeout_seconds)) from None
        except Transient as error:
            if error.unreachable:
                raise
            raise CaseError(Notice("agent_error.dropped", cause=error)) from None
        if response.is_success:
            return parse_reply(response.text, Notice("agent_error.whole_body"))
        cause = Notice("agent_error.http", status=response.status, body=excerpt(response.text))
        if response.status in (401, 403):
            raise EvaluationError(Notice("agent_error.key_refused", cause=cause))
        if response.status in TRANSIENT_STATUSES:
            raise Transient(cause, response.retry_after, throttled=response.status == 429)
        raise CaseError(Notice("agent_error.status", cause=cause))

    def close(self) -> None:
        self._http.close()
