"""A run's budget: how many calls a case takes, and how they are divided between the search and the confirmation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from promptvet.cases.fields import Conversation, Simulated, steps_of
from promptvet.config.settings import Budget, Settings
from promptvet.errors import CaseError, InputError, OutOfBudget
from promptvet.evaluation.scoring import Scoring
from promptvet.models.routing import is_local
from promptvet.notices import Notice
from promptvet.records import Evaluation, Work
from promptvet.runs.experiment import Experiment
from promptvet.runs.session import Session
from promptvet.search.strategy import Strategy
from promptvet.search.task import LOCAL_PROPOSER_TOKENS, PROPOSER_TOKENS
from promptvet.stats import stratified
from promptvet_metrics import Case, Transcript
from promptvet_metrics.grading import VETO_JUDGINGS, judged_in
from promptvet_metrics.records import Message, labels_of
from promptvet_metrics.text import embedding_calls

# Calls, costs and times are estimated from train cases, and the held-out ones may need more.
SAFETY = 1.5
TYPICAL_TURNS = 3
# Judges cost calls, so with them the refusal is scored on a sample.
JUDGED_REFUSALS = 16


@dataclass(frozen=True)
class CaseCalls:
    """Calls for one case.

    `usual` is the average. `vetoed` is the average when judged vetoes fail and are judged again, and `judges` is the
    judges' part of that. `most` is the worst case of the dearest case. A simulated `user`'s calls count with the
    agent's, and the `embedder`'s with the judges'.
    """

    usual: float
    vetoed: float
    judges: float
    most: float
    user: float = 0
    embedder: float = 0

    @property
    def usual_agent(self) -> float:
        return self.vetoed - self.judges

    @property
    def usual_judges(self) -> float:
        return self.usual - self.usual_agent

    def to_judge_refusals(self, train_cases: int) -> float:
        return min(train_cases, JUDGED_REFUSALS) * self.judges

    def to_reserve(self, observed: float = 0) -> float:
        return min(self.most, max(self.vetoed, SAFETY * max(self.usual, observed)))


def calls_per_case(settings: Settings, scoring: Scoring, train: Sequence[Case]) -> CaseCalls:
    """From the train cases alone, so that the held-out ones change nothing in the search."""
    cases, repeat = [_calls(settings, scoring, case) for case in train], settings.run.repeat
    keys = ("usual", "vetoed", "judges", "user", "embedder")
    means = {key: repeat * fmean(getattr(each, key) for each in cases) for key in keys}
    return CaseCalls(**means, most=repeat * max(each.most for each in cases))


def typical_turns(settings: Settings) -> int:
    """Of a simulated conversation. A run goes by what it sees, once the baseline is scored."""
    return min(TYPICAL_TURNS, settings.simulated_user.max_turns) if settings.simulated_user else 1


def proposer_tokens(settings: Settings) -> int:
    """The longest request that the proposer is sent."""
    is_small = settings.proposer_model and is_local(settings.endpoint(settings.proposer_model))
    return settings.search.proposer_tokens or (LOCAL_PROPOSER_TOKENS if is_small else PROPOSER_TOKENS)


def _calls(settings: Settings, scoring: Scoring, case: Case) -> CaseCalls:
    steps, usual, vetoed, embedder = steps_of(case), 0, 0, 0
    for step in steps:
        for name, metric in scoring.metrics_for(step).items():
            judged = judged_in(name, metric, step).values()
            calls = sum(each.questions * len(each.panel(settings.judge_models)) for each in judged)
            usual += calls
            vetoed += calls * (VETO_JUDGINGS if metric.veto else 1)
            embedder += embedding_calls(metric, step)
    usual, vetoed = usual + embedder, vetoed + embedder
    turns = most_turns = len(steps)
    user = most_user = 0
    if isinstance(case, Simulated) and settings.simulated_user:
        turns, most_turns = typical_turns(settings), settings.simulated_user.max_turns
        user, most_user = case.user_calls(turns), case.user_calls(most_turns)
    loops = settings.agent.kind == "tools" and settings.agent.tools
    # Most turns of a simulated conversation only ask or tell, and use no tool.
    tool_turns = 0 if not loops or settings.agent.max_steps == 1 else 1 if user else turns
    agent = user + turns + tool_turns
    longest = most_user + most_turns * (settings.agent.max_steps if loops else 2 if settings.agent.judge else 1)
    # A turn may be tried twice, and the baseline may have to answer it too.
    again = 3 if isinstance(case, Conversation) and (usual or any(turn.correction for turn in case.turns)) else 1
    return CaseCalls(agent + usual, agent + vetoed, vetoed, again * (longest + 2 * vetoed), user, embedder)


@dataclass
class _Seen:
    """`lead` is the sum of its scores, less the baseline's on the same cases."""

    cases: int = 0
    calls: int = 0
    usd: float = 0
    lead: float = 0


