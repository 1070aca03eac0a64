"""The experiment file's top level, and its small sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    model_validator,
)

from promptvet.experiment.agent import AgentSettings
from promptvet.experiment.cases import Cases
from promptvet.experiment.fields import Section, Text, Texts, checked_store
from promptvet.experiment.gate import Gate
from promptvet.experiment.models import Model, Params
from promptvet.experiment.run import Budget, RunSettings
from promptvet.experiment.search import Parts, SearchSettings
from promptvet.experiment.simulated_user import SimulatedUserSettings
from promptvet.prompts.syntax import Syntax, Template, syntax_for
from promptvet_metrics.metric import Share, TranscriptPath


class ObjectiveSettings(Section, frozen=True):
    mean: Text | None = None
    macro_f1: bool = False
    recall: Text | None = None
    max_false_positive_rate: Share | None = None
    of: TranscriptPath = "output"

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(map(bool, (self.mean, self.macro_f1, self.recall))) != 1 or not re.fullmatch(
            r"score|pass_rate|pass\^[1-9][0-9]*", self.mean or "score"
        ):
            raise ValueError("write score, pass_rate, pass^k (such as pass^3), macro_f1 or {recall: LABEL}")
        if (self.recall is None) != (self.max_false_positive_rate is None):
            raise ValueError("recall and max_false_positive_rate go together. Give both")
        return self


def _objective_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    return {"macro_f1": True} if value == "macro_f1" else {"mean": value}


class Confirm(Section, frozen=True):
    alpha: float = Field(default=0.05, gt=0, lt=0.5)
    min_gain: Share = 0
    margin: Share = 0.05


class TrackingSettings(Section, frozen=True):
    uri: Annotated[Text, AfterValidator(checked_store)] | None = None
    experiment: Text | None = None
    prompt: Text | None = None


class Export(Section, frozen=True):
    to: Text | None = None


def _with_key(key: str, written: Any) -> BeforeValidator:
    """Lets a section be written as just the value of its main key."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict) else {key: value}, json_schema_input_type=written
    )


class Experiment(Section, frozen=True):
    name: Text | None = None
    prompt: Parts = Field(default_factory=dict)
    template: Template | None = None
    model: Text | None = None
    params: Params = Field(default_factory=dict)
    models: dict[str, Annotated[Model, _with_key("name", Model | str)]] = Field(default_factory=dict)
    proposer: Text | None = None
    generator: Text | None = None
    judge: Texts = Field(default_factory=list)
    embedder: Text | None = None
    agent: AgentSettings = AgentSettings()
    simulated_user: SimulatedUserSettings | None = None
    cases: Annotated[Cases, _with_key("path", Cases | list[str] | str)]
    metrics: dict[str, Any]
    history: Literal["own", "reference"] = "own"
    pass_threshold: Share = 0.75
    objective: Annotated[
        ObjectiveSettings, BeforeValidator(_objective_keys, json_schema_input_type=ObjectiveSettings | str)
    ] = ObjectiveSettings(mean="score")
    gate: Gate = Gate()
    run: RunSettings = RunSettings()
    budget: Budget = Budget()
    search: SearchSettings = SearchSettings()
    confirm: Confirm = Confirm()
    tracking: TrackingSettings = TrackingSettings()
    export: Export = Export()
    lang: Literal["en", "zh"] | None = None

    def endpoint(self, alias: str) -> Model:
        return self.models.get(alias) or Model(name=alias)

    @property
    def syntax(self) -> Syntax:
        return syntax_for(self.template, self.cases.columns.input)

    @property
    def proposer_model(self) -> str | None:
        return None if self.proposer == "none" else self.proposer or self.model

    @property
    def generator_model(self) -> str | None:
        return self.generator or self.proposer_model or self.model

    @property
    def judge_models(self) -> list[str]:
        return self.judge or ([self.model] if self.model else [])

    @property
    def user_model(self) -> str | None:
        """The model that plays the user, if one is simulated."""
        return (self.simulated_user.model or self.model) if self.simulated_user else None

    @property
    def goal_field(self) -> str | None:
        return self.simulated_user.goal if self.simulated_user else None

    @property
    def searched_models(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.model, *self.search.models])))
