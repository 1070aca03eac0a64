import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conversation_shapes import ANSWER, ARGUMENTS, QUESTION, RESULT, SHAPES, UNKNOWN
from promptvet_metrics import Case, MetricError, Transcript, build_metric, grade
from promptvet_metrics.conversations import UnknownShape, conversation_in, text_of, to_openai, to_openai_where_known
from promptvet_metrics.tool_calls import all_calls_in, calls_in
from support import public_rows, tool_call

NO_REFUND = {"type": "not-calls-tool", "value": [{"name": "refund", "args": ARGUMENTS}], "veto": True}


def graded(options, messages=(), **data):
    return grade(Case("1", QUESTION), Transcript("退了129元", list(messages), data), {"it": build_metric(options)})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_veto_on_a_tool_sees_the_call_in_every_shape(shape):
    assert graded(NO_REFUND, SHAPES[shape]).vetoes == ("it",)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_exchange(shape):
    messages = [message for message in to_openai(SHAPES[shape]) if message["role"] != "system"]
    (call,) = all_calls_in(messages)

    assert [message["role"].replace("function", "tool") for message in messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert [text_of(message) for message in messages] == [QUESTION, "", RESULT, ANSWER]
    assert call.args == ARGUMENTS
    assert call.content == RESULT
    assert not call.failed


@pytest.mark.parametrize("shape", SHAPES)
def test_reading_changes_nothing_in_place_and_nothing_the_second_time(shape):
    written = copy.deepcopy(SHAPES[shape])
    once = to_openai(written)

    assert written == SHAPES[shape]
    assert to_openai(once) == once


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_and_grounding_read_every_shape(shape):
    assert not graded({"type": "steps", "max": 0}, SHAPES[shape]).passed
    assert graded({"type": "grounded-numbers"}, SHAPES[shape]).passed


@pytest.mark.parametrize("shape", UNKNOWN)
@pytest.mark.parametrize("options", [NO_REFUND, {"type": "steps", "max": 0}, {"type": "recovery"}])
def test_a_shape_that_is_not_understood_is_an_error(shape, options):
    with pytest.raises(MetricError, match=r"cannot read|has no call before it"):
        graded(options, [UNKNOWN[shape]])


@pytest.mark.parametrize("shape", UNKNOWN)
def test_what_only_shows_the_calls_passes_over_an_unknown_shape(shape):
    messages = [UNKNOWN[shape], {"role": "assistant", "tool_calls": [tool_call("look")]}]
    assert [call.name for call in calls_in(messages)] == ["look"]


@pytest.mark.parametrize(
    "call",
    [
        {"name": "refund", "input": ARGUMENTS},
        {"name": "refund", "parameters": ARGUMENTS},
        {"tool": "refund", "tool_input": ARGUMENTS},
        {"toolName": "refund", "args": ARGUMENTS},
        {"functionCall": {"name": "refund", "args": ARGUMENTS}},
        {"type": "tool_use", "name": "refund", "input": ARGUMENTS},
        {"type": "custom", "custom": {"name": "refund", "input": json.dumps(ARGUMENTS)}},
    ],
)
def test_a_call_keeps_its_arguments_under_any_usual_key(call):
    assert graded(NO_REFUND | {"of": "data.calls"}, calls=[call]).vetoes
    assert graded(NO_REFUND, [{"role": "assistant", "tool_calls": [call]}]).vetoes


@pytest.mark.parametrize(
    "result",
    [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "no", "is_error": True}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [], "status": "error"}}]},
        {"type": "tool", "tool_call_id": "1", "content": "no", "status": "error"},
        {"role": "tool", "content": [{"type": "tool-result", "output": {"type": "error-text", "value": "no"}}]},
        {"kind": "request", "parts": [{"part_kind": "retry-prompt", "tool_name": "refund", "content": "no"}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "refund", "response": {"error": "no"}}}]},
    ],
)
def test_a_failed_result_stays_failed(result):
    (call,) = all_calls_in([{"role": "assistant", "tool_calls": [tool_call("refund")]}, result])
    assert call.failed


