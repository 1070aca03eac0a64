"""A verdict with what it rests on, as the journal stores it."""

from pydantic import BaseModel

from promptvet.results import Verdict


class Breach(BaseModel, frozen=True):
    """A broken veto, on train or on the held-out cases."""

    veto: str
    held_out: bool
    violations: int
    baseline_violations: int
    description: str


class Decision(BaseModel, frozen=True):
    """`without_vetoes` is the verdict that the remaining rules give."""

    verdict: Verdict
    without_vetoes: Verdict
    breaches: list[Breach]
    reasons: list[str]
