"""Compares two evaluations case by case: their scores with `compare`, and their vetoes with `count_vetoes`.

The search, the verdict, the CI gate and the report all compare here, so they agree on what a change did:

    paired = compare(baseline, challenger, objective)
    paired.gain           # 0.25
    paired.fixed          # ["case-3", "case-7"]
    paired.differences()  # [0.0, 0.0, 1.0, ...]
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from promptvet.evaluation.objectives import MacroF1, Objective, pass_at_k
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.results import Gain
from promptvet.stats import SEED, Draw, by_group, gaffke, mean_over_cases
from promptvet_metrics.metric import ROUNDING, MaxRate, Veto

BOOTSTRAP_DRAWS = 20_000
DRAWS_PER_BATCH = 500
# How many violating cases a veto's description names.
VIOLATORS_NAMED = 3

Measure = Callable[[CaseResult], float]
"""A figure of one case, such as its score."""
GroupOf = Callable[[CaseResult], str]
"""Returns the key of a case's group. Related cases share a group, which counts as one independent observation."""


class Pair(NamedTuple):
    """One case's results before and after a change."""

    before: CaseResult
    after: CaseResult

    @property
    def id(self) -> str:
        return self.after.case.id


@dataclass(frozen=True)
class Paired:
    """Two candidates' results on the cases that both have seen, as `compare` pairs them."""

    pairs: Sequence[Pair]
    objective: Objective

    def where(self, condition: Callable[[Pair], bool]) -> "Paired":
        """Returns the comparison restricted to the pairs that meet a condition."""
        return replace(self, pairs=[pair for pair in self.pairs if condition(pair)])

    @cached_property
    def counted(self) -> "Paired":
        """The comparison restricted to the cases that count towards the objective, such as recall's positive cases."""
        return self.where(lambda pair: self.objective.counts(pair.before.case))

    @cached_property
    def values(self) -> tuple[float, float]:
        """The objective before and after. Each is 0 if no case counts."""
        before = self.objective.value([pair.before for pair in self.pairs])
        after = self.objective.value([pair.after for pair in self.pairs])
        return before or 0, after or 0

    @property
    def gain(self) -> float:
        """How much the objective rose."""
        before, after = self.values
        # Rounding keeps floating-point noise from looking like a gain.
        return round(after - before, 12)

    def differences(self, measure: Measure | None = None) -> list[float]:
        """Returns `measure(after) - measure(before)` for each case.

        The default measure is the case's contribution to the objective, and skips the cases that do not count.
        """
        if not measure:
            return self.counted.differences(self.objective.point)
        return [measure(pair.after) - measure(pair.before) for pair in self.pairs]

    def draws(self, group_of: GroupOf, measure: Measure | None = None, digits: int = 12) -> list[Draw]:
        """Returns the mean difference and the size of each group, since the cases of a group are not independent."""
        pairs = self.pairs if measure else self.counted.pairs
        groups = [group_of(pair.after) for pair in pairs]
        return by_group(zip(groups, self.differences(measure), strict=True), digits)

    def bounded_gain(self, group_of: GroupOf, alpha: float) -> Gain:
        """Returns the gain in the objective with its confidence bounds. At least one case must count."""
        mean_gain = bounded_mean(self.draws(group_of), alpha)
        if not isinstance(self.objective, MacroF1):
            return mean_gain
        # A bootstrap knows only the cases that it has, so on a few ties it gives [0, 0]. Each bound is therefore at
        # least as far from the gain as it is for the mean gain, which here is the gain in accuracy. But a bound that
        # excludes 0 has passed a permutation test, and is not moved across it.
        low, high = self.bootstrap_f1(group_of, alpha)
        wide_low = max(-1, min(low, self.gain - (mean_gain.mean - mean_gain.low)))
        wide_high = min(1, max(high, self.gain + (mean_gain.high - mean_gain.mean)))
        low = low if low > 0 >= wide_low else wide_low
        high = high if high < 0 <= wide_high else wide_high
        return mean_gain.model_copy(update={"mean": self.gain, "low": low, "high": high})

    def bootstrap_f1(self, group_of: GroupOf, alpha: float) -> tuple[float, float]:
        """Returns bounds on the gain in macro-F1, by a paired bootstrap of groups. Macro-F1 is not a per-case mean."""
        objective = self.objective
        assert isinstance(objective, MacroF1)
        groups = defaultdict(list)
        for pair in self.counted.pairs:
            groups[group_of(pair.after)].append(pair)
        labels = objective.labels([pair.before for pair in self.counted.pairs])
        before = np.array([objective.tally([pair.before for pair in group], labels) for group in groups.values()])
        after = np.array([objective.tally([pair.after for pair in group], labels) for group in groups.values()])
        return _f1_bounds(before, after, alpha)

    @property
    def fixed(self) -> list[str]:
        """The ids of the cases that got better, in order. Vetoes count first, then the objective, then the score."""
        return sorted(pair.id for pair in self.pairs if self._merit(pair.after) > self._merit(pair.before))

    @property
    def broken(self) -> list[str]:
        """The ids of the cases that got worse, in order."""
        return sorted(pair.id for pair in self.pairs if self._merit(pair.after) < self._merit(pair.before))

    @property
    def newly_passing(self) -> list[str]:
        """The ids of the cases that pass every attempt now, and did not before."""
        return [pair.id for pair in self.pairs if pair.after.passed and not pair.before.passed]

    @property
    def newly_failing(self) -> list[str]:
        """The ids of the cases that passed every attempt before, and do not now."""
        return [pair.id for pair in self.pairs if pair.before.passed and not pair.after.passed]

    def _merit(self, result: CaseResult) -> tuple[float, ...]:
        """Returns a sort key that is higher for a better result: fewer violations, then objective, then score."""
        point = self.objective.point(result) if self.objective.counts(result.case) else 0
        return -sum(result.vetoes.values()), point, result.score


