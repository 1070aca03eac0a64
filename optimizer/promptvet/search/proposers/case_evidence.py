"""Formats the train cases for the proposer model, with the agent's outputs and the reasons for its failures.

As in `briefing.py`, `room` is the space that is left in a request, in bytes of UTF-8.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from random import Random
from typing import NamedTuple

from promptvet.evaluation.objectives import failures_of
from promptvet.records import Attempt, CaseResult, Evaluation, notes_of
from promptvet.search.proposers.briefing import GAP, as_data, byte_size, clipped, those_that_fit
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics import Case
from promptvet_metrics.attachments import media_in
from promptvet_metrics.conversations import text_of
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import Message, as_text, fill, from_cell, is_empty, normal, quote, wrap_in_list
from promptvet_metrics.tool_calls import calls_in

# A request must have room for at least this many cases.
MIN_CASES = 4
# A line of a case is not cut shorter than this.
MIN_LINE_BYTES = 120
# To fit all the cases into one request, the input of one that was not run is cut, but no shorter than this.
MIN_INPUT_BYTES = 500
# The most pairs of expected label and wrong answer that the overview lists.
MAX_CONFUSIONS = 15
# A shorter line of a rubric, such as a heading, may be in a reason by chance.
MIN_QUOTED_BYTES = 12


class _Line(NamedTuple):
    """One line of a case's description. It `may_be_cut` if it is background, such as the input, and not the result."""

    text: str
    may_be_cut: bool = False


