"""Asks for a batch of cases, and reads the drafts in the reply."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from promptvet.cases.generation.brief import RUBRIC, Brief, Passage, block, listed, request
from promptvet.cases.generation.plan import KINDS, Cell, Found, Plan, number_in
from promptvet.cases.reading import named
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.values import as_text, is_empty, normal, one_line, quote

Item = TypeVar("Item")

MOST_TAKEN = 100
TAKEN_CHARS = 100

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
    """`values` are the input and the other fields. `example` is the id of the train case that it varies."""

    values: dict[str, Any]
    answer: Any
    cell: Cell | None
    tests: str
    passage: Passage | None
    example: str | None


@dataclass(frozen=True)
class Batch:
    """`number` tells it from the other batches. `taken` are inputs that exist already."""

    brief: Brief
    plan: Plan
    order: Mapping[Cell, int]
    passages: Sequence[Passage]
    number: int
    taken: Sequence[str]

    @property
    def size(self) -> int:
        return sum(self.order.values())

    def request(self) -> str:
        brief = self.brief
        order = [
            as_text(
                {"item": n, "cases": count, "topic": c.topic, "rule": c.rule, "kind": c.kind, "situations": c.ideas}
            )
            for n, (c, count) in enumerate(self.order.items(), 1)
        ]
        taken = "\n".join(as_text([one_line(each)[:TAKEN_CHARS]])[1:-1] for each in self.taken[-MOST_TAKEN:])
        return request(
            OPENING,
            *brief.in_full(),
            listed(self.passages),
            block("users", self.plan.users),
            f"This is batch {self.number}. Write {self.size} cases, as many for each item as this order says:",
            block("order", "\n".join(order)),
            f"The kinds of input:\n{KINDS}",
            STYLE.format(language=brief.language),
            FROM_EXAMPLES * bool(brief.examples),
            FROM_PASSAGES * bool(self.passages),
            f"These inputs exist already, so write nothing like them:\n{block('taken', taken)}" * bool(taken),
            "Reply with JSON Lines and nothing else: one object on one line for each case, with these keys.\n"
            + "\n".join(f'"{name}": {meaning}' for name, meaning in self._keys().items()),
        )

    def read(self, found: Found) -> Draft:
        """Raises InputError, with what is wrong, for an object that is no draft."""
        fields, passage = self.brief.fields, self._passage(found)
        found = self._answer(found) | found
        found = found | ({"context": passage.text} if passage and "context" in fields.shown else {})
        if lacking := [name for name in ("input", fields.answer) if is_empty(found.get(name))]:
            raise InputError(Notice("generate.fault_lacks", field=lacking[0]))
        values = {name: found[name] for name in ("input", *fields.shown, *fields.others) if found.get(name) is not None}
        cell, example = _nth(list(self.order), found, "item"), _nth(self.brief.examples, found, "example")
        tests = [
            normal(found.get("tests") or (cell.rule or cell.topic if cell else "")),
            passage.place if passage else "",
        ]
        answer = self._spelt(found[fields.answer])
        return Draft(values, answer, cell, " | ".join(filter(None, tests)), passage, example.id if example else None)

    def _passage(self, found: Found) -> Passage | None:
        """The one that it names by number. Where a context is needed, the only one that fits it will do."""
        context = normal(found.get("context") or "")
        fitting = [each for each in self.passages if context in each.text and "context" in self.brief.fields.shown]
        return _nth(self.passages, found, "passage") or (fitting[0] if len(fitting) == 1 else None)

    def _answer(self, found: Found) -> Found:
        """From whichever key holds it. A right answer also serves where a rubric was asked for."""
        wanted = self.brief.fields.answer
        if not (given := [found[key] for key in named(found, self.brief.answer_keys) if not is_empty(found[key])]):
            return {}
        return {wanted: f"It agrees with this answer: {as_text(given[0])}" if wanted == RUBRIC else given[0]}

    def _keys(self) -> dict[str, str]:
        fields = self.brief.fields
        shown = {name: each for name, each in fields.shown.items() if name != "context" or not self.passages}
        return {
            "item": "the number of its item in the order",
            "input": "the user's message, as text",
            **shown,
            **fields.others,
            "tests": "the rule that decides the answer, in a few words, in the prompt's language",
            fields.answer: answer_form(self.brief, self.plan),
        }

    def _spelt(self, answer: Any) -> Any:
        labels = {each.casefold(): each for each in self.plan.labels}
        if not labels or isinstance(answer, (list, dict)):
            return answer
        if (key := normal(answer, ignore_case=True)) not in labels:
            raise InputError(Notice("generate.fault_label", answer=quote(answer)))
        return labels[key]


def answer_form(brief: Brief, plan: Plan) -> str:
    return brief.fields.answer_form + f". The labels are: {as_text(plan.labels)}" * bool(plan.labels)


def orders(allotted: Mapping[Cell, int], most: int) -> list[Counter[Cell]]:
    """Of even sizes. A topic's cases stay together, since a batch can avoid repeating only itself."""
    cells = [cell for cell, count in allotted.items() for _ in range(count)]
    return [Counter(each) for each in evenly(cells, most)]


def evenly(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    parts = -(-len(items) // most)
    return [items[n * len(items) // parts : (n + 1) * len(items) // parts] for n in range(parts)]


def _nth(items: Sequence[Item], found: Found, key: str) -> Item | None:
    number = number_in(found, key)
    return items[number - 1] if number and number <= len(items) else None
