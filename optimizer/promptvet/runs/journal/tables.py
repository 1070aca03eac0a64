"""The format of the journal, the SQLite database of runs: its tables, and the `Writer` and `Reader` that `store` uses.

Nothing large is stored twice. A long text, or a JSON document such as a batch of cases, becomes a compressed row of
`blobs`, deduplicated by its hash. Other JSON refers to a blob by a string made of a NUL and the blob's id:

    {"output": "<256 characters or more>"}    is stored as    {"output":"\\u000017"}    if the text is blob 17

A run on sealed cases is stored twice. The tables get what is visible of it, and its outcome gets `sealed`: a journal of
that one whole run, encrypted. Each of its replies is encrypted too, beside its usage. What is encrypted names its run,
and a reply its cache key, so that nobody without the cipher can write or swap one.
"""

import hashlib
import json
import re
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from promptvet.config.keys import Cipher
from promptvet.config.prompts import Candidate
from promptvet.models.prices import LOST, Receipt
from promptvet.notices import AS_DATA, Notice, from_data, to_data
from promptvet.records import Attempt, CaseResult, Evaluation, ExampleBlock
from promptvet.results import EvalResult, OptimizeResult, TrialResult, VetResult
from promptvet.runs.journal.records import Dropped, Endpoint, Findings, Run, RunHeader
from promptvet.verdict.decision import Decision
from promptvet.verdict.looks import JudgedCase, Look
from promptvet_metrics import Case, Transcript

FORMAT = 2

# `runs.outcome` is NULL until the run has finished.
# `evaluations.name` is "eval", "trial CANDIDATE", or "train" or "holdout" followed by "baseline" or "winner".
# In a look, `replies.key` starts with a scope that names the baseline and the winner. `unscoped_pairs` lists the
# migrated runs whose keys lack that prefix, each with the scope that may reuse its replies, if any.
# `mirrored` records what has been copied to MLflow, and `places` remembers paths by name.
SCHEMA = [
    "CREATE TABLE blobs (id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB UNIQUE, data BLOB)",
    "CREATE TABLE runs (id TEXT PRIMARY KEY, kind TEXT, experiment TEXT, header TEXT, outcome TEXT, train_keys TEXT)",
    "CREATE TABLE evaluations (run TEXT, name TEXT, candidate TEXT, cases TEXT, results TEXT, PRIMARY KEY (run, name))",
    "CREATE TABLE trials (run TEXT, candidate TEXT, number INTEGER, record TEXT, PRIMARY KEY (run, candidate))",
    "CREATE TABLE looks (run TEXT PRIMARY KEY, finalist_key TEXT, record TEXT, cases TEXT)",
    """CREATE TABLE replies (
        key TEXT, run TEXT, role TEXT, model TEXT, reply TEXT, usd REAL, error TEXT, failed INTEGER,
        PRIMARY KEY (key, run)
    )""",
    "CREATE INDEX replies_of_run ON replies (run)",
    "CREATE TABLE unscoped_pairs (run TEXT PRIMARY KEY, scope TEXT)",
    "CREATE TABLE mirrored (run TEXT, item TEXT, mlflow_id TEXT, version TEXT, PRIMARY KEY (run, item))",
    "CREATE TABLE places (name TEXT PRIMARY KEY, path TEXT)",
]
# Every column that can refer to a blob.
JSON_COLUMNS = {
    "runs": ("header", "outcome", "train_keys"),
    "evaluations": ("candidate", "cases", "results"),
    "trials": ("record",),
    "looks": ("record", "cases"),
    "replies": ("reply", "error"),
}
RECEIPT_COLUMNS = "run, role, model, reply, usd, error"
# Ends the key of an encrypted reply, so that a run without the cipher never finds it.
SEALED_SUFFIX = " sealed"

# A shorter text takes less room inside its compressed document than in a row of its own.
LONG_TEXT_CHARS = 256
# Evaluations are stored in batches, so that a large one need not be read all at once.
CASES_PER_BATCH = 500
# These are the same for every candidate, so they are stored apart from an attempt's other fields.
CASE_FIELDS = ("id", "input", "expected", "slices", "group", "content")

