"""Turns the spans of a trace into a recorded case. `traces` parses the spans from MLflow's and OpenTelemetry's files.

A trace is the record of one request, and a span is one operation in it. The case is built either from the outermost
span (`case_of_program`) or from the last model call (`case_of_model`). The other spans add the tool calls, and the
retrieved documents as `context`. For example:

    answer(question="Where is order 7?") -> "In Leeds."      the case's input, and the end of its output
        track(order=7) -> "Leeds"                            a tool call and its result, earlier in the output

A graph is a program in a framework such as LangGraph. Its output is its whole state, in which the answer is one key.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from promptvet.cases.importing.chat_logs import (
    REQUEST_KEYS,
    UnreadableReply,
    recorded_case,
    replies_in,
    request_in,
    split_exchange,
)
from promptvet.cases.importing.source import Fields, ImportedRow
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.conversations import conversation_in, hides_call, text_of, to_openai_where_known
from promptvet_metrics.records import Message, as_text, from_cell, is_empty, quote, wrap_in_list
from promptvet_metrics.tool_calls import ToolCall, calls_in

SpanKind = Literal["model", "tool", "retriever", "chain", "other"]
"""What a span recorded. A `chain` is a framework's graph or agent."""

# The keys under which a graph's state usually holds its answer, most likely first.
ANSWER_KEYS = ("output", "final_output", "final_answer", "answer", "response", "reply", "generation", "result")


@dataclass(frozen=True, eq=False)
class Span:
    """One operation in a trace, such as a model call. `ancestors` has the ids of the spans that it is within."""

    id: Any
    ancestors: frozenset[Any]
    kind: SpanKind
    name: str
    input: Any
    output: Any
    error: str | None = None


def ancestor_ids(span_id: Any, parents: dict[Any, Any]) -> frozenset[Any]:
    """Returns the ids of a span's ancestors, given each span's parent. A cycle ends the walk."""
    ancestors = set()
    parent = parents.get(span_id)
    while parent and parent not in ancestors:
        ancestors.add(parent)
        parent = parents.get(parent)
    return frozenset(ancestors)


def program_span(spans: Sequence[Span]) -> Span | None:
    """Returns the span of the program as a whole: the outermost one with an input, or the last of several.

    A tool or a retriever is never the program. Returns None if no other span has an input.
    """
    with_input = [span for span in spans if span.input not in (None, {})]
    ids = {span.id for span in with_input}
    outermost = [span for span in with_input if not span.ancestors & ids]
    return next((span for span in reversed(outermost) if span.kind not in ("tool", "retriever")), None)


def case_of_program(item: ImportedRow, program: Span, spans: Sequence[Span]) -> Fields:
    """Returns the case for one run of a program. Its arguments other than the input become fields.

    Raises InputError if the input cannot be read.
    """
    arguments = ImportedRow(_arguments(program.input), item.input, None)
    only_argument = list(arguments.values) if len(arguments.values) == 1 else []
    request = request_in(arguments.take_input(*REQUEST_KEYS, *only_argument))
    item.values = arguments.values | item.values
    steps = [span for span in spans if span is not program or span.kind == "model"]
    return recorded_case(
        item,
        request,
        read_reply=lambda: _reply_of_program(program, steps, item),
        complete_reply=lambda reply: _with_calls(reply, _tool_calls(steps)),
        context=_retrieved_documents(steps),
    )


def case_of_model(item: ImportedRow, last_call: Span, spans: Sequence[Span]) -> Fields:
    """Returns the case for the answer that a model gave in `last_call`. `spans` are all that went into that answer.

    Raises InputError if the request cannot be read.
    """
    return recorded_case(
        item,
        request_in(last_call.input),
        read_reply=lambda: replies_in(last_call.output),
        complete_reply=lambda reply: _with_calls(reply, _tool_calls(spans)),
        context=_retrieved_documents(spans),
    )


def tools_requested(model_call: Span) -> list[str]:
    """Returns the names of the tools that a model asked for. A reply that cannot be read asked for none."""
    with suppress(UnreadableReply):
        return [call.name for call in calls_in(_reply_of_model(model_call))]
    return []


def _arguments(span_input: Any) -> Fields:
    """Returns a traced function's arguments by name, with those inside a `request` argument unpacked."""
    is_named = isinstance(span_input, dict) and conversation_in(span_input) != [span_input]
    named = span_input if is_named else {"input": span_input}
    arguments = {name: value for name, value in named.items() if value != [] and name != "self"}
    if isinstance(arguments.get("request"), dict):
        request = arguments.pop("request")
        arguments.update(request)
    return arguments


def _reply_of_program(program: Span, spans: Sequence[Span], item: ImportedRow) -> list[Message]:
    """Returns the program's reply. If the output is a graph's state, the answer is picked out of the state."""
    output = program.output
    if program.kind != "chain" or not isinstance(output, dict):
        return replies_in(output)
    if conversation_in(output):
        reply = replies_in(output)
        if reply and reply[-1]["role"] != "user":
            return reply
    inputs = program.input if isinstance(program.input, dict) else {}
    is_graph_state = program.name == "LangGraph" or output.keys() & {"_state", *inputs}
    return replies_in(_answer_in_state(output, inputs, spans, item) if is_graph_state else output)


