"""Two runs' results on the cases that they share: what flipped, and which drops are more than noise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from pydantic import BaseModel

from promptvet.results import CaseResult, Gain
from promptvet.results.attempts import attempts_by_id
from promptvet.stats.paired import by_group, paired_gain, significant_losses

SCORE = "score"


class Standing(BaseModel, frozen=True, extra="forbid"):
    """One case over its attempts. Baseline files hold these."""

    content: str
    score: float
    passed: bool
    metrics: dict[str, float]
    vetoes: list[str] = []


def standings(cases: Iterable[CaseResult]) -> dict[str, Standing]:
    """Of the cases with no error."""
    return {
        name: Standing(
            content=attempts[0].content,
            score=round(fmean(each.score or 0 for each in attempts), 6),
            passed=all(each.passed for each in attempts),
            metrics={
                metric: round(fmean(each.metrics[metric].score for each in attempts if metric in each.metrics), 6)
                for metric in {metric: None for each in attempts for metric in each.metrics}
            },
            vetoes=sorted({veto for each in attempts for veto in each.vetoes}),
        )
        for name, attempts in attempts_by_id(cases).items()
        if not any(each.error for each in attempts)
    }


@dataclass(frozen=True)
class Change:
    """A mean before and after. `differences` has one for each group of cases."""

    before: float
    after: float
    differences: list[float]


class Pairing:
    def __init__(self, before: Mapping[str, Standing], cases: Sequence[CaseResult]) -> None:
        """A case whose input or expectation has changed is not shared."""
        self._cases = {each.id: each for each in cases}
        self.pairs = {
            name: (before[name], now)
            for name, now in standings(cases).items()
            if name in before and before[name].content == now.content
        }

    @property
    def fixed(self) -> list[str]:
        return [name for name, (old, new) in self.pairs.items() if new.passed and not old.passed]

    @property
    def broken(self) -> list[str]:
        return [name for name, (old, new) in self.pairs.items() if old.passed and not new.passed]

    @property
    def groups(self) -> int:
        return len({self._cases[name].group for name in self.pairs})

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Of the score, then of "metric NAME" and of "FIELD = VALUE"."""
        members, metrics = defaultdict(list), defaultdict(list)
        for name, (old, new) in self.pairs.items():
            for label in (SCORE, *(f"{field} = {value}" for field, value in self._cases[name].slices.items())):
                members[label].append(name)
            for metric in [each for each in new.metrics if each in old.metrics]:
                metrics[metric].append(name)
        scores = {label: self._change(names, lambda each: each.score) for label, names in members.items()}
        own = {f"metric {m}": self._change(names, lambda each, m=m: each.metrics[m]) for m, names in metrics.items()}  # type: ignore[misc]
        return {label: scores[label] for label in scores if label == SCORE} | own | scores

    def gain(self, alpha: float) -> Gain | None:
        return paired_gain(self.changes[SCORE].differences, alpha) if self.pairs else None

    def drops(self, alpha: float) -> dict[str, Change]:
        """Between equal prompts there is one at most `alpha` of the time: half for the score, half for the rest."""
        others = {label: each.differences for label, each in self.changes.items()}
        overall = {SCORE: others.pop(SCORE)} if others else {}
        return {
            label: self.changes[label] for each in (overall, others) for label in significant_losses(each, alpha / 2)
        }

    def _change(self, names: Sequence[str], value: Callable[[Standing], float]) -> Change:
        before, after = ([value(self.pairs[name][side]) for name in names] for side in (0, 1))
        differences = [
            (self._cases[name].group, new - old) for name, old, new in zip(names, before, after, strict=True)
        ]
        # Baseline files round their scores, and that must not read as a change.
        return Change(fmean(before), fmean(after), by_group(differences, digits=4))
