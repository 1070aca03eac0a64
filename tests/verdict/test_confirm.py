"""What `confirm` keeps of the run whose winner it tests."""

import promptvet
from support import Raw, right_when, tickets


def vet_an_edit(project):
    project.write("edit.md", "GOOD: route the ticket.")
    return promptvet.vet("experiment.yaml", prompts="edit.md")


def test_fresh_cases_that_reuse_train_ids_do_not_hide_the_train_results(project, server):
    server.script = right_when(lambda request: "GOOD" in request.prompt)
    vetted = vet_an_edit(project)
    project.write("fresh.jsonl", tickets(range(200, 240), id=lambda n: f"t{n - 200:03}"))
    confirmed = promptvet.confirm(cases="fresh.jsonl")
    assert promptvet.compare(vetted.run, confirmed.run).cases == 40


def test_an_earlier_case_with_an_error_counts_against_every_veto(project, server):
    veto = {"polite": {"type": "not-contains", "value": "idiot", "veto": True, "weight": 0}}
    project.write("holdout.jsonl", tickets(range(100, 140), metrics=lambda n: {} if n % 2 else veto))
    answer = right_when(lambda request: "GOOD" in request.prompt)
    refusal = Raw(400, {"error": {"message": "This model's maximum context length is 8 tokens."}})
    server.script = lambda request: refusal if request.number == 105 and "GOOD" in request.prompt else answer(request)
    assert vet_an_edit(project).verdict == "confirmed"
    project.write("fresh.jsonl", tickets(range(200, 240)))
    assert promptvet.confirm(cases="fresh.jsonl").verdict == "vetoed"
