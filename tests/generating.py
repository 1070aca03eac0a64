"""A scripted generator, which follows its requests as a capable model would."""

import json
import re
from dataclasses import dataclass, field

from promptvet.cases.generation import drafting, plan, writing
from promptvet_metrics.records import digest
from support import LABELS

PHASES = {plan.OPENING: "plan", writing.OPENING: "write", drafting.ANSWERING: "check", drafting.COMPARING: "compare"}


def phase_of(text):
    return next((name for opening, name in PHASES.items() if text.startswith(opening)), None)


def objects_in(text, name):
    return [json.loads(line) for line in re.search(rf"<{name}>\n(.*?)\n</{name}>", text, re.DOTALL)[1].split("\n")]


def as_lines(objects):
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in objects)


@dataclass
class ScriptedGenerator:
    """Each input ends in its topic, which is its label. `change` edits a draft, and `wrap` spells out a batch."""

    labels: list = field(default_factory=lambda: LABELS)
    is_closed: bool = True
    change: object = lambda draft, position: draft
    wrap: object = as_lines
    answer: object = lambda case: case["input"].split()[-1]

    def __call__(self, request):
        return self.reply(request.question)

    def reply(self, text):
        return getattr(self, phase_of(text))(text)

    def plan(self, text):
        kinds = {"ordinary": "a", "borderline": "b", "misleading": "c", "out-of-scope": None}
        topics = [{"topic": each, "about": "label", "rule": f"about {each}", **kinds} for each in self.labels]
        return as_lines([{"users": "customers", "labels": self.labels * self.is_closed}, *topics])

    def write(self, text):
        items = [each for each in objects_in(text, "order") for _ in range(each["cases"])]
        drafts = [
            {"item": each["item"], "input": f"{digest([text, n], 24)} {each['topic']}", "expected": each["topic"]}
            for n, each in enumerate(items)
        ]
        return self.wrap([self.change(each, n) for n, each in enumerate(drafts)])

    def check(self, text):
        return as_lines({"case": each["case"], "answer": self.answer(each)} for each in objects_in(text, "cases"))

    def compare(self, text):
        cases = objects_in(text, "cases")
        return as_lines({"case": each["case"], "agrees": each["answer"] in each["expected"]} for each in cases)
