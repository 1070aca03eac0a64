"""What the train cases can refute, before the finalist meets a held-out case.

The finalist is the candidate that was picked on train, so train can never prove it right. It can prove it wrong:

- `check_agent_follows` refuses a verdict on a change that the user's own agent never ran. With `holdout: 1` it uses
  the held-out cases, and shows nothing of them.
- `losses_on_train` finds a significant loss, and a case from `cases add` that the finalist breaks.

Call both where replies are fresh. A cached one may be from before the agent or its model changed.

The selectors ask `why_breaks_added` first, so as not to pick a finalist that is sure to be refuted.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Indel

from promptvet.cases.identity import input_hash
from promptvet.config.parts import belongs_to, left_out
from promptvet.config.prompts import Candidate
from promptvet.errors import InputError, OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.notices import Notice
from promptvet.records import Attempt, Evaluation
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.session import Session
from promptvet.verdict.locks import read_locks
from promptvet.verdict.looks import Sides
from promptvet_metrics import Case

# A case from `cases add` is broken if it passes this many attempts of the baseline, and fails as many of the finalist.
ATTEMPTS = 3
# Attempts with numbers from here on share no reply with ordinary ones, as `run.repeat` never goes so high.
FIRST_FRESH_ATTEMPT = 1_000_000
# `_differs_significantly` bets these shares of its wealth, and ends at these odds. A deterministic agent takes six
# rounds of two calls to reach them, after a few calls to find a case.
STAKES = (0.4, 0.95)
CONVINCING_ODDS = 20
CALLS_TO_CONVINCE = 20
# A noisy agent has this many rounds to reach them.
MAX_ROUNDS = 160
COMPARED_CHARS = 20_000
# How many broken cases from `cases add` a budget must allow for.
BUDGETED_ADDED_CASES = 3


class Answer(NamedTuple):
    """What an agent said and did in one attempt, as a text, and its score."""

    text: str
    score: float

    def distance(self, other: "Answer") -> float:
        """Returns how far apart two answers are, in their score and their letters together."""
        letters = Indel.normalized_distance(self.text[:COMPARED_CHARS], other.text[:COMPARED_CHARS])
        return abs(self.score - other.score) + letters


Ask = Callable[[Candidate, Case, int], Answer]
"""Returns a candidate's answer to a case, in the attempt with that number."""


def scorings_for_checks(experiment: Experiment, needs_gain: bool) -> int:
    """Returns how many attempts the checks are expected to take, for a budget to allow."""
    added = len(added_cases(experiment))
    scorings = added + 2 * ATTEMPTS * min(added, BUDGETED_ADDED_CASES)
    if experiment.settings.agent.is_own:
        parts = len(experiment.settings.prompt)
        if not needs_gain:
            scorings += parts * CALLS_TO_CONVINCE
        if parts > 1:
            # One part among several may matter to only a few cases, which takes a pass over train to find.
            scorings += len(experiment.cases.typical)
    return scorings


def check_agent_follows(plan: Plan, session: Session, train: Sides) -> None:
    """Raises InputError if the user's own agent ignores a part, model, parameter or code that the finalist changes."""
    experiment = plan.experiment
    if not experiment.settings.agent.is_own or not train.winner.answered:
        return
    place = experiment.source.place("agent")
    finalist = train.winner.candidate
    saved = plan.baseline.origin
    baseline_model = saved.model if saved else experiment.settings.model_name(plan.baseline.candidate.model)
    changes_model = experiment.settings.model_name(finalist.model) != baseline_model
    if changes_model and finalist.model and not any(usage.model for usage in train.winner.usages):
        raise InputError(Notice("verdict.model_not_reported", place=place, model=finalist.model))

    def ask(candidate: Candidate, case: Case, number: int) -> Answer:
        return _answer_in(session.evaluator.attempt(candidate, case, number), bool(experiment.settings.agent.workspace))

    cases = _likeliest_first(experiment, train)
    if len(experiment.settings.prompt) > 1:
        # A search may have scored only a sample, in which no case reaches the part.
        cases += [case for case in experiment.cases.train if case.id not in train.winner.results]
    # A gain must still be proven on held-out cases, so any changed answer will do. But an edit that never ran would
    # pass as "no worse", so for that claim a difference must be more than the agent's own noise.
    has_effect = _changes_an_answer if plan.claim.needs_gain else _changes_more_than_noise
    for part in experiment.settings.prompt:
        blank = left_out(finalist.prompts, part)
        old = blank | {name: content for name, content in experiment.baseline.prompts.items() if belongs_to(name, part)}
        # If the change only deletes a rule, a blank part answers as the finalist does, but the old part does not.
        others = [replace(finalist, prompts=prompts) for prompts in (blank, old)]
        if plan.claim.needs_gain and others[1] == plan.baseline.candidate and not experiment.baseline_version:
            # The baseline has just answered in this run, which may settle it with no call.
            others.reverse()
        if old != finalist.prompts and not has_effect(ask, finalist, others, cases):
            in_place = experiment.settings.in_worktree or part in experiment.settings.agent.install
            kind = "verdict.place_ignored" if in_place else "verdict.part_ignored"
            raise InputError(Notice(kind, place=place, part=part))
    if not plan.claim.needs_gain and not changes_model and _may_change_only_params(plan, finalist):
        # A parameter may rightly make no difference. But if the agent passes them on, a reply of one token does.
        probes = finalist.params | {"max_tokens": 1}, plan.baseline.candidate.params
        if not has_effect(ask, finalist, [replace(finalist, params=params) for params in probes], cases):
            raise InputError(Notice("verdict.params_ignored", place=place))
    code = experiment.code
    if code and code.earlier and experiment.settings.agent.is_code:
        is_only_change = replace(finalist, code="") == replace(plan.baseline.candidate, code="")
        if is_only_change and not _changes_an_answer(ask, finalist, [code.empty.candidate], cases):
            raise InputError(Notice("verdict.code_ignored", place=place))


