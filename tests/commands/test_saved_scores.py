import json
import os
import time
from datetime import date, timedelta
from pathlib import Path

import pytest

import promptvet
from support import LABELS, Raw, arguments_of, kinds, right_when, tickets
from vetting import assert_refused, vet, with_models

FLAGS = ["--baseline", "old.json", "--no-worse"]


def retire(project, right=lambda request: True):
    """Saves the scores of "main", and moves to "medium"."""
    saved = project.eval("--split", "all", "--save-baseline", "old.json").json
    project.configure(model="medium", models={"medium": project.model("medium")})
    project.server.script = right_when(right)
    project.server.requests.clear()
    return saved


@pytest.fixture
def project(project):
    with_models(project)
    return project


def test_the_old_model_is_never_called_and_the_scores_age_is_said(project, server):
    retire(project)
    file = json.loads(Path("old.json").read_text())
    project.write("old.json", file | {"saved_on": str(date.today() - timedelta(days=45))})
    result = vet(project, *FLAGS).json
    assert (result["verdict"], {each["model"] for each in server.requests}) == ("confirmed", {"medium"})
    assert arguments_of(promptvet.show().reasons, "verdict.saved_scores")["days"] == 45
    assert promptvet.report(out="report.html").exists()


def test_a_file_with_no_date_is_as_old_as_its_last_change(project):
    retire(project)
    file = json.loads(Path("old.json").read_text())
    project.write("old.json", {key: file[key] for key in ("scored_by", "objective", "cases")} | {"format": 1})
    os.utime("old.json", (then := time.time() - 10 * 86400, then))
    assert vet(project, *FLAGS, "--train-only").json["saved_scores"]["days_old"] == 10


def test_optimize_repairs_the_prompt_for_the_new_model(project):
    retire(project, lambda request: "MAGIC" in request.prompt)
    project.variants("MAGIC")
    assert project.optimize(*FLAGS).json["verdict"] == "confirmed"
    assert project.run("export", "--to", ".").code == 0
    assert Path("prompt.md").read_text() == "MAGIC"


@pytest.mark.parametrize(
    "objective", ["score", "pass_rate", "pass^2", "macro_f1", {"recall": "billing", "max_false_positive_rate": 1}]
)
def test_saved_scores_give_the_objective_that_was_measured(project, server, objective):
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.configure(objective=objective, run={"repeat": 3, "concurrency": 1})
    server.script = lambda request: LABELS[1] if len(server.requests) % 4 == 0 else request.label
    measured = project.eval().json["summary"]["objective"]
    # The train cases are asked first, so the same replies are wrong again.
    server.requests.clear()
    retire(project)
    assert measured < 1
    assert vet(project, *FLAGS).json["baseline"]["train"]["objective"] == pytest.approx(measured, abs=1e-5)


def test_a_held_out_case_with_no_saved_score_is_no_evidence(project):
    retire(project)
    project.write("holdout.jsonl", tickets(range(140, 220)))
    result = vet(project, *FLAGS).json
    assert (result["verdict"], result["winner"]["holdout"]["cases"]) == ("inconclusive", 40)
    assert kinds(promptvet.show().reasons)[0] == "verdict.unproven_by_saved"
    assert "promptvet confirm" not in project.run("show").out


def test_an_outage_is_not_taken_for_a_loss_against_saved_scores(project, server):
    retire(project)
    script = server.script
    server.script = lambda request: script(request) if len(server.requests) <= 90 else Raw(400, "Something is off.")
    assert vet(project, *FLAGS).code == 3
    server.script = script
    assert vet(project, *FLAGS, "--resume").json["verdict"] == "confirmed"


def test_without_no_worse_a_search_must_beat_the_saved_scores(project, server):
    server.script = right_when(lambda request: request.number % 5)
    retire(project, lambda request: request.number % 5)
    assert project.optimize("--baseline", "old.json").json["verdict"] == "unchanged"
    assert [project.run(*each).code for each in (["show"], ["runs"], ["report", "--out", "r.html"])] == [0, 0, 0]


def test_confirm_cannot_extend_saved_scores(project, server):
    retire(project)
    vet(project, *FLAGS)
    server.requests.clear()
    ran = project.run("confirm", "--cases", project.write("fresh.jsonl", tickets(range(200, 210))))
    assert (ran.code, server.requests) == (2, [])
    assert "saved scores" in ran.err


def test_a_loss_stands_when_the_challenger_becomes_the_experiments_own_prompt(project, server):
    retire(project, lambda request: request.prompt == "edit" and request.number < 100)
    project.write("edit.md", "edit")
    assert vet(project, *FLAGS, "--prompt", "edit.md").json["verdict"] == "regressed"
    project.write("prompt.md", "edit")
    server.script = right_when(lambda request: True)
    assert vet(project, *FLAGS).json["verdict"] == "regressed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda project: project.configure(metrics={"other": {"type": "equals"}}), "metrics changed since"),
        (lambda project: project.write("holdout.jsonl", tickets(range(150, 230))), "30 of the 80 held-out cases"),
        (lambda project: project.write("old.json", "[]"), "is not a baseline file"),
        (lambda project: project.configure(search={"goal": "cost"}), "holds no costs"),
    ],
)
def test_a_stale_file_is_refused(project, change, message):
    retire(project)
    change(project)
    assert_refused(project, ["--baseline", "old.json"], message)


def test_a_train_case_with_no_saved_score_is_a_tie_under_pass_hat_k(project, server):
    server.script = right_when(lambda request: True)
    project.configure(objective="pass^2", run={"repeat": 2})
    promptvet.evaluate("experiment.yaml", split="all", save_baseline="saved.json")
    project.write("train.jsonl", tickets(range(21)))
    result = promptvet.vet("experiment.yaml", baseline="saved.json", no_worse=True)
    assert (result.baseline.train.errors, result.challengers[0].gain.mean) == (1, 0)
