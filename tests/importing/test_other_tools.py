import json
from pathlib import Path

import pytest

from support import form, public_data


def imported(project, file, source, *options, out="out.jsonl"):
    ran = project.run("cases", "import", file, "--from", source, "--out", out, "--json", *options)
    assert ran.code == 0, ran.err
    rows = Path(out).read_text("utf-8").split("\n")[:-1] if out.endswith(".jsonl") else []
    return ran.json, list(map(json.loads, rows))


def lost(result):
    return [f"{entry['place'].rpartition('/')[2]}: {entry['what']}" for entry in result["left_out"]]


FILES = {
    "promptfoo/csv-metadata.tests.csv": (
        3,
        {"input": "machine learning", "tags": ["ai", "data science", "algorithms"]},
    ),
    "promptfoo/self-grading.tests.csv": (
        10,
        {"name": "Bob", "input": "Can you help me find a specific product on your website?"},
    ),
    "promptfoo/simple-test.tests.csv": (3, {"input": "Hello world", "body": "Hello world"}),
    "promptfoo/separate-test-configs.tests1.yaml": (6, {"topic": "artificial intelligence"}),
    "deepeval/goldens.csv": (15, {"expected": "Mount Everest", "context": ["Geography", "Mountains"]}),
    "deepeval/convo_goldens.json": (15, {"expected_outcome": "User receives accurate weather forecast"}),
    "inspect/samples-mcq.csv": (1, {"expected": "A", "choices": [str(n) for n in range(1, 11)]}),
    "inspect/biology_qa.jsonl": (20, {"id": "q1", "expected": "Leprosy"}),
    "openai-evals/chinese_homophonic.jsonl": (15, {"expected": "B"}),
}


@pytest.mark.parametrize("name", FILES)
def test_each_public_file_imports_and_evaluates_from_json_and_from_a_workbook(project, server, name):
    path, (count, first) = public_data("user-files") / name, FILES[name]
    result, cases = imported(project, path, path.parent.name)
    assert (len(cases), result["rows"], {key: cases[0][key] for key in first}) == (count, count, first)
    imported(project, path, path.parent.name, out="out.xlsx")
    server.script = lambda request: form(verdict="pass")
    summaries = []
    for out in ("out.jsonl", "out.xlsx"):
        project.configure(cases={"path": out, "holdout": 0}, metrics={"says": {"type": "length", "min": 1}})
        summaries.append(project.eval().json["summary"])
    assert (summaries[0]["cases"], summaries[0]["errors"], summaries[0]) == (count, 0, summaries[1])


def test_no_public_file_is_left_untested():
    folder = public_data("user-files")
    assert {f"{path.parent.name}/{path.name}" for path in folder.glob("*/*.*")} == FILES.keys()


def test_promptfoos_cells_become_metrics_and_the_rest_is_listed_by_row(project):
    project.write(
        "t.csv",
        "q,__expected1,__expected2,__metadata:tags[],__prefix\n"
        'a,Note: 0123,"not-icontains-any: x, y","p\\,q,r",\n'
        "b,,latency(500),,\n"
        "c,fn:output.length > 1,regex:(,,\n"
        "d,is-json,,,Hi\n",
    )
    result, (a, b, c) = imported(project, "t.csv", "promptfoo")
    assert a == {
        "input": "a",
        "expected": "Note: 0123",
        "metrics": {
            "assert-equals": {"type": "equals", "value": "Note: 0123"},
            "assert-not-icontains-any": {"type": "not-contains-any", "ignore_case": True, "value": ["x", "y"]},
        },
        "pass_threshold": 1,
        "tags": ["p,q", "r"],
        "q": "a",
    }
    assert (b["metrics"], "metrics" in c) == ({"assert-latency": {"type": "latency", "max": 500}}, False)
    starts = [
        "t.csv:4: the assertion javascript",
        "t.csv:4: the assertion regex",
        "t.csv:5: has prefix",
    ]
    assert [line[: len(start)] for line, start in zip(lost(result), starts, strict=True)] == starts


