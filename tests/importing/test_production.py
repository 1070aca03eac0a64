import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import promptvet
from promptvet.runs.tracking.launcher import QUIET_MLFLOW
from support import ROOT, completion, tool_call

TRACED = """
import mlflow

@mlflow.trace(span_type="TOOL")
def get_price(product):
    return {"price": 129}

@mlflow.trace(span_type="RETRIEVER")
def search(query):
    return [{"page_content": "台灯七天可退"}]

@mlflow.trace
def respond(question, tier):
    search(question)
    mlflow.update_current_trace(tags={"topic": "price"})
    return f"{get_price('台灯')['price']}元"

mlflow.set_tracking_uri("sqlite:///traces.db")
mlflow.set_experiment("my-agent")
respond("台灯多少钱？回电13800138000", "vip")
mlflow.flush_trace_async_logging()
mlflow.log_expectation(trace_id=mlflow.get_last_active_trace_id(), name="expected_response", value="129元")
"""


def imported(file, source, **options):
    Path("out.jsonl").unlink(missing_ok=True)
    result = promptvet.import_cases(file, source=source, out="out.jsonl", **options)
    cases = [json.loads(line) for line in Path("out.jsonl").read_text("utf-8").split("\n")[:-1]]
    assert {case.pop("promptvet_imported") for case in cases} == {source}
    return result, cases


