"""What is kept of one case's results, so that another run can be compared with it."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from promptvet.evaluation.objectives import MacroF1, Objective
from promptvet.evaluation.outcome import Attempt, Outcome
from promptvet.hashing import digest
from promptvet.results import CaseResult
from promptvet.results.attempts import attempts_by_id
from promptvet_metrics import Case, Grade, Transcript
from promptvet_metrics.metric import Share

BY_SCORE = Objective("score")
DIGITS = 6


class Standing(BaseModel, frozen=True, extra="forbid"):
    """One case over its attempts. Baseline files hold these, so labels are hashed: those files quote no case.

    `point` is its share in an objective other than the score. Macro-F1 also needs the `expected` label, and the one
    `given` in each attempt. `added` marks a case from `cases add`.
    """

    content: str
    score: Share
    passed: bool
    metrics: dict[str, Share]
    vetoes: list[str] = []
    point: Share | None = None
    expected: str | None = None
    given: list[str] = []
    added: bool = False

    def by_passing(self, expected: str | None) -> "Standing":
        """With an estimate of its share in the objective: a case that passed gave the right label."""
        given = [expected if self.passed and expected else ""]
        return self.model_copy(update={"point": float(self.passed), "expected": expected, "given": given})

    def as_labelled(self) -> Outcome:
        """With only the labels, for macro-F1."""
        grade = Grade(self.score, self.passed, {}, ())
        return Outcome(Case("", "", self.expected), tuple(Attempt(Transcript(each), grade) for each in self.given), {})


def standings(
    cases: Iterable[CaseResult], objective: Objective = BY_SCORE, added: Collection[str] = ()
) -> dict[str, Standing]:
    """Of the cases with no error."""
    return {
        name: Standing(
            content=attempts[0].content,
            score=round(fmean(each.score or 0 for each in attempts), DIGITS),
            passed=all(each.passed for each in attempts),
            metrics={
                metric: round(fmean(each.metrics[metric].score for each in attempts if metric in each.metrics), DIGITS)
                for metric in {metric: None for each in attempts for metric in each.metrics}
            },
            vetoes=sorted({veto for each in attempts for veto in each.vetoes}),
            added=name in added,
            **_share_in(objective, attempts),
        )
        for name, attempts in attempts_by_id(cases).items()
        if not any(each.error for each in attempts)
    }


def _share_in(objective: Objective, results: Sequence[CaseResult]) -> dict[str, Any]:
    if objective == BY_SCORE or not objective.counts(case := Case("", "", results[0].expected)):
        return {}
    attempts = tuple(
        Attempt(Transcript(each.output or "", each.messages, each.data), Grade(0, bool(each.passed), {}, ()))
        for each in results
    )
    point = round(objective.point(Outcome(case, attempts, {})), DIGITS)
    if not isinstance(objective, MacroF1):
        return {"point": point}
    expected, *given = (digest(each, 8) for each in (objective.label_text(case.expected), *objective.given(attempts)))
    return {"point": point, "expected": expected, "given": given}
