"""The experiment's `gate`."""

from typing import Annotated

from pydantic import Field

from promptvet.experiment.fields import Section
from promptvet_metrics.metric import Share, or_else


class Gate(Section, frozen=True):
    min_pass_rate: Share | None = None
    min_score: Share | None = None
    min_objective: Share | None = None
    min_metrics: dict[str, Share] = Field(default_factory=dict)
    min_slices: dict[str, Annotated[Share | dict[str, Share], or_else("write a score, or one for each value")]] = Field(
        default_factory=dict
    )
    max_drop: Share | None = None
    no_new_failures: bool = False
    keep_fixed: bool = False

    @property
    def limits_any_drop(self) -> bool:
        """Whether it can fail against a baseline without proof."""
        return self.max_drop is not None or self.no_new_failures
