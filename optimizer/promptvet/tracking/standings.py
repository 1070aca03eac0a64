"""What became of each trial, and where it stands in MLflow's list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from promptvet.journal.lookup import winner_trial
from promptvet.journal.records import Run
from promptvet.journal.store import Journal
from promptvet.results import TrialResult

Role = Literal["winner", "best", "baseline", "replaced", "dropped"]
"""The `best` leads on train, and has not met the held-out cases. A `replaced` trial was the best for a time."""


@dataclass(frozen=True)
class Standing:
    """`rank` counts from 1."""

    trial: TrialResult
    role: Role
    rank: int


def standings(journal: Journal, run: Run) -> list[Standing]:
    """By trial number. A `confirm` has the two trials of its search that it compared."""
    search, winner = run.search or run.id, winner_trial(journal, run)
    trials = journal.trials(search)
    if run.search:
        trials = [each for each in trials if run.result and each.number in (0, winner)]
    # A trial that is saved between these two readings is seen to by the next sync.
    kept = {each.number for each in trials if each.kept}
    last_kept = next((each for each in reversed(journal.trial_numbers(search).values()) if each in kept), None)
    # A search against saved scores starts from the experiment's own prompt, which is a challenger.
    baseline = None if run.kind == "optimize" and "--baseline" in run.options else 0
    return ranked(trials, winner, last_kept, baseline)


def ranked(
    trials: Sequence[TrialResult], winner: int | None, last_kept: int | None, baseline: int | None
) -> list[Standing]:
    """The winner, or else the best, leads. A score on more cases outranks any score on fewer."""
    leader = last_kept if winner is None else winner

    def role(trial: TrialResult) -> Role:
        if trial.number == winner:
            return "winner"
        if trial.number == baseline:
            return "baseline"
        return "best" if trial.number == leader else "replaced" if trial.kept else "dropped"

    order = sorted(trials, key=lambda each: (each.number != leader, -each.summary.cases, -_earned(each), each.number))
    ranks = {each.number: rank for rank, each in enumerate(order, 1)}
    return [Standing(each, role(each), ranks[each.number]) for each in trials]


def _earned(trial: TrialResult) -> float:
    """A summary's mean leaves out the cases with errors. Here they count as 0."""
    summary = trial.summary
    return (summary.objective or 0) * (summary.cases - summary.errors)
