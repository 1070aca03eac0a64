"""Builds the request for one batch of drafts, and reads the drafts in the reply. `drafting` runs the batches.

A batch's order says how many drafts to write for each cell of the plan. A line of an order, and a line of its reply:

    {"item": 1, "cases": 2, "topic": "refunds", "rule": "Within 30 days", "kind": "borderline", "situations": "day 31"}
    {"item": 1, "input": "bought it 31 days ago, refund?", "tests": "the 30-day limit", "expected": "no"}
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from promptvet.cases.generation.brief import RUBRIC, Brief, block, join_paragraphs, passage_blocks
from promptvet.cases.generation.documents import Passage
from promptvet.cases.generation.plan import KINDS, Cell, CoveragePlan, ReplyObject, choice_in
from promptvet.cases.reading import columns_named
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, is_empty, normal, one_line, quote

Item = TypeVar("Item")

# To prevent repeats, a request lists up to this many existing inputs, each cut to this length.
MAX_TAKEN_INPUTS = 100
MAX_TAKEN_CHARS = 100

OPENING = "Write test cases for an LLM agent. Do not act as the agent."
STYLE = """\
Write each input as a real user would send it, in {language}. Real users are brief more often than not. Some leave \
out capitals and punctuation, make typos, or give details that do not matter, and they seldom use the prompt's own \
words. Vary the length, the tone, the way of starting, and the names, numbers and things that are mentioned. Invent \
all personal data.

