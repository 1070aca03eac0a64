"""The experiment's `run` and `budget`."""

import re
from typing import Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from promptvet.experiment.fields import Section, Text
from promptvet.files.limits import MOST_CONCURRENCY, MOST_REPEATS


class RunSettings(Section, frozen=True):
    repeat: PositiveInt = Field(default=1, le=MOST_REPEATS)
    concurrency: PositiveInt = Field(default=8, le=MOST_CONCURRENCY)
    timeout_s: float = Field(default=60, gt=0, le=1e6)
    executor: Literal["local", "ray"] = "local"
    address: Text | None = None

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.executor == "ray" and not re.fullmatch(r"[\w.-]+:[0-9]{1,5}", self.address or ""):
            raise ValueError("ray joins a running cluster. Give its head node in `address`, such as 10.0.0.5:6379")
        return self


class Budget(Section, frozen=True):
    calls: PositiveInt | None = None
    usd: PositiveFloat | None = None
    minutes: PositiveFloat | None = None
