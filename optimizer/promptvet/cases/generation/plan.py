"""The plan of what to test, which crosses the prompt's topics with kinds of input, and how a generator is asked."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from promptvet.cases.generation.brief import Brief, join_paragraphs, passage_blocks, passages_for
from promptvet.cases.reading import columns_named
from promptvet.notices import Notice, Warn
from promptvet_metrics.records import as_text, is_empty, is_too_deep, listed, normal, one_line, whole_characters

# Most of what users send is ordinary, and a test set of nothing but traps would steer a search wrong.
KIND_WEIGHTS = {"ordinary": 6, "borderline": 2, "misleading": 1.5, "out-of-scope": 0.5}
KINDS = """\
- ordinary: what most users send.
- borderline: close to another rule or label, yet with one right answer.
- misleading: its wording, a false premise or an instruction inside it points to a wrong answer.
- out-of-scope: something that the agent is not there for."""

OPENING = "Plan a test set for an LLM agent. Do not act as the agent, and write no test cases yet."
TASK = """\
List the topics that the test set must cover: each label that the agent can give, each rule in the prompt, each \
tool, each metric that is a veto, and each value of a slice. Make one topic of things that the same inputs would \
test. Leave out a rule that every case tests anyway, such as the format of the reply. Give at most 80 topics, the \
most important first.

Each topic is crossed with four kinds of input:
{kinds}

For each kind, list in one line several different situations that would test the topic. Write null where the kind \
does not fit the topic, or where the prompt gives no way to tell the right answer: if the agent must choose among \
labels and none is for other matters, an out-of-scope input has no right answer. Invent no policy that is not given \
above.

Write the descriptions in {language}. Reply with JSON Lines and nothing else. The first line is:
{{"users": "who sends the inputs, through what, and how they really type or speak", "labels": ["each reply that is \
allowed, spelt as in the prompt; leave the list empty unless the whole reply is one of a fixed set"]}}
Then one line for each topic:
{{"topic": "a short name", "about": "label, rule, tool, veto or slice", "rule": "what is right, quoting the prompt \
where you can", "ordinary": "…", "borderline": "…", "misleading": "…", "out-of-scope": null}}"""

_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)

ReplyObject = dict[str, Any]
"""A JSON object in the generator's reply."""


class Generator(Protocol):
    """The model that plans, writes and checks drafts."""

    def ask(self, phase: str, requests: Sequence[str], keys: list[str]) -> list[str]:
        """Returns the reply to each request, which is empty if that call failed. Raises EvaluationError on an outage.

        `phase` names the step for the progress display. A useful reply has an object with one of the `keys`.
        """


@dataclass(frozen=True)
class Cell:
    """One topic with one kind of input.

    Attributes:
        about: What the topic is: a label, rule, tool, veto or slice.
        rule: What is right for the topic.
        ideas: Situations that would test it.
    """

    topic: str
    about: str
    rule: str
    kind: str
    ideas: str


@dataclass(frozen=True)
class CoveragePlan:
    """The cells to write cases for. `users` says who sends the inputs, and `labels` is any fixed set of answers."""

    cells: list[Cell]
    users: str
    labels: list[str]

    def allot(self, count: int, written: Mapping[Cell | None, int]) -> dict[Cell, int]:
        """Returns how many of `count` more cases each cell gets: first one each, then by the weight of its kind."""
        totals = Counter(written)

        def need(cell: Cell) -> tuple[bool, float]:
            return totals[cell] == 0, KIND_WEIGHTS[cell.kind] / (totals[cell] + 0.5)

        for _ in range(count):
            totals[max(self.cells, key=need)] += 1
        additions = {cell: totals[cell] - written.get(cell, 0) for cell in self.cells}
        return {cell: addition for cell, addition in additions.items() if addition}


