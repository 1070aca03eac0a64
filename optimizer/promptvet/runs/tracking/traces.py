"""Chooses which of a run's attempts become MLflow traces, and writes them with their scores.

An attempt is one answer of the agent to one case. Its "side" is the version that answered: the "baseline", the "winner"
or, in a run with no winner, the "best" trial on the train cases. A run can have thousands of attempts, so each side
gets at most MAX_TRACES_PER_SIDE traces, and failures are chosen and listed first. `mirror.py` calls `choose_traces` and
then `log_traces` once a run has finished.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlflow
from mlflow.entities import AssessmentSource

from promptvet.notices import say
from promptvet.records import Attempt, Evaluation, attempts_by_id
from promptvet.results import EvalResult
from promptvet.runs.journal.hiding import is_hidden, why_it_failed
from promptvet.runs.journal.records import Run
from promptvet.runs.tracking.layout import RankedTrial, safe_name
from promptvet_metrics.records import as_text, one_line

MAX_TRACES_PER_SIDE = 200
MAX_LINKS_PER_CALL = 100
PREVIEW_CHARS = 200
HIDDEN_INPUT = "(held out, so only its scores are shown)"

OUTCOMES = ("vetoed", "broken", "error", "failed", "failed a metric", "passed")
"""The values of a trace's `outcome` tag, worst first.

