"""What the proposer model is shown, and what comes of its replies."""

import pytest

from promptvet.search.proposers.rewriting import CHANGE
from searching import is_proposer, learns_from_turns, with_proposer
from support import Raw, calling, public_rows, right_when, shown, tickets, tool_call

magic_is_right = right_when(lambda request: "MAGIC" in request.prompt or request.number % 2)


def asked(server):
    return [request for request in server.requests if is_proposer(request)]


@pytest.fixture
def project(project):
    """One request at a time, so that the first and the last are always the same ones."""
    project.configure(run={"concurrency": 1})
    return project


def section(request, name):
    return shown(request["messages"], name) or ""


def test_it_is_shown_the_cases_that_are_not_blind_and_all_that_the_run_knows(project, server):
    tool = {"name": "look_up", "parameters": {"type": "object", "properties": {"order_number": {"type": "string"}}}}
    polite = {"type": "not-contains", "value": "stupid", "veto": True}
    project.configure(
        agent={"tools": [tool | {"result": "it was sent on Monday"}]},
        metrics=project.settings["metrics"] | {"polite": polite},
        search={"guidance": "Never name a rival."},
    )

    def agent(request):
        if request["messages"][-1]["role"] == "tool":
            return "unsure"
        return request.label if request.number % 2 else calling(tool_call("look_up", {"order_number": "A1"}))

    with_proposer(project, lambda request: "", agent)
    project.optimize()
    first = asked(server)[0]
    read = [n for n in range(40) if f"ticket number {n} " in section(first, "cases")]
    assert len(read) == 27
    assert section(first, "cases").count(" passes>") == sum(n % 2 for n in read)
    assert section(first, "cases").count(" fails>") == sum(n % 2 == 0 for n in read)
    for text in ('called: look_up({"order_number": "A1"})', "tool: it was sent on Monday", "failed correct:"):
        assert text in section(first, "cases")
    for text in ("Never name a rival.", "openai/main", "stupid", "order_number", "system message"):
        assert text in section(first, "agent")
    assert f'{sum(n % 6 == 0 for n in read)} expect "billing" and got "unsure"' in section(first, "overview")


def test_it_is_not_shown_the_metrics_of_a_held_out_case(project, server):
    own = lambda n: [{"type": "not-contains", "value": f"secret{n}"}]  # noqa: E731
    project.write("train.jsonl", tickets(range(40), metrics=own))
    project.write("holdout.jsonl", tickets(range(100, 140), metrics=own))
    with_proposer(project, lambda request: "MAGIC", magic_is_right)
    project.optimize()
    assert "secret39" in str(asked(server))
    assert "secret100" not in str(asked(server))


def test_it_is_shown_what_an_attempt_that_lost_fixed_and_broke_and_is_never_asked_the_same_twice(project, server):
    # With so few failures no case is blind.
    agent = right_when(lambda request: "MAGIC" in request.prompt or request.number % 20)

    def terse(request):
        return "no" if request.number % 20 else request.label

    with_proposer(
        project,
        lambda request: "MAGIC" if "Attempt 1 lost" in request.question else "Be terse.",
        lambda request: terse(request) if "terse" in request.prompt else agent(request),
    )
    assert project.optimize().json["winner"]["prompts"]["main"] == "MAGIC"
    past = section(asked(server)[-1], "earlier_attempts")
    assert "It fixed 2: 1, 21" in past
    assert '(it answered "no")' in past
    assert "Be terse." in past
    assert len({request.question for request in asked(server)}) == len(asked(server)) >= 3


def test_attempts_are_forgotten_once_the_instruction_has_changed(project, server):
    replies = iter(["MAGIC", "Be terse.", "Be brief.", "Be short."])
    with_proposer(
        project,
        lambda request: next(replies, "Be curt."),
        right_when(lambda request: request.number % (4 if "MAGIC" in request.prompt else 2)),
    )
    project.optimize()
    after_a_win, after_a_loss = (asked(server)[n] for n in (2, 4))
    assert "attempt" not in after_a_win.question
    assert "Do not repeat an attempt that lost." in after_a_loss.question
    past = section(after_a_loss, "earlier_attempts")
    assert [text for text in ("Be terse.", "Be brief.", "Be short.") if text in past] == ["Be brief.", "Be short."]


def test_the_best_instruction_is_tried_with_examples(project, server):
    project.write("prompt.yaml", [{"role": "system", "content": "Route the ticket."}])
    project.configure(prompt="prompt.yaml", search={"examples": 6})
    with_proposer(
        project, lambda request: "MAGIC", lambda r: magic_is_right(r) if r.number % 4 else learns_from_turns(r)
    )
    result = project.optimize().json
    assert result["winner"]["holdout"]["score"] == 1
    assert [lesson["proposer"] for lesson in result["learned"]][:2] == ["rewrite", "examples"]