def _may_change_only_params(plan: Plan, finalist: Candidate) -> bool:
    """Returns whether a finalist on the baseline's model has other parameters, and no other change that is known.

    Saved scores do not say what their parameters were, so against them any may be new.
    """
    before = plan.experiment.baseline
    is_otherwise_same = replace(finalist, model=before.model, params=before.params) == before
    return is_otherwise_same and finalist.params != plan.baseline.candidate.params


def _likeliest_first(experiment: Experiment, train: Sides) -> list[Case]:
    """Returns the cases that the finalist answered, starting with those on which its score changed."""
    paired = compare(*train, experiment.scoring.objective)
    answered = {pair.id for pair in paired.pairs if not pair.after.error}
    changed = {*paired.fixed, *paired.broken}
    cases = [case for case in experiment.cases.all if case.id in answered]
    return sorted(cases, key=lambda case: case.id not in changed)


def _answer_in(attempt: Attempt, has_workspace: bool) -> Answer:
    """Returns what an agent said and did. Its `data` can hold a time or a trace id, so only the score stands for it."""
    turns = [turn.output for turn in attempt.turns]
    edits = [attempt.data.get("diff")] if has_workspace else []
    return Answer(repr([attempt.said_and_done, turns, bool(attempt.error), *edits]), attempt.score or 0)


def _changes_an_answer(ask: Ask, finalist: Candidate, others: Sequence[Candidate], cases: Sequence[Case]) -> bool:
    return any(ask(other, case, 0) != ask(finalist, case, 0) for case in cases for other in others)


