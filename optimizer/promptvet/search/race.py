"""Races new candidates (the field) against the best so far (the incumbent).

Each step, or rung, doubles the cases and halves the field. A rung ends before the next is chosen, which can leave
connections idle. Filling them would mean paying for candidates that are about to be dropped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.trial import Trial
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


@dataclass(frozen=True)
class Race:
    scorer: Scorer
    ranking: Ranking
    incumbent: Trial
    order: Sequence[Case]

    def run(self, field: list[Trial]) -> Trial | None:
        """The new incumbent, if there is one. Only a trial scored on every case can win."""
        # Scores on the incumbent's examples do not count, so those cases are a last rung that few trials reach.
        sizes = sorted({*rungs(len(self.order) - len(self.incumbent.example_ids)), len(self.order)})
        for size, following in pairwise(sizes):
            survivors = self._rung(field, size)
            # Enough of the budget must be left to score one survivor on every case.
            affordable = (self.scorer.remaining() - (len(self.order) - following)) // (following - size)
            room = max(1, min(math.ceil(len(field) / 2), affordable))
            field = survivors[:room]
            for trial in survivors[room:]:
                self.scorer.settle(trial, "paused", f"behind trial {field[0].number} on {size} cases")
        if not (finishers := self._rung(field, len(self.order))):
            return None
        winner, *others = finishers
        for trial in others:
            self.scorer.settle(trial, "dropped", f"no better than trial {winner.number}")
        self.scorer.settle(winner, "kept", self.ranking.why_it_wins(winner, self.incumbent))
        return winner

    def _rung(self, field: list[Trial], size: int) -> list[Trial]:
        """Scores the field on the first `size` cases. Returns those not rejected, best first."""
        cases = self.order[:size]
        self.scorer.score(field, cases)
        ids, survivors = [case.id for case in cases], []
        for trial in field:
            if why := self.ranking.rejection(trial, self.incumbent, ids):
                self.scorer.settle(trial, "dropped", why)
            else:
                survivors.append(trial)
        return sorted(survivors, key=lambda trial: self.ranking.rank(trial, self.incumbent, ids))
