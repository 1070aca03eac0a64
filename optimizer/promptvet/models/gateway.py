"""Every call to a model or an agent goes through here: cached, counted, retried and held to the budget."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from secrets import token_hex
from typing import Any, Protocol
from weakref import WeakValueDictionary

from promptvet.errors import CaseError, EvaluationError
from promptvet.experiment.models import Model
from promptvet.experiment.schema import Experiment
from promptvet.hashing import digest
from promptvet.models.backend import Backend, max_tokens, without_thinking
from promptvet.models.pacing import Pace
from promptvet.models.receipts import Accounts, Receipt, priced
from promptvet.models.retrying import Retrier
from promptvet.models.routing import Connections, is_local
from promptvet.models.useless import UselessReplies
from promptvet.redaction import Secrets
from promptvet_metrics import Question
from promptvet_metrics.records import Message, Transcript
from promptvet_metrics.values import as_text

USUAL_MAX_TOKENS = 1024


class ReplyStore(Protocol):
    def find_reply(self, key: str, run: str) -> Receipt | None:
        """The one that this run paid for, or else the first."""
        ...

    def save_reply(self, key: str, receipt: Receipt) -> None: ...

    def failures(self, run: str) -> dict[str, Receipt]: ...


@dataclass(frozen=True)
class Call:
    """`request` is all that can change the reply. `connect` runs on a cache miss, and gives the sender.

    A reply that is not `shared`, or not `usable`, is kept for this run alone, so that the next run asks again.
    A model's reply that comes without its usage is charged `most_usd`. For the user's own agent, that is only a guess.
    """

    request: Any
    connect: Callable[[], Callable[[], Transcript]]
    alias: str | None
    role: str
    most_usd: float = 0
    is_own_agent: bool = False
    shared: bool = True
    usable: Callable[[Transcript], bool] | None = None


def worst_usd(model: Model, messages: list[Message], params: dict[str, Any]) -> float:
    """The most that a call can cost: no tokenizer makes more tokens than the request has bytes."""
    if not model.price:
        return 0
    return model.price.of(len(as_text([messages, params]).encode()), max_tokens(params) or USUAL_MAX_TOKENS)


class Gateway:
    def __init__(self, settings: Experiment, ledger: Accounts, store: ReplyStore, run: str, reuse: bool) -> None:
        """Without `reuse`, replies that other runs stored are ignored."""
        self._settings = settings
        self._ledger = ledger
        self._store = store
        self.run = run
        self.folder = Path()
        self._useless = UselessReplies()
        self._reuse = reuse
        self.secrets = Secrets([settings.agent.api_key_env, *(each.api_key_env for each in settings.models.values())])
        self.retrier = Retrier(ledger)
        self._connections = Connections(settings.run)
        self._backends: dict[str, Backend] = {}
        self._paces: dict[str | None, Pace] = {}
        self._failures = store.failures(run)
        self._asked: set[str] = set()
        self._turns: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._guard = threading.Lock()

    def chat(
        self,
        alias: str,
        messages: list[Message],
        params: dict[str, Any],
        *,
        role: str,
        attempt: int = 0,
        usable: Callable[[Transcript], bool] | None = None,
    ) -> Transcript:
        """Sends exactly these messages. Raises CaseError for this call, EvaluationError for the run."""
        model = self._settings.endpoint(alias)
        # A cap in USD needs a cap on each reply. One that ends before it is the reply that no cap would give.
        capped = (
            bool(self._settings.budget.usd) and not max_tokens(params) and not is_local(model) and not model.command
        )
        sent = params | {"max_tokens": USUAL_MAX_TOKENS} if capped else params

        def connect() -> Callable[[], Transcript]:
            with self._guard:
                if alias not in self._backends:
                    self._backends[alias] = self._connections.connect(model, self.folder)
            return lambda: self._backends[alias].complete(messages, sent, attempt)

        def lasts(reply: Transcript) -> bool:
            return not (capped and reply.truncated) and (not usable or usable(reply))

        # As text, since the order of a schema's keys can change the reply.
        request = [model.name, model.base_url, messages, {k: as_text([v]) for k, v in params.items()}, attempt]
        usd = worst_usd(model, messages, sent)
        request += [model.command] if model.command else []
        try:
            reply = self._answer(Call(request, connect, alias, role, usd, usable=lasts if capped or usable else None))
        except CaseError as error:
            if model.command:
                self._useless.note_useless(alias, role, str(error))
            raise
        self._useless.note_useful(alias, role)
        return reply

    def call_agent(self, call: Call) -> Transcript:
        for trying in self.retrier.for_agent():
            with trying:
                reply = self._answer(call, trying.retry_state.attempt_number)
        return reply

    def own_params(self, alias: str) -> dict[str, Any]:
        """What a model is sent when it proposes or judges."""
        return self._settings.endpoint(alias).params

    def ask_judge(self, question: Question, params: dict[str, Any] | None = None, role: str = "judge") -> Transcript:
        try:
            return self.chat(
                question.model,
                question.messages,
                self.own_params(question.model) if params is None else params,
                role=role,
                attempt=question.attempt,
                usable=question.readable if question.is_last_try else None,
            )
        except CaseError as error:
            raise CaseError(f'judge "{question.model}": {error}', error.outage) from None

    def close(self) -> None:
        self.retrier.close()
        self._connections.close()

    def _answer(self, call: Call, try_number: int = 1) -> Transcript:
        common = digest(call.request, 32)
        own, failed = f"{common} {self.run}", f"{common} try {try_number}"
        key = common if call.shared and self._reuse else own
        # Equal requests take turns, so the second is a cache hit at any concurrency.
        with self._guard:
            turn = self._turns.setdefault(key, threading.Lock())
        with turn:
            found = self._failures.get(failed) or (call.usable and self._store.find_reply(own, self.run))
            if found := found or self._store.find_reply(key, self.run):
                receipt = self._receipt(call, found.reply, found.error)
            else:
                with self._ledger.reserve(call.most_usd, call.is_own_agent):
                    receipt = self._send(call)
                    if receipt.error and call.alias and self._settings.endpoint(call.alias).command:
                        self._store.save_reply(f"lost {token_hex()}", receipt)
                        self._ledger.pay(receipt)
                        raise CaseError(receipt.error, outage=True)
                    if receipt.error:
                        self._store.save_reply(failed, self._failures.setdefault(failed, receipt))
                    else:
                        lasting = not call.usable or call.usable(without_thinking(receipt.reply))
                        self._store.save_reply(key if lasting else own, receipt)
                    self._ledger.pay(receipt)
            asked = failed if receipt.error else key
            first_use = asked not in self._asked
            self._asked.add(asked)
        cached = found is not None and not (first_use and found.run == self.run)
        self._ledger.use(receipt, call.most_usd, cached=cached, first_use=first_use)
        if receipt.error:
            raise CaseError(receipt.error)
        return without_thinking(receipt.reply)

    def _receipt(self, call: Call, reply: Transcript, error: str | None = None) -> Receipt:
        charge = 0 if call.is_own_agent else call.most_usd
        return priced(Receipt(self.run, call.role, call.alias, reply, charge, error), self._settings)

    def _send(self, call: Call) -> Receipt:
        def once() -> Transcript:
            send = call.connect()
            started = time.perf_counter()
            reply = send()
            latency_ms = round(1000 * (time.perf_counter() - started), 1)
            return replace(reply, latency_ms=latency_ms, answered_at=time.time())

        try:
            reply = self.retrier.send(
                once, self._pace(call.alias), f'Model "{call.alias}"' if call.alias else "The agent"
            )
        except (CaseError, EvaluationError) as error:
            error.args = (self.secrets.hide_in_message(str(error)),)
            if isinstance(error, CaseError) and error.answered:
                usage = Transcript("", input_tokens=error.tokens[0], output_tokens=error.tokens[1])
                return self._receipt(call, usage, str(error))
            raise
        return self._receipt(call, self.secrets.hide_in_reply(reply))

    def _pace(self, alias: str | None) -> Pace:
        with self._guard:
            if alias not in self._paces:
                rpm = self._settings.endpoint(alias).rpm if alias else None
                self._paces[alias] = Pace(self._settings.run.concurrency, rpm)
            return self._paces[alias]
