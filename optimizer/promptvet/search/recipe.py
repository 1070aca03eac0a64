"""A candidate in pieces, so that a child can change one of them, and its record as a trial."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from promptvet.config.prompts import Candidate, Content, literal_text
from promptvet.config.templates import PLAIN, Syntax, TemplateFault
from promptvet.records import Evaluation
from promptvet_metrics import Case
from promptvet_metrics.records import Message
from promptvet_metrics.values import is_chinese

_CLOSING_MARKS = re.compile(r"""\s*(?:</[\w-]+>|["'`”」]*)\s*""")
_LEAD_IN = re.compile(r"""(?:.*[:：]\**|#+ .*|<[\w-]+[^<>]*>|【.*】|\[.*\]|["`=-]{3,}.*|)\s*""")
_BLOCK_START = re.compile(r"\{%[-+]?\s*(?:for|if|macro|block|with|filter|call|raw)\b")
_BLOCK_END = re.compile(r"\{%[-+]?\s*end")


def inserted(text: str, addition: str, syntax: Syntax) -> str:
    """`addition` stays plain text."""
    lines = list(_lines(text, syntax))
    for index, line in enumerate(lines):
        before, after = "".join(lines[:index]), "".join(lines[index + 1 :])
        # A slot near the top, such as today's date, is part of the instruction.
        if holds_input(line, syntax) or (_ends_in_a_slot(line, syntax) and 2 * len(before + line) >= len(after)):
            while index and _LEAD_IN.fullmatch(lines[index - 1]):
                index -= 1
            parts = "".join(lines[:index]).rstrip("\n"), syntax.escape(addition.strip()), "".join(lines[index:])
            return "\n\n".join(each.lstrip("\n") if number else each for number, each in enumerate(parts) if each)
    body = text.rstrip("\n")
    return f"{body}\n{syntax.escape(addition)}{text[len(body) :]}"


def holds_input(text: str, syntax: Syntax) -> bool:
    """A rewrite that does not parse is still built, for the guards to turn away."""
    return syntax.parses(text) and "input" in syntax.fields(text)


def _ends_in_a_slot(line: str, syntax: Syntax) -> bool:
    slots = syntax.slots(line).values() if syntax.parses(line) else ()
    tails = [line.rpartition(slot)[2] for slot in slots]
    return any(_CLOSING_MARKS.fullmatch(each) for each in tails) or "{% for" in line.replace("{%-", "{%")


def _lines(text: str, syntax: Syntax) -> Iterator[str]:
    """A template's `if` or `for` block is one line, so that every case sees an addition, and sees it once."""
    pending = ""
    for line in text.splitlines(keepends=True):
        pending += line
        if len(_BLOCK_START.findall(pending)) <= len(_BLOCK_END.findall(pending)) and syntax.parses(pending):
            yield pending
            pending = ""
    if pending:
        yield pending


@dataclass(frozen=True)
class Example:
    """`given` are the case's other fields that its answer rests on, such as a passage."""

    case: Case
    answer: str
    given: Mapping[str, str] = field(default_factory=dict)

    def given_text(self, shown_elsewhere: Collection[str] = ()) -> str:
        return "".join(f"{name}: {text}\n" for name, text in self.given.items() if name not in shown_elsewhere)

    def __hash__(self) -> int:
        return hash(self.case.id)


@dataclass(frozen=True)
class Part:
    """One prompt part: what the user or a rewrite wrote, and what the search added to it."""

    base: Content
    rules: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    syntax: Syntax = PLAIN

    @property
    def instruction(self) -> str:
        """The whole of a text prompt; the first message of a chat prompt."""
        return self.base if isinstance(self.base, str) else str(self.base[0]["content"])

    @property
    def instruction_with_rules(self) -> str:
        return inserted(self.instruction, "\n".join(self.rules), self.syntax) if self.rules else self.instruction

    def rewritten(self, instruction: str) -> "Part":
        if isinstance(self.base, str):
            return replace(self, base=instruction)
        return replace(self, base=[{**self.base[0], "content": instruction}, *self.base[1:]])

    def build(self) -> Content:
        """The instruction comes once, before the examples. Repeating it after them ruined a small model's score."""
        text = self.instruction_with_rules
        content = self.rewritten(text).base
        if not self.examples:
            return content
        if isinstance(content, list):
            asks = [index for index, each in enumerate(content) if holds_input(each["content"], self.syntax)]
            if not asks:
                return content + self._turns(None)
            if content[asks[0]]["role"] == "user":
                # The user's own agent may fill this turn with things that no case has.
                with suppress(TemplateFault):
                    return content[: asks[0]] + self._turns(content[asks[0]]["content"]) + content[asks[0] :]
        return self.rewritten(inserted(text, "\n" + self._examples_text(), self.syntax)).base

    def _turns(self, template: str | None) -> list[Message]:
        """A user turn and an answer for each example. The user turn has the same template as the real input."""
        filled = self.syntax.fields(template or "")
        return [
            {"role": role, "content": self.syntax.escape(content)}
            for each in self.examples
            for role, content in (
                (
                    "user",
                    each.given_text(filled) + (self.syntax.fill(template, each.case) if template else each.case.text),
                ),
                ("assistant", each.answer),
            )
        ]

    def _examples_text(self) -> str:
        chinese = is_chinese(self.instruction)
        heading, asked, answered = ("示例：", "输入：", "输出：") if chinese else ("Examples:", "Input: ", "Output: ")
        blocks = [f"{each.given_text()}{asked}{each.case.text}\n{answered}{each.answer}" for each in self.examples]
        # A text file's carriage returns do not survive being read back.
        return re.sub(r"\r\n?", "\n", "\n\n".join([heading, *blocks]))


@dataclass(frozen=True)
class Recipe:
    parts: dict[str, Part]
    model: str | None
    params: dict[str, Any]

    @classmethod
    def of(cls, candidate: Candidate, syntax: Syntax = PLAIN) -> "Recipe":
        parts = {name: Part(each, syntax=syntax) for name, each in candidate.prompts.items()}
        return cls(parts, candidate.model, candidate.params)

    def with_part(self, name: str, part: Part) -> "Recipe":
        return replace(self, parts=self.parts | {name: part})

    def without_examples(self) -> "Recipe":
        return replace(self, parts={name: replace(part, examples=()) for name, part in self.parts.items()})

    @cached_property
    def candidate(self) -> Candidate:
        return Candidate({name: part.build() for name, part in self.parts.items()}, self.model, self.params)

    @property
    def wording(self) -> str:
        """All of the text but the examples, as the model reads it."""
        bare = self.without_examples().parts.values()
        return "\n".join(literal_text([part.build()], part.syntax) for part in bare)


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
