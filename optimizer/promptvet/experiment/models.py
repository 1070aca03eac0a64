"""The experiment's `models`, and the parameters that they are sent."""

import re
import shlex
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from promptvet.experiment.fields import Command, KeyVariable, Section, Text, checked_url
from promptvet.files.yaml import as_json

RESERVED_PARAMS = ("model", "messages", "stream", "n", "api_key")
RESERVED_HEADERS = ("content-length", "transfer-encoding")


def free_params(params: dict[str, Any]) -> dict[str, Any]:
    if reserved := [name for name in RESERVED_PARAMS if name in params]:
        raise ValueError(f'"{reserved[0]}" is not a parameter that an experiment can set. Remove it')
    return params


def _checked_base_url(url: str) -> str:
    """Azure's `api-version` is the one query that is known to hold no secret."""
    checked_url(re.sub(r"\?api-version=[\w.-]+$", "", url))
    return url


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise ValueError(f'"{name}" is not a header\'s name. Use letters, digits and hyphens')
        if name.lower() in RESERVED_HEADERS:
            raise ValueError(f'"{name}" is a header that promptvet sets itself. Remove it')
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f'"{name}" must be one line of ASCII. Percent-encode its other characters')
    return headers


Params = Annotated[dict[str, Any], BeforeValidator(as_json), AfterValidator(free_params)]


class Price(Section, frozen=True):
    """USD per million tokens. Input that the provider caches costs as much as other input, unless it is given."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class Model(Section, frozen=True):
    """A `command` needs no `name`, and is then named by its words."""

    command: Command = Field(default_factory=list)
    name: Text = Field(default_factory=lambda keys: shlex.join(keys.get("command", [])))
    base_url: Annotated[Text, AfterValidator(_checked_base_url)] | None = None
    api_key_env: KeyVariable | None = None
    price: Price | None = None
    rpm: PositiveInt | None = None
    timeout_s: float | None = Field(default=None, gt=0, le=1e6)
    headers: Annotated[dict[str, Text], AfterValidator(_checked_headers)] = Field(default_factory=dict)
    params: Params = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if "command" in self.model_fields_set and not self.command:
            raise ValueError("`command` is empty. Write it as [my-llm-cli, --quiet]")
        if not self.name:
            raise ValueError("needs a `name`, such as openai/gpt-4o-mini, or a `command`. Add one")
        if self.command and (served := [key for key in ("base_url", "headers", "params") if getattr(self, key)]):
            raise ValueError(f"`{served[0]}` is for a served model, and a `command` takes only arguments. Remove it")
        return self
