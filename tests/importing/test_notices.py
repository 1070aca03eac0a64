"""What an import leaves out is a notice, so that it can be shown in either language."""

import pytest

from promptvet.cases.files import Row
from promptvet.cases.importing import FORMATS
from promptvet.cases.importing.source import ImportedRow
from promptvet.commands.cases_import import import_cases
from promptvet.errors import InputError
from promptvet.notices import Notice, say

ASKS = {"role": "user", "content": "Hello"}
ANSWERS = {"role": "assistant", "content": "Hi"}


def lost_from(source, row):
    item = ImportedRow(row, None, None)
    list(FORMATS[source].convert(item))
    return item.lost


def with_assertion(**assertion):
    return {"vars": {"question": "Hello"}, "assert": [assertion]}


def graph_trace(state):
    attributes = {"mlflow.spanType": "CHAIN", "mlflow.spanInputs": {"question": "Hello"}, "mlflow.spanOutputs": state}
    return {"data": {"spans": [{"name": "LangGraph", "attributes": attributes}]}}


@pytest.mark.parametrize(
    ("source", "row", "kind", "arguments"),
    [
        ("inspect", {"input": "Hello", "sandbox": "docker"}, "part_own", {"name": "sandbox"}),
        ("deepeval", {"turns": [ASKS, ANSWERS | {"tools_called": ["a"]}]}, "part_of_turns", {"key": "tools_called"}),
        ("promptfoo", with_assertion(type="is-json", threshold=1), "part_threshold", {"assertion": "is-json"}),
        (
            "promptfoo",
            with_assertion(type="is-json", config={}),
            "part_of_assertion",
            {"key": "config", "assertion": "is-json"},
        ),
        ("mlflow", graph_trace({"answer": "Hi", "plan": "a", "notes": "b"}), "part_state", {"keys": "plan, notes"}),
        ("chat", {"messages": [ASKS]}, "part_no_reply", {}),
        (
            "chat",
            {"messages": [ASKS], "response": [ANSWERS, {"role": "user", "content": "Go on"}, ANSWERS]},
            "part_told",
            {},
        ),
        (
            "chat",
            {"messages": [ASKS | {"content": [{"type": "image_url", "image_url": {}}]}, ANSWERS]},
            "part_of_type",
            {"type": "image_url"},
        ),
    ],
)
def test_a_part_that_is_left_out(source, row, kind, arguments):
    (lost,) = lost_from(source, row)
    assert (lost.kind, lost.arguments) == (f"importing.{kind}", arguments)


def test_a_reply_that_cannot_be_read():
    (lost,) = lost_from("chat", {"messages": [ASKS], "response": {"delta": {"content": "Hi"}}})
    assert lost.kind == "importing.part_reply"


@pytest.mark.parametrize(
    ("assertion", "why"),
    [
        ({"type": "javascript", "value": "true"}, "why_no_equivalent"),
        ({"type": "equals", "value": "a", "transform": "output.trim()"}, "why_transform"),
        ({"type": "equals", "value": "{% if a %}"}, "why_template"),
    ],
)
def test_why_an_assertion_is_left_out(assertion, why):
    (lost,) = lost_from("promptfoo", with_assertion(**assertion))
    assert (lost.kind, lost.arguments["why"].kind) == ("importing.part_assertion", f"importing.{why}")


@pytest.mark.parametrize(
    ("source", "row", "kind"),
    [
        ("deepeval", {"scenario": "An angry user"}, "row_scenario"),
        ("chat", {"messages": [ANSWERS]}, "row_no_user"),
        ("promptfoo", {"assert": []}, "row_no_vars"),
    ],
)
def test_a_row_that_is_skipped(source, row, kind):
    with pytest.raises(InputError) as raised:
        lost_from(source, row)
    assert [problem.kind for problem in raised.value.problems] == [f"importing.{kind}"]


@pytest.mark.parametrize(("number", "chinese"), [(1, "t.json 的 span s1"), (2, "t.json 第 2 条用例 的 span s1")])
def test_the_place_of_a_span(number, chinese):
    span = {"spanId": "s1", "attributes": [{"key": "gen_ai.prompt", "value": {"stringValue": "Hello"}}]}
    place = Notice("phrase.place_case", file="t.json", number=number)
    (row,) = FORMATS["otlp"].unwrap([Row(place, {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})])
    assert (row.place.kind, say(row.place, "zh")) == ("phrase.place_span", chinese)


def test_a_skipped_row_keeps_its_place_and_cause_as_notices(tmp_path):
    file = tmp_path / "samples.json"
    file.write_text('[{"input": "Hello"}, "more.json"]')
    (left_out,) = import_cases(file, source="inspect", out=tmp_path / "cases.jsonl").left_out
    assert (left_out.place.kind, left_out.place.arguments) == ("phrase.place_case", {"file": str(file), "number": 2})
    assert (left_out.what.kind, left_out.what.arguments) == ("importing.row_not_a_case", {"text": "more.json"})


def test_a_row_in_another_format_is_skipped_with_a_notice(tmp_path):
    file = tmp_path / "tests.json"
    file.write_text('[{"vars": {"question": "Hello"}}, {"vars": {"question": "Hi"}, "assert": [7]}]')
    (left_out,) = import_cases(file, source="promptfoo", out=tmp_path / "cases.jsonl").left_out
    assert (left_out.what.kind, left_out.what.arguments["format"]) == ("importing.row_other_format", "promptfoo")
