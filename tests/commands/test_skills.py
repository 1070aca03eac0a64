"""Verdicts on a skill, when its workspaces, its tests or its other files change. The agent is a shell script."""

import shutil
import subprocess

import pytest

from promptvet.config.parts import Parts
from support import tickets

pytestmark = pytest.mark.slow

AGENT = "cat .agent/SKILL.md > out.txt; find . -name .git -prune -o -type f -print"


def commit(project):
    for words in (["init"], ["add", "."], ["commit", "-m", "Work"]):
        subprocess.run(["git", *words], cwd=project.folder, check=True, capture_output=True)


def add_tasks(project, file, numbers):
    rows = tickets(numbers, tests=lambda number: f"hidden/t{number:03}")
    project.write(file, rows)
    for row in rows:
        project.write(f"{row['tests']}/check.sh", "grep -q good out.txt # TEST SOURCE")
        if "tasks" in project.settings["agent"]["workspace"]:
            project.write(f"tasks/{row['id']}/task.md", "TASK TEXT")


@pytest.fixture
def set_up(project, git_identity):
    def set_up(workspace, files="hidden/{{id}}"):
        project.write("skill/SKILL.md", "Say good.\n")
        project.write("skill/data.bin", b"\0")
        project.write("repo/app.py", "x = 1\n")
        project.write("agent.sh", AGENT)
        project.configure(
            prompt={"skill": "skill/"},
            model=None,
            agent={"command": ["sh", "agent.sh", "{{input}}"], "workspace": workspace, "install": {"skill": ".agent"}},
            metrics={"tests": {"type": "command", "value": ["sh", "check.sh"], "files": files}},
        )
        add_tasks(project, "train.jsonl", range(2))
        add_tasks(project, "holdout.jsonl", range(100, 103))
        commit(project)

    return set_up


def vet(project, *options):
    return project.run("vet", "experiment.yaml", "--json", *options)


@pytest.mark.parametrize(("workspace", "file"), [(".", "agent.sh"), ("repo", "repo/app.py")])
def test_a_change_that_both_sides_would_get_is_refused(project, set_up, workspace, file):
    set_up(workspace)
    project.write(file, "true")
    if workspace == ".":
        project.write("skill/SKILL.md", "Do say good.")
    ran = vet(project, "--against", "HEAD", "--no-worse")
    assert (ran.code, file in ran.err) == (2, True)


def test_a_workspace_that_changed_beside_the_code_is_named_and_is_not_in_the_diff(project, set_up):
    set_up("repo")
    project.write("repo/app.py", "x = 2\n")
    project.write("agent.sh", f"true; {AGENT}")
    result = vet(project, "--against", "HEAD").json
    assert ("agent.sh" in result["code_diff"], "app.py" in result["code_diff"]) == (True, False)
    assert any("repo/app.py" in reason for reason in result["reasons"])


@pytest.mark.parametrize("files", ["hidden/{{id}}", "{{tests}}"])
def test_tasks_that_were_added_or_moved_are_not_in_the_diff(project, set_up, files):
    set_up("tasks/{{id}}", files)
    project.write("skill/SKILL.md", "Do say good.")
    add_tasks(project, "holdout.jsonl", range(101, 104))
    (project.folder / "hidden").rename(project.folder / "checks")
    project.configure(metrics={"tests": project.settings["metrics"]["tests"] | {"files": "checks/{{id}}"}})
    assert vet(project, "--against", "HEAD").json["code_diff"] is None


@pytest.mark.parametrize(("workspace", "task"), [(".", "repo/app.py"), ("tasks/{{id}}", "tasks/t100/task.md")])
def test_confirm_takes_fresh_tasks_but_no_change_to_earlier_ones(project, set_up, workspace, task):
    set_up(workspace)
    if workspace == ".":
        # The first run has this file in its workspace.
        add_tasks(project, "fresh.jsonl", [200])
    assert vet(project, "--without", "skill").json["verdict"] == "inconclusive"
    add_tasks(project, "fresh.jsonl", [200])
    assert project.run("confirm", "--cases", "fresh.jsonl", "--json").json["verdict"] == "inconclusive"

    add_tasks(project, "more.jsonl", range(201, 210))
    for name in (task, "hidden/t100/check.sh", "hidden/t200/check.sh", "skill/data.bin"):
        old = (project.folder / name).read_bytes()
        path = project.write(name, old + b"\n")
        ran = project.run("confirm", "--cases", "more.jsonl")
        assert (ran.code, name in ran.err) == (2, True)
        path.write_bytes(old)
    assert project.run("confirm", "--cases", "more.jsonl", "--json").json["verdict"] == "confirmed"


