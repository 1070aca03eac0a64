"""What holds on every way to reach a model over HTTP."""

import asyncio
import json

import pytest

from models.wires import HELLO, ROUTES, SIGNATURE, THINKING, complete
from promptvet.errors import CaseError, EvaluationError, TimedOut, Transient
from support import Raw, stored_text, tickets
from timing import TIMES_OUT, with_instant_time_outs

TOOLS = {"tools": [{"name": "look", "result": "found it"}, {"name": "ask", "result": "asked"}]}


def use(project, model, cases=1, **settings):
    project.write("train.jsonl", tickets(range(cases)))
    project.configure(models={"main": model}, **settings)


def looks_then_answers(route):
    def script(request):
        has_looked = "found it" in json.dumps(request)
        return route.reply("billing") if has_looked else route.reply(calls=["look", "ask"])

    return script


def test_signed_thinking_goes_back_with_the_tools_results(project, server, route, serve):
    use(project, serve(looks_then_answers(route)), agent=TOOLS)
    assert project.eval().json["summary"]["score"] == 1
    follow_up = json.dumps(server.requests[-1])
    assert SIGNATURE in follow_up
    assert '"index"' not in follow_up
    assert "promptvet" not in follow_up


def test_signed_thinking_goes_back_from_the_cache_too(project, server, route, serve):
    use(project, serve(looks_then_answers(route)), agent=TOOLS | {"max_steps": 1})
    project.eval()
    project.configure(agent=TOOLS)
    assert project.eval().json["spent"]["cached"] == 1
    assert SIGNATURE in json.dumps(server.requests[-1])


def test_signed_thinking_goes_back_in_a_later_turn(project, server, route, serve):
    use(project, serve(looks_then_answers(route)), agent=TOOLS, history="own")
    turns = [{"input": "Who takes this?", "expected": "billing"}, {"input": "Are you sure?", "expected": "billing"}]
    project.write("train.jsonl", [{"turns": turns}])
    project.eval()
    assert "Are you sure?" in json.dumps(server.requests[-1])
    assert SIGNATURE in json.dumps(server.requests[-1])


def test_thinking_is_in_no_transcript(project, route, serve):
    use(project, serve(looks_then_answers(route)), agent=TOOLS)
    (case,) = project.eval().json["cases"]
    assert [each["role"] for each in case["messages"]] == ["assistant", "tool", "tool", "assistant"]
    assert THINKING not in json.dumps(case)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "look"}}])
def test_only_the_first_step_is_forced_to_call_a_tool(project, server, route, serve, choice):
    use(project, serve(looks_then_answers(route)), agent=TOOLS, params={"tool_choice": choice})
    project.eval()
    first, second = (json.dumps(each.get("tool_choice") or each["toolConfig"]) for each in server.requests[-2:])
    assert "auto" not in first.lower()
    assert "auto" in second.lower()


@pytest.mark.parametrize(
    ("params", "word"),
    [
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}}, "required"),
        ({"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, "ANY"),
        ({"tool_config": {"function_calling_config": {"mode": "ANY"}}}, "ANY"),
    ],
)
def test_a_vendors_own_way_to_force_a_call_holds_for_the_first_step_only(project, server, params, word):
    server.script = looks_then_answers(ROUTES["base_url"])
    use(project, project.model("main"), agent=TOOLS, params=params)
    project.eval()
    assert [word in json.dumps(each) for each in server.requests] == [True, False]


def test_a_reply_gives_its_answer_and_all_that_was_billed(route, serve):
    reply = complete(serve(lambda request: route.reply("账单\u2028billing")))
    assert reply.output == "账单\u2028billing"
    assert (reply.input_tokens, reply.output_tokens) == (10, 7)
    assert not reply.truncated


def test_a_reply_that_reached_its_limit_is_flagged(route, serve):
    assert complete(serve(lambda request: route.reply("bill", finish=route.cut_short))).truncated


