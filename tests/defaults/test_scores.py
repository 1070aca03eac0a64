"""Scores are right under default settings: numbers, cells, conversations and slots."""

import csv
import io
import json
import subprocess

import pytest

from promptvet_metrics import Case, Transcript, build_metric
from support import completion, form, shown, tickets

STOP = "###DONE###"
QUESTION = [{"role": "system", "content": "Help."}, {"role": "user", "content": "Question: {{input}}"}]
PARTS = [{"type": "text", "text": "Where is"}, {"type": "text", "text": "my parcel?"}]


def score(kind, output, expected=None, messages=(), **fields):
    return (
        build_metric({"type": kind}).score(Case("c", "q", expected, fields), Transcript(output, list(messages))).value
    )


def tool_returned(value):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "1", "content": json.dumps({"total": value})}]


def use_cases(project, rows, name="cases.jsonl", **settings):
    """A CSV file is written as pandas writes it, with Python's `str` of each value."""
    if name.endswith(".csv"):
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)
        rows = text.getvalue()
    project.write(name, rows)
    project.server.script = lambda request: completion("ok")
    project.configure(cases={"path": name, "holdout": 0}, **settings)


def said(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


# --- Numbers ---


@pytest.mark.parametrize(
    ("text", "value", "fragment"),
    [
        ("需要两个半小时", 2.5, 2),
        ("一个半月", 1.5, 1),
        ("半小时", 0.5, 1),
        ("two and a half hours", 2.5, 2),
        ("an hour and a half", 1.5, 1),
        ("half a million", 500_000, 1_000_000),
        ("a million and a half", 1_500_000, 1_000_000),
        ("a quarter of a million", 250_000, 1_000_000),
        ("three quarters of it", 0.75, 3),
        ("It is 3/4.", 0.75, 4),
        ("1 1/2 cups", 1.5, 2),
        ("2½", 2.5, 2),
        ("四分之三", 0.75, 4),
        ("1.234,56", 1234.56, 56),
        ("1 234,56", 1234.56, 56),
        ("12,50 €", 12.5, 50),
        ("1,23,456", 123_456, 456),
        ("1.234.567", 1_234_567, 567),
    ],
)
def test_every_metric_reads_a_number_by_value_and_never_a_fragment(text, value, fragment):
    for number, mark in ((value, 1), (fragment, 0)):
        assert score("number", text, number) == mark
        assert score("number", str(number), text) == mark
        assert score("grounded-numbers", text, context=str(number)) == mark
        assert score("grounded-numbers", str(number), context=text) == mark
        assert score("tool-result-used", text, "total", tool_returned(number)) == mark


@pytest.mark.parametrize("text", ["1.234", "1,234"])
def test_an_ambiguous_number_matches_either_reading(text):
    for number, mark in ((1234, 1), (1.234, 1), (234, 0), (1, 0)):
        assert score("number", text, number) == mark
        assert score("grounded-numbers", text, context=[number]) == mark
        assert score("tool-result-used", text, "total", tool_returned(number)) == mark
    assert score("number", "$1,234", 1.234) == score("grounded-numbers", "1234", context=[1.234]) == 0


def test_a_slash_is_a_fraction_or_a_date():
    for other in ("0.75", "March 4", "3月4日"):
        assert score("grounded-numbers", other, context="3/4") == 1
    assert score("grounded-numbers", "3/4", context="3月4日") == score("grounded-numbers", "3/4", context="0.75") == 1
    assert score("grounded-numbers", "On the 4th, at 3:30", context="due 3/4，三点半") == 1


@pytest.mark.parametrize(("text", "value"), [("1/2000", 0.0005), ("1/1024", 2**-10), ("1001/1600", 0.625625)])
def test_a_fraction_of_large_numbers_is_read_by_value(text, value):
    assert (score("number", text, value), score("number", text, text.split("/")[1])) == (1, 0)


@pytest.mark.parametrize(
    ("context", "honest", "invented"),
    [
        ("30分钟送达", "半小时送达", "一个半小时送达"),
        ("保修6个月", "保修半年", "半小时送达"),
        ("保修18个月", "保修一年半", "保修两年半"),
        ("30 minutes", "half an hour", "It costs $0.50 an hour"),
        ("15 minutes", "a quarter of an hour", "half an hour"),
        ("内存 8/16GB", "有16GB版本", "有32GB版本"),
        ("Sale ends 3/15", "on the 15th", "on the 16th"),
        ("Sale ends 3/4", "on the 4th", "in 4 days"),
        ("Rated 4/5", "4 stars", "3 stars"),
        ("评分 4/5", "它有四星", "要5元"),
        ("Step 1/3", "This is step 1", "It takes 3 days"),
    ],
)
def test_a_number_in_other_words_is_grounded(context, honest, invented):
    assert [score("grounded-numbers", reply, context=context) for reply in (honest, invented)] == [1, 0]


# --- Cells ---


@pytest.mark.parametrize(
    "reply", ["{'output': 'ok', 'debug': 'Internal: x'}", "[{'type': 'tool_use', 'name': 'a', 'input': 'Internal'}]"]
)
def test_a_recorded_reply_is_never_read_as_a_python_literal(project, reply):
    metrics = {"quiet": {"type": "not-contains", "value": "Internal", "veto": True}}
    unused = dict.fromkeys(("prompt", "model", "models", "search", "proposer"))
    use_cases(project, [{"input": "q", "said": reply}], agent={"recorded": "said"}, metrics=metrics, **unused)
    (case,) = project.eval().json["cases"]
    if reply.startswith("{"):
        assert (case["output"], case["vetoes"]) == (reply, ["quiet"])
    else:
        assert case["score"] is None and "not JSON" in case["error"]


def test_a_cell_is_a_list_under_any_name_in_jinja(project, server):
    project.write("prompt.md", "{% set x = a %}{% for t in x %}<{{ t }}>{% endfor %} {% set y = b %}{{ y|length }}")
    use_cases(project, [{"input": "q", "expected": "ok"} | dict.fromkeys("ab", "['ab', 'c']")], template="jinja")
    project.eval()
    assert server.requests[0].prompt == "<ab><c> 2"


@pytest.mark.parametrize("cell", ["[Decimal('1.5')]", "['a' 'b' ... 'z']"])
@pytest.mark.parametrize("loop", ["{% set x = tags %}{% for t in x|sort %}{{ t }}{% endfor %}", "{{ tags|join }}"])
def test_a_loop_over_a_list_that_cannot_be_read_is_refused(project, cell, loop):
    project.write("prompt.md", f"Tags:\n{loop}")
    use_cases(project, [{"input": "q", "expected": "ok", "tags": cell}], template="jinja")
    project.refuses("prompt.md:2:", "cannot be read as a list", command="eval")


@pytest.mark.parametrize("cell", ["['ab', 'c']", "['ab' 'c']", "[np.str_('ab'), np.str_('c')]"])
def test_a_list_as_pandas_writes_it_is_a_list_in_jinja(project, server, cell):
    project.write("prompt.md", "{% for tag in a %}<{{ tag }}>{% endfor %} {{ b|length }} {{ c[:1]|join }} {{ d }}")
    use_cases(project, [{"input": "q", "expected": "ok"} | dict.fromkeys("abcd", cell)], "cases.csv", template="jinja")
    project.eval()
    assert server.requests[0].prompt == f"<ab><c> 2 ab {cell}"


def test_a_list_as_pandas_writes_it_is_a_list_to_metrics():
    assert score("contains-all", "a", "['a', 'b']") == 0.5
    assert score("json-match", '{"paid": true}', "{'paid': True}") == 1
    assert score("is-json", "{'paid': True}") == 0


def test_messages_as_pandas_writes_them_are_turns(project, server):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]
    use_cases(project, [{"input": turns, "expected": "ok"}], "cases.csv")
    project.eval()
    assert server.requests[0]["messages"][1:] == turns


