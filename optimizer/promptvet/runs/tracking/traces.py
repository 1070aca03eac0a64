"""Writes cases as MLflow traces with their scores, in the order in which a person should meet them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import mlflow
from mlflow.entities import AssessmentSource

from promptvet.records import Attempt, attempts_by_id
from promptvet.results import EvalResult
from promptvet.runs.journal.records import Run
from promptvet.runs.tracking.layout import TrialRank, safe_name
from promptvet_metrics.values import as_text, one_line

MOST_PER_SIDE = 200
OUTCOMES = ("vetoed", "broken", "error", "failed", "failed a metric", "passed")
"""Worst first. A `broken` case is one that the baseline passed. One that `failed a metric` still passed as a whole."""


@dataclass(frozen=True)
class Traced:
    side: str
    split: str
    case: Attempt
    baseline_passed: bool = False

    @property
    def outcome(self) -> str:
        case = self.case
        if case.vetoes:
            return "vetoed"
        if case.error:
            return "error"
        if not case.passed:
            return "broken" if self.baseline_passed else "failed"
        return "passed" if all(mark.passed for mark in case.metrics.values()) else "failed a metric"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.side, self.case.id, str(self.case.attempt)


def to_trace(run: Run, standings: Sequence[TrialRank], later_failures: Sequence[Attempt] = ()) -> list[Traced]:
    """Failures first, and the winner's before the baseline's. `later_failures` lie beyond the run's cases."""
    if isinstance(run.result, EvalResult):
        return _worst_first("baseline", {run.result.split: [*run.result.cases, *later_failures]}, {})
    assert run.findings
    splits = {"holdout": run.findings.holdout, "train": run.findings.train}
    before, after = (
        {name: each[side].attempts if side in each else [] for name, each in splits.items()}
        for side in ("baseline", "winner")
    )
    chosen = _worst_first("winner", after, before)
    for best in [each.trial for each in standings if each.role == "best"]:
        chosen += _worst_first("best", {"train": best.cases}, before)
    chosen += _worst_first("baseline", before, {})
    return sorted(chosen, key=lambda each: each.outcome == "passed")


def _worst_first(
    side: str, splits: Mapping[str, Sequence[Attempt]], baseline: Mapping[str, Sequence[Attempt]]
) -> list[Traced]:
    """Each case's worst attempt, and its other attempts that failed. Those give way to another case's failure."""
    found: list[tuple[bool, Traced]] = []
    for split, cases in splits.items():
        before = attempts_by_id(baseline.get(split, []))
        for name, attempts in attempts_by_id(cases).items():
            passed = name in before and all(each.passed for each in before[name])
            worst, *others = sorted((Traced(side, split, each, passed) for each in attempts), key=_severity)
            found += [(False, worst), *((True, each) for each in others if not each.case.passed)]
    found.sort(key=lambda each: (bool(each[1].case.passed), each[0], OUTCOMES.index(each[1].outcome)))
    return [each for _, each in found[:MOST_PER_SIDE]]


def _severity(traced: Traced) -> tuple[int, float]:
    return OUTCOMES.index(traced.outcome), traced.case.score or 0


MOST_LINKS = 100
PREVIEW_CHARS = 200


def log_traces(chosen: Sequence[Traced], experiment: str, parent: str, runs: Mapping[str, str]) -> None:
    """Each trace shows in the `parent` run, and in its side's among `runs`. Skips those that MLflow has already."""
    mlflow.set_experiment(experiment_id=experiment)
    written = mlflow.search_traces(locations=[experiment], run_id=parent, return_type="list", include_spans=False)
    ids = {_key(each.info.tags): each.info.trace_id for each in written}
    # MLflow lists the newest first, by the millisecond.
    for each in reversed(chosen):
        if each.key not in ids:
            ids[each.key] = _log(each, parent)
            time.sleep(0.001)
    mlflow.flush_trace_async_logging()
    for side, run in runs.items():
        own = [ids[each.key] for each in chosen if each.side == side]
        for start in range(0, len(own), MOST_LINKS):
            mlflow.MlflowClient().link_traces_to_run(own[start : start + MOST_LINKS], run)


def _key(tags: Mapping[str, str]) -> tuple[str, str, str]:
    """The first release traced only first attempts, and gave them no number."""
    return tags.get("side", ""), tags.get("case", ""), tags.get("attempt", "0")


def _log(traced: Traced, parent: str) -> str:
    case, side = traced.case, traced.side
    tags = {"side": side, "split": traced.split, "case": case.id, "attempt": str(case.attempt)}
    mark, attempt = "✓" if case.passed else "✗", f" #{case.attempt + 1}" * bool(case.attempt)
    with mlflow.start_span(f"{side} {case.id}", "AGENT") as span:
        span.set_inputs(case.input)
        span.set_outputs(case.output)
        span.set_attributes({"expected": case.expected, "messages": case.messages, "data": case.data})
        # The list of traces shows no tag until one is chosen, so the previews say what matters.
        # The request's is the same on both sides, as MLflow pairs two runs' traces by it.
        mlflow.update_current_trace(
            tags=tags | {"outcome": traced.outcome},
            metadata={"mlflow.sourceRun": parent},
            request_preview=_preview(f"{case.id} · {as_text(case.input)}"),
            response_preview=_preview(f"{mark} {side}{attempt} · {case.why or case.output or ''}"),
        )
        if case.error:
            span.set_status("ERROR")
            span.set_attribute("error", case.error)
        else:
            _log_scores(traced, span.trace_id)
    return str(span.trace_id)


def _preview(text: str) -> str:
    return one_line(text)[:PREVIEW_CHARS]


def _log_scores(traced: Traced, trace: str) -> None:
    case, source = traced.case, AssessmentSource("CODE", "promptvet")
    mlflow.log_feedback(trace_id=trace, name="score", value=case.score, source=source)
    for name, mark in case.metrics.items():
        label = safe_name(name).replace(".", "_") if name != "score" else "metric score"
        scorer = AssessmentSource("LLM_JUDGE", ", ".join(mark.judges)) if mark.judges else source
        mlflow.log_feedback(trace_id=trace, name=label, value=mark.score, rationale=mark.reason, source=scorer)
        if not mark.passed:
            # A trace's page keeps its scores behind a button, and calls any trace without an error a success.
            with mlflow.start_span(_preview(f"✗ {name}: {mark.reason}"), "EVALUATOR") as span:
                span.set_outputs({"score": mark.score, "reason": mark.reason, "expected": case.expected})
