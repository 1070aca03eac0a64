"""`eval`: scores the prompt as it is."""

import logging
from collections.abc import Sequence
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases import fields as choosing
from promptvet.cases.fields import slice_value
from promptvet.cases.identity import expectation_hash
from promptvet.cases.lock import read_lock
from promptvet.config.files import check_replaceable, write_files
from promptvet.errors import InputError, some
from promptvet.evaluation.comparison import count_vetoes
from promptvet.evaluation.diagnosis import diagnose
from promptvet.evaluation.records import Evaluation
from promptvet.evaluation.summary import case_results
from promptvet.notices import Notice
from promptvet.outputs.export import differences_from_export
from promptvet.outputs.junit import MARK, junit
from promptvet.results import CaseResult, Cause, EvalResult, Summary
from promptvet.runs.journal.lookup import stored_result
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.loading import load
from promptvet.runs.preflight.warnings import self_judging
from promptvet.runs.session import Session, Watcher, new_run, open_session, warn_of_truncation
from promptvet.runs.setup import Experiment
from promptvet.runs.warning_log import keeping_warnings
from promptvet.stats import cases_to_show_a_loss, stable_sample
from promptvet.verdict.baseline_file import Baseline, read_baseline_file, read_comparable, save_again, standings
from promptvet.verdict.gate import Pairing, below_minimums, new_failures, over_max_drop, proven_drops, worse_vetoes
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of

log = logging.getLogger(__name__)

File = str | PathLike[str]


@keeping_warnings()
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
    """Cases with errors do not raise: they fail the gate, and `summary.errors` counts them."""
    setup = load(experiment, searching=False, overrides={"run": {"repeat": repeat}})
    cases = _sampled(setup, choosing.matching(setup.cases.side(split), where), sample)
    if save_baseline and Path(save_baseline).exists():
        stored = read_baseline_file(Path(save_baseline)).cases
        if (sample or where) and len(stored) > len(cases):
            raise InputError(
                f"{save_baseline}: has {len(stored)} cases, and this run only {len(cases)}. Save a whole run."
            )
    if junit_xml:
        check_replaceable(Path(junit_xml), MARK, "JUnit file")
    if not baseline and setup.settings.gate.limits_any_drop:
        log.warning(Notice("warning.needs_baseline"))
    if split != "train" and setup.cases.holdout:
        log.warning(Notice("warning.shows_held_out"))
    for warning in (*template_warnings(setup), *self_judging(setup.settings, setup.scoring)):
        log.warning(warning)
    with open_journal() as journal:
        run = new_run("eval", setup, journal)
        run.held_out = [case.id for case in setup.cases.holdout if split == "all"]
        earlier = _comparable(Path(baseline), run.scored_by, cases) if baseline else None
        with open_session(setup, journal, run, setup.settings.budget, watcher, reuse=cache) as session:
            session.finish(_score(session, split, cases, earlier))
            result = stored_result(journal, run, EvalResult)
            if junit_xml:
                write_files({Path(junit_xml): junit(run.name, result)})
            if save_baseline and (result.summary.errors or (earlier and not result.passed)):
                log.warning(Notice("warning.baseline_not_written", file=str(save_baseline)))
            elif save_baseline:
                scores = standings(result.cases, setup.scoring.objective, read_lock(setup.lock_path).added)
                saved = Baseline(
                    format=2,
                    scored_by=run.scored_by,
                    objective=result.summary.objective,
                    model=setup.settings.endpoint(result.model).name if result.model else None,
                    saved_on=date.today(),
                    cases=scores,
                )
                write_files({Path(save_baseline): saved.text()})
                log.info(Notice("warning.baseline_written", file=str(save_baseline)))
        return stored_result(journal, run, EvalResult)


def _sampled(setup: Experiment, cases: list[Case], sample: int | None) -> list[Case]:
    if sample is None:
        return cases
    if sample < 1:
        raise InputError("--sample: give the number of cases to score, 1 or more.")
    labels, slices = labels_of(cases), setup.settings.cases.slices
    return stable_sample(cases, sample, lambda case: (labels[case.id], *(slice_value(case, f) for f in slices)))


