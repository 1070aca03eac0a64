import json
import multiprocessing
import os
import signal
import threading
import time
from contextlib import contextmanager
from random import Random

import pytest

import promptvet
from promptvet.runs.session import Session
from promptvet.runs.tracking.launcher import QUIET_MLFLOW
from searching import chat_prompt, tagged, with_proposer
from support import (
    PATIENCE_SECONDS,
    WITHOUT_MLFLOW,
    Raw,
    arguments_of,
    completion,
    right_when,
    run_without_mlflow,
    tickets,
)

CONCURRENCY = 4
SLOW_IMPORTS = ["pytest", "promptvet.api"]


def uneven(request):
    """Right on a share of the tickets that depends on the whole prompt, and refuses some of those in train."""
    luck = Random(request.prompt + request.question).random()
    if luck > 0.97 and len(request["messages"]) > 2 and request.number < 100:
        return completion(None, "content_filter")
    return request.label if luck < 0.2 + 0.1 * len(request["messages"]) ** 0.7 else "unsure"


@pytest.fixture
def search(project):
    chat_prompt(project)
    with_proposer(project, tagged("Think of the team's name."), uneven)
    models = {alias: each | {"price": {"input": 1, "output": 1}} for alias, each in project.settings["models"].items()}
    project.configure(models=models, budget={"calls": 420, "usd": 0.03}, run={"concurrency": CONCURRENCY})
    return project


def findings(result):
    """All but the ids and the times."""
    spent = {name: value for name, value in result["spent"].items() if name != "seconds"}
    return result | {"run": None, "mlflow": None, "front": None, "spent": spent}


@contextmanager
def reaching(project, requests):
    """Yields a wait for this many requests. Until the block ends, the run can get only a little further."""
    script, reached, ended = project.server.script, threading.Event(), threading.Event()

    def watched(request):
        if (count := len(project.server.requests)) >= requests:
            reached.set()
        if count >= requests + 2 * CONCURRENCY:
            ended.wait()
        return script(request)

    project.server.script = watched
    try:
        yield lambda: reached.wait(PATIENCE_SECONDS)
    finally:
        ended.set()
        project.server.script = script


@pytest.mark.slow
def test_twenty_kills_at_random_moments_all_resume_to_the_same_result(search, server):
    unbroken, calls, random = search.optimize().json, len(server.requests), Random(0)
    assert unbroken["trials"] > 5 and unbroken["spent"]["calls"] == calls
    codes, forking = [], multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(SLOW_IMPORTS)
    for _ in range(20):
        search.forget()
        with reaching(search, random.randint(1, calls)) as reached:
            (process := forking.Process(target=run_without_mlflow, args=["optimize", "experiment.yaml"])).start()
            assert reached()
            time.sleep(random.uniform(0, 0.01))
            process.kill()
            process.join()
        codes.append(process.exitcode)
        assert findings(search.optimize("--resume").json) == findings(unbroken)
        assert len(server.requests) <= calls + CONCURRENCY
    # The latest moments may fall after the end.
    assert codes.count(-signal.SIGKILL) >= 18


def test_a_resume_checks_for_an_outage_again_and_repeats_nothing_else(project, server, monkeypatch):
    def agent(request):
        is_winner = "MAGIC" in request.prompt
        if is_winner and request.number == 100:
            return completion(None, "content_filter")
        return request.label if is_winner else "unsure"

    def interrupt(*_):
        raise KeyboardInterrupt

    server.script = agent
    project.variants("MAGIC")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Session, "finish", interrupt)
        promptvet.optimize("experiment.yaml")
    probe = server.requests[-1]
    server.requests.clear()
    assert project.optimize("--resume").json["verdict"] == "confirmed"
    assert server.requests == [probe]
    assert (probe.number, "MAGIC" in probe.prompt) == (100, False)


@pytest.mark.mlflow
def test_a_killed_run_leaves_the_same_trials_in_mlflow(search, server):
    os.environ.update(QUIET_MLFLOW)
    import mlflow

    def trials(result):
        runs = mlflow.MlflowClient(result["mlflow"]["uri"]).search_runs([result["mlflow"]["experiment_id"]])
        own = [each for each in runs if each.data.tags["promptvet.run"] == result["run"]]
        nested = [each for each in own if each.info.run_id != result["mlflow"]["run_id"]]
        return sorted((each.info.run_name, each.info.status, each.data.params, each.data.metrics) for each in nested)

    search.write("train.jsonl", tickets(range(18)))
    search.write("holdout.jsonl", tickets(range(100, 106)))
    search.configure(budget={"calls": 130}, proposer="none")
    with reaching(search, 100) as reached:
        process = search.start("optimize", "experiment.yaml", first="")
        assert reached()
        process.kill()
        process.communicate()
    resumed = search.optimize("--resume").json
    unbroken = search.optimize().json
    assert trials(resumed) == trials(unbroken)
    assert len(trials(resumed)) == resumed["trials"] > 2


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_journal_resumes(search, server):
    unbroken, calls = search.optimize().json, len(server.requests)
    search.forget()
    small_disk = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000))"
    process = search.start("optimize", "experiment.yaml", first=f"{WITHOUT_MLFLOW}; {small_disk}")
    _, error = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, 0 < len(server.requests) < calls, "Traceback" in error) == (3, True, False)
    assert "journal.db" in error and "disk has room" in error and "--resume" in error
    assert findings(search.optimize("--resume").json) == findings(unbroken)
    assert len(server.requests) <= calls + CONCURRENCY


