"""Migrates a journal (the SQLite database of runs and replies) from format 1. No other code reads that format.

`store.Journal` calls `migrate` on opening an old file. Format 1 kept each run as one JSON record with all its cases.
The record gained fields over time, so this module fills in whatever an older record lacks. For example, a notice (a
translatable message) was stored as English text, as `{"kind": ..., "figures": {...}}`, or as both.
"""

import json
import math
import sqlite3
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from promptvet.config.prompts import Candidate
from promptvet.errors import InputError
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import BY_SCORE, FALSE_POSITIVES
from promptvet.models.prices import Receipt
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation, Usage, attempts_by_id
from promptvet.results import EvalResult, OptimizeResult, Side, TrialResult, VetResult
from promptvet.runs.journal.moves import after_journal_move, relocated_under
from promptvet.runs.journal.records import SQLITE, Dropped, Endpoint, Findings, Run, RunHeader, is_running, local_uri
from promptvet.runs.journal.tables import Writer, create_tables
from promptvet.verdict.decision import Breach, Decision
from promptvet.verdict.evidence import judged_case
from promptvet.verdict.findings import lasting_breaches, losses_in
from promptvet.verdict.looks import Look, Sides, evidence_hash, finalist_key, pair_scope
from promptvet_metrics import Transcript
from promptvet_metrics.records import digest

Json = dict[str, Any]

OLD_TABLES = ("runs", "replies", "cases", "trials", "mirrored", "places")
# The warning that starts like this was stored as plain text. It needs its kind back, or `confirm` would carry it over
# to fresh cases, for which it does not hold.
OUTLOOK_START = "A new winner gets look "


def migrate(db: sqlite3.Connection, home: Path) -> None:
    """Rewrites a journal of format 1 into the current tables.

    The caller holds one transaction around it, so an interruption leaves the journal as it was. Raises InputError while
    an earlier release is still writing a run to it.
    """
    _refuse_while_a_run_is_going(db, home)
    db.execute("CREATE TABLE IF NOT EXISTS places (name TEXT PRIMARY KEY, path TEXT)")
    for table in OLD_TABLES:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    create_tables(db)
    db.execute("INSERT INTO mirrored SELECT * FROM old_mirrored")
    db.execute("INSERT INTO places SELECT * FROM old_places")

    writer = Writer(db)
    transcripts = TypeAdapter(Transcript)
    for key, run_id, role, model, reply, usd, error in db.execute("SELECT * FROM old_replies ORDER BY rowid"):
        writer.reply(key, Receipt(run_id, role, model, transcripts.validate_json(reply), usd, error))
    knows_its_home = db.execute("SELECT 1 FROM places WHERE name = 'home'").fetchone()
    is_holdout_unused = True
    for (run_id,) in db.execute("SELECT id FROM old_runs ORDER BY rowid").fetchall():
        ((record,),) = db.execute("SELECT record FROM old_runs WHERE id = ?", [run_id])
        old = json.loads(record)
        trials = _migrate_trials(db, writer, run_id)
        run = _run(db, old, trials)
        if not knows_its_home:
            run = _follow_unrecorded_move(db, run, home)
        if run.result:
            writer.finished_run(run)
        else:
            writer.header(run)
        if run.findings and run.findings.look and not old["findings"].get("look"):
            # The oldest runs have no look record, and kept their held-out replies in the general cache. Those replies
            # are a fair pair to reuse only if no earlier run had used the held-out cases, since only then were the
            # baseline and the winner asked at the same time.
            look = run.findings.look
            scope = pair_scope(look.baseline_id, look.finalist_id) if is_holdout_unused else None
            db.execute("INSERT INTO unscoped_pairs VALUES (?, ?)", [run.id, scope])
        is_holdout_unused &= run.split == "train"

    for table in OLD_TABLES:
        db.execute(f"DROP TABLE old_{table}")


def _refuse_while_a_run_is_going(db: sqlite3.Connection, home: Path) -> None:
    for (run_id,) in db.execute("SELECT id FROM runs WHERE json_extract(record, '$.state') = 'running'").fetchall():
        if is_running(run_id, home):
            raise InputError(Notice("journal.still_written", path=home / "journal.db", run=run_id))


def _follow_unrecorded_move(db: sqlite3.Connection, run: Run, home: Path) -> Run:
    """Updates a run's paths if its project has moved, for a journal that did not record its own location.

    The old location is inferred from the run's MLflow URI, if that points to the store beside the journal.
    """
    old_home = Path(run.tracking_uri.removeprefix(SQLITE)).parent
    is_beside = old_home.name == home.name and run.tracking_uri == local_uri(old_home)
    if is_beside and Path(run.experiment).is_relative_to(old_home.parent):
        moved = after_journal_move(run, old_home, home)
    else:
        moved = relocated_under(run, home.parent)
    if moved.experiment != run.experiment:
        folders = str(Path(moved.experiment).parent), str(Path(run.experiment).parent)
        db.execute("REPLACE INTO places VALUES (?, ?)", folders)
    return moved


