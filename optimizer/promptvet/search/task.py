"""All that the search is given."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Evaluation, Work
from promptvet.experiment.search import SearchSettings
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content
from promptvet_metrics.metric import Metric, Veto
from promptvet_metrics.records import Case, Message, Transcript, labels_of

PROMPT_GROWTH_CHARS = 4000

AskProposer = Callable[[Sequence[list[Message]]], Sequence[Transcript | str]]
"""Sends several requests to the proposer model. A text in place of a reply says why none came."""


class Scorer(Protocol):
    def score(self, work: Work) -> list[Evaluation]:
        """Raises OutOfBudget rather than touch what the confirmation needs."""
        ...

    def remaining(self) -> int:
        """How many more cases the budget lets the search score."""
        ...


def max_prompt_chars(settings: SearchSettings, baseline: Candidate) -> int:
    return settings.max_prompt_chars or len(baseline.text) + PROMPT_GROWTH_CHARS


@dataclass(frozen=True)
class Task:
    baseline: Candidate
    variants: Mapping[str, dict[str, Content]]
    train: Sequence[Case]
    settings: SearchSettings
    objective: Objective
    vetoes: Mapping[str, Veto]
    margin: float
    priced: bool
    ask_proposer: AskProposer | None
    shown: Callable[[Case], Mapping[str, Any]]
    """The fields of a case, beside its input, that the agent is shown."""
    metrics: Mapping[str, Metric]
    tool_parts: Collection[str]
    """The prompt parts that describe tools."""

    @cached_property
    def open_parts(self) -> list[str]:
        return [part for part in self.baseline.prompts if part not in self.settings.frozen]

    @cached_property
    def labels(self) -> dict[str, str]:
        return labels_of(self.train)

    @property
    def max_chars(self) -> int:
        return max_prompt_chars(self.settings, self.baseline)
