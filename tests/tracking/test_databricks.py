"""With a fake in place of MLflow, so that nothing here can reach a workspace."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import promptvet
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.launcher import prompt_name
from support import right_when, tickets

NAMES = {"experiment": "/Shared/router", "prompt": "main.default.router"}


def search(project, **names):
    project.write("train.jsonl", tickets(range(12)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.variants("MAGIC")
    project.server.script = right_when(lambda request: "MAGIC" in request.prompt)
    project.configure(tracking={"uri": "databricks", **names})
    return project.optimize()


def mirror_the_latest_run():
    with open_journal() as journal:
        mirror = importlib.import_module("promptvet.runs.tracking.mirror")
        mirror.RunMirror(journal, journal.run(journal.run_ids()[0])).sync()


def test_the_experiment_and_the_prompt_each_get_their_own_name(project, mlflow):
    search(project, **NAMES)
    promptvet.export(to="out")
    mirror_the_latest_run()

    assert mlflow.MlflowClient().create_experiment.call_args.args[:2] == ("/Shared/router", None)
    name, text, _, tags = mlflow.genai.register_prompt.call_args.args
    assert (name, text, list(tags)) == ("main.default.router", "MAGIC", ["promptvet_run", "promptvet_verdict"])


def test_a_prompt_that_is_the_catalogs_latest_version_is_only_linked(project, mlflow):
    client = mlflow.MlflowClient()
    client.get_prompt.return_value = "found"
    client.search_prompt_versions.return_value = [SimpleNamespace(version=each) for each in ("9", "10")]
    client.get_prompt_version = lambda name, number: SimpleNamespace(template="MAGIC" if number == 10 else "old")
    search(project, **NAMES)
    promptvet.export(to="out")
    mirror_the_latest_run()

    assert (mlflow.genai.register_prompt.call_count, client.link_prompt_version_to_run.call_count) == (0, 1)


def test_a_winner_that_is_exported_while_its_traces_are_written_is_still_registered(project, mlflow):
    search(project, **NAMES)
    exports = [lambda: promptvet.export(to="out")]
    mlflow.TracingClient()._upload_trace_data.side_effect = lambda *_: exports and exports.pop()()
    for _ in range(3):
        mirror_the_latest_run()
    assert mlflow.genai.register_prompt.call_count == 1


@pytest.mark.parametrize("command", ["validate", "eval", "optimize"])
def test_a_missing_path_is_refused_before_any_call(project, monkeypatch, command):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://team")
    project.refuses("tracking.experiment", "/Shared/", command=command)


@pytest.mark.parametrize("name", ["router", "default.router", "a.b.c.d", "main.default.客服"])
def test_a_prompts_name_must_have_three_parts(project, name):
    project.configure(tracking={"uri": "databricks", **NAMES, "prompt": name})
    project.refuses("tracking.prompt", "catalog.schema.name")


def test_a_name_that_is_a_path_still_serves(project):
    project.configure(name="/Shared/router", tracking={"uri": "databricks"})
    assert project.eval().code == 0


def test_the_prompts_name_can_be_added_after_the_run(project, mlflow):
    assert "tracking.prompt" in search(project, experiment="/Shared/router").err
    (warning,) = [warning for warning in promptvet.show().warnings if warning.kind == "warning.cannot_register"]
    assert warning.arguments["problem"].kind == "warning.databricks_name"
    ran = project.run("export", "--to", "out")
    assert (ran.code, Path("out/prompt.md").exists()) == (0, True)
    assert "tracking.prompt" in ran.err

    project.configure(tracking={"uri": "databricks", **NAMES})
    promptvet.export(to="out")
    mirror_the_latest_run()
    assert mlflow.genai.register_prompt.call_args.args[0] == "main.default.router"


def test_each_part_of_a_prompt_keeps_to_three_parts():
    names = [prompt_name("databricks", "a.b.c", part) for part in ("main", "planner", "x.y", "规划", "执行")]
    assert names[:2] == ["a.b.c", "a.b.c_planner"]
    assert len(set(names)) == 5
    assert all(each.count(".") == 2 and each.isascii() for each in names)


def test_ui_links_to_the_workspace(project, mlflow, monkeypatch):
    search(project, **NAMES)
    mirror_the_latest_run()
    monkeypatch.setenv("DATABRICKS_HOST", "https://team.example/")
    with promptvet.ui() as link:
        assert link == "https://team.example/ml/experiments/7"


def test_a_part_that_is_left_out_is_not_registered(project, mlflow):
    search(project, **NAMES)
    promptvet.export(to="out")
    with open_journal() as journal:
        run = journal.run(journal.run_ids()[0])
        run.result.winner.prompts.update({"skill/gone.md": "", "skill/SKILL.md": "Route it."})
        importlib.import_module("promptvet.runs.tracking.mirror").RunMirror(journal, run).sync()
    assert [call.args[1] for call in mlflow.genai.register_prompt.call_args_list] == ["MAGIC", "Route it."]