def test_a_blocked_reply_is_a_paid_error(route, serve):
    with pytest.raises(CaseError, match="refused") as raised:
        complete(serve(lambda request: route.reply("bill", finish=route.blocked)))
    assert raised.value.answered
    assert raised.value.tokens == (10, 7)


@pytest.mark.parametrize("finish", ["error", "insufficient_system_resource", "network_error"])
def test_a_reply_that_the_provider_broke_off_is_no_answer(route, serve, finish):
    with pytest.raises(Transient, match=finish) as raised:
        complete(serve(lambda request: route.reply("billing", finish=finish)))
    assert raised.value.tokens == (10, 7)


@pytest.mark.parametrize(
    "body", ["", " \n", "{}", "[]", "null", "<html>", {"choices": [], "candidates": []}, {"choices": [{"message": {}}]}]
)
def test_a_blank_200_is_tried_again(serve, body):
    with pytest.raises(Transient):
        complete(serve(lambda request: Raw(200, body)))


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"code": 502, "message": "Upstream failed"}, Transient),
        ({"code": 402, "message": "Top up"}, EvaluationError),
        ({"code": "context_length_exceeded", "message": "Shorten it"}, CaseError),
    ],
)
def test_an_error_inside_a_200_counts_as_what_it_says(serve, error, kind):
    with pytest.raises(kind, match=error["message"]):
        complete(serve(lambda request: Raw(200, {"error": error})))


def test_moderation_of_one_input_is_that_cases_error(project, route, serve):
    flagged = Raw(403, {"error": {"code": 403, "message": "This model requires moderation. Your input was flagged."}})
    use(project, serve(lambda r: flagged if "number 0 " in json.dumps(r) else route.reply("billing")), cases=10)
    errors = [case["id"] for case in project.eval().json["cases"] if case["error"]]
    assert errors == ["t000"]


@pytest.mark.parametrize(
    "message", ["`flavour` is deprecated for this model.", "Your credit balance is too low to access the API."]
)
def test_a_fault_that_every_case_will_meet_stops_the_run_and_is_named(project, serve, message):
    refused = []
    model = serve(lambda request: refused.append(request) or Raw(400, {"error": {"message": message}}))
    use(project, model, cases=10, params={"flavour": 9}, run={"concurrency": 1})
    ran = project.eval()
    assert ran.code == 3
    assert message in " ".join(ran.err.split())
    assert len(refused) == 1


@pytest.mark.parametrize(
    ("throttle", "seconds"),
    [
        (Raw(429, headers={"retry-after-ms": "1500", "retry-after": "2"}), 1.5),
        (Raw(429, {"error": {"message": "Quota exceeded.", "details": [{"retryDelay": "37s"}]}}), 37),
    ],
)
def test_a_throttle_gives_the_wait_that_the_provider_asks_for(serve, throttle, seconds):
    with pytest.raises(Transient) as raised:
        complete(serve(lambda request: throttle))
    assert raised.value.throttled
    assert raised.value.retry_after == seconds


def test_a_throttle_that_outlasts_the_usual_tries_is_waited_out_with_a_line_that_says_so(project, route, serve):
    words = "You exceeded your current quota of input tokens per minute. Reduce the prompt length."
    throttles = [Raw(429, {"error": {"message": words}}, {"retry-after-ms": "1"})] * 15
    use(project, serve(lambda request: throttles.pop() if throttles else route.reply("billing")))
    ran = project.eval()
    assert ran.json["summary"]["score"] == 1
    assert ran.err.count("is throttled") == 1


def test_a_model_has_its_own_time_limit(serve, never_answers):
    with pytest.raises(TimedOut, match=r"0\.05 s"):
        complete(serve(never_answers) | {"timeout_s": 0.05})


