"""Whether `optimize` can run, what it can cost, and what its held-out cases can show."""

from collections.abc import Iterator
from dataclasses import asdict

from promptvet.cases.own_fields import DRAFT, status_of
from promptvet.errors import InputError
from promptvet.experiment.agent import AgentSettings
from promptvet.preflight.case_warnings import case_warnings
from promptvet.preflight.cost import cost_of, cost_warnings
from promptvet.preflight.judge_warnings import judge_warnings
from promptvet.preflight.prompt_checks import template_warnings
from promptvet.preflight.simulation_checks import goal_warnings
from promptvet.preflight.wear import NextLook, next_look
from promptvet.results import Validation
from promptvet.results.reasons import Reason, reason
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
    split, look = setup.cases, next_look(setup)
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
        smallest_gain=_smallest_gain(setup, look),
        veto_rate_bound=unseen_rate(len(set(split.observations.values())), alpha) if setup.scoring.vetoes else None,
        warnings=[str(each) for each in search_warnings(setup, look)],
    )


def search_warnings(setup: Setup, look: NextLook) -> list[Reason]:
    return [
        *template_warnings(setup),
        *case_warnings(setup.cases, look.alpha),
        *_held_out_warnings(setup, look),
        *judge_warnings(setup),
        *goal_warnings(setup),
        *_other_warnings(setup),
        *cost_warnings(setup),
    ]


def _smallest_gain(setup: Setup, look: NextLook) -> float | None:
    return smallest_gain(look.cases, look.alpha, bar_to_clear(setup.settings.confirm, setup.claim))


def _held_out_warnings(setup: Setup, look: NextLook) -> Iterator[Reason]:
    groups, smallest = look.cases, _smallest_gain(setup, look)
    if look.number > 1:
        yield reason("warning.looks", looks=look.number - 1, alpha=look.alpha)
    if smallest is None:
        yield reason("warning.too_few", cases=groups)
    elif setup.claim != "better" and smallest > 0:
        yield reason("warning.too_few_for_margin", cases=groups)
    elif smallest > LARGE_GAIN + setup.settings.confirm.min_gain:
        yield reason("warning.only_large_gain", cases=groups, gain=smallest)


def _other_warnings(setup: Setup) -> Iterator[Reason]:
    settings = setup.settings
    is_text = any(isinstance(each, str) for each in setup.baseline.prompts.values())
    if is_text and settings.agent == AgentSettings() and settings.search.examples:
        yield (reason("warning.text_prompt"))