_REFERENCE_PREFIX = "\0"
_REFERENCE_IN_JSON = re.compile(r'"\\u0000(\d+)"')
_TRANSCRIPT = TypeAdapter(Transcript)


class _Reference(str):
    """A reference to a blob. User text that starts with a NUL is moved into a blob, so the two are never confused."""


def create_tables(db: sqlite3.Connection) -> None:
    """Creates the tables, and marks the database with the current format. The caller holds a transaction."""
    for statement in SCHEMA:
        db.execute(statement)
    db.execute(f"PRAGMA user_version = {FORMAT}")


def references_in(text: str) -> set[int]:
    """Returns the ids of the blobs that some stored JSON refers to."""
    return set(map(int, _REFERENCE_IN_JSON.findall(text)))


def blob_text(db: sqlite3.Connection, blob: int) -> str:
    """Returns the JSON that a blob holds."""
    ((data,),) = db.execute("SELECT data FROM blobs WHERE id = ?", [blob])
    return zlib.decompress(data).decode()


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _fields(record: BaseModel, **options: Any) -> dict[str, Any]:
    """Returns a record as JSON values, in which each notice keeps its kind and arguments."""
    return dict(json.loads(record.model_dump_json(context=AS_DATA, **options)))


def usage_only(receipt: Receipt) -> Receipt:
    """Returns a receipt with its cost, and without the text of its reply or error."""
    figures = {name: value for name, value in vars(receipt.reply).items() if isinstance(value, int | float)}
    reply = Transcript("", data=LOST if receipt.is_lost else {}, **figures)  # type: ignore[arg-type]
    return replace(receipt, reply=reply, error=receipt.error and Notice("phrase.held_out_error"))


def _reply_fields(receipt: Receipt) -> dict[str, Any]:
    return dict(json.loads(_TRANSCRIPT.dump_json(receipt.reply, exclude_defaults=True)))


