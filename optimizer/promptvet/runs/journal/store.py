"""The journal's interface. `tables.py` defines the format.

with open_journal() as journal:
    run = find_run(journal, None)  # The latest run.
    trials = journal.trials(run.id)
"""

import json
import sqlite3
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from promptvet.config.files import make_state_folder, state_folder
from promptvet.config.keys import Cipher
from promptvet.config.loading import command_for
from promptvet.config.objects import is_in_python
from promptvet.errors import EvaluationError, InputError
from promptvet.models.prices import Receipt
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import EvalResult, OptimizeResult, Tracking, TrialResult
from promptvet.runs.journal.migration import migrate
from promptvet.runs.journal.moves import after_journal_move, move_between, relocated_under
from promptvet.runs.journal.records import VERDICT_RUNS, Run, RunHeader
from promptvet.runs.journal.tables import FORMAT, RECEIPT_COLUMNS, SEALED_SUFFIX, Reader, Writer, create_tables
from promptvet.verdict.looks import Look, PastRuns, Sides
from promptvet_metrics import Case

# An experiment file that has moved is recognised by these parts of its fingerprint.
IDENTIFYING_PARTS = ("prompt", "agent", "cases", "metrics")

Result = TypeVar("Result", bound=EvalResult | OptimizeResult)


class TokenTotals(NamedTuple):
    """The sums over one run's answered calls to one model in one role."""

    role: str
    model: str | None
    replies: int
    input: int
    output: int
    cached_input: int
    reasoning: int


def has_journal() -> bool:
    """Returns whether there is a journal, for readers that must not make one."""
    return (state_folder() / "journal.db").exists()


@contextmanager
def open_journal(create: bool = True, cipher: Cipher | None = None) -> Iterator["Journal"]:
    """Opens the journal in the state folder. Without `create`, raises InputError if there is none."""
    home = state_folder()
    if not has_journal():
        if not create:
            raise InputError(Notice("journal.empty", home=home))
        make_state_folder()
    with closing(Journal(home)) as journal:
        journal.follow_move()
        journal.cipher = cipher
        yield journal


@contextmanager
def past_runs() -> Iterator[PastRuns]:
    """Opens the journal to look up earlier runs. If there is no journal, yields an empty one in memory."""
    with open_journal() if has_journal() else closing(Journal(state_folder(), file=":memory:")) as journal:
        yield journal


