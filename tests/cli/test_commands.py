import subprocess
import sys

import pytest

from support import right_when


def imported_by(*arguments):
    code = f"from promptvet.cli.entry import run_command; run_command({list(arguments)})"
    code += "; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.slow
def test_help_and_validate_import_no_heavy_library(project):
    assert not imported_by("--help") & {"dspy", "mlflow", "optuna", "pydantic", "torch"}
    assert not imported_by("validate", "experiment.yaml") & {"dspy", "mlflow", "optuna", "scipy", "torch"}


def test_init_writes_an_experiment_that_validates_and_overwrites_nothing(project):
    assert project.run("init", "my demo").code == 0
    result = project.run("validate", "my demo/experiment.yaml", "--json").json
    assert (result["cases"] >= 200, result["warnings"], len(result["vetoes"])) == (True, [], 1)
    assert project.run("init", "my demo").code == project.run("init", "x", "--example", "none").code == 2


@pytest.mark.parametrize("arguments", [["eval"], ["eval", "none.yaml"], ["show"], ["export", "--bogus"]])
def test_with_json_a_mistake_is_one_object_too(project, arguments):
    ran = project.run(*arguments, "--json")
    assert (ran.code, ran.json["exit_code"], ran.json["error"] in ran.err) == (2, 2, True)


def test_the_terminal_tells_the_story(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt or request.number % 2)
    project.variants("[bold]MAGIC[/] \x1b[2J")
    ran = project.run("optimize", "experiment.yaml")
    assert "1 given 1.000 40 variant0.md" in " ".join(ran.err.split())
    out = " ".join(ran.out.split())
    for part in ("Confirmed. The winner is better", "Gain +0.500, 90% interval", "correct 0.500 1.000 0.500 1.000"):
        assert part in out
    assert "-Route the ticket. +[bold]MAGIC[/] �[2J" in out
    assert "160 calls" in out
    assert "Next: promptvet export" in out
    assert project.run("show").out == ran.out


def test_what_a_python_metric_prints_does_not_corrupt_json(project):
    project.write("metrics.py", "print('hello')\ndef f(case, transcript):\n    print('noise')\n    return True")
    project.configure(metrics={"own": {"type": "python", "value": "metrics.py:f"}})
    assert project.eval().json["summary"]["score"] == 1


def test_the_state_folder_ignores_itself(project):
    subprocess.run(["git", "init", "-q"], check=True)
    project.eval()
    assert ".promptvet" not in subprocess.check_output(["git", "status", "--short"], text=True)
