"""Builds the sections of a request to the proposer model, the LLM that rewrites a prompt's instruction.

`rewriting.py` assembles the sections into a request. In the order of this file, they are:

- `briefing` and `constraints`: the agent and its metrics, and the rules that a new instruction must follow.
- `CaseEvidence`: the train cases, with the agent's outputs and the reasons for its failures.
- `history`: earlier rewrites that lost.

A request has a size limit. `room` always means the space that is left for a section, in bytes of UTF-8. The helpers at
the end measure, shorten and escape text.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from random import Random
from typing import NamedTuple

from promptvet.config.prompts import fields, readable
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.records import Attempt, CaseResult, Evaluation, notes_of
from promptvet.search.origins import KINDS, VERBATIM, split_front_matter
from promptvet.search.proposers import ProposalContext
from promptvet.search.recipe import Part, Recipe, Trial
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics import Case, Metric
from promptvet_metrics.attachments import media_in
from promptvet_metrics.conversations import text_of
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import Message, as_text, fill, from_cell, is_empty, normal, quote, wrap_in_list
from promptvet_metrics.tool_calls import calls_in

# Stands where the middle of a text was cut out.
GAP = " […] "
# A request must have room for at least this many cases.
MIN_CASES = 4
# A line of a case is not cut shorter than this.
MIN_LINE_BYTES = 120
# To fit all the cases into one request, the input of one that was not run is cut, but no shorter than this.
MIN_INPUT_BYTES = 500
# The most pairs of expected label and wrong answer that the overview lists.
MAX_CONFUSIONS = 15
# The most case numbers listed as fixed, or as broken, for one lost attempt.
MAX_CASES_NAMED = 30
# A shorter line of a rubric, such as a heading, may be in a reason by chance.
MIN_QUOTED_BYTES = 12
# With less room than this, another file of the skill is only named.
MIN_EXCERPT_BYTES = 100
GENERAL_RULES = "- State general rules. Do not quote a case, or write a rule that fits only one."
# The tags that structure a request or a reply, which `as_data` neutralises in users' text.
_OWN_MARKUP = re.compile(
    r"<(/?\s*(?:cases?|instruction|new_instruction|edit|rule|findings|what_changed|suspects)\b[^<>]*)>"
)


def briefing(task: Task, recipe: Recipe, part: str, room: int) -> str:
    """Returns a description of the agent, for a proposer that is to change one part of its prompt."""
    lines = []
    if task.settings.guidance:
        lines.append(f"Guidance from the prompt's owner, which you must follow: {task.settings.guidance}")
    if model := task.model_names.get(recipe.model or ""):
        params = f", with {as_text(recipe.params)}" if recipe.params else ""
        lines.append(f"The model that must follow the instruction is {model}{params}.")
    lines.append(f"The aim is to raise the {task.objective.name}, and to break no metric that is a veto. The metrics:")
    lines += [f"- {name}: {as_text(_options_of(metric))}" for name, metric in task.shared_metrics.items()]
    lines += _about_the_prompt(task, recipe, part)
    if task.tools:
        lines.append("The model's tools:")
        lines += [as_text(tool["function"]) for tool in task.tools]
    lines += other_files(recipe, part, room - byte_size(*lines))
    return clipped("\n".join(lines), room)


def _options_of(metric: Metric) -> object:
    """Returns a metric's options, but not where its tests are: an instruction could lead the agent to them."""
    options = metric.description()
    return {key: value for key, value in options.items() if key != "files"} if metric.type == "command" else options


