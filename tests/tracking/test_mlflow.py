import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest
import urllib3

import promptvet
from promptvet.runs.journal.records import local_uri
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.launcher import COMPLETE, TRIALS, delete_store
from promptvet.runs.tracking.viewer import serve
from searching import tagged, with_proposer
from support import Raw, kinds, right_when, tickets

pytestmark = pytest.mark.mlflow


def test_every_trial_is_a_nested_run_with_the_terminals_figures(project, server, reserved_port, client_for):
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
        assert {each.path for each in client.list_artifacts(trial.info.run_id)} >= {
            "prompt",
            "prompt.txt",
            "cases.json",
        }

    winner, *others = client.search_runs([experiment], nested, order_by=["metrics.rank ASC"])
    assert (winner.info.run_name, winner.data.tags["promptvet.role"]) == (
        "001: ★ winner, confirmed, 1.000 on 24",
        "winner",
    )
    assert parent.data.tags["promptvet.winner_trial"] == str(result["winner_trial"]) == "1"
    for trial in (winner, *others):
        own = client.search_traces(locations=[experiment], run_id=trial.info.run_id, include_spans=False)
        role = trial.data.tags["promptvet.role"]
        assert [each.info.tags["side"] for each in own] == [role] * 36 * (role != "dropped")

    traces = client.search_traces(locations=[experiment], run_id=parent.info.run_id, include_spans=False)
    scores = [(t.info.tags["side"], a.value) for t in traces for a in t.info.assessments if a.name == "score"]
    assert sorted(scores) == [("baseline", 0)] * 36 + [("winner", 1)] * 36
    assert not Path("mlruns").exists()

    assert project.run("export", "--to", "out").code == 0
    (version,) = client.search_prompt_versions("experiment")
    linked = json.loads(client.get_run(parent.info.run_id).data.tags["mlflow.linkedPrompts"])
    assert (version.template, linked) == ("MAGIC", [{"name": "experiment", "version": "1"}])
    assert client.get_prompt("experiment").tags["_mlflow_experiment_ids"] == f",{experiment},"

    with promptvet.ui(port=reserved_port) as link:
        address, _, page = link.partition("/#")
        served = urllib3.request("GET", f"{address}/api/2.0/mlflow/runs/get", fields={"run_id": parent.info.run_id})
    assert (address.startswith("http://127.0.0.1:"), page.partition("?")[0]) == (
        True,
        f"/experiments/{experiment}/runs",
    )
    assert served.json()["run"]["info"]["status"] == "FINISHED"


def test_an_eval_is_one_run_whose_traces_begin_with_its_failure(project, server, client_for):
    project.write("train.jsonl", tickets(range(3)))
    server.script = right_when(lambda request: request.number != 1)
    result = project.eval().json
    client, experiments = client_for(result), [result["mlflow"]["experiment_id"]]
    (run,) = client.search_runs(experiments)
    assert (run.data.metrics["cases"], run.data.params["model"]) == (3, "main")
    traces = client.search_traces(locations=experiments, run_id=run.info.run_id, include_spans=False)
    assert [each.info.tags["case"] for each in traces] == ["t001", "t000", "t002"]


def test_a_run_from_before_trials_were_ranked_is_brought_up_to_date_with_no_second_trace(project, server, client_for):
    project.write("train.jsonl", tickets(range(2)))
    project.write("holdout.jsonl", tickets(range(100, 106)))
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = project.optimize().json
    client, experiments = client_for(result), [result["mlflow"]["experiment_id"]]
    (winner,) = client.search_runs(experiments, "tags.promptvet.role = 'winner'")

    def traces(run):
        found = client.search_traces(locations=experiments, run_id=run, include_spans=False)
        return [each.info.trace_id for each in found]

    before = traces(winner.info.run_id)
    client.unlink_traces_from_run(before, winner.info.run_id)
    for each in before:
        client.delete_trace_tag(each, "attempt")
    with open_journal() as journal:
        journal.forget_mirrored(result["run"], TRIALS)
        journal.save_mirrored(result["run"], COMPLETE, result["mlflow"]["run_id"])
    with patch("promptvet.commands.delivery.serve", return_value=nullcontext("")), promptvet.ui() as link:
        assert "rank" in link
    assert (traces(winner.info.run_id), len(traces(result["mlflow"]["run_id"]))) == (before, 16)


def test_a_dead_server_costs_one_warning_and_the_next_run_sends_what_is_owed(
    project, server, reserved_port, client_for
):
    project.write("train.jsonl", tickets(range(2)))
    project.write("holdout.jsonl", tickets(range(100, 103)))
    project.configure(tracking={"uri": f"http://127.0.0.1:{reserved_port}"}, confirm={"alpha": 0.2})
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt and request.number != 101)
    ran = project.optimize()
    assert (ran.json["winner_trial"], ran.err.count("Warning: MLflow"), ran.json["mlflow"]["run_id"]) == (1, 1, None)
    with serve(local_uri(project.folder), project.folder, reserved_port):
        later = project.eval().json
        client, experiments = client_for(later), [later["mlflow"]["experiment_id"]]
        runs = client.search_runs(experiments)
        (winner,) = [each for each in runs if "★ winner" in each.info.run_name]
        traces = client.search_traces(locations=experiments, run_id=winner.info.run_id, include_spans=False)
    assert sorted(each.data.tags["promptvet.run"] for each in runs) == sorted([*[ran.json["run"]] * 3, later["run"]])
    assert (len(traces), traces[0].info.tags["case"]) == (5, "t101")


