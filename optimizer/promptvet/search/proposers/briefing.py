"""What the proposer model is told: the agent, the metrics, the train cases and the attempts that lost."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from random import Random

from promptvet.config.prompts import fields, readable
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.records import CaseResult, Evaluation
from promptvet.search.proposers.examples import Context
from promptvet.search.recipe import Part, Recipe, Trial
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics.conversations import text_of
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, is_empty, quote

# About one token for a Chinese character, and a quarter too many for English.
BYTES_PER_TOKEN = 3
GAP = " […] "


def size(*texts: str) -> int:
    return sum(len(each.encode()) + 1 for each in texts)


def clipped(text: str, room: int) -> str:
    """Keeps both ends, since a text's point may be at either."""
    if size(text) <= room:
        return text
    encoded, half = text.encode(), max(0, room - size(GAP)) // 2
    return encoded[:half].decode(errors="ignore") + GAP + encoded[len(encoded) - half :].decode(errors="ignore")


def those_that_fit(texts: Iterable[str], room: int) -> list[str]:
    """In their order. One that is too long is passed over."""
    chosen = []
    for text in texts:
        if size(text) <= room:
            chosen.append(text)
            room -= size(text)
    return chosen


def briefing(task: Task, recipe: Recipe, part: str) -> str:
    lines = [*_owner(task), *_model(task, recipe), *_scoring(task), *_prompt(task, recipe, part)]
    if task.tools:
        lines += ["The model's tools:", *(as_text(each["function"]) for each in task.tools)]
    return "\n".join(lines)


def constraints(task: Task, part: Part, most_chars: int) -> str:
    text = part.instruction_with_rules
    fixed = [*sorted(part.syntax.slots(text).values()), *(each for each in task.settings.keep if each in text)]
    lines = [
        f"- The new instruction may have at most {most_chars} characters.",
        "- Write it in the language of the current instruction.",
        "- State general rules. Do not quote a case, or write a rule that fits only one.",
        "- Add no placeholder.",
        *([f"- {part.syntax.description}"] if part.syntax.description else []),
        *(f"- Keep this exactly: {each}" for each in fixed),
    ]
    return "\n".join(lines)


def _owner(task: Task) -> Iterator[str]:
    if task.settings.guidance:
        yield f"Guidance from the prompt's owner, which you must follow: {task.settings.guidance}"


def _model(task: Task, recipe: Recipe) -> Iterator[str]:
    if name := task.model_names.get(recipe.model or ""):
        params = f", with {as_text(recipe.params)}" if recipe.params else ""
        yield f"The model that must follow the instruction is {name}{params}."


def _scoring(task: Task) -> Iterator[str]:
    yield f"The aim is to raise the {task.objective.name}, and to break no metric that is a veto. The metrics:"
    yield from (f"- {name}: {as_text(each.identity())}" for name, each in task.shared_metrics.items())


def _prompt(task: Task, recipe: Recipe, name: str) -> Iterator[str]:
    part = recipe.parts[name]
    yield f'You are changing the instruction of the prompt part "{name}". {_destination(task, name, part)}'
    if isinstance(part.base, list) and len(part.base) > 1:
        yield f"These messages follow it, and stay as they are:\n{readable({name: part.base[1:]})}"
    if part.examples:
        yield f"{len(part.examples)} train cases are added to it as examples, so write none of your own."
    for other, each in recipe.parts.items():
        if other != name:
            yield f'The part "{other}" stays as it is. {_destination(task, other, each)} It reads:'
            yield each.instruction_with_rules


def _destination(task: Task, name: str, part: Part) -> str:
    if name in task.tool_parts:
        return "It is the description of the tool of that name."
    if task.agent_kind == "judge":
        return "It is the rubric by which a judge passes or fails an answer."
    if task.agent_kind != "tools":
        return "The owner's own program sends it to the model."
    if isinstance(part.base, list):
        return f"It is the first message, with the role {part.base[0]['role']}."
    if "input" in fields(part.base, part.syntax):
        return "It is the user's message, with its placeholders filled in."
    return "It is the system message, and the case's input follows as the user's."


