"""Chooses which of a finished run's attempts become MLflow traces, and writes them with their scores.

An attempt is one answer of the agent to one case. Its "side" is the version that answered: the "baseline", the "winner"
or, in a run with no winner, the "best" trial on the train cases. MLflow averages the scores of a run's traces, and
subtracts one run's average from another's. So both sides trace the same cases, and only a fair sample carries scores.

Traces are built as data. MLflow's tracing functions cost several times the CPU, only log a failure, and obey the
OpenTelemetry variables that the user has set for their own agent.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from mlflow.entities import AssessmentSource, Feedback, Span, TraceData, TraceInfo, TraceLocation, TraceState
from mlflow.exceptions import MlflowException
from mlflow.tracing.client import TracingClient

from promptvet.notices import say
from promptvet.records import Attempt, attempts_by_id
from promptvet.results import EvalResult
from promptvet.runs.journal.hiding import is_hidden, why_it_failed
from promptvet.runs.journal.records import Run
from promptvet.runs.tracking.launcher import is_databricks
from promptvet.runs.tracking.layout import RankedTrial, safe_name, storable
from promptvet_metrics.records import as_text, digest, one_line

MAX_TRACES_PER_SIDE = 200
MIN_SAMPLE = 100  # However many cases fail, this many traces are kept for the sample.
TRACES_PER_CALL = 25
PREVIEW_CHARS = 200
HIDDEN_INPUT = "(held out, so only its scores are shown)"

OUTCOMES = ("vetoed", "broken", "error", "failed", "failed a metric", "passed")
"""The values of a trace's `outcome` tag, worst first.

"vetoed" means that the attempt failed a veto, a metric that no answer may fail. "broken" means that it failed a case
that the baseline passed. "failed a metric" means that it failed some metric, but passed overall.
"""

# Choosing


@dataclass(frozen=True)
class TracedAttempt:
    """An attempt that gets a trace. Its scores are the means over `scored`, which is empty outside the sample."""

    side: str
    split: str
    attempt: Attempt
    outcome: str
    scored: Sequence[Attempt] = ()

    @property
    def tags(self) -> dict[str, str]:
        """The tags that identify the trace within its run."""
        return {"side": self.side, "split": self.split, "case": self.attempt.id, "attempt": str(self.attempt.attempt)}


@dataclass(frozen=True)
class _Case:
    """One case's attempts by side. The side under test comes first."""

    split: str
    sides: Mapping[str, Sequence[Attempt]]

    def traces(self, side: str, is_sampled: bool = False) -> list[TracedAttempt]:
        """Returns a side's worst attempt, which stands for the case, and then its other failed attempts."""
        attempts = self.sides[side]
        worst, *others = sorted(attempts, key=lambda attempt: (self._severity(side, attempt), attempt.score or 0))
        scored = attempts if is_sampled else ()
        return [
            TracedAttempt(
                side, self.split, attempt, OUTCOMES[self._severity(side, attempt)], scored if attempt is worst else ()
            )
            for attempt in (worst, *(other for other in others if not other.passed))
        ]

    @property
    def severity(self) -> int:
        """The place in OUTCOMES of the worst attempt of the side under test."""
        side, attempts = next(iter(self.sides.items()))
        return min(self._severity(side, attempt) for attempt in attempts)

    @property
    def is_comparable(self) -> bool:
        """Whether the baseline has a score. A side that is compared with it scores 0 for an error."""
        return "baseline" in self.sides and not any(attempt.error for attempt in self.sides["baseline"])

    @property
    def stratum(self) -> tuple[str, float, float]:
        """The split, the gain and the score. Evenly spaced cases in this order keep the averages of both."""
        score = _mean_score(next(iter(self.sides.values())))
        return self.split, score - _mean_score(self.sides["baseline"]), score

    def _severity(self, side: str, attempt: Attempt) -> int:
        if attempt.vetoes:
            outcome = "vetoed"
        elif attempt.error:
            outcome = "error"
        elif attempt.passed:
            outcome = "passed" if all(metric.passed for metric in attempt.metrics.values()) else "failed a metric"
        else:
            before = self.sides.get("baseline", [])
            outcome = "broken" if before and all(earlier.passed for earlier in before) else "failed"
        return OUTCOMES.index(outcome)