def _changes_more_than_noise(ask: Ask, finalist: Candidate, others: Sequence[Candidate], cases: Sequence[Case]) -> bool:
    blank, old = others
    # A blank part nearly always has the larger effect, so it goes first, and gets more rounds.
    tests = [(blank, MAX_ROUNDS), (old, MAX_ROUNDS // 4)]
    return any(_differs_significantly(ask, finalist, other, cases, rounds) for other, rounds in tests)


def _differs_significantly(
    ask: Ask, finalist: Candidate, other: Candidate, cases: Sequence[Case], max_rounds: int
) -> bool:
    """Returns whether the answers of `other` are further from the finalist's first answers than its own next ones are.

    This is a sequential test by betting. Each round asks both again, and bets that `other` is the further away. If the
    agent ignores the difference between them, the bet is fair, so the wealth grows twentyfold at most one time in 20,
    however the cases are picked and however many rounds there are.
    """
    random = Random(0)
    wealth = dict.fromkeys(STAKES, 1.0)
    differing = (case for case in cases if ask(other, case, 0) != ask(finalist, case, 0))
    case = next(differing, None)
    # The cases that differed come first. After them a noisy agent is asked about every case in turn.
    later_cases = itertools.chain(differing, itertools.cycle(cases))
    for number in range(FIRST_FRESH_ATTEMPT, FIRST_FRESH_ATTEMPT + max_rounds):
        if not case:
            break
        first = ask(finalist, case, 0)
        # The order is random, since an agent's answer may depend on how often it has been asked.
        distances = {side.id: first.distance(ask(side, case, number)) for side in random.sample([other, finalist], 2)}
        outcome = int(np.sign(distances[other.id] - distances[finalist.id]))
        wealth = {stake: amount * (1 + stake * outcome) for stake, amount in wealth.items()}
        if fmean(wealth.values()) >= CONVINCING_ODDS:
            return True
        if outcome < 1:
            case = next(later_cases)
    return False


def losses_on_train(plan: Plan, session: Session, train: Sides) -> list[Notice]:
    """Returns how the train cases refute the plan's claim, if they do."""
    losses = []
    loss = _proven_loss(plan, train)
    if loss:
        fresh = _asked_in_this_run(plan, session, train)
        if fresh != train:
            loss = _proven_loss(plan, fresh)
    if loss:
        losses.append(Notice("verdict.worse_on_train", cases=len(train.winner.results), loss=loss))
    if broken := _broken_case(plan, session, train, added_cases(plan.experiment)):
        losses.append(Notice("verdict.breaks_added", case=broken.id, attempts=ATTEMPTS))
    return losses


def _proven_loss(plan: Plan, train: Sides) -> float | None:
    """Returns the least that the finalist loses on train, if that is more than the claim's margin."""
    experiment, margin = plan.experiment, plan.claim.margin
    paired = compare(*train, experiment.scoring.objective)
    if paired.gain >= -margin:
        return None
    observation_of = experiment.cases.identity.observations(experiment.cases.train)
    alpha = experiment.settings.confirm.alpha
    gain = paired.bounded_gain(lambda result: observation_of.get(result.case.id, result.group), alpha)
    return -gain.high if gain.high < -margin else None


def _asked_in_this_run(plan: Plan, session: Session, train: Sides) -> Sides:
    """Returns both sides' results on train, after asking again for any side that has a reply from an earlier run."""
    cases = [case for case in plan.experiment.cases.train if case.id in train.winner.results]

    def fresh(side: Evaluation) -> Evaluation:
        oldest = min((usage.answered_at or 0 for usage in side.usages), default=math.inf)
        return side if oldest >= session.run.started else session.evaluate("confirm", [(side.candidate, cases)])[0]

    return Sides(*map(fresh, train))


def added_cases(experiment: Experiment) -> list[Case]:
    """Returns the train cases that `cases add` put into this experiment or a copy of it, unless `keep_fixed` is off."""
    if not experiment.settings.gate.keep_fixed:
        return []
    locks = read_locks(experiment.lock_path)
    in_copies = {entry for lock in locks.others for entry in lock.added.items()}
    if not locks.own.added and not in_copies:
        return []
    train = experiment.cases.train
    return [case for case in train if case.id in locks.own.added or (case.id, input_hash(case)) in in_copies]


def _broken_case(plan: Plan, session: Session, train: Sides, cases: Sequence[Case]) -> Case | None:
    """Returns the first of these cases that passes every fresh attempt of the baseline, and none of the finalist."""

    def fresh_attempts(side: Evaluation, case: Case) -> Iterator[Attempt]:
        for number in range(ATTEMPTS):
            yield session.evaluator.attempt(side.candidate, case, FIRST_FRESH_ATTEMPT + number)

    def baseline_passes(case: Case) -> bool:
        if plan.baseline.is_called:
            return all(attempt.passed for attempt in fresh_attempts(train.baseline, case))
        return case.id in train.baseline.results and train.baseline.results[case.id].passed

    def finalist_fails(case: Case) -> bool:
        return not any(attempt.passed or attempt.outage for attempt in fresh_attempts(train.winner, case))

    for case in cases:
        before, after = (side.results.get(case.id) for side in train)
        if after and after.passed:
            continue
        # The side that is likelier to clear the case goes first, so that it usually takes one call.
        checks = (
            [baseline_passes, finalist_fails] if before and not before.passed else [finalist_fails, baseline_passes]
        )
        if all(check(case) for check in checks):
            return case
    return None


def why_breaks_added(plan: Plan, session: Session, added: Sequence[Case], train: Sides) -> Notice | None:
    """Returns why a selector must pass over a candidate that is scored on the `added` cases, if it breaks one.

    A look at it would end in `regressed`. With no budget to ask again, the failure that was seen stands.
    """
    baseline, candidate = train
    passed = [case for case in added if case.id in baseline.results and baseline.results[case.id].passed]
    failed = [case for case in passed if not candidate.results[case.id].passed]
    try:
        broken = _broken_case(plan, session, train, failed)
    except OutOfBudget:
        broken = failed[0]
    return Notice("trial.why_breaks_added", case=broken.id) if broken else None
