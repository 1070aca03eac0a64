"""Which cases a change fixed, and which it broke."""

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Evaluation, Outcome, pair_up


def fixed_and_broken(before: Evaluation, after: Evaluation, objective: Objective) -> tuple[list[str], list[str]]:
    """Ids, of the cases that both have seen. A veto counts before the objective, and that before the score."""

    def standing(outcome: Outcome) -> tuple[float, ...]:
        point = objective.point(outcome) if objective.counts(outcome.case) else 0
        return -sum(outcome.vetoes.values()), point, outcome.score

    pairs = pair_up(before, after.on(sorted(after.outcomes.keys() & before.outcomes.keys())))
    return (
        [old.case.id for old, new in pairs if standing(new) > standing(old)],
        [old.case.id for old, new in pairs if standing(new) < standing(old)],
    )