class Journal:
    """An open journal. It is safe to share among threads, and each write is committed before it returns.

    A journal of an earlier format is migrated as it is opened. Database errors are raised as EvaluationError.

    Without a `cipher`, it gives only what is visible of a sealed run. With one, it seals the runs and replies that it
    stores, and gives for reuse only those that were sealed with it, since anyone could have written the others.
    """

    def __init__(self, home: Path, file: str | None = None) -> None:
        self.home = home
        self.cipher: Cipher | None = None
        self._lock = threading.RLock()
        with self._errors():
            path = file or home / "journal.db"
            self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        """Makes the tables of a new journal, or migrates an earlier one."""
        if self._format() > FORMAT:
            raise InputError(Notice("file.newer", path=self.home / "journal.db"))
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if self._format() == FORMAT:
            return
        with self._writing():
            # Read again, as another process may have created or migrated the tables while this one waited.
            earlier = self._format()
            if earlier == 0:
                create_tables(self._db)
            elif earlier == 1:
                migrate(self._db, self.home)
        if earlier == 1:
            # VACUUM needs disk space for a copy. Without that, the file keeps its size until `clean` runs.
            with suppress(EvaluationError):
                self.vacuum()

    def vacuum(self) -> None:
        """Shrinks the file. SQLite keeps the space of deleted rows until it is told to release it."""
        with self._lock, self._errors():
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def _format(self) -> int:
        ((version,),) = self._db.execute("PRAGMA user_version")
        return int(version)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    # Replies

    def find_reply(self, key: str, run: str) -> Receipt | None:
        """Returns the reply to a request: this run's own, or else the first that any run got."""
        statement = f"SELECT {RECEIPT_COLUMNS} FROM replies WHERE key = ? ORDER BY run != ?, rowid"
        stored_key = key + SEALED_SUFFIX if self.cipher else key
        with self._reading() as reader, closing(self._db.execute(statement, [stored_key, run])) as rows:
            return next(filter(None, (reader.reusable(key, *row) for row in rows)), None)

    def runs_in_scope(self, scope: str) -> list[str]:
        """Returns the migrated runs whose replies belong to a cache scope, although their keys lack its prefix."""
        return [run for (run,) in self._rows("SELECT run FROM unscoped_pairs WHERE scope = ?", scope)]

    def save_reply(self, key: str, receipt: Receipt) -> None:
        """Stores a reply, or a failure that was paid for."""
        with self._writing() as writer:
            writer.reply(key, receipt)

    def receipts(self, run: str) -> list[Receipt]:
        """Returns all that a run has paid for."""
        with self._reading() as reader:
            rows = self._rows(f"SELECT {RECEIPT_COLUMNS} FROM replies WHERE run = ?", run)
            return [reader.receipt(*row) for row in rows]

    def failures(self, run: str) -> dict[str, Receipt]:
        """Returns the failures that a run paid for, by key. Its resume need not pay for them again."""
        statement = f"SELECT key, {RECEIPT_COLUMNS} FROM replies WHERE run = ? AND failed AND key NOT NULL"
        with self._reading() as reader:
            suffix = SEALED_SUFFIX if self.cipher else ""
            rows = {key.removesuffix(suffix): row for key, *row in self._rows(statement, run)}
            return {key: receipt for key, row in rows.items() if (receipt := reader.reusable(key, *row))}

    def retry_failures(self, run: str) -> None:
        """Makes a resume retry the run's failed calls, by clearing their keys. They still count against the budget."""
        self._rows("UPDATE replies SET key = NULL WHERE run = ? AND failed", run)

    def token_totals(self, run: str) -> list[TokenTotals]:
        """Returns the tokens of a run's replies that have a known usage, by role and model."""
        statement = """
            SELECT role, model, count(*), sum(input), sum(output), total(cached), total(reasoning) FROM (
                SELECT role, model, json_extract(reply, '$.input_tokens') AS input,
                    json_extract(reply, '$.output_tokens') AS output,
                    json_extract(reply, '$.cached_input_tokens') AS cached,
                    json_extract(reply, '$.reasoning_tokens') AS reasoning
                FROM replies WHERE run = ? AND NOT failed
            ) WHERE input NOT NULL AND output NOT NULL GROUP BY role, model
        """
        return [TokenTotals(*row) for row in self._rows(statement, run)]

    # Runs

    def save_header(self, run: RunHeader) -> None:
        """Adds a run, or updates what its header says."""
        with self._writing() as writer:
            writer.header(run)

    def save_finished(self, run: Run) -> None:
        """Stores a run with its result, all or nothing."""
        with self._writing() as writer:
            writer.finished_run(run)

    def run(self, run_id: str, max_attempts: int | None = None) -> Run:
        """Returns a whole run, or raises InputError if it is unknown.

        `max_attempts` limits an `eval`'s attempts. With 0, a verdict has its result and no `findings`, which is quick.
        """
        with self._reading() as reader:
            run = reader.run(run_id, max_attempts)
        if not run:
            raise self._no_such_run(run_id)
        if not (self.cipher and run.result):
            return run
        with self._whole(run_id) as reader:
            whole = reader.run(run_id, max_attempts)
        assert whole
        # These can change after a run has finished.
        moved = run.model_dump(include={"experiment", "export_to", "cases_file", "tracking_uri"})
        whole.add_warnings(run.warnings)
        return whole.model_copy(update=moved)

    def runs(self, run_ids: Iterable[str]) -> list[Run]:
        """Returns what is visible of these runs. The text of a case that several have scored is in memory once."""
        with self._reading() as reader:
            return [run for run_id in run_ids if (run := reader.run(run_id, None))]

    def header(self, run_id: str) -> RunHeader:
        """Returns a run's header. Raises InputError if there is no such run."""
        with self._reading() as reader:
            for (stored,) in self._rows("SELECT header FROM runs WHERE id = ?", run_id):
                return RunHeader.model_validate(reader.value(stored))
        raise self._no_such_run(run_id)

    def headers(self, kinds: Collection[str] = (), experiment: str | None = None) -> Iterator[RunHeader]:
        """Yields the headers of the runs that `run_ids` lists."""
        return map(self.header, self.run_ids(kinds, experiment))

    def run_ids(self, kinds: Collection[str] = (), experiment: str | None = None) -> list[str]:
        """Returns the ids of all runs, or of those of some kinds or of one experiment, newest first."""
        rows = self._rows(
            "SELECT id, kind FROM runs WHERE ?1 IS NULL OR experiment = ?1 ORDER BY rowid DESC", experiment
        )
        return [run_id for run_id, kind in rows if not kinds or kind in kinds]

    def experiments(self, kinds: Collection[str] = ()) -> list[str]:
        """Returns the paths of the experiments with a run, of any kind or of one of these, the latest first."""
        rows = self._rows("SELECT experiment, kind FROM runs ORDER BY rowid DESC")
        return list(dict.fromkeys(path for path, kind in rows if not kinds or kind in kinds))

    def failed_attempts(self, run: str, skip: int, limit: int) -> list[Attempt]:
        """Returns up to `limit` of an `eval`'s attempts that did not pass, with veto violations first.

        The `eval`'s first `skip` attempts are ignored, whether they passed or not. Those at hidden cases have no text.
        """
        violations: list[Attempt] = []
        others: list[Attempt] = []
        with self._reading() as reader:
            attempts = (attempt for result in reader.case_results(run, "eval") for attempt in result.attempts)
            for attempt in islice(attempts, skip, None):
                kept = violations if attempt.vetoes else others
                if not attempt.passed and len(kept) < limit:
                    kept.append(attempt)
            stored = reader.run(run, max_attempts=0)
        assert stored
        return stored.hidden_cases().attempts((violations + others)[:limit])

    # Trials

    def save_trial(self, run: str, trial: TrialResult, evaluation: Evaluation) -> None:
        """Stores a trial with its results, replacing any earlier record of the same candidate in this run."""
        with self._writing() as writer:
            writer.trial(run, trial, evaluation)

    def forget_trials(self, run: str) -> None:
        """Removes a run's trials, which its resume will make again."""
        with self._writing():
            self._rows("DELETE FROM trials WHERE run = ?", run)
            self._rows("DELETE FROM evaluations WHERE run = ? AND name LIKE 'trial %'", run)

    def trials(self, run: str) -> list[TrialResult]:
        """Returns a run's trials, by number."""
        with self._reading() as reader:
            rows = self._rows("SELECT record FROM trials WHERE run = ? ORDER BY number", run)
            return [reader.trial(run, stored) for (stored,) in rows]

    def trial_numbers(self, run: str) -> dict[str, int]:
        """Returns each trial's number by its candidate, in the order in which each was last kept or dropped."""
        return dict(self._rows("SELECT candidate, number FROM trials WHERE run = ? ORDER BY rowid", run))

    # What the verdict asks of earlier runs

    def looks(self) -> list[Look]:
        """Returns every look, oldest first. With a cipher, one that was not sealed with it is `only_counted`."""
        looks = []
        with self._reading() as reader:
            for (run,) in self._rows("SELECT run FROM looks JOIN runs ON runs.id = looks.run ORDER BY runs.rowid"):
                with reader.unsealed(run) as whole:
                    if look := (whole or reader).look(run):
                        looks.append(look.only_counted() if self.cipher and not whole else look)
        return looks

    def holdout_results(self, run: str) -> Sides:
        """Returns the baseline's and the winner's results in a run's look."""
        with self._whole(run) if self.cipher else self._reading() as reader:
            return Sides(reader.evaluation(run, "holdout baseline"), reader.evaluation(run, "holdout winner"))

    def train_cases(self) -> list[Case]:
        """Returns the cases that any search or `vet` has had in train."""
        rows = self._rows("SELECT DISTINCT cases FROM evaluations WHERE name = 'train baseline'")
        batches = dict.fromkeys(batch for (stored,) in rows for batch in json.loads(stored))
        searches = self._rows("SELECT outcome FROM runs WHERE kind = 'optimize' AND outcome NOT NULL")
        with self._reading() as reader:
            # Each case has a row for each attempt, which starts with its id, input and expected answer.
            scored = [rows[0][:3] for batch in batches for rows in reader.value(json.dumps(batch))]
            unscored = [row for (stored,) in searches for row in reader.value(stored)["findings"].get("unscored", [])]
        return [Case(*row) for row in scored + unscored]

    def train_keys(self) -> set[str]:
        """Returns `CaseIdentity.keys` of the cases that any search or `vet` has had in train."""
        with self._reading() as reader:
            rows = self._rows("SELECT DISTINCT train_keys FROM runs WHERE train_keys NOT NULL")
            return {key for (stored,) in rows for key in reader.value(stored)}

    def evaluated_in_train(self, only_in_python: bool = False) -> list[CaseResult]:
        """Returns a result for each case that an `eval`, or one of an `Experiment`, has scored in train."""
        results: dict[tuple[str, str], CaseResult] = {}
        for header in self.headers(["eval"]):
            if only_in_python and not is_in_python(header.experiment):
                continue
            with self._reading() as reader:
                run = reader.run(header.id, None) if header.split != "holdout" else None
            if not run:
                continue
            scored = run.evaluation.results if run.evaluation else {}
            results |= {
                (result.group, result.content): result
                for case_id, result in scored.items()
                if case_id not in run.held_out
            }
        return list(results.values())

    def latest_test_of_winner(self, run: Run) -> Run:
        """Returns the latest run that tested this run's winner. Its verdict takes the earlier tests into account."""
        if not run.findings or not run.findings.look:
            return run
        statement = """
            SELECT run FROM looks JOIN runs ON runs.id = looks.run
            WHERE finalist_key = ? ORDER BY runs.rowid DESC LIMIT 1
        """
        ((latest,),) = self._rows(statement, run.findings.look.finalist_key)
        return run if latest == run.id else self.run(latest)

    # Remembered paths

    def follow_move(self) -> None:
        """Updates the runs' paths if the project has been moved or copied since the journal was last opened."""
        old_home = self._place("home")
        if old_home != str(self.home):
            if old_home:
                self._move_runs(self.headers(), lambda run: after_journal_move(run, Path(old_home), self.home))
            self._save_place("home", str(self.home))

    def adopt_moved_runs(self, experiment: Path, fingerprint: Mapping[str, str]) -> None:
        """Keeps an experiment's history after its file is moved or renamed.

        If the experiment has no runs, it takes over the runs of an identical experiment whose file no longer exists.
        """
        known = self.experiments()
        if str(experiment) in known:
            return
        for gone in [path for path in known if not Path(path).exists() and not is_in_python(path)]:
            latest = next(self.headers(experiment=gone))
            if all(latest.fingerprint[part] == fingerprint[part] for part in IDENTIFYING_PARTS):
                move = move_between(Path(gone), experiment)
                self._move_runs(self.headers(experiment=gone), partial(move.applied, experiment=str(experiment)))
                return

    def first_path(self, folder: Path) -> str:
        """Returns where an experiment's folder was before any move. The agent's cache keys include that path."""
        return self._place(str(folder)) or str(folder)

    def exported_to(self, experiment: str) -> str | None:
        """Returns the folder that the experiment's latest export went to."""
        return self._place(f"export of {experiment}")

    def save_export(self, experiment: str, folder: Path) -> None:
        self._save_place(f"export of {experiment}", str(folder.resolve()))

    def label_sheet(self, experiment: str) -> Path | None:
        """Returns the file that the experiment's latest `calibrate --sample` wrote."""
        path = self._place(f"labels of {experiment}")
        return Path(path) if path else None

    def save_label_sheet(self, experiment: str, path: Path) -> None:
        self._save_place(f"labels of {experiment}", str(path.resolve()))

    # What MLflow has been sent

    def mirrored(self, run: str) -> dict[str, tuple[str, str]]:
        """Returns, for each item of a run that MLflow has, its id there and the last version that was fully written."""
        rows = self._rows("SELECT item, mlflow_id, version FROM mirrored WHERE run = ?", run)
        return {item: (mlflow_id, version) for item, mlflow_id, version in rows}

    def save_mirrored(self, run: str, item: str, mlflow_id: str, version: str = "") -> None:
        self._rows("REPLACE INTO mirrored VALUES (?, ?, ?, ?)", run, item, mlflow_id, version)

    def forget_mirrored(self, run: str, item: str) -> None:
        self._rows("DELETE FROM mirrored WHERE run = ? AND item = ?", run, item)

    def tracking(self, run: RunHeader) -> Tracking:
        """Returns where a run is in MLflow, as far as it has been written there."""
        ids = {item: mlflow_id or None for item, (mlflow_id, _) in self.mirrored(run.id).items()}
        return Tracking(uri=run.tracking_uri, experiment_id=ids.get("experiment"), run_id=ids.get("run"))

    def _no_such_run(self, run_id: str) -> InputError:
        latest = ", ".join(self.run_ids()[:5]) or Notice("input.none")
        return InputError(Notice("journal.unknown_run", run=run_id, home=self.home, latest=latest))

    def _move_runs(self, runs: Iterable[RunHeader], moved: Callable[[RunHeader], RunHeader]) -> None:
        for before in runs:
            after = moved(before)
            if after != before:
                self._save_place(str(Path(after.experiment).parent), self.first_path(Path(before.experiment).parent))
                self.save_header(after)

    def _place(self, name: str) -> str | None:
        return next((path for (path,) in self._rows("SELECT path FROM places WHERE name = ?", name)), None)

    def _save_place(self, name: str, path: str) -> None:
        self._rows("REPLACE INTO places VALUES (?, ?)", name, path)

    def _rows(self, statement: str, *values: Any) -> list[Any]:
        with self._lock, self._errors():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        """Opens a read transaction, since a record spans several rows and another process may be writing."""
        with self._lock, self._errors(), self._db:
            self._db.execute("BEGIN")
            yield Reader(self._db, self.cipher)

    @contextmanager
    def _whole(self, run: str) -> Iterator[Reader]:
        """Yields a reader of a sealed run with its text. Raises InputError if the cipher does not open it."""
        with self._reading() as reader, reader.unsealed(run) as whole:
            if not whole:
                raise InputError(Notice("journal.other_key", run=run))
            yield whole

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with self._lock, self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield Writer(self._db, self.cipher)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise EvaluationError(Notice("journal.disk", path=self.home / "journal.db", cause=error)) from None


