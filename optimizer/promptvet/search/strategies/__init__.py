"""The registry of search strategies, and the simplest of them, `RandomExamples`.

An experiment picks a strategy by name, as in `search: {strategy: gepa}`. To add a strategy, implement `Strategy` in a
file here, and list it in `STRATEGIES`.
"""

from collections.abc import Collection
from random import Random

from promptvet.config.settings import SearchSettings
from promptvet.notices import Notice
from promptvet.search.proposers import ProposalContext, examples
from promptvet.search.ranking import ranking_for
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.gepa import Gepa
from promptvet.search.strategies.miprov2 import MiproV2
from promptvet.search.strategies.native import Native
from promptvet.search.strategies.one_rewrite import OneRewrite
from promptvet.search.strategy import Choice, Strategy
from promptvet.search.task import Task


class RandomExamples:
    """Random search over sets of few-shot examples, each scored on every train case."""

    opening = None

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns the cost of scoring one set of examples on every train case."""
        return cases

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Tries as many sets as the budget pays for, and returns the best."""
        baseline = scorer.baseline
        if task.origins and not (task.settings.examples and task.parts.answering()):
            return Choice(baseline, remarks=[Notice("search.no_place_for_examples")])
        ranking = ranking_for(task, baseline)
        context = ProposalContext(task, baseline, baseline, scorer.trials, ranking, Random(task.settings.seed))
        for proposal in examples.propose(context, scorer.remaining() // len(task.train)):
            trial = scorer.admit("examples", proposal, baseline)
            if not trial:
                continue
            scorer.score([trial], task.train)
            if why_not := ranking.rejection(trial, scorer.best, trial.scored_ids, must_gain=True):
                scorer.settle(trial, "dropped", why_not)
            else:
                scorer.settle(trial, "kept", ranking.why_it_wins(trial, scorer.best))
        return Choice(scorer.best)


STRATEGIES: dict[str, Strategy] = {
    "native": Native(),
    "one-rewrite": OneRewrite(),
    "gepa": Gepa(),
    "miprov2": MiproV2(),
    "random-examples": RandomExamples(),
}


def strategy_for(settings: SearchSettings) -> Strategy:
    """Returns the strategy that the settings name."""
    return STRATEGIES[settings.strategy]


def strategy_problem(settings: SearchSettings, proposer: str | None, parts: Collection[str]) -> str | None:
    """Returns why the chosen strategy cannot run on this experiment, with the fix, or None if it can.

    `proposer` is the alias of the model that writes instructions, and `parts` are the names of the prompt's parts.
    """
    name = settings.strategy
    if name not in ("one-rewrite", "gepa", "miprov2"):
        return None
    if not proposer:
        return f"{name} needs a model to write instructions. Name one in `proposer`, or use the native strategy."
    if settings.goal == "cost":
        return f"{name} raises the score, and cannot search for `goal: cost`. Use the native strategy."
    if set(parts) <= set(settings.frozen):
        return f"{name} changes only the prompt, and every part is frozen. Free one, or use the native strategy."
    return None
