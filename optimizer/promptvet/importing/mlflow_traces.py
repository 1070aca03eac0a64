"""MLflow's traces, as `Trace.to_json` writes them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from promptvet.cases.tables import Row
from promptvet.errors import InputError
from promptvet.importing.source import Fields, Item, listed_under
from promptvet.importing.steps import Kind, Step, ancestors, case_of_program, outermost
from promptvet_metrics.values import from_cell, parse_json

KINDS: dict[str, Kind] = {
    "CHAT_MODEL": "model",
    "LLM": "model",
    "TOOL": "tool",
    "RETRIEVER": "retriever",
    "CHAIN": "chain",
    "AGENT": "chain",
}


def traces_in(rows: list[Row]) -> Iterator[Row]:
    return listed_under("traces", rows, "trace")


def convert(item: Item) -> Iterator[Fields]:
    """The outermost span gives the input and the reply, and the others the tool calls and the `context`."""
    trace = from_cell(item.take("trace")) or item.values
    if not (steps := _steps(trace.get("data", {}).get("spans") or [])):
        raise InputError("is not a trace with its spans. Write each one with `trace.to_json()`.")
    if not (program := outermost(steps)):
        raise InputError("has no agent's or model's span with an input. Call `set_inputs` on the outermost one.")
    info = trace.get("info", {})
    item.values = {name: tag for name, tag in (info.get("tags") or {}).items() if not name.startswith("mlflow.")}
    item.values |= {"id": info.get("trace_id") or info.get("request_id")} | _expectations(info)
    yield case_of_program(item, program, steps)


def _steps(spans: list[Fields]) -> list[Step]:
    """MLflow 2 has other names for a span's id, parent, time and status."""
    spans = sorted(spans, key=lambda each: int(each.get("start_time_unix_nano") or each.get("start_time") or 0))
    ids = [each.get("span_id") or each.get("context", {}).get("span_id") or f"#{n}" for n, each in enumerate(spans)]
    parents = {own: each.get("parent_span_id") or each.get("parent_id") for own, each in zip(ids, spans, strict=True)}
    steps = []
    for own, span in zip(ids, spans, strict=True):
        status = span.get("status") or {"code": span.get("status_code"), "message": span.get("status_message")}
        error = (status.get("message") or "failed") if "ERROR" in str(status.get("code")) else None
        kind, sides = KINDS.get(_attribute(span, "Type"), "other"), [_attribute(span, s) for s in ("Inputs", "Outputs")]
        steps.append(Step(own, ancestors(own, parents), kind, span.get("name", ""), sides[0], sides[1], error))
    return steps


def _attribute(span: Fields, name: str) -> Any:
    value = (span.get("attributes") or {}).get(f"mlflow.span{name}")
    with suppress(ValueError, TypeError):
        return parse_json(value)  # type: ignore[arg-type]
    return value


def _expectations(info: Fields) -> Fields:
    """Under names that start with `expected`, which never reach the agent."""
    found = {}
    for each in info.get("assessments") or []:
        if (expectation := each.get("expectation")) and each.get("valid", True):
            name = f"expected_{each['assessment_name'].removeprefix('expected').lstrip('_')}".rstrip("_")
            value = expectation.get("value", from_cell(expectation.get("serialized_value", {}).get("value")))
            found["expected" if name in ("expected_response", "expected_output") else name] = value
    return found
