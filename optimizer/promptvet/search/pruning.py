"""The last pass: measures what each added rule and example is worth, and removes those that add nothing."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from promptvet.results import Worth
from promptvet.results.reasons import english
from promptvet.search.race import FIRST_RUNG, rungs
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example, Recipe
from promptvet.search.scorer import Scorer
from promptvet.search.trial import Proposal, Trial
from promptvet_metrics import Case
from promptvet_metrics.values import quote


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
            self._drop(trial, english("trial.why_worth", gain=gain, cases=cases))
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
                self._drop(trial, why or english("trial.why_behind", loss=loss[0], trial=self.best.number, cases=size))
                if len(pieces) == 1:
                    self.weighed[pieces[0]] = pieces[0].worth(*loss)
                else:
                    self._remove(pieces[: len(pieces) // 2])
                    self._remove(pieces[len(pieces) // 2 :])
                return
        self.scorer.settle(trial, "kept", english("trial.why_shorter", trial=self.best.number))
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
        change = english(f"trial.change_without_{what}", text=quote(pieces[0].text, 40), count=len(pieces))
        recipe = replace(self.best.recipe, parts=parts)
        return self.scorer.find(recipe) or self.scorer.admit("prune", Proposal(recipe, change), self.best)

    def _loss(self, trial: Trial, cases: Sequence[Case]) -> tuple[float, int, int]:
        """What the trial loses in the objective, the violations that it adds, and on how many cases."""
        ids = [case.id for case in cases if case.id not in self.best.example_ids]
        before, after = (sum(sum(t.evaluation.outcomes[i].vetoes.values()) for i in ids) for t in (self.best, trial))
        return 0 - self.ranking.lead(trial, self.best, ids).gain, after - before, len(ids)

    def _drop(self, trial: Trial, why: str) -> None:
        if trial.state != "kept":
            self.scorer.settle(trial, "dropped", why)
