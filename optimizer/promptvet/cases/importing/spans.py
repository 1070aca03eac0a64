"""A trace's spans, whatever recorded them, and the case that they make."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from promptvet.cases.importing.chat_logs import REQUEST_KEYS, UnreadableReply, joined, recorded, replies_in, request_in
from promptvet.cases.importing.source import Fields, Item
from promptvet.errors import InputError
from promptvet_metrics.conversations import conversation_in, hides_call, text_of, to_openai_where_known
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import ToolCall, calls_in
from promptvet_metrics.values import as_text, from_cell, is_empty, quote

Kind = Literal["model", "tool", "retriever", "chain", "other"]
ANSWER_KEYS = ("output", "final_output", "final_answer", "answer", "response", "reply", "generation", "result")


@dataclass(frozen=True, eq=False)
class Span:
    """A span. A `chain` is a framework's graph or agent. `above` has the ids of the spans that it is within."""

    id: Any
    above: frozenset[Any]
    kind: Kind
    name: str
    input: Any
    output: Any
    error: str | None = None


def ancestors(span: Any, parents: dict[Any, Any]) -> frozenset[Any]:
    found = set()
    while (span := parents.get(span)) and span not in found:
        found.add(span)
    return frozenset(found)


def outermost(steps: Sequence[Span]) -> Span | None:
    """The program as a whole. If its own span has no input, the last that it called stands for it."""
    filled = [each for each in steps if each.input not in (None, {})]
    ids = {each.id for each in filled}
    tops = [each for each in filled if not each.above & ids]
    return next((each for each in reversed(tops) if each.kind not in ("tool", "retriever")), None)


def case_of_program(item: Item, program: Span, steps: Sequence[Span]) -> Fields:
    """Its other arguments become fields. Raises InputError."""
    arguments = Item(_arguments(program.input), item.input, None)
    only = list(arguments.values) if len(arguments.values) == 1 else []
    asked = request_in(arguments.take_input(*REQUEST_KEYS, *only))
    item.values = arguments.values | item.values
    inner = [each for each in steps if each is not program or each.kind == "model"]
    return recorded(
        item,
        asked,
        lambda: _reply_of_program(program, inner, item),
        lambda reply: _with_calls(reply, calls_made(inner)),
        context=_context(inner),
    )


def case_of_model(item: Item, last: Span, steps: Sequence[Span]) -> Fields:
    """`steps` are all that went into the answer which `last` gave. Raises InputError."""
    return recorded(
        item,
        request_in(last.input),
        lambda: replies_in(last.output),
        lambda reply: _with_calls(reply, calls_made(steps)),
        context=_context(steps),
    )


def _arguments(value: Any) -> Fields:
    arguments = dict(value) if isinstance(value, dict) and conversation_in(value) != [value] else {"input": value}
    arguments = {name: each for name, each in arguments.items() if each != [] and name != "self"}
    if isinstance(request := arguments.get("request"), dict):
        del arguments["request"]
        return arguments | request
    return arguments


def _reply_of_program(program: Span, steps: Sequence[Span], item: Item) -> list[Message]:
    state, given = program.output, program.input if isinstance(program.input, dict) else {}
    if program.kind != "chain" or not isinstance(state, dict):
        return replies_in(state)
    if conversation_in(state) and (reply := replies_in(state)) and reply[-1]["role"] != "user":
        return reply
    is_state = program.name == "LangGraph" or state.keys() & {"_state", *given}
    return replies_in(_answer_in(state, given, steps, item) if is_state else state)


def _answer_in(state: Fields, given: Fields, steps: Sequence[Span], item: Item) -> Any:
    """A graph returns all its state: what it was given, its working, and somewhere its answer."""
    new = {key: each for key, each in state.items() if each != given.get(key) and not is_empty(each)}
    new = {key: each for key, each in new.items() if not key.startswith("_") and key != "messages"}
    said = [text_of(each) for step in steps if step.kind == "model" for each in _reply_of_model(step)][-1:]
    keys = [key for key in ANSWER_KEYS if key in new] or [key for key in new if new[key] in said]
    if not keys and len(new) != 1:
        raise UnreadableReply(f"is a graph's state, with no key that is clearly the answer: {quote(list(state), 100)}")
    answer = new.pop((keys or list(new))[0])
    if any(hides_call({key: new[key]}) for key in new) and not calls_made(steps):
        raise UnreadableReply(f"may hold tool calls that no span records: {quote(new, 100)}")
    item.lost += [f"the rest of the graph's state: {', '.join(new)}"] * bool(new)
    return answer


