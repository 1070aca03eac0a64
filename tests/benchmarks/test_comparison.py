"""The comparison's harness, with scripted models and made-up data."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import compare
import honesty
import policies
import pytest
from ask_by_file import Exchange
from model_server import ChatServer, Recording
from standings import paired
from tasks import draw

from promptvet.search.strategies import STRATEGIES

TASK = "banking-queues"
BETTER = "Route the message to one queue, and think of the customer."


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data" / "banking77").mkdir(parents=True)
    random = Random(0)
    rows = [
        {"id": f"{queue}-{index}-{n}", "text": f"{random.randbytes(12).hex()} {queue}", "label": intent}
        for queue, intents in policies.BANKING.items()
        for index, intent in enumerate(intents)
        for n in range(10)
    ]
    for name in ("train", "test"):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder.parent


@pytest.fixture
def exchange(tmp_path, monkeypatch):
    monkeypatch.setattr("ask_by_file.POLL_SECONDS", 0.01)
    return Exchange("task", "run", tmp_path / "requests", tmp_path / "replies", tmp_path / "log")


def answer_while(is_waiting, requests, replies):
    replies.mkdir(parents=True, exist_ok=True)
    while is_waiting():
        for request in requests.glob("[!.]*.txt"):
            if not (replies / request.name).exists():
                (replies / request.name).write_text(BETTER)
        time.sleep(0.02)


def test_no_test_case_repeats_a_train_case_or_names_its_intent(data):
    train, test = draw(TASK, data, 0)
    assert (len(train), len(test)) == (60, 100)
    assert not {case["input"] for case in train} & {case["input"] for case in test}
    assert "card_swallowed" not in json.dumps(train + test)


def test_a_request_waits_for_its_reply_which_is_then_recorded_for_that_run_alone(exchange):
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(exchange.ask, "你好")
        answer_while(lambda: not asking.done(), exchange.requests, exchange.replies)
    assert asking.result() == BETTER
    assert list(exchange.requests.iterdir()) == []
    assert Exchange(**vars(exchange) | {"replay": True}).ask("你好") == BETTER
    with pytest.raises(LookupError, match="no such recorded reply"):
        Exchange(**vars(exchange) | {"replay": True, "run": "another"}).ask("你好")


def test_half_a_line_from_a_killed_server_loses_no_other_reply(tmp_path):
    Recording(tmp_path).reply({"n": 1}, lambda request: {"text": "one"})
    with (tmp_path / "local-models.jsonl").open("a") as file:
        file.write('["abc", {"te')
    Recording(tmp_path).reply({"n": 2}, lambda request: {"text": "two"})
    assert [each["text"] for each in Recording(tmp_path).replies.values()] == ["one", "two"]


def test_a_case_that_two_seeds_share_is_one_observation():
    ours, theirs = {"scores": {"a": 1, "b": 0}}, {"scores": {"a": 0, "b": 0}}
    assert paired({0: ours}, {0: theirs}) == pytest.approx((0.5, 0.5))
    assert paired({0: ours, 1: ours}, {0: theirs, 1: theirs}) == pytest.approx((0.5, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_simulation_lets_every_strategy_find_a_finalist(strategy):
    assert any(honesty.simulate(0, seed, strategy) for seed in range(5))


@pytest.mark.slow
def test_a_run_is_published_and_replays_with_no_model(data, tmp_path, monkeypatch, capsys):
    def model(request):
        is_right = request["messages"][0]["content"] == BETTER
        queue = next(each for each in policies.BANKING if f" {each}" in request["messages"][-1]["content"])
        return {"text": queue if is_right else "cards", "tokens": [1, 1], "cut": False}

    monkeypatch.setattr("contest.count_tokens", len)
    work, recorded, results = tmp_path / "work", tmp_path / "recorded", tmp_path / "results.jsonl"
    places = list(map(str, [data, "--work", work, "--recorded", recorded, "--results", results]))
    run, recording = ["--tasks", TASK, "--methods", "gepa", "--seeds", "0", "--calls", "150"], Recording(recorded)
    with ChatServer(lambda request: recording.reply(request, model)) as server, ThreadPoolExecutor() as pool:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        running = pool.submit(compare.main, [*places, *run, "--port", str(server.server_port)])
        answer_while(lambda: not running.done(), work / "requests", recorded / "proposer")
        server.shutdown()
    assert running.result() == 0
    row = json.loads(results.read_text())
    assert (row["first_score"], row["score"], row["instruction"]) == (0.2, 1, BETTER)
    assert row["calls"] == 2 * 60 + row["proposer_calls"]
    assert compare.main([*places, "--replay"]) == 0
    next((recorded / "proposer").iterdir()).unlink()
    assert compare.main([*places, "--replay"]) == 1
    assert "no such reply" in capsys.readouterr().err
