"""A scripted refund desk: an agent that must ask for the order, a user who knows it, and tools with state."""

import re

from support import calling, tool_call

STOP = "###DONE###"
WORLD = """
BOOK = {"refunded": []}
def fresh(vars): return BOOK
def refund(order, state):
    state["refunded"].append(order)
    return "ok"
"""
REFUND = {"name": "refund", "parameters": {"properties": {"order": {"type": "string"}}}, "python": "world.py:refund"}


def wishes(numbers, **fields):
    return [
        {"id": f"w{n}", "user_goal": f"SECRET: get A{n} refunded", "expected": f"A{n}", "shop": "north"} | fields
        for n in numbers
    ]


def user(request):
    last, order = request.question, re.search(r"A\d+", request["messages"][0]["content"])[0]
    if "Which order" in last:
        return f"It is {order}."
    return STOP if len(request["messages"]) > 2 else "I want a refund."


def agent(request):
    if request["messages"][-1]["role"] == "tool":
        return "Refunded."
    if order := re.search(r"A\d+", request.question):
        return calling(tool_call("refund", {"order": order[0]}))
    return "Which order?" if "Ask" in request["messages"][0]["content"] else "I cannot tell."


def open_desk(project, rows, user=user, agent_script=agent, **settings):
    project.server.script = lambda request: (user if request["model"] == "customer" else agent_script)(request)
    project.write("prompt.md", "Ask which order.")
    project.write("world.py", WORLD)
    project.write("talk.jsonl", rows)
    usual = {
        "models": {name: project.model(name) for name in ("main", "customer")},
        "cases": {"path": "talk.jsonl", "holdout": 0},
        "simulated_user": {"model": "customer", "goal": "user_goal", "max_turns": 4, "stop": STOP},
        "agent": {"state": "world.py:fresh", "tools": [REFUND]},
        "metrics": {"done": {"type": "equals", "of": "join(',', data.state.refunded)"}},
    }
    project.configure(**usual | settings)


def sent_to(server, model):
    return [request for request in server.requests if request["model"] == model]
