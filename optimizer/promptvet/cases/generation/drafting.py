"""Turns a plan into rows of a case file. `cases generate` runs the three steps in this order:

1. `Drafting.write` has the generator write drafts in batches, and drops duplicates and unusable ones.
2. `second_opinions` has the generator answer each draft again, without seeing the expected answer.
3. `marked_rows` makes the rows, with fields that mark each as a draft and record any disagreement:

    {"id": "gen-3f9a0c71b2", "input": "refund on day 31?", "expected": "no", "promptvet_status": "draft",
     "promptvet_labelled_by": "model", "promptvet_generator": "qwen2.5:14b", "promptvet_doubt": "yes"}
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from promptvet.cases.fields import (
    BY_MODEL,
    DOUBT_FIELD,
    DRAFT,
    GENERATOR_FIELD,
    KIND_FIELD,
    LABELLED_BY_FIELD,
    PASSAGE_FIELD,
    SOURCE_FIELD,
    TESTS_FIELD,
    status_of,
)
from promptvet.cases.generation.brief import (
    REFERENCE,
    RUBRIC,
    RUBRIC_FORM,
    Brief,
    block,
    join_paragraphs,
    passage_blocks,
    passages_for,
)
from promptvet.cases.generation.plan import CoveragePlan, Generator, ReplyObject, choice_in, objects_with
from promptvet.cases.generation.writing import Batch, Draft, answer_form, even_chunks, orders
from promptvet.cases.identity import CaseIdentity, Wordings
from promptvet.cases.split import CaseSet
from promptvet.config.approval import IMPORTED_FIELD, STATUS_FIELD, awaits_approval
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import as_text, digest, from_json, is_empty, normal, same_json, truth

BATCH_SIZE = 25
# For cases in which the generator also writes other fields for the agent, such as a context.
LONG_CASES_BATCH_SIZE = 10
MIN_BATCH_SIZE = 3
CHECK_BATCH_SIZE = 25
# How often the generator is asked again, to make up for drafts that were dropped or cut short.
MAX_TOP_UPS = 3
# The name of the metric that holds a draft's own rubric.
OWN_RUBRIC = "own_rubric"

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


@dataclass
class Drafting:
    """Writes drafts to a plan, and keeps the drafts and the counts of those that were dropped.

    Attributes:
        as_case: Converts a draft to a case. Raises InputError if the experiment could not run or score the case.
        unusable: Why each unusable draft was dropped.
        last_reply: The generator's latest reply, which the error quotes if no draft can be used.
    """

    brief: Brief
    plan: CoveragePlan
    identity: CaseIdentity
    as_case: Callable[[Draft], Case]
    drafts: list[Draft] = field(default_factory=list)
    duplicates: int = 0
    near_copies: int = 0
    unusable: list[str] = field(default_factory=list)
    last_reply: str = ""
    _existing_ids: set[str] = field(default_factory=set)
    _wordings: Wordings = field(default_factory=Wordings)

    def write(self, count: int, existing: CaseSet, generator: Generator) -> None:
        """Asks for drafts in rounds, until there are `count`, a round adds none, or MAX_TOP_UPS is reached.

        Duplicates of the `existing` cases are dropped. The comparison is made locally, so `existing` may include
        held-out cases without the generator seeing them.
        """
        for case in [*existing.all, *existing.rejected]:
            self._existing_ids.add(case.id)
            self._wordings.add(*self._text_and_label(case))
        max_size = LONG_CASES_BATCH_SIZE if self._has_long_cases() else BATCH_SIZE
        # Batch numbers start from the number of cases. Once the user has added these drafts, a later run therefore
        # sends different requests, and does not get the same replies from the cache.
        next_number = 1 + len(existing.train) + len(existing.rejected)
        for _ in range(1 + MAX_TOP_UPS):
            count_before = len(self.drafts)
            batches = self._batches(count - count_before, max_size, next_number)
            next_number += len(batches)
            replies = generator.ask("write", [batch.request() for batch in batches], self.brief.input_keys)
            self.last_reply = replies[-1]
            items_by_batch = [objects_with(self.brief.input_keys, reply) for reply in replies]
            for batch, items in zip(batches, items_by_batch, strict=True):
                self._keep_new_drafts(batch, items)
            if len(self.drafts) in (count_before, count):
                return
            if all(len(items) < batch.size for batch, items in zip(batches, items_by_batch, strict=True)):
                # Every reply fell short, so later batches ask for no more than the longest reply held.
                max_size = max(MIN_BATCH_SIZE, *map(len, items_by_batch))

    def _has_long_cases(self) -> bool:
        """Returns whether the generator must write fields that the agent is shown. A passage supplies the context."""
        supplied = {"context"} if self.brief.passages else set()
        return bool(self.brief.fields.shown.keys() - supplied)

    def _batches(self, count: int, max_size: int, first_number: int) -> list[Batch]:
        """Returns the batches for `count` more drafts. Each lists the earlier inputs that it must not repeat."""
        allotted = self.plan.allot(count, Counter(draft.cell for draft in self.drafts))
        earlier_inputs = [case.text for case in self.brief.train if status_of(case) == DRAFT]
        batches = []
        for number, order in enumerate(orders(allotted, max_size), first_number):
            topics = {cell.topic for cell in order}
            related = [draft for draft in self.drafts if not draft.cell or draft.cell.topic in topics]
            taken = earlier_inputs + [normal(draft.values["input"]) for draft in related]
            passages = passages_for(self.brief.passages, number)
            batches.append(Batch(self.brief, self.plan, order, passages, number, taken))
        return batches

    def _keep_new_drafts(self, batch: Batch, items: Sequence[ReplyObject]) -> None:
        """Keeps the new and usable drafts of a reply, up to the number that the batch asked for."""
        limit = len(self.drafts) + batch.size
        for item in items:
            if len(self.drafts) == limit:
                return
            try:
                draft = batch.read(item)
                case = self.as_case(draft)
            except InputError as error:
                self.unusable.append(error.problems[0])
                continue
            text, label = self._text_and_label(case)
            # The id is a hash of the draft. If it exists, an earlier run wrote this draft, and it may have been edited.
            if case.id in self._existing_ids or self._wordings.has(text):
                self.duplicates += 1
            elif self._wordings.has_near(text, label):
                self.near_copies += 1
            else:
                self._wordings.add(text, label)
                self.drafts.append(draft)

    def _text_and_label(self, case: Case) -> tuple[str, str]:
        label = normal(case.expected) if self.plan.labels else ""
        return self.identity.as_text(case).text, label


@dataclass(frozen=True)
class Opinion:
    """A second answer to a draft, from a call that did not see the expected answer.

    Attributes:
        note: The model's remark if the draft is ambiguous or has no right answer, and otherwise empty.
        agrees: Whether `answer` matches the draft's expected answer.
    """

    answer: Any
    note: str
    agrees: bool

    @property
    def text(self) -> str:
        """The answer and the note, as a reviewer reads them."""
        return f"{as_text(self.answer)} ({self.note})" if self.note else as_text(self.answer)


def second_opinions(
    drafts: Sequence[Draft], brief: Brief, plan: CoveragePlan, generator: Generator
) -> dict[int, Opinion]:
    """Has the generator answer each draft without seeing its expected answer, and compares the two answers.

    Returns the opinions by index in `drafts`. A draft that got no answer has no entry.
    """
    # Shuffled, as drafts come topic by topic, which would give the answers away.
    shuffled = sorted(range(len(drafts)), key=lambda position: digest(drafts[position].values))
    batches = even_chunks(shuffled, CHECK_BATCH_SIZE)
    requests = [_answering_request([drafts[position] for position in batch], brief, plan) for batch in batches]
    opinions = {}
    for position, item in _items_by_position(batches, generator.ask("check", requests, ["answer"]), "answer"):
        agrees = _is_same_answer(item["answer"], drafts[position].answer)
        opinions[position] = Opinion(item["answer"], normal(item.get("note") or ""), agrees)

    # Labels agree only if they are equal. Free text can agree in different words, so the model compares unequal texts.
    unequal = [position for position, opinion in opinions.items() if not opinion.agrees]
    if plan.labels or not unequal:
        return opinions
    batches = even_chunks(unequal, CHECK_BATCH_SIZE)
    requests = [
        _comparing_request([(drafts[position], opinions[position]) for position in batch], brief) for batch in batches
    ]
    for position, item in _items_by_position(batches, generator.ask("compare", requests, ["agrees"]), "agrees"):
        opinions[position] = replace(opinions[position], agrees=bool(truth(item["agrees"])))
    return opinions


def draft_row(draft: Draft, brief: Brief) -> dict[str, Any]:
    """Returns a draft as a row. An explicit id lets the lock file recognise the case after a reviewer edits it."""
    columns = brief.columns
    other_fields = {name: value for name, value in draft.values.items() if name != "input"}
    row = {columns.id: f"gen-{digest(draft.values, 10)}", columns.input: draft.values["input"]} | other_fields
    if brief.fields.answer != RUBRIC:
        return row | {columns.expected: draft.answer}
    # "{{" would start a placeholder for a field that the case lacks.
    rubric = as_text(draft.answer).replace("{{", "{ {")
    return row | {"metrics": {OWN_RUBRIC: {"type": "llm-rubric", "value": rubric}}}


def marked_rows(
    drafts: Sequence[Draft], opinions: Mapping[int, Opinion], brief: Brief, model: str
) -> list[dict[str, Any]]:
    """Returns the drafts as rows, with the fields that mark them as drafts that `model` wrote.

    Cases from one passage of a document must stay on the same side of the train/holdout split. So they all name the
    first case from that passage as their source. If a train case is tied to the passage, that case counts as the first.
    """
    first_ids = {draft.passage.key: draft.example for draft in drafts if draft.passage and draft.example}
    first_ids |= {as_text(case.get(PASSAGE_FIELD)): case.id for case in brief.train if case.get(PASSAGE_FIELD)}
    # The generator may have copied a name from a logged case, so its drafts wait for approval as that case does.
    imported = next((case.fields[IMPORTED_FIELD] for case in brief.train if awaits_approval(case)), None)
    rows = []
    for position, draft in enumerate(drafts):
        row = draft_row(draft, brief)
        passage_key = draft.passage.key if draft.passage else ""
        marks = {
            STATUS_FIELD: DRAFT,
            LABELLED_BY_FIELD: BY_MODEL,
            GENERATOR_FIELD: model,
            TESTS_FIELD: draft.tests,
            PASSAGE_FIELD: passage_key,
            IMPORTED_FIELD: imported,
            KIND_FIELD: draft.cell.kind if draft.cell else None,
            DOUBT_FIELD: _doubt(opinions.get(position), brief),
            SOURCE_FIELD: draft.example or first_ids.get(passage_key),
        }
        rows.append(row | {name: value for name, value in marks.items() if value})
        if passage_key:
            first_ids.setdefault(passage_key, row[brief.columns.id])
    return rows


def _doubt(opinion: Opinion | None, brief: Brief) -> str | None:
    """Returns the reviewer's note on the second opinion: its answer, or that there was none. None if it agreed."""
    if not opinion:
        return Notice("generate.unchecked_mark").say("zh" if brief.is_chinese else "en")
    return None if opinion.agrees else opinion.text


