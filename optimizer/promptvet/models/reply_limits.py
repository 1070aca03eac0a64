"""Limits on the length of replies, which a cap in USD needs in order to know each call's worst case.

Where the user sets no limit, promptvet picks one that leaves room to think. A reply that ends before the limit is the
one that no limit would give. One that reaches it is asked for again, with a higher limit.
"""

import re
from collections.abc import Callable

from promptvet.config.settings import Model
from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.backend import Json, max_tokens
from promptvet.models.prices import Pricing
from promptvet.models.routing import output_limit
from promptvet.notices import Notice, Warn
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, as_text

MIN_TOKENS = 1024
FIRST_TOKENS = 8192
MAX_TOKENS = 32_000
GROWTH_FACTOR = 4
# The first limit costs at most this share of the budget, so that several calls fit in it at once.
FIRST_SHARE_OF_BUDGET = 1 / 8
# Providers add instructions of their own to a request with tools.
TOOLS_PREAMBLE_TOKENS = 700

_LIMIT_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_LIMIT_TOO_HIGH = re.compile(r"max_?(completion|output|new)?_?tokens|context.(length|window|size)|too large", re.I)
_WANTS_NEW_NAME = re.compile(r"use \W?max_completion_tokens", re.I)


class CutShort(Transient):
    """The error for a reply that reached a limit that promptvet chose. The next try has a higher one."""


class StartingLimit:
    """The limit that last suited one model in one role, which its next call starts from.

    `name` is the parameter that the model takes it in.
    """

    def __init__(self, pricing: Pricing, budget_usd: float) -> None:
        self.name = "max_tokens"
        self.tokens = FIRST_TOKENS
        while self.tokens > MIN_TOKENS and pricing.most(0, self.tokens) > FIRST_SHARE_OF_BUDGET * budget_usd:
            self.tokens //= 2


class ReplyLimit:
    """One call's limit on output tokens, which changes over its tries.

    Before each try, the gateway reserves one of `costs()` and says which with `choose`. `cost` gives the worst case in
    USD of a request with some parameters.
    """

    def __init__(
        self, model: Model, params: Json, start: StartingLimit, cost: Callable[[Json], float], warn: Warn
    ) -> None:
        self._model = model
        self._params = {name: value for name, value in params.items() if name not in _LIMIT_NAMES}
        self._start = start
        self._cost = cost
        self._warn = warn
        # The range of limits that are still worth a try, the one to ask the budget for first, and the one in use.
        self._lowest = MIN_TOKENS
        self._highest = MAX_TOKENS
        self._wanted = start.tokens
        self._tokens = start.tokens

    @property
    def min_usd(self) -> float:
        """The worst case at the lowest limit there is."""
        return self._cost(self._params_with(MIN_TOKENS))

    def costs(self) -> list[float]:
        """Returns the worst case of the limit that it wants, and then of each lower one that is worth a try."""
        return [self._cost(self._params_with(tokens)) for tokens in self._choices()]

    def choose(self, index: int) -> None:
        """Sets the next try's limit to the one whose cost is at `index` in `costs()`."""
        self._tokens = self._choices()[index]

    def send(self, complete: Callable[[Json], Transcript]) -> Transcript:
        """Makes one try with the chosen limit. Raises Transient if it should be tried again with another."""
        params = self._params_with(self._tokens)
        try:
            reply = complete(params)
        except (CaseError, EvaluationError) as error:
            was_answered = isinstance(error, CaseError) and error.answered
            if not was_answered and self._adapt_to(str(error), params):
                raise Transient(str(error)) from None
            raise
        if self._was_reached_by(reply) and self._can_grow():
            self._lowest = min(2 * self._tokens, self._highest)
            self._wanted = min(GROWTH_FACTOR * self._tokens, self._highest)
            self._warn(Notice("warning.more_room", model=self._model.name, tokens=self._tokens))
            raise CutShort(
                Notice("error.cut_short_at", tokens=self._tokens),
                tokens=(reply.input_tokens, reply.output_tokens),
                cache_tokens=(reply.cached_input_tokens, reply.cache_write_tokens),
                reasoning_tokens=reply.reasoning_tokens,
            )
        if reply.output_tokens is None and self._lowest == MIN_TOKENS:
            # A reply with no usage is charged its whole limit, so that is kept as low as it can be.
            self._start.tokens = MIN_TOKENS
        elif self._wanted > self._start.tokens or self._highest < MAX_TOKENS:
            self._start.tokens = self._wanted
        return reply

    def _choices(self) -> list[int]:
        choices = [self._wanted]
        while choices[-1] > self._lowest:
            choices.append(max(self._lowest, choices[-1] // 2))
        return choices

    def _params_with(self, tokens: int) -> Json:
        return self._params | {self._start.name: tokens}

    def _adapt_to(self, refusal: str, sent: Json) -> bool:
        """Renames or lowers the limit if the server's error is about it, and returns whether it did."""
        if "max_tokens" in sent and _WANTS_NEW_NAME.search(refusal):
            self._start.name = "max_completion_tokens"
            return True
        # A model with a short context refuses a limit that it could not fill.
        if self._tokens > MIN_TOKENS and _LIMIT_TOO_HIGH.search(refusal):
            self._wanted = self._highest = max(MIN_TOKENS, self._tokens // 2)
            self._lowest = min(self._lowest, self._highest)
            return True
        return False

    def _was_reached_by(self, reply: Transcript) -> bool:
        """Returns whether this limit cut the reply. One that is cut far short of it met a full context instead."""
        return reply.truncated and (reply.output_tokens is None or 2 * reply.output_tokens > self._tokens)

    def _can_grow(self) -> bool:
        """Returns whether a higher limit would take effect. It would not if the user set one in a provider's words."""
        current = output_limit(self._model, self._params_with(self._tokens))
        return current != output_limit(self._model, self._params_with(self._highest))


def needs_a_limit(model: Model, pricing: Pricing, params: Json) -> bool:
    """Returns whether a cap in USD needs promptvet to add a limit to a request with these parameters."""
    return not (max_tokens(params) or model.command or pricing.is_free)


def max_input_tokens(messages: list[Message], params: Json) -> int:
    """Returns an upper bound on a request's input tokens. No tokenizer makes more tokens than there are bytes."""
    tokens = len(as_text([messages, params]).encode())
    return tokens + TOOLS_PREAMBLE_TOKENS if params.get("tools") else tokens


def max_output_tokens(model: Model, params: Json, unlimited: int) -> int:
    """Returns the most output tokens that a request can be billed. `unlimited` stands in if it is sent no limit."""
    if model.command:
        return MIN_TOKENS
    limit = output_limit(model, params) or unlimited
    return limit + MAX_TOKENS if _thinks_beyond_the_limit(model, params) else limit


def _thinks_beyond_the_limit(model: Model, params: Json) -> bool:
    """Returns whether thinking comes on top of the limit. xAI's limit and Qwen's are for the answer alone."""
    if model.name.startswith("xai/"):
        return "non-reasoning" not in model.name and params.get("reasoning_effort") != "none"
    is_dashscope = model.name.startswith("dashscope/") or "dashscope" in (model.base_url or "")
    thinks = params.get("enable_thinking", "thinking" in model.name or "qwq" in model.name)
    return is_dashscope and bool(thinks) and not params.get("thinking_budget")
