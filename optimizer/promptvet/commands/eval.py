"""The `eval` command: scores the prompt as it is, and checks the scores against the gate.

The gate is the set of conditions under which `eval` fails in CI (`verdict/gate.py`). Some of them compare with a
baseline file, which holds the scores of an earlier `eval`:

    evaluate("experiment.yaml", save_baseline="baseline.json")    # once, with the accepted prompt
    evaluate("experiment.yaml", baseline="baseline.json").passed  # after each change

A run with a gate or a baseline option asks for every reply afresh. With a baseline option it also hides the held-out
cases, by giving only their ids and scores. A held-out case that it does show is first recorded in the lock.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.fields import filter_cases, slice_value
from promptvet.cases.lock import read_lock
from promptvet.config.files import check_replaceable, write_files
from promptvet.errors import EvaluationError, InputError, OutOfBudget, Problems, some
from promptvet.evaluation.comparison import count_vetoes
from promptvet.evaluation.scoring import diagnose
from promptvet.notices import Notice, Warn, Warnings, kind_of, log
from promptvet.outputs.export import differences_from_export
from promptvet.outputs.junit import MARK, junit
from promptvet.records import CaseResult, Evaluation
from promptvet.results import Cause, EvalResult, Summary
from promptvet.runs import doubts
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, open_journal, stored_result
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.judges import self_judging
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.session import Session, Watcher, new_run, open_session
from promptvet.stats import cases_to_show_a_loss, stable_sample
from promptvet.verdict import gate
from promptvet.verdict.baseline_file import (
    BaselineFile,
    FieldsRead,
    read_baseline_file,
    read_comparable,
    save_again,
    saved_lines,
)
from promptvet.verdict.locks import read_locks
from promptvet.verdict.looks import scoring_parts
from promptvet.verdict.shown import CaseText, held_out_elsewhere, record_shown, shown_among
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of

File = str | PathLike[str]
SplitName = Literal["train", "holdout", "all"]


class _EvalWarnings(Warnings):
    """Warnings that, while `is_hiding`, leave out a model's own account of a failure, which may quote the case."""

    is_hiding = False

    def add(self, warning: str) -> None:
        if not (self.is_hiding and kind_of(warning) == "warning.useless_reply"):
            super().add(warning)


def evaluate(
    experiment: File,
    *,
    split: SplitName = "train",
    repeat: int | None = None,
    cache: bool = True,
    sample: int | None = None,
    where: Sequence[str] = (),
    baseline: File | None = None,
    save_baseline: File | None = None,
    junit_xml: File | None = None,
    watcher: Watcher | None = None,
) -> EvalResult:
    """Scores the experiment's prompt on one split, or on a `sample` of it, or on the cases `where` a field matches.

    Cases with errors do not raise: they fail the gate, and `summary.errors` counts them. A gate that could not fail
    raises InputError. `cache` matters only without a gate or a baseline option, which always ask afresh.
    """
    warnings = _EvalWarnings()
    loaded = open_experiment(experiment, searching=False, overrides={"run": {"repeat": repeat}}, warn=warnings.add)
    cases = _sampled(loaded, _filtered(loaded, split, where), sample)
    if save_baseline:
        _check_can_save(Path(save_baseline), loaded, cases)
    if junit_xml:
        check_replaceable(Path(junit_xml), MARK, "JUnit file")
    saved = _read_baseline(Path(baseline), loaded, cases, warnings.add) if baseline else None

    limits = loaded.settings.gate
    # A run that only saves a baseline is what a gate such as `max_drop` needs first, so it need not be able to fail.
    is_gated = bool(baseline or (limits.has_limits and not save_baseline))
    is_whole = not (sample or where or split == "holdout")
    if is_gated:
        _check_can_fail(loaded, cases, saved, is_whole)
    if limits.limits_any_drop and not (baseline or save_baseline):
        warnings.add(Notice("warning.needs_baseline"))

    hides = bool(baseline or save_baseline)
    reuse = cache and not (is_gated or hides)
    with open_journal() as journal:
        run = _new_run(loaded, journal, split, warnings.add)
        with open_session(loaded, journal, run, loaded.settings.budget, warnings, watcher, reuse) as session:
            evaluation = _score(session, cases, warnings, hides)
            result = _result(session, split, evaluation, saved)
            # Only the run can show that a metric gives no score at all, as a Python one may.
            unscored = [name for name, score in result.summary.metrics.items() if score is None]
            if is_gated and result.passed and unscored:
                _check_can_fail(loaded, cases, saved, is_whole, unscored)
            session.finish(result.model_copy(update={"gated": is_gated}))

            if junit_xml:
                write_files({Path(junit_xml): junit(run.name, stored_result(journal, run, EvalResult))})
            if save_baseline and (result.summary.errors or (saved and not result.passed)):
                warnings.add(Notice("warning.baseline_not_written", file=str(save_baseline)))
            elif save_baseline:
                _save_baseline(Path(save_baseline), loaded, evaluation, result.summary)
        return stored_result(journal, run, EvalResult)


