"""How much of the budget a proposer gets before one of its instructions has clearly won."""

import random
from itertools import count

import pytest

from searching import is_proposer, ties, with_proposer
from support import right_when

FINDINGS = "<findings>The labels are missing.</findings>"


def propose(project, calls, findings, is_right):
    """The proposer's instructions are "Idea 1.", "Idea 2." and so on. The baseline is right on the odd cases."""
    numbers = count(1)
    project.configure(budget={"calls": calls}, run={"concurrency": 1})
    with_proposer(
        project,
        lambda request: f"{findings}<new_instruction>Idea {next(numbers)}.</new_instruction>",
        right_when(lambda request: is_right(request) if "Idea" in request.prompt else request.number % 2),
    )
    return project.optimize().json


def calls_on_ideas(server):
    return sum("Idea" in request.prompt or is_proposer(request) for request in server.requests)


def no_effect(request):
    return request.number % 2


def harm(request):
    return False


def noise(request):
    return random.Random(request.prompt + request.question).random() < 0.4


@pytest.mark.parametrize(
    ("effect", "findings"), [(no_effect, ""), (harm, ""), (noise, ""), (no_effect, FINDINGS), (harm, FINDINGS)]
)
def test_a_useless_proposer_gets_a_tenth_of_the_budget_and_the_user_is_told(project, server, effect, findings):
    result = propose(project, 800, findings, effect)
    assert calls_on_ideas(server) <= 80
    assert "The proposer was dropped" in result["reasons"][-1]


@pytest.mark.parametrize(("calls", "least", "most"), [(400, 41, 120), (800, 81, 170), (2000, 0, 200)])
def test_a_second_chance_is_limited_and_within_a_tenth_of_the_default_budget(project, server, calls, least, most):
    result = propose(project, calls, FINDINGS, ties())
    assert least <= calls_on_ideas(server) <= most
    assert "The proposer was dropped" in result["reasons"][-1]


@pytest.mark.parametrize(("findings", "verdict"), [(FINDINGS, "confirmed"), ("", "unchanged")])
def test_a_proposer_that_explains_itself_and_holds_its_own_can_win_in_a_later_turn(project, findings, verdict):
    tie = ties()
    result = propose(project, 400, findings, lambda request: "Idea 4." in request.prompt or tie(request))
    assert result["verdict"] == verdict
