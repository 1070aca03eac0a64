"""The benchmark of drafted cases, with scripted models and made-up data."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from experiments.benchmarks import drafts
from experiments.benchmarks.__main__ import main
from experiments.benchmarks.harness.servers import JsonServer
from generating import ScriptedGenerator
from support import LABELS


def write_data(folder):
    random = Random(0)
    for name in ("snips/train", "snips/validate", "xsid-zh/test"):
        (path := folder / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        rows = [
            {"id": f"{name}{number}", "text": f"{random.randbytes(12).hex()} {label}", "label": label}
            for number, label in enumerate(LABELS * 8)
        ]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def right_after_examples(request):
    label = request["messages"][-1]["content"].split()[-1]
    return {"text": label if len(request["messages"]) > 2 else "billing", "tokens": [1, 1], "cut": False}


def test_texts_that_differ_in_a_word_count_as_alike():
    texts = ["play some jazz for me please", "Play some rock for me, please", "will it rain", "book a table"]
    assert drafts.alike_share([{"text": text} for text in texts]) == 0.25


def answer_requests(work):
    for request in (work / "requests").glob("[!.]*.txt"):
        reply = work / "replies" / request.name
        if not reply.exists():
            text = request.read_text("utf-8")
            is_for_proposer = "<instruction>" in text
            reply.write_text("Give the label." if is_for_proposer else ScriptedGenerator().reply(text), "utf-8")


@pytest.mark.slow
def test_both_searches_meet_the_same_test_cases_and_the_drafts_replay(tmp_path):
    work, recorded, results = tmp_path / "work", tmp_path / "recorded", tmp_path / "results.json"
    places = [write_data(tmp_path / "data"), "--work", work, "--recorded", recorded, "--results", results]
    words = ["drafts", *map(str, places), "--count", "24", "--calls", "150"]
    with JsonServer(right_after_examples) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(main, [*words, "--port", str(server.server_port)])
        while not running.done():
            answer_requests(work)
            time.sleep(0.05)
    assert running.result() == 0
    saved = json.loads(results.read_bytes())
    (search,) = saved["searches"]
    tasks = saved["drafts"].values()
    assert [(task["drafts"], task["agreed"], task["calls"]) for task in tasks] == [(24, 24, 3)] * 2
    assert (search["first_score"], search["drafts"]["score"], search["real"]["score"]) == (pytest.approx(1 / 3), 1, 1)
    assert [task["second_model_agrees"] for task in tasks] == [pytest.approx(1 / 3)] * 2
    assert search["drafts"]["scores"].keys() == search["real"]["scores"].keys()
    results.write_text(json.dumps(saved | {"searches": []}))
    assert main([*words, "--replay", "--seeds"]) == 0
