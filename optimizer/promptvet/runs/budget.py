"""Divides a run's budget between the search and the confirmation.

The search tries candidates on the train cases, and picks a finalist. The confirmation then scores the finalist and the
baseline on the held-out cases, so the search must leave a reserve for it. A scoring is one candidate run and scored on
one case. With 50 held-out cases the confirmation takes 100 scorings, which is 100 calls for a plain prompt.

The first half of the file forecasts the calls that one scoring takes. The forecast gives the smallest budget that a
search accepts, and the initial reserve. The second half is `BudgetedRunner`, which makes the search's calls and
corrects the reserve by what they really take. The caps themselves are enforced by the `Ledger`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from promptvet.cases.fields import Conversation, SimulatedCase, steps_of
from promptvet.config.settings import Budget, Settings
from promptvet.errors import CaseError, InputError, OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.evaluation.scoring import Scoring
from promptvet.models.routing import is_local
from promptvet.notices import Notice
from promptvet.records import Evaluation, Work
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.ledger import Tally
from promptvet.runs.session import Session
from promptvet.runs.train_checks import added_cases, scorings_for_checks
from promptvet.search.sampling import split_train
from promptvet.search.strategies import strategy_for
from promptvet.search.strategy import Strategy
from promptvet.search.task import LOCAL_PROPOSER_TOKENS, PROPOSER_TOKENS
from promptvet.stats import stratified
from promptvet_metrics import Case, Transcript
from promptvet_metrics.grading import VETO_JUDGINGS, judged_in
from promptvet_metrics.records import Message, labels_of
from promptvet_metrics.text import embedding_calls

DEFAULT_CALLS = 2000
# A larger train set is sampled down to this size for the search.
MAX_SEARCH_CASES = 300
# A sample that would leave out no more than this many cases becomes all of them.
MAX_CASES_NOT_WORTH_SAVING = 16
# The assumed length of a conversation with a simulated user.
TYPICAL_TURNS = 3
# A run checks whether an agent that always refuses would score as well as the baseline. Judges cost calls, so with
# judges that check uses a sample of this many cases.
JUDGED_REFUSALS = 16
# The safety factor on the reserve. It is estimated from train cases, and the held-out cases may need more.
SAFETY = 1.5
# The smaller factor on a leading candidate's measured calls. The candidate is given up only if even this does not fit.
MIN_SAFETY = 1.15


@dataclass(frozen=True)
class CaseCalls:
    """A forecast of the calls that one scoring takes.

    A simulated user's calls count with the agent's, and the embedder's with the judges'.

    Attributes:
        usual: The mean over the cases.
        with_rejudging: The mean if every veto (hard constraint) that a judge decides fails, and so is judged again.
        judges: The judges' part of `with_rejudging`.
        worst_case: The most that any case can take.
        user: The simulated user's part of either mean.
        embedder: The embedder's part of either mean.
    """

    usual: float
    with_rejudging: float
    judges: float
    worst_case: float
    user: float
    embedder: float

    @property
    def usual_agent(self) -> float:
        """The agent's part of `usual`."""
        return self.with_rejudging - self.judges

    @property
    def usual_judges(self) -> float:
        """The judges' part of `usual`."""
        return self.usual - self.usual_agent

    def to_judge_refusals(self, train_cases: int) -> float:
        """Returns the calls that it takes to find out whether a fixed refusal scores as well as the baseline."""
        return min(train_cases, JUDGED_REFUSALS) * self.judges

    def to_reserve(self, observed: float = 0) -> float:
        """Returns the calls to reserve for one held-out scoring. `observed` is the mean on train cases so far."""
        return min(self.worst_case, max(self.with_rejudging, SAFETY * max(self.usual, observed)))


def calls_per_case(settings: Settings, scoring: Scoring, train: Sequence[Case]) -> CaseCalls:
    """Returns the forecast for one scoring, including the `run.repeat` attempts at the case.

    It uses only the train cases, so that the content of the held-out cases cannot influence the search.
    """
    forecasts = [_calls_for(case, settings, scoring) for case in train]
    repeat = settings.run.repeat
    return CaseCalls(
        usual=repeat * fmean(calls.usual for calls in forecasts),
        with_rejudging=repeat * fmean(calls.with_rejudging for calls in forecasts),
        judges=repeat * fmean(calls.judges for calls in forecasts),
        worst_case=repeat * max(calls.worst_case for calls in forecasts),
        user=repeat * fmean(calls.user for calls in forecasts),
        embedder=repeat * fmean(calls.embedder for calls in forecasts),
    )


