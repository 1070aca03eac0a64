"""The search loop: propose, guard, race, and keep the best."""

import operator
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from promptvet.errors import OutOfBudget
from promptvet.evaluation.outcome import Evaluation
from promptvet.evaluation.pool import Pool
from promptvet.results import FrontPoint, Worth
from promptvet.search.front import front
from promptvet.search.guards import example_ids, objection
from promptvet.search.proposers import PROPOSERS
from promptvet.search.proposers.context import Context
from promptvet.search.pruning import LastPass, least_cost, weighable
from promptvet.search.race import FIRST_RUNG, Race, race_cost
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Recipe
from promptvet.search.task import Scorer, Task
from promptvet.search.trial import Proposal, Trial
from promptvet.stats.sampling import stratified
from promptvet_metrics import Case

CHILDREN = 8
MOST_RETURNING = 2
# The places in rounds without gain after which the search ends.
PATIENCE = 3 * CHILDREN
FEWEST_ROUNDS = 4
LAST_PASS_SHARE = 1 / 3
GIVEN = "given"
PRUNE = "prune"


@dataclass(frozen=True)
class SearchResult:
    """`gain` is the best trial's lead over the baseline, on the train cases that it does not hold."""

    best: Trial
    gain: float
    trials: list[Trial]
    out_of_budget: bool
    pieces: list[Worth]
    front: list[FrontPoint]


def least_scorings(train: int, variants: int) -> int:
    """What one round needs: the proposer's calls, a start for each variant and two children, and one finish."""
    return CHILDREN + (variants + 1) * min(FIRST_RUNG, train) + train


