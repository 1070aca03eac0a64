"""The gate: the checks that make `eval` fail in CI. `commands/eval.py` runs them, and each yields its failures.

    gate:
      min_pass_rate: 0.9       # below_minimums
      max_drop: 0.02           # over_max_drop
      no_new_failures: true    # new_failures

The other checks need no setting: errors, broken vetoes (metrics that act as hard rules), and statistically significant
drops from a baseline file, which holds an earlier run's scores. `RegressionTest` finds those drops, in the objective
(the figure being optimised), the score, each metric, and each slice (the cases that share a value of a field).

A gate that could not fail tests nothing. `can_fail` finds that out, by applying the checks to `worst_run`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

from promptvet.cases.fields import steps_of
from promptvet.cases.identity import CaseIdentity, expectation_hash
from promptvet.config.settings import Gate
from promptvet.errors import some
from promptvet.evaluation.comparison import Measure, Paired, allowed_violations, bounded_mean, compare, count_vetoes
from promptvet.evaluation.objectives import BY_SCORE, MacroF1, Objective
from promptvet.evaluation.scoring import Scoring
from promptvet.evaluation.summary import summarize
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import Gain, Summary
from promptvet.stats import Draw, cases_to_show_a_loss, significant_losses
from promptvet.verdict.baseline_file import DIGITS, BaselineFile, SavedCase, read_results, saved_lines
from promptvet_metrics import Case
from promptvet_metrics.metric import ROUNDING, Veto

SCORE = "score"
OBJECTIVE = "objective"
# A baseline file rounds its figures, and that must not read as a change. So differences are rounded further.
DIFFERENCE_DIGITS = 4
# How many attempts a case from `cases add` must fail before it counts as no longer fixed.
FAILURES_TO_UNFIX = 3


@dataclass(frozen=True)
class Change:
    """A figure before and after. `differences` has the mean change in each group of related cases."""

    before: float
    after: float
    draws: list[Draw]


@dataclass(frozen=True)
class RegressionTest:
    """Tests each figure of two runs for a statistically significant drop, on the cases that both runs scored.

    `is_estimate` says that both runs' objectives were estimated from which cases passed, as an old baseline file needs.
    """

    paired: Paired
    is_estimate: bool = False

    @classmethod
    def between(cls, before: Evaluation, after: Evaluation, objective: Objective) -> Self:
        """Compares two evaluations, without the cases that have an error in `after` or that were edited.

        A case with an error in `before` is a tie.
        """
        paired = compare(before, after, objective)
        return cls(
            paired.where(lambda pair: not pair.after.error and pair.before.content == pair.after.content),
        )

    @classmethod
    def against_file(cls, file: BaselineFile, evaluation: Evaluation, scoring: Scoring, identity: CaseIdentity) -> Self:
        """Compares an evaluation with saved scores."""
        objective = scoring.objective
        answered = evaluation.sorted().answered
        lines = file.lines_for(result.case for result in answered)
        cases = [result.case for result in answered if result.case.id in lines]
        after = evaluation.on(lines)
        is_estimate = any(lines[case.id].lacks_share(case, objective) for case in cases)
        if is_estimate:
            # A file of format 1 lacks per-case objective values. To be fair, both runs are estimated in the same way.
            current_lines = saved_lines(after, objective)
            current_lines = {case.id: current_lines[case.id].estimated(case, objective) for case in cases}
            after = read_results(current_lines, cases, scoring, identity)
            lines = {case.id: lines[case.id].estimated(case, objective) for case in cases}
        return cls(compare(read_results(lines, cases, scoring, identity), after, objective), is_estimate)

    @property
    def groups(self) -> int:
        """How many independent cases the objective is tested on."""
        return len({pair.after.group for pair in self._counted.pairs or self.paired.pairs})

    @cached_property
    def changes(self) -> dict[str, Change]:
        """The change in each figure, under keys such as "score", "metric tone" and "channel = email".

        There is an "objective" key only if the objective's change differs from the score's.
        """
        if not self.paired.pairs:
            return {}
        by_metric, by_slice = defaultdict(list), defaultdict(list)
        for pair in self.paired.pairs:
            for name in pair.after.metrics:
                if name in pair.before.metrics:
                    by_metric[name].append(pair)
            for field, value in pair.after.attempts[-1].slices.items():
                by_slice[f"{field} = {value}"].append(pair)

        score = _change(self.paired, BY_SCORE.point)
        objective = self._objective_change() if self._counted.pairs else score
        changes = {SCORE: score} if objective == score else {OBJECTIVE: objective, SCORE: score}
        for name, pairs in by_metric.items():
            changes[f"metric {name}"] = _change(replace(self.paired, pairs=pairs), _score_of_metric(name))
        for name, pairs in by_slice.items():
            changes[name] = _change(replace(self.paired, pairs=pairs), BY_SCORE.point)
        return changes

    def gain(self, alpha: float) -> Gain | None:
        """Returns the gain in score, or None if the runs share no case."""
        return bounded_mean(self.changes[SCORE].draws, alpha) if self.changes else None

    def drops(self, alpha: float) -> dict[str, Change]:
        """Returns the figures that fell significantly.

        For two equally good prompts, the chance of any false alarm is at most `alpha`. Half of that goes to the
        objective, and the other figures share the rest.
        """
        if not self.changes:
            return {}
        main = self._main
        others = {name: change.draws for name, change in self.changes.items() if name != main}
        fallen = significant_losses(others, alpha / 2)
        if self._has_fallen(main, alpha / 2):
            fallen.insert(0, main)
        return {name: self.changes[name] for name in fallen}

    def has_drop(self, alpha: float) -> bool:
        """Returns whether `drops` finds any. It is quicker where the objective fell, since that is tested first."""
        return bool(self.changes and (self._has_fallen(self._main, alpha / 2) or self.drops(alpha)))

    @property
    def _main(self) -> str:
        return OBJECTIVE if OBJECTIVE in self.changes else SCORE

    @property
    def _counted(self) -> Paired:
        """The pairs that count towards the objective. Empty if the objective is simply the score."""
        return replace(self.paired, pairs=[]) if self.paired.objective == BY_SCORE else self.paired.counted

    def _objective_change(self) -> Change:
        change = _change(self._counted, self.paired.objective.point)
        if isinstance(self.paired.objective, MacroF1):
            before, after = self._counted.values
            return replace(change, before=before, after=after)
        return change

    def _has_fallen(self, name: str, alpha: float) -> bool:
        """Returns whether one figure fell significantly. Macro-F1 is not a per-case mean, so it is bootstrapped."""
        change = self.changes[name]
        if name == OBJECTIVE and isinstance(self.paired.objective, MacroF1):
            # The drop is significant if even the upper bound on the gain is negative.
            return change.after < change.before and self.paired.bootstrap_f1(_group_of, alpha)[1] < 0
        return bool(significant_losses({name: change.draws}, alpha))


def _group_of(result: CaseResult) -> str:
    return result.attempts[-1].group


def _score_of_metric(name: str) -> Measure:
    return lambda result: result.metrics[name]


def _change(paired: Paired, measure: Measure) -> Change:
    """Returns the change in a measure, with both runs' values rounded as a baseline file rounds them."""

    def as_saved(result: CaseResult) -> float:
        return round(measure(result), DIGITS)

    return Change(
        before=fmean(as_saved(pair.before) for pair in paired.pairs),
        after=fmean(as_saved(pair.after) for pair in paired.pairs),
        draws=paired.draws(_group_of, as_saved, DIFFERENCE_DIGITS),
    )


