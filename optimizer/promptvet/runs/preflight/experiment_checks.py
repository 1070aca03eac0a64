"""Checks an experiment's settings before any model call, and works out how its cases are scored.

The first half of the file checks that the models can be called, that the metrics have what they need, that the gate
(the minimum scores that `eval` demands) names real metrics, and that MLflow will accept the names. No check makes a
call. Each raises InputError with every mistake that it finds, and starts each message with the mistake's place:

    experiment.yaml:12: gate.min_slices.language: is no slice. Add it to `cases.slices`.

The second half, from `build_scoring`, combines the experiment's metrics with those that single cases define, and checks
that every case can be scored. `loading.py` calls both halves. A `Source` is the parsed experiment file.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from promptvet.cases.fields import Conversation, RecordedAttempts, rows_of, slice_value, steps_of
from promptvet.cases.reading import CaseEntry
from promptvet.config.loading import Source
from promptvet.config.parts import belongs_to
from promptvet.config.settings import Range, Settings
from promptvet.config.validation import read_metric, sentence
from promptvet.errors import InputError, Problems, at, suggest
from promptvet.evaluation.objectives import FALSE_POSITIVES, LabelObjective, build_objective
from promptvet.evaluation.scoring import OWN_METRICS, Scoring, own_metrics, own_threshold
from promptvet.models.command import command_obstacles
from promptvet.models.obstacles import embedder_obstacles, ignores, obstacles
from promptvet.models.prices import cap_obstacle, pricing_of
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.tracking.launcher import experiment_problem, prompt_problem
from promptvet.search.strategies import strategy_problem
from promptvet_metrics import Case, Metric
from promptvet_metrics.grading import judged_in
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import MaxRate, Veto
from promptvet_metrics.progress import Corrected, by_name
from promptvet_metrics.records import as_text, from_cell, is_empty
from promptvet_metrics.rubrics import Pairwise
from promptvet_metrics.text import embedding_calls
from promptvet_metrics.tool_metrics import Cost, ToolSchema


def check_models(source: Source, searching: bool, warn: Warn = log_warning) -> None:
    """Checks that the agent's and the simulated user's models can be called, and if `searching`, the search's too.

    A model parameter that would only be dropped or changed is no error, and is reported through `warn`.
    """
    settings = source.settings
    problems = model_problems(source, source.place("model"), searching, warn)
    if settings.run.executor == "ray" and not find_spec("ray"):
        problems.append(Notice("experiment.needs_ray", place=source.place("run", "executor")))
    if searching and not problems and not settings.agent.is_own:
        problems += _ignored_parameters(source)
    if searching and settings.prompt:
        why = strategy_problem(settings.search, settings.proposer_model, settings.prompt)
        if why:
            problems.append(at(source.place("search", "strategy"), why))
    problems.raise_any()


def _ignored_parameters(source: Source) -> Iterator[str]:
    """Yields a problem for each searched parameter that changes the request of no model under test."""
    settings = source.settings
    values = {
        name: [choices.low, choices.high] if isinstance(choices, Range) else choices
        for name, choices in settings.search.params.items()
    }
    # Some models take a temperature only while they do not think.
    efforts = [{}, *({"reasoning_effort": effort} for effort in values.get("reasoning_effort", []))]
    tools = {"tools": [tool.declared() for tool in settings.agent.tools]} if settings.agent.tools else {}
    models = [(settings.endpoint(alias), settings.agent_params(alias) | tools) for alias in settings.searched_models]
    for name, choices in values.items():
        if (
            models
            and any(value != models[0][1].get(name) for value in choices)
            and all(
                ignores(model, [params | effort | {name: value} for value in [params.get(name), *choices]])
                for model, params in models
                for effort in efforts
            )
        ):
            names = ", ".join(model.name for model, _ in models)
            yield Notice("model.ignored", place=source.place("search", "params", name), models=names)


def model_problems(source: Source, model_place: str, searching: bool, warn: Warn) -> Problems:
    """Returns the problems with the models, without raising. `model_place` says where `model` was set, as "--model"."""
    problems = _call_problems(source, _model_uses(source, searching, model_place), warn)
    if source.settings.budget.usd and not source.settings.model:
        problems.append(Notice("experiment.budget_needs_model", place=source.place("budget", "usd")))
    return problems


def check_generator(source: Source, warn: Warn = log_warning) -> None:
    """Checks that there is a model to draft cases, and that it can be called."""
    settings = source.settings
    alias = settings.generator_model
    if not alias:
        raise InputError(Notice("experiment.needs_generator", place=source.place("generator")))
    if settings.generator:
        key = "generator"
    elif settings.proposer == alias:
        key = "proposer"
    else:
        key = "model"
    _call_problems(source, [_ModelUse(source.place(key), alias, settings.endpoint(alias).params)], warn).raise_any()


def check_metrics(source: Source, scoring: Scoring, warn: Warn = log_warning) -> None:
    """Checks that every judge and the embedder can be called, and that each metric has what it needs."""
    settings = source.settings
    problems = _judge_problems(source, scoring, warn)
    if scoring.embedder:
        embedder = _ModelUse(source.place("embedder"), scoring.embedder, {}, is_embedder=True)
        problems += _call_problems(source, [embedder], warn)
    prices = [pricing_of(settings.endpoint(alias)) for alias in settings.searched_models]
    for name, metric in scoring.all_metrics():
        place = source.place("metrics", name)
        if isinstance(metric, Cost) and (not prices or None in prices):
            problems.append(Notice("experiment.needs_prices", place=place))
        if isinstance(metric, ToolSchema) and metric.value is None and not settings.agent.tools:
            problems.append(Notice("experiment.no_tools", place=place))
        if metric.part and not any(belongs_to(metric.part, part) for part in settings.prompt):
            advice = suggest(metric.part, settings.prompt, "parts")
            problems.append(Notice("part.unknown_at", place=place, part=metric.part, advice=advice))
    problems.raise_any()


def check_gate(source: Source, scoring: Scoring, cases: Sequence[Case], is_whole: bool = True) -> None:
    """Checks that the gate's metrics and slices exist, since a minimum for one that does not would never fail."""
    gate = source.settings.gate
    problems = Problems()
    for name in gate.min_metrics.keys() - scoring.metric_by_name.keys():
        advice = suggest(name, scoring.metric_by_name, "metrics")
        problems.append(
            Notice("gate_error.unknown_metric", place=source.place("gate", "min_metrics", name), advice=advice)
        )
    for field, minimums in gate.min_slices.items():
        place = source.place("gate", "min_slices", field)
        if field not in source.settings.cases.slices:
            problems.append(Notice("gate_error.not_a_slice", place=place))
        elif is_whole and isinstance(minimums, dict):
            values = {slice_value(case, field) for case in cases}
            if unknown := sorted(minimums.keys() - values):
                problems.append(
                    Notice(
                        "input.no_case_has",
                        place=place,
                        name=unknown[0],
                        advice=suggest(unknown[0], sorted(values), "values"),
                    )
                )
    problems.raise_any()


