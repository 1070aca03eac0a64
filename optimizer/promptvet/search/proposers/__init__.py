"""Every proposer by name."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from promptvet.search.proposers import examples, rewrites, rules, settings
from promptvet.search.proposers.context import Context
from promptvet.search.task import Task
from promptvet.search.trial import Proposal


@dataclass(frozen=True)
class Proposer:
    """`propose` gives at most as many candidates as it is asked for. `prior` is the wins that it starts with.

    A longer prompt costs more. So with `goal: cost`, a proposer that `lengthens` does not start from the best trial,
    but from a cheaper one whose score is too low.
    """

    propose: Callable[[Context, int], list[Proposal]]
    prior: float
    calls_a_model: bool = False
    lengthens: bool = False
    applies: Callable[[Task], bool] = lambda task: True


# Examples start ahead: with a small model on intent tasks, they gave nearly every new best, and rewrites gave none.
PROPOSERS = {
    "examples": Proposer(examples.propose, prior=2.5, lengthens=True, applies=examples.applies),
    "rule": Proposer(rules.propose, prior=0.8, calls_a_model=True, lengthens=True),
    "rewrite": Proposer(rewrites.propose, prior=0.5, calls_a_model=True),
    "settings": Proposer(settings.propose, prior=0.8),
}


def load_libraries(examples: bool, proposer: bool) -> None:
    """Imports the proposers' slow libraries now, so that no model call waits for them in the middle of a search."""
    if examples:
        import_module("sklearn.feature_extraction.text")
    if proposer:
        import_module("promptvet.search.proposers.signatures")
