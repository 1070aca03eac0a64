"""How the search represents a candidate, and where it inserts new text into a prompt.

A prompt has one or more named parts, such as a system prompt and a tool's description. A `Recipe` stores each part's
instruction, added rules and few-shot examples separately, so that a proposer can change just one of them. A proposer
wraps a new recipe in a `Proposal`. If that passes the guards (the validity checks in `scorer.py`), it becomes a
`Trial`, which collects scores.

The last section, from `add_to_instruction`, holds the heuristics that place added text in a template.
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
from promptvet.records import Evaluation, ExampleBlock
from promptvet.search.origins import Origin, split_at_sections, split_front_matter, with_margin, without_margin
from promptvet_metrics import Case
from promptvet_metrics.records import Message, is_chinese


@dataclass(frozen=True)
class Example:
    """A train case used as a few-shot example. `given` holds other fields that the answer needs, such as a passage."""

    case: Case
    answer: str
    given: Mapping[str, str] = field(default_factory=dict)

    def given_text(self, shown_elsewhere: Collection[str] = ()) -> str:
        """Returns a "name: text" line for each given field, except the fields that are `shown_elsewhere`."""
        return "".join(f"{name}: {text}\n" for name, text in self.given.items() if name not in shown_elsewhere)

    def __hash__(self) -> int:
        return hash(self.case.id)


@dataclass(frozen=True)
class Part:
    """One prompt part: the `base` text that the user or a rewrite wrote, plus added `rules` and `examples`.

    With the base "Route the ticket.", one rule and one example, `build` returns:

        Route the ticket.
        Refunds go to billing.

        Examples:

        Input: I was charged twice.
        Output: billing
    """

    base: Content
    rules: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    syntax: Syntax = PLAIN
    origin: Origin | None = None

    @property
    def kind(self) -> str:
        """The kind of its origin, or "" for an ordinary prompt file."""
        return self.origin.kind if self.origin else ""

    @property
    def instruction(self) -> str:
        """The whole of a text prompt, or the first message of a chat prompt. A docstring comes without its margin."""
        if not isinstance(self.base, str):
            return str(self.base[0]["content"])
        return without_margin(self.base) if self.origin and self.origin.margin is not None else self.base

    @property
    def instruction_with_rules(self) -> str:
        """The instruction with the added rules in their place."""
        if not self.rules:
            return self.instruction
        if self.kind == "description" and "\n" not in self.instruction:
            space = "" if is_chinese(self.instruction) else " "
            return space.join([self.instruction, *map(self.syntax.escape, self.rules)])
        return self._with_added(self.instruction, "\n".join(self.rules))

    def rewritten(self, instruction: str) -> "Part":
        """Returns the same part with another instruction."""
        return replace(self, base=self._content_with(instruction))

    def build(self) -> Content:
        """Returns the text or messages that the agent gets. Examples become chat turns where possible, or else text.

        The instruction comes once, before the examples. Repeating it after them ruined a small model's score.
        """
        instruction = self.instruction_with_rules
        content = self._content_with(instruction)
        if not self.examples:
            return content
        if isinstance(content, list) and (messages := self._with_example_turns(content)):
            return messages
        return self._content_with(self._with_added(instruction, "\n" + self._examples_text()))

    def example_block(self) -> ExampleBlock | None:
        """Returns where `build` puts the examples. None if there are none, or if they become chat turns."""
        built = self.build()
        if not self.examples or (isinstance(built, list) and len(built) > len(self.base)):
            return None
        marked = self._content_with(self._with_added(self.instruction_with_rules, "\n\0"))
        text, marked_text = (part if isinstance(part, str) else str(part[0]["content"]) for part in (built, marked))
        head, _, tail = marked_text.rpartition("\0")
        return ExampleBlock(len(head.rstrip()), len(text) - len(tail), len(self.examples))

    def _with_added(self, text: str, addition: str) -> str:
        """Inserts plain text: below a file's front matter, and above a docstring's sections, such as "Args:"."""
        if self.origin and self.origin.margin is not None:
            description, sections = split_at_sections(text)
            paragraphs = [description.strip(), self.syntax.escape(addition.strip()), sections]
            return "\n\n".join(filter(None, paragraphs))
        if self.origin and self.origin.is_instructions:
            front_matter, body = split_front_matter(text)
            return front_matter + add_to_instruction(body, addition, self.syntax)
        return add_to_instruction(text, addition, self.syntax)

    def _content_with(self, instruction: str) -> Content:
        """Returns `base` with its instruction replaced. A chat prompt keeps its later messages."""
        if not isinstance(self.base, str):
            return [{**self.base[0], "content": instruction}, *self.base[1:]]
        if self.origin and self.origin.margin is not None:
            return with_margin(instruction, self.base, self.origin.margin)
        return instruction

    def _with_example_turns(self, messages: list[Message]) -> list[Message] | None:
        """Returns the messages with example turns inserted before the message that holds the case's input.

        Returns None if that message is not a user message, or if an example cannot fill its template.
        """
        input_turns = [index for index, message in enumerate(messages) if _holds_input(message["content"], self.syntax)]
        if not input_turns:
            return messages + self._example_turns(template=None)
        index = input_turns[0]
        if messages[index]["role"] == "user":
            # The user's own agent may fill this template with variables that no case has.
            with suppress(TemplateFault):
                return messages[:index] + self._example_turns(messages[index]["content"]) + messages[index:]
        return None

    def _example_turns(self, template: str | None) -> list[Message]:
        """Returns a user and an assistant message for each example. `template` is that of the real input's message."""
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
    """A candidate in editable form: its prompt parts by name, its model's alias, and its model parameters."""

    parts: dict[str, Part]
    model: str | None
    params: dict[str, Any]
    code: str = ""
    """The hash of the agent's code, which the search never changes."""

    @classmethod
    def of(cls, candidate: Candidate, syntax: Syntax = PLAIN, origins: Mapping[str, Origin] | None = None) -> "Recipe":
        """Returns the recipe of an existing candidate, with no added rules or examples."""
        parts = {}
        for name, content in candidate.prompts.items():
            origin = origins.get(name) if origins else None
            parts[name] = Part(content, syntax=origin.syntax if origin else syntax, origin=origin)
        return cls(parts, candidate.model, candidate.params, candidate.code)

    @cached_property
    def candidate(self) -> Candidate:
        """The runnable candidate, with every part built."""
        prompts = {name: part.build() for name, part in self.parts.items()}
        return Candidate(prompts, self.model, self.params, code=self.code)

    @cached_property
    def wording(self) -> str:
        """The prompt's fixed text: the instructions and rules of all parts, without examples or placeholders."""
        parts = self.without_examples().parts.values()
        return "\n".join(literal_text([part.build()], part.syntax) for part in parts)

    def with_part(self, name: str, part: Part) -> "Recipe":
        """Returns the same recipe with one part replaced."""
        return replace(self, parts=self.parts | {name: part})

    def without_examples(self) -> "Recipe":
        """Returns the same recipe with no examples in any part."""
        return replace(self, parts={name: replace(part, examples=()) for name, part in self.parts.items()})

    def fitted_to(self, max_chars: float) -> "Recipe":
        """Returns the recipe with examples dropped from the end, until the prompt fits `max_chars` or has none left."""
        recipe = self
        while len(recipe.candidate.text) > max_chars and any(part.examples for part in recipe.parts.values()):
            name, part = max(recipe.parts.items(), key=lambda named: len(named[1].examples))
            recipe = recipe.with_part(name, replace(part, examples=part.examples[:-1]))
        return recipe