def check_tracking(source: Source, searching: bool, warn: Warn) -> None:
    """Checks that MLflow will accept the names of the experiment and the prompt.

    Only `export` needs the prompt's name, so a search that lacks one gets a warning and goes on.
    """
    tracking = source.settings.tracking
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    with_experiment = experiment_problem(uri, tracking.experiment or source.name)
    with_prompt = prompt_problem(uri, tracking.prompt)
    problems = Problems()
    if with_experiment:
        problems.append(at(source.place("tracking", "experiment"), with_experiment))
    if with_prompt and tracking.prompt:
        problems.append(at(source.place("tracking", "prompt"), with_prompt))
    problems.raise_any()
    if with_prompt and searching:
        warn(Notice("warning.cannot_register", place=source.place("tracking", "prompt"), problem=with_prompt))


@dataclass(frozen=True)
class _ModelUse:
    """One use of a model: the `place` in the settings that names it, and the `params` that it is sent.

    `params` is None if only the user's own agent calls the model, in which case promptvet cannot check the call.
    """

    place: str
    alias: str
    params: dict[str, Any] | None
    is_embedder: bool = False


def _model_uses(source: Source, searching: bool, model_place: str) -> Iterator[_ModelUse]:
    """Yields the models of the agent and of the simulated user, and if `searching`, those of the search."""
    settings = source.settings
    if settings.model:
        yield _ModelUse(model_place, settings.model, _agent_params(settings, settings.model, searching))
    if user := settings.user_model:
        has_own_key = settings.simulated_user and settings.simulated_user.model
        place = source.place("simulated_user", "model") if has_own_key else model_place
        yield _ModelUse(place, user, settings.endpoint(user).params)
    if not searching:
        return
    for index, alias in enumerate(settings.search.models):
        yield _ModelUse(source.place("search", "models", index), alias, _agent_params(settings, alias, searching))
    proposer = settings.proposer_model
    if proposer and settings.prompt and not settings.agent.recorded:
        place = source.place("proposer") if settings.proposer else model_place
        yield _ModelUse(place, proposer, settings.endpoint(proposer).params)


