"""Whether a run can give a verdict, and what its look at the held-out cases can confirm."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from promptvet.cases.fields import DRAFT, status_of
from promptvet.cases.lock import open_lock, other_locks
from promptvet.config.settings import AgentSettings
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.results import Validation
from promptvet.runs.budget import check_budget
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.case_checks import goal_warnings, template_warnings
from promptvet.runs.preflight.estimate import cost_of, cost_warnings
from promptvet.runs.preflight.warnings import case_warnings, judge_warnings
from promptvet.search.strategies import strategy_for
from promptvet.stats import smallest_gain, unseen_rate
from promptvet.verdict.looks import LookCounter, PastRuns, alpha_at


@dataclass(frozen=True)
class NextLook:
    """A new finalist's. `cases` are the independent ones that count. With so many `fresh` ones, it is the first."""

    number: int
    alpha: float
    cases: int
    fresh: int


def next_look(plan: Plan, past: PastRuns) -> NextLook:
    setup = plan.experiment
    split, cases = setup.cases, plan.testable
    with open_lock(setup.lock_path) as lock:
        counter = LookCounter(cases, split.identity, lock, other_locks(setup.lock_path), past.looks())
        number, fresh = counter.next_number, counter.fresh_to_restart
    independent = len({split.observations[case.id] for case in cases if setup.scoring.objective.counts(case)})
    return NextLook(number, alpha_at(number, setup.settings.confirm.alpha), independent, fresh)


def what_it_can_confirm(plan: Plan, look: NextLook) -> tuple[Notice, bool]:
    """And whether that is cause for a warning."""
    settings = plan.experiment.settings.confirm
    notes, is_weak = [Notice("vet.look", number=look.number, alpha=look.alpha, cases=look.cases)], look.number > 1
    if plan.claim.needs_gain:
        gain = smallest_gain(look.cases, look.alpha, settings.min_gain)
        notes.append(Notice("vet.no_gain") if gain is None else Notice("vet.smallest_gain", gain=gain))
        is_weak |= gain is None
    elif (loss := unseen_rate(look.cases, look.alpha)) < settings.margin:
        notes.append(Notice("vet.fits_margin", loss=loss, margin=settings.margin))
    else:
        notes.append(Notice("vet.misses_margin", loss=loss, margin=settings.margin))
        if 0 < settings.margin < 1:
            needed = math.floor(math.log(look.alpha) / math.log(1 - settings.margin)) + 1
            notes.append(Notice("vet.cases_for_margin", cases=needed - look.cases))
        is_weak = True
    if look.number > 1:
        notes.append(Notice("vet.restore", cases=look.fresh, alpha=settings.alpha))
    return Notice("vet.outlook", notes=notes), is_weak


LARGE_GAIN = 0.15


def check_can_optimize(plan: Plan) -> None:
    setup = plan.experiment
    check_can_change(setup)
    check_can_confirm(plan)
    check_budget(setup, strategy_for(setup.settings.search))


def check_can_change(setup: Experiment) -> None:
    if setup.settings.agent.recorded:
        raise InputError(f"{setup.source.place('agent')}: recorded replies cannot change. Use `eval`, or a live agent.")
    if not setup.baseline.prompts:
        raise InputError(f"{setup.source.place('prompt')}: is required to optimise. Name your agent's prompt file.")


def check_can_confirm(plan: Plan) -> None:
    setup = plan.experiment
    if not any(map(setup.scoring.objective.counts, plan.testable)):
        drafts = " Drafts serve train only: approve some that no run has used, with `promptvet review`."
        raise InputError(
            f"{setup.source.place('cases', 'holdout')}: no held-out case is left to confirm a gain on. "
            "Hold out cases that count for the objective and do not repeat a train case."
            + drafts
            * any(status_of(case) == DRAFT for case in setup.cases.train)
        )


def outlook_for(plan: Plan) -> Validation:
    setup, split = plan.experiment, plan.experiment.cases
    with past_runs() as past:
        look = next_look(plan, past)
    alpha = look.alpha
    return Validation(
        name=setup.source.name,
        cases=len(split.train) + len(split.holdout),
        train=len(split.train),
        holdout=len(split.holdout),
        lock=str(setup.lock_path),
        metrics=list(setup.scoring.names),
        vetoes=list(setup.scoring.vetoes),
        **asdict(cost_of(setup)),
        alpha=alpha,
        smallest_gain=_smallest_gain(plan, look),
        veto_rate_bound=unseen_rate(len(set(split.observations.values())), alpha) if setup.scoring.vetoes else None,
        warnings=list(search_warnings(plan, look)),
    )


def vet_warnings(plan: Plan, look: NextLook) -> list[Notice]:
    setup = plan.experiment
    # A baseline from a git revision is not the prompt that the user's files hold.
    of_the_template = [] if plan.baseline.revision else template_warnings(setup)
    return [*of_the_template, *case_warnings(setup.cases, look.alpha), *judge_warnings(setup)]


def search_warnings(plan: Plan, look: NextLook) -> list[Notice]:
    setup = plan.experiment
    return [
        *template_warnings(setup),
        *case_warnings(setup.cases, look.alpha),
        *_held_out_warnings(plan, look),
        *judge_warnings(setup),
        *goal_warnings(setup),
        *_other_warnings(setup),
        *cost_warnings(setup),
    ]


def _smallest_gain(plan: Plan, look: NextLook) -> float | None:
    return smallest_gain(look.cases, look.alpha, plan.claim.bar)


def _held_out_warnings(plan: Plan, look: NextLook) -> Iterator[Notice]:
    groups, smallest = look.cases, _smallest_gain(plan, look)
    if look.number > 1:
        yield Notice("warning.looks", looks=look.number - 1, alpha=look.alpha)
    if smallest is None:
        yield Notice("warning.too_few", cases=groups)
    elif not plan.claim.needs_gain and smallest > 0:
        yield Notice("warning.too_few_for_margin", cases=groups)
    elif smallest > LARGE_GAIN + plan.experiment.settings.confirm.min_gain:
        yield Notice("warning.only_large_gain", cases=groups, gain=smallest)


def _other_warnings(setup: Experiment) -> Iterator[Notice]:
    settings = setup.settings
    is_text = any(isinstance(each, str) for each in setup.baseline.prompts.values())
    if is_text and settings.agent == AgentSettings() and settings.search.examples:
        yield (Notice("warning.text_prompt"))
