"""The proposers, which derive new candidates (children) from a parent trial, and the context that they all receive.

`rewriting.py` has an LLM rewrite the instruction, `examples.py` adds few-shot examples, and `settings.py` changes the
model or its parameters. A strategy calls them, and scores the proposals that they return.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from statistics import fmean

from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Trial
from promptvet.search.task import PartEdit, Task
from promptvet_metrics import Case

# The lower bound of the random share in `ProposalContext.draw_max_chars`.
MIN_SHARE_OF_SAVING = 0.3


@dataclass(frozen=True)
class ProposalContext:
    """The state of the search, as a proposer sees it.

    `parent` is the trial to change: usually the `best` so far, but with `goal: cost` it may be a cheaper trial.
    `trials` holds all trials, indexed by their number. The proposer model must learn nothing of the `blind_ids`.
    """

    task: Task
    best: Trial
    parent: Trial
    trials: Sequence[Trial]
    ranking: Ranking
    random: Random
    blind_ids: frozenset[str] = frozenset()

    @property
    def readable(self) -> list[Case]:
        """The train cases that the proposer model may read."""
        return [case for case in self.task.train if case.id not in self.blind_ids]

    def draw_parts_at_fault(self, preferred: Collection[str] = ()) -> list[str]:
        """Returns a prompt part for each of the parent's failures, drawn at random by its odds of having caused it.

        If any of the `preferred` parts may have caused a failure, one of them is drawn for it.
        """
        edits = list(self._single_part_edits())
        parts = []
        for failure in failures_of(self.parent.evaluation, self.task.objective):
            if failure.case.id not in self.blind_ids and (odds := self.task.parts.odds_of_fault(failure, edits)):
                choices = list(odds.elements())
                parts.append(self.random.choice([part for part in choices if part in preferred] or choices))
        return parts

    def draw_max_chars(self) -> float:
        """Returns the maximum length of a child's prompt.

        A parent that is cheaper than the best trial must stay cheaper. So its saving is converted to characters, and
        the child may grow by a random share of those.
        """
        if self.parent is self.best:
            return self.task.max_chars
        prompt_chars = len(self.parent.recipe.candidate.text)
        request_chars = prompt_chars + fmean(len(case.text) for case in self.task.train)
        saved_chars = (self.ranking.cost_ratio(self.parent, self.best) - 1) * request_chars
        return min(self.task.max_chars, prompt_chars + saved_chars * self.random.uniform(MIN_SHARE_OF_SAVING, 1))

    def change_of_part(self, part: str, change: str) -> str:
        """Returns the description of a change, with the part's name added if the prompt has several parts."""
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
