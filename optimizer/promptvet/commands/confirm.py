"""`confirm`: tests a run's finalist on fresh cases."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from promptvet.errors import InputError
from promptvet.journal.lookup import find_run, stored_result
from promptvet.journal.store import open_journal
from promptvet.preflight.loading import admit, case_reader, load
from promptvet.prompts.candidate import Candidate
from promptvet.results import OptimizeResult, Side
from promptvet.runtime.session import new_run, open_session
from promptvet.runtime.watcher import Watcher
from promptvet.verdict.confirmation import Finalist, look_at

# `confirm` keeps a run's train figures, so what they were measured with must not have changed.
MEASURED_WITH = ("metrics", "judge", "models", "agent", "history", "objective", "pass_threshold", "confirm")


def confirm(run: str | None = None, *, cases: str | PathLike[str], watcher: Watcher | None = None) -> OptimizeResult:
    """Tests a run's finalist on fresh cases, with no search. The result is a run of its own."""
    with open_journal(create=False) as journal:
        earlier = find_run(journal, run, searches=True)
        result, findings = stored_result(journal, earlier, OptimizeResult), earlier.findings
        if not result.winner or not findings:
            raise InputError(f"Run {earlier.id} is {result.verdict}: it has no winner to confirm. Name another run.")
        setup = load(earlier.experiment, searching=True)
        now = setup.fingerprint()
        if changed := [part for part in MEASURED_WITH if now[part] != earlier.fingerprint[part]]:
            raise InputError(f"{earlier.experiment}: {', '.join(changed)} changed since run {earlier.id}. Undo that.")
        baseline = _candidate(result.baseline)
        entries = case_reader(setup.source, baseline, setup.metrics, Path()).read([str(cases)])
        setup = replace(setup, baseline=baseline, scoring=admit(setup.source, baseline, setup.metrics, entries))
        fresh = setup.cases.identity.unseen(
            sorted((each.case for each in entries), key=lambda c: c.id), set(findings.known)
        )
        if not fresh:
            raise InputError(f"{cases}: every case repeats one that the search saw. Give fresh cases.")
        on_train = [each for each in findings.decision.breaches if not each.held_out]
        finalist = Finalist(_candidate(result.winner), baseline, findings.train_gain, on_train)

        this = new_run("confirm", setup, journal).model_copy(
            update={
                "files": earlier.files,
                "cases_file": str(Path(cases).resolve()),
                "search": earlier.search or earlier.id,
            }
        )
        with open_session(setup, journal, this, setup.settings.budget, watcher) as session:
            look = look_at(session, finalist, fresh, len(entries) - len(fresh))
            update = {
                "run": this.id,
                "verdict": look.decision.verdict,
                "reasons": look.decision.reasons,
                "baseline": result.baseline.model_copy(update={"holdout": look.summaries["baseline"]}),
                "winner": result.winner.model_copy(update={"holdout": look.summaries["winner"]}),
                "gain": look.gain,
                "spent": session.ledger.spent(),
            }
            session.finish(
                result.model_copy(update=update),
                findings.model_copy(update={"decision": look.decision, "holdout": look.cases}),
            )
        return stored_result(journal, this, OptimizeResult)


def _candidate(side: Side) -> Candidate:
    return Candidate(side.prompts, side.model, side.params)
