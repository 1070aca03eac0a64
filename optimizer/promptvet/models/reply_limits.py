"""A cap in USD needs a limit on each reply. Where the user sets none, this picks one that leaves room to think.

A reply that ends before the limit is the one that no limit would give. One that meets it is asked for again, with more.
"""

import re
from collections.abc import Callable
from typing import Any

from promptvet.config.agent_settings import Model
from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.apis.protocol import warn_once
from promptvet.models.backend import max_tokens
from promptvet.models.prices import Pricing
from promptvet.models.routing import output_limit
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text

LEAST_TOKENS = 1024
FIRST_TOKENS = 8192
MOST_TOKENS = 32_000
GROWTH = 4
# So that several calls fit in the budget at once.
FIRST_SHARE_OF_BUDGET = 1 / 8
# Providers add instructions of their own to a request with tools.
TOOLS_PREAMBLE_TOKENS = 700

Params = dict[str, Any]

_NAMES = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_TOO_MUCH = re.compile(r"max_?(completion|output|new)?_?tokens|context.(length|window|size)|too large", re.IGNORECASE)
_WANTS_NEW_NAME = re.compile(r"use \W?max_completion_tokens", re.IGNORECASE)


class CutShort(Transient):
    """The reply met a limit that promptvet chose, and the next try has a higher one."""


def most_input_tokens(messages: list[Message], params: Params) -> int:
    """No tokenizer makes more tokens than the request has bytes."""
    return len(as_text([messages, params]).encode()) + TOOLS_PREAMBLE_TOKENS * bool(params.get("tools"))


def most_output_tokens(model: Model, params: Params, unlimited: int) -> int:
    """By the limit that the provider is really sent, or else `unlimited`."""
    if model.command:
        return LEAST_TOKENS
    limit = output_limit(model, params) or unlimited
    return limit + MOST_TOKENS if _thinks_beyond_the_limit(model, params) else limit


def _thinks_beyond_the_limit(model: Model, params: Params) -> bool:
    """xAI's limit and Qwen's are for the answer alone."""
    if model.name.startswith("xai/"):
        return "non-reasoning" not in model.name and params.get("reasoning_effort") != "none"
    is_dashscope = model.name.startswith("dashscope/") or "dashscope" in (model.base_url or "")
    is_on = params.get("enable_thinking", "thinking" in model.name or "qwq" in model.name)
    return is_dashscope and bool(is_on) and not params.get("thinking_budget")


def needs_a_limit(model: Model, tariff: Pricing, params: Params) -> bool:
    return not (max_tokens(params) or model.command or tariff.is_free)


class Habit:
    """The limit that last suited one model in one role, which its next call starts from."""

    def __init__(self, tariff: Pricing, budget_usd: float) -> None:
        self.name, self.tokens = "max_tokens", FIRST_TOKENS
        while self.tokens > LEAST_TOKENS and tariff.most(0, self.tokens) > FIRST_SHARE_OF_BUDGET * budget_usd:
            self.tokens //= 2


class ReplyLimit:
    """One call's limit, over its tries."""

    def __init__(self, model: Model, params: Params, habit: Habit, cost: Callable[[Params], float]) -> None:
        self._model = model
        self._params = {name: value for name, value in params.items() if name not in _NAMES}
        self._habit = habit
        self._cost = cost
        self._least, self._wanted, self._most = LEAST_TOKENS, habit.tokens, MOST_TOKENS
        self._tokens = self._wanted

    @property
    def least_usd(self) -> float:
        return self._cost(self._with(LEAST_TOKENS))

    def costs(self) -> list[float]:
        """The worst case of the limit that it wants, and then of each lower one that is worth a try."""
        return [self._cost(self._with(each)) for each in self._choices()]

    def choose(self, index: int) -> None:
        self._tokens = self._choices()[index]

    def send(self, complete: Callable[[Params], Transcript]) -> Transcript:
        """Raises Transient if the call should be tried again with another limit."""
        params = self._with(self._tokens)
        try:
            reply = complete(params)
        except (CaseError, EvaluationError) as error:
            if not getattr(error, "answered", False) and self._adapts_to(str(error), params):
                raise Transient(str(error)) from None
            raise
        if self._was_met_by(reply) and self._can_grow():
            self._least, self._wanted = (min(times * self._tokens, self._most) for times in (2, GROWTH))
            warn_once(Notice("warning.more_room", model=str(self._model.name), tokens=self._tokens))
            raise CutShort(
                f"the reply was cut short at {self._tokens:,} tokens",
                tokens=(reply.input_tokens, reply.output_tokens),
                cache_tokens=(reply.cached_input_tokens, reply.cache_write_tokens),
                reasoning_tokens=reply.reasoning_tokens,
            )
        # A reply with no usage is charged its whole limit, so that is kept as low as it can be.
        is_unmetered = reply.output_tokens is None and self._least == LEAST_TOKENS
        if is_unmetered or self._wanted > self._habit.tokens or self._most < MOST_TOKENS:
            self._habit.tokens = LEAST_TOKENS if is_unmetered else self._wanted
        return reply

    def _choices(self) -> list[int]:
        choices = [self._wanted]
        while choices[-1] > self._least:
            choices.append(max(self._least, choices[-1] // 2))
        return choices

    def _with(self, tokens: int) -> Params:
        return self._params | {self._habit.name: tokens}

    def _adapts_to(self, refusal: str, sent: Params) -> bool:
        """A model with a short context refuses a limit that it could not fill."""
        if "max_tokens" in sent and _WANTS_NEW_NAME.search(refusal):
            self._habit.name = "max_completion_tokens"
        elif self._tokens > LEAST_TOKENS and _TOO_MUCH.search(refusal):
            self._wanted = self._most = max(LEAST_TOKENS, self._tokens // 2)
            self._least = min(self._least, self._most)
        else:
            return False
        return True

    def _was_met_by(self, reply: Transcript) -> bool:
        """A reply can also be cut by a full context, which no limit cures."""
        return reply.truncated and (reply.output_tokens is None or 2 * reply.output_tokens > self._tokens)

    def _can_grow(self) -> bool:
        """Not if the user set a limit in the provider's own words."""
        now, most = (output_limit(self._model, self._with(each)) for each in (self._tokens, self._most))
        return now != most