def _answer_in_state(state: Fields, inputs: Fields, spans: Sequence[Span], item: ImportedRow) -> Any:
    """Finds the answer in a graph's state, which also holds the graph's inputs and intermediate results.

    Among the keys that the graph changed, the answer is one with a usual name, or else one that holds the model's last
    text, or else the only one. Raises UnreadableReply if there is none, or if the other keys may hide tool calls.
    """
    changed = {key: value for key, value in state.items() if value != inputs.get(key) and not is_empty(value)}
    results = {key: value for key, value in changed.items() if not key.startswith("_") and key != "messages"}
    model_texts = [text_of(message) for span in spans if span.kind == "model" for message in _reply_of_model(span)]

    answer_keys = [key for key in ANSWER_KEYS if key in results]
    if not answer_keys and model_texts:
        answer_keys = [key for key, value in results.items() if value == model_texts[-1]]
    if not answer_keys and len(results) == 1:
        answer_keys = list(results)
    if not answer_keys:
        raise UnreadableReply(Notice("importing.why_state", keys=quote(list(state), 100)))

    answer = results.pop(answer_keys[0])
    if any(hides_call({key: value}) for key, value in results.items()) and not _tool_calls(spans):
        raise UnreadableReply(Notice("importing.why_unrecorded_calls", text=quote(results, 100)))
    if results:
        item.lost.append(Notice("importing.part_state", keys=", ".join(results)))
    return answer


def _reply_of_model(model_call: Span) -> list[Message]:
    """Returns a model's reply, or [] if it cannot be read. Raises UnreadableReply if it may hide a tool call."""
    output = model_call.output
    with suppress(UnreadableReply):
        if conversation_in(output) or not hides_call(output):
            return replies_in(output)
    if hides_call(output) or (isinstance(output, str) and "tool" in output):
        raise UnreadableReply(Notice("importing.why_unknown_call", text=quote(output, 100)))
    return []


def _tool_calls(spans: Sequence[Span]) -> list[ToolCall]:
    """Returns all tool calls in order, with their results.

    A call may appear as a model's request, as a tool's span, or as both, and is listed once. Raises UnreadableReply if
    a model's reply may hide a call.
    """
    # One model call can make nested spans, when a traced client method calls another. Only the innermost counts.
    wrappers = {ancestor for span in spans if span.kind == "model" and span.output for ancestor in span.ancestors}
    calls: list[ToolCall] = []
    not_yet_run: list[ToolCall] = []
    for span in spans:
        if span.kind == "model" and span.id not in wrappers:
            _fill_in_results(calls, span)
            requested = calls_in(_reply_of_model(span))
            calls += requested
            not_yet_run += requested
        elif span.kind == "tool":
            executed = ToolCall(span.name, span.input or {}, 0, span.id, _tool_result(span))
            if request := _request_for(executed, not_yet_run):
                not_yet_run = [call for call in not_yet_run if call is not request]
                request.result = executed.result
            else:
                calls.append(executed)
    return calls


def _request_for(executed: ToolCall, requests: Sequence[ToolCall]) -> ToolCall | None:
    """Returns the first request for the same tool with the same arguments, or else the first for the same tool."""
    same_tool = [call for call in requests if call.name == executed.name]
    same_args = [call for call in same_tool if call.args == executed.args]
    return next(iter(same_args or same_tool), None)


def _fill_in_results(calls: Sequence[ToolCall], model_call: Span) -> None:
    """Fills in the missing results of `calls` from a later model request, whose history has the tools' results."""
    with suppress(InputError):
        _, steps_so_far = split_exchange(request_in(model_call.input), [])
        repeats = calls_in(steps_so_far)
        for call in calls:
            if call.result is None:
                identity = (call.id, call.name, call.args)
                results = (repeat.result for repeat in repeats if (repeat.id, repeat.name, repeat.args) == identity)
                call.result = next(results, None)


def _tool_result(span: Span) -> Message:
    if span.error:
        return {"content": as_text({"error": span.error})}
    # LangChain's tools return a message.
    messages = to_openai_where_known([span.output]) if isinstance(span.output, dict) else []
    if len(messages) == 1 and messages[0].get("role") == "tool":
        return messages[0]
    return {"content": "" if span.output is None else as_text(span.output)}


def _with_calls(reply: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """Returns the reply with the `calls` that it lacks, such as a sub-agent's, inserted before the final answer."""
    added = [message for call in _calls_not_shown(reply, calls) for message in _as_messages(call)]
    if reply and reply[-1]["role"] == "assistant":
        return [*reply[:-1], *added, reply[-1]]
    return reply + added


def _calls_not_shown(reply: list[Message], calls: Sequence[ToolCall]) -> list[ToolCall]:
    """Returns the `calls` that the reply lacks.

    Each call in the reply cancels one of `calls` to the same tool, preferably one with the same arguments.
    """
    shown = calls_in(reply)
    shown_with_args = [(call.name, call.args) for call in shown]
    exact_matches_first = sorted(calls, key=lambda call: (call.name, call.args) not in shown_with_args)
    unpaired = Counter(call.name for call in shown)
    left_over = set()
    for call in exact_matches_first:
        if unpaired[call.name]:
            unpaired[call.name] -= 1
        else:
            left_over.add(id(call))
    return [call for call in calls if id(call) in left_over]


def _as_messages(call: ToolCall) -> Iterator[Message]:
    call_id = call.id or call.name
    yield {"role": "assistant", "tool_calls": [{"id": call_id, "name": call.name, "args": call.args}]}
    if call.result is not None:
        yield {**call.result, "role": "tool", "tool_call_id": call_id}


def _retrieved_documents(spans: Sequence[Span]) -> list[Any] | None:
    documents = []
    for span in spans:
        if span.kind == "retriever" and span.output:
            output = from_cell(span.output)
            for document in wrap_in_list(output):
                documents.append(document.get("page_content", document) if isinstance(document, dict) else document)
    return documents or None
