"""The default search strategy: hill climbing, in which proposers take turns to challenge the best trial so far.

A trial is a candidate being scored, and the best so far is the incumbent. A proposer derives new trials (children) from
a parent trial: by having an LLM (the proposer model) rewrite the instruction, by adding few-shot examples, or by
changing settings. The children then race the incumbent by successive halving (see `race.py`).

1. The prompt variants that the user supplied race against the baseline.
2. The proposer model reads two thirds of train. Its rewrites race on the other, blind third, until they stop gaining.
3. If one gained there, the proposer model reads every case and rewrites again. Examples and settings take their turns.
4. Paused trials that may still win race once more.
5. An ablation prunes the rules and examples that add nothing to the winner.

A proposal costs one call, while testing it costs one call for each case. How much testing pays depends on the agent. A
strong one does as it is told, so nearly all its gain comes from reading the labels, and the search ends early. One that
is sensitive to wording gets more cases, more children and more turns.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from random import Random
from statistics import fmean

from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.search.proposers import ProposalContext, examples, settings
from promptvet.search.proposers.rewriting import MAX_GROUPS, InstructionWriter
from promptvet.search.race import FIRST_RUNG, Ablation, Race, case_order, must_fix_a_failure, race_cost
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Proposal, Recipe, Trial
from promptvet.search.sampling import BLIND_SHARE, Opening
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import (
    SHARE_WITH_FEW_EXAMPLE_SETS,
    SHARE_WITH_MANY_EXAMPLE_SETS,
    Choice,
    Forecast,
    Outline,
    Strategy,
)
from promptvet.search.task import Task
from promptvet_metrics import Case

# The proposers. `REWRITE` and `SHORTEN` ask the proposer model, and `GIVEN` stands for the user's own variants.
GIVEN = "given"
REWRITE = "rewrite"
SHORTEN = "shorten"
EXAMPLES = "examples"
SETTINGS = "settings"

# The most children in one turn, and the fewer that a strong agent gets.
WIDTH = {REWRITE: 2, SHORTEN: 2, EXAMPLES: 16, SETTINGS: 8}
NARROW_WIDTH = {REWRITE: 1, EXAMPLES: 2}
# A proposer rests (is skipped) after this many turns in a row without a win. Any later win gives it one more turn.
PATIENCE = {REWRITE: 2, SHORTEN: 2, EXAMPLES: 1, SETTINGS: 3}
# Rewriting gets one more turn for each further part of the prompt, up to this many.
MAX_TURNS_FOR_PARTS = 2
# The most trials for a model that is still far behind the baseline. A few examples can cure a bad start.
SCREENING_TRIALS = {REWRITE: 1, SHORTEN: 0, EXAMPLES: 3, SETTINGS: 1}
# How many paused trials may join a race of new children.
MAX_RESUMED = 2

# A gain shows only on cases that the incumbent fails, so more blind cases are scored until there are this many. With
# fewer than the minimum among all of them, the blind cases cannot tell learning from memorising.
BLIND_FAILURES = 10
MIN_BLIND_FAILURES = 3
# The failures to find for the proposer model to read, where the expected answers do not say all that is wanted.
FAILURES_TO_READ = 8
# With no more train cases than this, effort is cheap, and a winner is scored on them all.
SMALL_SET = 96
# An agent is sensitive to wording if these add up to so much: what rewrites lose on cases that their parents passed,
# and what the incumbent loses on the cases that it was written from. A small set needs less evidence.
SENSITIVE = 0.25
SENSITIVE_ON_A_SMALL_SET = 0.05
# Such an agent is scored on all the cases that leave the budget enough for this many races.
MIN_RACES = 3

# The turns that each proposer typically gets. After the first rewrites come one more turn on the blind cases, and a
# last rewrite from every case. Many example sets often find a gain, which earns them a second turn.
LATER_REWRITES = 2
EXAMPLES_TURNS = 1.5
SETTINGS_TURNS = 2
# After the first rewrites a strong agent has little left to gain, so most races end early, at this share of their cost.
SHARE_OF_LATER_RACES = 0.6
# A search that finds nothing has no finalist to confirm.
SHARE_WITH_A_FINALIST = 0.7


class Native(Strategy):
    """The default strategy."""

    opening = Opening(readable=FIRST_RUNG, blind=2 * FIRST_RUNG)

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns one round's cost: the proposer's calls, first rungs for variants and children, one full scoring."""
        return MAX_GROUPS + (variants + 1) * min(FIRST_RUNG, cases) + cases

    def forecast(self, outline: Outline) -> Forecast:
        """Returns the size of its races. It tries few sets of examples once rewrites show the agent to be strong."""
        tries_many_examples = not outline.settings.proposer_model or outline.settings.search.goal == "cost"
        return forecast_races(outline, tries_many_examples)._replace(read_share=1 - BLIND_SHARE)

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Searches, and returns the pruned winner with the worth of each piece."""
        return _HillClimb(task, scorer).run()


def forecast_races(outline: Outline, tries_many_examples: bool) -> Forecast:
    """Returns the typical size of a search's races, for an agent that proves strong, as far as there is room."""
    settings, cases = outline.settings, outline.cases
    first_rewrites, later_rewrites = (WIDTH[REWRITE], LATER_REWRITES) if settings.proposer_model else (0, 0)
    if tries_many_examples:
        on_examples = EXAMPLES_TURNS * race_cost(WIDTH[EXAMPLES], cases)
    else:
        on_examples = SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[EXAMPLES], cases)

    choices = [
        len(values) if isinstance(values, list) else WIDTH[SETTINGS] for values in settings.search.params.values()
    ]
    other_settings = math.prod(choices) * max(1, len(settings.searched_models)) - 1
    settings_turns = min(SETTINGS_TURNS, math.ceil(other_settings / WIDTH[SETTINGS]))

    wanted = (
        race_cost(outline.variants, cases)
        + race_cost(first_rewrites, cases)
        + later_rewrites * SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[REWRITE], cases)
        + (on_examples if outline.examples else 0)
        + settings_turns * race_cost(min(other_settings, WIDTH[SETTINGS]), cases)
    )
    scorings = min(outline.room, wanted)
    return Forecast(
        scorings=scorings,
        proposals=(first_rewrites + later_rewrites) * scorings / wanted if scorings else 0,
        example_share=SHARE_WITH_MANY_EXAMPLE_SETS if tries_many_examples else SHARE_WITH_FEW_EXAMPLE_SETS,
        finalist_chance=SHARE_WITH_A_FINALIST if scorings else 0,
    )


