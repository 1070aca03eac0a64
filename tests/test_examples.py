"""Each example as `init` writes it, with a scripted server in place of its model."""

import csv
import json
import re
import shutil
import subprocess
import sys
import venv
from importlib.util import find_spec

import pytest
import yaml

import promptvet
from promptvet.commands.init import EXAMPLES
from promptvet.config.settings import Settings
from promptvet.models.routing import is_local
from support import calling, completion, shop_model, shown, tool_call


@pytest.fixture(autouse=True)
def frameworks_stay_local(monkeypatch, server, tmp_path_factory):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path_factory.mktemp("dspy")))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def example(project, name):
    path = promptvet.init("example", example=name)
    path.write_text(path.read_text("utf-8").replace("http://localhost:11434/v1", project.server.url), "utf-8")
    return path


def own_venv(folder):
    """Makes a project's virtualenv, and installs it in editable mode. Its libraries are those of the tests."""
    if not find_spec("pydantic_ai"):
        pytest.skip("pydantic-ai is not installed")
    venv.create(folder / ".venv", symlinks=True)
    site = next(folder.glob(".venv/lib/*/site-packages"))
    (site / "libraries.pth").write_text("\n".join(path for path in sys.path if path.endswith("site-packages")))
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--editable", "."]
    subprocess.run([".venv/bin/python", "-m", "pip", *install], cwd=folder, check=True)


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


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "pydantic-agent"])
def test_it_is_valid_and_its_budget_is_enough(project, name, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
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


def git(folder, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=folder, text=True)


def tuned_lines(path):
    """Commits a project, tunes it, exports the winner to a branch, and returns the lines that the commit changes."""
    folder = path.parent
    path.write_text(path.read_text("utf-8").replace("concurrency: 4", "concurrency: 2"), "utf-8")
    git(folder, "init", "--quiet")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message", "Start")
    assert not [warning for warning in promptvet.validate(path).warnings if "cannot run" in warning]
    result = promptvet.optimize(path)
    assert (result.verdict, result.winner.holdout.score) == ("confirmed", 1)
    promptvet.export(result.run, git_branch="tuned")
    assert git(folder, "status", "--porcelain", "--", "*.py") == ""
    files = git(folder, "diff", "--name-only", "HEAD", "tuned").split()
    diff = git(folder, "diff", "--unified=0", "HEAD", "tuned", "--", "*.py")
    return files, [line for line in diff.splitlines() if re.match(r"[-+](?![-+]{2} )", line)]


def in_full(reply):
    """A reply with the fields that OpenAI's own client requires."""
    reply.body |= {"object": "chat.completion", "created": 1}
    reply.body["usage"]["total_tokens"] = 12
    return reply


@pytest.mark.slow
def test_pydantic_agent_is_tuned_in_its_own_virtualenv(project, server, git_identity):
    path = example(project, "pydantic-agent")
    own_venv(path.parent)
    cases = map(json.loads, (path.parent / "cases.jsonl").read_bytes().splitlines())
    teams = {case["input"]: case["expected"]["team"] for case in cases}

    def model(request):
        asked = next(message["content"] for message in request["messages"] if message["role"] == "user")
        if request["messages"][-1]["role"] != "tool":
            return in_full(calling(tool_call("lookup_order", {"order": re.search(r"A\d{4}", asked)[0]})))
        is_told = "lost order" in json.dumps(request["tools"][-1])
        urgent = json.loads(request.question)["status"] == "lost" if is_told else True
        return in_full(calling(tool_call("final_result", {"team": teams[asked], "urgent": urgent}, "2")))

    server.script = proposing("Only a lost order is.", "urgent", model)
    files, lines = tuned_lines(path)
    assert files == ["desk.py"]
    assert lines == [
        '-    urgent: bool = Field(description="Whether it is urgent.")',
        '+    urgent: bool = Field(description="Whether it is urgent. Only a lost order is.")',
    ]


@pytest.mark.parametrize("text", ["Give the bug a priority.", "How soon to fix it."], ids=["docstring", "desc"])
@pytest.mark.slow
def test_dspy_program_is_tuned_through_its_signatures(project, server, git_identity, text):
    path = example(project, "dspy-program")
    labels = {row["report"]: row["priority"] for row in rows(path)}

    def model(request):
        if report := shown(request["messages"], "report"):
            return f"<summary>{report}</summary>"
        is_told = f"{text} Data loss is high." in " ".join(request.prompt.split())
        return f"<priority>{labels[shown(request['messages'], 'summary')] if is_told else 'low'}</priority>"

    server.script = proposing("Data loss is high.", "high", model)
    files, lines = tuned_lines(path)
    removed, *added = [line[1:].replace('"', "") for line in lines]
    assert (files, text in removed) == (["program.py"], True)
    assert " ".join(added).split() == removed.replace(text, f"{text} Data loss is high.").split()


GRAPH = """from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from .prompts import SYSTEM

model = ChatOpenAI(model="main", api_key="none")


def route(state):
    return {"messages": [model.invoke([("system", SYSTEM), *state["messages"]])]}


graph = StateGraph(MessagesState).add_node(route).add_edge(START, "route").compile()
"""


@pytest.mark.skipif(not find_spec("langgraph"), reason="LangGraph is not installed")
@pytest.mark.slow
def test_a_langgraph_agent_in_a_package_is_tuned_with_no_adapter(project, server, git_identity):
    project.write("src/router/__init__.py", "")
    project.write("src/router/graph.py", GRAPH)
    project.write("src/router/prompts.py", 'SYSTEM = "Route the ticket."  # keep it short\n')
    agent = {"python": "src/router/graph.py:graph"}
    project.configure(prompt="src/router/prompts.py::SYSTEM", agent=agent, proposer="main", run={"concurrency": 2})

    def model(request):
        return in_full(completion(request.label if "one word" in request.prompt else "unsure"))

    server.script = proposing("Reply with one word.", "unsure", model)
    assert tuned_lines(project.folder / "experiment.yaml") == (
        ["src/router/prompts.py"],
        [
            '-SYSTEM = "Route the ticket."  # keep it short',
            '+SYSTEM = """Route the ticket.',
            '+Reply with one word."""  # keep it short',
        ],
    )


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
