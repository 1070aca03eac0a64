"""Imports trace files for `cases import`: first MLflow's, and then OpenTelemetry's (OTLP JSON).

This file parses both formats into `Span` objects, from which `spans` builds the cases.

An MLflow trace makes one case. An OTLP trace makes one case for each exchange: a question, with all the calls that went
into its answer. Model calls are in the same exchange if their user messages are the same:

    model("Where is order 7?") -> call track; track() -> "Leeds"; model("Where is order 7?", ...) -> "In Leeds."
    model("Summarise this chat") -> "..."

The first line is one exchange, and the second is another.
"""

import base64
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from promptvet.cases.files import Row
from promptvet.cases.importing import conventions
from promptvet.cases.importing.chat_logs import request_in
from promptvet.cases.importing.source import Fields, ImportedRow, container_place
from promptvet.cases.importing.spans import (
    Span,
    SpanKind,
    ancestor_ids,
    case_of_model,
    case_of_program,
    program_span,
    tools_requested,
)
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.conversations import text_of
from promptvet_metrics.records import from_cell, parse_json

# The kind of span for each of MLflow's span types.
MLFLOW_KINDS: dict[str, SpanKind] = {
    "CHAT_MODEL": "model",
    "LLM": "model",
    "TOOL": "tool",
    "RETRIEVER": "retriever",
    "CHAIN": "chain",
    "AGENT": "chain",
}


def mlflow_traces(rows: list[Row]) -> Iterator[Row]:
    """Yields a row for each trace. A file may list them under `traces`."""
    for row in rows:
        traces = row.values.get("traces") if isinstance(row.values, dict) else None
        if isinstance(traces, list):
            yield from (Row(f"{container_place(row)}: trace {number}", trace) for number, trace in enumerate(traces, 1))
        else:
            yield row


