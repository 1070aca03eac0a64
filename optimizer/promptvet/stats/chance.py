"""How likely a gain on train is to be confirmed, on held-out cases of which only the number is known."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from promptvet.stats.bounds import unseen_rate

LIKELY = 0.8


@dataclass(frozen=True)
class ComingLook:
    """It will have so many independent `cases`, and confirm a gain whose lower bound is above minus `margin`."""

    cases: int
    alpha: float
    margin: float

    def chance(self, gain: float, spread: float, seen: int) -> float:
        """For a mean `gain` on `seen` train cases, whose differences have the standard deviation `spread`."""
        if not self.cases or not seen:
            return 0
        normal, one_case = NormalDist(), 1 / self.cases
        # Close to Gaffke's bound, which adds one lost case, and is exact where all cases tie.
        noise = normal.inv_cdf(1 - self.alpha) * spread * math.sqrt(one_case)
        below_mean = one_case + math.hypot(noise, unseen_rate(self.cases, self.alpha) - one_case)
        # The train cases may have missed a difference too.
        error = math.sqrt((spread**2 + 1 / seen) * (1 / seen + one_case))
        return normal.cdf((gain + self.margin - below_mean) / error)


def doubt(chance: float) -> float:
    """0 for all that are likely to be confirmed, so that cost decides among those."""
    return max(0, LIKELY - chance)
