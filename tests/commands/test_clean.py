import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import pytest
from filelock import FileLock

import promptvet
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.launcher import COMPLETE, is_owed, mirror_lock
from support import Raw, right_when, tickets


@pytest.fixture
def searched(project, server):
    project.write("train.jsonl", tickets(range(12)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    return project.optimize().json


def reply_keys():
    with closing(sqlite3.connect(".promptvet/journal.db")) as db:
        return [key for (key,) in db.execute("SELECT key FROM replies")]


def mark_as_sent():
    with open_journal() as journal:
        for run in journal.run_ids():
            journal.save_mirrored(run, "experiment", "1")
            journal.save_mirrored(run, COMPLETE, "id")


def mark(run, state):
    with open_journal() as journal:
        journal.save_header(journal.header(run).model_copy(update={"state": state}))


def test_cleaning_gives_room_back_and_keeps_the_verdict_and_its_pairs(project, server, searched):
    # Replies that neither repeat nor compress, or the journal would have little to give back.
    server.script = lambda request: Random(request.number).randbytes(20_000).hex()
    project.eval("--no-cache")
    mark_as_sent()
    before = promptvet.show(searched["run"])

    result = project.run("clean", "--older-than", "0", "--json").json

    assert (result["replies"], result["evals"]) == (36, 1)
    assert result["bytes_after"] < result["bytes_before"] / 2
    assert [key.split()[0] for key in reply_keys()] == ["pair"] * 24
    assert promptvet.show() == before
    assert promptvet.report(out="report.html").exists()


def test_looks_are_still_counted_with_no_lock_file(project, searched):
    promptvet.clean(older_than=0, mlflow=True)
    Path("experiment.lock").unlink()
    project.variants("MAGIC again")
    assert project.optimize().json["gain"]["alpha"] == searched["gain"]["alpha"] / 2


def test_a_rerun_after_cleaning_is_no_fresh_draw_on_the_held_out_cases(project, server, searched):
    promptvet.clean(older_than=0)
    server.requests.clear()
    project.optimize()
    # Only the one call that shows that the model still answers.
    assert sum(request.number >= 100 for request in server.requests) == 1


@pytest.mark.parametrize("options", [{}, {"older_than": 0, "dry_run": True, "mlflow": True}])
def test_recent_runs_and_a_dry_run_lose_nothing(project, searched, options):
    keys, store = reply_keys(), project.write(".promptvet/mlflow.db", "runs")
    promptvet.clean(**options)
    assert (reply_keys(), store.exists()) == (keys, True)


def test_an_unfinished_search_keeps_the_replies_that_it_found_in_the_cache(project, server):
    project.variants("MAGIC")
    project.eval()
    server.script = lambda request: Raw(status=401)
    assert project.optimize().code == 3
    keys = reply_keys()

    assert promptvet.clean(older_than=0).replies == 0
    assert reply_keys() == keys


def test_an_eval_stays_if_mlflow_is_owed_it_or_it_saw_held_out_cases(project):
    project.eval("--split", "all")
    mark_as_sent()
    project.eval()
    assert promptvet.clean(older_than=0).evals == 0


def test_nothing_is_removed_while_a_run_is_going_and_a_killed_one_does_not_count(project, searched):
    run = project.eval().json["run"]
    mark(run, "running")
    keys = reply_keys()
    with FileLock(Path(".promptvet/running", run)):
        ran = project.run("clean", "--older-than", "0")
    assert (ran.code, reply_keys()) == (2, keys)
    assert f"Run {run} is still going" in ran.err
    assert project.run("clean", "--older-than", "0").code == 0


def test_mlflows_store_goes_only_when_asked_and_recent_runs_are_owed_to_the_next(project, searched):
    mark_as_sent()
    store, artifact, own = (project.write(f".promptvet/mlflow{end}", "x") for end in (".db", "-artifacts/a", "-notes"))
    promptvet.clean(older_than=0)
    assert store.exists()

    promptvet.clean(mlflow=True)
    assert (store.exists(), artifact.exists(), own.exists()) == (False, False, True)
    with open_journal() as journal:
        assert journal.mirrored(searched["run"]) == {}
        promptvet.clean(older_than=0, mlflow=True)
        assert not is_owed(journal.mirrored(searched["run"]))


def test_mlflows_store_stays_while_it_is_being_written(project, searched):
    store = project.write(".promptvet/mlflow.db", "runs")
    with mirror_lock(store.parent, searched["run"]), pytest.raises(promptvet.InputError, match="still being written"):
        promptvet.clean(mlflow=True)
    assert store.exists()
