import pytest

from promptvet.config import loading


@pytest.fixture(autouse=True)
def folder(project, monkeypatch):
    """Each test is a new process in a folder with no experiment in it."""
    monkeypatch.setattr(loading, "_latest", {})
    empty = project.folder / "notebook"
    empty.mkdir()
    monkeypatch.chdir(empty)
    return empty
