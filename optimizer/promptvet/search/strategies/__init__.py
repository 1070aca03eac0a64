"""The ways to search. To add one, implement `Strategy` in a file here, and list it in `STRATEGIES`."""

from promptvet.experiment.search import SearchSettings
from promptvet.search.strategies.native import Native
from promptvet.search.strategies.random_examples import RandomExamples
from promptvet.search.strategy import Strategy

STRATEGIES: dict[str, Strategy] = {"native": Native(), "random-examples": RandomExamples()}


def strategy_for(settings: SearchSettings) -> Strategy:
    return STRATEGIES[settings.strategy]