def compare(before: Evaluation, after: Evaluation, objective: Objective, *, errors_tie: bool = True) -> Paired:
    """Pairs two evaluations on the cases that both have seen.

    An error must never help `after`. `CaseResult.score` counts an error as 0, so an error in `before` would be a free
    gain. Such an attempt is therefore made a tie. `errors_tie=False` keeps the 0, and must not be used for a verdict.
    """
    pairs = []
    for case_id, new in after.results.items():
        if old := before.results.get(case_id):
            pairs.append(Pair(old, _tied_on_errors(old, new) if old.error and errors_tie else new))
    return Paired(pairs, objective)


def _tied_on_errors(old: CaseResult, new: CaseResult) -> CaseResult:
    """Returns `new` with a tie in place of each attempt at which `old` has an error. Its other attempts still count."""
    if old.error_rate == 1 or len(old.attempts) != len(new.attempts):
        return old
    attempts = zip(old.attempts, new.attempts, strict=True)
    return replace(new, attempts=tuple(before if before.error else after for before, after in attempts))


def bounded_mean(draws: Sequence[Draw], alpha: float) -> Gain:
    """Returns the mean difference over the cases of some independent draws, with its confidence bounds."""
    low, high = gaffke(draws, alpha)
    better = sum(draw.difference > 0 for draw in draws)
    worse = sum(draw.difference < 0 for draw in draws)
    return Gain(mean=mean_over_cases(draws), low=low, high=high, better=better, worse=worse, alpha=alpha)


