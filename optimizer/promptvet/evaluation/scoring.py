"""Scores replies, summarises the scores, and diagnoses the failures. The file has these three parts, in that order.

- `Scoring` applies an experiment's metrics to a reply, for the evaluator.
- `summarize` reduces an evaluation, which is one candidate's results on many cases, to the figures in a result.
- `diagnose` groups the failed cases by where the fix probably belongs.

A mark is one metric's score for one reply. A veto is a metric that acts as a hard rule: violating it makes the case
score 0. A slice is the set of cases that share a value of a field, such as `channel = email`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from promptvet.cases.fields import TURN_METRICS_FIELD, slice_value, steps_of
from promptvet.errors import CaseError, InputError
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import LabelObjective, Objective, pass_at_k, pass_hat_k
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation, Step, worst_by_id
from promptvet.results import Cause, Failure, SliceSummary, Summary, Where
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, MetricError, Question, Transcript
from promptvet_metrics.attachments import media_in
from promptvet_metrics.grading import judged_in, mark, mark_all, total
from promptvet_metrics.grounding import GroundedNumbers
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import Veto
from promptvet_metrics.records import as_text, from_cell, is_empty, labels_of, normal, wrap_in_list
from promptvet_metrics.rubrics import Pairwise
from promptvet_metrics.text import Contains, ContainsAll, ContainsAny, Equals
from promptvet_metrics.tool_calls import calls_in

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
    """Whether the agent is the user's own program."""
    embedder: str | None = None
    """The alias of the embedding model, or None if no metric needs one."""

    @property
    def is_against_baseline(self) -> bool:
        """Whether a judge scores answers against the baseline's, so that a score holds only beside that baseline."""
        return any(isinstance(metric, Pairwise) and metric.against == "baseline" for _, metric in self.judged)

    def metrics_for(self, case: Case) -> dict[str, Metric]:
        """Returns the experiment's metrics and the case's own."""
        if not self.case_metrics:
            # No case declares a metric, so there is no need to read this case's fields.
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


# Summaries

# The confusion matrix's column for an output that is none of the labels.
NO_LABEL = "(no label)"


def summarize(
    evaluation: Evaluation, scoring: Scoring, slices: Sequence[str], baseline: Evaluation | None = None
) -> Summary:
    """Returns an evaluation's figures, overall and by the fields in `slices`.

    Alone, its means leave out the cases with errors. Beside a `baseline`, which may be the evaluation itself, the
    score, pass rate and objective count errors as `compare` does, so the two sides' figures differ by just the gain.
    """
    results = list(evaluation.results.values())
    answered = evaluation.answered
    counted = [pair.after for pair in compare(baseline, evaluation, scoring.objective).pairs] if baseline else answered
    objective = scoring.objective
    return Summary(
        **dict(_overall(results, counted)),
        errors=len(evaluation.errors),
        objective=objective.value(counted),
        metrics={
            name: _mean(result.metrics[name] for result in answered if name in result.metrics)
            for name in scoring.metric_by_name
        },
        fields={name: means for name in scoring.metric_by_name if (means := _field_means(answered, name))},
        vetoes={name: sum(result.vetoes.get(name, False) for result in results) for name in scoring.vetoes},
        slices={field: _by_slice(results, counted, field) for field in slices},
        pass_at_k=_by_k(answered, pass_at_k),
        pass_hat_k=_by_k(answered, pass_hat_k),
        confusion=confusion(objective, answered) if isinstance(objective, LabelObjective) else None,
        disagreements=Counter(name for result in answered for name in _disputed_metrics(result)),
        flaky=sorted(result.case.id for result in answered if 0 < result.pass_rate < 1),
    )


