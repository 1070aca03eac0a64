"""Explains the winner: each change that led to it, and the train cases whose label looks wrong."""

from collections.abc import Sequence

from promptvet.analysis.changes import fixed_and_broken
from promptvet.analysis.failures import failures_of
from promptvet.results.search import Lesson, Suspect
from promptvet.search.task import Task
from promptvet.search.trial import Trial


def lessons(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Lesson]:
    """From the baseline to the best. `trials` are all of them, by number."""
    found, trial = [], best
    while trial.parent is not None:
        parent = trials[trial.parent]
        fixed, broken = fixed_and_broken(parent.evaluation, trial.evaluation, task.objective)
        found.append(
            Lesson(
                trial=trial.number,
                proposer=trial.proposer,
                change=trial.change,
                findings=trial.insight.findings if trial.insight else "",
                fixed=[each for each in fixed if each not in trial.example_ids],
                broke=broken,
            )
        )
        trial = parent
    return found[::-1]


def suspects(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Suspect]:
    """Those that the proposer doubts, and that the best still fails."""
    doubts = {name: why for trial in trials if trial.insight for name, why in trial.insight.suspects.items()}
    return [
        Suspect(id=each.case.id, input=each.case.input, expected=each.case.expected, why=doubts[each.case.id])
        for each in failures_of(best.evaluation, task.objective)
        if each.case.id in doubts
    ]
