"""The `Scorer`, which is a strategy's only way to score a candidate, and the guards that it runs first.

A trial is a candidate that the search has accepted for scoring. All trials go through the scorer, so no strategy can
skip the budget, the journal or the guards.

The guards (`objection`, in the second half of the file) are validity checks that cost no model call. They refuse a
candidate that changes a frozen part, breaks the template or the form that its place needs, loses text listed in
`search.keep`, is too long, was tried before, pastes a train case into its instruction, brings in a chat control token
or a credential, or shows any of a logged case that nobody has approved.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, Protocol

from promptvet.config.approval import awaits_approval
from promptvet.config.prompts import Content, fields, quoted_in, render, slots, text_of
from promptvet.config.templates import Syntax, TemplateFault
from promptvet.models.credentials import exposed_credentials
from promptvet.notices import Notice
from promptvet.records import Evaluation, Work
from promptvet.search.control_tokens import new_control_tokens
from promptvet.search.origins import parses
from promptvet.search.recipe import Proposal, Recipe, Trial
from promptvet.search.task import Task, is_frozen, passages_of
from promptvet_metrics import Case
from promptvet_metrics.records import normal


class Runner(Protocol):
    """Runs candidates on cases, within the search's share of the budget. `BudgetedRunner` implements it."""

    def score(self, work: Work) -> list[Evaluation]:
        """Returns an evaluation of each candidate. Raises OutOfBudget rather than spend what the confirmation needs."""
        ...

    def remaining(self) -> int:
        """Returns how many more cases the budget lets the search score."""
        ...


class Scorer:
    """Holds the trials of one search. A strategy calls `admit`, `score` and `settle`, in that order:

        trial = scorer.admit("examples", proposal, parent=scorer.best)
        if trial:
            scorer.score([trial], scorer.cases)
            scorer.settle(trial, "kept", why)

    `on_trial` is called with each settled trial. `on_drop` is called with the proposer's name and the reason, for each
    refused proposal.
    """

    def __init__(
        self,
        task: Task,
        baseline: Evaluation,
        runner: Runner,
        on_trial: Callable[[Trial], None] = lambda trial: None,
        on_drop: Callable[[str, str], None] = lambda proposer, why: None,
    ) -> None:
        self._task = task
        self._runner = runner
        self._on_trial = on_trial
        self._on_drop = on_drop
        self._train = {case.id: case for case in task.train}
        self.baseline = Trial(
            number=0,
            recipe=Recipe.of(task.baseline, task.syntax, task.origins),
            proposer="baseline",
            change=Notice("trial.change_none"),
            parent=None,
            example_ids=frozenset(),
            evaluation=baseline,
        )
        self.best = self.baseline
        """The best trial so far, also called the incumbent: the trial that was kept last."""
        self._trials = {self.baseline.recipe.candidate.id: self.baseline}
        self._settled: dict[Trial, str] = {}
        self.settle(self.baseline, "kept", Notice("trial.why_baseline"))

    @property
    def trials(self) -> list[Trial]:
        """Every trial that was admitted, by number."""
        return list(self._trials.values())

    @property
    def cases(self) -> list[Case]:
        """The train cases that the best trial has been scored on. A trial that replaces it must be, too."""
        return [case for case in self._task.train if case.id in self.best.scored_ids]

    def find(self, recipe: Recipe) -> Trial | None:
        """Returns the trial that has the same candidate as this recipe, if there is one."""
        return self._trials.get(recipe.candidate.id)

    def admit(self, proposer: str, proposal: Proposal, parent: Trial) -> Trial | None:
        """Returns a new trial with no scores yet, or None if the proposal has no recipe or a guard refuses it."""
        if proposal.recipe and (why := objection(self._task, proposal.recipe, tried=self._trials.keys())):
            proposal = Proposal.refused(why, proposal.change)
        recipe = proposal.recipe
        if not recipe:
            self._on_drop(proposer, proposal.change)
            return None
        trial = Trial(
            number=len(self._trials),
            recipe=recipe,
            proposer=proposer,
            change=proposal.change,
            parent=parent.number,
            example_ids=example_ids(self._task, recipe),
            evaluation=Evaluation(recipe.candidate),
            insight=proposal.insight,
            read_ids=parent.read_ids | (proposal.insight.read_ids if proposal.insight else frozenset()),
        )
        self._trials[recipe.candidate.id] = trial
        return trial

    def score(self, trials: Sequence[Trial], cases: Sequence[Case]) -> None:
        """Scores each trial on the given cases that it has no result for yet. Raises OutOfBudget if the budget ends."""
        self._check_admitted(trials)
        if any(self._train.get(case.id) != case for case in cases):
            raise ValueError("Only the task's train cases can be scored.")
        work = []
        for trial in trials:
            lacking = [case for case in cases if case.id not in trial.evaluation.results]
            work.append((trial.recipe.candidate, lacking))
        for trial, new in zip(trials, self._runner.score(work), strict=True):
            trial.evaluation = Evaluation(new.candidate, trial.evaluation.results | new.results)
        for trial in trials:
            if trial.state != "kept" and self.best.evaluation.results.keys() <= trial.evaluation.results.keys():
                trial.why_refuted = self._task.why_refuted(trial.evaluation)

    def remaining(self) -> int:
        """Returns how many more cases can be scored."""
        return self._runner.remaining()

    def settle(self, trial: Trial, state: Literal["paused", "dropped", "kept"], why: str) -> None:
        """Records a trial's new state. A `kept` trial becomes the best, and must be scored on all of `cases`."""
        self._check_admitted([trial])
        if state == "kept":
            if not self.best.evaluation.results.keys() <= trial.evaluation.results.keys():
                raise ValueError("Only a trial that is scored on all the cases of the best so far can be kept.")
            self.best = trial
        trial.state = state
        trial.why = why
        self._settled[trial] = state
        self._on_trial(trial)

    def settled_as(self, trial: Trial) -> str | None:
        """Returns the state that `settle` last recorded. Unlike `trial.state`, a strategy cannot overwrite it."""
        return self._settled.get(trial)

    def _check_admitted(self, trials: Sequence[Trial]) -> None:
        if any(self.find(trial.recipe) is not trial for trial in trials):
            raise ValueError("Only a trial from `admit` can be scored or settled.")


