"""One look at held-out cases, from the calls to the decision."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from promptvet.cases.lock import open_lock, other_locks
from promptvet.config.prompts import Candidate, literal_text
from promptvet.errors import EvaluationError, some
from promptvet.evaluation.comparison import count_vetoes, fixed_and_broken
from promptvet.evaluation.records import Evaluation, pair_up
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.results import CaseResult, Claim, Gain, Saving, Summary
from promptvet.runs.journal.records import LookRecord
from promptvet.runs.session import Session
from promptvet.stats import luck_of_the_best, standard_error
from promptvet.verdict.decision import Evidence, decide
from promptvet.verdict.evidence import (
    SIDES,
    Pair,
    as_outcomes,
    departed_differences,
    new_pairs,
    observation_of,
    with_earlier,
)
from promptvet.verdict.looks import Looks, alpha_at
from promptvet.verdict.measurement import HeldOutTest
from promptvet.verdict.objections import standing_objections, veto_hashes
from promptvet.verdict.one_answer import warn_of_one_answer
from promptvet.verdict.pairs import ask_pairs, hours_apart
from promptvet.verdict.past import Sides, evidence_hash, finalist_key, past_looks
from promptvet.verdict.quoted import given_away
from promptvet.verdict.records import Breach, Decision
from promptvet.verdict.saving import in_words, proven_saving
from promptvet_metrics import Case

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finalist:
    """A finalist, with what its search said of it. It was the best of so many `trials`, and `known` keys its train."""

    candidate: Candidate
    baseline: Candidate
    claim: Claim
    trials: int
    train: Sides
    train_gain: float
    train_breaches: list[Breach]
    known: Collection[str]


@dataclass(frozen=True)
class Look:
    decision: Decision
    gain: Gain
    summaries: dict[str, Summary]
    cases: dict[str, list[CaseResult]]
    record: LookRecord
    saving: Saving | None


def look_at(session: Session, finalist: Finalist, unseen: Sequence[Case], left_out: int, drafts: int = 0) -> Look:
    """Runs both sides on the `unseen` cases, counts the look, and judges all that this finalist has met."""
    setup, run, identity = session.setup, session.run, session.setup.cases.identity
    new, old = (
        literal_text(each.prompts.values(), setup.settings.syntax) for each in (finalist.candidate, finalist.baseline)
    )
    quoted = given_away(new, old, unseen, identity)
    cases = [case for case in unseen if case.id not in quoted]
    if not any(map(setup.scoring.objective.counts, cases)):
        raise EvaluationError("No verdict: the search or the winner's prompt has seen every case. Give it fresh ones.")
    asked = ask_pairs(session, finalist.baseline, finalist.candidate, cases)

    model = setup.settings.endpoint(finalist.candidate.model).name if finalist.candidate.model else None
    key = finalist_key(finalist.candidate.prompts, model, finalist.candidate.params, run)
    with open_lock(setup.lock_path) as lock:
        past = past_looks(session.journal.searches())
        own = [each for each in past if each.finalist_key == key]
        alike = [each for each in own if each.baseline == finalist.baseline and each.run.scored_by == run.scored_by]
        alike = [each for each in alike if each.run.hash_of("template") == run.hash_of("template")]
        train = [identity.as_text(case) for case in setup.cases.train]
        pairs = with_earlier(new_pairs(*asked, identity), alike, train, finalist.known)
        results = {side: [each for pair in pairs for each in pair.results[side]] for side in SIDES}
        evidence = evidence_hash(finalist.baseline, finalist.candidate, run, results)
        number = Looks(identity, lock, other_locks(setup.lock_path), past).add(run.id, cases, key, evidence)

    before, after = (
        Evaluation(now.candidate, as_outcomes(results[side], setup.scoring) | now.outcomes)
        for side, now in zip(SIDES, asked, strict=True)
    )
    warn_of_one_answer(after)
    alpha = alpha_at(number, setup.settings.confirm.alpha)
    saving = None if finalist.claim == "better" else proven_saving(pairs, alpha)
    found = replace(
        _weigh(session, finalist, pairs, before, after, alpha),
        cheaper=bool(saving) if finalist.claim == "cheaper" else None,
        objections=standing_objections(own, run, finalist.baseline.id, setup.scoring),
        departed=departed_differences(pairs, [each for each in past if each.finalist != finalist.baseline]),
    )
    generated = [each.id for each in pairs if each.is_generated]
    decision = decide(found, setup.settings.confirm).because(
        *([in_words(saving)] if saving else []),
        *(_on_train(finalist, setup.scoring) if finalist.claim == "no_worse" else []),
        *_on_the_cases(found, number, earlier=len(pairs) - len(cases), left_out=left_out + len(quoted)),
        *([Notice("verdict.drafts_left_out", cases=drafts)] if drafts else []),
        *([Notice("verdict.generated", generated=len(generated), cases=len(pairs))] if generated else []),
        *_on_the_replies(before, after),
    )
    record = LookRecord(
        number=number,
        asked=[case.id for case in cases],
        texts={each.id: each.text.text for each in pairs if each.text.input != each.results["winner"][0].input},
        costs={side: {each.id: each.costs[side] for each in pairs if side in each.costs} for side in SIDES},
        vetoes=veto_hashes(setup.scoring),
        generated=generated,
    )
    summaries = {"baseline": session.summarize(before), "winner": session.summarize(after)}
    return Look(decision, found.measurement.gain, summaries, results, record, saving)


def _weigh(
    session: Session, finalist: Finalist, pairs: Sequence[Pair], before: Evaluation, after: Evaluation, alpha: float
) -> Evidence:
    scoring, settings, observations = session.setup.scoring, session.setup.settings, observation_of(pairs)
    tolerated_loss = 0 if finalist.claim == "better" else settings.confirm.margin
    test = HeldOutTest(
        scoring.objective, lambda case: observations[case.id], settings.cases.slices, alpha, tolerated_loss
    )
    return Evidence(
        measurement=test.measure(before, after),
        train_gain=finalist.train_gain,
        train_breaches=finalist.train_breaches,
        vetoes=count_vetoes(scoring.vetoes, after, before),
        cheaper=None,
        seen=len(pairs),
        train_luck=luck_of_the_best(_train_error(finalist, scoring), finalist.trials - 1, settings.confirm.alpha),
        observation_of=observations,
        no_worse=finalist.claim == "no_worse",
        is_saved=bool(session.setup.saved),
    )


def _train_sides(finalist: Finalist, scoring: Scoring) -> tuple[Evaluation, Evaluation]:
    before, after = (Evaluation(finalist.candidate, as_outcomes(finalist.train[side], scoring)) for side in SIDES)
    return before, after


def _on_train(finalist: Finalist, scoring: Scoring) -> Iterator[Notice]:
    """Where a change is only no worse, the cases that it fixes are the reason to ship it."""
    fixed, broken = fixed_and_broken(*_train_sides(finalist, scoring), scoring.objective)
    if fixed:
        yield Notice("verdict.fixes", count=len(fixed), cases=some(fixed))
    if broken:
        yield Notice("verdict.breaks", count=len(broken), cases=some(broken))


def _train_error(finalist: Finalist, scoring: Scoring) -> float:
    before, after = _train_sides(finalist, scoring)
    objective = scoring.objective
    pairs = [(old, new) for old, new in pair_up(before, after) if objective.counts(old.case)]
    return standard_error([objective.point(new) - objective.point(old) for old, new in pairs])


def _on_the_cases(evidence: Evidence, look: int, earlier: int, left_out: int) -> Iterator[Notice]:
    if look > 1:
        yield Notice("verdict.later_look", number=look, alpha=evidence.measurement.gain.alpha)
    if earlier:
        yield Notice("verdict.earlier_cases", cases=earlier)
    if (independent := len(set(evidence.observation_of.values()))) < evidence.seen:
        yield Notice("verdict.grouped", cases=evidence.seen, observations=independent)
    if left_out:
        yield Notice("verdict.left_out", cases=left_out)


def _on_the_replies(before: Evaluation, after: Evaluation) -> Iterator[Notice]:
    if before.errors:
        yield Notice("verdict.baseline_errors", cases=len(before.errors))
    if after.errors:
        yield Notice("verdict.winner_errors", cases=len(after.errors))
    if gaps := hours_apart(before, after):
        far_apart = Notice("verdict.far_apart", cases=len(gaps), hours=max(gaps))
        log.warning(far_apart)
        yield far_apart