def choose_traces(
    run: Run, trials: Sequence[RankedTrial], later_failures: Sequence[Attempt] = ()
) -> list[TracedAttempt]:
    """Returns the attempts of a finished run to trace: failures first, and the winner's before the baseline's.

    If there are too many cases, the traces are an even sample of them, and then the worst of the rest with no scores.
    A very large `eval` is only partly loaded. `later_failures` are failed attempts from the part that was left out.
    """
    cases = _cases_of(run, trials)
    pool = sorted((case for case in cases if case.is_comparable), key=lambda case: case.stratum)
    cases += [_Case(run.split or "", {"baseline": failed}) for failed in attempts_by_id(later_failures).values()]
    if len(cases) > MAX_TRACES_PER_SIDE:
        failures = sum(case.severity <= OUTCOMES.index("failed") for case in cases)
        size = min(len(pool), max(MIN_SAMPLE, MAX_TRACES_PER_SIDE - failures))
        pool = [pool[(2 * step + 1) * len(pool) // (2 * size)] for step in range(size)]
    sampled = set(map(id, pool))
    cases.sort(key=lambda case: case.severity)
    kept = sorted(cases, key=lambda case: id(case) not in sampled)[:MAX_TRACES_PER_SIDE]

    chosen = []
    for side in dict.fromkeys(side for case in kept for side in case.sides):
        by_case = [case.traces(side, id(case) in sampled) for case in kept if side in case.sides]
        # Further attempts come last, so that one case that fails many times crowds out no other.
        traces = [first for first, *_ in by_case] + [traced for _, *further in by_case for traced in further]
        chosen += sorted(traces[:MAX_TRACES_PER_SIDE], key=lambda traced: OUTCOMES.index(traced.outcome))
    return sorted(chosen, key=lambda traced: traced.outcome == "passed")


def _cases_of(run: Run, trials: Sequence[RankedTrial]) -> list[_Case]:
    """Returns the cases that the side under test was scored on, with the baseline's attempts at each."""
    splits: dict[str, dict[str, Sequence[Attempt]]]
    if isinstance(run.result, EvalResult):
        splits = {run.result.split: {"baseline": run.result.cases}}
    else:
        assert run.findings
        splits = {
            split: {side: evaluations[side].attempts for side in ("winner", "baseline") if side in evaluations}
            for split, evaluations in (("holdout", run.findings.holdout), ("train", run.findings.train))
        }
        best: dict[str, Sequence[Attempt]] = {
            ranked.role: ranked.trial.cases for ranked in trials if ranked.role == "best"
        }
        splits["train"] = best | splits["train"]
    cases = []
    for split, sides in splits.items():
        by_side = {side: attempts_by_id(attempts) for side, attempts in sides.items()}
        for case_id in next(iter(by_side.values()), {}):
            cases.append(_Case(split, {side: by_id[case_id] for side, by_id in by_side.items() if case_id in by_id}))
    return cases


def _mean_score(attempts: Sequence[Attempt]) -> float:
    return fmean(attempt.score or 0 for attempt in attempts)


# Writing


def log_traces(chosen: Sequence[TracedAttempt], experiment_id: str, parent_id: str, sides: Mapping[str, str]) -> None:
    """Writes the traces that MLflow does not have yet, so that MLflow lists them in the order of `chosen`.

    `sides` maps a side to the id of its nested run. A trace appears in that run and in the parent run.
    """
    client = TracingClient()
    written = {}
    # One page holds all of a run's traces.
    for trace in client.search_traces(
        locations=[experiment_id], run_id=parent_id, max_results=500, include_spans=False
    ):
        written[_trace_id(parent_id, trace.info.tags)] = trace.info
    # MLflow lists the newest trace first, so they are written in reverse, a millisecond apart.
    first_ms = int(1000 * time.time()) - len(chosen)
    timed = list(enumerate(reversed(chosen), first_ms))
    for start in range(0, len(timed), TRACES_PER_CALL):
        batch = timed[start : start + TRACES_PER_CALL]
        traces = []
        with _looking_up_once(client.store):
            for time_ms, traced in batch:
                trace_id = _trace_id(parent_id, traced.tags)
                if trace_id not in written:
                    info = _trace_info(traced, trace_id, time_ms, experiment_id, parent_id)
                    written[trace_id] = client.start_trace(info)
                # Spans can be written twice. A trace with another id is from an earlier release, and has its own.
                if written[trace_id].trace_id == trace_id:
                    traces.append((written[trace_id], _spans(traced, trace_id, time_ms)))
        _log_spans(client, experiment_id, traces)
        for side, run_id in sides.items():
            of_side = [traced for _, traced in batch if traced.side == side]
            if ids := [written[_trace_id(parent_id, traced.tags)].trace_id for traced in of_side]:
                client.store.link_traces_to_run(ids, run_id)


@contextmanager
def _looking_up_once(store: Any) -> Iterator[None]:
    """Stops a database store from reading the experiment again for each trace, which is a quarter of its work."""
    look_up = store.get_experiment
    store.get_experiment = cache(look_up)
    try:
        yield
    finally:
        store.get_experiment = look_up


def _trace_id(parent_id: str, tags: Mapping[str, str]) -> str:
    """Returns the id for the trace with these tags. One with no `attempt` tag is a first attempt."""
    key = [parent_id, tags.get("side"), tags.get("split"), tags.get("case"), tags.get("attempt", "0")]
    return f"tr-{digest(key, 32)}"


def _trace_info(traced: TracedAttempt, trace_id: str, time_ms: int, experiment_id: str, parent_id: str) -> TraceInfo:
    """Returns a trace's row in MLflow's list. That hides tags by default, so the previews carry the key facts."""
    attempt = traced.attempt
    heading = f"{'✓' if attempt.passed else '✗'} {traced.side}"
    if attempt.attempt:
        heading += f" #{attempt.attempt + 1}"
    return TraceInfo(
        trace_id=trace_id,
        trace_location=TraceLocation.from_experiment_id(experiment_id),
        request_time=time_ms,
        execution_duration=0,
        state=TraceState.ERROR if attempt.error else TraceState.OK,
        # This is the same on every side, because MLflow uses it to pair the traces of two runs.
        request_preview=_preview(f"{attempt.id} · {as_text(_request(attempt))}"),
        response_preview=_preview(f"{heading} · {why_it_failed(attempt) or attempt.output or ''}"),
        trace_metadata={"mlflow.sourceRun": parent_id, "mlflow.trace_schema.version": "3"},
        tags=traced.tags | {"outcome": traced.outcome, "mlflow.traceName": _preview(f"{traced.side} {attempt.id}")},
        assessments=_scores(traced, trace_id) if traced.scored else [],
    )


def _scores(traced: TracedAttempt, trace_id: str) -> list[Any]:
    """Returns the case's overall score, and each metric's with the reason that it gave for the traced attempt."""
    code = AssessmentSource("CODE", "promptvet")
    # A verdict's gain is on the held-out cases alone, so their scores also get a column of their own.
    names = ["score", "held-out score"] if traced.split == "holdout" else ["score"]
    scores = [Feedback(name, _mean_score(traced.scored), source=code, trace_id=trace_id) for name in names]
    for name, metric in traced.attempt.metrics.items():
        label = f"metric {name}" if name in ("score", "held-out score") else safe_name(name).replace(".", "_")
        mean = fmean(attempt.metrics[name].score for attempt in traced.scored if name in attempt.metrics)
        source = AssessmentSource("LLM_JUDGE", ", ".join(metric.judges)) if metric.judges else code
        scores.append(Feedback(label, mean, source=source, trace_id=trace_id, rationale=storable(metric.reason)))
    return scores


def _spans(traced: TracedAttempt, trace_id: str, time_ms: int) -> list[Span]:
    """Returns a span for the attempt, and one inside it for each failed metric, which MLflow would otherwise hide."""
    attempt = traced.attempt
    spans: list[Span] = []

    def add(name: str, kind: str, outputs: Any, details: Mapping[str, Any]) -> None:
        attributes = {"mlflow.traceRequestId": trace_id, "mlflow.spanType": kind, "mlflow.spanOutputs": outputs}
        span = {
            "name": _preview(name),
            "trace_id": trace_id,
            "span_id": digest([trace_id, len(spans)], 16),
            "parent_span_id": spans[0].span_id if spans else None,
            "start_time_unix_nano": time_ms * 10**6,
            "end_time_unix_nano": time_ms * 10**6,
            "status": {"code": "STATUS_CODE_ERROR" if attempt.error else "STATUS_CODE_OK"},
            "attributes": {
                key: json.dumps(value, ensure_ascii=False) for key, value in {**attributes, **details}.items()
            },
        }
        spans.append(Span.from_dict(span))

    details = {"mlflow.spanInputs": _request(attempt), **attempt.model_dump(include={"expected", "messages", "data"})}
    if attempt.error:
        details["error"] = say(attempt.error, "en")
    add(f"{traced.side} {attempt.id}", "AGENT", attempt.output, details)
    for name, metric in attempt.metrics.items():
        if not metric.passed:
            reason = say(metric.reason, "en")
            outputs = {"score": metric.score, "reason": reason, "expected": attempt.expected}
            add(f"✗ {name}: {reason}" if reason else f"✗ {name}", "EVALUATOR", outputs, {})
    return spans


def _log_spans(client: TracingClient, experiment_id: str, traces: Sequence[tuple[TraceInfo, list[Span]]]) -> None:
    """Writes the traces' spans in one call. Databricks and some servers only take them as a file for each trace."""
    if not is_databricks(client.tracking_uri):
        try:
            client.log_spans(experiment_id, [span for _, spans in traces for span in spans])
            return
        except (NotImplementedError, MlflowException):
            if not client.tracking_uri.startswith("http"):
                raise
    for info, spans in traces:
        client._upload_trace_data(info, TraceData(spans))


def _request(attempt: Attempt) -> Any:
    return HIDDEN_INPUT if is_hidden(attempt) else attempt.input


def _preview(text: str) -> str:
    return storable(one_line(text)[:PREVIEW_CHARS])
