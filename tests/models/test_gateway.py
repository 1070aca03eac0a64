import socket
import threading
import time
from collections import Counter

import pytest

from promptvet.config.settings import Model
from promptvet.evaluation.agents.protocol import combined
from promptvet.models.routing import model_id
from promptvet.runs.journal.store import open_journal
from promptvet_metrics import Transcript
from support import Raw, completion, stored_text, tickets


def test_the_model_gets_exactly_the_messages_and_parameters(project, server):
    project.configure(params={"max_tokens": 5, "enable_thinking": False}, run={"concurrency": 1})
    project.eval()
    messages = [
        {"role": "system", "content": "Route the ticket."},
        {"role": "user", "content": "ticket number 0 needs a team"},
    ]
    assert server.requests[0] == {"model": "main", "messages": messages, "max_tokens": 5, "enable_thinking": False}


def spent(ran):
    return ran.json["spent"]["calls"], ran.json["spent"]["cached"]


def test_a_reply_is_reused_until_something_that_can_change_it_does(project):
    assert spent(project.eval()) == (40, 0)
    project.configure(metrics={"other": {"type": "contains"}})
    assert spent(project.eval()) == (0, 40)
    assert spent(project.eval("--no-cache")) == (40, 0)
    assert spent(project.eval("--repeat", 2)) == (40, 40)
    project.configure(params={"temperature": 1})
    assert spent(project.eval()) == (40, 0)
    project.configure(models={"main": project.model("main", base_url=project.server.url + "/other")})
    assert spent(project.eval()) == (40, 0)


def test_equal_requests_in_flight_are_paid_once(project):
    project.write("train.jsonl", [tickets([1])[0] | {"id": n} for n in range(20)])
    assert spent(project.eval()) == (1, 19)


def test_cost_is_null_without_a_price_and_never_zero(project, server):
    server.script = lambda request: completion("x", input_tokens=1000, output_tokens=10)
    assert project.eval().json["spent"]["usd"] is None
    assert project.eval().json["spent"]["usd"] is None
    project.configure(models={"main": project.model("main", price={"input": 2, "output": 10})})
    assert project.eval("--no-cache").json["spent"]["usd"] == pytest.approx(40 * 0.0021)


def test_the_cap_on_calls_holds_at_any_concurrency(project, server):
    project.configure(budget={"calls": 13}, run={"concurrency": 32})
    ran = project.eval()
    assert (ran.code, len(server.requests), "13 calls" in ran.err) == (3, 13, True)


@pytest.mark.parametrize(
    "fault", [Raw(429, headers={"Retry-After": "0"}), Raw(503), Raw(200, ""), Raw(200, {"choices": []})]
)
def test_a_passing_fault_is_retried_and_not_counted(project, server, fault):
    tries, lock = Counter(), threading.Lock()

    def script(request):
        with lock:
            tries[request.number] += 1
        return fault if tries[request.number] < 3 else request.label

    server.script = script
    ran = project.eval()
    assert (ran.json["summary"]["score"], spent(ran)) == (1, (40, 0))


def test_an_error_is_no_score_and_is_not_cached(project, server):
    server.script = lambda request: Raw(400, "too long") if request.number == 3 else request.label
    ran = project.eval()
    assert (ran.code, ran.json["summary"]["errors"], ran.json["summary"]["score"]) == (3, 1, 1)
    assert (ran.json["cases"][3]["score"], len(server.requests)) == (None, 40)
    server.script = lambda request: request.label
    assert spent(project.eval()) == (1, 39)


def test_a_refused_key_stops_the_run_and_is_never_shown_or_stored(project, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    project.configure(models={"main": project.model("main", api_key_env="MY_KEY")}, run={"concurrency": 4})
    server.script = lambda request: Raw(401, "bad key sk-very-secret")
    ran = project.eval()
    assert (ran.code, set(server.keys), len(server.requests) <= 4) == (3, {"Bearer sk-very-secret"}, True)
    # An error that stops the run is not stored, so the run's record shows that the search reaches the journal.
    assert '"kind":"eval"' in stored_text(project.folder / ".promptvet")
    assert "bad key" in ran.err
    assert "sk-very-secret" not in ran.out + ran.err + stored_text(project.folder)


def test_a_key_that_a_cases_error_quotes_is_stored_masked(project, server, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    project.configure(models={"main": project.model("main", api_key_env="MY_KEY")})
    server.script = lambda request: Raw(400, "too long for sk-very-secret") if request.number == 3 else request.label
    ran = project.eval()
    stored = stored_text(project.folder)
    assert "too long for" in stored
    assert "sk-very-secret" not in ran.out + ran.err + stored


def test_a_providers_key_is_not_sent_to_another_server(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-mine")
    project.eval()
    assert set(server.keys) == {None}


def test_a_dead_endpoint_exits_3(project):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}/v1"
        project.configure(models={"main": project.model("main", base_url=url)})
        ran = project.eval()
    assert (ran.code, "does not answer" in ran.err) == (3, True)


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ("<think>\nreturns?\n</think>\n\nbilling", "billing"),
        ("returns?</think>billing", "billing"),
        ("<think>never ends", ""),
        ("use <think> and </think> tags", "use <think> and </think> tags"),
    ],
)
def test_thinking_is_kept_out_of_the_output(project, server, text, output):
    server.script = lambda request: text
    assert project.eval().json["cases"][0]["output"] == output


def test_rpm_spaces_calls_without_losing_any(project):
    project.configure(models={"main": project.model("main", rpm=6000)})
    assert spent(project.eval()) == (40, 0)


@pytest.mark.parametrize(
    ("name", "base_url", "wanted"),
    [
        ("openai/qwen-turbo", "http://localhost/v1", "qwen-turbo"),
        ("Qwen/Qwen3-8B", "http://localhost/v1", "Qwen/Qwen3-8B"),
        ("hosted_vllm/Qwen/Qwen3-8B", "http://localhost/v1", "Qwen/Qwen3-8B"),
        ("dashscope/qwen-plus", None, "qwen-plus"),
    ],
)
def test_the_name_that_a_server_is_sent(name, base_url, wanted):
    assert model_id(Model(name=name, base_url=base_url)) == wanted


def test_a_stored_reply_keeps_the_time_of_its_answer(project):
    before = time.time()
    run = project.eval().json["run"]
    with open_journal() as journal:
        assert all(before <= each.reply.answered_at <= time.time() for each in journal.receipts(run))


def test_several_steps_were_answered_when_the_latest_was():
    steps = [Transcript("", answered_at=at) for at in (5.0, 9.0, None, 7.0)]
    assert combined(steps).answered_at == 9
