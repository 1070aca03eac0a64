"""What a proposer may look at, and the proposer of few-shot examples."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from promptvet.config.prompts import all_fields, slots
from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.records import CaseResult
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example, Proposal, Recipe, Trial
from promptvet.search.task import PartEdit, Task
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, is_empty


@dataclass(frozen=True)
class Context:
    """The `parent` is the trial to change: the `best`, or with `goal: cost` a cheaper one."""

    task: Task
    best: Trial
    parent: Trial
    trials: Sequence[Trial]
    ranking: Ranking
    random: Random

    def failures(self) -> list[CaseResult]:
        """The cases that the parent failed, without those that ended in an error."""
        return failures_of(self.parent.evaluation, self.task.objective)

    def blamed(self) -> list[tuple[str, CaseResult]]:
        """Each failure with the prompt part to change for it, drawn at random by its odds of being at fault."""
        edits = list(self._single_edits())
        odds = [(self.task.parts.suspects(each, edits), each) for each in self.failures()]
        return [(self.random.choice(list(parts.elements())), each) for parts, each in odds if parts]

    def room_chars(self) -> float:
        """How long a child may be. With `goal: cost`, a guess at what would still be cheaper than the best."""
        if self.parent is self.best or self.task.settings.goal != "cost":
            return self.task.max_chars
        length = len(self.parent.recipe.candidate.text)
        request = length + fmean(len(case.text) for case in self.task.train)
        spare = (self.ranking.cost_ratio(self.parent, self.best) - 1) * request * self.random.uniform(0.3, 1)
        return min(self.task.max_chars, length + spare)

    def describe(self, part: str, change: str) -> str:
        return f"{part}: {change}" if len(self.parent.recipe.parts) > 1 else change

    def _single_edits(self) -> Iterator[PartEdit]:
        for trial in self.trials:
            if trial.parent is not None:
                parent = self.trials[trial.parent]
                changed = [name for name, part in trial.recipe.parts.items() if part != parent.recipe.parts[name]]
                if len(changed) == 1:
                    yield PartEdit(changed[0], parent.evaluation, trial.evaluation)


# Train cases as few-shot examples, in random label-balanced sets.
#
# Sets differ so much that trying many pays better than improving one: swapping in failed cases seldom gave a new best.

# The rest of train must be enough to tell whether the examples help.
MOST_OF_TRAIN = 1 / 3
_RETRIEVED = re.compile(r"context|passage|doc|source|knowledge|retriev|chunk|资料|上下文|文档|知识", re.IGNORECASE)


def propose(context: Context, count: int) -> list[Proposal]:
    task, recipe = context.task, context.parent.recipe
    pool = example_pool(task, context.trials) if task.settings.examples and task.parts.answering() else {}
    most, proposals = min(task.settings.examples, int(len(task.train) * MOST_OF_TRAIN)), []
    for _ in range(count if pool and most else 0):
        name = context.random.choice(task.parts.answering())
        drawn = draw_examples([each.case for each in pool.values()], most, context.random)
        part = replace(recipe.parts[name], examples=tuple(pool[case.id] for case in drawn))
        child = fitted(recipe.with_part(name, part), context.room_chars())
        if shown := len(child.parts[name].examples):
            proposals.append(
                Proposal(
                    child,
                    context.describe(
                        name, Notice("trial.change_example" if shown == 1 else "trial.change_examples", count=shown)
                    ),
                )
            )
    return proposals


def draw_examples(cases: Sequence[Case], most: int, random: Random) -> list[Case]:
    """As evenly over the labels as `most` allows. The labels take turns, since a small model copies a run of one."""
    labels, turns = labels_of(cases), dict[str, int]()
    order = []
    for case in random.sample(cases, len(cases)):
        turns[labels[case.id]] = turn = turns.get(labels[case.id], 0) + 1
        order.append((turn, random.random(), case))
    return [case for _, _, case in sorted(order, key=lambda each: each[:2])[:most]]


def fitted(recipe: Recipe, most_chars: float) -> Recipe:
    """Drops the last examples until the prompt is short enough, or has none."""
    while len(recipe.candidate.text) > most_chars and any(part.examples for part in recipe.parts.values()):
        name, part = max(recipe.parts.items(), key=lambda each: len(each[1].examples))
        recipe = recipe.with_part(name, replace(part, examples=part.examples[:-1]))
    return recipe


def example_pool(task: Task, trials: Sequence[Trial]) -> dict[str, Example]:
    """The cases that can be examples. The answer is `expected`, or where that is not one answer, a passing output.

    An example without the passage or the tool call that its answer came from would freeze a fact, and show the model
    skipping the tool.
    """
    names = [*all_fields(task.baseline.prompts.values(), task.syntax), *_retrieved_fields(task)]
    varying = [n for n in dict.fromkeys(names) if n != "input" and len({as_text(c.get(n)) for c in task.train}) > 1]
    if task.tools or (not varying and _has_a_slot_for_passages(task)):
        return {}
    pool = {}
    for case in task.train:
        is_one_answer = case.expected is not None and not isinstance(case.expected, list)
        answer = as_text(case.expected).strip() if is_one_answer else _passing_output(case, trials)
        given = {name: as_text(case.get(name)) for name in varying if not is_empty(case.get(name))}
        # A conversation is no single input, and a placeholder that cannot be escaped would be filled in.
        texts = " ".join([case.text, answer, *given.values()])
        is_plain = isinstance(case.input, str) and not task.syntax.slots(task.syntax.escape(texts))
        if answer and is_plain and not _was_looked_up(case, trials):
            pool[case.id] = Example(case, answer, given)
    return pool


def _retrieved_fields(task: Task) -> list[str]:
    return [name for case in task.train for name in task.shown(case) if name.casefold() in ("context", "passages")]


def _has_a_slot_for_passages(task: Task) -> bool:
    return any(_RETRIEVED.search(slot) for each in task.baseline.prompts.values() for slot in slots(each, task.syntax))


def _was_looked_up(case: Case, trials: Sequence[Trial]) -> bool:
    outcomes = [trial.evaluation.results[case.id] for trial in trials if case.id in trial.evaluation.results]
    return any(
        calls_in(each.messages) or any(_RETRIEVED.search(name) and value for name, value in each.data.items())
        for outcome in outcomes
        for each in outcome.attempts
    )


def _passing_output(case: Case, trials: Sequence[Trial]) -> str:
    passing = [
        (attempt.score or 0, attempt.output)
        for outcome in filter(None, (trial.evaluation.results.get(case.id) for trial in trials))
        for attempt in outcome.attempts
        if attempt.passed and attempt.output is not None and not attempt.truncated
    ]
    return max(passing, key=lambda each: each[0])[1].strip() if passing else ""
