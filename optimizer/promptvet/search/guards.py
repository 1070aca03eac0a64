"""Reasons to drop a new candidate before any call is spent on it."""

from collections.abc import Collection

from promptvet.prompts.content import literal_text
from promptvet.prompts.quoting import quoted_in
from promptvet.results.reasons import english
from promptvet.search.recipe import Recipe
from promptvet.search.slots import slot_objection
from promptvet.search.task import Task
from promptvet_metrics.values import normal


def pasted(task: Task, text: str) -> set[str]:
    return quoted_in(text, task.train, literal_text(task.baseline.prompts.values(), task.syntax))


def example_ids(task: Task, recipe: Recipe) -> frozenset[str]:
    """The train cases that are in a candidate's prompt, and their duplicates. Its scores on them do not count."""
    shown = {normal(each.case.text, ignore_case=True) for part in recipe.parts.values() for each in part.examples}
    copies = {case.id for case in task.train if normal(case.text, ignore_case=True) in shown}
    return frozenset(copies | pasted(task, recipe.wording))


def objection(task: Task, recipe: Recipe, tried: Collection[str]) -> str | None:
    candidate = recipe.candidate
    for name, content in candidate.prompts.items():
        if name in task.settings.frozen and content != task.baseline.prompts[name]:
            return english("trial.why_frozen", part=name)
        if why := slot_objection(task, name, content):
            return why
    for text in task.settings.keep:
        if text not in candidate.text:
            return english("trial.why_loses_text", text=text)
    if len(candidate.text) > task.max_chars:
        return english("trial.why_too_long", length=len(candidate.text), most=task.max_chars)
    if candidate.id in tried:
        return english("trial.why_repeats")
    # A user's own variant may quote cases. It is still tried, but its scores on those cases do not count.
    own = pasted(task, "\n".join(literal_text(prompts.values(), task.syntax) for prompts in task.variants.values()))
    if copied := pasted(task, recipe.wording) - own:
        return english("trial.why_pastes", case=min(copied))
    return None
