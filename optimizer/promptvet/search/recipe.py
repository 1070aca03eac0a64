"""A candidate in pieces, so that a child can change one of them and gains can be combined."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content, literal_text
from promptvet.prompts.syntax import PLAIN, Syntax, TemplateFault
from promptvet.search.placement import holds_input, inserted
from promptvet_metrics.records import Case, Message
from promptvet_metrics.values import is_chinese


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
