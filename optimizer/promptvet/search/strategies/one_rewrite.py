"""The `one-rewrite` strategy: the proposer model reads every train case, and rewrites the prompt once.

The agent is not run to learn anything. A small sample is scored only to catch a rewrite that does harm.
"""

from dataclasses import replace
from random import Random

from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.search.proposers import ProposalContext
from promptvet.search.proposers.rewriting import InstructionWriter
from promptvet.search.race import FIRST_RUNG
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Proposal, combined_change
from promptvet.search.sampling import Opening
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice, Forecast, Outline, Strategy
from promptvet.search.task import Task


class OneRewrite(Strategy):
    """The `one-rewrite` strategy."""

    opening = Opening(readable=FIRST_RUNG, blind=0)
    needs_proposer = True

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns the cost of the request, of a correction, and of scoring the rewrite."""
        return 2 + cases

    def forecast(self, outline: Outline) -> Forecast:
        """Returns a request for each part, and one scoring of the rewrite."""
        return Forecast(outline.cases, proposals=outline.parts, example_share=0, reads_answers=False)

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Returns the rewrite, unless it does worse than the baseline on the vetoes, or clearly worse on the score."""
        baseline = scorer.baseline
        ranking = ranking_for(task, baseline)
        writer = InstructionWriter(task)

        # With several parts there is a request for each, which shows the parts that are already rewritten.
        unscored = replace(baseline, evaluation=Evaluation(task.baseline))
        rewrites: list[Proposal] = []
        for part in task.parts.main:
            if rewrites and scorer.remaining() < self.min_scorings(len(scorer.cases), variants=0):
                break
            context = ProposalContext(task, unscored, unscored, [], ranking, Random(task.settings.seed))
            proposal = writer.rewrite(context, part)
            if proposal.recipe:
                rewrites.append(proposal)
                unscored = replace(unscored, recipe=proposal.recipe)
            else:
                scorer.admit("rewrite", proposal, baseline)

        changes = [proposal.change for proposal in rewrites]
        whole = replace(rewrites[-1], change=combined_change(changes)) if rewrites else None
        if whole and (trial := scorer.admit("rewrite", whole, baseline)):
            scorer.score([trial], scorer.cases)
            lead = ranking.lead(trial, baseline, trial.scored_ids)
            why_not = ranking.veto_rejection(trial, baseline, trial.scored_ids)
            if not why_not and lead.gain + lead.error_on_new_cases < 0:
                why_not = Notice("trial.why_behind", loss=-lead.gain, trial=0, cases=lead.cases)
            if why_not:
                scorer.settle(trial, "dropped", why_not)
            else:
                scorer.settle(trial, "kept", Notice("trial.why_does_no_harm", gain=lead.gain, cases=lead.cases))
        return Choice(scorer.best, remarks=writer.remarks(has_helped=scorer.best is not baseline))
