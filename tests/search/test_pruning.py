import itertools
from dataclasses import replace

import pytest

from fakes import FakeRunner, numbered, scorer_for, task_for
from promptvet.search.race import Ablation
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Insight, Proposal
from searching import chat_prompt, learns_from_turns, with_proposer
from support import LABELS, right_when, shown


@pytest.mark.slow
def test_examples_that_teach_the_same_thing_are_cut_to_one(project, server):
    chat_prompt(project)
    server.script = learns_from_turns
    result = project.optimize().json
    assert sorted(message["content"] for message in result["winner"]["prompts"]["main"][2::2]) == sorted(LABELS)
    assert [piece["kind"] for piece in result["pieces"]] == ["example"] * 3
    assert all(0.2 < piece["gain"] < 0.5 for piece in result["pieces"])
    assert result["winner"]["train"]["cases"] == 40


def with_rules(project, rules, agent):
    """The proposer writes the first rule that the instruction lacks."""

    def reply(request):
        lacking = itertools.filterfalse(shown(request["messages"], "instruction").__contains__, rules)
        return f"<rule>{next(lacking, '')}</rule>"

    with_proposer(project, reply, agent)


@pytest.mark.slow
def test_a_rule_that_a_later_one_made_idle_goes_and_the_others_are_weighed(project):
    reach = {"Rule A.": {0}, "Rule B.": {0, 1}, "Rule C.": {2}}
    agent = right_when(lambda r: any(rule in r.prompt and r.number % 4 in cases for rule, cases in reach.items()))
    with_rules(project, list(reach), agent)
    result = project.optimize().json
    assert result["winner"]["prompts"]["main"] == "Route the ticket.\nRule B.\nRule C."
    assert [piece["text"] for piece in result["pieces"]] == ["Rule B.", "Rule C."]
    assert result["pieces"][1] | {"cases": 0} == {
        "part": "main",
        "kind": "rule",
        "text": "Rule C.",
        "gain": pytest.approx(0.25, abs=0.07),
        "violations": 0,
        "cases": 0,
    }
    assert 'rule "Rule C."' in project.run("show").out


@pytest.mark.slow
def test_a_rule_that_only_guards_a_veto_stays(project):
    veto = {"type": "not-contains", "value": "secret", "veto": True, "weight": 0}
    project.configure(metrics=project.settings["metrics"] | {"discreet": veto})

    def agent(request):
        if request.number == 7:
            return "unsure" if "Hush." in request.prompt else "secret"
        return request.label if "Think." in request.prompt else "unsure"

    with_rules(project, ["Hush.", "Think."], agent)
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"]) == ("confirmed", "Route the ticket.\nHush.\nThink.")
    assert (result["pieces"][0]["gain"], result["pieces"][0]["violations"]) == (0, 1)


def test_without_the_calls_to_weigh_them_pieces_stay_and_it_says_so(project, server):
    chat_prompt(project)
    project.configure(budget={"calls": 200})
    server.script = learns_from_turns
    result = project.optimize().json
    assert [piece["gain"] for piece in result["pieces"]] == [None] * 6
    assert "worth of 6" in project.run("show").out


def test_a_prompt_can_be_pruned_back_to_an_earlier_rewrite():
    cases = numbered(range(20))
    task = task_for(cases)
    scorer, _ = scorer_for(task, FakeRunner(lambda text, case: "Rule A." in text))
    trial = scorer.baseline
    for rules in [("Rule A.",), ("Rule A.", "Rule B.")]:
        recipe = trial.recipe.with_part("main", replace(trial.recipe.parts["main"], rules=rules))
        trial = scorer.admit("rewrite", Proposal(recipe, "", Insight("", {})), trial)
        scorer.score([trial], cases)
        scorer.settle(trial, "kept", "")
    ablation = Ablation(trial, scorer, ranking_for(task, scorer.baseline), cases)
    ablation.run()
    assert ablation.best.recipe.parts["main"].rules == ("Rule A.",)
