"""Optuna's choice of model, parameters, and mix of the pieces that have shown promise."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from promptvet.config.settings import Range
from promptvet.search.proposers.examples import Context
from promptvet.search.recipe import Proposal, Recipe, Trial

PIECES = {"base": "instruction", "rules": "rules", "examples": "examples"}
# A draw takes milliseconds, while no model is being asked. In a small space most draws repeat an earlier one.
MOST_REPEATS = 10

Key = tuple[str, str]
"""What a setting is: ("model", ""), ("params", its name), or (a piece, its prompt part)."""


def propose(context: Context, count: int) -> list[Proposal]:
    if not count or not (space := _space(context)):
        return []
    tried = {trial.recipe.candidate.id for trial in context.trials}
    proposals: list[Proposal] = []
    for settings in _suggestions(context, space):
        recipe = context.parent.recipe
        changed = {key: value for key, value in settings.items() if value != _get(recipe, key)}
        for key, value in changed.items():
            recipe = _set(recipe, key, value)
        if recipe.candidate.id not in tried:
            tried.add(recipe.candidate.id)
            proposals.append(Proposal(recipe, ", ".join(_describe(context, *each) for each in changed.items())))
        if len(proposals) == count:
            break
    return proposals


def _space(context: Context) -> dict[Key, list[Any] | Range]:
    task, parent = context.task, context.parent
    space: dict[Key, list[Any] | Range] = {("model", ""): _distinct([parent.recipe.model, *task.settings.models])}
    for name, choices in task.settings.params.items():
        key = ("params", name)
        space[key] = choices if isinstance(choices, Range) else _distinct([_get(parent.recipe, key), *choices])
    # A trial that beat its parent has something worth mixing in, even if another trial won that round.
    promising = [
        (trial.recipe, context.trials[trial.parent].recipe)
        for trial in context.trials
        if trial.parent is not None and trial.state != "kept" and _gain(context, trial) > 0
    ]
    for key in [(piece, part) for part in parent.recipe.parts for piece in PIECES]:
        found = [_get(child, key) for child, before in promising if _get(child, key) != _get(before, key)]
        if key[0] == "rules":
            found = [tuple(_distinct([*_get(parent.recipe, key), *rules])) for rules in found]
        # Two example sets cannot be combined, and the parent's own has already beaten the others.
        if key[0] != "examples" or not _get(parent.recipe, key):
            space[key] = _distinct([_get(parent.recipe, key), *found])
    return {key: choices for key, choices in space.items() if isinstance(choices, Range) or len(choices) > 1}


def _suggestions(context: Context, space: dict[Key, list[Any] | Range]) -> Iterator[dict[Key, Any]]:
    """First each model that has had no trial, since TPE may never get to it; then Optuna's draws."""
    for model in context.task.settings.models:
        if all(trial.recipe.model != model for trial in context.trials):
            yield {("model", ""): model}
    study = _study(context, space)
    distributions = {str(key): _distribution(choices) for key, choices in space.items()}
    draws: list[dict[Key, Any]] = []
    while len(draws) - len(_distinct(draws)) < MOST_REPEATS:
        drawn = study.ask(distributions).params
        draws.append(
            {
                key: round(drawn[str(key)], 3) if isinstance(choices, Range) else choices[drawn[str(key)]]
                for key, choices in space.items()
            }
        )
        yield draws[-1]
    for key, choices in space.items():
        yield from ({key: each} for each in ([] if isinstance(choices, Range) else choices))


def _study(context: Context, space: dict[Key, list[Any] | Range]) -> optuna.Study:
    """A new study each time, as choices cannot grow. It is told every trial that fits the space."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=context.random.getrandbits(32), n_startup_trials=4)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in context.trials:
            outcomes = trial.evaluation.results
            known = {key: _encode(_get(trial.recipe, key), choices) for key, choices in space.items()}
            known = {key: value for key, value in known.items() if value is not None}
            if outcomes and known:
                study.enqueue_trial({str(key): value for key, value in known.items()})
                told = study.ask({str(key): _distribution(space[key]) for key in known})
                told.set_constraint("vetoes", context.ranking.excess_violations(trial, outcomes))
                study.tell(told, -context.ranking.rank(trial, context.parent, outcomes).shortfall)
    return study


def _gain(context: Context, trial: Trial) -> float:
    assert trial.parent is not None
    return context.ranking.lead(trial, context.trials[trial.parent], trial.evaluation.results).gain


def _distribution(choices: list[Any] | Range) -> BaseDistribution:
    if not isinstance(choices, Range):
        return CategoricalDistribution(range(len(choices)))
    if isinstance(choices.low, int) and isinstance(choices.high, int) and choices.high > 2:
        return IntDistribution(choices.low, choices.high)
    return FloatDistribution(choices.low, choices.high)


def _encode(value: Any, choices: list[Any] | Range) -> Any:
    if isinstance(choices, Range):
        return value if isinstance(value, (int, float)) and choices.low <= value <= choices.high else None
    return choices.index(value) if value in choices else None


def _distinct(values: list[Any]) -> list[Any]:
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _get(recipe: Recipe, key: Key) -> Any:
    kind, name = key
    if kind == "model":
        return recipe.model
    return recipe.params.get(name) if kind == "params" else getattr(recipe.parts[name], kind)


def _set(recipe: Recipe, key: Key, value: Any) -> Recipe:
    kind, name = key
    if kind == "model":
        return replace(recipe, model=value)
    if kind == "params":
        params = recipe.params | {name: value}
        return replace(recipe, params={each: params[each] for each in params if each != name or value is not None})
    return recipe.with_part(name, replace(recipe.parts[name], **{kind: value}))


def _describe(context: Context, key: Key, value: Any) -> str:
    kind, name = key
    if kind not in PIECES:
        return f"{name or kind} {'unset' if value is None else value}"
    return context.describe(name, f"another trial's {PIECES[kind]}")
