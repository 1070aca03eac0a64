"""The baseline's and the winner's cases as MLflow traces, with their scores."""

from collections.abc import Iterator

import mlflow
from mlflow.entities import AssessmentSource

from promptvet.journal.records import Run
from promptvet.results import CaseResult, EvalResult
from promptvet.tracking.layout import safe_name

MOST_PER_SIDE = 200


def log_traces(run: Run, experiment: str, parent: str) -> None:
    """Skips the traces that an interrupted earlier try wrote."""
    mlflow.set_experiment(experiment_id=experiment)
    written = mlflow.search_traces(locations=[experiment], run_id=parent, return_type="list", include_spans=False)
    done = {(each.info.tags.get("side"), each.info.tags.get("case")) for each in written}
    for side, split, case in _chosen(run):
        if (side, case.id) not in done:
            _log(side, split, case, parent)
    mlflow.flush_trace_async_logging()


def _chosen(run: Run) -> Iterator[tuple[str, str, CaseResult]]:
    """Each case's first attempt, held-out cases first."""
    sides: dict[str, list[tuple[str, CaseResult]]] = {}
    if isinstance(run.result, EvalResult):
        sides["baseline"] = [(run.result.split, case) for case in run.result.cases]
    elif run.findings:
        for split, by_side in (("holdout", run.findings.holdout), ("train", run.findings.train)):
            for side, cases in by_side.items():
                sides.setdefault(side, []).extend((split, case) for case in cases)
    for side, found in sides.items():
        firsts = [(side, split, case) for split, case in found if case.attempt == 0]
        yield from firsts[:MOST_PER_SIDE]


def _log(side: str, split: str, case: CaseResult, parent: str) -> None:
    source = AssessmentSource("CODE", "promptvet")
    with mlflow.start_span(f"{side} {case.id}", "AGENT") as span:
        span.set_inputs(case.input)
        span.set_outputs(case.output)
        span.set_attributes({"expected": case.expected, "messages": case.messages, "data": case.data})
        tags = {"side": side, "split": split, "case": case.id}
        mlflow.update_current_trace(tags=tags, metadata={"mlflow.sourceRun": parent})
        if case.error:
            span.set_status("ERROR")
            span.set_attribute("error", case.error)
            return
        mlflow.log_feedback(trace_id=span.trace_id, name="score", value=case.score, source=source)
        for name, mark in case.metrics.items():
            label = safe_name(name).replace(".", "_") if name != "score" else "metric score"
            scorer = AssessmentSource("LLM_JUDGE", ", ".join(mark.judges)) if mark.judges else source
            mlflow.log_feedback(
                trace_id=span.trace_id, name=label, value=mark.score, rationale=mark.reason, source=scorer
            )
