"""Takes the text of newly sealed cases out of what earlier runs have stored, in the journal and in MLflow.

A run that held them out is stored again as a sealed run. Where a run had them in train, their text is removed. A cached
reply does not say which case it answered, so only the replies of finished runs that saw none of the cases are kept.
"""

import json
import shutil
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from promptvet.cases.identity import CaseIdentity, copies_among, expectation_hash, input_hash
from promptvet.config.files import write_files
from promptvet.config.keys import Cipher
from promptvet.errors import EvaluationError
from promptvet.evaluation.agents.copies import remove_abandoned_copies
from promptvet.notices import Notice, kind_of, log_warning
from promptvet.records import Attempt, Evaluation
from promptvet.results import OptimizeResult, VetResult
from promptvet.runs.journal.hiding import HiddenCases, is_hidden
from promptvet.runs.journal.records import SQLITE, Run, RunHeader
from promptvet.runs.journal.store import Journal, has_journal, open_journal
from promptvet.runs.journal.tables import Reader, Writer
from promptvet.runs.journal.upkeep import forget_replies, remove_unused_blobs, rewriting
from promptvet.runs.tracking.launcher import ARTIFACTS, mirror_lock
from promptvet_metrics import Case

# The kinds of warning that can quote a case or a reply. One from an earlier release has no kind.
QUOTING_WARNINGS = ("warning.useless_reply", "warning.small_slices", "warning.spellings", None)
UNSCRUBBED = "unscrubbed"
"""The journal's item for a run that MLflow may still have text of. Its version lists the cases' ids."""


def scrub_held_out(cases: Sequence[Case], identity: CaseIdentity, cipher: Cipher) -> None:
    """Encrypts or removes all that any run has stored of the cases. It is safe to repeat, as after a kill.

    Raises InputError, and changes nothing, while a run is in progress.
    """
    if not has_journal():
        return
    hashes = {key for case in cases for key in (input_hash(case), identity.content(case), expectation_hash(case))}
    with open_journal() as journal:
        with rewriting(journal) as (db, headers):
            untouched = set()
            for header in headers:
                with Reader(db, cipher).unsealed(header.id) as whole:
                    journal.cipher = cipher if whole else None
                run = journal.run(header.id)
                names = [name for (name,) in db.execute("SELECT name FROM evaluations WHERE run = ?", [run.id])]
                stored = {name: Reader(db).evaluation(run.id, name) for name in names}
                ids = _ids_of(cases, hashes, [attempt for side in stored.values() for attempt in side.attempts])
                ids |= _ids_of_unscored(cases, hashes, run)
                if run.result and not ids:
                    untouched.add(run.id)
                elif ids or not run.seal:
                    _scrub_run(db, journal, run, stored, ids, cipher)
            forget_replies(db, but_of=untouched)
            remove_unused_blobs(db)
            db.execute("COMMIT")
        journal.vacuum()
        _scrub_mlflow(journal, headers)
    remove_abandoned_copies()


def _ids_of(cases: Sequence[Case], hashes: set[str], attempts: Sequence[Attempt]) -> set[str]:
    """Returns the ids of the attempts that have the text of one of the cases, or of a near copy."""
    readable = list({(attempt.id, attempt.content): attempt for attempt in attempts if not is_hidden(attempt)}.values())
    stored = [Case(attempt.id, attempt.input, attempt.expected) for attempt in readable]
    return {
        attempt.id
        for attempt, case, copies in zip(readable, stored, copies_among(stored, cases), strict=True)
        if copies or {attempt.group, attempt.content, input_hash(case)} & hashes
    }


def _ids_of_unscored(cases: Sequence[Case], hashes: set[str], run: Run) -> set[str]:
    """Returns the same for the cases that a search could read, and that have no attempt."""
    stored = run.findings.unscored if run.findings else []
    matches = zip(stored, copies_among(stored, cases), strict=True)
    return {case.id for case, copies in matches if copies or input_hash(case) in hashes}


def _hidden_in(evaluation: Evaluation, ids: Collection[str]) -> HiddenCases:
    results = evaluation.results.values()
    others = [result for result in results if result.case.id not in ids]
    return HiddenCases(ids, [result for result in results if result.case.id in ids], others, are_sealed=True)


def _scrub_run(
    db: sqlite3.Connection, journal: Journal, run: Run, stored: dict[str, Evaluation], ids: set[str], cipher: Cipher
) -> None:
    """Stores a run again without readable text of the cases with these `ids`. `stored` are its evaluations, by name."""
    run.warnings = [warning for warning in run.warnings if kind_of(warning) not in QUOTING_WARNINGS]
    Writer(db).header(run)
    trials = {trial.candidate: trial for trial in journal.trials(run.id)}
    # In the order in which they were stored, which says which was kept last.
    for candidate in journal.trial_numbers(run.id):
        trial, evaluation = trials[candidate], stored[f"trial {candidate}"]
        hidden = _hidden_in(evaluation, ids)
        trial = trial.model_copy(update={"summary": hidden.summary(trial.summary)})
        Writer(db).trial(run.id, trial, hidden.evaluation(evaluation))
    if run.result:
        run.seal = cipher.salt
        # Anyone could have written this run. So `--resume` must not return it, nor a later verdict pool its look.
        run.fingerprint = run.fingerprint | {"the seal": cipher.salt}
        if run.findings:
            _scrub_train(run, ids)
        else:
            run.hidden = sorted({*run.hidden, *ids})
        diagnosis = [cause for cause in run.result.diagnosis if ids.isdisjoint(cause.cases)]
        run.result = run.result.model_copy(update={"diagnosis": diagnosis})
        Writer(db, cipher).finished_run(run)
    if ids:
        _, earlier = journal.mirrored(run.id).get(UNSCRUBBED, ("", "[]"))
        listed = json.dumps(sorted({*ids, *json.loads(earlier)}))
        db.execute("REPLACE INTO mirrored VALUES (?, ?, '', ?)", [run.id, UNSCRUBBED, listed])