def errors(attempts: Sequence[Attempt], cases: int) -> Iterator[Notice]:
    """Yields how many of the `cases` have an error, with the first error among these attempts."""
    if failed := [attempt for attempt in attempts if attempt.error]:
        count = len({attempt.id for attempt in failed})
        yield Notice("gate.errors", errors=count, cases=cases, case=failed[0].id, error=str(failed[0].error))


def broken_vetoes(evaluation: Evaluation, vetoes: Mapping[str, Veto]) -> Iterator[Notice]:
    """Yields each veto that has more violations than it allows."""
    for count in count_vetoes(vetoes, evaluation, baseline=evaluation):
        if count.broken:
            yield Notice("gate.veto", breach=count.describe("cases"))


def below_minimums(gate: Gate, summary: Summary, private_slices: Collection[str] = ()) -> Iterator[Notice]:
    """Yields each figure that is below its minimum in the experiment's `gate`, without naming the `private_slices`."""
    checks = [
        (Notice("gate.pass_rate"), summary.pass_rate, "min_pass_rate", gate.min_pass_rate),
        (Notice("gate.score"), summary.score, "min_score", gate.min_score),
        (Notice("gate.objective"), summary.objective, "min_objective", gate.min_objective),
    ]
    for name, least in gate.min_metrics.items():
        checks.append((Notice("gate.metric", name=name), summary.metrics.get(name), f"min_metrics.{name}", least))
    for field, wanted in gate.min_slices.items():
        for value, of_slice in summary.slices[field].items():
            name = f"{field} = {value}"
            what = Notice("gate.slice_score", slice=f"{field} = …" if name in private_slices else name)
            minimum = wanted.get(value) if isinstance(wanted, dict) else wanted
            checks.append((what, of_slice.score, f"min_slices.{field}", minimum))
    for what, figure, key, minimum in checks:
        if minimum is not None and figure is not None and figure < minimum - ROUNDING:
            yield Notice("gate.below_minimum", what=what, figure=figure, key=key, least=minimum)


