"""Divides an optimisation's budget between the search and the confirmation."""

import logging
import math
import time
from collections.abc import Sequence
from random import Random

from promptvet.errors import CaseError, InputError, OutOfBudget
from promptvet.evaluation.outcome import Evaluation, Work
from promptvet.experiment.run import Budget
from promptvet.results.reasons import english, reason
from promptvet.runtime.contenders import Contenders, call_counter
from promptvet.runtime.forecast import SAFETY, calls_per_case
from promptvet.runtime.session import Session
from promptvet.runtime.setup import Setup
from promptvet.search.strategy import Strategy
from promptvet.stats.sampling import stratified
from promptvet_metrics.records import Case, Message, Transcript, labels_of

log = logging.getLogger(__name__)

DEFAULT_CALLS = 2000
MOST_TRAIN = 300
# A leader that was measured is given up only if its confirmation does not fit with this much to spare.
LEAST_SAFETY = 1.15


def search_budget(setup: Setup) -> Budget:
    budget = setup.settings.budget
    return budget.model_copy(update={"calls": budget.calls or DEFAULT_CALLS})


def search_cases(setup: Setup) -> list[Case]:
    """All train cases, or a stratified sample of a large set."""
    train, labels = setup.cases.train, labels_of(setup.cases.train)
    if len(train) <= MOST_TRAIN:
        return train
    return stratified(train, lambda case: labels[case.id], Random(setup.settings.search.seed))[:MOST_TRAIN]


def least_calls(setup: Setup, strategy: Strategy) -> int:
    """The baseline, one round and the confirmation."""
    train, calls = len(search_cases(setup)), calls_per_case(setup.settings, setup.scoring, setup.cases.train)
    refusals = calls.to_judge_refusals(train)
    confirmation = math.ceil(2 * len(setup.cases.holdout) * calls.to_reserve(calls.vetoed))
    return (
        math.ceil(calls.vetoed * (train + strategy.least_scorings(train, len(setup.variants))) + refusals)
        + confirmation
    )


def check_budget(setup: Setup, strategy: Strategy) -> None:
    calls, needed = search_budget(setup).calls, least_calls(setup, strategy)
    if calls and calls < needed:
        raise InputError(
            f"{setup.source.place('budget', 'calls')}: {calls} calls cannot cover the baseline, one round of search "
            f"and the confirmation. Set it to at least {needed}."
        )


class Allowance:
    """Scores on train for the search, and keeps back what the confirmation will need."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ledger = session.ledger
        self._calls = calls_per_case(session.setup.settings, session.setup.scoring, session.setup.cases.train)
        # By their number alone, so that the held-out cases' content changes nothing in the search.
        self._held_out_scorings = 2 * len(session.setup.cases.holdout)
        self._usd_per_case = 0.0
        self._seconds_per_case = 0.0
        self._baseline_calls = 0.0
        self._scored = 0
        self._scoring_calls = 0
        self._reserved_calls = math.ceil(self._held_out_scorings * self._calls.to_reserve())
        self._calls_in = call_counter(session.setup.settings)
        self._contenders = Contenders(self._calls_in)
        self._ledger.set_aside(self._reserved_calls, usd=0)

    def score(self, work: Work, phase: str = "search") -> list[Evaluation]:
        ledger = self._ledger
        started, usd, used, paid = time.monotonic(), ledger.used.usd, ledger.used.calls, ledger.paid.calls
        evaluations = self._session.evaluate(phase, work, ask_again=lambda attempt: attempt.outage)
        if count := sum(len(cases) for _, cases in work):
            each = [(one.usd or 0) / len(one.outcomes) for one in evaluations if one.outcomes]
            self._usd_per_case = max(self._usd_per_case, (ledger.used.usd - usd) / count, *each)
            self._scored += count
            self._scoring_calls += ledger.used.calls - used
            rate = (ledger.used.calls - used) / count
            if self._calls_in:
                # These calls are set aside candidate by candidate, so that a loser's do not shorten the search.
                rate += self._calls.usual_agent - sum(map(self._calls_in, evaluations)) / count
            self._baseline_calls = self._baseline_calls or rate
            reserve = math.ceil(self._held_out_scorings * self._calls.to_reserve((self._baseline_calls + rate) / 2))
            self._reserved_calls = max(self._reserved_calls, reserve)
            self._keep_back(evaluations)
        if paid < ledger.paid.calls:
            latest = (time.monotonic() - started) / min(count, ledger.paid.calls - paid)
            self._seconds_per_case = (self._seconds_per_case + latest) / 2 if self._seconds_per_case else latest
        return evaluations

    def _keep_back(self, evaluations: list[Evaluation]) -> None:
        """Raises OutOfBudget rather than let a candidate finish its race, if it could not then be confirmed."""
        ledger, budget, finished = self._ledger, self._ledger.budget, self._contenders.add(evaluations)
        calls = self._calls_to_confirm(LEAST_SAFETY)
        ledger.set_aside(calls, usd=self._held_out_scorings * self._usd_per_case * SAFETY)
        short_of_calls = budget.calls and ledger.used.calls + calls > budget.calls and calls > self._reserved_calls
        if short_of_calls or (finished and self._is_short_of_usd()):
            log.warning(reason("warning.cannot_confirm"))
            if finished:
                raise OutOfBudget(english("warning.cannot_confirm"))

    def _calls_to_confirm(self, safety: float) -> int:
        """A batch's average hides the one candidate in it that calls many tools."""
        per_case = min(self._calls.most, safety * (self._contenders.agent_calls + self._calls.usual_judges))
        return max(self._reserved_calls, math.ceil(self._held_out_scorings * per_case))

    def _is_short_of_usd(self) -> bool:
        needed, cap = self._held_out_scorings * self._contenders.agent_usd, self._ledger.budget.usd
        return bool(cap and self._ledger.used.usd + needed > cap)

    @property
    def _observed_calls(self) -> float:
        return self._scoring_calls / max(1, self._scored)

    def remaining(self) -> int:
        ledger, budget = self._ledger, self._ledger.budget
        assert budget.calls
        calls = budget.calls - ledger.used.calls - self._calls_to_confirm(SAFETY)
        limits = [calls / max(self._calls.usual, self._observed_calls)]
        if budget.usd and self._usd_per_case:
            usd = budget.usd - ledger.used.usd - ledger.dearest_reservation
            limits.append(usd / self._usd_per_case - self._held_out_scorings * SAFETY)
        if budget.minutes and self._seconds_per_case:
            limits.append(
                (60 * budget.minutes - ledger.seconds) / self._seconds_per_case / SAFETY - self._held_out_scorings
            )
        return math.floor(min(limits))

    def ask_proposer(self, requests: Sequence[list[Message]]) -> list[Transcript | str]:
        session, settings = self._session, self._session.setup.settings
        alias = settings.proposer_model
        assert alias
        params = session.gateway.own_params(alias)

        def ask(messages: list[Message]) -> Transcript | str:
            try:
                return session.gateway.chat(alias, messages, params, role="proposer")
            except CaseError as error:
                return str(error)

        return session.pool.map(ask, requests)

    def release(self) -> None:
        self._ledger.set_aside(calls=0, usd=0)
