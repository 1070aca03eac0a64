import json
import os
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from promptvet.models.backend import without_thinking
from promptvet.runs.journal.tables import FORMAT
from promptvet_metrics import Transcript
from support import calling, tickets, tool_call

LAUGHS = "- &a0 [lol, lol]\n" + "".join(f"- &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))
CHAIN = "- &a0 [x]\n" + "".join(f"- &a{n} [*a{n - 1}]\n" for n in range(1, 500))


def with_cases(project, name, text):
    project.write(name, text)
    project.configure(cases={"train": name, "holdout": "holdout.jsonl"})


@pytest.mark.parametrize(
    ("name", "text", "fragment"),
    [
        ("c.yaml", LAUGHS, "c.yaml:8: aliases expand to over 2,000,000 values"),
        ("c.yaml", CHAIN, "c.yaml:100: is nested over 100 deep"),
        ("c.yaml", "- &a {input: x, more: *a}", "c.yaml:1: an alias is inside its own anchor"),
        ("c.yaml", "[" * 5000, "c.yaml:1: is nested over 100 deep"),
        ("c.yaml", "- input: !!int x", "does not fit its !!tag"),
        ("c.yaml", '- input: "\\ud83d"', "c.yaml:1: has a surrogate code"),
        ("c.json", "[" * 100_000, "c.json: is nested over 100 deep"),
        ("c.jsonl", '{"input": "x", "more": ' + "[" * 150 + "]" * 150 + "}", "c.jsonl:1: is nested over 100 deep"),
        ("c.jsonl", '{"input": ' + "9" * 5000 + "}", "c.jsonl:1: holds a number that is too long"),
        ("c.csv", "input,expected\n" + "x" * 10_000_001 + ",a", "the limit for a case is 10,000,000"),
    ],
    ids=range(10),
)
def test_beyond_a_limit_the_file_is_refused_with_its_place(project, name, text, fragment):
    with_cases(project, name, text)
    project.refuses(fragment, command="validate")


def test_a_file_that_is_too_large_is_refused_unread(project):
    os.truncate(project.folder / "train.jsonl", 500_000_001)
    project.refuses("train.jsonl: has 500,000,001 bytes", command="validate")


def test_the_experiment_file_has_the_same_limits(project):
    project.write("experiment.yaml", LAUGHS)
    project.refuses("experiment.yaml:8: aliases expand", command="validate")


def test_use_just_inside_the_limits_runs_and_is_stored_whole(project):
    deep = json.loads("[" * 97 + "]" * 97)
    shared = "- &first {input: q0, expected: &deep " + json.dumps(deep) + f", policy: {'字' * 20_000}}}\n"
    with_cases(project, "c.yaml", shared + "".join(f"- {{<<: *first, input: q{n}}}\n" for n in range(1, 30)))
    project.configure(metrics={"any": {"type": "contains", "value": "unsure"}})
    assert project.eval().code == 0
    assert [each["expected"] for each in project.run("show", "--json").json["cases"]] == [deep] * 30


def test_an_agents_reply_that_is_too_deep_is_an_error_on_that_case(project):
    nested = "json.loads('[' * 300 + ']' * 300) if ' 0 ' in str(request) else 1"
    project.write("agent.py", f"import json\ndef respond(request): return {{'output': '', 'data': {{'a': {nested}}}}}")
    project.configure(agent={"python": "agent.py:respond"}, run={"concurrency": 1})
    result = project.eval().json
    assert (result["summary"]["errors"], "nested over 100" in result["cases"][0]["error"]) == (1, True)


def test_a_journal_or_lock_of_a_later_format_is_refused(project):
    project.eval()
    project.server.requests.clear()
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        assert journal.execute("PRAGMA user_version").fetchall() == [(FORMAT,)]
        journal.execute(f"PRAGMA user_version = {FORMAT + 1}")
    project.refuses("journal.db: a newer promptvet wrote it", command="eval")
    project.write("experiment.lock", '{"format": 99}')
    project.configure(cases="train.jsonl")
    project.refuses("experiment.lock", "A newer promptvet wrote it", command="eval")


@pytest.mark.parametrize(("key", "value"), [("repeat", 1_000_000_000), ("concurrency", 1_000_000)])
def test_a_run_setting_past_its_limit_is_refused(project, key, value):
    project.configure(run={key: value})
    project.refuses(f"run.{key}", "10000", command="validate")


def test_the_repeat_flag_has_the_same_limit(project):
    ran = project.eval("--repeat", 10_001)
    assert (ran.code, project.server.requests) == (2, [])


def test_too_many_attempts_in_all_are_refused(project):
    project.write("train.jsonl", [{"input": f"question {n}", "expected": "a"} for n in range(100)])
    project.configure(run={"repeat": 10_000})
    project.refuses("run.repeat: 10,000 attempts at each of 140 cases", command="validate")


def test_a_models_reply_past_the_limit_is_one_cases_error_and_is_paid_for_once(project, server):
    server.script = lambda request: "x" * 10_000_001 if request.number == 0 else "a"
    result = project.eval().json
    assert "too large" in result["cases"][0]["error"]
    assert (result["summary"]["errors"], len(server.requests)) == (1, 40)


def test_a_tools_result_past_the_limit_never_reaches_the_model(project, server):
    project.write("train.jsonl", tickets([0]))
    project.write("tool.py", "def dump(): return 'x' * 10_000_001")
    project.configure(agent={"tools": [{"name": "dump", "python": "tool.py:dump"}]})
    server.script = lambda request: calling(tool_call("dump"))
    assert 'the result of the tool "dump" is too large' in project.eval().json["cases"][0]["error"]
    assert len(server.requests) == 1


def test_looking_for_thinking_takes_less_memory_than_the_reply():
    reply = Transcript("word " * 200_000)
    tracemalloc.start()
    without_thinking(reply)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(reply.output)


def test_a_promptfoo_test_whose_lists_multiply_past_the_limit_is_not_expanded(project):
    project.write("tests.yaml", [{"vars": {name: list("0123456789") for name in "abcdefghij"}}])
    ran = project.run("cases", "import", "tests.yaml", "--from", "promptfoo", "--out", "c.jsonl")
    assert "over 100,000 cases" in " ".join((ran.out + ran.err).split())
