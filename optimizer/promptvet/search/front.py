"""The trials that no other beats on score, cost and latency at once."""

from collections.abc import Sequence

from promptvet.results import FrontPoint
from promptvet.search.ranking import Ranking
from promptvet.search.task import Task
from promptvet.search.trial import Trial

# Latencies within this ratio count as equal, as they vary from call to call.
LATENCY_NOISE = 1.25


def front(task: Task, trials: Sequence[Trial], best: Trial, ranking: Ranking) -> list[FrontPoint]:
    """Cheapest first, and always with the winner. A model with no fully scored trial is shown by its best one."""
    eligible = [
        each for each in trials if each is best or not ranking.excess_violations(each, each.evaluation.outcomes)
    ]
    points = [_point(task, each) for each in eligible if each.evaluation.answered]
    finished = [each for each in points if each.cases == len(task.train)]
    others = sorted(points, key=lambda each: (each.cases, each.objective))
    points = finished + list({p.model: p for p in others if p.model not in {each.model for each in finished}}.values())
    kept = [p for p in points if p.trial == best.number or not any(beats(other, p) for other in points)]
    return sorted(kept, key=lambda each: (_cost(each), each.trial))


def _point(task: Task, trial: Trial) -> FrontPoint:
    evaluation = trial.evaluation
    return FrontPoint(
        trial=trial.number,
        model=evaluation.candidate.model,
        objective=task.objective.value(list(evaluation.outcomes.values())) or 0,
        cases=len(evaluation.outcomes),
        tokens=evaluation.cost(priced=False),
        usd=evaluation.cost(priced=True) if task.priced else None,
        latency_ms=evaluation.latency_ms,
    )


def _cost(point: FrontPoint) -> float:
    return point.tokens if point.usd is None else point.usd


def beats(one: FrontPoint, other: FrontPoint) -> bool:
    """A trial never beats one that was scored on more cases. Of two equal trials, the earlier wins."""
    own, others = (-one.objective, _cost(one)), (-other.objective, _cost(other))
    no_worse = own[0] <= others[0] and own[1] <= others[1] and one.cases >= other.cases
    no_slower = (one.latency_ms or 0) <= LATENCY_NOISE * (other.latency_ms or 0)
    return no_worse and no_slower and (own, one.trial) < (others, other.trial)