def unscored_limits(gate: Gate, summary: Summary) -> Iterator[tuple[str, ...]]:
    """Yields the key of each minimum whose figure the run does not have, such as ("min_metrics", "tone")."""
    if gate.min_objective is not None and summary.objective is None:
        yield ("min_objective",)
    for name in gate.min_metrics:
        if summary.metrics.get(name) is None:
            yield "min_metrics", name
    for field, wanted in gate.min_slices.items():
        for value in wanted if isinstance(wanted, dict) else ():
            if value not in summary.slices[field]:
                yield "min_slices", field, value


def proven_drops(test: RegressionTest, alpha: float) -> Iterator[Notice]:
    """Yields each figure that fell significantly."""
    for name, change in test.drops(alpha).items():
        what = _subject(name, test.is_estimate)
        yield Notice("gate.more_than_noise", what=what, before=change.before, after=change.after)


def over_max_drop(gate: Gate, file: BaselineFile, test: RegressionTest, summary: Summary) -> Iterator[Notice]:
    """Yields the objective or the score if it fell by more than `gate.max_drop`, whether significantly or not."""
    if gate.max_drop is None:
        return
    drops = {name: change.before - change.after for name, change in test.changes.items() if name in (OBJECTIVE, SCORE)}
    is_estimate = test.is_estimate
    # A file of format 1 has only the whole set's objective, which is exact while no case has changed.
    is_same_set = len(file.cases) == len(test.paired.pairs) == summary.cases
    if is_estimate and is_same_set and file.objective is not None:
        drops[OBJECTIVE] = file.objective - (summary.objective or 0)
        is_estimate = False
    for name, drop in drops.items():
        if drop > gate.max_drop + ROUNDING:
            yield Notice("gate.over_max_drop", what=_subject(name, is_estimate), drop=drop, most=gate.max_drop)


def worse_vetoes(test: RegressionTest, vetoes: Mapping[str, Veto]) -> Iterator[Notice]:
    """Yields each `no-worse` veto that has more violations than in the baseline. The other kinds need no baseline."""
    pairs = test.paired.pairs
    for name, rule in vetoes.items():
        if rule != "no-worse":
            continue
        before = sum(name in pair.before.violations for pair in pairs)
        after = sum(name in pair.after.violations for pair in pairs)
        if after > allowed_violations(rule, len(pairs), before):
            yield Notice("gate.veto_worse", veto=name, after=after, before=before)


