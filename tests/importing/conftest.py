import pytest


@pytest.fixture(autouse=True)
def _masking_key_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
