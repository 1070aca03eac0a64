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
from operator import attrgetter
from pathlib import PurePath
from typing import Any

from promptvet.config.approval import awaits_approval
from promptvet.config.parts import Parts, belongs_to
from promptvet.config.prompts import MIN_QUOTED_BYTES, Candidate, Content, literal_text
from promptvet.config.settings import SearchSettings, Settings
from promptvet.config.templates import PLAIN, Syntax
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import BY_SCORE, Objective
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.search.origins import Origin
from promptvet.search.sampling import TrainSplit, split_train
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.conversations import text_of
from promptvet_metrics.judged import Judged
from promptvet_metrics.metric import Veto
from promptvet_metrics.records import Message, as_text, labels_of
from promptvet_metrics.tool_calls import calls_in

# How much a prompt may grow by default. GPT-5's instructions reach 8,400 characters, and examples need room too.
PROMPT_GROWTH_CHARS = 12_000
# The default limit on a request to the proposer model, for a hosted model and for a local one.
PROPOSER_TOKENS = 50_000
LOCAL_PROPOSER_TOKENS = 2000
# Converts token limits to bytes. This is about right for Chinese, and overestimates English tokens by about a quarter.
BYTES_PER_TOKEN = 3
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
    model_params: Mapping[str | None, dict[str, Any]] = field(default_factory=dict)
    """The parameters that go over the shared ones on each model, by its alias."""
    proposer_tokens: int = PROPOSER_TOKENS
    """The longest request that the proposer model takes."""
    goal_field: str | None = None
    """The field of a case that holds a simulated user's goal."""
    places: Parts | None = None
    """Where the parts live, which has rules of its own for a new text."""
    origins: Mapping[str, Origin] = field(default_factory=dict)
    """What each part is, unless it is an ordinary prompt file."""
    has_workspace: bool = False
    """Whether the agent works on files, and is scored by tests that it never sees."""
    group_of: Callable[[Case], str] = attrgetter("id")
    """Returns the name of a case's group. Related cases, such as copies, share one."""
    steps_of: Callable[[Case], Sequence[Case]] = lambda case: [case]
    """Returns the turns of a scripted conversation, each as a case. Any other case is its own one step."""
    may_quote_cases: bool = False
    """Whether an instruction may quote train cases, which is how some strategies give examples."""
    why_refuted: Callable[[Evaluation], Notice | None] = lambda evaluation: None
    """Returns why the verdict is sure to go against a fully scored candidate, if it is. It may spend a few calls."""

    @cached_property
    def split(self) -> TrainSplit:
        """The train cases that the proposer model may read from the start, and the blind ones."""
        return split_train(self.train, self.settings.seed, self.group_of)

    @cached_property
    def has_labels(self) -> bool:
        """Whether the expected answers say all that is wanted, so that there is much to learn with no call."""
        is_judged = any(isinstance(metric, Judged) for metric in self.shared_metrics.values())
        acts = self.tools or self.has_workspace or self.goal_field or any(case.attachments for case in self.train)
        return (
            not is_judged
            and not acts
            and all(step.expected is not None for case in self.train for step in self.steps_of(case))
        )

    @cached_property
    def parts(self) -> "PromptParts":
        """The names of the prompt's parts, and which of them may change."""
        return PromptParts.of(
            self.baseline, self.settings, self.tool_parts, self.metrics, self.origins, self.proposer_tokens
        )

    def syntax_of(self, name: str) -> Syntax:
        """Returns the template syntax of one part."""
        return self.origins[name].syntax if name in self.origins else self.syntax

    def fixed_text(self, prompts: Mapping[str, Content]) -> str:
        """Returns the text of all the parts, without their slots and escapes."""
        return "\n".join(literal_text([content], self.syntax_of(name)) for name, content in prompts.items())

    @cached_property
    def baseline_text(self) -> str:
        """The baseline's fixed text."""
        return self.fixed_text(self.baseline.prompts)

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


