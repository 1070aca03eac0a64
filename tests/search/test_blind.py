"""What the proposer reads, where its rewrites are judged, and how little a search pays when that is enough."""

import re
from itertools import count
from random import Random

import pytest

from fakes import numbered
from promptvet.search.sampling import split_train
from searching import is_proposer, ties, with_proposer
from simulating import agent as desk_agent
from simulating import open_desk, user, wishes
from support import Raw, right_when, shown, tickets


def cases_read(request):
    return {int(number) for number in re.findall(r"ticket number (\d+)", request.question)}


def asked(server):
    return [request for request in server.requests if is_proposer(request)]


def calls_before_the_verdict(server):
    return sum(is_proposer(request) or request.number >= 1000 for request in server.requests)


def with_train(project, cases, **search):
    project.write("train.jsonl", tickets(range(1000, 1000 + cases)))
    project.configure(search={"examples": 0} | search, run={"concurrency": 4})


def memorise(request):
    return f"Take care with {' '.join(f'#{number}' for number in sorted(cases_read(request)))}."


def knows_by_heart(request):
    return f"#{request.number}" in request.prompt


@pytest.mark.parametrize("seed", range(20))
def test_a_third_of_train_is_blind_and_a_group_is_on_one_side(seed):
    random = Random(seed)
    cases = numbered(range(random.randint(1, 90)))
    groups = {case.id: str(random.randrange(len(cases))) for case in cases}
    readable, blind = split_train(cases, seed, lambda case: groups[case.id])
    assert sorted(case.id for case in readable + blind) == sorted(groups)
    assert not {groups[case.id] for case in readable} & {groups[case.id] for case in blind}
    assert len(cases) / 3 - 3 <= len(blind) <= len(cases) / 3 + 1


@pytest.mark.parametrize("examples", [0, 16])
@pytest.mark.parametrize("cases", [20, 200])
def test_rules_that_fit_only_the_cases_read_are_unchanged_and_cost_no_look(project, server, cases, examples):
    with_train(project, cases, examples=examples)
    with_proposer(project, memorise, right_when(lambda request: request.number % 3 == 0 or knows_by_heart(request)))
    result = project.optimize().json
    assert (result["verdict"], result["winner"], result["blind"]) == ("unchanged", None, None)
    assert calls_before_the_verdict(server) == len(server.requests) <= 150
    assert "The proposer did not help" in " ".join(result["reasons"])
    assert "that the proposer had not read" in " ".join(result["reasons"])


@pytest.mark.slow
def test_memorising_is_seldom_taken_for_learning_when_the_agent_is_noisy(project):
    with_train(project, 200)
    verdicts = []
    for seed in range(10):
        project.forget()
        project.configure(search={"examples": 0, "seed": seed})
        is_lucky = lambda request: Random(request.prompt + request.question).random() < 0.6  # noqa: E731
        with_proposer(project, memorise, right_when(lambda request: knows_by_heart(request) or is_lucky(request)))  # noqa: B023
        verdicts.append(project.optimize().json["verdict"])
    assert verdicts.count("unchanged") >= 7
    assert "confirmed" not in verdicts


def learn(request):
    return f"MAGIC. {memorise(request)}"


strong_agent = right_when(
    lambda request: request.number % (7 if "MAGIC" in request.prompt else 2) or knows_by_heart(request)
)


@pytest.mark.parametrize("examples", [0, 16])
def test_a_strong_agent_costs_about_a_call_for_each_train_case(project, server, examples):
    with_train(project, 200, examples=examples)
    with_proposer(project, learn, strong_agent)
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert calls_before_the_verdict(server) <= 200
    assert result["unspent_calls"] == 2000 - 80 - calls_before_the_verdict(server)
    assert result["baseline"]["train"]["cases"] == result["winner"]["train"]["cases"] == 48


