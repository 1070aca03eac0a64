"""The child process that copies runs from the journal, promptvet's own database, to MLflow.

`launcher.Mirror` starts it as `python -m promptvet.runs.tracking.mirror HOME`, and writes a run's id to its standard
input whenever more of that run is saved. When the input closes, the process catches up on earlier runs and exits.

Every step is safe to repeat. The journal records each "item" that has been copied (the experiment, the run, each trial)
with its MLflow id and a version, and only new or changed items are sent. `launcher.Mirrored` describes that record, and
`layout.py` decides the content.
"""

import atexit
import gc
import os
import sys
import threading
import time
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

if __name__ == "__main__":
    # Collecting garbage while MLflow is imported would take a third of the time, and find none.
    gc.set_threshold(1_000_000)

import mlflow
from filelock import Timeout
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils import request_utils

from promptvet.config.files import write_files
from promptvet.config.prompts import text_of
from promptvet.models.secrets import Secrets
from promptvet.notices import say
from promptvet.results import OptimizeResult
from promptvet.runs.journal.records import Run, RunHeader, local_uri
from promptvet.runs.journal.store import Journal
from promptvet.runs.tracking.launcher import (
    ARTIFACTS,
    COMPLETE,
    LAYOUT,
    REGISTRY,
    TRIALS,
    experiment_name,
    is_databricks,
    is_owed,
    is_ranked,
    mirror_lock,
    owes_registry,
    prompt_name,
    repoint_artifacts,
    shared_lock,
    without_password,
)
from promptvet.runs.tracking.layout import MlflowRun, parent_run, read_trials, trial_run
from promptvet.runs.tracking.traces import MAX_TRACES_PER_SIDE, choose_traces, log_traces
from promptvet_metrics.records import as_text, digest

MAX_ATTEMPTS_READ = 10_000  # Of a larger `eval`, only this many attempts are read, and then some later failures.
MAX_REGISTERED_CHARS = 100_000  # MLflow's limit for the text of a prompt.
WATCH_SECONDS = 0.02  # How often the process checks that the journal is still there.
STATUSES = {"running": "RUNNING", "stopped": "KILLED", "finished": "FINISHED"}
KEY_TAG = "promptvet.item"  # The tag by which an MLflow run is found again if its id was never recorded.
SERVED = "mlflow-artifacts:/"  # An artifact location that is relative to the folder of whichever server shows the run.
SHARED_DATABASES = ("postgresql", "mysql", "mssql")
MAX_LAST_TRIES = 5

WHILE_BUSY = {"total": 5, "status": 5, "connect": 0, "read": 0, "backoff_factor": 0.5, "retry_after_max": 60}
"""A request is repeated if the server answers that it is busy. One that gets no answer fails at once."""

PROGRESS = "progress"
"""The item whose version is an unfinished run's `_progress_hash` at the time that the run was last copied."""


def main(home: Path, run_ids: Iterable[str]) -> int:
    """Copies each run as its id arrives, and then whatever MLflow lacks of earlier runs. Returns the exit code."""
    repoint_artifacts(home)
    with closing(Journal(home)) as journal:
        failed = []
        for run_id in run_ids:
            # After a failure, the run waits for the end: a dead server makes each try slow.
            if run_id not in failed and _has_moved_on(journal, run_id) and not sync(journal, run_id):
                failed.append(run_id)
        if not all(_try_again(journal, run_id) for run_id in failed):
            return 1
        for run_id in journal.run_ids():
            if is_owed(journal.mirrored(run_id)) and _has_moved_on(journal, run_id):
                sync(journal, run_id, wait=False)
    return 0


def _try_again(journal: Journal, run_id: str) -> bool:
    """Tries to copy a run for as long as each try gets further, and returns whether one succeeded."""
    for _ in range(MAX_LAST_TRIES):
        before = journal.mirrored(run_id)
        if sync(journal, run_id):
            return True
        if journal.mirrored(run_id) == before:
            break
    return False