def _reply_of_model(step: Span) -> list[Message]:
    """What cannot be read matters only if it may be a call."""
    with suppress(UnreadableReply):
        if conversation_in(step.output) or not hides_call(step.output):
            return replies_in(step.output)
    if hides_call(step.output) or (isinstance(step.output, str) and "tool" in step.output):
        raise UnreadableReply(f"may hold a tool call in an unknown shape: {quote(step.output, 100)}")
    return []


def tools_asked_for(step: Span) -> list[str]:
    with suppress(UnreadableReply):
        return [each.name for each in calls_in(_reply_of_model(step))]
    return []


def calls_made(steps: Sequence[Span]) -> list[ToolCall]:
    """In order, those that a model asked for and those that only a tool's span shows. Raises UnreadableReply."""
    calls: list[ToolCall] = []
    not_yet_run: list[ToolCall] = []
    # A client's method may call another that is traced too.
    wrappers = {span for each in steps if each.kind == "model" and each.output for span in each.above}
    for step in steps:
        if step.kind == "model" and step.id not in wrappers:
            _add_results(calls, step)
            asked = calls_in(_reply_of_model(step))
            calls += asked
            not_yet_run += asked
        elif step.kind == "tool":
            ran = ToolCall(step.name, step.input or {}, 0, step.id, _result_of(step))
            waiting = [each for each in not_yet_run if each.name == ran.name]
            if call := next((each for each in waiting if each.args == ran.args), next(iter(waiting), None)):
                not_yet_run = [each for each in not_yet_run if each is not call]
                call.result = ran.result
            else:
                calls.append(ran)
    return calls


def _add_results(calls: Sequence[ToolCall], step: Span) -> None:
    """A request to a model repeats the calls so far, each with its result."""
    with suppress(InputError):
        answered = calls_in(joined(request_in(step.input), [])[1])
        for call in [each for each in calls if each.result is None]:
            same = (each for each in answered if (each.id, each.name, each.args) == (call.id, call.name, call.args))
            call.result = next((each.result for each in same), None)


def _result_of(step: Span) -> Message:
    if step.error:
        return {"content": as_text({"error": step.error})}
    # LangChain's tools return a message.
    read = to_openai_where_known([step.output]) if isinstance(step.output, dict) else []
    if len(read) == 1 and read[0].get("role") == "tool":
        return read[0]
    return {"content": "" if step.output is None else as_text(step.output)}


def _with_calls(reply: list[Message], calls: Sequence[ToolCall]) -> list[Message]:
    """Adds the calls that the reply does not show, such as those of an agent within the agent."""
    shown = calls_in(reply)
    unmatched = Counter(each.name for each in shown)
    is_shown = {id(call): any((each.name, each.args) == (call.name, call.args) for each in shown) for call in calls}
    missing = set()
    for call in sorted(calls, key=lambda each: not is_shown[id(each)]):
        unmatched[call.name] -= 1
        if unmatched[call.name] < 0:
            missing.add(id(call))
    added = [each for call in calls if id(call) in missing for each in _as_messages(call)]
    end = len(reply) - bool(reply and reply[-1]["role"] == "assistant")
    return reply[:end] + added + reply[end:]


def _as_messages(call: ToolCall) -> Iterator[Message]:
    call_id = call.id or call.name
    yield {"role": "assistant", "tool_calls": [{"id": call_id, "name": call.name, "args": call.args}]}
    if call.result is not None:
        yield {**call.result, "role": "tool", "tool_call_id": call_id}


def _context(steps: Sequence[Span]) -> list[Any] | None:
    results = [from_cell(each.output) for each in steps if each.kind == "retriever" and each.output]
    found = [each for result in results for each in (result if isinstance(result, list) else [result])]
    return [each.get("page_content", each) if isinstance(each, dict) else each for each in found] or None
