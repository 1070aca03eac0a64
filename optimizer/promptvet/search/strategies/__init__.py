"""The ways to search. To add one, implement `Strategy` in a file here, and list it in `STRATEGIES`."""

from collections.abc import Collection

from promptvet.experiment.search import SearchSettings
from promptvet.search.strategies.gepa import Gepa
from promptvet.search.strategies.miprov2 import MiproV2
from promptvet.search.strategies.native import Native
from promptvet.search.strategies.random_examples import RandomExamples
from promptvet.search.strategy import Strategy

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
