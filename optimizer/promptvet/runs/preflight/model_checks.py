"""Checks that the experiment's models, judges and MLflow store can be reached, and that its gate can fail."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from promptvet.cases.fields import slice_value
from promptvet.config.loading import Source
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.scoring import Scoring
from promptvet.models.command import command_obstacles
from promptvet.models.prices import pricing_of
from promptvet.models.routing import embedder_obstacles, obstacles
from promptvet.notices import Notice, Warn
from promptvet.runs.preflight.case_checks import unscorable_conversations
from promptvet.runs.tracking.launcher import experiment_problem, prompt_problem
from promptvet.search.strategies import obstacle
from promptvet_metrics import Case
from promptvet_metrics.tool_metrics import Cost, ToolSchema

Named = tuple[tuple[str | int, ...], str, dict[str, Any] | None]
"""A model's key and name, with the parameters that promptvet sends it; None if only the agent calls it."""


def _named_models(source: Source, searching: bool) -> Iterator[Named]:
    settings = source.settings
    searched = dict.fromkeys(settings.search.params if searching else ())
    params = None if settings.agent.is_own else searched | settings.params
    if params is not None and settings.agent.tools:
        params["tools"] = []
    if settings.model:
        yield ("model",), settings.model, params
    if user := settings.user_model:
        is_named = settings.simulated_user and settings.simulated_user.model
        yield ("simulated_user", "model") if is_named else ("model",), user, settings.endpoint(user).params
    if searching:
        for index, alias in enumerate(settings.search.models):
            yield ("search", "models", index), alias, params
        if settings.prompt and not settings.agent.recorded and (proposer := settings.proposer_model):
            yield (("proposer" if settings.proposer else "model",), proposer, settings.endpoint(proposer).params)


def check_models(source: Source, searching: bool) -> None:
    problems = _out_of_reach(source, _named_models(source, searching))
    if source.settings.budget.usd and not source.settings.model:
        problems.append(f"{source.place('budget', 'usd')}: needs a `model` with a price. Add one, or cap calls.")
    if source.settings.run.executor == "ray" and not find_spec("ray"):
        fix = "In promptvet's folder, run: pip install '.[ray]'"
        problems.append(f"{source.place('run', 'executor')}: needs the `ray` extra. {fix}")
    settings = source.settings
    if searching and settings.prompt and (why := obstacle(settings.search, settings.proposer_model, settings.prompt)):
        problems.append(f"{source.place('search', 'strategy')}: {why}")
    problems.raise_any()


def check_generator(source: Source) -> None:
    settings = source.settings
    if not (alias := settings.generator_model):
        raise InputError(f"{source.place('generator')}: is required to draft cases. Name a model.")
    key = "generator" if settings.generator else "proposer" if settings.proposer == alias else "model"
    _out_of_reach(source, [((key,), alias, settings.endpoint(alias).params)]).raise_any()


def check_metrics(source: Source, scoring: Scoring) -> None:
    """Every judge can be reached, and every metric has what it needs from the experiment."""
    settings, problems = source.settings, Problems()
    panels = {(name, bool(each.judge), tuple(each.panel(settings.judge_models))): None for name, each in scoring.judged}
    for name, is_own, panel in panels:
        keys = ("metrics", name, "judge") if is_own else ("judge" if settings.judge else "model",)
        problems += _out_of_reach(source, [(keys, each, settings.endpoint(each).params) for each in panel])
        problems += [] if panel else [f"{source.place('metrics', name)}: needs a judge. Name a model in `judge`."]
    problems += unscorable_conversations(source, scoring)
    if scoring.embedder:
        problems += _out_of_reach(source, [(("embedder",), scoring.embedder, {})], embeds=True)
    prices = [pricing_of(settings.endpoint(each)) for each in settings.searched_models]
    for name, metric in scoring.all_metrics():
        place = source.place("metrics", name)
        if isinstance(metric, Cost) and (not prices or None in prices):
            problems.append(f"{place}: needs the price of each model under test. Add `price` under `models`.")
        if isinstance(metric, ToolSchema) and metric.value is None and not settings.agent.tools:
            problems.append(f"{place}: no tools are declared. List them in its `value`, or in `agent.tools`.")
        if metric.part and metric.part not in settings.prompt:
            problems.append(
                f'{place}: there is no part "{metric.part}". {suggest(metric.part, settings.prompt, "parts")}'
            )
    problems.raise_any()


def check_gate(source: Source, scoring: Scoring, cases: Sequence[Case]) -> None:
    """A minimum for something that does not exist would never fail."""
    gate, slices, problems = source.settings.gate, source.settings.cases.slices, Problems()
    for name in gate.min_metrics.keys() - scoring.names.keys():
        advice = suggest(name, scoring.names, "metrics")
        problems.append(f"{source.place('gate', 'min_metrics', name)}: there is no such metric. {advice}")
    for field, wanted in gate.min_slices.items():
        place, values = source.place("gate", "min_slices", field), {slice_value(case, field) for case in cases}
        if field not in slices:
            problems.append(f"{place}: is no slice. Add it to `cases.slices`.")
        elif isinstance(wanted, dict) and (unknown := sorted(wanted.keys() - values)):
            problems.append(f'{place}: no case has "{unknown[0]}". {suggest(unknown[0], sorted(values), "values")}')
    problems.raise_any()


def _out_of_reach(source: Source, named: Iterable[Named], embeds: bool = False) -> Problems:
    settings, problems = source.settings, Problems()
    for keys, alias, params in named:
        model = settings.endpoint(alias)
        place = source.place("models", alias) if alias in settings.models else source.place(*keys)
        if model.command and params is not None and not embeds:
            problems += [f"{place}: {each}" for each in command_obstacles(model, params, source.folder)]
        elif params is not None and "/" not in model.name and not model.base_url and not model.command:
            aliases = suggest(alias, settings.models, "aliases") if settings.models.keys() - {alias} else ""
            example = "openai/text-embedding-3-small" if embeds else "openai/gpt-4o-mini"
            fix = f"Write provider/model, such as {example}, or give it a `base_url` under `models`."
            own = (
                "If only your agent calls it, set `proposer` and `judge`."
                if settings.agent.is_own and not embeds
                else ""
            )
            problems.append(" ".join(filter(None, [f'{place}: cannot reach "{model.name}".', aliases, fix, own])))
        elif params is not None:
            problems += [
                f"{place}: {each}" for each in (embedder_obstacles(model) if embeds else obstacles(model, params))
            ]
        if settings.budget.usd and not pricing_of(model):
            problems.append(f"{place}: has no price, so `budget.usd` cannot be kept. Add `price` under `models`.")
    return problems


def check_tracking(source: Source, searching: bool, warn: Warn) -> None:
    """Only `export` needs the prompt's name, so a search goes on without one."""
    tracking = source.settings.tracking
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    problems = {
        "experiment": experiment_problem(uri, tracking.experiment or source.name),
        "prompt": tracking.prompt and prompt_problem(uri, tracking.prompt),
    }
    if found := [f"{source.place('tracking', key)}: {problem}" for key, problem in problems.items() if problem]:
        raise InputError(*found)
    if searching and (problem := prompt_problem(uri, tracking.prompt)):
        warn(Notice("warning.cannot_register", place=source.place("tracking", "prompt"), problem=problem))
