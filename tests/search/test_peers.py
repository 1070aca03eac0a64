"""GEPA and MIPROv2, beyond what every strategy is held to."""

import pytest

from searching import chat_prompt, is_proposer, with_proposer
from support import tickets

pytestmark = pytest.mark.parametrize("strategy", ["gepa", "miprov2"])

BETTER = "Route the ticket, and think of the customer."


def follows(text):
    return lambda request: request.label if text in request.prompt else "unsure"


@pytest.fixture
def search(project, strategy):
    chat_prompt(project)
    project.write("train.jsonl", tickets(range(12)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.configure(search={"strategy": strategy, "examples": 0, "guidance": "Never mention rivals."})
    return project


def instruction(result, part="main"):
    return result["winner"]["prompts"][part][0]["content"]


@pytest.mark.parametrize("text", [BETTER, f'{BETTER}\n```json\n{{"team": "<name>"}}\n```\nSay nothing else.'])
def test_a_plain_reply_is_the_whole_instruction(search, text):
    with_proposer(search, lambda request: text, follows(BETTER))
    result = search.optimize().json
    assert result["verdict"] == "confirmed"
    assert instruction(result) == text


def test_the_proposer_is_told_the_guidance(search, server):
    with_proposer(search, lambda request: BETTER, follows(BETTER))
    search.optimize()
    assert "Never mention rivals." in str([request for request in server.requests if request["model"] == "writer"][-1])


def test_a_chinese_prompt_is_rewritten_in_chinese(search):
    search.write("prompt.yaml", [{"role": "system", "content": "请把工单分给合适的团队。"}])
    better = "请先想一想顾客要什么，再把工单分给合适的团队。"
    with_proposer(search, lambda request: better, follows(better))
    assert instruction(search.optimize().json) == better


def test_a_reply_that_a_guard_refuses_is_never_scored_and_the_user_is_told(search, server):
    search.configure(search=search.settings["search"] | {"keep": ["Route the ticket."]})
    with_proposer(search, lambda request: BETTER, follows(BETTER))
    result = search.optimize().json
    assert result["verdict"] == "unchanged"
    assert "loses the text to keep" in " ".join(result["reasons"])
    assert BETTER not in str([request for request in server.requests if not is_proposer(request)])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"proposer": "none"}, "proposer"), ({"goal": "cost"}, "goal: cost"), ({"frozen": ["main"]}, "frozen")],
)
def test_what_it_cannot_do_is_refused_before_any_call(search, server, settings, cause):
    with_proposer(search, lambda request: BETTER, follows(BETTER))
    search.configure(**(settings if "proposer" in settings else {"search": search.settings["search"] | settings}))
    search.refuses("search.strategy", cause)
    assert server.requests == []
