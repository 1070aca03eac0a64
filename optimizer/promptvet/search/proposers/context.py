"""What a proposer may look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from promptvet.evaluation.outcome import Outcome
from promptvet.search.blame import suspects
from promptvet.search.ranking import Ranking
from promptvet.search.task import Task
from promptvet.search.trial import Trial


@dataclass(frozen=True)
class Context:
    """The `parent` is the `best` trial, unless it is a cheaper one that needs help."""

    task: Task
    best: Trial
    parent: Trial
    trials: Sequence[Trial]
    ranking: Ranking
    random: Random

    def failures(self) -> list[Outcome]:
        """The parent's answered cases that have something to teach."""
        objective = self.task.objective
        return [
            each
            for each in sorted(self.parent.evaluation.answered, key=lambda outcome: outcome.case.id)
            if each.score < 1
            or any(each.vetoes.values())
            or (objective.counts(each.case) and objective.point(each) < 1)
        ]

    def blamed(self) -> list[tuple[str, Outcome]]:
        """Each failure that a part may cure, with the part drawn by its odds of being at fault."""
        odds = [(suspects(self.task, each, self.trials), each) for each in self.failures()]
        return [(self.random.choice(list(parts.elements())), each) for parts, each in odds if parts]

    def room_chars(self) -> float:
        """How long a child may be. With `goal: cost`, a guess at what would still be cheaper than the best."""
        if self.parent is self.best:
            return self.task.max_chars
        length = len(self.parent.recipe.candidate.text)
        request = length + fmean(len(case.text) for case in self.task.train)
        spare = (self.ranking.cost_ratio(self.parent, self.best) - 1) * request * self.random.uniform(0.3, 1)
        return min(self.task.max_chars, length + spare)

    def describe(self, part: str, change: str) -> str:
        return f"{part}: {change}" if len(self.parent.recipe.parts) > 1 else change
