"""Which prompt part is most likely at fault for a failure."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from promptvet.evaluation.outcome import Evaluation, Outcome
from promptvet_metrics import Metric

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
        before = self.before.outcomes
        pairs = [(before[each], new) for each, new in self.after.outcomes.items() if each in before]
        answered = [(old, new) for old, new in pairs if not old.error and not new.error]
        return sum(len(metrics & old.reasons.keys()) - len(metrics & new.reasons.keys()) for old, new in answered)


@dataclass(frozen=True)
class PromptParts:
    """A prompt's parts by name: `all` in order, those `open` to change, and those that describe `tools`."""

    all: Sequence[str]
    open: Sequence[str]
    tools: Collection[str]
    metrics: Mapping[str, Metric]

    def suspects(self, failure: Outcome, edits: Sequence[PartEdit]) -> Counter[str]:
        """Each part's odds of being at fault. A failure that only a frozen part can cure has none."""
        if len(self.all) == 1:
            return Counter(self.open)
        named = [named_part(name, self.metrics[name], self.all) for name in failure.reasons]
        # A fault in an earlier part, such as a router, explains those after it.
        if pointed := [part for part in self.all if part in named]:
            return Counter(pointed[:1] if pointed[0] in self.open else [])
        # A tool's description matters only to a failure that involves the tool.
        involved = " ".join(failure.reasons.values()) + str([each.data for each in failure.transcripts])
        odds = Counter([part for part in self.open if part not in self.tools or part in involved] or self.open)
        for edit in edits:
            if edit.part in odds:
                odds[edit.part] += FIX_WEIGHT * max(0, edit.fixes(set(failure.reasons)))
        return odds

    def answering(self) -> list[str]:
        """The parts that can take examples of the final answer: not a tool's description, or an inner step's prompt."""
        inner = {named_part(name, each, self.all) for name, each in self.metrics.items() if each.of.startswith("data")}
        return [part for part in self.open if part not in self.tools and (len(self.all) == 1 or part not in inner)]