def test_a_mirror_that_was_stopped_as_it_made_a_run_makes_no_second_one(project, client_for):
    project.write("train.jsonl", tickets(range(1)))
    first = project.eval().json
    with open_journal() as journal:
        journal.save_mirrored(first["run"], "run", "")
        journal.forget_mirrored(first["run"], "complete")
    project.eval()
    assert len(client_for(first).search_runs([first["mlflow"]["experiment_id"]])) == 2
    assert promptvet.show(first["run"]).mlflow.run_id == first["mlflow"]["run_id"]


def test_the_blind_score_and_the_unspent_calls_are_metrics(project, client_for):
    project.write("holdout.jsonl", tickets(range(100, 112)))
    with_proposer(project, tagged("Route it by MAGIC."), right_when(lambda request: "MAGIC" in request.prompt))
    result = project.optimize().json
    metrics = client_for(result).get_run(result["mlflow"]["run_id"]).data.metrics
    assert {name: metrics[f"blind.{name}"] for name in result["blind"]} == result["blind"]
    assert metrics["unspent_calls"] == result["unspent_calls"] > 0


@pytest.mark.parametrize("deleted", ["run", "trial", "experiment", "run for good", "trial for good", "store"])
def test_a_stopped_run_that_was_deleted_appears_once_it_is_resumed(project, server, client_for, deleted):
    project.write("train.jsonl", tickets(range(2)))
    project.write("holdout.jsonl", tickets(range(100, 106)))
    project.variants("MAGIC")
    script = right_when(lambda request: "MAGIC" in request.prompt)
    server.script = lambda request: Raw(401) if request.number >= 100 else script(request)
    assert project.optimize().code == 3
    client = client_for({"mlflow": {"uri": local_uri(project.folder / ".promptvet")}})
    runs = client.search_runs(["1"])
    if deleted == "experiment":
        client.delete_experiment("1")
    elif deleted == "store":
        client._tracking_client.store.engine.dispose()
        delete_store(project.folder / ".promptvet")
    else:
        for run in runs if deleted.startswith("run") else [each for each in runs if "trial" in each.data.params]:
            client.delete_run(run.info.run_id)
            if deleted.endswith("for good"):
                client._tracking_client.store._hard_delete_run(run.info.run_id)

    server.script = script
    ran = project.optimize("--resume")
    names = [run.info.run_name for run in client.search_runs(["1"])]
    assert sorted(name.split(",")[0] for name in names) == [
        "000: baseline",
        "001: ★ winner",
        f"optimize {ran.json['run']}",
    ]
    assert len(client.search_traces(locations=["1"], run_id=ran.json["mlflow"]["run_id"])) == 16
    assert "Warning: MLflow" not in ran.err


def test_settings_for_the_users_own_tracing_change_nothing(project, server, monkeypatch, client_for):
    settings = {
        "OTEL_SDK_DISABLED": "true",
        "OTEL_TRACES_SAMPLER": "always_off",
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": server.url,
        "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT": "5",
        "MLFLOW_TRACE_SAMPLING_RATIO": "0",
        "MLFLOW_ENABLE_ASYNC_LOGGING": "true",
        "MLFLOW_EXPERIMENT_NAME": "the user's own",
    }
    project.write("train.jsonl", tickets(range(3)))
    with monkeypatch.context() as patched:
        for name, value in settings.items():
            patched.setenv(name, value)
        ran = project.eval()
    traces = client_for(ran.json).search_traces(locations=[ran.json["mlflow"]["experiment_id"]])
    assert sorted(each.data.spans[0].inputs for each in traces) == [row["input"] for row in tickets(range(3))]
    assert "Warning: MLflow" not in ran.err


def test_ui_says_what_it_waits_for_and_serves_no_other_site(project, reserved_port, monkeypatch, caplog):
    project.write("train.jsonl", tickets(range(1)))
    run = project.eval().json["run"]
    with open_journal() as journal:
        journal.forget_mirrored(run, COMPLETE)
    for name in ("ALLOWED_HOSTS", "CORS_ALLOWED_ORIGINS"):
        monkeypatch.setenv(f"MLFLOW_SERVER_{name}", "*")
    monkeypatch.setenv("MLFLOW_SERVER_DISABLE_SECURITY_MIDDLEWARE", "true")
    with caplog.at_level("INFO", "promptvet"), promptvet.ui(port=reserved_port) as link:
        search = f"{link.partition('/#')[0]}/api/2.0/mlflow/experiments/search"
        statuses = [
            urllib3.request("POST", search, json={"max_results": 1}, headers=headers).status
            for headers in ({}, {"Host": "localhost:80"}, {"Host": "a.example"}, {"Origin": "https://a.example"})
        ]
    assert statuses == [200, 200, 403, 403]
    said = kinds(record.msg for record in caplog.records if record.name == "promptvet")
    assert said[-2:] == ["terminal.copying_to_mlflow", "terminal.starting_mlflow"]
