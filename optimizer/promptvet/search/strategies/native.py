"""The default search strategy: hill climbing, in which proposers take turns to challenge the best trial so far.

A trial is a candidate being scored, and the best so far is the incumbent. A proposer derives new trials (children) from
a parent trial: by having an LLM (the proposer model) rewrite the instruction, by adding few-shot examples, or by
changing settings. The children then race the incumbent by successive halving (see `race.py`).

1. The prompt variants that the user supplied race against the baseline.
2. The proposers take turns, until each has lost too often or the budget ends. A race's winner is the new incumbent.
3. Paused trials that may still win race once more.
4. An ablation prunes the rules and examples that add nothing to the winner.

A proposal costs one call, while testing it costs up to one call per train case. So the proposer model is shown
everything, is asked for few proposals, and goes first. Children build on the incumbent, so the gains of instruction and
examples add up. `_Probation`, at the end of the file, limits what a weak proposer model can spend.
"""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from random import Random

from promptvet.errors import OutOfBudget
from promptvet.notices import Notice
from promptvet.search.proposers import ProposalContext, examples, settings
from promptvet.search.proposers.replies import unusable_remarks
from promptvet.search.proposers.rewriting import MAX_GROUPS, InstructionWriter
from promptvet.search.race import FIRST_RUNG, Ablation, Race, case_order, race_cost
from promptvet.search.ranking import Ranking, ranking_for
from promptvet.search.recipe import Proposal, Recipe, Trial
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice
from promptvet.search.task import Task
from promptvet_metrics import Case

# The proposers. `REWRITE` and `SHORTEN` ask the proposer model, and `GIVEN` stands for the user's own variants.
GIVEN = "given"
REWRITE = "rewrite"
SHORTEN = "shorten"
EXAMPLES = "examples"
SETTINGS = "settings"

# The most children in one turn.
WIDTH = {REWRITE: 2, SHORTEN: 2, EXAMPLES: 16, SETTINGS: 8}
# A proposer rests (is skipped) after this many turns in a row without a win. Any later win gives it one more turn.
PATIENCE = {REWRITE: 4, SHORTEN: 2, EXAMPLES: 2, SETTINGS: 3}
# The most trials for a model that is still far behind the baseline. A few examples can cure a bad start.
SCREENING_TRIALS = {REWRITE: 1, SHORTEN: 0, EXAMPLES: 3, SETTINGS: 1}
# While the proposer model is winning, a turn of examples or settings takes at most this share of the remaining budget.
SHARE_BESIDE_A_WINNER = 0.6
# How many paused trials may join a race of new children.
MAX_RESUMED = 2


