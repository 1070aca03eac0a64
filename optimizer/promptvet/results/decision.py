"""A verdict with its grounds, as the journal stores it."""

from pydantic import BaseModel

from promptvet.results import Verdict
from promptvet.results.reasons import Reason, as_written


class Breach(BaseModel, frozen=True):
    """A broken veto, on train or on the held-out cases. `description` is `reason` in English."""

    veto: str
    held_out: bool
    violations: int
    baseline_violations: int
    description: str
    reason: Reason | None = None

    @property
    def is_acceptable(self) -> bool:
        """Whether the baseline is no better, so that an export may set the veto aside."""
        return self.violations <= self.baseline_violations

    @property
    def detail(self) -> Reason:
        return self.reason or as_written(self.description)


class Decision(BaseModel, frozen=True):
    """`without_vetoes` is the verdict that the remaining rules give. `reasons` are `grounds` in English."""

    verdict: Verdict
    without_vetoes: Verdict
    breaches: list[Breach]
    reasons: list[str] = []
    grounds: list[Reason] = []

    def because(self, *more: Reason) -> "Decision":
        """A copy with further reasons."""
        reasons = [*self.reasons, *(each.say() for each in more)]
        return self.model_copy(update={"reasons": reasons, "grounds": [*self.grounds, *more]})
