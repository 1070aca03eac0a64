"""Reads traces in OTLP JSON, and as MLflow writes them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from promptvet.cases.importing import conventions
from promptvet.cases.importing.chat_logs import request_in
from promptvet.cases.importing.source import Fields, Item, listed_under
from promptvet.cases.importing.spans import (
    Kind,
    Span,
    ancestors,
    case_of_model,
    case_of_program,
    outermost,
    tools_asked_for,
)
from promptvet.cases.tables import Row
from promptvet.errors import InputError
from promptvet_metrics.conversations import text_of
from promptvet_metrics.values import from_cell, parse_json

EXCHANGE = "promptvet.exchange"


@dataclass
class _Span:
    place: str
    id: Any
    parent: Any
    start: int
    attributes: Fields
    name: str = ""
    error: str | None = None
    events: list[conventions.Event] = field(default_factory=list)


def exchanges_in(rows: list[Row]) -> Iterator[Row]:
    """A row for each question that a trace put to a model, in the order that they started."""
    traces: defaultdict[Any, list[_Span]] = defaultdict(list)
    for trace, span in _spans(rows):
        traces[trace].append(span)
    found = [each for spans in traces.values() for each in _exchanges(sorted(spans, key=lambda span: span.start))]
    if not found:
        file = rows[0].place.removesuffix(": case 1").removesuffix(":1")
        raise InputError(
            f"{file}: has no span or log record of a call to a model. "
            "Trace it with OpenTelemetry's GenAI conventions, OpenInference or Langfuse."
        )
    for span, step, steps in sorted(found, key=lambda each: each[0].start):
        yield Row(span.place, conventions.fields_of(span.attributes) | {"id": span.id, EXCHANGE: (step, steps)})


def convert_otlp(item: Item) -> Iterator[Fields]:
    step, steps = item.values.pop(EXCHANGE)
    if step.kind != "model":
        yield case_of_program(item, step, steps)
    elif _questions(step) == ():
        raise InputError(
            "has no messages. Turn on the capture of message content where it is traced, "
            "and export the log records to the same file as the spans."
        )
    else:
        yield case_of_model(item, step, steps)


def _exchanges(spans: Sequence[_Span]) -> Iterator[tuple[_Span, Span, list[Span]]]:
    """Each call of a tool loop repeats the one before it, so the last call for a question has the whole exchange."""
    parents = {each.id: each.parent for each in spans}
    span_of = {step: each for each in spans if (step := _step(each, parents))}
    questions = {each: _questions(each) for each in span_of if each.kind == "model"}
    with_content = [each for each in questions if questions[each] != ()]
    if not with_content and (program := outermost([each for each in span_of if each.kind != "model"])):
        yield span_of[program], program, list(span_of)
        return
    # Two instrumentors may record one call, and only one of them its content.
    ids, above = {each.id for each in with_content}, {span for each in with_content for span in each.above}
    models = {each for each in questions if questions[each] != () or not (each.id in above or each.above & ids)}
    groups: defaultdict[Any, list[Span]] = defaultdict(list)
    asking: dict[str, Any] = {}
    waiting: list[Span] = []
    key = None
    for step in span_of:
        if step in models:
            key = questions[step] or step
            groups[key] += [*waiting, step]
            waiting = []
            asking |= dict.fromkeys(tools_asked_for(step), key)
        elif step.kind == "tool" and step.name in asking:
            groups[asking[step.name]].append(step)
        elif step.kind in ("tool", "retriever"):
            waiting.append(step)
    for name, steps in groups.items():
        last = next(each for each in reversed(steps) if each.kind == "model")
        yield span_of[last], last, steps + waiting * (name == key)


def _questions(step: Span) -> tuple[str, ...] | None:
    """Empty if no content was captured. None if there is some, but no message of the user's can be read."""
    if not step.input:
        return ()
    with suppress(InputError):
        messages = request_in(step.input)
        if not any(each.get("content") for each in messages):
            return ()
        return tuple(text_of(each) for each in messages if each["role"] == "user") or None
    return None


def _step(span: _Span, parents: dict[Any, Any]) -> Span | None:
    attributes = span.attributes
    if not (kind := "model" if span.events else conventions.kind_of(attributes)):
        return None
    sides = (
        conventions.model_sides(attributes, span.events) if kind == "model" else conventions.program_sides(attributes)
    )
    name = conventions.first_of(attributes, conventions.TOOL_NAME_KEYS) or span.name.removeprefix("execute_tool ")
    return Span(span.id, ancestors(span.id, parents), kind, name, *sides, span.error)


