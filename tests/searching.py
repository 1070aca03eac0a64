"""Scripted proposers and agents for tests of the search."""

from copy import copy

from promptvet.search.strategies import STRATEGIES
from support import tickets


def data_of(notice):
    """A trial's notice as its key and its arguments."""
    return notice.kind.removeprefix("trial."), notice.arguments


def is_proposer(request):
    return request["model"] == "writer"


def with_proposer(project, reply, agent):
    project.configure(models=project.settings["models"] | {"writer": project.model("writer")}, proposer="writer")
    project.server.script = lambda request: reply(request) if is_proposer(request) else agent(request)


def tagged(text):
    return lambda request: f"<new_instruction>\n{text}\n</new_instruction>"


def chat_prompt(project, *messages):
    project.write("prompt.yaml", [{"role": "system", "content": "Route the ticket."}, *messages])
    project.configure(prompt="prompt.yaml", search={"examples": 6})


def learns_from_turns(request):
    shown = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
    return request.label if request.label in shown else "unsure"


def noisy(request):
    """Right on a share of the tickets that grows with the prompt's length."""
    luck = (sum(request.prompt.encode()) + 7 * request.number) % 10
    return request.label if luck < 3 + len(request.prompt) // 70 else "unsure"


def with_every_proposer(project, **search):
    """A small experiment in which examples, rewrites and settings all apply."""
    chat_prompt(project)
    project.write("train.jsonl", tickets(range(24)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.configure(search={"examples": 6, "params": {"temperature": {"low": 0, "high": 1}}} | search)
    with_proposer(project, lambda request: tagged(f"Rule {sum(request.question.encode())}.")(request), noisy)


def requests_until_the_search_ends(server, monkeypatch, name="native"):
    """A list that is given all of the server's requests so far when the strategy ends."""
    strategy, requests = STRATEGIES[name], []

    def run(task, scorer):
        try:
            return strategy.run(task, scorer)
        finally:
            requests[:] = server.requests

    wrapped = copy(strategy)
    wrapped.run = run
    monkeypatch.setitem(STRATEGIES, name, wrapped)
    return requests


def ties():
    """Against a baseline that is right on the odd cases, each prompt fixes one case and breaks one."""
    first = {}

    def is_right(request):
        is_odd = bool(request.number % 2)
        return is_odd != (first.setdefault((request.prompt, is_odd), request.number) == request.number)

    return is_right
