"""What a verdict can claim, and the figures that go with a claim."""

from typing import Literal

from pydantic import BaseModel

Claim = Literal["better", "no_worse", "cheaper"]


class Saving(BaseModel, frozen=True, defer_build=True):
    """How much less the winner cost on the held-out cases. In USD if every reply has a price, and else in tokens."""

    percent: float
    usd_per_1000: float | None = None
    tokens_per_1000: float | None = None


class SavedScores(BaseModel, frozen=True, defer_build=True):
    """The `--baseline` file that stood in for the baseline. `model` is None if the file does not name it."""

    file: str
    model: str | None
    saved_on: str
    days_old: int