def test_a_revoked_key_stops_within_a_round_and_a_new_one_resumes(search, server, monkeypatch):
    unbroken, script = search.optimize().json, server.script
    search.forget()
    server.script = lambda request: script(request) if len(server.requests) <= 100 else Raw(401, "revoked")
    assert (search.optimize().code, len(server.requests) <= 100 + CONCURRENCY) == (3, True)
    monkeypatch.setenv("NEW_KEY", "new")
    search.configure(models={k: v | {"api_key_env": "NEW_KEY"} for k, v in search.settings["models"].items()})
    server.script = script
    assert findings(search.optimize("--resume").json) == findings(unbroken)


def test_refusals_that_stopped_the_run_are_asked_again_and_still_counted(project, server):
    project.variants("MAGIC")
    server.script = lambda request: completion(None, "content_filter")
    assert project.optimize().code == 3
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = project.optimize("--resume").json
    assert (result["verdict"], result["spent"]["calls"], len(server.requests)) == ("confirmed", 200, 200)


@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_an_interrupted_run_resumes_and_pays_again_only_for_calls_in_flight(project, server, sent, code):
    answer, reached, released = right_when(lambda r: "MAGIC" in r.prompt), threading.Event(), threading.Event()

    def script(request):
        if len(server.requests) > 60:
            reached.set()
            released.wait()
        return answer(request)

    server.script = script
    project.variants("MAGIC")
    project.configure(run={"concurrency": 2})
    process = project.start("optimize", "experiment.yaml", "--json")
    assert reached.wait(PATIENCE_SECONDS)
    process.send_signal(sent)
    out, _ = process.communicate(timeout=PATIENCE_SECONDS)
    released.set()
    assert process.returncode == code
    assert code < 0 or json.loads(out)["exit_code"] == 130
    assert "--resume" in project.run("show").err

    project.configure(pass_threshold=0.9)
    assert "pass_threshold changed" in project.optimize("--resume").err
    project.configure(pass_threshold=None, budget={"calls": 5000})
    result = project.optimize("--resume").json
    assert (result["verdict"], result["spent"]["calls"]) == ("confirmed", 160)
    assert len(server.requests) <= 160 + 3


@pytest.mark.parametrize("own_agent", [False, True])
@pytest.mark.parametrize(("answered", "why"), [(130, "the baseline has errors"), (159, "an outage began")])
def test_an_outage_in_the_confirmation_gives_no_verdict_until_a_resume(
    project, server, caplog, own_agent, answered, why
):
    def answer(request):
        is_right = "MAGIC" in json.dumps(request)
        return Raw(body={"output": request.label if is_right else "x"}) if own_agent else request.label * is_right

    project.variants("MAGIC")
    project.configure(agent={"url": server.url} if own_agent else None, run={"concurrency": 1})
    server.script = lambda request: (
        answer(request) if len(server.requests) <= answered else Raw(400, "Something is off.")
    )
    ran = project.optimize()
    assert (ran.code, why in ran.err) == (3, True)
    server.script = answer
    result = project.optimize("--resume").json
    assert (result["verdict"], result["gain"]["alpha"]) == ("confirmed", 0.05)
    caplog.clear()
    assert promptvet.optimize("experiment.yaml", resume=True).run == result["run"]
    assert arguments_of([record.msg for record in caplog.records], "warning.finished") == {"run": result["run"]}


def test_a_call_that_fails_every_try_in_the_search_is_asked_again(project, server):
    failures = [Raw(503)] * 9
    project.configure(
        metrics={"correct": {"type": "equals"}, "safe": {"type": "not-contains", "value": "!", "veto": True}}
    )
    project.variants("MAGIC")
    answer = right_when(lambda request: "MAGIC" in request.prompt)
    server.script = lambda r: failures.pop() if failures and r.number == 7 and "MAGIC" in r.prompt else answer(r)
    assert (project.optimize().json["verdict"], failures) == ("confirmed", [])


def test_a_resume_counts_earlier_calls_at_the_new_price(project, server):
    project.variants("MAGIC")
    server.script = lambda r: completion(r.label * ("MAGIC" in r.prompt)) if len(server.requests) <= 50 else Raw(401)
    project.optimize()
    server.script = lambda r: completion(r.label * ("MAGIC" in r.prompt))
    project.configure(models={"main": project.model("main", price={"input": 1e5, "output": 0})})
    assert project.optimize("--resume").json["spent"]["usd"] == 160
