"""A second opinion on each expected answer, from a call that has not seen it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet.generation.brief import Brief, block, request
from promptvet.generation.documents import listed
from promptvet.generation.fields import REFERENCE, RUBRIC_FORM
from promptvet.generation.plan import Plan
from promptvet.generation.replies import Ask, Found, number_in, objects_with
from promptvet.generation.writing import Draft, answer_form, evenly
from promptvet.hashing import digest
from promptvet_metrics.values import as_text, from_cell, is_empty, normal, same_json, truth

CHECKED_AT_ONCE = 25

ANSWERING = "Work out the right answer to each of these inputs to an LLM agent. Take each by itself."
ANSWER_FORM = """\
Reply with JSON Lines and nothing else: one object on one line for each case, with these keys.
"case": its number
"answer": {form}
"note": only if another answer is as good, or none is right: why, in a few words, in the prompt's language"""
COMPARING = "Two people worked on each of these test cases for an LLM agent. Say whether they agree."
COMPARISON_FORM = """\
They agree if "answer" says the same as "expected", or does what "expected" asks for. Wording, and details that \
contradict nothing, do not matter.

Reply with JSON Lines and nothing else: one object on one line for each case, with these keys.
"case": its number
"agrees": true or false"""


@dataclass(frozen=True)
class Opinion:
    answer: Any
    note: str
    agrees: bool

    @property
    def text(self) -> str:
        return as_text(self.answer) + f" ({self.note})" * bool(self.note)


def second_opinions(drafts: Sequence[Draft], brief: Brief, plan: Plan, ask: Ask) -> dict[int, Opinion]:
    """By the draft's position. One that is missing could not be checked."""
    # Shuffled, as drafts come topic by topic, which would give the answers away.
    batches = evenly(sorted(range(len(drafts)), key=lambda n: digest(drafts[n].values)), CHECKED_AT_ONCE)
    requests = [_to_answer([drafts[n] for n in each], brief, plan) for each in batches]
    opinions = {
        n: Opinion(found["answer"], normal(found.get("note") or ""), _is_same(found["answer"], drafts[n].answer))
        for n, found in _by_position(batches, ask("check", requests, ["answer"]), "answer")
    }
    # Two labels agree only if they are equal. Two texts can agree in other words.
    unequal = [n for n, each in opinions.items() if not each.agrees and not plan.labels]
    batches = evenly(unequal, CHECKED_AT_ONCE)
    requests = [_to_compare([(drafts[n], opinions[n]) for n in each], brief) for each in batches]
    for n, found in _by_position(batches, ask("compare", requests, ["agrees"]) if requests else [], "agrees"):
        opinions[n] = Opinion(opinions[n].answer, opinions[n].note, bool(truth(found["agrees"])))
    return opinions


def _to_answer(drafts: Sequence[Draft], brief: Brief, plan: Plan) -> str:
    is_in_the_case = "context" in brief.fields.shown
    passages = list(dict.fromkeys(each.passage for each in drafts if each.passage and not is_in_the_case))
    cases = [{"case": n} | _shown(each, brief) for n, each in enumerate(drafts, 1)]
    form = answer_form(brief, plan).replace(RUBRIC_FORM, REFERENCE)
    return request(ANSWERING, *brief.agent(), listed(passages), _listed(cases), ANSWER_FORM.format(form=form))


def _to_compare(pairs: Sequence[tuple[Draft, Opinion]], brief: Brief) -> str:
    cases = [
        {"case": n, "input": draft.values["input"], "expected": draft.answer, "answer": opinion.answer}
        for n, (draft, opinion) in enumerate(pairs, 1)
    ]
    return request(COMPARING, *brief.agent(), _listed(cases), COMPARISON_FORM)


def _shown(draft: Draft, brief: Brief) -> dict[str, Any]:
    return {name: value for name, value in draft.values.items() if name in ("input", *brief.fields.shown)}


def _listed(cases: Sequence[Found]) -> str:
    return block("cases", "\n".join(map(as_text, cases)))


def _by_position(batches: Sequence[Sequence[int]], replies: Sequence[str], key: str) -> Iterator[tuple[int, Found]]:
    for positions, reply in zip(batches, replies, strict=True):
        for found in objects_with([key], reply):
            if (number := number_in(found, "case")) and number <= len(positions) and not is_empty(found[key]):
                yield positions[number - 1], found


def _is_same(one: Any, other: Any) -> bool:
    as_texts = normal(one, ignore_case=True) == normal(other, ignore_case=True)
    return as_texts or same_json(from_cell(one), from_cell(other), ignore_case=True)
