"""Checks that every case can be scored, and gathers the metrics that will score it."""

from collections.abc import Iterable, Sequence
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
    """Raises InputError for a metric with no case to measure, or a case that cannot be scored."""
    found, settings = _Metrics(source, metrics), source.settings
    found.check_coverage([entry.case for entry in entries])
    found.admit(entries)
    if found.embedding and not settings.embedder:
        fix = f"Name an embedding model, such as `embedder: {USUAL_EMBEDDER}`"
        raise InputError(f"{source.place('metrics', found.embedding)}: `similar` needs an `embedder`. {fix}.")
    return Scoring(
        shared=found.shared,
        own=found.own,
        names=found.names,
        judged=found.judged,
        judge_models=list({each: None for _, metric in found.judged for each in metric.panel(settings.judge_models)}),
        vetoes=found.vetoes,
        objective=found.objective,
        pass_threshold=settings.pass_threshold,
        tools=[tool.declared() for tool in settings.agent.tools],
        has_own_agent=settings.agent.is_own and not settings.agent.recorded,
        embedder=settings.embedder if found.embedding else None,
    )


def check_scorable(source: Source, metrics: dict[str, Metric], entries: Sequence[Entry]) -> None:
    """As `build_scoring`, for cases that need not cover every metric."""
    _Metrics(source, metrics).admit(entries)


class _Metrics:
    """The experiment's metrics, and the cases' own as they are met."""

    def __init__(self, source: Source, metrics: dict[str, Metric]) -> None:
        self._source = source
        self.shared = dict(metrics)
        self.own: dict[str, dict[str, Metric]] = {}
        self.objective = build_objective(source.settings.objective, metrics.values())
        self.names = dict(metrics)
        self.judged: list[tuple[str, Judged]] = []
        # The name of a metric that needs the embedder.
        self.embedding: str | None = None
        self.vetoes: dict[str, Veto] = {name: metric.veto for name, metric in metrics.items() if metric.veto}
        if (cap := source.settings.objective.max_false_positive_rate) is not None:
            if FALSE_POSITIVES in metrics:
                place = source.place("metrics", FALSE_POSITIVES)
                raise InputError(f"{place}: the objective uses that name. Rename it.")
            self.vetoes[FALSE_POSITIVES] = MaxRate(max_rate=cap)

    def admit(self, entries: Iterable[Entry]) -> None:
        """Takes in cases' own metrics. Raises InputError for a case that cannot be scored."""
        problems = Problems()
        for entry in entries:
            with problems.collect(entry.place):
                for row in rows_of(entry.case):
                    self._admit_row(row)
        problems.raise_any()

    def check_coverage(self, cases: Sequence[Case]) -> None:
        """Raises InputError if a metric, or the objective, has no case to measure."""
        problems, steps = Problems(), [step for case in cases for step in steps_of(case)]
        has_own = any(step.fields.get(key) for step in steps for key in OWN_METRICS)
        if not any(each.weight for each in self.shared.values()) and not has_own:
            problems.append(f"{self._source.place('metrics')}: none has a weight, so nothing is scored. Give one.")
        for name, metric in self.shared.items():
            if not any(map(metric.applies, steps)):
                problems.append(f"{self._source.place('metrics', name)}: applies to no case{_needs(metric, steps[0])}")
        agent = self._source.settings.agent
        if not (agent.is_own or agent.tools or any(step.get("context") for step in steps)):
            problems += [
                f'{self._source.place("metrics", name)}: has no passages to check against. Give the cases a "context".'
                for name, metric in self.shared.items()
                if isinstance(metric, Grounded) and metric.needs_context and "value" not in metric.model_fields_set
            ]
        place, needed = self._source.place("objective"), self.objective.attempts_needed
        if not any(map(self.objective.counts, cases)):
            problems.append(f"{place}: no case has such an `expected`. Check the label.")
        if short := [case for case in cases if isinstance(case, Attempts) and len(case.rows) < needed]:
            problems.append(f"{place}: needs {needed} attempts, and case {short[0].id} has fewer rows. Add them.")
        elif needed > self._source.settings.run.repeat and not self._source.settings.agent.recorded:
            problems.append(f"{place}: needs {needed} attempts. Set `run.repeat: {needed}`.")
        problems.raise_any()

    def _admit_row(self, row: Case) -> None:
        own_threshold(row)
        if isinstance(self.objective, LabelObjective) and isinstance(from_cell(row.expected), (list, dict)):
            raise InputError(f"{self.objective.name} needs one label in `expected`. Keep one.")
        corrects = isinstance(row, Conversation) and any(turn.correction for turn in row.turns)
        if corrects and not any(isinstance(each, Corrected) for each in self.shared.values()):
            self.names["corrected"] = self.shared.setdefault("corrected", Corrected(type="corrected"))
        weight, lacking = 0.0, set()
        for step in steps_of(row):
            for key in OWN_METRICS:
                self._read_own(step.fields.get(key))
            for name, metric in (self.shared | own_metrics(step, self.own)).items():
                lacking |= {f'"{field}"' for field in metric.fields() if is_empty(step.get(field))}
                if metric.applies(step) and not isinstance(metric, Corrected):
                    weight += metric.weight
                    self._check(name, metric, step)
        if not weight:
            advice = f"Fill in its {' or '.join(sorted(lacking))}, or give it a metric." if lacking else "Give it one."
            raise InputError(f"no metric with a weight applies to this case. {advice}")

    def _read_own(self, written: Any) -> None:
        if is_empty(written) or as_text(written) in self.own:
            return
        if not isinstance(options := by_name(written), dict):
            raise InputError('metrics: must be names with options. Write it as {"name": {"type": "equals"}}.')
        own = {name: read_metric(name, each, self._source.folder) for name, each in options.items()}
        for name, metric in own.items():
            if name in self.shared:
                raise InputError(f"metrics.{name}: the experiment has a metric of that name. Rename this one.")
            if metric.veto and self.vetoes.setdefault(name, metric.veto) != metric.veto:
                raise InputError(f"metrics.{name}: another case gives this veto another tolerance. Rename one.")
            self.names.setdefault(name, metric)
        self.own[as_text(written)] = own

    def _check(self, name: str, metric: Metric, case: Case) -> None:
        try:
            metric.check(case)
        except ValueError as error:
            raise InputError(f"metrics.{name}: {sentence(str(error))}") from None
        self.judged += judged_in(name, metric, case).items()
        if embedding_calls(metric, case):
            self.embedding = name


def _needs(metric: Metric, case: Case) -> str:
    if not (lacking := [each for each in metric.fields() if is_empty(case.get(each))]):
        return ". Check the fields that it names."
    advice = "Name its column in `cases.columns.expected`. " * (lacking[0] == "expected")
    return f', as it needs the field "{lacking[0]}". {advice}{suggest(lacking[0], case.fields, "fields")}'
