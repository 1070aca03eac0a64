import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import promptvet
from promptvet.commands.init import EXAMPLES
from support import LABELS, ROOT

MINIMAL = {"cases": "cases.csv", "metrics": {"a": {"type": "equals"}}}


@pytest.fixture(scope="module")
def schema():
    Draft202012Validator.check_schema(found := promptvet.schema())
    return Draft202012Validator(found)


@pytest.mark.parametrize("example", EXAMPLES)
@pytest.mark.slow
def test_each_example_fits_the_schema_that_init_points_to(tmp_path, schema, example):
    path = promptvet.init(tmp_path, example=example)
    pointer = path.read_text("utf-8").splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert json.loads((tmp_path / pointer).read_bytes()) == schema.schema
    schema.validate(yaml.safe_load(path.read_bytes()))


def test_every_documented_metric_and_shorthand_fits_the_schema(schema):
    for block in (ROOT / "docs" / "metrics.md").read_text("utf-8").split("```yaml\n")[1:]:
        schema.validate(MINIMAL | {"metrics": yaml.safe_load(block.partition("```")[0])})
    short = {"models": {"a": "openai/x"}, "judge": "a", "objective": "pass^3", "agent": {"command": "node a.js"}}
    schema.validate(MINIMAL | short | {"search": {"prompts": "v2.md", "params": {"t": {"low": 0, "high": 1}}}})


@pytest.mark.parametrize(
    "mistake",
    [
        {"modle": "x"},
        {"run": {"repeat": 0}},
        {"metrics": {"a": {"type": "equal"}}},
        {"metrics": {"a": {"type": "length", "mx": 1}}},
    ],
)
def test_the_schema_refuses_mistakes(schema, mistake):
    assert not schema.is_valid(MINIMAL | mistake)


def test_a_draft_from_the_users_files_runs_as_it_is(project, server):
    rows = "".join(f"{n};ticket number {n} needs a team;{LABELS[n % 3]};{'ab'[n % 2]}\n" for n in range(60))
    project.write("data/my cases.csv", f"ID;What they wrote;Label;channel\n{rows}")
    options = "--prompt", "prompt.md", "--cases", "data/my cases.csv", "--model", "m", "--base-url", server.url
    assert project.run("init", "tuning", *options).code == 0
    settings = yaml.safe_load(Path("tuning/experiment.yaml").read_bytes())
    columns = {"input": "What they wrote", "expected": "Label"}
    assert settings["cases"] == {"path": "../data/my cases.csv", "columns": columns, "slices": ["channel"]}
    server.script = lambda request: request.label
    assert project.run("eval", "tuning/experiment.yaml", "--json").json["summary"]["metrics"] == {"correct": 1}
    assert "already exists" in project.run("init", "tuning", *options).err


@pytest.mark.parametrize(
    ("answer", "types"),
    [({"city": "北京"}, ["is-json", "json-match"]), ("A long answer. " * 5, ["llm-rubric"]), (None, ["llm-rubric"])],
)
def test_a_drafts_metrics_suit_the_answers(project, answer, types):
    project.write("c.jsonl", [{"问题": f"q{n}", "答案": answer} for n in range(4)])
    path = promptvet.init("new", prompt="prompt.md", cases="c.jsonl")
    assert [metric["type"] for metric in yaml.safe_load(path.read_bytes())["metrics"].values()] == types
    assert promptvet.validate(path).cases == 4
