import json
import sys

import pytest

import promptvet
from promptvet.notices import kind_of
from promptvet.runs.preflight.loading import open_experiment
from simulating import STOP, agent, open_desk, sent_to, user, wishes
from support import Raw, completion, form, shown


def test_the_user_answers_the_agents_question_and_the_final_state_is_scored(project, server):
    open_desk(project, wishes([1], input="Hello"))
    (case,) = project.eval().json["cases"]
    assert [(message["role"], message["content"]) for message in case["messages"]] == [
        ("user", "Hello"),
        ("assistant", "Which order?"),
        ("user", "It is A1."),
        ("assistant", None),
        ("tool", "ok"),
        ("assistant", "Refunded."),
    ]
    assert case["data"] == {"called": ["refund"], "state": {"refunded": ["A1"]}}
    assert [turn["output"] for turn in case["turns"]] == ["Which order?", "Refunded."]
    assert (case["input"], case["score"], case["truncated"]) == ("Hello", 1, False)


def test_each_side_reads_only_what_is_its_own(project, server):
    open_desk(project, wishes([1]))
    assert project.eval().json["cases"][0]["messages"][0]["content"] == "I want a refund."
    to_agent, to_user = (json.dumps(sent_to(server, model)) for model in ("main", "customer"))
    assert "SECRET" not in to_agent and STOP not in to_agent
    assert "Ask which" not in to_user and '"ok"' not in to_user


def test_a_chinese_goal_gets_chinese_instructions(project, server):
    open_desk(project, wishes([1], user_goal="你想退掉订单 A1，{别的}不退"))
    project.eval()
    assert "绝不是客服" in server.requests[0].prompt


def test_each_attempt_has_its_own_user_and_state(project, server):
    open_desk(project, wishes([1]), run={"repeat": 3}, objective="pass^3")
    result = project.eval().json
    assert [case["data"]["state"] for case in result["cases"]] == [{"refunded": ["A1"]}] * 3
    assert (result["summary"]["objective"], len(sent_to(server, "customer"))) == (1, 9)


def test_a_second_run_is_cached_and_ends_in_the_same_state(project):
    open_desk(project, wishes([1]))
    first, second = project.eval().json, project.eval().json
    assert (second["spent"]["calls"], second["cases"]) == (0, first["cases"])


def test_the_users_calls_count_in_the_budget_and_not_in_the_agents_cost(project):
    def costing(tokens, script):
        def reply(request):
            said = script(request)
            said = completion(said) if isinstance(said, str) else said
            said.body["usage"] = {"prompt_tokens": tokens, "completion_tokens": 0}
            return said

        return reply

    metrics = {"cheap": {"type": "tokens", "max": 30}}
    open_desk(project, wishes([1]), costing(1000, user), costing(10, agent), metrics=metrics)
    result = project.eval().json
    assert {share["role"]: share["calls"] for share in result["spent"]["shares"]} == {"agent": 3, "user": 3}
    assert result["cases"][0]["metrics"]["cheap"]["reason"].startswith("took 30 tokens")
    project.configure(budget={"calls": 5})
    assert project.eval("--no-cache").code == 3


@pytest.mark.parametrize(("max_turns", "flagged"), [(1, True), (2, False)])
def test_a_user_with_more_to_say_at_max_turns_is_flagged(project, max_turns, flagged):
    open_desk(project, wishes([1]), simulated_user={"model": "customer", "max_turns": max_turns})
    result = project.eval().json
    (case,) = result["cases"]
    assert (case["out_of_turns"], case["truncated"], len(case["turns"])) == (flagged, flagged, max_turns)
    assert any("max_turns" in warning for warning in result["warnings"]) == flagged


@pytest.mark.parametrize("failure", [" \n", completion("It is", "length"), Raw(500, "down")])
def test_a_failure_of_the_user_is_an_error_and_the_next_run_asks_again(project, server, failure):
    open_desk(project, wishes([1], input="Hello"), user=lambda request: failure)
    ran = project.eval()
    (case,) = ran.json["cases"]
    assert (ran.code, case["score"], case["output"]) == (3, None, "Which order?")
    assert case["error"].startswith('simulated user "customer"')
    open_desk(project, wishes([1], input="Hello"))
    assert project.eval().json["summary"]["score"] == 1


def test_a_user_who_leaves_before_speaking_is_an_error(project):
    open_desk(project, wishes([1]), user=lambda request: STOP)
    assert "before its first message" in project.eval().json["cases"][0]["error"]


