"""`calibrate --improve`, which tunes a metric's rubric against labels, and gives a verdict on the new one.

It makes an `agent.judge` experiment in memory, whose prompt is the rubric and whose cases are the labelled rows, and
runs the pipeline of `optimize` on it. That experiment has a path of its own, at which there is no file, so that its
lock and its runs stay apart from those of the user's experiment.
"""

from collections.abc import Sequence

from promptvet.cases.lock import open_lock
from promptvet.cases.reading import CaseEntry
from promptvet.config.loading import Source, read_metrics, source_from
from promptvet.config.objects import Prompt, is_in_python
from promptvet.config.parts import KEY_MARK
from promptvet.config.prompts import Candidate, text_of
from promptvet.errors import InputError
from promptvet.evaluation.calibration.assessment import Improvement, JudgeResult, assess
from promptvet.evaluation.calibration.labels import LabelledRow, LabelSet
from promptvet.evaluation.calibration.probes import RowJudgement
from promptvet.evaluation.calibration.tuning import ANSWER_FIELD, GROUP_FIELD, source_case, split_rows
from promptvet.notices import Notice, Warnings
from promptvet.outputs.review.sources import HoldoutFilter
from promptvet.records import Evaluation
from promptvet.runs.experiment import Baseline, Experiment, Plan, claim_for
from promptvet.runs.journal.records import TUNING_SUFFIX
from promptvet.runs.journal.store import open_journal
from promptvet.runs.pipeline import run_pipeline
from promptvet.runs.preflight.experiment_checks import build_scoring
from promptvet.runs.preflight.loading import count_shown_as_train
from promptvet.runs.search_selector import Search
from promptvet.runs.selectors import Invocation
from promptvet.runs.session import Watcher
from promptvet.verdict.locks import check_can_record
from promptvet_metrics.judged import FILE_PREFIX
from promptvet_metrics.rubrics import LlmRubric, ready_made

MIN_ROWS = 10
# The default budget.
CALLS_PER_ROW = 20


def improve_rubric(loaded: Experiment, labels: LabelSet, file: str, watcher: Watcher | None) -> Improvement:
    """Searches for a rubric that agrees better with the `labels` from `file`, and tests it on held-out rows."""
    warnings = Warnings()
    rows = _without_held_out_cases(_tunable_rows(loaded, labels, file), loaded, warnings)
    if len(rows) < MIN_ROWS or len({row.label for row in rows}) < 2:
        raise InputError(Notice("calibration.too_few_to_tune", file=file, rows=len(rows), least=MIN_ROWS))
    experiment = _rubric_experiment(loaded, rows)
    plan = Plan(experiment, claim_for(experiment.settings), Baseline(experiment.baseline))
    result = run_pipeline(plan, Search(Invocation("optimize", [], resume=False)), warnings, watcher)

    with open_journal() as journal:
        findings = journal.run(result.run).findings
    assert findings
    sides = findings.holdout or findings.train
    figures = {side: _figures(evaluation, rows, experiment) for side, evaluation in sides.items()}
    reasons = list(result.reasons)
    if result.verdict == "inconclusive" and result.gain and result.gain.low <= 0:
        # The usual reason advises `confirm`, which is for a prompt.
        reasons[0] = Notice("calibration.unproven", rows=figures["winner"].rows, gain=result.gain.mean)
    return Improvement(
        run=result.run,
        verdict=result.verdict,
        passed=result.verdict == "confirmed",
        metrics=[],
        reasons=reasons,
        warnings=result.warnings,
        skipped=labels.skipped,
        before=figures["baseline"],
        after=figures.get("winner"),
        gain=result.gain,
        rubric=text_of(result.winner.prompts["rubric"]) if result.winner else None,
        spent=result.spent,
    )


def _tunable_rows(loaded: Experiment, labels: LabelSet, file: str) -> list[LabelledRow]:
    """Returns the rows of the one metric that can be tuned. Raises InputError if there is none, or several."""
    tunable = {}
    for (name, kind), rows in labels.groups.items():
        metric = loaded.metrics.get(name)
        # A case may have a metric of its own by the same name.
        shared = [row for row in rows if row.declared == metric]
        if shared and kind == "yes/no" and isinstance(metric, LlmRubric) and metric.rubric != "outcome":
            tunable[name] = shared
    if not tunable:
        raise InputError(Notice("calibration.not_tunable", file=file))
    if len(tunable) > 1:
        raise InputError(Notice("calibration.several_tunable", file=file, metrics=", ".join(tunable)))
    ((name, rows),) = tunable.items()
    if len(rows[0].metric.panel(loaded.settings.judge_models)) > 1:
        raise InputError(Notice("calibration.panel_not_tunable", place=loaded.source.place("metrics", name)))
    if loaded.settings.proposer == "none":
        raise InputError(Notice("calibration.needs_proposer", place=loaded.source.place("proposer")))
    return rows


