"""Racing: trials are scored on growing sets of train cases, so that losers are dropped before they cost much.

A `Race` is successive halving of new trials (the field) against the best trial so far (the incumbent). Each step, or
rung, doubles the cases and halves the field. With 8 trials and 100 train cases, at most:

    cases scored so far    16   32   64   100
    trials still racing     8    4    2     1      race_cost(8, 100) == 292

The cases are those that the incumbent has been scored on. Its failures come first, and so do the blind cases in a race
of rewrites (see `sampling.py`). If it has few failures they are a rung of their own, since a rewrite that fixes none of
them cannot win.

One rung ends before the next is chosen, which can leave connections idle. Keeping them busy would mean paying for
trials that are about to be dropped.

The second half of the file is the `Ablation`, which races the winner against copies of itself that each lack one added
rule or example. The native strategy runs both.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from typing import Literal, NamedTuple

from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.results import Worth
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example, Proposal, Recipe, Trial
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.stats import stratified
from promptvet_metrics import Case
from promptvet_metrics.records import quote

# The number of cases in the first rung.
FIRST_RUNG = 16
# How many of the incumbent's failures are moved into the first rung.
FAILURES_FIRST = FIRST_RUNG // 2
# A lead of this many standard errors takes two fixed cases, if none is broken.
MIN_LEAD = 1.25


def rungs(cases: int) -> list[int]:
    """Returns the total number of cases scored by the end of each rung: `rungs(100) == [16, 32, 64, 100]`."""
    sizes = [min(FIRST_RUNG, cases)]
    while sizes[-1] < cases:
        sizes.append(min(2 * sizes[-1], cases))
    return sizes


def race_cost(field: int, cases: int) -> int:
    """Returns the maximum number of scorings (one trial on one case) in a race of `field` trials."""
    cost = 0
    for seen, size in pairwise([0, *rungs(cases)]):
        cost += field * (size - seen)
        field = math.ceil(field / 2)
    return cost


def must_fix_a_failure(task: Task, trial: Trial) -> bool:
    """Returns whether a trial can win a race only by doing better on a case that the incumbent fails.

    Rewrites and examples are made to fix failures, and seldom save cost. With `goal: cost`, any saving can win.
    """
    return task.settings.goal != "cost" and (bool(trial.insight) or trial.proposer == "examples")


def case_order(task: Task, incumbent: Trial, field: Sequence[Trial], ranking: Ranking, random: Random) -> list[Case]:
    """Returns the incumbent's cases in the order in which one race scores them.

    Each race gets a new shuffle. A fixed order would favour the incumbent, which was picked on the same first cases.
    """
    results = incumbent.evaluation.results
    cases = [case for case in task.train if case.id in results]
    order = stratified(cases, lambda case: (task.labels[case.id], results[case.id].score == 1), random)

    # A trial's scores on its own examples do not count, so cases that few trials show as examples come first.
    times_shown = Counter(case_id for trial in field for case_id in trial.example_ids)
    order.sort(key=lambda case: times_shown[case.id])

    # A fix for a rare failure or veto violation shows only on the affected cases, so some of those go first.
    deciding_ids = _deciding_ids(incumbent, field)
    failures = failures_of(incumbent.evaluation, task.objective)
    if ranking.excess_violations(incumbent, incumbent.scored_ids):
        curable_ids = {failure.case.id for failure in failures if any(failure.vetoes.values())} - incumbent.example_ids
    else:
        curable_ids = {failure.case.id for failure in failures} & deciding_ids
    first_ids = [case.id for case in order if case.id in curable_ids][:FAILURES_FIRST]

    # Scores on the incumbent's examples are ignored in every comparison, so those cases come last.
    return sorted(
        order,
        key=lambda case: (case.id in incumbent.example_ids, case.id not in first_ids, case.id not in deciding_ids),
    )


def _deciding_ids(incumbent: Trial, field: Sequence[Trial]) -> set[str]:
    """Returns the cases on which the field must gain: the blind ones for rewrites, and else all but the examples."""
    fair_ids = set(incumbent.scored_ids) - incumbent.example_ids
    return fair_ids.difference(*(trial.read_ids for trial in field if trial.insight)) or fair_ids


@dataclass(frozen=True)
class Race:
    """Successive halving against the `incumbent`, on its cases in this `order`.

    With `needs_clear_lead`, a trial wins only if it is ahead by `MIN_LEAD` standard errors.
    """

    task: Task
    scorer: Scorer
    ranking: Ranking
    incumbent: Trial
    order: Sequence[Case]
    needs_clear_lead: bool = False

    def run(self, field: list[Trial]) -> Trial | None:
        """Races the field, and marks each trial as kept, paused or dropped.

        Returns the winner, which has been scored on every case, or None if no trial beats the incumbent.
        """
        field = self._screened(field)
        cases = len(self.order)
        # Scores on the incumbent's examples do not count, so those cases are a last rung that few trials reach.
        fair_cases = sum(case.id not in self.incumbent.example_ids for case in self.order)
        sizes = sorted({*rungs(fair_cases), len(_deciding_ids(self.incumbent, field)), cases} - {0})
        for size, next_size in pairwise(sizes):
            survivors = self._run_rung(field, size)
            # Enough of the budget must be left to score one survivor on every case.
            affordable = (self.scorer.remaining() - (cases - next_size)) // (next_size - size)
            places = max(1, min(math.ceil(len(field) / 2), affordable))
            field = survivors[:places]
            for trial in survivors[places:]:
                self.scorer.settle(trial, "paused", Notice("trial.why_set_aside", trial=field[0].number, cases=size))

        finishers = self._run_rung(field, cases)
        if not finishers:
            return None
        winner, *others = finishers
        for trial in others:
            self.scorer.settle(trial, "dropped", Notice("trial.why_no_better", trial=winner.number))
        self.scorer.settle(winner, "kept", self.ranking.why_it_wins(winner, self.incumbent))
        return winner

    def _screened(self, field: list[Trial]) -> list[Trial]:
        """Returns the field without the trials that fix none of the incumbent's failures, if it has only a few."""
        incumbent = self.incumbent
        failed_ids = {failure.case.id for failure in failures_of(incumbent.evaluation, self.task.objective)}
        failed_ids &= _deciding_ids(incumbent, field)
        come_first = failed_ids == {case.id for case in self.order[: len(failed_ids)]}
        if not 0 < len(failed_ids) <= FAILURES_FIRST or not come_first:
            return field
        fixers = [trial for trial in field if must_fix_a_failure(self.task, trial)]
        cases = self.order[: len(failed_ids)]
        self.scorer.score(fixers, cases)
        ids = [case.id for case in cases]
        losers = [trial for trial in fixers if self.ranking.rejection(trial, incumbent, ids, must_gain=True)]
        for trial in losers:
            why = Notice("trial.why_fixes_nothing", trial=incumbent.number, cases=len(cases))
            self.scorer.settle(trial, "dropped", self.ranking.veto_rejection(trial, incumbent, failed_ids) or why)
        return [trial for trial in field if trial not in losers]

    def _run_rung(self, field: list[Trial], size: int) -> list[Trial]:
        """Scores the field on the first `size` cases and drops the clear losers. Returns the survivors, best first."""
        cases = self.order[:size]
        self.scorer.score(field, cases)
        ids = [case.id for case in cases]
        survivors = []
        for trial in field:
            why = self.ranking.rejection(trial, self.incumbent, ids, must_fix_a_failure(self.task, trial))
            if not why and self.needs_clear_lead and size == len(self.order):
                lead = self.ranking.lead(trial, self.incumbent, ids)
                if lead.gain < MIN_LEAD * lead.error_on_new_cases:
                    why = Notice("trial.why_not_clearly_ahead", trial=self.incumbent.number, cases=size)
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
        """Whether the piece is a rule or an example."""
        return "rule" if isinstance(self.item, str) else "example"

    @property
    def text(self) -> str:
        """The rule, or the example's input."""
        return self.item if isinstance(self.item, str) else self.item.case.text


