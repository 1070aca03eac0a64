"""The keys under which replies are stored. If one changes, users pay again for all that they have cached."""

import hashlib
import json
import sqlite3
import sys
from contextlib import closing

import pytest

from support import Raw, calling, completion, form, tickets, tool_call

AGENT = """
import json, sys

def respond(request):
    return {"output": "billing"}

if __name__ == "__main__":
    print(json.dumps(respond(json.load(sys.stdin))))
"""


@pytest.fixture
def tiny(small):
    small.write("train.jsonl", tickets(range(3), tier=lambda n: "贵宾"))
    small.write("holdout.jsonl", tickets(range(100, 106), tier=lambda n: "basic"))
    small.server.script = lambda request: request.label if "MAGIC" in request.prompt else "unsure"
    return small


def stored_keys():
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        return [key for (key,) in journal.execute("SELECT key FROM replies")]


def check_keys(golden, *commands):
    for command in commands:
        assert golden.project.run(*command, "experiment.yaml").code in (0, 1, 3)
    for run in golden.run_ids():
        golden.normalise(run)
    golden.note("keys", sorted(map(golden.normalise, stored_keys())))
    golden.check()


def test_keys_of_a_chat_model(tiny, golden):
    tiny.configure(params={"temperature": 0.5, "stop": ["\n"], "response_format": {"type": "text"}})
    check_keys(golden, ["eval", "--repeat", "2"], ["eval", "--no-cache"])


def test_keys_of_a_tool_loop(tiny, golden):
    tiny.configure(agent={"tools": [{"name": "look", "description": "Looks it up.", "result": "found"}]})
    tiny.server.script = lambda request: "billing" if request.question == "found" else calling(tool_call("look"))
    check_keys(golden, ["eval"])


def test_keys_of_a_refused_request(tiny, golden):
    tiny.server.script = lambda request: completion(None, "content_filter") if request.number == 1 else "billing"
    check_keys(golden, ["eval"])


def test_keys_of_a_judge(tiny, golden):
    tiny.configure(
        models={"main": tiny.model("main"), "judge": tiny.model("judge", params={"max_tokens": 99})},
        judge="judge",
        metrics={"polite": {"type": "llm-rubric", "value": "It is polite.", "veto": True}},
    )
    tiny.server.script = lambda request: form(verdict="fail") if request["model"] == "judge" else "unsure"
    check_keys(golden, ["eval"])


def test_keys_of_a_proposer(tiny, golden):
    agent = tiny.server.script
    models = {name: tiny.model(name) for name in ("main", "writer")}
    tiny.configure(models=models, proposer="writer", search={"examples": 0})
    tiny.server.script = lambda request: "<rule>MAGIC</rule>" if request["model"] == "writer" else agent(request)
    check_keys(golden, ["optimize"])


def test_keys_of_a_held_out_pair(tiny, golden):
    check_keys(golden, ["vet", "--prompt", "edit.md"])


def test_keys_of_a_pair_against_saved_scores(tiny, golden):
    save = ["eval", "--split", "all", "--save-baseline", "old.json"]
    check_keys(golden, save, ["vet", "--prompt", "edit.md", "--baseline", "old.json"])


@pytest.mark.parametrize("version", [None, "v1"])
def test_keys_of_a_url_agent(tiny, golden, version):
    tiny.configure(agent={"url": tiny.server.url, "version": version})
    tiny.server.script = lambda request: Raw(body={"output": request["prompts"]["main"]})
    check_keys(golden, ["vet", "--prompt", "edit.md"])


@pytest.mark.parametrize("version", [None, "v1"])
@pytest.mark.parametrize(
    "agent", [{"python": "agent.py:respond"}, {"command": [sys.executable, "agent.py"]}], ids=["python", "command"]
)
def test_keys_of_an_agent_in_the_project(tiny, agent, version):
    """These keys hold the project's path, so the test spells out how they are made."""
    tiny.write("agent.py", AGENT)
    tiny.write("train.jsonl", tickets([0], tier=lambda n: "贵宾"))
    tiny.configure(agent=agent | {"version": version}, params={"temperature": 0})
    run = tiny.eval().json["run"]
    request = {
        "prompts": {"main": "Route the ticket."},
        "model": {"name": "openai/main", "base_url": tiny.server.url},
        "params": {"temperature": 0},
        "messages": [{"role": "user", "content": "ticket number 0 needs a team"}],
        "vars": {"tier": "贵宾"},
    }
    identity, attempt = [str(tiny.folder.resolve()), agent.get("python"), agent.get("command", [])], 0
    text = json.dumps([identity, version, request, attempt], sort_keys=True, separators=(",", ":"))
    key = hashlib.sha256(text.encode()).hexdigest()[:32]
    assert stored_keys() == [key if version else f"{key} {run}"]
