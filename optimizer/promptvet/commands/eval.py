"""The `eval` command: scores the prompt as it is, and checks the scores against the gate.

The gate is the set of conditions under which `eval` fails in CI (`verdict/gate.py`). Some of them compare with a
baseline file, which holds the scores of an earlier `eval`:

    evaluate("experiment.yaml", save_baseline="baseline.json")    # once, with the accepted prompt
    evaluate("experiment.yaml", baseline="baseline.json").passed  # after each change

A run with a gate or a baseline option asks for every reply afresh. With a baseline option it also hides the held-out
cases, by giving only their ids and scores. `runs/showing.py` records any that it does show.
"""

from collections.abc import Collection, Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Literal

from promptvet.cases.fields import filter_cases, slice_value
from promptvet.cases.lock import read_lock
from promptvet.cases.sealed import require_seal
from promptvet.config.files import check_replaceable, write_files
from promptvet.config.loading import AnyExperiment, File
from promptvet.errors import InputError, some
from promptvet.evaluation.diagnosis import diagnose
from promptvet.notices import Notice, Warn, log
from promptvet.outputs.export import differences_from_export
from promptvet.outputs.junit import MARK, junit
from promptvet.records import Evaluation
from promptvet.results import Cause, EvalResult, Summary
from promptvet.runs import doubts
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.hiding import HidingWarnings
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, open_journal, stored_result
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.eval_checks import check_can_fail, check_can_save, read_gate_baseline
from promptvet.runs.preflight.judges import self_judging
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.session import Session, Watcher, new_run, open_session
from promptvet.runs.showing import score_for_eval
from promptvet.stats import cases_to_show_a_loss, stable_sample
from promptvet.verdict import gate
from promptvet.verdict.baseline_file import (
    BaselineFile,
    FieldsRead,
    saved_lines,
)
from promptvet.verdict.looks import scoring_parts
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of

SplitName = Literal["train", "holdout", "all"]


def evaluate(
    experiment: AnyExperiment,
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
    warnings = HidingWarnings()
    loaded = open_experiment(experiment, searching=False, overrides={"run": {"repeat": repeat}}, warn=warnings.add)
    cases = _sampled(loaded, _filtered(loaded, split, where), sample)
    if save_baseline:
        check_can_save(Path(save_baseline), loaded, cases)
    if junit_xml:
        check_replaceable(Path(junit_xml), MARK, Notice("file.kind_junit"))
    saved = read_gate_baseline(Path(baseline), loaded, cases, warnings.add) if baseline else None

    limits = loaded.settings.gate
    # A run that only saves a baseline is what a gate such as `max_drop` needs first, so it need not be able to fail.
    is_gated = bool(baseline or (limits.has_limits and not save_baseline))
    is_whole = not (sample or where or split == "holdout")
    if is_gated:
        check_can_fail(loaded, cases, saved, is_whole)
    if limits.limits_any_drop and not (baseline or save_baseline):
        warnings.add(Notice("warning.needs_baseline"))

    hides = bool(baseline or save_baseline)
    reuse = cache and not (is_gated or hides)
    with open_journal() as journal:
        run = _new_run(loaded, journal, split, warnings.add)
        with open_session(loaded, journal, run, loaded.settings.budget, warnings, watcher, reuse) as session:
            evaluation = score_for_eval(session, cases, warnings, hides=hides)
            result = _result(session, split, evaluation, saved)
            # Only the run can show that a metric gives no score at all, as a Python one may.
            unscored = [name for name, score in result.summary.metrics.items() if score is None]
            if is_gated and result.passed and unscored:
                check_can_fail(loaded, cases, saved, is_whole, unscored)
            session.finish(result.model_copy(update={"gated": is_gated}))

            if junit_xml:
                write_files({Path(junit_xml): junit(run.name, stored_result(journal, run, EvalResult))})
            if save_baseline and (result.summary.errors or (saved and not result.passed)):
                warnings.add(Notice("warning.baseline_not_written", file=str(save_baseline)))
            elif save_baseline:
                _save_baseline(Path(save_baseline), loaded, evaluation, result.summary)
        return stored_result(journal, run, EvalResult)


def evaluate_for_tests(
    experiment: AnyExperiment, split: SplitName, ids: Collection[str], *, cache: bool, has_baseline: bool
) -> EvalResult:
    """Scores the cases with these ids for `case_tests`, in which each case is a check of its own."""
    warnings = HidingWarnings()
    loaded = open_experiment(experiment, searching=False, warn=warnings.add)
    cases = _filtered(loaded, split, [f"id={case_id}" for case_id in ids])
    reuse = cache and not has_baseline
    with open_journal() as journal:
        run = _new_run(loaded, journal, split, warnings.add)
        with open_session(loaded, journal, run, loaded.settings.budget, warnings, None, reuse) as session:
            evaluation = score_for_eval(session, cases, warnings, hides=has_baseline)
            session.finish(_result(session, split, evaluation, None))
        return stored_result(journal, run, EvalResult)


def _filtered(experiment: Experiment, split: str, where: Sequence[str]) -> list[Case]:
    """Returns the cases of a split that meet the `--where` conditions."""
    if experiment.is_sealed and split != "train":
        require_seal(experiment.source.path)
    cases = experiment.cases.side(split)
    try:
        return filter_cases(cases, where)
    except InputError:
        if split == "train" or not experiment.cases.holdout:
            raise
        # The usual message lists the field's values, which would show held-out cases.
        raise InputError(
            Notice("option.where_matches_none", conditions=Notice("input.all", names=list(where)))
        ) from None


def _sampled(experiment: Experiment, cases: list[Case], size: int | None) -> list[Case]:
    """Returns a stable sample, stratified by label and slice."""
    if size is None:
        return cases
    if size < 1:
        raise InputError(Notice("option.sample"))
    labels = labels_of(cases)
    slices = experiment.settings.cases.slices
    return stable_sample(cases, size, lambda case: (labels[case.id], *(slice_value(case, field) for field in slices)))


def _new_run(experiment: Experiment, journal: Journal, split: str, warn: Warn) -> Run:
    for warning in [*template_warnings(experiment), *self_judging(experiment.settings, experiment.scoring)]:
        warn(warning)
    run = new_run("eval", experiment, journal)
    run.split = split
    if split == "all":
        run.held_out = [case.id for case in experiment.cases.holdout]
    return run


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
    with session.at_held_out():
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
