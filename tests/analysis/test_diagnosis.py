import pytest

from support import tickets

AGENT = """
def respond(request):
    number, prompt = int(request["messages"][-1]["content"].split()[2]), request["prompts"]["main"]
    label = ["billing", "shipping", "returns"][number % 3]
    if number in (1, 2):
        return "I cannot help with that."
    if number == 3:
        return "returns"
    if number == 4:
        return label if "other" in prompt else "no idea"
    return label if number > 7 or "MAGIC" in prompt else "no idea"
"""
RETRIEVER = """
def respond(request):
    question = request["messages"][-1]["content"]
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "search", "arguments": "{}"}}]}
    result = {"退货": "七天内可退", "运费": "本店十点开门", "发票": "Error: timed out"}[question]
    return {"output": "不知道", "messages": [call, {"role": "tool", "tool_call_id": "1", "content": result}]}
"""


def causes(result):
    return {cause["where"]: cause["cases"] for cause in result["diagnosis"]}


@pytest.mark.slow
def test_other_candidates_answers_tell_the_prompt_from_a_rule_and_from_the_case(project):
    project.write("agent.py", AGENT)
    project.write("train.jsonl", tickets(range(15)))
    project.configure(agent={"python": "agent.py:respond"}, run={"concurrency": 1})
    assert list(causes(project.eval().json)) == ["prompt"]
    project.variants("MAGIC", "other")
    assert causes(project.optimize().json) == {"rule_or_tool": ["t001", "t002"], "case": ["t003"], "prompt": ["t004"]}
    assert causes(project.eval().json)["case"] == ["t003"]
    assert "2 fail `correct`. Probably a rule or a tool" in project.run("show").out
    assert project.eval("--split", "holdout").json["diagnosis"] == []


@pytest.mark.slow
def test_a_fact_that_was_never_retrieved_is_the_knowledges_fault(project):
    project.write("agent.py", RETRIEVER)
    facts = {"退货": "七天", "运费": "包邮", "发票": "电子发票"}
    project.write("train.jsonl", [{"id": key, "input": key, "expected": [fact]} for key, fact in facts.items()])
    project.configure(agent={"python": "agent.py:respond"}, metrics={"facts": {"type": "contains-all"}})
    assert causes(project.eval().json) == {"prompt": ["退货"], "knowledge": ["运费"], "rule_or_tool": ["发票"]}
