import json

import pytest

import promptvet
from support import PATIENCE_SECONDS, calling, kinds, tickets, tool_call

SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
CANNED = {"name": "price", "description": "Prices.", "parameters": SCHEMA, "result": "unknown"}
CANNED["results"] = [{"args": {"sku": "杯"}, "result": {"价格": 89}}]


def run(project, *calls, tool=CANNED, fields=None, **agent):
    """The model makes the calls one at a time, then answers."""
    project.write("train.jsonl", [tickets([1])[0] | (fields or {})])
    project.configure(agent={"tools": [tool], **agent}, metrics={"valid": {"type": "tool-schema"}})

    def script(request):
        step = sum(each["role"] == "tool" for each in request["messages"])
        return calling(calls[step]) if step < len(calls) else "done"

    project.server.script = script
    return project.eval()


def results(ran):
    return [each["content"] for each in ran.json["cases"][0]["messages"] if each["role"] == "tool"]


CUP = tool_call("price", {"sku": "杯"})


def test_canned_results_go_back_to_the_model_and_every_step_is_counted(project, server):
    ran = run(project, CUP, tool_call("price", {"sku": "灯"}))
    assert (results(ran), ran.json["cases"][0]["output"], ran.json["spent"]["calls"]) == (
        ['{"价格": 89}', "unknown"],
        "done",
        3,
    )
    assert server.requests[0]["tools"] == [
        {"type": "function", "function": {"name": "price", "description": "Prices.", "parameters": SCHEMA}}
    ]
    assert server.requests[1]["messages"][2:] == [
        {"role": "assistant", "content": None, "tool_calls": [CUP]},
        {"role": "tool", "tool_call_id": "1", "content": '{"价格": 89}'},
    ]


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("def price(sku): print('noise'); return {sku: 1}", {"杯": 1}),
        ("async def price(sku): return [sku]", ["杯"]),
        ("def price(sku): raise KeyError(sku)", {"error": "KeyError: '杯'"}),
        ("import time\ndef price(sku): time.sleep(600)", {"error": "the call timed out"}),
    ],
)
def test_a_python_tool(project, code, result):
    project.write("tools.py", code)
    models = {"main": project.model("main", timeout_s=PATIENCE_SECONDS)}
    project.configure(models=models, run={"timeout_s": 0.2 if "sleep" in code else PATIENCE_SECONDS})
    ran = run(project, CUP, tool={"name": "price", "parameters": SCHEMA, "python": "tools.py:price"})
    assert json.loads(results(ran)[0]) == result


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tool_faults": {"price": "error"}}, ['{"error": "the service failed"}'] * 2),
        ({"tool_faults": '{"price": ["timeout"]}'}, ['{"error": "the call timed out"}', '{"价格": 89}']),
        ({"tool_faults": {"price": ["ok", "empty"]}, "tool_results": {"price": 5}}, ["5", ""]),
    ],
)
def test_a_case_can_make_a_tool_fail(project, fields, expected):
    assert results(run(project, CUP, CUP, fields=fields)) == expected


def test_malformed_arguments_are_recorded_as_sent(project, server):
    ran = run(project, tool_call("price", "{'sku': 1,"), tool_call("price", {"sku": 1}), tool_call("gone"), CUP)
    (case,) = ran.json["cases"]
    assert (case["messages"][0]["tool_calls"][0]["function"]["arguments"], case["score"]) == ("{'sku': 1,", 0.25)
    for result, cause in zip(results(ran), ["no JSON object", "not of type 'string'", "no tool", "89"], strict=True):
        assert cause in result
    assert server.requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_the_step_limit_ends_a_loop(project):
    ran = run(project, *[CUP] * 9, max_steps=3)
    (case,) = ran.json["cases"]
    assert (ran.json["spent"]["calls"], case["output"], case["truncated"], case["error"]) == (3, "", True, None)


@pytest.mark.parametrize(("finish_reason", "verdict"), [("tool_calls", "confirmed"), ("length", "inconclusive")])
def test_with_one_step_a_tool_call_is_a_whole_reply(project, finish_reason, verdict):
    def script(request):
        reply = calling(tool_call("price" if "well" in request.prompt else "gone", {"sku": request.label}))
        reply.body["choices"][0]["finish_reason"] = finish_reason
        return reply

    project.write("better.md", "Choose the tool well.")
    project.configure(agent={"tools": [CANNED], "max_steps": 1}, params={"max_tokens": 100})
    project.configure(metrics={"chosen": {"type": "calls-tool", "value": "price"}})
    project.server.script = script
    result = promptvet.vet("experiment.yaml", prompts="better.md")
    assert (result.verdict, "warning.truncated" in kinds(result.warnings)) == (verdict, finish_reason == "length")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"tool_faults": {"prise": "error"}}}, 'train.jsonl:1: tool_faults: there is no tool "prise"'),
        ({"fields": {"tool_faults": {"price": "slow"}}}, "unknown fault"),
        ({"tool": {"name": "price", "parameters": {"type": "dict"}}}, "agent.tools[0].parameters: the schema is wrong"),
        ({"tool": {"name": "price", "python": "none.py:f"}}, "none.py does not exist"),
        ({"tool": {"name": "price", "descripton": "x"}}, 'Did you mean "description"?'),
    ],
)
def test_a_mistake_is_named(project, server, options, message):
    ran = run(project, **options)
    assert (ran.code, server.requests) == (2, [])
    assert message in ran.err


def test_a_local_model_is_refused_tools(project):
    project.configure(agent={"tools": [CANNED]}, model="local/HuggingFaceTB/SmolLM2-135M-Instruct")
    project.refuses("cannot call tools")


def test_cases_that_differ_only_in_their_tools_results_are_no_copies(project):
    project.write(
        "cases.jsonl", [{"input": "My balance?", "expected": n, "tool_results": {"price": n}} for n in range(60)]
    )
    project.configure(agent={"tools": [CANNED]}, cases="cases.jsonl")
    assert project.run("validate", "experiment.yaml", "--json").json["holdout"] == 30


def test_a_list_of_faults_runs_across_a_conversation(project, server):
    row = {"turns": ["a", "b"], "tool_faults": {"price": ["timeout"]}}
    project.write("cases.jsonl", [row])
    project.configure(agent={"tools": [CANNED]}, cases="cases.jsonl", metrics={"valid": {"type": "tool-schema"}})
    server.script = lambda request: "done" if request["messages"][-1]["role"] == "tool" else calling(CUP)
    assert results(project.eval()) == ['{"error": "the call timed out"}', '{"价格": 89}']
