"""What a search strategy is, how one is run, and what it reports beside its finalist."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.results import FrontPoint, Lesson, Suspect, Worth
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Trial
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task

# Latencies within this ratio count as equal, as they vary from call to call.
LATENCY_NOISE = 1.25


def front(task: Task, trials: Sequence[Trial], best: Trial, ranking: Ranking) -> list[FrontPoint]:
    """Cheapest first, and always with the winner. A model with no fully scored trial is shown by its best one."""
    eligible = [each for each in trials if each is best or not ranking.excess_violations(each, each.evaluation.results)]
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
        objective=task.objective.value(list(evaluation.results.values())) or 0,
        cases=len(evaluation.results),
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


def lessons(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Lesson]:
    """From the baseline to the best. `trials` are all of them, by number."""
    found, trial = [], best
    while trial.parent is not None:
        parent = trials[trial.parent]
        paired = compare(parent.evaluation, trial.evaluation, task.objective)
        fixed, broken = paired.fixed, paired.broken
        found.append(
            Lesson(
                trial=trial.number,
                proposer=trial.proposer,
                change=trial.change,
                findings=trial.insight.findings if trial.insight else "",
                fixed=[each for each in fixed if each not in trial.example_ids],
                broke=broken,
            )
        )
        trial = parent
    return found[::-1]


def suspects(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Suspect]:
    """Those that the proposer doubts, and that the best still fails."""
    doubts = {name: why for trial in trials if trial.insight for name, why in trial.insight.suspects.items()}
    return [
        Suspect(id=each.case.id, input=each.case.input, expected=each.case.expected, why=doubts[each.case.id])
        for each in failures_of(best.evaluation, task.objective)
        if each.case.id in doubts
    ]


@dataclass(frozen=True)
class Choice:
    """A strategy's finalist: a trial that it kept, or the baseline. `pieces` are what it added, with their worth."""

    finalist: Trial
    out_of_budget: bool = False
    pieces: Sequence[Worth] = ()
    remarks: Sequence[Notice] = ()


class Strategy(Protocol):
    """Its choices must follow from the task, the seed and the scores alone, since a resume runs it again."""

    def least_scorings(self, train: int, variants: int) -> int:
        """The fewest cases that it must be able to score, beyond the baseline's, to be worth starting."""
        ...

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """If it lets OutOfBudget through, the trial that it kept last is the finalist."""
        ...


@dataclass(frozen=True)
class SearchResult:
    """`gain` is the best trial's lead over the baseline, on the train cases that are not its examples."""

    best: Trial
    gain: float
    trials: list[Trial]
    out_of_budget: bool
    pieces: list[Worth]
    front: list[FrontPoint]
    remarks: list[Notice]
    learned: list[Lesson]
    suspects: list[Suspect]


def run_search(strategy: Strategy, task: Task, scorer: Scorer) -> SearchResult:
    try:
        choice = strategy.run(task, scorer)
    except OutOfBudget:
        choice = Choice(scorer.best, out_of_budget=True)
    if scorer.settled_as(best := choice.finalist) != "kept":
        raise ValueError("A strategy's finalist must be a trial that it kept.")
    trials = [trial for trial in scorer.trials if trial.evaluation.results]
    for trial in trials:
        if trial.state == "racing" or not scorer.settled_as(trial):
            scorer.settle(trial, "dropped", Notice("trial.why_out_of_budget"))
    ranking = Ranking(task, scorer.baseline)
    gain = ranking.lead(best, scorer.baseline, best.evaluation.results).gain
    return SearchResult(
        best=best,
        gain=gain,
        trials=trials,
        out_of_budget=choice.out_of_budget,
        pieces=list(choice.pieces),
        front=front(task, trials, best, ranking),
        remarks=list(choice.remarks),
        learned=lessons(task, best, scorer.trials),
        suspects=suspects(task, best, scorer.trials),
    )
