"""What a strategy is told of the experiment."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptvet.analysis.blame import PromptParts
from promptvet.evaluation.objectives import Objective
from promptvet.experiment.search import SearchSettings
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content
from promptvet.prompts.syntax import PLAIN, Syntax
from promptvet_metrics.metric import Metric, Veto
from promptvet_metrics.records import Case, Message, Transcript, labels_of

PROMPT_GROWTH_CHARS = 4000

AskProposer = Callable[[Sequence[list[Message]]], Sequence[Transcript | str]]
"""Sends several requests to the proposer model. A text in place of a reply says why none came."""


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
    syntax: Syntax = PLAIN

    @cached_property
    def parts(self) -> PromptParts:
        names = list(self.baseline.prompts)
        unfrozen = [each for each in names if each not in self.settings.frozen]
        return PromptParts(names, unfrozen, self.tool_parts, self.metrics)

    @cached_property
    def labels(self) -> dict[str, str]:
        return labels_of(self.train)

    @property
    def max_chars(self) -> int:
        return max_prompt_chars(self.settings, self.baseline)
