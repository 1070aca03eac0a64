"""One look at held-out cases, from the calls to the decision."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from promptvet.analysis.summary import case_results
from promptvet.cases.lock import open_lock
from promptvet.cases.split import input_hash
from promptvet.errors import EvaluationError, OutOfBudget
from promptvet.evaluation.outcome import Evaluation
from promptvet.evaluation.vetoes import count_vetoes
from promptvet.hashing import digest
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.quoting import quoted_in
from promptvet.results import CaseResult, Gain, Summary
from promptvet.results.decision import Breach, Decision
from promptvet.results.reasons import reason
from promptvet.runtime.session import Session
from promptvet.verdict.decision import Evidence, decide
from promptvet.verdict.looks import add_look, alpha_at
from promptvet.verdict.measurement import HeldOutTest
from promptvet_metrics import Case

MOST_BASELINE_ERRORS = 0.05


@dataclass(frozen=True)
class Finalist:
    """A finalist, with what the train cases said of it."""

    candidate: Candidate
    baseline: Candidate
    train_gain: float
    train_breaches: list[Breach]


@dataclass(frozen=True)
class Look:
    decision: Decision
    gain: Gain
    summaries: dict[str, Summary]
    cases: dict[str, list[CaseResult]]


def check_baseline(session: Session, evaluation: Evaluation, where: str) -> None:
    if len(errors := evaluation.errors) > MOST_BASELINE_ERRORS * len(evaluation.outcomes):
        session.journal.retry_failures(session.run.id)
        raise EvaluationError(
            f"No verdict: the baseline has errors on {len(errors)} of {len(evaluation.outcomes)} {where}. "
            f"Case {errors[0].case.id}: {errors[0].error}"
        )


def _check_still_up(session: Session, before: Evaluation, after: Evaluation) -> None:
    """The winner runs last, so its errors are its own only if the baseline, asked afresh, still gets an answer."""
    if failed := [each.case for each in after.errors if not before.outcomes[each.case.id].error]:
        # With the budget spent to the last call, the errors were paid replies, and no outage.
        with suppress(OutOfBudget):
            if error := session.evaluator.attempt(before.candidate, failed[-1], time.time_ns()).error:
                session.journal.retry_failures(session.run.id)
                raise EvaluationError(f"No verdict: an outage began during the confirmation ({error}).")


def look_at(session: Session, finalist: Finalist, cases: Sequence[Case], left_out: int) -> Look:
    """Runs both sides on cases that the search never saw, and records the look in the lock file."""
    setup, settings = session.setup, session.setup.settings
    quoted = quoted_in(finalist.candidate.text, cases, finalist.baseline.text)
    cases = [case for case in cases if case.id not in quoted]
    if not any(map(setup.scoring.objective.counts, cases)):
        raise EvaluationError("No verdict: the search or the winner's prompt has seen every case. Give it fresh ones.")
    before, after = session.evaluate(
        "confirm",
        [(finalist.baseline, cases), (finalist.candidate, cases)],
        lambda each: each.outage or bool(settings.agent.is_own and each.error),
    )
    attempts = [each for side in (before, after) for one in side.errors for each in one.attempts]
    if lost := [each.error for each in attempts if each.outage]:
        raise EvaluationError(f"No verdict: an outage left {len(lost)} held-out calls unanswered ({lost[0]}).")
    check_baseline(session, before, "held-out cases")
    _check_still_up(session, before, after)

    results = {
        "baseline": case_results(before, setup.cases.identity),
        "winner": case_results(after, setup.cases.identity),
    }
    seen = [[[each.id, each.output, each.score] for each in side] for side in results.values()]
    measured_with = session.run.scored_by
    with open_lock(setup.lock_path) as lock:
        evidence = digest([finalist.baseline.id, finalist.candidate.id, measured_with, seen])
        number = add_look(lock, session.run.id, [input_hash(case) for case in cases], evidence)
    alpha, for_cost = alpha_at(number, settings.confirm.alpha), settings.search.goal == "cost"
    comparison = HeldOutTest(
        setup.scoring.objective,
        setup.cases.identity.group,
        settings.cases.slices,
        alpha,
        settings.confirm.margin * for_cost,
    )
    measurement, priced = comparison.measure(before, after), None not in (before.usd, after.usd)
    decision = decide(
        Evidence(
            measurement=measurement,
            train_gain=finalist.train_gain,
            train_breaches=finalist.train_breaches,
            vetoes=count_vetoes(setup.scoring.vetoes, after, before),
            cheaper=after.cost(priced) < before.cost(priced) if for_cost else None,
            seen=len(cases),
        ),
        settings.confirm,
    )
    if number > 1:
        decision = decision.because(reason("verdict.later_look", number=number, alpha=alpha))
    if left_out or quoted:
        decision = decision.because(reason("verdict.left_out", cases=left_out + len(quoted)))
    if after.errors:
        decision = decision.because(reason("verdict.winner_errors", cases=len(after.errors)))
    summaries = {"baseline": session.summarize(before), "winner": session.summarize(after)}
    return Look(decision, measurement.gain, summaries, results)
