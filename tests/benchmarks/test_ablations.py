"""Each ablation takes its own part out of the search, and no other."""

import pytest

from experiments.benchmarks.harness.patches import ABLATIONS
from searching import is_proposer, ties, with_proposer
from support import right_when, shown


def optimize_with(name, project):
    with ABLATIONS[name]():
        project.optimize()


@pytest.mark.parametrize("name", ABLATIONS)
def test_an_ablation_removes_one_thing(project, server, name):
    replies = iter(["WINNER"])
    project.configure(run={"concurrency": 1}, search={"examples": 0})
    with_proposer(
        project,
        lambda request: next(replies, f"Idea {sum(request.question.encode())}."),
        right_when(lambda request: "WINNER" in request.prompt and request.number >= 10),
    )
    optimize_with(name, project)
    requests = [request["messages"] for request in server.requests if is_proposer(request)]
    shows_passing_cases = any(" passes>" in (shown(messages, "cases") or "") for messages in requests)
    shows_history = any(shown(messages, "earlier_attempts") for messages in requests)
    assert shows_passing_cases == (name != "no-passing-cases")
    assert shows_history == (name != "no-history")


@pytest.mark.parametrize(("name", "requests"), [("whole", 5), ("no-second-chance", 2)])
def test_without_a_second_chance_a_promising_proposer_gets_one_turn(project, server, name, requests):
    tie = ties()
    project.configure(budget={"calls": 400}, run={"concurrency": 1}, search={"examples": 0})
    with_proposer(
        project,
        lambda request: f"<findings>No labels.</findings><rule>Idea {sum(request.question.encode())}.</rule>",
        right_when(lambda request: tie(request) if "Idea" in request.prompt else request.number % 2),
    )
    optimize_with(name, project)
    assert sum(map(is_proposer, server.requests)) == requests