def sync(journal: Journal, run_id: str, wait: bool = True) -> bool:
    """Copies one run to MLflow. Returns False, and prints the cause to stderr, if that fails.

    A run that belongs to another MLflow store is skipped. If another process is copying the run and `wait` is false,
    this returns False at once.
    """
    uri = os.environ["MLFLOW_TRACKING_URI"]
    try:
        with mirror_lock(journal.home, run_id, wait):
            header = journal.header(run_id)
            if header.tracking_uri != without_password(uri):
                return True
            # Taken before the run is read, so that anything saved during the copy is sent next time.
            progress = _progress_hash(journal, header)
            RunMirror(journal, journal.run(run_id, MAX_ATTEMPTS_READ)).sync()
            if header.state != "finished":
                journal.save_mirrored(run_id, PROGRESS, "", progress)
    except Timeout:
        return False
    except Exception:
        credentials = urlsplit(uri).netloc.rpartition("@")[0]
        print(Secrets().hide_in_message(traceback.format_exc().replace(f"{credentials}@", "@")), file=sys.stderr)
        return False
    return True


class RunMirror:
    """Copies what is visible of one run to MLflow. Creating it finds or creates the run's MLflow experiment."""

    def __init__(self, journal: Journal, run: Run) -> None:
        self._journal = journal
        self._run = run.visible()
        self._has_server = not run.tracking_uri.startswith(("sqlite", *SHARED_DATABASES))
        with shared_lock(journal.home):
            if run.tracking_uri.startswith(SHARED_DATABASES):
                # In an empty database, the client would give the Default experiment a path on this machine.
                mlflow.tracking._get_store(artifact_uri=SERVED)
            self._client = mlflow.MlflowClient()
            self._mirrored = journal.mirrored(run.id)
            self._restore_deleted()
            self._experiment_id = self._find_or_create_experiment()

    def sync(self) -> None:
        """Writes the run and its trials. Once it has finished, adds their ranks, an exported winner and the traces."""
        run = self._run
        journal = self._journal
        trials = read_trials(journal, run)
        parent_id = self._write("run", parent_run(run, trials), STATUSES[run.state])
        by_item = {f"trial {ranked.trial.number} {ranked.trial.candidate}": ranked for ranked in trials}
        by_mlflow_id = {}
        for item, ranked in by_item.items():
            by_mlflow_id[self._write(item, trial_run(run, ranked, parent_id), "FINISHED")] = ranked
        if run.state != "finished":
            return

        self._delete_trials_other_than(by_item)
        if not is_ranked(self._mirrored):
            # Ranks are logged only at the end, because each new trial would change them.
            for mlflow_id, ranked in by_mlflow_id.items():
                self._client.log_metric(mlflow_id, "rank", ranked.rank, synchronous=True)
            journal.save_mirrored(run.id, TRIALS, parent_id, LAYOUT)
        # An exported winner is registered again if `clean --mlflow` has deleted the store since.
        if owes_registry(self._mirrored) or (REGISTRY in self._mirrored and COMPLETE not in self._mirrored):
            name, _ = self._mirrored[REGISTRY]
            with shared_lock(journal.home):
                self._register_winner(name or run.name, parent_id)
            journal.save_mirrored(run.id, REGISTRY, name)
        if self._mirrored.get(COMPLETE) != (parent_id, LAYOUT):
            later_failures = []
            if run.kind == "eval":
                later_failures = journal.failed_attempts(run.id, MAX_ATTEMPTS_READ, MAX_TRACES_PER_SIDE)
            ids_by_role: dict[str, str] = {ranked.role: mlflow_id for mlflow_id, ranked in by_mlflow_id.items()}
            log_traces(choose_traces(run, trials, later_failures), self._experiment_id, parent_id, ids_by_role)
            journal.save_mirrored(run.id, COMPLETE, parent_id, LAYOUT)

    def _restore_deleted(self) -> None:
        """Restores what was deleted of the run's copy. What is gone for good is forgotten, to be made anew."""
        copies = {item: mlflow_id for item, (mlflow_id, _) in self._mirrored.items() if item.startswith("trial ")}
        parent = self._find_run(self._mirrored.get("run", ("", ""))[0])
        if not parent:
            # A record with no id stays, as `_create` needs it.
            made = ["experiment", "run", TRIALS, COMPLETE, *copies]
            gone = [item for item in made if self._mirrored.get(item, ("", ""))[0]]
        elif self._run.state == "running" and parent.lifecycle_stage == "active":
            return
        else:
            if self._client.get_experiment(parent.experiment_id).lifecycle_stage == "deleted":
                self._client.restore_experiment(parent.experiment_id)
            found = {item: self._find_run(mlflow_id) for item, mlflow_id in copies.items() if mlflow_id}
            for info in (parent, *found.values()):
                if info and info.lifecycle_stage == "deleted":
                    self._client.restore_run(info.run_id)
            gone = [item for item, info in found.items() if not info]
        for item in gone:
            self._journal.forget_mirrored(self._run.id, item)
            del self._mirrored[item]

    def _find_run(self, mlflow_id: str) -> Any:
        """Returns the `info` of an MLflow run, or None if the store has no such run."""
        try:
            return self._client.get_run(mlflow_id).info if mlflow_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None

    def _find_or_create_experiment(self) -> str:
        """Returns the id of the run's MLflow experiment. One that the user has deleted is restored."""
        if "experiment" in self._mirrored:
            return self._mirrored["experiment"][0]
        name = experiment_name(self._run)
        if experiment := self._client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
            if experiment.lifecycle_stage == "deleted":
                self._client.restore_experiment(experiment_id)
        else:
            # With no server, MLflow would put artifacts in ./mlruns. A shared database gets no path on this machine.
            artifacts = None if self._has_server else SERVED
            if self._run.tracking_uri.startswith("sqlite"):
                artifacts = (self._journal.home / ARTIFACTS).as_uri()
            tags = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = self._client.create_experiment(name, artifacts, tags)
        self._journal.save_mirrored(self._run.id, "experiment", experiment_id)
        return str(experiment_id)

    def _write(self, item: str, entry: MlflowRun, status: str) -> str:
        """Creates or updates an item's MLflow run, and returns its id. Nothing is sent if the content is unchanged."""
        mlflow_id, written_version = self._mirrored.get(item, ("", ""))
        version = digest([vars(entry), status])
        if written_version == version:
            return mlflow_id
        if not mlflow_id:
            mlflow_id = self._create(item, entry)
            self._journal.save_mirrored(self._run.id, item, mlflow_id)

        now_ms = int(1000 * time.time())
        tags = dict(entry.tags)
        if entry.tables:
            tags["mlflow.loggedArtifacts"] = as_text([{"path": name, "type": "table"} for name in entry.tables])
        self._client.log_batch(
            mlflow_id,
            [Metric(key, value, now_ms, 0) for key, value in entry.metrics.items()],
            [Param(key, value) for key, value in entry.params.items()],
            [RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        self._write_files(mlflow_id, entry.files)
        self._client.update_run(mlflow_id, status, entry.name)
        if status != "RUNNING":
            self._client.set_terminated(mlflow_id, status)
        self._journal.save_mirrored(self._run.id, item, mlflow_id, version)
        return mlflow_id

    def _write_files(self, mlflow_id: str, files: dict[str, str]) -> None:
        """Writes a run's artifacts. If they need a server and there is none, they go where `promptvet ui` looks."""
        location = "" if self._has_server else self._find_run(mlflow_id).artifact_uri
        if location.startswith(SERVED):
            folder = self._journal.home / ARTIFACTS / urlsplit(location).path.lstrip("/")
            write_files({folder / name: text for name, text in files.items()})
        else:
            for name, text in files.items():
                self._client.log_text(mlflow_id, text, name)

    def _create(self, item: str, entry: MlflowRun) -> str:
        """Creates an empty MLflow run, and returns its id.

        The item is first recorded with no id. If the process is killed before the id is saved, the next attempt sees
        that record and finds the MLflow run by its KEY_TAG, instead of creating a duplicate.
        """
        key = digest([self._run.id, item])
        if item in self._mirrored:
            existing = self._client.search_runs([self._experiment_id], f"tags.`{KEY_TAG}` = '{key}'")
            if existing:
                return str(existing[0].info.run_id)
        self._journal.save_mirrored(self._run.id, item, "")
        created = self._client.create_run(self._experiment_id, run_name=entry.name, tags=entry.tags | {KEY_TAG: key})
        return str(created.info.run_id)

    def _delete_trials_other_than(self, items: Collection[str]) -> None:
        """Deletes the nested runs of obsolete trials. A search resumed with a larger budget can take another path."""
        for item, (mlflow_id, _) in self._mirrored.items():
            if item.startswith("trial ") and item not in items:
                if mlflow_id:
                    self._client.delete_run(mlflow_id)
                self._journal.forget_mirrored(self._run.id, item)

    def _register_winner(self, name: str, parent_id: str) -> None:
        """Registers each part of the winning prompt, unless its latest version is the same, and links it to the run."""
        run = self._run
        result = run.result
        assert isinstance(result, OptimizeResult) and result.winner
        # MLflow files a prompt under the active experiment, whenever it is loaded or registered.
        mlflow.set_experiment(experiment_id=self._experiment_id)
        # Unity Catalog reserves the dot in a tag's key.
        prefix = "promptvet_" if is_databricks(run.tracking_uri) else "promptvet."
        for part, content in result.winner.prompts.items():
            # The registry would refuse these, and with them the other parts.
            if not text_of(content).strip() or len(text_of(content)) > MAX_REGISTERED_CHARS:
                continue
            registered_name = prompt_name(run.tracking_uri, name, part)
            version = self._latest_version(registered_name)
            if not version or version.template != content:
                tags = {f"{prefix}run": run.id, f"{prefix}verdict": result.verdict}
                version = mlflow.genai.register_prompt(registered_name, content, say(result.reasons[0], "en"), tags)
            self._client.link_prompt_version_to_run(parent_id, version)

    def _latest_version(self, name: str) -> Any:
        """Returns the latest version of a registered prompt, or None."""
        if not is_databricks(self._run.tracking_uri):
            return mlflow.genai.load_prompt(f"prompts:/{name}@latest", allow_missing=True, cache_ttl_seconds=0)
        # MLflow passes `latest` on to Unity Catalog as an ordinary alias, which nobody has set.
        if not self._client.get_prompt(name):
            return None
        numbers = [int(version.version) for version in self._client.search_prompt_versions(name)]
        return self._client.get_prompt_version(name, max(numbers)) if numbers else None


def _has_moved_on(journal: Journal, run_id: str) -> bool:
    """Returns false for an unfinished run that has not changed since it was copied, without loading the whole run."""
    return journal.mirrored(run_id).get(PROGRESS) != ("", _progress_hash(journal, journal.header(run_id)))


def _progress_hash(journal: Journal, run: RunHeader) -> str:
    """Returns a hash that changes whenever a run is saved, or one of its trials is."""
    return digest([run.state, run.seconds, list(journal.trial_numbers(run.id).items())])


def _run_ids_from_stdin(journal_file: Path) -> Iterator[str]:
    """Yields the ids. Except while it waits for one, the process exits if the journal is deleted, moved or replaced.

    This process outlives the command that started it. Without this, MLflow would recreate a deleted project's folders.
    """
    first_seen = journal_file.stat()
    is_working = threading.Event()

    def watch() -> None:
        with suppress(OSError):
            while is_working.wait() and os.path.samestat(journal_file.stat(), first_seen):
                time.sleep(WATCH_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    for line in sys.stdin:
        is_working.set()
        yield line.strip()
        is_working.clear()
    is_working.set()


def _tune_mlflow(home: Path) -> None:
    """Adjusts this process's MLflow where it has no setting. None of it changes what is written."""
    # MLflow has one setting for all retries, with which a dead server would hold a command up for minutes.
    adapter = request_utils.TCPKeepAliveHTTPAdapter
    request_utils.TCPKeepAliveHTTPAdapter = lambda max_retries, **options: adapter(
        max_retries=max_retries.new(**WHILE_BUSY), **options
    )
    if os.environ["MLFLOW_TRACKING_URI"] == local_uri(home):
        from sqlalchemy import Pool, event

        @event.listens_for(Pool, "connect")
        def use_write_ahead_log(connection: Any, _: object) -> None:
            """Makes MLflow's commit of each trace cheap. Closing the connection folds the log into the store."""
            connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            atexit.register(connection.close)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    _tune_mlflow(folder)
    exit_code = main(folder, _run_ids_from_stdin(folder / "journal.db"))
    # This spares the last collection, at exit.
    gc.freeze()
    sys.exit(exit_code)
