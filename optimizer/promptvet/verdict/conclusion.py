"""Ends a search or a `vet`: one look at its finalist, and the result and the record of it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from promptvet.config.settings import Settings
from promptvet.evaluation.comparison import count_vetoes
from promptvet.evaluation.diagnosis import diagnose
from promptvet.evaluation.records import Evaluation
from promptvet.evaluation.summary import case_results
from promptvet.models.routing import model_id
from promptvet.notices import Notice
from promptvet.results import OptimizeResult, Side, Summary
from promptvet.runs.journal.records import Endpoint, VerdictRecord
from promptvet.runs.searching import TrialLog
from promptvet.runs.session import Session
from promptvet.verdict.confirmation import Finalist, look_at
from promptvet.verdict.decision import breaches, without_finalist
from promptvet.verdict.ignored_prompt import signs_of_ignoring
from promptvet.verdict.records import Decision

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnTrain:
    """`best` is the `baseline` itself if there is no finalist. `gain` leaves out the cases that its prompt shows."""

    baseline: Evaluation
    best: Evaluation
    gain: float
    trials: int
    remarks: Sequence[Notice]


def remarks_on(settings: Settings, baseline: Evaluation | None, rivals: Sequence[Evaluation]) -> Iterator[Notice]:
    """What a reader of the verdict should know about the rivals' answers. Saved scores give no `baseline`."""
    if lost := sum(one.outage for each in rivals for outcome in each.errors for one in outcome.attempts):
        yield Notice("verdict.lost_calls", calls=lost)
    for sign in signs_of_ignoring(settings, [baseline, *rivals]) if baseline else ():
        log.warning(sign)
        yield sign


def conclude(
    session: Session, found: OnTrain, trials: TrialLog, instead_of_a_look: Decision | None = None
) -> tuple[OptimizeResult, VerdictRecord]:
    setup, settings, baseline = session.setup, session.setup.settings, found.baseline
    best = baseline if instead_of_a_look else found.best
    on_train = breaches(count_vetoes(setup.scoring.vetoes, best, baseline), held_out=False)
    sides = {"baseline": baseline} if best is baseline else {"baseline": baseline, "winner": best}
    train = {name: case_results(each, setup.cases.identity) for name, each in sides.items()}
    known, look = setup.cases.identity.keys(setup.cases.train), None
    if best is not baseline:
        finalist = Finalist(
            candidate=best.candidate,
            baseline=baseline.candidate,
            claim=setup.claim,
            trials=found.trials,
            train=train,
            train_gain=found.gain,
            train_breaches=on_train,
            known=known,
        )
        left_out = len(setup.cases.holdout) - len(setup.cases.confirmable)
        look = look_at(session, finalist, setup.testable, left_out)
    decision = look.decision if look else instead_of_a_look or without_finalist(on_train, setup.claim == "cheaper")
    decision = decision.because(*_on_saved_scores(session), *found.remarks)
    summaries = look.summaries if look else {}
    model = settings.endpoint(best.candidate.model) if look and best.candidate.model else None
    others = [each.cases for _, each in sorted(trials.results.items()) if each.candidate != found.best.candidate.id]
    own_results = case_results(found.best, setup.cases.identity)
    # Saved scores come with no prompt, so the winner is shown against the one that it would replace.
    replaced = {"prompts": setup.baseline.prompts, "params": setup.baseline.params}
    result = OptimizeResult(
        run=session.run.id,
        verdict=decision.verdict,
        claim=setup.claim,
        reasons=decision.reasons,
        baseline=_side(session, baseline, summaries.get("baseline")).model_copy(update=replaced),
        winner=_side(session, best, summaries["winner"]) if look else None,
        gain=look.gain if look else None,
        saving=look.saving if look else None,
        saved_scores=setup.saved.origin if setup.saved else None,
        generated_cases=len(look.record.generated) if look else 0,
        trials=found.trials,
        spent=session.ledger.spent(),
        mlflow=session.journal.tracking(session.run),
        diagnosis=diagnose(found.best, own_results, others, setup.scoring),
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
    return result, findings


def _on_saved_scores(session: Session) -> list[Notice]:
    setup = session.setup
    if not setup.saved:
        return []
    origin, lacking = setup.saved.origin, sum(each.id not in setup.saved.covered for each in setup.cases.all)
    return [
        Notice("verdict.saved_scores", file=origin.file, date=origin.saved_on, days=origin.days_old),
        *([Notice("verdict.not_saved", cases=lacking)] if lacking else []),
    ]


def _side(session: Session, train: Evaluation, holdout: Summary | None) -> Side:
    candidate = train.candidate
    return Side(
        prompts=candidate.prompts,
        model=candidate.model,
        params=candidate.params,
        train=session.summarize(train),
        holdout=holdout,
    )
