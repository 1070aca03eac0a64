import json
import os
import socket
from pathlib import Path

import pytest
import urllib3

import promptvet
from promptvet.journal.store import open_journal
from promptvet.tracking.launcher import QUIET_MLFLOW, local_uri
from promptvet.tracking.viewer import serve
from support import right_when, tickets

pytestmark = pytest.mark.mlflow


def client_for(result):
    os.environ.update(QUIET_MLFLOW)
    import mlflow

    return mlflow.MlflowClient(result["mlflow"]["uri"])


def test_every_trial_is_a_nested_run_with_the_terminals_figures(project, server):
    project.write("train.jsonl", tickets(range(24)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    project.configure(metrics={"正确@1": {"type": "equals"}})
    project.variants("MAGIC", "HALF", "Nothing.")
    server.script = right_when(lambda r: "MAGIC" in r.prompt or ("HALF" in r.prompt and r.number % 2))
    ran = project.optimize()
    result, client = ran.json, client_for(ran.json)
    experiment, parent = result["mlflow"]["experiment_id"], client.get_run(result["mlflow"]["run_id"])

    assert (parent.info.status, parent.data.tags["promptvet.verdict"]) == ("FINISHED", "confirmed")
    assert parent.data.metrics["gain.low"] == result["gain"]["low"]
    assert parent.data.metrics["winner.holdout.score"] == result["winner"]["holdout"]["score"]
    assert "+MAGIC" in Path(client.download_artifacts(parent.info.run_id, "diff.txt", ".")).read_text()

    nested = f"tags.mlflow.parentRunId = '{parent.info.run_id}'"
    trials = client.search_runs([experiment], nested, order_by=["start_time ASC"])
    assert (len(trials), trials[0].data.params["proposer"]) == (result["trials"], "baseline") == (4, "baseline")
    for trial in trials:
        params, metrics, tags = trial.data.params, trial.data.metrics, trial.data.tags
        row = f"{params['trial']} {params['proposer']} {metrics['score']:.3f} {metrics['cases']:.0f}"
        assert f"{row} {tags['promptvet.change']}" in " ".join(ran.err.split())
        assert f"{metrics['score']:.3f} on {metrics['cases']:.0f}" in trial.info.run_name
        assert [value for name, value in metrics.items() if name.startswith("metric.正确")] == [metrics["score"]]
        assert {each.path for each in client.list_artifacts(trial.info.run_id)} == {"prompt", "cases.json"}

    traces = client.search_traces(locations=[experiment], run_id=parent.info.run_id, include_spans=False)
    scores = [(t.info.tags["side"], a.value) for t in traces for a in t.info.assessments if a.name == "score"]
    assert sorted(scores) == [("baseline", 0)] * 36 + [("winner", 1)] * 36
    assert not Path("mlruns").exists()

    assert project.run("export", "--to", "out").code == 0
    (version,) = client.search_prompt_versions("experiment")
    linked = json.loads(client.get_run(parent.info.run_id).data.tags["mlflow.linkedPrompts"])
    assert (version.template, linked) == ("MAGIC", [{"name": "experiment", "version": "1"}])

    with promptvet.ui() as link:
        address, _, page = link.partition("/#")
        served = urllib3.request("GET", f"{address}/api/2.0/mlflow/runs/get", fields={"run_id": parent.info.run_id})
    assert (address.startswith("http://127.0.0.1:"), page.partition("?")[0]) == (
        True,
        f"/experiments/{experiment}/runs",
    )
    assert served.json()["run"]["info"]["status"] == "FINISHED"


def test_an_eval_is_one_run(project):
    project.write("train.jsonl", tickets(range(3)))
    result = project.eval().json
    (run,) = client_for(result).search_runs([result["mlflow"]["experiment_id"]])
    assert (run.data.metrics["cases"], run.data.params["model"]) == (3, "main")


def test_a_dead_server_costs_one_warning_and_the_next_run_sends_what_is_owed(project):
    project.write("train.jsonl", tickets(range(3)))
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        port = unlistening.getsockname()[1]
        project.configure(tracking={"uri": f"http://127.0.0.1:{port}"})
        ran = project.eval()
    assert (ran.code, ran.err.count("Warning: MLflow"), ran.json["mlflow"]["run_id"]) == (0, 1, None)
    with serve(local_uri(project.folder), project.folder, port):
        later = project.eval().json
        runs = client_for(later).search_runs([later["mlflow"]["experiment_id"]])
    assert sorted(each.data.tags["promptvet.run"] for each in runs) == sorted([ran.json["run"], later["run"]])


def test_a_mirror_that_was_stopped_as_it_made_a_run_makes_no_second_one(project):
    project.write("train.jsonl", tickets(range(1)))
    first = project.eval().json
    with open_journal() as journal:
        journal.save_mirrored(first["run"], "run", "")
        journal.forget_mirrored(first["run"], "complete")
    project.eval()
    assert len(client_for(first).search_runs([first["mlflow"]["experiment_id"]])) == 2
    assert promptvet.show(first["run"]).mlflow.run_id == first["mlflow"]["run_id"]
