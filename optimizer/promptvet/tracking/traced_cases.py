"""Which attempts become traces, and in what order a person should meet them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from promptvet.journal.records import Run
from promptvet.results import CaseResult, EvalResult
from promptvet.results.attempts import attempts_by_id
from promptvet.tracking.standings import Standing

MOST_PER_SIDE = 200
OUTCOMES = ("vetoed", "broken", "error", "failed", "failed a metric", "passed")
"""Worst first. A `broken` case is one that the baseline passed. One that `failed a metric` still passed as a whole."""


@dataclass(frozen=True)
class Traced:
    side: str
    split: str
    case: CaseResult
    baseline_passed: bool = False

    @property
    def outcome(self) -> str:
        case = self.case
        if case.vetoes:
            return "vetoed"
        if case.error:
            return "error"
        if not case.passed:
            return "broken" if self.baseline_passed else "failed"
        return "passed" if all(mark.passed for mark in case.metrics.values()) else "failed a metric"

    @property
    def key(self) -> tuple[str, str, str]:
        return self.side, self.case.id, str(self.case.attempt)


def to_trace(run: Run, standings: Sequence[Standing], later_failures: Sequence[CaseResult] = ()) -> list[Traced]:
    """Failures first, and the winner's before the baseline's. `later_failures` lie beyond the run's cases."""
    if isinstance(run.result, EvalResult):
        return _worst_first("baseline", {run.result.split: [*run.result.cases, *later_failures]}, {})
    assert run.findings
    splits = {"holdout": run.findings.holdout, "train": run.findings.train}
    before, after = ({name: each.get(side, []) for name, each in splits.items()} for side in ("baseline", "winner"))
    chosen = _worst_first("winner", after, before)
    for best in [each.trial for each in standings if each.role == "best"]:
        chosen += _worst_first("best", {"train": best.cases}, before)
    chosen += _worst_first("baseline", before, {})
    return sorted(chosen, key=lambda each: each.outcome == "passed")


def _worst_first(
    side: str, splits: Mapping[str, Sequence[CaseResult]], baseline: Mapping[str, Sequence[CaseResult]]
) -> list[Traced]:
    """Each case's worst attempt, and its other attempts that failed. Those give way to another case's failure."""
    found: list[tuple[bool, Traced]] = []
    for split, cases in splits.items():
        before = attempts_by_id(baseline.get(split, []))
        for name, attempts in attempts_by_id(cases).items():
            passed = name in before and all(each.passed for each in before[name])
            worst, *others = sorted((Traced(side, split, each, passed) for each in attempts), key=_severity)
            found += [(False, worst), *((True, each) for each in others if not each.case.passed)]
    found.sort(key=lambda each: (bool(each[1].case.passed), each[0], OUTCOMES.index(each[1].outcome)))
    return [each for _, each in found[:MOST_PER_SIDE]]


def _severity(traced: Traced) -> tuple[int, float]:
    return OUTCOMES.index(traced.outcome), traced.case.score or 0
