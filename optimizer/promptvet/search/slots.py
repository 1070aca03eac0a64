"""A new candidate must still be the user's template: the same slots, and one that their cases can fill."""

from promptvet.prompts.content import Content, fields, render, slots
from promptvet.prompts.syntax import Syntax, TemplateFault
from promptvet.results.reasons import english
from promptvet.search.task import Task
from promptvet_metrics import Case


def slot_objection(task: Task, part: str, content: Content) -> str | None:
    syntax, baseline = task.syntax, task.baseline.prompts[part]
    try:
        after = slots(content, syntax)
    except TemplateFault as fault:
        return english("trial.why_bad_template", syntax=str(syntax.name), cause=fault.cause)
    before = slots(baseline, syntax)
    # The user's own variant may use the same fields in other ways, and so may its rewrites.
    if syntax.name and any(slots(each[part], syntax).keys() == after.keys() for each in task.variants.values()):
        before = after
    old_fields, new_fields = ({name: name for name in fields(each, syntax)} for each in (baseline, content))
    return (
        _difference(before, after, "placeholder")
        or _difference(old_fields, new_fields, "field")
        or _unfillable(task, baseline, content)
    )


def _difference(before: dict[str, str], after: dict[str, str], what: str) -> str | None:
    if lost := before.keys() - after.keys():
        return english(f"trial.why_loses_{what}", name=before[min(lost)])
    if invented := after.keys() - before.keys():
        return english(f"trial.why_invents_{what}", name=after[min(invented)])
    return None


def _unfillable(task: Task, baseline: Content, content: Content) -> str | None:
    """Only in Jinja does a slot's place matter: it may have been moved out of its `if`."""
    for case in task.train if task.syntax.name == "jinja" and content != baseline else ():
        if (cause := _fault(content, case, task.syntax)) and not _fault(baseline, case, task.syntax):
            return english("trial.why_unfillable", case=case.id, cause=cause)
    return None


def _fault(content: Content, case: Case, syntax: Syntax) -> str | None:
    try:
        render(content, case, syntax)
    except TemplateFault as fault:
        return fault.cause
    return None
