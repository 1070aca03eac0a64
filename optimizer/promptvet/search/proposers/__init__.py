"""The proposers, which make new candidates from a parent: by rewriting, by examples, or by other settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Trial
from promptvet.search.task import PartEdit, Task

# A child of a cheaper parent may use a random share of that parent's saving, of at least this.
MIN_SHARE_OF_SAVING = 0.3


@dataclass(frozen=True)
class ProposalContext:
    """What a proposer may look at. The `parent` is the trial to change: the `best` so far, or else a cheaper one."""

    task: Task
    best: Trial
    parent: Trial
    trials: Sequence[Trial]
    ranking: Ranking
    random: Random

    def draw_parts_at_fault(self) -> list[str]:
        """Returns a prompt part for each of the parent's failures, drawn at random by its odds of having caused it."""
        edits = list(self._single_part_edits())
        parts = []
        for failure in failures_of(self.parent.evaluation, self.task.objective):
            if odds := self.task.parts.odds_of_fault(failure, edits):
                parts.append(self.random.choice(list(odds.elements())))
        return parts

    def draw_max_chars(self) -> float:
        """Returns how long a child may be. For a cheaper parent, it guesses what would stay below the best's cost."""
        if self.parent is self.best:
            return self.task.max_chars
        prompt_chars = len(self.parent.recipe.candidate.text)
        request_chars = prompt_chars + fmean(len(case.text) for case in self.task.train)
        saved_chars = (self.ranking.cost_ratio(self.parent, self.best) - 1) * request_chars
        return min(self.task.max_chars, prompt_chars + saved_chars * self.random.uniform(MIN_SHARE_OF_SAVING, 1))

    def change_of_part(self, part: str, change: str) -> str:
        """Returns a proposal's `change`, which names the part if the prompt has several."""
        if len(self.parent.recipe.parts) > 1:
            return Notice("trial.change_of_part", part=part, change=change)
        return change

    def _single_part_edits(self) -> Iterator[PartEdit]:
        for trial in self.trials:
            if trial.parent is None:
                continue
            parent = self.trials[trial.parent]
            changed = [name for name, part in trial.recipe.parts.items() if part != parent.recipe.parts[name]]
            if len(changed) == 1:
                yield PartEdit(changed[0], parent.evaluation, trial.evaluation)
