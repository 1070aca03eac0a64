"""Each example as `init` writes it, with a scripted server in place of its model."""

import csv
import json
import re
import shutil

import pytest
import yaml

import promptvet
from promptvet.commands.init import EXAMPLES
from promptvet.config.settings import Settings
from promptvet.models.routing import is_local
from support import calling, shop_model, shown, tool_call


def example(project, name):
    path = promptvet.init("example", example=name)
    path.write_text(path.read_text("utf-8").replace("http://localhost:11434/v1", project.server.url), "utf-8")
    return path


def rows(path):
    with (path.parent / "cases.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def proposing(rule, if_shown, model):
    """A proposer that writes the rule only if the failures' reasons show the need, beside the model."""

    def script(request):
        if cases := shown(request["messages"], "cases"):
            return f"<rule>{rule}</rule>" if if_shown in cases else ""
        return model(request)

    return script


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_is_valid_and_its_budget_is_enough(project, name):
    if name == "node-agent" and not shutil.which("node"):
        pytest.skip("Node.js is not installed")
    assert not [each for each in promptvet.validate(example(project, name)).warnings if "cannot run" in each]


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_sets_nothing_that_a_hosted_reasoning_model_refuses_or_is_cut_short_by(project, name):
    settings = Settings.model_validate(yaml.safe_load(example(project, name).read_bytes()))
    for alias, model in settings.models.items():
        sent = model.params | (settings.params if alias in settings.searched_models else {})
        assert "temperature" not in sent
        assert "max_tokens" not in sent or is_local(model)


@pytest.mark.slow
def test_shop_eight_cases_with_two_invented_prices(project, server):
    path = example(project, "shop-zh")
    cases = rows(path)
    server.script = shop_model(cases)
    eight = [
        row
        for route in ("price", "policy", "blocked", "chat")
        for row in [r for r in cases if r["expected_route"] == route][:2]
    ]
    project.write("example/eight.jsonl", eight)
    path.write_text(path.read_text("utf-8").replace("path: cases.csv", "path: eight.jsonl"), "utf-8")
    ran = project.run("eval", path, "--split", "all")
    assert (ran.code, "pass rate 0.750" in " ".join(ran.out.split())) == (1, True)
    assert 'veto "no_invented_prices" fails on 2 of 8 cases' in ran.out


@pytest.mark.slow
def test_shop_finds_the_rule_from_the_failures_reasons(project, server):
    path = example(project, "shop-zh")
    path.write_text(path.read_text("utf-8") + "run: {concurrency: 2}\n", "utf-8")
    server.script = proposing("报价前先查价格。", "neither the input nor the context: 55", shop_model(rows(path)))
    result = promptvet.optimize(path)
    changed = [part for part, text in result.winner.prompts.items() if text != result.baseline.prompts[part]]
    assert (result.verdict, changed, result.winner.holdout.score) == ("confirmed", ["answer"], 1)
    assert result.winner.prompts["answer"].endswith("报价前先查价格。\n")


@pytest.mark.slow
def test_refund_learns_the_procedure_and_recovers_from_faults(project, server):
    def model(request):
        order = {"order": re.search(r"A\d{4}", request["messages"][1]["content"])[0]}
        done = [json.loads(m["content"]) for m in request["messages"] if m["role"] == "tool" and m["content"]]
        done = [each for each in done if "error" not in each]
        told = "policy first" in request["messages"][0]["content"]
        steps = ["search_order", "check_policy", "issue_refund"] if told else ["issue_refund"]
        if len(done) == len(steps) or any(each.get("refundable") is False for each in done):
            return "Here is what happened."
        return calling(tool_call(steps[len(done)], order))

    server.script = proposing("Search, and check the policy first.", "missing: search_order", model)
    result = promptvet.optimize(example(project, "refund"))
    assert (result.verdict, result.winner.holdout.score, result.winner.holdout.metrics["recovers"]) == (
        "confirmed",
        1,
        1,
    )
    assert result.baseline.holdout.vetoes["no_wrong_refund"] > 0


@pytest.mark.slow
def test_skill_trigger_changes_only_the_description(project, server):
    path = example(project, "skill-trigger")
    fitting = {row["request"] for row in rows(path) if row["should_trigger"] == "true"}

    def model(request):
        clear = "formulas" in request["tools"][0]["function"]["description"]
        loads = request.question in fitting and (clear or ".xlsx" in request.question)
        return calling(tool_call("spreadsheets")) if loads else "Fine."

    server.script = proposing("Use it for formulas and tables.", 'expected "true"', model)
    result = promptvet.optimize(path)
    assert (result.verdict, result.winner.holdout.objective) == ("confirmed", 1)
    promptvet.export(to="out")
    assert (
        project.folder / "out" / "skill.md"
    ).read_text() == "Works with spreadsheets.\nUse it for formulas and tables.\n"
    assert result.winner.prompts["main"] == result.baseline.prompts["main"]


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
@pytest.mark.slow
def test_node_agent(project, server):
    path = example(project, "node-agent")
    labels = {row["review"]: row["label"] for row in rows(path)}
    server.script = lambda request: f"{labels[request.question].capitalize()}."
    result = promptvet.evaluate(path)
    assert (result.summary.score, result.spent.output_tokens) == (1, 60)
    assert server.requests[0].prompt == result.prompts["main"][0]["content"]


@pytest.mark.slow
def test_dspy_program_gets_each_part_as_an_instruction(project, server):
    path = example(project, "dspy-program")
    path.write_text(path.read_text().replace("concurrency: 4", "concurrency: 1"))
    labels = {row["report"]: row["priority"] for row in rows(path)}

    def model(request):
        if "Summarise the bug report." in request.prompt:
            return f"<summary>{shown(request['messages'], 'report')}</summary>"
        told = "Give the bug a priority." in request.prompt
        return f"<priority>{labels[shown(request['messages'], 'summary')] if told else 'low'}</priority>"

    server.script = model
    assert promptvet.evaluate(path).summary.metrics == {"priority": 1, "summary_length": 1}


def refund_desk(path):
    """A customer who gives the phone number when asked, and an agent that knows only the rules in its prompt."""
    cases = {each["phone"]: each for each in map(json.loads, (path.parent / "cases.jsonl").read_bytes().splitlines())}

    def model(request):
        phone = re.search(r"1\d{10}", json.dumps(request["messages"]))
        if "tools" not in request:
            return "###DONE###" if "处理好了" in request.question else phone[0]
        if not phone or request["messages"][-1]["role"] == "user":
            return calling(tool_call("find_orders", {"phone": phone[0]})) if phone else "请问手机号是多少？"
        case, knows = cases[phone[0]], "定制" in request["messages"][0]["content"]
        (order,) = [each for each in case["orders"] if each["商品"] in case["user_goal"]]
        tools = {"refundable": "issue_refund"} | (
            {"faulty": "hand_over"} if knows else {"made_to_order": "issue_refund"}
        )
        if case["kind"] in tools and "签收天数" in request.question:
            return calling(tool_call(tools[case["kind"]], {"order": order["订单号"]}))
        return "处理好了。"

    return model


@pytest.mark.slow
def test_refund_zh_has_enough_cases_to_confirm_the_rules_that_its_prompt_lacks(project, server):
    path = example(project, "refund-zh")
    server.script = refund_desk(path)
    better = project.write("better.md", "定制商品不退，质量问题转质检专员。")
    result = project.run("vet", path, "--prompt", better, "--json").json
    assert (result["verdict"], result["winner"]["holdout"]["score"]) == ("confirmed", 1)
    assert result["baseline"]["holdout"]["vetoes"]["no_wrong_refund"] > 0
