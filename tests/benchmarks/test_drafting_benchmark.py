"""The benchmark of drafted cases, with scripted models and made-up data."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import drafts
import pytest
from model_server import ChatServer, Recording

from generating import ScriptedGenerator
from support import LABELS


def write_data(folder):
    random = Random(0)
    for name in ("snips/train", "snips/validate", "xsid-zh/test"):
        (path := folder / f"{name}.jsonl").parent.mkdir(parents=True, exist_ok=True)
        rows = [
            {"id": f"{name}{n}", "text": f"{random.randbytes(12).hex()} {x}", "label": x}
            for n, x in enumerate(LABELS * 8)
        ]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def right_after_examples(request):
    label = request["messages"][-1]["content"].split()[-1]
    return {"text": label if len(request["messages"]) > 2 else "billing", "tokens": [1, 1], "cut": False}


def test_texts_that_differ_in_a_word_count_as_alike():
    texts = ["play some jazz for me please", "Play some rock for me, please", "will it rain", "book a table"]
    assert drafts.alike_share([{"text": each} for each in texts]) == 0.25


@pytest.mark.slow
def test_both_searches_meet_the_same_test_cases_and_the_drafts_replay(tmp_path):
    work, recorded, results = tmp_path / "work", tmp_path / "recorded", tmp_path / "results.json"
    words = [write_data(tmp_path / "data"), "--work", work, "--recorded", recorded, "--results", results]
    words, recording = [*map(str, words), "--count", "24", "--calls", "150"], Recording(recorded)
    (recorded / "proposer").mkdir(parents=True)
    with ChatServer(lambda each: recording.reply(each, right_after_examples)) as server, ThreadPoolExecutor() as pool:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        running = pool.submit(drafts.main, [*words, "--port", str(server.server_port)])
        while not running.done():
            for request in (work / "requests").glob("[!.]*.txt"):
                if not (reply := recorded / "proposer" / request.name).exists():
                    is_drafting = request.name.startswith("drafts-")
                    text = ScriptedGenerator().reply(request.read_text("utf-8")) if is_drafting else "Give the label."
                    reply.write_text(text, "utf-8")
            time.sleep(0.05)
        server.shutdown()
    assert running.result() == 0
    found = json.loads(results.read_bytes())
    (search,) = found["searches"]
    assert [(each["drafts"], each["agreed"], each["calls"]) for each in found["drafts"].values()] == [(24, 24, 3)] * 2
    assert (search["first_score"], search["drafts"]["score"], search["real"]["score"]) == (pytest.approx(1 / 3), 1, 1)
    assert [each["second_model_agrees"] for each in found["drafts"].values()] == [pytest.approx(1 / 3)] * 2
    assert search["drafts"]["scores"].keys() == search["real"]["scores"].keys()
    results.write_text(json.dumps(found | {"searches": []}))
    assert drafts.main([*words, "--replay", "--seeds"]) == 0
