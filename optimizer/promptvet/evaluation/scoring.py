"""Applies an experiment's metrics to a reply. A mark is one metric's score for one reply."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from promptvet.cases.fields import TURN_METRICS_FIELD, steps_of
from promptvet.errors import CaseError, InputError
from promptvet.evaluation.objectives import Objective
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Step
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, MetricError, Question, Transcript
from promptvet_metrics.attachments import media_in
from promptvet_metrics.grading import judged_in, mark, mark_all, total
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import Veto
from promptvet_metrics.records import as_text, is_empty
from promptvet_metrics.rubrics import Pairwise

# The fields in which a case can hold metrics of its own.
OWN_METRICS = ("metrics", TURN_METRICS_FIELD)


@dataclass(frozen=True)
class Scoring:
    """The metrics, vetoes, objective and pass threshold of an experiment, which together turn a reply into a score."""

    shared_metrics: dict[str, Metric]
    """The metrics in the experiment file, which all cases share."""
    case_metrics: dict[str, dict[str, Metric]]
    """The metrics that individual cases declare, keyed by the text of the field that declares them.

    For example, the key `'{"short": {"type": "length", "max": 80}}'` has the value `{"short": <that metric>}`. Cases
    with the same text share one entry.
    """
    metric_by_name: dict[str, Metric]
    """One metric for each name in use, whether shared or declared by a case."""
    judged: list[tuple[str, Judged]]
    """Every metric that an LLM judge scores, with its name."""
    judge_models: list[str]
    vetoes: dict[str, Veto]
    objective: Objective
    pass_threshold: float
    tools: list[dict[str, Any]]
    has_own_agent: bool
    embedder: str | None = None
    """The alias of the embedding model, or None if no metric needs one."""

    @property
    def is_against_baseline(self) -> bool:
        """Whether a judge scores answers against the baseline's, so that a score holds only beside that baseline."""
        return any(isinstance(metric, Pairwise) and metric.against == "baseline" for _, metric in self.judged)

    def metrics_for(self, case: Case) -> dict[str, Metric]:
        """Returns the experiment's metrics and the case's own."""
        if not self.case_metrics:
            return self.shared_metrics
        return self.shared_metrics | own_metrics(case, self.case_metrics)

    def all_metrics(self) -> list[tuple[str, Metric]]:
        """Returns every metric with its name: the experiment's, then the cases' own."""
        return [named for metrics in (self.shared_metrics, *self.case_metrics.values()) for named in metrics.items()]

    def judged_for(self, case: Case) -> dict[str, Judged]:
        """Returns the judged metrics and checkpoints that apply to a case."""
        judged: dict[str, Judged] = {}
        for name, metric in self.metrics_for(case).items():
            judged |= judged_in(name, metric, case)
        return judged

    def threshold(self, case: Case) -> float:
        """Returns the score at which a case passes."""
        threshold = own_threshold(case)
        return self.pass_threshold if threshold is None else threshold

    def mark(self, case: Case, transcript: Transcript, judges: Judges, per: str | None = None) -> dict[str, Mark]:
        """Scores a reply with each metric. `per` keeps only the metrics for each "turn", or for the "conversation"."""
        metrics = {name: metric for name, metric in self.metrics_for(case).items() if per in (None, metric.per)}
        if media_in(case.messages):
            judges = replace(judges, ask=partial(_ask_about_files, judges))
        return mark_all(case, replace(transcript, tools=self.tools), metrics, judges)

    def total(self, case: Case, marks: dict[str, Mark]) -> Grade:
        """Returns the weighted mean of a case's marks, or 0 if one breaks a veto."""
        return total(case, marks, self.metrics_for(case), self.threshold(case))

    def violated(self, step: Step, is_unfinished: bool = False) -> set[str]:
        """Returns the vetoes that a reply is known to violate, in an attempt that ended with an error.

        Where the error left no mark, the metric is run again without judges. `is_unfinished` says that the error cut a
        simulated conversation short.
        """
        broken = set()
        transcript = replace(step.transcript, tools=self.tools)
        for name, metric in self.metrics_for(step.case).items():
            if not metric.veto or not _is_decidable(metric, transcript, is_unfinished):
                continue
            with suppress(MetricError):
                marked = step.marks.get(name) or mark(name, metric, step.case, transcript, judges=None)
                if marked and not marked.passed:
                    broken.add(name)
        return broken

    def case_result(self, case: Case, attempts: Sequence[Attempt]) -> CaseResult:
        """Returns a case's attempts as one result, with the vetoes that apply to it."""
        has_error = any(attempt.score is None for attempt in attempts)
        vetoes = {}
        for step in steps_of(case):
            for name, metric in self.metrics_for(step).items():
                if not metric.veto or not metric.applies(step):
                    continue
                # An error leaves no marks, so it is taken to concern every veto of the case.
                if has_error or any(name in attempt.metrics for attempt in attempts):
                    vetoes[name] = any(name in attempt.vetoes for attempt in attempts)
        return CaseResult(case, tuple(attempts), vetoes | self.objective.vetoes(case, attempts))


def _ask_about_files(judges: Judges, question: Question) -> Transcript | str:
    """Asks a judge a question that has images or PDFs. If that fails, the error says that it must read them."""
    try:
        return judges.ask(question)
    except CaseError as error:
        raise CaseError(Notice("attachment.judge_failed", cause=str(error).rstrip(".")), error.outage) from None


def _is_decidable(veto: Metric, transcript: Transcript, is_unfinished: bool) -> bool:
    """Returns whether the transcript holds enough of the conversation to say that the veto was violated."""
    if is_unfinished:
        # A later reply might have met a requirement, but could not have undone a broken prohibition (a `not-` metric).
        return veto.inverted
    if veto.per == "turn":
        # One reply is all that this veto needs.
        return True
    # This veto needs the whole conversation. Only a whole conversation's transcript has `replies`: a turn's has none.
    return bool(transcript.replies)


def own_metrics(case: Case, by_text: Mapping[str, dict[str, Metric]]) -> dict[str, Metric]:
    """Returns the metrics that a case holds in its own fields."""
    metrics: dict[str, Metric] = {}
    for field in OWN_METRICS:
        metrics |= by_text.get(as_text(case.fields.get(field)), {})
    return metrics


def own_threshold(case: Case) -> float | None:
    """Returns the case's `pass_threshold`, if it has one. Raises InputError unless that is from 0 to 1."""
    value: Any = case.fields.get("pass_threshold")
    if is_empty(value):
        return None
    with suppress(TypeError, ValueError):
        if 0 <= float(value) <= 1:
            return float(value)
    raise InputError(Notice("setting.pass_threshold", value=value))


def means_by_name(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each name's scores, over the mappings that have the name."""
    by_name = defaultdict(list)
    for named in scores:
        for name, score in named.items():
            by_name[name].append(score)
    return {name: fmean(values) for name, values in by_name.items()}
