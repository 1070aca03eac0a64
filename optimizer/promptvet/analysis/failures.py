"""A candidate's failures, and the clusters that they fall into."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Evaluation, Outcome


class FailureKind(NamedTuple):
    breaks_a_veto: bool
    part: str
    failed_metrics: frozenset[str]
    label: str


def failures_of(evaluation: Evaluation, objective: Objective) -> list[Outcome]:
    """The answered cases that fall short in their score, a veto or the objective."""
    return [
        each
        for each in sorted(evaluation.answered, key=lambda outcome: outcome.case.id)
        if each.score < 1 or any(each.vetoes.values()) or (objective.counts(each.case) and objective.point(each) < 1)
    ]


def clusters(blamed: Iterable[tuple[str, Outcome]], labels: Mapping[str, str]) -> dict[FailureKind, list[Outcome]]:
    """`blamed` has each failure with the prompt part that is blamed for it."""
    found = defaultdict(list)
    for part, outcome in blamed:
        kind = FailureKind(any(outcome.vetoes.values()), part, frozenset(outcome.reasons), labels[outcome.case.id])
        found[kind].append(outcome)
    return found
