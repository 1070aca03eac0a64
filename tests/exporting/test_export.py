import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, right_when, tickets


def optimized(project, right=lambda number: True, before=lambda number: False):
    project.server.script = right_when(lambda r: (right if "MAGIC" in r.prompt else before)(r.number))
    project.variants("MAGIC 路由\n")
    return project.optimize().json


def export(project, *flags):
    return project.run("export", "--to", "out", *flags)


def manifest(project):
    return json.loads((project.folder / "out/promptvet.json").read_text())


@pytest.mark.slow
def test_the_documented_loader_builds_exactly_the_requests_that_were_scored(project, server):
    project.write("router.yaml", [{"role": "system", "content": "Route: no\n 退货 "}])
    project.configure(prompt="router.yaml", search={"examples": 3}, params={"temperature": 0, "max_tokens": 9})
    server.script = right_when(lambda request: len(request["messages"]) > 2)
    assert project.optimize().code == export(project).code == 0

    loader = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)[1]
    assert (len(loader.splitlines()) <= 10, "import promptvet" in loader) == (True, False)
    inputs = [row["input"] for row in tickets(range(100, 140))]
    script = f"{loader}\nprint(json.dumps([build_request(Path('out'), text) for text in {inputs}]))"
    built = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    scored = [each for each in server.requests if each.number >= 100 and len(each["messages"]) > 2]
    assert sorted(map(json.dumps, built)) == sorted(map(json.dumps, scored))


def test_the_winner_takes_the_baselines_file_name(project):
    result = optimized(project)
    assert export(project).code == 0
    written = (project.folder / "out/prompt.md").read_bytes()
    assert written == "MAGIC 路由\n".encode()
    assert manifest(project)["files"] == {"prompt.md": hashlib.sha256(written).hexdigest()}
    assert [manifest(project)[key] for key in ("run", "gain", "model")] == [result["run"], result["gain"], "main"]


@pytest.mark.parametrize(
    ("right", "before", "with_flag"),
    [
        (lambda n: n < 100, lambda n: False, 0),
        (lambda n: n % 100 < 2, lambda n: False, 0),
        (lambda n: n < 100, lambda n: n >= 100, 1),
        (lambda n: False, lambda n: False, 1),
    ],
    ids=["overfit", "inconclusive", "regressed", "unchanged"],
)
@pytest.mark.slow
def test_only_a_confirmed_run_exports_unasked(project, right, before, with_flag):
    optimized(project, right, before)
    assert (export(project).code, (project.folder / "out").exists()) == (1, False)
    assert export(project, "--unconfirmed").code == with_flag


@pytest.mark.parametrize(("before", "code"), [(True, 0), (False, 1)])
def test_a_veto_is_set_aside_only_if_the_baseline_breaks_it_as_often(project, server, before, code):
    veto = {"type": "not-contains", "value": "!", "veto": True}
    project.configure(metrics={"correct": {"type": "contains"}, "calm": veto})
    project.variants("MAGIC")

    def script(request):
        magic = "MAGIC" in request.prompt
        return (request.label if magic else "unsure") + "!" * (request.number == 100 and (magic or before))

    server.script = script
    assert project.optimize().json["verdict"] == "vetoed"
    assert export(project, "--unconfirmed").code == 1
    assert export(project, "--accept-veto", "clam").code == 2
    assert export(project, "--accept-veto", "calm").code == code
    if not code:
        assert (manifest(project)["accepted_vetoes"], manifest(project)["verdict"]) == (["calm"], "confirmed")


def test_someones_edit_is_found_and_kept(project):
    optimized(project)
    project.write("out/prompt.md", "Route the ticket.")
    assert export(project).code == export(project, "--check").code == 0
    edited = project.write("out/prompt.md", "My own words.")
    assert export(project, "--check").code == export(project).code == 1
    assert edited.read_text() == "My own words."
    assert export(project, "--force").code == export(project, "--check").code == 0


def test_the_folder_comes_from_the_experiment_and_an_eval_is_passed_over(project):
    project.configure(export={"to": "agent/prompts"})
    optimized(project)
    project.eval()
    assert project.run("export").code == 0
    assert (project.folder / "agent/prompts/prompt.md").exists()


def test_a_failure_between_two_files_restores_the_first(project, monkeypatch):
    optimized(project)
    old, replace = project.write("out/prompt.md", "Route the ticket."), Path.replace

    def failing(self, target):
        if target.name == "promptvet.json":
            raise OSError(28, "No space left on device")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    assert "No space left" in export(project).err
    assert (list(old.parent.iterdir()), old.read_text()) == ([old], "Route the ticket.")


def git(*arguments):
    return subprocess.check_output(["git", "-C", "agent", *arguments], text=True).strip()


@pytest.fixture
def repository(project, git_identity):
    optimized(project)
    project.write("agent/提示/prompt.md", "Route the ticket.")
    project.write("agent/app.py", "one")
    for command in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git(*command)
    return project


def to_branch(project, name="better", *flags):
    return project.run("export", "--to", "agent/提示", "--git-branch", name, "--json", *flags)


def test_a_branch_gets_one_commit_with_the_evidence_and_nothing_else_moves(repository):
    repository.write("agent/app.py", "staged")
    git("add", "app.py")
    repository.write("agent/app.py", "unstaged")
    repository.write("agent/提示/prompt.md", "My draft.")

    def state():
        files = {
            each: each.read_bytes() for each in Path("agent").rglob("*") if each.is_file() and ".git" not in each.parts
        }
        return files, Path("agent/.git/index").read_bytes(), git("symbolic-ref", "HEAD"), git("rev-parse", "HEAD")

    before, result = state(), to_branch(repository).json
    assert (state(), git("rev-list", "main..better")) == (before, result["commit"])
    assert git("diff", "--name-only", "-z", "main", "better").split("\0")[:-1] == [
        "提示/prompt.md",
        "提示/promptvet.json",
    ]
    message = git("log", "-1", "--format=%B", "better")
    assert all(each in message for each in ("confirmed, +1.000", "correct: 0.000 -> 1.000", result["run"]))
    git("worktree", "add", "-q", "../review", "better")
    assert repository.run("export", "--check", "--to", "review/提示").code == 0


def test_a_branch_is_refused_if_it_exists_is_misnamed_or_would_bury_an_edit(repository):
    assert [to_branch(repository, name).code for name in ("main", "a..b", "-x")] == [1, 2, 2]
    repository.write("agent/提示/prompt.md", "A colleague's edit.")
    git("commit", "-qam", "Edit")
    assert (to_branch(repository).code, git("branch", "--list", "better")) == (1, "")
    assert to_branch(repository, "better", "--force").code == 0


def test_a_branch_needs_a_repository(project):
    optimized(project)
    assert "in no git repository" in export(project, "--git-branch", "x").err


def test_windows_line_ends_pass_the_check_and_another_exports_manifest_is_kept(project):
    optimized(project)
    export(project)
    project.write("out/prompt.md", "MAGIC 路由\r\n")
    assert export(project, "--check").code == 0
    project.configure(prompt=project.write("writer.md", "Write.").name)
    optimized(project)
    assert "describes another export, of prompt.md" in export(project).err