def example_ids(task: Task, recipe: Recipe) -> frozenset[str]:
    """Returns the train cases that a prompt shows as examples or quotes, including duplicates of the examples.

    The candidate's scores on these cases are ignored, since its prompt gives the answers away.
    """
    examples = [example for part in recipe.parts.values() for example in part.examples]
    shown = {normal(example.case.text, ignore_case=True) for example in examples}
    copies = {case.id for case in task.train if normal(case.text, ignore_case=True) in shown and not case.attachments}
    return frozenset(copies | _pasted_ids(task, recipe.wording))


def objection(task: Task, recipe: Recipe, tried: Collection[str]) -> Notice | None:
    """Runs the guards. Returns why the recipe may not be tried, or None. `tried` are the ids of earlier candidates."""
    candidate = recipe.candidate
    for name, content in candidate.prompts.items():
        if content == task.baseline.prompts[name]:
            continue
        if is_frozen(name, task.settings):
            return Notice("trial.why_frozen", part=name)
        if why := _template_objection(task, name, content) or _place_objection(task, name, content):
            return why
    for text in task.settings.keep:
        if text not in candidate.text:
            return Notice("trial.why_loses_text", text=text)
    if len(candidate.text) > task.max_chars:
        return Notice("trial.why_too_long", length=len(candidate.text), limit=task.max_chars)
    if candidate.id in tried:
        return Notice("trial.why_repeats")
    # A user's own variant may quote cases. It is still tried, but its scores on those cases do not count.
    variants_text = "\n".join(map(task.fixed_text, task.variants.values()))
    if not task.may_quote_cases and (pasted := _pasted_ids(task, recipe.wording) - _pasted_ids(task, variants_text)):
        return Notice("trial.why_pastes", case=min(pasted))
    if tokens := new_control_tokens(f"{candidate.text}\n{recipe.wording}", f"{task.baseline.text}\n{variants_text}"):
        return Notice("trial.why_control_token", token=tokens[0])
    exposed = set(exposed_credentials(candidate.text))
    if exposed and not exposed.issubset(exposed_credentials(task.baseline.text)):
        return Notice("trial.why_credential")
    if private := _unapproved_ids(task, recipe, variants_text):
        return Notice("trial.why_unapproved", case=min(private))
    return None


