import threading
import time
from collections import Counter
from contextlib import suppress
from email.utils import formatdate
from random import Random

import pytest

from promptvet.errors import Transient
from promptvet.models import retrying
from promptvet.models.http import seconds_in
from promptvet.models.retrying import Pace
from searching import chat_prompt, learns_from_turns
from support import PATIENCE_SECONDS, ChatServer, Raw, completion, tickets
from timing import TIMES_OUT, with_instant_time_outs

FAULTS = [
    Raw(429, headers={"Retry-After": "0"}),
    Raw(429),
    Raw(500),
    Raw(502, "<html>Bad gateway</html>"),
    Raw(503),
    Raw(None),
    Raw(200, ""),
    Raw(200, '{"choices": [{"mess'),
    Raw(200, {"choices": []}),
    completion("", "error"),
    Raw(200, "not gzip", {"Content-Encoding": "gzip"}),
]


def faulty(script, faults, share=0.3):
    tries, lock = Counter(), threading.Lock()

    def reply(request):
        with lock:
            tries[key := str(request)] += 1
            random = Random(f"{key}{tries[key]}")
        fault = random.choice(faults) if random.random() < share else None
        return fault or script(request)

    return reply


@pytest.mark.slow
def test_with_30_percent_of_requests_failing_every_score_is_the_clean_runs(project, server, monkeypatch):
    with_instant_time_outs(monkeypatch)
    chat_prompt(project)
    project.configure(run={"concurrency": 16}, budget={"calls": 400})
    server.script = learns_from_turns
    clean, calls = project.optimize().json, len(server.requests)
    project.forget()
    server.script = faulty(learns_from_turns, [*FAULTS * 2, TIMES_OUT])
    result = project.optimize().json
    assert len(server.requests) > 1.3 * calls
    for key in ("verdict", "baseline", "winner", "gain", "trials", "pieces"):
        assert result[key] == clean[key]
    assert result["spent"]["calls"] == calls


def test_a_server_with_two_places_loses_no_case_and_is_sent_fewer_at_once(project, server):
    places = threading.Semaphore(2)

    def script(request):
        if not places.acquire(blocking=False):
            return Raw(429)
        time.sleep(0.02)
        places.release()
        return request.label

    server.script = script
    project.write("train.jsonl", tickets(range(100)))
    project.configure(run={"concurrency": 32})
    summary = project.eval().json["summary"]
    assert (summary["score"], summary["errors"]) == (1, 0)
    assert len(server.requests) < 250


def test_a_429_halves_the_requests_in_flight_once_for_a_burst_and_answers_widen_them():
    pace = Pace(8)

    def room(least):
        turns, entered, waiting = [], threading.Semaphore(0), threading.Event()

        def take():
            with pace.turn():
                turns.append(not waiting.is_set())
                entered.release()
                waiting.wait()

        threads = [threading.Thread(target=take) for _ in range(8)]
        for thread in threads:
            thread.start()
        all(entered.acquire(timeout=PATIENCE_SECONDS) for _ in range(least))
        # One too many gets its chance.
        entered.acquire(timeout=0.2)
        waiting.set()
        for thread in threads:
            thread.join()
        return sum(turns)

    with suppress(Transient), pace.turn(), pace.turn(), pace.turn():
        raise Transient("slow down", throttled=True)
    assert [room(each) for each in (4, 6, 8)] == [4, 6, 8]


def test_retry_after_is_read_as_seconds_or_a_date_and_is_capped(project, server, monkeypatch):
    assert list(map(seconds_in, ["1.5", "soon", "-3", formatdate(0, usegmt=True)])) == [1.5, None, None, 0]
    assert 3000 < seconds_in(formatdate(time.time() + 3600, usegmt=True)) <= 3600
    pauses = []
    monkeypatch.setattr(retrying.Retrier, "_sleep", lambda self, seconds: pauses.append(seconds))
    server.script = lambda request: request.label if pauses else Raw(429, headers={"Retry-After": "86400"})
    assert (project.eval().code, set(pauses)) == (0, {60})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Raw(401), "key was refused"),
        (Raw(400, "API key not valid."), "key was refused"),
        (Raw(400, "Your credit balance is too low."), "quota is spent"),
        (Raw(403), "key was refused"),
        (Raw(404, "The model `main` does not exist"), "no such model"),
        (Raw(429, {"error": {"code": "insufficient_quota"}}), "quota is spent"),
    ],
)
def test_a_lasting_fault_stops_the_run_within_one_round(project, server, reply, cause):
    server.script = lambda request: reply
    ran = project.optimize()
    assert (ran.code, len(server.requests) <= 8, cause in ran.err, "--resume" in ran.err) == (3, True, True, True)


@pytest.mark.parametrize("status", [429, 500])
def test_an_endpoint_that_never_answers_stops_the_run(project, server, status):
    server.script = lambda request: Raw(status)
    ran = project.eval()
    assert (ran.code, "does not answer" in ran.err, len(server.requests) < 40 * 9) == (3, True, True)


def test_a_refusal_is_paid_for_but_neither_retried_nor_cached(project, server):
    project.configure(models={"main": project.model("main", price={"input": 1e6, "output": 0})})
    server.script = lambda request: completion(request.label, "stop" if request.number else "content_filter")
    result = project.eval().json
    assert (result["summary"]["errors"], result["spent"]["usd"], len(server.requests)) == (1, 400, 40)
    assert project.eval().json["spent"]["calls"] == 1


def test_a_reply_cut_by_the_token_limit_is_scored_and_flagged(project, server):
    server.script = lambda request: completion(request.label, "length")
    ran = project.eval()
    assert (ran.json["summary"]["score"], ran.json["cases"][0]["truncated"], "limit" in ran.err) == (1, True, True)


def test_connections_are_reused(project, server, monkeypatch):
    opened, accept = [], server.get_request
    monkeypatch.setattr(server, "get_request", lambda: opened.append(1) or accept())
    project.configure(run={"concurrency": 2})
    assert (project.eval().code, len(opened) <= 2) == (0, True)


def test_the_environments_proxy_is_used(project, server, monkeypatch):
    with ChatServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "example.invalid")
        project.eval()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        project.eval("--no-cache")
        proxy.shutdown()
    assert (len(proxy.requests), len(server.requests)) == (40, 40)


def test_a_reply_that_ends_in_half_an_emoji_is_an_answer(project, server):
    server.script = lambda request: "ok \ud83d"
    assert (project.eval().json["cases"][0]["output"], len(server.requests)) == ("ok ?", 40)
