"""The `calibrate` command, which checks that an experiment's LLM judges agree with people.

It is used in two steps, with a person filling in the file's `label` column in between:

    sample_for_labels("experiment.yaml", size=50, out="labels.csv")
    calibrate("experiment.yaml", labels="labels.csv").passed

`calibrate` also probes each judge for bias: it changes answers in ways that should not matter, such as their length,
and measures how far the scores move. The outcome is saved in the experiment's lock file, where later runs check it
(`runs/preflight/judges.py`). The statistics are in `evaluation/calibration/`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.files import case_file, check_writable
from promptvet.cases.lock import LockedCalibration, read_lock
from promptvet.commands.improve import improve_rubric
from promptvet.config.files import encoding_option
from promptvet.config.loading import AnyExperiment
from promptvet.errors import EvaluationError, InputError, OutOfBudget
from promptvet.evaluation.calibration import assessment, probes
from promptvet.evaluation.calibration.assessment import Calibration, JudgeResult, Sheet
from promptvet.evaluation.calibration.labels import LabelKind, LabelledRow, LabelSet, read_labels, rows_to_label
from promptvet.evaluation.calibration.probes import Bias, JudgedRow, RowJudgement, judge_row
from promptvet.evaluation.calibration.tuning import has_tuned
from promptvet.models.gateway import Gateway
from promptvet.models.routing import model_id
from promptvet.notices import Notice, Warn, Warnings, log_warning
from promptvet.outputs.review.sources import HoldoutFilter
from promptvet.records import Evaluation
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import TUNING_SUFFIX
from promptvet.runs.journal.store import open_journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.preflight.judges import calibration_key
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.preflight.warnings import check_has_train
from promptvet.runs.session import Watcher, Workers, new_id
from promptvet.verdict.locks import update_locks
from promptvet_metrics.rubrics import Pairwise

PROBED_ROWS = 50


def calibrate(
    experiment: AnyExperiment,
    *,
    labels: str | PathLike[str],
    probe: int = PROBED_ROWS,
    encoding: str = "utf-8",
    improve: bool = False,
    watcher: Watcher | None = None,
) -> Calibration:
    """Scores the rows of the `labels` file with the judges, and returns how well the scores agree with the labels.

    To measure bias, `probe` rows of each metric are judged twice more: once padded, and once formatted as Markdown. A
    judge's error on a row fails the calibration, and is not raised. A row that answers a held-out case counts like any
    other, but the result gives only its place, id and scores. Rows that have tuned the rubric are left out.

    With `improve`, it tunes the rubric against the labels instead, and returns an `Improvement`.
    """
    # The result's `warnings` are about the judges. Those about this run are only logged.
    warn = log_warning
    loaded = _open_judged_experiment(experiment, warn, searching=improve)
    # A row borrows fields from the case that it names, and the judges' replies about those are cached in the clear.
    # To improve a rubric, such rows are left out.
    cases = loaded.cases.train if loaded.is_sealed and not improve else loaded.cases.all
    label_set = read_labels(Path(labels), encoding_option(encoding), loaded.scoring, cases)
    if improve:
        return improve_rubric(loaded, label_set, str(labels), watcher)
    label_set, left_out = _without_tuning_rows(label_set, loaded)
    holdout_filter = HoldoutFilter(loaded.cases, loaded.scoring)
    groups = [(kind, _mark_held_out(rows, holdout_filter)) for (_, kind), rows in label_set.groups.items()]
    with _open_workers(loaded, watcher, warn) as workers:
        # All labelled rows are judged before any probe, so that the probes cannot use up the budget first.
        judged_groups = [
            (kind, list(zip(rows, _judge(workers, "calibrate", rows), strict=True))) for kind, rows in groups
        ]
        results = [_measure(workers, kind, judged, probe, warn) for kind, judged in judged_groups]
        spent = workers.ledger.spent()
    _record_in_lock(loaded, list(label_set.groups.values()), results)
    return Calibration(
        passed=all(result.passed for result in results),
        reasons=[reason for result in results for reason in assessment.failures(result)],
        warnings=[*left_out, *(caution for result in results for caution in assessment.cautions(result))],
        skipped=label_set.skipped,
        metrics=results,
        spent=spent,
    )


def sample_for_labels(
    experiment: AnyExperiment, *, size: int, out: str | PathLike[str], watcher: Watcher | None = None
) -> Sheet:
    """Scores the prompt on the train cases, and writes `size` of its answers for a person to label.

    If the cases are too few, they are asked again while that gives new answers. A warning explains a shortfall.
    Raises EvaluationError if every case has an error, and InputError if no answer reached a judge.
    """
    path = Path(out)
    check_writable(path)
    warnings = Warnings()
    loaded = _open_judged_experiment(experiment, log_warning)
    check_has_train(loaded, fix=Notice("warning.no_train_to_label"))
    with _open_workers(loaded, watcher, log_warning) as workers:
        (evaluation,) = workers.evaluate("eval", [(loaded.baseline, loaded.cases.train)])
        if errors := evaluation.errors:
            first = errors[0]
            problem = Notice(
                "calibration.cases_left_out", count=len(errors), case=first.case.id, error=str(first.error)
            )
            if not evaluation.answered:
                raise EvaluationError(problem)
            warnings.add(problem)
        rows = _rows_from_enough_attempts(workers, evaluation, size, warnings.add)
    if not rows:
        raise InputError(Notice("calibration.nothing_to_label", place=loaded.source.place("metrics")))
    case_file(path).save_new(rows)
    with open_journal() as journal:
        journal.save_label_sheet(str(loaded.source.path.resolve()), path)
    if len(rows) < size:
        warnings.add(Notice("calibration.short_sheet", rows=len(rows), size=size, cases=len(loaded.cases.train)))
    return Sheet(out=str(path), rows=len(rows), spent=workers.ledger.spent(), warnings=warnings.so_far())


def _rows_from_enough_attempts(workers: Workers, evaluation: Evaluation, size: int, warn: Warn) -> list[dict[str, Any]]:
    """Returns the sheet's rows. While they are too few, it asks the cases again, until a round adds no new answer."""
    loaded = workers.experiment
    attempts = list(evaluation.attempts)
    cases = [result.case for result in evaluation.answered]
    rows: list[dict[str, Any]] = []
    for number in count(loaded.settings.run.repeat):
        known = len(rows)
        rows = rows_to_label(attempts, loaded.baseline.model or "", loaded.scoring, size)
        if len(rows) in (size, known) or loaded.settings.agent.recorded:
            break
        try:
            attempts += workers.pool.map(partial(workers.evaluator.attempt, loaded.baseline, number=number), cases)
        except OutOfBudget as error:
            warn(str(error))
            break
    return rows