def new_failures(
    gate: Gate,
    file: BaselineFile,
    test: RegressionTest,
    added: Collection[str],
    keeps_failing: Callable[[str], bool] = lambda _: True,
) -> Iterator[Notice]:
    """Yields the cases that no longer pass, if `gate.no_new_failures` or `gate.keep_fixed` forbids that.

    `added` are the ids of the cases from `cases add`, according to the experiment's lock file. The baseline file marks
    those cases too, in case the lock file is lost. `keeps_failing` rules out that such a case was merely unlucky.
    """
    failing = test.paired.newly_failing
    if gate.no_new_failures and failing:
        yield Notice("gate.new_failures", cases=len(failing))
    were_fixed = [case_id for case_id in failing if case_id in added or file.cases[case_id].added]
    if gate.keep_fixed and (unfixed := list(filter(keeps_failing, were_fixed))):
        yield Notice("gate.no_longer_fixed", cases=some(unfixed))


def worst_run(
    cases: Sequence[Case], scoring: Scoring, identity: CaseIdentity, unscored: Collection[str] = ()
) -> Evaluation:
    """Returns a made-up run in which every case scores 0 on every metric that applies to it, but for the `unscored`."""
    lines = {}
    for case in cases:
        metrics = {
            name: metric
            for step in steps_of(case)
            for name, metric in scoring.metrics_for(step).items()
            if name not in unscored and metric.applies(step)
        }
        vetoes = [name for name, metric in metrics.items() if metric.veto]
        zeros = dict.fromkeys(metrics, 0.0)
        content = expectation_hash(case)
        lines[case.id] = SavedCase(
            content=content, score=0, passed=False, metrics=zeros, vetoes=vetoes, point=0, given=[""]
        )
    return read_results(lines, cases, scoring, identity)


def can_fail(
    worst: Evaluation, scoring: Scoring, identity: CaseIdentity, file: BaselineFile | None, added: Collection[str]
) -> bool:
    """Returns whether the gate would fail the `worst_run`.

    A baseline file is there to catch a drop in the scores. So with one, vetoes count only if they are the whole score.
    """
    settings = identity.settings
    summary = summarize(worst, scoring, settings.cases.slices)
    vetoes_count = not file or all(metric.veto for _, metric in scoring.all_metrics() if metric.weight)
    vetoes = scoring.vetoes if vetoes_count else {}
    if any(below_minimums(settings.gate, summary)) or any(broken_vetoes(worst, vetoes)):
        return True
    if not file:
        return False
    test = RegressionTest.against_file(file, worst, scoring, identity)
    # Where many cases are in too few groups to show a drop, a few cases from `cases add` cannot stand in for them.
    is_grouped_away = test.groups < cases_to_show_a_loss(settings.confirm.alpha / 2) <= len(test.paired.pairs)
    limits = settings.gate.model_copy(update={"keep_fixed": False}) if is_grouped_away else settings.gate
    return (
        any(over_max_drop(settings.gate, file, test, summary))
        or any(worse_vetoes(test, vetoes))
        or any(new_failures(limits, file, test, added))
        or test.has_drop(settings.confirm.alpha)
    )


def known_failures(file: BaselineFile, results: Collection[CaseResult]) -> set[str]:
    """Returns the ids of the cases that fail in the baseline file too, and break no further veto."""
    known = set()
    for result in results:
        line = file.cases.get(result.case.id)
        if not line or line.content != result.content or result.error:
            continue
        if not line.passed and not result.passed and set(result.violations) <= set(line.vetoes):
            known.add(result.case.id)
    return known


def _subject(name: str, is_estimate: bool) -> Notice:
    """Returns the translatable wording for a key of `RegressionTest.changes`."""
    if name == OBJECTIVE:
        return Notice("gate.estimated_objective" if is_estimate else "gate.objective")
    if name.startswith("metric "):
        return Notice("gate.metric_score", name=name.removeprefix("metric "))
    return Notice("gate.score") if name == SCORE else Notice("gate.slice_score", slice=name)
