"""A candidate as the search holds it: a `Recipe` of pieces, which is first a `Proposal` and then a `Trial`.

A recipe keeps each part's instruction, rules and examples apart, so that a child can change just one of them.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from promptvet.config.prompts import Candidate, Content, literal_text
from promptvet.config.templates import PLAIN, Syntax, TemplateFault
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet_metrics import Case
from promptvet_metrics.records import Message, is_chinese

# What may follow a slot that still ends its line: a closing tag, or quotation marks.
_CLOSING_MARKS = re.compile(r"""\s*(?:</[\w-]+>|["'`”」]*)\s*""")
# A line that introduces what follows it: a label with a colon, a heading, an opening tag or fence, or a blank line.
_LEAD_IN = re.compile(r"""(?:.*[:：]\**|#+ .*|<[\w-]+[^<>]*>|【.*】|\[.*\]|["`=-]{3,}.*|)\s*""")
_BLOCK_START = re.compile(r"\{%[-+]?\s*(?:for|if|macro|block|with|filter|call|raw)\b")
_BLOCK_END = re.compile(r"\{%[-+]?\s*end")


@dataclass(frozen=True)
class Example:
    """A train case as a few-shot example. `given` are its other fields that the answer rests on, such as a passage."""

    case: Case
    answer: str
    given: Mapping[str, str] = field(default_factory=dict)

    def given_text(self, shown_elsewhere: Collection[str] = ()) -> str:
        """Returns the given fields, a line each."""
        return "".join(f"{name}: {text}\n" for name, text in self.given.items() if name not in shown_elsewhere)

    def __hash__(self) -> int:
        return hash(self.case.id)


@dataclass(frozen=True)
class Part:
    """One prompt part: the `base` that the user or a rewrite wrote, and the `rules` and `examples` added to it."""

    base: Content
    rules: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    syntax: Syntax = PLAIN

    @property
    def instruction(self) -> str:
        """The whole of a text prompt, or the first message of a chat prompt."""
        return self.base if isinstance(self.base, str) else str(self.base[0]["content"])

    @property
    def instruction_with_rules(self) -> str:
        """The instruction with the added rules in their place."""
        if not self.rules:
            return self.instruction
        return add_to_instruction(self.instruction, "\n".join(self.rules), self.syntax)

    def rewritten(self, instruction: str) -> "Part":
        """Returns the same part with another instruction."""
        if isinstance(self.base, str):
            return replace(self, base=instruction)
        return replace(self, base=[{**self.base[0], "content": instruction}, *self.base[1:]])

    def build(self) -> Content:
        """Returns the part as the agent gets it. Examples are chat turns where they can be, and else text.

        The instruction comes once, before the examples. Repeating it after them ruined a small model's score.
        """
        instruction = self.instruction_with_rules
        content = self.rewritten(instruction).base
        if not self.examples:
            return content
        if isinstance(content, list) and (messages := self._with_example_turns(content)):
            return messages
        return self.rewritten(add_to_instruction(instruction, "\n" + self._examples_text(), self.syntax)).base

    def _with_example_turns(self, messages: list[Message]) -> list[Message] | None:
        """Returns a chat prompt with the examples before the input's turn, or None if they cannot go there."""
        input_turns = [index for index, message in enumerate(messages) if _holds_input(message["content"], self.syntax)]
        if not input_turns:
            return messages + self._example_turns(template=None)
        index = input_turns[0]
        if messages[index]["role"] == "user":
            # The user's own agent may fill this turn with things that no case has.
            with suppress(TemplateFault):
                return messages[:index] + self._example_turns(messages[index]["content"]) + messages[index:]
        return None

    def _example_turns(self, template: str | None) -> list[Message]:
        """Returns a user turn and an answer for each example. The user turn has the same template as the real input."""
        filled_fields = self.syntax.fields(template or "")
        turns: list[Message] = []
        for example in self.examples:
            question = self.syntax.fill(template, example.case) if template else example.case.text
            turns.append({"role": "user", "content": self.syntax.escape(example.given_text(filled_fields) + question)})
            turns.append({"role": "assistant", "content": self.syntax.escape(example.answer)})
        return turns

    def _examples_text(self) -> str:
        if is_chinese(self.instruction):
            heading, input_label, output_label = "示例：", "输入：", "输出："
        else:
            heading, input_label, output_label = "Examples:", "Input: ", "Output: "
        blocks = [
            f"{example.given_text()}{input_label}{example.case.text}\n{output_label}{example.answer}"
            for example in self.examples
        ]
        # A text file's carriage returns do not survive being read back.
        return re.sub(r"\r\n?", "\n", "\n\n".join([heading, *blocks]))


@dataclass(frozen=True)
class Recipe:
    """A candidate in pieces: its prompt parts by name, its model's alias, and its parameters."""

    parts: dict[str, Part]
    model: str | None
    params: dict[str, Any]

    @classmethod
    def of(cls, candidate: Candidate, syntax: Syntax = PLAIN) -> "Recipe":
        """Returns the recipe of a candidate to which nothing has been added."""
        parts = {name: Part(content, syntax=syntax) for name, content in candidate.prompts.items()}
        return cls(parts, candidate.model, candidate.params)

    @cached_property
    def candidate(self) -> Candidate:
        """The candidate that the pieces make."""
        return Candidate({name: part.build() for name, part in self.parts.items()}, self.model, self.params)

    @property
    def wording(self) -> str:
        """All of the text but the examples, as the model reads it."""
        parts = self.without_examples().parts.values()
        return "\n".join(literal_text([part.build()], part.syntax) for part in parts)

    def with_part(self, name: str, part: Part) -> "Recipe":
        """Returns the same recipe with one part replaced."""
        return replace(self, parts=self.parts | {name: part})

    def without_examples(self) -> "Recipe":
        """Returns the same recipe with no examples in any part."""
        return replace(self, parts={name: replace(part, examples=()) for name, part in self.parts.items()})

    def fitted_to(self, max_chars: float) -> "Recipe":
        """Returns the recipe without its last examples, so that its prompt is short enough or has none left."""
        recipe = self
        while len(recipe.candidate.text) > max_chars and any(part.examples for part in recipe.parts.values()):
            name, part = max(recipe.parts.items(), key=lambda named: len(named[1].examples))
            recipe = recipe.with_part(name, replace(part, examples=part.examples[:-1]))
        return recipe


@dataclass(frozen=True)
class Insight:
    """What the proposer model said with its instruction. `suspects` are its doubts about labels, by case id."""

    findings: str
    suspects: Mapping[str, str]


@dataclass(frozen=True)
class Proposal:
    """A new candidate, and what `change` it makes to its parent. With no recipe, `change` says what went wrong.

    `change` is a notice, unless it is someone else's words: the name of a user's variant, or what the proposer wrote.
    """

    recipe: Recipe | None
    change: str
    insight: Insight | None = None

    @classmethod
    def refused(cls, why: Notice, change: str) -> "Proposal":
        """Returns what is left of a proposal that a guard refused: why, and what it would have changed."""
        return cls(None, Notice("trial.why_refused", why=why, change=change))


@dataclass(eq=False)
class Trial:
    """A candidate that the guards admitted, with its results so far and what became of it."""

    number: int
    recipe: Recipe
    proposer: str
    change: str
    """What it changes in its parent, as its `Proposal` says."""
    parent: int | None
    """The number of the trial that it was made from. The baseline has none."""
    example_ids: frozenset[str]
    """The train cases that its prompt shows the model."""
    evaluation: Evaluation
    state: Literal["racing", "paused", "dropped", "kept"] = "racing"
    """A trial that is `paused` may yet race again."""
    why: str = ""
    """Why it was paused, dropped or kept."""
    insight: Insight | None = None
    """None unless the proposer model wrote it."""

    @property
    def scored_ids(self) -> Collection[str]:
        """The train cases that it has been scored on, in that order."""
        return self.evaluation.results.keys()


def examples_change(count: int) -> Notice:
    """Returns the `change` of a proposal that shows so many examples."""
    return Notice("trial.change_example") if count == 1 else Notice("trial.change_examples", count=count)


def combined_change(changes: Sequence[str]) -> str:
    """Returns the `change` of a proposal that makes all of these."""
    return changes[0] if len(changes) == 1 else Notice("trial.change_list", changes=list(changes))


def add_to_instruction(text: str, addition: str, syntax: Syntax) -> str:
    """Returns a template with plain text added after its instruction, and before the input or other material."""
    lines = list(_lines_and_blocks(text, syntax))
    start = _start_of_material(lines, syntax)
    if start is None:
        body = text.rstrip("\n")
        return f"{body}\n{syntax.escape(addition)}{text[len(body) :]}"
    instruction = "".join(lines[:start]).rstrip("\n")
    material = "".join(lines[start:]).lstrip("\n")
    return "\n\n".join(filter(None, [instruction, syntax.escape(addition.strip()), material]))


def _start_of_material(lines: Sequence[str], syntax: Syntax) -> int | None:
    """Returns the first line of what a case fills in, with the heading that introduces it. None if there is none."""
    for index, line in enumerate(lines):
        # A slot near the top, such as today's date, is part of the instruction.
        is_near_the_top = 2 * sum(map(len, lines[: index + 1])) < sum(map(len, lines[index + 1 :]))
        if _holds_input(line, syntax) or (_ends_in_a_slot(line, syntax) and not is_near_the_top):
            while index and _LEAD_IN.fullmatch(lines[index - 1]):
                index -= 1
            return index
    return None


def _holds_input(text: str, syntax: Syntax) -> bool:
    # A rewrite that does not parse is still built, for the guards to refuse.
    return syntax.parses(text) and "input" in syntax.fields(text)


def _ends_in_a_slot(line: str, syntax: Syntax) -> bool:
    slots = syntax.slots(line).values() if syntax.parses(line) else ()
    tails = [line.rpartition(slot)[2] for slot in slots]
    return any(_CLOSING_MARKS.fullmatch(tail) for tail in tails) or "{% for" in line.replace("{%-", "{%")


def _lines_and_blocks(text: str, syntax: Syntax) -> Iterator[str]:
    """Yields a template's lines. An `if` or `for` block is one, so that every case sees an addition exactly once."""
    pending = ""
    for line in text.splitlines(keepends=True):
        pending += line
        if len(_BLOCK_START.findall(pending)) <= len(_BLOCK_END.findall(pending)) and syntax.parses(pending):
            yield pending
            pending = ""
    if pending:
        yield pending
