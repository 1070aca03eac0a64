"""What a strategy is told of the experiment."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from promptvet.analysis.blame import PromptParts
from promptvet.evaluation.objectives import Objective
from promptvet.experiment.search import SearchSettings
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content
from promptvet.prompts.syntax import PLAIN, Syntax
from promptvet.stats.chance import ComingLook
from promptvet_metrics.metric import Metric, Veto
from promptvet_metrics.records import Case, Message, Transcript, labels_of

# GPT-5 writes instructions of up to 8,400 characters, and examples need room too.
PROMPT_GROWTH_CHARS = 12_000
PROPOSER_TOKENS = 50_000
LOCAL_PROPOSER_TOKENS = 2000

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
    look: ComingLook
    """All that it knows of the held-out cases."""
    priced: bool
    ask_proposer: AskProposer | None
    shown: Callable[[Case], Mapping[str, Any]]
    """The fields of a case, beside its input, that the agent is shown."""
    metrics: Mapping[str, Metric]
    tool_parts: Collection[str]
    """The prompt parts that describe tools."""
    syntax: Syntax = PLAIN
    shared_metrics: Mapping[str, Metric] = field(default_factory=dict)
    """The experiment's own. Other `metrics` may be those of a held-out case."""
    tools: Sequence[Mapping[str, Any]] = ()
    agent_kind: str = "tools"
    model_names: Mapping[str, str] = field(default_factory=dict)
    proposer_tokens: int = PROPOSER_TOKENS
    goal_field: str | None = None

    @cached_property
    def parts(self) -> PromptParts:
        names = list(self.baseline.prompts)
        unfrozen = [each for each in names if each not in self.settings.frozen]
        return PromptParts(names, unfrozen, self.tool_parts, self.metrics)

    @cached_property
    def labels(self) -> dict[str, str]:
        return labels_of(self.train)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """What the proposer calls each case, as ids may be long."""
        return {case.id: number for number, case in enumerate(self.train, 1)}

    @property
    def max_chars(self) -> int:
        return max_prompt_chars(self.settings, self.baseline)
