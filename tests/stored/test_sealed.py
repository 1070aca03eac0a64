"""`sealed-1` is a project as `seal` left it, in the sealed file's format 1."""

import shutil
from pathlib import Path

import pytest

import promptvet


@pytest.fixture(autouse=True)
def sample(project, monkeypatch):
    shutil.copytree(Path(__file__).parent / "sealed-1", project.folder, dirs_exist_ok=True)
    monkeypatch.setenv("PROMPTVET_KEY", "the key of this sample")


def test_a_stored_seal_still_matches_its_goal():
    sealed = promptvet.seal("experiment.yaml")
    assert (sealed.cases, sealed.added, sealed.accepted) == (2, 0, [])


def test_a_stored_seal_gives_its_cases_back():
    promptvet.unseal("experiment.yaml")
    assert Path("holdout.jsonl").read_text("utf-8").splitlines() == [
        '{"id": "b", "input": "Where is my parcel?", "expected": "shipping"}',
        '{"id": "c", "input": "发票抬头写错了", "expected": "billing"}',
    ]
