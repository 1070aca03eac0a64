"""`optimize`: searches on the train cases, then confirms on the held-out ones."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path

from promptvet.config.settings import Settings
from promptvet.notices import Notice
from promptvet.results import OptimizeResult
from promptvet.runs.budget import Allowance, search_budget, search_cases
from promptvet.runs.journal.lookup import stored_result
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.loading import load
from promptvet.runs.preflight.outlook import check_can_optimize, next_look, search_warnings
from promptvet.runs.preflight.refusal import warn_if_refusing_pays
from promptvet.runs.preflight.saved_scores import with_saved_scores
from promptvet.runs.searching import TrialLog, contest_with, search_from
from promptvet.runs.session import Session, Watcher, advice_to_resume, open_session, run_for, warn_of_truncation
from promptvet.runs.warning_log import keeping_warnings
from promptvet.search.strategy import SearchResult
from promptvet.verdict.conclusion import OnTrain, conclude, remarks_on
from promptvet.verdict.pairs import check_baseline

log = logging.getLogger(__name__)


@keeping_warnings()
def optimize(
    experiment: str | PathLike[str],
    *,
    resume: bool = False,
    seed: int | None = None,
    no_worse: bool = False,
    baseline: str | PathLike[str] | None = None,
    watcher: Watcher | None = None,
) -> OptimizeResult:
    """Returns whatever the verdict is. Raises EvaluationError when there can be none; `resume` then goes on.

    `baseline` is a file of saved scores, which the winner is then tested against.
    """
    setup = replace(load(experiment, searching=True, overrides={"search": {"seed": seed}}), no_worse=no_worse)
    options = ["--seed", str(seed)] * (seed is not None) + ["--no-worse"] * no_worse
    if baseline is not None:
        setup, options = with_saved_scores(setup, Path(baseline)), [*options, "--baseline", str(baseline)]
    check_can_optimize(setup)
    look = next_look(setup)
    with open_journal() as journal:
        run = run_for("optimize", setup, journal, resume=resume, options=options, alpha=look.alpha)
        if run.inherited and run.inherited not in setup.variants.values():
            setup = replace(setup, variants={Notice("trial.change_inherited"): run.inherited, **setup.variants})
        if not run.result:
            for warning in search_warnings(setup, look):
                log.warning(warning)
            with (
                open_session(setup, journal, run, search_budget(setup), watcher) as session,
                advice_to_resume(run, experiment),
            ):
                trials = TrialLog(session)
                _conclude(session, _search(session, trials), trials)
        return stored_result(journal, run, OptimizeResult)


def _search(session: Session, trials: TrialLog) -> SearchResult:
    setup, allowance = session.setup, Allowance(session)
    (baseline,) = allowance.score([(setup.baseline, search_cases(setup))], phase="baseline")
    check_baseline(session, baseline, "train cases")
    warn_of_truncation(baseline)
    warn_if_refusing_pays(session, baseline)
    return search_from(baseline, session, allowance, trials)


def _remarks(settings: Settings, found: SearchResult) -> Iterator[Notice]:
    """What a reader of the verdict should know about the search."""
    if found.out_of_budget and found.best is found.trials[0]:
        yield Notice("verdict.out_of_budget")
    for remark in found.remarks:
        log.warning(remark)
        yield remark
    baseline, *rivals = (trial.evaluation for trial in found.trials)
    yield from remarks_on(settings, baseline, rivals)


def _conclude(session: Session, found: SearchResult, trials: TrialLog) -> None:
    setup, baseline, best, gain = session.setup, found.trials[0].evaluation, found.best.evaluation, found.gain
    if setup.saved:
        # The search began from the experiment's own prompt, which is itself a challenger to the saved scores.
        baseline = setup.saved.evaluation.on(baseline.outcomes)
        gain = contest_with(baseline, session).gain(best, found.best.example_ids)
        best = best if gain > 0 or setup.no_worse else baseline
    on_train = OnTrain(baseline, best, gain, len(found.trials), list(_remarks(setup.settings, found)))
    result, findings = conclude(session, on_train, trials)
    lessons = {"pieces": found.pieces, "front": found.front, "learned": found.learned, "suspects": found.suspects}
    session.finish(result.model_copy(update=lessons), findings)
