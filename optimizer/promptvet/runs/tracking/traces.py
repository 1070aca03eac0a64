"""Writes attempts as MLflow traces with their scores, in the order in which a person should meet them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlflow
from mlflow.entities import AssessmentSource

from promptvet.notices import say
from promptvet.records import Attempt, Evaluation, attempts_by_id
from promptvet.results import EvalResult
from promptvet.runs.journal.records import Run
from promptvet.runs.tracking.layout import RankedTrial, safe_name
from promptvet_metrics.records import as_text, one_line

MAX_TRACES_PER_SIDE = 200
MAX_LINKS_PER_CALL = 100
PREVIEW_CHARS = 200

OUTCOMES = ("vetoed", "broken", "error", "failed", "failed a metric", "passed")
"""Worst first. A `broken` case is one that the baseline passed. One that `failed a metric` still passed as a whole."""

AttemptsBySplit = Mapping[str, Sequence[Attempt]]


@dataclass(frozen=True)
class TracedAttempt:
    """An attempt that gets a trace. Its `side` is "baseline", "winner" or "best"."""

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
        """Its side, case and number, which tell it from the run's other traces."""
        return self.side, self.attempt.id, str(self.attempt.attempt)


def choose_traces(
    run: Run, trials: Sequence[RankedTrial], later_failures: Sequence[Attempt] = ()
) -> list[TracedAttempt]:
    """Returns the attempts of a finished run to trace: failures first, and the winner's before the baseline's.

    `later_failures` are those of an `eval` that was too large to read whole, from the part that was not read.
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
    """Writes the traces that MLflow does not have yet.

    Each shows in the parent run, and in the nested run that `sides` gives for its side.
    """
    mlflow.set_experiment(experiment_id=experiment_id)
    written = mlflow.search_traces(locations=[experiment_id], run_id=parent_id, return_type="list", include_spans=False)
    trace_ids = {_key_in(trace.info.tags): trace.info.trace_id for trace in written}
    # MLflow lists the newest first, by the millisecond.
    for traced in reversed(chosen):
        if traced.key not in trace_ids:
            trace_ids[traced.key] = _log_trace(traced, parent_id)
            time.sleep(0.001)
    mlflow.flush_trace_async_logging()
    for side, run_id in sides.items():
        of_side = [trace_ids[traced.key] for traced in chosen if traced.side == side]
        for start in range(0, len(of_side), MAX_LINKS_PER_CALL):
            mlflow.MlflowClient().link_traces_to_run(of_side[start : start + MAX_LINKS_PER_CALL], run_id)


def _attempts_of(side: str, splits: Mapping[str, Mapping[str, Evaluation]]) -> AttemptsBySplit:
    return {split: evaluations[side].attempts for split, evaluations in splits.items() if side in evaluations}


def _worst_first(side: str, splits: AttemptsBySplit, baseline: AttemptsBySplit) -> list[TracedAttempt]:
    """Returns each case's worst attempt, and its other failed attempts, which give way to other cases' failures."""
    worst_of_cases = []
    further_failures = []
    for split, attempts in splits.items():
        of_baseline = attempts_by_id(baseline.get(split, []))
        for case_id, of_case in attempts_by_id(attempts).items():
            baseline_passed = case_id in of_baseline and all(attempt.passed for attempt in of_baseline[case_id])
            traces = [TracedAttempt(side, split, attempt, baseline_passed) for attempt in of_case]
            worst, *others = sorted(traces, key=lambda traced: (_severity(traced), traced.attempt.score or 0))
            worst_of_cases.append(worst)
            further_failures += [traced for traced in others if not traced.attempt.passed]
    worst_of_cases.sort(key=_severity)
    failed = [traced for traced in worst_of_cases if not traced.attempt.passed]
    passed = [traced for traced in worst_of_cases if traced.attempt.passed]
    return [*failed, *sorted(further_failures, key=_severity), *passed][:MAX_TRACES_PER_SIDE]


def _severity(traced: TracedAttempt) -> int:
    return OUTCOMES.index(traced.outcome)


def _key_in(tags: Mapping[str, str]) -> tuple[str, str, str]:
    """Returns the `key` of a trace that MLflow has. One with no number is of a first attempt."""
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
    with mlflow.start_span(f"{traced.side} {attempt.id}", "AGENT") as span:
        span.set_inputs(attempt.input)
        span.set_outputs(attempt.output)
        span.set_attributes({"expected": attempt.expected, "messages": attempt.messages, "data": attempt.data})
        # The list of traces shows no tag until one is chosen, so the previews say what matters.
        # The request's is the same on both sides, as MLflow pairs two runs' traces by it.
        mlflow.update_current_trace(
            tags=tags,
            metadata={"mlflow.sourceRun": parent_id},
            request_preview=_preview(f"{attempt.id} · {as_text(attempt.input)}"),
            response_preview=_preview(f"{heading} · {attempt.why or attempt.output or ''}"),
        )
        if attempt.error:
            span.set_status("ERROR")
            span.set_attribute("error", say(attempt.error, "en"))
        else:
            _log_scores(attempt, span.trace_id)
    return str(span.trace_id)


def _log_scores(attempt: Attempt, trace_id: str) -> None:
    code = AssessmentSource("CODE", "promptvet")
    mlflow.log_feedback(trace_id=trace_id, name="score", value=attempt.score, source=code)
    for name, metric in attempt.metrics.items():
        label = "metric score" if name == "score" else safe_name(name).replace(".", "_")
        source = AssessmentSource("LLM_JUDGE", ", ".join(metric.judges)) if metric.judges else code
        reason = say(metric.reason, "en")
        mlflow.log_feedback(trace_id=trace_id, name=label, value=metric.score, rationale=reason, source=source)
        if not metric.passed:
            # A trace's page keeps its scores behind a button, and calls any trace without an error a success.
            with mlflow.start_span(_preview(f"✗ {name}: {reason}"), "EVALUATOR") as span:
                span.set_outputs({"score": metric.score, "reason": reason, "expected": attempt.expected})


def _preview(text: str) -> str:
    return one_line(text)[:PREVIEW_CHARS]
