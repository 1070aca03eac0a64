"""Comparing models: their own parameters, one that cannot run, what each costs, and the advice that follows."""

import shlex
from pathlib import Path

import pytest
import yaml

import promptvet
from promptvet.outputs.wording import next_step
from support import Raw, arguments_of, completion, kinds, right_when
from vetting import held_out_requests, vet, with_models

REFUSES_TEMPERATURE = Raw(400, {"error": {"message": "Unsupported parameter: 'temperature'"}})
FAILURES = {
    "parameter": REFUSES_TEMPERATURE,
    "key": Raw(401, {"error": {"message": "Incorrect API key"}}),
    "any 400": Raw(400, {"error": {"message": "no"}}),
}
SEARCH = {"models": ["small", "medium"], "goal": "cost", "examples": 0}


def configure_model(project, alias, **keys):
    models = project.settings["models"]
    project.configure(models=models | {alias: project.model(alias, **{"price": models[alias]["price"]} | keys)})


def fail_on(project, reply, *models):
    project.server.script = lambda request: reply if request["model"] in models else request.label


def compare(project, command):
    if command == "vet":
        return promptvet.vet("experiment.yaml", models=["small", "medium"], no_worse=True)
    project.configure(search=SEARCH)
    return promptvet.optimize("experiment.yaml")


@pytest.mark.parametrize("command", ["vet", "optimize"])
def test_a_models_own_parameters_go_over_the_shared_ones_and_are_what_ships(project, server, command):
    with_models(project)
    project.configure(params={"temperature": 0, "max_tokens": 50})
    configure_model(project, "small", params={"temperature": None, "max_tokens": 90})
    configure_model(project, "main", params={"temperature": 1})

    result = compare(project, command)

    sent = {(each["model"], each.get("temperature"), each["max_tokens"]) for each in server.requests}
    assert sent == {("main", 0, 50), ("medium", 0, 50), ("small", None, 90)}
    assert (result.verdict, result.winner.model, result.winner.params) == ("confirmed", "small", {"max_tokens": 90})
    assert f"promptvet export {result.run} --update-experiment" in next_step(result)
    promptvet.export(to="out", update_experiment=True)
    assert yaml.safe_load(Path("experiment.yaml").read_text())["params"] == {"max_tokens": 90}
    project.forget()
    project.eval("--sample", 1)
    assert [(each["model"], each.get("temperature"), each["max_tokens"]) for each in server.requests] == [
        ("small", None, 90)
    ]


@pytest.mark.parametrize("command", ["vet", "optimize"])
@pytest.mark.parametrize("failure", FAILURES)
def test_a_model_that_cannot_run_loses_with_its_reason(project, command, failure):
    with_models(project)
    fail_on(project, FAILURES[failure], "small")
    result = compare(project, command)
    assert (result.verdict, result.winner.model) == ("confirmed", "medium")
    lost = arguments_of(result.reasons, "vet.cannot_run")
    assert lost["model"] == "small" and f"HTTP {FAILURES[failure].status}" in lost["cause"]


@pytest.mark.parametrize("failing", [["main"], ["small", "medium"]])
@pytest.mark.parametrize("failure", FAILURES)
def test_there_is_no_verdict_without_the_baseline_or_any_challenger(project, server, failing, failure):
    with_models(project)
    fail_on(project, FAILURES[failure], *failing)
    assert vet(project, "--model=small", "--model=medium", "--no-worse").code == 3
    assert not held_out_requests(server)


def test_a_finalist_that_stops_running_on_the_held_out_cases_leaves_no_verdict(project, server):
    with_models(project)
    server.script = lambda each: FAILURES["key"] if each["model"] == "small" and each.number >= 100 else each.label
    assert vet(project, "--model=small", "--model=medium", "--no-worse").code == 3


