import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import promptvet
from promptvet.runs.journal.records import FolderMove
from support import Raw, right_when, tickets

AGENT = """
import json, sys, urllib.request

def respond(request):
    return json.load(urllib.request.urlopen("URL", json.dumps(request).encode()))

if __name__ == "__main__":
    print(json.dumps(respond(json.load(sys.stdin))))
"""


@pytest.fixture
def move(project, monkeypatch, tmp_path_factory):
    """Moves the project's folder, or with `how` copies it, and goes there. Returns where it was."""

    def move(how=shutil.move):
        old, project.folder = project.folder, tmp_path_factory.mktemp("else") / "where" / "新项目"
        monkeypatch.chdir(old.parent)
        how(old, project.folder)
        monkeypatch.chdir(project.folder)
        project.server.requests.clear()
        return old

    return move


def as_an_early_journal():
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        journal.execute("DROP TABLE places")


@pytest.fixture(params=["inside", "left behind", "early", "early, tracked elsewhere"])
def ready_to_move(project, request, monkeypatch, tmp_path_factory):
    """Sets up each kind of journal. Gives what to call just before the move."""
    if request.param == "left behind":
        monkeypatch.setenv("PROMPTVET_HOME", str(tmp_path_factory.mktemp("home")))
    if request.param == "early, tracked elsewhere":
        project.configure(tracking={"uri": "nowhere://"})
    return as_an_early_journal if "early" in request.param else lambda: None


def use_own_agent(project, kind, **more):
    project.write("agent.py", AGENT.replace("URL", project.server.url))
    ways = {"url": project.server.url, "python": "agent.py:respond", "command": [sys.executable, "-S", "agent.py"]}
    project.configure(agent={kind: ways[kind], **more}, run={"concurrency": 1})
    project.write("train.jsonl", tickets(range(3)))
    project.write("holdout.jsonl", tickets(range(100, 103)))
    project.variants("MAGIC")
    project.server.script = lambda r: Raw(body={"output": r.label if "MAGIC" in str(r["prompts"]) else "unsure"})


class Stopping(promptvet.Watcher):
    def trial(self, trial):
        if trial.number:
            raise KeyboardInterrupt


def resumes_for_nothing(project, move, before_move=lambda: None):
    with pytest.raises(KeyboardInterrupt):
        promptvet.optimize("experiment.yaml", watcher=Stopping())
    (stopped,) = promptvet.list_runs().runs
    before_move()
    move()
    assert project.optimize("--resume").json["run"] == stopped.run
    assert {request.number for request in project.server.requests} == {100, 101, 102}


@pytest.mark.parametrize("kind", ["url", "python", "command"])
def test_a_resume_after_a_move_pays_for_no_call_again(project, move, kind):
    use_own_agent(project, kind)
    resumes_for_nothing(project, move)


def test_a_resume_finds_its_run_wherever_the_journal_is(project, move, ready_to_move):
    use_own_agent(project, "python")
    resumes_for_nothing(project, move, ready_to_move)


def test_a_versioned_agents_replies_outlast_two_moves(project, move, ready_to_move):
    use_own_agent(project, "python", version="1")
    project.eval()
    ready_to_move()
    for _ in range(2):
        move()
        assert project.eval().json["fresh_replies"] == 0


def test_two_agents_of_one_name_in_two_folders_share_no_reply(project):
    use_own_agent(project, "python", version="1")
    project.eval()
    shutil.copytree(".", "other", ignore=shutil.ignore_patterns(".promptvet"))
    assert promptvet.evaluate("other/experiment.yaml").fresh_replies == 3


@pytest.fixture
def search(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt and request.number != 201)
    project.variants("MAGIC")
    project.configure(export={"to": "out"})
    project.write("fresh.jsonl", tickets(range(200, 210)))
    return project


def test_every_command_works_on_a_run_from_before_the_move(search, move, ready_to_move):
    run = search.optimize().json["run"]
    confirmed = promptvet.confirm(cases="fresh.jsonl").run
    ready_to_move()
    old = move()
    assert promptvet.export(run).to == str(search.folder / "out")
    assert promptvet.show(run).verdict == promptvet.confirm(run, cases="fresh.jsonl").verdict == "confirmed"
    assert "Confirmed" in promptvet.report(run, out="report.md").read_text("utf-8")
    assert promptvet.add_cases("experiment.yaml", from_run=confirmed).added == ["t201"]
    assert not old.exists()


@pytest.mark.parametrize("before_copy", [as_an_early_journal, lambda: None], ids=["early", "current"])
def test_a_copy_of_a_project_writes_nothing_to_the_original(search, move, before_copy):
    search.optimize()
    before_copy()
    old = move(shutil.copytree)
    promptvet.export()
    assert (Path("out/prompt.md").read_text(), (old / "out").exists()) == ("MAGIC", False)
    assert promptvet.show().mlflow.uri == f"sqlite:///{search.folder}/.promptvet/mlflow.db"


def test_a_regression_across_a_move_is_marked(project, server, move, ready_to_move):
    server.script = lambda request: request.label
    project.eval()
    ready_to_move()
    move()
    server.script = lambda request: "unsure"
    project.eval("--no-cache")
    assert "score" in promptvet.list_runs().runs[-1].regressed


def test_a_renamed_experiment_keeps_its_runs_but_a_different_one_gets_none(search):
    run = search.optimize().json["run"]
    Path("experiment.yaml").rename("renamed.yaml")
    search.write("other.yaml", search.settings | {"metrics": {"correct": {"type": "contains"}}})
    assert promptvet.optimize("other.yaml", resume=True).run != run
    assert promptvet.optimize("renamed.yaml", resume=True).run == run


def test_a_journal_that_moves_alone_still_points_to_its_project(search, monkeypatch, tmp_path_factory):
    search.optimize()
    monkeypatch.setenv("PROMPTVET_HOME", str(shutil.move(".promptvet", tmp_path_factory.mktemp("home"))))
    assert promptvet.export().to == str(search.folder / "out")


def test_a_path_outside_the_folder_follows_only_if_it_came_along(tmp_path):
    move = FolderMove(tmp_path / "a" / "project", tmp_path / "b" / "project")
    (tmp_path / "b" / "agent").mkdir(parents=True)
    assert move.of(str(tmp_path / "a" / "agent")) == str(tmp_path / "b" / "agent")
    assert move.of(str(tmp_path / "a" / "stayed")) == str(tmp_path / "a" / "stayed")


@pytest.mark.mlflow
def test_mlflow_keeps_its_artifacts_in_the_moved_folder(project, move):
    project.write("train.jsonl", tickets(range(3)))
    project.eval()
    old = move()
    project.eval()
    with closing(sqlite3.connect(".promptvet/mlflow.db")) as store:
        stale = [line for line in store.iterdump() if f"{old}/.promptvet/mlflow-artifacts" in line]
    assert (stale, old.exists()) == ([], False)
    assert len(list(Path(".promptvet/mlflow-artifacts").glob("*/artifacts/cases.json"))) == 2