def search_settings(settings: Settings) -> SearchSettings:
    """Returns the experiment's `search`, with few-shot examples turned off for an agent that they do not suit.

    For a judge's rubric, an example would show the input and the verdict but not the answer that was judged. A
    simulated conversation is not one input with one answer. In a workspace, the answer is not what the agent prints.
    """
    search = settings.search
    is_off_by_default = settings.agent.workspace and "examples" not in search.model_fields_set
    if settings.agent.judge or settings.simulated_user or is_off_by_default:
        return search.model_copy(update={"examples": 0})
    return search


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
# A failure points to a supporting file if it names the file, or has this many words that only that file has.
MIN_CLUE = 2
# An optimiser that works on every part in turn gets only this many of the supporting files.
MAX_SHORTLISTED_FILES = 3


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
    """The names of a prompt's parts: `all` in order, the `open` ones (not frozen), and those that describe `tools`.

    A folder has a name for each of its files. `texts` holds the baseline's text of the supporting ones.
    """

    all: Sequence[str]
    open: Sequence[str]
    tools: Collection[str]
    metrics: Mapping[str, Metric]
    origins: Mapping[str, Origin] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    examples_are_asked_for: bool = False

    @classmethod
    def of(
        cls,
        baseline: Candidate,
        settings: SearchSettings,
        tools: Collection[str],
        metrics: Mapping[str, Metric],
        origins: Mapping[str, Origin],
        proposer_tokens: int,
    ) -> "PromptParts":
        """Returns the baseline's parts. A supporting file that would fill half of a request is not open."""
        names = list(baseline.prompts)
        texts = {name: str(baseline.prompts[name]) for name in names if name in origins and origins[name].is_supporting}
        max_bytes = proposer_tokens * BYTES_PER_TOKEN // 2
        unfrozen = [name for name in names if not is_frozen(name, settings)]
        open_names = [name for name in unfrozen if len(texts.get(name, "").encode()) <= max_bytes]
        return cls(names, open_names, tools, metrics, origins, texts, "examples" in settings.model_fields_set)

    @property
    def main(self) -> list[str]:
        """The open parts without the supporting files of folders, unless nothing else is open."""
        return [name for name in self.open if name not in self.texts] or list(self.open)

    def written_name(self, name: str) -> str:
        """Returns the part's name as the experiment has it, which for a folder's file is the folder's."""
        return (name in self.origins and self.origins[name].folder) or name

    def odds_of_fault(self, failure: CaseResult, edits: Sequence[PartEdit]) -> Counter[str]:
        """Returns a weight for each open part, in proportion to how likely that part is to have caused the failure.

        If a failed metric names a part, that part takes all the blame, and the result is empty if the part is frozen.
        Otherwise the blame is shared, and parts whose earlier `edits` fixed the same metrics get more of it.
        """
        if len(self.all) == 1:
            return Counter(self.open)

        # A fault in an earlier part, such as a router, explains those after it.
        named = [self._named_by(name) for name in failure.reasons]
        first_named = next((part for name in self.all for part in named if part and belongs_to(name, part)), None)
        possible = [name for name in self.open if not first_named or belongs_to(name, first_named)]
        if first_named and len(possible) < 2:
            return Counter(possible)

        odds = Counter(self._suspects(possible, failure, edits))
        for edit in edits:
            if edit.part in odds:
                odds[edit.part] += FIX_WEIGHT * max(0, edit.fixes(set(failure.reasons)))
        return odds

    def shortlist(self, failures: Sequence[CaseResult]) -> list[str]:
        """Returns the open parts, but of the supporting files only the few that these failures point to most."""
        files = [name for name in self.open if name in self.texts]
        clues: Counter[str] = Counter()
        for failure in failures:
            clues.update(self._clues(files, failure))
        likeliest = sorted(files, key=lambda name: -clues[name])[:MAX_SHORTLISTED_FILES]
        if len(likeliest) < len(files) < len(self.open):
            likeliest = [name for name in likeliest if clues[name] >= MIN_CLUE]
        return [name for name in self.open if name in likeliest or name not in self.texts]

    def answering(self) -> list[str]:
        """Returns the open parts that can take examples of the final answer.

        That excludes tool descriptions, parts whose origin takes no examples, and parts for an intermediate step, whose
        metrics read the agent's `data`.
        """
        parts = [part for part in self.open if part not in self.tools and self._takes_examples(part)]
        if len(self.all) == 1:
            return parts
        inner_steps = {self._named_by(name) for name, metric in self.metrics.items() if metric.of.startswith("data")}
        return [part for part in parts if not inner_steps & {part, self.written_name(part)}]

    def _takes_examples(self, name: str) -> bool:
        return name not in self.origins or self.origins[name].takes_examples(self.examples_are_asked_for)

    def _named_by(self, metric: str) -> str | None:
        return named_part(metric, self.metrics[metric], list(dict.fromkeys(map(self.written_name, self.all))))

    def _suspects(self, possible: Sequence[str], failure: CaseResult, edits: Sequence[PartEdit]) -> list[str]:
        """Returns the parts that a failure involves: not a tool that it does not name, nor most files of a folder.

        But the model may have overlooked just such a docstring or file. So once each of the involved parts has been
        edited, a docstring that has not is added. The likeliest other file is added only once those edits stop helping.
        """
        answered = [attempt for attempt in failure.attempts if attempt.usage]
        mentions = " ".join(failure.reasons.values()) + str([attempt.data for attempt in answered])
        called = {call.name for attempt in answered for call in calls_in(attempt.messages)}
        clues = self._clues([name for name in possible if name in self.texts], failure)
        pointed_to = [name for name, weight in clues.most_common(1) if weight >= MIN_CLUE]

        def is_involved(name: str) -> bool:
            if name in self.texts:
                return name in pointed_to
            if name in self.origins and self.origins[name].kind == "tool":
                function = self.origins[name].function
                return function in called or function in mentions
            return name not in self.tools or name in mentions

        involved = list(filter(is_involved, possible))
        edited = {edit.part for edit in edits}
        if edited.issuperset(involved):
            untried = [name for name in possible if name in self.origins and name not in edited]
            stalled = {edit.part for edit in edits if edit.fixes(set(failure.reasons)) <= 0} if clues else set()
            if not stalled.issuperset(involved):
                untried = [name for name in untried if name not in self.texts]
            involved += sorted(untried, key=lambda name: (name in self.texts, -clues[name]))[:1]
        return involved or list(possible)

    def _clues(self, files: Sequence[str], failure: CaseResult) -> Counter[str]:
        """Returns how strongly a failure points to each supporting file: by its name, and by words that only it has."""
        if not files:
            return Counter()
        attempt = failure.worst
        complaint = " ".join([*failure.reasons.values(), failure.case.text]).casefold()
        activity = as_text([attempt.output, attempt.messages, attempt.data]).casefold()
        words = _words(complaint)
        clues: Counter[str] = Counter()
        for name in files:
            path = PurePath(name.casefold())
            stem_words = _words(path.stem)
            clues[name] = min(len(words & self._own_words[name]), MIN_CLUE)
            clues[name] += MIN_CLUE * (bool(stem_words) and stem_words <= words)
            clues[name] += MIN_CLUE * (2 * (path.name in complaint) + (path.name in activity))
        return clues

    @cached_property
    def _own_words(self) -> dict[str, set[str]]:
        """The words of each supporting file that no other has."""
        words_by_file = {name: _words(text.casefold()) for name, text in self.texts.items()}
        counts = Counter(word for words in words_by_file.values() for word in words)
        return {name: {word for word in words if counts[word] == 1} for name, words in words_by_file.items()}


def is_frozen(name: str, settings: SearchSettings) -> bool:
    """Returns whether `search.frozen` lists this part or file, or its folder."""
    return any(belongs_to(name, frozen) for frozen in settings.frozen)


def _words(text: str) -> set[str]:
    """Returns a lower-case text's words of three letters or more, with digits, and its pairs of Chinese characters."""
    return {*re.findall(r"[a-z][a-z\d]{2,}", text), *re.findall(r"(?=([\u4e00-\u9fff]{2}))", text)}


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
        for part in sorted(parts, key=lambda part: part.casefold() != word):
            if word[:STEM_CHARS] == part.casefold()[:STEM_CHARS]:
                return part
    return None