class Contenders:
    """`agent_calls` and `agent_usd` are the mean of the baseline and the dearest contender, which is one held-out pair.

    A contender leads the baseline, or has been scored on every case. The first to be added is the baseline.
    """

    def __init__(self, calls_in: Callable[[Evaluation], int] | None) -> None:
        """`calls_in` is None unless the candidate decides how many calls a case takes."""
        self.agent_calls = self.agent_usd = 0.0
        self._calls_in = calls_in
        self._baseline: Evaluation | None = None
        self._seen: dict[str, _Seen] = {}

    def add(self, evaluations: list[Evaluation]) -> bool:
        """Returns whether a candidate has now been scored on every case."""
        baseline = self._baseline = self._baseline or evaluations[0]
        finished = False
        for each in (each for each in evaluations if each.results):
            seen = self._seen.setdefault(each.candidate.id, _Seen())
            seen.cases += len(each.results)
            seen.calls += self._calls_in(each) if self._calls_in else 0
            seen.usd += each.usd or 0
            seen.lead += sum(one.score - baseline.results[case].score for case, one in each.results.items())
            finished |= each is not baseline and seen.cases >= len(baseline.results)
        contenders = [each for each in self._seen.values() if each.lead > 0 or each.cases >= len(baseline.results)]
        first = self._seen[baseline.candidate.id]
        self.agent_calls = (first.calls / first.cases + max(each.calls / each.cases for each in contenders)) / 2
        self.agent_usd = (first.usd / first.cases + max(each.usd / each.cases for each in contenders)) / 2
        return finished


def call_counter(settings: Settings) -> Callable[[Evaluation], int] | None:
    """Only in the built-in tool loop, and with a simulated user, does the candidate decide the number of calls."""
    loops = settings.agent.kind == "tools" and bool(settings.agent.tools)
    return _calls_in if loops or settings.simulated_user else None


def _calls_in(evaluation: Evaluation) -> int:
    return sum(attempt.calls for result in evaluation.results.values() for attempt in result.attempts)


DEFAULT_CALLS = 2000
MOST_TRAIN = 300
# A leader that was measured is given up only if its confirmation does not fit with this much to spare.
LEAST_SAFETY = 1.15


def search_budget(setup: Experiment) -> Budget:
    budget = setup.settings.budget
    return budget.model_copy(update={"calls": budget.calls or DEFAULT_CALLS})


def search_cases(setup: Experiment) -> list[Case]:
    """All train cases, or a stratified sample of a large set."""
    train, labels = setup.cases.train, labels_of(setup.cases.train)
    if len(train) <= MOST_TRAIN:
        return train
    return stratified(train, lambda case: labels[case.id], Random(setup.settings.search.seed))[:MOST_TRAIN]


def least_calls(setup: Experiment, strategy: Strategy) -> int:
    """The baseline, one round and the confirmation."""
    train, calls = len(search_cases(setup)), calls_per_case(setup.settings, setup.scoring, setup.cases.train)
    refusals = calls.to_judge_refusals(train)
    confirmation = math.ceil(2 * len(setup.cases.holdout) * calls.to_reserve(calls.vetoed))
    return (
        math.ceil(calls.vetoed * (train + strategy.least_scorings(train, len(setup.variants))) + refusals)
        + confirmation
    )


def check_budget(setup: Experiment, strategy: Strategy) -> None:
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
        self._calls = calls_per_case(
            session.experiment.settings, session.experiment.scoring, session.experiment.cases.train
        )
        # By their number alone, so that the held-out cases' content changes nothing in the search.
        self._held_out_scorings = 2 * len(session.experiment.cases.holdout)
        self._usd_per_case = 0.0
        self._seconds_per_case = 0.0
        self._baseline_calls = 0.0
        self._scored = 0
        self._scoring_calls = 0
        self._reserved_calls = math.ceil(self._held_out_scorings * self._calls.to_reserve())
        self._calls_in = call_counter(session.experiment.settings)
        self._contenders = Contenders(self._calls_in)
        self._ledger.set_aside(self._reserved_calls, usd=0)

    def score(self, work: Work, phase: str = "search") -> list[Evaluation]:
        ledger = self._ledger
        started, usd, used, paid = time.monotonic(), ledger.used.usd, ledger.used.calls, ledger.paid.calls
        evaluations = self._session.evaluate(phase, work, ask_again=lambda attempt: attempt.outage)
        if count := sum(len(cases) for _, cases in work):
            each = [(one.usd or 0) / len(one.results) for one in evaluations if one.results]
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
            self._session.warn(Notice("warning.cannot_confirm"))
            if finished:
                raise OutOfBudget(Notice("warning.cannot_confirm"))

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
        session, settings = self._session, self._session.experiment.settings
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