# --- Conversations ---


def test_a_template_wraps_the_latest_message_and_earlier_turns_stay_turns(project, server):
    project.write("chat.yaml", QUESTION)
    use_cases(project, [{"turns": ["Hi", "And?"], "expected": "ok"}], prompt="chat.yaml")
    project.eval()
    assert list(map(said, server.requests)) == [
        [("system", "Help."), ("user", "Question: Hi")],
        [("system", "Help."), ("user", "Hi"), ("assistant", "ok"), ("user", "Question: And?")],
    ]


def test_a_message_in_parts_reaches_the_agent_and_the_judge_as_text(project, server):
    project.write("chat.yaml", QUESTION)
    rows = [{"input": [{"role": "user", "content": PARTS}]}]
    use_cases(project, rows, prompt="chat.yaml", metrics={"kind": {"type": "llm-rubric", "value": "Is kind."}})
    server.script = lambda request: completion(form(verdict="pass"))
    project.eval()
    assert server.requests[0].question == "Question: Where is\nmy parcel?"
    assert shown(server.requests[1]["messages"], "input") == "user: Where is\nmy parcel?"


def test_a_template_keeps_the_picture_in_a_message(project, server):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    project.write("chat.yaml", QUESTION)
    use_cases(
        project, [{"input": [{"role": "user", "content": [PARTS[0], picture]}], "expected": "ok"}], prompt="chat.yaml"
    )
    project.eval()
    assert server.requests[0].question == [{"type": "text", "text": "Question: Where is"}, picture]


