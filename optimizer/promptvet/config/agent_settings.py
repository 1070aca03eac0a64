"""The experiment's `models` and `agent`."""

import re
import shlex
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from promptvet.config.files import as_json
from promptvet.config.validation import Command, KeyVariable, Section, Text, Url, checked_url
from promptvet_metrics.structure import schema_validator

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


KINDS = ("python", "command", "url", "recorded", "judge")

Json = Annotated[Any, BeforeValidator(as_json)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(as_json)]


class Canned(Section, frozen=True):
    """The result of a call that has these arguments, among others."""

    args: JsonObject = Field(default_factory=dict)
    result: Json = ""


class Tool(Section, frozen=True):
    name: Text
    description: str = ""
    parameters: JsonObject = Field(default_factory=lambda: {"type": "object", "properties": {}})
    python: Text | None = None
    results: list[Canned] = Field(default_factory=list)
    result: Json = ""

    @field_validator("parameters")
    @classmethod
    def _check_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        schema_validator(schema)
        return schema

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.python and self.model_fields_set & {"result", "results"}:
            raise ValueError("has both a function and canned results. Keep one")
        return self

    def declared(self, description: str | None = None) -> dict[str, Any]:
        """In OpenAI's format."""
        function = {"name": self.name, "description": description or self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class AgentSettings(Section, frozen=True):
    """Beside another kind, `tools` only declares them, for `tool-schema`."""

    python: Text | None = None
    command: Command = Field(default_factory=list)
    url: Url | None = None
    recorded: Text | None = None
    judge: Text | None = None
    tools: list[Tool] = Field(default_factory=list)
    state: Text | None = None
    max_steps: PositiveInt = 8
    api_key_env: KeyVariable | None = None
    version: Text | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if len(given := [kind for kind in KINDS if kind in self.model_fields_set]) > 1:
            raise ValueError(f"is both `{given[0]}` and `{given[1]}`. Keep one")
        if "command" in given and not self.command:
            raise ValueError("`command` is empty. Write it as [node, agent.js]")
        if self.api_key_env and not self.url:
            raise ValueError("`api_key_env` goes with `url`. Remove it")
        if self.state and (self.recorded or self.judge):
            raise ValueError(f"a `{self.kind}` agent runs no tools, so it has no `state`. Remove it")
        if self.state and self.kind == "tools" and not any(tool.python for tool in self.tools):
            raise ValueError("`state` is for tools with a `python` function, and there are none. Add one, or remove it")
        names = [tool.name for tool in self.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two tools are called "{repeated[0]}". Rename one')
        return self

    @property
    def kind(self) -> str:
        """The key that chooses it. The built-in agent's is "tools", though it may have none."""
        return next((kind for kind in KINDS if getattr(self, kind)), "tools")

    @property
    def is_own(self) -> bool:
        """Whether the user's code calls the model, and not promptvet."""
        return self.kind not in ("tools", "judge")
