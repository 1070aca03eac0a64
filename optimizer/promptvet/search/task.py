"""The input of a search strategy: the train cases, the settings, and the prompt parts that may change.

`runs/search_selector.py` builds one `Task` for each search. The proposer model is the LLM that writes new instructions.

`Task.private_passages` lists what a prompt may not quote from the logged cases that nobody has approved.

The last section, from `PartEdit`, is about prompts with several parts, such as a router, an answerer and a
tool's description. It estimates which part caused a failure, so that the search rewrites that part.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from promptvet.config.approval import awaits_approval
from promptvet.config.prompts import MIN_QUOTED_BYTES, Candidate, Content
from promptvet.config.settings import SearchSettings
from promptvet.config.templates import PLAIN, Syntax
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import BY_SCORE, Objective
from promptvet.records import CaseResult, Evaluation
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.conversations import text_of
from promptvet_metrics.metric import Veto
from promptvet_metrics.records import Message, as_text, labels_of

# How much a prompt may grow by default. GPT-5's instructions reach 8,400 characters, and examples need room too.
PROMPT_GROWTH_CHARS = 12_000
# The default limit on a request to the proposer model, for a hosted model and for a local one.
PROPOSER_TOKENS = 50_000
LOCAL_PROPOSER_TOKENS = 2000
# A prompt quotes a logged case if they share this much text: about seven words, or eleven Chinese characters.
PASSAGE_BYTES = 32
# A passage in the answers to this many cases is the agent's standard wording, which a prompt may teach.
MIN_STANDARD_ANSWERS = 3

AskProposer = Callable[[Sequence[list[Message]]], Sequence[Transcript | str]]
"""Sends several requests to the proposer model. Returns a reply for each, or an error message if the call failed."""


@dataclass(frozen=True)
class Task:
    """Everything that a strategy knows of the experiment. It holds no held-out case."""

    baseline: Candidate
    variants: Mapping[str, dict[str, Content]]
    """The user's own prompts to try, by name."""
    train: Sequence[Case]
    settings: SearchSettings
    objective: Objective
    vetoes: Mapping[str, Veto]
    """The metrics that are hard constraints, by name, each with the number or rate of violations that it tolerates."""
    look: ComingLook
    """The significance test that the finalist will face: the number of held-out cases, alpha and the margin."""
    priced: bool
    """Whether every model has a price, so that cost is in USD and not in tokens."""
    ask_proposer: AskProposer | None
    """None if the experiment has no proposer model."""
    shown: Callable[[Case], Mapping[str, Any]]
    """Returns the fields of a case, beside its input, that the agent is shown."""
    metrics: Mapping[str, Metric]
    """All metrics by name. A held-out case may define some of them, so the proposer is shown only `shared_metrics`."""
    tool_parts: Collection[str]
    """The prompt parts that describe tools."""
    syntax: Syntax = PLAIN
    shared_metrics: Mapping[str, Metric] = field(default_factory=dict)
    """The metrics defined in the experiment file, as opposed to those defined in a single case."""
    tools: Sequence[Mapping[str, Any]] = ()
    agent_kind: str = "tools"
    model_names: Mapping[str, str] = field(default_factory=dict)
    """Each model's full name, by its alias."""
    proposer_tokens: int = PROPOSER_TOKENS
    """The longest request that the proposer model takes."""
    goal_field: str | None = None
    """The field of a case that holds a simulated user's goal."""

    @cached_property
    def parts(self) -> "PromptParts":
        """The names of the prompt's parts, and which of them may change."""
        names = list(self.baseline.prompts)
        unfrozen = [name for name in names if name not in self.settings.frozen]
        return PromptParts(names, unfrozen, self.tool_parts, self.metrics)

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each train case's class label, by id. Every label is "" if the task is not a classification."""
        return labels_of(self.train)

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The number by which the proposer knows each train case, since ids may be long."""
        return {case.id: number for number, case in enumerate(self.train, 1)}

    @cached_property
    def expected_text(self) -> str:
        """The expected answers of all train cases, as one text."""
        return " ".join(as_text(case.expected) for case in self.train if case.expected is not None)

    @cached_property
    def private_passages(self) -> dict[bytes, str]:
        """The passages of the logged cases that nobody has approved, each with the id of a case that has it."""
        asked: dict[bytes, str] = {}
        answered: dict[bytes, str] = {}
        answer_counts: Counter[bytes] = Counter()
        for case in filter(awaits_approval, self.train):
            answers = _quotable(as_text(case.expected or "")) | _quotable(as_text(case.fields.get("output", "")))
            answer_counts.update(answers)
            answered |= dict.fromkeys(answers, case.id)
            for message in case.messages:
                passages = asked if message["role"] == "user" else answered
                passages |= dict.fromkeys(_quotable(text_of(message)), case.id)
        rare = {text: case_id for text, case_id in answered.items() if answer_counts[text] < MIN_STANDARD_ANSWERS}
        # A class label is no secret, however rare.
        labels = {passage for label in set(self.labels.values()) for passage in _quotable(label)}
        return {text: case_id for text, case_id in (rare | asked).items() if text not in labels}

    @property
    def max_chars(self) -> int:
        """The longest that a candidate's prompt may be."""
        return max_prompt_chars(self.settings, self.baseline)


