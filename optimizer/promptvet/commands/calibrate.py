"""`calibrate`: measures the judges against people's labels, and writes sheets for people to label."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import date
from os import PathLike
from pathlib import Path

from promptvet.cases.lock import Calibrated, open_lock
from promptvet.cases.writing import check_writable, write_rows
from promptvet.config.files import encoding_option, write_files
from promptvet.errors import EvaluationError, InputError, OutOfBudget
from promptvet.evaluation.calibration import assessment, probes
from promptvet.evaluation.calibration import labels as sheet
from promptvet.evaluation.calibration.assessment import Calibration, JudgeResult, Sheet
from promptvet.evaluation.calibration.labels import Kind, Labelled, read_labels
from promptvet.evaluation.calibration.probes import Bias, Judgement, judge_row
from promptvet.models.gateway import Gateway
from promptvet.models.routing import model_id
from promptvet.notices import Notice, log_warning
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import open_journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.preflight.loading import open_experiment
from promptvet.runs.preflight.warnings import calibration_key
from promptvet.runs.session import Watcher, Workers, new_id
from promptvet_metrics.rubrics import Pairwise

log = logging.getLogger(__name__)

PROBED_ROWS = 50


def calibrate(
    experiment: str | PathLike[str],
    *,
    labels: str | PathLike[str],
    probe: int = PROBED_ROWS,
    encoding: str = "utf-8",
    watcher: Watcher | None = None,
) -> Calibration:
    """`probe` rows of each metric are judged again padded, and again in Markdown. Rows with errors do not raise."""
    setup = _load(experiment)
    found = read_labels(Path(labels), encoding_option(encoding), setup.scoring, setup.cases.all)
    with _open_workers(setup, watcher) as workers:
        # Every label first, so that the probes cannot use up the budget that they need.
        judged = [list(zip(rows, _judge(workers, "calibrate", rows), strict=True)) for rows in found.groups.values()]
        results = [_measure(workers, kind, each, probe) for (_, kind), each in zip(found.groups, judged, strict=True)]
        spent = workers.ledger.spent()
    _record(setup, list(found.groups.values()), results)
    return Calibration(
        passed=all(each.passed for each in results),
        reasons=[reason for each in results for reason in assessment.failures(each)],
        warnings=[caution for each in results for caution in assessment.cautions(each)],
        skipped=found.skipped,
        metrics=results,
        spent=spent,
    )


def sample_for_labels(
    experiment: str | PathLike[str], *, size: int, out: str | PathLike[str], watcher: Watcher | None = None
) -> Sheet:
    """Scores the prompt on the train cases, and writes at most `size` of its answers for a person to label."""
    check_writable(path := Path(out))
    setup = _load(experiment)
    with _open_workers(setup, watcher) as workers:
        (evaluation,) = workers.evaluate("eval", [(setup.baseline, setup.cases.train)])
    if errors := evaluation.errors:
        problem = Notice(
            "calibration.cases_left_out", count=len(errors), case=errors[0].case.id, error=str(errors[0].error)
        )
        if not evaluation.answered:
            raise EvaluationError(problem)
        log.warning("%s", problem)
    if not (rows := sheet.choose(evaluation, setup.scoring, size)):
        raise InputError(
            f"{setup.source.place('metrics')}: no answer reached a judge, so there is nothing to label. "
            "For `against: baseline`, write rows of input, output_1, output_2 and label yourself."
        )
    write_files({path: write_rows(rows, path)})
    with open_journal() as journal:
        journal.save_label_sheet(str(setup.source.path.resolve()), path)
    return Sheet(out=str(path), rows=len(rows), spent=workers.ledger.spent())


def _load(experiment: str | PathLike[str]) -> Experiment:
    setup = open_experiment(experiment, searching=False)
    if not setup.scoring.judge_models:
        raise InputError(f"{setup.source.place('metrics')}: none has a judge. Add one, such as {{type: llm-rubric}}.")
    return setup


@contextmanager
def _open_workers(setup: Experiment, watcher: Watcher | None) -> Iterator[Workers]:
    with open_journal() as journal, ExitStack() as stack:
        ledger = Ledger(setup.settings.budget)
        gateway = Gateway(setup.source, ledger, journal, new_id(), reuse=True, warn=log_warning)
        yield Workers(setup, gateway, ledger, watcher or Watcher(), stack, journal)


def _judge(workers: Workers, phase: str, rows: Sequence[Labelled]) -> list[Judgement]:
    workers.phase = phase
    return workers.pool.map(lambda row: judge_row(row, workers.judges), rows)


def _probe(workers: Workers, name: str, before: list[probes.Judged]) -> Bias | None:
    try:
        after = _judge(workers, "probe", [row for row, _ in before])
    except OutOfBudget as error:
        log.warning(Notice("calibration.not_measured", bias=name, why=str(error)))
        return None
    if errors := [each.error for each in after if each.error]:
        log.warning(Notice("calibration.probe_errors", bias=name, errors=len(errors), rows=len(after), error=errors[0]))
    return probes.shift(before, after)


def _measure(workers: Workers, kind: Kind, judged: list[probes.Judged], probe: int) -> JudgeResult:
    settings, rows = workers.experiment.settings, [row for row, _ in judged]
    has_orders = kind == "pairs" and isinstance(rows[0].metric, Pairwise)
    biases = {"position": probes.position(judged) if has_orders else None}
    for name, change in probes.CHANGES.items():
        biases[name] = _probe(workers, name, probes.changed(judged, change, probe))
    panel = {alias: settings.endpoint(alias) for row in rows for alias in row.metric.panel(settings.judge_models)}
    names = {
        alias: {each.casefold() for each in (alias, model.name, model_id(model))} for alias, model in panel.items()
    }
    biases["self_preference"] = probes.self_preference(judged, names)
    return assessment.assess(kind, judged, list(panel), biases)


def _record(setup: Experiment, groups: Sequence[Sequence[Labelled]], results: Sequence[JudgeResult]) -> None:
    """A metric with both single and paired rows must pass on both."""
    with open_lock(setup.lock_path) as lock:
        for rows in groups:
            own = [each for each in results if each.metric == rows[0].name]
            if any(each.errors for each in own):
                continue
            record = Calibrated(
                metric=rows[0].name,
                date=date.today().isoformat(),
                rows=sum(each.rows for each in own),
                passed=all(each.passed for each in own),
                weakness=next(filter(None, map(assessment.weakness, own)), None),
            )
            for row in rows:
                lock.calibrations[calibration_key(row.declared, setup.settings)] = record