def _migrate_trials(db: sqlite3.Connection, writer: Writer, run_id: str) -> list[TrialResult]:
    """Writes a run's trials to the new tables, and returns them without their cases."""
    trials = []
    for (record,) in db.execute("SELECT record FROM old_trials WHERE run = ? ORDER BY rowid", [run_id]).fetchall():
        trial = TrialResult.model_validate_json(record)
        writer.trial(run_id, trial, _evaluation(_candidate(trial), trial.cases, trial.summary.vetoes))
        trials.append(trial.model_copy(update={"cases": []}))
    return trials


def _run(db: sqlite3.Connection, old: Json, trials: list[TrialResult]) -> Run:
    """Converts a run's record of format 1. An unfinished run gets only its header."""
    result = old.get("result") or {}
    warnings = _notices(old.get("warnings", []), result.get("warnings", []))
    header = {name: old[name] for name in RunHeader.model_fields if name in old}
    header |= {
        # A run from before `template` existed had it unset.
        "fingerprint": {"template": digest(None)} | old["fingerprint"],
        "objective_fields": old.get("objective_fields") or _objective_by_name(old["objective"]),
        "warnings": [_with_known_kind(warning) for warning in warnings],
        "split": result.get("split"),
    }
    run = Run.model_validate(header)
    if not result:
        if run.kind == "optimize":
            _pass_on_the_best(db, run, trials)
        return run

    run.held_out = old.get("held_out", [])
    if run.kind == "eval":
        rows = db.execute("SELECT record FROM old_cases WHERE run = ? ORDER BY number", [run.id])
        attempts = [Attempt.model_validate_json(record) for (record,) in rows]
        reasons = _notices(old.get("gate_reasons", []), result["reasons"])
        run.result = scored = EvalResult.model_validate(result | {"reasons": reasons})
        run.evaluation = _evaluation(_candidate(scored), attempts, scored.summary.vetoes)
        return run

    findings = old["findings"]
    reasons = _notices(findings["decision"].get("grounds", []), result["reasons"])
    claim = result.get("claim", "better")
    if claim == "better" and findings["goal"] == "cost":
        claim = "cheaper"
    kind = VetResult if "challengers" in result else OptimizeResult
    run.result = kind.model_validate(result | {"reasons": reasons, "claim": claim})
    run.findings = _findings(run, run.result, findings)
    return run


def _pass_on_the_best(db: sqlite3.Connection, run: Run, trials: list[TrialResult]) -> None:
    """Notes an unfinished search's best trial in its header, since a resume cannot replay the older algorithm.

    The trial's replies are already paid for. If some are for held-out cases, no other trial may take its place there.
    """
    # Trials are in the order in which they were last kept or dropped.
    best = next((trial for trial in reversed(trials) if trial.kept), None)
    if not best:
        return
    if db.execute("SELECT 1 FROM old_replies WHERE run = ? AND key LIKE 'pair %'", [run.id]).fetchone():
        run.finalist = _candidate(best)
        run.inherited = best.prompts
    elif best.number and not run.inherited:
        run.inherited = best.prompts


def _objective_by_name(name: str) -> Json:
    """Returns an objective's fields from its name. A label objective needs more, so the score stands in for it."""
    return {"name": name if name.startswith("pass") else "score"}


def _findings(run: Run, result: OptimizeResult, old: Json) -> Findings:
    """Converts the data behind a verdict: the decision, both candidates' results, and the look."""
    breaches = [
        Breach.model_validate(breach | {"description": _notices([breach.get("reason")], [breach["description"]])[0]})
        for breach in old["decision"]["breaches"]
    ]
    decision = Decision.model_validate(old["decision"] | {"breaches": breaches, "reasons": result.reasons})
    endpoint = Endpoint.model_validate(old["endpoint"]) if old["endpoint"] else None

    # Saved scores are the same baseline whatever prompt the experiment has.
    baseline = Candidate({}, result.baseline.model) if result.saved_scores else _candidate(result.baseline)
    candidates = {"baseline": baseline}
    if result.winner:
        candidates["winner"] = _candidate(result.winner)
    old_look = old.get("look") or {}
    train, holdout = {}, {}
    for side, candidate in candidates.items():
        train[side] = _evaluation(candidate, _attempts(old["train"][side], {}), result.baseline.train.vetoes)
        if result.baseline.holdout:
            attempts = _attempts(old["holdout"][side], old_look.get("costs", {}).get(side, {}))
            holdout[side] = _evaluation(candidate, attempts, result.baseline.holdout.vetoes)

    return Findings(
        decision=decision,
        train_gain=old["train_gain"],
        train_keys=old["known"],
        train=train,
        holdout=holdout,
        look=_look(run, old_look, decision, Sides(**holdout), endpoint) if holdout else None,
        endpoint=endpoint,
        dropped=[Dropped.model_validate(dropped) for dropped in old["dropped"]],
    )


