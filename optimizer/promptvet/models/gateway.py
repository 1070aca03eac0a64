"""The gateway, through which a run makes every call to a model or to the user's own agent.

For each call, the gateway looks in the reply cache, reserves the worst-case cost in the budget, sends the request with
retries, and stores a receipt: the reply with its cost. The caller gets the reply as it came, and the cache gets it with
its secrets masked.

Terms:

- An alias is a model's key under `models` in the experiment file.
- A role is the job that a model is called for: "agent", "judge", "proposer" (it writes new prompts), and so on.
- A try is one request. A call takes several tries if it meets transient errors.
- An attempt is a deliberate repeat of a call, to get a different sample.
- The ledger is the run's record of spending, which enforces the budget.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from secrets import token_hex
from typing import Any, Literal, Protocol
from weakref import WeakValueDictionary

from promptvet.config.loading import Source
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from promptvet.models import token_bounds
from promptvet.models.backend import Backend, Embedder, Json, cosine_similarities, without_thinking
from promptvet.models.context_window import was_cut
from promptvet.models.prices import LOST, Accounts, Pricing, Receipt, priced, pricing_of
from promptvet.models.prompt_cache import FirstWrites, with_cache_marks
from promptvet.models.reply_limits import FIRST_TOKENS, CutShort, ReplyLimit, StartingLimit
from promptvet.models.retrying import Pace, Retrier, UselessReplies
from promptvet.models.routing import Connections, endpoint_identity, is_local
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice, Warn
from promptvet_metrics import Question, Transcript
from promptvet_metrics.records import Message, as_text, digest

CUT_SHORT = Notice("error.cut_short")
# The roles that write prompts or cases. They see no secret, and a `command` in such a role starts in an empty folder.
AUTHOR_ROLES = ("proposer", "generator")

Send = Callable[[], Transcript]
"""Makes one try of a call."""


class ReplyStore(Protocol):
    """The reply cache. The journal, which is the database of runs, implements it."""

    def find_reply(self, key: str, run: str) -> Receipt | None:
        """Returns the receipt under a key, preferring one that `run` paid for to the earliest of other runs."""
        ...

    def save_reply(self, key: str, receipt: Receipt) -> None:
        """Stores a receipt under a key."""
        ...

    def failures(self, run: str) -> dict[str, Receipt]:
        """Returns the run's receipts that have an error, by key."""
        ...


@dataclass(frozen=True)
class ModelCall:
    """One call to a model or an agent, with what the gateway needs in order to cache it and pay for it.

    Attributes:
        request: Everything that can change the reply. Its hash is the cache key.
        connect: Returns the function that sends the request. It runs only on a cache miss, and its time does not count
            as latency.
        alias: The model's alias, or None for an agent that names no model.
        role: What the model is called as, such as "agent" or "judge".
        worst_usd: The most that one try can cost, which is also the charge for a reply without token counts. For the
            user's own agent it is only a guess. With a `limit`, it is the cost at the lowest limit.
        is_own_agent: Whether the call goes to the user's own agent, and not straight to a model.
        shared: Whether other runs may reuse the reply.
        usable: Tests a reply. A reply that fails is cached for this run only, so that the next run asks again.
        limit: Chooses each try's limit on output tokens, and so the try's worst-case cost.
        pricing: The prices of this very request, where they may differ from the model's standard ones.
        was_cut: Tells from a reply that its request was cut short. Such a reply in the cache is passed over.
        prefix: The key of the request's part that the provider is asked to cache.
    """

    request: Any
    connect: Callable[[], Send]
    alias: str | None
    role: str
    worst_usd: float = 0
    is_own_agent: bool = False
    shared: bool = True
    usable: Callable[[Transcript], bool] | None = None
    limit: ReplyLimit | None = None
    pricing: Pricing | Literal["standard"] | None = "standard"
    was_cut: Callable[[Transcript], bool] = lambda reply: False
    prefix: str | None = None


