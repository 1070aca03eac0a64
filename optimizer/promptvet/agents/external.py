"""The user's own agent, whatever carries the request to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from promptvet.agents.protocol import build_request, read_reply
from promptvet.agents.state import State
from promptvet.cases.reading import variables
from promptvet.cases.shapes import Conversation
from promptvet.errors import CaseError
from promptvet.experiment.schema import Experiment
from promptvet.hashing import digest
from promptvet.models.backend import max_tokens
from promptvet.models.gateway import Call, Gateway
from promptvet.models.prices import tariff_of
from promptvet.models.reply_limits import LEAST_TOKENS, most_input_tokens
from promptvet.prompts.candidate import Candidate
from promptvet_metrics.records import Case, Transcript


class Transport(Protocol):
    def prepare(self) -> None:
        """Does this thread's start-up work, which is no part of a reply's latency."""
        ...

    def send(self, request: Any) -> Any:
        """Returns the reply's JSON value. Raises CaseError."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class ExternalAgent:
    settings: Experiment
    transport: Transport
    identity: Any
    gateway: Gateway

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        model = self.settings.endpoint(candidate.model) if candidate.model else None
        request = build_request(candidate, model, case, variables(case, self.settings.cases.columns))
        # Another run's turns are never reused, since an agent that keeps state would not have heard them.
        if isinstance(case, Conversation):
            request["session"] = digest([self.gateway.run, candidate.id, case.id, attempt])
        if state:
            request["state"] = state.as_json()

        def connect() -> Callable[[], Transcript]:
            self.transport.prepare()
            return lambda: read_reply(self.transport.send(request), candidate.model, model)

        # promptvet cannot see the agent's code change, so only a version lets replies outlive the run.
        version = self.settings.agent.version
        tariff, output_tokens = model and tariff_of(model), max_tokens(candidate.params) or LEAST_TOKENS
        usd = tariff.most(most_input_tokens([request], candidate.params), output_tokens) if tariff else 0
        identity = [self.identity, version, request, attempt]
        reply = self.gateway.call_agent(
            Call(identity, connect, candidate.model, "agent", usd, is_own_agent=True, shared=version is not None)
        )
        if state:
            # Were it taken as unchanged, an agent that forgets to return it would pass every "must not refund".
            if not isinstance(changed := reply.data.get("state"), dict):
                raise CaseError("the agent's reply has no `data.state`. Return the request's `state`, changed or not")
            state.value = changed
        return reply

    def close(self) -> None:
        self.transport.close()
