"""Whether a run can give a verdict, and what to warn of before it starts.

The warnings are about the cases, about the judges, and about how little the held-out cases can confirm.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from promptvet.cases.fields import DRAFT, Conversation, Simulated, status_of
from promptvet.cases.lock import open_lock, other_locks
from promptvet.config.settings import AgentSettings
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.runs.budget import check_search_budget
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.estimate import price_warnings
from promptvet.runs.preflight.warnings import case_warnings, judge_warnings
from promptvet.stats import smallest_gain, unseen_rate
from promptvet.verdict.looks import LookCounter, PastRuns, alpha_at

# Held-out cases that can confirm no smaller gain than this, over `confirm.min_gain`, get a warning.
LARGE_GAIN = 0.15


def check_can_optimize(plan: Plan) -> None:
    """Raises InputError unless there is a prompt to change, a case to confirm on, and a budget for both."""
    check_can_change(plan.experiment)
    check_can_confirm(plan)
    check_search_budget(plan.experiment)


def check_can_change(experiment: Experiment) -> None:
    """Raises InputError unless the experiment has a live agent and a prompt."""
    if experiment.settings.agent.recorded:
        raise InputError(Notice("warning.recorded", place=experiment.source.place("agent")))
    if not experiment.baseline.prompts:
        raise InputError(Notice("warning.no_prompt", place=experiment.source.place("prompt")))


def check_can_confirm(plan: Plan) -> None:
    """Raises InputError unless some held-out case is unseen and counts for the objective."""
    experiment = plan.experiment
    if any(map(experiment.scoring.objective.counts, plan.testable)):
        return
    problem = Notice("warning.none_held_out", place=experiment.source.place("cases", "holdout"))
    if any(status_of(case) == DRAFT for case in experiment.cases.train):
        problem = Notice("list.sentences", items=[problem, Notice("warning.approve_drafts")])
    raise InputError(problem)


@dataclass(frozen=True)
class NextLook:
    """The look at the held-out cases that a new finalist would get.

    Attributes:
        number: Which look at these cases it is, from 1.
        alpha: The level that it is tested at, which falls with each look.
        cases: How many independent cases count for the objective.
        fresh: How many cases must be added for it to be a first look again.
    """

    number: int
    alpha: float
    cases: int
    fresh: int


def next_look(plan: Plan, past: PastRuns) -> NextLook:
    """Returns the look that a new finalist would get, after those that the locks and the journal record."""
    experiment = plan.experiment
    cases = plan.testable
    with open_lock(experiment.lock_path) as lock:
        counter = LookCounter(cases, experiment.cases.identity, lock, other_locks(experiment.lock_path), past.looks())
        number = counter.next_number
        fresh = counter.fresh_to_restart
    groups = {experiment.cases.observations[case.id] for case in cases if experiment.scoring.objective.counts(case)}
    return NextLook(number, alpha_at(number, experiment.settings.confirm.alpha), len(groups), fresh)


def what_it_can_confirm(plan: Plan, look: NextLook) -> tuple[Notice, bool]:
    """Returns a notice of what a look can confirm, and whether that is so little as to need a warning."""
    confirm = plan.experiment.settings.confirm
    notes = [Notice("vet.look", number=look.number, alpha=look.alpha, cases=look.cases)]
    if plan.claim.needs_gain:
        gain = smallest_gain(look.cases, look.alpha, confirm.min_gain)
        can_confirm = gain is not None
        notes.append(Notice("vet.no_gain") if gain is None else Notice("vet.smallest_gain", gain=gain))
    else:
        # Even identical outputs leave room for this loss on cases that were not seen.
        loss = unseen_rate(look.cases, look.alpha)
        can_confirm = loss < confirm.margin
        notes.append(
            Notice("vet.fits_margin" if can_confirm else "vet.misses_margin", loss=loss, margin=confirm.margin)
        )
        if not can_confirm and 0 < confirm.margin < 1:
            needed = math.floor(math.log(look.alpha) / math.log(1 - confirm.margin)) + 1
            notes.append(Notice("vet.cases_for_margin", cases=needed - look.cases))
    if look.number > 1:
        notes.append(Notice("vet.restore", cases=look.fresh, alpha=confirm.alpha))
    return Notice("vet.outlook", notes=notes), look.number > 1 or not can_confirm


def vet_warnings(plan: Plan, look: NextLook) -> list[Notice]:
    """Returns the warnings before a `vet`, other than `what_it_can_confirm`."""
    experiment = plan.experiment
    # A baseline from a git revision is not the prompt that the user's files hold.
    about_the_prompt = [] if plan.baseline.revision else template_warnings(experiment)
    return [*about_the_prompt, *case_warnings(experiment.cases, look.alpha), *judge_warnings(experiment)]


def search_warnings(plan: Plan, look: NextLook) -> list[Notice]:
    """Returns the warnings before a search, which `validate` gives too."""
    experiment = plan.experiment
    return [
        *template_warnings(experiment),
        *case_warnings(experiment.cases, look.alpha),
        *_power_warnings(plan, look),
        *judge_warnings(experiment),
        *_missing_goals(experiment),
        *_examples_inside_text(experiment),
        *price_warnings(experiment),
    ]


def _power_warnings(plan: Plan, look: NextLook) -> Iterator[Notice]:
    """Yields a warning if the held-out cases have been looked at before, or are too few to confirm much."""
    if look.number > 1:
        yield Notice("warning.looks", looks=look.number - 1, alpha=look.alpha)
    gain = smallest_gain(look.cases, look.alpha, plan.claim.bar)
    if gain is None:
        yield Notice("warning.too_few", cases=look.cases)
    elif not plan.claim.needs_gain and gain > 0:
        yield Notice("warning.too_few_for_margin", cases=look.cases)
    elif gain > LARGE_GAIN + plan.experiment.settings.confirm.min_gain:
        yield Notice("warning.only_large_gain", cases=look.cases, gain=gain)


def _missing_goals(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning if there is a simulated user, and some cases give it no goal."""
    field = experiment.settings.goal_field
    ids = [case.id for case in experiment.cases.all if not isinstance(case, (Simulated, Conversation))]
    if field and ids:
        yield Notice("simulation.no_goal", count=len(ids), field=field, place=experiment.cases.locations[ids[0]])


def _examples_inside_text(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning if the search's examples would go inside a text prompt, and not be chat turns."""
    settings = experiment.settings
    is_text = any(isinstance(content, str) for content in experiment.baseline.prompts.values())
    if is_text and settings.agent == AgentSettings() and settings.search.examples:
        yield Notice("warning.text_prompt")