MOST_CONFUSIONS = 15
# A request must have room for at least this many cases.
FEWEST_CASES = 4
LEAST_BULK_BYTES = 120
_OWN_MARKUP = re.compile(r"<(/?\s*(?:cases?|instruction|new_instruction|edit|rule|findings|suspects)\b[^<>]*)>")

Line = tuple[str, bool]
"""A text, and whether it is bulk: material that may be cut, as it did not decide the score."""


class CaseEvidence:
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
            (label, quote(each.worst.output, 40))
            for each in self._failures
            if (label := self._task.labels[each.case.id]) and each.worst.output is not None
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

    def _block(self, outcome: CaseResult) -> str:
        """The longest pieces of bulk are cut first. Only a case that is still too long loses more."""
        lines, room = list(self._lines(outcome)), self._room // FEWEST_CASES
        longest = max(size(text) for text, _ in lines)
        while size(*(text for text, _ in lines)) > room and longest > LEAST_BULK_BYTES:
            longest = max(LEAST_BULK_BYTES, longest * 2 // 3)
            lines = [(clipped(text, longest) if is_bulk else text, is_bulk) for text, is_bulk in lines]
        result = "fails" if outcome.case.id in self._failed else "passes"
        body = clipped(as_data("\n".join(text for text, _ in lines)), self._room // 2)
        return f"<case {self._task.numbers[outcome.case.id]} {result}>\n{body}\n</case>"

    def _lines(self, outcome: CaseResult) -> Iterator[Line]:
        case, transcript = outcome.case, outcome.worst
        yield from ((f"{k}: {as_text(each)}", True) for k, each in self._task.shown(case).items() if not is_empty(each))
        # A conversation's transcript repeats each turn of its input.
        if len(transcript.steps) <= 1 and not any(step.transcript.replies for step in transcript.steps):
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


# The attempts on the current instruction that lost, so that the proposer does not repeat them.
#
# Attempts on earlier instructions are left out: in the benchmark, showing them gave no better prompts.

MOST_CASES_NAMED = 30


def history(context: Context, part: str, refusals: Sequence[str], room: int) -> str:
    """Oldest first. Where there is no room for all, the oldest are left out."""
    current = _text(context.parent, part)
    attempts = [
        _attempt(context, part, trial, context.trials[trial.parent], room // 2)
        for trial in context.trials
        if trial.parent is not None and trial.evaluation.results and trial.state != "kept"
        if _text(context.trials[trial.parent], part) == current != _text(trial, part)
    ]
    attempts += [f"An attempt was refused untested: {as_data(why)}." for why in dict.fromkeys(refusals)]
    return "\n\n".join(reversed(those_that_fit(reversed(attempts), room)))


def _attempt(context: Context, part: str, trial: Trial, parent: Trial, room: int) -> str:
    paired = compare(parent.evaluation, trial.evaluation, context.task.objective)
    fixed, broken = paired.fixed, paired.broken
    numbers, outcomes = context.task.numbers, trial.evaluation.results
    answers = [
        f"{numbers[each]} (it answered {quote(worst.output, 60)})"
        if (worst := outcomes[each].worst).output is not None
        else f"{numbers[each]} (an error)"
        for each in broken[:MOST_CASES_NAMED]
    ]
    lines = [
        f"Attempt {trial.number} lost ({trial.why}). Of the {len(outcomes)} cases that it was tried on:",
        f"It fixed {len(fixed)}: {', '.join(str(numbers[each]) for each in fixed[:MOST_CASES_NAMED])}",
        f"It broke {len(broken)}: {', '.join(answers)}",
        _wording(_text(context.parent, part), _text(trial, part)),
    ]
    return clipped(as_data("\n".join(lines)), room)


def _wording(current: str, attempt: str) -> str:
    changes = "\n".join(list(difflib.unified_diff(current.splitlines(), attempt.splitlines(), n=0, lineterm=""))[2:])
    return min(f"It read:\n{attempt}", f"It differed from the current instruction thus:\n{changes}", key=len)


def _text(trial: Trial, part: str) -> str:
    return trial.recipe.parts[part].instruction_with_rules
