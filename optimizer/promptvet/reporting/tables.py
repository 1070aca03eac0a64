"""The report's figures, with a column for each version on each split."""

from collections.abc import Iterator
from dataclasses import dataclass

from promptvet.reporting.compared import Compared, Scored
from promptvet.reporting.filters import slice_name


@dataclass(frozen=True)
class Column:
    """`when` is "before" or "after", or None if there is only one version."""

    split: str
    when: str | None
    scored: Scored


@dataclass(frozen=True)
class Line:
    """A name that `is_word` is the report's own, and is translated. `facet` filters the cases by this name."""

    name: str
    values: list[float | None]
    form: str = ".3f"
    is_word: bool = False
    lower_is_better: bool = False
    facet: str | None = None


class Tables:
    def __init__(self, compared: Compared, objective: str) -> None:
        self.columns = [
            Column(split.name, when if split.before else None, scored)
            for split in compared.splits
            for when, scored in (("before", split.before), ("after", split.after))
            if scored
        ]
        self._summaries = [each.scored.summary for each in self.columns]
        self.cost = self._cost()
        self.metrics = list(self._metrics(objective))
        self.vetoes = [
            Line(name, [each.vetoes.get(name) for each in self._summaries], ",", lower_is_better=True, facet="veto")
            for name in self._summaries[-1].vetoes
        ]
        self.slices = list(self._slices())

    def _metrics(self, objective: str) -> Iterator[Line]:
        summaries = self._summaries
        if objective not in ("score", "pass_rate"):
            yield Line(objective, [each.objective for each in summaries])
        for name in ("score", "pass_rate"):
            yield Line(name, [getattr(each, name) for each in summaries], is_word=True)
        for name in {name: None for each in summaries for name in each.metrics}:
            yield Line(name, [each.metrics.get(name) for each in summaries], facet="fails")
        if self.cost:
            yield self.cost
        yield Line("cases", [each.cases for each in summaries], ",", is_word=True)
        if any(each.errors for each in summaries):
            yield Line("errors", [each.errors for each in summaries], ",", is_word=True, lower_is_better=True)

    def _cost(self) -> Line | None:
        """For 1,000 replies on train, if that is known of both versions."""
        trials = [each.scored.trial for each in self.columns]
        known = [each for each in trials if each and each.tokens]
        if len(known) < 2:
            return None
        priced = all(each.usd for each in known)
        values = [1000 * ((t.usd or 0) if priced else t.tokens) / len(t.cases) if t else None for t in trials]
        name, form = ("usd_per_1000", ",.4g") if priced else ("tokens_per_1000", ",.0f")
        return Line(name, values, form, is_word=True, lower_is_better=True)

    def _slices(self) -> Iterator[Line]:
        found = [{(f, v): one for f in each.slices for v, one in each.slices[f].items()} for each in self._summaries]
        for key in sorted({key for each in found for key in each}):
            yield Line(slice_name(*key), [each[key].score if key in each else None for each in found], facet="slice")
