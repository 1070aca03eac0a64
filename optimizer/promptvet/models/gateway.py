"""The gateway. Every call to a model or an agent is cached, counted, retried and held to the budget here."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from secrets import token_hex
from typing import Any, Protocol
from weakref import WeakValueDictionary

from promptvet.config.loading import Source
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.hashing import digest
from promptvet.models import backend as embeddings
from promptvet.models import reply_limits
from promptvet.models.backend import Backend, without_thinking
from promptvet.models.prices import LOST, Accounts, Receipt, priced, pricing_of
from promptvet.models.redaction import Secrets
from promptvet.models.reply_limits import CutShort, Habit, ReplyLimit
from promptvet.models.retrying import Pace, Retrier
from promptvet.models.routing import Connections, is_local
from promptvet.notices import Notice, Warn
from promptvet_metrics import Question, Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text

log = logging.getLogger(__name__)

MOST_USELESS = 8
# A proposer makes only a few calls in each round.
MOST_USELESS_PROPOSALS = 3


class UselessReplies:
    """Cached replies count too, or a resume that sends only the hard cases would look hopeless."""

    def __init__(self) -> None:
        self._useful: set[tuple[str, str]] = set()
        self._useless: Counter[tuple[str, str]] = Counter()
        self._guard = threading.Lock()

    def note_useful(self, alias: str, role: str) -> None:
        self._useful.add((alias, role))

    def note_useless(self, alias: str, role: str, why: str, may_stop: bool = True) -> None:
        """Warns of the first, and raises EvaluationError after a few."""
        if (alias, role) in self._useful:
            return
        with self._guard:
            self._useless[alias, role] += 1
            count = self._useless[alias, role]
        if may_stop and count >= (MOST_USELESS_PROPOSALS if role == "proposer" else MOST_USELESS):
            raise EvaluationError(f'Model "{alias}" has given no usable reply as the {role}: {why}')
        if count == 1:
            log.warning(Notice("warning.useless_reply", alias=alias, role=role, why=why))


CUT_SHORT = "its reply was cut short. Raise `max_tokens` in its `params`, or have it think less."


class ReplyStore(Protocol):
    def find_reply(self, key: str, run: str) -> Receipt | None:
        """The one that this run paid for, or else the first."""
        ...

    def save_reply(self, key: str, receipt: Receipt) -> None: ...

    def failures(self, run: str) -> dict[str, Receipt]: ...


@dataclass(frozen=True)
class ModelCall:
    """`request` is all that can change the reply. `connect` runs on a cache miss, and gives the sender.

    A reply that is not `shared`, or not `usable`, is kept for this run alone, so that the next run asks again.
    A model's reply that comes without its usage is charged `most_usd`. For the user's own agent, that is only a guess.
    With a `limit`, that chooses each try's worst case, and `most_usd` is the least of them.
    """

    request: Any
    connect: Callable[[], Callable[[], Transcript]]
    alias: str | None
    role: str
    most_usd: float = 0
    is_own_agent: bool = False
    shared: bool = True
    usable: Callable[[Transcript], bool] | None = None
    limit: ReplyLimit | None = None


class Gateway:
    def __init__(self, source: Source, ledger: Accounts, store: ReplyStore, run: str, reuse: bool, warn: Warn) -> None:
        """Without `reuse`, replies that other runs stored are ignored."""
        self._settings = settings = source.settings
        self._folder = source.folder
        self._ledger = ledger
        self._store = store
        self.run = run
        self._habits: dict[tuple[str, str], Habit] = {}
        self._useless = UselessReplies()
        self._reuse = reuse
        self._warn = warn
        self.secrets = Secrets([settings.agent.api_key_env, *(each.api_key_env for each in settings.models.values())])
        self.retrier = Retrier(ledger)
        self._connections = Connections(settings.run)
        self._backends: dict[str, Backend] = {}
        self._embedders: dict[str, embeddings.Embedder] = {}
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
        usd, limit = self._worst_case(alias, role, messages, params)

        def connect() -> Callable[[], Transcript]:
            with self._guard:
                if alias not in self._backends:
                    self._backends[alias] = self._connections.connect(model, self._folder)
            complete = partial(self._backends[alias].complete, messages, attempt=attempt)
            return partial(limit.send, complete) if limit else partial(complete, params)

        def lasts(reply: Transcript) -> bool:
            return not (limit and reply.truncated) and (not usable or usable(reply))

        # As text, since the order of a schema's keys can change the reply.
        request = [model.name, model.base_url, messages, {k: as_text([v]) for k, v in params.items()}, attempt]
        request += model.command
        call = ModelCall(request, connect, alias, role, usd, usable=lasts if limit or usable else None, limit=limit)
        try:
            reply = self._answer(call)
        except CaseError as error:
            if model.command:
                self._useless.note_useless(alias, role, str(error))
            raise
        if reply.truncated and role != "agent":
            # A small local model often rambles, at no cost, and the other proposers still have work to do.
            self._useless.note_useless(alias, role, CUT_SHORT, may_stop=not is_local(model))
        else:
            self._useless.note_useful(alias, role)
        return reply

    def call_agent(self, call: ModelCall) -> Transcript:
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

    def cosines(self, alias: str, text: str, others: list[str]) -> list[float]:
        """How alike `text` is to each of the others, in one call to the embedder."""
        try:
            return list(self.compare(alias, [text, *others]).data["cosines"])
        except CaseError as error:
            raise CaseError(f'embedder "{alias}": {error}', error.outage) from None

    def compare(self, alias: str, texts: list[str]) -> Transcript:
        model = self._settings.endpoint(alias)

        def connect() -> Callable[[], Transcript]:
            with self._guard:
                if alias not in self._embedders:
                    self._embedders[alias] = self._connections.connect_embedder(model)
            return partial(embeddings.compare, self._embedders[alias], texts, model.params)

        usd = tariff.most(len(as_text(texts).encode()), 0) if (tariff := pricing_of(model)) else 0
        request = [embeddings.ROLE, model.name, model.base_url, model.params, texts]
        return self._answer(ModelCall(request, connect, alias, embeddings.ROLE, usd))

    def close(self) -> None:
        self.retrier.close()
        self._connections.close()

    def _worst_case(
        self, alias: str, role: str, messages: list[Message], params: dict[str, Any]
    ) -> tuple[float, ReplyLimit | None]:
        model, cap = self._settings.endpoint(alias), self._settings.budget.usd
        if not (tariff := pricing_of(model)):
            return 0, None
        input_tokens = reply_limits.most_input_tokens(messages, params)

        def cost(sent: dict[str, Any]) -> float:
            return tariff.most(input_tokens, reply_limits.most_output_tokens(model, sent, reply_limits.FIRST_TOKENS))

        if not cap or not reply_limits.needs_a_limit(model, tariff, params):
            return cost(params), None
        limit = ReplyLimit(model, params, self._habits.setdefault((alias, role), Habit(tariff, cap)), cost)
        return limit.least_usd, limit

    def _answer(self, call: ModelCall, try_number: int = 1) -> Transcript:
        common = digest(call.request, 32)
        own, failed = f"{common} {self.run}", f"{common} try {try_number}"
        key = common if call.shared and self._reuse else own

        def keep(receipt: Receipt) -> None:
            if receipt.error:
                self._store.save_reply(failed, self._failures.setdefault(failed, receipt))
            else:
                lasting = not call.usable or call.usable(without_thinking(receipt.reply))
                self._store.save_reply(key if lasting else own, receipt)

        # Equal requests take turns, so the second is a cache hit at any concurrency.
        with self._guard:
            turn = self._turns.setdefault(key, threading.Lock())
        with turn:
            found = self._failures.get(failed) or (call.usable and self._store.find_reply(own, self.run))
            if found := found or self._store.find_reply(key, self.run):
                charge = found.usd if call.limit and found.run == self.run else call.most_usd
                receipt = self._receipt(call, charge, found.reply, found.error)
            else:
                receipt = self._send(call, keep)
            asked = failed if receipt.error else key
            first_use = asked not in self._asked
            self._asked.add(asked)
        cached = found is not None and not (first_use and found.run == self.run)
        self._ledger.use(receipt, call.most_usd, cached=cached, first_use=first_use)
        if receipt.error:
            raise CaseError(receipt.error)
        return without_thinking(receipt.reply)

    def _receipt(self, call: ModelCall, worst_usd: float, reply: Transcript, error: str | None = None) -> Receipt:
        charge = 0 if call.is_own_agent and not (error and reply.data == LOST) else worst_usd
        return priced(Receipt(self.run, call.role, call.alias, reply, charge, error), self._settings)

    def _send(self, call: ModelCall, keep: Callable[[Receipt], None]) -> Receipt:
        who = f'Model "{call.alias}"' if call.alias else "The agent"
        try:
            return self.retrier.send(partial(self._try, call, keep), self._pace(call.alias), who)
        except (CaseError, EvaluationError) as error:
            error.args = (self.secrets.hide_in_message(str(error)),)
            raise

    def _try(self, call: ModelCall, keep: Callable[[Receipt], None]) -> Receipt:
        """Each try has its own reservation, since one that fails may still be billed."""
        costs = call.limit.costs() if call.limit else [call.most_usd]
        with self._ledger.reserve(call.alias, costs, call.is_own_agent) as choice:
            # The run may have ended during the wait for room in the budget.
            self.retrier.check()
            if call.limit:
                call.limit.choose(choice)
            try:
                receipt = self._receipt(call, costs[choice], self.secrets.hide_in_reply(_timed(call.connect())))
            except (CaseError, Transient) as error:
                if not (usage := _billed_usage(error)):
                    raise
                receipt = self._receipt(call, costs[choice], usage, self.secrets.hide_in_message(str(error)))
                if isinstance(error, Transient) or error.outage:
                    # Under a key that no request has, so that a resume counts it and still asks again.
                    self._store.save_reply(f"lost {token_hex()}", receipt)
                    self._ledger.pay(receipt, costs[choice])
                    raise
            keep(receipt)
            self._ledger.pay(receipt, costs[choice])
            return receipt

    def _pace(self, alias: str | None) -> Pace:
        with self._guard:
            if alias not in self._paces:
                rpm = self._settings.endpoint(alias).rpm if alias else None
                self._paces[alias] = Pace(self._settings.run.concurrency, rpm)
            return self._paces[alias]


def _timed(send: Callable[[], Transcript]) -> Transcript:
    started = time.perf_counter()
    reply = send()
    return replace(reply, latency_ms=round(1000 * (time.perf_counter() - started), 1), answered_at=time.time())


def _billed_usage(error: CaseError | Transient) -> Transcript | None:
    """None if the request cannot have been billed. Counts that the provider did not give are None."""
    if not (error.answered if isinstance(error, CaseError) else error.tokens or isinstance(error, TimedOut)):
        return None
    (sent, written), (cached, cache_write) = error.tokens or (None, None), error.cache_tokens
    is_lost = error.outage if isinstance(error, CaseError) else not isinstance(error, CutShort)
    usage = Transcript("", [], LOST if is_lost else {}, sent, written, reasoning_tokens=error.reasoning_tokens)
    return replace(usage, cached_input_tokens=cached, cache_write_tokens=cache_write)
