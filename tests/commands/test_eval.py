import itertools

import pytest

import promptvet
from support import arguments_of, kinds, right_when, tickets


def test_the_summary(project, server):
    project.write("train.jsonl", tickets(range(8), kind=lambda n: "even" if n % 2 == 0 else "odd"))
    project.configure(
        cases=project.settings["cases"] | {"slices": ["kind"]},
        metrics={"correct": {"type": "equals", "weight": 3}, "short": {"type": "length", "max": 7}},
    )
    server.script = right_when(lambda request: request.number < 5)
    ran = project.eval()
    summary = ran.json["summary"]
    # Tickets 1 and 4 are right but too long, and 5 to 7 are wrong but short.
    assert (ran.code, summary["score"], summary["pass_rate"]) == (0, (3 + 2 * 0.75 + 3 * 0.25) / 8, 5 / 8)
    assert summary["metrics"] == {"correct": 5 / 8, "short": 6 / 8}
    assert summary["slices"]["kind"]["odd"] == {"cases": 4, "score": (0.75 + 1 + 0.25 + 0.25) / 4, "pass_rate": 0.5}


@pytest.mark.parametrize(
    ("veto", "gate", "code"),
    [
        (True, {}, 1),
        ({"max_rate": 0.25}, {}, 0),
        ({"max_rate": 0.24}, {}, 1),
        ("no-worse", {}, 0),
        (False, {"min_pass_rate": 0.75}, 0),
        (False, {"min_pass_rate": 0.76}, 1),
    ],
)
def test_the_gate(project, server, veto, gate, code):
    server.script = right_when(lambda request: request.number % 4)
    project.configure(metrics={"correct": {"type": "equals", "veto": veto}}, gate=gate)
    ran = project.eval()
    assert (ran.code, ran.json["passed"], len(ran.json["reasons"])) == (code, not code, code)


def test_repeats_give_pass_at_k_and_pass_hat_k(project, server):
    project.write("train.jsonl", tickets([0]))
    project.configure(run={"concurrency": 1})
    answers = itertools.cycle(["billing", "no"])
    server.script = lambda request: next(answers)
    summary = project.eval("--repeat", 4).json["summary"]
    assert (summary["cases"], summary["score"]) == (1, 0.5)
    assert summary["pass_hat_k"] == pytest.approx({"1": 0.5, "2": 1 / 6, "3": 0, "4": 0})
    assert summary["pass_at_k"] == pytest.approx({"1": 0.5, "2": 5 / 6, "3": 1, "4": 1})


def test_a_row_adds_its_own_metrics_and_threshold(project, server):
    own = {"metrics": {"thanks": {"type": "contains", "value": "thanks"}}}
    first, second, third = tickets(range(3))
    project.write("train.jsonl", [first, second | own, third | own | {"pass_threshold": 0.5}])
    server.script = lambda request: request.label
    cases = project.eval().json["cases"]
    assert [(each["score"], each["passed"]) for each in cases] == [(1, True), (0.5, False), (0.5, True)]


def test_held_out_cases_are_scored_only_on_request_and_with_a_warning(project):
    assert promptvet.evaluate("experiment.yaml").warnings == []
    ran = project.eval("--split", "all")
    warnings = promptvet.show().warnings
    assert (ran.json["summary"]["cases"], kinds(warnings)) == (80, ["warning.shows_held_out"])
    assert warnings[0] in " ".join(ran.err.split())


def test_validate_makes_no_call_and_says_what_can_be_proved(project, server):
    project.write("holdout.jsonl", tickets(range(100, 114)))
    result = project.run("validate", "experiment.yaml", "--json").json
    assert (result["train"], result["holdout"], round(result["smallest_gain"], 2)) == (40, 14, 0.24)
    assert (result["max_calls"], result["max_usd"], server.requests) == (2000, None, [])
    warning = arguments_of(promptvet.validate("experiment.yaml").warnings, "warning.only_large_gain")
    assert (warning["cases"], round(warning["gain"], 2)) == (14, 0.24)


def test_the_python_api_does_what_the_commands_do(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    project.variants("MAGIC")
    trials = []

    class Collector(promptvet.Watcher):
        def trial(self, trial):
            trials.append((trial.number, trial.summary.score))

    assert promptvet.evaluate("experiment.yaml").summary.score == 0
    result = promptvet.optimize("experiment.yaml", watcher=Collector())
    assert (result.verdict, trials, promptvet.show()) == ("confirmed", [(0, 0), (1, 1)], result)
    assert list(promptvet.export(to="out").files) == ["prompt.md"]
    with pytest.raises(promptvet.InputError, match="no such file"):
        promptvet.validate("none.yaml")
    assert all(getattr(promptvet, name) for name in promptvet.__all__)


def test_a_run_that_draws_an_id_in_use_draws_again(project, monkeypatch):
    monkeypatch.setattr("promptvet.runs.session.new_id", iter(["same", "same", "other"]).__next__)
    assert [project.eval().json["run"] for _ in range(2)] == ["same", "other"]