class _HillClimb:
    """One run of the native strategy."""

    def __init__(self, task: Task, scorer: Scorer) -> None:
        self._task = task
        self._scorer = scorer
        self._random = Random(task.settings.seed)
        self._ranking = ranking_for(task, scorer.baseline)
        self._writer = InstructionWriter(task)
        self._blind_ids: frozenset[str] = frozenset()
        self._turns_without_a_win: Counter[str] = Counter()
        self._retired: set[str] = set()
        """The proposers that get no further turn, whatever wins."""
        self._remarks: list[Notice] = []
        self._out_of_budget = False
        if not task.ask_proposer or not task.parts.open:
            self._retired |= {REWRITE, SHORTEN}
        if not self._ranking.wants_shorter_prompts:
            self._retired.add(SHORTEN)

    def run(self) -> Choice:
        """Runs the five steps in the module's docstring."""
        scorer = self._scorer
        # The model is chosen first, as what is learned for one may not suit another.
        first, last = ([SETTINGS], []) if self._task.settings.models else ([], [SETTINGS])
        try:
            self._race(self._admit(GIVEN, self._variants(), scorer.baseline))
            if self._can_keep_cases_blind():
                self._rewrite_blind([*first, REWRITE])
            else:
                self._find_failures(self._task.train, 1)
            self._take_turns([*first, REWRITE, EXAMPLES, SHORTEN, *last])
            while paused := self._worth_resuming()[: self._affordable(WIDTH[SETTINGS])]:
                self._race(paused)
        except OutOfBudget:
            self._out_of_budget = True

        has_helped = any(trial.insight and trial.state == "kept" for trial in scorer.trials)
        ablation = Ablation(scorer.best, scorer, self._ranking, self._case_order(field=[]))
        # On a sample, a rule for a rare kind of case would look needless.
        if len(scorer.cases) == len(self._task.train):
            with suppress(OutOfBudget):
                ablation.run()
        remarks = self._writer.remarks(has_helped) + ([] if has_helped else self._remarks)
        return Choice(ablation.best, self._out_of_budget, ablation.worths(), remarks)

    def _variants(self) -> list[Proposal]:
        proposals = []
        for name, prompts in self._task.variants.items():
            candidate = replace(self._task.baseline, prompts=prompts)
            proposals.append(Proposal(Recipe.of(candidate, self._task.syntax, self._task.origins), change=name))
        return proposals

    def _can_keep_cases_blind(self) -> bool:
        """Returns whether there are failures both to learn from and to be judged on, and scores cases to find them."""
        if REWRITE in self._retired or self._task.settings.goal == "cost":
            return False
        readable, blind = self._task.split
        return self._find_failures(blind, BLIND_FAILURES) >= MIN_BLIND_FAILURES and self._find_failures(readable, 1) > 0

    def _rewrite_blind(self, proposers: Sequence[str]) -> None:
        """Has the proposers take turns while the blind cases are hidden, and decides whether more rewrites follow."""
        scorer = self._scorer
        self._blind_ids = frozenset(case.id for case in self._task.split.blind)
        self._take_turns(proposers)
        self._blind_ids = frozenset()
        self._turns_without_a_win[REWRITE] = 0

        if scorer.best.read_ids:
            self._find_failures(self._task.split.blind, 1)
        # A broken veto must be repaired even by a proposer model that has gained nothing so far.
        elif not self._ranking.excess_violations(scorer.best, scorer.best.scored_ids):
            self._retired.add(REWRITE)
            if self._rewrites():
                cases = sum(case.id in scorer.best.scored_ids for case in self._task.split.blind)
                self._remarks.append(Notice("search.no_gain_blind", cases=cases))

    def _take_turns(self, proposers: Sequence[str]) -> None:
        """Races each proposer's children in turn, until all proposers rest or the incumbent is perfect.

        Raises OutOfBudget if the budget ends first.
        """
        for proposer in cycle(proposers):
            if self._ranking.is_perfect(self._scorer.best) or all(map(self._is_resting, proposers)):
                return
            if not self._affordable(1):
                raise OutOfBudget("no candidate could be scored on every case")
            if self._blind_ids and self._must_save_for_later_steps():
                return
            if self._is_resting(proposer):
                continue
            children = self._children(proposer)
            winner = self._race(children + self._resumed_beside(children), proposer)
            if winner in children:
                self._turns_without_a_win[proposer] = 0
            else:
                self._turns_without_a_win[proposer] += 1
            if proposer == REWRITE and not self._blind_ids and self._has_won_blind() and not self._running_pays():
                # Further wins would be on cases that it has read, which for a strong agent is memorising.
                self._retired.add(REWRITE)

    def _must_save_for_later_steps(self) -> bool:
        """Returns whether one more blind turn would take the calls of the last rewrite, or of a race of examples."""
        races = 3 if examples.max_examples(self._task) else 2
        turn = WIDTH[REWRITE] + race_cost(WIDTH[REWRITE], len(self._scorer.cases))
        return bool(self._scorer.best.read_ids) and self._scorer.remaining() < races * turn

    def _is_resting(self, proposer: str) -> bool:
        return proposer in self._retired or self._turns_without_a_win[proposer] >= self._patience(proposer)

    def _patience(self, proposer: str) -> int:
        if proposer != REWRITE:
            return PATIENCE[proposer]
        if self._scorer.best.read_ids and not self._running_pays():
            return 1
        return PATIENCE[REWRITE] + min(len(self._task.parts.open) - 1, MAX_TURNS_FOR_PARTS)

    # What the search knows of the agent.

    def _rewrites(self) -> list[Trial]:
        return [trial for trial in self._scorer.trials if trial.insight and trial.scored_ids]

    def _has_won_blind(self) -> bool:
        return any(trial.state == "kept" and len(trial.read_ids) < len(self._task.train) for trial in self._rewrites())

    def _is_sensitive(self) -> bool:
        """Returns whether the agent's score depends on how it is asked, which is assumed until a rewrite is scored."""
        rewrites = self._rewrites()
        if not rewrites or self._task.settings.goal == "cost":
            return True
        trials, best = self._scorer.trials, self._scorer.best
        pairs = [
            pair
            for trial in rewrites
            for pair in compare(trials[trial.parent or 0].evaluation, trial.evaluation, self._task.objective).pairs
        ]
        broken = [1 - pair.after.score for pair in pairs if pair.before.score == 1]
        missed = [1 - result.score for result in best.evaluation.answered if result.case.id in best.read_ids]
        limit = SENSITIVE_ON_A_SMALL_SET if len(self._task.train) <= SMALL_SET else SENSITIVE
        return fmean(broken or [0]) + fmean(missed or [0]) >= limit

    def _running_pays(self) -> bool:
        """Returns whether the agent's answers have more to teach the proposer model than the expected ones do."""
        task, best = self._task, self._scorer.best
        breaks_a_veto = self._ranking.excess_violations(best, best.scored_ids)
        return not task.has_labels or len(task.parts.open) > 1 or bool(breaks_a_veto) or self._is_sensitive()

    def _is_narrow(self, proposer: str) -> bool:
        """Returns whether a proposer gets only `NARROW_WIDTH` children, as more would probably score alike."""
        if proposer == EXAMPLES:
            return not self._is_sensitive() and not self._scorer.best.example_ids
        return proposer == REWRITE and not self._running_pays()

    # Scoring the incumbent on more cases.

    def _find_failures(self, cases: Sequence[Case], wanted: int) -> int:
        """Scores the incumbent on more of these cases until it fails `wanted` of them. Returns how many it fails."""
        ids = {case.id for case in cases}
        while True:
            best = self._scorer.best
            found = sum(failure.case.id in ids for failure in failures_of(best.evaluation, self._task.objective))
            # Each further case is also one more for a challenger, which must stay affordable.
            spare = self._scorer.remaining() - len(best.scored_ids) - FIRST_RUNG - WIDTH[REWRITE]
            if found >= wanted or not self._score_more(cases, min(FIRST_RUNG, spare // 2)):
                return found

    def _score_more(self, cases: Sequence[Case], count: int) -> bool:
        """Scores the incumbent on up to `count` more of these cases. Returns whether there were any."""
        best = self._scorer.best
        more = [case for case in cases if case.id not in best.scored_ids][: max(0, count)]
        if more:
            self._scorer.score([best], more)
        return bool(more)

    def _gather_evidence(self, proposer: str) -> None:
        """Scores the incumbent on as many more cases as are worth it, before a proposer's turn."""
        readable, blind = self._task.split
        is_first_request = proposer == REWRITE and not self._rewrites()
        if not is_first_request and self._is_sensitive():
            mixed = Random(self._task.settings.seed).sample(readable + blind, len(self._task.train))
            self._score_more(mixed, self._scorer.remaining() // MIN_RACES - len(self._scorer.cases))
        if proposer == REWRITE and not self._task.has_labels:
            self._find_failures(readable if self._blind_ids else readable + blind, FAILURES_TO_READ)

    # Making children.

    def _children(self, proposer: str) -> list[Trial]:
        """Returns the new trials of one proposer's turn."""
        if proposer == REWRITE or (proposer == EXAMPLES and examples.max_examples(self._task)):
            self._gather_evidence(proposer)
        parent = self._parent(proposer)
        if not parent:
            return []
        width = NARROW_WIDTH[proposer] if self._is_narrow(proposer) else WIDTH[proposer]
        if proposer in (REWRITE, SHORTEN):
            return self._written_children(proposer, parent, width)

        propose = examples.propose if proposer == EXAMPLES else settings.propose
        children = []
        for proposal in propose(self._context(parent), self._affordable(width)):
            # The limit is checked for each child, since every admitted child uses up one of its model's trials.
            if not proposal.recipe or self._trials_left(proposer, proposal.recipe.model):
                children += self._admit(proposer, [proposal], parent)
        return children

    def _written_children(self, proposer: str, parent: Trial, width: int) -> list[Trial]:
        """Has the proposer model write as many instructions as the budget allows, and admits them."""
        count = self._affordable(min(width, self._trials_left(proposer, parent.recipe.model)))
        spare_calls = self._scorer.remaining() - race_cost(count, len(self._scorer.cases)) - count
        contexts = [self._context(parent) for _ in range(count)]
        try:
            proposals = self._writer.propose(contexts, shorten=proposer == SHORTEN, spare_calls=spare_calls)
        except OutOfBudget:
            # A cap in USD may refuse one long request and still pay for scoring, so only this proposer stops.
            self._out_of_budget = True
            self._retired.add(proposer)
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
        scorer = self._scorer
        return ProposalContext(self._task, scorer.best, parent, scorer.trials, self._ranking, random, self._blind_ids)

    def _admit(self, proposer: str, proposals: Iterable[Proposal], parent: Trial) -> list[Trial]:
        trials = [self._scorer.admit(proposer, proposal, parent) for proposal in proposals]
        return [trial for trial in trials if trial]

    # Racing them.

    def _race(self, field: list[Trial], proposer: str = GIVEN) -> Trial | None:
        """Races these trials against the incumbent. Returns the one that replaces it, if any does."""
        if not field:
            return None
        incumbent = self._scorer.best
        for trial in field:
            trial.state = "racing"
        # Examples multiply the cost of every later call, and a strong agent's narrow lead with them is probably luck.
        needs_clear_lead = proposer == EXAMPLES and self._is_narrow(EXAMPLES)
        race = Race(self._task, self._scorer, self._ranking, incumbent, self._case_order(field), needs_clear_lead)
        winner = race.run(field)
        if winner:
            train = self._task.train
            if len(train) <= min(SMALL_SET, self._scorer.remaining()):
                self._score_more(train, len(train))
            # There is a new incumbent to build on, so every resting proposer gets one more turn.
            for name, turns in self._turns_without_a_win.items():
                self._turns_without_a_win[name] = min(turns, self._patience(name) - 1)
        return winner

    def _case_order(self, field: list[Trial]) -> list[Case]:
        return case_order(self._task, self._scorer.best, field, self._ranking, self._random)

    def _affordable(self, wanted: int) -> int:
        """Returns how many of `wanted` trials a race can afford."""
        cases = len(self._scorer.cases)
        # The proposer model's next requests are paid from the same budget.
        remaining = self._scorer.remaining() - WIDTH[REWRITE]
        full_race_sizes = [size for size in range(wanted + 1) if race_cost(size, cases) <= remaining]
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
            must_gain = must_fix_a_failure(self._task, trial)
            if trial.state != "paused" or ranking.rejection(trial, incumbent, trial.scored_ids, must_gain):
                continue
            rank = ranking.rank(trial, incumbent, trial.scored_ids)
            if trial.proposer in always_resumed or rank.beats(ranking.rank(incumbent, incumbent, trial.scored_ids)):
                ranks[trial] = rank
        return sorted(ranks, key=lambda trial: ranks[trial])
