"""All the unseen cases that a finalist has met, in this look and in earlier ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from promptvet.cases.fields import is_generated
from promptvet.cases.identity import CaseIdentity, copies_among, input_hash, observations, wording_hash
from promptvet.evaluation.objectives import FALSE_POSITIVES
from promptvet.evaluation.records import Attempt, Evaluation, Outcome
from promptvet.evaluation.scoring import Scoring
from promptvet.evaluation.summary import case_results
from promptvet.results import CaseResult, attempts_by_id
from promptvet.stats import by_group
from promptvet.verdict.past import PastLook
from promptvet_metrics import Case, Grade, Mark, Transcript

SIDES = ("baseline", "winner")
Cost = tuple[float, float | None]
"""The tokens and the USD of one reply."""


@dataclass(frozen=True)
class Pair:
    """One case with both sides' results. `text` is the case as near copies are told."""

    text: Case
    results: dict[str, list[CaseResult]]
    costs: dict[str, Cost]
    is_generated: bool = False

    @property
    def id(self) -> str:
        return self.text.id

    @property
    def group(self) -> str:
        return self.results["winner"][0].group

    @property
    def question(self) -> tuple[str, str]:
        return input_hash(Case(self.id, self.results["winner"][0].input)), self.group

    @property
    def difference(self) -> float:
        """In score. An error never counts for the finalist."""
        before, after = ([each.score for each in self.results[side]] for side in SIDES)
        return 0 if None in before else fmean(each or 0 for each in after) - fmean(each or 0 for each in before)

    def renamed(self, name: str) -> "Pair":
        results = {side: [r.model_copy(update={"id": name}) for r in each] for side, each in self.results.items()}
        return replace(self, text=replace(self.text, id=name), results=results)


def new_pairs(before: Evaluation, after: Evaluation, identity: CaseIdentity) -> list[Pair]:
    sides = dict(zip(SIDES, (before, after), strict=True))
    results = {side: attempts_by_id(case_results(each, identity)) for side, each in sides.items()}
    return [
        Pair(
            identity.as_text(outcome.case),
            {side: results[side][name] for side in SIDES},
            {side: cost for side in SIDES if (cost := _cost(sides[side].outcomes[name]))},
            is_generated(outcome.case),
        )
        for name, outcome in after.outcomes.items()
    ]


def with_earlier(
    pairs: Sequence[Pair], looks: Sequence[PastLook], train: Sequence[Case], known: Collection[str]
) -> list[Pair]:
    """Adds the other cases of `looks`, unless the search has seen them since: `train` as texts, `known` as keys.

    A case that was met several times counts with its latest replies.
    """
    merged = {each.id: each for each in pairs}
    for look in reversed(looks):
        met = {each.question for each in merged.values()}
        others = [each for each in _stored_pairs(look) if each.question not in met and each.group not in known]
        for pair, copies in zip(others, copies_among([each.text for each in others], train), strict=True):
            name = f"{pair.id} ({look.run.id})" if pair.id in merged else pair.id
            if not copies:
                merged[name] = pair.renamed(name)
    return [merged[name] for name in sorted(merged)]


def departed_differences(pairs: Sequence[Pair], looks: Sequence[PastLook]) -> list[float]:
    """For cases that were judged beside these in one of `looks`, and are now in train or deleted. None is a gain.

    If the cases that a winner lost are taken away, those that remain flatter it, and any candidate like it.
    """
    departed: dict[str, tuple[str, float]] = {}
    for look in looks:
        earlier = _stored_pairs(look)
        remaining = copies_among([each.text for each in earlier], [each.text for each in pairs])
        if any(remaining):
            gone = [each for each, copies in zip(earlier, remaining, strict=True) if not copies]
            departed |= {wording_hash(each.text.text): (each.group, min(each.difference, 0)) for each in gone}
    return by_group(departed.values())


def observation_of(pairs: Sequence[Pair]) -> dict[str, str]:
    return observations([each.text for each in pairs], {each.id: each.group for each in pairs})


def _as_outcome(results: Sequence[CaseResult], scoring: Scoring) -> Outcome:
    """One case's stored attempts, with all that a verdict or a summary reads."""
    first, attempts = results[0], [as_attempt(each) for each in results]
    case = Case(first.id, first.input, first.expected, first.slices)
    # An error leaves no marks, so it is taken to concern every veto.
    vetoes = {
        name: any(name in each.vetoes for each in results)
        for name in scoring.vetoes
        if any(name in each.metrics or (each.error and name != FALSE_POSITIVES) for each in results)
    }
    return Outcome(case, tuple(attempts), vetoes | scoring.objective.vetoes(case, attempts))


def as_attempt(result: CaseResult) -> Attempt:
    transcript = None if result.output is None else Transcript(result.output, result.messages, result.data)
    if result.score is None:
        return Attempt(transcript, None, result.error)
    marks = {name: Mark(**dict(each)) for name, each in result.metrics.items()}
    return Attempt(transcript, Grade(result.score, bool(result.passed), marks, tuple(result.vetoes)))


def _stored_pairs(look: PastLook) -> list[Pair]:
    results = {side: attempts_by_id(look.record.holdout[side]) for side in SIDES}
    costs = look.record.look.costs if look.record.look else {}
    generated = set(look.record.look.generated if look.record.look else ())
    return [
        Pair(
            text,
            {side: results[side][text.id] for side in SIDES},
            {side: each[text.id] for side, each in costs.items() if text.id in each},
            text.id in generated,
        )
        for text in look.texts
    ]


def _cost(outcome: Outcome) -> Cost | None:
    """None after an error, or where the usage is unknown: neither is a saving."""
    replies = outcome.transcripts
    if (
        outcome.error
        or not replies
        or any(each.input_tokens is None and each.output_tokens is None for each in replies)
    ):
        return None
    tokens = fmean((each.input_tokens or 0) + (each.output_tokens or 0) for each in replies)
    prices = [each.usd for each in replies if each.usd is not None]
    return tokens, fmean(prices) if len(prices) == len(replies) else None


def as_outcomes(results: Sequence[CaseResult], scoring: Scoring) -> dict[str, Outcome]:
    return {name: _as_outcome(each, scoring) for name, each in attempts_by_id(results).items()}
