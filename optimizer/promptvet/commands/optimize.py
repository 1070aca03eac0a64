"""`optimize`: searches on the train cases, then confirms on the held-out ones."""

import logging
from collections.abc import Iterator
from os import PathLike

from promptvet.analysis.diagnosis import diagnose
from promptvet.analysis.ignored_prompt import signs_of_ignoring
from promptvet.analysis.summary import case_results
from promptvet.errors import EvaluationError, InputError
from promptvet.evaluation.outcome import Evaluation
from promptvet.evaluation.vetoes import count_vetoes
from promptvet.experiment.schema import Experiment
from promptvet.journal.lookup import adopt_moved_runs, stored_result
from promptvet.journal.records import Endpoint, Run, VerdictRecord
from promptvet.journal.store import Journal, open_journal
from promptvet.models.routing import model_id
from promptvet.preflight.loading import load
from promptvet.preflight.outlook import check_can_optimize, outlook_for
from promptvet.preflight.refusal import warn_if_refusing_pays
from promptvet.results import OptimizeResult, Side, Summary
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.budget import Allowance, search_budget, search_cases
from promptvet.runtime.searching import TrialLog, search_from
from promptvet.runtime.session import Session, new_run, open_session, tracking_uri, warn_of_truncation
from promptvet.runtime.setup import Setup
from promptvet.runtime.watcher import Watcher
from promptvet.search.strategy import SearchResult
from promptvet.tracking.launcher import without_password
from promptvet.verdict.confirmation import Finalist, look_at
from promptvet.verdict.decision import breaches, without_finalist
from promptvet.verdict.pairs import check_baseline

log = logging.getLogger(__name__)


def optimize(
    experiment: str | PathLike[str], *, resume: bool = False, seed: int | None = None, watcher: Watcher | None = None
) -> OptimizeResult:
    """Returns whatever the verdict is. Raises EvaluationError when there can be none; `resume` then goes on."""
    setup = load(experiment, searching=True, overrides={"search": {"seed": seed}})
    check_can_optimize(setup)
    with open_journal() as journal:
        run = _run_to_resume(setup, journal) if resume else None
        run = run or new_run("optimize", setup, journal)
        if run.result:
            log.warning(
                "Run %s has finished. For a new one, which reuses its cached replies, leave out --resume.", run.id
            )
        else:
            for warning in outlook_for(setup).warnings:
                log.warning("%s", warning)
            # The search is a function of its replies, so a resume runs it again over the stored ones.
            journal.forget_trials(run.id)
            with open_session(setup, journal, run, search_budget(setup), watcher) as session:
                trials = TrialLog(session)
                try:
                    _conclude(session, _search(session, trials), trials)
                except EvaluationError as error:
                    advice = f"Every answered call is kept: go on with `promptvet optimize {experiment} --resume`."
                    raise EvaluationError(f"{error}\n{advice}") from None
        return stored_result(journal, run, OptimizeResult)


def _run_to_resume(setup: Setup, journal: Journal) -> Run | None:
    path, now = setup.source.path.resolve(), setup.fingerprint()
    adopt_moved_runs(journal, path, now)
    if not (earlier := journal.run_ids(["optimize"], str(path))):
        log.warning("There is no run to resume, so this is a new one.")
        return None
    run = journal.run(earlier[0])
    if changed := [part for part, before in run.fingerprint.items() if now.get(part) != before]:
        raise InputError(
            f"{setup.source.path}: {', '.join(changed)} changed since run {run.id}, and results must not be mixed. "
            "Undo that, or leave out --resume: a new run still uses the cached replies."
        )
    if not journal.mirrored(run.id):
        run.tracking_uri = without_password(tracking_uri(setup, journal))
    return run


def _search(session: Session, trials: TrialLog) -> SearchResult:
    setup, allowance = session.setup, Allowance(session)
    (baseline,) = allowance.score([(setup.baseline, search_cases(setup))], phase="baseline")
    check_baseline(session, baseline, "train cases")
    warn_of_truncation(baseline)
    warn_if_refusing_pays(session, baseline)
    return search_from(baseline, session, allowance, trials)


def _remarks(settings: Experiment, found: SearchResult) -> Iterator[Reason]:
    """What a reader of the verdict should know about the search."""
    if found.out_of_budget and found.best is found.trials[0]:
        yield reason("verdict.out_of_budget")
    if lost := sum(a.outage for t in found.trials[1:] for each in t.evaluation.errors for a in each.attempts):
        yield reason("verdict.lost_calls", calls=lost)
    for sign in [*found.remarks, *signs_of_ignoring(settings, [trial.evaluation for trial in found.trials])]:
        log.warning("%s", sign.say())
        yield sign


def _conclude(session: Session, found: SearchResult, trials: TrialLog) -> None:
    setup, settings = session.setup, session.setup.settings
    baseline, best = found.trials[0].evaluation, found.best.evaluation
    on_train = breaches(count_vetoes(setup.scoring.vetoes, best, baseline), held_out=False)
    sides = {"baseline": baseline} if best is baseline else {"baseline": baseline, "winner": best}
    train = {name: case_results(each, setup.cases.identity) for name, each in sides.items()}
    known, for_cost, look = setup.cases.identity.keys(setup.cases.train), settings.search.goal == "cost", None
    if best is not baseline:
        finalist = Finalist(
            candidate=best.candidate,
            baseline=setup.baseline,
            for_cost=for_cost,
            trials=len(found.trials),
            train=train,
            train_gain=found.gain,
            train_breaches=on_train,
            known=known,
        )
        unseen = setup.cases.confirmable
        look = look_at(session, finalist, unseen, left_out=len(setup.cases.holdout) - len(unseen))
    decision = look.decision if look else without_finalist(on_train, for_cost)
    decision = decision.because(*_remarks(settings, found))
    summaries = look.summaries if look else {}
    model = settings.endpoint(best.candidate.model) if best.candidate.model else None
    others = [each.cases for number, each in sorted(trials.results.items()) if number != found.best.number]
    result = OptimizeResult(
        run=session.run.id,
        verdict=decision.verdict,
        reasons=decision.reasons,
        baseline=_side(session, baseline, summaries.get("baseline")),
        winner=_side(session, best, summaries["winner"]) if look else None,
        gain=look.gain if look else None,
        trials=len(found.trials),
        spent=session.ledger.spent(),
        mlflow=session.journal.tracking(session.run),
        pieces=found.pieces,
        front=found.front,
        learned=found.learned,
        suspects=found.suspects,
        diagnosis=diagnose(best, train.get("winner", train["baseline"]), others, setup.scoring),
    )
    findings = VerdictRecord(
        decision=decision,
        goal=settings.search.goal,
        train_gain=found.gain,
        endpoint=Endpoint(name=model.name, id=model_id(model), base_url=model.base_url) if model else None,
        train=train,
        holdout=look.cases if look else {},
        dropped=trials.dropped,
        known=sorted(known),
        look=look.record if look else None,
    )
    session.finish(result, findings)


def _side(session: Session, train: Evaluation, holdout: Summary | None) -> Side:
    candidate = train.candidate
    return Side(
        prompts=candidate.prompts,
        model=candidate.model,
        params=candidate.params,
        train=session.summarize(train),
        holdout=holdout,
    )