def convert_mlflow(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for an MLflow trace. Raises InputError if it has no span with an input.

    The outermost span gives the input and the reply, and the others give the tool calls and the `context`.
    """
    trace = from_cell(item.take("trace")) or item.values
    spans = _mlflow_spans(trace.get("data", {}).get("spans") or [])
    if not spans:
        raise InputError(Notice("importing.row_no_spans"))
    program = program_span(spans)
    if not program:
        raise InputError(Notice("importing.row_no_span_input"))
    info = trace.get("info", {})
    user_tags = {name: tag for name, tag in (info.get("tags") or {}).items() if not name.startswith("mlflow.")}
    item.values = user_tags | {"id": info.get("trace_id") or info.get("request_id")} | _expectations(info)
    yield case_of_program(item, program, spans)


def _mlflow_spans(records: list[Fields]) -> list[Span]:
    """Returns the spans in the order that they started. Each fallback here is MLflow 2's name for the same thing."""
    records = sorted(records, key=lambda span: int(span.get("start_time_unix_nano") or span.get("start_time") or 0))
    ids = []
    parents = {}
    for number, record in enumerate(records):
        span_id = record.get("span_id") or record.get("context", {}).get("span_id") or f"#{number}"
        ids.append(span_id)
        parents[span_id] = record.get("parent_span_id") or record.get("parent_id")

    spans = []
    for span_id, record in zip(ids, records, strict=True):
        status = record.get("status") or {"code": record.get("status_code"), "message": record.get("status_message")}
        has_failed = "ERROR" in str(status.get("code"))
        span = Span(
            id=span_id,
            ancestors=ancestor_ids(span_id, parents),
            kind=MLFLOW_KINDS.get(_mlflow_attribute(record, "mlflow.spanType"), "other"),
            name=record.get("name", ""),
            input=_mlflow_attribute(record, "mlflow.spanInputs"),
            output=_mlflow_attribute(record, "mlflow.spanOutputs"),
            error=(status.get("message") or "failed") if has_failed else None,
        )
        spans.append(span)
    return spans


def _mlflow_attribute(record: Fields, key: str) -> Any:
    value: Any = (record.get("attributes") or {}).get(key)
    with suppress(ValueError, TypeError):
        return parse_json(value)
    return value


def _expectations(info: Fields) -> Fields:
    """Returns a trace's valid expectations. Their names start with `expected`, so they never reach the agent."""
    fields = {}
    for assessment in info.get("assessments") or []:
        expectation = assessment.get("expectation")
        if not expectation or not assessment.get("valid", True):
            continue
        suffix = assessment["assessment_name"].removeprefix("expected").strip("_")
        name = "expected" if suffix in ("", "response", "output") else f"expected_{suffix}"
        serialized = expectation.get("serialized_value", {}).get("value")
        fields[name] = expectation.get("value", from_cell(serialized))
    return fields


# The field in which `otlp_exchanges` hands an exchange to `convert_otlp`.
EXCHANGE_FIELD = "promptvet.exchange"
# An exporter writes the status of a failed span as the enum's number or as its name.
_OTLP_ERROR_CODES = (2, "STATUS_CODE_ERROR")


@dataclass
class _OtlpSpan:
    """A span as an OTLP file has it, or a model call that only log records show. `start` is in nanoseconds."""

    place: str
    id: Any
    parent: Any
    start: int
    attributes: Fields
    name: str = ""
    error: str | None = None
    events: list[conventions.Event] = field(default_factory=list)


class _TracedExchange(NamedTuple):
    """The span that gave an `answer`, its `original` as the file has it, and all the `spans` that went into it."""

    original: _OtlpSpan
    answer: Span
    spans: list[Span]


def otlp_exchanges(rows: list[Row]) -> Iterator[Row]:
    """Yields a row for each question that a trace put to a model, in the order that their answers started.

    Raises InputError if the file is not OTLP JSON, or records no model call.
    """
    traces: defaultdict[Any, list[_OtlpSpan]] = defaultdict(list)
    for trace_id, span in _otlp_spans(rows):
        traces[trace_id].append(span)
    exchanges: list[_TracedExchange] = []
    for spans in traces.values():
        exchanges += _exchanges(sorted(spans, key=lambda span: span.start))
    if not exchanges:
        file = container_place(rows[0]).removesuffix(":1")
        raise InputError(Notice("importing.no_model_calls", file=file))
    for exchange in sorted(exchanges, key=lambda exchange: exchange.original.start):
        fields = conventions.case_fields(exchange.original.attributes)
        yield Row(exchange.original.place, fields | {"id": exchange.original.id, EXCHANGE_FIELD: exchange})


def convert_otlp(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for a row of `otlp_exchanges`. Raises InputError if its messages were not captured."""
    exchange: _TracedExchange = item.values.pop(EXCHANGE_FIELD)
    if exchange.answer.kind != "model":
        yield case_of_program(item, exchange.answer, exchange.spans)
    elif _user_messages(exchange.answer) == ():
        raise InputError(Notice("importing.row_not_captured"))
    else:
        yield case_of_model(item, exchange.answer, exchange.spans)


def _exchanges(trace: Sequence[_OtlpSpan]) -> Iterator[_TracedExchange]:
    """Yields the exchanges of one trace. If no model call has content, the program's own span makes the only one."""
    parents = {original.id: original.parent for original in trace}
    originals: dict[Span, _OtlpSpan] = {}
    for original in trace:
        if span := _read_span(original, parents):
            originals[span] = original
    spans = list(originals)

    questions = {span: _user_messages(span) for span in spans if span.kind == "model"}
    # An agent's or a step's span may record messages as a model call does. If it has calls within it, it is not one.
    wrappers = {ancestor for span, question in questions.items() if question != () for ancestor in span.ancestors}
    for span in list(questions):
        if span.id in wrappers and not (originals[span].events or conventions.names_a_call(originals[span].attributes)):
            del questions[span]
    if all(question == () for question in questions.values()):
        program = program_span([span for span in spans if span.kind != "model"])
        if program:
            yield _TracedExchange(originals[program], program, spans)
            return
    for group in _group_by_question(spans, _without_empty_duplicates(questions)):
        # Each call of a tool loop repeats the one before it, so the last call has the whole exchange.
        last_call = next(span for span in reversed(group) if span in questions)
        yield _TracedExchange(originals[last_call], last_call, group)


_UserMessages = tuple[str, ...] | None


def _user_messages(model_call: Span) -> _UserMessages:
    """Returns the texts of the user's messages in a model call's request.

    Returns () if the tracer captured no content, and None if there is content but no user message can be read.
    """
    if not model_call.input:
        return ()
    with suppress(InputError):
        messages = request_in(model_call.input)
        if not any(message.get("content") for message in messages):
            return ()
        return tuple(text_of(message) for message in messages if message["role"] == "user") or None
    return None


def _without_empty_duplicates(questions: dict[Span, _UserMessages]) -> dict[Span, _UserMessages]:
    """Drops each call without content that contains, or is inside, a call with content: it was traced twice."""
    with_content = [call for call, question in questions.items() if question != ()]
    content_ids = {call.id for call in with_content}
    content_ancestors = {ancestor for call in with_content for ancestor in call.ancestors}
    return {
        call: question
        for call, question in questions.items()
        if question != () or not (call.id in content_ancestors or call.ancestors & content_ids)
    }


def _group_by_question(spans: Sequence[Span], questions: dict[Span, _UserMessages]) -> list[list[Span]]:
    """Groups the model calls that answer the same question, together with their tool and retriever spans.

    A tool's span joins the question whose model call last requested that tool. An unrequested tool's span, or a
    retriever's, joins the next model call, or the last model call if none follows.
    """
    groups: defaultdict[Any, list[Span]] = defaultdict(list)
    question_by_tool: dict[str, Any] = {}
    unassigned: list[Span] = []
    question = None
    for span in spans:
        if span in questions:
            # A call whose question is unknown is a group of its own.
            question = questions[span] or span
            groups[question] += [*unassigned, span]
            unassigned = []
            question_by_tool |= dict.fromkeys(tools_requested(span), question)
        elif span.kind == "tool" and span.name in question_by_tool:
            groups[question_by_tool[span.name]].append(span)
        elif span.kind in ("tool", "retriever"):
            unassigned.append(span)
    if question is not None:
        groups[question] += unassigned
    return list(groups.values())


def _read_span(original: _OtlpSpan, parents: dict[Any, Any]) -> Span | None:
    """Returns what the span's attributes say, or None for a span that has no part in an answer."""
    attributes = original.attributes
    kind = "model" if original.events else conventions.span_kind(attributes)
    if not kind:
        return None
    if kind == "model":
        span_input, span_output = conventions.request_and_reply(attributes, original.events)
    else:
        span_input, span_output = conventions.input_and_output(attributes)
    name = conventions.first_of(attributes, conventions.TOOL_NAME_KEYS) or original.name.removeprefix("execute_tool ")
    return Span(original.id, ancestor_ids(original.id, parents), kind, name, span_input, span_output, original.error)


def _otlp_spans(rows: list[Row]) -> Iterator[tuple[Any, _OtlpSpan]]:
    """Yields (trace id, span) for every span in the file.

    Some tracers put a model call's messages in log records. Those become events of the span that they refer to, which
    is yielded once for each logged call. If the file lacks that span, the logged call is yielded as a span itself.
    """
    spans: dict[tuple[Any, Any], _OtlpSpan] = {}
    for row in rows:
        for resource_attributes, record in _records(row, "Spans", "spans"):
            span = _parse_span(row, record, resource_attributes)
            spans[record.get("traceId"), span.id or len(spans)] = span

    for (trace_id, span_id), calls in _logged_calls(rows).items():
        owning_span = spans.pop((trace_id, span_id), None)
        for call in calls:
            if owning_span:
                start = call.start if len(calls) > 1 else owning_span.start
                yield trace_id, replace(owning_span, start=start, events=owning_span.events + call.events)
            else:
                yield trace_id, call
    for (trace_id, _), span in spans.items():
        yield trace_id, span


def _parse_span(row: Row, record: Fields, resource_attributes: Fields) -> _OtlpSpan:
    status = record.get("status") or {}
    events = [(event.get("name") or "", _attributes(event)) for event in record.get("events") or []]
    return _OtlpSpan(
        place=_place(row, record),
        id=record.get("spanId"),
        parent=record.get("parentSpanId"),
        start=int(record.get("startTimeUnixNano") or 0),
        attributes=resource_attributes | _attributes(record),
        name=record.get("name") or "",
        error=(status.get("message") or "failed") if status.get("code") in _OTLP_ERROR_CODES else None,
        events=[(name, attributes) for name, attributes in events if name.startswith("gen_ai.")],
    )


def _logged_calls(rows: list[Row]) -> dict[tuple[Any, Any], list[_OtlpSpan]]:
    """Returns the model calls that log records show, by trace id and span id. In a span, each reply ends a call."""
    entries = [(row, *entry) for row in rows for entry in _records(row, "Logs", "logRecords")]
    entries.sort(key=lambda entry: _log_time(entry[2]))

    calls_by_span: defaultdict[tuple[Any, Any], list[_OtlpSpan]] = defaultdict(list)
    for row, resource_attributes, record in entries:
        attributes = _attributes(record)
        body = from_cell(_value(record.get("body") or {}))
        name = str(record.get("eventName") or attributes.get("event.name"))
        if not name.startswith("gen_ai.") or name.startswith("gen_ai.evaluation"):
            continue
        span_id = record.get("spanId")
        calls = calls_by_span[record.get("traceId"), span_id]
        if not calls or not _continues(calls[-1], name):
            place = _place(row, record)
            calls.append(_OtlpSpan(place, span_id, None, _log_time(record), resource_attributes | attributes))
        calls[-1].events.append((name, attributes | (body if isinstance(body, dict) else {"content": body})))
    return calls_by_span


def _continues(call: _OtlpSpan, event_name: str) -> bool:
    """Returns whether an event belongs to the call before it: it is a choice, or that call has no reply yet."""
    last_event_name, _ = call.events[-1]
    return event_name == "gen_ai.choice" or last_event_name.endswith(".message")


def _log_time(record: Fields) -> int:
    return int(record.get("timeUnixNano") or 0) or int(record.get("observedTimeUnixNano") or 0)


def _place(row: Row, record: Fields) -> Notice:
    return Notice("phrase.place_span", file=container_place(row), id=str(record.get("spanId")))


def _records(row: Row, signal: str, records_key: str) -> Iterator[tuple[Fields, Fields]]:
    """Yields (resource attributes, record) for each of the "Spans" or "Logs", which OTLP nests in resources and scopes.

    Tempo calls the resources `batches`, or puts them under `trace`. Older versions of OTLP call a scope an
    instrumentation library. Raises InputError if the row is none of these.
    """
    export = row.values.get("trace", row.values) if isinstance(row.values, dict) else {}
    if not any(key.startswith("resource") or key == "batches" for key in export):
        raise InputError(Notice("importing.not_otlp", place=row.place))
    for resource in export.get(f"resource{signal}") or export.get("batches") or []:
        resource_attributes = _attributes(resource.get("resource") or {})
        for scope in resource.get(f"scope{signal}") or resource.get(f"instrumentationLibrary{signal}") or []:
            for record in scope.get(records_key) or []:
                ids = {key: _in_hex(record[key]) for key in ("traceId", "spanId", "parentSpanId") if key in record}
                yield resource_attributes, record | ids


def _in_hex(written_id: Any) -> Any:
    """Returns an id as OTLP JSON spells it. Tempo writes ids in base64, which for 8 or 16 bytes always ends in "="."""
    return base64.b64decode(written_id).hex() if str(written_id).endswith("=") else written_id


def _attributes(owner: Fields, key: str = "attributes") -> Fields:
    return {attribute["key"]: _value(attribute.get("value") or {}) for attribute in owner.get(key) or []}


def _value(typed: Fields) -> Any:
    """Returns the plain value of one of OTLP's typed values, such as `{"intValue": "3"}`."""
    if "arrayValue" in typed:
        return [_value(element) for element in typed["arrayValue"].get("values", [])]
    if "kvlistValue" in typed:
        return _attributes(typed["kvlistValue"], "values")
    if "intValue" in typed:
        return int(typed["intValue"])
    return next(iter(typed.values()), None)
