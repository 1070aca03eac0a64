"""A verdict with its grounds, as the journal stores it."""

from pydantic import BaseModel

from promptvet.notices import Notice, Text
from promptvet.results import Verdict


class Breach(BaseModel, frozen=True):
    """A broken veto, on train or on the held-out cases. `description` is `reason` in English."""

    veto: str
    held_out: bool
    violations: int
    baseline_violations: int
    description: Text

    @property
    def is_acceptable(self) -> bool:
        """Whether the baseline is no better, so that an export may set the veto aside."""
        return self.violations <= self.baseline_violations

    @property
    def detail(self) -> str:
        return self.description


class Decision(BaseModel, frozen=True):
    """`without_vetoes` is the verdict that the remaining rules give. `reasons` are `grounds` in English."""

    verdict: Verdict
    without_vetoes: Verdict
    breaches: list[Breach]
    reasons: list[Text] = []

    def because(self, *more: Notice) -> "Decision":
        """A copy with further reasons."""
        reasons = [*self.reasons, *(each for each in more)]
        return self.model_copy(update={"reasons": reasons})