@dataclass(frozen=True)
class Insight:
    """The comments that the proposer model (the LLM that rewrites prompts) sent along with a new instruction.

    `findings` is what it learned from the cases. `suspects` says, by case id, why it doubts an expected answer.
    `read_ids` are the train cases that it could read.
    """

    findings: str
    suspects: Mapping[str, str]
    read_ids: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Proposal:
    """A proposer's result: a new candidate, or a failure to make one.

    With a `recipe`, `change` describes how it differs from its parent. Without one, `change` says what went wrong.

    `change` is usually a `Notice`, a subclass of `str` that can be translated. It is plain text where it quotes someone
    else: the name of a user's variant, or what the proposer model wrote.
    """

    recipe: Recipe | None
    change: str
    insight: Insight | None = None

    @classmethod
    def refused(cls, why: Notice, change: str) -> "Proposal":
        """Returns a failed proposal that says why a guard refused it, and what it would have changed."""
        return cls(None, Notice("trial.why_refused", why=why, change=change))


@dataclass(eq=False)
class Trial:
    """A candidate that passed the guards, with its results so far and its state in the search."""

    number: int
    recipe: Recipe
    proposer: str
    change: str
    """How the trial differs from its parent."""
    parent: int | None
    """The number of the trial that this one was derived from. None for the baseline."""
    example_ids: frozenset[str]
    """The train cases that appear in the prompt. Scores on them are ignored, as the model was shown the answers."""
    evaluation: Evaluation
    state: Literal["racing", "paused", "dropped", "kept"] = "racing"
    """`racing`: being scored. `paused`: set aside, but may race again. `dropped`: lost. `kept`: is or was the best."""
    why: str = ""
    """Why the trial was paused, dropped or kept."""
    insight: Insight | None = None
    """None unless the proposer model wrote this trial's instruction."""
    read_ids: frozenset[str] = frozenset()
    """The train cases that the proposer model could read when it wrote this trial or any of its ancestors."""
    why_refuted: Notice | None = None
    """What `Task.why_refuted` said, once the trial was scored on all the cases of the best so far."""

    @property
    def scored_ids(self) -> Collection[str]:
        """The ids of the train cases scored so far, in the order of scoring."""
        return self.evaluation.results.keys()


