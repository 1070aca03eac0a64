"""The journal: every reply, trial and result, in SQLite."""

import os
import sqlite3
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from promptvet.config.files import write_files
from promptvet.errors import EvaluationError, InputError
from promptvet.models.prices import Receipt
from promptvet.results import CaseResult, EvalResult, Tracking, TrialResult
from promptvet.runs.journal.moves import with_journal
from promptvet.runs.journal.records import SEARCHES, Run
from promptvet_metrics import Transcript

FORMAT = 1
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, kind TEXT, experiment TEXT, record TEXT);
CREATE TABLE IF NOT EXISTS replies (
    key TEXT, run TEXT, role TEXT, model TEXT, reply TEXT, usd REAL, error TEXT, PRIMARY KEY (key, run)
);
CREATE INDEX IF NOT EXISTS replies_by_run ON replies (run);
CREATE TABLE IF NOT EXISTS cases (run TEXT, number INTEGER, record TEXT, PRIMARY KEY (run, number));
CREATE TABLE IF NOT EXISTS trials (run TEXT, candidate TEXT, record TEXT, PRIMARY KEY (run, candidate));
CREATE TABLE IF NOT EXISTS mirrored (run TEXT, item TEXT, mlflow_id TEXT, version TEXT, PRIMARY KEY (run, item));
PRAGMA user_version = {FORMAT};
COMMIT;
"""
# Added without a new format, as a journal that lacks it is complete, and earlier releases pass it over.
PLACES = "CREATE TABLE IF NOT EXISTS places (name TEXT PRIMARY KEY, path TEXT);"
HOME = "home"
DISK_ADVICE = "Check that its disk has room and that it can be written, or set PROMPTVET_HOME"
RECEIPT = "run, role, model, reply, usd, error"
_TRANSCRIPT = TypeAdapter(Transcript)


def _receipt(run: str, role: str, model: str | None, reply: str, usd: float, error: str | None) -> Receipt:
    return Receipt(run, role, model, _TRANSCRIPT.validate_json(reply), usd, error)


def _with_cases(run: Run, cases: list[CaseResult]) -> Run:
    if not isinstance(run.result, EvalResult):
        return run
    return run.model_copy(update={"result": run.result.model_copy(update={"cases": cases})})


def state_folder() -> Path:
    return Path(os.environ.get("PROMPTVET_HOME") or ".promptvet").expanduser().resolve()


def has_journal() -> bool:
    """For readers that must not make one."""
    return (state_folder() / "journal.db").exists()


@contextmanager
def open_journal(create: bool = True) -> Iterator["Journal"]:
    home = state_folder()
    if not has_journal():
        if not create:
            raise InputError(f"{home}: holds no runs. Run `promptvet optimize FILE` here first, or set PROMPTVET_HOME.")
        # The folder may be one that the user has other files in.
        ignored = "journal.db*\nmlflow*\n" if any(home.glob("*")) else "*\n"
        if not (home / ".gitignore").exists():
            write_files({home / ".gitignore": ignored})
    with closing(Journal(home)) as journal:
        journal.follow_move()
        yield journal


class Journal:
    """Safe to share among threads. Each write is committed before it returns."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self._lock = threading.Lock()
        with self._errors():
            self._db = sqlite3.connect(home / "journal.db", timeout=60, isolation_level=None, check_same_thread=False)
            ((version,),) = self._db.execute("PRAGMA user_version")
            if version > FORMAT:
                raise InputError(f"{home / 'journal.db'}: a newer promptvet wrote it. Upgrade promptvet.")
            self._db.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {'' if version else SCHEMA} {PLACES}"
            )

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def find_reply(self, key: str, run: str) -> Receipt | None:
        rows = self._execute(f"SELECT {RECEIPT} FROM replies WHERE key = ? ORDER BY run != ?, rowid LIMIT 1", key, run)
        return _receipt(*rows[0]) if rows else None

    def save_reply(self, key: str, receipt: Receipt) -> None:
        reply = _TRANSCRIPT.dump_json(receipt.reply, exclude_defaults=True).decode()
        values = key, receipt.run, receipt.role, receipt.model, reply, receipt.usd, receipt.error
        self._execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?, ?, ?, ?)", *values)

    def receipts(self, run: str) -> list[Receipt]:
        return [_receipt(*row) for row in self._execute(f"SELECT {RECEIPT} FROM replies WHERE run = ?", run)]

    def failures(self, run: str) -> dict[str, Receipt]:
        """The failures that a run paid for, which its resume need not pay for again."""
        statement = f"SELECT key, {RECEIPT} FROM replies WHERE run = ? AND error NOT NULL AND key NOT NULL"
        return {key: _receipt(*row) for key, *row in self._execute(statement, run)}

    def retry_failures(self, run: str) -> None:
        """They still count against the budget, but a resume asks again."""
        self._execute("UPDATE replies SET key = NULL WHERE run = ? AND error NOT NULL", run)

    def save_run(self, run: Run) -> None:
        """An `eval`'s cases get a row each, since parsing one record of them all takes many times its size."""
        update = "experiment = excluded.experiment, record = excluded.record"
        statement = f"INSERT INTO runs VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET {update}"
        cases = run.result.cases if isinstance(run.result, EvalResult) else []
        record = _with_cases(run, []).model_dump_json()
        with self._lock, self._errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute(statement, (run.id, run.kind, run.experiment, record))
            rows = ((run.id, number, each.model_dump_json()) for number, each in enumerate(cases))
            self._db.executemany("REPLACE INTO cases VALUES (?, ?, ?)", rows)

    def run(self, run_id: str, most_cases: int = sys.maxsize) -> Run:
        if not (rows := self._execute("SELECT record FROM runs WHERE id = ?", run_id)):
            latest = ", ".join(self.run_ids()[:5]) or "none"
            raise InputError(f'There is no run "{run_id}" in {self.home}. The latest are: {latest}.')
        cases = self._execute("SELECT record FROM cases WHERE run = ? ORDER BY number LIMIT ?", run_id, most_cases)
        return _with_cases(
            Run.model_validate_json(rows[0][0]), [CaseResult.model_validate_json(each) for (each,) in cases]
        )

    def failed_cases(self, run: str, skip: int, most: int) -> list[CaseResult]:
        """An `eval`'s attempts that did not pass, beyond its first `skip`. Violations come first."""
        statement = """
            SELECT record FROM cases WHERE run = ? AND number >= ? AND json_extract(record, '$.passed') IS NOT 1
            ORDER BY json_array_length(record, '$.vetoes') = 0, number LIMIT ?
        """
        return [CaseResult.model_validate_json(each) for (each,) in self._execute(statement, run, skip, most)]

    def run_ids(self, kinds: Collection[str] = (), experiment: str | None = None) -> list[str]:
        """Newest first."""
        rows = self._execute("SELECT id, kind, experiment FROM runs ORDER BY rowid DESC")
        return [each for each, kind, path in rows if (not kinds or kind in kinds) and experiment in (None, path)]

    def experiments(self) -> list[str]:
        """The one with the newest run first."""
        return [each for (each,) in self._execute("SELECT experiment FROM runs GROUP BY 1 ORDER BY max(rowid) DESC")]

    def follow_move(self) -> None:
        """Points the runs to where their project is, if it has been moved or copied since the journal was last open."""
        if (old_home := self._place(HOME)) != str(self.home):
            self.move_runs(
                self.run_ids(), lambda run: with_journal(run, Path(old_home) if old_home else None, self.home)
            )
            self._save_place(HOME, str(self.home))

    def move_runs(self, ids: Iterable[str], moved: Callable[[Run], Run]) -> None:
        for before in (self.run(each, most_cases=0) for each in ids):
            if (after := moved(before)) != before:
                self._save_place(str(Path(after.experiment).parent), self.first_path(Path(before.experiment).parent))
                self.save_run(after)

    def first_path(self, folder: Path) -> str:
        """Where an experiment's folder was before any move. Its agent's replies are stored under that path."""
        return self._place(str(folder)) or str(folder)

    def exported_to(self, experiment: str) -> str | None:
        """The folder that the experiment's latest export went to."""
        return self._place(f"export of {experiment}")

    def save_export(self, experiment: str, folder: Path) -> None:
        self._save_place(f"export of {experiment}", str(folder.resolve()))

    def label_sheet(self, experiment: str) -> Path | None:
        """The file that the experiment's latest `calibrate --sample` wrote."""
        return Path(path) if (path := self._place(f"labels of {experiment}")) else None

    def save_label_sheet(self, experiment: str, path: Path) -> None:
        self._save_place(f"labels of {experiment}", str(path.resolve()))

    def searches(self) -> list[Run]:
        """Every `optimize`, `vet` and `confirm`, oldest first."""
        return [self.run(each) for each in reversed(self.run_ids(SEARCHES))]

    def save_trial(self, run: str, trial: TrialResult) -> None:
        self._execute("REPLACE INTO trials VALUES (?, ?, ?)", run, trial.candidate, trial.model_dump_json())

    def forget_trials(self, run: str) -> None:
        self._execute("DELETE FROM trials WHERE run = ?", run)

    def trials(self, run: str) -> list[TrialResult]:
        rows = self._execute("SELECT record FROM trials WHERE run = ?", run)
        return sorted((TrialResult.model_validate_json(each) for (each,) in rows), key=lambda trial: trial.number)

    def trial_numbers(self, run: str) -> dict[str, int]:
        """By candidate, in the order in which each was last kept or dropped."""
        statement = "SELECT candidate, json_extract(record, '$.number') FROM trials WHERE run = ? ORDER BY rowid"
        return dict(self._execute(statement, run))

    def mirrored(self, run: str) -> dict[str, tuple[str, str]]:
        """For each item that MLflow has: its id there, and the version that was written whole."""
        rows = self._execute("SELECT item, mlflow_id, version FROM mirrored WHERE run = ?", run)
        return {item: (mlflow_id, version) for item, mlflow_id, version in rows}

    def save_mirrored(self, run: str, item: str, mlflow_id: str, version: str = "") -> None:
        self._execute("REPLACE INTO mirrored VALUES (?, ?, ?, ?)", run, item, mlflow_id, version)

    def forget_mirrored(self, run: str, item: str) -> None:
        self._execute("DELETE FROM mirrored WHERE run = ? AND item = ?", run, item)

    def tracking(self, run: Run) -> Tracking:
        ids = {item: mlflow_id or None for item, (mlflow_id, _) in self.mirrored(run.id).items()}
        return Tracking(uri=run.tracking_uri, experiment_id=ids.get("experiment"), run_id=ids.get("run"))

    def _place(self, name: str) -> str | None:
        return next((path for (path,) in self._execute("SELECT path FROM places WHERE name = ?", name)), None)

    def _save_place(self, name: str, path: str) -> None:
        self._execute("REPLACE INTO places VALUES (?, ?)", name, path)

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        with self._lock, self._errors():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise EvaluationError(f"{self.home / 'journal.db'}: {error}. {DISK_ADVICE}.") from None
