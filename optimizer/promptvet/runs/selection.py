"""The steps from results on train to a `Selection`, which the selectors of `optimize` and `vet` share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from promptvet.config.prompts import Candidate, quoted_in
from promptvet.evaluation.comparison import Paired, compare, count_vetoes
from promptvet.evaluation.diagnosis import diagnose
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.results import Side
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.pipeline import Nomination, Selection
from promptvet.runs.session import Session
from promptvet.stats import ComingLook
from promptvet.verdict.decision import Breach, Decision, breaches
from promptvet.verdict.evidence import Finalist
from promptvet.verdict.holdout import UnseenCases
from promptvet.verdict.looks import Sides


def fair_comparison(
    experiment: Experiment, baseline: Evaluation, challenger: Evaluation, examples: Collection[str] = ()
) -> Paired:
    """Compares on train, without the cases that the challenger's prompt quotes or holds as `examples`."""
    shown = {*examples, *quoted_in(challenger.candidate.text, challenger.cases, baseline.candidate.text)}
    return compare(baseline, challenger, experiment.scoring.objective).where(lambda pair: pair.id not in shown)


def coming_look(session: Session) -> ComingLook:
    """Returns the sample size, alpha and margin of the coming held-out test, which a selector may use.

    The sample size is estimated from the share of train cases that are independent and count towards the objective, so
    that the content of the held-out cases never influences a choice.
    """
    experiment = session.experiment
    cases, confirm = experiment.cases, experiment.settings.confirm
    groups = {cases.identity.group(case) for case in cases.train if experiment.scoring.objective.counts(case)}
    independent = round(len(cases.holdout) * len(groups) / max(1, len(cases.train)))
    return ComingLook(independent, session.run.alpha or confirm.alpha, confirm.margin)


def nominate(plan: Plan, baseline: Evaluation, best: Evaluation, gain: float, trials: int) -> Nomination:
    """Returns the best candidate as the finalist, to be tested on the experiment's own held-out cases."""
    experiment, cases = plan.experiment, plan.experiment.cases
    finalist = Finalist(
        train=Sides(baseline.sorted(), best.sorted()),
        train_gain=gain,
        train_breaches=breaches_on_train(experiment, baseline, best),
        trials=trials,
    )
    unseen = UnseenCases(plan.testable, repeats=len(cases.holdout) - len(cases.confirmable))
    return Nomination(finalist, _side(experiment, baseline, best, best.candidate), unseen)


def selection_on_train(
    session: Session,
    outcome: Nomination | Decision,
    baseline: Evaluation,
    best: Evaluation,
    gain: float,
    trials: int,
    remarks: Sequence[Notice],
    details: Mapping[str, Any],
) -> Selection:
    """Returns the selection of a run that scored candidates on train, with a diagnosis of the `best` one's failures."""
    experiment = session.experiment
    others = [trial.cases for _, trial in sorted(session.trials.items()) if trial.candidate != best.candidate.id]
    # Saved scores come with no prompt, so the winner is shown against the one that it would replace.
    shown_as = replace(experiment.baseline, model=baseline.candidate.model)
    return Selection(
        outcome=outcome,
        baseline=baseline,
        best=best,
        baseline_side=_side(experiment, baseline, baseline, shown_as),
        train_gain=gain,
        train_keys=sorted(experiment.cases.identity.keys(experiment.cases.train)),
        trials=trials,
        dropped=session.dropped,
        remarks=remarks,
        details={**details, "diagnosis": diagnose(best, others, experiment.scoring)},
    )


def _side(experiment: Experiment, baseline: Evaluation, train: Evaluation, candidate: Candidate) -> Side:
    summary = experiment.summarize(train, baseline)
    return Side(prompts=candidate.prompts, model=candidate.model, params=candidate.params, train=summary, holdout=None)


def breaches_on_train(experiment: Experiment, baseline: Evaluation, best: Evaluation) -> list[Breach]:
    return breaches(count_vetoes(experiment.scoring.vetoes, best, baseline), held_out=False)


def lost_calls(rivals: Sequence[Evaluation]) -> list[Notice]:
    """Returns a notice of how many of the rivals' attempts were lost to an outage, if any were."""
    lost = sum(len(rival.lost_attempts) for rival in rivals)
    return [Notice("verdict.lost_calls", calls=lost)] if lost else []


def warn_of(session: Session, notices: Iterable[Notice]) -> list[Notice]:
    """Warns of each notice, and returns them."""
    listed = list(notices)
    for notice in listed:
        session.warn(notice)
    return listed