Every case must be a situation of its own, never another's paraphrase. It must have one right answer, which a \
careful person could tell from the agent's material and the case alone. Invent no policy. The situations in the \
order are only suggestions, so add your own."""
FROM_EXAMPLES = """\
The examples are real cases. Match their style and their labelling, and do not reword them. If a case of yours is a \
variation on one all the same, add "example": its number."""
FROM_PASSAGES = """\
Base each case on one of the passages, and add "passage": its number. Use as many different passages as you can. \
The user has not seen them. For an input that the passages do not answer, name one that a search might find for it."""


@dataclass(frozen=True)
class Draft:
    """A new test case, as the generator wrote it.

    Attributes:
        values: The input and the other fields, without the answer.
        answer: The expected answer, or a rubric for a judge.
        cell: The cell of the plan that the generator says the draft is for.
        tests: For the reviewer: the rule that the draft tests, and the file and line of its passage.
        example: The id of the train case that the draft is a variation on, if any.
    """

    values: dict[str, Any]
    answer: Any
    cell: Cell | None
    tests: str
    passage: Passage | None
    example: str | None


@dataclass(frozen=True)
class Batch:
    """One request for drafts.

    Attributes:
        number: A serial number. It is in the request, so that otherwise equal batches do not share a cached reply.
        taken: The inputs of earlier drafts, which the generator is told not to repeat.
    """

    brief: Brief
    plan: CoveragePlan
    order: Mapping[Cell, int]
    passages: Sequence[Passage]
    number: int
    taken: Sequence[str]

    @property
    def size(self) -> int:
        """The number of drafts that it asks for."""
        return sum(self.order.values())

    def request(self) -> str:
        order = [_order_line(number, cell, count) for number, (cell, count) in enumerate(self.order.items(), 1)]
        paragraphs = [
            OPENING,
            *self.brief.all_blocks(),
            passage_blocks(self.passages),
            block("users", self.plan.users),
            f"This is batch {self.number}. Write {self.size} cases, as many for each item as this order says:",
            block("order", "\n".join(order)),
            f"The kinds of input:\n{KINDS}",
            STYLE.format(language=self.brief.language),
        ]
        if self.brief.examples:
            paragraphs.append(FROM_EXAMPLES)
        if self.passages:
            paragraphs.append(FROM_PASSAGES)
        if self.taken:
            taken = "\n".join(map(_taken_line, self.taken[-MAX_TAKEN_INPUTS:]))
            paragraphs.append(f"These inputs exist already, so write nothing like them:\n{block('taken', taken)}")
        keys = "\n".join(f'"{name}": {meaning}' for name, meaning in self._keys().items())
        reply_form = "Reply with JSON Lines and nothing else: one object on one line for each case, with these keys."
        return join_paragraphs(*paragraphs, f"{reply_form}\n{keys}")

    def read(self, item: ReplyObject) -> Draft:
        """Returns the draft in one JSON object of the reply. Raises InputError, with the cause, if it is unusable."""
        fields = self.brief.fields
        passage = self._passage(item)
        item = self._answer(item) | item
        if passage and "context" in fields.shown:
            item["context"] = passage.text
        for name in ("input", fields.answer):
            if is_empty(item.get(name)):
                raise InputError(Notice("generate.fault_lacks", field=name))
        if self.brief.is_in_wrong_language(as_text(item["input"])):
            raise InputError(Notice("generate.fault_language", text=quote(item["input"], 60)))
        values = {name: item[name] for name in ("input", *fields.shown, *fields.others) if item.get(name) is not None}
        cell = choice_in(item, "item", list(self.order))
        example = choice_in(item, "example", self.brief.examples)
        planned_rule = (cell.rule or cell.topic) if cell else ""
        tests = [normal(item.get("tests") or planned_rule), passage.place if passage else ""]
        answer = self._as_label(item[fields.answer])
        return Draft(
            values=values,
            answer=answer,
            cell=cell,
            tests=" | ".join(filter(None, tests)),
            passage=passage,
            example=example.id if example else None,
        )

    def _keys(self) -> dict[str, str]:
        """Returns the keys that each draft should have, with their descriptions."""
        fields = self.brief.fields
        shown = dict(fields.shown)
        if self.passages:
            # The passage that a draft names becomes its context.
            shown.pop("context", None)
        return {
            "item": "the number of its item in the order",
            "input": "the user's message, as text",
            **shown,
            **fields.others,
            "tests": "the rule that decides the answer, in a few words, in the prompt's language",
            fields.answer: answer_form(self.brief, self.plan),
        }

    def _passage(self, item: ReplyObject) -> Passage | None:
        """Returns the passage that a draft names by number, or else the only passage that contains its `context`."""
        if passage := choice_in(item, "passage", self.passages):
            return passage
        if "context" not in self.brief.fields.shown:
            return None
        context = normal(item.get("context") or "")
        quoted = [passage for passage in self.passages if context in passage.text]
        return quoted[0] if len(quoted) == 1 else None

    def _answer(self, item: ReplyObject) -> ReplyObject:
        """Returns `{answer key: answer}`, whichever key the generator used, or `{}` if the object has no answer.

        If a rubric was asked for and the generator gave an answer instead, the answer is turned into a rubric.
        """
        answers = [item[key] for key in columns_named(item, self.brief.answer_keys) if not is_empty(item[key])]
        if not answers:
            return {}
        if self.brief.fields.answer == RUBRIC:
            return {RUBRIC: f"It agrees with this answer: {as_text(answers[0])}"}
        return {self.brief.fields.answer: answers[0]}

    def _as_label(self, answer: Any) -> Any:
        """Returns the answer with the plan's spelling. Raises InputError if the plan has labels and this is not one."""
        labels = {label.casefold(): label for label in self.plan.labels}
        if not labels or isinstance(answer, (list, dict)):
            return answer
        key = normal(answer, ignore_case=True)
        if key not in labels:
            raise InputError(Notice("generate.fault_label", answer=quote(answer)))
        return labels[key]


def answer_form(brief: Brief, plan: CoveragePlan) -> str:
    """Returns the description of the answer that the generator gets, with the labels if there are any."""
    if plan.labels:
        return f"{brief.fields.answer_form}. The labels are: {as_text(plan.labels)}"
    return brief.fields.answer_form


def orders(allotted: Mapping[Cell, int], max_size: int) -> list[Counter[Cell]]:
    """Divides the allotted counts into one order for each batch.

    A topic's cases stay together, because the generator can avoid repeating itself only within a batch.
    """
    cells = [cell for cell, count in allotted.items() for _ in range(count)]
    return [Counter(chunk) for chunk in even_chunks(cells, max_size)]


def even_chunks(items: Sequence[Item], max_size: int) -> list[Sequence[Item]]:
    """Returns the items in as few chunks as `max_size` allows, whose sizes differ by at most one."""
    count = math.ceil(len(items) / max_size)
    return [items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count)]


def _order_line(number: int, cell: Cell, count: int) -> str:
    wanted = {"topic": cell.topic, "rule": cell.rule, "kind": cell.kind, "situations": cell.ideas}
    return as_text({"item": number, "cases": count} | wanted)


def _taken_line(text: str) -> str:
    """Returns the start of an input as a JSON string."""
    return as_text([one_line(text)[:MAX_TAKEN_CHARS]])[1:-1]