def _answering_request(drafts: Sequence[Draft], brief: Brief, plan: CoveragePlan) -> str:
    """Returns the request for blind answers. It shows only what the agent would see, and the drafts' passages."""
    # Where a case's context is its passage, the case shows it already.
    passages = [] if "context" in brief.fields.shown else [draft.passage for draft in drafts if draft.passage]
    shown_names = ("input", *brief.fields.shown)
    cases = [
        {"case": number} | {name: value for name, value in draft.values.items() if name in shown_names}
        for number, draft in enumerate(drafts, 1)
    ]
    # Where drafts have rubrics, this call is asked for a reply, which is later checked against the rubric.
    form = answer_form(brief, plan).replace(RUBRIC_FORM, REFERENCE)
    return join_paragraphs(
        ANSWERING,
        *brief.agent_blocks(),
        passage_blocks(list(dict.fromkeys(passages))),
        _cases_block(cases),
        ANSWER_FORM.format(form=form),
    )


def _comparing_request(pairs: Sequence[tuple[Draft, Opinion]], brief: Brief) -> str:
    cases = [
        {"case": number, "input": draft.values["input"], "expected": draft.answer, "answer": opinion.answer}
        for number, (draft, opinion) in enumerate(pairs, 1)
    ]
    return join_paragraphs(COMPARING, *brief.agent_blocks(), _cases_block(cases), COMPARISON_FORM)


def _cases_block(cases: Sequence[Mapping[str, Any]]) -> str:
    return block("cases", "\n".join(map(as_text, cases)))


def _items_by_position(
    batches: Sequence[Sequence[int]], replies: Sequence[str], key: str
) -> Iterator[tuple[int, ReplyObject]]:
    """Yields each object in the replies that fills `key`, with the position of the draft that it is about."""
    for positions, reply in zip(batches, replies, strict=True):
        for item in objects_with([key], reply):
            position = choice_in(item, "case", positions)
            if position is not None and not is_empty(item[key]):
                yield position, item


def _is_same_answer(first: Any, second: Any) -> bool:
    if normal(first, ignore_case=True) == normal(second, ignore_case=True):
        return True
    return same_json(from_json(first), from_json(second), ignore_case=True)
