"""`vet`: a verdict on the user's own edit or choice of model, with no search."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from promptvet.config.prompts import Candidate
from promptvet.errors import InputError
from promptvet.evaluation.comparison import count_vetoes, fixed_and_broken
from promptvet.evaluation.records import Evaluation
from promptvet.notices import Notice
from promptvet.results import Challenger, VetResult
from promptvet.runs.journal.lookup import stored_result
from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.challengers import check_budget_for_vet, with_challengers, with_revision
from promptvet.runs.preflight.loading import load
from promptvet.runs.preflight.outlook import (
    NextLook,
    check_can_change,
    check_can_confirm,
    next_look,
    what_it_can_confirm,
)
from promptvet.runs.preflight.refusal import warn_if_refusing_pays
from promptvet.runs.preflight.saved_scores import with_saved_scores
from promptvet.runs.preflight.warnings import case_warnings, judge_warnings
from promptvet.runs.searching import TrialLog, contest_with
from promptvet.runs.session import Session, Watcher, advice_to_resume, open_session, run_for, warn_of_truncation
from promptvet.runs.setup import Experiment
from promptvet.runs.warning_log import keeping_warnings
from promptvet.search.ranking import Contest
from promptvet.verdict.conclusion import OnTrain, conclude, remarks_on
from promptvet.verdict.decision import breaches, on_train_alone, without_challenger
from promptvet.verdict.measurement import HeldOutTest
from promptvet.verdict.pairs import check_baseline

log = logging.getLogger(__name__)

File = str | PathLike[str]


@keeping_warnings()
def vet(
    experiment: File,
    *,
    prompts: File | Sequence[File] = (),
    models: str | Sequence[str] = (),
    against: str | None = None,
    no_worse: bool = False,
    baseline: File | None = None,
    train_only: bool = False,
    resume: bool = False,
    watcher: Watcher | None = None,
) -> VetResult:
    """Scores every prompt on every model on the train cases, and tests the best on the held-out ones.

    A prompt is a file, or "PART=FILE". The baseline is the experiment's own, or as of the git revision `against`, or
    the saved scores in `baseline`. Raises EvaluationError when there can be no verdict; `resume` then goes on.
    """
    files, aliases = _listed(prompts), _listed(models)
    setup = _load(experiment, files, aliases, against, baseline, no_worse)
    if not train_only:
        check_can_confirm(setup)
    check_budget_for_vet(setup, with_look=not train_only)
    valued = {"--prompt": files, "--model": aliases, "--against": _listed(against), "--baseline": _listed(baseline)}
    options = [word for flag, values in valued.items() for each in values for word in (flag, each)]
    options += ["--no-worse"] * no_worse + ["--train-only"] * train_only
    setup, look = replace(setup, train_only=train_only), next_look(setup)
    with open_journal() as journal:
        run = run_for("vet", setup, journal, resume=resume, options=options, alpha=look.alpha)
        if not run.result:
            _say_what_to_expect(setup, look)
            with (
                open_session(setup, journal, run, setup.settings.budget, watcher) as session,
                advice_to_resume(run, experiment),
            ):
                _vet(session)
        return stored_result(journal, run, VetResult)


def _listed(values: File | Sequence[File] | None) -> list[str]:
    return [str(values)] if isinstance(values, (str, PathLike)) else [str(each) for each in values or ()]


def _load(
    experiment: File, files: list[str], aliases: list[str], against: str | None, saved: File | None, no_worse: bool
) -> Experiment:
    if against is not None and saved is not None:
        raise InputError("--against and --baseline each name the baseline. Give one of the two.")
    if not files and not aliases and against is None and saved is None:
        raise InputError("vet: there is nothing to compare. Give `--prompt`, `--model`, `--against` or `--baseline`.")
    setup = replace(load(experiment, searching=False), no_worse=no_worse)
    check_can_change(setup)
    own = setup.baseline
    if against is not None:
        setup = with_revision(setup, against)
    if saved is not None:
        setup = with_saved_scores(setup, Path(saved))
    return with_challengers(setup, own, files, aliases)


def _say_what_to_expect(setup: Experiment, look: NextLook) -> None:
    of_the_template = [] if setup.against else template_warnings(setup)
    for warning in (*of_the_template, *case_warnings(setup.cases, look.alpha), *judge_warnings(setup)):
        log.warning(warning)
    notes, is_weak = what_it_can_confirm(setup, look)
    log.log(logging.WARNING if is_weak else logging.INFO, "%s", " ".join(list(notes)))


def _vet(session: Session) -> None:
    setup, trials = session.setup, TrialLog(session)
    baseline = _score_baseline(session)
    warn_if_refusing_pays(session, baseline)
    trials.on_scored(baseline, "baseline", Notice("trial.change_baseline"), kept=True)
    work = [(each, setup.cases.train) for each in setup.challengers.values() if each != baseline.candidate]
    scored = {each.candidate.id: each for each in [baseline, *session.evaluate("vet", work, lambda one: one.outage)]}
    challengers = {name: scored[each.id] for name, each in setup.challengers.items()}
    # A challenger that is the baseline under another name could only win by luck.
    rivals = [each for each in challengers.values() if not _is_baseline(setup, each.candidate)]
    contest = contest_with(baseline, session)
    best = contest.choose(rivals) if rivals else baseline
    for name, each in challengers.items():
        if each is not baseline:
            warn_of_truncation(each)
            trials.on_scored(each, "given", name, kept=each is best)
    broken = breaches(count_vetoes(setup.scoring.vetoes, best, baseline), held_out=False)
    remarks = list(remarks_on(setup.settings, None if setup.saved else baseline, rivals))
    found = OnTrain(baseline, best, contest.gain(best), len(scored), remarks)
    instead = without_challenger() if not rivals else on_train_alone(broken, found.gain) if setup.train_only else None
    result, findings = conclude(session, found, trials, instead)
    rows = [_row(session, contest, name, each, bool(rivals) and each is best) for name, each in challengers.items()]
    session.finish(VetResult(**dict(result), challengers=rows), findings)


def _score_baseline(session: Session) -> Evaluation:
    setup = session.setup
    if setup.saved:
        return setup.saved.evaluation.on(case.id for case in setup.cases.train)
    (baseline,) = session.evaluate("baseline", [(setup.baseline, setup.cases.train)], lambda one: one.outage)
    check_baseline(session, baseline, "train cases")
    return baseline


def _is_baseline(setup: Experiment, candidate: Candidate) -> bool:
    def sent(each: Candidate) -> object:
        model = setup.settings.endpoint(each.model) if each.model else None
        return each.prompts, each.params, model and (model.name, model.base_url, model.command)

    return not setup.saved and sent(candidate) == sent(setup.baseline)


def _row(session: Session, contest: Contest, name: str, scored: Evaluation, chosen: bool) -> Challenger:
    setup, objective, fair = session.setup, contest.objective, contest.fair_part(scored)
    test = HeldOutTest(objective, setup.cases.identity.group, [], setup.settings.confirm.alpha, tolerated_loss=0)
    counts = any(objective.counts(each.case) for each in fair.outcomes.values())
    fixed, broke = fixed_and_broken(contest.baseline, scored, objective)
    return Challenger(
        name=name,
        model=scored.candidate.model,
        train=session.summarize(scored),
        gain=test.measure(contest.baseline, fair).gain if counts else None,
        usd_per_1000=None if scored.usd is None else round(1000 * scored.cost(priced=True), 10),
        tokens_per_1000=round(1000 * scored.cost(priced=False)),
        latency_ms=scored.latency_ms,
        fixed=fixed,
        broke=broke,
        chosen=chosen,
    )
