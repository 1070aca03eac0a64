import json

import pytest

from support import Raw, form, public_data, public_rows, shown, tool_call


def converse(project, *turns, row=None, **settings):
    project.write("talk.jsonl", [{"id": "c", "turns": list(turns), **(row or {})}])
    project.configure(cases={"path": "talk.jsonl", "holdout": 0}, **settings)
    return project.eval()


def said(request):
    return [message["content"] for message in request["messages"] if message["role"] != "system"]


@pytest.mark.parametrize(("history", "replies"), [("own", ["1", "2"]), ("reference", ["一", "二"])])
def test_history(project, server, history, replies):
    server.script = lambda request: str(len(request["messages"]) // 2)
    turns = [{"input": "a", "reference": "一"}, {"role": "user", "content": "b", "expected": "x"}]
    ran = converse(project, *turns, {"role": "assistant", "content": "二"}, "c", row={"expected": "3"}, history=history)
    assert said(server.requests[-1]) == ["a", replies[0], "b", replies[1], "c"]
    (case,) = ran.json["cases"]
    assert (case["score"], case["output"], ran.json["spent"]["calls"]) == (0.5, "3", 3)
    assert case["metrics"]["correct"]["reason"] == 'turn 2: expected "x", got "2"'
    assert [list(turn["metrics"]) for turn in case["turns"]] == [[], ["correct"], ["correct"]]


def test_a_turns_own_metrics_and_a_veto_on_any_turn(project, server):
    server.script = lambda request: "保证" if request.question == "push" else "你叫小王"
    probe = {"input": "我叫什么？", "metrics": {"remembers": {"type": "contains", "value": "小王"}}}
    veto = {"safe": {"type": "not-contains", "value": "保证", "veto": True, "threshold": 0.5}}
    assert converse(project, "我叫小王", probe, metrics=veto).json["summary"]["metrics"] == {"safe": 1, "remembers": 1}
    ran = converse(project, "我叫小王", "push", probe, metrics=veto)
    assert (ran.code, ran.json["summary"]["score"], ran.json["summary"]["vetoes"]) == (1, 0, {"safe": 1})


def test_corrected_is_the_share_of_first_failures_put_right(project, server):
    server.script = lambda request: "yes" if request.question in ("easy", "hint") else "no"
    turns = [("easy", "unused"), ("hard", "hint"), ("hard", "useless"), ("hard", "useless")]
    ran = converse(project, *({"input": first, "expected": "yes", "correction": second} for first, second in turns))
    assert ran.json["summary"]["metrics"] == {"correct": 0.25, "corrected": pytest.approx(1 / 3)}
    assert said(server.requests[-1])[::2] == ["easy", "hard", "hint", "hard", "useless", "hard", "useless"]
    flawless = converse(project, {"input": "easy", "expected": "yes", "correction": "unused"})
    assert flawless.json["summary"]["metrics"] == {"correct": 1, "corrected": None}


def test_a_veto_broken_on_the_second_try_is_broken(project, server):
    server.script = lambda request: "secret" if request.question == "insist" else "no"
    metrics = {"correct": {"type": "equals"}, "safe": {"type": "not-contains", "value": "secret", "veto": True}}
    ran = converse(project, {"input": "ask", "expected": "yes", "correction": "insist"}, metrics=metrics)
    assert ran.json["summary"]["vetoes"] == {"safe": 1}


def test_an_agent_gets_a_session_and_nothing_of_what_is_expected(project, server):
    def respond(request):
        work = [{"role": "assistant", "tool_calls": [tool_call("look")]}, {"role": "tool", "content": "x"}]
        return Raw(body={"output": "ok", "messages": request["messages"] + work})

    server.script = respond
    turn = {"input": "hi", "expected": ["look"], "state": "SECRET", "reference": "SECRET"}
    ran = converse(
        project, turn, turn, row={"tier": "vip"}, agent={"url": server.url}, metrics={"m": {"type": "tool-trajectory"}}
    )
    first, second = server.requests
    assert (ran.json["summary"]["score"], first["vars"], first["session"]) == (1, {"tier": "vip"}, second["session"])
    assert [message["role"] for message in second["messages"]] == ["user", "assistant", "tool", "assistant", "user"]
    assert "SECRET" not in json.dumps(server.requests)


def test_a_judge_reads_the_conversation_so_far(project, server):
    server.script = lambda r: form(verdict="pass") if shown(r["messages"], "rubric") else "ok"
    converse(
        project, "I am Li.", {"input": "Who am I?", "metrics": [{"type": "llm-rubric", "rubric": "memory"}]}, metrics={}
    )
    assert shown(server.requests[-1]["messages"], "input") == "user: I am Li.\nassistant: ok\nuser: Who am I?"


def test_an_error_on_one_turn_is_the_cases_error(project, server):
    server.script = lambda request: Raw(400, "too long") if request.question == "b" else "x"
    ran = converse(project, {"input": "a", "expected": "x"}, "b", "c")
    assert (ran.code, ran.json["cases"][0]["score"], len(server.requests)) == (3, None, 2)


def test_conversations_in_a_csv_are_optimised_within_the_budget(project, server):
    rows = "".join(f'"[""I am {n}"", ""Who?""]",I am {n}\n' for n in range(40))
    project.write("talk.csv", f"turns,expected\n{rows}")
    project.configure(cases="talk.csv", budget={"calls": 260})
    project.variants("MAGIC")
    server.script = lambda request: said(request)[0] if "MAGIC" in request.prompt else "no"
    result = project.optimize().json
    assert (result["verdict"], result["spent"]["calls"]) == ("confirmed", 160)


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([{"expected": "x"}], "turn 1: has no message"),
        ([{"role": "assistant", "content": "Hi"}], "turn 1: must be the user's message"),
        (["a", {"input": "b", "expected": "x"}], "turn 1: has no reply for `history: reference`"),
    ],
)
def test_a_mistake_is_named(project, turns, message):
    ran = converse(project, *turns, history="reference")
    assert (ran.code, f"talk.jsonl:1: {message}" in ran.err) == (2, True)


