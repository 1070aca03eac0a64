"""The experiment's `agent`, and its tools."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from promptvet.experiment.fields import Command, KeyVariable, Section, Text, Url
from promptvet.files.yaml import as_json
from promptvet_metrics.schemas import schema_validator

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
