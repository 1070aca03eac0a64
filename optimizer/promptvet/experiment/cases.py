"""The experiment's `cases`."""

from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)

from promptvet.experiment.fields import Section, Text, Texts
from promptvet.files.text import checked_encoding
from promptvet_metrics.metric import or_else


class Columns(Section, frozen=True):
    input: Text = "input"
    expected: Text = "expected"
    id: Text = "id"


class Cases(Section, frozen=True):
    path: Texts = Field(default_factory=list)
    train: Texts = Field(default_factory=list)
    holdout: Annotated[
        Annotated[float, Field(ge=0, lt=1)] | Texts | None, or_else("write a share such as 0.3, or a path")
    ] = Field(default=None, union_mode="left_to_right")
    columns: Columns = Columns()
    slices: Texts = Field(default_factory=list)
    group_by: Text | None = None
    sheet: Text | None = None
    encoding: Annotated[Text, AfterValidator(checked_encoding)] = "utf-8-sig"

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if bool(self.path) == bool(self.train) or bool(self.train) != isinstance(self.holdout, list):
            raise ValueError("give `path` (with `holdout` as a share below 1), or `train` and `holdout` as paths")
        return self