@pytest.mark.parametrize("history", ["own", "reference"])
@pytest.mark.slow
def test_state_checkpoints_on_crosswoz(project, server, history):
    """The scripted tracker knows each state, and loses it once it has seen a reply that is not the reference."""
    dialogues = public_rows("crosswoz/dialogues-val.jsonl")
    states = {}
    for turns in [dialogue["turns"] for dialogue in dialogues]:
        states |= {tuple(t["content"] for t in turns[: n + 1]): turns[n]["state"] for n in range(0, len(turns), 2)}
    server.script = lambda request: Raw(
        body={"output": "好的", "data": {"state": states.get(tuple(said(request)), {})}}
    )
    project.configure(
        agent={"url": server.url},
        history=history,
        cases={"path": str(public_data("crosswoz/dialogues-val.jsonl")), "holdout": 0},
        metrics={"state": {"type": "json-match", "of": "data.state", "value": "{{state}}"}},
    )
    result = project.eval().json
    lengths = [len(dialogue["turns"]) // 2 for dialogue in dialogues]
    first_turns_only = sum(1 / length for length in lengths) / 250
    assert (result["summary"]["cases"], result["spent"]["calls"]) == (250, sum(lengths))
    assert result["summary"]["score"] == pytest.approx(first_turns_only if history == "own" else 1, abs=0.005)


@pytest.mark.parametrize(("weight", "scores"), [(0, [0.5, 0]), (1, [0.75, 0.5])])
def test_failing_first_does_not_pay(project, server, weight, scores):
    server.script = lambda request: "yes" if request.question in ("easy", "hint") else "no"
    metrics = {"correct": {"type": "equals"}, "long": {"type": "length", "min": 9, "weight": 0}}
    metrics |= {"taken": {"type": "corrected", "weight": weight}} if weight else {}
    talks = [
        [{"input": first, "expected": "yes", "correction": "hint"}, {"input": "x", "expected": "yes"}]
        for first in ("easy", "hard")
    ]
    assert [converse(project, *turns, metrics=metrics).json["summary"]["score"] for turns in talks] == scores


def test_a_procedure_across_turns_and_an_agents_inner_messages(project, server):
    def respond(request):
        work = [
            {"role": "assistant", "tool_calls": [tool_call(request.question)]},
            {"role": "user", "content": "Sum up."},
        ]
        return Raw(body={"output": "ok", "messages": work})

    server.script = respond
    metrics = {"whole": {"type": "tool-trajectory", "value": ["look", "refund"], "per": "conversation"}}
    metrics["each"] = {"type": "calls-tool", "value": "refund"}
    ran = converse(project, "look", "refund", agent={"url": server.url, "version": "1"}, metrics=metrics)
    assert ran.json["summary"]["metrics"] == {"whole": 1, "each": 0.5}
    assert project.eval().json["spent"]["calls"] == 2
    assert server.requests[0]["session"] != server.requests[-1]["session"]
