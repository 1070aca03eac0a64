"""Adds a limit to a reply's tokens, so that `budget.usd` can be enforced.

The gateway reserves each request's worst-case cost before sending it, and without a token limit that cost is unbounded.
So promptvet adds a limit that leaves room to think. A reply that ends before the limit is unaffected by it. A reply
that reaches the limit is requested again with a higher one.

For example, a call is sent with `max_tokens` 8,192 and is truncated. The next try asks for 32,000, or for 16,384 if the
budget has no room for more. If the server refuses a limit as too high, the limit is halved.

For Qwen and Doubao, `max_tokens` is for the answer alone. Their thinking gets a limit of its own, in the same way.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from promptvet.config.settings import Model
from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.backend import LIMIT_PARAMS, Json, max_tokens
from promptvet.models.prices import Pricing
from promptvet.models.token_bounds import MIN_TOKENS, output_limit, thinking_param
from promptvet.notices import Notice, Warn
from promptvet_metrics import Transcript

# The usual first limit and the highest limit that promptvet chooses.
FIRST_TOKENS = 8192
MAX_TOKENS = 32_000
GROWTH_FACTOR = 4
# The first limit costs at most this share of the budget, so that several calls fit in it at once.
FIRST_SHARE_OF_BUDGET = 1 / 8
# Servers count a little differently from their limits.
SLACK_TOKENS = 16

_LIMIT_NAMES = (*LIMIT_PARAMS, "max_output_tokens")
_LIMIT_TOO_HIGH = re.compile(
    r"max_?(completion|output|new)?_?tokens|thinking_budget|context.(length|window|size)|too large", re.I
)
_WANTS_NEW_NAME = re.compile(r"use \W?max_completion_tokens", re.I)


class CutShort(Transient):
    """Raised when a reply reaches a limit that promptvet chose. It is transient, as the next try has a higher limit."""


class StartingLimit:
    """The limit that new calls to one model in one role start from. The calls share it, and update it as they learn.

    Attributes:
        name: The parameter that the model takes the limit in.
        tokens: The limit.
    """

    def __init__(self, pricing: Pricing, budget_usd: float) -> None:
        self.name = "max_tokens"
        self.tokens = FIRST_TOKENS
        while self.tokens > MIN_TOKENS and pricing.most(0, self.tokens) > FIRST_SHARE_OF_BUDGET * budget_usd:
            self.tokens //= 2


class ReplyLimit:
    """One call's limit on output tokens, which changes from try to try.

    Before each try, the gateway reserves one of `costs()` in the budget, passes its index to `choose`, and calls
    `send`. The `cost` argument takes a request's parameters and returns the request's worst-case cost in USD.
    """

    def __init__(
        self, model: Model, params: Json, start: StartingLimit, cost: Callable[[Json], float], warn: Warn
    ) -> None:
        self._model = model
        self._own_limit = max_tokens(params)
        self._params = {name: value for name, value in params.items() if self._own_limit or name not in _LIMIT_NAMES}
        self._thinking_param = thinking_param(model, params)
        self._start = start
        self._cost = cost
        self._warn = warn
        # Limits from `_lowest` to `_highest` are still worth a try. `_wanted` is the preferred limit, and `_tokens` is
        # the limit in use, which is lower if the budget has no room for `_wanted`.
        self._lowest = MIN_TOKENS
        self._highest = MAX_TOKENS
        self._wanted = start.tokens
        self._tokens = start.tokens

    @property
    def min_usd(self) -> float:
        """The request's worst-case cost with a limit of MIN_TOKENS."""
        return self._cost(self._params_with(MIN_TOKENS))

    def costs(self) -> list[float]:
        """Returns the worst-case cost with the preferred limit, and then with each lower limit that is worth a try."""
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
        if self.was_reached_by(reply) and self._varies(self._highest):
            self._lowest = min(2 * self._tokens, self._highest)
            self._wanted = min(GROWTH_FACTOR * self._tokens, self._highest)
            self._warn(Notice("warning.more_room", model=self._model.name, tokens=self._tokens))
            raise CutShort(
                Notice("error.cut_short_at", tokens=self._tokens),
                tokens=(reply.input_tokens, reply.output_tokens),
                cache_tokens=(reply.cached_input_tokens, reply.cache_write_tokens),
                reasoning_tokens=reply.reasoning_tokens,
            )
        self._update_starting_limit(reply)
        return self._within_own_limit(reply)

    def was_reached_by(self, reply: Transcript) -> bool:
        """Returns whether the limit that promptvet chose stopped the reply, or its thinking."""
        thinking = reply.reasoning_tokens or (reply.output_tokens or 0) - len(reply.output.encode())
        if self._thinking_param == "thinking_budget" and thinking >= self._tokens - SLACK_TOKENS:
            return True
        if self._own_limit:
            return self._thinking_param == "max_completion_tokens" and reply.truncated and thinking > self._tokens
        # A reply that was cut at half the limit or less hit the context window.
        return reply.truncated and (reply.output_tokens is None or 2 * reply.output_tokens > self._tokens)

    def _within_own_limit(self, reply: Transcript) -> Transcript:
        """Cuts an answer about where the user's `max_tokens` would have, as Doubao takes only one of its two limits."""
        if self._thinking_param != "max_completion_tokens" or not self._own_limit or not reply.reasoning_tokens:
            return reply
        answer_tokens = (reply.output_tokens or 0) - reply.reasoning_tokens
        if answer_tokens <= self._own_limit + SLACK_TOKENS:
            return reply
        return replace(
            reply, output=reply.output[: len(reply.output) * self._own_limit // answer_tokens], truncated=True
        )

    def _update_starting_limit(self, reply: Transcript) -> None:
        """Lets later calls start from this call's limit, if it had to be raised or the server refused a higher one."""
        if reply.output_tokens is None and self._lowest == MIN_TOKENS:
            # A reply without token counts is charged for its whole limit, so the limit is kept as low as possible.
            self._start.tokens = MIN_TOKENS
        elif self._wanted > self._start.tokens or self._highest < MAX_TOKENS:
            self._start.tokens = self._wanted

    def _choices(self) -> list[int]:
        """Returns the preferred limit, and then its halves down to the lowest: 8192, 4096, 2048, 1024."""
        choices = [self._wanted]
        while choices[-1] > self._lowest:
            choices.append(max(self._lowest, choices[-1] // 2))
        return choices

    def _params_with(self, tokens: int) -> Json:
        if self._thinking_param == "max_completion_tokens":
            others = {name: value for name, value in self._params.items() if name not in _LIMIT_NAMES}
            return others | {self._thinking_param: (self._own_limit or 0) + tokens}
        thinking = {self._thinking_param: tokens} if self._thinking_param else {}
        return self._params | {self._start.name: self._own_limit or tokens} | thinking

    def _adapt_to(self, refusal: str, sent: Json) -> bool:
        """Renames or lowers the limit if the server's error is about it, and returns whether it did."""
        has_both = all(name in sent for name in LIMIT_PARAMS) and "max_tokens" not in self._params
        if "max_tokens" in sent and (_WANTS_NEW_NAME.search(refusal) or (has_both and "max_tokens" in refusal)):
            self._start.name = "max_completion_tokens"
            return "max_tokens" not in self._params
        # A model with a short context refuses a limit that it could not fill.
        if self._varies(MIN_TOKENS) and _LIMIT_TOO_HIGH.search(refusal):
            self._wanted = self._highest = max(MIN_TOKENS, self._tokens // 2)
            self._lowest = min(self._lowest, self._highest)
            return True
        return False

    def _varies(self, tokens: int) -> bool:
        """Returns whether this limit would differ from the present one, and no parameter of the user's overrides it."""
        current = output_limit(self._model, self._params_with(self._tokens))
        return current != output_limit(self._model, self._params_with(tokens))
