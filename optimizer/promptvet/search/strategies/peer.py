"""The shared code for running a third-party optimiser (a peer), such as GEPA or MIPROv2, as a search strategy.

The peer decides which prompts to try. It reaches models only through a `PeerRun`, so it is under the same budget,
journal and guards (validity checks on a candidate) as the native strategy. The proposer model is the LLM that writes
instructions. The peer's validation cases are a subset of the train cases, and never held-out cases.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.search.proposers.briefing import briefing, constraints
from promptvet.search.proposers.replies import (
    UnusableReply,
    apply_reply,
    language_objection,
    proposer_remarks,
    reply_text,
)
from promptvet.search.proposers.rewriting import change_of_text
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Example, Part, Proposal, Trial, combined_change, examples_change
from promptvet.search.scorer import Scorer, objection
from promptvet.search.strategies.native import forecast_races
from promptvet.search.strategy import Choice, Forecast, Outline, Strategy
from promptvet.search.task import BYTES_PER_TOKEN, Task
from promptvet_metrics import Case
from promptvet_metrics.records import Message, as_text


class Peer(Strategy):
    """A strategy that runs a peer."""

    needs_proposer = True

    def forecast(self, outline: Outline) -> Forecast:
        """Returns the size of a native search that tries many sets of examples."""
        return forecast_races(outline, tries_many_examples=True)


class PeerRun:
    """One run of a peer. `search` starts the peer, whose adapter then calls back:

        reply = peer.ask(messages)                        # asks the proposer model
        trial = peer.trial({"main": reply}, examples={})  # None if a guard refuses the candidate
        scores = peer.scores(trial, cases)                # one number for each case

    A trial can become the finalist only once it is scored on `min_seen` of the `validation` cases.
    """

    def __init__(self, task: Task, scorer: Scorer, validation: Sequence[Case], min_seen: int) -> None:
        self.task = task
        self.scorer = scorer
        self.validation = validation
        names = task.parts.shortlist(failures_of(scorer.baseline.evaluation, task.objective))
        self.open_parts = {name: scorer.baseline.recipe.parts[name] for name in names}
        """The baseline's parts that the peer may change."""
        self._min_seen = min_seen
        self._replies = 0
        self._refusals: dict[str, str] = {}
        """The reason for each refusal, keyed by the refused instruction, or by the request that got no usable reply."""

    def search(self, optimise: Callable[[], object]) -> Choice:
        """Calls `optimise` to run the peer, and returns the finalist.

        The peer is stopped early when only enough budget is left to score its choice on all the baseline's cases.
        """
        out_of_budget = False
        try:
            if self.open_parts:
                optimise()
        except _Halt as halt:
            if not isinstance(halt.error, OutOfBudget):
                raise halt.error from None
            out_of_budget = True
        self._keep_the_best()
        has_helped = self.scorer.best.recipe.wording != self.scorer.baseline.recipe.wording
        remarks = proposer_remarks(self._refusals.values(), self._replies, has_helped)
        return Choice(self.scorer.best, out_of_budget, remarks=remarks)

    def requirements(self, name: str) -> str:
        """Returns the text to add to the peer's request to rewrite a part: our briefing and the guards' rules."""
        task = self.task
        part = self.open_parts[name]
        other_chars = len(task.baseline.text) - len(part.instruction)
        agent = briefing(task, self.scorer.baseline.recipe, name, task.proposer_tokens * BYTES_PER_TOKEN // 4)
        return f"{agent}\n\n{constraints(task, part, task.max_chars - other_chars)}"

    def ask(self, messages: list[Message]) -> str:
        """Returns the proposer model's reply. It is empty if the call failed or was cut short."""
        assert self.task.ask_proposer
        try:
            self._check_budget(1)
            (reply,) = self.task.ask_proposer([messages])
        except Exception as error:
            raise _Halt(error) from None
        self._replies += 1
        try:
            return reply_text(reply)
        except UnusableReply as error:
            self._refuse(as_text(messages), error.why)
            return ""

    def trial(self, instructions: Mapping[str, str], examples: Mapping[str, Sequence[Example]]) -> Trial | None:
        """Returns the trial with these instructions and examples, by part, or None if a guard refuses it."""
        recipe = self.scorer.baseline.recipe
        changes = []
        for name, text in instructions.items():
            part = self._rewritten(name, text)
            if not part and not self.task.origins:
                return None
            # With many files or strings, one that is refused stays as it was, and the others are still tried.
            part = part or recipe.parts[name]
            if part != recipe.parts[name]:
                changes.append(change_of_text(recipe.parts[name].instruction, part.instruction_with_rules))
            recipe = recipe.with_part(name, replace(part, examples=tuple(examples.get(name, ()))))
        recipe = recipe.fitted_to(self.task.max_chars)
        if count := sum(len(part.examples) for part in recipe.parts.values()):
            changes.append(examples_change(count))
        return self.scorer.find(recipe) or self._admit(Proposal(recipe, combined_change(changes)))

    def scores(self, trial: Trial, cases: Sequence[Case]) -> list[float]:
        """Returns the trial's score on each case, for the peer. Cases with no result yet are run first."""
        lacking = {case.id: case for case in cases if case.id not in trial.scored_ids}
        if lacking:
            try:
                # The finalist must later be scored on each case that the baseline is.
                self._check_budget(len(lacking) * (2 if trial is self.scorer.baseline else 1))
                self.scorer.score([trial], list(lacking.values()))
                # Settling writes the trial to the journal: after its first batch, and after a full validation.
                if trial.state == "racing" or list(cases) == list(self.validation):
                    self.scorer.settle(trial, "paused", Notice("trial.why_scored", cases=len(trial.scored_ids)))
            except Exception as error:
                raise _Halt(error) from None
        return [self._score(self._fair_result(trial, case)) for case in cases]

    def _fair_result(self, trial: Trial, case: Case) -> CaseResult:
        """Returns the trial's result on a case, or the baseline's if it is a validation case that the prompt shows."""
        scored = self.scorer.baseline if case.id in trial.example_ids and case in self.validation else trial
        return scored.evaluation.results[case.id]

    def _score(self, result: CaseResult) -> float:
        """Returns a result as one number. A peer has no hard constraints, so a case that violates a veto scores 0."""
        if any(result.vetoes.values()):
            return 0
        objective = self.task.objective
        return objective.point(result) if objective.counts(result.case) else result.score

    def _check_budget(self, scorings: int) -> None:
        """Raises OutOfBudget unless these scorings leave enough to score a finalist on the baseline's cases."""
        if scorings + len(self.scorer.baseline.scored_ids) - self._min_seen > self.scorer.remaining():
            raise OutOfBudget("the rest is needed to score the finalist")

    def _rewritten(self, name: str, text: str) -> Part | None:
        """Returns the part with the peer's instruction, or None if that is refused."""
        original = self.open_parts[name]
        if text.strip() == original.instruction.strip():
            return original
        # What is no use as a script may still do as prose.
        key = original.kind + text
        if not text or key in self._refusals:
            return None
        try:
            part = apply_reply(text, original)
        except UnusableReply as error:
            self._refuse(key, error.why)
            return None
        why = objection(self.task, self.scorer.baseline.recipe.with_part(name, part), tried=())
        if not why and part.kind != "code":
            why = language_objection(original.instruction, part.instruction_with_rules, self.task.expected_text)
        if why:
            self._refuse(key, why)
            return None
        return part

    def _refuse(self, text: str, why: Notice) -> None:
        self._refusals[text] = why
        self._admit(Proposal(None, why))

    def _admit(self, proposal: Proposal) -> Trial | None:
        return self.scorer.admit(self.task.settings.strategy, proposal, self.scorer.baseline)

    def _keep_the_best(self) -> None:
        """Scores the peer's candidates on the baseline's cases, best first, and keeps the first that is accepted.

        A candidate is rejected if those cases show a broken veto, or no gain over the baseline.
        """
        scorer = self.scorer
        cases = scorer.cases
        ids = [case.id for case in cases]
        ranking = ranking_for(self.task, scorer.baseline)
        for trial in self._choices():
            if len(set(ids).difference(trial.scored_ids)) > scorer.remaining():
                continue
            scorer.score([trial], cases)
            if why_not := ranking.rejection(trial, scorer.baseline, ids):
                scorer.settle(trial, "dropped", why_not)
            else:
                scorer.settle(trial, "kept", ranking.why_it_wins(trial, scorer.baseline))
                break
        for trial in scorer.trials:
            if trial.state == "paused":
                scorer.settle(trial, "dropped", Notice("trial.why_not_chosen_by", strategy=self.task.settings.strategy))

    def _choices(self) -> list[Trial]:
        """Returns the trials that beat the baseline in validation: fully validated ones first, then by gain."""
        baseline = self.scorer.baseline.evaluation
        ranks = {}
        for trial in self.scorer.trials:
            seen = [case for case in self.validation if case.id in trial.scored_ids]
            if len(seen) < self._min_seen:
                continue
            fair = Evaluation(trial.recipe.candidate, {case.id: self._fair_result(trial, case) for case in seen})
            # The gain uses the scores that the peer saw, in which an error of the baseline counts as 0, not as a tie.
            gain = fmean(compare(baseline, fair, self.task.objective, errors_tie=False).differences(self._score))
            if gain > 0:
                ranks[trial] = (len(seen) < len(self.validation), -round(gain, 12))
        return sorted(ranks, key=lambda trial: ranks[trial])


class _Halt(BaseException):
    """Wraps an error so that it passes through the peer's code, up to `PeerRun.search`.

    It is a BaseException because a peer would catch an ordinary Exception, and score it as a wrong answer.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error
