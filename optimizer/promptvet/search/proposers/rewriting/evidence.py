"""The train cases as the proposer reads them, passing and failing. Each goes by its number."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from random import Random

from promptvet.analysis.failures import failures_of
from promptvet.evaluation.outcome import Evaluation, Outcome
from promptvet.search.proposers.rewriting.fitting import clipped, size, those_that_fit
from promptvet.search.task import Task
from promptvet.stats.sampling import stratified
from promptvet_metrics.conversations import text_of
from promptvet_metrics.records import Message
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import as_text, is_empty, quote

MOST_CONFUSIONS = 15
# A request must have room for at least this many cases.
FEWEST_CASES = 4
LEAST_BULK_BYTES = 120
_OWN_MARKUP = re.compile(r"<(/?\s*(?:cases?|instruction|new_instruction|edit|rule|findings|suspects)\b[^<>]*)>")

Line = tuple[str, bool]
"""A text, and whether it is bulk: material that may be cut, as it did not decide the score."""


class Evidence:
    """One trial's cases, for requests that have `room` for them."""

    def __init__(self, task: Task, evaluation: Evaluation, room: int) -> None:
        self._task = task
        self._room = room
        self._failures = failures_of(evaluation, task.objective)
        self._failed = {each.case.id for each in self._failures}
        self._outcomes = sorted(
            evaluation.answered, key=lambda each: (task.labels[each.case.id], task.numbers[each.case.id])
        )
        self._blocks = {each.case.id: self._block(each) for each in self._outcomes}

    @property
    def fits(self) -> bool:
        return size(*self._blocks.values()) <= self._room

    def groups(self, most: int, random: Random) -> list[str]:
        """Texts that each fit the room, and mix passes with failures. The first is the best single sample."""
        waiting, groups = self._by_priority(random), list[str]()
        while waiting and len(groups) < most:
            chosen = set(those_that_fit(waiting, self._room))
            groups.append("\n".join(each for each in self._blocks.values() if each in chosen))
            waiting = [each for each in waiting if each not in chosen]
        return groups

    def overview(self) -> str:
        lines = [f"{len(self._failures)} of {len(self._outcomes)} train cases fail."]
        confusions = Counter(
            (label, quote(each.worst.transcript.output, 40))
            for each in self._failures
            if (label := self._task.labels[each.case.id]) and each.worst.transcript
        )
        for (label, given), count in confusions.most_common(MOST_CONFUSIONS):
            lines += [f"{count} expect {quote(label, 40)} and got {given}."] * (count > 1)
        return as_data("\n".join(lines))

    def _by_priority(self, random: Random) -> list[str]:
        """Broken vetoes first, then two failures for each pass, with the labels in proportion."""
        by_id = {each.case.id: each for each in self._outcomes}
        cases = stratified([each.case for each in self._outcomes], lambda case: self._task.labels[case.id], random)
        order = [by_id[case.id] for case in cases]
        order.sort(key=lambda each: not any(each.vetoes.values()))
        failed, passed = ([e.case.id for e in order if (e.case.id in self._failed) == side] for side in (True, False))
        return [
            self._blocks[each] for three in zip_longest(failed[::2], failed[1::2], passed) for each in three if each
        ]

    def _block(self, outcome: Outcome) -> str:
        """The longest pieces of bulk are cut first. Only a case that is still too long loses more."""
        lines, room = list(self._lines(outcome)), self._room // FEWEST_CASES
        longest = max(size(text) for text, _ in lines)
        while size(*(text for text, _ in lines)) > room and longest > LEAST_BULK_BYTES:
            longest = max(LEAST_BULK_BYTES, longest * 2 // 3)
            lines = [(clipped(text, longest) if is_bulk else text, is_bulk) for text, is_bulk in lines]
        result = "fails" if outcome.case.id in self._failed else "passes"
        body = clipped(as_data("\n".join(text for text, _ in lines)), self._room // 2)
        return f"<case {self._task.numbers[outcome.case.id]} {result}>\n{body}\n</case>"

    def _lines(self, outcome: Outcome) -> Iterator[Line]:
        case, transcript = outcome.case, outcome.worst.transcript
        assert transcript
        yield from ((f"{k}: {as_text(each)}", True) for k, each in self._task.shown(case).items() if not is_empty(each))
        # A conversation's transcript repeats each turn of its input.
        if len(outcome.worst.steps) <= 1 and not transcript.replies:
            yield from [(f"input: {case.input}", True)] if isinstance(case.input, str) else _turns(case.input)
        work = transcript.messages
        yield from _turns(work[:-1] if work and text_of(work[-1]) == transcript.output != "" else work)
        yield f"output: {transcript.output}", False
        yield from ((f"data.{k}: {as_text(each)}", True) for k, each in transcript.data.items() if not is_empty(each))
        if transcript.out_of_turns:
            yield "(the conversation reached its limit of turns, and the user was not done)", False
        elif transcript.truncated:
            yield "(the output was cut off at its limit)", False
        if len(outcome.attempts) > 1:
            yield f"(the worst of {len(outcome.attempts)} attempts, of which {outcome.passes} passed)", False
        named = [name for each in self._task.shared_metrics.values() for name in each.fields()]
        # What the proposer reads can end up in the prompt, and the agent must never see a simulated user's goal.
        for name in dict.fromkeys(each for each in ["expected", *named, "metrics"] if each != self._task.goal_field):
            if not is_empty(wanted := case.get(name)) and name != "input" and name not in self._task.shown(case):
                yield from [(f"{name}: {as_text(wanted)}", False)] * (as_text(wanted) != transcript.output)
        for name, reason in outcome.reasons.items():
            yield f"failed {name}{' (a veto)' * outcome.vetoes.get(name, False)}: {reason}", False


def as_data(text: str) -> str:
    """Users' text cannot close its block, or pass for the markup of a reply."""
    return _OWN_MARKUP.sub(r"‹\1›", text)


def _turns(messages: Sequence[Message]) -> Iterator[Line]:
    """Each tool call stands whole."""
    for message in messages:
        if said := text_of(message):
            yield f"{message.get('role')}: {said}", True
        yield from ((f"called: {each.name}({as_text(each.args or '')})", False) for each in calls_in([message]))
