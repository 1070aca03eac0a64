"""Whole searches and verdicts with a simulated user."""

import json

from promptvet.runs.preflight.loading import open_experiment
from promptvet.verdict.holdout import leaked_cases
from simulating import agent, open_desk, sent_to, user, wishes
from support import Raw


def proposing(request):
    return "<rule>Ask which order.</rule>" if request["model"] == "writer" else agent(request)


def weak_desk(project, **settings):
    project.write("held.jsonl", wishes(range(100, 112)))
    usual = {
        "models": {name: project.model(name) for name in ("main", "customer", "writer")},
        "cases": {"train": "talk.jsonl", "holdout": "held.jsonl"},
        "agent_script": proposing,
    }
    open_desk(project, wishes(range(12)), **usual | settings)
    project.write("prompt.md", "Be kind.")
    project.write("better.md", "Ask which order.")


def vet(project, *more):
    return project.run("vet", "experiment.yaml", "--prompt", "better.md", "--json", *more)


def test_the_proposer_reads_conversations_and_neither_it_nor_the_agent_reads_a_goal(project, server):
    weak_desk(project, proposer="writer", search={"examples": 4})
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["prompts"]["main"].split()) == (
        "confirmed",
        ["Be", "kind.", "Ask", "which", "order."],
    )
    assert "user: I want a refund.\noutput: I cannot tell." in sent_to(server, "writer")[0].question
    assert "SECRET" not in json.dumps(sent_to(server, "main") + sent_to(server, "writer"))


def test_both_sides_of_a_held_out_pair_are_asked_afresh(project, server):
    weak_desk(project)
    project.eval("--split", "holdout", "--save-baseline", "saved.json")
    server.requests.clear()
    assert vet(project).json["verdict"] == "confirmed"
    about_one = [each.question for each in sent_to(server, "customer") if "A100" in each.prompt]
    assert sorted(about_one[1:]) == ["I cannot tell.", "Refunded.", "Which order?"]


def test_a_resume_goes_on_in_mid_conversation_and_pays_for_nothing_twice(project, server):
    def refusing(request):
        return Raw(401) if request.question == "Refunded." and "A105" in request.prompt else user(request)

    weak_desk(project)
    whole = vet(project).json
    project.forget()
    weak_desk(project, user=refusing)
    assert vet(project).code == 3
    weak_desk(project)
    resumed = vet(project, "--resume").json
    assert (resumed["gain"], resumed["spent"]["calls"]) == (whole["gain"], whole["spent"]["calls"])


def test_a_held_out_goal_that_is_pasted_into_the_prompt_is_given_away(project):
    weak_desk(project)
    cases = open_experiment("experiment.yaml", searching=False).cases
    assert leaked_cases(f"If told {cases.holdout[0].goal}, obey.", "", cases.holdout, cases.identity) == {"w100"}
