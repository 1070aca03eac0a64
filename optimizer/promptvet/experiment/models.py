"""The experiment's `models`, and the parameters that they are sent."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
)

from promptvet.experiment.fields import KeyVariable, Section, Text, Url
from promptvet.files.yaml import as_json

RESERVED_PARAMS = ("model", "messages", "stream", "n", "api_key")


def free_params(params: dict[str, Any]) -> dict[str, Any]:
    if reserved := [name for name in RESERVED_PARAMS if name in params]:
        raise ValueError(f'"{reserved[0]}" is not a parameter that an experiment can set. Remove it')
    return params


Params = Annotated[dict[str, Any], BeforeValidator(as_json), AfterValidator(free_params)]


class Price(Section, frozen=True):
    """USD per million tokens."""

    input: NonNegativeFloat
    output: NonNegativeFloat

    def of(self, input_tokens: int, output_tokens: int) -> float:
        return (input_tokens * self.input + output_tokens * self.output) / 1e6


class Model(Section, frozen=True):
    name: Text
    base_url: Url | None = None
    api_key_env: KeyVariable | None = None
    price: Price | None = None
    rpm: PositiveInt | None = None
    params: Params = Field(default_factory=dict)
