"""The comparison's harness, with scripted models and made-up data."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import pytest

from experiments.benchmarks.__main__ import main
from experiments.benchmarks.harness import frontier, search_runs
from experiments.benchmarks.harness.comparison_report import paired_difference, print_differences, print_summary
from experiments.benchmarks.harness.recordings import Recording
from experiments.benchmarks.harness.servers import JsonServer
from experiments.benchmarks.tasks import BANKING_QUEUES, draw

TASK = "banking-queues"
BETTER = "Route the message to one queue, and think of the customer."


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data" / "banking77"
    folder.mkdir(parents=True)
    random = Random(0)
    rows = [
        {"id": f"{queue}-{index}-{number}", "text": f"{random.randbytes(12).hex()} {queue}", "label": intent}
        for queue, intents in BANKING_QUEUES.items()
        for index, intent in enumerate(intents)
        for number in range(10)
    ]
    for name in ("train", "test"):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder.parent


def answer_until_done(future, work):
    while not future.done():
        for request in (work / "requests").glob("[!.]*.txt"):
            reply = work / "replies" / request.name
            if not reply.exists():
                reply.write_text(BETTER)
        time.sleep(0.02)


def test_no_test_case_repeats_a_train_case_or_names_its_intent(data):
    train, test = draw(TASK, data, 0)
    assert (len(train), len(test)) == (60, 100)
    assert not {case["input"] for case in train} & {case["input"] for case in test}
    assert "card_swallowed" not in json.dumps(train + test)


def test_a_request_waits_for_its_reply_which_is_then_recorded_for_that_run_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(frontier, "POLL_SECONDS", 0.01)
    model = frontier.FrontierModel("task", "run", False, tmp_path / "work", tmp_path / "recorded", tmp_path / "log")
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(model.ask, "你好")
        answer_until_done(asking, model.work)
    assert asking.result() == BETTER
    assert list((model.work / "requests").iterdir()) == []
    assert replace(model, replay=True, work=tmp_path / "elsewhere").ask("你好") == BETTER
    with pytest.raises(LookupError, match="no recorded reply"):
        replace(model, replay=True, scope="another").ask("你好")


def test_half_a_line_from_a_killed_run_loses_no_other_reply(tmp_path):
    Recording(tmp_path, TASK).add("1", {"text": "one"})
    with Recording(tmp_path, TASK).path.open("a") as file:
        file.write('["abc", {"te')
    Recording(tmp_path, TASK).add("2", {"text": "two"})
    assert Recording(tmp_path, TASK).replies == {"1": {"text": "one"}, "2": {"text": "two"}}


def test_two_runs_that_ask_at_once_both_get_the_reply_that_is_recorded(tmp_path):
    first, second = Recording(tmp_path, TASK), Recording(tmp_path, TASK)
    first.add("1", {"text": "early"})
    assert second.add("1", {"text": "late"}) == {"text": "early"}
    assert "late" not in first.path.read_text()


def test_a_case_that_two_seeds_share_is_one_observation():
    ours, theirs = {"scores": {"a": 1, "b": 0}}, {"scores": {"a": 0, "b": 0}}
    assert paired_difference({0: ours}, {0: theirs}) == pytest.approx((0.5, 0.5))
    assert paired_difference({0: ours, 1: ours}, {0: theirs, 1: theirs}) == pytest.approx((0.5, 0.5))


def row_of(task, method, seed, score, budget=300):
    usage = {"agent_tokens_in": 1000, "agent_tokens_out": 10, "proposer_tokens_in": 50, "proposer_tokens_out": 5}
    scores = {"score": score, "first_score": seed / 10, "scores": {"a": score, "b": score}}
    return {"task": task, "method": method, "seed": seed, "budget": budget, "calls": 100 * score} | usage | scores


def test_tasks_count_equally_in_a_group_and_a_method_that_lacks_one_has_no_mean(capsys):
    rows = [row_of("a", "native", 0, 0.8), row_of("a", "native", 1, 1), row_of("b", "native", 0, 0.5)]
    print_summary({"Group": [*rows, row_of("a", "gepa", 0, 0.7)]})
    assert capsys.readouterr().out.splitlines()[:9] == [
        "| Test score | First prompt | gepa | native |",
        "| --- | --- | --- | --- |",
        "| a | 0.050 | 0.700 | 0.900 |",
        "| b | 0.000 | – | 0.500 |",
        "| **Group: mean** | **0.025** | **–** | **0.700** |",
        "| Calls allowed |  | – | 300 |",
        "| Calls used |  | – | 70 |",
        "| Agent's tokens |  | – | 1,010 |",
        "| Proposer's tokens |  | – | 55 |",
    ]


def test_a_rival_that_needs_fewer_calls_is_still_compared(capsys):
    rivals = [row_of("a", "one-rewrite", 0, 0.7, budget) for budget in (50, 100)]
    print_differences([row_of("a", "native", 0, 0.8), *rivals], ["native"])
    _, _, *lines = capsys.readouterr().out.strip().splitlines()
    assert lines == ["| native at 300, less one-rewrite at 100 | +10.0 ± 0.0 | +10.0 ± 0.0 |"]


@pytest.mark.slow
def test_a_run_is_published_and_replays_with_no_model(data, tmp_path, monkeypatch, capsys):
    def model(request):
        is_right = request["messages"][0]["content"] == BETTER
        queue = next(queue for queue in BANKING_QUEUES if f" {queue}" in request["messages"][-1]["content"])
        return {"text": queue if is_right else "cards", "tokens": [1, 1], "cut": False}

    monkeypatch.setattr(search_runs, "count_tokens", len)
    work, recorded, results = tmp_path / "work", tmp_path / "recorded", tmp_path / "results.jsonl"
    words = ["comparison", *map(str, [data, "--work", work, "--recorded", recorded, "--results", results])]
    run = ["--tasks", TASK, "--methods", "gepa", "--seeds", "0", "--calls", "150"]
    with JsonServer(model) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(main, [*words, *run, "--port", str(server.server_port)])
        answer_until_done(running, work)
    assert running.result() == 0
    row = json.loads(results.read_text())
    assert (row["first_score"], row["score"], row["instruction"]) == (0.2, 1, BETTER)
    # The baseline is scored on GEPA's 20 validation cases and one minibatch, and the winner on all 60.
    assert row["calls"] == 20 + 3 + 60 + row["proposer_calls"]
    assert (row["agent_tokens_in"], row["agent_tokens_out"]) == (row["calls"] - row["proposer_calls"],) * 2
    assert main([*words, "--replay"]) == 0

    recording = Recording(recorded, TASK).path
    lines = recording.read_text().splitlines(keepends=True)
    lines.remove(next(line for line in lines if BETTER in line))
    recording.write_text("".join(lines))
    assert main([*words, "--replay"]) == 1
    assert "no recorded reply" in capsys.readouterr().err
