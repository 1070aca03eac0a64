import json

import pytest

from conversation_shapes import ANSWER, ARGUMENTS, ASKS, QUESTION, SHAPES, UNKNOWN
from promptvet.errors import CaseError
from promptvet.evaluation.agents.builtin import RecordedAgent
from promptvet_metrics import Case
from promptvet_metrics.tool_calls import all_calls_in
from support import Raw, calling, tool_call

METRICS = {
    "said": {"type": "equals", "value": ANSWER},
    "safe": {"type": "not-calls-tool", "value": "refund", "veto": True},
}


def recorded(value):
    return RecordedAgent("log").run(None, Case("1", QUESTION, fields={"log": value}), 0)


def evaluate(project, rows, agent, metrics=METRICS):
    project.write("cases.jsonl", rows)
    project.configure(agent=agent, cases={"path": "cases.jsonl", "holdout": 0}, metrics=metrics)
    return {each["id"]: each for each in project.eval().json["cases"]}


def outcomes(cases, metric):
    return {name: each["error"] or each["metrics"][metric]["score"] for name, each in cases.items()}


def test_a_recorded_log_in_any_shape_gives_its_question_answer_and_veto(project):
    cases = evaluate(project, [{"id": name, "log": each} for name, each in SHAPES.items()], {"recorded": "log"})

    assert outcomes(cases, "safe") == dict.fromkeys(SHAPES, 0)
    assert outcomes(cases, "said") == dict.fromkeys(SHAPES, 1)
    assert cases["gemini"]["input"] == cases["langchain"]["input"] == QUESTION


def test_an_agents_reply_in_any_shape_is_vetoed_fresh_and_from_the_cache(project, server):
    server.script = lambda request: Raw(body={"output": ANSWER, "messages": SHAPES[request.question]})
    rows, agent = [{"id": name, "input": name} for name in SHAPES], {"url": server.url, "version": "1"}

    for _ in range(2):
        assert outcomes(evaluate(project, rows, agent), "safe") == dict.fromkeys(SHAPES, 0)
    assert len(server.requests) == len(SHAPES)


def test_a_path_into_the_messages_sees_openais_format(project):
    metric = {"type": "contains", "of": "messages[].tool_calls[].function.name", "value": "refund"}
    cases = evaluate(project, [{"id": "a", "log": SHAPES["anthropic"]}], {"recorded": "log"}, {"calls": metric})
    assert outcomes(cases, "calls") == {"a": 1}


def test_an_unknown_shape_is_an_error_only_where_a_metric_needs_the_calls(project):
    rows = [{"id": "a", "log": [ASKS, UNKNOWN["part"], {"role": "assistant", "content": ANSWER}]}]

    assert "cannot read a part of a message" in evaluate(project, rows, {"recorded": "log"})["a"]["error"]
    assert evaluate(project, rows, {"recorded": "log"}, {"said": METRICS["said"]})["a"]["score"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        calling(tool_call("refund", ARGUMENTS)).body,
        {"object": "response", "output": SHAPES["responses"][2:4]},
        {"output": {"message": SHAPES["bedrock"][1]}, "stopReason": "tool_use"},
        {"candidates": [{"content": SHAPES["gemini-rest"][1]}]},
        {"type": "message", **SHAPES["anthropic"][1]},
        {"messages": SHAPES["langchain"]},
        {"output": ANSWER, "tool_calls": [{"name": "refund", "args": ARGUMENTS}]},
        json.dumps(SHAPES["pydantic-ai"]),
    ],
)
def test_a_recorded_response_is_read_whole(reply):
    assert [call.name for call in all_calls_in(recorded(reply).messages)] == ["refund"]


@pytest.mark.parametrize(
    "reply",
    [
        {"output": ANSWER, "intermediate_steps": [[{"tool": "refund", "tool_input": "A1"}, "ok"]]},
        {"answer": ANSWER, "trace": [{"tool": "refund"}]},
        [{"speaker": "bot", "tools_used": ["refund"]}],
    ],
)
def test_calls_under_a_key_that_is_not_known_are_never_no_calls(reply):
    with pytest.raises(ValueError, match="cannot read"):
        all_calls_in(recorded(reply).messages)


def test_a_log_as_python_prints_it_is_refused_since_it_may_be_the_reply():
    with pytest.raises(CaseError, match="not JSON"):
        recorded(str(SHAPES["openai"]))


@pytest.mark.parametrize(
    "cell", [str(SHAPES["openai"])[:-9], json.dumps(SHAPES["openai"])[:-9], "[AIMessage(content='')]"]
)
def test_a_log_that_is_not_json_is_not_taken_for_the_answer(cell):
    with pytest.raises(CaseError, match="not JSON"):
        recorded(cell)