@pytest.mark.parametrize("command", ["vet", "optimize"])
def test_a_model_with_no_price_does_not_hide_the_prices_of_the_others(project, server, command):
    with_models(project)
    project.configure(models=project.settings["models"] | {"local": project.model("local")})
    tokens = {"main": 30, "local": 30, "medium": 10, "small": 20}
    server.script = lambda request: completion(request.label, input_tokens=tokens[request["model"]])
    if command == "vet":
        result = promptvet.vet("experiment.yaml", models=["local", "medium", "small"], no_worse=True)
    else:
        project.configure(search=SEARCH | {"models": ["local", "medium", "small"]})
        result = promptvet.optimize("experiment.yaml")
    assert result.winner.model == "small"


def test_a_dearer_model_that_gains_nothing_is_not_recommended(project):
    with_models(project)
    configure_model(project, "medium", price={"input": 140, "output": 140})
    ran = project.run("vet", "experiment.yaml", "--model", "medium", "--no-worse")
    result = promptvet.show()
    assert arguments_of(result.reasons, "vet.costs_more")["change"] == pytest.approx(0.4)
    assert next_step(result).kind == "next.confirmed_dearer"
    assert "(main) before" in " ".join(ran.out.split())


def test_a_model_with_no_price_has_its_cost_in_tokens(project):
    with_models(project)
    configure_model(project, "small", price=None)
    cost = arguments_of(promptvet.vet("experiment.yaml", models="small").reasons, "vet.model_cost")
    assert (cost["before"].kind, cost["after"].kind) == ("vet.usd_on", "vet.tokens_on")


@pytest.mark.parametrize("train_only", [False, True])
def test_an_equal_and_cheaper_model_is_sent_to_no_worse(project, train_only):
    with_models(project)
    result = promptvet.vet("experiment.yaml", models="small", train_only=train_only)
    assert result.verdict == "inconclusive" and "fresh cases" not in " ".join([*result.reasons, next_step(result)])
    assert next_step(result).kind == "next.no_worse"
    _, *command = shlex.split(arguments_of(result.reasons, "advice.no_worse")["command"])
    assert project.run(*command).code == 0


def test_a_new_prompt_alone_needs_no_change_to_the_experiment(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = promptvet.vet("experiment.yaml", prompts=str(project.write("edit.md", "MAGIC")))
    assert result.verdict == "confirmed" and "--update-experiment" not in next_step(result)


def test_a_warm_prompt_cache_lowers_the_bill_and_decides_nothing(project, server):
    def reply(request):
        raw = completion(request.label, input_tokens=1000, output_tokens=0)
        raw.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 1000 * (request["model"] == "small")}
        return raw

    with_models(project)
    for alias in ("main", "small"):
        configure_model(project, alias, price={"input": 1, "output": 1, "cached_input": 0.1})
    project.configure(metrics=project.settings["metrics"] | {"cheap": {"type": "cost", "max": 0.0005}})
    server.script = reply
    result = promptvet.vet("experiment.yaml", models="small", no_worse=True)
    assert (result.saving, result.gain.mean, result.challengers[0].usd_per_1000) == (None, 0, 1)
    assert {share.model: share.usd / share.calls for share in result.spent.shares} == pytest.approx(
        {"main": 0.001, "small": 0.0001}
    )


def test_a_search_whose_candidates_all_broke_a_veto_is_not_told_to_spend_more(project, server):
    server.script = lambda request: f"{request.label} SECRET" if "MAGIC" in request.prompt else "unsure"
    safe = {"type": "not-contains", "value": "SECRET", "veto": True}
    project.configure(metrics={"correct": {"type": "contains"}, "safe": safe})
    project.variants("MAGIC")
    result = promptvet.optimize("experiment.yaml")
    assert (result.verdict, next_step(result).kind) == ("unchanged", "next.all_vetoed")
    assert arguments_of(result.reasons, "verdict.all_vetoed") == {"vetoes": "safe"}
    assert "verdict.out_of_budget" not in kinds(result.reasons)