def test_the_proposer_reads_two_thirds_of_train_until_its_last_rewrite_which_reads_all(project, server):
    with_train(project, 200)
    with_proposer(project, learn, strong_agent)
    project.optimize()
    *earlier, last = asked(server)
    assert len(set().union(*map(cases_read, earlier))) == len(cases_read(earlier[0])) == 133
    assert len(re.findall("<case \\d+ (?:passes|fails)>", earlier[0].question)) == 16
    assert shown(earlier[0]["messages"], "cases").count("expected: ") >= 133 - 16
    assert cases_read(last) == set(range(1000, 1200))


def test_the_blind_score_is_from_before_the_cases_were_read_and_the_train_score_from_after(project, server):
    with_train(project, 200)
    with_proposer(project, learn, strong_agent)
    result = project.optimize().json
    scored = {request.number for request in server.requests if not is_proposer(request) and request.number >= 1000}
    blind = scored - cases_read(asked(server)[0])
    assert result["blind"] == {
        "trial": result["learned"][0]["trial"],
        "cases": len(blind),
        "baseline": sum(number % 2 for number in blind) / len(blind),
        "winner": sum(number % 7 > 0 for number in blind) / len(blind),
    }
    assert result["blind"]["winner"] < result["winner"]["train"]["score"] == 1


def test_nothing_of_a_blind_case_reaches_the_proposer_through_a_lost_attempt(project, server):
    with_train(project, 60)

    def agent(request):
        return f"no idea of ticket number {request.number}" if "Idea" in request.prompt else strong_agent(request)

    with_proposer(project, lambda request: f"Idea {len(request.question)}.", agent)
    project.optimize()
    assert "Attempt 1 lost" in asked(server)[-1].question
    assert len(set().union(*map(cases_read, asked(server)))) == 40


def test_rewrites_go_on_while_they_gain_on_the_blind_cases(project):
    with_train(project, 90)
    with_proposer(
        project,
        lambda request: shown(request["messages"], "instruction") + " More.",
        right_when(lambda request: request.number % 5 <= request.prompt.count("More")),
    )
    result = project.optimize().json
    assert result["winner"]["prompts"]["main"].count("More") == 4
    assert result["blind"]["winner"] == result["winner"]["holdout"]["score"] == 1


@pytest.mark.parametrize("rare", [1177, 1003, 1050, 1121])
def test_a_rare_failure_is_looked_for_and_fixed_where_the_blind_cases_cannot_judge(project, rare):
    with_train(project, 200)
    with_proposer(
        project,
        lambda request: "MAGIC" if " fails>" in request.question else "Idea.",
        right_when(lambda request: "MAGIC" in request.prompt or request.number != rare),
    )
    result = project.optimize().json
    assert (result["winner"]["prompts"]["main"], result["blind"]) == ("MAGIC", None)


def test_with_a_veto_the_winner_is_scored_on_every_train_case(project):
    with_train(project, 200)
    polite = {"type": "not-contains", "value": "stupid", "veto": True}
    project.configure(metrics=project.settings["metrics"] | {"polite": polite})

    def agent(request):
        return "stupid" if "MAGIC" in request.prompt and request.number == 1177 else strong_agent(request)

    with_proposer(project, learn, agent)
    assert project.optimize().json["verdict"] == "unchanged"


@pytest.mark.parametrize(("errors", "code"), [(10, 0), (11, 3)])
def test_the_baseline_s_errors_are_a_share_of_all_train_though_the_sample_has_them_all(project, errors, code):
    with_train(project, 200)
    project.configure(run={"concurrency": 1})
    refused = set()

    def agent(request):
        if len(refused) < errors:
            refused.add(request.number)
        return Raw(400) if request.number in refused else strong_agent(request)

    with_proposer(project, learn, agent)
    ran = project.optimize()
    assert ran.code == code, ran.err
    assert ("errors on 11 of 200 train cases" in ran.err) == bool(code)


def propose_ideas(project, is_right):
    """The proposer's instructions are "Idea 1.", "Idea 2." and so on. The baseline is right on the odd cases."""
    numbers = count(1)
    project.configure(run={"concurrency": 1})
    with_proposer(
        project,
        lambda request: f"Idea {next(numbers)}.",
        right_when(lambda request: is_right(request) if "Idea" in request.prompt else request.number % 2),
    )
    return project.optimize().json


