"""Runs the manual's workflows for pull requests and for sealed cases, each time from a clean clone of one origin."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from repositories import BROKEN_TEAMS, TEAMS
from support import ROOT, WITHOUT_MLFLOW, right_when, stored_text, tickets

pytestmark = pytest.mark.slow


def git(folder, *arguments):
    return subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def origin(project, server, git_identity, tmp_path_factory):
    """A bare repository with the layout that the workflow names. A prompt with BAD gets every answer wrong."""
    server.script = right_when(lambda request: "BAD" not in request.prompt)
    project.write("prompts/prompt.md", "Route the ticket.")
    project.write("tuning/train.jsonl", tickets(range(20)))
    project.write("tuning/holdout.jsonl", tickets(range(100, 200)))
    project.write("tuning/experiment.yaml", project.settings | {"prompt": "../prompts/prompt.md"})
    git(project.folder, "init", "-qb", "main")
    git(project.folder, "add", "prompts", "tuning")
    git(project.folder, "commit", "-qm", "Start")
    bare = tmp_path_factory.mktemp("remote") / "origin.git"
    git(project.folder, "clone", "-q", "--bare", ".", bare)
    return bare


def clone_with(origin, edit, file="prompts/prompt.md"):
    folder = Path(tempfile.mkdtemp(dir=origin.parent))
    git(folder, "clone", "-q", origin, ".")
    (folder / file).write_text(edit)
    git(folder, "commit", "-qam", "Edit the prompt")
    return folder


def run_script(folder, script, ci="true", **variables):
    command = shlex.join([sys.executable, "-c", f"{WITHOUT_MLFLOW}\nfrom promptvet.cli import main; main()"])
    variables |= {"CI": ci, "BASE": git(folder, "rev-parse", "origin/main"), "GITHUB_STEP_SUMMARY": "summary.md"}
    script = f'promptvet() {{ {command} "$@"; }}\n{script}'
    return subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )


def run_job(origin, edit, labelled=True, file="prompts/prompt.md"):
    """Returns the exit code of each of the workflow's scripts that ran, and the job's last result."""
    (workflow,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "vet.md").read_text("utf-8"), re.DOTALL)
    folder = clone_with(origin, edit, file)
    codes = []
    for step in yaml.safe_load(workflow)["jobs"]["vet"]["steps"]:
        condition = step.get("if", "")
        is_skipped = (any(codes) and "cancelled" not in condition) or ("label" in condition and not labelled)
        if "name" in step and not is_skipped:
            codes.append(run_script(folder, step["run"]).returncode)
    assert ".promptvet" not in git(folder, "status", "--porcelain")
    assert git(folder, "rev-list", "--count", "origin/main..HEAD") == "1"
    return codes, json.loads((folder / "result.json").read_text() or "null")


def test_the_third_pull_request_takes_the_third_look(origin):
    main = git(origin, "rev-parse", "main")
    jobs = [run_job(origin, f"Route the ticket, edit {number}.") for number in (1, 2, 3)]
    assert [result["gain"]["alpha"] for _, result in jobs] == [0.05, 0.025, 0.0125]
    assert [codes for codes, _ in jobs] == [[0, 0, 0]] * 3
    assert git(origin, "rev-parse", "main") == main
    assert "ticket" not in git(origin, "show", "promptvet-evidence:evidence.json")

    at_home = run_script(
        clone_with(origin, "Edit 4."), "promptvet vet tuning/experiment.yaml --against $BASE --json", ""
    )
    assert json.loads(at_home.stdout)["gain"]["alpha"] == 0.00625


@pytest.mark.parametrize(("edit", "codes"), [("Route it.", [0, 1]), ("BAD", [1, 1])])
def test_a_push_uses_only_train_and_is_not_yet_fit_to_merge(origin, server, edit, codes):
    assert run_job(origin, edit, labelled=False)[0] == codes
    assert max(request.number for request in server.requests) < 100
    assert git(origin, "branch", "--format=%(refname:short)") == "main"


@pytest.mark.parametrize(
    ("code", "codes", "verdict"), [(BROKEN_TEAMS, [1, 1], "regressed"), (f"{TEAMS}# Tidied.\n", [0, 0, 0], "confirmed")]
)
def test_a_pull_request_that_changes_only_code_gets_a_verdict(project, origin, code, codes, verdict):
    project.write("app/teams.py", TEAMS)
    agent = {"python": "../app/teams.py:team_of", "args": ["{{input}}"]}
    project.write(
        "tuning/experiment.yaml", {key: project.settings[key] for key in ("cases", "metrics")} | {"agent": agent}
    )
    git(project.folder, "add", "app", "tuning")
    git(project.folder, "commit", "-qm", "Route in code")
    git(project.folder, "push", "-q", origin, "main")

    ran, result = run_job(origin, code, file="app/teams.py")

    assert (ran, result["verdict"]) == (codes, verdict)
    assert re.findall(r"^\+\+\+ b/(.*)", result["code_diff"], re.MULTILINE) == ["app/teams.py"]


@pytest.mark.parametrize("obstacle", ["a hook", "no remote"])
def test_a_look_that_cannot_be_recorded_is_not_taken(origin, server, obstacle):
    folder = clone_with(origin, "Route it.")
    if obstacle == "a hook":
        hook = origin / "hooks" / "pre-receive"
        hook.write_text("#!/bin/sh\nexit 1\n")
        hook.chmod(0o755)
    else:
        shutil.rmtree(origin)
    ran = run_script(folder, "promptvet vet tuning/experiment.yaml --against $BASE --no-worse")
    assert (ran.returncode, server.requests) == (2, [])
    assert "contents: write" in ran.stderr


def test_jobs_that_run_at_once_take_different_looks(origin):
    def alpha_of(folder):
        ran = run_script(folder, "promptvet vet tuning/experiment.yaml --against $BASE --no-worse --json")
        return json.loads(ran.stdout)["gain"]["alpha"]

    folders = [clone_with(origin, f"Edit {number}.") for number in range(3)]
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(alpha_of, folders)) == [0.0125, 0.025, 0.05]


# The page for coding agents

KEY = "the holder's own key"


def blocks_for_coding_agents(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "coding-agents.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture
def sealed_origin(origin, server):
    """The origin after the page's first commands. Only a prompt with "well" gets its answers right."""
    server.script = right_when(lambda request: "well" in request.prompt)
    folder = clone_with(origin, "Route it.")
    ran = run_script(folder, blocks_for_coding_agents("sh")[0], ci="", PROMPTVET_KEY=KEY)
    assert ran.returncode == 0, ran.stderr
    assert ".claude/skills/promptvet/SKILL.md" in git(folder, "ls-files")
    git(folder, "push", "-q")
    return origin


