"""Works out what would prove a gain: more cases, or more attempts at each. All advice takes its figures from here.

The difference between two versions varies from case to case for two reasons. The change helps some cases more than
others, which only more cases average out. And the agent and its judges answer differently each time. That is the noise,
which more attempts average out too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, pvariance, variance

from promptvet.evaluation.comparison import Paired
from promptvet.notices import Notice
from promptvet.records import CaseResult
from promptvet.stats import Draw, cases_needed

# Advice aims at the gain that was seen. If that is within MIN_HEADROOM of the bar, it aims at SMALL_GAIN above the bar.
MIN_HEADROOM = 0.01
SMALL_GAIN = 0.05
# Each look halves alpha, so the advice never suggests adding less than this share of the current cases.
MIN_GROWTH = 0.5
MAX_ADVISED_REPEAT = 10


@dataclass(frozen=True)
class Power:
    """What a look at `cases`, which are so many independent `observations`, needs to prove a `gain` above the `bar`.

    `draws` are the differences that were seen, each from `seen_repeat` attempts. The look is at `alpha`, and makes
    `repeat` attempts. `noise` is from `measured_noise`, and is None if it is unknown.
    """

    gain: float
    bar: float
    draws: Sequence[Draw]
    cases: int
    observations: int
    alpha: float
    repeat: int = 1
    seen_repeat: float = 1
    noise: float | None = None
    min_growth: float = 0

    @property
    def has_gain(self) -> bool:
        """Whether the gain that was seen is large enough to aim at."""
        return self.gain - self.bar > MIN_HEADROOM

    @property
    def sought(self) -> Notice:
        """The gain that the figures are for, in words."""
        return Notice("verdict.this_gain") if self.has_gain else Notice("verdict.small_gain", gain=SMALL_GAIN)

    @property
    def noise_share(self) -> float:
        """The share of the draws' variance that is noise."""
        total = pvariance([draw.difference for draw in self.draws])
        noise = (self.noise or 0) / self.seen_repeat * fmean(1 / draw.size for draw in self.draws)
        return min(1, noise / total) if total else 0

    @property
    def is_enough(self) -> bool:
        """Whether the look is likely to prove the gain as it is."""
        return self._observations_needed(self.repeat) <= self.observations

    @property
    def repeat_needed(self) -> int | None:
        """The fewest attempts at each case that would be likely to prove the gain, if a moderate number would."""
        repeats = range(self.repeat + 1, MAX_ADVISED_REPEAT + 1) if self.noise else []
        return next((repeat for repeat in repeats if self._observations_needed(repeat) <= self.observations), None)

    def fresh_cases(self) -> int:
        """Returns about how many more cases would prove the gain, to two significant digits."""
        fresh = max(self._observations_needed(self.repeat) - self.observations, self.min_growth * self.observations, 1)
        return round(float(f"{fresh * self.cases / self.observations:.2g}"))

    def _observations_needed(self, repeat: int) -> int:
        total = pvariance([draw.difference for draw in self.draws])
        left = 1 - self.noise_share + self.noise_share * self.seen_repeat / repeat
        headroom = self.gain - self.bar if self.has_gain else SMALL_GAIN
        return cases_needed(headroom, (total * left) ** 0.5, self.alpha, self.bar)


def measured_noise(paired: Paired) -> float | None:
    """Returns the variance that chance alone gives a case's difference, when each side makes one attempt.

    It is None unless some case has several attempts on both sides, and for pass^k, which is no mean over attempts.
    """

    def points(result: CaseResult) -> list[float]:
        answered = [attempt for attempt in result.attempts if not attempt.error]
        return [paired.objective.point(replace(result, attempts=(attempt,))) for attempt in answered]

    if paired.objective.attempts_needed > 1:
        return None
    pairs = [(points(before), points(after)) for before, after in paired.counted.pairs]
    variances = [variance(before) + variance(after) for before, after in pairs if min(len(before), len(after)) > 1]
    return fmean(variances) if variances else None
