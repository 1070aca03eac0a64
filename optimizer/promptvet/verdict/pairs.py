"""Asks the baseline and the finalist about each held-out case, side by side.

A hosted model changes under its name, so a reply that was cached at another time is no control.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from promptvet.config.prompts import Candidate
from promptvet.errors import EvaluationError, OutOfBudget
from promptvet.evaluation.records import Attempt, Evaluation, Outcome
from promptvet.hashing import digest
from promptvet.models.retrying import DEAD_AFTER
from promptvet.results import EvalResult
from promptvet.runs.session import Session
from promptvet.verdict.past import past_looks
from promptvet_metrics import Case

MOST_BASELINE_ERRORS = 0.05
FAR_APART_HOURS = 12


def ask_pairs(
    session: Session, baseline: Candidate, finalist: Candidate, cases: Sequence[Case]
) -> tuple[Evaluation, Evaluation]:
    """Only this pair's own replies are reused, and a baseline of saved scores is not asked.

    Raises EvaluationError if errors leave no fair comparison.
    """

    def may_be_bad_luck(attempt: Attempt) -> bool:
        return attempt.outage or bool(session.setup.settings.agent.is_own and attempt.error)

    saved = session.setup.saved
    runs = [session.run.id, *_first_to_ask(session, baseline, finalist)]
    with session.replies.scope(f"pair {digest([baseline.id, finalist.id])}", runs):
        work = [(side, [case]) for case in cases for side in ([finalist] if saved else [baseline, finalist])]
        singles = session.evaluate("confirm", work, may_be_bad_luck)
    before, after = (
        Evaluation(
            side, {name: one for each in singles if each.candidate is side for name, one in each.outcomes.items()}
        )
        for side in (baseline, finalist)
    )
    if saved:
        before = saved.evaluation.on(after.outcomes)
    _check_no_outage(session, before, after)
    check_baseline(session, before, "held-out cases")
    return before, after


def check_baseline(session: Session, evaluation: Evaluation, where: str) -> None:
    """One case that always fails must not stop every run, however few the cases are."""
    errors, cases = evaluation.errors, len(evaluation.outcomes)
    if len(errors) > max(1, MOST_BASELINE_ERRORS * cases) or not evaluation.answered:
        session.journal.retry_failures(session.run.id)
        raise EvaluationError(
            f"No verdict: the baseline has errors on {len(errors)} of {cases} {where}. "
            f"Case {errors[0].case.id}: {errors[0].error}"
        )


def hours_apart(before: Evaluation, after: Evaluation) -> list[float]:
    """For each pair whose sides were answered far apart, as a late resume can leave them."""
    gaps = []
    for name, old in before.outcomes.items():
        times = [each.answered_at for each in old.transcripts + after.outcomes[name].transcripts if each.answered_at]
        gaps.append((max(times) - min(times)) / 3600 if times else 0)
    return [each for each in gaps if each > FAR_APART_HOURS]


def _first_to_ask(session: Session, baseline: Candidate, finalist: Candidate) -> list[str]:
    """A look with no `LookRecord` shared the cache. It asked both sides itself only if no run had used those cases."""
    journal = session.journal
    runs = (journal.run(each, most_cases=0) for each in reversed(journal.run_ids()))
    first = (each for each in runs if not (isinstance(each.result, EvalResult) and each.result.split == "train"))
    return [
        look.run.id
        for look in past_looks(islice(first, 1))
        if not look.record.look and (look.baseline, look.finalist) == (baseline, finalist)
    ]


def _check_no_outage(session: Session, before: Evaluation, after: Evaluation) -> None:
    """A few errors belong to their cases, if other requests, sent afresh, still get answers."""
    lost = [each.error for side in (before, after) for one in side.errors for each in one.attempts if each.outage]
    # So many were not asked a second time.
    if len(lost) >= DEAD_AFTER / 2:
        raise EvaluationError(f"No verdict: an outage left {len(lost)} held-out calls unanswered ({lost[0]}).")
    # If the budget is spent to the last call, the errors were paid replies.
    with suppress(OutOfBudget):
        for candidate, case in _probes(before, after, is_saved=bool(session.setup.saved)):
            if error := session.evaluator.attempt(candidate, case, time.time_ns()).error:
                session.journal.retry_failures(session.run.id)
                raise EvaluationError(f"No verdict: an outage began during the confirmation ({error}).")


def _probes(before: Evaluation, after: Evaluation, is_saved: bool) -> Iterator[tuple[Candidate, Case]]:
    """Requests that had an answer, and would fail now if the errors came from an outage."""
    if is_saved:
        yield from [(after.candidate, (after.answered or after.errors)[-1].case)] if after.errors else []
        return
    if finalists_own := [each.case for each in after.errors if not before.outcomes[each.case.id].error]:
        yield before.candidate, finalists_own[-1]
    for side in (before, after):
        if any(map(_went_unanswered, side.errors)):
            yield side.candidate, (side.answered or side.errors)[-1].case


def _went_unanswered(outcome: Outcome) -> bool:
    return any(each.outage for each in outcome.attempts)