class Gateway:
    """Makes one run's calls to its models and its agent. Safe to call from any thread.

    `run` is the run's id. If `reuse` is false, replies cached by other runs are ignored. Each distinct warning goes to
    `warn` once. Methods raise CaseError if only that call failed, and EvaluationError if the run cannot go on.
    `first_path` is where the experiment's folder was before any move. It is part of the cache keys of a `command` model
    and of the user's own agent, so their replies stay valid after a move.

    Example:
        messages = [{"role": "user", "content": "Hello"}]
        gateway.chat("main", messages, {}, role="agent")             # Sent and paid for.
        gateway.chat("main", messages, {}, role="agent")             # Read from the cache.
        gateway.chat("main", messages, {}, role="agent", attempt=1)  # A new sample, so it is sent.
    """

    def __init__(
        self,
        source: Source,
        ledger: Accounts,
        store: ReplyStore,
        run: str,
        reuse: bool,
        warn: Warn,
        first_path: str | None = None,
    ) -> None:
        settings = source.settings
        self.run = run
        self.secrets = Secrets(settings.key_variables)
        self.retrier = Retrier(ledger)
        self.rival_models: set[str] = set()
        """The aliases whose failure as the agent does not stop the calls to other models."""
        self._settings = settings
        self._folder = source.folder
        self.first_path = first_path or str(source.folder.resolve())
        self._ledger = ledger
        self._store = store
        self._reuse = reuse
        self._warn = _once_each(warn)
        self._useless = UselessReplies(self._warn)
        self._connections = Connections(settings.run, self._warn)
        self._identities: dict[str, list[Any]] = {}
        self._backends: dict[tuple[str, bool], Backend] = {}
        self._embedders: dict[str, Embedder] = {}
        self._paces: dict[str | None, Pace] = {}
        self._starting_limits: dict[tuple[str, str], StartingLimit] = {}
        self._first_writes = FirstWrites()
        self._failures = store.failures(run)
        self._used_keys: set[str] = set()
        self._key_locks: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._lock = threading.Lock()

    def chat(
        self,
        alias: str,
        messages: list[Message],
        params: Json,
        *,
        role: str,
        attempt: int = 0,
        usable: Callable[[Transcript], bool] | None = None,
        template: list[Message] | None = None,
    ) -> Transcript:
        """Sends exactly these messages to a model, and returns its reply without any thinking.

        Each `attempt` of the same request gets a reply of its own. `role` and `usable` are as in `ModelCall`.
        `template` is the prompt that the messages were made from, which tells what the provider should cache.
        """
        model = self._settings.endpoint(alias)
        is_author = role in AUTHOR_ROLES
        if is_author:
            messages = self.secrets.hide_in_request(messages)
        worst_usd, limit = self._worst_case(alias, role, messages, params)

        marked, prefix = with_cache_marks(model, messages, params, template)

        def complete(sent: Json) -> Transcript:
            reply = self._backends[alias, is_author].complete(marked, sent, attempt=attempt)
            if was_cut(model, messages, reply):
                tokens = reply.input_tokens, reply.output_tokens
                raise CaseError(Notice("error.request_cut", tokens=tokens[0] or 0), answered=True, tokens=tokens)
            return reply

        def connect() -> Send:
            with self._lock:
                if (alias, is_author) not in self._backends:
                    self._backends[alias, is_author] = self._connections.connect(model, self._folder, is_author)
            return partial(limit.send, complete) if limit else partial(complete, params)

        def is_reusable(reply: Transcript) -> bool:
            # A reply that was truncated under a limit that promptvet added must not be served to other runs.
            if limit and (reply.truncated or limit.was_reached_by(reply)):
                return False
            return not usable or usable(without_thinking(reply))

        # Values are hashed as text, which keeps the order of a JSON schema's keys. That order can change the reply.
        params_as_text = {name: as_text([value]) for name, value in params.items()}
        name, address, *program = self._identity(alias)
        request = [name, address, messages, params_as_text, attempt, *program]
        if program:
            # The same script may read other files in another project.
            request.append(self.first_path)
        call = ModelCall(
            request,
            connect,
            alias=alias,
            role=role,
            worst_usd=worst_usd,
            usable=is_reusable if limit or usable else None,
            limit=limit,
            pricing=pricing_of(model, params, messages),
            was_cut=partial(was_cut, model, messages),
            prefix=prefix,
        )
        try:
            reply = without_thinking(self._answer(call))
        except CaseError as error:
            if model.command:
                self._useless.note_useless(alias, role, str(error))
            raise
        if reply.truncated and role != "agent":
            # A small local model often rambles, at no cost, and the other proposers still have work to do.
            self._useless.note_useless(alias, role, CUT_SHORT, may_stop=not is_local(model))
        else:
            self._useless.note_useful(alias, role)
        return self.secrets.hide_in_reply(reply) if is_author else reply

    def call_agent(self, call: ModelCall) -> Transcript:
        """Returns the whole reply of the user's own agent. An error of the agent itself is retried a few times."""
        for attempt in self.retrier.for_agent():
            with attempt:
                reply = self._answer(call, attempt.retry_state.attempt_number)
        return reply

    def own_params(self, alias: str) -> Json:
        """Returns the `params` in the model's entry under `models`, which it is sent when it proposes or judges."""
        return self._settings.endpoint(alias).params

    def ask_judge(self, question: Question, params: Json | None = None, role: str = "judge") -> Transcript:
        """Returns a judge's reply to a question. It is sent the model's own parameters, unless `params` are given."""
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
            raise CaseError(Notice("call.judge", model=question.model, cause=error), error.outage) from None

    def cosines(self, alias: str, text: str, others: list[str]) -> list[float]:
        """Returns the cosine similarity of `text` to each of the others, from one call to the embedder."""
        try:
            return list(self.cosine_similarities(alias, [text, *others]).data["cosines"])
        except CaseError as error:
            raise CaseError(Notice("error.embedder", model=alias, cause=str(error)), error.outage) from None

    def cosine_similarities(self, alias: str, texts: list[str]) -> Transcript:
        """Embeds the texts. The result's `data["cosines"]` has the first text's similarity to each of the others."""
        model = self._settings.endpoint(alias)

        def connect() -> Send:
            with self._lock:
                if alias not in self._embedders:
                    self._embedders[alias] = self._connections.connect_embedder(model)
            return partial(cosine_similarities, self._embedders[alias], texts, model.params)

        pricing = pricing_of(model)
        worst_usd = pricing.most(len(as_text(texts).encode()), 0) if pricing else 0
        request = ["embedder", *self._identity(alias), model.params, texts]
        return self._answer(ModelCall(request, connect, alias=alias, role="embedder", worst_usd=worst_usd))

    def close(self) -> None:
        """Stops every call that is waiting, and closes the connections."""
        self.retrier.close()
        self._connections.close()

    def _identity(self, alias: str) -> list[Any]:
        with self._lock:
            if alias not in self._identities:
                self._identities[alias] = endpoint_identity(self._settings.endpoint(alias), self._folder)
            return self._identities[alias]

    def _worst_case(
        self, alias: str, role: str, messages: list[Message], params: Json
    ) -> tuple[float, ReplyLimit | None]:
        """Returns the most that one try can cost, and the limit to put on the reply if `budget.usd` needs one."""
        model = self._settings.endpoint(alias)
        pricing = pricing_of(model, params, messages)
        if not pricing:
            return 0, None
        input_tokens = token_bounds.max_input_tokens(messages, params, model.name)

        def cost(sent: Json) -> float:
            return pricing.most(input_tokens, token_bounds.max_output_tokens(model, sent, FIRST_TOKENS))

        budget_usd = self._settings.budget.usd
        if not budget_usd or not token_bounds.needs_a_limit(model, pricing, params):
            return cost(params), None
        start = self._starting_limits.setdefault((alias, role), StartingLimit(pricing, budget_usd))
        limit = ReplyLimit(model, params, start, cost, self._warn)
        return limit.min_usd, limit

    def _answer(self, call: ModelCall, try_number: int = 1) -> Transcript:
        """Returns the call's reply, from the cache or else by sending the request, and records its use in the ledger.

        A receipt is stored under one of three keys. The shared key serves every run. The run key serves only this run,
        for replies that are unusable or may not be shared. The failure key holds a billed error, so that a resumed run
        replays the error and does not pay again. `try_number` counts the retries in `call_agent`.
        """
        shared_key = digest(call.request, 32)
        run_key = f"{shared_key} {self.run}"
        failure_key = f"{shared_key} try {try_number}"
        key = shared_key if call.shared else run_key

        def save(receipt: Receipt) -> None:
            # This runs only after a cache miss below, which has set the free keys.
            if receipt.error:
                self._store.save_reply(failure_key, self._failures.setdefault(failure_key, receipt))
            else:
                is_usable = not call.usable or call.usable(receipt.reply)
                reply = self.secrets.to_cache(receipt.reply)
                self._store.save_reply(free_key if is_usable else free_run_key, replace(receipt, reply=reply))

        # Equal requests take turns, so the second is a cache hit at any concurrency.
        with self._lock:
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            stored = self._failures.get(failure_key)
            if not stored and call.usable:
                stored, free_run_key = self._find(run_key, call)
            if not stored:
                stored, free_key = self._find(key, call)
            if stored:
                charge = stored.usd if call.limit and stored.run == self.run else call.worst_usd
                receipt = self._receipt(call, charge, stored.reply, stored.error)
            else:
                receipt = self._send(call, save)
            used_key = failure_key if receipt.error else key
            first_use = used_key not in self._used_keys
            self._used_keys.add(used_key)
        # A resumed run replays the calls that it paid for before, and those are no cache hits.
        cached = stored is not None and not (first_use and stored.run == self.run)
        self._ledger.use(receipt, call.worst_usd, cached=cached, first_use=first_use)
        if receipt.error:
            raise CaseError(receipt.error)
        return receipt.reply

    def _find(self, key: str, call: ModelCall) -> tuple[Receipt | None, str]:
        """Returns the cached receipt with its reply as it first came, or else None and the key to store one under.

        A reply is passed over if its secrets cannot be put back, or its request was cut. It keeps its key, so a new
        reply gets a longer one.
        """
        while stored := self._store.find_reply(key, self.run):
            if not self._reuse and stored.run != self.run:
                break
            if (reply := self.secrets.from_cache(stored.reply)) and not call.was_cut(reply):
                return replace(stored, reply=reply), key
            key += " again"
        return None, key

    def _send(self, call: ModelCall, save: Callable[[Receipt], None]) -> Receipt:
        """Sends the call, with retries. Secrets are masked in any error that it raises."""
        who = Notice("phrase.who_model", alias=call.alias) if call.alias else Notice("phrase.who_agent")
        may_stop = call.role != "agent" or call.alias not in self.rival_models
        try:
            with self._first_writes.turn(call.prefix):
                return self.retrier.send(partial(self._try, call, save), self._pace(call.alias), who, may_stop)
        except (CaseError, EvaluationError) as error:
            error.args = (self.secrets.hide_in_message(str(error)),)
            raise

    def _try(self, call: ModelCall, save: Callable[[Receipt], None]) -> Receipt:
        """Sends one request, pays for it and saves its receipt. Each try reserves its cost, as a failure may be billed.

        A billed failure that would recur, such as a refusal, is returned as a receipt with an `error`. Any other
        failure is raised, after it is paid for if it may have been billed.
        """
        costs = call.limit.costs() if call.limit else [call.worst_usd]
        with self._ledger.reserve(call.alias, costs, call.is_own_agent) as choice:
            reserved_usd = costs[choice]
            # The run may have ended during the wait for room in the budget.
            self.retrier.check()
            if call.limit:
                call.limit.choose(choice)
            try:
                receipt = self._receipt(call, reserved_usd, _timed(call.connect()))
            except (CaseError, Transient) as error:
                usage = _billed_usage(error)
                if not usage:
                    raise
                receipt = self._receipt(call, reserved_usd, usage, self.secrets.hide_in_message(str(error)))
                if isinstance(error, Transient) or error.outage:
                    # Stored under a random key, so that a resumed run counts the cost but still asks again.
                    self._store.save_reply(f"lost {token_hex()}", receipt)
                    self._ledger.pay(receipt, reserved_usd)
                    raise
            save(receipt)
            self._ledger.pay(receipt, reserved_usd)
            return receipt

    def _receipt(self, call: ModelCall, worst_usd: float, reply: Transcript, error: str | None = None) -> Receipt:
        """Returns a priced receipt. A reply without token counts is charged `worst_usd`.

        For the user's own agent `worst_usd` is only a guess, so it is charged only for a try whose reply was lost.
        """
        is_lost = error and reply.data == LOST
        charge = 0 if call.is_own_agent and not is_lost else worst_usd
        pricing = call.pricing
        if pricing == "standard":
            pricing = pricing_of(self._settings.endpoint(call.alias)) if call.alias else None
        return priced(Receipt(self.run, call.role, call.alias, reply, charge, error), pricing)

    def _pace(self, alias: str | None) -> Pace:
        with self._lock:
            if alias not in self._paces:
                rpm = self._settings.endpoint(alias).rpm if alias else None
                self._paces[alias] = Pace(self._settings.run.concurrency, rpm)
            return self._paces[alias]


