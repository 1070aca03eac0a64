"""What fails `eval` in CI: the experiment's minimums, and drops from a baseline file."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from promptvet.config.settings import Gate
from promptvet.errors import some
from promptvet.evaluation.comparison import allowed_violations
from promptvet.evaluation.objectives import MacroF1, Objective
from promptvet.evaluation.records import Outcome
from promptvet.notices import Notice
from promptvet.results import CaseResult, Gain, Summary
from promptvet.stats import by_group, paired_gain, significant_losses
from promptvet.verdict.baseline_file import BY_SCORE, Baseline, Standing, standings
from promptvet.verdict.resampling import resample
from promptvet_metrics.grading import ROUNDING
from promptvet_metrics.metric import Veto

SCORE = "score"
OBJECTIVE = "objective"
F1_OF_STANDINGS = MacroF1("macro-F1", of="output", ignore_case=False)


@dataclass(frozen=True)
class Change:
    """A figure before and after. `differences` has one for each group of cases."""

    before: float
    after: float
    differences: list[float]


class Pairing:
    def __init__(
        self, before: Mapping[str, Standing], cases: Sequence[CaseResult], objective: Objective = BY_SCORE
    ) -> None:
        """A case whose input or expectation has changed is not shared."""
        self._cases = {each.id: each for each in cases}
        self._is_f1 = isinstance(objective, MacroF1)
        self.pairs = {
            name: (before[name], now)
            for name, now in standings(cases, objective).items()
            if name in before and before[name].content == now.content
        }
        self._counted = [name for name, (_, new) in self.pairs.items() if new.point is not None]
        # A baseline file of format 1 has no case's share in the objective. Both sides are then estimated alike.
        saved = [self.pairs[name][0] for name in self._counted]
        self.is_estimate = any(each.point is None or (self._is_f1 and not each.given) for each in saved)
        for name in self._counted if self.is_estimate else ():
            old, new = self.pairs[name]
            self.pairs[name] = old.by_passing(new.expected), new.by_passing(new.expected)

    @property
    def fixed(self) -> list[str]:
        return [name for name, (old, new) in self.pairs.items() if new.passed and not old.passed]

    @property
    def broken(self) -> list[str]:
        return [name for name, (old, new) in self.pairs.items() if old.passed and not new.passed]

    @property
    def known_failures(self) -> list[str]:
        """Those that failed before too, and break no further veto."""
        both = [(name, old, new) for name, (old, new) in self.pairs.items() if not old.passed and not new.passed]
        return [name for name, old, new in both if set(new.vetoes) <= set(old.vetoes)]

    @property
    def groups(self) -> int:
        """The independent cases that the objective is tested on."""
        return len({self._cases[name].group for name in self._counted or self.pairs})

    @cached_property
    def changes(self) -> dict[str, Change]:
        """Of the objective where it differs from the score, the score, "metric NAME" and "FIELD = VALUE"."""
        members, metrics = defaultdict(list), defaultdict(list)
        for name, (old, new) in self.pairs.items():
            for label in (SCORE, *(f"{field} = {value}" for field, value in self._cases[name].slices.items())):
                members[label].append(name)
            for metric in [each for each in new.metrics if each in old.metrics]:
                metrics[metric].append(name)
        scores = {label: self._change(names, lambda each: each.score) for label, names in members.items()}
        own = {f"metric {m}": self._change(names, lambda each, m=m: each.metrics[m]) for m, names in metrics.items()}  # type: ignore[misc]
        overall = {SCORE: scores[SCORE]} if scores else {}
        if self._counted and (objective := self._objective_change()) != scores[SCORE]:
            overall = {OBJECTIVE: objective} | overall
        return overall | own | scores

    def gain(self, alpha: float) -> Gain | None:
        return paired_gain(self.changes[SCORE].differences, alpha) if self.pairs else None

    def drops(self, alpha: float) -> dict[str, Change]:
        """Between equal prompts there is one at most `alpha` of the time: half for the objective, half for the rest."""
        if not self.pairs:
            return {}
        others = {label: each.differences for label, each in self.changes.items()}
        main = OBJECTIVE if OBJECTIVE in others else SCORE
        differences = others.pop(main)
        if self._is_f1 and main == OBJECTIVE:
            fell = self._f1_fell(alpha / 2)
        else:
            fell = bool(significant_losses({main: differences}, alpha / 2))
        return {label: self.changes[label] for label in [main] * fell + significant_losses(others, alpha / 2)}

    def _change(self, names: Sequence[str], value: Callable[[Standing], float]) -> Change:
        before, after = ([value(self.pairs[name][side]) for name in names] for side in (0, 1))
        differences = [
            (self._cases[name].group, new - old) for name, old, new in zip(names, before, after, strict=True)
        ]
        # Baseline files round their scores, and that must not read as a change.
        return Change(fmean(before), fmean(after), by_group(differences, digits=4))

    def _objective_change(self) -> Change:
        change = self._change(self._counted, lambda each: each.point or 0)
        if not self._is_f1:
            return change
        pairs = [pair for group in self._labelled_groups for pair in group]
        before, after = (F1_OF_STANDINGS.value([pair[side] for pair in pairs]) or 0 for side in (0, 1))
        return replace(change, before=before, after=after)

    def _f1_fell(self, alpha: float) -> bool:
        change = self.changes[OBJECTIVE]
        return change.after < change.before and resample(F1_OF_STANDINGS, self._labelled_groups, alpha)[1] < 0

    @cached_property
    def _labelled_groups(self) -> list[list[tuple[Outcome, Outcome]]]:
        groups = defaultdict(list)
        for name in self._counted:
            old, new = self.pairs[name]
            groups[self._cases[name].group].append((old.as_labelled(), new.as_labelled()))
        return list(groups.values())


def below_minimums(gate: Gate, summary: Summary) -> Iterator[Notice]:
    found = [
        (Notice("gate.pass_rate"), summary.pass_rate, "min_pass_rate", gate.min_pass_rate),
        (Notice("gate.score"), summary.score, "min_score", gate.min_score),
        (Notice("gate.objective"), summary.objective, "min_objective", gate.min_objective),
    ]
    for name, minimum in gate.min_metrics.items():
        found.append((Notice("gate.metric", name=name), summary.metrics.get(name), f"min_metrics.{name}", minimum))
    for field, wanted in gate.min_slices.items():
        for value, each in summary.slices[field].items():
            least = wanted.get(value) if isinstance(wanted, dict) else wanted
            found.append(
                (Notice("gate.slice_score", slice=f"{field} = {value}"), each.score, f"min_slices.{field}", least)
            )
    for what, figure, key, least in found:
        if least is not None and figure is not None and figure < least - ROUNDING:
            yield Notice("gate.below_minimum", what=what, figure=figure, key=key, least=least)


def proven_drops(pairing: Pairing, alpha: float) -> Iterator[Notice]:
    for label, change in pairing.drops(alpha).items():
        what = _subject(label, pairing.is_estimate)
        yield Notice("gate.more_than_noise", what=what, before=change.before, after=change.after)


def over_max_drop(gate: Gate, baseline: Baseline, pairing: Pairing, summary: Summary) -> Iterator[Notice]:
    drops = {label: each.before - each.after for label, each in pairing.changes.items() if label in (OBJECTIVE, SCORE)}
    # A file of format 1 has only the whole set's objective, which is exact while no case has changed.
    unchanged = len(baseline.cases) == len(pairing.pairs) == summary.cases
    if is_whole := pairing.is_estimate and unchanged and baseline.objective is not None:
        drops[OBJECTIVE] = (baseline.objective or 0) - (summary.objective or 0)
    for label, drop in drops.items():
        if gate.max_drop is not None and drop > gate.max_drop + ROUNDING:
            what = _subject(label, pairing.is_estimate and not is_whole)
            yield Notice("gate.over_max_drop", what=what, drop=drop, most=gate.max_drop)


def worse_vetoes(pairing: Pairing, vetoes: Mapping[str, Veto]) -> Iterator[Notice]:
    """The other kinds of veto need no baseline, and are applied to every `eval`."""
    for name in [name for name, rule in vetoes.items() if rule == "no-worse"]:
        before, after = (sum(name in pair[side].vetoes for pair in pairing.pairs.values()) for side in (0, 1))
        if after > allowed_violations(vetoes[name], len(pairing.pairs), before):
            yield Notice("gate.veto_worse", veto=name, after=after, before=before)


def new_failures(gate: Gate, pairing: Pairing, added: Collection[str]) -> Iterator[Notice]:
    """`added` are the lock's cases from `cases add`. The baseline file marks them too, in case the lock is lost."""
    if gate.no_new_failures and pairing.broken:
        yield Notice("gate.new_failures", cases=len(pairing.broken))
    unfixed = [name for name in pairing.broken if name in added or pairing.pairs[name][0].added]
    if gate.keep_fixed and unfixed:
        yield Notice("gate.no_longer_fixed", cases=some(unfixed))


def _subject(label: str, is_estimate: bool) -> Notice:
    if label == OBJECTIVE:
        return Notice("gate.estimated_objective") if is_estimate else Notice("gate.objective")
    if label.startswith("metric "):
        return Notice("gate.metric_score", name=label.removeprefix("metric "))
    return Notice("gate.score") if label == SCORE else Notice("gate.slice_score", slice=label)