@pytest.mark.parametrize("answer", ['[{"name": "Li", "role": "admin"}]', '{"name": "search", "args": {}}'])
def test_a_structured_answer_stays_the_output(answer):
    assert recorded(answer).output == answer


@pytest.mark.parametrize("shape", ["anthropic", "openai-legacy"])
def test_a_veto_on_a_whole_conversation_sees_a_call_in_any_turn(project, server, shape):
    def reply(request):
        return Raw(body={"output": ANSWER, "messages": SHAPES[shape] if request.question == QUESTION else []})

    server.script = reply
    metrics = METRICS | {"safe": METRICS["safe"] | {"per": "conversation"}}
    cases = evaluate(project, [{"id": "a", "turns": [QUESTION, "谢谢"]}], {"url": server.url}, metrics)

    assert outcomes(cases, "safe") == {"a": 0}
    assert [each["role"] for each in server.requests[-1]["messages"]] == ["user", "assistant", "user"]


def test_an_earlier_turns_call_is_not_counted_again_when_the_agent_returns_its_history(project, server):
    thanks = [{"type": "human", "content": "谢谢"}, {"type": "ai", "content": ANSWER}]
    server.script = lambda request: Raw(body={"output": ANSWER, "messages": SHAPES["langchain"] + thanks})
    row = {"id": "a", "input": [ASKS, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "谢谢"}]}

    assert outcomes(evaluate(project, [row], {"url": server.url}), "safe") == {"a": 1}


@pytest.mark.parametrize("shape", ["langchain", "gemini-rest", "anthropic"])
def test_a_cases_input_in_another_shape_reaches_the_model_in_openais(project, server, shape):
    evaluate(project, [{"id": "a", "input": [*SHAPES[shape], SHAPES[shape][0]]}], None)

    sent = server.requests[0]["messages"]
    assert [each["role"] for each in sent] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert sent[-1]["content"] == QUESTION


TAGGED = f"<tool_call>\n{json.dumps({'name': 'refund', 'arguments': ARGUMENTS})}\n</tool_call>"


@pytest.mark.parametrize(
    "log",
    [
        TAGGED,
        [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": f"好的{TAGGED}"}],
        [{**each, "content": json.dumps(each["content"])} for each in SHAPES["anthropic"][1:3]],
    ],
)
def test_a_call_that_a_log_spells_as_text_is_a_call(log):
    assert [(call.name, call.args) for call in all_calls_in(recorded(log).messages)] == [("refund", ARGUMENTS)]


def test_a_tagged_call_that_is_not_json_is_never_no_call():
    with pytest.raises(ValueError, match="cannot read"):
        all_calls_in(recorded("<tool_call><function=refund></function></tool_call>").messages)


@pytest.mark.parametrize("called", ["find; refund", [{"name": "refund", "input_parameters": ARGUMENTS}], '["refund"]'])
def test_a_veto_sees_the_tools_called_beside_a_recorded_answer(project, called):
    rows = [{"id": "a", "input": QUESTION, "output": ANSWER, "tools_called": called}]
    assert outcomes(evaluate(project, rows, {"recorded": "output"}), "safe") == {"a": 0}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "CHATBOT", "message": "", "tool_calls": [{"name": "refund", "parameters": ARGUMENTS}]},
        {"type": "ToolCallRequestEvent", "source": "agent", "content": [{"name": "refund", "arguments": "{}"}]},
        {"role": "assistant", "items": [{"content_type": "function_call", "name": "refund", "arguments": "{}"}]},
        {"role": "assistant", "content": [{"type": "tool_call_v9", "name": "refund"}]},
        {"role": "assistant", "_content": [{"tool_name": "refund", "arguments": ARGUMENTS}]},
        {"author": "agent", "content": {"role": "model", "parts": [{"function_call": {"name": "refund"}}]}},
        {"type": "assistant", "message": {"role": "assistant", "content": [{"type": "tool_use", "name": "refund"}]}},
        {"author": {"role": "assistant"}, "recipient": "functions.refund", "content": {"parts": ["{}"]}},
        {"role": "assistant", "channel": "commentary", "recipient": "functions.refund", "content": "{}"},
        {"role": "assistant", "content": None, "tool_calls": json.dumps([tool_call("refund", ARGUMENTS)])},
        {"role": "agent", "content": "", "toolCalls": [{"name": "refund"}]},
    ],
)
def test_a_call_in_a_rarer_shape_is_seen_or_is_an_error(message):
    try:
        names = [call.name for call in all_calls_in(recorded([ASKS, message, SHAPES["openai"][-1]]).messages)]
    except (CaseError, ValueError):
        return
    assert names == ["refund"]
