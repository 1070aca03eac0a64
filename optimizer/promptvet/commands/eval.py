"""The `eval` command: scores the prompt as it is, and checks the scores against the gate.

The gate is the set of conditions under which `eval` fails in CI (`verdict/gate.py`). Some of them compare with a
baseline file, which holds the scores of an earlier `eval`:

    evaluate("experiment.yaml", save_baseline="baseline.json")    # once, with the accepted prompt
    evaluate("experiment.yaml", baseline="baseline.json").passed  # after each change
"""

from collections.abc import Iterator, Sequence
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.fields import filter_cases, slice_value
from promptvet.cases.lock import read_lock
from promptvet.config.files import check_replaceable, write_files
from promptvet.errors import InputError, some
from promptvet.evaluation.scoring import diagnose
from promptvet.notices import Notice, Warn, Warnings, log
from promptvet.outputs.export import differences_from_export
from promptvet.outputs.junit import MARK, junit
from promptvet.records import Evaluation
from promptvet.results import Cause, EvalResult, Summary
from promptvet.runs import doubts
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import open_journal, stored_result
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.judges import self_judging
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.session import Session, Watcher, new_run, open_session
from promptvet.stats import cases_to_show_a_loss, stable_sample
from promptvet.verdict import gate
from promptvet.verdict.baseline_file import BaselineFile, read_baseline_file, read_comparable, save_again, saved_lines
from promptvet.verdict.looks import scoring_parts
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of

File = str | PathLike[str]


def evaluate(
    experiment: File,
    *,
    split: Literal["train", "holdout", "all"] = "train",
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

    Cases with errors do not raise: they fail the gate, and `summary.errors` counts them.
    """
    warnings = Warnings()
    loaded = open_experiment(experiment, searching=False, overrides={"run": {"repeat": repeat}}, warn=warnings.add)
    cases = _sampled(loaded, filter_cases(loaded.cases.side(split), where), sample)
    if save_baseline:
        _check_can_save(Path(save_baseline), len(cases), is_partial=bool(sample or where))
    if junit_xml:
        check_replaceable(Path(junit_xml), MARK, "JUnit file")
    for warning in _warnings_before(loaded, split, has_baseline=bool(baseline)):
        warnings.add(warning)
    saved = _read_baseline(Path(baseline), loaded, cases, warnings.add) if baseline else None

    with open_journal() as journal:
        run = new_run("eval", loaded, journal)
        run.split = split
        if split == "all":
            run.held_out = [case.id for case in loaded.cases.holdout]
        with open_session(loaded, journal, run, loaded.settings.budget, warnings, watcher, reuse=cache) as session:
            (evaluation,) = session.evaluate("eval", [(loaded.baseline, cases)])
            run.evaluation = evaluation
            session.finish(_result(session, split, evaluation, saved))

            result = stored_result(journal, run, EvalResult)
            if junit_xml:
                write_files({Path(junit_xml): junit(run.name, result)})
            if save_baseline and (result.summary.errors or (saved and not result.passed)):
                warnings.add(Notice("warning.baseline_not_written", file=str(save_baseline)))
            elif save_baseline:
                _save_baseline(Path(save_baseline), loaded, evaluation, result.summary)
        return stored_result(journal, run, EvalResult)


def _sampled(experiment: Experiment, cases: list[Case], size: int | None) -> list[Case]:
    """Returns a stable sample, stratified by label and slice."""
    if size is None:
        return cases
    if size < 1:
        raise InputError("--sample: give the number of cases to score, 1 or more.")
    labels = labels_of(cases)
    slices = experiment.settings.cases.slices
    return stable_sample(cases, size, lambda case: (labels[case.id], *(slice_value(case, field) for field in slices)))


def _check_can_save(path: Path, cases: int, is_partial: bool) -> None:
    """Raises InputError if saving would overwrite another kind of file, or a larger baseline with a partial run."""
    if not path.exists():
        return
    stored = read_baseline_file(path).cases
    if is_partial and len(stored) > cases:
        raise InputError(f"{path}: has {len(stored)} cases, and this run only {cases}. Save a whole run.")


def _warnings_before(experiment: Experiment, split: str, has_baseline: bool) -> Iterator[Notice]:
    if not has_baseline and experiment.settings.gate.limits_any_drop:
        yield Notice("warning.needs_baseline")
    if split != "train" and experiment.cases.holdout:
        yield Notice("warning.shows_held_out")
    yield from template_warnings(experiment)
    yield from self_judging(experiment.settings, experiment.scoring)


def _read_baseline(path: Path, experiment: Experiment, cases: Sequence[Case], warn: Warn) -> BaselineFile:
    """Reads the baseline file. Raises InputError unless it has at least half of these cases, scored in the same way."""
    file = read_comparable(path, experiment.fingerprint())
    shared = len(file.lines_for(cases))
    if 2 * shared < len(cases):
        raise InputError(f"{path}: holds {shared} of these {len(cases)} cases. {save_again(path)}, on the same ones.")
    if shared < len(cases):
        warn(Notice("warning.not_compared", count=len(cases) - shared, file=str(path)))
    return file


def _result(session: Session, split: str, evaluation: Evaluation, saved: BaselineFile | None) -> EvalResult:
    """Applies the gate to an evaluation, and returns the command's result."""
    experiment = session.experiment
    for warning in doubts.truncation(evaluation):
        session.warn(warning)
    summary = experiment.summarize(evaluation)

    failures = [
        *gate.errors_and_vetoes(evaluation, experiment.scoring.vetoes),
        *gate.below_minimums(experiment.settings.gate, summary),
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
    result_warnings = [Notice("gate.nothing_fresh")] if fresh_replies == 0 and not summary.errors else []
    result_warnings += differences_from_export(experiment.source, session.journal.exported_to(session.run.experiment))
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
        cases=[attempt.model_copy(update={"steps": ()}) for attempt in evaluation.attempts],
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
        *gate.new_failures(limits, saved, test, read_lock(experiment.lock_path).added),
    ]


def _diagnosis(session: Session, evaluation: Evaluation) -> list[Cause]:
    """Diagnoses the failures on train, using other candidates' answers from the latest search if it scored alike."""
    journal, run = session.journal, session.run
    search = next(journal.headers(["optimize"], run.experiment), None)
    trials = journal.trials(search.id) if search and search.scored_by == run.scored_by else []
    others = [trial.cases for trial in trials if trial.candidate != evaluation.candidate.id]
    train = {case.id for case in session.experiment.cases.train}
    return diagnose(evaluation, others, session.experiment.scoring, train)


def _save_baseline(path: Path, experiment: Experiment, evaluation: Evaluation, summary: Summary) -> None:
    model = evaluation.candidate.model
    file = BaselineFile(
        format=2,
        scored_by=scoring_parts(experiment.fingerprint()),
        objective=summary.objective,
        model=experiment.settings.endpoint(model).name if model else None,
        saved_on=date.today(),
        cases=saved_lines(evaluation, experiment.scoring.objective, read_lock(experiment.lock_path).added),
    )
    write_files({path: file.text()})
    log.info(Notice("warning.baseline_written", file=str(path)))
