"""promptvet's own strategy. Its proposers take turns, and each one's children race against the best so far."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle
from random import Random

from promptvet.errors import OutOfBudget
from promptvet.notices import Notice
from promptvet.search.proposers import examples, settings
from promptvet.search.proposers.examples import Context
from promptvet.search.proposers.rewriting import MOST_GROUPS, Writer
from promptvet.search.race import FIRST_RUNG, LastPass, Race, case_order, race_cost
from promptvet.search.ranking import Lead, Ranking
from promptvet.search.recipe import Insight, Proposal, Recipe, Trial
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice
from promptvet.search.task import Task
from promptvet_metrics import Case

SHARE = 0.1
# On a hard task a strong proposer may need several turns, and a tenth of a small budget pays for one. So a proposer
# that shows promise gets five turns' worth of calls, up to a share of the budget.
SECOND_CHANCE_CALLS = 170
SECOND_CHANCE_SHARE = 0.3


class Probation:
    def __init__(self, scorer: Scorer, ranking: Ranking, writer: Writer) -> None:
        self._scorer = scorer
        self._ranking = ranking
        self._writer = writer
        self._budget = scorer.remaining() + len(scorer.baseline.evaluation.results)
        self._allowance = SHARE * self._budget
        self.is_over = False

    @property
    def spent(self) -> int:
        return self._writer.calls + sum(len(each.evaluation.results) for each in self._scorer.trials if each.insight)

    def room(self, wanted: int) -> int:
        """How many instructions it may write now. Its first turn is whole, however small the budget."""
        if self.is_over or not self._writer.calls:
            return wanted
        return max(0, min(wanted, int(self._allowance - self.spent) // (FIRST_RUNG + 2)))

    def objection(self, trial: Trial, incumbent: Trial, ids: Collection[str], more: int) -> str | None:
        """Why the trial, scored on `ids` so far, is not to be scored on `more` cases."""
        if self.is_over or not trial.insight or self._ranking.is_clearly_ahead(trial, incumbent, ids):
            return None
        lead = self._ranking.lead(trial, incumbent, ids)
        if _shows_promise(trial.insight, lead):
            self._allowance = max(self._allowance, min(SECOND_CHANCE_CALLS, SECOND_CHANCE_SHARE * self._budget))
        if lead.gain <= 0:
            return Notice("trial.why_no_better_on", trial=incumbent.number, cases=len(ids))
        if self.spent + more > self._allowance:
            return Notice("trial.why_not_clearly_ahead", trial=incumbent.number, cases=len(ids))
        return None

    def note_win(self, winner: Trial, incumbent: Trial) -> None:
        ids = winner.evaluation.results
        self.is_over |= bool(winner.insight) and self._ranking.is_clearly_ahead(winner, incumbent, ids)


def _shows_promise(insight: Insight, lead: Lead) -> bool:
    """The proposer says what it found, and its instruction changes scores without losing on balance."""
    return bool(insight.findings) and lead.spread > 0 and lead.gain >= 0


# How far beyond the margin a model's best trial may be, for more work on it to pay.
REACH = 0.05


@dataclass(frozen=True)
class Screening:
    task: Task
    scorer: Scorer
    ranking: Ranking

    def room(self, model: str | None, proposer: str, screened: int) -> int:
        """How many more trials this proposer may have on the model, if it gets `screened` on one out of reach."""
        trials = [each for each in self.scorer.trials if each.recipe.model == model]
        if self.task.settings.goal != "cost" or any(map(self._is_within_reach, trials)):
            return sys.maxsize
        return max(0, screened - sum(each.proposer == proposer for each in trials))

    def _is_within_reach(self, trial: Trial) -> bool:
        """One rung is too few cases to tell."""
        ids, baseline = trial.evaluation.results, self.scorer.baseline
        is_measured = len(ids) >= min(2 * FIRST_RUNG, len(self.task.train))
        return is_measured and self.ranking.lead(trial, baseline, ids).gain >= -self.task.look.margin - REACH


# promptvet's own strategy. Its proposers take turns, and each one's children race against the best so far.
#
# A proposal costs one call, and testing it up to one for every train case. So the proposer model is shown everything,
# writes little, and goes first. Every child builds on the best so far, so the gains of instruction and examples add up.

GIVEN, REWRITE, SHORTEN, EXAMPLES, SETTINGS = "given", "rewrite", "shorten", "examples", "settings"
# The most children in one turn.
WIDTH = {REWRITE: 2, SHORTEN: 2, EXAMPLES: 16, SETTINGS: 8}
# A proposer rests after this many turns in a row without a new best. Another's win gives it one more.
PATIENCE = {REWRITE: 4, SHORTEN: 2, EXAMPLES: 2, SETTINGS: 3}
# While the proposer model is winning, another's turn takes at most this share of what is left.
SHARE_BESIDE_A_WINNER = 0.6
# With `goal: cost`, the most trials on a model that has not come within reach. A few examples can cure a bad start.
SCREENED = {REWRITE: 1, EXAMPLES: 3, SETTINGS: 1}
# How many paused trials may join a round of new children.
MOST_RETURNING = 2


class Native:
    def least_scorings(self, train: int, variants: int) -> int:
        """One round: the proposer's calls, a first rung for each variant and two children, and one full scoring."""
        return MOST_GROUPS + (variants + 1) * min(FIRST_RUNG, train) + train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        return _Rounds(task, scorer).run()


