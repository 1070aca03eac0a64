"""What a search strategy is, and how one is run. The strategies themselves are in `strategies/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from promptvet.errors import OutOfBudget
from promptvet.results import FrontPoint, Worth
from promptvet.results.reasons import Reason, english
from promptvet.results.search import Lesson, Suspect
from promptvet.search.front import front
from promptvet.search.lessons import lessons, suspects
from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.search.trial import Trial


@dataclass(frozen=True)
class Choice:
    """A strategy's finalist: a trial that it kept, or the baseline. `pieces` are what it added, with their worth."""

    finalist: Trial
    out_of_budget: bool = False
    pieces: Sequence[Worth] = ()
    remarks: Sequence[Reason] = ()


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
    remarks: list[Reason]
    learned: list[Lesson]
    suspects: list[Suspect]


def run_search(strategy: Strategy, task: Task, scorer: Scorer) -> SearchResult:
    try:
        choice = strategy.run(task, scorer)
    except OutOfBudget:
        choice = Choice(scorer.best, out_of_budget=True)
    if scorer.settled_as(best := choice.finalist) != "kept":
        raise ValueError("A strategy's finalist must be a trial that it kept.")
    trials = [trial for trial in scorer.trials if trial.evaluation.outcomes]
    for trial in trials:
        if trial.state == "racing" or not scorer.settled_as(trial):
            scorer.settle(trial, "dropped", english("trial.why_out_of_budget"))
    ranking = Ranking(task, scorer.baseline)
    gain = ranking.lead(best, scorer.baseline, best.evaluation.outcomes).gain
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
