"""Records in the lock that `report --reveal` is about to show a run's held-out cases."""

from collections.abc import Sequence
from pathlib import Path

from promptvet.cases.identity import input_hash
from promptvet.cases.lock import lock_path, read_lock
from promptvet.config.loading import Source, read_baseline, read_source
from promptvet.errors import InputError
from promptvet.notices import Notice, log_warning
from promptvet.runs.journal.records import Run
from promptvet.runs.preflight.loading import holdout_patterns, load_experiment
from promptvet.verdict.looks import JudgedCase
from promptvet.verdict.shown import CaseText, record_shown
from promptvet_metrics import Case


def record_reveal(run: Run) -> None:
    """Records a run's held-out cases as shown, and says what that costs. Raises InputError if they cannot be."""
    experiment = Path(run.experiment)
    if not experiment.is_file():
        raise _cannot_record(experiment)
    source = read_source(experiment, overrides={})
    lock = lock_path(experiment)
    # An experiment that lists its held-out files has no lock until its first verdict.
    if not lock.exists() and (run.findings or not holdout_patterns(source)):
        raise _cannot_record(lock)

    hidden = run.hidden_cases()
    cases: Sequence[CaseText | JudgedCase]
    if run.findings and run.findings.look:
        cases = run.findings.look.cases
    else:
        cases = _as_the_agent_sees([result.case for result in hidden.results], source)
    record_shown(lock, cases, read_baseline(source).prompts)
    log_warning(Notice("terminal.revealed", count=len(hidden.ids), lock=lock.name))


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
    return InputError(
        f"{missing}: no such file, so --reveal cannot record which cases it shows. Restore it, or leave out --reveal."
    )
