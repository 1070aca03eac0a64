"""What is said before a run stays data, so that it can be shown in either language."""

from pathlib import Path

import pytest

import promptvet
from promptvet.config.loading import read_source
from promptvet.notices import say
from promptvet.runs.experiment import Baseline, Plan, claim_for
from promptvet.runs.preflight.challengers import read_challengers
from promptvet.runs.preflight.experiment_checks import check_metrics, check_models
from promptvet.runs.preflight.loading import open_experiment
from support import tickets


def warning_of(kind):
    (warning,) = [warning for warning in promptvet.validate("experiment.yaml").warnings if warning.kind == kind]
    return warning


def listed(warning, argument):
    return warning.arguments[argument].arguments["items"]


def test_copies_are_listed_as_pairs_of_places_and_cut_after_three(project):
    rows = tickets(range(5))
    project.write("train.jsonl", rows + [row | {"id": f"{row['id']} again"} for row in rows])
    warning = warning_of("warning.duplicates")
    *pairs, rest = listed(warning, "places")
    assert (warning.arguments["count"], rest) == (5, "…")
    assert [(pair.kind, pair.arguments["first"]) for pair in pairs] == [
        ("phrase.place_pair", f"train.jsonl:{line}") for line in (1, 2, 3)
    ]
    assert "train.jsonl:1 and train.jsonl:6; train.jsonl:2 and" in warning
    assert "train.jsonl:1 和 train.jsonl:6；train.jsonl:2 和" in say(warning, "zh")


def test_each_spelling_of_a_label_comes_with_its_place(project):
    labels = ["billing", "Billing", "billing.", "returns"]
    project.write(
        "train.jsonl", [row | {"expected": label} for row, label in zip(tickets(range(4)), labels, strict=True)]
    )
    warning = warning_of("warning.spellings")
    (label,) = listed(warning, "labels")
    assert [spelling.arguments["label"] for spelling in label.arguments["spellings"]] == labels[:3]
    assert '"billing" at train.jsonl:1 and "Billing" at train.jsonl:2 and "billing." at' in warning
    assert 'train.jsonl:1 的 "billing" 和 train.jsonl:2 的 "Billing"' in say(warning, "zh")


def test_a_small_slice_comes_with_its_size(project):
    rows = tickets(range(100, 130))
    project.write("train.jsonl", [row | {"tier": "free"} for row in tickets(range(6))])
    project.write("holdout.jsonl", [row | {"tier": "gold" if row in rows[:2] else "free"} for row in rows])
    project.configure(cases={"train": "train.jsonl", "holdout": "holdout.jsonl", "slices": ["tier"]})
    (size,) = listed(warning_of("warning.small_slices"), "slices")
    assert (size.kind, size.arguments) == ("phrase.slice_size", {"slice": "tier = gold", "cases": 2})


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"budget": {"calls": 10}}, "budget.too_small"),
        ({"agent": {"recorded": "expected"}}, "warning.recorded"),
        ({"agent": {"python": "agent.py:answer"}, "prompt": None}, "warning.no_prompt"),
        ({"cases": {"path": "train.jsonl", "holdout": 0}}, "warning.none_held_out"),
    ],
)
def test_what_stops_a_search_is_a_notice_inside_the_warning(project, settings, kind):
    project.write("agent.py", "def answer(request):\n    return 'billing'\n")
    project.configure(**settings)
    assert warning_of("warning.cannot_optimize").arguments["error"].kind == kind


def test_with_drafts_and_nothing_held_out_it_says_to_approve_some(project):
    project.write("train.jsonl", [row | {"promptvet_status": "draft"} for row in tickets(range(6))])
    project.configure(cases={"path": "train.jsonl"})
    sentences = listed(warning_of("warning.cannot_optimize"), "error")
    assert [sentence.kind for sentence in sentences] == ["warning.none_held_out", "warning.approve_drafts"]


@pytest.fixture
def claude(project, monkeypatch):
    """A model that has no `seed`. No test here calls it."""
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-a-key")
    models = {"main": project.model("main"), "claude": {"name": "anthropic/claude-haiku-4-5", "params": {"seed": 1}}}
    project.configure(models=models, params={"seed": 1})
    return project


def test_a_parameter_that_the_model_lacks_goes_to_warn(claude):
    claude.configure(model="claude")
    warnings = []
    check_models(read_source(Path("experiment.yaml"), {}), False, warnings.append)
    assert {(warning.kind, warning.arguments["name"]) for warning in warnings} == {
        ("warning.unknown_parameter", "seed")
    }


def test_so_does_one_that_a_judge_lacks(claude):
    claude.configure(judge="claude", metrics={"kind": {"type": "llm-rubric", "value": "It is polite."}})
    experiment = open_experiment("experiment.yaml", searching=False)
    warnings = []
    check_metrics(experiment.source, experiment.scoring, warnings.append)
    assert {warning.kind for warning in warnings} == {"warning.unknown_parameter"}


def test_and_one_that_a_challengers_model_lacks(claude):
    experiment = open_experiment("experiment.yaml", searching=False)
    plan = Plan(experiment, claim_for(experiment.settings), Baseline(experiment.baseline))
    warnings = []
    read_challengers(plan, experiment.baseline, [], ["claude"], warnings.append)
    assert {warning.kind for warning in warnings} == {"warning.unknown_parameter"}