def run_referee(folder):
    """Runs the job's named steps on a machine that has kept nothing. Returns what each did."""
    (workflow,) = blocks_for_coding_agents("yaml")
    steps = [step for step in yaml.safe_load(workflow)["jobs"]["verdict"]["steps"] if "name" in step]
    state = tempfile.mkdtemp(dir=folder.parent)
    keys = [{"PROMPTVET_KEY": KEY} if "PROMPTVET_KEY" in step.get("env", {}) else {} for step in steps]
    return [run_script(folder, step["run"], XDG_STATE_HOME=state, **key) for step, key in zip(steps, keys, strict=True)]


def test_an_author_tries_on_train_and_only_the_holder_gets_the_verdict(sealed_origin):
    folder = clone_with(sealed_origin, "Route it well.")
    git(folder, "branch", "-m", "edit")
    git(folder, "branch", "main", "origin/main")
    tried = run_script(folder, "promptvet vet tuning/experiment.yaml --against main --train-only --json", ci="")
    verdict = blocks_for_coding_agents("sh")[1]

    assert len(json.loads(tried.stdout)["flips"]) == 20
    assert run_script(folder, verdict, ci="").returncode == 2
    assert run_script(folder, verdict, ci="", PROMPTVET_KEY=KEY).returncode == 0


def test_the_referees_job_is_green_only_for_a_gain_and_shows_no_sealed_case(sealed_origin):
    for edit, codes, alpha in [("Route it now.", [1, 0], "90%"), ("Route it well.", [0, 0], "95%")]:
        folder = clone_with(sealed_origin, edit)
        steps = run_referee(folder)
        assert [step.returncode for step in steps] == codes
        assert f"{alpha} interval" in (folder / "summary.md").read_text("utf-8")
        shutil.rmtree(folder / ".git")
        assert "ticket number 100" not in stored_text(folder) + "".join(step.stdout + step.stderr for step in steps)


def test_the_referees_job_refuses_a_goal_that_the_author_sealed_again(sealed_origin):
    folder = clone_with(sealed_origin, "Route it now.")
    settings = yaml.safe_load((folder / "tuning/experiment.yaml").read_text())
    (folder / "tuning/experiment.yaml").write_text(yaml.safe_dump(settings | {"confirm": {"alpha": 0.4}}))
    (folder / "tuning/experiment.sealed").write_text("The author's own.")
    git(folder, "commit", "-qam", "Move the goal")

    verdict, _ = run_referee(folder)

    assert (verdict.returncode, "confirm.alpha" in verdict.stderr) == (2, True)