class _Loss(NamedTuple):
    """The effect of removing pieces: the drop in `objective` and the added veto `violations`, over `cases` cases."""

    objective: float
    violations: int
    cases: int


class Ablation:
    """Measures each piece of the winning prompt by leaving it out, and removes the pieces that add nothing.

    If the budget runs out during `run`, `best` and `worths` still give the results so far.
    """

    def __init__(self, best: Trial, scorer: Scorer, ranking: Ranking, order: Sequence[Case]) -> None:
        self.best = best
        self._scorer = scorer
        self._ranking = ranking
        self._order = order
        self._losses: dict[Piece, _Loss] = {}

    def run(self) -> None:
        """Measures as many pieces as the budget allows, and makes the pruned prompt the `best` if it is no worse."""
        train = len(self._order)
        pieces = affordable_pieces(self.best.recipe, train, self._scorer.remaining())
        if not pieces:
            return
        # All pieces share about two passes over the train set, but each gets at least two rungs' worth of cases.
        wanted = max(2 * FIRST_RUNG, 2 * train // len(pieces))
        # Enough must be left to score one pruned prompt on every case.
        affordable = (self._scorer.remaining() - train) // len(pieces)
        cases = self._order[: min(wanted, affordable)]

        trials = {}
        for piece in pieces:
            if trial := self._trial_without([piece]):
                trials[piece] = trial
        self._scorer.score(list(trials.values()), cases)

        needless = []
        for piece, trial in trials.items():
            loss = self._loss(trial, cases)
            self._losses[piece] = loss
            self._drop(trial, Notice("trial.why_worth", gain=loss.objective, cases=loss.cases))
            if loss.objective <= 0 and loss.violations <= 0:
                needless.append(piece)
        self._prune(sorted(needless, key=lambda piece: self._losses[piece].objective))

    def worths(self) -> list[Worth]:
        """Returns the measured gain of each piece that is still in the prompt. It is None for an unmeasured piece."""
        worths = []
        for piece in _pieces_of(self.best.recipe):
            gain, violations, cases = self._losses.get(piece, (None, 0, 0))
            worths.append(
                Worth(part=piece.part, kind=piece.kind, text=piece.text, gain=gain, violations=violations, cases=cases)
            )
        return worths

    def _prune(self, pieces: list[Piece]) -> None:
        """Removes the pieces from the best prompt, unless that makes it worse. If it does, tries each half in turn.

        Removing all at once can fail where two pieces do the same job: either is needless, but one must stay.
        """
        if not pieces or self._scorer.remaining() < len(self._order):
            return
        trial = self._trial_without(pieces)
        if not trial:
            return
        loss = self._race_against_best(trial)
        if loss is None:
            self._scorer.settle(trial, "kept", Notice("trial.why_shorter", trial=self.best.number))
            self.best = trial
        elif len(pieces) == 1:
            self._losses[pieces[0]] = loss
        else:
            middle = len(pieces) // 2
            self._prune(pieces[:middle])
            self._prune(pieces[middle:])

    def _race_against_best(self, trial: Trial) -> _Loss | None:
        """Drops the trial at the first rung where it is worse, and returns its loss there. None if it never is."""
        for size in rungs(len(self._order)):
            cases = self._order[:size]
            self._scorer.score([trial], cases)
            loss = self._loss(trial, cases)
            why = self._ranking.rejection(trial, self.best, [case.id for case in cases])
            if not why and loss.objective > 0:
                why = Notice("trial.why_behind", loss=loss.objective, trial=self.best.number, cases=size)
            if why:
                self._drop(trial, why)
                return loss
        return None

    def _trial_without(self, pieces: list[Piece]) -> Trial | None:
        """Returns the trial of the best prompt without these pieces, or None if a guard refuses it."""
        recipe = self.best.recipe
        for name, part in self.best.recipe.parts.items():
            rules = tuple(rule for rule in part.rules if Piece(name, rule) not in pieces)
            examples = tuple(example for example in part.examples if Piece(name, example) not in pieces)
            recipe = recipe.with_part(name, replace(part, rules=rules, examples=examples))
        return self._scorer.find(recipe) or self._scorer.admit("prune", Proposal(recipe, _removal(pieces)), self.best)

    def _loss(self, trial: Trial, cases: Sequence[Case]) -> _Loss:
        """Returns how much worse the trial is than the best on these cases, ignoring the best's own examples."""
        ids = [case.id for case in cases if case.id not in self.best.example_ids]

        def violations(scored: Trial) -> int:
            return sum(sum(scored.evaluation.results[case_id].vetoes.values()) for case_id in ids)

        gain = self._ranking.lead(trial, self.best, ids).gain
        # Subtracted from 0, since negating a tie would show as "-0.000".
        return _Loss(0 - gain, violations(trial) - violations(self.best), len(ids))

    def _drop(self, trial: Trial, why: Notice) -> None:
        # The prompt without a piece may be an earlier incumbent, whose record stays as it is.
        if trial.state != "kept":
            self._scorer.settle(trial, "dropped", why)


def affordable_pieces(recipe: Recipe, train: int, scorings: int) -> list[Piece]:
    """Returns the pieces that a budget of `scorings` can measure on `train` cases: all, only the rules, or none."""
    every_piece = _pieces_of(recipe)
    rules = [piece for piece in every_piece if piece.kind == "rule"]
    for pieces in (every_piece, rules):
        # One rung without each piece, and then every case for one pruned prompt.
        if len(pieces) * min(FIRST_RUNG, train) + train <= scorings:
            return pieces
    return []


def _pieces_of(recipe: Recipe) -> list[Piece]:
    return [Piece(name, item) for name, part in recipe.parts.items() for item in part.rules + part.examples]


def _removal(pieces: Sequence[Piece]) -> Notice:
    """Returns the description of a trial that leaves out these pieces."""
    if len(pieces) > 1:
        return Notice("trial.change_without_pieces", count=len(pieces))
    (piece,) = pieces
    kind = "trial.change_without_rule" if piece.kind == "rule" else "trial.change_without_example"
    return Notice(kind, text=quote(piece.text, 40))