def find_run(journal: Journal, run: str | None, with_verdict: bool = False) -> Run:
    """Returns the named run, or else the latest. With `with_verdict`, the latest is never an `eval`.

    A run that tuned a rubric never stands in for one of the user's prompt.
    """
    ids = [run] if run else journal.run_ids(VERDICT_RUNS if with_verdict else ())
    if not ids:
        raise InputError(Notice("journal.no_such_run_yet", home=journal.home))
    latest = next((run_id for run_id in ids if not journal.header(run_id).tunes_rubric), ids[0])
    # With PROMPTVET_HOME, a project can move and leave its journal behind.
    return relocated_under(journal.run(latest), Path.cwd())


def finished_result(journal: Journal, run: Run) -> EvalResult | OptimizeResult:
    """Returns a run's visible result, with its current MLflow ids. Raises InputError if the run has not finished."""
    result = run.visible_result()
    if not result:
        command = command_for(run.kind, run.experiment, run.options, "resume")
        advice = (
            Notice("journal.resume", command=command)
            if run.kind in ("optimize", "vet")
            else Notice("journal.run_again")
        )
        raise InputError(Notice("journal.unfinished", run=run.id, advice=advice))
    result = result.model_copy(update={"mlflow": journal.tracking(run)})
    if isinstance(result, OptimizeResult):
        return result.model_copy(update={"winner_trial": winner_trial(journal, run)})
    return result


def stored_result(journal: Journal, run: Run, kind: type[Result]) -> Result:
    """Returns a run's result, as `finished_result` does. Raises InputError if it is of another kind."""
    result = finished_result(journal, run)
    if not isinstance(result, kind):
        raise InputError(Notice("journal.no_winner", run=run.id, command=run.kind))
    return result


def winner_trial(journal: Journal, run: Run) -> int | None:
    """Returns the winner's number among the trials. For a `confirm`, those are the trials of its search."""
    if not run.findings or "winner" not in run.findings.train:
        return None
    return journal.trial_numbers(run.search or run.id).get(run.findings.train["winner"].candidate.id)