def _comparable(path: Path, scored_by: dict[str, str], cases: Sequence[Case]) -> Baseline:
    baseline, advice = read_comparable(path, scored_by), save_again(path)
    contents = {name: each.content for name, each in baseline.cases.items()}
    new = sum(contents.get(case.id) != expectation_hash(case) for case in cases)
    if 2 * new > len(cases):
        raise InputError(f"{path}: holds {len(cases) - new} of these {len(cases)} cases. {advice}, on the same ones.")
    if new:
        log.warning(Notice("warning.not_compared", count=new, file=str(path)))
    return baseline


def _score(session: Session, split: str, cases: Sequence[Case], baseline: Baseline | None) -> EvalResult:
    setup = session.setup
    (evaluation,) = session.evaluate("eval", [(setup.baseline, cases)])
    warn_of_truncation(evaluation)
    summary, results = session.summarize(evaluation), case_results(evaluation, setup.cases.identity)
    reasons, newly_failing = _reasons(setup, evaluation, summary), []
    if baseline:
        pairing = Pairing(baseline.cases, results, setup.scoring.objective)
        reasons += _against_baseline(setup, baseline, pairing, summary)
        if (newly_failing := pairing.broken) and reasons:
            reasons.append(Notice("gate.newly_failing", cases=some(newly_failing)))
    spent = session.ledger.spent()
    fresh = None if setup.settings.agent.recorded else sum(each.calls for each in spent.shares if each.role == "agent")
    warnings = [Notice("gate.nothing_fresh")] if fresh == 0 and not summary.errors else []
    warnings += differences_from_export(setup.source, session.journal.exported_to(session.run.experiment))
    session.run.gate_reasons, session.run.warnings = reasons, [*warnings, *session.run.warnings]
    return EvalResult(
        run=session.run.id,
        split=split,
        prompts=setup.baseline.prompts,
        model=setup.baseline.model,
        params=setup.baseline.params,
        passed=not reasons,
        reasons=list(reasons),
        summary=summary,
        spent=spent,
        cases=results,
        newly_failing=newly_failing,
        diagnosis=_diagnosis(session, evaluation, results),
        mlflow=session.journal.tracking(session.run),
        fresh_replies=fresh,
    )


def _reasons(setup: Experiment, evaluation: Evaluation, summary: Summary) -> list[Notice]:
    reasons = []
    if errors := evaluation.errors:
        reasons.append(
            Notice(
                "gate.errors",
                errors=len(errors),
                cases=summary.cases,
                case=errors[0].case.id,
                error=str(errors[0].error),
            )
        )
    vetoes = count_vetoes(setup.scoring.vetoes, evaluation, baseline=evaluation)
    reasons += [Notice("gate.veto", breach=each.describe("cases")) for each in vetoes if each.broken]
    return [*reasons, *below_minimums(setup.settings.gate, summary)]


def _against_baseline(setup: Experiment, baseline: Baseline, pairing: Pairing, summary: Summary) -> list[Notice]:
    gate, alpha = setup.settings.gate, setup.settings.confirm.alpha
    if pairing.groups < cases_to_show_a_loss(alpha / 2) and not gate.limits_any_drop:
        log.warning(Notice("warning.cannot_prove_drop", cases=pairing.groups))
    if pairing.is_estimate:
        log.warning(Notice("warning.old_baseline_file"))
    return [
        *proven_drops(pairing, alpha),
        *over_max_drop(gate, baseline, pairing, summary),
        *worse_vetoes(pairing, setup.scoring.vetoes),
        *new_failures(gate, pairing, read_lock(setup.lock_path).added),
    ]


def _diagnosis(session: Session, evaluation: Evaluation, results: Sequence[CaseResult]) -> list[Cause]:
    """The experiment's latest search, if it was scored alike, tells what other candidates answered."""
    journal, run, train = session.journal, session.run, {case.id for case in session.setup.cases.train}
    searches = [journal.run(each) for each in journal.run_ids(["optimize"], run.experiment)[:1]]
    alike = [each for each in searches if each.scored_by == run.scored_by]
    others = [t.cases for each in alike for t in journal.trials(each.id) if t.candidate != evaluation.candidate.id]
    return diagnose(evaluation, [each for each in results if each.id in train], others, session.setup.scoring)