class Search:
    def __init__(
        self,
        task: Task,
        baseline: Evaluation,
        scorer: Scorer,
        on_trial: Callable[[Trial], None],
        on_drop: Callable[[str, str], None],
    ) -> None:
        """`on_drop` gets the proposer and the reason for each child that is dropped unscored."""
        self._task = task
        self._scorer = scorer
        self._on_trial = on_trial
        self._on_drop = on_drop
        self._random = Random(task.settings.seed)
        recipe = Recipe.of(task.baseline)
        self._best = Trial(0, recipe, "baseline", "the prompt as it is", None, frozenset(), baseline)
        self._best.settle("kept", "the baseline")
        self._trials = [self._best]
        self._ranking = Ranking(task, self._best)
        self._tries: Counter[str] = Counter()
        self._last_pass_scorings = int(LAST_PASS_SHARE * scorer.remaining())
        # A child can only build on an earlier round, so a small budget is spread over rounds of half the size.
        is_small = scorer.remaining() < FEWEST_ROUNDS * race_cost(CHILDREN, len(task.train))
        self._field = CHILDREN // 2 if is_small else CHILDREN

    def run(self) -> SearchResult:
        self._on_trial(self._best)
        try:
            out_of_budget = self._rounds()
        except OutOfBudget:
            out_of_budget = True
        pieces = self._prune()
        trials = [trial for trial in self._trials if trial.evaluation.outcomes]
        for trial in trials:
            if trial.state == "racing":
                trial.settle("dropped", "the budget ran out during its race")
                self._on_trial(trial)
        gain = self._ranking.lead(self._best, trials[0], self._best.evaluation.outcomes).gain
        points = front(self._task, trials, self._best, self._ranking)
        return SearchResult(self._best, gain, trials, out_of_budget, pieces, points)

    def _prune(self) -> list[Worth]:
        last = LastPass(self._best, self._scorer, self._ranking, self._order([]), self._trial_of, self._on_trial)
        with suppress(OutOfBudget):
            last.run()
        self._best = last.best
        return last.worths()

    def _trial_of(self, recipe: Recipe, change: str, parent: Trial) -> Trial:
        earlier = [trial for trial in self._trials if trial.recipe.candidate.id == recipe.candidate.id]
        return earlier[0] if earlier else self._enter(recipe, PRUNE, change, parent)

    def _rounds(self) -> bool:
        """Returns whether it was the budget that ended the search."""
        given, stale = self._admit(GIVEN, self._variants(), self._best), 0
        while True:
            field, given = given, []
            if not self._ranking.is_perfect(self._best):
                room = min(self._room(), self._field) - len(field)
                if room <= 0 and not field:
                    return True
                paused = self._promising()
                if stale < PATIENCE:
                    field += self._children(room - min(len(paused), MOST_RETURNING, room // 3))
                field += paused[: max(0, min(MOST_RETURNING if field else CHILDREN, self._room() - len(field)))]
            if not field and (stale >= PATIENCE or self._ranking.is_perfect(self._best)):
                return False
            for trial in field:
                trial.state = "racing"
            winner = Race(self._scorer, self._ranking, self._best, self._order(field), self._on_trial).run(field)
            self._best, stale = (winner, 0) if winner else (self._best, stale + self._field)

    def _room(self) -> int:
        """The largest field that the budget can propose, start, and take one trial of to the end."""
        cases = len(self._task.train)
        kept_back = least_cost(weighable(self._best.recipe, cases, self._last_pass_scorings), cases)
        remaining = self._scorer.remaining() - CHILDREN - kept_back
        whole = [size for size in range(CHILDREN + 1) if race_cost(size, cases) <= remaining]
        return max([0, *whole, min(2, (remaining - cases) // min(FIRST_RUNG, cases) + 1)])

    def _variants(self) -> list[Proposal]:
        baseline = self._task.baseline
        return [
            Proposal(Recipe.of(replace(baseline, prompts=each)), name) for name, each in self._task.variants.items()
        ]

    def _children(self, count: int) -> list[Trial]:
        """Shares the places among proposers by their record. Those that one leaves empty go to the others."""
        children: list[Trial] = []
        helped = self._closest_cheaper() if self._task.settings.goal == "cost" else self._best
        able = [name for name, each in PROPOSERS.items() if each.applies(self._task) and (helped or not each.lengthens)]
        wins = Counter(trial.proposer for trial in self._trials if trial.state == "kept")
        while able and len(children) < count:
            rates = {name: (wins[name] + PROPOSERS[name].prior) / (self._tries[name] + 4) for name in able}
            places: Counter[str] = Counter()
            for _ in range(count - len(children)):
                places[max(able, key=lambda name: rates[name] / (2 * places[name] + 1))] += 1
            parents = {name: helped if helped and PROPOSERS[name].lengthens else self._best for name in places}
            for (name, wanted), proposals in zip(places.items(), self._propose(places, parents), strict=True):
                admitted = self._admit(name, proposals, parents[name])
                self._tries[name] += len(proposals)
                children += admitted
                if len(admitted) < wanted or PROPOSERS[name].calls_a_model:
                    able.remove(name)
        return children

    def _propose(self, places: Counter[str], parents: dict[str, Trial]) -> list[list[Proposal]]:
        """All at once, so that their model calls overlap. Each draws from a generator of its own."""
        jobs = []
        for name, wanted in places.items():
            random = Random(self._random.getrandbits(64))
            context = Context(self._task, self._best, parents[name], self._trials, self._ranking, random)
            jobs.append(partial(PROPOSERS[name].propose, context, wanted))
        with closing(Pool(len(jobs), lambda done, total: None)) as pool:
            return pool.map(operator.call, jobs)

    def _closest_cheaper(self) -> Trial | None:
        """Of the trials that are cheaper than the best but not good enough, the closest."""
        ranking, best = self._ranking, self._best
        cheaper = [each for each in self._trials if each.evaluation.outcomes and ranking.cost_ratio(each, best) > 1]
        return min(cheaper, key=lambda each: ranking.standing(each, best, each.evaluation.outcomes), default=None)

    def _admit(self, proposer: str, proposals: list[Proposal], parent: Trial) -> list[Trial]:
        start = len(self._trials)
        for proposal in proposals:
            recipe, tried = proposal.recipe, {trial.recipe.candidate.id for trial in self._trials}
            if not recipe:
                self._on_drop(proposer, proposal.change)
            elif why := objection(self._task, recipe, tried):
                self._on_drop(proposer, f"{why}: {proposal.change}")
            else:
                self._enter(recipe, proposer, proposal.change, parent)
        return self._trials[start:]

    def _enter(self, recipe: Recipe, proposer: str, change: str, parent: Trial) -> Trial:
        held, blank = example_ids(self._task, recipe), Evaluation(recipe.candidate)
        self._trials.append(Trial(len(self._trials), recipe, proposer, change, parent.number, held, blank))
        return self._trials[-1]

    def _promising(self) -> list[Trial]:
        """Paused trials that may beat today's incumbent: the rival that outran them may have fallen since."""
        ranking, best, standings = self._ranking, self._best, {}
        for trial in self._trials:
            seen = trial.evaluation.outcomes
            if trial.state == "paused" and not ranking.rejection(trial, best, seen):
                standing = ranking.standing(trial, best, seen)
                if trial.proposer == GIVEN or standing[:3] < ranking.standing(best, best, seen)[:3]:
                    standings[trial] = standing
        return sorted(standings, key=standings.__getitem__)

    def _order(self, field: list[Trial]) -> list[Case]:
        """New each round, or the first cases would favour the incumbent that they helped to pick."""
        outcomes, task = self._best.evaluation.outcomes, self._task
        order = stratified(task.train, lambda case: (task.labels[case.id], outcomes[case.id].score == 1), self._random)
        # A child earns nothing from its own examples, so the field starts on the cases that fewest of it hold.
        holders = Counter(case for trial in field for case in trial.example_ids)
        order.sort(key=lambda case: holders[case.id])
        # A repair of a rare violation can only show on the cases that have it.
        if self._ranking.excess_violations(self._best, outcomes):
            violators = [case.id for case in order if any(outcomes[case.id].vetoes.values())][: FIRST_RUNG // 4]
            order.sort(key=lambda case: case.id not in violators)
        # Neither side earns from the incumbent's examples, so they come last.
        return sorted(order, key=lambda case: case.id in self._best.example_ids)
