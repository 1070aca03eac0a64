"""A strategy's only way to score a candidate. The guards, the budget and the journal are applied here."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, Protocol

from promptvet.config.prompts import Content, fields, literal_text, quoted_in, render, slots
from promptvet.config.templates import Syntax, TemplateFault
from promptvet.notices import Notice
from promptvet.records import Evaluation, Work
from promptvet.search.recipe import Proposal, Recipe, Trial
from promptvet.search.task import Task
from promptvet_metrics import Case
from promptvet_metrics.values import normal


def slot_objection(task: Task, part: str, content: Content) -> str | None:
    syntax, baseline = task.syntax, task.baseline.prompts[part]
    try:
        after = slots(content, syntax)
    except TemplateFault as fault:
        return Notice("trial.why_bad_template", syntax=str(syntax.name), cause=fault.cause)
    before = slots(baseline, syntax)
    # The user's own variant may use the same fields in other ways, and so may its rewrites.
    if syntax.name and any(slots(each[part], syntax).keys() == after.keys() for each in task.variants.values()):
        before = after
    old_fields, new_fields = ({name: name for name in fields(each, syntax)} for each in (baseline, content))
    return (
        _difference(before, after, "placeholder")
        or _difference(old_fields, new_fields, "field")
        or _unfillable(task, baseline, content)
    )


def _difference(before: dict[str, str], after: dict[str, str], what: str) -> str | None:
    if lost := before.keys() - after.keys():
        return Notice(f"trial.why_loses_{what}", name=before[min(lost)])
    if invented := after.keys() - before.keys():
        return Notice(f"trial.why_invents_{what}", name=after[min(invented)])
    return None


def _unfillable(task: Task, baseline: Content, content: Content) -> str | None:
    """Only in Jinja does a slot's place matter: it may have been moved out of its `if`."""
    for case in task.train if task.syntax.name == "jinja" and content != baseline else ():
        if (cause := _fault(content, case, task.syntax)) and not _fault(baseline, case, task.syntax):
            return Notice("trial.why_unfillable", case=case.id, cause=cause)
    return None


def _fault(content: Content, case: Case, syntax: Syntax) -> str | None:
    try:
        render(content, case, syntax)
    except TemplateFault as fault:
        return fault.cause
    return None


def pasted(task: Task, text: str) -> set[str]:
    return quoted_in(text, task.train, literal_text(task.baseline.prompts.values(), task.syntax))


def example_ids(task: Task, recipe: Recipe) -> frozenset[str]:
    """The train cases that are in a candidate's prompt, and their duplicates. Its scores on them do not count."""
    shown = {normal(each.case.text, ignore_case=True) for part in recipe.parts.values() for each in part.examples}
    copies = {case.id for case in task.train if normal(case.text, ignore_case=True) in shown}
    return frozenset(copies | pasted(task, recipe.wording))


def objection(task: Task, recipe: Recipe, tried: Collection[str]) -> str | None:
    candidate = recipe.candidate
    for name, content in candidate.prompts.items():
        if name in task.settings.frozen and content != task.baseline.prompts[name]:
            return Notice("trial.why_frozen", part=name)
        if why := slot_objection(task, name, content):
            return why
    for text in task.settings.keep:
        if text not in candidate.text:
            return Notice("trial.why_loses_text", text=text)
    if len(candidate.text) > task.max_chars:
        return Notice("trial.why_too_long", length=len(candidate.text), most=task.max_chars)
    if candidate.id in tried:
        return Notice("trial.why_repeats")
    # A user's own variant may quote cases. It is still tried, but its scores on those cases do not count.
    own = pasted(task, "\n".join(literal_text(prompts.values(), task.syntax) for prompts in task.variants.values()))
    if copied := pasted(task, recipe.wording) - own:
        return Notice("trial.why_pastes", case=min(copied))
    return None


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
        self.baseline = Trial(0, recipe, "baseline", Notice("trial.change_none"), None, frozenset(), baseline)
        self.best = self.baseline
        """The trial that was kept last."""
        self._trials = {recipe.candidate.id: self.baseline}
        self._settled: dict[Trial, str] = {}
        self.settle(self.baseline, "kept", Notice("trial.why_baseline"))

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
        work = [(each.recipe.candidate, [c for c in cases if c.id not in each.evaluation.results]) for each in trials]
        for trial, new in zip(trials, self._runner.score(work), strict=True):
            trial.evaluation = Evaluation(new.candidate, trial.evaluation.results | new.results)

    def remaining(self) -> int:
        """How many more cases can be scored."""
        return self._runner.remaining()

    def settle(self, trial: Trial, state: Literal["paused", "dropped", "kept"], why: str) -> None:
        """Records what became of a trial. One that is kept is the new best, and must have seen every train case."""
        self._check_admitted([trial])
        if state == "kept":
            if trial.evaluation.results.keys() != self._train.keys():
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
