"""What the train cases can refute, before the finalist meets a held-out case.

The finalist is the candidate that was picked on train, so train can never prove it right. It can prove it wrong:

- `check_agent_follows` refuses a verdict on a change that the user's own agent never ran.
- `losses_on_train` finds a significant loss, and a case from `cases add` that the finalist breaks.

A few replies are asked for again, since one reply of a noisy model proves nothing.
"""

from collections.abc import Iterator
from dataclasses import replace

from promptvet.cases.lock import read_lock
from promptvet.config.prompts import Candidate, Content
from promptvet.errors import InputError
from promptvet.evaluation.comparison import Paired, compare
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import Gain
from promptvet.runs.experiment import Plan
from promptvet.runs.session import Session
from promptvet.verdict.looks import Sides
from promptvet_metrics import Case
from promptvet_metrics.tool_calls import calls_in

# A difference on one case is taken as real once it has held in this many attempts of each side.
ATTEMPTS = 3
# Attempts are numbered from here to be fresh, as `run.repeat` never goes so high.
FIRST_FRESH_ATTEMPT = 1_000_000
# A change in score that is significant at this level shows that the agent ran the change, with no further call.
EFFECT_ALPHA = 0.01


def check_agent_follows(plan: Plan, session: Session, train: Sides) -> None:
    """Raises InputError if the user's own agent ignores a prompt part or the model that the finalist changes."""
    experiment = plan.experiment
    if not experiment.settings.agent.is_own or not train.winner.answered:
        return
    place = experiment.source.place("agent")
    finalist = train.winner.candidate
    saved = plan.baseline.origin
    baseline_model = saved.model if saved else experiment.model_name(plan.baseline.candidate)
    changes_model = experiment.model_name(finalist) != baseline_model
    if changes_model and finalist.model and not any(usage.model for usage in train.winner.usages):
        raise InputError(Notice("verdict.model_not_reported", place=place, model=finalist.model))

    before = experiment.baseline
    changed = [part for part, content in finalist.prompts.items() if content != before.prompts.get(part)]
    paired = compare(*train, experiment.scoring.objective)
    differs_only_in_prompt = plan.baseline.is_called and replace(finalist, prompts=before.prompts) == before
    if len(changed) == 1 and differs_only_in_prompt and _has_clear_effect(plan, paired):
        return
    cases = _likeliest_first(plan, paired)
    for part in changed:
        # If the change only deletes a rule, a blank part answers as the finalist does, but the old part does not.
        stand_ins = [_blank(finalist.prompts[part]), before.prompts[part]]
        others = [replace(finalist, prompts=finalist.prompts | {part: content}) for content in stand_ins]
        if not any(_answers_differ(session, finalist, other, case) for case in cases for other in others):
            raise InputError(Notice("verdict.part_ignored", place=place, part=part))


def _has_clear_effect(plan: Plan, paired: Paired) -> bool:
    gain = _bounded_gain(plan, paired, EFFECT_ALPHA)
    return gain is not None and (gain.low > 0 or gain.high < 0)


def _bounded_gain(plan: Plan, paired: Paired, alpha: float) -> Gain | None:
    if not paired.counted.pairs:
        return None
    cases = plan.experiment.cases
    observation_of = cases.identity.observations(cases.train)
    return paired.bounded_gain(lambda result: observation_of.get(result.case.id, result.group), alpha)


def _blank(content: Content) -> Content:
    return "" if isinstance(content, str) else [message | {"content": ""} for message in content]


def _likeliest_first(plan: Plan, paired: Paired) -> list[Case]:
    """Returns the train cases that the finalist answered, starting with those on which its score changed."""
    answered = {pair.id for pair in paired.pairs if not pair.after.error}
    changed = {*paired.fixed, *paired.broken}
    cases = [case for case in plan.experiment.cases.train if case.id in answered]
    return sorted(cases, key=lambda case: case.id not in changed)


def _answers_differ(session: Session, first: Candidate, second: Candidate, case: Case) -> bool:
    """Returns whether two candidates share no answer to a case in `ATTEMPTS` attempts. It stops at the first match."""
    first_answers, second_answers = set(), set()
    for number in range(ATTEMPTS):
        first_answers.add(_answer(session.evaluator.attempt(first, case, number)))
        second_answers.add(_answer(session.evaluator.attempt(second, case, number)))
        if first_answers & second_answers:
            return False
    return True


def _answer(attempt: Attempt) -> str:
    """Returns what an agent said and did. Its `data` can hold a time or a trace id, so only its scores stand for it."""
    calls = [(call.name, call.args) for call in calls_in(attempt.messages)]
    rule_scores = [metric.score for metric in attempt.metrics.values() if not metric.judges]
    return repr([attempt.output, [turn.output for turn in attempt.turns], calls, rule_scores, bool(attempt.error)])


def losses_on_train(plan: Plan, session: Session, train: Sides) -> list[Notice]:
    """Returns how the train cases refute the plan's claim, if they do."""
    experiment = plan.experiment
    paired = compare(*train, experiment.scoring.objective)
    losses = []
    if paired.gain < -plan.claim.margin:
        gain = _bounded_gain(plan, paired, experiment.settings.confirm.alpha)
        if gain and gain.high < -plan.claim.margin:
            losses.append(Notice("verdict.worse_on_train", cases=len(paired.pairs), loss=-gain.high))
    if broken := next(_broken_added_cases(plan, session, train), None):
        losses.append(Notice("verdict.breaks_added", case=broken.id, attempts=ATTEMPTS))
    return losses


def _broken_added_cases(plan: Plan, session: Session, train: Sides) -> Iterator[Case]:
    """Yields the cases from `cases add` that pass every fresh attempt of the baseline, and none of the finalist."""

    def fresh_attempts(side: Evaluation, case: Case) -> Iterator[Attempt]:
        for number in range(ATTEMPTS):
            yield session.evaluator.attempt(side.candidate, case, FIRST_FRESH_ATTEMPT + number)

    added = read_lock(plan.experiment.lock_path).added
    for case in plan.experiment.cases.train:
        before, after = (side.results.get(case.id) for side in train)
        if case.id not in added or not _may_be_broken(before, after):
            continue
        if any(attempt.passed or attempt.outage for attempt in fresh_attempts(train.winner, case)):
            continue
        # A baseline of saved scores cannot be asked again, so its saved pass stands.
        if not plan.baseline.is_called or all(attempt.passed for attempt in fresh_attempts(train.baseline, case)):
            yield case


def _may_be_broken(before: CaseResult | None, after: CaseResult | None) -> bool:
    return before is not None and after is not None and before.passes > 0 and not after.passed