def examples_change(count: int) -> Notice:
    """Returns the description of a proposal that adds `count` examples."""
    return Notice("trial.change_example") if count == 1 else Notice("trial.change_examples", count=count)


def combined_change(changes: Sequence[str]) -> str:
    """Returns one description for a proposal that makes several changes."""
    return changes[0] if len(changes) == 1 else Notice("trial.change_list", changes=list(changes))


# Placing added text in a template. A slot is a placeholder, such as `{{input}}`. The material is the section that each
# case fills in, such as the input or a retrieved passage.

# What may follow a slot that still counts as the end of its line: a closing tag, or quotation marks.
_CLOSING_MARKS = re.compile(r"""\s*(?:</[\w-]+>|["'`”」]*)\s*""")
# A line that introduces what follows it: a label with a colon, a heading, an opening tag or fence, or a blank line.
_LEAD_IN = re.compile(r"""(?:.*[:：]\**|#+ .*|<[\w-]+[^<>]*>|【.*】|\[.*\]|["`=-]{3,}.*|)\s*""")
# The Jinja tags that open and close a block.
_BLOCK_START = re.compile(r"\{%[-+]?\s*(?:for|if|macro|block|with|filter|call|raw)\b")
_BLOCK_END = re.compile(r"\{%[-+]?\s*end")
# A line is near the top if the text after it is more than this many times as long as the text up to its end.
_NEAR_TOP_RATIO = 2


def add_to_instruction(text: str, addition: str, syntax: Syntax) -> str:
    """Inserts plain text into a template, after the instruction and before the material, or else at the end.

    Before:                 After adding "Be brief.":

    Route the ticket.       Route the ticket.
    Ticket:
    {{input}}               Be brief.

                            Ticket:
                            {{input}}
    """
    lines = list(_lines_and_blocks(text, syntax))
    start = _start_of_material(lines, syntax)
    if start is None:
        body = text.rstrip("\n")
        return f"{body}\n{syntax.escape(addition)}{text[len(body) :]}"
    instruction = "".join(lines[:start]).rstrip("\n")
    material = "".join(lines[start:]).lstrip("\n")
    return "\n\n".join(filter(None, [instruction, syntax.escape(addition.strip()), material]))


def _start_of_material(lines: Sequence[str], syntax: Syntax) -> int | None:
    """Returns the index of the line where the material starts, counting its heading. None if there is no material."""
    total_chars = sum(map(len, lines))
    chars_so_far = 0
    for index, line in enumerate(lines):
        chars_so_far += len(line)
        chars_after = total_chars - chars_so_far
        # A slot near the top, such as today's date, is part of the instruction.
        is_near_the_top = chars_after > _NEAR_TOP_RATIO * chars_so_far
        if _holds_input(line, syntax) or (_ends_in_a_slot(line, syntax) and not is_near_the_top):
            while index and _LEAD_IN.fullmatch(lines[index - 1]):
                index -= 1
            return index
    return None


def _holds_input(text: str, syntax: Syntax) -> bool:
    # A rewrite with a syntax error must not raise here: it is built anyway, and the guards then refuse it.
    return syntax.parses(text) and "input" in syntax.fields(text)


def _ends_in_a_slot(line: str, syntax: Syntax) -> bool:
    """Returns whether a line looks like material: it ends in a slot, as "Context: {{context}}" does, or is a loop."""
    slots = syntax.slots(line).values() if syntax.parses(line) else ()
    tails = [line.rpartition(slot)[2] for slot in slots]
    return any(_CLOSING_MARKS.fullmatch(tail) for tail in tails) or "{% for" in line.replace("{%-", "{%")


def _lines_and_blocks(text: str, syntax: Syntax) -> Iterator[str]:
    """Yields a template's lines, but each Jinja block, such as an `if` or a `for`, as a single item.

    Text is thus never added inside a block, where a case could see it twice or not at all.
    """
    pending = ""
    for line in text.splitlines(keepends=True):
        pending += line
        if len(_BLOCK_START.findall(pending)) <= len(_BLOCK_END.findall(pending)) and syntax.parses(pending):
            yield pending
            pending = ""
    if pending:
        yield pending
