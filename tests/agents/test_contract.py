"""What every kind of the user's own agent must do alike. Each runs the same function."""

import json
import sys
import time

import pytest

from promptvet.notices import Notice
from support import PATIENCE_SECONDS, ChatServer, Raw, tickets, tool_call
from timing import SHORT_SECONDS, limit_only, start_limits_when

LIVE = ["python", "command", "url"]
MAIN = "\nif __name__ == '__main__':\n    print(json.dumps(respond(json.load(sys.stdin))))\n"


@pytest.fixture
def agent(project, kind):
    def install(*lines, **options):
        code = "import json, os, subprocess, sys, time\ndef respond(request):\n"
        code += "    number = int(request['messages'][-1]['content'].split()[2])\n"
        code += "".join(f"    {line}\n" for line in lines)
        project.write("agent.py", code + MAIN)
        exec(code, scope := {})

        def serve(request):
            try:
                return Raw(body=json.dumps(scope["respond"](request)))
            except Exception as error:
                return Raw(500, repr(error))

        host.script, rows = serve, tickets(range(3), tier=lambda n: "贵宾", expected_route=lambda n: "shop")
        if kind == "recorded":
            rows = [row | {"reply": scope["respond"]({"messages": [{"content": row["input"]}]})} for row in rows]
        project.write("train.jsonl", rows)
        ways = {
            "python": "agent.py:respond",
            "command": [sys.executable, "-I", "-S", "agent.py"],
            "url": host.url,
            "recorded": "reply",
        }
        project.configure(agent={kind: ways[kind], **options}, run={"concurrency": 1})

    with ChatServer() as host:
        yield install
        host.shutdown()


@pytest.mark.parametrize("kind", [*LIVE, "recorded"])
def test_every_part_of_the_reply_reaches_the_metrics(project, agent):
    messages = [{"role": "assistant", "tool_calls": [tool_call("查价")]}]
    reply = {
        "output": "好",
        "messages": messages,
        "data": {"route": "店"},
        "usage": {"input_tokens": 3, "output_tokens": 1},
    }
    agent(f"return {reply!r}")
    metrics = {"said": {"type": "equals", "value": "好"}, "tool": {"type": "calls-tool", "value": "查价"}}
    metrics |= {"route": {"type": "equals", "of": "data.route", "value": "店"}, "lean": {"type": "tokens", "max": 4}}
    project.configure(metrics=metrics)
    assert project.eval().json["summary"]["metrics"] == dict.fromkeys(metrics, 1)


@pytest.mark.parametrize("kind", [*LIVE, "recorded"])
def test_a_wrong_reply_is_one_cases_error(project, agent):
    agent("return {'output': ['a list']} if number == 1 else {'output': 'a'}")
    ran = project.eval()
    assert (ran.code, [bool(each["error"]) for each in ran.json["cases"]]) == (3, [False, True, False])


@pytest.mark.parametrize("kind", LIVE)
def test_the_request_holds_the_candidate_and_never_the_answer(project, server, agent):
    agent("return {'output': json.dumps(request)}")
    project.write("prompt.md", "Serve {{customer}}.")
    project.configure(params={"temperature": 0})
    assert json.loads(project.eval().json["cases"][0]["output"]) == {
        "prompts": {"main": "Serve {{customer}}."},
        "model": {"name": "openai/main", "base_url": server.url},
        "params": {"temperature": 0},
        "messages": [{"role": "user", "content": "ticket number 0 needs a team"}],
        "vars": {"tier": "贵宾"},
    }


@pytest.mark.parametrize("kind", LIVE)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("raise ValueError('库存服务 is down')", "库存服务 is down"),
        ("return {'answer': 'misnamed'}", 'output: Field required; it is {"answer": "misnamed"}'),
        ("return {'output': 'a', 'model': 'main-mini'}", 'used "main-mini"'),
        ("return {'output': 'a', 'messages': [{'type': 'ai'}]}", "each needs a role"),
    ],
)
@pytest.mark.slow
def test_a_failure_shows_the_agents_own_message_and_the_rest_go_on(project, agent, line, message):
    agent(f"if number == 1: {line}", "return {'output': 'a'}")
    project.configure(run={"timeout_s": PATIENCE_SECONDS, "concurrency": 1})
    ran = project.eval()
    assert (ran.code, [case["score"] for case in ran.json["cases"]]) == (3, [0, None, 0])
    assert message in ran.json["cases"][1]["error"]


@pytest.mark.parametrize("kind", LIVE)
@pytest.mark.slow
def test_a_case_that_hangs_times_out_and_the_rest_go_on(project, agent, monkeypatch):
    agent("if number == 1: time.sleep(600)", "return {'output': 'a'}")
    project.configure(run={"timeout_s": SHORT_SECONDS, "concurrency": 1})
    limit_only(monkeypatch, lambda request: "number 1 " in request["messages"][-1]["content"])
    ran = project.eval()
    assert (ran.code, [case["score"] for case in ran.json["cases"]]) == (3, [0, None, 0])
    assert ran.json["cases"][1]["error"] == Notice("error.no_reply", seconds=SHORT_SECONDS)