def test_the_result_explains_the_winner_and_names_suspect_labels(project, server):
    rows = tickets(range(40))
    rows[4]["expected"] = "returns"
    project.write("train.jsonl", rows)
    reply = "<findings>The labels were missing.</findings><suspects>5: it is about a parcel\n2: odd</suspects>\nMAGIC"
    with_proposer(project, lambda request: f"{reply} {len(request.question)}", magic_is_right)
    result = project.optimize().json
    (lesson,) = result["learned"]
    assert (lesson["findings"], lesson["broke"]) == ("The labels were missing.", [])
    assert lesson["fixed"] == [f"t{n:03}" for n in range(0, 40, 2) if n != 4]
    assert [(suspect["id"], suspect["why"]) for suspect in result["suspects"]] == [("t004", "it is about a parcel")]
    out = project.run("show").out
    assert "The labels were missing." in out
    assert "it is about a parcel" in out


def test_replies_that_cannot_be_used_are_reported(project):
    with_proposer(project, lambda request: "<new_instruction>unfinished", magic_is_right)
    assert "replies could not be used" in " ".join(project.optimize().json["reasons"])


def largest_request_tokens(server):
    return max(len((request.prompt + request.question).encode()) for request in asked(server)) / 3


@pytest.mark.parametrize("tokens", [2000, 20_000])
def test_long_cases_are_read_in_groups_or_sampled_and_every_request_fits(project, server, tokens):
    rows = [row | {"input": row["input"] + " 很长的背景" * 660} for row in tickets(range(1000, 1300))]
    project.write("train.jsonl", rows)
    project.configure(search={"examples": 0, "proposer_tokens": tokens})
    with_proposer(project, lambda r: "Noted." if "Write no instruction yet" in r.question else "MAGIC", magic_is_right)
    assert project.optimize().json["verdict"] == "confirmed"
    assert largest_request_tokens(server) <= tokens
    last = asked(server)[-1]
    assert section(last, "findings_from_other_cases").count("Noted.") == (5 if tokens > 2000 else 0)
    assert section(last, "cases").count("output: unsure\nexpected: ") == section(last, "cases").count(" fails>") > 0


@pytest.mark.slow
def test_every_request_about_tau_bench_s_transcripts_fits(project, server):
    trials = [row for n in (0, 1) for row in public_rows(f"tau-bench/gpt-4o-airline-trial{n}.jsonl")]
    project.configure(agent={"url": server.url}, search={"examples": 0})
    project.write("train.jsonl", tickets(range(200, 300)))

    def agent(request):
        return Raw(body={"output": "done", "messages": trials[request.number % 100]["messages"]})

    with_proposer(project, lambda request: "Try harder.", agent)
    project.optimize()
    assert largest_request_tokens(server) <= 50_000
    assert "called: get_user_details" in section(asked(server)[0], "cases")


def test_a_request_that_is_too_long_for_the_proposer_is_made_smaller(project, server):
    project.write("train.jsonl", [row | {"input": row["input"] + " and so on" * 40} for row in tickets(range(40))])
    too_long = Raw(400, {"error": {"message": "maximum context length exceeded", "code": "context_length_exceeded"}})
    with_proposer(project, lambda request: too_long if len(request.question) > 8000 else "MAGIC", magic_is_right)
    assert project.optimize().json["verdict"] == "confirmed"


def test_for_cost_a_shorter_prompt_must_keep_the_labels(project, server):
    project.write("prompt.md", "Route the ticket, with great care, to billing, shipping or returns.")
    project.configure(search={"examples": 0, "goal": "cost"})
    with_proposer(project, lambda request: "Route to billing or returns.", right_when(lambda request: True))
    ran = project.optimize()
    assert ran.json["verdict"] == "unchanged"
    assert 'loses the label "shipping"' in ran.err


@pytest.mark.parametrize(
    ("reply", "change"),
    [
        ("<findings>Long.</findings><what_changed>Lists the teams.</what_changed>\nMAGIC", "Lists the teams."),
        ("<findings>Long.</findings><rule>MAGIC</rule>", 'adds "MAGIC"'),
        ("<findings>Long.</findings>\nMAGIC", 'now says "MAGIC"'),
        (f"{CHANGE}\nMAGIC", 'now says "MAGIC"'),
    ],
)
def test_a_trial_says_what_changed(project, reply, change):
    with_proposer(project, lambda request: reply, magic_is_right)
    assert [lesson["change"] for lesson in project.optimize().json["learned"]] == [change]


def test_findings_are_asked_for_in_the_language_of_the_prompt(project, server):
    project.write("prompt.md", "把工单分到正确的团队。")
    with_proposer(project, lambda request: "", magic_is_right)
    project.optimize()
    assert "all of it in Chinese:\n<findings>" in asked(server)[0].question