def _unapproved_ids(task: Task, recipe: Recipe, variants_text: str) -> set[str]:
    """Returns the logged cases, not yet approved, that the recipe has as examples or quotes a passage of.

    Text that the user wrote, in the baseline or in a variant, does not count.
    """
    cases = [example.case for part in recipe.parts.values() for example in part.examples]
    ids = {case.id for case in cases if awaits_approval(case)}
    if private := task.private_passages:
        users_text = task.baseline_text + variants_text
        lengths = set(map(len, private))
        added = passages_of(recipe.wording, lengths) - passages_of(users_text, lengths)
        ids |= {private[passage] for passage in added if passage in private}
    return ids


def _pasted_ids(task: Task, text: str) -> set[str]:
    """Returns the train cases that `text` quotes, except those that the baseline's prompt already quotes."""
    return quoted_in(text, task.train, task.baseline_text)


def _place_objection(task: Task, name: str, content: Content) -> Notice | None:
    """Returns why new content cannot stand in a part's place, such as broken front matter or syntax, or None."""
    baseline = task.baseline.prompts[name]
    if task.places and (why := task.places.objection(name, baseline, content)):
        return why
    # A blank file is one that a variant leaves out.
    is_code = content and name in task.origins and task.origins[name].kind == "code"
    if is_code and parses(text_of(baseline), name) and not parses(text_of(content), name):
        return Notice("trial.why_breaks_syntax", part=name)
    return None


def _template_objection(task: Task, part: str, content: Content) -> Notice | None:
    """Returns why a part's new content is not a valid replacement for the baseline's template, or None.

    It must parse, keep the same slots (placeholders as written, such as `{{input}}`), read the same case fields, and be
    fillable by every train case that could fill the baseline.
    """
    syntax = task.syntax_of(part)
    baseline = task.baseline.prompts[part]
    try:
        new_slots = slots(content, syntax)
    except TemplateFault as fault:
        return Notice("trial.why_bad_template", syntax=str(syntax.name), cause=fault.cause)

    # A variant that the user wrote may use the same fields in different slots, and so may rewrites of that variant.
    is_like_a_variant = syntax.name and any(
        slots(variant[part], syntax).keys() == new_slots.keys() for variant in task.variants.values()
    )
    if not is_like_a_variant and (why := _slot_objection(slots(baseline, syntax), new_slots)):
        return why

    old_fields = set(fields(baseline, syntax))
    new_fields = set(fields(content, syntax))
    if lost := old_fields - new_fields:
        return Notice("trial.why_loses_field", name=min(lost))
    if invented := new_fields - old_fields:
        return Notice("trial.why_invents_field", name=min(invented))

    # Only in Jinja does a slot's place matter: it may have been moved out of its `if`.
    if syntax.name == "jinja" and content != baseline:
        for case in task.train:
            cause = _why_unfillable(content, case, syntax)
            if cause and not _why_unfillable(baseline, case, syntax):
                return Notice("trial.why_unfillable", case=case.id, cause=cause)
    return None


def _slot_objection(old_slots: Mapping[str, str], new_slots: Mapping[str, str]) -> Notice | None:
    if lost := old_slots.keys() - new_slots.keys():
        return Notice("trial.why_loses_placeholder", name=old_slots[min(lost)])
    if invented := new_slots.keys() - old_slots.keys():
        return Notice("trial.why_invents_placeholder", name=new_slots[min(invented)])
    return None


def _why_unfillable(content: Content, case: Case, syntax: Syntax) -> str | None:
    try:
        render(content, case, syntax)
    except TemplateFault as fault:
        return fault.cause
    return None
