import subprocess
import sys
from pathlib import Path

import pytest
from junitparser import JUnitXml

import promptvet
from support import WITHOUT_MLFLOW, Raw, arguments_of, kinds, right_when, tickets


def gated(project, before, after, **gate):
    """`before` and `after` say which tickets each prompt gets right."""
    project.server.script = right_when(lambda r: (after if "NEW" in r.prompt else before)(r.number))
    project.write("prompt.md", "Old.")
    project.eval("--save-baseline", "base.json")
    project.write("prompt.md", "NEW")
    project.configure(gate=gate)
    return project.eval("--baseline", "base.json")


def first_reason(kind):
    """The arguments of the latest run's first reason, which must be of this kind."""
    return arguments_of(promptvet.show().reasons[:1], kind)


def always(number):
    return True


def test_a_real_drop_fails_and_names_the_cases(project):
    ran = gated(project, always, lambda n: n >= 8)
    assert (ran.code, ran.json["newly_failing"]) == (1, [f"t{n:03}" for n in range(8)])
    drop = first_reason("gate.more_than_noise")
    assert (drop["what"].kind, drop["before"], drop["after"]) == ("gate.score", 1, 0.8)
    assert "t007" in project.run("show").out
    assert len(Path("base.json").read_text().splitlines()) == 42


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        ({}, 0),
        ({"max_drop": 0.05}, 0),
        ({"max_drop": 0.04}, 1),
        ({"no_new_failures": True}, 1),
        ({"min_score": 0.96}, 1),
        ({"min_metrics": {"correct": 0.95}}, 0),
        ({"min_metrics": {"correct": 0.96}}, 1),
        ({"min_slices": {"tier": 0.85}}, 1),
        ({"min_slices": {"tier": {"1": 1, "0": 0.8}}}, 0),
    ],
)
def test_a_small_drop_fails_only_a_stricter_gate(project, gate, code):
    project.write("train.jsonl", tickets(range(40), tier=lambda n: n // 10))
    project.configure(cases=project.settings["cases"] | {"slices": "tier"})
    ran = gated(project, always, lambda n: n >= 2, **gate)
    assert (ran.code, ran.json["newly_failing"]) == (code, ["t000", "t001"])


def test_a_drop_in_a_slice_or_a_metric_fails_though_the_score_holds(project):
    project.write("train.jsonl", tickets(range(40), tier=lambda n: n // 20))
    project.configure(cases=project.settings["cases"] | {"slices": "tier"})
    gated(project, lambda n: n < 20, lambda n: n >= 20)
    what = first_reason("gate.more_than_noise")["what"]
    assert (what.kind, what.arguments) == ("gate.slice_score", {"slice": "tier = 0"})
    project.configure(
        metrics={"correct": {"type": "equals"}, "humble": {"type": "equals", "value": "unsure", "weight": 0}}
    )
    project.forget()
    gated(project, lambda n: False, always)
    what = first_reason("gate.more_than_noise")["what"]
    assert (what.kind, what.arguments) == ("gate.metric_score", {"name": "humble"})


def test_a_no_worse_veto_is_held_to_the_baseline(project):
    project.configure(metrics={"correct": {"type": "equals", "veto": "no-worse"}})
    assert gated(project, lambda n: n > 2, lambda n: n < 37).code == 0
    project.forget()
    gated(project, lambda n: n > 2, lambda n: n < 36)
    assert first_reason("gate.veto_worse") == {"veto": "correct", "after": 4, "before": 3}


def test_a_baseline_that_cannot_be_compared_is_refused_before_any_call(project, server):
    project.eval("--save-baseline", "base.json")
    server.requests.clear()
    assert "holds 0 of these 40 cases" in project.eval("--baseline", "base.json", "--split", "holdout").err
    assert "is not a baseline file" in project.eval("--save-baseline", project.write("mine.json", [1])).err
    project.configure(metrics={"correct": {"type": "contains"}})
    assert "metrics changed" in project.eval("--baseline", "base.json", "--no-cache").err
    assert server.requests == []


def test_a_run_with_errors_or_a_drop_replaces_no_baseline(project, server):
    gated(project, always, lambda n: False)
    stored = Path("base.json").read_bytes()
    project.eval("--baseline", "base.json", "--save-baseline", "base.json")
    server.script = lambda request: Raw(400)
    project.eval("--save-baseline", "base.json", "--no-cache")
    assert Path("base.json").read_bytes() == stored


@pytest.mark.parametrize("gate", [{"min_metrics": {"corect": 1}}, {"min_slices": {"tier": 1}}])
def test_a_minimum_for_nothing_is_a_mistake(project, gate):
    project.configure(gate=gate)
    project.refuses("gate.min_", command="eval")


def test_junit_has_a_test_for_each_case_whatever_the_outputs_hold(project, server):
    project.write("train.jsonl", [row | {"id": f"用例<{n}>"} for n, row in enumerate(tickets(range(3)))])
    server.script = lambda request: [request.label, "退货\x00\x1b[31m]]>&\uffff", Raw(400, "too long")][request.number]
    project.eval("--junit-xml", "reports/junit.xml", "--repeat", 2)
    (suite,) = JUnitXml.fromfile("reports/junit.xml")
    found = {case.name: [type(each).__name__ for each in case.result] for case in suite}
    assert found == {"用例<0>": [], "用例<1>": ["Failure"], "用例<2>": ["Error"]}
    assert (suite.tests, suite.failures, suite.errors) == (3, 1, 1)
    assert "Output: 退货\\x00\\x1b[31m]]>&" in list(suite)[1].result[0].text


@pytest.mark.slow
def test_the_pytest_helper_makes_each_selected_case_a_test(project, server):
    server.script = right_when(lambda request: request.number != 11)
    helper = "from promptvet.testing import case_tests\ntest_case = case_tests('experiment.yaml')"
    project.write("test_agent.py", f"{WITHOUT_MLFLOW}\n{helper}")
    done = subprocess.run([sys.executable, "-m", "pytest", "-qk", "t01"], capture_output=True, text=True)
    assert ("1 failed, 9 passed, 30 deselected" in done.stdout, len(server.requests)) == (True, 10)
    assert "test_case[t011]" in done.stdout and 'correct: expected "returns"' in done.stdout


def test_runs_marks_regressions_and_compare_lists_the_flips(project):
    gated(project, lambda n: n < 38, lambda n: n >= 12)
    project.server.script = right_when(lambda request: request.number >= 13)
    project.eval("--no-cache")
    first, second, third = project.run("runs", "--json").json["runs"]
    assert [(each["lower"], each["regressed"]) for each in (first, second, third)] == [
        ([], []),
        (["score", "metric correct"], ["score", "metric correct"]),
        (["score", "metric correct"], []),
    ]
    assert first["version"] != second["version"] == third["version"]
    assert all(each in project.run("runs").out for each in ("0.700 ▼", "0.675 ↓"))
    result = project.run("compare", first["run"], second["run"], "--json").json
    assert ([each["id"] for each in result["fixed"]], len(result["broken"])) == (["t038", "t039"], 12)
    assert result["gain"]["low"] < result["gain"]["mean"] == -0.25 < result["gain"]["high"] < 0
    assert "+NEW" in project.run("compare", first["run"], second["run"]).out


def test_compare_warns_that_a_winner_was_tuned_on_the_cases(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    project.variants("MAGIC")
    runs = [project.eval().json["run"], project.optimize().json["run"]]
    assert arguments_of(promptvet.compare(*runs).warnings, "warning.tuned_on") == {"run": runs[1], "count": 40}


def test_max_drop_covers_a_whole_set_objective(project):
    project.write("train.jsonl", tickets([*range(0, 97, 3), 1]))
    project.configure(objective="macro_f1")
    gated(project, always, lambda n: n != 1, max_drop=0.05)
    drop = first_reason("gate.over_max_drop")
    assert (drop["what"].kind, drop["drop"], drop["most"]) == ("gate.objective", 0.5, 0.05)


def test_a_part_of_the_gate_that_could_not_fail_is_named(project):
    project.write("train.jsonl", tickets(range(40), customer=lambda n: n % 5))
    project.configure(cases=project.settings["cases"] | {"group_by": "customer"})
    gated(project, always, lambda n: False, min_score=0.5)
    assert arguments_of(promptvet.show().warnings, "warning.cannot_prove_drop") == {"cases": 5}
    project.configure(gate={"max_drop": 0, "min_score": 0.5})
    assert "warning.needs_baseline" in kinds(promptvet.evaluate("experiment.yaml").warnings)


def test_no_output_replaces_a_users_file_or_shrinks_the_baseline(project):
    project.eval("--save-baseline", "base.json")
    stored = {name: Path(name).read_bytes() for name in ("base.json", "train.jsonl", "prompt.md")}
    assert project.eval("--sample", 3, "--save-baseline", "base.json").code == 2
    assert (project.eval("--junit-xml", "train.jsonl").code, project.run("report", "--out", "prompt.md").code) == (2, 2)
    assert {name: Path(name).read_bytes() for name in stored} == stored


def test_junit_fails_when_only_the_gate_does(project, server):
    server.script = lambda request: request.label
    metrics = {"correct": {"type": "equals"}, "kind": {"type": "contains", "value": "please", "weight": 0}}
    project.configure(metrics=metrics, gate={"min_metrics": {"kind": 0.5}})
    project.eval("--junit-xml", "junit.xml")
    assert [case.name for suite in JUnitXml.fromfile("junit.xml") for case in suite if case.result] == ["gate"]


def test_a_quick_sample_between_two_runs_hides_no_regression(project, server):
    server.script = lambda request: request.label
    project.eval()
    server.script = lambda request: "unsure"
    project.eval("--no-cache", "--sample", 2)
    project.eval("--no-cache")
    assert project.run("runs", "--limit", 1, "--json").json["runs"][0]["regressed"] == ["score", "metric correct"]
