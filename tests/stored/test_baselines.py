"""Each sample was written by `eval --save-baseline`, in the format that ends its name."""

import json
import shutil
from pathlib import Path

import pytest

import promptvet
from promptvet.verdict.baseline_file import read_baseline_file

SAMPLES = Path(__file__).parent / "baselines"


@pytest.fixture(params=sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def sample(project, request):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    return Path(request.param.name)


def gate(sample):
    return promptvet.evaluate(f"{sample.stem.rpartition('-')[0]}.yaml", baseline=sample)


def test_a_stored_baseline_opens_whole_and_passes_its_own_prompt(sample):
    stored = sample.read_text("utf-8")
    assert json.loads(read_baseline_file(sample).text()) == json.loads(stored)
    assert gate(sample).passed
    assert sample.read_text("utf-8") == stored


def test_a_stored_baseline_guards_the_objective_on_the_cases_in_common(sample):
    rows = [row.replace(",unsure", ",ok") for row in Path("cases.csv").read_text().splitlines()[:-1]]
    rows[1:9] = [row.removesuffix("fraud") + "ok" for row in rows[1:9]]
    Path("cases.csv").write_text("\n".join(rows))
    result = gate(sample)
    assert not result.passed
    *drops, last = result.reasons
    assert {drop.arguments["what"].kind for drop in drops} in ({"gate.objective"}, {"gate.estimated_objective"})
    assert last.kind == "gate.newly_failing"