def _once_each(warn: Warn) -> Warn:
    """Returns a `Warn` that passes each distinct warning on only the first time."""
    given: set[str] = set()
    lock = threading.Lock()

    def warn_if_new(warning: str) -> None:
        with lock:
            if warning in given:
                return
            given.add(warning)
        warn(warning)

    return warn_if_new


def _timed(send: Send) -> Transcript:
    started = time.perf_counter()
    reply = send()
    latency_ms = reply.latency_ms or round(1000 * (time.perf_counter() - started), 1)
    return replace(reply, latency_ms=latency_ms, answered_at=time.time())


def _billed_usage(error: CaseError | Transient) -> Transcript | None:
    """Returns an empty transcript with a failed try's tokens, or None if the try cannot have been billed."""
    if isinstance(error, CaseError):
        is_billed = error.answered
        is_lost = error.outage
    else:
        is_billed = bool(error.tokens) or isinstance(error, TimedOut)
        is_lost = not isinstance(error, CutShort)
    if not is_billed:
        return None
    input_tokens, output_tokens = error.tokens or (None, None)
    cached_input_tokens, cache_write_tokens = error.cache_tokens
    return Transcript(
        "",
        data=LOST if is_lost else {},
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_input_tokens=cached_input_tokens,
        cache_write_tokens=cache_write_tokens,
        reasoning_tokens=error.reasoning_tokens,
    )
