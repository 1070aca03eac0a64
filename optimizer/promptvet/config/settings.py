"""The experiment file's top level, and its smaller sections."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from promptvet.config.agent_settings import AgentSettings, Model, Params, free_params
from promptvet.config.files import MOST_CONCURRENCY, MOST_REPEATS, as_json, checked_encoding
from promptvet.config.prompts import Template, syntax_for
from promptvet.config.templates import Syntax
from promptvet.config.validation import Section, Text, Texts, as_listed, checked_store
from promptvet_metrics.metric import Share, TranscriptPath, or_else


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


class SimulatedUserSettings(Section, frozen=True):
    """`goal` names a field of the case. `max_turns` counts the agent's replies."""

    model: Text | None = None
    goal: Text = "user_goal"
    max_turns: PositiveInt = 12
    stop: Text = "###DONE###"

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: str) -> str:
        if not stop.strip():
            raise ValueError('is blank. Write a mark that no user would type, such as "###DONE###"')
        return stop.strip()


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


class Settings(Section, frozen=True):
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