def test_a_promptfoo_configuration_gives_its_default_test_to_each_and_expands_lists(project):
    project.write(
        "c.yaml",
        "defaultTest: {assert: [{type: contains, value: no, weight: 0.50}]}\n"
        "tests:\n"
        "  - vars: {question: 1.10, language: [fr, de]}\n"
        "    threshold: 0.5\n"
        "  - vars: {question: other}\n"
        "    assert: [{type: equals, value: x, transform: output.trim()}]\n"
        "  - file://more.yaml\n",
    )
    result, cases = imported(project, "c.yaml", "promptfoo")
    assert [(case["input"], case["language"], case["pass_threshold"]) for case in cases] == [
        ("1.10", "fr", 0.5),
        ("1.10", "de", 0.5),
    ]
    assert cases[0]["metrics"] == {"assert-contains": {"type": "contains", "value": "no", "weight": 0.5}}
    assert ["transforms" in lost(result)[0], "test 3" in lost(result)[1]] == [True, True]


def test_deepevals_tools_are_expected_calls_and_a_scenario_is_listed(project):
    tools = [{"name": "search", "inputParameters": {"q": "x"}}, {"name": "end"}]
    project.write("g.json", [{"input": "hi", "expected_tools": tools}, {"scenario": "An angry user"}])
    result, cases = imported(project, "g.json", "deepeval")
    assert cases == [{"input": "hi", "expected_tools": [{"name": "search", "args": {"q": "x"}}, {"name": "end"}]}]
    assert (result["left_out"][0]["whole_row"], "g.json: case 2" in lost(result)[0]) == (True, True)


def test_fields_can_be_named_and_repeated_ids_are_made_distinct(project):
    project.write("s.jsonl", [{"id": 1, "ask": n, "gold": ["a", "b"], "sandbox": "docker"} for n in "xy"])
    result, cases = imported(project, "s.jsonl", "inspect", "--input", "ask", "--expected", "gold")
    assert [(case["id"], case["input"], case["expected"]) for case in cases] == [
        (1, "x", ["a", "b"]),
        ("1-2", "y", ["a", "b"]),
    ]
    assert lost(result) == ["s.jsonl:1: its sandbox", "s.jsonl:2: its sandbox"]


@pytest.mark.parametrize("source", ["promptfoo", "deepeval", "inspect", "openai-evals", "chat", "mlflow", "otlp", "x"])
@pytest.mark.parametrize("row", [[1], {"vars": 1, "turns": [1], "messages": 2, "data": [], "resourceSpans": [1]}])
def test_a_file_in_another_format_is_refused_and_nothing_is_written(project, source, row):
    project.write("x.jsonl", [row])
    ran = project.run("cases", "import", "x.jsonl", "--from", source, "--out", "out.csv")
    assert (ran.code, Path("out.csv").exists()) == (2, False)


def test_an_existing_file_is_not_overwritten(project):
    ran = project.run("cases", "import", "train.jsonl", "--from", "inspect", "--out", "holdout.jsonl")
    assert (ran.code, "already exists" in ran.err) == (2, True)


def test_a_default_variable_is_not_the_input_and_scenarios_are_listed(project):
    tests = [{"vars": {"topic": "tea"}}]
    project.write("c.yaml", {"defaultTest": {"vars": {"prompt": "Be nice."}}, "tests": tests, "scenarios": [{}]})
    result, (case,) = imported(project, "c.yaml", "promptfoo")
    assert (case["input"], "scenarios" in lost(result)[0]) == ("tea", True)


def test_a_misspelt_expected_field_is_a_mistake(project):
    project.write("s.jsonl", [{"input": "a", "target": "b"}])
    ran = project.run("cases", "import", "s.jsonl", "--from", "inspect", "--expected", "targt", "--out", "o.csv")
    assert (ran.code, 'Did you mean "target"' in ran.err) == (2, True)
