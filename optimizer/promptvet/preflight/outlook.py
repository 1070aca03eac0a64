"""Whether `optimize` can run, what it can cost, and what its held-out cases can show."""

from collections.abc import Iterator
from dataclasses import asdict

from promptvet.cases.lock import open_lock
from promptvet.cases.own_fields import DRAFT, status_of
from promptvet.errors import InputError
from promptvet.experiment.agent import AgentSettings
from promptvet.preflight.case_warnings import case_warnings
from promptvet.preflight.cost import cost_of, cost_warnings
from promptvet.preflight.judge_warnings import self_judging, uncalibrated
from promptvet.preflight.prompt_checks import template_warnings
from promptvet.preflight.wear import next_look
from promptvet.results import Validation
from promptvet.runtime.budget import check_budget
from promptvet.runtime.setup import Setup
from promptvet.search.strategies import strategy_for
from promptvet.stats.bounds import smallest_gain, unseen_rate
from promptvet.verdict.decision import bar_to_clear

LARGE_GAIN = 0.15


def check_can_optimize(setup: Setup) -> None:
    check_can_change(setup)
    check_can_confirm(setup)
    check_budget(setup, strategy_for(setup.settings.search))


def check_can_change(setup: Setup) -> None:
    if setup.settings.agent.recorded:
        raise InputError(f"{setup.source.place('agent')}: recorded replies cannot change. Use `eval`, or a live agent.")
    if not setup.baseline.prompts:
        raise InputError(f"{setup.source.place('prompt')}: is required to optimise. Name your agent's prompt file.")


def check_can_confirm(setup: Setup) -> None:
    if not any(map(setup.scoring.objective.counts, setup.testable)):
        drafts = " Drafts serve train only: approve some that no run has used, with `promptvet review`."
        raise InputError(
            f"{setup.source.place('cases', 'holdout')}: no held-out case is left to confirm a gain on. "
            "Hold out cases that count for the objective and do not repeat a train case."
            + drafts
            * any(status_of(case) == DRAFT for case in setup.cases.train)
        )


def outlook_for(setup: Setup) -> Validation:
    settings, split = setup.settings, setup.cases
    with open_lock(setup.lock_path) as lock:
        doubts = [*self_judging(settings, setup.scoring), *uncalibrated(settings, setup.scoring, split.train, lock)]
    look = next_look(setup)
    alpha, groups = look.alpha, look.cases
    bar = bar_to_clear(settings.confirm, setup.claim)
    smallest = smallest_gain(groups, alpha, bar)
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
        smallest_gain=smallest,
        veto_rate_bound=unseen_rate(len(set(split.observations.values())), alpha) if setup.scoring.vetoes else None,
        warnings=[
            *template_warnings(setup),
            *case_warnings(setup.cases, alpha),
            *_held_out_warnings(setup, groups, smallest, look.number, alpha),
            *doubts,
            *_other_warnings(setup),
            *cost_warnings(setup),
        ],
    )


def _held_out_warnings(setup: Setup, groups: int, smallest: float | None, look: int, alpha: float) -> Iterator[str]:
    if look > 1:
        yield f"These held-out cases have had {look - 1} looks. A new finalist is tested at alpha {alpha:.3g}."
    few = f"{groups} independent held-out cases"
    if smallest is None:
        yield f"{few} are too few to confirm any gain. Add cases."
    elif setup.claim != "better" and smallest > 0:
        yield f"{few} are too few to confirm even identical outputs within the margin. Add cases, or widen it."
    elif smallest > LARGE_GAIN + setup.settings.confirm.min_gain:
        yield f"{few} can only confirm a gain above {smallest:.2f}, even with no noise. Add cases."


def _other_warnings(setup: Setup) -> Iterator[str]:
    settings = setup.settings
    is_text = any(isinstance(each, str) for each in setup.baseline.prompts.values())
    if is_text and settings.agent == AgentSettings() and settings.search.examples:
        yield (
            "The prompt is text, so examples go inside it. Small models follow them far better as chat turns: "
            "convert it to a .yaml list of {role, content} messages."
        )
