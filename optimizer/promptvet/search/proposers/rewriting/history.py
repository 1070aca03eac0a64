"""The attempts on the current instruction that lost, so that the proposer does not repeat them.

Attempts on earlier instructions are left out: in the benchmark, showing them gave no better prompts.
"""

import difflib
from collections.abc import Sequence

from promptvet.analysis.changes import fixed_and_broken
from promptvet.search.proposers.context import Context
from promptvet.search.proposers.rewriting.evidence import as_data
from promptvet.search.proposers.rewriting.fitting import clipped, those_that_fit
from promptvet.search.trial import Trial
from promptvet_metrics.values import quote

MOST_CASES_NAMED = 30


def history(context: Context, part: str, refusals: Sequence[str], room: int) -> str:
    """Oldest first. Where there is no room for all, the oldest are left out."""
    current = _text(context.parent, part)
    attempts = [
        _attempt(context, part, trial, context.trials[trial.parent], room // 2)
        for trial in context.trials
        if trial.parent is not None and trial.evaluation.outcomes and trial.state != "kept"
        if _text(context.trials[trial.parent], part) == current != _text(trial, part)
    ]
    attempts += [f"An attempt was refused untested: {as_data(why)}." for why in dict.fromkeys(refusals)]
    return "\n\n".join(reversed(those_that_fit(reversed(attempts), room)))


def _attempt(context: Context, part: str, trial: Trial, parent: Trial, room: int) -> str:
    fixed, broken = fixed_and_broken(parent.evaluation, trial.evaluation, context.task.objective)
    numbers, outcomes = context.task.numbers, trial.evaluation.outcomes
    answers = [
        f"{numbers[each]} (it answered {quote(worst.output, 60)})"
        if (worst := outcomes[each].worst.transcript)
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
