"""The servers that stand for the comparison's agents, with scripted models behind them."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import urllib3

from experiments.benchmarks.harness import frontier, frontier_agent
from experiments.benchmarks.harness.commands import promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import BenchmarkError
from experiments.benchmarks.harness.frontier_agent import FrontierAgent
from experiments.benchmarks.tasks import Split, write_experiment

CALLS = [(prompt, f"Question {number}?") for prompt in ("Be brief.", "Be kind.") for number in range(20)]


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(frontier, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(frontier_agent, "GATHER_SECONDS", 0.5)
    monkeypatch.setattr(frontier_agent, "JUDGE_GATHER_SECONDS", 2)
    return SimpleNamespace(work=tmp_path / "work", recorded=tmp_path / "recorded", replay=False, port=0)


def ask(server, prompt, question):
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": question}]
    with urllib3.PoolManager() as pool:
        return pool.request("POST", server.url, json={"model": "frontier", "messages": messages}).json()


def ask_together(options, calls):
    with FrontierAgent(options, "task", len) as agent, ThreadPoolExecutor(len(calls)) as pool:
        replies = list(pool.map(lambda call: ask(agent, *call), calls))
    agent.check_answered()
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def inputs_of(request):
    return re.findall(r"<input (\d+)>\n(.*)\n</input>", request)


def answer_to(prompt, question):
    return f"{prompt.upper()}\n{question.upper()}"


def whole_reply(request):
    prompt = re.search(r"<system>\n(.*)", request)[1]
    return "".join(f"<answer {number}>{answer_to(prompt, text)}</answer>\n" for number, text in inputs_of(request))


def with_replier(options, action, reply=whole_reply):
    """Returns the action's result, and the request files that were answered meanwhile."""
    requests = []
    with ThreadPoolExecutor() as pool:
        running = pool.submit(action)
        while not running.done():
            for path in (options.work / "requests").glob("[!.]*-agent-*.txt"):
                reply_path = options.work / "replies" / path.name
                if not reply_path.exists():
                    requests.append(path.read_text("utf-8"))
                    reply_path.write_text(reply(requests[-1]), "utf-8")
            time.sleep(0.02)
    return running.result(), requests


def test_each_prompt_gets_one_file_and_each_call_its_own_answer(options):
    answers, requests = with_replier(options, lambda: ask_together(options, CALLS))
    assert answers == [answer_to(*call) for call in CALLS]
    assert sorted((text.count("Be brief."), text.count("Be kind.")) for text in requests) == [(0, 1), (1, 0)]
    assert not re.search("Question|Be brief", (options.recorded / "task.jsonl").read_text())


def test_a_replay_needs_no_reply_and_no_batch(options):
    with_replier(options, lambda: ask_together(options, CALLS))
    options.replay, options.work = True, options.work / "elsewhere"
    with FrontierAgent(options, "task", len) as agent:
        reply = ask(agent, "Be kind.", "Question 7?")
    assert reply["choices"][0]["message"]["content"] == "BE KIND.\nQUESTION 7?"
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (8 + 11, 20)
    assert not options.work.exists()
    with FrontierAgent(options, "task", len) as agent:
        ask(agent, "Be kind.", "Another question?")
    with pytest.raises(BenchmarkError, match="no recorded reply"):
        agent.check_answered()


def test_a_run_uses_what_another_has_recorded_since_it_started(options):
    with FrontierAgent(options, "task", len) as earlier:
        with_replier(options, lambda: ask_together(options, CALLS[:2]))
        _, requests = with_replier(options, lambda: ask(earlier, *CALLS[0]))
    assert requests == []


def test_cases_that_a_reply_leaves_out_or_unclosed_are_asked_again(options):
    replies = iter([lambda request: "No.", lambda request: whole_reply(request).replace("</answer>", "", 1)])
    answers, requests = with_replier(
        options, lambda: ask_together(options, CALLS[:5]), lambda request: next(replies, whole_reply)(request)
    )
    assert answers == [answer_to(*call) for call in CALLS[:5]]
    assert [len(inputs_of(request)) for request in requests] == [5, 5, 1]


def test_long_cases_are_spread_over_files(options):
    calls = [("Be brief.", f"{number} {'x' * 20_000}") for number in range(6)]
    answers, requests = with_replier(options, lambda: ask_together(options, calls))
    assert answers == [answer_to(*call) for call in calls]
    assert sorted(len(inputs_of(request)) for request in requests) == [2, 4]


def scores_of(task, cases, server, folder):
    settings = {"models": {"task": server.model("model")}, "model": "task", "run": {"concurrency": server.concurrency}}
    write_experiment(task, folder, Split(cases, []), cases={"path": "train.jsonl", "holdout": 0}, **settings)
    result = run_command(folder, "eval", program=promptvet_without_mlflow()).result
    return {case["id"]: case["score"] for case in result["cases"]}


def test_the_agent_is_shown_no_expected_answer(options, tmp_path):
    cases = [{"id": "a", "input": "Price?", "expected": "73.19"}, {"id": "b", "input": "Cost?", "expected": "41.87"}]
    with FrontierAgent(options, "formula", len) as agent:
        scores, requests = with_replier(
            options,
            lambda: scores_of("formula", cases, agent, tmp_path / "run"),
            lambda request: "<answer 1>73.19</answer><answer 2>73.19</answer>",
        )
    assert scores == {"a": 1, "b": 0}
    assert not re.search("73.19|41.87", "".join(requests))


def test_the_judge_gets_one_file_with_the_rubric_once_and_the_agent_never_sees_it(options, tmp_path):
    def reply(request):
        if "<rubric>" not in request:
            return whole_reply(request)
        return "".join(
            f"<answer {number}><reasoning>Why.</reasoning><verdict>{'pass' if 'OSLO' in output else 'fail'}</verdict>"
            "</answer>"
            for number, output in re.findall(r"<input (\d+)>.*?<output>(.*?)</output>", request, re.DOTALL)
        )

    cases = [{"id": city, "input": f"I lost my card in {city}."} for city in ("Oslo", "Lima")]
    with FrontierAgent(options, "support-replies", len) as agent:
        scores, requests = with_replier(
            options, lambda: scores_of("support-replies", cases, agent, tmp_path / "run"), reply
        )
    assert scores == {"Oslo": 1, "Lima": 0}
    assert [request.count("house policy") for request in requests] == [0, 1]