def _calls_for(case: Case, settings: Settings, scoring: Scoring) -> CaseCalls:
    """Returns the forecast for one attempt at one case."""
    judging = 0
    rejudging = 0
    embedding = 0
    for step in steps_of(case):
        for name, metric in scoring.metrics_for(step).items():
            judged_metrics = judged_in(name, metric, step).values()
            calls = sum(judged.questions * len(judged.panel(settings.judge_models)) for judged in judged_metrics)
            judging += calls
            rejudging += calls * VETO_JUDGINGS if metric.veto else calls
            embedding += embedding_calls(metric, step)
    judging += embedding
    rejudging += embedding

    turns = max_turns = len(steps_of(case))
    user_calls = max_user_calls = 0
    if isinstance(case, SimulatedCase) and settings.simulated_user:
        turns = typical_turns(settings)
        max_turns = settings.simulated_user.max_turns
        # A user who leaves with their last message is asked once less.
        user_calls = case.user_calls(turns)
        max_user_calls = case.user_calls(max_turns)

    agent_calls = user_calls + turns
    if has_tool_loop(settings) and settings.agent.max_steps > 1:
        # A tool takes one more call. Most turns of a simulated conversation only ask or tell, and use none.
        agent_calls += 1 if user_calls else turns

    worst_case = max_user_calls + max_turns * _max_calls_per_turn(settings) + 2 * rejudging
    if isinstance(case, Conversation) and (judging or any(turn.correction for turn in case.turns)):
        # A turn may be tried twice, and the baseline may have to answer it too.
        worst_case *= 3
    return CaseCalls(
        usual=agent_calls + judging,
        with_rejudging=agent_calls + rejudging,
        judges=rejudging,
        worst_case=worst_case,
        user=user_calls,
        embedder=embedding,
    )


def _max_calls_per_turn(settings: Settings) -> int:
    if has_tool_loop(settings):
        return settings.agent.max_steps
    return 2 if settings.agent.judge else 1


def typical_turns(settings: Settings) -> int:
    """Returns the turns that a simulated conversation is taken to have, until the baseline has shown how many."""
    return min(TYPICAL_TURNS, settings.simulated_user.max_turns) if settings.simulated_user else 1


def has_tool_loop(settings: Settings) -> bool:
    """Returns whether the agent is the built-in one that calls tools, and so may take several calls for a turn."""
    return settings.agent.kind == "tools" and bool(settings.agent.tools)


def search_budget(experiment: Experiment) -> Budget:
    """Returns the experiment's budget, with a default cap on calls if it sets none."""
    budget = experiment.settings.budget
    return budget.model_copy(update={"calls": budget.calls or DEFAULT_CALLS})


def search_cases(experiment: Experiment) -> list[Case]:
    """Returns the cases that a search uses: all of train, or a stratified sample of a large set.

    The sample starts with the cases that can refute a winner by themselves: the shown ones, and those from `cases add`.
    """
    train = experiment.cases.train
    if len(train) <= MAX_SEARCH_CASES:
        return train
    labels = labels_of(train)
    shuffled = stratified(train, lambda case: labels[case.id], Random(experiment.settings.search.seed))
    first_ids = _refuting_ids(experiment)
    return sorted(shuffled, key=lambda case: case.id not in first_ids)[:MAX_SEARCH_CASES]


def opening_cases(experiment: Experiment, strategy: Strategy) -> list[Case]:
    """Returns those of the `search_cases` that the baseline is scored on before the strategy starts.

    A sample saves calls only where a proposer model can learn from the rest. A veto must hold on every case, and the
    small differences between costs, models, parameters or the user's own variants take every case to see.
    """
    settings = experiment.settings
    search = settings.search
    cases = search_cases(experiment)
    opening = strategy.opening
    compares_settings = search.goal == "cost" or search.models or search.params or experiment.variants
    if not opening or not settings.proposer_model or experiment.scoring.vetoes or compares_settings:
        return cases
    sample = opening.cases(split_train(cases, search.seed, experiment.cases.identity.group))
    ids = {case.id for case in sample} | _refuting_ids(experiment)
    if not sample or len(cases) - len(ids) <= MAX_CASES_NOT_WORTH_SAVING:
        return cases
    return [case for case in cases if case.id in ids]


