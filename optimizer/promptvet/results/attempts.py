"""A run's case results, by case."""

from collections import defaultdict
from collections.abc import Iterable

from promptvet.results import CaseResult
from promptvet_metrics.values import as_text


def attempts_by_id(cases: Iterable[CaseResult]) -> dict[str, list[CaseResult]]:
    attempts = defaultdict(list)
    for each in cases:
        attempts[each.id].append(each)
    return attempts


def worst_by_id(cases: Iterable[CaseResult]) -> dict[str, CaseResult]:
    """Each case's worst attempt: an error, or else a failure, or else the lowest score."""
    return {
        name: min(attempts, key=lambda each: (not each.error, bool(each.passed), each.score or 0))
        for name, attempts in attempts_by_id(cases).items()
    }


def story(case: CaseResult) -> str:
    expected = [] if case.expected is None else [f"Expected: {as_text(case.expected)}"]
    return "\n".join([f"Input: {as_text(case.input)}", *expected, f"Output: {case.output or ''}"])