class _Rounds:
    def __init__(self, task: Task, scorer: Scorer) -> None:
        self._task = task
        self._scorer = scorer
        self._random = Random(task.settings.seed)
        self._ranking = Ranking(task, scorer.baseline)
        self._writer = Writer(task)
        self._probation = Probation(scorer, self._ranking, self._writer)
        self._screening = Screening(task, scorer, self._ranking)
        self._losses: Counter[str] = Counter()
        self._out_of_budget = False

    def run(self) -> Choice:
        try:
            self._race(self._admit(GIVEN, self._variants(), self._scorer.baseline))
            self._take_turns()
            while paused := self._promising()[: self._room(WIDTH[SETTINGS])]:
                self._race(paused)
        except OutOfBudget:
            self._out_of_budget = True
        last_pass = LastPass(self._scorer.best, self._scorer, self._ranking, self._order([]))
        with suppress(OutOfBudget):
            last_pass.run()
        return Choice(last_pass.best, self._out_of_budget, last_pass.worths(), self._on_the_proposer())

    def _take_turns(self) -> None:
        turns = self._turns()
        for name in cycle(turns):
            if self._ranking.is_perfect(self._scorer.best) or all(map(self._rests, turns)):
                return
            if not self._room(1):
                raise OutOfBudget("no candidate could be scored on every case")
            if self._rests(name):
                continue
            children = self._children(name)
            spare = self._room(len(children) + MOST_RETURNING) - len(children) if children else 0
            winner = self._race(children + self._promising()[: max(0, spare)])
            self._losses[name] = 0 if winner in children else self._losses[name] + 1

    def _turns(self) -> list[str]:
        """The model comes first where there is a choice, as what is learned for one may not suit another."""
        writes = bool(self._task.ask_proposer and self._task.parts.open)
        turns = [REWRITE, REWRITE] * writes + [EXAMPLES] + [SHORTEN] * (writes and self._for_cost)
        return [SETTINGS, *turns] if self._task.settings.models else [*turns, SETTINGS]

    @property
    def _for_cost(self) -> bool:
        return self._task.settings.goal == "cost"

    def _rests(self, name: str) -> bool:
        return self._losses[name] >= PATIENCE[name] or (name in (REWRITE, SHORTEN) and not self._probation.room(1))

    def _children(self, name: str) -> list[Trial]:
        if not (parent := self._parent(name)):
            return []
        if name in (REWRITE, SHORTEN):
            return self._written(name, parent)
        is_winning = self._probation.is_over and not self._rests(REWRITE)
        count = self._room(WIDTH[name], SHARE_BESIDE_A_WINNER if is_winning else 1)
        propose = examples.propose if name == EXAMPLES else settings.propose
        proposals = propose(self._context(parent), count)
        screened = (each for each in proposals if not each.recipe or self._screened(name, each.recipe))
        return self._admit(name, screened, parent)

    def _parent(self, name: str) -> Trial | None:
        """The best. But text costs, so for cost it goes to the closest cheaper trial, once the best is beyond doubt."""
        best, ranking = self._scorer.best, self._ranking
        if not self._for_cost or name not in (REWRITE, EXAMPLES) or ranking.is_in_doubt(best):
            return best
        cheaper = [
            each
            for each in self._scorer.trials
            if each.evaluation.results and ranking.cost_ratio(each, best) > 1 and self._screened(name, each.recipe) > 0
        ]
        return min(cheaper, key=lambda each: ranking.rank(each, best, each.evaluation.results), default=None)

    def _screened(self, name: str, recipe: Recipe) -> int:
        return self._screening.room(recipe.model, name, SCREENED.get(name, 0))

    def _written(self, name: str, parent: Trial) -> list[Trial]:
        count = self._probation.room(self._room(min(WIDTH[name], self._screened(name, parent.recipe))))
        spare_calls = self._scorer.remaining() - race_cost(count, len(self._task.train)) - count
        try:
            written = self._writer.propose([self._context(parent) for _ in range(count)], name == SHORTEN, spare_calls)
        except OutOfBudget:
            # A cap in USD may refuse a long request, and still pay for scoring.
            self._out_of_budget, self._losses[name] = True, PATIENCE[name]
            return []
        return self._admit(name, written, parent)

    def _race(self, field: list[Trial]) -> Trial | None:
        if not field:
            return None
        incumbent = self._scorer.best
        for trial in field:
            trial.state = "racing"
        race = Race(self._scorer, self._ranking, incumbent, self._order(field), self._probation.objection)
        if winner := race.run(field):
            self._probation.note_win(winner, incumbent)
            self._losses = Counter({name: min(count, PATIENCE[name] - 1) for name, count in self._losses.items()})
        return winner

    def _room(self, wanted: int, share: float = 1) -> int:
        """How many of `wanted` candidates a race can afford, if one of them must be scored on every case."""
        cases, remaining = len(self._task.train), self._scorer.remaining() - WIDTH[REWRITE]
        whole = [size for size in range(wanted + 1) if race_cost(size, cases) <= share * remaining]
        return max([0, *whole, min(wanted, 2, (remaining - cases) // min(FIRST_RUNG, cases) + 1)])

    def _variants(self) -> list[Proposal]:
        task = self._task
        return [
            Proposal(Recipe.of(replace(task.baseline, prompts=each), task.syntax), name)
            for name, each in task.variants.items()
        ]

    def _context(self, parent: Trial) -> Context:
        scorer, random = self._scorer, Random(self._random.getrandbits(64))
        return Context(self._task, scorer.best, parent, scorer.trials, self._ranking, random)

    def _admit(self, proposer: str, proposals: Iterable[Proposal], parent: Trial) -> list[Trial]:
        return [trial for each in proposals if (trial := self._scorer.admit(proposer, each, parent))]

    def _order(self, field: list[Trial]) -> list[Case]:
        return case_order(self._task, self._scorer.best, field, self._ranking, self._random)

    def _promising(self) -> list[Trial]:
        """Paused trials that may beat the incumbent. The trial that they were behind may have lost later on."""
        ranking, best, ranks = self._ranking, self._scorer.best, {}
        for trial in self._scorer.trials:
            seen = trial.evaluation.results
            if trial.state == "paused" and not ranking.rejection(trial, best, seen):
                rank = ranking.rank(trial, best, seen)
                # A model that was unlucky on its first cases has no other trial to speak for it.
                if trial.proposer in (GIVEN, *[SETTINGS] * self._for_cost) or rank.beats(
                    ranking.rank(best, best, seen)
                ):
                    ranks[trial] = rank
        return sorted(ranks, key=ranks.__getitem__)

    def _on_the_proposer(self) -> list[Notice]:
        writer, remarks = self._writer, []
        if writer.refused:
            ((why, _),) = Counter(writer.refused).most_common(1)
            remarks.append(Notice("search.unusable", count=len(writer.refused), replies=writer.replies, why=why))
        has_won = any(trial.insight and trial.state == "kept" for trial in self._scorer.trials)
        if writer.replies and not has_won and (self._rests(REWRITE) or self._rests(SHORTEN)):
            remarks.append(Notice("search.proposer_dropped", replies=writer.replies, calls=self._probation.spent))
        return remarks