def _without_tuning_rows(labels: LabelSet, loaded: Experiment) -> tuple[LabelSet, list[Notice]]:
    """Leaves out the rows that `--improve` has tuned a rubric on, which would overstate its agreement, and says so."""
    lock = read_lock(loaded.source.path.with_suffix(TUNING_SUFFIX).with_suffix(".lock"))
    groups = {}
    notices = []
    for (name, kind), rows in labels.groups.items():
        groups[name, kind] = kept = [row for row in rows if not has_tuned(row, loaded.cases, lock)]
        if len(kept) < len(rows):
            notices.append(Notice("calibration.tuning_rows", metric=name, count=len(rows) - len(kept)))
        if not kept:
            raise InputError(notices[-1])
    return replace(labels, groups=groups), notices


def _open_judged_experiment(given: AnyExperiment, warn: Warn, searching: bool = False) -> Experiment:
    """Loads an experiment. Raises InputError if none of its metrics uses a judge."""
    experiment = open_experiment(given, searching=searching, warn=warn)
    if not experiment.scoring.judge_models:
        place = experiment.source.place("metrics")
        raise InputError(Notice("experiment.no_judged_metric", place=place))
    return experiment


@contextmanager
def _open_workers(experiment: Experiment, watcher: Watcher | None, warn: Warn) -> Iterator[Workers]:
    """Yields the thread pool and model clients for this command, with the reply cache and the experiment's budget."""
    with open_journal() as journal, ExitStack() as stack:
        ledger = Ledger(experiment.settings.budget)
        first_path = journal.first_path(experiment.source.folder.resolve())
        gateway = Gateway(experiment.source, ledger, journal, new_id(), reuse=True, warn=warn, first_path=first_path)
        yield Workers(experiment, gateway, ledger, watcher or Watcher(), stack)


