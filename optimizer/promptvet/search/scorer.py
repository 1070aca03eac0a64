"""A strategy's only way to score a candidate. The guards, the budget and the journal are applied here."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from promptvet.evaluation.outcome import Evaluation, Work
from promptvet.results.reasons import english
from promptvet.search.guards import example_ids, objection
from promptvet.search.recipe import Recipe
from promptvet.search.task import Task
from promptvet.search.trial import Proposal, Trial
from promptvet_metrics import Case


class Runner(Protocol):
    """Makes the calls, within the search's part of the budget."""

    def score(self, work: Work) -> list[Evaluation]:
        """Raises OutOfBudget rather than touch what the confirmation needs."""
        ...

    def remaining(self) -> int:
        """How many more cases the budget lets the search score."""
        ...


class Scorer:
    def __init__(
        self,
        task: Task,
        baseline: Evaluation,
        runner: Runner,
        on_trial: Callable[[Trial], None] = lambda trial: None,
        on_drop: Callable[[str, str], None] = lambda proposer, why: None,
    ) -> None:
        """`on_trial` gets each trial that is settled. `on_drop` gets the proposer of each refused child, and why."""
        self._task = task
        self._runner = runner
        self._on_trial = on_trial
        self._on_drop = on_drop
        self._train = {case.id: case for case in task.train}
        recipe = Recipe.of(task.baseline, task.syntax)
        self.baseline = Trial(0, recipe, "baseline", english("trial.change_none"), None, frozenset(), baseline)
        self.best = self.baseline
        """The trial that was kept last."""
        self._trials = {recipe.candidate.id: self.baseline}
        self._settled: dict[Trial, str] = {}
        self.settle(self.baseline, "kept", english("trial.why_baseline"))

    @property
    def trials(self) -> list[Trial]:
        """By number."""
        return list(self._trials.values())

    def find(self, recipe: Recipe) -> Trial | None:
        return self._trials.get(recipe.candidate.id)

    def admit(self, proposer: str, proposal: Proposal, parent: Trial) -> Trial | None:
        """A new trial with no scores yet, or None if a guard refuses the proposal."""
        if not (recipe := proposal.recipe):
            self._on_drop(proposer, proposal.change)
            return None
        if why := objection(self._task, recipe, tried=self._trials.keys()):
            self._on_drop(proposer, f"{why}: {proposal.change}")
            return None
        examples, unscored = example_ids(self._task, recipe), Evaluation(recipe.candidate)
        trial = Trial(len(self._trials), recipe, proposer, proposal.change, parent.number, examples, unscored)
        trial.insight = proposal.insight
        self._trials[recipe.candidate.id] = trial
        return trial

    def score(self, trials: Sequence[Trial], cases: Sequence[Case]) -> None:
        """Gives each trial the outcomes that it lacks. Raises OutOfBudget when the budget cannot pay for them."""
        self._check_admitted(trials)
        if any(self._train.get(case.id) != case for case in cases):
            raise ValueError("Only the task's train cases can be scored.")
        work = [(each.recipe.candidate, [c for c in cases if c.id not in each.evaluation.outcomes]) for each in trials]
        for trial, new in zip(trials, self._runner.score(work), strict=True):
            trial.evaluation = Evaluation(new.candidate, trial.evaluation.outcomes | new.outcomes)

    def remaining(self) -> int:
        """How many more cases can be scored."""
        return self._runner.remaining()

    def settle(self, trial: Trial, state: Literal["paused", "dropped", "kept"], why: str) -> None:
        """Records what became of a trial. One that is kept is the new best, and must have seen every train case."""
        self._check_admitted([trial])
        if state == "kept":
            if trial.evaluation.outcomes.keys() != self._train.keys():
                raise ValueError("Only a trial that is scored on every train case can be kept.")
            self.best = trial
        trial.state, trial.why = state, why
        self._settled[trial] = state
        self._on_trial(trial)

    def settled_as(self, trial: Trial) -> str | None:
        """The state that `settle` last recorded, whatever a strategy has written on the trial since."""
        return self._settled.get(trial)

    def _check_admitted(self, trials: Sequence[Trial]) -> None:
        if any(self.find(trial.recipe) is not trial for trial in trials):
            raise ValueError("Only a trial from `admit` can be scored or settled.")