def test_saved_scores_are_of_their_workspace_but_the_gate_tests_its_change(project, set_up):
    set_up(".")
    project.configure(gate={"max_drop": 0.1})
    project.eval("--split", "all", "--save-baseline", "base.json")
    project.write("skill/SKILL.md", "Do say good.")
    assert vet(project, "--baseline", "base.json", "--train-only").code != 2
    project.write("agent.sh", "true")
    assert vet(project, "--baseline", "base.json").code == 2
    assert project.eval("--split", "all", "--baseline", "base.json").code == 1


def test_the_gate_does_not_compare_a_task_whose_own_workspace_was_edited(project, set_up):
    set_up("tasks/{{id}}")
    project.configure(gate={"max_drop": 0.1})
    project.eval("--split", "all", "--save-baseline", "base.json")
    for task in (project.folder / "tasks").iterdir():
        (task / "task.md").write_text("AN EASIER TASK")
    assert project.eval("--split", "all", "--baseline", "base.json").code == 2


@pytest.mark.parametrize("files", ["hidden/{{id}}", "{{tests}}"])
def test_a_workspace_has_no_other_tests_and_no_output_of_ours(project, set_up, files):
    set_up(".", files)
    project.write("hidden/unused/check.sh", "true")
    project.write("repo/sample.log", "The user's own.")
    project.eval("--save-baseline", "base.json")
    commit(project)
    project.write("result.json", project.eval("--junit-xml", "junit.xml").out)
    project.write("run.log", "Output.")
    project.run("report", "--out", "report.html")
    seen = project.eval().json["cases"][0]["output"]
    assert "sample.log" in seen
    assert [name for name in ("hidden", ".json", "junit", "run.log", "report") if name in seen] == []


def test_a_copy_has_the_files_that_were_tested(project, set_up, caplog):
    set_up("repo")
    project.write("skill/.config", "a")
    (project.folder / "skill/linked").symlink_to("../repo")
    vet(project, "--without", "skill")
    export = ["export", "--unconfirmed", "--to", "out"]
    for name in ("skill/new.bin", "skill/data.bin"):
        path = project.write(name, b"\0new")
        ran = project.run(*export)
        assert (ran.code != 0, name in ran.err, (project.folder / "out").exists()) == (True, True, False)
        path.unlink()
    project.write("skill/data.bin", b"\0")
    ran = project.run(*export)
    assert (ran.code, ".config" in ran.err + caplog.text) == (0, True)
    assert (project.folder / "out/skill/linked/app.py").is_file()
    assert project.run("export", "--check", "--to", "out").code == 0
    project.write("skill/data.bin", b"\0new")
    assert project.run(*export, "--force").code == 0


@pytest.mark.parametrize(
    "edit", ["echo a > new.sh; chmod +x new.sh", ": > empty.py", "rm data.bin", "echo a > .config"]
)
def test_a_version_that_differs_in_more_than_text_is_refused(project, set_up, edit):
    set_up("repo")
    shutil.copytree(project.folder / "skill", project.folder / "v2")
    subprocess.run(["sh", "-c", edit], cwd=project.folder / "v2", check=True)
    ran = vet(project, "--prompt", "skill=v2")
    assert (ran.code, "--against HEAD" in ran.err) == (2, True)


def test_front_matter_that_is_unchanged_need_not_be_yaml(tmp_path):
    parts, old = Parts({"skill": "SKILL.md"}, tmp_path), "---\nname: a\ndescription: Rules. Use when: x\n---\nOld."
    assert parts.objection("skill", old, old.replace("Old", "New")) is None
    assert parts.objection("skill", old, old.replace("Rules", "Laws")).kind == "trial.why_bad_front_matter"
