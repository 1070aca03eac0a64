import pytest

from searching import chat_prompt, learns_from_turns, tagged, with_proposer
from support import completion, right_when, tickets

PRICE = {"input": 1, "output": 10}


def validated(project, **settings):
    project.configure(**settings)
    return project.run("validate", "experiment.yaml", "--json").json


@pytest.fixture
def priced(project):
    project.configure(models={"main": project.model("main", price=PRICE)})
    chat_prompt(project)
    return project


def test_without_a_price_only_calls_are_expected(project):
    result = validated(project)
    assert (result["expected_calls"], result["expected_usd"]) == (40, None)
    assert result["prices"] == [{"model": "main", "source": None, "input": None, "output": None}]


def test_both_figures_and_the_price_are_shown(priced):
    shown = priced.run("validate", "experiment.yaml").out
    assert "expect `optimize` to take about" in shown and "makes at most 2,000 and $" in shown
    assert "main: $1 in and $10 out, per million tokens (your price)" in shown


def test_after_an_eval_the_journals_lengths_bring_it_near_what_is_spent(priced, server):
    server.script = lambda request: completion(learns_from_turns(request), input_tokens=50, output_tokens=3000)
    before = validated(priced)
    priced.eval("--sample", 4)
    after, spent = validated(priced), priced.optimize().json["spent"]["usd"]
    assert (before["expected_from"], after["expected_from"]) == ("typical", "journal")
    assert before["expected_usd"] < spent / 10
    assert 0.4 < after["expected_usd"] / spent < 2.5


def test_lengths_from_another_model_under_the_same_alias_are_not_used(priced):
    priced.eval("--sample", 2)
    assert validated(priced, models={"main": priced.model("other", price=PRICE)})["expected_from"] == "typical"


def test_thinking_raises_it_and_a_token_limit_lowers_it_again(priced):
    plain = validated(priced)["expected_usd"]
    thinking = validated(priced, params={"reasoning_effort": "high"})["expected_usd"]
    limited = validated(priced, params={"reasoning_effort": "high", "max_tokens": 8})["expected_usd"]
    assert thinking > 5 * max(plain, limited)


@pytest.mark.parametrize("budget", [{"calls": 200}, {"usd": 0.01}, {}])
def test_it_is_never_above_the_worst_case(priced, budget):
    result = validated(priced, budget=budget)
    assert 0 < result["expected_calls"] <= result["max_calls"]
    assert 0 < result["expected_usd"] <= result["max_usd"]


def with_a_strong_agent(project, **search):
    """200 train cases, and an agent that any rewrite lifts from a half to seven in eight."""

    def reply(request):
        return tagged(f"Route it by MAGIC, rule {sum(request.question.encode())}.")(request)

    chat_prompt(project)
    project.write("train.jsonl", tickets(range(200, 400)))
    project.configure(search=search)
    with_proposer(project, reply, right_when(lambda r: r.number % (8 if "MAGIC" in r.prompt else 2)))


def test_a_strong_agents_search_takes_about_the_expected_calls(project):
    with_a_strong_agent(project)
    expected = validated(project)["expected_calls"]
    assert 0.7 < expected / project.optimize().json["spent"]["calls"] < 1.4


def test_one_rewrite_takes_exactly_the_expected_calls(project):
    with_a_strong_agent(project, strategy="one-rewrite")
    assert validated(project)["expected_calls"] == project.optimize().json["spent"]["calls"] == 1 + 2 * 16 + 2 * 40


def test_with_no_proposer_every_case_and_many_example_sets_are_expected(project):
    with_a_strong_agent(project)
    assert 4 * validated(project)["expected_calls"] < validated(project, proposer="none")["expected_calls"]


@pytest.mark.parametrize(
    ("prompt", "low", "high"),
    [
        ("Route it. " * 800, 0.1, 0.4),
        ("Route it. " * 800 + "{{input}}", 0.1, 0.4),
        ("Route it. " * 100, 1, 1),
        ("Route {{input}}. " + "Think. " * 1200, 1, 1),
    ],
    ids=["long", "slot last", "too short to cache", "slot first"],
)
def test_claudes_prompt_cache_is_counted(project, server, monkeypatch, prompt, low, high):
    monkeypatch.setenv("ANTHROPIC_API_BASE", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
    project.write("prompt.md", prompt)
    cached = validated(project, models={"main": "anthropic/claude-sonnet-4-6"})
    plain = validated(project, models={"main": project.model("main", price={"input": 3, "output": 15})})
    assert low <= cached["expected_usd"] / plain["expected_usd"] <= high