def _refuting_ids(experiment: Experiment) -> set[str]:
    return {case.id for case in [*added_cases(experiment), *experiment.shown]}


def confirmation_scorings(experiment: Experiment, needs_gain: bool) -> int:
    """Returns the scorings to reserve for both sides on the held-out cases, and for the checks around that."""
    # Only the number of held-out cases is used, so that their content cannot influence the search.
    held_out = len(experiment.cases.holdout) + (len(experiment.shown) if experiment.is_sealed else 0)
    refusals = min(held_out, JUDGED_REFUSALS) if experiment.scoring.judged or experiment.scoring.embedder else 0
    return held_out_scorings(experiment.settings, 2 * held_out) + refusals + scorings_for_checks(experiment, needs_gain)


def held_out_scorings(settings: Settings, cases: int) -> int:
    """Returns the scorings, of `run.repeat` attempts each, that a verdict's attempts at so many cases come to."""
    return math.ceil(cases * settings.confirm_repeat / settings.run.repeat)


def proposer_tokens(settings: Settings) -> int:
    """Returns the limit, in tokens, on a request to the proposer model, the LLM that rewrites prompts."""
    is_small = settings.proposer_model and is_local(settings.endpoint(settings.proposer_model))
    return settings.search.proposer_tokens or (LOCAL_PROPOSER_TOKENS if is_small else PROPOSER_TOKENS)


def min_search_calls(plan: Plan) -> int:
    """Returns the calls that cover the baseline, one round of search and the confirmation."""
    experiment = plan.experiment
    strategy = strategy_for(experiment.settings.search)
    train = len(opening_cases(experiment, strategy))
    calls = calls_per_case(experiment.settings, experiment.scoring, experiment.cases.typical)
    one_round = strategy.min_scorings(train, len(experiment.variants))
    on_train = calls.with_rejudging * (train + one_round) + calls.to_judge_refusals(train)
    confirmation = confirmation_scorings(experiment, plan.claim.needs_gain) * calls.to_reserve(calls.with_rejudging)
    return math.ceil(on_train) + math.ceil(confirmation)


def check_search_budget(plan: Plan) -> None:
    """Raises InputError if the cap on calls is below `min_search_calls`."""
    calls = search_budget(plan.experiment).calls
    needed = min_search_calls(plan)
    if calls and calls < needed:
        place = plan.experiment.source.place("budget", "calls")
        raise InputError(Notice("budget.too_small", place=place, calls=calls, needed=needed))


