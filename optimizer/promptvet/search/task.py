"""What a strategy is told of the experiment, and which prompt part a failure points to."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from promptvet.config.prompts import Candidate, Content
from promptvet.config.settings import SearchSettings
from promptvet.config.templates import PLAIN, Syntax
from promptvet.evaluation.objectives import Objective
from promptvet.records import CaseResult, Evaluation
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.metric import Veto
from promptvet_metrics.records import Message, labels_of

# "route" and "routing" both name the part "router".
STEM_CHARS = 4
# A part's odds start at 1, and rise by this much for each failure of the same metrics that an edit to it fixed.
FIX_WEIGHT = 3


def named_part(name: str, metric: Metric, parts: Sequence[str]) -> str | None:
    """The metric's `part`, or else the part that its `of` or its name is called after."""
    if metric.part:
        return metric.part
    words = [word for text in (metric.of, name) for word in re.split(r"[\W_]+", text.casefold())]
    for word in [each for each in words if each not in ("output", "messages", "data")]:
        for part in parts:
            if word[:STEM_CHARS] == part.casefold()[:STEM_CHARS]:
                return part
    return None


@dataclass(frozen=True)
class PartEdit:
    """What came of changing one part and nothing else."""

    part: str
    before: Evaluation
    after: Evaluation

    def fixes(self, metrics: set[str]) -> int:
        """Failures of these metrics that the edit cured, less those that it caused."""
        before = self.before.results
        pairs = [(before[each], new) for each, new in self.after.results.items() if each in before]
        answered = [(old, new) for old, new in pairs if not old.error and not new.error]
        return sum(len(metrics & old.reasons.keys()) - len(metrics & new.reasons.keys()) for old, new in answered)


@dataclass(frozen=True)
class PromptParts:
    """A prompt's parts by name: `all` in order, those `open` to change, and those that describe `tools`."""

    all: Sequence[str]
    open: Sequence[str]
    tools: Collection[str]
    metrics: Mapping[str, Metric]

    def suspects(self, failure: CaseResult, edits: Sequence[PartEdit]) -> Counter[str]:
        """Each part's odds of being at fault. A failure that only a frozen part can cure has none."""
        if len(self.all) == 1:
            return Counter(self.open)
        named = [named_part(name, self.metrics[name], self.all) for name in failure.reasons]
        # A fault in an earlier part, such as a router, explains those after it.
        if pointed := [part for part in self.all if part in named]:
            return Counter(pointed[:1] if pointed[0] in self.open else [])
        # A tool's description matters only to a failure that involves the tool.
        involved = " ".join(failure.reasons.values()) + str(
            [attempt.data for attempt in failure.attempts if attempt.usage]
        )
        odds = Counter([part for part in self.open if part not in self.tools or part in involved] or self.open)
        for edit in edits:
            if edit.part in odds:
                odds[edit.part] += FIX_WEIGHT * max(0, edit.fixes(set(failure.reasons)))
        return odds

    def answering(self) -> list[str]:
        """The parts that can take examples of the final answer: not a tool's description, or an inner step's prompt."""
        inner = {named_part(name, each, self.all) for name, each in self.metrics.items() if each.of.startswith("data")}
        return [part for part in self.open if part not in self.tools and (len(self.all) == 1 or part not in inner)]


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
