from random import Random

import pytest

from promptvet.runs import ledger
from searching import chat_prompt, is_proposer, learns_from_turns, tagged, with_proposer
from support import Raw, completion, form

PRICE = {"input": 1, "output": 10}


def billed(server, script):
    """Each reply is as long as it is allowed to be. Returns the list of charges."""
    charges = []

    def reply(request):
        tokens = len(request.prompt + request.question) // 4, request.get("max_tokens", 50_000)
        charges.append((tokens[0] * PRICE["input"] + tokens[1] * PRICE["output"]) / 1e6)
        return completion(script(request), "stop", *tokens)

    server.script = reply
    return charges


def with_three_roles(project):
    def answer(request):
        if is_proposer(request):
            return tagged("Name the team.")(request)
        return form(verdict="pass") if request["model"] == "judge" else learns_from_turns(request)

    chat_prompt(project)
    with_proposer(project, None, None)
    project.configure(
        models={each: project.model(each, price=PRICE) for each in ("main", "writer", "judge")},
        judge="judge",
        metrics={"correct": {"type": "equals"}, "kind": {"type": "llm-rubric", "value": "It is polite."}},
    )
    return billed(project.server, answer)


@pytest.mark.parametrize("seed", range(6))
def test_no_cap_is_passed_by_agent_proposer_judge_and_confirmation_together(project, server, seed):
    random, charges = Random(seed), with_three_roles(project)
    budget = {"calls": random.randint(480, 700), "usd": round(random.uniform(0.05, 9), 2)}
    project.configure(budget=budget, run={"concurrency": random.choice([1, 7, 64])})
    assert project.optimize().code in (0, 1, 3)
    assert 0 < len(charges) <= budget["calls"] and sum(charges) <= budget["usd"]


def test_cost_is_shown_by_model_and_role(project, server):
    charges = with_three_roles(project)
    project.configure(params={"max_tokens": 5}, budget={"calls": 900})
    spent = project.optimize().json["spent"]
    roles = {"main": "agent", "writer": "proposer", "judge": "judge"}
    sent = {(roles[name], name): sum(each["model"] == name for each in server.requests) for name in roles}
    assert {(each["role"], each["model"]): each["calls"] for each in spent["shares"]} == sent
    assert sum(each["usd"] for each in spent["shares"]) == pytest.approx(spent["usd"]) == pytest.approx(sum(charges))
    assert f"proposer writer: {sent['proposer', 'writer']} calls, $" in project.run("show").out


def test_a_reply_without_usage_is_charged_its_worst_case(project, server):
    server.script = lambda request: Raw(body={"choices": [{"message": {"content": "x"}}]})
    models = {"main": project.model("main", price={"input": 0, "output": 1000})}
    project.configure(models=models, params={"max_tokens": 100}, budget={"usd": 1.05})
    ran = project.eval()
    assert (ran.code, len(server.requests), "1.05 USD" in ran.err) == (3, 10, True)


def test_a_reply_that_the_budget_cut_short_is_not_reused_by_another_run(project, server):
    server.script = lambda request: completion("x", "length" if request.number < 3 else "stop")
    project.configure(models={"main": project.model("main", price=PRICE)}, budget={"usd": 5})
    project.eval()
    project.configure(budget=None)
    assert project.eval().json["spent"]["calls"] == 3


def test_no_call_or_retry_starts_after_the_minutes(project, server, monkeypatch):
    monkeypatch.setattr(ledger.Ledger, "seconds", property(lambda self: 20.0 * len(server.requests)))
    server.script = lambda request: Raw(503)
    project.configure(budget={"minutes": 1}, run={"concurrency": 1})
    ran = project.eval()
    assert (ran.code, len(server.requests), "1 minutes" in ran.err) == (3, 3, True)


def test_a_cap_in_usd_needs_every_price(project):
    with_three_roles(project)
    project.configure(models=project.settings["models"] | {"judge": project.model("judge")}, budget={"usd": 1})
    project.refuses("models.judge", "has no price")


def test_the_order_of_a_schemas_keys_is_part_of_the_cache_key(project):
    for keys in (["reason", "answer"], ["answer", "reason"]):
        project.configure(params={"guided_json": {"properties": dict.fromkeys(keys, True)}})
        assert project.eval().json["spent"]["calls"] == 40


def test_an_agents_reported_usage_is_reserved_for_its_next_calls(project, server):
    server.script = lambda request: Raw(body={"output": "x", "usage": {"input_tokens": 100_000, "output_tokens": 0}})
    project.configure(models={"main": project.model("main", price=PRICE)}, agent={"url": server.url})
    project.configure(budget={"usd": 0.55}, run={"concurrency": 32})
    assert (project.eval().code, len(server.requests)) == (3, 5)


def test_a_token_limit_that_means_none_is_replaced_under_a_cap_in_usd(project, server):
    project.configure(models={"main": project.model("main", price=PRICE)}, params={"max_tokens": -1}, budget={"usd": 1})
    project.eval()
    assert {each["max_tokens"] for each in server.requests} == {8192}
