"""Which trials are worth building on, beside the best."""

from collections.abc import Callable, Sequence
from random import Random

from promptvet.analysis.changes import fixed_and_broken
from promptvet.search.ranking import Ranking
from promptvet.search.task import Task
from promptvet.search.trial import Trial


def other_parent(task: Task, best: Trial, trials: Sequence[Trial], ranking: Ranking, random: Random) -> Trial:
    """A fully scored rival, drawn by the cases that it gets right and the best does not. Or else the best.

    Always building on the best can end at an instruction that no small change improves.
    """
    rivals, ids = {}, best.evaluation.outcomes
    for trial in trials:
        if trial.evaluation.outcomes.keys() == ids.keys() and trial.example_ids == best.example_ids:
            fixed, broken = fixed_and_broken(best.evaluation, trial.evaluation, task.objective)
            is_safe = ranking.excess_violations(trial, ids) <= ranking.excess_violations(best, ids)
            if fixed and is_safe and 2 * len(fixed) >= len(broken):
                rivals[trial] = len(fixed)
    return random.choices(list(rivals), list(rivals.values()))[0] if rivals else best


def worth_lengthening(
    best: Trial, trials: Sequence[Trial], ranking: Ranking, has_room: Callable[[Trial], bool]
) -> Trial | None:
    """With `goal: cost`: the best while its proof is in doubt, and then the closest of the trials that are cheaper."""
    if ranking.is_in_doubt(best):
        return best
    cheaper = [t for t in trials if t.evaluation.outcomes and ranking.cost_ratio(t, best) > 1 and has_room(t)]
    return min(cheaper, key=lambda each: ranking.rank(each, best, each.evaluation.outcomes), default=None)