def _agent_params(settings: Settings, alias: str, searching: bool) -> dict[str, Any] | None:
    """Returns every parameter that the model under test may be sent, or None for the user's own agent.

    A parameter that only the search will set has the value None.
    """
    if settings.agent.is_own:
        return None
    params = dict.fromkeys(settings.search.params if searching else ()) | settings.agent_params(alias)
    if settings.agent.tools:
        params["tools"] = []
    return params


def _judge_problems(source: Source, scoring: Scoring, warn: Warn) -> Problems:
    """Returns the problems with the judges. A panel is the list of models that judge one metric."""
    settings = source.settings
    problems = Problems()
    # A judged metric is listed once for each case that it applies to.
    panels = dict.fromkeys(
        (name, bool(metric.judge), tuple(metric.panel(settings.judge_models))) for name, metric in scoring.judged
    )
    for name, has_own_judge, panel in panels:
        if has_own_judge:
            place = source.place("metrics", name, "judge")
        else:
            place = source.place("judge" if settings.judge else "model")
        uses = [_ModelUse(place, alias, settings.endpoint(alias).params) for alias in panel]
        problems += _call_problems(source, uses, warn)
        if not panel:
            problems.append(Notice("experiment.needs_judge", place=source.place("metrics", name)))
    if settings.simulated_user:
        pairwise = [name for name, metric in scoring.judged if isinstance(metric, Pairwise) and not metric.takes_value]
        for name in dict.fromkeys(pairwise):
            problems.append(Notice("experiment.pairwise_with_user", place=source.place("metrics", name)))
    return problems


def _call_problems(source: Source, uses: Iterable[_ModelUse], warn: Warn) -> Problems:
    """Returns whatever would stop the first call to each model, or keep its cost from being capped."""
    settings = source.settings
    problems = Problems()
    for use in uses:
        place = source.place("models", use.alias) if use.alias in settings.models else use.place
        problems += [at(place, cause) for cause in _obstacles_to(use, source, warn)]
        if settings.budget.usd and (cause := _cap_obstacle(use, settings)):
            problems.append(at(place, cause))
    return problems


def _cap_obstacle(use: _ModelUse, settings: Settings) -> Notice | None:
    """Returns why the model's cost cannot be capped, with its parameters or with any value that a search may try."""
    params = use.params or {}
    searched = {name: values for name, values in settings.search.params.items() if isinstance(values, list)}
    tried = [params | {name: value} for name, values in searched.items() if name in params for value in values]
    return next(filter(None, (cap_obstacle(settings.endpoint(use.alias), sent) for sent in [params, *tried])), None)


def _obstacles_to(use: _ModelUse, source: Source, warn: Warn) -> Iterable[str]:
    """Returns the reasons why a call to this model would fail, such as a missing API key."""
    model = source.settings.endpoint(use.alias)
    if use.params is None:
        return []
    if "/" not in model.name and not model.base_url and not model.command:
        return [_no_provider(use, source.settings)]
    if use.is_embedder:
        return embedder_obstacles(model, warn)
    if model.command:
        return command_obstacles(model, use.params, source.folder)
    return obstacles(model, use.params, warn)


def _no_provider(use: _ModelUse, settings: Settings) -> str:
    """Returns the error message for a model name that has no provider, URL or command."""
    sentences: list[str] = [Notice("experiment.cannot_reach", model=settings.endpoint(use.alias).name)]
    if settings.models.keys() - {use.alias}:
        sentences.append(suggest(use.alias, settings.models, "aliases"))
    example = "openai/text-embedding-3-small" if use.is_embedder else "openai/gpt-4o-mini"
    sentences.append(Notice("experiment.name_provider", example=example))
    if settings.agent.is_own and not use.is_embedder:
        sentences.append(Notice("experiment.only_agent_calls"))
    return Notice("list.sentences", items=sentences)


