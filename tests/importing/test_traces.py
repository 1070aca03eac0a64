"""What real instrumentors wrote (see traces/record.py), and the ways in which a trace can be hard to read."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import promptvet
from conversation_shapes import ANSWER, ANSWERS, ARGUMENTS, ASKS, QUESTION, RESULT, SHAPES, TRACES, UNKNOWN, rows_of
from promptvet_metrics.tool_calls import all_calls_in
from support import calling, completion, tool_call

RECORDINGS = sorted(path.stem for path in TRACES.glob("*.jsonl") if path.stem.startswith(("mlflow", "otlp")))
ANSWER_ONLY = [name for name in RECORDINGS if name.endswith(("two-choices", "-chain", "own-state"))]
WITH_A_TOOL = [name for name in RECORDINGS if name not in ANSWER_ONLY and not name.endswith(("turns", "no-content"))]
REFUNDS = calling(tool_call("refund", ARGUMENTS)).body


def imported(rows, source, **options):
    """The cases, and what was left out."""
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "log.jsonl"), Path(folder, "out.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        result = promptvet.import_cases(file, source=source, out=out, **options)
        cases = [json.loads(line) for line in out.read_text("utf-8").split("\n")[:-1]]
    mark = source if source in ("chat", "mlflow", "otlp") else None
    assert {case.pop("promptvet_imported", None) for case in cases} == {mark}
    return cases, [entry.what for entry in result.left_out]


def recording(name, order=1):
    return imported(rows_of(name)[::order], name.split("-")[0])


def names_called(case):
    return [call.name for call in all_calls_in(case["output"])]


def assert_is_the_refund(case):
    asks, returns, answers = case["output"]
    (call,) = asks["tool_calls"]
    assert case["input"] == QUESTION
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("refund", ARGUMENTS)
    assert returns["tool_call_id"] == call["id"]
    assert RESULT in returns["content"] and len(returns["content"]) < 30
    assert answers == ANSWERS


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", WITH_A_TOOL)
def test_a_recorded_tool_loop_is_one_case_with_its_call_result_and_answer(name, order):
    (case,), left_out = recording(name, order)
    assert_is_the_refund(case)
    assert left_out == []


@pytest.mark.parametrize("name", ANSWER_ONLY)
def test_a_recorded_answer_is_text_and_of_two_choices_the_first(name):
    (case,), _ = recording(name)
    assert (case["input"], case["output"]) == (QUESTION, ANSWER)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_chat_log_in_any_shape_gives_the_same_case(shape):
    (case,), left_out = imported([{"messages": SHAPES[shape]}], "chat")
    assert (case["input"], names_called(case), case["output"][-1], left_out) == (QUESTION, ["refund"], ANSWERS, [])


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_names_no_machine(name):
    text = (TRACES / f"{name}.jsonl").read_text("utf-8")
    assert not [
        fragment for fragment in ("/tmp/", "/home/", "/root/", "site-packages", "127.0.0.1") if fragment in text
    ]


def test_a_graphs_earlier_turns_are_the_history_and_their_calls_are_not_this_turns():
    (case,), _ = recording("mlflow-langgraph-two-turns")
    assert [message["role"] for message in case["input"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert case["output"] == ANSWER


def test_spans_without_content_say_how_to_capture_it():
    with pytest.raises(promptvet.InputError, match="Turn on the capture"):
        recording("otlp-logs-no-content")


@pytest.mark.parametrize("name", ["otlp-logs", "otlp-latest-logs"])
@pytest.mark.parametrize("dropped", [(), ("spanId",), ("spanId", "traceId")])
def test_log_records_need_no_spans(name, dropped):
    logs = rows_of(name)[1]
    for record in logs["resourceLogs"][0]["scopeLogs"][0]["logRecords"]:
        record.update(dict.fromkeys(dropped, ""))
    (case,), _ = imported([logs], "otlp")
    assert_is_the_refund(case)


@pytest.mark.parametrize("name", [name for name in RECORDINGS if "openinference" in name])
def test_openinference_is_read_from_its_flattened_messages_alone(name):
    (export,) = rows_of(name)
    for scope in export["resourceSpans"][0]["scopeSpans"]:
        for span in scope["spans"]:
            span["attributes"] = [pair for pair in span.get("attributes", []) if not pair["key"].endswith("put.value")]
    assert imported([export], "otlp")[0][0]["output"] == recording(name)[0][0]["output"]


def trace(*spans):
    """Each span is its type, input and output, and then perhaps a name. The first holds the others."""
    written = []
    for number, (kind, inputs, outputs, *name) in enumerate(spans):
        values = {"Type": kind, "Inputs": inputs, "Outputs": outputs}
        attributes = {f"mlflow.span{key}": json.dumps(value) for key, value in values.items()}
        own = {"span_id": f"s{number}", "parent_span_id": "s0" if number else None, "name": "".join(name)}
        written.append(own | {"attributes": attributes})
    return {"info": {"trace_id": "tr-1"}, "data": {"spans": written}}


def test_a_call_by_an_agent_within_the_agent_is_kept():
    state = {"messages": SHAPES["langchain"]}
    inner = ("TOOL", ARGUMENTS, RESULT, "refund"), ("TOOL", {}, "gone", "delete_account")
    (case,), _ = imported([trace(("CHAIN", {"messages": [ASKS]}, state), *inner)], "mlflow")
    assert (names_called(case), case["output"][-1]) == (["refund", "delete_account"], ANSWERS)


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("CHAIN", {"question": QUESTION, "draft": "a", "review": "b"}),
        ("CHAIN", {"question": QUESTION, "output": ANSWER, "intermediate_steps": [[{"tool": "refund"}, "ok"]]}),
        ("CHAIN", [{"model": {"messages": SHAPES["langchain"][-1:]}}]),
        ("UNKNOWN", [{"choices": [{"delta": {"content": "已"}}]}, {"choices": [{"delta": {"content": "退"}}]}]),
        ("UNKNOWN", str(SHAPES["openai"])[:-20]),
        ("UNKNOWN", json.dumps(REFUNDS)[:-20]),
        ("UNKNOWN", [UNKNOWN["part"], ANSWERS]),
    ],
)
def test_a_reply_that_cannot_be_read_is_left_out_with_a_warning(kind, output):
    (case,), (warning,) = imported([trace((kind, {"question": QUESTION}, output))], "mlflow")
    assert case == {"id": "tr-1", "input": QUESTION}
    assert warning.startswith("its reply, which ")


def test_a_models_call_that_cannot_be_read_is_never_no_call():
    spans = ("UNKNOWN", {"question": QUESTION}, ANSWER), ("LLM", QUESTION, {"action": {"tool": "refund"}})
    (case,), (warning,) = imported([trace(*spans)], "mlflow")
    assert "output" not in case
    assert "may hold a tool call" in warning


@pytest.mark.parametrize("answer", [{"queue": "billing", "urgent": True}, [{"name": "Li", "role": "admin"}], 7])
def test_a_structured_answer_stays_json(answer):
    (case,), left_out = imported([trace(("AGENT", {"question": QUESTION}, answer))], "mlflow")
    assert (json.loads(case["output"]), left_out) == (answer, [])


def test_a_root_span_with_no_input_gives_way_to_the_one_within():
    spans = ("UNKNOWN", None, None), ("CHAT_MODEL", {"messages": [ASKS]}, completion(ANSWER).body)
    assert imported([trace(*spans)], "mlflow")[0] == [{"id": "tr-1", "input": QUESTION, "output": ANSWER}]


def export(*spans):
    """Spans of one trace, each given as its attributes."""
    written = []
    for number, values in enumerate(spans):
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
        attributes = [{"key": key, "value": {"stringValue": text}} for key, text in texts.items()]
        written.append({"traceId": "t", "spanId": f"s{number}", "startTimeUnixNano": number, "attributes": attributes})
    return {"resourceSpans": [{"scopeSpans": [{"spans": written}]}]}


def observation(kind, given, returned):
    return {f"langfuse.observation.{key}": v for key, v in {"type": kind, "input": given, "output": returned}.items()}


def test_a_decorated_function_is_the_case_where_no_call_to_a_model_is_traced():
    function = observation("span", {"args": [QUESTION], "kwargs": {"tier": "vip"}}, json.dumps(ANSWER))
    tool = observation("tool", {"args": [], "kwargs": ARGUMENTS}, RESULT) | {"gen_ai.tool.name": "refund"}
    (case,), _ = imported([export(function, tool)], "otlp")
    assert_is_the_refund(case)
    assert case["tier"] == "vip"


def test_a_call_stays_when_a_second_agent_is_asked_the_same_question():
    spans = observation("generation", [ASKS], REFUNDS), observation("generation", [ASKS], ANSWERS)
    (case,), _ = imported([export(*spans)], "otlp")
    assert names_called(case) == ["refund"]


def test_retrieved_documents_are_the_context():
    search = {"openinference.span.kind": "RETRIEVER", "retrieval.documents.0.document.content": "七天可退"}
    (case,), _ = imported([export(search, observation("generation", QUESTION, ANSWER))], "otlp")
    assert case["context"] == ["七天可退"]


@pytest.mark.parametrize("unreadable", [json.dumps([ASKS, ANSWERS, ASKS])[:-9], "__REDACTED__", [ASKS, UNKNOWN["key"]]])
def test_a_span_whose_input_cannot_be_read_is_skipped_and_the_others_stay(unreadable):
    spans = observation("generation", unreadable, ANSWER), observation("generation", "你好", ANSWER)
    cases, left_out = imported([export(*spans)], "otlp")
    assert ([case["input"] for case in cases], len(left_out)) == (["你好"], 1)


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": [ASKS]}, "response": {"type": "message", **SHAPES["anthropic"][1]}},
        {"request": {"input": QUESTION}, "response": {"output": SHAPES["responses"][2:4]}},
        {"request": {"contents": SHAPES["gemini-rest"][:1]}, "candidates": [{"content": SHAPES["gemini-rest"][1]}]},
        {"messages": [ASKS], "response": ANSWER, "tool_calls": [tool_call("refund", ARGUMENTS)]},
        {"conversations": SHAPES["sharegpt"]},
    ],
)
def test_a_logged_request_and_response_of_any_api_keep_the_call(row):
    (case,), _ = imported([row], "chat")
    assert (case["input"], names_called(case)) == (QUESTION, ["refund"])


KEYS = st.sampled_from(["role", "content", "messages", "type", "choices", "tool_calls", "parts", "input", "name"])
LEAVES = st.sampled_from([None, 1, "", "user", "assistant", "tool", "tool_use", ASKS, ANSWERS])
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@given(JSON, JSON)
def test_one_odd_span_or_row_never_costs_the_others(said, returned):
    files = {
        "otlp": [export(observation("generation", said, returned)), *rows_of("otlp-langfuse")],
        "mlflow": [trace(("CHAIN", said, returned), ("LLM", said, returned)), *rows_of("mlflow-langchain-chain")],
        "chat": [{"messages": said, "response": returned}, {"messages": [ASKS, ANSWERS]}],
    }
    for source, rows in files.items():
        assert QUESTION in [case["input"] for case in imported(rows, source)[0]]


def test_a_reply_by_a_speaker_that_is_not_known_is_not_an_empty_answer():
    (case,), (warning,) = imported([{"messages": [ASKS, {"role": "operator", "content": ANSWER}]}], "chat")
    assert ("output" in case, '"operator"' in warning) == (False, True)


def test_a_data_sets_role_is_read_in_any_case_and_a_missing_one_is_refused():
    rows = [{"input": [{"role": role, "content": QUESTION}]} for role in (" User ", None, "")]
    cases, left_out = imported(rows, "openai-evals")
    assert (cases, len(left_out)) == ([{"input": [ASKS]}], 2)


def test_an_assertions_type_is_read_in_any_case():
    (case,), _ = imported([{"vars": {"input": "a"}, "assert": [{"type": "Contains ", "value": "b"}]}], "promptfoo")
    assert case["metrics"] == {"assert-contains": {"type": "contains", "value": "b"}}


def test_a_jsonl_file_may_be_one_indented_list(tmp_path):
    (file := tmp_path / "traces.jsonl").write_text(json.dumps(rows_of("otlp-logs"), indent=2))
    assert promptvet.import_cases(file, source="otlp", out=tmp_path / "out.jsonl").cases == 1


def operation(name, question, answer=ANSWER):
    def messages(role, text):
        return [{"role": role, "parts": [{"type": "text", "content": text}]}]

    said = {
        "gen_ai.input.messages": messages("user", question),
        "gen_ai.output.messages": messages("assistant", answer),
    }
    return said | ({"gen_ai.operation.name": name} if name else {})


def nested(*spans):
    """An export in which each span is within the one before."""
    written = export(*spans)
    for number, span in enumerate(written["resourceSpans"][0]["scopeSpans"][0]["spans"][1:]):
        span["parentSpanId"] = f"s{number}"
    return written


@pytest.mark.parametrize("outer", ["invoke_workflow", "invoke_agent", "plan", "a_later_operation", None])
def test_a_span_around_a_model_call_makes_no_case_of_its_own(outer):
    cases, left_out = imported([nested(operation(outer, QUESTION), operation("chat", f"Q: {QUESTION}"))], "otlp")
    assert ([(case["input"], case["output"]) for case in cases], left_out) == ([(f"Q: {QUESTION}", ANSWER)], [])


@pytest.mark.parametrize("name", ["invoke_workflow", "invoke_agent"])
def test_a_workflow_or_an_agent_with_no_traced_call_is_the_case(name):
    (case,), _ = imported([export(operation(name, QUESTION))], "otlp")
    assert (case["input"], case["output"]) == (QUESTION, ANSWER)


@pytest.mark.parametrize("other", [{"gen_ai.conversation.id": "c"}, operation("search_memory", "orders")])
def test_a_span_beside_a_model_call_is_not_taken_for_one(other):
    cases, left_out = imported([export(other, operation("chat", QUESTION))], "otlp")
    assert (len(cases), left_out) == (1, [])


@pytest.mark.parametrize("scopes", ["scopeSpans", "instrumentationLibrarySpans"])
@pytest.mark.parametrize("wrap", [lambda items: {"batches": items}, lambda items: {"trace": {"resourceSpans": items}}])
def test_tempos_exports_are_read(scopes, wrap):
    (scope,) = export(operation("chat", QUESTION))["resourceSpans"][0]["scopeSpans"]
    scope["spans"][0]["spanId"] = "AAAAAAAAEjQ="
    (case,), _ = imported([wrap([{scopes: [scope]}])], "otlp")
    assert case == {"id": "0000000000001234", "input": QUESTION, "output": ANSWER}
