"""Keeps the local MLflow store whole when its folder moves."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

ARTIFACTS = "mlflow-artifacts"
# MLflow stores where artifacts are as absolute paths, and has no call that changes them.
PATH_COLUMNS = {"runs": "artifact_uri", "trace_tags": "value", "experiments": "artifact_location"}


def repoint_artifacts(home: Path) -> None:
    """Or the old artifacts would be missing, and new ones would go where the folder used to be."""
    now = (home / ARTIFACTS).as_uri()
    if not (home / "mlflow.db").exists():
        return
    # A store that is busy or half made is seen to next time.
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(home / "mlflow.db")) as store, store:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
        for old in {each for (each,) in store.execute(query, [f"file:%/{ARTIFACTS}"])} - {now}:
            for table, column in PATH_COLUMNS.items():
                store.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [old, now])
