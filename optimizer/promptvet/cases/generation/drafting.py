"""From a brief to rows of a case file: writes to the plan, checks each expected answer, and tops up."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptvet.cases import fields as own_fields
from promptvet.cases.fields import DRAFT, status_of
from promptvet.cases.generation.brief import REFERENCE, RUBRIC, RUBRIC_FORM, Brief, block, listed, request, share_of
from promptvet.cases.generation.plan import Ask, Found, Plan, number_in, objects_with
from promptvet.cases.generation.writing import Batch, Draft, answer_form, evenly, orders
from promptvet.cases.identity import CaseIdentity, Wordings
from promptvet.cases.split import CaseSet
from promptvet.errors import InputError
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet_metrics import Case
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


BATCH = 25
# Where the generator writes more than the input, such as a context, for each case.
BATCH_OF_LONG_CASES = 10
SMALLEST_BATCH = 3
MOST_TOP_UPS = 3


@dataclass
class Drafting:
    """`as_case` raises InputError for a draft that the experiment could not run or score.

    `unusable` has the cause for each of those, and `last_reply` is for a message if nothing comes of it all.
    """

    brief: Brief
    plan: Plan
    identity: CaseIdentity
    as_case: Callable[[Draft], Case]
    drafts: list[Draft] = field(default_factory=list)
    duplicates: int = 0
    near_copies: int = 0
    unusable: list[str] = field(default_factory=list)
    last_reply: str = ""
    _ids: set[str] = field(default_factory=set)
    _wordings: Wordings = field(default_factory=Wordings)

    def write(self, count: int, existing: CaseSet, ask: Ask) -> None:
        """Drops copies of the `existing` cases, which are compared here and never shown to the generator."""
        for case in [*existing.all, *existing.rejected]:
            self._ids.add(case.id)
            self._wordings.add(*self._text_and_label(case))
        is_long = self.brief.fields.shown.keys() - ({"context"} if self.brief.passages else set())
        most = BATCH_OF_LONG_CASES if is_long else BATCH
        # Numbered on from the cases so far, so that a later run does not get this one's replies from the cache.
        number = 1 + len(existing.train) + len(existing.rejected)
        for _ in range(1 + MOST_TOP_UPS):
            batches, before = self._batches(count - len(self.drafts), most, number), len(self.drafts)
            replies = ask("write", [each.request() for each in batches], self.brief.input_keys)
            found = [objects_with(self.brief.input_keys, reply) for reply in replies]
            for batch, objects in zip(batches, found, strict=True):
                self._take(batch, objects)
            self.last_reply, number = replies[-1], number + len(batches)
            if len(self.drafts) in (before, count):
                return
            if all(len(objects) < batch.size for batch, objects in zip(batches, found, strict=True)):
                # No reply came whole, so this is as much as the model writes at once.
                most = max(SMALLEST_BATCH, *map(len, found))

    def _batches(self, count: int, most: int, first: int) -> list[Batch]:
        allotted = self.plan.allot(count, Counter(each.cell for each in self.drafts))
        earlier = [case.text for case in self.brief.train if status_of(case) == DRAFT]
        batches = []
        for number, order in enumerate(orders(allotted, most), first):
            topics = {cell.topic for cell in order}
            taken = [normal(each.values["input"]) for each in self.drafts if not each.cell or each.cell.topic in topics]
            passages = share_of(self.brief.passages, number)
            batches.append(Batch(self.brief, self.plan, order, passages, number, [*earlier, *taken]))
        return batches

    def _take(self, batch: Batch, objects: Sequence[Found]) -> None:
        full = len(self.drafts) + batch.size
        for found in objects:
            if len(self.drafts) == full:
                return
            try:
                case = self.as_case(draft := batch.read(found))
            except InputError as error:
                self.unusable.append(error.problems[0])
                continue
            text, label = self._text_and_label(case)
            # An id that is taken belongs to this very draft, which a reviewer has since edited.
            if case.id in self._ids or self._wordings.has(text):
                self.duplicates += 1
            elif self._wordings.has_near(text, label):
                self.near_copies += 1
            else:
                self._wordings.add(text, label)
                self.drafts.append(draft)

    def _text_and_label(self, case: Case) -> tuple[str, str]:
        return self.identity.as_text(case).text, normal(case.expected) if self.plan.labels else ""


OWN_RUBRIC = "own_rubric"


@dataclass(frozen=True)
class RowMaker:
    """`generator` is the model's name."""

    brief: Brief
    generator: str

    def plain(self, draft: Draft) -> dict[str, Any]:
        """With an id, so that the lock still knows the case after a reviewer has edited it."""
        values, columns = dict(draft.values), self.brief.columns
        row = {columns.id: f"gen-{digest(draft.values, 10)}", columns.input: values.pop("input")} | values
        if self.brief.fields.answer != RUBRIC:
            return row | {columns.expected: draft.answer}
        # Double braces would be read as a field that the case lacks.
        rubric = as_text(draft.answer).replace("{{", "{ {")
        return row | {"metrics": {OWN_RUBRIC: {"type": "llm-rubric", "value": rubric}}}

    def marked(self, drafts: Sequence[Draft], opinions: Mapping[int, Opinion]) -> list[dict[str, Any]]:
        """The first case from a passage is the source of the others from it. A train case counts as the first."""
        firsts = {each.passage.key: each.example for each in drafts if each.passage and each.example}
        firsts |= {as_text(key): case.id for case in self.brief.train if (key := case.get(own_fields.PASSAGE))}
        rows = []
        unchecked = Notice("generate.unchecked_mark").say("zh" if self.brief.is_chinese else "en")
        for position, draft in enumerate(drafts):
            row, opinion = self.plain(draft), opinions.get(position)
            passage = draft.passage.key if draft.passage else ""
            source = draft.example or firsts.get(passage)
            if passage:
                firsts.setdefault(passage, row[self.brief.columns.id])
            marks = {
                own_fields.STATUS: own_fields.DRAFT,
                own_fields.LABELLED_BY: own_fields.BY_MODEL,
                own_fields.GENERATOR: self.generator,
                own_fields.TESTS: draft.tests,
                own_fields.PASSAGE: passage,
                own_fields.KIND: draft.cell and draft.cell.kind,
                own_fields.DOUBT: unchecked if not opinion else None if opinion.agrees else opinion.text,
                own_fields.SOURCE: source,
            }
            rows.append(row | {name: value for name, value in marks.items() if value})
        return rows