@pytest.mark.parametrize("kind", LIVE)
def test_half_an_emoji_is_no_crash(project, agent):
    agent("return {'output': 'a' + chr(0xD83D)}")
    assert project.eval().json["cases"][0]["output"] == "a?"


@pytest.mark.parametrize("kind", ["python", "command"])
@pytest.mark.slow
def test_a_hung_agent_is_ended_with_its_children(project, agent, monkeypatch):
    agent("subprocess.Popen(['sh', '-c', 'while :; do echo >> beats; sleep 0.02; done'])", "time.sleep(600)")
    project.write("train.jsonl", tickets([1]))
    beats = project.write("beats", "")
    project.configure(run={"timeout_s": SHORT_SECONDS})
    start_limits_when(monkeypatch, beats.read_text)
    assert (project.eval().code, beats.read_text() != "") == (3, True)
    # A child that was killed in the middle of a beat may still finish it.
    last = len(beats.read_text())
    time.sleep(0.3)
    assert len(beats.read_text()) <= last + 1


@pytest.mark.parametrize("kind", LIVE)
@pytest.mark.parametrize(("options", "calls"), [({}, 3), ({"version": "1"}, 0)])
@pytest.mark.slow
def test_replies_outlive_a_run_only_with_a_version(project, agent, options, calls):
    agent("return {'output': 'a'}", **options)
    project.eval()
    assert project.eval().json["spent"]["calls"] == calls


@pytest.mark.parametrize("kind", ["command"])
def test_a_command_finds_the_candidate_as_files(project, agent):
    read = "open(os.environ['PROMPTVET_PROMPT_DIR'] + '/prompt.md', encoding='utf-8').read()"
    agent(f"return {{'output': ['billing', 'shipping', 'returns'][number % 3] if {read} == '魔法' else 'no'}}")
    project.write("train.jsonl", tickets(range(6)))
    project.write("holdout.jsonl", tickets(range(100, 106)))
    project.variants("魔法")
    ran = project.optimize()
    assert (ran.json["verdict"], "ignoring" in ran.err) == ("confirmed", False)


@pytest.mark.parametrize("kind", ["command"])
@pytest.mark.parametrize(
    ("line", "message"),
    [("print('Starting up')", 'is not JSON: "Starting up'), ("sys.exit('no licence')", "code 1: no licence")],
)
def test_what_a_command_prints_by_mistake_is_shown(project, agent, line, message):
    agent(line, "return {'output': 'a'}")
    assert message in project.eval().json["cases"][0]["error"]


@pytest.mark.parametrize(
    ("reply", "message"), [(Raw(500, "boom"), "HTTP 500: boom"), (Raw(200, "<html>"), 'not JSON: "<html>"')]
)
def test_a_url_that_fails_every_case_still_reports_each(project, server, monkeypatch, reply, message):
    monkeypatch.setenv("AGENT_KEY", "k")
    server.script = lambda request: reply
    project.configure(agent={"url": server.url, "api_key_env": "AGENT_KEY"})
    assert [message in each["error"] for each in project.eval().json["cases"]] == [True] * 40
    assert set(server.keys) == {"Bearer k"}


@pytest.mark.parametrize(("named", "warnings"), [({}, 2), ({"model": True}, 1)])
def test_an_agent_that_ignores_the_request_is_called_out(project, server, named, warnings):
    server.script = lambda request: Raw(body={"output": "billing"} | dict.fromkeys(named, request["model"]["name"]))
    project.configure(agent={"url": server.url}, models={name: project.model(name) for name in ("main", "other")})
    project.variants("Another.", models=["other"])
    assert sum("the agent may" in why or "it may be" in why for why in project.optimize().json["reasons"]) == warnings


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"command": ["no-such-program"]}, "is no program that can be run"),
        ({"command": []}, "`command` is empty"),
        ({"url": "localhost:80"}, "is not a URL"),
        ({"url": "http://127.0.0.1:9/", "api_key_env": "UNSET_KEY"}, "UNSET_KEY is not set"),
        ({"python": "a.py:f", "recorded": "x"}, "Keep one"),
        ({"recorded": "reply"}, 'no case has "reply"'),
        ({"recorded": "input"}, "recorded replies cannot change"),
    ],
)
def test_a_mistake_is_named(project, agent, message):
    project.configure(agent=agent)
    project.refuses("experiment.yaml:", message)


def test_replies_in_the_wrong_form_count_against_the_budget(project, server):
    server.script = lambda request: Raw(body={"answer": "x"})
    project.configure(agent={"url": server.url}, budget={"calls": 45})
    assert (project.eval().code, len(server.requests)) == (3, 45)


@pytest.mark.parametrize("kind", LIVE)
@pytest.mark.slow
def test_a_reply_past_the_limit_is_one_cases_error(project, agent):
    agent("return {'output': 'x' * 10_000_001 if number == 1 else 'a'}")
    cases = project.eval().json["cases"]
    assert [each["output"] for each in cases[::2]] == ["a", "a"]
    assert "too large: the limit is 10,000,000 bytes" in cases[1]["error"]