def _mark_held_out(rows: Sequence[LabelledRow], holdout_filter: HoldoutFilter) -> list[LabelledRow]:
    can_show = holdout_filter.can_show(rows)
    return [replace(row, is_held_out=not is_shown) for row, is_shown in zip(rows, can_show, strict=True)]


def _judge(workers: Workers, phase: str, rows: Sequence[LabelledRow]) -> list[RowJudgement]:
    """Returns each row's judgement. A held-out row gets no reason or cause, which may quote its case."""

    def judge(row: LabelledRow) -> RowJudgement:
        judgement = judge_row(row, workers.judges)
        if not row.is_held_out:
            hide = workers.gateway.secrets.hide_in_message
            return replace(judgement, reason=hide(judgement.reason), error=judgement.error and hide(judgement.error))
        withheld = Notice("review.held_out_row")
        return replace(judgement, reason=withheld, error=withheld if judgement.error else None)

    workers.phase = phase
    return workers.pool.map(judge, rows)


def _measure(workers: Workers, kind: LabelKind, judged: list[JudgedRow], probed_rows: int, warn: Warn) -> JudgeResult:
    """Returns one metric's agreement with its labels, and its judges' biases.

    The biases are "position" (which answer of a pair comes first), "length", "format", and "self_preference" (answers
    that the judge's own model wrote). A bias that cannot be measured is None.
    """
    settings = workers.experiment.settings
    rows = [row for row, _ in judged]
    has_two_orders = kind == "pairs" and isinstance(rows[0].metric, Pairwise)
    biases = {"position": probes.position_bias(judged) if has_two_orders else None}
    for name, change in probes.CHANGES.items():
        biases[name] = _probe_bias(workers, name, probes.changed_rows(judged, change, probed_rows), warn)
    panel = {alias: settings.endpoint(alias) for row in rows for alias in row.metric.panel(settings.judge_models)}
    # A row may name the model that wrote its answer by alias, by name or by id.
    names_by_judge = {
        alias: {name.casefold() for name in (alias, model.name, model_id(model))} for alias, model in panel.items()
    }
    biases["self_preference"] = probes.self_preference_bias(judged, names_by_judge)
    result = assessment.assess(kind, judged, list(panel), biases)
    held_out_places = {row.place for row in rows if row.is_held_out}
    differences = [
        row.model_copy(update={"input": "", "outputs": []}) if row.place in held_out_places else row
        for row in result.differences
    ]
    return result.model_copy(update={"differences": differences})


def _probe_bias(workers: Workers, name: str, changed: list[JudgedRow], warn: Warn) -> Bias | None:
    """Judges the altered rows, and returns how their scores moved. None, with a warning, if the budget runs out."""
    bias = Notice(f"calibration.bias_{name}")
    try:
        after = _judge(workers, "probe", [row for row, _ in changed])
    except OutOfBudget as error:
        warn(Notice("calibration.not_measured", bias=bias, why=str(error)))
        return None
    if errors := [judgement.error for judgement in after if judgement.error]:
        warn(Notice("calibration.probe_errors", bias=bias, errors=len(errors), rows=len(after), error=errors[0]))
    return probes.score_shift(changed, after)


def _record_in_lock(
    experiment: Experiment, groups: Sequence[Sequence[LabelledRow]], results: Sequence[JudgeResult]
) -> None:
    """Saves each metric's outcome in the lock file, unless a judge had errors on that metric.

    A metric can have two groups of rows, single answers and pairs. It is recorded as passed only if both groups passed.
    """
    records = {}
    for rows in groups:
        metric_results = [result for result in results if result.metric == rows[0].name]
        if any(result.errors for result in metric_results):
            continue
        record = LockedCalibration(
            metric=rows[0].name,
            date=date.today().isoformat(),
            rows=sum(result.rows for result in metric_results),
            passed=all(result.passed for result in metric_results),
            weakness=next(filter(None, map(assessment.weakness, metric_results)), None),
        )
        for row in rows:
            records[calibration_key(row.declared, experiment.settings)] = record
    update_locks(experiment.lock_path, lambda locks: locks.own.calibrations.update(records), may_push=False)
