"""Train cases as few-shot examples: label-balanced sets, then swaps that bring in failed cases."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import zip_longest

from promptvet.prompts.syntax import Syntax
from promptvet.search.proposers.context import Context
from promptvet.search.proposers.coverage import typical
from promptvet.search.proposers.swaps import swap
from promptvet.search.recipe import Example, Recipe
from promptvet.search.task import Task
from promptvet.search.trial import Proposal
from promptvet_metrics import Case
from promptvet_metrics.values import as_text

# The rest of train must be enough to tell whether the examples help.
MOST_OF_TRAIN = 1 / 3


def applies(task: Task) -> bool:
    return bool(task.settings.examples and task.parts.answering())


def propose(context: Context, count: int) -> list[Proposal]:
    pool = _pool(context)
    most = min(context.task.settings.examples, int(len(context.task.train) * MOST_OF_TRAIN))
    if not pool or not most:
        return []
    proposals, parts = [], context.task.parts.answering()
    earlier = sum(each.parent == context.parent.number and each.proposer == "examples" for each in context.trials)
    for index in range(earlier, earlier + count):
        name = context.random.choice(parts)
        part = context.parent.recipe.parts[name]
        # A swap repairs a poor set, but seldom improves a good one. So after three tries, two in three are new sets.
        swaps = part.examples and (index < 3 or index % 3 == 2)
        swapped = swap(context, part.examples, pool, most) if swaps else None
        examples = swapped or _balanced(context, pool, most, first=not index and not part.examples)
        examples = _shortened(context, name, examples, spared=set(swapped or ()) - set(part.examples))
        if examples:
            new = sum(each not in part.examples for each in examples)
            change = f"swaps in {_counted(new, 'failed case')}" if swapped else _counted(len(examples), "example")
            proposals.append(Proposal(_with(context, name, examples), context.describe(name, change)))
    return proposals


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _shortened(context: Context, name: str, examples: list[Example], spared: set[Example]) -> list[Example]:
    """Drops examples from the end until the prompt fits. The `spared` go only after all others."""
    room, leaving = context.room_chars(), sorted(examples, key=lambda each: each not in spared)
    while examples and len(_with(context, name, examples).candidate.text) > room:
        removed = leaving.pop()
        examples = [each for each in examples if each is not removed]
    return examples


def _with(context: Context, name: str, examples: list[Example]) -> Recipe:
    recipe = context.parent.recipe
    return recipe.with_part(name, replace(recipe.parts[name], examples=tuple(examples)))


def _pool(context: Context) -> dict[str, Example]:
    """The answer is the case's `expected`. Where that is not one answer, it is a passing output."""
    pool = {}
    for case in context.task.train:
        if case.expected is None or isinstance(case.expected, list):
            answer = _passing_output(context, case.id)
        else:
            answer = as_text(case.expected).strip()
        if answer and can_be_shown(case, answer, context.task.syntax):
            pool[case.id] = Example(case, answer)
    return pool


def can_be_shown(case: Case, answer: str, syntax: Syntax) -> bool:
    """A conversation is no single input, and a placeholder that cannot be escaped would be filled in."""
    return isinstance(case.input, str) and not syntax.slots(syntax.escape(f"{case.input} {answer}"))


def _passing_output(context: Context, case_id: str) -> str | None:
    outcomes = [trial.evaluation.outcomes.get(case_id) for trial in context.trials]
    passing = [
        (attempt.grade.score, attempt.transcript.output)
        for outcome in filter(None, outcomes)
        for attempt in outcome.attempts
        if attempt.grade and attempt.grade.passed and attempt.transcript and not attempt.transcript.truncated
    ]
    return max(passing, key=lambda each: each[0])[1].strip() if passing else None


def _balanced(context: Context, pool: dict[str, Example], size: int, first: bool) -> list[Example]:
    """Each label's most typical cases, with the labels in turn, since a small model copies a run of one label.

    On intent and slot tasks, typical cases did about as well as random ones.
    """
    random, by_label = context.random, defaultdict(list)
    for each in random.sample(list(pool.values()), len(pool)):
        by_label[context.task.labels[each.case.id]].append(each)
    per_label, chosen = math.ceil(size / len(by_label)), []
    for members in by_label.values():
        # Later sets choose from a random half, so that they differ.
        choices = len(members) if first else max(per_label, len(members) // 2)
        texts = [f"{each.case.text}\n{each.answer}" for each in members]
        chosen.append([members[index] for index in typical(texts, choices, size)])
    rounds = [[each for each in one if each] for one in zip_longest(*chosen)]
    return [each for one in rounds for each in random.sample(one, len(one))][:size]
