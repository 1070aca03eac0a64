"""Successive halving of new candidates against the best so far, and the last pass that prunes the winner."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from random import Random
from typing import Literal

from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.results import Worth
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example, Proposal, Recipe, Trial
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics import Case
from promptvet_metrics.values import quote

# Races new candidates (the field) against the best so far (the incumbent).
#
# Each step, or rung, doubles the cases and halves the field. A rung ends before the next is chosen, which can leave
# connections idle. Filling them would mean paying for candidates that are about to be dropped.

FIRST_RUNG = 16


def rungs(cases: int) -> list[int]:
    sizes = [min(FIRST_RUNG, cases)]
    while sizes[-1] < cases:
        sizes.append(min(2 * sizes[-1], cases))
    return sizes


def race_cost(field: int, cases: int) -> int:
    """The most cases that a race scores."""
    cost, seen = 0, 0
    for size in rungs(cases):
        cost += field * (size - seen)
        field, seen = math.ceil(field / 2), size
    return cost


def case_order(task: Task, best: Trial, field: Sequence[Trial], ranking: Ranking, random: Random) -> list[Case]:
    """Shuffled for each race, or the first cases would favour the incumbent, which they helped to pick."""
    outcomes = best.evaluation.results
    order = stratified(task.train, lambda case: (task.labels[case.id], outcomes[case.id].score == 1), random)
    # A trial's scores on its own examples do not count, so cases that few trials show as examples come first.
    times_shown = Counter(case for trial in field for case in trial.example_ids)
    order.sort(key=lambda case: times_shown[case.id])
    # A cure for a rare failure or violation can only show on the cases that have it.
    must_repair = ranking.excess_violations(best, outcomes)
    failed = {
        e.case.id for e in failures_of(best.evaluation, task.objective) if not must_repair or any(e.vetoes.values())
    }
    first = [case.id for case in order if case.id in failed and case.id not in best.example_ids][: FIRST_RUNG // 4]
    # Scores on the incumbent's examples count for neither side, so those cases come last.
    return sorted(order, key=lambda case: (case.id in best.example_ids, case.id not in first))


@dataclass(frozen=True)
class Race:
    """`objection` may say why a trial that has seen some cases is not worth so many more."""

    scorer: Scorer
    ranking: Ranking
    incumbent: Trial
    order: Sequence[Case]
    objection: Callable[[Trial, Trial, Collection[str], int], str | None] = lambda trial, incumbent, ids, more: None

    def run(self, field: list[Trial]) -> Trial | None:
        """The new incumbent, if there is one. Only a trial scored on every case can win."""
        # Scores on the incumbent's examples do not count, so those cases are a last rung that few trials reach.
        sizes = sorted({*rungs(len(self.order) - len(self.incumbent.example_ids)), len(self.order)})
        for size, following in pairwise(sizes):
            survivors = self._rung(field, size, following - size)
            # Enough of the budget must be left to score one survivor on every case.
            affordable = (self.scorer.remaining() - (len(self.order) - following)) // (following - size)
            room = max(1, min(math.ceil(len(field) / 2), affordable))
            field = survivors[:room]
            for trial in survivors[room:]:
                self.scorer.settle(trial, "paused", Notice("trial.why_set_aside", trial=field[0].number, cases=size))
        if not (finishers := self._rung(field, len(self.order), 0)):
            return None
        winner, *others = finishers
        for trial in others:
            self.scorer.settle(trial, "dropped", Notice("trial.why_no_better", trial=winner.number))
        self.scorer.settle(winner, "kept", self.ranking.why_it_wins(winner, self.incumbent))
        return winner

    def _rung(self, field: list[Trial], size: int, more: int) -> list[Trial]:
        """Scores the field on the first `size` cases. Returns those not rejected, best first."""
        cases = self.order[:size]
        self.scorer.score(field, cases)
        ids, survivors = [case.id for case in cases], []
        for trial in field:
            why = self.ranking.rejection(trial, self.incumbent, ids)
            if more and not why:
                why = self.objection(trial, self.incumbent, ids, more)
            if why:
                self.scorer.settle(trial, "dropped", why)
            else:
                survivors.append(trial)
        return sorted(survivors, key=lambda trial: self.ranking.rank(trial, self.incumbent, ids))


@dataclass(frozen=True)
class Piece:
    """A rule or an example that the search added to a prompt part."""

    part: str
    item: str | Example

    @property
    def kind(self) -> Literal["rule", "example"]:
        return "rule" if isinstance(self.item, str) else "example"

    @property
    def text(self) -> str:
        return self.item if isinstance(self.item, str) else self.item.case.text

    def worth(self, gain: float | None, violations: int, cases: int) -> Worth:
        return Worth(part=self.part, kind=self.kind, text=self.text, gain=gain, violations=violations, cases=cases)


def pieces_of(recipe: Recipe) -> list[Piece]:
    return [Piece(name, item) for name, part in recipe.parts.items() for item in part.rules + part.examples]


def affordable_pieces(recipe: Recipe, train: int, scorings: int) -> list[Piece]:
    """The pieces that this many scorings can measure: all of them, or else only the rules, or else none."""
    everything = pieces_of(recipe)
    choices = everything, [each for each in everything if each.kind == "rule"]
    return next((each for each in choices if least_cost(each, train) <= scorings), [])


def least_cost(pieces: Collection[Piece], train: int) -> int:
    """A few cases without each piece, and then every case for one shorter prompt."""
    return len(pieces) * min(FIRST_RUNG, train) + train if pieces else 0


@dataclass
class LastPass:
    """If the budget runs out during `run`, `best` and `worths` still give what was found until then."""

    best: Trial
    scorer: Scorer
    ranking: Ranking
    order: Sequence[Case]
    weighed: dict[Piece, Worth] = field(default_factory=dict)

    def run(self) -> None:
        train = len(self.order)
        if not (pieces := affordable_pieces(self.best.recipe, train, self.scorer.remaining())):
            return
        size = min(max(2 * FIRST_RUNG, 2 * train // len(pieces)), (self.scorer.remaining() - train) // len(pieces))
        trials, needless = {piece: trial for piece in pieces if (trial := self._without([piece]))}, {}
        self.scorer.score(list(trials.values()), self.order[:size])
        for piece, trial in trials.items():
            gain, violations, cases = self._loss(trial, self.order[:size])
            self.weighed[piece] = piece.worth(gain, violations, cases)
            self._drop(trial, Notice("trial.why_worth", gain=gain, cases=cases))
            if gain <= 0 and violations <= 0:
                needless[piece] = gain
        self._remove(sorted(needless, key=needless.__getitem__))

    def worths(self) -> list[Worth]:
        return [self.weighed.get(each) or each.worth(None, 0, 0) for each in pieces_of(self.best.recipe)]

    def _remove(self, pieces: list[Piece]) -> None:
        """Removes them all, or failing that each half in turn: two pieces may each be needless, but not both."""
        if not pieces or self.scorer.remaining() < len(self.order) or not (trial := self._without(pieces)):
            return
        for size in rungs(len(self.order)):
            self.scorer.score([trial], cases := self.order[:size])
            loss = self._loss(trial, cases)
            why = self.ranking.rejection(trial, self.best, [case.id for case in cases])
            if why or loss[0] > 0:
                self._drop(trial, why or Notice("trial.why_behind", loss=loss[0], trial=self.best.number, cases=size))
                if len(pieces) == 1:
                    self.weighed[pieces[0]] = pieces[0].worth(*loss)
                else:
                    self._remove(pieces[: len(pieces) // 2])
                    self._remove(pieces[len(pieces) // 2 :])
                return
        self.scorer.settle(trial, "kept", Notice("trial.why_shorter", trial=self.best.number))
        self.best = trial

    def _without(self, pieces: list[Piece]) -> Trial | None:
        parts = {
            name: replace(
                part,
                rules=tuple(each for each in part.rules if Piece(name, each) not in pieces),
                examples=tuple(each for each in part.examples if Piece(name, each) not in pieces),
            )
            for name, part in self.best.recipe.parts.items()
        }
        what = pieces[0].kind if len(pieces) == 1 else "pieces"
        change = Notice(f"trial.change_without_{what}", text=quote(pieces[0].text, 40), count=len(pieces))
        recipe = replace(self.best.recipe, parts=parts)
        return self.scorer.find(recipe) or self.scorer.admit("prune", Proposal(recipe, change), self.best)

    def _loss(self, trial: Trial, cases: Sequence[Case]) -> tuple[float, int, int]:
        """What the trial loses in the objective, the violations that it adds, and on how many cases."""
        ids = [case.id for case in cases if case.id not in self.best.example_ids]
        before, after = (sum(sum(t.evaluation.results[i].vetoes.values()) for i in ids) for t in (self.best, trial))
        return 0 - self.ranking.lead(trial, self.best, ids).gain, after - before, len(ids)

    def _drop(self, trial: Trial, why: str) -> None:
        if trial.state != "kept":
            self.scorer.settle(trial, "dropped", why)