@pytest.mark.parametrize("last_words", [f"Yes, go ahead. {STOP}", f"Yes, go ahead.\n\n**{STOP}**"])
def test_a_simulated_users_last_words_reach_the_agent(project, server, last_words):
    def script(request):
        if request["model"] == "customer":
            return last_words
        return "Refunded." if request.question == "Yes, go ahead." else "Shall I?"

    rows = [{"input": "Refund it", "user_goal": "Get a refund", "expected": "Refunded."}]
    models = {name: project.model(name) for name in ("main", "customer")}
    use_cases(project, rows, models=models, simulated_user={"model": "customer"})
    server.script = script
    (case,) = project.eval().json["cases"]
    assert (case["score"], case["truncated"]) == (1, False)
    assert [request["model"] for request in server.requests] == ["main", "customer", "main"]


# --- Slots ---


@pytest.fixture
def with_context(project):
    project.write("train.jsonl", tickets(range(40), context=lambda n: f"page {n}"))
    project.write("holdout.jsonl", tickets(range(100, 140), context=lambda n: f"page {n}"))
    return project


def assert_refused(project, place, *arguments):
    project.server.requests.clear()
    ran = project.run(*arguments)
    assert (ran.code, project.server.requests) == (2, [])
    assert place in ran.err and "{% raw %}" in " ".join(ran.err.split())


@pytest.mark.parametrize(
    ("template", "slot"),
    [
        (None, "{context}"),
        (None, "{input}"),
        (None, "${context}"),
        (None, "｛context｝"),
        (None, "{ context }"),
        (None, "{{#1711.context#}}"),
        ("jinja", "｛｛context｝｝"),
        (None, "{{ context | trim }}"),
        (None, "{% if context %}{{context}}{% endif %}"),
        ("format", "{{context}}"),
        ("jinja", "{Context}"),
    ],
)
def test_a_slot_that_would_be_sent_raw_is_refused(with_context, template, slot):
    with_context.write("prompt.md", f"Route it.\nUse {slot}")
    with_context.configure(template=template)
    for command in ("validate", "eval", "optimize"):
        assert_refused(with_context, "prompt.md:2:", command, "experiment.yaml")


def test_a_raw_slot_in_any_other_candidate_is_refused(with_context):
    project = with_context
    project.write("new.md", "Use {context}")
    assert_refused(project, "new.md:1:", "vet", "experiment.yaml", "--prompt", "new.md")

    project.write("prompt.md", "Use {context}")
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "a"],
    ):
        subprocess.run(["git", *arguments], cwd=project.folder, check=True, capture_output=True)
    project.write("prompt.md", "Use {{context}}")
    assert_refused(project, "prompt.md:1:", "vet", "experiment.yaml", "--against", "HEAD")

    project.variants("Use {{context}} for {input}")
    assert_refused(project, "variant0.md:1:", "optimize", "experiment.yaml")


def test_confirm_refuses_a_slot_for_a_field_of_the_fresh_cases(project, server):
    project.variants("Better. Mind the {tier}.")
    project.write("prompt.md", "Mind the {tier}.")
    server.script = lambda request: request.label if "Better" in request.prompt else "unsure"
    assert project.optimize().json["verdict"] == "confirmed"
    project.write("fresh.jsonl", tickets(range(700, 720), tier=lambda n: "gold"))
    assert_refused(project, "prompt.md:1:", "confirm", "--cases", "fresh.jsonl")


def test_a_slot_can_be_sent_as_text(with_context, server):
    with_context.write("prompt.md", '{% raw %}{context}{% endraw %} {"context": "{team}"}')
    with_context.configure(template="jinja")
    ran = with_context.eval("--where", "id=t003")
    assert server.requests[0].prompt == '{context} {"context": "{team}"}'
    assert "prompt.md" not in ran.err


@pytest.mark.parametrize("slot", ["{{ range }}", "{{ dict | upper }}", "{{ order.items }}"])
def test_jinja_never_prints_a_function_for_a_field(project, slot):
    project.write("prompt.md", f"Use {slot}")
    use_cases(project, [{"input": "q", "expected": "ok", "order": {"items": 2}}], template="jinja")
    project.refuses("prompt.md:1:", command="eval")


# --- Reasons ---


@pytest.mark.parametrize("body", [r"return 0, 'cut \ud83d'", r"raise ValueError('cut \ud83d')"])
def test_half_an_emoji_in_a_python_metrics_reason_is_stored(project, body):
    project.write("checks.py", f"def check(case, transcript):\n    {body}\n")
    use_cases(project, tickets([1]), metrics={"own": {"type": "python", "value": "checks.py:check"}})
    (case,) = project.eval().json["cases"]
    assert (case["error"] or case["metrics"]["own"]["reason"]).endswith("cut ?")
