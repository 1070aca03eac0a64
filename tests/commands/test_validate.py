import pytest

from support import tickets


def validate(project, *arguments):
    return project.run("validate", "experiment.yaml", *arguments)


def test_an_experiment_that_can_be_searched_is_sent_to_optimize(project):
    ran = validate(project)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "Next:    promptvet optimize experiment.yaml")


@pytest.mark.parametrize(
    "settings", [{"budget": {"calls": 10}}, {"cases": {"train": "train.jsonl", "holdout": "copies.jsonl"}}]
)
def test_a_search_that_cannot_run_is_not_called_valid(project, settings):
    project.write("copies.jsonl", [row | {"id": f"copy of {row['id']}"} for row in tickets(range(9))])
    project.configure(**settings)
    ran = validate(project)
    assert ran.code == 1
    assert "`optimize` cannot run" in ran.out
    assert "is valid" not in ran.out and "promptvet optimize" not in ran.out
    assert validate(project, "--json").json["ready_for"] is None


@pytest.mark.parametrize(
    "settings", [{"agent": {"recorded": "expected"}}, {"cases": {"path": "train.jsonl", "holdout": 0}}]
)
def test_an_experiment_with_nothing_to_search_is_sent_to_eval(project, settings):
    project.configure(**settings)
    ran = validate(project)
    assert (ran.code, ran.out.splitlines()[-1]) == (0, "Next:    promptvet eval experiment.yaml")
    assert "is valid for `eval` only" in ran.out
