"""Every bundled experiment, as `init` writes it, with a scripted model whose answers depend on the prompt."""

import csv
import json
import re
import shutil
from pathlib import Path
from random import Random

import pytest

import promptvet
from support import calling, form, shop_model, shown, tool_call

FILE = "example/experiment.yaml"

pytestmark = pytest.mark.slow


def start(project, name):
    """Returns the example's cases. An agent in another process needs the server's real address."""
    path = promptvet.init("example", example=name)
    text = path.read_text("utf-8").replace("http://localhost:11434/v1", project.server.url)
    text = re.sub(r"\{name: local/(\S+)\}", rf'{{name: openai/\1, base_url: "{project.server.url}"}}', text)
    text = re.sub(r"name: local/(\S+)", rf"name: openai/\1\n    base_url: {project.server.url}", text)
    text = text.replace("run: {concurrency: 4}\n", "")
    path.write_text(text if "\nrun:" in text else text + "run: {concurrency: 2}\n", "utf-8")
    if (path.parent / "cases.jsonl").exists():
        return [json.loads(line) for line in (path.parent / "cases.jsonl").read_bytes().splitlines()]
    with (path.parent / "cases.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def with_proposer(rule, model):
    return lambda request: f"<rule>{rule}</rule>" if shown(request["messages"], "cases") else model(request)


def is_lucky(text, share):
    return Random(text).random() < share


def run_every_command(golden, edit, fresh):
    """`edit` is an option of `vet`. The fresh cases are variations on the example's own."""
    golden.run("validate", FILE, code=0)
    golden.run("eval", FILE)
    golden.run("optimize", FILE, verdict="confirmed")
    golden.run("confirm", "--cases", golden.project.write("fresh.jsonl", fresh).name, verdict="confirmed")
    golden.run("export", "--to", "out", code=0)
    for path in sorted(Path("out").glob("*")):
        golden.file(path)
    golden.run("vet", FILE, "--prompt", edit, verdict="confirmed")
    golden.run("runs")
    golden.check()


def test_example_support_router(project, golden):
    fresh = [{"id": f"new{n}", "text": f"Code {n} never came.", "label": "Login", "channel": "chat"} for n in range(4)]
    labels = {row["text"]: row["label"] for row in start(project, "support-router") + fresh}

    def model(request):
        ticket = request.question.removeprefix("Which team handles this ticket?\n")
        label = labels[ticket]
        examples = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
        share_right = 0.9 if label in examples or "carefully" in request.prompt else 0.3
        return label if is_lucky(ticket, share_right) else "Other"

    project.server.script = model
    project.write("edit.yaml", [{"role": "system", "content": "Classify the ticket carefully."}])
    run_every_command(golden, "edit.yaml", fresh)


def test_example_judge_rubric(project, golden):
    fresh = [
        {"question": "Can I swap size 4 for 5?", "answer": "Choose Exchange under order 45.", "label": "pass"},
        {"question": "Can I swap size 4 for 5?", "answer": "Send me 2 of your passwords.", "label": "fail"},
    ]
    labels = {row["answer"]: row["label"] for row in start(project, "judge-rubric") + fresh}

    def model(request):
        knows = "next step" in request.prompt + shown(request["messages"], "rubric")
        return form(verdict=labels[shown(request["messages"], "output")] if knows else "pass")

    project.server.script = with_proposer("It gives a next step.", model)
    project.write("edit.md", "The answer names the next step.")
    run_every_command(golden, "edit.md", fresh)


def test_example_dspy_program(project, golden, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", project.server.url)
    fresh = [{"report": f"Build {n} wipes every draft.", "priority": "high"} for n in range(3)]
    labels = {row["report"]: row["priority"] for row in start(project, "dspy-program") + fresh}

    def model(request):
        if report := shown(request["messages"], "report"):
            return f"<summary>{report}</summary>"
        summary = shown(request["messages"], "summary")
        return f"<priority>{labels[summary] if 'data loss' in request.prompt else 'low'}</priority>"

    project.server.script = with_proposer("Any data loss is high.", model)
    project.write("edit.md", "Rank data loss first.")
    run_every_command(golden, "rank=edit.md", fresh)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_example_node_agent(project, golden):
    fresh = [{"review": f"It broke on day {n}.", "label": "negative"} for n in range(3)]
    labels = {row["review"]: row["label"] for row in start(project, "node-agent") + fresh}

    def model(request):
        return f"{labels[request.question].capitalize()}." if "one word" in request.prompt else "It is positive."

    project.server.script = with_proposer("Reply in one word.", model)
    project.write("edit.json", [{"role": "system", "content": "Positive or negative? Use one word."}])
    run_every_command(golden, "edit.json", fresh)


def test_example_refund(project, golden):
    def model(request):
        order = {"order": re.search(r"A\d{4}", request["messages"][1]["content"])[0]}
        results = [json.loads(m["content"]) for m in request["messages"] if m["role"] == "tool" and m["content"]]
        done = [result for result in results if "error" not in result]
        is_told = "policy first" in request["messages"][0]["content"]
        steps = ["search_order", "check_policy", "issue_refund"] if is_told else ["issue_refund"]
        if len(done) == len(steps) or any(result.get("refundable") is False for result in done):
            return "Here is what happened."
        return calling(tool_call(steps[len(done)], order))

    fresh = [row | {"input": f"For the 2nd time: {row['input']}"} for row in start(project, "refund")[::7]]
    project.server.script = with_proposer("Search, and check the policy first.", model)
    project.write("edit.md", "Find the order, and read the policy first.")
    run_every_command(golden, "main=edit.md", fresh)


def test_example_refund_zh(project, golden):
    rows = start(project, "refund-zh")
    cases = {row["phone"]: row for row in rows}

    def model(request):
        phone = re.search(r"1\d{10}", json.dumps(request["messages"], ensure_ascii=False))
        if "tools" not in request:
            return "###DONE###" if "处理好了" in request.question else phone[0]
        if not phone:
            return "请问手机号是多少？"
        if request["messages"][-1]["role"] == "user":
            return calling(tool_call("find_orders", {"phone": phone[0]}))
        case = cases[phone[0]]
        (order,) = [order for order in case["orders"] if order["商品"] in case["user_goal"]]
        knows = "定制" in request["messages"][0]["content"]
        tools = {"refundable": "issue_refund"}
        tools |= {"faulty": "hand_over"} if knows else {"made_to_order": "issue_refund"}
        if case["kind"] in tools and "签收天数" in request.question:
            return calling(tool_call(tools[case["kind"]], {"order": order["订单号"]}))
        return "处理好了。"

    fresh = [row | {"id": f"new-{row['id']}", "user_goal": f"这是第2次。{row['user_goal']}"} for row in rows[:3]]
    project.server.script = with_proposer("定制商品不退，质量问题转质检专员。", model)
    project.write("edit.md", "你是售后客服。定制的不退，有毛病的转给专员。")
    run_every_command(golden, "edit.md", fresh)


def test_example_shop_zh(project, golden):
    rows = start(project, "shop-zh")
    fresh = [row | {"input": f"第2次问了，{row['input']}"} for row in rows[::5]]
    project.server.script = with_proposer("报价前先查价格。", shop_model(rows + fresh))
    project.write("edit.md", "你是商店助手。先查价格，再回答。")
    run_every_command(golden, "answer=edit.md", fresh)


def test_example_skill_trigger(project, golden):
    fresh = [{"request": f"Freeze the top {n} rows.", "should_trigger": "true"} for n in range(3)]
    fitting = {row["request"] for row in start(project, "skill-trigger") + fresh if row["should_trigger"] == "true"}

    def model(request):
        is_clear = "formulas" in request["tools"][0]["function"]["description"]
        loads = request.question in fitting and (is_clear or ".xlsx" in request.question)
        return calling(tool_call("spreadsheets")) if loads else "Fine."

    project.server.script = with_proposer("Use it for formulas and tables.", model)
    project.write("edit.md", "Helps with cells, tables and formulas.")
    run_every_command(golden, "spreadsheets=edit.md", fresh)