def max_prompt_chars(settings: SearchSettings, baseline: Candidate) -> int:
    """Returns the longest that a candidate's prompt may be, with all its parts together."""
    return settings.max_prompt_chars or len(baseline.text) + PROMPT_GROWTH_CHARS


def passages_of(text: str, lengths: Collection[int]) -> set[bytes]:
    """Returns every run of the text's letters and digits that has one of these lengths, in bytes."""
    letters = _letters(text)
    return {letters[start : start + length] for length in lengths for start in range(len(letters) - length + 1)}


def _quotable(text: str) -> set[bytes]:
    """Returns the passages that would count as quoting a text. A short text is quoted whole, and a tiny one never."""
    length = min(len(_letters(text)), PASSAGE_BYTES)
    return passages_of(text, [length]) if length >= MIN_QUOTED_BYTES else set()


def _letters(text: str) -> bytes:
    return re.sub(r"[\W_]+", "", text.casefold()).encode()


# Finding the part that caused a failure.

# A word matches a part's name if they share this many first letters, so "route" and "routing" both match "router".
STEM_CHARS = 4
# A part's odds of being at fault start at 1, and rise by this for each similar failure that an edit to it fixed.
FIX_WEIGHT = 3


@dataclass(frozen=True)
class PartEdit:
    """The evaluations `before` and `after` a change to a single prompt part."""

    part: str
    before: Evaluation
    after: Evaluation

    def fixes(self, metrics: set[str]) -> int:
        """Returns how many failures of these metrics the edit fixed, minus how many it caused. Errors do not count."""
        answered = compare(self.before, self.after, BY_SCORE).where(lambda pair: not pair.after.error)
        added_failures = answered.differences(lambda result: len(metrics & result.reasons.keys()))
        return -round(sum(added_failures))


@dataclass(frozen=True)
class PromptParts:
    """The names of a prompt's parts: `all` in order, the `open` ones (not frozen), and those that describe `tools`."""

    all: Sequence[str]
    open: Sequence[str]
    tools: Collection[str]
    metrics: Mapping[str, Metric]

    def odds_of_fault(self, failure: CaseResult, edits: Sequence[PartEdit]) -> Counter[str]:
        """Returns a weight for each open part, in proportion to how likely that part is to have caused the failure.

        If a failed metric names a part, that part takes all the blame, and the result is empty if the part is frozen.
        Otherwise the blame is shared, and parts whose earlier `edits` fixed the same metrics get more of it.
        """
        if len(self.all) == 1:
            return Counter(self.open)

        # A fault in an earlier part, such as a router, explains those after it.
        named = [named_part(name, self.metrics[name], self.all) for name in failure.reasons]
        for part in self.all:
            if part in named:
                return Counter([part] if part in self.open else [])

        # A tool's description matters only to a failure that involves the tool.
        reply_data = [attempt.data for attempt in failure.attempts if attempt.usage]
        mentions = " ".join(failure.reasons.values()) + str(reply_data)
        involved = [part for part in self.open if part not in self.tools or part in mentions]
        odds = Counter(involved or self.open)
        for edit in edits:
            if edit.part in odds:
                odds[edit.part] += FIX_WEIGHT * max(0, edit.fixes(set(failure.reasons)))
        return odds

    def answering(self) -> list[str]:
        """Returns the open parts that can take examples of the final answer.

        That excludes tool descriptions, and parts for an intermediate step, whose metrics read the agent's `data`.
        """
        parts = [part for part in self.open if part not in self.tools]
        if len(self.all) == 1:
            return parts
        inner_steps = {
            named_part(name, metric, self.all) for name, metric in self.metrics.items() if metric.of.startswith("data")
        }
        return [part for part in parts if part not in inner_steps]


def named_part(name: str, metric: Metric, parts: Sequence[str]) -> str | None:
    """Returns the prompt part that the metric called `name` measures, or None if that is unknown.

    The metric's `part` key decides. Without it, a word in the metric's `of` or name is matched against the parts'
    names: a metric called "routing_is_right" measures the part "router".
    """
    if metric.part:
        return metric.part
    for word in re.split(r"[\W_]+", metric.of.casefold()) + re.split(r"[\W_]+", name.casefold()):
        if word in ("output", "messages", "data"):
            continue
        for part in parts:
            if word[:STEM_CHARS] == part.casefold()[:STEM_CHARS]:
                return part
    return None