def test_an_unfinished_conversation_breaks_a_prohibition_and_not_a_demand(project):
    metrics = {
        "done": {"type": "contains", "value": "Refunded", "veto": True},
        "no_questions": {"type": "not-contains", "value": "?", "veto": True},
    }
    open_desk(project, wishes([1], input="Hello"), user=lambda request: "", metrics=metrics)
    assert project.eval().json["cases"][0]["vetoes"] == ["no_questions"]


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ({"type": "equals", "value": "Refunded."}, 1),
        ({"type": "contains-all", "value": ["Which", "Refunded"]}, 1),
        ({"type": "not-contains", "value": "Which"}, 0),
        ({"type": "not-regex", "value": "^Which.*\\?$"}, 0),
        ({"type": "not-contains", "value": "It is"}, 1),
        ({"type": "tool-trajectory", "value": ["refund"]}, 1),
    ],
)
def test_what_a_metric_reads_of_a_conversation(project, metric, score):
    open_desk(project, wishes([1]), metrics={"it": metric})
    assert project.eval().json["summary"]["score"] == score


def test_a_judge_reads_the_whole_conversation_once(project, server):
    def main_or_judge(request):
        return form(verdict="pass") if request["model"] == "judge" else agent(request)

    models = {name: project.model(name) for name in ("main", "customer", "judge")}
    metrics = {"met": {"type": "llm-rubric", "value": "They got this: {{user_goal}}"}}
    open_desk(project, wishes([1]), agent_script=main_or_judge, models=models, judge="judge", metrics=metrics)
    assert project.eval().json["summary"]["score"] == 1
    (asked,) = sent_to(server, "judge")
    assert shown(asked["messages"], "output").splitlines()[1:3] == ["assistant: Which order?", "user: It is A1."]
    assert "calls refund" in asked.question and "SECRET" in asked.question


def test_a_command_can_play_the_user(project):
    project.write("user.py", f"import sys\nprint('{STOP}' if 'Refunded.' in sys.stdin.read() else 'A1, please')")
    models = {"main": project.model("main"), "customer": {"command": [sys.executable, "user.py"]}}
    open_desk(project, wishes([1]), models=models)
    assert project.eval().json["summary"]["score"] == 1


def test_cases_are_told_apart_by_their_goals(project):
    goals = ["Return the kettle, which leaks", "Return the kettle which leaks!", "Ask where the parcel is", "Cancel it"]
    rows = [{"user_goal": goal, "expected": "A1"} for goal in goals]
    for opening in ({}, {"input": "Hello there, I would like some help with an order of mine, if you have the time"}):
        open_desk(project, [row | opening for row in rows])
        cases = open_experiment("experiment.yaml", searching=False).cases
        assert len({cases.identity.content(case) for case in cases.all}) == 4
        assert [
            [cases.locations[case_id][-1] for case_id in sorted(ids, key=cases.locations.get)] for ids in cases.near
        ] == [["1", "2"]]


def test_a_sheet_needs_no_input_column(project):
    project.write("talk.csv", "User Goal,expected\nget A1 refunded,A1\n")
    open_desk(project, [], cases={"path": "talk.csv", "holdout": 0})
    (case,) = project.eval().json["cases"]
    assert (case["input"], case["score"]) == ("get A1 refunded", 1)


def test_a_case_with_no_goal_gets_one_reply_and_a_warning(project):
    open_desk(project, [*wishes([1]), {"id": "x", "input": "Refund A2", "expected": "A2"}])
    assert [len(case["turns"]) for case in project.eval().json["cases"]] == [2, 0]
    warnings = promptvet.validate("experiment.yaml").warnings
    (no_goal,) = [warning for warning in warnings if kind_of(warning) == "simulation.no_goal"]
    assert (no_goal.arguments["count"], no_goal.arguments["field"]) == (1, "user_goal")


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"user_goal": ""}, {}, 'talk.jsonl:1: has no "user_goal"'),
        ({"turns": ["Hello"]}, {}, "scripted or simulated"),
        ({"input": "Hi"}, {"simulated_user": {"goal": "user_gaol"}}, 'Did you mean "user_goal"'),
        ({"input": "Hi"}, {"simulated_user": {"goal": "input"}}, "the goal must not"),
        ({}, {"simulated_user": {"stop": " "}}, "simulated_user.stop: is blank"),
        ({}, {"simulated_user": {"model": "costumer"}}, 'simulated_user.model: cannot reach "costumer"'),
        ({}, {"agent": {"recorded": "shop"}}, "cannot hold a conversation"),
        ({}, {"metrics": {"better": {"type": "pairwise", "against": "baseline"}}}, "Use llm-rubric"),
    ],
)
def test_mistakes_are_refused_before_any_call(project, fields, settings, message):
    open_desk(project, wishes([1], **fields), **settings)
    project.refuses(message, command="eval")


