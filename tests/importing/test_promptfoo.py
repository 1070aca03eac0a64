"""A promptfoo test passes the same answers here, or is left out and listed."""

import json
from pathlib import Path

import pytest
import yaml

import promptvet
from promptvet_metrics import Case, Transcript
from promptvet_metrics.grading import build_metric, grade
from promptvet_metrics.judges import Judges
from support import Raw

PLAIN = {"vars": {"question": "plain"}}
CONTAINS = {"type": "contains", "value": "a"}


@pytest.fixture
def imported(tmp_path):
    """Returns the cases of a configuration, and the kinds of what was left out."""

    def run(tests, files=None, **configuration):
        for name, text in {**(files or {}), "c.yaml": yaml.safe_dump({"tests": tests, **configuration})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        result = promptvet.import_cases(tmp_path / "c.yaml", source="promptfoo", out=tmp_path / "out.jsonl")
        cases = list(map(json.loads, Path(result.out).read_text("utf-8").splitlines()))
        return cases, [entry.what.kind.removeprefix("importing.") for entry in result.left_out]

    return run


def passes(case, output):
    """In these tests, an output starts with its cosine to any text."""
    judges = Judges(ask=None, cosines=lambda text, others: [float(text.split()[0])] * len(others))
    metrics = {name: build_metric(options) for name, options in case["metrics"].items()}
    return grade(Case("1", "q", fields=case), Transcript(output), metrics, case["pass_threshold"], judges).passed


def similar(**options):
    return {"type": "similar", "value": "x", **options}


@pytest.mark.parametrize(
    ("assertions", "threshold", "passing", "failing"),
    [
        ([{"type": "equals", "value": ["a", "b"]}], None, ['[ "a","b" ]'], ["a", '["b", "a"]']),
        ([{"type": "not-equals", "value": ["a"]}], None, ['["b"]'], ['["a"]']),
        ([{"type": "equals", "value": '["a", "b"]'}], None, ['["a", "b"]'], ["a"]),
        ([{"type": "equals", "value": "{{listed}}"}], None, ['["a", "b"]'], ["a"]),
        ([{"type": "equals", "value": {"a": 1}}], None, ['{"a":1}'], ['{"a":1,"b":2}']),
        ([{"type": "equals", "value": "file://gold.txt"}], None, ["gold"], ["file://gold.txt"]),
        ([{"type": "is-json", "value": "file://schema.json"}], None, ["[]"], ["{}"]),
        ([{"type": "contains-any", "value": "x, y"}], None, ["y"], ["z"]),
        ([{"type": "regex", "value": "^{{pattern}}$"}], None, ["ab"], ["b"]),
        ([{"type": "regex", "value": r"^\w+$"}], None, ["abc"], ["退款"]),
        ([similar()], None, ["0.75"], ["0.74"]),
        ([similar(threshold=0.9), CONTAINS], None, ["0.9 a"], ["0.89 a", "1"]),
        ([similar(weight=9), CONTAINS], None, ["0.75 a"], ["0.74 a", "1"]),
        ([similar(threshold=0.5), similar(threshold=0.9)], None, ["0.9"], ["0.89"]),
        ([similar(), {"type": "contains-all", "value": list("abcde")}], None, ["0.8 abcde"], ["1 abcd"]),
        ([similar(), CONTAINS], 0.6, ["0.2 a"], ["1"]),
        ([{"type": "contains-all", "value": ["a", "b"]}], 0.5, ["ab"], ["a"]),
    ],
)
def test_a_case_passes_what_the_test_passes(imported, assertions, threshold, passing, failing):
    variables = {"question": "q", "listed": '["a", "b"]', "pattern": "a."}
    files = {"gold.txt": "gold\n", "schema.json": '{"type": "array"}'}
    (case,), left_out = imported([{"vars": variables, "assert": assertions, "threshold": threshold}], files)
    assert ([output for output in passing + failing if passes(case, output)], left_out) == (passing, [])


@pytest.mark.parametrize(
    ("test", "kind"),
    [
        ({"vars": {"question": "file://scan.png"}}, "row_attachment"),
        ({"vars": {"question": "file://load.py"}}, "row_file_unread"),
        ({"vars": {"question": "q", "order": {"note": "file://a.txt"}}}, "row_file_unread"),
        ({"vars": {"question": "file://gone.txt"}}, "row_file_missing"),
        ({"vars": {"question": "{{ name | upper }}"}}, "why_template"),
        ({"vars": {"question": "{{question}}"}}, "why_template"),
        (PLAIN | {"options": {"transform": "output.trim()"}}, "row_key"),
        (PLAIN | {"options": {"prefix": "Be brief. "}}, "row_key"),
        (PLAIN | {"assertScoringFunction": "file://score.js"}, "row_key"),
        (PLAIN | {"assert": [CONTAINS], "threshold": 2}, "row_key"),
        (PLAIN | {"assert": [CONTAINS, {"type": "javascript", "value": "false"}]}, "row_weaker"),
        (PLAIN | {"assert": [CONTAINS, {"type": "contains", "value": "{{absent}}"}]}, "row_weaker"),
        (PLAIN | {"assert": [CONTAINS, {"type": "not-contains", "value": " no "}]}, "row_weaker"),
        (PLAIN | {"assert": [CONTAINS, similar(type="not-similar")]}, "row_weaker"),
        ("file://make.py:tests", "row_tests_elsewhere"),
        ("https://sheets.invalid/tests.csv", "row_tests_elsewhere"),
        ("file://gone.csv", "row_file_missing"),
    ],
)
def test_a_test_that_would_mean_something_else_is_left_out(imported, test, kind):
    cases, left_out = imported([PLAIN, test], {"scan.png": ""})
    assert ([case["input"] for case in cases], left_out) == (["plain"], [kind])


def test_variables_are_read_from_files_and_from_each_other(imported):
    files = {"q/1.txt": "退款\n", "q/2.txt": "发票", "user.yaml": "tier: gold", "vars.yaml": "question: from a file"}
    variables = {"question": "file://q/*.txt", "user": "file://user.yaml", "echo": "On {{ question }}"}
    cases, left_out = imported([{"vars": variables}, {"vars": "file://vars.yaml"}], files)
    assert ([case["input"] for case in cases], left_out) == (["退款", "发票", "from a file"], [])
    assert (cases[1]["echo"], json.loads(cases[1]["user"])) == ("On 发票", {"tier": "gold"})


@pytest.mark.parametrize("tests", ["file://t/a.csv", "t/a.csv", ["file://t/*.csv"], {"path": "file://t/a.csv"}])
def test_tests_in_a_named_file_get_the_default_test(imported, tests):
    files = {"t/a.csv": "question,__expected\nfile://q.txt,similar:x\n", "q.txt": "Hi"}
    files["default.yaml"] = yaml.safe_dump({"assert": [CONTAINS]})
    (case,), left_out = imported(tests, files, defaultTest="file://default.yaml")
    assert (case["input"], left_out) == ("Hi", [])
    assert [passes(case, output) for output in ("0.8 a", "0.79 a", "1")] == [True, False, False]


def test_options_are_merged_with_those_of_the_default_test(imported):
    listed = {"vars": {"question": "q", "tags": ["a", "b"]}}
    tests = [
        listed | {"options": {"disableDefaultAsserts": True}},
        listed | {"options": {"disableVarExpansion": False}},
    ]
    cases, left_out = imported(tests, defaultTest={"options": {"disableVarExpansion": True}, "assert": [CONTAINS]})
    assert [(case["tags"], "metrics" in case) for case in cases] == [(["a", "b"], False), ("a", True), ("b", True)]
    assert left_out == []


def test_a_tables_own_columns_are_read_as_a_spreadsheet_saves_them(imported):
    (case,), _ = imported("t.csv", {"t.csv": "question;__Expected;__Threshold;__Metric\nq;a;0,5;exact\n"})
    assert (case["pass_threshold"], list(case["metrics"])) == (0.5, ["exact"])


def test_imported_similarities_are_scored_by_the_experiments_embedder(project, server, imported):
    assertions = [[similar()], [similar(), similar(threshold=0.9)]]
    tests = [{"vars": {"question": f"q {len(each)}"}, "assert": each, "providerOutput": "y"} for each in assertions]
    project.write("imported.jsonl", imported(tests)[0])
    vectors = {"x": [1, 0], "y": [0.8, 0.6]}
    server.script = lambda request: Raw(body={"data": [{"embedding": vectors[text]} for text in request["input"]]})
    cases = {"path": "imported.jsonl", "holdout": 0}
    project.configure(cases=cases, agent={"recorded": "output"}, embedder="main", model=None, metrics={})
    assert {case["input"]: case["passed"] for case in project.eval().json["cases"]} == {"q 1": True, "q 2": False}


TEST = PLAIN | {"assert": [CONTAINS]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.yaml", yaml.safe_dump([TEST])),
        ("t.jsonl", json.dumps(TEST)),
        ("t.json", json.dumps([TEST])),
        ("t.csv", "question,vars,path,__expected\nplain,x,y,contains:a\n"),
    ],
)
def test_a_test_keeps_its_assertions_in_every_format(imported, name, text):
    (case,), left_out = imported([f"file://{name}"], {name: text})
    assert (case["input"], case["metrics"], left_out) == ("plain", {"assert-contains": CONTAINS}, [])


def test_a_list_of_tests_may_name_a_file_by_its_path(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([TEST]))
    (tmp_path / "list.yaml").write_text("- path: t.json\n")
    promptvet.import_cases(tmp_path / "list.yaml", source="promptfoo", out=tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["metrics"] == {"assert-contains": CONTAINS}
