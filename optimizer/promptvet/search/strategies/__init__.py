"""The ways to search. To add one, implement `Strategy` in a file here, and list it in `STRATEGIES`."""

from collections.abc import Collection
from random import Random

from promptvet.config.settings import SearchSettings
from promptvet.search.proposers import examples
from promptvet.search.proposers.examples import Context
from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.gepa import Gepa
from promptvet.search.strategies.miprov2 import MiproV2
from promptvet.search.strategies.native import Native
from promptvet.search.strategy import Choice, Strategy
from promptvet.search.task import Task


class RandomExamples:
    def least_scorings(self, train: int, variants: int) -> int:
        return train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        baseline, ranking = scorer.baseline, Ranking(task, scorer.baseline)
        context = Context(task, baseline, baseline, scorer.trials, ranking, Random(task.settings.seed))
        for proposal in examples.propose(context, scorer.remaining() // len(task.train)):
            if trial := scorer.admit("examples", proposal, baseline):
                scorer.score([trial], task.train)
                why_not = ranking.rejection(trial, scorer.best, trial.evaluation.results)
                why = why_not or ranking.why_it_wins(trial, scorer.best)
                scorer.settle(trial, "dropped" if why_not else "kept", why)
        return Choice(scorer.best)


STRATEGIES: dict[str, Strategy] = {
    "native": Native(),
    "gepa": Gepa(),
    "miprov2": MiproV2(),
    "random-examples": RandomExamples(),
}


def strategy_for(settings: SearchSettings) -> Strategy:
    return STRATEGIES[settings.strategy]


def obstacle(settings: SearchSettings, proposer: str | None, parts: Collection[str]) -> str | None:
    """Why the strategy cannot run on this experiment, with the fix."""
    if (name := settings.strategy) not in ("gepa", "miprov2"):
        return None
    if not proposer:
        return f"{name} needs a model to write instructions. Name one in `proposer`, or use the native strategy."
    if settings.goal == "cost":
        return f"{name} raises the score, and cannot search for `goal: cost`. Use the native strategy."
    if set(parts) <= set(settings.frozen):
        return f"{name} changes only the prompt, and every part is frozen. Free one, or use the native strategy."
    return None