def _scrub_train(run: Run, ids: set[str]) -> None:
    """Removes the text of any of the cases that a verdict had in train."""
    findings, result = run.findings, run.result
    assert findings and isinstance(result, OptimizeResult)
    hidden = _hidden_in(findings.train["baseline"], ids)
    train = {side: hidden.evaluation(evaluation) for side, evaluation in findings.train.items()}
    unscored = [case for case in findings.unscored if case.id not in ids]
    look = findings.look and findings.look.only_counted()
    run.findings = replace(findings, train=train, look=look, unscored=unscored)
    if not hidden.results and len(unscored) == len(findings.unscored):
        return
    update: dict[str, object] = {"suspects": [], "learned": [], "pieces": []}
    for name, side in (("baseline", result.baseline), ("winner", result.winner)):
        update[name] = side and side.model_copy(update={"train": hidden.summary(side.train)})
    if isinstance(result, VetResult):
        update["flips"] = [flip for flip in result.flips if flip.id not in ids]
        rows = result.challengers
        update["challengers"] = [row.model_copy(update={"train": hidden.summary(row.train)}) for row in rows]
    run.result = result.model_copy(update=update)


def _scrub_mlflow(journal: Journal, runs: Sequence[RunHeader]) -> None:
    """Removes the cases from each SQLite store that has them, and says what to delete from any other store."""
    by_uri = defaultdict(list)
    for run in runs:
        if UNSCRUBBED in journal.mirrored(run.id):
            # This waits for a process that is still copying the run as it was.
            with mirror_lock(journal.home, run.id):
                by_uri[run.tracking_uri].append(run.id)
    for uri, run_ids in by_uri.items():
        path = Path(uri.removeprefix(SQLITE))
        try:
            if not uri.startswith(SQLITE):
                log_warning(Notice("warning.not_scrubbed", uri=uri, runs=", ".join(run_ids)))
            elif path.exists():
                with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as store:
                    store.execute("PRAGMA foreign_keys = ON")
                    for run_id in run_ids:
                        _scrub_copy(store, journal, run_id)
                    store.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
            (journal.home / "mlflow.log").unlink(missing_ok=True)
        except (sqlite3.Error, OSError) as error:
            raise EvaluationError(Notice("sealing.mlflow_busy", path=path, cause=error)) from None
        for run_id in run_ids:
            journal.forget_mirrored(run_id, UNSCRUBBED)


def _scrub_copy(store: sqlite3.Connection, journal: Journal, run_id: str) -> None:
    """Removes from a run's copy the cases' traces and rows of tables, and promptvet's own lines of its description.

    MLflow's API only marks things as deleted, and never removes an artifact, so this works on its tables and files.
    """
    mirrored = journal.mirrored(run_id)
    if "run" not in mirrored:
        return
    ids = set(json.loads(mirrored[UNSCRUBBED][1]))
    artifacts = journal.home / ARTIFACTS
    traces = """
        SELECT request_id, tag.value FROM trace_tags AS tag JOIN trace_request_metadata AS source USING (request_id)
        WHERE tag.key = 'case' AND source.key = 'mlflow.sourceRun' AND source.value = ?
    """
    notes = "SELECT value FROM tags WHERE run_uuid = ? AND key = 'mlflow.note.content'"
    copies = "SELECT run_uuid FROM tags WHERE key = 'promptvet.run' AND value = ?"
    for (mlflow_id,) in store.execute(copies, [run_id]).fetchall():
        for trace, case_id in store.execute(traces, [mlflow_id]).fetchall():
            if case_id in ids:
                shutil.rmtree(artifacts / "traces" / trace, ignore_errors=True)
                store.execute("DELETE FROM trace_info WHERE request_id = ?", [trace])
        # In an experiment that a server made, a run's folder is inside the experiment's.
        tables = f"{mlflow_id}/artifacts/*.json"
        for file in [*artifacts.glob(tables), *artifacts.glob(f"*/{tables}")]:
            if file.name.endswith(("cases.json", "holdout.json")):
                table = json.loads(file.read_bytes())
                table["data"] = [row for row in table["data"] if row[0] not in ids]
                write_files({file: json.dumps(table, ensure_ascii=False)})
        for (note,) in store.execute(notes, [mlflow_id]).fetchall():
            own = "\n".join(line for line in note.splitlines() if not line.startswith("    "))
            store.execute("UPDATE tags SET value = ? WHERE run_uuid = ? AND value = ?", [own, mlflow_id, note])
