import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import promptvet
from golden.steady import serve_at_fixed_address
from promptvet.runs.journal.moves import FolderMove
from stored.restoring import model, request_hash, restore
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


@pytest.fixture(params=["inside", "left behind"])
def any_home(request, monkeypatch, tmp_path_factory):
    if request.param == "left behind":
        monkeypatch.setenv("PROMPTVET_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def early(project, monkeypatch):
    """Restores a project of the first release, whose journal does not say where it is. `fields` go into every run."""

    def early(name, **fields):
        restore(f"release-1-{name}", project.folder)
        with closing(sqlite3.connect(".promptvet/journal.db")) as journal, journal:
            for field, value in fields.items():
                journal.execute("UPDATE runs SET record = json_set(record, ?, ?)", [f"$.{field}", value])
        serve_at_fixed_address(project.server, monkeypatch)
        project.server.script = model

    return early


# An early journal's only sign of where it was is the path of an MLflow store beside it.
any_tracking = pytest.mark.parametrize("tracking", [{}, {"tracking_uri": "nowhere://"}], ids=["beside", "elsewhere"])


def exported_run():
    return json.loads(Path("exported/promptvet.json").read_bytes())["run"]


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


def resumes_for_nothing(project, move):
    with pytest.raises(KeyboardInterrupt):
        promptvet.optimize("experiment.yaml", watcher=Stopping())
    (stopped,) = promptvet.list_runs().runs
    move()
    assert project.optimize("--resume").json["run"] == stopped.run
    assert {request.number for request in project.server.requests} == {100, 101, 102}


@pytest.mark.parametrize(
    "kind", ["url", pytest.param("python", marks=pytest.mark.slow), pytest.param("command", marks=pytest.mark.slow)]
)
def test_a_resume_after_a_move_pays_for_no_call_again(project, move, kind):
    use_own_agent(project, kind)
    resumes_for_nothing(project, move)


@pytest.mark.slow
def test_a_resume_finds_its_run_wherever_the_journal_is(project, move, any_home):
    use_own_agent(project, "python")
    resumes_for_nothing(project, move)


@pytest.mark.slow
def test_a_versioned_agents_replies_outlast_two_moves(project, move, any_home):
    use_own_agent(project, "python", version="1")
    project.eval()
    for _ in range(2):
        move()
        assert project.eval().json["fresh_replies"] == 0


@pytest.mark.slow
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


def test_every_command_works_on_a_run_from_before_the_move(search, move, any_home):
    run = search.optimize().json["run"]
    confirmed = promptvet.confirm(cases="fresh.jsonl").run
    old = move()
    assert promptvet.export(run).to == str(search.folder / "out")
    assert promptvet.show(run).verdict == promptvet.confirm(run, cases="fresh.jsonl").verdict == "confirmed"
    assert "Confirmed" in promptvet.report(run, out="report.md").read_text("utf-8")
    assert promptvet.add_cases("experiment.yaml", from_run=confirmed).added == ["t201"]
    assert not old.exists()


def test_a_copy_of_a_project_writes_nothing_to_the_original(search, move):
    search.optimize()
    old = move(shutil.copytree)
    promptvet.export()
    assert (Path("out/prompt.md").read_text(), (old / "out").exists()) == ("MAGIC", False)
    assert promptvet.show().mlflow.uri == f"sqlite:///{search.folder}/.promptvet/mlflow.db"


def test_a_regression_across_a_move_is_marked(project, server, move, any_home):
    server.script = lambda request: request.label
    project.eval()
    move()
    server.script = lambda request: "unsure"
    project.eval("--no-cache")
    assert "score" in promptvet.list_runs().runs[-1].regressed


@any_tracking
def test_an_early_run_resumes_after_a_move_and_pays_for_no_call_again(project, server, move, early, tracking):
    early("unfinished-optimize", **tracking)
    move()
    result = promptvet.optimize("experiment.yaml", resume=True)
    assert ([version.run for version in promptvet.list_runs().runs], result.verdict) == ([result.run], "confirmed")
    assert server.requests
    assert not set(map(request_hash, server.requests)) & set(Path("answered.txt").read_text().split())


@any_tracking
@pytest.mark.slow
def test_a_versioned_agents_early_replies_outlast_two_moves(project, move, early, tracking):
    early("moved", **tracking)
    for _ in range(2):
        move()
        assert project.eval().json["fresh_replies"] == 0


@any_tracking
def test_every_command_works_on_an_early_run_after_a_move(project, move, early, tracking):
    early("routing", export_to=str(project.folder / "out"), **tracking)
    old, run = move(), exported_run()
    vetoed = promptvet.show().run
    assert promptvet.export(run).to == str(project.folder / "out")
    project.write("more.jsonl", tickets(range(300, 304), tier=lambda n: "basic"))
    assert promptvet.show(run).verdict == promptvet.confirm(run, cases="more.jsonl").verdict == "confirmed"
    assert "Confirmed" in promptvet.report(run, out="report.md").read_text("utf-8")
    assert promptvet.add_cases("experiment.yaml", from_run=vetoed).moved == ["t103"]
    assert not old.exists()


def test_a_copy_of_an_early_project_writes_nothing_to_the_original(project, move, early):
    early("routing", export_to=str(project.folder / "out"))
    old = move(shutil.copytree)
    promptvet.export(exported_run())
    assert (Path("out/prompt.md").exists(), (old / "out").exists()) == (True, False)
    assert promptvet.show().mlflow.uri == f"sqlite:///{project.folder}/.promptvet/mlflow.db"


@any_tracking
def test_a_regression_from_an_early_run_across_a_move_is_marked(project, server, move, early, tracking):
    early("routing", **tracking)
    move()
    server.script = lambda request: "We guarantee nothing."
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