def evaluate_for_tests(
    experiment: File, split: SplitName, ids: Collection[str], *, cache: bool, has_baseline: bool
) -> EvalResult:
    """Scores the cases with these ids for `case_tests`, in which each case is a check of its own."""
    warnings = _EvalWarnings()
    loaded = open_experiment(experiment, searching=False, warn=warnings.add)
    cases = _filtered(loaded, split, [f"id={case_id}" for case_id in ids])
    reuse = cache and not has_baseline
    with open_journal() as journal:
        run = _new_run(loaded, journal, split, warnings.add)
        with open_session(loaded, journal, run, loaded.settings.budget, warnings, None, reuse) as session:
            evaluation = _score(session, cases, warnings, hides=has_baseline)
            session.finish(_result(session, split, evaluation, None))
        return stored_result(journal, run, EvalResult)


# Before any call


def _filtered(experiment: Experiment, split: str, where: Sequence[str]) -> list[Case]:
    """Returns the cases of a split that meet the `--where` conditions."""
    cases = experiment.cases.side(split)
    try:
        return filter_cases(cases, where)
    except InputError:
        if split == "train" or not experiment.cases.holdout:
            raise
        # The usual message lists the field's values, which would show held-out cases.
        raise InputError(f"--where: no case has {' and '.join(where)}. Check each, as in category=billing.") from None


def _sampled(experiment: Experiment, cases: list[Case], size: int | None) -> list[Case]:
    """Returns a stable sample, stratified by label and slice."""
    if size is None:
        return cases
    if size < 1:
        raise InputError("--sample: give the number of cases to score, 1 or more.")
    labels = labels_of(cases)
    slices = experiment.settings.cases.slices
    return stable_sample(cases, size, lambda case: (labels[case.id], *(slice_value(case, field) for field in slices)))


def _check_can_save(path: Path, experiment: Experiment, cases: Sequence[Case]) -> None:
    """Raises InputError if saving would overwrite another kind of file, or scores that this run cannot replace."""
    if not path.exists():
        return
    file = read_baseline_file(path)
    advice = "Save under another name, or delete the file if you no longer need them"
    model = experiment.settings.model_name(experiment.baseline.model)
    if file.model != model:
        whose = file.model or "a model that it does not name"
        raise InputError(f"{path}: holds the scores of {whose}, and this run is of {model or 'no model'}. {advice}.")
    if left_out := file.lines_for(experiment.cases.all).keys() - {case.id for case in cases}:
        cause = (
            f"holds the scores of {len(left_out)} cases that this run leaves out, by its --split, --sample or --where"
        )
        raise InputError(f"{path}: {cause}. {advice}.")
    if 2 * len(cases) < len(file.cases):
        raise InputError(
            f"{path}: holds the scores of {len(file.cases)} cases, and this run has {len(cases)}. {advice}."
        )


def _read_baseline(path: Path, experiment: Experiment, cases: Sequence[Case], warn: Warn) -> BaselineFile:
    """Reads the baseline file. Raises InputError unless it has at least half of these cases, scored in the same way."""
    scoring, identity = experiment.scoring, experiment.cases.identity
    file = read_comparable(path, experiment.fingerprint()).without_edited(cases, scoring, identity)
    shared = len(file.lines_for(cases))
    if 2 * shared < len(cases):
        raise InputError(f"{path}: holds {shared} of these {len(cases)} cases. {save_again(path)}, on the same ones.")
    if shared < len(cases):
        warn(Notice("warning.not_compared", count=len(cases) - shared, file=str(path)))
    if unverifiable := file.unverifiable(cases, scoring, identity):
        warn(Notice("gate.unverifiable", count=len(unverifiable), file=str(path)))
    return file


