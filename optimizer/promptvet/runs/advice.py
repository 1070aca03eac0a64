"""Measures the agent's noise on train, and advises whether more attempts or more cases would settle a verdict.

A result has one set of figures, from `verdict/power.py`: those of its look or, with `--train-only`, those of the next.
So the warning before a look has none.
"""

import math
import shlex
from contextlib import suppress
from dataclasses import replace
from random import Random

from promptvet.config.loading import command_for
from promptvet.config.objects import is_in_python
from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import Pair, Paired, compare
from promptvet.notices import Notice, kind_of
from promptvet.runs.budget import SAFETY, calls_per_case, confirmation_scorings
from promptvet.runs.changes import model_cost
from promptvet.runs.experiment import Plan
from promptvet.runs.preflight.warnings import PlannedLook
from promptvet.runs.session import Session
from promptvet.stats import standard_error
from promptvet.verdict.looks import Sides
from promptvet.verdict.power import Power, measured_noise

# An agent is steady if both sides score the same again on this many of the cases that changed.
STEADY_CASES = 5
NOISE_CASES = 16


def power_from_train(plan: Plan, session: Session, train: Sides, look: PlannedLook) -> Power | None:
    """Returns what the coming look needs, if the held-out cases go as train did.

    It is None with no cases to go by, and against saved scores, which can be neither repeated nor extended.
    """
    experiment, settings = plan.experiment, plan.experiment.settings
    paired = compare(*train, experiment.scoring.objective)
    if not paired.counted.pairs or not look.cases or not plan.baseline.is_called:
        return None
    power = Power(
        gain=paired.gain,
        bar=plan.claim.bar,
        draws=paired.draws(lambda result: result.group),
        cases=len(plan.testable),
        observations=look.cases,
        alpha=look.alpha,
        repeat=settings.confirm_repeat,
        seen_repeat=settings.run.repeat,
        noise=measured_noise(paired),
    )
    # Noise moves cases both ways, so an agent has little if no case rose or none fell.
    may_be_noisy = min(paired.differences()) < 0 < max(paired.differences())
    # The gain on train may be partly luck, so the held-out set is ample only if it would prove a smaller one too.
    is_ample = replace(power, gain=power.gain - standard_error(paired.differences())).is_enough
    if may_be_noisy and settings.run.repeat == 1 and not is_ample:
        return replace(power, noise=_noise_in_second_attempts(plan, session, train, paired.counted))
    return power


def _noise_in_second_attempts(plan: Plan, session: Session, train: Sides, paired: Paired) -> float | None:
    """Asks both sides a sample of train cases again. Returns None if that could leave too little for the look."""

    def asked_again(pair: Pair) -> Pair:
        results = []
        for side in train:
            result = side.results[pair.id]
            second = session.evaluator.attempt(side.candidate, result.case, 1)
            results.append(replace(result, attempts=(*result.attempts, second)))
        return Pair(*results)

    def noise_on(pairs: list[Pair]) -> float | None:
        return measured_noise(replace(paired, pairs=session.pool.map(asked_again, pairs)))

    experiment, ledger = plan.experiment, session.ledger
    # Time cannot be set aside for the look, as calls and dollars can.
    if ledger.budget.minutes:
        return None
    forecast = calls_per_case(experiment.settings, experiment.scoring, experiment.cases.train)
    calls = math.ceil(confirmation_scorings(experiment, plan.claim.needs_gain) * forecast.to_reserve())
    changed = [pair for pair, difference in zip(paired.pairs, paired.differences(), strict=True) if difference]
    sample = Random(0).sample(paired.pairs, min(NOISE_CASES, len(paired.pairs)))
    noise = None
    ledger.set_aside(calls, usd=SAFETY * calls * _usd_per_call(session))
    with suppress(OutOfBudget):
        noise = noise_on(changed[:STEADY_CASES]) and noise_on(sample)
    ledger.set_aside(calls=0, usd=0)
    return noise


def before_look(plan: Plan, session: Session, power: Power, look: PlannedLook) -> list[Notice]:
    """Returns the advice of `vet --train-only`, on the look that has not been spent yet."""
    if power.is_enough:
        kind = "advice.enough_but_noisy" if power.noise else "advice.enough"
        return [Notice(kind, cases=power.cases, share=power.noise_share)] if power.has_gain else []
    needed = power.fresh_cases()
    if needed > look.fresh:
        # So many new cases make it a first look again.
        needed = max(look.fresh, replace(power, alpha=plan.experiment.settings.confirm.alpha).fresh_cases())
    more_cases = Notice("advice.add_cases", cases=power.cases, needed=needed, sought=power.sought)
    cost = _cost(plan, session, (power.cases + needed) * power.repeat)
    return [more_cases, Notice("advice.look_costs", cost=cost), _on_repeats(plan, session, power)]


def after_look(plan: Plan, session: Session, power: Power) -> list[Notice]:
    """Returns what the fresh cases that an `inconclusive` asks for cost, and whether repeats would do instead."""
    cost = _cost(plan, session, power.fresh_cases() * power.repeat)
    return [Notice("advice.cases_cost", repeat=power.repeat, cost=cost), _on_repeats(plan, session, power)]


def cheaper_instead(plan: Plan, session: Session, sides: Sides, gain: float) -> Notice | None:
    """Returns the advice to `vet` a model as no worse, if it was tested as better and is only cheaper."""
    is_close = gain > -plan.experiment.settings.confirm.margin
    is_cheaper = kind_of(model_cost(*sides) or "") == "vet.costs_less"
    if session.run.kind != "vet" or not (plan.claim.needs_gain and is_close and is_cheaper):
        return None
    options = [word for word in session.run.options if word != "--train-only"]
    return Notice("advice.no_worse", command=command_for("vet", plan.experiment.source.path, options, "no-worse"))


def _on_repeats(plan: Plan, session: Session, power: Power) -> Notice:
    if power.noise is None:
        return Notice("advice.noise_unknown")
    repeat = power.repeat_needed
    if not repeat:
        return Notice("advice.repeats_fall_short", share=power.noise_share)
    run = session.run
    if run.kind == "vet":
        options = run.options[: run.options.index("--repeat")] if "--repeat" in run.options else run.options
        options = [word for word in options if word != "--train-only"]
        command = command_for("vet", plan.experiment.source.path, options, "repeat", repeat)
    elif is_in_python(run.experiment):
        command = f'promptvet.confirm("{run.id}", cases=FILE, repeat={repeat})'
    else:
        command = shlex.join(["promptvet", "confirm", run.id, "--cases", "FILE", "--repeat", str(repeat)])
    cost = _cost(plan, session, power.cases * repeat)
    kind = "advice.repeat" if run.kind == "vet" else "advice.repeat_by_confirm"
    return Notice(kind, share=power.noise_share, repeat=repeat, cost=cost, command=command)


def _cost(plan: Plan, session: Session, attempts: int) -> Notice:
    """Returns the cost of so many attempts by each side."""
    experiment = plan.experiment
    per_case = calls_per_case(experiment.settings, experiment.scoring, experiment.cases.typical).usual
    calls = math.ceil(2 * attempts * per_case / experiment.settings.run.repeat)
    if usd := calls * _usd_per_call(session):
        return Notice("advice.calls_and_usd", calls=calls, usd=max(usd, 0.01))
    return Notice("advice.calls", calls=calls)


def _usd_per_call(session: Session) -> float:
    """Returns the mean price of the run's calls, or 0 unless each has one."""
    used = session.ledger.used
    return 0 if used.unpriced else used.usd / max(1, used.calls)
