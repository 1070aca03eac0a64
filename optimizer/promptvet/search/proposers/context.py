"""What a proposer may look at."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from promptvet.analysis.blame import PartEdit
from promptvet.analysis.failures import failures_of
from promptvet.evaluation.outcome import Outcome
from promptvet.search.ranking import Ranking
from promptvet.search.task import Task
from promptvet.search.trial import Trial


@dataclass(frozen=True)
class Context:
    """The `parent` is the trial to change: the `best`, or with `goal: cost` a cheaper one."""

    task: Task
    best: Trial
    parent: Trial
    trials: Sequence[Trial]
    ranking: Ranking
    random: Random

    def failures(self) -> list[Outcome]:
        """The cases that the parent failed, without those that ended in an error."""
        return failures_of(self.parent.evaluation, self.task.objective)

    def blamed(self) -> list[tuple[str, Outcome]]:
        """Each failure with the prompt part to change for it, drawn at random by its odds of being at fault."""
        edits = list(self._single_edits())
        odds = [(self.task.parts.suspects(each, edits), each) for each in self.failures()]
        return [(self.random.choice(list(parts.elements())), each) for parts, each in odds if parts]

    def room_chars(self) -> float:
        """How long a child may be. With `goal: cost`, a guess at what would still be cheaper than the best."""
        if self.parent is self.best or self.task.settings.goal != "cost":
            return self.task.max_chars
        length = len(self.parent.recipe.candidate.text)
        request = length + fmean(len(case.text) for case in self.task.train)
        spare = (self.ranking.cost_ratio(self.parent, self.best) - 1) * request * self.random.uniform(0.3, 1)
        return min(self.task.max_chars, length + spare)

    def describe(self, part: str, change: str) -> str:
        return f"{part}: {change}" if len(self.parent.recipe.parts) > 1 else change

    def _single_edits(self) -> Iterator[PartEdit]:
        for trial in self.trials:
            if trial.parent is not None:
                parent = self.trials[trial.parent]
                changed = [name for name, part in trial.recipe.parts.items() if part != parent.recipe.parts[name]]
                if len(changed) == 1:
                    yield PartEdit(changed[0], parent.evaluation, trial.evaluation)
