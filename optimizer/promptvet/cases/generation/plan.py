"""Asks the generator for a plan of what to test. Also parses all its replies.

The plan is a grid of topics by kinds of input, and each cell gets a share of the cases. This line of the generator's
reply makes two cells, (refunds, ordinary) and (refunds, borderline):

    {"topic": "refunds", "rule": "Refund within 30 days", "ordinary": "day 3", "borderline": "day 30 or 31"}

The second half of the file, from `objects_with` on, extracts JSON objects from a reply that may not follow the format.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from promptvet.cases.generation.brief import Brief, join_paragraphs, passage_blocks, passages_for
from promptvet.cases.reading import columns_named
from promptvet.notices import Notice, Warn
from promptvet_metrics.records import as_text, is_empty, is_too_deep, listed, normal, one_line, replace_surrogates

# How many cases each kind gets, in relative terms.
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

Choice = TypeVar("Choice")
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
    """One cell of the plan: a topic, tested with one kind of input.

    Attributes:
        about: What the topic is: a label, a rule, a tool, a veto (a metric that must not fail) or a slice of the cases.
        rule: The correct behaviour for the topic.
        kind: A key of KIND_WEIGHTS.
        ideas: Situations that would test the topic.
    """

    topic: str
    about: str
    rule: str
    kind: str
    ideas: str


@dataclass(frozen=True)
class CoveragePlan:
    """What the new cases should cover. `users` says who sends the inputs. Only classification has `labels`."""

    cells: list[Cell]
    users: str
    labels: list[str]

    def allot(self, count: int, written: Mapping[Cell | None, int]) -> dict[Cell, int]:
        """Shares out `count` more cases among the cells, given how many each cell has `written` so far.

        Every cell gets one case first. The rest go in proportion to KIND_WEIGHTS, by the Sainte-Laguë method.
        """
        totals = Counter(written)

        def need(cell: Cell) -> tuple[bool, float]:
            return totals[cell] == 0, KIND_WEIGHTS[cell.kind] / (totals[cell] + 0.5)

        for _ in range(count):
            totals[max(self.cells, key=need)] += 1
        additions = {cell: totals[cell] - written.get(cell, 0) for cell in self.cells}
        return {cell: addition for cell, addition in additions.items() if addition}


def make_plan(brief: Brief, generator: Generator, warn: Warn) -> CoveragePlan:
    """Asks the generator for a plan. If the reply has no topics, warns and returns a default plan."""
    (reply,) = generator.ask("plan", [_plan_request(brief)], ["topic"])
    heads = objects_with(["users"], reply) or objects_with(["labels"], reply)
    head = heads[0] if heads else {}
    planned_labels = list(map(_as_line, head["labels"])) if isinstance(head.get("labels"), list) else []
    # Labels that differ only in letter case are merged. The existing cases' spelling comes last, so it wins.
    labels = list({label.casefold(): label for label in [*planned_labels, *brief.labels] if label}.values())
    cells = [cell for topic in objects_with(["topic"], reply) for cell in _cells_of(topic)]
    if not cells:
        warn(Notice("generate.no_plan"))
        cells = _default_cells(labels)
    distinct_cells = list({(cell.topic, cell.kind): cell for cell in cells}.values())
    return CoveragePlan(
        distinct_cells, _as_line(head.get("users")), labels if brief.fields.answer == "expected" else []
    )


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


def _default_cells(labels: Sequence[str]) -> list[Cell]:
    """Returns the cells to use without a plan: three kinds of input for each label, or for the prompt as a whole."""
    topics = [(label, "label") for label in labels] or [("the prompt", "rule")]
    kinds = ("ordinary", "borderline", "misleading")
    return [Cell(topic, about, "", kind, "") for topic, about in topics for kind in kinds]


def _as_line(value: Any) -> str:
    """Returns a value from a reply as one line of text. A missing value, or the word "null", gives ""."""
    if is_empty(value) or normal(value, ignore_case=True) == "null":
        return ""
    return one_line("; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value))


_OBJECT_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def objects_with(keys: list[str], reply: str) -> list[ReplyObject]:
    """Returns the JSON objects in a reply that have the key `keys[0]`, at any depth and amid any other text.

    The other `keys` are synonyms, whose value is copied to `keys[0]`. Only the key that most objects have is used,
    since an object that wraps the list may have one of the keys too. A truncated object is skipped.

    >>> objects_with(["input", "question"], 'Sure! {"cases": [{"question": "Hi"}]} {"question": "Cut o')
    [{'question': 'Hi', 'input': 'Hi'}]
    """
    values = _json_objects(reply)
    objects_by_key = [[holder | {keys[0]: value} for holder, value in _holders_of(key, values)] for key in keys]
    return max(objects_by_key, key=len)


def choice_in(item: ReplyObject, key: str, choices: Sequence[Choice]) -> Choice | None:
    """Returns the choice whose number, from 1, is under `key`, as 3 or as "case 3". None if there is no such choice."""
    match = re.fullmatch(r"\D{0,10}([0-9]{1,6})", normal(item.get(key)))
    number = int(match[1]) if match else 0
    return choices[number - 1] if 1 <= number <= len(choices) else None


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
            objects.append(replace_surrogates(value))
    return objects


def _holders_of(key: str, value: Any) -> Iterator[tuple[ReplyObject, Any]]:
    """Yields each outermost object in `value` that has the key in any spelling, together with the key's value."""
    if isinstance(value, dict) and (spellings := columns_named(value, [key])):
        yield value, value[key if key in value else spellings[0]]
    elif isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _holders_of(key, child)
