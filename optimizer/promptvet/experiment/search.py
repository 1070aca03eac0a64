"""The experiment's `search`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from promptvet.experiment.fields import Section, Text, Texts, as_listed
from promptvet.experiment.models import free_params
from promptvet.files.yaml import as_json
from promptvet_metrics.metric import or_else


def _named_parts(value: Any) -> Any:
    return value if isinstance(value, dict) else {"main": value}


Parts = Annotated[
    dict[str, Text], Field(min_length=1), BeforeValidator(_named_parts, json_schema_input_type=dict[str, str] | str)
]


class Range(Section, frozen=True):
    """Of whole numbers if both ends are whole and `high` is above 2: `max_tokens`, not `temperature`."""

    low: int | float
    high: int | float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be below high")
        return self


Choices = Annotated[
    Annotated[list[Any], Field(min_length=1)] | Range,
    BeforeValidator(as_json),
    or_else("write a list of choices, or a range such as {low: 0, high: 1}"),
]


class SearchSettings(Section, frozen=True):
    strategy: Literal["native", "gepa", "miprov2", "random-examples"] = "native"
    seed: int = 0
    models: Texts = Field(default_factory=list)
    params: Annotated[dict[str, Choices], AfterValidator(free_params)] = Field(default_factory=dict)
    prompts: Annotated[list[Parts], BeforeValidator(as_listed, json_schema_input_type=list[Parts] | Parts)] = Field(
        default_factory=list
    )
    examples: NonNegativeInt = 16
    keep: Texts = Field(default_factory=list)
    frozen: Texts = Field(default_factory=list)
    max_prompt_chars: PositiveInt | None = None
    guidance: Text | None = None
    proposer_tokens: Annotated[int, Field(ge=1500)] | None = None
    goal: Literal["quality", "cost"] = "quality"