class Native:
    """The default strategy."""

    def min_scorings(self, train: int, variants: int) -> int:
        """Returns one round's cost: the proposer's calls, first rungs for variants and children, one full scoring."""
        return MAX_GROUPS + (variants + 1) * min(FIRST_RUNG, train) + train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Searches, and returns the pruned winner with the worth of each piece."""
        return _HillClimb(task, scorer).run()


class _HillClimb:
    """One run of the native strategy."""

    def __init__(self, task: Task, scorer: Scorer) -> None:
        self._task = task
        self._scorer = scorer
        self._random = Random(task.settings.seed)
        self._ranking = ranking_for(task, scorer.baseline)
        self._writer = InstructionWriter(task)
        self._probation = _Probation(scorer, self._ranking, self._writer)
        self._turns_without_a_win: Counter[str] = Counter()
        self._out_of_budget = False

    def run(self) -> Choice:
        """Runs the four steps in the module's docstring."""
        try:
            self._race(self._admit(GIVEN, self._variants(), self._scorer.baseline))
            self._take_turns()
            while paused := self._worth_resuming()[: self._affordable(WIDTH[SETTINGS])]:
                self._race(paused)
        except OutOfBudget:
            self._out_of_budget = True
        ablation = Ablation(self._scorer.best, self._scorer, self._ranking, self._case_order(field=[]))
        with suppress(OutOfBudget):
            ablation.run()
        return Choice(ablation.best, self._out_of_budget, ablation.worths(), self._remarks_on_the_proposer())

    def _variants(self) -> list[Proposal]:
        proposals = []
        for name, prompts in self._task.variants.items():
            candidate = replace(self._task.baseline, prompts=prompts)
            proposals.append(Proposal(Recipe.of(candidate, self._task.syntax, self._task.origins), change=name))
        return proposals

    def _take_turns(self) -> None:
        """Races each proposer's children in turn, until all proposers rest or the incumbent is perfect.

        Raises OutOfBudget if the budget ends first.
        """
        proposers = self._turn_order()
        for proposer in cycle(proposers):
            if self._ranking.is_perfect(self._scorer.best) or all(map(self._is_resting, proposers)):
                return
            if not self._affordable(1):
                raise OutOfBudget("no candidate could be scored on every case")
            if self._is_resting(proposer):
                continue
            children = self._children(proposer)
            winner = self._race(children + self._resumed_beside(children))
            if winner in children:
                self._turns_without_a_win[proposer] = 0
            else:
                self._turns_without_a_win[proposer] += 1

    def _turn_order(self) -> list[str]:
        """Returns the proposers of one cycle. Rewriting gets two turns in each."""
        can_write = self._task.ask_proposer and self._task.parts.open
        proposers = [REWRITE, REWRITE, EXAMPLES] if can_write else [EXAMPLES]
        if can_write and self._ranking.wants_shorter_prompts:
            proposers.append(SHORTEN)
        if self._task.settings.models:
            # The model is chosen first, as what is learned for one may not suit another.
            return [SETTINGS, *proposers]
        return [*proposers, SETTINGS]

    def _is_resting(self, proposer: str) -> bool:
        """Returns whether the proposer is skipped: it has lost too often, or has used up its probation's allowance."""
        if self._turns_without_a_win[proposer] >= PATIENCE[proposer]:
            return True
        return proposer in (REWRITE, SHORTEN) and not self._probation.allowed_instructions(1)

    def _children(self, proposer: str) -> list[Trial]:
        """Returns the new trials of one proposer's turn."""
        parent = self._parent(proposer)
        if not parent:
            return []
        if proposer in (REWRITE, SHORTEN):
            return self._written_children(proposer, parent)

        is_writer_winning = self._probation.is_over and not self._is_resting(REWRITE)
        count = self._affordable(WIDTH[proposer], SHARE_BESIDE_A_WINNER if is_writer_winning else 1)
        propose = examples.propose if proposer == EXAMPLES else settings.propose
        children = []
        for proposal in propose(self._context(parent), count):
            # The limit is checked for each child, since every admitted child uses up one of its model's trials.
            if not proposal.recipe or self._trials_left(proposer, proposal.recipe.model):
                children += self._admit(proposer, [proposal], parent)
        return children

    def _written_children(self, proposer: str, parent: Trial) -> list[Trial]:
        """Has the proposer model write as many instructions as the budget and its probation allow, and admits them."""
        wanted = min(WIDTH[proposer], self._trials_left(proposer, parent.recipe.model))
        count = self._probation.allowed_instructions(self._affordable(wanted))
        spare_calls = self._scorer.remaining() - race_cost(count, len(self._task.train)) - count
        contexts = [self._context(parent) for _ in range(count)]
        try:
            proposals = self._writer.propose(contexts, shorten=proposer == SHORTEN, spare_calls=spare_calls)
        except OutOfBudget:
            # A cap in USD may refuse one long request and still pay for scoring, so only this proposer stops.
            self._out_of_budget = True
            self._turns_without_a_win[proposer] = PATIENCE[proposer]
            return []
        return self._admit(proposer, proposals, parent)

    def _parent(self, proposer: str) -> Trial | None:
        """Returns the trial for a proposer to build on, or None if it has nothing to do."""
        if proposer not in (REWRITE, EXAMPLES):
            return self._scorer.best
        return self._ranking.parent_for_more_text(
            self._scorer.best, self._scorer.trials, lambda trial: self._trials_left(proposer, trial.recipe.model) > 0
        )

    def _trials_left(self, proposer: str, model: str | None) -> int:
        """Returns how many more trials a proposer may make on a model. Only a model that is far behind has a limit."""
        trials_on_model = [trial for trial in self._scorer.trials if trial.recipe.model == model]
        if self._ranking.is_model_within_reach(trials_on_model):
            return sys.maxsize
        used = sum(trial.proposer == proposer for trial in trials_on_model)
        return max(0, SCREENING_TRIALS[proposer] - used)

    def _context(self, parent: Trial) -> ProposalContext:
        random = Random(self._random.getrandbits(64))
        return ProposalContext(self._task, self._scorer.best, parent, self._scorer.trials, self._ranking, random)

    def _admit(self, proposer: str, proposals: Iterable[Proposal], parent: Trial) -> list[Trial]:
        trials = [self._scorer.admit(proposer, proposal, parent) for proposal in proposals]
        return [trial for trial in trials if trial]

    def _race(self, field: list[Trial]) -> Trial | None:
        """Races these trials against the incumbent. Returns the one that replaces it, if any does."""
        if not field:
            return None
        incumbent = self._scorer.best
        for trial in field:
            trial.state = "racing"
        race = Race(self._scorer, self._ranking, incumbent, self._case_order(field), self._probation.early_stop)
        winner = race.run(field)
        if winner:
            self._probation.note_win(winner, incumbent)
            # There is a new incumbent to build on, so every resting proposer gets one more turn.
            for proposer, turns in self._turns_without_a_win.items():
                self._turns_without_a_win[proposer] = min(turns, PATIENCE[proposer] - 1)
        return winner

    def _case_order(self, field: list[Trial]) -> list[Case]:
        return case_order(self._task, self._scorer.best, field, self._ranking, self._random)

    def _affordable(self, wanted: int, share: float = 1) -> int:
        """Returns how many of `wanted` trials a race can afford, with this share of the remaining budget."""
        cases = len(self._task.train)
        # The proposer model's next requests are paid from the same budget.
        remaining = self._scorer.remaining() - WIDTH[REWRITE]
        full_race_sizes = [size for size in range(wanted + 1) if race_cost(size, cases) <= share * remaining]
        # Failing that, up to two trials get a first rung, so long as one can go on to be scored on every case.
        short_race_size = min(wanted, 2, (remaining - cases) // min(FIRST_RUNG, cases) + 1)
        return max([0, short_race_size, *full_race_sizes])

    def _resumed_beside(self, children: list[Trial]) -> list[Trial]:
        """Returns the paused trials that join the race of these children, as far as the budget allows."""
        if not children:
            return []
        spare_places = self._affordable(len(children) + MAX_RESUMED) - len(children)
        return self._worth_resuming()[: max(0, spare_places)]

    def _worth_resuming(self) -> list[Trial]:
        """Returns the paused trials that may beat the incumbent, best first.

        A trial is paused for ranking below others in its race, and those others may have lost since.
        """
        ranking = self._ranking
        incumbent = self._scorer.best
        always_resumed = (GIVEN, SETTINGS) if ranking.resumes_paused_settings else (GIVEN,)
        ranks = {}
        for trial in self._scorer.trials:
            if trial.state != "paused" or ranking.rejection(trial, incumbent, trial.scored_ids):
                continue
            rank = ranking.rank(trial, incumbent, trial.scored_ids)
            if trial.proposer in always_resumed or rank.beats(ranking.rank(incumbent, incumbent, trial.scored_ids)):
                ranks[trial] = rank
        return sorted(ranks, key=lambda trial: ranks[trial])

    def _remarks_on_the_proposer(self) -> list[Notice]:
        """Returns messages for the user, if the proposer model gave unusable replies or stopped without a win."""
        replies = self._writer.replies
        remarks = unusable_remarks(self._writer.refusals, replies)
        has_won = any(trial.insight and trial.state == "kept" for trial in self._scorer.trials)
        if replies and not has_won and (self._is_resting(REWRITE) or self._is_resting(SHORTEN)):
            remarks.append(Notice("search.proposer_dropped", replies=replies, calls=self._probation.spent))
        return remarks


# The share of the budget that the proposer model gets until it has clearly won.
PROBATION_SHARE = 0.1
# On a hard task a strong proposer model may need several turns, and a tenth of a small budget pays for only one. So a
# model that shows promise gets five turns' worth of calls, up to a share of the budget.
SECOND_CHANCE_CALLS = 170
SECOND_CHANCE_SHARE = 0.3
# The cost of trying one instruction: the request, a second request to correct a bad reply, and a race's first rung.
CALLS_PER_INSTRUCTION = 2 + FIRST_RUNG


class _Probation:
    """Limits the proposer model to a small share of the budget, until one of its instructions has clearly won.

    A trial has an `insight` only if the proposer model wrote it, which is how this class recognises those trials.
    """

    def __init__(self, scorer: Scorer, ranking: Ranking, writer: InstructionWriter) -> None:
        self._scorer = scorer
        self._ranking = ranking
        self._writer = writer
        self._budget = scorer.remaining() + len(scorer.baseline.scored_ids)
        self._allowance = PROBATION_SHARE * self._budget
        self.is_over = False

    @property
    def spent(self) -> int:
        """The calls to the proposer model, and the cases scored for its instructions."""
        return self._writer.calls + sum(len(trial.scored_ids) for trial in self._scorer.trials if trial.insight)

    def allowed_instructions(self, wanted: int) -> int:
        """Returns how many of the `wanted` instructions the model may write now. Its first turn is never limited."""
        if self.is_over or not self._writer.calls:
            return wanted
        return max(0, min(wanted, int(self._allowance - self.spent) // CALLS_PER_INSTRUCTION))

    def early_stop(self, trial: Trial, incumbent: Trial, ids: Collection[str], more_cases: int) -> Notice | None:
        """Returns why a trial that the proposer model wrote should not be scored on `more_cases`, or None to go on.

        This is the race's `EarlyStop`. It also raises the allowance if the trial shows promise on `ids`.
        """
        if self.is_over or not trial.insight or self._ranking.is_clearly_ahead(trial, incumbent, ids):
            return None
        lead = self._ranking.lead(trial, incumbent, ids)
        # The model shows promise if it reported findings, and its instruction changes some scores with no net loss.
        if trial.insight.findings and lead.spread > 0 and lead.gain >= 0:
            second_chance = min(SECOND_CHANCE_CALLS, SECOND_CHANCE_SHARE * self._budget)
            self._allowance = max(self._allowance, second_chance)
        if lead.gain <= 0:
            return Notice("trial.why_no_better_on", trial=incumbent.number, cases=len(ids))
        if self.spent + more_cases > self._allowance:
            return Notice("trial.why_not_clearly_ahead", trial=incumbent.number, cases=len(ids))
        return None

    def note_win(self, winner: Trial, incumbent: Trial) -> None:
        """Ends the probation if the proposer model wrote the winner, and the winner is clearly ahead."""
        if winner.insight and self._ranking.is_clearly_ahead(winner, incumbent, winner.scored_ids):
            self.is_over = True