def confusion(objective: LabelObjective, results: Sequence[CaseResult]) -> dict[str, dict[str, int]]:
    """Returns the confusion matrix, which counts attempts by expected label and then by given label."""
    table: dict[str, Counter[str]] = {label: Counter() for label in objective.labels(results)}
    for result in results:
        if result.case.expected is not None:
            given = [label if label in table else NO_LABEL for label in objective.given(result.attempts)]
            table[objective.label_text(result.case.expected)].update(given)
    return {label: dict(sorted(row.items())) for label, row in table.items()}


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def means_by_name(scores: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each name's scores, over the mappings that have the name."""
    by_name = defaultdict(list)
    for named in scores:
        for name, score in named.items():
            by_name[name].append(score)
    return {name: fmean(values) for name, values in by_name.items()}


def _field_means(results: Sequence[CaseResult], metric: str) -> dict[str, float]:
    """Returns a metric's accuracy on each field of a structured answer, over the cases that expect the field."""
    return means_by_name(
        means_by_name(attempt.metrics[metric].fields for attempt in result.attempts if metric in attempt.metrics)
        for result in results
    )


def _overall(results: Sequence[CaseResult], counted: Sequence[CaseResult]) -> SliceSummary:
    return SliceSummary(
        cases=len(results),
        score=_mean(result.score for result in counted),
        pass_rate=_mean(result.pass_rate for result in counted),
    )


def _by_slice(results: Sequence[CaseResult], counted: Sequence[CaseResult], field: str) -> dict[str, SliceSummary]:
    members = defaultdict(list)
    counted_members = defaultdict(list)
    for result in results:
        members[slice_value(result.case, field)].append(result)
    for result in counted:
        counted_members[slice_value(result.case, field)].append(result)
    return {value: _overall(members[value], counted_members[value]) for value in sorted(members)}


def _by_k(results: Sequence[CaseResult], chance: Callable[[int, int, int], float]) -> dict[str, float]:
    """Returns the mean pass@k or pass^k for each k, up to the fewest attempts that any case has."""
    max_k = min((len(result.attempts) for result in results), default=0)
    return {
        str(k): fmean(chance(result.passes, len(result.attempts), k) for result in results) for k in range(1, max_k + 1)
    }


def _disputed_metrics(result: CaseResult) -> list[str]:
    """Returns the metrics whose judges gave different scores in some attempt."""
    scored = [named for attempt in result.attempts for named in attempt.metrics.items()]
    return sorted({name for name, metric in scored if len(set(metric.judges.values())) > 1})


# Diagnosis

EXAMPLES_PER_CAUSE = 3
# With fewer candidates than this, it means little that they all fail a case in the same way.
MIN_CANDIDATES = 3


def diagnose(
    evaluation: Evaluation, others: Iterable[Sequence[Attempt]], scoring: Scoring, ids: Collection[str] | None = None
) -> list[Cause]:
    """Groups an evaluation's failed cases by probable cause and by failed metrics. The largest group comes first.

    `others` holds other candidates' attempts at the same cases, which show whether a different prompt helps. `ids`
    limits the diagnosis to those cases.
    """
    attempts = [attempt for attempt in evaluation.attempts if ids is None or attempt.id in ids]
    worst = worst_by_id(attempts)
    answers = _answers_by_case([attempts, *others], worst)
    labels = {normal(label, ignore_case=True) for label in labels_of(evaluation.cases).values()} - {""}
    diagnoser = _Diagnoser(evaluation, scoring, labels, Counter(attempt.output for attempt in worst.values()))

    failures_by_cause = defaultdict(list)
    for case_id, attempt in worst.items():
        if attempt.passed is False:
            failed_metrics = tuple(name for name, metric in attempt.metrics.items() if not metric.passed)
            failures_by_cause[diagnoser.where(attempt, answers[case_id]), failed_metrics].append(attempt)
    causes = [_cause(where, metrics, failures) for (where, metrics), failures in failures_by_cause.items()]
    return sorted(causes, key=lambda cause: -len(cause.cases))


def _answers_by_case(
    candidates: Iterable[Sequence[Attempt]], current: Mapping[str, Attempt]
) -> dict[str, list[Attempt]]:
    """Returns each candidate's worst answer to each `current` case, ignoring answers to an older version of it."""
    answers: dict[str, list[Attempt]] = {case_id: [] for case_id in current}
    for attempts in candidates:
        for case_id, answer in worst_by_id(attempt for attempt in attempts if not attempt.error).items():
            if case_id in current and answer.content == current[case_id].content:
                answers[case_id].append(answer)
    return answers


def _cause(where: Where, metrics: Sequence[str], failures: Sequence[Attempt]) -> Cause:
    examples = [
        Failure(id=failure.id, input=failure.input, output=failure.output, reason=failure.why)
        for failure in failures[:EXAMPLES_PER_CAUSE]
    ]
    return Cause(where=where, metrics=list(metrics), cases=[failure.id for failure in failures], examples=examples)


@dataclass(frozen=True)
class _Diagnoser:
    """Heuristics for the cause of a failure.

    `labels` are the expected labels, and are empty unless the task is a classification. `output_counts` says how many
    cases got each output.
    """

    evaluation: Evaluation
    scoring: Scoring
    labels: set[str]
    output_counts: Mapping[str | None, int]

    def where(self, failure: Attempt, answers: Sequence[Attempt]) -> Where:
        """Returns where the fix probably belongs. `answers` has one attempt at the case for each candidate.

        The first rule that matches decides:

        - "prompt" if some candidate passed the case.
        - "rule_or_tool" if a tool call failed.
        - "knowledge" if the agent's sources lack a fact that the answer needs.
        - "case" if enough candidates all give the same plausible answer, so `expected` may be wrong.
        - "rule_or_tool" if enough candidates all get the same score, and the agent has code or tools.
        - "prompt" otherwise.
        """
        if any(answer.passed for answer in answers):
            return "prompt"
        result = self.evaluation.results[failure.id]
        # A case may make a tool fail on purpose, to test how the agent copes.
        if any(call.failed for call in calls_in(failure.messages)) and not result.case.get("tool_faults"):
            return "rule_or_tool"
        if any(self._lacks_a_fact(step) for step in result.worst.steps):
            return "knowledge"
        if len(answers) < MIN_CANDIDATES:
            return "prompt"
        if len({normal(answer.output, ignore_case=True) for answer in answers}) == 1 and self._is_plausible_answer(
            failure
        ):
            return "case"
        # A bare prompt has no rule or tool to blame.
        has_code_or_tools = self.scoring.has_own_agent or calls_in(failure.messages)
        if len({answer.score for answer in answers}) == 1 and has_code_or_tools:
            return "rule_or_tool"
        return "prompt"

    def _is_plausible_answer(self, failure: Attempt) -> bool:
        """Returns whether the output is a real answer, so that the case's `expected` may be what is wrong."""
        if failure.expected is None:
            return False
        if self.labels:
            return normal(failure.output, ignore_case=True) in self.labels
        # An output that many cases get is a canned reply.
        return self.output_counts[failure.output] == 1

    def _lacks_a_fact(self, step: Step) -> bool:
        """Returns whether the agent retrieved passages, yet a required text is not in them, the case or the prompt."""
        passages = GroundedNumbers(type="grounded-numbers").passages(step.case, step.transcript)
        data_lists = [value for value in step.transcript.data.values() if isinstance(value, list)]
        if not passages and not (data_lists and self.scoring.has_own_agent):
            return False
        sources = [passages, data_lists, step.case.text, self.evaluation.candidate.text]
        known = normal(as_text(sources), ignore_case=True)
        for accepted_forms in self._wanted_facts(step):
            if not any(normal(form, ignore_case=True) in known for form in accepted_forms):
                return True
        return False

    def _wanted_facts(self, step: Step) -> Iterator[list[str]]:
        """Yields each text that a failed metric wanted in the output, as a list of its accepted forms."""
        for name, metric in self.scoring.metrics_for(step.case).items():
            if name not in step.marks or step.marks[name].passed or metric.inverted or metric.of != "output":
                continue
            if isinstance(metric, ContainsAll):
                for fact in metric.wanted(step.case):
                    yield [fact]
            elif isinstance(metric, (Contains, ContainsAny)) or (isinstance(metric, Equals) and not self.labels):
                wanted = from_cell(metric.wanted(step.case))
                yield wrap_in_list(wanted)
