"""The proposer of other settings, which uses Optuna's TPE sampler.

It varies the model and its parameters, among the values that the experiment lists:

    search:
      models: [small, large]
      params: {temperature: [0, 0.7]}
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from promptvet.config.settings import Range, overridden
from promptvet.notices import Notice
from promptvet.search.proposers import ProposalContext
from promptvet.search.recipe import Proposal, Recipe, Trial, combined_change
from promptvet.search.task import Task

if TYPE_CHECKING:
    import optuna

# Sampling stops after this many duplicates. In a small space most draws are duplicates, and each takes milliseconds
# during which no model call is running.
MAX_REPEATED_DRAWS = 10

Setting = tuple[str, str]
"""One dimension of the search space, such as ("model", "") or ("params", "temperature")."""
Choices = list[Any] | Range
"""The values that a setting can take."""

MODEL: Setting = ("model", "")


def propose(context: ProposalContext, count: int) -> list[Proposal]:
    """Returns up to `count` children of the parent that have not been tried, each with other settings."""
    if not count:
        return []
    space = _search_space(context)
    if not space:
        return []
    tried = {trial.recipe.candidate.id for trial in context.trials}
    proposals: list[Proposal] = []
    for suggestion in _suggestions(context, space):
        recipe = context.parent.recipe
        changes = []
        for setting, value in suggestion.items():
            is_models_own = setting[1] in context.task.model_params.get(recipe.model, {})
            if not is_models_own and value != _value_in(recipe, setting):
                recipe = _with_value(context.task, recipe, setting, value)
                changes.append(_change(setting, value))
        if recipe.candidate.id not in tried:
            tried.add(recipe.candidate.id)
            proposals.append(Proposal(recipe, combined_change(changes)))
        if len(proposals) == count:
            break
    return proposals


def _search_space(context: ProposalContext) -> dict[Setting, Choices]:
    """Returns the settings that can take more than one value. A list of choices starts with the parent's."""
    parent = context.parent.recipe
    settings = context.task.settings
    space: dict[Setting, Choices] = {MODEL: _distinct([parent.model, *settings.models])}
    for name, choices in settings.params.items():
        space["params", name] = (
            choices if isinstance(choices, Range) else _distinct([parent.params.get(name), *choices])
        )
    return {setting: choices for setting, choices in space.items() if isinstance(choices, Range) or len(choices) > 1}


def _suggestions(context: ProposalContext, space: dict[Setting, Choices]) -> Iterator[dict[Setting, Any]]:
    """Yields values for some or all settings: first untried models, then TPE's draws, then each listed choice alone."""
    # Each model that has had no trial goes first, since TPE may never get to it.
    for model in context.task.settings.models:
        if all(trial.recipe.model != model for trial in context.trials):
            yield {MODEL: model}

    study = _study(context, space)
    distributions = {str(setting): _distribution(choices) for setting, choices in space.items()}
    draws: list[dict[Setting, Any]] = []
    while len(draws) - len(_distinct(draws)) < MAX_REPEATED_DRAWS:
        drawn = study.ask(distributions).params
        draws.append({setting: _decode(drawn[str(setting)], choices) for setting, choices in space.items()})
        yield draws[-1]

    # Once the draws keep repeating, each single choice is offered, in case they missed it.
    for setting, choices in space.items():
        if not isinstance(choices, Range):
            for choice in choices:
                yield {setting: choice}


def _study(context: ProposalContext, space: dict[Setting, Choices]) -> "optuna.Study":
    """Returns an Optuna study that holds every trial so far. It is rebuilt each time, as its choices cannot grow."""
    # Imported late: most commands load this file, and few searches vary a setting.
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=context.random.getrandbits(32), n_startup_trials=4)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for trial in context.trials:
            if trial.scored_ids:
                _tell(study, trial, context, space)
    return study


def _tell(study: "optuna.Study", trial: Trial, context: ProposalContext, space: dict[Setting, Choices]) -> None:
    """Adds a trial's result to the study, with the trial's settings that lie in the search space.

    Enqueueing the values makes the next `ask` return them, so that Optuna records them as if it had sampled them.
    """
    values = {}
    distributions = {}
    for setting, choices in space.items():
        value = _encode(_value_in(trial.recipe, setting), choices)
        if value is not None:
            values[str(setting)] = value
            distributions[str(setting)] = _distribution(choices)
    if not values:
        return
    rank = context.ranking.rank(trial, context.parent, trial.scored_ids)
    study.enqueue_trial(values)
    optuna_trial = study.ask(distributions)
    optuna_trial.set_constraint("vetoes", rank.excess_violations)
    study.tell(optuna_trial, -rank.shortfall)


def _distribution(choices: Choices) -> "optuna.distributions.BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if not isinstance(choices, Range):
        return CategoricalDistribution(range(len(choices)))
    # A range such as 0 to 1 or 0 to 2 is written in whole numbers, and still means the fractions between them.
    if isinstance(choices.low, int) and isinstance(choices.high, int) and choices.high > 2:
        return IntDistribution(choices.low, choices.high)
    return FloatDistribution(choices.low, choices.high)


def _encode(value: Any, choices: Choices) -> Any:
    """Returns a value as Optuna holds it: a number in a range, or an index in a list. None if it is not a choice."""
    if isinstance(choices, Range):
        return value if isinstance(value, (int, float)) and choices.low <= value <= choices.high else None
    return choices.index(value) if value in choices else None


def _decode(drawn: Any, choices: Choices) -> Any:
    return round(drawn, 3) if isinstance(choices, Range) else choices[drawn]


def _distinct(values: list[Any]) -> list[Any]:
    """Returns each value once, in order. They need not be hashable."""
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _value_in(recipe: Recipe, setting: Setting) -> Any:
    kind, name = setting
    return recipe.model if kind == "model" else recipe.params.get(name)


def _with_value(task: Task, recipe: Recipe, setting: Setting, value: Any) -> Recipe:
    kind, name = setting
    if kind == "model":
        # The old model's own parameters give way to the shared ones, and the new model's go over those.
        shared = {key: task.baseline.params.get(key) for key in task.model_params.get(recipe.model, {})}
        return replace(recipe, model=value, params=overridden(recipe.params, shared | task.model_params.get(value, {})))
    params = recipe.params | {name: value}
    if value is None:
        del params[name]
    return replace(recipe, params=params)


def _change(setting: Setting, value: Any) -> str:
    """Returns the description of a proposal that gives a setting this value."""
    kind, name = setting
    if value is None:
        return Notice("trial.change_setting_unset", name=name or kind)
    if setting == MODEL:
        return Notice("trial.change_model", name=value)
    return Notice("trial.change_param", name=name, value=str(value))
