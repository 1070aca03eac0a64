"""What to test: the prompt's topics, crossed with kinds of input."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet.cases.generation.brief import Brief, listed, request, share_of
from promptvet.cases.reading import named
from promptvet.notices import Notice
from promptvet_metrics.values import as_text, is_empty, is_too_deep, normal, one_line, whole_characters
from promptvet_metrics.values import listed as in_a_row

Found = dict[str, Any]
Ask = Callable[[str, Sequence[str], list[str]], list[str]]
"""Puts requests to the generator side by side, for a phase. A useful reply has an object with one of the keys."""

_START = re.compile(r'\{\s*"')
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)


def objects_with(keys: list[str], reply: str) -> list[Found]:
    """Those that have the first key: one to a line, in a list, or inside another object. A cut one is passed over.

    The other keys are other names for it. The name that most objects have is taken, as a wrapper may have one too.
    """
    values, position = [], 0
    while start := _START.search(reply, position):
        try:
            value, position = _DECODER.raw_decode(reply, start.start())
        except (ValueError, RecursionError):
            position = start.start() + 1
        else:
            values += [] if is_too_deep(value) else [whole_characters(value)]
    return max(([each | {keys[0]: held} for each, held in _within(values, key)] for key in keys), key=len)


def number_in(found: Found, key: str) -> int | None:
    digits = re.fullmatch(r"\D{0,10}([0-9]{1,6})", normal(found.get(key)))
    return int(digits[1]) if digits else None


def _within(value: Any, key: str) -> Iterator[tuple[Found, Any]]:
    if isinstance(value, dict) and (spelt := named(value, [key])):
        yield value, value[key if key in value else spelt[0]]
    elif isinstance(value, (dict, list)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _within(each, key)


log = logging.getLogger(__name__)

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


@dataclass(frozen=True)
class Cell:
    """One topic with one kind of input. `about` is what sort of thing the topic is."""

    topic: str
    about: str
    rule: str
    kind: str
    ideas: str


@dataclass(frozen=True)
class Plan:
    """`labels` is empty unless the answer is one of a fixed set."""

    cells: list[Cell]
    users: str
    labels: list[str]

    def allot(self, count: int, written: Mapping[Cell | None, int]) -> dict[Cell, int]:
        """How many of `count` more cases each cell gets: one for each, and the rest by the weight of its kind."""
        have = Counter(written)
        for _ in range(count):
            have[max(self.cells, key=lambda cell: (not have[cell], KIND_WEIGHTS[cell.kind] / (have[cell] + 0.5)))] += 1
        return {cell: more for cell in self.cells if (more := have[cell] - written.get(cell, 0))}


def make_plan(brief: Brief, ask: Ask) -> Plan:
    (reply,) = ask("plan", [_request(brief)], ["topic"])
    head = next(iter(objects_with(["users"], reply) or objects_with(["labels"], reply)), {})
    labels = [_text(each) for each in head["labels"]] if isinstance(head.get("labels"), list) else []
    # The cases' own spelling wins.
    labels = list({each.casefold(): each for each in [*labels, *brief.labels] if each}.values())
    if not (cells := [cell for each in objects_with(["topic"], reply) for cell in _cells(each)]):
        log.warning(Notice("generate.no_plan"))
        cells = _plain_cells(labels)
    cells = list({(cell.topic, cell.kind): cell for cell in cells}.values())
    return Plan(cells, _text(head.get("users")), labels if brief.fields.answer == "expected" else [])


def _request(brief: Brief) -> str:
    passages = share_of(brief.passages, 0)
    slices = [f"{name}: {meaning}" for name, meaning in brief.fields.others.items()]
    return request(
        OPENING,
        *brief.in_full(),
        f"The cases so far have these labels: {in_a_row(brief.labels)}" * bool(brief.labels),
        "\n".join(["Cases also have these fields:", *slices]) * bool(slices),
        f"Cases will be written from documents, such as these:\n{listed(passages)}" * bool(passages),
        TASK.format(kinds=KINDS, language=brief.language),
    )


def _cells(found: Found) -> list[Cell]:
    topic, about, rule = (_text(found.get(key)) for key in ("topic", "about", "rule"))
    ideas = {kind: _text(found.get(kind, found.get(kind.replace("-", "_")))) for kind in KIND_WEIGHTS}
    ideas = {kind: each for kind, each in ideas.items() if each} or {"ordinary": ""}
    return [Cell(topic, about or "rule", rule, kind, each) for kind, each in ideas.items()] if topic else []


def _plain_cells(labels: Sequence[str]) -> list[Cell]:
    topics = [(each, "label") for each in labels] or [("the prompt", "rule")]
    return [Cell(*topic, "", kind, "") for topic in topics for kind in ("ordinary", "borderline", "misleading")]


def _text(value: Any) -> str:
    if is_empty(value) or normal(value, ignore_case=True) == "null":
        return ""
    return one_line("; ".join(map(as_text, value)) if isinstance(value, list) else as_text(value))
