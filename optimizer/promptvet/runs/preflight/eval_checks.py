"""Checks an `eval`'s gate and baseline files, so that no run passes a gate that could not fail, or loses saved scores.

The gate is the set of conditions under which `eval` fails in CI (`verdict/gate.py`). A baseline file holds the scores
of an earlier `eval`.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from promptvet.cases.lock import read_lock
from promptvet.errors import InputError, Problems
from promptvet.notices import Notice, Warn
from promptvet.records import Evaluation
from promptvet.runs.experiment import Experiment
from promptvet.verdict import gate
from promptvet.verdict.baseline_file import (
    BaselineFile,
    read_baseline_file,
    read_comparable,
    save_again,
)
from promptvet_metrics import Case


def check_can_save(path: Path, experiment: Experiment, cases: Sequence[Case]) -> None:
    """Raises InputError if saving would overwrite another kind of file, or scores that this run cannot replace."""
    if not path.exists():
        return
    file = read_baseline_file(path)
    model = experiment.settings.model_name(experiment.baseline.model)
    if file.model != model:
        whose = file.model or Notice("baseline_file.unnamed_model")
        raise InputError(
            Notice("baseline_file.other_model", path=path, saved=whose, model=model or Notice("baseline_file.no_model"))
        )
    if left_out := file.lines_for(experiment.cases.all).keys() - {case.id for case in cases}:
        raise InputError(Notice("baseline_file.left_out", path=path, count=len(left_out)))
    if 2 * len(cases) < len(file.cases):
        raise InputError(Notice("baseline_file.more_cases", path=path, saved=len(file.cases), cases=len(cases)))


def read_gate_baseline(path: Path, experiment: Experiment, cases: Sequence[Case], warn: Warn) -> BaselineFile:
    """Reads the baseline file. Raises InputError unless it has at least half of these cases, scored in the same way."""
    scoring, identity = experiment.scoring, experiment.cases.identity
    workspaces = experiment.workspace_hashes(shared=False)
    file = read_comparable(path, experiment.fingerprint()).without_edited(cases, scoring, identity, workspaces)
    shared = len(file.lines_for(cases))
    if 2 * shared < len(cases):
        raise InputError(
            Notice("baseline_file.few_shared", path=path, shared=shared, cases=len(cases), advice=save_again(path))
        )
    if shared < len(cases):
        warn(Notice("warning.not_compared", count=len(cases) - shared, file=str(path)))
    if unverifiable := file.unverifiable(cases, scoring, identity):
        warn(Notice("gate.unverifiable", count=len(unverifiable), file=str(path)))
    return file


def check_can_fail(
    experiment: Experiment,
    cases: Sequence[Case],
    saved: BaselineFile | None,
    is_whole: bool,
    unscored: Collection[str] = (),
) -> None:
    """Raises InputError if no replies could fail the gate, or if a run that `is_whole` has no figure for a limit."""
    source, scoring, identity = experiment.source, experiment.scoring, experiment.cases.identity
    worst = gate.worst_run(cases, scoring, identity, unscored)
    can_fail = gate.can_fail(worst, scoring, identity, saved, read_lock(experiment.lock_path).added)
    if is_whole or not can_fail:
        keys = gate.unscored_limits(source.settings.gate, experiment.summarize(worst))
        Problems(Notice("gate_error.unscored", place=source.place("gate", *key)) for key in keys).raise_any()
    if not can_fail:
        why = _why_no_drop_fails(experiment, saved, worst) if saved else _why_no_limit_fails(experiment)
        raise InputError(Notice("gate_error.cannot_fail", place=source.place("gate"), why=why))


def _why_no_limit_fails(experiment: Experiment) -> str:
    if experiment.settings.gate.limits_any_drop:
        return Notice("gate_error.needs_baseline")
    return Notice("gate_error.limits_are_zero")


def _why_no_drop_fails(experiment: Experiment, saved: BaselineFile, worst: Evaluation) -> str:
    test = gate.RegressionTest.against_file(saved, worst, experiment.scoring, experiment.cases.identity)
    score = test.changes[gate.SCORE].before
    if not score:
        return Notice("gate_error.baseline_is_zero")
    return Notice("gate_error.only_noise", groups=test.groups, score=score)