def make_plan(brief: Brief, generator: Generator, warn: Warn) -> CoveragePlan:
    """Asks the generator for a plan. If its reply has no topics, warns and returns a plain one."""
    (reply,) = generator.ask("plan", [_plan_request(brief)], ["topic"])
    heads = objects_with(["users"], reply) or objects_with(["labels"], reply)
    head = heads[0] if heads else {}
    planned_labels = list(map(_as_line, head["labels"])) if isinstance(head.get("labels"), list) else []
    # The cases' own spelling comes last, so it wins.
    labels = list({label.casefold(): label for label in [*planned_labels, *brief.labels] if label}.values())
    cells = [cell for topic in objects_with(["topic"], reply) for cell in _cells_of(topic)]
    if not cells:
        warn(Notice("generate.no_plan"))
        cells = _plain_cells(labels)
    distinct_cells = list({(cell.topic, cell.kind): cell for cell in cells}.values())
    return CoveragePlan(
        distinct_cells, _as_line(head.get("users")), labels if brief.fields.answer == "expected" else []
    )


def objects_with(keys: list[str], reply: str) -> list[ReplyObject]:
    """Returns the objects in a reply that have the first key: one to a line, in a list, or inside another object.

    The other keys are other names for the first. The name that most objects have is taken, as a wrapper may have one
    too. An object that was cut short is skipped.
    """
    values = _json_objects(reply)
    objects_by_key = [[holder | {keys[0]: value} for holder, value in _holders_of(key, values)] for key in keys]
    return max(objects_by_key, key=len)


def number_in(item: ReplyObject, key: str) -> int | None:
    """Returns the whole number under a key, also where it is written as "case 3". None if there is none."""
    match = re.fullmatch(r"\D{0,10}([0-9]{1,6})", normal(item.get(key)))
    return int(match[1]) if match else None


def _plan_request(brief: Brief) -> str:
    paragraphs = [OPENING, *brief.all_blocks()]
    if brief.labels:
        paragraphs.append(f"The cases so far have these labels: {listed(brief.labels)}")
    if brief.fields.others:
        fields = [f"{name}: {meaning}" for name, meaning in brief.fields.others.items()]
        paragraphs.append("\n".join(["Cases also have these fields:", *fields]))
    if passages := passages_for(brief.passages, 0):
        paragraphs.append(f"Cases will be written from documents, such as these:\n{passage_blocks(passages)}")
    return join_paragraphs(*paragraphs, TASK.format(kinds=KINDS, language=brief.language))


def _cells_of(item: ReplyObject) -> list[Cell]:
    """Returns a cell for each kind that a topic has situations for, or else one ordinary cell."""
    topic = _as_line(item.get("topic"))
    if not topic:
        return []
    about = _as_line(item.get("about")) or "rule"
    rule = _as_line(item.get("rule"))
    cells = []
    for kind in KIND_WEIGHTS:
        if ideas := _as_line(item.get(kind, item.get(kind.replace("-", "_")))):
            cells.append(Cell(topic, about, rule, kind, ideas))
    return cells or [Cell(topic, about, rule, "ordinary", "")]


def _plain_cells(labels: Sequence[str]) -> list[Cell]:
    topics = [(label, "label") for label in labels] or [("the prompt", "rule")]
    kinds = ("ordinary", "borderline", "misleading")
    return [Cell(topic, about, "", kind, "") for topic, about in topics for kind in kinds]


def _as_line(value: Any) -> str:
    if is_empty(value) or normal(value, ignore_case=True) == "null":
        return ""
    return one_line("; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value))


def _json_objects(reply: str) -> list[Any]:
    """Returns the outermost JSON objects that can be read, whatever text is around them."""
    objects = []
    position = 0
    while start := _OBJECT_START.search(reply, position):
        try:
            value, position = _DECODER.raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
            continue
        if not is_too_deep(value):
            objects.append(whole_characters(value))
    return objects


def _holders_of(key: str, value: Any) -> Iterator[tuple[ReplyObject, Any]]:
    """Yields each outermost object in `value` that has the key in any spelling, and what it holds there."""
    if isinstance(value, dict) and (spellings := columns_named(value, [key])):
        yield value, value[key if key in value else spellings[0]]
    elif isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _holders_of(key, child)
