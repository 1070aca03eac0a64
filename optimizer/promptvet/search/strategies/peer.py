"""What another package's optimiser needs of promptvet: scores, the proposer, and a finalist at the end."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from statistics import fmean

from promptvet.errors import OutOfBudget
from promptvet.notices import Notice
from promptvet.search.proposers.briefing import constraints
from promptvet.search.proposers.examples import fitted
from promptvet.search.proposers.replies import UnusableReply, change_of_language, changed_by
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example, Part, Proposal, Recipe, Trial
from promptvet.search.scorer import Scorer, objection
from promptvet.search.strategy import Choice
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics import Case
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, quote


class _Halt(BaseException):
    """Carries an error out through the package, which would score an ordinary exception as a wrong answer."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def divided(task: Task, validating: int) -> tuple[list[Case], list[Case]]:
    """The cases to learn from, and those to validate on. Both have the labels in proportion."""
    order = stratified(task.train, lambda case: task.labels[case.id], Random(task.settings.seed))
    return order[validating:] or order, order[:validating] or order


class PeerRun:
    """A trial can be the finalist once it has been scored on `least_seen` of the `validation` cases."""

    def __init__(self, task: Task, scorer: Scorer, validation: Sequence[Case], least_seen: int) -> None:
        self.task = task
        self.scorer = scorer
        self.validation = validation
        self.first_parts = {name: scorer.baseline.recipe.parts[name] for name in task.parts.open}
        self._least_seen = least_seen
        self._replies = 0
        self._refused: dict[str, str] = {}

    def search(self, optimise: Callable[[], object]) -> Choice:
        """Runs the package until it ends, or until only the calls for scoring its choice on every case are left."""
        out_of_budget = False
        try:
            optimise()
        except _Halt as halt:
            if not isinstance(halt.error, OutOfBudget):
                raise halt.error from None
            out_of_budget = True
        self._keep_the_best()
        count = len(self._refused)
        remarks = [
            Notice("search.unusable", count=count, replies=self._replies, why=why)
            for why, _ in Counter(self._refused.values()).most_common(1)
        ]
        return Choice(self.scorer.best, out_of_budget, remarks=remarks)

    def terms(self, name: str) -> str:
        """What the package's own request lacks: the owner's guidance, and what the guards will insist on."""
        task, part = self.task, self.first_parts[name]
        others = len(task.baseline.text) - len(part.instruction)
        lines = [constraints(task, part, task.max_chars - others)]
        if len(task.parts.all) > 1:
            kind = "the description of the tool" if name in task.tool_parts else "one of several prompt parts, named"
            lines.append(f'- The instruction is {kind} "{name}".')
        if task.settings.guidance:
            lines.append(f"- Follow this guidance from the prompt's owner: {task.settings.guidance}")
        return "\n".join(lines)

    def ask(self, messages: list[Message]) -> str:
        """The proposer's reply, or nothing if it is of no use."""
        assert self.task.ask_proposer
        try:
            self._check_room(1)
            (reply,) = self.task.ask_proposer([messages])
        except Exception as error:
            raise _Halt(error) from None
        self._replies += 1
        if not isinstance(reply, str) and not reply.truncated:
            return reply.output
        why = (
            Notice("trial.why_proposer_failed", error=reply)
            if isinstance(reply, str)
            else Notice("trial.why_cut_short")
        )
        self._refuse(as_text(messages), why)
        return ""

    def trial(self, instructions: Mapping[str, str], examples: Mapping[str, Sequence[Example]]) -> Trial | None:
        """The trial with these texts and examples, by part. None if a guard refuses it."""
        recipe, changes = self.scorer.baseline.recipe, []
        for name, text in instructions.items():
            if not (part := self._rewritten(name, text)):
                return None
            shown = tuple(examples.get(name, ()))
            changes += [quote(part.instruction_with_rules)] * (part != recipe.parts[name])
            recipe = recipe.with_part(name, replace(part, examples=shown))
        recipe = fitted(recipe, self.task.max_chars)
        if count := sum(len(part.examples) for part in recipe.parts.values()):
            changes.append(Notice("trial.change_example" if count == 1 else "trial.change_examples", count=count))
        return self.scorer.find(recipe) or self._admit(Proposal(recipe, ", ".join(changes)))

    def points(self, trial: Trial, cases: Sequence[Case]) -> list[float]:
        """Scores the trial on the cases that it lacks."""
        lacking = list({case.id: case for case in cases if case.id not in trial.evaluation.results}.values())
        if lacking:
            try:
                self._check_room(len(lacking))
                self.scorer.score([trial], lacking)
                if trial.state == "racing" or list(cases) == list(self.validation):
                    self.scorer.settle(trial, "paused", Notice("trial.why_scored", cases=len(trial.evaluation.results)))
            except Exception as error:
                raise _Halt(error) from None
        return [self._point(trial, case) for case in cases]

    def _point(self, trial: Trial, case: Case) -> float:
        """A broken veto scores 0. On a case that it holds as an example, a trial scores what the baseline does."""
        outcome = (self.scorer.baseline if case.id in trial.example_ids else trial).evaluation.results[case.id]
        if any(outcome.vetoes.values()):
            return 0
        return self.task.objective.point(outcome) if self.task.objective.counts(case) else outcome.score

    def _check_room(self, scorings: int) -> None:
        if scorings + len(self.task.train) - self._least_seen > self.scorer.remaining():
            raise OutOfBudget("the rest is needed to score the finalist on every train case")

    def _rewritten(self, name: str, text: str) -> Part | None:
        part = self.first_parts[name]
        if text.strip() == part.instruction.strip():
            return part
        if not text or text in self._refused:
            return None
        try:
            part = changed_by(text, part)
            why = self._objection(self.scorer.baseline.recipe.with_part(name, part), name)
        except UnusableReply as error:
            why = str(error)
        if why:
            self._refuse(text, why)
        return None if why else part

    def _objection(self, recipe: Recipe, name: str) -> str | None:
        before, after = self.first_parts[name].instruction, recipe.parts[name].instruction_with_rules
        answers = " ".join(as_text(case.expected) for case in self.task.train if case.expected is not None)
        change = change_of_language(before, after, answers)
        return objection(self.task, recipe, tried=()) or (change and Notice("trial.why_language", change=change))

    def _refuse(self, text: str, why: str) -> None:
        self._refused[text] = why
        self._admit(Proposal(None, why))

    def _admit(self, proposal: Proposal) -> Trial | None:
        return self.scorer.admit(self.task.settings.strategy, proposal, self.scorer.baseline)

    def _keep_the_best(self) -> None:
        """The package's choice, unless all the train cases show a broken veto or no gain. Then its next choice."""
        scorer, train, ranking = self.scorer, self.task.train, Ranking(self.task, self.scorer.baseline)
        for trial in self._choices():
            if len(train) - len(trial.evaluation.results) > scorer.remaining():
                continue
            scorer.score([trial], train)
            if not (why_not := ranking.rejection(trial, scorer.baseline, trial.evaluation.results)):
                scorer.settle(trial, "kept", ranking.why_it_wins(trial, scorer.baseline))
                break
            scorer.settle(trial, "dropped", why_not)
        for trial in scorer.trials:
            if trial.state == "paused":
                scorer.settle(trial, "dropped", Notice("trial.why_not_chosen_by", strategy=self.task.settings.strategy))

    def _choices(self) -> list[Trial]:
        """Those ahead of the baseline on the validation cases, best first. Those that have seen them all go first."""
        ranks = {}
        for trial in self.scorer.trials:
            seen = [case for case in self.validation if case.id in trial.evaluation.results]
            if len(seen) >= self._least_seen:
                gain = fmean(self._point(trial, case) - self._point(self.scorer.baseline, case) for case in seen)
                if gain > 0:
                    ranks[trial] = (len(seen) < len(self.validation), -round(gain, 12))
        return sorted(ranks, key=ranks.__getitem__)
