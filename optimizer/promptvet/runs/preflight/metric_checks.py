"""Checks that every case can be scored, and gathers the metrics that will score it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from promptvet.cases.fields import Attempts, Conversation, rows_of, steps_of
from promptvet.cases.reading import Entry
from promptvet.config.loading import Source
from promptvet.config.validation import read_metric, sentence
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.objectives import FALSE_POSITIVES, LabelObjective, build_objective
from promptvet.evaluation.scoring import OWN_METRICS, Scoring, own_metrics, own_threshold
from promptvet_metrics import Case, Metric
from promptvet_metrics.grading import judged_in
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import MaxRate, Veto
from promptvet_metrics.progress import Corrected, by_name
from promptvet_metrics.text import embedding_calls
from promptvet_metrics.values import as_text, from_cell, is_empty

USUAL_EMBEDDER = "local/sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def build_scoring(source: Source, metrics: dict[str, Metric], entries: Sequence[Entry]) -> Scoring:
    """Returns how these cases are scored, by the experiment's `metrics` and by their own.

    Raises InputError for a metric with no case to measure, or a case that cannot be scored.
    """
    builder = _ScoringBuilder(source, metrics)
    builder.check_coverage([entry.case for entry in entries])
    builder.add_cases(entries)
    return builder.build()


def check_scorable(source: Source, metrics: dict[str, Metric], entries: Sequence[Entry]) -> None:
    """Raises InputError for a case that cannot be scored. The cases need not cover every metric."""
    _ScoringBuilder(source, metrics).add_cases(entries)


class _ScoringBuilder:
    """Gathers the experiment's metrics, and the cases' own as it meets them, into a `Scoring`."""

    def __init__(self, source: Source, metrics: dict[str, Metric]) -> None:
        self._source = source
        self._objective = build_objective(source.settings.objective, metrics.values())
        self._shared = dict(metrics)
        # The cases' own metrics, by the text that they are written in.
        self._of_cases: dict[str, dict[str, Metric]] = {}
        self._by_name = dict(metrics)
        self._judged: list[tuple[str, Judged]] = []
        # The name of a metric that needs the embedder.
        self._needs_embedder: str | None = None
        self._vetoes: dict[str, Veto] = {name: metric.veto for name, metric in metrics.items() if metric.veto}
        max_rate = source.settings.objective.max_false_positive_rate
        if max_rate is not None:
            if FALSE_POSITIVES in metrics:
                place = source.place("metrics", FALSE_POSITIVES)
                raise InputError(f"{place}: the objective uses that name. Rename it.")
            self._vetoes[FALSE_POSITIVES] = MaxRate(max_rate=max_rate)

    def check_coverage(self, cases: Sequence[Case]) -> None:
        """Raises InputError if a metric, or the objective, has no case to measure."""
        steps = [step for case in cases for step in steps_of(case)]
        Problems([*self._metric_problems(steps), *self._objective_problems(cases)]).raise_any()

    def add_cases(self, entries: Iterable[Entry]) -> None:
        """Takes in the cases' own metrics. Raises InputError for a case that cannot be scored."""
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
            fix = f"Name an embedding model, such as `embedder: {USUAL_EMBEDDER}`"
            raise InputError(f"{place}: `similar` needs an `embedder`. {fix}.")
        judges = dict.fromkeys(alias for _, metric in self._judged for alias in metric.panel(settings.judge_models))
        return Scoring(
            shared=self._shared,
            own=self._of_cases,
            names=self._by_name,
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
        source = self._source
        cases_have_metrics = any(step.fields.get(key) for step in steps for key in OWN_METRICS)
        if not any(metric.weight for metric in self._shared.values()) and not cases_have_metrics:
            yield f"{source.place('metrics')}: none has a weight, so nothing is scored. Give one."
        for name, metric in self._shared.items():
            if not any(map(metric.applies, steps)):
                yield f"{source.place('metrics', name)}: {_applies_to_no_case(metric, steps[0])}"

        agent = source.settings.agent
        if agent.is_own or agent.tools or any(step.get("context") for step in steps):
            return
        for name, metric in self._shared.items():
            if isinstance(metric, Grounded) and metric.needs_context and "value" not in metric.model_fields_set:
                yield f'{source.place("metrics", name)}: has no passages to check against. Give the cases a "context".'

    def _objective_problems(self, cases: Sequence[Case]) -> Iterator[str]:
        settings = self._source.settings
        place = self._source.place("objective")
        needed = self._objective.attempts_needed
        if not any(map(self._objective.counts, cases)):
            yield f"{place}: no case has such an `expected`. Check the label."
        if short := [case for case in cases if isinstance(case, Attempts) and len(case.rows) < needed]:
            yield f"{place}: needs {needed} attempts, and case {short[0].id} has fewer rows. Add them."
        elif needed > settings.run.repeat and not settings.agent.recorded:
            yield f"{place}: needs {needed} attempts. Set `run.repeat: {needed}`."

    def _add_row(self, row: Case) -> None:
        # This raises InputError if the row's threshold is malformed.
        own_threshold(row)
        if isinstance(self._objective, LabelObjective) and isinstance(from_cell(row.expected), (list, dict)):
            raise InputError(f"{self._objective.name} needs one label in `expected`. Keep one.")
        has_correction = isinstance(row, Conversation) and any(turn.correction for turn in row.turns)
        if has_correction and not any(isinstance(metric, Corrected) for metric in self._shared.values()):
            self._by_name["corrected"] = self._shared.setdefault("corrected", Corrected(type="corrected"))

        weight = 0.0
        empty_fields = set()
        for step in steps_of(row):
            for key in OWN_METRICS:
                self._add_case_metrics(step.fields.get(key))
            for name, metric in (self._shared | own_metrics(step, self._of_cases)).items():
                empty_fields |= {f'"{field}"' for field in metric.fields() if is_empty(step.get(field))}
                if metric.applies(step) and not isinstance(metric, Corrected):
                    weight += metric.weight
                    self._add_use(name, metric, step)
        if not weight:
            fields = " or ".join(sorted(empty_fields))
            advice = f"Fill in its {fields}, or give it a metric." if fields else "Give it one."
            raise InputError(f"no metric with a weight applies to this case. {advice}")

    def _add_case_metrics(self, written: Any) -> None:
        """Reads the metrics that are `written` in a case, unless an earlier case had the same."""
        if is_empty(written) or as_text(written) in self._of_cases:
            return
        options_by_name = by_name(written)
        if not isinstance(options_by_name, dict):
            raise InputError('metrics: must be names with options. Write it as {"name": {"type": "equals"}}.')
        metrics = {name: read_metric(name, options, self._source.folder) for name, options in options_by_name.items()}
        for name, metric in metrics.items():
            if name in self._shared:
                raise InputError(f"metrics.{name}: the experiment has a metric of that name. Rename this one.")
            if metric.veto and self._vetoes.setdefault(name, metric.veto) != metric.veto:
                raise InputError(f"metrics.{name}: another case gives this veto another tolerance. Rename one.")
            self._by_name.setdefault(name, metric)
        self._of_cases[as_text(written)] = metrics

    def _add_use(self, name: str, metric: Metric, case: Case) -> None:
        """Notes the models that a metric calls for a case. Raises InputError if it cannot score that case."""
        try:
            metric.check(case)
        except ValueError as error:
            raise InputError(f"metrics.{name}: {sentence(str(error))}") from None
        self._judged += judged_in(name, metric, case).items()
        if embedding_calls(metric, case):
            self._needs_embedder = name


def _applies_to_no_case(metric: Metric, example: Case) -> str:
    """Returns the cause and the fix for a metric that applies to no case."""
    field = next((field for field in metric.fields() if is_empty(example.get(field))), None)
    if field is None:
        return "applies to no case. Check the fields that it names."
    advice = suggest(field, example.fields, "fields")
    if field == "expected":
        advice = f"Name its column in `cases.columns.expected`. {advice}"
    return f'applies to no case, as it needs the field "{field}". {advice}'
