import pytest
import yaml

import promptvet
from promptvet.commands.init import EXAMPLES


def draft(project, *columns):
    project.write("c.jsonl", [{name: f"{name} {n}" for name in columns} for n in range(4)])
    return yaml.safe_load(promptvet.init("new", prompt="prompt.md", cases="c.jsonl").read_bytes())


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("expected_tool", "reference_answer"),
        ("expected_tool", "referenceAnswer"),
        ("expected_calls", "Gold Answer"),
        ("expected_tool", "expected_queue"),
        ("expected_tool", "标准答案"),
        ("answer", "ground_truth"),
        ("label", "reference_answer"),
        ("note", "expected_tool"),
    ],
)
def test_the_likeliest_column_is_taken_for_the_answer(project, wrong, right):
    assert draft(project, "input", wrong, right)["cases"]["columns"] == {"expected": right}


@pytest.mark.parametrize("prompt", ["Reply with Billing or shipping.", "只回答billing或shipping。"])
def test_a_column_whose_values_the_prompt_names_is_the_answer_under_any_name(project, prompt):
    project.write("prompt.md", prompt)
    rows = [
        {"input": f"Mail {n}", "via": ["app", "web"][n % 2], "团队": ["billing", "shipping"][n % 2]} for n in range(40)
    ]
    keys = yaml.safe_load(promptvet.init("new", prompt="prompt.md", cases=project.write("c.jsonl", rows)).read_bytes())
    assert (keys["cases"]["columns"], keys["cases"]["slices"]) == ({"expected": "团队"}, ["via"])
    assert [metric["type"] for metric in keys["metrics"].values()] == ["equals"]


def test_a_column_that_the_prompt_shows_is_not_the_answer(project):
    project.write("prompt.md", "Is {{reference_answer}} right?")
    assert draft(project, "input", "reference_answer", "label")["cases"]["columns"] == {"expected": "label"}


def test_an_expectation_is_not_taken_for_the_input(project):
    assert draft(project, "mail", "expected_tool", "expected")["cases"]["columns"] == {"input": "mail"}


def test_a_draft_has_no_gate_that_a_first_eval_could_trip_over(project):
    assert "gate" not in draft(project, "input", "expected")


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_has_no_gate_that_a_first_eval_could_trip_over(tmp_path, example):
    assert "gate" not in yaml.safe_load(promptvet.init(tmp_path, example=example).read_text("utf-8"))
