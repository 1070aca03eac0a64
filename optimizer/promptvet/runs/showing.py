"""The two ways in which a user can ask to see held-out cases: an `eval` of them, and `report --reveal`.

Each records the cases in the lock before anything is shown. `verdict/shown.py` says what that means for later verdicts.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from promptvet.cases.identity import input_hash
from promptvet.cases.lock import lock_path, read_lock
from promptvet.config.loading import Source, read_baseline, read_source
from promptvet.config.objects import is_in_python
from promptvet.errors import InputError
from promptvet.evaluation.comparison import count_vetoes
from promptvet.notices import Notice, log_warning
from promptvet.records import CaseResult, Evaluation
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.hiding import HidingWarnings
from promptvet.runs.journal.records import Run
from promptvet.runs.preflight.loading import holdout_patterns, load_experiment
from promptvet.runs.session import Session
from promptvet.verdict.locks import read_locks
from promptvet.verdict.looks import JudgedCase
from promptvet.verdict.shown import CaseText, held_out_elsewhere, record_shown, shown_among
from promptvet_metrics import Case


def score_for_eval(session: Session, cases: Sequence[Case], warnings: HidingWarnings, hides: bool) -> Evaluation:
    """Scores the cases, and sets the run's `evaluation` and `hidden`. Held-out cases are shown unless it `hides`.

    Even then, a case is shown if it violates a veto that the run breaks. A sealed case is never shown.
    """
    experiment, run = session.experiment, session.run
    elsewhere = held_out_elsewhere(cases, experiment.cases.identity, read_locks(experiment.lock_path))
    held_out_ids = {case.id for case in [*experiment.cases.holdout, *elsewhere]}
    sealed_ids = {case.id for case in experiment.cases.holdout} if experiment.is_sealed else set()
    sealed = [case for case in cases if case.id in sealed_ids]
    held_out = [case for case in cases if case.id in held_out_ids and case.id not in sealed_ids]
    if held_out and not hides:
        _record_shown(experiment, held_out)
        warnings.add(Notice("warning.shows_held_out"))
    hidden = {case.id: case for case in [*sealed, *_never_shown(experiment, held_out)]}

    results: dict[str, CaseResult] = {}
    if visible := [case for case in cases if case.id not in hidden]:
        results |= session.evaluate("eval", [(experiment.baseline, visible)])[0].results
    if hidden:
        with warnings.hiding_causes():
            results |= session.evaluate("eval", [(experiment.baseline, list(hidden.values()))])[0].results
        scored = Evaluation(experiment.baseline, results)
        broken = [veto for veto in count_vetoes(experiment.scoring.vetoes, scored, scored) if veto.broken]
        violators = [case_id for veto in broken for case_id in veto.violators if case_id not in sealed_ids]
        _record_shown(experiment, [hidden[case_id] for case_id in violators if case_id in hidden])
        run.hidden = [case.id for case in [*sealed, *_never_shown(experiment, held_out)]]
    run.evaluation = Evaluation(experiment.baseline, results).on(case.id for case in cases)
    return run.evaluation


def _record_shown(experiment: Experiment, cases: Sequence[Case]) -> None:
    texts = [CaseText.of(case, experiment.cases.identity) for case in cases]
    record_shown(experiment.lock_path, texts, experiment.baseline.prompts)


def _never_shown(experiment: Experiment, held_out: Sequence[Case]) -> list[Case]:
    if not held_out:
        return []
    shown = shown_among(held_out, experiment.cases.identity, read_locks(experiment.lock_path))
    return [case for case in held_out if case.id not in shown]


def record_reveal(run: Run, ids: Collection[str]) -> None:
    """Records these hidden cases of a run as shown, and says what that costs. Raises InputError if that fails."""
    experiment = Path(run.experiment)
    if not experiment.is_file() and not is_in_python(experiment):
        raise _cannot_record(experiment)
    source = read_source(experiment, overrides={})
    lock = lock_path(experiment)
    # An experiment that lists its held-out files has no lock until its first verdict.
    if not lock.exists() and (run.findings or not holdout_patterns(source)):
        raise _cannot_record(lock)

    cases: Sequence[CaseText | JudgedCase]
    if run.findings and run.findings.look:
        cases = [case for case in run.findings.look.cases if case.id in ids]
    else:
        cases = _as_the_agent_sees(
            [result.case for result in run.hidden_cases().results if result.case.id in ids], source
        )
    prompts = read_baseline(source).prompts if source.is_complete else {}
    record_shown(lock, cases, prompts)
    log_warning(Notice("terminal.revealed", count=len(ids), lock=lock.name))


def _as_the_agent_sees(stored: Sequence[Case], source: Source) -> list[CaseText]:
    """Returns an `eval`'s cases with all that the agent is shown, which the journal lacks and the case files have.

    A case may have been edited or renamed since the run. It is then found both by its id and by its input.
    """
    lock = read_lock(lock_path(source.path))
    cases = load_experiment(source, lock, searching=False, calling=False, warn=lambda warning: None).cases
    inputs_now = {case.id: input_hash(case) for case in cases.all}
    changed = [case for case in stored if inputs_now.get(case.id) != input_hash(case)]
    ids = {case.id for case in stored}
    inputs = set(map(input_hash, changed))
    found = [case for case in cases.all if case.id in ids or inputs_now[case.id] in inputs]
    as_they_were = [CaseText(case.id, case.hashed_text, input_hash(case)) for case in changed]
    return [*(CaseText.of(case, cases.identity) for case in found), *as_they_were]


def _cannot_record(missing: Path) -> InputError:
    return InputError(Notice("option.reveal_cannot_record", path=missing))
