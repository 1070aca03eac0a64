"""`confirm`: tests a run's finalist on fresh cases."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from promptvet.cases.reading import Entry
from promptvet.errors import InputError
from promptvet.notices import weight_of
from promptvet.results import OptimizeResult
from promptvet.runs.journal.lookup import find_run, stored_result
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, open_journal
from promptvet.runs.preflight.challengers import with_revision
from promptvet.runs.preflight.loading import admit, case_reader, load, not_rejected
from promptvet.runs.preflight.metric_checks import build_scoring
from promptvet.runs.session import Watcher, new_run, open_session
from promptvet.runs.setup import Experiment
from promptvet.runs.warning_log import keeping_warnings
from promptvet.verdict.confirmation import Finalist, look_at
from promptvet.verdict.past import candidate_of
from promptvet.verdict.sides import fit_to_hold_out
from promptvet_metrics import Case

# `confirm` keeps a run's train figures, so what they were measured with must not have changed.
MEASURED_WITH = ("metrics", "judge", "models", "agent", "history", "objective", "pass_threshold", "confirm", "template")


@keeping_warnings()
def confirm(run: str | None = None, *, cases: str | PathLike[str], watcher: Watcher | None = None) -> OptimizeResult:
    """Tests a run's finalist on fresh cases, together with those that it has met. The result is a run of its own.

    If the same command was interrupted, this goes on with that run.
    """
    with open_journal(create=False) as journal:
        earlier = find_run(journal, run, searches=True)
        if earlier.search and not earlier.result:
            earlier = journal.run(earlier.search)
        result, findings = stored_result(journal, earlier, OptimizeResult), earlier.findings
        if not result.winner or not findings:
            raise InputError(f"Run {earlier.id} is {result.verdict}: it has no winner to confirm. Name another run.")
        if result.saved_scores:
            raise InputError(
                f"Run {earlier.id} was tested against saved scores, and the old model has none for fresh cases. "
                "If it still answers, save more cases with `eval --split all --save-baseline F`, and `vet` again."
            )
        finalist = Finalist(
            candidate=candidate_of(result.winner),
            baseline=candidate_of(result.baseline),
            claim=result.claim,
            trials=result.trials,
            train=findings.train,
            train_gain=findings.train_gain,
            train_breaches=[each for each in findings.decision.breaches if not each.held_out],
            known=set(findings.known),
        )
        setup, given = _load(earlier, finalist, cases)
        tuned_on = [Case(each.id, each.input, each.expected) for each in findings.train["baseline"]]
        seen = [*setup.cases.train, *tuned_on]
        if not (eligible := fit_to_hold_out(given, seen, setup.cases.identity, setup.lock_path)):
            raise InputError(
                f"{cases}: every case is a draft, was used as one, or derives from a train case. "
                "Approve drafts that no run has used, or give fresh cases."
            )
        fresh = setup.cases.identity.unseen(eligible, seen, finalist.known)
        if not fresh:
            raise InputError(
                f"{cases}: every case repeats one that the search saw, exactly or nearly. Give fresh cases."
            )

        this = _run_for(setup, journal, earlier, Path(cases).resolve())
        with open_session(setup, journal, this, setup.settings.budget, watcher) as session:
            look = look_at(
                session, finalist, fresh, left_out=len(eligible) - len(fresh), drafts=len(given) - len(eligible)
            )
            update = {
                "run": this.id,
                "verdict": look.decision.verdict,
                "reasons": look.decision.reasons,
                "baseline": result.baseline.model_copy(update={"holdout": look.summaries["baseline"]}),
                "winner": result.winner.model_copy(update={"holdout": look.summaries["winner"]}),
                "gain": look.gain,
                "saving": look.saving,
                "generated_cases": len(look.record.generated),
                "spent": session.ledger.spent(),
            }
            session.finish(
                result.model_copy(update=update),
                findings.model_copy(update={"decision": look.decision, "holdout": look.cases, "look": look.record}),
            )
        return stored_result(journal, this, OptimizeResult)


def _load(earlier: Run, finalist: Finalist, file: str | PathLike[str]) -> tuple[Experiment, list[Case]]:
    """The run's experiment, ready to score its own cases and those of `file`."""
    setup, baseline = load(earlier.experiment, searching=False), finalist.baseline
    if earlier.against:
        setup = with_revision(setup, earlier.against)
    now = setup.fingerprint()
    changed = [part for part in MEASURED_WITH if now[part] != earlier.hash_of(part)]
    changed += [part for part in ("simulated_user", "embedder") if now.get(part) != earlier.fingerprint.get(part)]
    if changed:
        raise InputError(f"{earlier.experiment}: {', '.join(changed)} changed since run {earlier.id}. Undo that.")
    read = case_reader(setup.source, baseline, setup.metrics, Path()).read([str(file)])
    if not (entries := not_rejected(read)):
        raise InputError(f"{file}: every case is rejected. Give fresh cases.")
    for each in (baseline, finalist.candidate):
        admit(setup.source, each, setup.metrics, entries)
    own = [Entry(case, setup.cases.locations[case.id]) for case in setup.cases.all]
    scoring = build_scoring(setup.source, setup.metrics, [*own, *entries])
    identity = setup.cases.identity.with_sources([*setup.cases.all, *setup.cases.rejected, *(e.case for e in read)])
    setup = replace(setup, baseline=baseline, scoring=scoring, cases=replace(setup.cases, identity=identity))
    return setup, sorted((each.case for each in entries), key=lambda case: case.id)


def _run_for(setup: Experiment, journal: Journal, earlier: Run, file: Path) -> Run:
    """An unfinished one with the same finalist and file, or else a new one."""
    search = earlier.search or earlier.id
    unfinished = [
        each
        for each in journal.searches()
        if not each.result and each.search == search and Path(each.cases_file or "").name == file.name
    ]
    run = unfinished[-1] if unfinished else new_run("confirm", setup, journal)
    run.add_warnings(each for each in earlier.warnings if weight_of(each) in ("doubt", "caveat"))
    return run.model_copy(
        update={"files": earlier.files, "cases_file": str(file), "search": search, "against": earlier.against}
    )
