"""Writes the journal's runs to MLflow. Reads run ids on standard input, and ends when that does."""

import os
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import mlflow
from filelock import Timeout
from mlflow.entities import Metric, Param, RunTag

from promptvet.hashing import digest
from promptvet.models.redaction import Secrets
from promptvet.results import OptimizeResult
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal
from promptvet.runs.tracking import layout
from promptvet.runs.tracking.launcher import (
    COMPLETE,
    LAYOUT,
    REGISTRY,
    TRIALS,
    experiment_name,
    is_databricks,
    is_owed,
    is_ranked,
    owes_registry,
    prompt_name,
    run_lock,
    shared_lock,
    without_password,
)
from promptvet.runs.tracking.layout import standings
from promptvet.runs.tracking.traces import MOST_PER_SIDE, log_traces, to_trace
from promptvet_metrics.values import as_text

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


def register_winner(run: Run, mlflow_run: str, name: str) -> None:
    """A part that is the latest version already is only linked."""
    assert isinstance(run.result, OptimizeResult) and run.result.winner
    on_databricks = is_databricks(run.tracking_uri)
    # Unity Catalog reserves the dot in a tag's key.
    prefix = "promptvet_" if on_databricks else "promptvet."
    for part, content in run.result.winner.prompts.items():
        own_name = prompt_name(run.tracking_uri, name, part)
        version = _latest_in_catalog(own_name) if on_databricks else _latest(own_name)
        if not version or version.template != content:
            tags = {f"{prefix}run": run.id, f"{prefix}verdict": run.result.verdict}
            version = mlflow.genai.register_prompt(own_name, content, run.result.reasons[0], tags)
        mlflow.MlflowClient().link_prompt_version_to_run(mlflow_run, version)


def _latest(name: str) -> Any:
    return mlflow.genai.load_prompt(f"prompts:/{name}@latest", allow_missing=True, cache_ttl_seconds=0)


def _latest_in_catalog(name: str) -> Any:
    """MLflow passes `latest` on to Unity Catalog as an ordinary alias, which nobody has set."""
    client = mlflow.MlflowClient()
    numbers = [int(each.version) for each in client.search_prompt_versions(name)] if client.get_prompt(name) else []
    return client.get_prompt_version(name, max(numbers)) if numbers else None


# Writes the journal's runs to MLflow. Reads run ids on standard input, and ends when that does.
#
# Every step can be repeated: the journal records what MLflow has, and only the rest is sent.

KEY_TAG = "promptvet.item"
MOST_CASES = 10_000
RETRY_AFTER_SECONDS = 5
WATCH_SECONDS = 0.02
STATUS = {"stopped": "KILLED", "finished": "FINISHED"}