@pytest.mark.parametrize("effect", [lambda request: request.number % 2, lambda request: False, ties()])
def test_a_useless_proposer_gets_two_turns_and_the_user_is_told(project, server, effect):
    result = propose_ideas(project, effect)
    assert sum("Idea" in request.prompt or is_proposer(request) for request in server.requests) <= 2 * (2 + 2 * 16)
    assert "The proposer did not help" in " ".join(result["reasons"])


def test_a_proposer_can_win_in_its_second_turn(project):
    assert propose_ideas(project, lambda request: "Idea 3." in request.prompt)["verdict"] == "confirmed"


def test_one_rewrite_reads_every_label_in_one_request_and_no_answer(project, server):
    with_train(project, 200, strategy="one-rewrite")
    with_proposer(project, learn, strong_agent)
    assert project.optimize().json["verdict"] == "confirmed"
    (request,) = asked(server)
    assert cases_read(request) == set(range(1000, 1200))
    assert (request.question.count("expected: "), request.question.count("output: ")) == (200, 0)
    assert calls_before_the_verdict(server) == 1 + 2 * 16


def test_one_rewrite_cuts_long_inputs_so_that_every_case_fits(project, server):
    with_train(project, 200, strategy="one-rewrite")
    rows = tickets(range(1000, 1200))
    project.write("train.jsonl", [row | {"input": row["input"] + " 很长的背景" * 100} for row in rows])
    with_proposer(project, learn, strong_agent)
    project.optimize()
    (request,) = asked(server)
    assert len(cases_read(request)) == 200
    assert len(request.question.encode()) <= 3 * 50_000


def test_one_rewrite_reads_each_turn_of_a_conversation_with_its_expected_answer(project, server):
    with_train(project, 0, strategy="one-rewrite")
    rows = [{"input": row["input"], "expected": row["expected"]} for row in tickets(range(1000, 1012))]
    project.write("train.jsonl", [{"turns": rows[start : start + 2]} for start in range(0, 12, 2)])
    with_proposer(project, learn, strong_agent)
    assert project.optimize().json["verdict"] == "confirmed"
    (request,) = asked(server)
    assert cases_read(request) == set(range(1000, 1012))
    assert request.question.count("expected: ") == 12


def test_one_rewrite_never_reads_a_simulated_user_s_goal(project, server):
    open_desk(project, wishes(range(16)), cases={"path": "talk.jsonl", "holdout": 0.5})
    project.write("prompt.md", "Help.")
    project.configure(search={"strategy": "one-rewrite"})
    with_proposer(
        project,
        lambda request: "Ask which order.",
        lambda request: (user if request["model"] == "customer" else desk_agent)(request),
    )
    assert project.optimize().json["verdict"] == "confirmed"
    (request,) = asked(server)
    assert ("SECRET" in request.question, request.question.count("expected: ")) == (False, 8)


def test_one_rewrite_that_does_harm_costs_no_look(project):
    with_train(project, 200, strategy="one-rewrite")
    result = propose_ideas(project, lambda request: False)
    assert result["verdict"] == "unchanged"
    assert "The proposer did not help" in " ".join(result["reasons"])


@pytest.mark.parametrize(("examples", "verdict"), [(16, "confirmed"), (0, "unchanged")])
def test_gepa_gets_our_briefing_and_may_quote_cases_unless_examples_are_off(project, server, examples, verdict):
    with_train(project, 60, strategy="gepa", examples=examples)
    project.configure(params={"max_tokens": 7}, budget={"calls": 200})
    with_proposer(
        project, lambda request: f"MAGIC, as in ticket number {min(cases_read(request))} needs a team", strong_agent
    )
    assert project.optimize().json["verdict"] == verdict
    first = asked(server)[0].question
    assert 'openai/main, with {"max_tokens": 7}' in first
    assert ("Do not quote a case" in first) == (not examples)
