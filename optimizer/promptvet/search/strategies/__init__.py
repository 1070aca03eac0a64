"""The registry of search strategies, and the simplest of them, `RandomExamples` and `FixedFinalist`.

An experiment picks a strategy by name, as in `search: {strategy: gepa}`. To add a strategy, subclass `Strategy` in a
file here, and list it in `STRATEGIES`.
"""

from collections.abc import Collection
from random import Random

from promptvet.config.prompts import Candidate
from promptvet.config.settings import SearchSettings
from promptvet.notices import Notice
from promptvet.search.proposers import ProposalContext, examples
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Proposal, Recipe
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.gepa import Gepa
from promptvet.search.strategies.miprov2 import MiproV2
from promptvet.search.strategies.native import Native
from promptvet.search.strategies.one_rewrite import OneRewrite
from promptvet.search.strategy import Choice, Strategy
from promptvet.search.task import Task


class RandomExamples(Strategy):
    """Random search over sets of few-shot examples, each scored on every train case."""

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


class FixedFinalist(Strategy):
    """Searches nothing. It resumes a run of an earlier release that had its finalist, so every reply is cached."""

    def __init__(self, finalist: Candidate) -> None:
        self._finalist = finalist

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Scores the finalist on every train case, and returns it."""
        proposal = Proposal(Recipe.of(self._finalist, task.syntax, task.origins), Notice("trial.change_inherited"))
        if trial := scorer.admit("given", proposal, scorer.baseline):
            scorer.score([trial], task.train)
            scorer.settle(trial, "kept", Notice("trial.why_chosen"))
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
    if not strategy_for(settings).needs_proposer:
        return None
    if not proposer:
        return Notice("experiment.strategy_needs_proposer", name=name)
    if settings.goal == "cost":
        return Notice("experiment.strategy_for_cost", name=name)
    if set(parts) <= set(settings.frozen):
        return Notice("experiment.strategy_all_frozen", name=name)
    return None
