"""Compares the finalist with the baseline on held-out cases."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from promptvet.cases.fields import slice_value
from promptvet.evaluation.objectives import MacroF1, Objective
from promptvet.evaluation.records import Evaluation, Outcome, pair_up
from promptvet.results import Gain
from promptvet.stats import by_group, paired_gain, significant_losses
from promptvet.verdict.resampling import resample
from promptvet_metrics import Case

Pair = tuple[Outcome, Outcome]


@dataclass(frozen=True)
class Measurement:
    """`differences` has one for each independent observation."""

    gain: Gain
    differences: list[float]
    worse_slices: list[str]


@dataclass(frozen=True)
class HeldOutTest:
    """A slice is worse when it loses significantly more than `tolerated_loss`."""

    objective: Objective
    group_of: Callable[[Case], str]
    slices: Sequence[str]
    alpha: float
    tolerated_loss: float

    def measure(self, baseline: Evaluation, finalist: Evaluation) -> Measurement:
        pairs = [pair for pair in pair_up(baseline, finalist) if self.objective.counts(pair[0].case)]
        differences = self._differences(pairs)
        gain = paired_gain(differences, self.alpha)
        if isinstance(self.objective, MacroF1):
            low, high = resample(self.objective, self._groups(pairs), self.alpha)
            mean = self.objective.gain(pairs)
            # A bootstrap of a few ties has no width, and would prove any margin. The bound on accuracy always has.
            low = min(low, mean - (gain.mean - gain.low)) if self.tolerated_loss else low
            gain = gain.model_copy(update={"mean": mean, "low": low, "high": high})
        return Measurement(gain, differences, self._worse_slices(pairs))

    def _groups(self, pairs: Sequence[Pair]) -> list[list[Pair]]:
        groups = defaultdict(list)
        for pair in pairs:
            groups[self.group_of(pair[0].case)].append(pair)
        return list(groups.values())

    def _differences(self, pairs: Sequence[Pair]) -> list[float]:
        point = self.objective.point
        return by_group((self.group_of(old.case), point(new) - point(old)) for old, new in pairs)

    def _worse_slices(self, pairs: Sequence[Pair]) -> list[str]:
        members = defaultdict(list)
        for field in self.slices:
            for pair in pairs:
                members[f"{field} = {slice_value(pair[0].case, field)}"].append(pair)
        differences = {name: self._differences(each) for name, each in members.items()}
        worse = significant_losses(differences, self.alpha, self.tolerated_loss)
        return [f"{name} ({fmean(differences[name]):+.3f})" for name in worse]