class Writer:
    """Writes records to the tables. The caller holds a transaction. With a `cipher`, runs and replies are sealed."""

    def __init__(self, db: sqlite3.Connection, cipher: Cipher | None = None) -> None:
        self._db = db
        self._cipher = cipher

    def header(self, run: RunHeader) -> None:
        header = self._json(_fields(run, include=set(RunHeader.model_fields)))
        self._db.execute(
            """INSERT INTO runs (id, kind, experiment, header) VALUES (?, ?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET experiment = excluded.experiment, header = excluded.header""",
            [run.id, run.kind, run.experiment, header],
        )

    def finished_run(self, run: Run) -> None:
        """Writes a run with its result, and all that the result rests on."""
        outcome: dict[str, Any] = {}
        if self._cipher:
            with closing(sqlite3.connect(":memory:")) as whole:
                create_tables(whole)
                Writer(whole).finished_run(run)
                whole.commit()
                outcome["sealed"] = self._cipher.encrypt(zlib.compress(whole.serialize()))
            run = run.visible()
        assert run.result
        self.header(run)
        outcome["result"] = _fields(run.result, exclude={"cases", "warnings"})
        outcome |= {"held_out": self._blob(run.held_out), "hidden": self._blob(run.hidden)}
        train_keys = None
        if run.evaluation:
            self._evaluation(run.id, "eval", run.evaluation)
        if findings := run.findings:
            outcome["findings"] = {
                "decision": _fields(findings.decision),
                "train_gain": findings.train_gain,
                "endpoint": findings.endpoint and _fields(findings.endpoint),
                "dropped": [_fields(dropped) for dropped in findings.dropped],
            }
            if findings.unscored:
                rows = [[case.id, case.input, case.expected] for case in findings.unscored]
                outcome["findings"]["unscored"] = self._blob(to_jsonable_python(rows))
            if findings.example_blocks:
                outcome["findings"]["example_blocks"] = to_jsonable_python(findings.example_blocks)
            train_keys = _as_json(self._blob(findings.train_keys))
            for split, sides in (("train", findings.train), ("holdout", findings.holdout)):
                for side, evaluation in sides.items():
                    self._evaluation(run.id, f"{split} {side}", evaluation)
            if findings.look:
                self._look(findings.look.only_counted() if self._cipher else findings.look)
        values = _as_json(self._blob(outcome)), train_keys, run.id
        self._db.execute("UPDATE runs SET outcome = ?, train_keys = ? WHERE id = ?", values)

    def trial(self, run: str, trial: TrialResult, evaluation: Evaluation) -> None:
        record = _as_json(self._blob(_fields(trial, exclude={"cases"})))
        self._db.execute("REPLACE INTO trials VALUES (?, ?, ?, ?)", [run, trial.candidate, trial.number, record])
        self._evaluation(run, f"trial {trial.candidate}", evaluation)

    def reply(self, key: str | None, receipt: Receipt) -> None:
        """Writes a reply, unless its run has one under this key."""
        fields = _reply_fields(receipt)
        if key and self._cipher:
            token = self._cipher.encrypt(json.dumps([key, receipt.run, fields, to_data(receipt.error)]).encode())
            key, receipt = key + SEALED_SUFFIX, usage_only(receipt)
            fields = _reply_fields(receipt) | {"sealed": token}
        reply = self._json(fields)
        failed = receipt.error is not None
        error = self._json(to_data(receipt.error)) if failed else None
        values = key, receipt.run, receipt.role, receipt.model, reply, receipt.usd, error, failed
        self._db.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)

    def _look(self, look: Look) -> None:
        record = self._blob(_fields(look, exclude={"cases"}))
        cases = self._blob(to_jsonable_python([list(case) for case in look.cases]))
        values = look.run, look.finalist_key, _as_json(record), _as_json(cases)
        self._db.execute("REPLACE INTO looks VALUES (?, ?, ?, ?)", values)

    def _evaluation(self, run: str, name: str, evaluation: Evaluation) -> None:
        ordered = list(evaluation.sorted().results.values())
        batches = [
            self._batch(ordered[start : start + CASES_PER_BATCH]) for start in range(0, len(ordered), CASES_PER_BATCH)
        ]
        candidate = evaluation.candidate
        values = (
            self._json(to_jsonable_python([candidate.prompts, candidate.model, candidate.params, *candidate.extras])),
            _as_json([cases for cases, _ in batches]),
            _as_json([results for _, results in batches]),
        )
        self._db.execute("REPLACE INTO evaluations VALUES (?, ?, ?, ?, ?)", [run, name, *values])

    def _batch(self, batch: Sequence[CaseResult]) -> tuple[_Reference, _Reference]:
        """Stores a batch of results as two blobs: the cases, which candidates share, and this candidate's answers."""
        cases, results = [], []
        for result in batch:
            attempts = [_attempt_fields(attempt) for attempt in result.attempts]
            cases.append([[attempt.pop(name) for name in CASE_FIELDS] for attempt in attempts])
            results.append({"vetoes": result.vetoes, "attempts": attempts})
        return self._blob(cases), self._blob(results)

    def _json(self, value: Any) -> str:
        text = _as_json(value)
        # Most documents hold only short texts, and this shows that far sooner than a walk through their values.
        longest = max(map(len, text.replace('\\"', "..").split('"')))
        if longest < LONG_TEXT_CHARS and "\\u0000" not in text:
            return text
        return _as_json(self._without_long_texts(value))

    def _blob(self, document: Any) -> _Reference:
        return self._store(self._json(document))

    def _without_long_texts(self, value: Any) -> Any:
        """Returns a JSON value in which each long string is replaced by a reference to a blob."""
        if isinstance(value, str):
            is_long = len(value) >= LONG_TEXT_CHARS or (
                value.startswith(_REFERENCE_PREFIX) and not isinstance(value, _Reference)
            )
            return self._store(_as_json(value)) if is_long else value
        if isinstance(value, dict):
            return {key: self._without_long_texts(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_long_texts(item) for item in value]
        return value

    def _store(self, text: str) -> _Reference:
        """Returns a reference to the blob that holds this JSON text, adding the blob if it is new."""
        data = text.encode()
        hashed = hashlib.sha256(data).digest()[:16]
        if known := self._db.execute("SELECT id FROM blobs WHERE hash = ?", [hashed]).fetchone():
            return _Reference(f"{_REFERENCE_PREFIX}{known[0]}")
        added = self._db.execute("INSERT INTO blobs (hash, data) VALUES (?, ?)", [hashed, zlib.compress(data)])
        return _Reference(f"{_REFERENCE_PREFIX}{added.lastrowid}")


def _attempt_fields(attempt: Attempt) -> dict[str, Any]:
    usage = attempt.usage and attempt.usage.model_dump(exclude_defaults=True)
    return _fields(attempt) | {"usage": usage, "outage": attempt.outage, "calls": attempt.calls}


class Reader:
    """Reads records from the tables. It caches the texts and the looks' cases that it reads, so use it briefly."""

    def __init__(self, db: sqlite3.Connection, cipher: Cipher | None = None) -> None:
        self._db = db
        self._cipher = cipher
        self._texts: dict[str, str] = {}
        self._judged_cases: dict[str, list[JudgedCase]] = {}

    def value(self, stored: str) -> Any:
        """Returns what some stored JSON holds, with each reference replaced by its text or document."""
        value = json.loads(stored)
        return self._resolved(value) if "\\u0000" in stored else value

    @contextmanager
    def unsealed(self, run: str) -> Iterator["Reader | None"]:
        """Yields a reader of one whole finished run, or None unless it was stored with this reader's cipher."""
        statement = "SELECT outcome FROM runs WHERE id = ? AND outcome NOT NULL"
        row = self._cipher and self._db.execute(statement, [run]).fetchone()
        content = row and self._decrypted(self.value(row[0]))
        # A reply's token is authentic too, but holds a JSON list.
        if not content or content.startswith(b"["):
            yield None
            return
        with closing(sqlite3.connect(":memory:")) as whole:
            whole.deserialize(zlib.decompress(content))
            yield Reader(whole) if whole.execute("SELECT id FROM runs").fetchall() == [(run,)] else None

    def run(self, run_id: str, max_attempts: int | None) -> Run | None:
        """Returns a whole run, or None if there is none. An `eval` gets only its first `max_attempts`."""
        row = self._db.execute("SELECT header, outcome, train_keys FROM runs WHERE id = ?", [run_id]).fetchone()
        if not row:
            return None
        run = Run.model_validate(self.value(row[0]))
        if not row[1]:
            return run
        outcome = self.value(row[1])
        result = outcome["result"] | {"warnings": run.warnings}
        run.held_out = outcome["held_out"]
        run.hidden = outcome.get("hidden", [])
        if run.kind == "eval":
            run.evaluation = self.evaluation(run_id, "eval", max_attempts)
            run.result = EvalResult.model_validate(result | {"cases": run.visible_attempts()[:max_attempts]})
        else:
            run.result = (VetResult if "challengers" in result else OptimizeResult).model_validate(result)
            if max_attempts != 0:
                run.findings = self._findings(run_id, outcome["findings"], self.value(row[2]))
        return run

    def trial(self, run: str, stored: str) -> TrialResult:
        """Returns a trial with its cases, from its column."""
        fields = self.value(stored)
        attempts = self.evaluation(run, f"trial {fields['candidate']}").attempts
        return TrialResult.model_validate(fields | {"cases": attempts})

    def look(self, run: str) -> Look | None:
        """Returns a run's look, if it took one. Cases that several looks share are read once."""
        row = self._db.execute("SELECT record, cases FROM looks WHERE run = ?", [run]).fetchone()
        if not row:
            return None
        record, cases = row
        if cases not in self._judged_cases:
            self._judged_cases[cases] = [JudgedCase(*fields) for fields in self.value(cases)]
        return Look.model_validate(self.value(record) | {"cases": self._judged_cases[cases]})

    def receipt(self, run: str, role: str, model: str | None, reply: str, usd: float, error: str | None) -> Receipt:
        """Returns a reply, from the `RECEIPT_COLUMNS`."""
        transcript = _TRANSCRIPT.validate_python(self.value(reply))
        return Receipt(run, role, model, transcript, usd, error and from_data(self.value(error)))

    def reusable(self, key: str, *columns: Any) -> Receipt | None:
        """Returns a reply for a run to use. With a cipher, that is only one that it sealed for this key and run."""
        receipt = self.receipt(*columns)
        if not self._cipher:
            return receipt
        if not (content := self._decrypted(self.value(columns[3]))):
            return None
        if not content.startswith(json.dumps([key, receipt.run])[:-1].encode()):
            return None
        _, _, fields, error = json.loads(content)
        return replace(receipt, reply=_TRANSCRIPT.validate_python(fields), error=from_data(error))

    def evaluation(self, run: str, name: str, max_attempts: int | None = None) -> Evaluation:
        """Returns one of a run's evaluations. With `max_attempts`, it stops at the case that reaches that number."""
        statement = "SELECT candidate FROM evaluations WHERE run = ? AND name = ?"
        ((candidate,),) = self._db.execute(statement, [run, name])
        results, attempts = {}, 0
        for result in self.case_results(run, name, keep_texts=True):
            if max_attempts is not None and attempts >= max_attempts:
                break
            results[result.case.id] = result
            attempts += len(result.attempts)
        return Evaluation(Candidate(*self.value(candidate)), results)

    def case_results(self, run: str, name: str, keep_texts: bool = False) -> Iterator[CaseResult]:
        """Yields an evaluation's results in the order of their ids, reading a batch at a time.

        With `keep_texts`, what this reader reads next shares their long texts, which are then in memory only once.
        """
        statement = "SELECT cases, results FROM evaluations WHERE run = ? AND name = ?"
        ((case_batches, result_batches),) = self._db.execute(statement, [run, name])
        for cases, results in zip(json.loads(case_batches), json.loads(result_batches), strict=True):
            for rows, result in zip(self._resolved(cases), self._resolved(results), strict=True):
                attempts = [
                    Attempt.model_validate(dict(zip(CASE_FIELDS, row, strict=True)) | attempt)
                    for row, attempt in zip(rows, result["attempts"], strict=True)
                ]
                yield CaseResult.from_attempts(attempts, result["vetoes"])
            if not keep_texts:
                self._texts.clear()

    def _findings(self, run: str, fields: dict[str, Any], train_keys: list[str]) -> Findings:
        look = self.look(run)
        sides = ["baseline", "winner"] if look else ["baseline"]
        return Findings(
            decision=Decision.model_validate(fields["decision"]),
            train_gain=fields["train_gain"],
            train_keys=train_keys,
            train={side: self.evaluation(run, f"train {side}") for side in sides},
            holdout={side: self.evaluation(run, f"holdout {side}") for side in sides if look},
            look=look,
            endpoint=Endpoint.model_validate(fields["endpoint"]) if fields["endpoint"] else None,
            dropped=[Dropped.model_validate(dropped) for dropped in fields["dropped"]],
            unscored=[Case(*row) for row in fields.get("unscored", [])],
            example_blocks={part: ExampleBlock(*block) for part, block in fields.get("example_blocks", {}).items()},
        )

    def _decrypted(self, fields: dict[str, Any]) -> bytes | None:
        return self._cipher.decrypt(fields["sealed"]) if self._cipher and "sealed" in fields else None

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._load(value) if value.startswith(_REFERENCE_PREFIX) else value
        if isinstance(value, dict):
            return {key: self._resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._resolved(item) for item in value]
        return value

    def _load(self, reference: str) -> Any:
        """Returns a blob's content. Strings are cached. Documents are parsed each time, and may hold references."""
        if reference in self._texts:
            return self._texts[reference]
        stored = blob_text(self._db, int(reference.removeprefix(_REFERENCE_PREFIX)))
        if not stored.startswith('"'):
            return self.value(stored)
        self._texts[reference] = json.loads(stored)
        return self._texts[reference]