class RunMirror:
    def __init__(self, journal: Journal, run: Run) -> None:
        self._journal = journal
        self._run = run
        with shared_lock(journal.home):
            self._client = mlflow.MlflowClient()
            self._known = journal.mirrored(run.id)
            self._experiment_id = self._experiment()

    def sync(self) -> None:
        run, experiment = self._run, self._experiment_id
        trials = standings(self._journal, run)
        parent = self._write("run", experiment, layout.of_run(run, trials), STATUS.get(run.state, "RUNNING"))
        items = {f"trial {each.trial.number} {each.trial.candidate}": each for each in trials}
        written = {
            self._write(item, experiment, layout.of_trial(run, each, parent), "FINISHED"): each
            for item, each in items.items()
        }
        if run.state != "finished":
            return
        # A resume with a larger budget can take another path than the run that it continues.
        for item in [each for each in self._known if each.startswith("trial ") and each not in items]:
            if mlflow_id := self._known[item][0]:
                self._client.delete_run(mlflow_id)
            self._journal.forget_mirrored(run.id, item)
        if not is_ranked(self._known):
            # Only now, as each new trial would move the ranks of the others.
            for mlflow_id, each in written.items():
                self._client.log_metric(mlflow_id, "rank", each.rank)
            self._journal.save_mirrored(run.id, TRIALS, parent, LAYOUT)
        if owes_registry(self._known) or (REGISTRY in self._known and COMPLETE not in self._known):
            name = self._known[REGISTRY][0]
            with shared_lock(self._journal.home):
                register_winner(run, parent, name or run.name)
            self._journal.save_mirrored(run.id, REGISTRY, name)
        if self._known.get(COMPLETE) != (parent, LAYOUT):
            chosen = to_trace(run, trials, self._journal.failed_attempts(run.id, MOST_CASES, MOST_PER_SIDE))
            log_traces(chosen, experiment, parent, {each.role: mlflow_id for mlflow_id, each in written.items()})
            self._journal.save_mirrored(run.id, COMPLETE, parent, LAYOUT)

    def _experiment(self) -> str:
        if "experiment" in self._known:
            return self._known["experiment"][0]
        name = experiment_name(self._run)
        if found := self._client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":
                self._client.restore_experiment(found.experiment_id)
            experiment = found.experiment_id
        else:
            # With no server, MLflow would put artifacts in ./mlruns.
            on_disk = not self._run.tracking_uri.startswith(("http", "databricks"))
            artifacts = (self._journal.home / ARTIFACTS).as_uri() if on_disk else None
            kind = {"mlflow.experimentKind": "custom_model_development"}
            experiment = self._client.create_experiment(name, artifacts, kind)
        self._journal.save_mirrored(self._run.id, "experiment", experiment)
        return str(experiment)

    def _write(self, item: str, experiment: str, entry: layout.MlflowRun, status: str) -> str:
        mlflow_id, written = self._known.get(item, ("", ""))
        version = digest([vars(entry), status])
        if written == version:
            return mlflow_id
        if not mlflow_id:
            mlflow_id = self._create(item, experiment, entry)
            self._journal.save_mirrored(self._run.id, item, mlflow_id)
        now = int(1000 * time.time())
        self._client.log_batch(
            mlflow_id,
            params=[Param(key, value) for key, value in entry.params.items()],
            tags=[RunTag(key, value) for key, value in entry.tags.items()],
        )
        self._client.log_batch(mlflow_id, [Metric(key, value, now, 0) for key, value in entry.metrics.items()])
        for name, text in entry.files.items():
            self._client.log_text(mlflow_id, text, name)
        if entry.tables:
            tables = as_text([{"path": name, "type": "table"} for name in entry.tables])
            self._client.set_tag(mlflow_id, "mlflow.loggedArtifacts", tables)
        self._client.update_run(mlflow_id, status, entry.name)
        if status != "RUNNING":
            self._client.set_terminated(mlflow_id, status)
        self._journal.save_mirrored(self._run.id, item, mlflow_id, version)
        return mlflow_id

    def _create(self, item: str, experiment: str, entry: layout.MlflowRun) -> str:
        """An earlier try may have been stopped after MLflow made the run, and before the journal knew its id."""
        key = digest([self._run.id, item])
        if item in self._known and (made := self._client.search_runs([experiment], f"tags.`{KEY_TAG}` = '{key}'")):
            return str(made[0].info.run_id)
        self._journal.save_mirrored(self._run.id, item, "")
        return str(
            self._client.create_run(experiment, run_name=entry.name, tags=entry.tags | {KEY_TAG: key}).info.run_id
        )


def sync(journal: Journal, run_id: str, wait: bool = True) -> bool:
    """Returns whether MLflow now has all that the journal has of the run.

    Unless it is to `wait`, it leaves a run to another process that is writing it.
    """
    try:
        with run_lock(journal.home, run_id, wait):
            run = journal.run(run_id, MOST_CASES)
            if run.tracking_uri == without_password(os.environ["MLFLOW_TRACKING_URI"]):
                RunMirror(journal, run).sync()
    except Timeout:
        return False
    except Exception:
        credentials = urlsplit(os.environ["MLFLOW_TRACKING_URI"]).netloc.rpartition("@")[0]
        print(Secrets().hide_in_message(traceback.format_exc().replace(f"{credentials}@", "@")), file=sys.stderr)
        return False
    return True


def main(home: Path) -> int:
    repoint_artifacts(home)
    with closing(Journal(home)) as journal:
        failed: dict[str, float] = {}
        for line in sys.stdin:
            # After a failure, one more try at the end is enough: a dead server makes each one slow.
            if (run_id := line.strip()) not in failed and not sync(journal, run_id):
                failed[run_id] = time.monotonic()
        if not all(
            time.monotonic() - when > RETRY_AFTER_SECONDS and sync(journal, each) for each, when in failed.items()
        ):
            return 1
        for owed in journal.run_ids():
            if is_owed(journal.mirrored(owed)):
                sync(journal, owed, wait=False)
    return 0


def end_with_the_journal(path: Path, first: os.stat_result) -> None:
    """This process outlives the command. If the project is deleted or moved, MLflow would make its folders again."""
    with suppress(OSError):
        while os.path.samestat(path.stat(), first):
            time.sleep(WATCH_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    watched = folder / "journal.db"
    threading.Thread(target=end_with_the_journal, args=(watched, watched.stat()), daemon=True).start()
    sys.exit(main(folder))
