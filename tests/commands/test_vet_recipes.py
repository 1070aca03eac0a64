"""Runs the commands of the manual's page on `vet`."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT
from vetting import commit_all, with_models


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "vet.md").read_text("utf-8"), re.DOTALL)


def recipe(heading):
    """The commands in the section of vet.md whose heading starts so."""
    section = (ROOT / "docs" / "vet.md").read_text("utf-8").partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def exit_codes(project, block):
    return [project.run(*shlex.split(line, comments=True)[1:]).code for line in block.splitlines()]


def test_is_my_edit_better(project):
    with_models(project, lambda request: "MAGIC" in request.prompt)
    project.write("edit.md", "MAGIC")
    assert exit_codes(project, recipe("Is my edit")[0]) == [0, 0]
    assert Path("prompt.md").read_text() == "MAGIC"


def test_which_is_the_cheapest_model_that_is_good_enough(project):
    with_models(project, lambda request: request["model"] != "small" or request.number % 4)
    assert exit_codes(project, recipe("Which is")[0]) == [0, 0]
    assert project.eval().json["model"] == "medium"


def test_is_the_new_model_safe(project):
    with_models(project, lambda request: request["model"] == "main" or "MAGIC" in request.prompt)
    assert exit_codes(project, recipe("Our model")[0]) == [0]
    project.configure(model="medium")
    project.variants("MAGIC")
    assert exit_codes(project, recipe("Our model")[1]) == [1, 0, 0]
    assert json.loads(Path("prompts/promptvet.json").read_text())["model"] == "medium"


def test_the_weekly_routine(project, git_identity):
    with_models(project, lambda request: request.number > 1 or "MAGIC" in request.prompt)
    commit_all()
    project.write("prompt.md", "Route the ticket. MAGIC")
    assert exit_codes(project, recipe("Every week")[0]) == [1, 0, 0]
    page, shown = (ROOT / "docs" / "vet.md").read_text("utf-8"), project.run("show").out.strip().splitlines()
    assert "\n".join(shown[:3]) in page


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on the PATH")
    subprocess.run(["actionlint", "-"], input=blocks("yaml")[0], text=True, check=True)