def _without_held_out_cases(rows: list[LabelledRow], loaded: Experiment, warnings: Warnings) -> list[LabelledRow]:
    """Leaves out the rows that may answer a held-out case. Without a sealed file's key, any unknown row may."""
    is_safe = HoldoutFilter(loaded.cases, loaded.scoring).can_show(rows)
    kept = [row for row, safe in zip(rows, is_safe, strict=True) if safe]
    if loaded.is_sealed and not loaded.cipher:
        kept = [row for row in kept if source_case(row, loaded.cases.train)]
    if len(kept) < len(rows):
        warnings.add(Notice("calibration.held_out_rows", count=len(rows) - len(kept)))
    return kept


def _rubric_experiment(loaded: Experiment, rows: Sequence[LabelledRow]) -> Experiment:
    source = _rubric_source(loaded, rows)
    (rubric,) = source.parts.read().values()
    if not rows[0].metric.takes_value:
        rubric = ready_made(text_of(rubric), rows[0].case)
    lock_path = source.path.with_suffix(".lock")
    check_can_record(lock_path)
    with open_lock(lock_path) as lock:
        cases = split_rows(rows, loaded.cases, source.settings, lock)
    metrics = read_metrics(source.document)
    scoring = build_scoring(source, metrics, [CaseEntry(case, cases.locations[case.id]) for case in cases.all])
    baseline = Candidate({"rubric": rubric}, source.settings.model, {})
    return count_shown_as_train(Experiment(source, baseline, {}, metrics, scoring, cases), is_search=True)


def _rubric_source(loaded: Experiment, rows: Sequence[LabelledRow]) -> Source:
    """Returns the settings of the experiment that tunes the rubric. Its models and limits are the user's."""
    name, metric = rows[0].name, rows[0].declared
    source, settings = loaded.source, loaded.settings
    key = "value" if metric.takes_value else "rubric"
    place: str | Prompt = f"{source.path.name}{KEY_MARK}metrics.{name}.{key}"
    if is_in_python(source.path):
        place = Prompt(source.document.value["metrics"][name][key])
    if metric.is_from_file:
        place = metric.description()["value"].removeprefix(FILE_PREFIX)
    search = settings.search.model_dump(include={"seed", "proposer_tokens"})
    if metric.inverted:
        search["guidance"] = "The verdict is inverted: an answer that meets the rubric fails, and any other passes."
    keys = {
        "name": f"{source.name}-{name}-rubric",
        "prompt": {"rubric": place},
        "agent": {"judge": ANSWER_FIELD},
        "model": metric.panel(settings.judge_models)[0],
        "models": source.document.value.get("models") or {},
        "proposer": settings.proposer,
        "cases": {"path": "labels", "group_by": GROUP_FIELD},
        "metrics": {"agrees": {"type": "equals"}},
        # By plain agreement, a judge that passes everything would do well where few answers fail.
        "objective": "macro_f1",
        "search": search,
        "run": settings.run.model_dump(include={"concurrency", "timeout_s"}),
        "budget": {"calls": CALLS_PER_ROW * len(rows)} | settings.budget.model_dump(exclude_none=True),
        "confirm": {"alpha": settings.confirm.alpha},
        "tracking": {"uri": settings.tracking.uri},
    }
    return source_from(keys, source.path.with_suffix(TUNING_SUFFIX))


def _figures(evaluation: Evaluation, rows: Sequence[LabelledRow], experiment: Experiment) -> JudgeResult:
    """Returns the figures of `calibrate` for one rubric. It lists no rows, since held-out ones stay unseen."""
    # `split_rows` lists the cases' locations in the order of the rows.
    rows_by_id = dict(zip(experiment.cases.locations, rows, strict=True))
    judged = [
        (rows_by_id[attempt.id], RowJudgement(score=float(attempt.output == "pass"), error=attempt.error))
        for attempt in evaluation.attempts
        if attempt.id in rows_by_id
    ]
    return assess("yes/no", judged, experiment.settings.searched_models, {}).model_copy(update={"differences": []})
