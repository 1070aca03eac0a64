"""An experiment that is given as a mapping loads as the same keys in a file do."""

import re
from types import MappingProxyType

import pytest
import yaml

from promptvet.config.loading import read_baseline, read_metrics, read_source, source_from
from promptvet.errors import InputError

KEYS = {
    "prompt": "prompt.md",
    "model": "main",
    "params": {"temperature": 0.7},
    "models": {"main": {"name": "m", "base_url": "http://localhost:8000/v1"}, "small": "openai/gpt-4o-mini"},
    "agent": {"tools": [{"name": "look", "results": [{"args": {"id": 1}, "result": "found"}]}]},
    "cases": "cases.csv",
    "metrics": {"right": {"type": "equals", "weight": 2}, "polite": {"type": "not-contains", "value": "no"}},
    "objective": "pass_rate",
    "search": {"keep": "Route", "params": {"top_p": {"low": 0, "high": 1}}},
    "budget": None,
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "prompt.md").write_text("Route the ticket.")
    return tmp_path / "router.yaml"


def from_file(keys, path):
    path.write_text(yaml.safe_dump(keys, sort_keys=False))
    return read_source(path, {})


def loaded(source):
    return source.settings, read_metrics(source.document), read_baseline(source)


def problems_of(load, keys, path):
    with pytest.raises(InputError) as raised:
        loaded(load(keys, path))
    return list(raised.value.problems)


def test_a_mapping_gives_the_settings_metrics_and_baseline_of_a_file(path):
    settings, metrics, baseline = loaded(source_from(MappingProxyType(KEYS), path))
    assert (settings, metrics, baseline) == loaded(from_file(KEYS, path))
    assert (settings.cases.path, metrics["right"].weight) == (["cases.csv"], 2)


def test_the_path_gives_a_name_and_a_folder_and_need_not_exist(tmp_path):
    source = source_from(KEYS, tmp_path / "absent" / "router.yaml")
    assert (source.name, source.folder) == ("router", tmp_path / "absent")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("mistakes", "keys_at_fault"),
    [
        ({"budget": {"cals": 5}}, ["budget.cals"]),
        ({"cases": None}, ["cases"]),
        ({"metrics": {"m": {"type": "equals", "wieght": 2}}}, ["metrics.m.wieght"]),
        ({"run": {"repeat": 0}, "metrics": {"m": {"type": "equal"}}}, ["run.repeat", "metrics.m"]),
        ({"search": {"keep": ["absent"]}}, ["search.keep[0]"]),
    ],
)
def test_a_mapping_has_a_files_errors_without_line_numbers(path, mistakes, keys_at_fault):
    in_mapping = problems_of(source_from, KEYS | mistakes, path)
    in_file = problems_of(from_file, KEYS | mistakes, path)
    assert [problem.split(": ")[:2] for problem in in_mapping] == [[str(path), key] for key in keys_at_fault]
    assert [re.subn(r"(?<=router\.yaml):\d+", "", problem) for problem in in_file] == [
        (problem, 1) for problem in in_mapping
    ]
