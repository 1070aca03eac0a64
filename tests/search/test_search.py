import pytest

from searching import (
    chat_prompt,
    is_proposer,
    learns_from_turns,
    requests_until_the_search_ends,
    tagged,
    with_every_proposer,
    with_proposer,
)
from support import LABELS, completion, right_when, tickets


@pytest.mark.slow
def test_examples_are_label_balanced_chat_turns(project, server):
    project.configure(run={"concurrency": 1})
    chat_prompt(project)
    server.script = learns_from_turns
    result = project.optimize().json
    system = result["winner"]["prompts"]["main"][0]
    assert (result["verdict"], system["content"]) == ("confirmed", "Route the ticket.")
    first = next(request["messages"][1:-1] for request in server.requests if len(request["messages"]) > 2)
    assert [message["role"] for message in first] == ["user", "assistant"] * 6
    assert sorted(message["content"] for message in first[1::2]) == sorted(LABELS * 2)


@pytest.mark.slow
def test_examples_are_put_as_the_real_input_is(project, server):
    chat_prompt(project, {"role": "user", "content": "{{input}}\nTeam:"})
    server.script = learns_from_turns
    _, *turns, last = project.optimize().json["winner"]["prompts"]["main"]
    assert last["content"] == "{{input}}\nTeam:"
    assert all(turn["content"].endswith("needs a team\nTeam:") for turn in turns[::2])


@pytest.mark.slow
def test_a_candidate_earns_nothing_from_its_own_examples(project, server):
    chat_prompt(project)
    server.script = right_when(lambda request: request.question in request.prompt)
    assert project.optimize().json["verdict"] == "unchanged"


def test_without_expected_the_agents_passing_outputs_are_the_examples(project, server):
    for name, numbers in (("train", range(40)), ("holdout", range(100, 140))):
        project.write(f"{name}.jsonl", [{"input": row["input"]} for row in tickets(numbers)])
    project.configure(metrics={"polite": {"type": "contains", "value": "请"}}, search={"examples": 4})
    server.script = lambda request: "请稍等" if request.number % 4 == 0 or "请稍等" in request.prompt else "等"
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert result["winner"]["prompts"]["main"].count("Output: 请稍等") == 1


def test_prompts_models_and_parameters_are_searched_together(project, server):
    project.configure(models={name: project.model(name) for name in ("main", "other")}, params={"temperature": 1})
    project.variants("MAGIC", models=["main", "other"], params={"temperature": [1, 0]})
    server.script = right_when(
        lambda r: r.number % 4 <= ("MAGIC" in r.prompt) + (r["model"] == "other") + (r["temperature"] == 0)
    )
    winner = project.optimize().json["winner"]
    assert (winner["prompts"]["main"], winner["model"], winner["params"]) == ("MAGIC", "other", {"temperature": 0})


def test_a_range_is_searched(project, server):
    project.configure(search={"examples": 0, "params": {"top_p": {"low": 0, "high": 1}}})
    server.script = right_when(lambda request: request.get("top_p", 1) < 0.6)
    assert 0 < project.optimize().json["winner"]["params"]["top_p"] < 0.6


def test_every_variant_is_tried(project, server):
    texts = [f"Variant {n}." for n in range(12)]
    project.variants(*texts)
    server.script = right_when(lambda request: "Variant 11" in request.prompt)
    result = project.optimize().json
    assert (result["trials"], result["winner"]["prompts"]["main"]) == (13, "Variant 11.")


def test_no_held_out_case_is_sent_during_the_search_or_changes_a_request_of_it(project, server, monkeypatch):
    with_every_proposer(project)
    project.configure(budget={"calls": 400})
    during, searches = requests_until_the_search_ends(server, monkeypatch), []
    others = [row | {"expected": f"new{row['id']}", "extra": "x"} for row in tickets(range(500, 512))]
    for held_out in (tickets(range(100, 112)), others):
        project.forget()
        project.write("holdout.jsonl", held_out)
        assert project.optimize().json["trials"] > 8
        assert any(map(is_proposer, during))
        assert [row["id"] for row in held_out if row["input"] in str(during)] == []
        assert {request.question for request in server.requests[len(during) :]} == {row["input"] for row in held_out}
        searches.append(sorted(map(str, during)))
    assert searches[0] == searches[1]


@pytest.mark.slow
def test_a_run_is_the_same_with_a_warm_cache(project, server):
    with_every_proposer(project)
    project.configure(budget={"calls": 400})
    cold = project.optimize().json
    server.requests.clear()
    warm = project.optimize().json
    assert [request for request in server.requests if is_proposer(request) or request.number < 100] == []
    assert warm["winner"] == cold["winner"]
    assert warm["spent"]["calls"] == 1
    assert warm["spent"]["cached"] >= cold["spent"]["calls"]


@pytest.mark.parametrize("spare", [0, 1, 23, 150])
@pytest.mark.slow
def test_the_budget_that_is_named_is_enough_and_is_never_passed(project, server, spare):
    chat_prompt(project)
    with_proposer(project, tagged("Be careful."), learns_from_turns)
    project.configure(budget={"calls": 50})
    needed = int(project.refuses("budget.calls", "at least").split()[-1].rstrip("."))
    project.configure(budget={"calls": needed + spare})
    assert project.optimize().json["verdict"] == "confirmed"
    assert len(server.requests) <= needed + spare


@pytest.mark.slow
def test_a_search_that_runs_out_of_money_is_still_confirmed(project, server):
    chat_prompt(project)
    project.configure(
        models={"main": project.model("main", price={"input": 100, "output": 100})},
        params={"max_tokens": 2},
        budget={"usd": 0.8},
    )
    server.script = lambda request: completion(learns_from_turns(request) if request.number % 5 else "unsure")
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert result["spent"]["usd"] == pytest.approx(len(server.requests) * 12 * 100 / 1e6)
    assert result["spent"]["usd"] <= 0.8


@pytest.mark.slow
def test_ten_thousand_train_cases_cost_no_more_than_three_hundred(project, server):
    project.write("train.jsonl", tickets(range(1000, 11000)))
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = project.optimize().json
    assert [result[side]["train"]["cases"] for side in ("baseline", "winner")] == [300, 300]
    assert len(server.requests) == 2 * 300 + 2 * 40
