"""The plain control: the best of as many random label-balanced example sets as the budget can score."""

from random import Random

from promptvet.search.proposers import examples
from promptvet.search.proposers.context import Context
from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice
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
                why_not = ranking.rejection(trial, scorer.best, trial.evaluation.outcomes)
                why = why_not or ranking.why_it_wins(trial, scorer.best)
                scorer.settle(trial, "dropped" if why_not else "kept", why)
        return Choice(scorer.best)