def _spans(rows: list[Row]) -> Iterator[tuple[Any, _Span]]:
    """Each with its trace's id. Log records join their span, or stand for it where the file lacks it."""
    spans: dict[tuple[Any, Any], _Span] = {}
    for row in rows:
        if not isinstance(row.values, dict) or not any(key.startswith("resource") for key in row.values):
            raise InputError(f'{row.place}: has no "resourceSpans" or "resourceLogs". Export traces as OTLP JSON.')
        for shared, span in _listed(row, "resourceSpans", "scopeSpans", "spans"):
            status = span.get("status") or {}
            events = [(each.get("name") or "", _attributes(each)) for each in span.get("events") or []]
            spans[span.get("traceId"), span.get("spanId") or len(spans)] = _Span(
                place=_place(row, span),
                id=span.get("spanId"),
                parent=span.get("parentSpanId"),
                start=int(span.get("startTimeUnixNano") or 0),
                attributes=shared | _attributes(span),
                name=span.get("name") or "",
                error=(status.get("message") or "failed") if status.get("code") in (2, "STATUS_CODE_ERROR") else None,
                events=[each for each in events if each[0].startswith("gen_ai.")],
            )
    for key, calls in _logged_calls(rows).items():
        home = spans.pop(key, None)
        for call in calls:
            own = replace(home, events=home.events + call.events) if home else call
            yield key[0], replace(own, start=call.start) if len(calls) > 1 else own
    yield from ((trace, each) for (trace, _), each in spans.items())


def _logged_calls(rows: list[Row]) -> dict[tuple[Any, Any], list[_Span]]:
    """By trace and span. Where calls have no span of their own, a reply is what ends each."""
    records = [(row, *each) for row in rows for each in _listed(row, "resourceLogs", "scopeLogs", "logRecords")]
    found: defaultdict[tuple[Any, Any], list[_Span]] = defaultdict(list)
    for row, shared, record in sorted(records, key=lambda each: _time(each[2])):
        attributes, body = _attributes(record), from_cell(_value(record.get("body") or {}))
        name = str(record.get("eventName") or attributes.get("event.name"))
        if not name.startswith("gen_ai.") or name.startswith("gen_ai.evaluation"):
            continue
        calls = found[record.get("traceId"), record.get("spanId")]
        is_open = calls and (name == "gen_ai.choice" or calls[-1].events[-1][0].endswith(".message"))
        if not is_open:
            calls.append(_Span(_place(row, record), record.get("spanId"), None, _time(record), shared | attributes))
        calls[-1].events.append((name, attributes | (body if isinstance(body, dict) else {"content": body})))
    return found


def _time(record: Fields) -> int:
    return int(record.get("timeUnixNano") or 0) or int(record.get("observedTimeUnixNano") or 0)


def _place(row: Row, record: Fields) -> str:
    return f"{row.place.removesuffix(': case 1')}: span {record.get('spanId')}"


def _listed(row: Row, resources: str, scopes: str, items: str) -> Iterator[tuple[Fields, Fields]]:
    """Each item, after the attributes of its resource."""
    for resource in row.values.get(resources) or []:
        shared = _attributes(resource.get("resource") or {})
        yield from ((shared, each) for scope in resource.get(scopes) or [] for each in scope.get(items) or [])


def _attributes(owner: Fields, key: str = "attributes") -> Fields:
    return {each["key"]: _value(each.get("value") or {}) for each in owner.get(key) or []}


def _value(typed: Fields) -> Any:
    if "arrayValue" in typed:
        return [_value(each) for each in typed["arrayValue"].get("values", [])]
    if "kvlistValue" in typed:
        return _attributes(typed["kvlistValue"], "values")
    return int(typed["intValue"]) if "intValue" in typed else next(iter(typed.values()), None)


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


def convert_mlflow(item: Item) -> Iterator[Fields]:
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


def _steps(spans: list[Fields]) -> list[Span]:
    """MLflow 2 has other names for a span's id, parent, time and status."""
    spans = sorted(spans, key=lambda each: int(each.get("start_time_unix_nano") or each.get("start_time") or 0))
    ids = [each.get("span_id") or each.get("context", {}).get("span_id") or f"#{n}" for n, each in enumerate(spans)]
    parents = {own: each.get("parent_span_id") or each.get("parent_id") for own, each in zip(ids, spans, strict=True)}
    steps = []
    for own, span in zip(ids, spans, strict=True):
        status = span.get("status") or {"code": span.get("status_code"), "message": span.get("status_message")}
        error = (status.get("message") or "failed") if "ERROR" in str(status.get("code")) else None
        kind, sides = KINDS.get(_attribute(span, "Type"), "other"), [_attribute(span, s) for s in ("Inputs", "Outputs")]
        steps.append(Span(own, ancestors(own, parents), kind, span.get("name", ""), sides[0], sides[1], error))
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