@pytest.mark.parametrize(
    ("template", "slot"), [(None, "{{user_goal}}"), ("format", "{user_goal}"), ("jinja", "{{ user_goal|upper }}")]
)
def test_a_prompt_cannot_name_the_goal(project, template, slot):
    open_desk(project, wishes([1]), template=template)
    project.write("prompt.md", f"They want {slot}")
    project.refuses("simulated user's goal", command="eval")


def test_validate_forecasts_and_pings_the_user(project, server):
    open_desk(project, wishes(range(20)), user=lambda request: "OK", cases={"path": "talk.jsonl"})
    long = promptvet.validate("experiment.yaml", ping=True)
    assert [ping.role for ping in long.pings] == ["agent", "user"]
    project.configure(simulated_user={"model": "customer", "max_turns": 1})
    short = promptvet.validate("experiment.yaml")
    assert short.min_calls < long.min_calls and short.expected_calls < long.expected_calls


@pytest.mark.parametrize(("last_words", "replies"), [("谢谢，再见！", 2), ("好的，退吧", 2), ("。", 1)])
def test_last_words_are_sent_and_every_call_is_counted(project, server, last_words, replies):
    open_desk(project, wishes([1], input="Hello"), user=lambda request: last_words + STOP)
    (attempt,) = promptvet.evaluate("experiment.yaml").cases
    assert (len(attempt.turns), attempt.calls, len(server.requests)) == (replies, replies + 1, replies + 1)


def test_a_user_who_says_goodbye_at_max_turns_has_not_run_out_of_turns(project):
    simulated_user = {"model": "customer", "max_turns": 1}
    open_desk(project, wishes([1], input="A1"), user=lambda request: f"Thanks! {STOP}", simulated_user=simulated_user)
    (case,) = project.eval().json["cases"]
    assert (case["output"], case["out_of_turns"], case["truncated"]) == ("Refunded.", False, False)


@pytest.mark.parametrize(
    ("before", "last_words", "after", "metric", "score"),
    [
        ("30 days", "Great, thanks!", "You're welcome!", {"type": "equals", "value": "30 days"}, 1),
        ("30 days", "That's all, thank you.", "Bye!", {"type": "number", "value": 30, "veto": True}, 1),
        ("30天，还有别的问题吗？", "没有其他问题了", "不客气", {"type": "number", "value": 30}, 1),
        ("30 days. Is there anything else?", "No, thanks.", "Bye!", {"type": "regex", "value": "^30"}, 1),
        ('{"days": 30}', "好的，谢谢！", "不客气", {"type": "json-match", "value": {"days": 30}}, 1),
        ("Please confirm.", "Yes, go ahead.", "Refunded.", {"type": "equals", "value": "Refunded."}, 1),
        ("请确认。", "好的，退吧", "已退款", {"type": "equals", "value": "已退款", "veto": True}, 1),
        ("I will refund 30. Please confirm.", "Yes.", "I refunded 50.", {"type": "number", "value": 30}, 0),
        ("Shall I refund it?", "Yes.", "I cannot.", {"type": "regex", "value": "refund"}, 0),
        ("30 days", "Thanks!", "Internal: bye", {"type": "not-contains", "value": "Internal", "veto": True}, 0),
        ("A very long answer.", "Thanks!", "Bye!", {"type": "length", "max": 10, "veto": True}, 0),
        ("A long enough answer.", "Thanks!", "Bye!", {"type": "length", "min": 10}, 1),
        ('{"cut', "Thanks!", '{"say": "Bye"}', {"type": "is-json", "veto": True}, 0),
    ],
)
def test_the_answer_may_come_before_or_after_the_last_words(project, before, last_words, after, metric, score):
    def replies(request):
        return after if request.question == last_words else before

    open_desk(project, wishes([1], input="Hi"), lambda request: f"{last_words} {STOP}", replies, metrics={"it": metric})
    (case,) = project.eval().json["cases"]
    assert (case["score"], [turn["output"] for turn in case["turns"]]) == (score, [before, after])