def _check_can_fail(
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
        cause = "is scored on no case of this run, so it could not fail. Add or select such cases, or remove the limit."
        keys = gate.unscored_limits(source.settings.gate, experiment.summarize(worst))
        Problems(f"{source.place('gate', *key)}: {cause}" for key in keys).raise_any()
    if not can_fail:
        why = _why_no_drop_fails(experiment, saved, worst) if saved else _why_no_limit_fails(experiment)
        raise InputError(f"{source.place('gate')}: could not fail, even if every case scored 0. {why}.")


def _why_no_limit_fails(experiment: Experiment) -> str:
    if experiment.settings.gate.limits_any_drop:
        return "`max_drop` and `no_new_failures` need `--baseline`. Give it, or add a limit such as `min_score`"
    return "No figure can be below 0. Raise the limits, or remove them"


def _why_no_drop_fails(experiment: Experiment, saved: BaselineFile, worst: Evaluation) -> str:
    test = gate.RegressionTest.against_file(saved, worst, experiment.scoring, experiment.cases.identity)
    score = test.changes[gate.SCORE].before
    if not score:
        return (
            "Every case scores 0 in the baseline too. Save the scores of a prompt that works, or set `gate.min_score`"
        )
    cause = f"On {test.groups} independent cases or groups, no drop from {score:.3f} is more than noise"
    return f"{cause}. Set `gate.max_drop` to less than that score, or add cases"


# The run


def _new_run(experiment: Experiment, journal: Journal, split: str, warn: Warn) -> Run:
    for warning in [*template_warnings(experiment), *self_judging(experiment.settings, experiment.scoring)]:
        warn(warning)
    run = new_run("eval", experiment, journal)
    run.split = split
    if split == "all":
        run.held_out = [case.id for case in experiment.cases.holdout]
    return run


def _score(session: Session, cases: Sequence[Case], warnings: _EvalWarnings, hides: bool) -> Evaluation:
    """Scores the cases, and sets the run's `evaluation` and `hidden`. Held-out cases are shown unless it `hides`."""
    experiment, run = session.experiment, session.run
    elsewhere = held_out_elsewhere(cases, experiment.cases.identity, read_locks(experiment.lock_path))
    held_out_ids = {case.id for case in [*experiment.cases.holdout, *elsewhere]}
    held_out = [case for case in cases if case.id in held_out_ids]
    if held_out and not hides:
        _record_shown(experiment, held_out)
        warnings.add(Notice("warning.shows_held_out"))
    hidden = {case.id: case for case in _never_shown(experiment, held_out)}

    results: dict[str, CaseResult] = {}
    if visible := [case for case in cases if case.id not in hidden]:
        results |= session.evaluate("eval", [(experiment.baseline, visible)])[0].results
    if hidden:
        with _hiding_causes(warnings):
            results |= session.evaluate("eval", [(experiment.baseline, list(hidden.values()))])[0].results
        scored = Evaluation(experiment.baseline, results)
        broken = [count for count in count_vetoes(experiment.scoring.vetoes, scored, scored) if count.broken]
        _record_shown(experiment, [hidden[name] for count in broken for name in count.violators if name in hidden])
        run.hidden = [case.id for case in _never_shown(experiment, held_out)]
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


@contextmanager
def _hiding_causes(warnings: _EvalWarnings) -> Iterator[None]:
    """Withholds the causes of failures within the block, since a model's or an agent's error may quote the case."""
    warnings.is_hiding = True
    try:
        yield
    except OutOfBudget:
        raise
    except EvaluationError:
        cause = "The run stopped with an error on a held-out case, whose text is not shown"
        raise EvaluationError(f"{cause}. To see the cause, run `promptvet eval --no-cache` on train.") from None
    finally:
        warnings.is_hiding = False


def _result(session: Session, split: str, evaluation: Evaluation, saved: BaselineFile | None) -> EvalResult:
    """Applies the gate to an evaluation, and returns the command's result."""
    experiment = session.experiment
    for warning in doubts.truncation(evaluation):
        session.warn(warning)
    summary = experiment.summarize(evaluation)
    attempts = [attempt.model_copy(update={"steps": ()}) for attempt in session.run.visible_attempts()]

    failures = [
        *gate.errors(attempts, summary.cases),
        *gate.broken_vetoes(evaluation, experiment.scoring.vetoes),
        *gate.below_minimums(experiment.settings.gate, summary, session.run.hidden_cases().private_slices),
    ]
    newly_failing = []
    if saved:
        test = gate.RegressionTest.against_file(saved, evaluation, experiment.scoring, experiment.cases.identity)
        failures += _drops(session, saved, test, summary)
        newly_failing = test.paired.newly_failing
        if newly_failing and failures:
            failures.append(Notice("gate.newly_failing", cases=some(newly_failing)))

    spent = session.ledger.spent()
    fresh_replies = None
    if not experiment.settings.agent.recorded:
        fresh_replies = sum(share.calls for share in spent.shares if share.role == "agent")
    # These warnings are not logged now. They appear only in the result, ahead of the others.
    result_warnings = differences_from_export(experiment.source, session.journal.exported_to(session.run.experiment))
    session.run.warnings = [*result_warnings, *session.run.warnings]

    return EvalResult(
        run=session.run.id,
        split=split,
        prompts=evaluation.candidate.prompts,
        model=evaluation.candidate.model,
        params=evaluation.candidate.params,
        passed=not failures,
        reasons=list(failures),
        summary=summary,
        spent=spent,
        cases=attempts,
        newly_failing=newly_failing,
        diagnosis=_diagnosis(session, evaluation),
        mlflow=session.journal.tracking(session.run),
        fresh_replies=fresh_replies,
    )


def _drops(session: Session, saved: BaselineFile, test: gate.RegressionTest, summary: Summary) -> list[Notice]:
    """Returns what fails the gate against the baseline file, and warns where that comparison is weak."""
    experiment = session.experiment
    limits, alpha = experiment.settings.gate, experiment.settings.confirm.alpha
    if test.groups < cases_to_show_a_loss(alpha / 2) and not limits.limits_any_drop:
        session.warn(Notice("warning.cannot_prove_drop", cases=test.groups))
    if test.is_estimate:
        session.warn(Notice("warning.old_baseline_file"))
    return [
        *gate.proven_drops(test, alpha),
        *gate.over_max_drop(limits, saved, test, summary),
        *gate.worse_vetoes(test, experiment.scoring.vetoes),
        *gate.new_failures(
            limits, saved, test, read_lock(experiment.lock_path).added, partial(_keeps_failing, session)
        ),
    ]


def _keeps_failing(session: Session, case_id: str) -> bool:
    """Returns whether a case that has failed also fails enough further attempts to rule out one unlucky reply."""
    experiment = session.experiment
    if experiment.settings.agent.recorded:
        return True
    assert session.run.evaluation
    result = session.run.evaluation.results[case_id]
    ask = partial(session.evaluator.attempt, experiment.baseline, result.case)
    further = session.pool.map(ask, range(len(result.attempts), gate.FAILURES_TO_UNFIX))
    return sum(not attempt.passed for attempt in [*result.attempts, *further]) >= gate.FAILURES_TO_UNFIX


def _diagnosis(session: Session, evaluation: Evaluation) -> list[Cause]:
    """Diagnoses the failures on train, using other candidates' answers from the latest search if it scored alike."""
    journal, run = session.journal, session.run
    search = next(journal.headers(["optimize"], run.experiment), None)
    trials = journal.trials(search.id) if search and search.scored_by == run.scored_by else []
    others = [trial.cases for trial in trials if trial.candidate != evaluation.candidate.id]
    train = {case.id for case in session.experiment.cases.train}
    return diagnose(evaluation, others, session.experiment.scoring, train)


def _save_baseline(path: Path, experiment: Experiment, evaluation: Evaluation, summary: Summary) -> None:
    read = FieldsRead.now(experiment.scoring, experiment.cases.identity, evaluation.cases)
    file = BaselineFile(
        format=3,
        scored_by=scoring_parts(experiment.fingerprint()),
        objective=summary.objective,
        model=experiment.settings.model_name(experiment.baseline.model),
        saved_on=date.today(),
        agent_fields=read.by_agent,
        cases=saved_lines(evaluation, experiment.scoring.objective, read_lock(experiment.lock_path).added, read),
    )
    write_files({path: file.text()})
    log.info(Notice("warning.baseline_written", file=str(path)))
