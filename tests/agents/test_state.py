import json
import sys

import pytest

from simulating import REFUND, WORLD, agent, open_desk, wishes
from support import Raw, calling, form, tool_call

OWN_AGENT = """
import json, re, sys
def respond(request):
    assert "SECRET" not in json.dumps(request) and request["vars"] == {"shop": "north"}
    order = re.search(r"A\\d+", request["messages"][-1]["content"])
    request["state"]["refunded"] += [order[0]] if order else ["asked"]
    return {"output": "Refunded." if order else "Which order?", "data": {"state": request["state"]}}
if __name__ == "__main__":
    print(json.dumps(respond(json.load(sys.stdin))))
"""


def one_reply(project, **settings):
    open_desk(project, [{"input": "Refund A1", "expected": "A1", "shop": "north"}], simulated_user=None, **settings)


def test_the_state_is_made_from_the_vars_alone(project):
    open_desk(project, wishes([1]))
    project.write("world.py", WORLD + "async def fresh(vars): return BOOK | {'vars': vars}")
    assert project.eval().json["cases"][0]["data"]["state"]["vars"] == {"shop": "north"}


def test_the_state_lasts_through_scripted_turns(project):
    open_desk(project, [{"turns": ["A1", "A2"], "expected": "A1,A2"}], simulated_user=None)
    (case,) = project.eval().json["cases"]
    assert [each["data"]["state"]["refunded"] for each in case["turns"]] == [["A1"], ["A1", "A2"]]


def test_the_model_cannot_pass_a_state_of_its_own(project):
    def forging(request):
        forged = calling(tool_call("refund", {"order": "A1", "state": {"refunded": []}}))
        return "Done." if request["messages"][-1]["role"] == "tool" else forged

    one_reply(project, agent_script=forging)
    assert project.eval().json["summary"]["score"] == 1


def test_a_baseline_that_is_asked_for_a_comparison_changes_another_state(project):
    metrics = {
        "better": {"type": "pairwise", "against": "baseline"},
        "done": {"type": "equals", "of": "join(',', data.state.refunded)"},
    }
    script = lambda request: agent(request) if request.get("tools") else form(winner="A")  # noqa: E731
    rows = [{"turns": ["A1", "A2"], "expected": "A1,A2"}]
    open_desk(project, rows, agent_script=script, simulated_user=None, metrics=metrics)
    assert project.eval().json["summary"]["metrics"]["done"] == 1


@pytest.mark.parametrize(("body", "error"), [("return vars['x']", "raised KeyError"), ("pass", "Return a dict")])
def test_a_state_that_cannot_be_made_is_an_error(project, server, body, error):
    one_reply(project)
    project.write("world.py", f"{WORLD}def fresh(vars): {body}")
    assert error in project.eval().json["cases"][0]["error"]
    assert not server.requests


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": "world.py:frish", "tools": [REFUND]}, 'agent.state: world.py has no function "frish"'),
        ({"tools": [REFUND]}, "nothing gives it"),
        ({"state": "world.py:fresh"}, "there are none"),
        ({"state": "world.py:fresh", "recorded": "shop"}, "runs no tools"),
        ({"state": "world.py:fresh", "tools": [REFUND | {"parameters": {"properties": {"state": {}}}}]}, "Rename it"),
    ],
)
def test_mistakes_are_refused_before_any_call(project, settings, message):
    one_reply(project, agent=settings)
    project.refuses(message, command="eval")


@pytest.mark.parametrize("kind", [pytest.param("python", marks=pytest.mark.slow), "command", "url"])
def test_an_own_agent_is_sent_the_state_that_it_last_returned_and_never_the_goal(project, server, kind):
    exec(OWN_AGENT, own := {"__name__": "own"})
    project.write("own.py", OWN_AGENT)
    where = {"python": "own.py:respond", "command": [sys.executable, "own.py"], "url": server.url}[kind]
    open_desk(
        project,
        wishes([1]),
        agent_script=lambda request: Raw(body=own["respond"](request)),
        agent={kind: where, "state": "world.py:fresh"},
    )
    assert project.eval().json["cases"][0]["data"]["state"] == {"refunded": ["asked", "A1"]}


def test_an_own_agent_that_returns_no_state_is_an_error_and_a_ping_shows_it(project, server):
    settings = {"url": server.url, "state": "world.py:fresh"}
    open_desk(project, wishes([1]), agent_script=lambda request: Raw(body={"output": "OK"}), agent=settings)
    assert "no `data.state`" in project.eval().json["cases"][0]["error"]
    assert "no `data.state`" in project.run("validate", "experiment.yaml", "--ping").err
    assert "SECRET" not in json.dumps([each for each in server.requests if "prompts" in each])
