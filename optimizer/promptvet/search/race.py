"""Races new candidates (the field) against the best so far (the incumbent).

Each step, or rung, doubles the cases and halves the field. A rung ends before the next is chosen, which can leave
connections idle. Filling them would mean paying for candidates that are about to be dropped.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from promptvet.analysis.failures import failures_of
from promptvet.results.reasons import english
from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.search.trial import Trial
from promptvet.stats.sampling import stratified
from promptvet_metrics import Case

FIRST_RUNG = 16


def rungs(cases: int) -> list[int]:
    sizes = [min(FIRST_RUNG, cases)]
    while sizes[-1] < cases:
        sizes.append(min(2 * sizes[-1], cases))
    return sizes


def race_cost(field: int, cases: int) -> int:
    """The most cases that a race scores."""
    cost, seen = 0, 0
    for size in rungs(cases):
        cost += field * (size - seen)
        field, seen = math.ceil(field / 2), size
    return cost


def case_order(task: Task, best: Trial, field: Sequence[Trial], ranking: Ranking, random: Random) -> list[Case]:
    """Shuffled for each race, or the first cases would favour the incumbent, which they helped to pick."""
    outcomes = best.evaluation.outcomes
    order = stratified(task.train, lambda case: (task.labels[case.id], outcomes[case.id].score == 1), random)
    # A trial's scores on its own examples do not count, so cases that few trials show as examples come first.
    times_shown = Counter(case for trial in field for case in trial.example_ids)
    order.sort(key=lambda case: times_shown[case.id])
    # A cure for a rare failure or violation can only show on the cases that have it.
    must_repair = ranking.excess_violations(best, outcomes)
    failed = {
        e.case.id for e in failures_of(best.evaluation, task.objective) if not must_repair or any(e.vetoes.values())
    }
    first = [case.id for case in order if case.id in failed and case.id not in best.example_ids][: FIRST_RUNG // 4]
    # Scores on the incumbent's examples count for neither side, so those cases come last.
    return sorted(order, key=lambda case: (case.id in best.example_ids, case.id not in first))


@dataclass(frozen=True)
class Race:
    """`objection` may say why a trial that has seen some cases is not worth so many more."""

    scorer: Scorer
    ranking: Ranking
    incumbent: Trial
    order: Sequence[Case]
    objection: Callable[[Trial, Trial, Collection[str], int], str | None] = lambda trial, incumbent, ids, more: None

    def run(self, field: list[Trial]) -> Trial | None:
        """The new incumbent, if there is one. Only a trial scored on every case can win."""
        # Scores on the incumbent's examples do not count, so those cases are a last rung that few trials reach.
        sizes = sorted({*rungs(len(self.order) - len(self.incumbent.example_ids)), len(self.order)})
        for size, following in pairwise(sizes):
            survivors = self._rung(field, size, following - size)
            # Enough of the budget must be left to score one survivor on every case.
            affordable = (self.scorer.remaining() - (len(self.order) - following)) // (following - size)
            room = max(1, min(math.ceil(len(field) / 2), affordable))
            field = survivors[:room]
            for trial in survivors[room:]:
                self.scorer.settle(trial, "paused", english("trial.why_set_aside", trial=field[0].number, cases=size))
        if not (finishers := self._rung(field, len(self.order), 0)):
            return None
        winner, *others = finishers
        for trial in others:
            self.scorer.settle(trial, "dropped", english("trial.why_no_better", trial=winner.number))
        self.scorer.settle(winner, "kept", self.ranking.why_it_wins(winner, self.incumbent))
        return winner

    def _rung(self, field: list[Trial], size: int, more: int) -> list[Trial]:
        """Scores the field on the first `size` cases. Returns those not rejected, best first."""
        cases = self.order[:size]
        self.scorer.score(field, cases)
        ids, survivors = [case.id for case in cases], []
        for trial in field:
            why = self.ranking.rejection(trial, self.incumbent, ids)
            if more and not why:
                why = self.objection(trial, self.incumbent, ids, more)
            if why:
                self.scorer.settle(trial, "dropped", why)
            else:
                survivors.append(trial)
        return sorted(survivors, key=lambda trial: self.ranking.rank(trial, self.incumbent, ids))
