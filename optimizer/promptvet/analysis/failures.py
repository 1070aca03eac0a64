"""A candidate's failures."""

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Evaluation, Outcome


def failures_of(evaluation: Evaluation, objective: Objective) -> list[Outcome]:
    """The answered cases that fall short in their score, a veto or the objective."""
    return [
        each
        for each in sorted(evaluation.answered, key=lambda outcome: outcome.case.id)
        if each.score < 1 or any(each.vetoes.values()) or (objective.counts(each.case) and objective.point(each) < 1)
    ]