# Building the scoring. A case has one row, or several if it holds recorded attempts. A step is what is scored by
# itself: a row, or one turn of a conversation.

# The model that is suggested when an experiment needs an embedder and names none.
USUAL_EMBEDDER = "local/sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def build_scoring(
    source: Source, metrics: dict[str, Metric], entries: Sequence[CaseEntry], is_whole: bool = True
) -> Scoring:
    """Returns how these cases are scored: by the experiment's `metrics`, and by any metrics that a case defines.

    Raises InputError for a case that cannot be scored or, if the set `is_whole`, a metric with no case to measure.
    """
    builder = _ScoringBuilder(source, metrics)
    if is_whole:
        builder.check_coverage([entry.case for entry in entries])
    builder.add_cases(entries)
    return builder.build()


def check_scorable(source: Source, metrics: dict[str, Metric], entries: Sequence[CaseEntry]) -> None:
    """Raises InputError for a case that cannot be scored. The cases need not cover every metric."""
    _ScoringBuilder(source, metrics).add_cases(entries)


class _ScoringBuilder:
    """Collects the experiment's (shared) metrics, and the metrics defined in single cases, into a `Scoring`."""

    def __init__(self, source: Source, metrics: dict[str, Metric]) -> None:
        self._source = source
        self._objective = build_objective(source.settings.objective, metrics.values())
        self._shared = dict(metrics)
        # The metrics defined in cases, keyed by the definition's text, so that equal definitions are parsed once.
        self._case_metrics: dict[str, dict[str, Metric]] = {}
        self._by_name = dict(metrics)
        self._judged: list[tuple[str, Judged]] = []
        # The name of a metric that needs the embedder.
        self._needs_embedder: str | None = None
        self._vetoes: dict[str, Veto] = {name: metric.veto for name, metric in metrics.items() if metric.veto}
        max_rate = source.settings.objective.max_false_positive_rate
        if max_rate is not None:
            if FALSE_POSITIVES in metrics:
                place = source.place("metrics", FALSE_POSITIVES)
                raise InputError(Notice("experiment.name_of_objective", place=place))
            self._vetoes[FALSE_POSITIVES] = MaxRate(max_rate=max_rate)

    def check_coverage(self, cases: Sequence[Case]) -> None:
        """Raises InputError if a metric, or the objective, has no case to measure."""
        steps = [step for case in cases for step in steps_of(case)]
        Problems([*self._metric_problems(steps), *self._objective_problems(cases)]).raise_any()

    def add_cases(self, entries: Iterable[CaseEntry]) -> None:
        """Registers the metrics that these cases define or use. Raises InputError for a case that cannot be scored."""
        problems = Problems()
        for entry in entries:
            with problems.collect(entry.place):
                for row in rows_of(entry.case):
                    self._add_row(row)
        problems.raise_any()

    def build(self) -> Scoring:
        """Returns the scoring. Raises InputError if a metric needs an embedder and there is none."""
        settings = self._source.settings
        if self._needs_embedder and not settings.embedder:
            place = self._source.place("metrics", self._needs_embedder)
            raise InputError(Notice("experiment.needs_embedder", place=place, example=USUAL_EMBEDDER))
        judges = dict.fromkeys(alias for _, metric in self._judged for alias in metric.panel(settings.judge_models))
        return Scoring(
            shared_metrics=self._shared,
            case_metrics=self._case_metrics,
            metric_by_name=self._by_name,
            judged=self._judged,
            judge_models=list(judges),
            vetoes=self._vetoes,
            objective=self._objective,
            pass_threshold=settings.pass_threshold,
            tools=[tool.declared() for tool in settings.agent.tools],
            has_own_agent=settings.agent.is_own and not settings.agent.recorded,
            embedder=settings.embedder if self._needs_embedder else None,
        )

    def _metric_problems(self, steps: Sequence[Case]) -> Iterator[str]:
        """Yields a problem if no metric has a weight, and one for each metric that has nothing to measure."""
        source = self._source
        cases_have_metrics = any(step.fields.get(key) for step in steps for key in OWN_METRICS)
        if not any(metric.weight for metric in self._shared.values()) and not cases_have_metrics:
            yield Notice("experiment.no_weight", place=source.place("metrics"))
        for name, metric in self._shared.items():
            if not any(map(metric.applies, steps)):
                yield at(source.place("metrics", name), _applies_to_no_case(metric, steps[0]))

        agent = source.settings.agent
        if agent.is_own or agent.tools or any(step.get("context") for step in steps):
            return
        for name, metric in self._shared.items():
            if isinstance(metric, Grounded) and metric.needs_context and "value" not in metric.model_fields_set:
                yield Notice("experiment.no_passages", place=source.place("metrics", name))

    def _objective_problems(self, cases: Sequence[Case]) -> Iterator[str]:
        """Yields a problem if no case counts for the objective, or if the objective needs more attempts per case."""
        settings = self._source.settings
        place = self._source.place("objective")
        needed = self._objective.attempts_needed
        if not any(map(self._objective.counts, cases)):
            yield Notice("experiment.unknown_label", place=place)
        if short := [case for case in cases if isinstance(case, RecordedAttempts) and len(case.rows) < needed]:
            yield Notice("experiment.too_few_rows", place=place, needed=needed, case=short[0].id)
        elif needed > settings.run.repeat and not settings.agent.recorded:
            yield Notice("experiment.too_few_attempts", place=place, needed=needed)

    def _add_row(self, row: Case) -> None:
        """Registers the metrics of one row. Raises InputError if it is malformed, or no weighted metric applies."""
        # This raises InputError if the row's threshold is malformed.
        own_threshold(row)
        if isinstance(self._objective, LabelObjective) and isinstance(from_cell(row.expected), (list, dict)):
            raise InputError(Notice("experiment.needs_one_label", objective=self._objective.name))
        # A conversation with a `correction` turn needs the `corrected` metric, which is added if it is missing.
        has_correction = isinstance(row, Conversation) and any(turn.correction for turn in row.turns)
        if has_correction and not any(isinstance(metric, Corrected) for metric in self._shared.values()):
            self._by_name["corrected"] = self._shared.setdefault("corrected", Corrected(type="corrected"))

        weight = 0.0
        empty_fields = set()
        for step in steps_of(row):
            for key in OWN_METRICS:
                self._add_case_metrics(step.fields.get(key))
            for name, metric in (self._shared | own_metrics(step, self._case_metrics)).items():
                empty_fields |= {f'"{field}"' for field in metric.fields() if is_empty(step.get(field))}
                if metric.applies(step) and not isinstance(metric, Corrected):
                    weight += metric.weight
                    self._add_use(name, metric, step)
        if not weight:
            fields = Notice("input.either", names=sorted(empty_fields))
            advice = (
                Notice("experiment.fill_in_fields", fields=fields) if fields else Notice("experiment.give_a_metric")
            )
            raise InputError(Notice("experiment.no_metric_applies", advice=advice))

    def _add_case_metrics(self, written: Any) -> None:
        """Parses and registers the metrics that a case defines. `written` is the raw value of the case's field."""
        if is_empty(written) or as_text(written) in self._case_metrics:
            return
        options_by_name = by_name(written)
        if not isinstance(options_by_name, dict):
            raise InputError(Notice("experiment.bad_case_metrics"))
        metrics = {name: read_metric(name, options, self._source.folder) for name, options in options_by_name.items()}
        for name, metric in metrics.items():
            if name in self._shared:
                raise InputError(Notice("experiment.metric_name_taken", name=name))
            if metric.veto and self._vetoes.setdefault(name, metric.veto) != metric.veto:
                raise InputError(Notice("experiment.other_tolerance", name=name))
            self._by_name.setdefault(name, metric)
        self._case_metrics[as_text(written)] = metrics

    def _add_use(self, name: str, metric: Metric, case: Case) -> None:
        """Notes the models that a metric calls for a case. Raises InputError if it cannot score that case."""
        try:
            metric.check(case)
        except ValueError as error:
            raise InputError(at(f"metrics.{name}", sentence(str(error)))) from None
        self._judged += judged_in(name, metric, case).items()
        if embedding_calls(metric, case):
            self._needs_embedder = name


def _applies_to_no_case(metric: Metric, example: Case) -> str:
    """Returns the cause and the fix for a metric that applies to no case."""
    field = next((field for field in metric.fields() if is_empty(example.get(field))), None)
    if field is None:
        return Notice("experiment.applies_to_no_case")
    advice = suggest(field, example.fields, "fields")
    if field == "expected":
        advice = Notice("experiment.name_expected_column", advice=advice)
    return Notice("experiment.needs_field", field=field, advice=advice)