class BudgetedRunner:
    """Makes the search's calls, and reserves the part of the budget that the confirmation will need.

    The first candidate that it scores must be the baseline. Call `release` when the search is over.
    """

    def __init__(self, session: Session, needs_gain: bool = True) -> None:
        experiment = session.experiment
        settings = experiment.settings
        self._session = session
        self._ledger = session.ledger
        self._forecast = calls_per_case(settings, experiment.scoring, experiment.cases.train)
        self._held_out_scorings = confirmation_scorings(experiment, needs_gain)
        # Only in the built-in tool loop, and with a simulated user, does the candidate decide the number of calls.
        self._calls_vary = has_tool_loop(settings) or bool(settings.simulated_user)
        self._finalist_cost = _FinalistCost(counts_calls=self._calls_vary)

        self._scorings = 0
        self._calls_of_scorings = 0
        self._baseline_calls_per_scoring = 0.0
        self._usd_per_scoring = 0.0
        # An evaluation's cost leaves out the provider's prompt cache. The latest batch was billed this share of it.
        self._billed_share = 1.0
        self._seconds_per_scoring = 0.0
        self._reserved_calls = math.ceil(self._held_out_scorings * self._forecast.to_reserve())
        self._ledger.set_aside(self._reserved_calls, usd=0)

    def score(self, work: Work, phase: str = "search") -> list[Evaluation]:
        """Returns each candidate's results on its cases, and corrects the reserve by what they cost.

        Raises OutOfBudget rather than spend the reserve, or finish scoring a candidate that is too expensive to
        confirm.
        """
        ledger = self._ledger
        started = time.monotonic()
        before = replace(ledger.used)
        paid_before = ledger.paid.calls
        evaluations = self._session.evaluate(phase, work, ask_again=lambda attempt: attempt.outage)

        scorings = sum(len(cases) for _, cases in work)
        if scorings:
            self._observe_usd(evaluations, scorings, before)
            self._observe_calls(evaluations, scorings, ledger.used.calls - before.calls)
            self._update_reserve(evaluations)
        # Cached replies take no time, so they say nothing of the pace.
        if new_calls := ledger.paid.calls - paid_before:
            self._observe_seconds((time.monotonic() - started) / min(scorings, new_calls))
        return evaluations

    def remaining(self) -> int:
        """Returns how many more scorings the search can afford, under the tightest of the budget's caps."""
        ledger = self._ledger
        budget = ledger.budget
        assert budget.calls
        calls = budget.calls - ledger.used.calls - self._calls_to_confirm(SAFETY)
        observed_calls = self._calls_of_scorings / max(1, self._scorings)
        limits = [calls / max(self._forecast.usual, observed_calls)]
        if budget.usd and self._usd_per_scoring:
            usd = budget.usd - ledger.used.usd - ledger.max_reservation
            limits.append(usd / self._usd_per_scoring - self._held_out_scorings * SAFETY)
        if budget.minutes and self._seconds_per_scoring:
            limits.append(ledger.seconds_left() / self._seconds_per_scoring / SAFETY - self._held_out_scorings)
        return math.floor(min(limits))

    def unspent_calls(self) -> int:
        """Returns the calls that are left to the search, beside those that are reserved for the confirmation."""
        assert self._ledger.budget.calls
        return max(0, self._ledger.budget.calls - self._ledger.used.calls - self._calls_to_confirm(SAFETY))

    def ask_proposer(self, requests: Sequence[list[Message]]) -> list[Transcript | str]:
        """Returns the proposer's reply to each request, or the reason why it gave none."""
        gateway = self._session.gateway
        alias = self._session.experiment.settings.proposer_model
        assert alias
        params = gateway.own_params(alias)

        def ask(messages: list[Message]) -> Transcript | str:
            try:
                return gateway.chat(alias, messages, params, role="proposer")
            except CaseError as error:
                return str(error)

        return self._session.pool.map(ask, requests)

    def release(self) -> None:
        """Frees the reserve, for the confirmation to spend."""
        self._ledger.set_aside(calls=0, usd=0)

    def _observe_usd(self, evaluations: Sequence[Evaluation], scorings: int, before: Tally) -> None:
        """Raises the estimated USD per scoring to the highest mean seen so far, of a batch or of a single candidate."""
        used = self._ledger.used
        billed = used.usd - before.usd
        if uncached := billed + used.cache_saving - before.cache_saving:
            self._billed_share = billed / uncached
        means = [
            self._billed_share * (scored.usd or 0) / len(scored.results) for scored in evaluations if scored.results
        ]
        self._usd_per_scoring = max(self._usd_per_scoring, billed / scorings, *means)

    def _observe_calls(self, evaluations: Sequence[Evaluation], scorings: int, calls: int) -> None:
        """Counts a batch's calls, and raises the reserved calls if the batch needed more than expected."""
        self._scorings += scorings
        self._calls_of_scorings += calls
        per_scoring = calls / scorings
        if self._calls_vary:
            # Swap the agent's observed calls for the forecast. `_FinalistCost` tracks them for each candidate instead,
            # so that a loser that makes many calls does not inflate the reserve and shorten the search.
            per_scoring += self._forecast.usual_agent - sum(map(_agent_calls, evaluations)) / scorings
        self._baseline_calls_per_scoring = self._baseline_calls_per_scoring or per_scoring
        mean_with_baseline = (self._baseline_calls_per_scoring + per_scoring) / 2
        reserve = math.ceil(self._held_out_scorings * self._forecast.to_reserve(mean_with_baseline))
        self._reserved_calls = max(self._reserved_calls, reserve)

    def _observe_seconds(self, latest: float) -> None:
        """Updates the seconds per scoring, as a moving average in which the latest batch has half the weight."""
        earlier = self._seconds_per_scoring
        self._seconds_per_scoring = (earlier + latest) / 2 if earlier else latest

    def _update_reserve(self, evaluations: Sequence[Evaluation]) -> None:
        """Sets the reserve aside in the ledger, and warns if the confirmation no longer fits the budget.

        If it does not fit, and a candidate has just been scored on every case, raises OutOfBudget. That candidate then
        cannot become the finalist.
        """
        ledger = self._ledger
        budget = ledger.budget
        has_finished = self._finalist_cost.add(evaluations)
        calls = self._calls_to_confirm(MIN_SAFETY)
        ledger.set_aside(calls, usd=self._held_out_scorings * self._usd_per_scoring * SAFETY)

        lacks_calls = budget.calls and ledger.used.calls + calls > budget.calls and calls > self._reserved_calls
        usd = self._held_out_scorings * self._billed_share * self._finalist_cost.usd
        lacks_usd = budget.usd and ledger.used.usd + usd > budget.usd
        if lacks_calls or (has_finished and lacks_usd):
            warning = Notice("warning.cannot_confirm")
            self._session.warn(warning)
            if has_finished:
                raise OutOfBudget(warning)

    def _calls_to_confirm(self, safety: float) -> int:
        """Returns the calls to reserve for the confirmation, with this safety factor.

        It allows for the most expensive likely finalist, as a batch's mean would hide one candidate that calls many
        tools.
        """
        per_scoring = safety * (self._finalist_cost.calls + self._forecast.usual_judges)
        per_scoring = min(self._forecast.worst_case, per_scoring)
        return max(self._reserved_calls, math.ceil(self._held_out_scorings * per_scoring))