def scores(project, metrics):
    project.configure(agent={"recorded": "output"}, cases={"path": "out.jsonl", "holdout": 0}, metrics=metrics)
    return project.eval().json["summary"]["metrics"]


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def test_a_chat_log_becomes_masked_distinct_recorded_cases(project):
    call = {"role": "assistant", "content": None, "tool_calls": [tool_call("find", {"phone": 13800138000})]}
    with_tool = [*said("查订单"), call, {"role": "tool", "tool_call_id": "1", "content": "ok"}, said("", "已发货")[1]]
    picture = [{"type": "text", "text": "这是什么"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    project.write(
        "log.jsonl",
        [
            {
                "messages": [{"role": "system", "content": "Be kind."}, *said("我是a@b.cn", "您好")],
                "metadata": {"app": "web"},
            },
            {"request": {"messages": said("我是a@b.cn ")}, "response": completion("您好").body},
            {"messages": with_tool},
            said("a", "b", "c", "d"),
            {"messages": said(picture, "台灯")},
            {"messages": [{"role": "system", "content": "Nobody spoke."}]},
        ],
    )
    result, cases = imported("log.jsonl", "chat")
    assert (result.rows, result.duplicates, +Counter(result.masked)) == (6, 1, {"email": 2, "phone": 1})
    assert re.fullmatch(r"我是(?!a@b)[a-z]@[a-z]\.cn", cases[0].pop("input"))
    assert cases[0] == {"output": "您好", "app": "web"}
    assert re.fullmatch(
        r'{"phone": 1380(?!0138000)\d{7}}', cases[1]["output"][0]["tool_calls"][0]["function"]["arguments"]
    )
    assert cases[2] == {"input": said("a", "b", "c"), "output": "d"}
    assert [(entry.place, entry.whole_row) for entry in result.left_out] == [
        ("log.jsonl:5", False),
        ("log.jsonl:6", True),
    ]
    metrics = {"finds": {"type": "calls-tool", "value": "find"}, "ships": {"type": "equals", "value": "已发货"}}
    assert scores(project, metrics) == {"finds": 0.25, "ships": 0.25}
    assert imported("log.jsonl", "chat", mask=False)[1][0]["input"] == "我是a@b.cn"


def test_a_sample_keeps_each_slice_in_proportion_and_the_rare_ones(project):
    topics = ["price"] * 150 + ["refund"] * 49 + ["legal"]
    project.write("log.jsonl", [{"messages": said(f"q{n}", "a"), "topic": topic} for n, topic in enumerate(topics)])
    _, cases = imported("log.jsonl", "chat", sample=21, slice="Topic")
    assert Counter(case["topic"] for case in cases) == {"price": 15, "refund": 5, "legal": 1}


@pytest.mark.slow
def test_traces_that_mlflow_wrote_are_scored_with_their_tools_and_context(project):
    (export,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "importing.md").read_text("utf-8"), re.DOTALL)
    subprocess.run([sys.executable, "-c", TRACED + export], env=os.environ | QUIET_MLFLOW, check=True)
    _, (case,) = imported("traces.jsonl", "mlflow")
    assert re.fullmatch(r"台灯多少钱？回电1380(?!0138000)\d{7}", case["input"])
    assert (case["tier"], case["topic"]) == ("vip", "price")
    assert (case["id"][:3], case["context"]) == ("tr-", ["台灯七天可退"])
    call = [{"name": "get_price", "args": {"product": "台灯"}}]
    metrics = {
        "right": {"type": "equals"},
        "call": {"type": "tool-trajectory", "value": call},
        "true": {"type": "grounded-numbers"},
    }
    assert scores(project, metrics) == {"right": 1, "call": 1, "true": 1}


def typed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": attributes(value)}}
    return {"arrayValue": {"values": list(map(typed, value))}} if isinstance(value, list) else {"stringValue": value}


def attributes(values):
    return [{"key": key, "value": typed(value)} for key, value in values.items()]


def span(trace, start, values, events=()):
    found = [{"name": name, "attributes": attributes(values)} for name, values in events]
    own = attributes({f"gen_ai.{key}": value for key, value in {"request.model": "qwen", **values}.items()})
    return {
        "traceId": trace,
        "spanId": f"s{start}",
        "startTimeUnixNano": str(start),
        "attributes": own,
        "events": found,
    }


def parts(role, **part):
    return {"role": role, "parts": [part]}


def test_otlp_spans_in_each_form_of_the_conventions(project):
    ask, answer = parts("user", type="text", content="天气"), parts("assistant", type="text", content="晴")
    call = parts("assistant", type="tool_call", id="c", name="weather", arguments={"city": "北京"})
    returned = parts("tool", type="tool_call_response", id="c", response="sunny")
    spans = [
        span("a", 3, {"input.messages": [ask, call, returned], "output.messages": json.dumps([answer])}),
        span("a", 1, {"input.messages": json.dumps([ask]), "output.messages": [call]}),
        span("a", 2, {"operation.name": "execute_tool"}),
        span("b", 4, {"prompt.0.role": "user", "prompt.0.content": "old", "completion.0.content": "晴"}),
        span(
            "c",
            5,
            {},
            [("gen_ai.user.message", {"content": "event"}), ("gen_ai.choice", {"message": '{"content": "晴"}'})],
        ),
        span("d", 6, {}),
        {"traceId": "e", "spanId": "http", "attributes": []},
    ]
    project.write(
        "spans.json",
        "".join(
            json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": batch}]}]}) + "\n"
            for batch in (spans[:1], spans[1:])
        ),
    )
    result, cases = imported("spans.json", "otlp")
    assert [(case["id"], case["input"], case["model"]) for case in cases] == [
        ("s3", "天气", "qwen"),
        ("s4", "old", "qwen"),
        ("s5", "event", "qwen"),
    ]
    assert [entry.place for entry in result.left_out] == ["spans.json:2: span s6"]
    metrics = {"sunny": {"type": "equals", "value": "晴"}, "asks": {"type": "calls-tool", "value": "weather"}}
    assert scores(project, metrics) == {"sunny": 1, "asks": pytest.approx(1 / 3)}


def test_a_failed_request_gives_way_to_its_retry_and_the_requests_fields_stay(project):
    request = {"messages": said("hi"), "model": "qwen", "temperature": 0}
    replies = {"error": {"message": "rate limit"}}, {"output": [{"type": "reasoning"}, said("", "hello")[1]]}
    project.write("log.jsonl", [{"id": "wx_13812345678_1", "request": request, "response": reply} for reply in replies])
    assert imported("log.jsonl", "chat")[1] == [{"input": "hi", "output": "hello", "model": "qwen"}]
