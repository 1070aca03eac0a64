"""The comparison's tasks: their scores, and what their budgets leave for the search."""

from random import Random
from types import SimpleNamespace

import pytest

from experiments.benchmarks.harness import search_runs
from experiments.benchmarks.harness.servers import RecordingProxy
from experiments.benchmarks.tasks import TASKS, Split, write_experiment
from experiments.benchmarks.tasks.formula.checks import answer
from experiments.benchmarks.tasks.lawbench.checks import charges
from promptvet.runs.budget import calls_per_case, confirmation_scorings
from promptvet.runs.preflight.loading import open_experiment


@pytest.mark.parametrize(
    ("check", "expected", "output", "score"),
    [
        (answer, "20.0", "20.00%", 1),
        (answer, "20.0", "0.2", 0),
        (answer, "0.2", "20%", 0),
        (answer, "8.33", "8.333", 1),
        (answer, "8.33", "8.34", 0),
        (answer, "-1200.5", "-$1,200.50", 1),
        (answer, "1.0", "One", 0),
        (charges, "窝藏、包庇;盗窃", "盗窃罪；窝藏、包庇罪。", 1),
        (charges, "窝藏、包庇", "窝藏", 0),
        (charges, "盗窃;诈骗", "盗窃", 0),
        (charges, "盗窃", "盗窃;诈骗", 0),
    ],
)
def test_scores(check, expected, output, score):
    assert check(SimpleNamespace(expected=expected), SimpleNamespace(output=output))[0] == score


@pytest.mark.parametrize("task", TASKS)
def test_the_confirmation_leaves_the_search_exactly_its_budget(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {"playlist": "Jazz"} if task == "snips-slots" else "answer"
    cases = [{"id": f"{n}", "input": Random(n).randbytes(12).hex(), "expected": expected} for n in range(50)]
    if "intents" in task:
        cases = [{"id": case["id"], "text": case["input"], "label": expected} for case in cases]
    run = search_runs.SearchRun(task, "native", 0, 300)
    with RecordingProxy(SimpleNamespace(recorded=tmp_path, replay=True, port=0), task) as proxy:
        settings = search_runs._settings(run, proxy, frontier=None, test_cases=30, small_proposer=True)
    write_experiment(task, tmp_path, Split(cases[:20], cases[20:]), **settings)
    experiment = open_experiment("experiment.yaml", searching=True, calling=False)
    calls = calls_per_case(experiment.settings, experiment.scoring, experiment.cases.train)
    assert calls.usual == (2 if task == "support-replies" else 1)
    assert experiment.settings.budget.calls - confirmation_scorings(experiment, True) * calls.to_reserve() == 300