def test_time_outs_count_against_the_cap_in_dollars(project, serve, monkeypatch):
    with_instant_time_outs(monkeypatch)
    sent = []
    model = serve(lambda request: sent.append(request) or TIMES_OUT) | {"price": {"input": 0, "output": 1000}}
    is_unbounded = "qwq" in model["name"]
    use(project, model, params={"max_tokens": 99}, budget={"usd": 0.25 + 65.8 * is_unbounded})
    assert project.eval().code == 3
    assert len(sent) == 2


def test_a_models_headers_are_sent_with_variables_filled_in(server, route, serve, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", "abc")
    headers = {"X-Team": "search", "X-Gateway": "Bearer ${GATEWAY_TOKEN}"}
    complete(serve(lambda request: route.reply("hi")) | {"headers": headers})
    assert server.requests[-1].headers["X-Team"] == "search"
    assert server.requests[-1].headers["X-Gateway"] == "Bearer abc"


@pytest.mark.parametrize("status", [200, 400, 401])
def test_a_header_that_an_error_quotes_is_neither_shown_nor_stored(project, serve, status):
    model = serve(lambda request: Raw(status, {"error": {"message": f"Invalid: {request.headers['X-Gateway']}"}}))
    use(project, model | {"headers": {"X-Gateway": "Bearer opensesame"}})
    ran = project.eval()
    stored = stored_text(project.folder / ".promptvet")
    assert "Invalid" in ran.out + ran.err
    # The search reaches the journal, which holds a case's error. After a 401 it holds only the run's record.
    assert ('"kind":"eval"' if status == 401 else "Invalid: Bearer") in stored
    assert "opensesame" not in f"{ran.out} {ran.err} {stored}"


def test_a_time_limit_or_header_does_not_change_which_replies_are_reused(project, route, serve):
    use(project, model := serve(lambda request: route.reply("billing")))
    project.eval()
    use(project, model | {"timeout_s": 9, "headers": {"X-Team": "search"}})
    assert project.eval().json["spent"]["cached"] == 1


def test_a_vendors_own_parameter_is_passed_through(server, route, serve):
    complete(serve(lambda request: route.reply("hi")), HELLO, labels={"cost_centre": "search"})
    request = server.requests[-1]
    assert request.get("additionalModelRequestFields", request)["labels"] == {"cost_centre": "search"}


@pytest.mark.parametrize("finish", ["ESCALATION", "schema_enforcement_failed", "SOMETHING_NEW"])
def test_an_ending_that_is_not_known_to_be_good_is_one_paid_error(project, server, route, serve, finish):
    asked = []
    use(project, serve(lambda request: asked.append(1) or route.reply("billing", finish=finish)))
    result = project.eval().json
    assert (result["summary"]["errors"], result["spent"]["output_tokens"], len(asked)) == (1, 7, 1)


def test_a_reply_that_gemini_would_continue_is_cut_short_and_costs_one_request(server, monkeypatch):
    replies = [ROUTES["gemini"].reply("lling"), ROUTES["gemini"].reply("bi", finish="CONTINUATION")]
    replies[1].body["candidates"][0]["continuationToken"] = SIGNATURE
    assert complete(ROUTES["gemini"].serve(server, monkeypatch, lambda request: replies.pop())).truncated
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [429, 500, None])
def test_one_try_is_one_request(serve, status):
    asked = []
    with pytest.raises(Transient):
        complete(serve(lambda request: asked.append(1) or Raw(status)))
    assert len(asked) == 1


def test_a_reply_without_counts_has_none(route, serve):
    def script(request):
        reply = route.reply("hi")
        if isinstance(reply.body, str):
            return Raw(body=reply.body.replace("usage", "other"))
        return Raw(body={name: value for name, value in reply.body.items() if "usage" not in name})

    reply = complete(serve(script))
    assert (reply.output, reply.input_tokens, reply.output_tokens) == ("hi", None, None)


def test_a_call_works_inside_a_running_event_loop(route, serve):
    async def cell():
        return complete(serve(lambda request: route.reply("hi"))).output

    assert asyncio.run(cell()) == "hi"
