"""With `goal: cost`, a model gets only a few trials until one of them comes within reach of the baseline."""

import sys
from dataclasses import dataclass

from promptvet.search.race import FIRST_RUNG
from promptvet.search.ranking import Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.search.trial import Trial

# How far beyond the margin a model's best trial may be, for more work on it to pay.
REACH = 0.05


@dataclass(frozen=True)
class Screening:
    task: Task
    scorer: Scorer
    ranking: Ranking

    def room(self, model: str | None, proposer: str, screened: int) -> int:
        """How many more trials this proposer may have on the model, if it gets `screened` on one out of reach."""
        trials = [each for each in self.scorer.trials if each.recipe.model == model]
        if self.task.settings.goal != "cost" or any(map(self._is_within_reach, trials)):
            return sys.maxsize
        return max(0, screened - sum(each.proposer == proposer for each in trials))

    def _is_within_reach(self, trial: Trial) -> bool:
        """One rung is too few cases to tell."""
        ids, baseline = trial.evaluation.outcomes, self.scorer.baseline
        is_measured = len(ids) >= min(2 * FIRST_RUNG, len(self.task.train))
        return is_measured and self.ranking.lead(trial, baseline, ids).gain >= -self.task.look.margin - REACH
