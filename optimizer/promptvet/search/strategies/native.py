"""promptvet's own strategy: propose children, race them against the best, and prune the winner."""

import operator
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from random import Random

from promptvet.errors import OutOfBudget
from promptvet.evaluation.pool import Pool
from promptvet.search.proposers import PROPOSERS
from promptvet.search.proposers.context import Context
from promptvet.search.pruning import LastPass, affordable_pieces, least_cost
from promptvet.search.race import FIRST_RUNG, Race, race_cost
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Recipe
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice
from promptvet.search.task import Task
from promptvet.search.trial import Proposal, Trial
from promptvet.stats.sampling import stratified
from promptvet_metrics import Case

CHILDREN = 8
# How many paused trials may join a round of new children.
MOST_RETURNING = 2
# Stop after this many candidates in a row fail to beat the best.
PATIENCE = 3 * CHILDREN
FEWEST_ROUNDS = 4
# The most of the budget that the rounds leave for the last pass.
LAST_PASS_SHARE = 1 / 3
GIVEN = "given"


class Native:
    def least_scorings(self, train: int, variants: int) -> int:
        """One round: the proposer's calls, a first rung for each variant and two children, and one full scoring."""
        return CHILDREN + (variants + 1) * min(FIRST_RUNG, train) + train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        return _Rounds(task, scorer).run()


