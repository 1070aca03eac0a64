"""What the mirror's process reads of earlier runs, and what it hands to MLflow. A fake stands in for MLflow."""

import importlib
import subprocess
import sys

import pytest

from promptvet.config.files import state_folder
from promptvet.runs.journal.records import local_uri
from promptvet.runs.journal.store import Journal, open_journal
from support import Raw, right_when, tickets


@pytest.fixture
def mirror_latest(project, mlflow, monkeypatch):
    """Does what the process of the latest run would, and returns the ids of the runs that it read whole."""
    project.write("train.jsonl", tickets(range(6)))
    project.write("holdout.jsonl", tickets(range(100, 108)))
    project.variants("MAGIC")
    project.server.script = right_when(lambda request: "MAGIC" in request.prompt)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_uri(state_folder()))
    mirror = importlib.import_module("promptvet.runs.tracking.mirror")
    read_run = Journal.run
    read = []

    def counted(journal, run_id, *arguments):
        read.append(run_id)
        return read_run(journal, run_id, *arguments)

    def mirror_latest():
        with open_journal() as journal:
            latest = journal.run_ids()[0]
        read.clear()
        assert mirror.main(state_folder(), [latest]) == 0
        return list(read)

    monkeypatch.setattr(Journal, "run", counted)
    return mirror_latest


def test_a_finished_run_is_read_only_once(project, mirror_latest):
    for _ in range(3):
        run = project.eval().json["run"]
        assert mirror_latest() == [run]


def test_a_run_of_another_store_is_not_read(project, mirror_latest):
    project.configure(tracking={"uri": "sqlite:///other.db"})
    project.eval()
    project.configure(tracking={})
    run = project.eval().json["run"]
    assert mirror_latest() == [run]


def test_a_stopped_run_is_read_again_only_once_it_has_moved_on(project, server, mirror_latest):
    script = server.script
    server.script = lambda request: Raw(401) if request.number >= 100 else script(request)
    assert project.optimize().code == 3
    (stopped,) = mirror_latest()
    later = project.eval().json["run"]
    assert mirror_latest() == [later]

    server.script = script
    assert project.optimize("--resume").code == 0
    assert mirror_latest() == [later, stopped]
    assert mirror_latest() == [later]


def test_mlflow_is_given_plain_strings_and_no_notices(project, mlflow, mirror_latest):
    project.optimize()
    project.run("export", "--to", "out")
    mirror_latest()
    tags = [call.args[1] for call in mlflow.RunTag.call_args_list]
    reasons = [call.kwargs["rationale"] for call in mlflow.Feedback.call_args_list if "rationale" in call.kwargs]
    message = mlflow.genai.register_prompt.call_args.args[2]
    assert 'expected "billing", got "unsure"' in reasons
    assert {type(text) for text in [*tags, *reasons, message]} == {str}


def test_no_command_imports_mlflow_itself():
    program = "import sys, promptvet.api; sys.exit('mlflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
