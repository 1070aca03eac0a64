import pytest

from promptvet.results import FrontPoint
from promptvet.search.strategy import dominates
from searching import chat_prompt, learns_from_turns, tagged, with_proposer
from support import right_when, tickets


@pytest.fixture
def priced(project):
    project.write("holdout.jsonl", tickets(range(100, 180)))
    prices = {"main": 100, "cheap": 1}
    project.configure(
        models={name: project.model(name, price={"input": usd, "output": usd}) for name, usd in prices.items()},
        search={"examples": 0, "models": ["cheap"], "goal": "cost"},
    )
    return project


@pytest.mark.parametrize(
    ("right", "verdict"),
    [
        (lambda n: True, "confirmed"),
        (lambda n: n % 20 >= 3, "unchanged"),
        (lambda n: n < 100 or n % 20 >= 3, "regressed"),
    ],
    ids=["identical", "15 points worse", "15 points worse only where the search cannot see"],
)
@pytest.mark.slow
def test_a_cheaper_model_is_confirmed_only_if_it_is_as_good(priced, server, right, verdict):
    server.script = right_when(lambda request: request["model"] == "main" or right(request.number))
    result = priced.optimize().json
    assert result["verdict"] == verdict
    assert (result["winner"] or {}).get("model") == (None if verdict == "unchanged" else "cheap")


@pytest.mark.slow
def test_a_cheaper_model_that_falls_short_is_given_examples(priced, server):
    search = priced.settings["search"]
    chat_prompt(priced)
    priced.configure(search=search | {"examples": 6})
    server.script = lambda request: request.label if request["model"] == "main" else learns_from_turns(request)
    result = priced.optimize().json
    assert (result["verdict"], result["winner"]["model"], len(result["pieces"])) == ("confirmed", "cheap", 3)
    assert all(len(request["messages"]) == 2 for request in server.requests if request["model"] == "main")


def test_without_prices_a_shorter_prompt_is_cheaper(project):
    project.write("holdout.jsonl", tickets(range(100, 180)))
    project.write("prompt.md", "Route the ticket, and take great care in doing so. " * 3)
    project.configure(search={"examples": 0, "goal": "cost"})
    with_proposer(project, tagged("Route it."), right_when(lambda request: True))
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"]) == ("confirmed", "Route it.")


def test_the_front_shows_a_cheap_model_that_lost(priced, server):
    server.script = right_when(lambda request: request["model"] == "main" or request.number % 2)
    cheap, main = priced.optimize().json["front"]
    assert [(point["model"], point["cases"]) for point in (cheap, main)] == [("cheap", 16), ("main", 40)]
    assert (cheap["objective"] < 1, main["objective"]) == (True, 1)
    assert main["usd"] == pytest.approx(main["tokens"] * 100 / 1e6)
    assert "USD per 1,000" in priced.run("show").out


@pytest.mark.parametrize(
    ("differences", "wins"),
    [
        ({}, True),
        ({"trial": 9}, False),
        ({"trial": 9, "tokens": 99}, True),
        ({"objective": 0.9, "tokens": 101}, False),
        ({"objective": 0.9, "latency_ms": 110}, True),
        ({"objective": 0.9, "latency_ms": 200}, False),
        ({"objective": 0.9, "cases": 16}, False),
    ],
)
def test_what_puts_a_trial_off_the_front(differences, wins):
    point = FrontPoint(trial=5, model="m", objective=0.8, cases=40, tokens=100, usd=None, latency_ms=100)
    assert dominates(point.model_copy(update={"trial": 1} | differences), point) == wins
