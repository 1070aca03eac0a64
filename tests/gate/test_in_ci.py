import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import promptvet
from support import WITHOUT_MLFLOW, Raw, arguments_of, right_when, tickets


def test_a_drop_in_recall_fails_though_accuracy_holds_and_a_case_is_gone(project, server):
    project.configure(objective={"recall": "billing", "max_false_positive_rate": 0.5})
    server.script = right_when(lambda request: request.label != "shipping")
    project.eval("--save-baseline", "base.json")
    project.write("train.jsonl", tickets(range(38)) + tickets([39]))
    server.script = right_when(lambda request: request.label != "billing" or request.number == 0)
    ran = project.eval("--baseline", "base.json", "--no-cache")
    drop = arguments_of(promptvet.show().reasons[:1], "gate.more_than_noise")
    assert (ran.code, drop["what"].kind, drop["before"], drop["after"]) == (1, "gate.objective", 1, 1 / 14)


def test_a_baseline_file_quotes_no_label(project, server):
    project.configure(objective="macro_f1")
    server.script = lambda request: request.label
    project.eval("--save-baseline", "base.json")
    assert "billing" not in Path("base.json").read_text()


@pytest.mark.parametrize("number", [200, 5], ids=["new", "in train already"])
def test_keep_fixed_fails_when_the_fix_for_an_added_case_is_deleted(project, server, number):
    project.configure(gate={"keep_fixed": True})
    server.script = right_when(lambda request: request.number != number or "FIX" in request.prompt)
    (case,) = tickets([number])
    promptvet.add_cases("experiment.yaml", input=case["input"], expected=case["expected"], id=case["id"])
    project.write("prompt.md", "FIX")
    assert promptvet.evaluate("experiment.yaml", save_baseline="base.json").warnings == []
    project.write("prompt.md", "Route the ticket.")
    ran = project.eval("--baseline", "base.json")
    assert ran.code == 1
    assert arguments_of(promptvet.show().reasons[:1], "gate.no_longer_fixed") == {"cases": case["id"]}


@pytest.mark.parametrize(("gate", "fresh"), [({}, 0), ({"keep_fixed": True}, 0), ({"min_score": 0.5}, 40)])
def test_only_an_eval_without_a_gate_reuses_replies(project, server, gate, fresh):
    server.script = lambda request: request.label
    project.eval()
    project.configure(gate=gate)
    result = project.eval().json
    assert (result["fresh_replies"], result["warnings"]) == (fresh, [])


def test_recorded_replies_are_not_called_cached(project):
    project.configure(agent={"recorded": "expected"})
    result = project.eval().json
    assert (result["fresh_replies"], result["warnings"]) == (None, [])


@pytest.mark.parametrize("metric", [{"type": "equals", "of": "data.route"}, {"type": "python", "value": "m.py:right"}])
def test_a_new_recording_is_compared_with_the_old_one(project, metric):
    project.write("m.py", "def right(case, transcript):\n    return transcript.output == case.expected\n")
    project.configure(agent={"recorded": "said"}, metrics={"right": metric})
    field = "route" if "of" in metric else "said"
    rows = [{"said": "Done."} | row | {field: row["expected"]} for row in tickets(range(40))]
    project.write("train.jsonl", rows)
    project.write("holdout.jsonl", tickets([100], said=lambda n: "Done."))
    project.eval("--save-baseline", "base.json")
    project.write("train.jsonl", [row | {field: "unsure"} for row in rows])
    assert len(project.eval("--baseline", "base.json").json["newly_failing"]) == 40


def test_an_older_file_that_cannot_vouch_for_a_field_still_gates(project, server):
    project.write("train.jsonl", tickets(range(40), team=lambda n: "billing"))
    project.write("holdout.jsonl", tickets([100], team=lambda n: "billing"))
    project.configure(metrics={"right": {"type": "equals", "value": "{{team}}"}})
    server.script = lambda request: "billing"
    project.eval("--save-baseline", "base.json")
    text = Path("base.json").read_text().replace('"format": 3', '"format": 2')
    project.write("base.json", re.sub(r',"fields":"\w+"', "", text))
    server.script = lambda request: "unsure"
    result = promptvet.evaluate("experiment.yaml", baseline="base.json")
    assert (result.passed, arguments_of(result.warnings, "gate.unverifiable")["count"]) == (False, 40)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"format": 4}, "a newer promptvet wrote it"),
        ({"cases": {"t000": {"content": "", "score": 7, "passed": True, "metrics": {}}}}, "cases.t000.score"),
    ],
)
def test_a_baseline_file_that_cannot_be_read_is_refused_with_its_cause(project, edit, message):
    project.eval("--save-baseline", "base.json")
    project.write("base.json", json.loads(Path("base.json").read_text()) | edit)
    ran = project.eval("--baseline", "base.json")
    assert (ran.code, message in ran.err) == (2, True)


def pytest_output(project, options):
    helper = f"from promptvet.testing import case_tests\ntest_case = case_tests('experiment.yaml', {options})"
    project.write("test_agent.py", f"{WITHOUT_MLFLOW}\n{helper}")
    return subprocess.run([sys.executable, "-m", "pytest", "-qk", "t01"], capture_output=True, text=True).stdout


@pytest.mark.slow
def test_pytest_expects_the_baselines_failures_and_no_others(project, server):
    server.script = right_when(lambda request: request.number not in (10, 11, 12))
    project.eval("--save-baseline", "base.json")
    server.script = lambda request: {10: "unsure", 11: Raw(400), 13: "unsure"}.get(request.number, request.label)
    output = pytest_output(project, "baseline='base.json'")
    assert "2 failed, 7 passed, 30 deselected, 1 xfailed" in output


def test_runs_and_compare_mark_a_drop_in_the_objective(project, server):
    project.configure(objective={"recall": "billing", "max_false_positive_rate": 0.5})
    server.script = right_when(lambda request: request.label != "shipping")
    before = project.eval().json["run"]
    server.script = right_when(lambda request: request.label != "billing")
    after = project.eval("--no-cache").json["run"]
    assert promptvet.list_runs().runs[-1].regressed == ["objective"]
    assert dict(promptvet.compare(before, after).changes["objective"]) == {"before": 1, "after": 0, "regressed": True}