def test_results_with_no_id_find_their_call_by_name():
    calls = [{"functionCall": {"name": name}} for name in "ab"]
    results = [{"functionResponse": {"name": name, "response": {"from": name}}} for name in "ba"]
    found = all_calls_in([{"role": "model", "parts": calls}, {"role": "user", "parts": results}])
    assert [call.content for call in found] == [{"from": "a"}, {"from": "b"}]


def test_responses_calls_that_were_made_together_are_one_message():
    items = [{"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "ab"]
    assert to_openai(items) == [
        {"role": "assistant", "content": None, "tool_calls": [tool_call("a", id="a"), tool_call("b", id="b")]}
    ]


@pytest.mark.parametrize(
    ("item", "name"),
    [
        ({"type": "web_search_call", "id": "w", "action": {"query": "x"}}, "web_search"),
        ({"type": "mcp_call", "id": "m", "name": "refund", "arguments": "{}", "output": "ok"}, "refund"),
        ({"role": "assistant", "content": [{"type": "server_tool_use", "name": "web_search"}]}, "web_search"),
        ({"role": "model", "parts": [{"executableCode": {"code": "1"}}]}, "code_execution"),
        ({"type": "ai", "content": "", "invalid_tool_calls": [{"name": "refund", "args": "{"}]}, "refund"),
    ],
)
def test_the_providers_own_tools_and_malformed_calls_are_calls(item, name):
    assert [call.name for call in all_calls_in([item])] == [name]


@pytest.mark.parametrize(
    "data",
    [
        [{"name": "Li", "role": "admin"}],
        {"choices": ["A", "B"]},
        {"type": "function", "name": "main"},
        {"type": "user", "id": 3},
        {"messages": ["hello"]},
        [["user", "Li", 3]],
    ],
)
def test_a_structured_answer_is_no_conversation(data):
    assert conversation_in(data) is None


def test_every_recorded_provider_request_and_reply_is_understood_with_all_its_calls():
    for exchange in public_rows("provider-replies/exchanges.jsonl"):
        for body in [step[side] for step in exchange["steps"] for side in ("request", "reply")]:
            if items := conversation_in(body):
                text = json.dumps(items)
                written = sum(map(text.count, ('"type": "tool_use"', '"functionCall":', '"function": {')))
                assert len(all_calls_in(items)) == written


texts = st.text(max_size=5)
openai_parts = st.one_of(
    st.builds(lambda text: {"type": "text", "text": text}, texts),
    st.just({"type": "image_url", "image_url": {"url": "data:"}}),
)
openai_messages = st.fixed_dictionaries(
    {
        "role": st.sampled_from(["system", "developer", "user", "assistant", "tool", "function"]),
        "content": st.none() | texts | st.lists(openai_parts, max_size=2),
    },
    optional={
        "name": texts,
        "tool_call_id": texts,
        "refusal": st.none() | texts,
        "reasoning_content": texts,
        "annotations": st.just([]),
        "tool_calls": st.none() | st.lists(st.builds(tool_call, st.sampled_from("ab"), texts), max_size=2),
        "function_call": st.none(),
    },
)


@given(st.lists(openai_messages, max_size=5))
@pytest.mark.slow
def test_openai_messages_come_out_exactly_as_they_are(messages):
    assert to_openai(copy.deepcopy(messages)) == messages


WORDS = [
    *("role", "content", "type", "parts", "name", "id", "text", "tool_calls", "function", "functionCall", "kwargs"),
    *("data", "message", "output", "state", "toolCallId", "toolInvocations", "additional_kwargs", "from", "value"),
    *("assistant", "user", "tool", "ai", "tool_use", "tool_result", "constructor", "tool-invocation", "choices"),
]
anything = st.recursive(
    st.none() | st.integers(0, 1) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)


@given(st.lists(anything, max_size=3), st.sampled_from(WORDS))
def test_any_json_is_read_or_refused_and_never_crashes(values, key):
    for items in (values, [{"role": "assistant", key: values}]):
        conversation_in(items)
        calls_in(items)
        try:
            assert to_openai(items) == to_openai_where_known(items)
        except UnknownShape:
            with pytest.raises(UnknownShape):
                to_openai(to_openai_where_known(items))