class _Rounds:
    def __init__(self, task: Task, scorer: Scorer) -> None:
        self._task = task
        self._scorer = scorer
        self._random = Random(task.settings.seed)
        self._best = scorer.baseline
        self._ranking = Ranking(task, scorer.baseline)
        self._tries: Counter[str] = Counter()
        self._last_pass_scorings = int(LAST_PASS_SHARE * scorer.remaining())
        # A child can only build on an earlier round, so a small budget is spread over rounds of half the size.
        is_small = scorer.remaining() < FEWEST_ROUNDS * race_cost(CHILDREN, len(task.train))
        self._round_size = CHILDREN // 2 if is_small else CHILDREN

    def run(self) -> Choice:
        try:
            out_of_budget = self._rounds()
        except OutOfBudget:
            out_of_budget = True
        last_pass = LastPass(self._best, self._scorer, self._ranking, self._order([]))
        with suppress(OutOfBudget):
            last_pass.run()
        return Choice(last_pass.best, out_of_budget, last_pass.worths())

    def _rounds(self) -> bool:
        """Returns whether it was the budget that ended the search."""
        given, losers = self._admit(GIVEN, self._variants(), self._best), 0
        while True:
            field, given = given, []
            if not self._ranking.is_perfect(self._best):
                room = min(self._room(), self._round_size) - len(field)
                if room <= 0 and not field:
                    return True
                paused = self._promising()
                if losers < PATIENCE:
                    field += self._children(room - min(len(paused), MOST_RETURNING, room // 3))
                field += paused[: max(0, min(MOST_RETURNING if field else CHILDREN, self._room() - len(field)))]
            if not field and (losers >= PATIENCE or self._ranking.is_perfect(self._best)):
                return False
            for trial in field:
                trial.state = "racing"
            winner = Race(self._scorer, self._ranking, self._best, self._order(field)).run(field)
            self._best, losers = (winner, 0) if winner else (self._best, losers + self._round_size)

    def _room(self) -> int:
        """How many candidates this round can afford, if one of them must be scored on every case."""
        cases = len(self._task.train)
        kept_back = least_cost(affordable_pieces(self._best.recipe, cases, self._last_pass_scorings), cases)
        remaining = self._scorer.remaining() - CHILDREN - kept_back
        whole = [size for size in range(CHILDREN + 1) if race_cost(size, cases) <= remaining]
        return max([0, *whole, min(2, (remaining - cases) // min(FIRST_RUNG, cases) + 1)])

    def _variants(self) -> list[Proposal]:
        baseline = self._task.baseline
        return [
            Proposal(Recipe.of(replace(baseline, prompts=each), self._task.syntax), name)
            for name, each in self._task.variants.items()
        ]

    def _children(self, count: int) -> list[Trial]:
        """A proposer whose children have won more often is asked for more. What one cannot give, the others do."""
        children: list[Trial] = []
        to_improve = self._closest_cheaper() if self._task.settings.goal == "cost" else self._best
        able = [
            name for name, each in PROPOSERS.items() if each.applies(self._task) and (to_improve or not each.lengthens)
        ]
        wins = Counter(trial.proposer for trial in self._scorer.trials if trial.state == "kept")
        while able and len(children) < count:
            # Each slot goes to the highest win rate, divided by 1, 3, 5… as a proposer gets more (Sainte-Laguë).
            rates = {name: (wins[name] + PROPOSERS[name].prior) / (self._tries[name] + 4) for name in able}
            slots: Counter[str] = Counter()
            for _ in range(count - len(children)):
                slots[max(able, key=lambda name: rates[name] / (2 * slots[name] + 1))] += 1
            parents = {name: to_improve if to_improve and PROPOSERS[name].lengthens else self._best for name in slots}
            for (name, wanted), proposals in zip(slots.items(), self._propose(slots, parents), strict=True):
                admitted = self._admit(name, proposals, parents[name])
                self._tries[name] += len(proposals)
                children += admitted
                if len(admitted) < wanted or PROPOSERS[name].calls_a_model:
                    able.remove(name)
        return children

    def _propose(self, slots: Counter[str], parents: dict[str, Trial]) -> list[list[Proposal]]:
        """All at once, so that their model calls overlap. Each draws from a generator of its own."""
        jobs = []
        for name, wanted in slots.items():
            random = Random(self._random.getrandbits(64))
            context = Context(self._task, self._best, parents[name], self._scorer.trials, self._ranking, random)
            jobs.append(partial(PROPOSERS[name].propose, context, wanted))
        with closing(Pool(len(jobs), lambda done, total: None)) as pool:
            return pool.map(operator.call, jobs)

    def _closest_cheaper(self) -> Trial | None:
        """Of the trials that are cheaper than the best but not good enough, the closest."""
        ranking, best = self._ranking, self._best
        cheaper = [
            each for each in self._scorer.trials if each.evaluation.outcomes and ranking.cost_ratio(each, best) > 1
        ]
        return min(cheaper, key=lambda each: ranking.rank(each, best, each.evaluation.outcomes), default=None)

    def _admit(self, proposer: str, proposals: list[Proposal], parent: Trial) -> list[Trial]:
        return [trial for each in proposals if (trial := self._scorer.admit(proposer, each, parent))]

    def _promising(self) -> list[Trial]:
        """Paused trials that may beat the incumbent. The trial that they were behind may have lost later on."""
        ranking, best, ranks = self._ranking, self._best, {}
        for trial in self._scorer.trials:
            seen = trial.evaluation.outcomes
            if trial.state == "paused" and not ranking.rejection(trial, best, seen):
                rank = ranking.rank(trial, best, seen)
                if trial.proposer == GIVEN or rank.beats(ranking.rank(best, best, seen)):
                    ranks[trial] = rank
        return sorted(ranks, key=ranks.__getitem__)

    def _order(self, field: list[Trial]) -> list[Case]:
        """Shuffled each round, or the first cases would favour the incumbent, which they helped to pick."""
        outcomes, task = self._best.evaluation.outcomes, self._task
        order = stratified(task.train, lambda case: (task.labels[case.id], outcomes[case.id].score == 1), self._random)
        # A trial's scores on its own examples do not count, so cases that few trials show as examples come first.
        times_shown = Counter(case for trial in field for case in trial.example_ids)
        order.sort(key=lambda case: times_shown[case.id])
        # A repair of a rare violation can only show on the cases that have it.
        if self._ranking.excess_violations(self._best, outcomes):
            violators = [case.id for case in order if any(outcomes[case.id].vetoes.values())][: FIRST_RUNG // 4]
            order.sort(key=lambda case: case.id not in violators)
        # Scores on the incumbent's examples count for neither side, so those cases come last.
        return sorted(order, key=lambda case: case.id in self._best.example_ids)