def _f1_bounds(before: NDArray[np.float64], after: NDArray[np.float64], alpha: float) -> tuple[float, float]:
    """Returns bootstrap bounds on the gain in macro-F1. The interval excludes 0 only if a permutation test agrees.

    `before` and `after` have one `MacroF1.tally` for each group, so their shape is (groups, 3, labels).
    """
    f1 = MacroF1.of_tallies
    groups = len(before)
    random = np.random.default_rng(SEED)
    # SciPy's `permutation_test` takes four to seven times as long as this. Its `bootstrap` is quicker, but up
    # to 1,000 groups saves no more than its import takes, and its other draws would move the bounds of a rerun.
    resampled, permuted = [], []
    for _ in range(BOOTSTRAP_DRAWS // DRAWS_PER_BATCH):
        # Bootstrap: each draw takes each group some number of times.
        weights = random.multinomial(groups, np.full(groups, 1 / groups), DRAWS_PER_BATCH)
        resampled.append(f1(np.tensordot(weights, after, 1)) - f1(np.tensordot(weights, before, 1)))
        # Permutation: each draw swaps the two sides of about half the groups.
        swapped = np.tensordot(random.integers(0, 2, (DRAWS_PER_BATCH, groups)), after - before, 1)
        permuted.append(f1(after.sum(0) - swapped) - f1(before.sum(0) + swapped))
    low, high = map(float, np.quantile(np.concatenate(resampled), [alpha, 1 - alpha]))

    observed = f1(after.sum(0)) - f1(before.sum(0))
    by_chance = np.concatenate([*permuted, [observed]])
    if np.mean(by_chance >= observed - ROUNDING) > alpha:
        low = min(low, 0)
    if np.mean(by_chance <= observed + ROUNDING) > alpha:
        high = max(high, 0)
    return low, high


@dataclass(frozen=True)
class VetoCount:
    """How a candidate did on one veto.

    `cases` is the number of cases that the veto applies to. Among them, `violators` are the ids of the cases that
    violate the veto, and `answered` are the ids of the cases that had no error. `expected` is from `in_attempts`.
    """

    name: str
    rule: Veto
    cases: int
    violators: tuple[str, ...]
    baseline_violations: int
    answered: tuple[str, ...]
    expected: tuple[float, float] | None = None

    @property
    def violations(self) -> float:
        """How many cases count as violations."""
        return self.expected[1] if self.expected else len(self.violators)

    @property
    def whole_baseline_violations(self) -> int:
        """The baseline's violations, rounded to stay on the same side of the candidate's, which are rounded up."""
        if not self.expected:
            return self.baseline_violations
        before, after = self.expected
        return math.ceil(before) if after <= before else math.floor(before)

    @property
    def allowed(self) -> int:
        """How many violations the rule tolerates on these cases."""
        return allowed_violations(self.rule, self.cases, self.whole_baseline_violations)

    @property
    def broken(self) -> bool:
        """Whether there are more violations than are allowed."""
        if self.expected and isinstance(self.rule, MaxRate):
            return self.violations > self.rule.max_rate * self.cases + ROUNDING
        return self.violations > self.allowed

    def describe(self, where: Literal["cases", "train", "holdout"]) -> Notice:
        """Returns a notice of the violations, which says `where` they were seen."""
        examples = ", ".join(self.violators[:VIOLATORS_NAMED])
        if len(self.violators) > VIOLATORS_NAMED:
            examples += ", …"
        return Notice(
            "veto.over_baseline" if self.rule == "no-worse" else "veto.over_limit",
            veto=self.name,
            violations=math.ceil(self.violations),
            cases=self.cases,
            where=Notice(f"veto.{where}"),
            examples=examples,
            allowed=self.allowed,
        )


def allowed_violations(rule: Veto, cases: int, baseline_violations: int) -> int:
    """Returns how many violations a veto tolerates: none, a share of the cases, or as many as the baseline has.

    >>> allowed_violations(MaxRate(max_rate=0.05), cases=50, baseline_violations=7)
    2
    >>> allowed_violations("no-worse", cases=50, baseline_violations=7)
    7
    """
    if isinstance(rule, MaxRate):
        return math.floor(rule.max_rate * cases + ROUNDING)
    return baseline_violations if rule == "no-worse" else 0


def count_vetoes(rules: Mapping[str, Veto], evaluation: Evaluation, baseline: Evaluation) -> list[VetoCount]:
    """Counts the violations of each veto that applies to any of the evaluation's cases.

    An error on a case that the baseline answered counts as a violation. Otherwise a crash could hide a violation.
    """
    counts = []
    for name, rule in rules.items():
        pairs = [
            Pair(baseline.results[case_id], result)
            for case_id, result in evaluation.results.items()
            if name in result.vetoes
        ]
        if not pairs:
            continue
        violators = tuple(
            new.case.id for old, new in pairs if new.vetoes[name] or (new.error and new.error_rate > old.error_rate)
        )
        baseline_violations = sum(pair.before.vetoes.get(name, False) for pair in pairs)
        answered = tuple(pair.id for pair in pairs if not pair.after.error)
        counts.append(VetoCount(name, rule, len(pairs), violators, baseline_violations, answered))
    return counts


def in_attempts(
    count: VetoCount, baseline: Evaluation, evaluation: Evaluation, objective: Objective, attempts: int
) -> VetoCount:
    """Adds how many cases the baseline and the candidate are expected to violate in only so many `attempts` at each.

    One attempt is enough to violate a case, so with more of them the same agent would use up more of its allowance.
    """

    def chance(result: CaseResult, error_rate: float = 0) -> float:
        made = len(result.attempts)
        violating = sum(
            count.name in attempt.vetoes or objective.vetoes(result.case, [attempt]).get(count.name, False)
            for attempt in result.attempts
        )
        violating = max(violating, result.vetoes.get(count.name, False)) + max(0, round(error_rate * made))
        return pass_at_k(min(violating, made), made, min(attempts, made))

    before = after = 0.0
    for case_id, new in evaluation.results.items():
        if count.name in new.vetoes:
            old = baseline.results[case_id]
            before += chance(old)
            after += chance(new, new.error_rate - old.error_rate)
    return replace(count, expected=(round(before, 9), round(after, 9)))