class CaseEvidence:
    """Formats train `cases`, with one trial's results on them, for the proposer model, in `room` bytes per request.

    Each case that ran without an error becomes a block, such as:

        <case 7 fails>
        input: I was charged twice.
        output: shipping
        expected: billing
        failed correct: <the metric's reason>
        </case>

    A case that the trial was not run on has only its input and what is expected. If that is nothing, it is left out,
    unless no case was run.
    """

    def __init__(self, task: Task, cases: Sequence[Case], evaluation: Evaluation, room: int) -> None:
        evaluation = evaluation.on(case.id for case in cases if case.id in evaluation.results)
        self._task = task
        self._room = room
        self._with_files = [case for case in cases if media_in(case.messages)]
        # These may say where a workspace's tests are, and so may a case's own `metrics`.
        commands = [metric for metric in task.metrics.values() if metric.type == "command"]
        self._fields_of_tests = {name for metric in commands for name in [*metric.fields(), "metrics"]}
        self._failures = failures_of(evaluation, task.objective)
        self._failed_ids = {failure.case.id for failure in self._failures}
        self._results = sorted(evaluation.answered, key=lambda result: self._place(result.case))
        blocks = {result.case.id: self._block(result) for result in self._results}
        self._not_run = [
            case
            for case in cases
            if case.id not in evaluation.results and (not blocks or any(self._expectation_lines(case, output=None)))
        ]
        blocks |= self._blocks_not_run(room - byte_size(*blocks.values()))
        self._blocks = {case.id: blocks[case.id] for case in sorted(cases, key=self._place) if case.id in blocks}

    @property
    def fits(self) -> bool:
        """Whether all the cases fit one request."""
        return byte_size(*self._blocks.values()) <= self._room

    def groups(self, max_groups: int, random: Random) -> list[str]:
        """Splits the blocks into up to `max_groups` texts that each fit the room, and mix passes with failures.

        The first text has the most informative cases, so `groups(1, ...)` gives the best sample for a single request.
        """
        waiting = self._blocks_by_priority(random)
        groups: list[str] = []
        while waiting and len(groups) < max_groups:
            chosen = set(those_that_fit(waiting, self._room))
            groups.append("\n".join(block for block in self._blocks.values() if block in chosen))
            waiting = [block for block in waiting if block not in chosen]
        return groups

    def cases_with_files(self, group: str, random: Random) -> list[Case]:
        """Returns the cases in one of the `groups` that have images or PDFs: the failures first, in random order."""
        cases = [case for case in self._with_files if case.id in self._blocks and self._blocks[case.id] in group]
        return sorted(random.sample(cases, len(cases)), key=lambda case: case.id not in self._failed_ids)

    def overview(self) -> str:
        """Returns how many cases fail, and the wrong answers that are given most often for each label."""
        confusions: Counter[tuple[str, str]] = Counter()
        for failure in self._failures:
            label = self._task.labels[failure.case.id]
            if label and failure.worst.output is not None:
                confusions[label, quote(failure.worst.output, 40)] += 1
        if not self._results:
            return ""
        lines = [f"{len(self._failures)} of {len(self._results)} train cases fail."]
        if self._not_run:
            lines.append(f"The agent was not run on the other {len(self._not_run)}. They show what is expected.")
        for (label, answer), count in confusions.most_common(MAX_CONFUSIONS):
            if count > 1:
                lines.append(f"{count} expect {quote(label, 40)} and got {answer}.")
        return as_data("\n".join(lines))

    def _blocks_by_priority(self, random: Random) -> list[str]:
        """Returns the blocks in the pattern fail, fail, pass, stratified by label, with veto violations first.

        The cases that were not run come last.
        """
        vetoed_ids = {result.case.id for result in self._results if any(result.vetoes.values())}
        cases = stratified([result.case for result in self._results], lambda case: self._task.labels[case.id], random)
        cases.sort(key=lambda case: case.id not in vetoed_ids)
        failed = [case.id for case in cases if case.id in self._failed_ids]
        passed = [case.id for case in cases if case.id not in self._failed_ids]
        triples = zip_longest(failed[::2], failed[1::2], passed)
        ids = [case_id for triple in triples for case_id in triple if case_id]
        ids += [case.id for case in stratified(self._not_run, lambda case: self._task.labels[case.id], random)]
        return [self._blocks[case_id] for case_id in ids]

    def _place(self, case: Case) -> tuple[str, int]:
        return self._task.labels[case.id], self._task.numbers[case.id]

    def _blocks_not_run(self, room: int) -> dict[str, str]:
        """Returns the blocks of the cases that were not run, by id. Long inputs are cut, so that all may fit `room`."""
        lines_by_id = {case.id: list(self._lines_not_run(case)) for case in self._not_run}
        max_line_bytes = self._room // MIN_CASES
        while True:
            blocks = {}
            for case_id, lines in lines_by_id.items():
                texts = [clipped(line.text, max_line_bytes) if line.may_be_cut else line.text for line in lines]
                body = clipped(as_data("\n".join(texts)), self._room // 2)
                blocks[case_id] = f"<case {self._task.numbers[case_id]}>\n{body}\n</case>"
            if byte_size(*blocks.values()) <= room or max_line_bytes <= MIN_INPUT_BYTES:
                return blocks
            max_line_bytes = max(MIN_INPUT_BYTES, max_line_bytes * 9 // 10)

    def _block(self, result: CaseResult) -> str:
        """Returns one case's block, shortened if it would take too much of the room.

        The longest lines that `may_be_cut` shrink first, by a third at a time. If the block still takes over half the
        room, its middle is cut out.
        """
        lines = list(self._lines(result))
        max_line_bytes = max(byte_size(line.text) for line in lines)
        while byte_size(*(line.text for line in lines)) > self._room // MIN_CASES and max_line_bytes > MIN_LINE_BYTES:
            max_line_bytes = max(MIN_LINE_BYTES, max_line_bytes * 2 // 3)
            lines = [
                line._replace(text=clipped(line.text, max_line_bytes)) if line.may_be_cut else line for line in lines
            ]
        body = clipped(as_data("\n".join(line.text for line in lines)), self._room // 2)
        verdict = "fails" if result.case.id in self._failed_ids else "passes"
        return f"<case {self._task.numbers[result.case.id]} {verdict}>\n{body}\n</case>"

    def _lines(self, result: CaseResult) -> Iterator[_Line]:
        """Yields what the agent was given, what it did in its worst attempt, what was wanted, and why it failed."""
        case = result.case
        attempt = result.worst
        yield from self._given_lines(case)
        # A conversation's transcript repeats each turn of its input.
        if len(attempt.steps) < 2 and not any(step.transcript.replies for step in attempt.steps):
            yield from _input_lines(case)
        yield from _workspace_lines(attempt) if self._task.has_workspace else _reply_lines(attempt)
        if len(result.attempts) > 1:
            yield _Line(f"(the worst of {len(result.attempts)} attempts, of which {result.passes} passed)")
        yield from self._expectation_lines(case, attempt.output)
        for name, reason in result.reasons.items():
            veto_note = " (a veto)" if result.vetoes.get(name) else ""
            text = f"failed {name}{veto_note}: {_without_rubric_files(reason, self._task, case)}"
            # The output of tests can be as long as the diff, and neither must crowd out the other.
            yield _Line(text, may_be_cut=self._task.has_workspace)

    def _lines_not_run(self, case: Case) -> Iterator[_Line]:
        """Yields what the agent would be given and what is wanted, for each turn of a conversation."""
        yield from self._given_lines(case)
        for step in self._task.steps_of(case):
            yield from _input_lines(step)
            yield from self._expectation_lines(step, output=None)

    def _given_lines(self, case: Case) -> Iterator[_Line]:
        for name, value in self._task.shown(case).items():
            if not is_empty(value) and name not in self._fields_of_tests:
                yield _Line(f"{name}: {as_text(value)}", may_be_cut=True)

    def _expectation_lines(self, case: Case, output: str | None) -> Iterator[_Line]:
        """Yields the fields that the metrics read, except those shown already and those that equal the output."""
        task = self._task
        read_by_metrics = [name for metric in task.shared_metrics.values() for name in metric.fields()]
        notes = notes_of(case) if task.agent_kind == "judge" else {}
        for name in dict.fromkeys(["expected", *notes, *read_by_metrics, "metrics"]):
            # What the proposer reads can end up in the prompt, and the agent must never see a simulated user's goal.
            if name == task.goal_field or name in self._fields_of_tests:
                continue
            value = case.get(name)
            if is_empty(value) or name == "input" or name in task.shown(case):
                continue
            if as_text(value) != output:
                yield _Line(f"{name}: {as_text(value)}")


def _without_rubric_files(reason: str, task: Task, case: Case) -> str:
    """Returns a reason without the lines that it quotes from a rubric's file, as a checklist's reason does."""
    for outer in task.metrics.values():
        for metric in (outer, *(outer.inner(case).values() if outer.applies(case) else ())):
            if isinstance(metric, Judged) and metric.is_from_file:
                items = wrap_in_list(from_cell(fill(metric.value, case)))
                for line in "\n".join(map(normal, items)).splitlines():
                    if len(line.strip().encode()) >= MIN_QUOTED_BYTES:
                        reason = reason.replace(line.strip(), GAP.strip())
    return reason


def _input_lines(case: Case) -> Iterator[_Line]:
    if isinstance(case.input, str):
        yield _Line(f"input: {case.input}", may_be_cut=True)
    else:
        yield from _message_lines(case.input)
        if files := media_in(case.input):
            yield _Line(
                f"(the user attached {len(files)} images or PDFs)" if files[1:] else "(the user attached a file)"
            )


def _reply_lines(attempt: Attempt) -> Iterator[_Line]:
    messages = attempt.messages
    ends_in_the_output = messages and attempt.output and text_of(messages[-1]) == attempt.output
    yield from _message_lines(messages[:-1] if ends_in_the_output else messages)
    yield _Line(f"output: {attempt.output}")
    for name, value in attempt.data.items():
        if not is_empty(value):
            yield _Line(f"data.{name}: {as_text(value)}", may_be_cut=True)
    if attempt.out_of_turns:
        yield _Line("(the conversation reached its limit of turns, and the user was not done)")
    elif attempt.truncated and calls_in(messages[-1:]):
        yield _Line("(that was its last allowed step)")
    elif attempt.truncated:
        yield _Line("(the output was cut off at its limit)")


def _workspace_lines(attempt: Attempt) -> Iterator[_Line]:
    """Yields what an agent printed, and what it did to its workspace. The rest of its `data` repeats those."""
    yield _Line(f"output: {attempt.output}", may_be_cut=True)
    yield _Line(f"diff of the workspace:\n{attempt.data.get('diff') or '(no file changed)'}", may_be_cut=True)


def _message_lines(messages: Sequence[Message]) -> Iterator[_Line]:
    for message in messages:
        if text := text_of(message):
            yield _Line(f"{message.get('role')}: {text}", may_be_cut=True)
        for call in calls_in([message]):
            yield _Line(f"called: {call.name}({as_text(call.args or '')})")