@dataclass
class _CandidateTotals:
    """Sums over the cases that a candidate has been scored on. `lead` sums its score minus the baseline's."""

    cases: int = 0
    calls: int = 0
    usd: float = 0
    lead: float = 0


class _FinalistCost:
    """Estimates the agent's cost for one held-out scoring, assuming the most expensive likely finalist.

    A likely finalist is a candidate that leads the baseline, or has been scored on every case. The confirmation runs
    both that candidate and the baseline, so `calls` and `usd` are the mean of the two. `calls` stays 0 unless
    `counts_calls` is set.
    """

    def __init__(self, counts_calls: bool) -> None:
        self.calls = 0.0
        self.usd = 0.0
        self._counts_calls = counts_calls
        self._baseline: Evaluation | None = None
        self._totals: dict[str, _CandidateTotals] = {}

    def add(self, evaluations: Sequence[Evaluation]) -> bool:
        """Adds new results, the baseline's first. Returns whether a candidate has now been scored on every case."""
        self._baseline = baseline = self._baseline or evaluations[0]
        all_cases = len(baseline.results)
        has_finished = False
        for evaluation in evaluations:
            if not evaluation.results:
                continue
            totals = self._totals.setdefault(evaluation.candidate.id, _CandidateTotals())
            totals.cases += len(evaluation.results)
            totals.calls += _agent_calls(evaluation) if self._counts_calls else 0
            totals.usd += evaluation.usd or 0
            # The baseline's errors are not ties here, since reserving too much is the safer mistake.
            totals.lead += sum(compare(baseline, evaluation, BY_SCORE, errors_tie=False).differences())
            if evaluation.candidate != baseline.candidate and totals.cases >= all_cases:
                has_finished = True

        likely = [totals for totals in self._totals.values() if totals.lead > 0 or totals.cases >= all_cases]
        baseline_totals = self._totals[baseline.candidate.id]
        max_calls = max(totals.calls / totals.cases for totals in likely)
        max_usd = max(totals.usd / totals.cases for totals in likely)
        self.calls = (baseline_totals.calls / baseline_totals.cases + max_calls) / 2
        self.usd = (baseline_totals.usd / baseline_totals.cases + max_usd) / 2
        return has_finished


def _agent_calls(evaluation: Evaluation) -> int:
    return sum(attempt.calls for attempt in evaluation.attempts)