"vetoed" means that the attempt failed a veto, a metric that no answer may fail. "broken" means that it failed a case
that the baseline passed. "failed a metric" means that it failed some metric, but passed overall.
"""

AttemptsBySplit = Mapping[str, Sequence[Attempt]]


@dataclass(frozen=True)
class TracedAttempt:
    """An attempt that gets a trace. `baseline_passed` says whether the baseline passed the same case."""

    side: str
    split: str
    attempt: Attempt
    baseline_passed: bool = False

    @property
    def outcome(self) -> str:
        """Which of the `OUTCOMES` it had."""
        attempt = self.attempt
        if attempt.vetoes:
            return "vetoed"
        if attempt.error:
            return "error"
        if not attempt.passed:
            return "broken" if self.baseline_passed else "failed"
        return "passed" if all(metric.passed for metric in attempt.metrics.values()) else "failed a metric"

    @property
    def key(self) -> tuple[str, str, str]:
        """The side, case id and attempt number, which identify the trace within its run."""
        return self.side, self.attempt.id, str(self.attempt.attempt)


def choose_traces(
    run: Run, trials: Sequence[RankedTrial], later_failures: Sequence[Attempt] = ()
) -> list[TracedAttempt]:
    """Returns the attempts of a finished run to trace: failures first, and the winner's before the baseline's.

    A very large `eval` is only partly loaded. `later_failures` are failed attempts from the part that was left out.
    """
    if isinstance(run.result, EvalResult):
        return _worst_first("baseline", {run.result.split: [*run.result.cases, *later_failures]}, {})
    assert run.findings
    splits = {"holdout": run.findings.holdout, "train": run.findings.train}
    baseline = _attempts_of("baseline", splits)
    chosen = _worst_first("winner", _attempts_of("winner", splits), baseline)
    for ranked in trials:
        if ranked.role == "best":
            chosen += _worst_first("best", {"train": ranked.trial.cases}, baseline)
    chosen += _worst_first("baseline", baseline, {})
    return sorted(chosen, key=lambda traced: traced.outcome == "passed")


def log_traces(chosen: Sequence[TracedAttempt], experiment_id: str, parent_id: str, sides: Mapping[str, str]) -> None:
    """Writes the traces that MLflow does not have yet, so that MLflow lists them in the order of `chosen`.

    `sides` maps a side to the id of its nested run. A trace appears in that run and in the parent run.
    """
    mlflow.set_experiment(experiment_id=experiment_id)
    written = mlflow.search_traces(locations=[experiment_id], run_id=parent_id, return_type="list", include_spans=False)
    trace_ids = {_key_from_tags(trace.info.tags): trace.info.trace_id for trace in written}
    # MLflow lists the newest trace first, so they are written in reverse, at least a millisecond apart.
    for traced in reversed(chosen):
        if traced.key not in trace_ids:
            trace_ids[traced.key] = _log_trace(traced, parent_id)
            time.sleep(0.001)
    mlflow.flush_trace_async_logging()
    for side, run_id in sides.items():
        side_trace_ids = [trace_ids[traced.key] for traced in chosen if traced.side == side]
        for start in range(0, len(side_trace_ids), MAX_LINKS_PER_CALL):
            mlflow.MlflowClient().link_traces_to_run(side_trace_ids[start : start + MAX_LINKS_PER_CALL], run_id)


def _attempts_of(side: str, splits: Mapping[str, Mapping[str, Evaluation]]) -> AttemptsBySplit:
    return {split: evaluations[side].attempts for split, evaluations in splits.items() if side in evaluations}


def _worst_first(side: str, splits: AttemptsBySplit, baseline: AttemptsBySplit) -> list[TracedAttempt]:
    """Returns up to MAX_TRACES_PER_SIDE of one side's attempts, in order of interest.

    First comes the worst attempt of each failing case, then the other failed attempts of those cases, and then one
    attempt of each passing case. That way, one case that fails many times cannot crowd out the other failing cases.
    """
    worst_of_cases = []
    further_failures = []
    for split, attempts in splits.items():
        baseline_attempts = attempts_by_id(baseline.get(split, []))
        for case_id, case_attempts in attempts_by_id(attempts).items():
            baseline_passed = case_id in baseline_attempts and all(
                attempt.passed for attempt in baseline_attempts[case_id]
            )
            traces = [TracedAttempt(side, split, attempt, baseline_passed) for attempt in case_attempts]
            worst, *others = sorted(traces, key=lambda traced: (_severity(traced), traced.attempt.score or 0))
            worst_of_cases.append(worst)
            further_failures += [traced for traced in others if not traced.attempt.passed]
    worst_of_cases.sort(key=_severity)
    failed = [traced for traced in worst_of_cases if not traced.attempt.passed]
    passed = [traced for traced in worst_of_cases if traced.attempt.passed]
    return [*failed, *sorted(further_failures, key=_severity), *passed][:MAX_TRACES_PER_SIDE]


def _severity(traced: TracedAttempt) -> int:
    return OUTCOMES.index(traced.outcome)


def _key_from_tags(tags: Mapping[str, str]) -> tuple[str, str, str]:
    """Returns the `TracedAttempt.key` of an existing trace. A trace with no `attempt` tag is a first attempt."""
    return tags.get("side", ""), tags.get("case", ""), tags.get("attempt", "0")


def _log_trace(traced: TracedAttempt, parent_id: str) -> str:
    """Writes one trace, and returns its id."""
    attempt = traced.attempt
    tags = {
        "side": traced.side,
        "split": traced.split,
        "case": attempt.id,
        "attempt": str(attempt.attempt),
        "outcome": traced.outcome,
    }
    heading = f"{'✓' if attempt.passed else '✗'} {traced.side}"
    if attempt.attempt:
        heading += f" #{attempt.attempt + 1}"
    request = HIDDEN_INPUT if is_hidden(attempt) else attempt.input
    with mlflow.start_span(f"{traced.side} {attempt.id}", "AGENT") as span:
        span.set_inputs(request)
        span.set_outputs(attempt.output)
        span.set_attributes({"expected": attempt.expected, "messages": attempt.messages, "data": attempt.data})
        # MLflow's list of traces hides tags by default, so the previews carry the key facts. The request preview is
        # the same on every side, because MLflow uses it to pair the traces of two runs.
        mlflow.update_current_trace(
            tags=tags,
            metadata={"mlflow.sourceRun": parent_id},
            request_preview=_preview(f"{attempt.id} · {as_text(request)}"),
            response_preview=_preview(f"{heading} · {why_it_failed(attempt) or attempt.output or ''}"),
        )
        if attempt.error:
            span.set_status("ERROR")
            span.set_attribute("error", say(attempt.error, "en"))
        else:
            _log_scores(attempt, span.trace_id)
    return str(span.trace_id)


def _log_scores(attempt: Attempt, trace_id: str) -> None:
    """Logs the attempt's overall score and each metric's score as feedback on its trace."""
    code = AssessmentSource("CODE", "promptvet")
    mlflow.log_feedback(trace_id=trace_id, name="score", value=attempt.score, source=code)
    for name, metric in attempt.metrics.items():
        label = "metric score" if name == "score" else safe_name(name).replace(".", "_")
        source = AssessmentSource("LLM_JUDGE", ", ".join(metric.judges)) if metric.judges else code
        reason = say(metric.reason, "en")
        mlflow.log_feedback(trace_id=trace_id, name=label, value=metric.score, rationale=reason, source=source)
        if not metric.passed:
            # A trace's page hides the scores behind a button, and calls any trace without an error a success.
            # A span for each failed metric makes the failure visible.
            with mlflow.start_span(_preview(f"✗ {name}: {reason}" if reason else f"✗ {name}"), "EVALUATOR") as span:
                span.set_outputs({"score": metric.score, "reason": reason, "expected": attempt.expected})


def _preview(text: str) -> str:
    return one_line(text)[:PREVIEW_CHARS]