def _look(run: Run, old: Json, decision: Decision, holdout: Sides, endpoint: Endpoint | None) -> Look:
    """Rebuilds a run's look. `old` is empty for the oldest runs, and every held-out case then counts as asked."""
    results = holdout.winner.results
    asked = set(old.get("asked", results))
    generated = set(old.get("generated", []))
    cases = [
        judged_case(result, old.get("texts", {}).get(name, result.case.hashed_text), name in generated, name in asked)
        for name, result in results.items()
    ]
    return Look(
        run=run.id,
        # The default is safe: the experiment's lock file has the true number, and the higher of the two counts.
        number=old.get("number", 1),
        is_of_split=run.kind != "confirm",
        baseline_id=holdout.baseline.candidate.id,
        finalist_id=holdout.winner.candidate.id,
        finalist_key=finalist_key(holdout.winner.candidate, endpoint.name if endpoint else None, run.fingerprint),
        evidence_hash=evidence_hash(holdout, run.fingerprint),
        scored_by=run.scored_by,
        template=run.fingerprint["template"],
        cases=cases,
        cases_hash=digest(cases),
        losses=losses_in(compare(*holdout, BY_SCORE)),
        veto_rules=old.get("vetoes", {}),
        breaches=lasting_breaches(decision, holdout.winner),
        is_regressed=decision.without_vetoes == "regressed",
    )


def _candidate(side: Side | EvalResult | TrialResult) -> Candidate:
    return Candidate(side.prompts, side.model, side.params)


def _attempts(records: list[Json], costs: Json) -> list[Attempt]:
    """Converts attempts, and restores their usage from `costs`.

    Format 1 kept usage only for looks, as each case's mean tokens and USD. Each attempt gets its case's means.
    """
    usages = {case_id: Usage(tokens=tokens, usd=usd) for case_id, (tokens, usd) in costs.items()}
    return [Attempt.model_validate(record | {"usage": usages.get(record["id"])}) for record in records]


def _evaluation(candidate: Candidate, attempts: list[Attempt], vetoes: dict[str, int]) -> Evaluation:
    """Groups attempts into an evaluation, inferring which vetoes (hard rules) apply to each case.

    Format 1 did not store that. A veto applies if its metric scored the case. An error leaves no scores, so every
    metric's veto is assumed to apply.
    """
    results = {}
    for case_id, of_case in attempts_by_id(attempts).items():
        applying = {
            name: any(name in attempt.vetoes for attempt in of_case)
            for name in vetoes
            if any(name in attempt.metrics or (attempt.error and name != FALSE_POSITIVES) for attempt in of_case)
        }
        results[case_id] = CaseResult.from_attempts(of_case, applying)
    return Evaluation(candidate, results)


def _notices(reasons: list[Json | None], english: list[str]) -> list[str]:
    """Returns messages that were stored as data, as English text, or as both. Each keeps the English that it had."""
    if not any(reasons):
        return english
    if len(reasons) != len(english):
        return english or [_notice(reason) for reason in reasons if reason]
    return [_notice(reason, text) if reason else text for reason, text in zip(reasons, english, strict=True)]


def _notice(reason: Json, english: str | None = None) -> str:
    if reason["kind"] == "text":
        return str(reason["figures"]["text"])
    arguments = {name: _argument(figure) for name, figure in reason["figures"].items()}
    if english is None:
        return Notice(reason["kind"], **arguments)
    return Notice.restore(reason["kind"], arguments, english)


def _argument(figure: Any) -> Any:
    if isinstance(figure, dict):
        return _notice(figure)
    # A count from NumPy was stored as a float.
    is_count = isinstance(figure, float) and figure.is_integer() and math.copysign(1, figure) > 0
    return int(figure) if is_count else figure


def _with_known_kind(warning: str) -> str:
    """Turns the plain-text warning that begins with OUTLOOK_START into a notice, and returns others unchanged."""
    if warning.startswith(OUTLOOK_START) and not isinstance(warning, Notice):
        return Notice("vet.outlook", notes=[warning])
    return warning
