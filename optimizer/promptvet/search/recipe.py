"""A candidate in pieces, so that a child can change one of them and gains can be combined."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content, fields, fill
from promptvet_metrics.records import Case, Message
from promptvet_metrics.values import is_chinese


@dataclass(frozen=True)
class Example:
    case: Case
    answer: str

    def __hash__(self) -> int:
        return hash(self.case.id)


@dataclass(frozen=True)
class Part:
    """One prompt part: what the user or a rewrite wrote, and what the search added to it."""

    base: Content
    rules: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()

    @property
    def instruction(self) -> str:
        """The whole of a text prompt; the first message of a chat prompt."""
        return self.base if isinstance(self.base, str) else str(self.base[0]["content"])

    @property
    def instruction_with_rules(self) -> str:
        return _insert(self.instruction, "\n".join(self.rules)) if self.rules else self.instruction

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
            asks = [index for index, each in enumerate(content) if "input" in fields(each["content"])]
            if not asks:
                return content + self._turns("{{input}}")
            if content[asks[0]]["role"] == "user":
                return content[: asks[0]] + self._turns(content[asks[0]]["content"]) + content[asks[0] :]
        return self.rewritten(_insert(text, "\n" + self._examples_text())).base

    def _turns(self, template: str) -> list[Message]:
        """A user turn and an answer for each example. The user turn has the same template as the real input."""
        return [
            {"role": role, "content": content}
            for each in self.examples
            for role, content in (("user", fill(template, each.case)), ("assistant", each.answer))
        ]

    def _examples_text(self) -> str:
        chinese = is_chinese(self.instruction)
        heading, asked, answered = ("示例：", "输入：", "输出：") if chinese else ("Examples:", "Input: ", "Output: ")
        blocks = [f"{asked}{each.case.text}\n{answered}{each.answer}" for each in self.examples]
        # A text file's carriage returns do not survive being read back.
        return re.sub(r"\r\n?", "\n", "\n\n".join([heading, *blocks]))


def _insert(text: str, addition: str) -> str:
    """At the end of the text, or before the paragraph that holds the input."""
    paragraphs = text.split("\n\n")
    for index, paragraph in enumerate(paragraphs):
        if "input" in fields(paragraph):
            return "\n\n".join([*paragraphs[:index], addition.strip(), *paragraphs[index:]])
    body = text.rstrip("\n")
    return f"{body}\n{addition}{text[len(body) :]}"


@dataclass(frozen=True)
class Recipe:
    parts: dict[str, Part]
    model: str | None
    params: dict[str, Any]

    @classmethod
    def of(cls, candidate: Candidate) -> "Recipe":
        return cls({name: Part(each) for name, each in candidate.prompts.items()}, candidate.model, candidate.params)

    def with_part(self, name: str, part: Part) -> "Recipe":
        return replace(self, parts=self.parts | {name: part})

    @cached_property
    def candidate(self) -> Candidate:
        return Candidate({name: part.build() for name, part in self.parts.items()}, self.model, self.params)

    @property
    def wording(self) -> str:
        """All of the text but the examples."""
        bare = {name: replace(part, examples=()) for name, part in self.parts.items()}
        return replace(self, parts=bare).candidate.text
