"""A candidate in the search, with what is known of it so far."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from promptvet.evaluation.outcome import Evaluation
from promptvet.search.recipe import Recipe


@dataclass(frozen=True)
class Insight:
    """What the proposer model said with its instruction. `suspects` are its doubts about labels, by case id."""

    findings: str
    suspects: Mapping[str, str]


@dataclass(frozen=True)
class Proposal:
    """A new candidate, and what `change` it makes to its parent. With no recipe, `change` says what went wrong."""

    recipe: Recipe | None
    change: str
    insight: Insight | None = None


@dataclass(eq=False)
class Trial:
    """`example_ids` are the cases that the prompt shows the model. A `paused` trial may yet race again.

    Only a trial that the proposer model wrote has an `insight`.
    """

    number: int
    recipe: Recipe
    proposer: str
    change: str
    parent: int | None
    example_ids: frozenset[str]
    evaluation: Evaluation
    state: Literal["racing", "paused", "dropped", "kept"] = "racing"
    why: str = ""
    insight: Insight | None = None