def other_files(recipe: Recipe, name: str, room: int) -> list[str]:
    """Returns the lines that show the files of the prompt's folders, other than the part `name`, within `room`.

    A folder's main file, and those that name this part's file or that it names, come first and get the most room.
    """
    texts = {
        other: part.instruction_with_rules
        for other, part in recipe.parts.items()
        if other != name and part.origin and part.origin.folder
    }
    if not texts:
        return []
    own_text = recipe.parts[name].instruction_with_rules

    def share_of_room(other: str) -> float:
        if recipe.parts[other].kind in ("skill", "instructions"):
            return 1 / 2
        is_linked = other.rpartition("/")[2] in own_text or name.rpartition("/")[2] in texts[other]
        return 1 / 4 if is_linked else 0

    lines = ["These other files stay as they are, so stay consistent with them. A long one is cut."]
    # Short files go first, so that what they do not need of their share is left for the long ones.
    order = sorted(texts, key=lambda other: (-share_of_room(other), len(texts[other])))
    room -= byte_size(*lines)
    by_heading = {f"=== {other} ===": other for other in order}
    headings = _those_that_fit(by_heading, room // 2)
    room -= byte_size(*headings)
    for index, heading in enumerate(headings):
        other = by_heading[heading]
        allowed = int(room * max(share_of_room(other), 1 / (len(headings) - index)))
        lines.append(heading)
        if allowed >= min(MIN_EXCERPT_BYTES, byte_size(texts[other])):
            lines.append(clipped(as_data(texts[other]), allowed))
            room -= byte_size(lines[-1])
    return lines


def _about_the_prompt(task: Task, recipe: Recipe, name: str) -> Iterator[str]:
    part = recipe.parts[name]
    yield f'You are changing the instruction of the prompt part "{name}". {_where_it_goes(task, name, part)}'
    if isinstance(part.base, list) and len(part.base) > 1:
        yield f"These messages follow it, and stay as they are:\n{readable({name: part.base[1:]})}"
    if part.examples:
        yield f"{len(part.examples)} train cases are added to it as examples, so write none of your own."
    for other_name, other in recipe.parts.items():
        if other_name != name and not (other.origin and other.origin.folder):
            yield f'The part "{other_name}" stays as it is. {_where_it_goes(task, other_name, other)} It reads:'
            yield other.instruction_with_rules


def _where_it_goes(task: Task, name: str, part: Part) -> str:
    """Returns a sentence that tells the proposer model how the agent uses this prompt part."""
    if name in task.tool_parts:
        return "It is the description of the tool of that name."
    if task.agent_kind == "judge":
        return "It is the rubric by which a judge passes or fails an answer."
    if part.origin:
        return f"It is {KINDS[part.origin.kind]}. Its place is {part.origin.place}."
    if task.agent_kind != "tools":
        return "The owner's own program sends it to the model."
    if isinstance(part.base, list):
        return f"It is the first message, with the role {part.base[0]['role']}."
    if "input" in fields(part.base, part.syntax):
        return "It is the user's message, with its placeholders filled in."
    return "It is the system message, and the case's input follows as the user's."


def constraints(task: Task, part: Part, max_chars: int) -> str:
    """Returns a bulleted list of the rules that a new instruction for this part must follow, or be refused."""
    lines = [
        f"- The new instruction may have at most {max_chars} characters.",
        "- Write it in the language of the current instruction.",
        *([] if task.may_quote_cases else [GENERAL_RULES]),
        "- Add no placeholder." + (" Braces are plain text here: never double one." if part.syntax is VERBATIM else ""),
        *_rules_of_its_place(part),
    ]
    if part.syntax.description:
        lines.append(f"- {part.syntax.description}")
    instruction = part.instruction_with_rules
    slots = sorted(part.syntax.slots(instruction).values())
    slots += part.origin.expressions if part.origin else ()
    texts_to_keep = [text for text in task.settings.keep if text in instruction]
    lines += [f"- Keep this exactly: {text}" for text in slots + texts_to_keep]
    return "\n".join(lines)


def _rules_of_its_place(part: Part) -> Iterator[str]:
    if not part.origin:
        return
    if part.kind == "code":
        yield "- It is a whole file of code or data, and must still parse. Put no prose in it, except as comments."
    elif part.origin.is_instructions and split_front_matter(part.instruction)[0]:
        yield (
            "- Keep the front matter at the very top, between its two `---` lines, as valid YAML and with the same "
            "`name`. If you change its `description`, put that in double quotes."
        )
    if part.origin.margin is not None:
        yield (
            "- Give only the docstring's text, with no quotes around it and no margin. Keep the layout of any section "
            "such as `Args:`, and every name in it."
        )
    if part.kind in ("description", "tool") and "\n" not in part.instruction:
        yield "- Keep it short: a sentence or two, on one line."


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
            chosen = set(_those_that_fit(waiting, self._room))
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


def history(context: ProposalContext, part: str, refusals: Sequence[str], room: int) -> str:
    """Describes the failed attempts to rewrite a part's current instruction, so that the proposer does not repeat them.

    `refusals` are the reasons why earlier replies were refused without being scored. The oldest attempts come first,
    and are the first to be left out for lack of room. Attempts to rewrite earlier instructions are always left out: in
    the benchmark, showing them gave no better prompts.
    """
    current = _instruction(context.parent, part)
    attempts = []
    for trial in context.trials:
        if trial.parent is None or not trial.scored_ids or trial.state == "kept":
            continue
        parent = context.trials[trial.parent]
        if _instruction(parent, part) == current and _instruction(trial, part) != current:
            attempts.append(clipped(as_data(_lost_attempt(context, part, trial, parent)), room // 2))
    attempts += [f"An attempt was refused untested: {as_data(why)}." for why in dict.fromkeys(refusals)]
    newest_first = _those_that_fit(reversed(attempts), room)
    return "\n\n".join(reversed(newest_first))


def _lost_attempt(context: ProposalContext, part: str, trial: Trial, parent: Trial) -> str:
    """Returns why a trial lost, what it fixed and broke, and its instruction. Blind cases are only counted."""
    task = context.task
    on_all = compare(parent.evaluation, trial.evaluation, task.objective)
    paired = on_all.where(lambda pair: pair.id not in context.blind_ids)
    fixed = [str(task.numbers[case_id]) for case_id in paired.fixed]
    broken = []
    for case_id in paired.broken:
        output = trial.evaluation.results[case_id].worst.output
        answer = "an error" if output is None else f"it answered {quote(output, 60)}"
        broken.append(f"{task.numbers[case_id]} ({answer})")
    lines = [
        f"Attempt {trial.number} lost ({trial.why}). Of the {len(trial.scored_ids)} cases that it was tried on:",
        f"It fixed {len(on_all.fixed)}{_listed(fixed)}",
        f"It broke {len(on_all.broken)}{_listed(broken)}",
        _text_or_diff(_instruction(parent, part), _instruction(trial, part)),
    ]
    return "\n".join(lines)


def _listed(cases: Sequence[str]) -> str:
    return f": {', '.join(cases[:MAX_CASES_NAMED])}" if cases else ""


def _text_or_diff(current: str, attempt: str) -> str:
    """Returns an attempt's whole instruction, or its diff from the current one if that is shorter."""
    diff = list(difflib.unified_diff(current.splitlines(), attempt.splitlines(), n=0, lineterm=""))
    without_file_names = "\n".join(diff[2:])
    return min(f"It read:\n{attempt}", f"It differed from the current instruction thus:\n{without_file_names}", key=len)


def _instruction(trial: Trial, part: str) -> str:
    return trial.recipe.parts[part].instruction_with_rules


def as_data(text: str) -> str:
    """Disarms our tags in users' text, so that it cannot close a block or pose as a reply: </case> -> ‹/case›."""
    return _OWN_MARKUP.sub(r"‹\1›", text)


def byte_size(*texts: str) -> int:
    """Returns the bytes that these texts take, with a line break after each."""
    return sum(len(text.encode()) + 1 for text in texts)


def clipped(text: str, room: int) -> str:
    """Shortens a text to `room` bytes by replacing its middle with `GAP`, since the key point may be at either end."""
    if byte_size(text) <= room:
        return text
    encoded = text.encode()
    half = max(0, room - byte_size(GAP)) // 2
    return encoded[:half].decode(errors="ignore") + GAP + encoded[len(encoded) - half :].decode(errors="ignore")


def _those_that_fit(texts: Iterable[str], room: int) -> list[str]:
    """Returns the texts that fit into `room` together, in order. A text that is too long is skipped."""
    chosen = []
    for text in texts:
        if byte_size(text) <= room:
            chosen.append(text)
            room -= byte_size(text)
    return chosen
