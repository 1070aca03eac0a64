"""The schema of an experiment file: a pydantic model for each section, and `Settings`, at the end, for the top level.

`loading.py` validates the user's YAML against these models. A small experiment:

    prompt: prompt.md
    model: openai/gpt-4o-mini
    cases: {path: cases.csv, holdout: 0.3}
    metrics:
      correct: {type: equals}
    budget: {usd: 2}

The "baseline" is the prompt and model as given. The "search" tries other candidates on the train cases, and the
"proposer" is the LLM that writes them. The "verdict" then tests the best candidate on held-out cases, which the search
never saw. A "judge" is an LLM that scores answers, and a "veto" is a metric that is a hard rule.

Class docstrings, with their "Attributes", are the JSON Schema's descriptions. So users read them, in their editors and
in the manual: run `make reference` after a change. Notes for developers are comments.
"""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from promptvet.config.files import as_json, checked_encoding
from promptvet.config.prompts import syntax_for
from promptvet.config.templates import Syntax, Template
from promptvet.config.validation import (
    BaseUrl,
    Command,
    Headers,
    Json,
    JsonObject,
    Params,
    Section,
    String,
    Strings,
    Url,
    VariableName,
    checked_params,
    checked_tracking_uri,
    shorthand_for,
)
from promptvet.notices import Notice
from promptvet_metrics.metric import Share, TranscriptPath, or_else
from promptvet_metrics.records import fields_in, wrap_in_list
from promptvet_metrics.schemas import schema_validator

MAX_REPEATS = 10_000
MAX_CONCURRENCY = 10_000
MAX_TIMEOUT_S = 1e6

# The keys of `agent` that choose its kind. With none of them, it is the built-in agent.
AGENT_KINDS = ("python", "command", "url", "recorded", "judge")
AGENT_KEYS_NEED = {
    "api_key_env": "url",
    "args": "python",
    "interpreter": "python",
    "workspace": "command",
    "install": "workspace",
}

PromptFiles = Annotated[dict[str, String], Field(min_length=1), shorthand_for("main", dict[str, str] | str)]
"""The place of each prompt part, by name, as `parts.py` describes. A single one is the part `main`."""


class Price(Section, frozen=True):
    """A model's price in US dollars per million tokens.

    Attributes:
        input: The price of input.
        output: The price of output, including reasoning.
        cached_input: The price of reading the provider's cache. The default is `input`.
        cache_write: The price of writing to it. The default is `input`, or 25% more for Claude.
    """

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None


class Model(Section, frozen=True):
    """A model, under an alias that any other key can use in place of its name.

    Attributes:
        command: A program to run in place of a named model.
        name: `provider/model`, the model's id at `base_url`, or `local/` and a Hugging Face name or a folder.
        base_url: The address of an OpenAI-compatible server. It may end in Azure's `?api-version=`.
        api_key_env: The variable that holds the key. The default is the provider's usual one, which is never sent to a
            `base_url`.
        price: Your own price, in US dollars per million tokens.
        rpm: The most requests a minute.
        timeout_s: The seconds to wait for a reply. The default is `run.timeout_s` if you set that, or else 600.
        headers: HTTP headers for every request. `${NAME}` is read from the environment, and no value is stored.
        params: Parameters for every role but that of the experiment's `model`. A rival model is tested with these over
            the experiment's `params`.
    """

    command: Command = Field(default_factory=list)
    name: String = Field(default_factory=lambda keys: shlex.join(keys.get("command", [])))
    base_url: BaseUrl | None = None
    api_key_env: VariableName | None = None
    price: Price | None = None
    rpm: PositiveInt | None = None
    timeout_s: float | None = Field(default=None, gt=0, le=MAX_TIMEOUT_S)
    headers: Headers = Field(default_factory=dict)
    params: Params = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if "command" in self.model_fields_set and not self.command:
            raise ValueError(Notice("setting.empty_model_command"))
        if not self.name:
            raise ValueError(Notice("setting.model_kind"))
        for key in ("base_url", "headers", "params"):
            if self.command and getattr(self, key):
                raise ValueError(Notice("setting.served_only", key=key))
        return self


def overridden(params: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters with a model's `own` over them. A null in those removes the parameter."""
    return {name: value for name, value in (params | own).items() if value is not None or name not in own}


class Canned(Section, frozen=True):
    """A tool's fixed result for some calls.

    Attributes:
        args: The arguments that a call must include.
        result: What that call gets.
    """

    args: JsonObject = Field(default_factory=dict)
    result: Json = ""


class Tool(Section, frozen=True):
    """A tool that the agent may call.

    Attributes:
        name: The tool's name.
        description: What the model is told about it.
        parameters: The JSON Schema of its arguments.
        python: A function that answers it, as `file.py:function`. It gets keyword arguments, from several cases at
            once.
        results: Fixed results, of which the first match is used.
        result: The fixed result for any other call.
    """

    name: String
    description: str = ""
    parameters: JsonObject = Field(default_factory=lambda: {"type": "object", "properties": {}})
    python: String | None = None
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
            raise ValueError(Notice("setting.tool_source"))
        return self

    def declared(self, description: str | None = None) -> dict[str, Any]:
        """Returns the tool's definition in OpenAI's format, with another description if one is given."""
        function = {"name": self.name, "description": description or self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class AgentSettings(Section, frozen=True):
    """The agent under test: one of `python`, `command`, `url`, `recorded` and `judge`, or else the bare prompt.

    Attributes:
        python: A function, method or framework's agent, as `file.py:name`.
        args: Its arguments, as a list or a mapping, in place of promptvet's request.
        interpreter: Its own Python, 3.9 or later, as a path or a name. That needs nothing of promptvet.
        command: A program and its arguments.
        worktree: Whether each candidate runs in a copy of the repository. By default it does if a part has `::` or the
            agent takes arguments.
        workspace: A folder that is copied for each attempt, for `command` to work in.
        install: Where each prompt part goes in the workspace.
        url: A service that gets the request as a POST.
        recorded: The field of a case that already holds the reply.
        judge: The field of a case to judge, with the prompt as the rubric.
        tools: The tools of the tool loop. For your own agent, they are only declared, for `tool-schema`.
        state: A function that makes each attempt's first state, as `file.py:function`.
        max_steps: The most model calls in a tool loop. The case is then scored as it stands, and flagged `truncated`.
            With `1`, which tests only the choice of a tool, it is not flagged.
        api_key_env: The variable that holds a bearer token for `url`.
        version: Any text, which lets runs reuse each other's replies. Change it whenever the agent changes.
    """

    python: String | None = None
    args: Annotated[list[Any] | dict[str, Any] | None, BeforeValidator(as_json)] = None
    interpreter: String | None = None
    command: Command = Field(default_factory=list)
    worktree: bool | None = None
    workspace: String | None = None
    install: dict[str, String] = Field(default_factory=dict)
    url: Url | None = None
    recorded: String | None = None
    judge: String | None = None
    tools: list[Tool] = Field(default_factory=list)
    state: String | None = None
    max_steps: PositiveInt = 8
    api_key_env: VariableName | None = None
    version: String | None = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = [kind for kind in AGENT_KINDS if kind in self.model_fields_set]
        if len(kinds) > 1:
            raise ValueError(Notice("setting.two_kinds", first=kinds[0], second=kinds[1]))
        if "command" in kinds and not self.command:
            raise ValueError(Notice("setting.empty_agent_command"))
        for key, needed in AGENT_KEYS_NEED.items():
            if key in self.model_fields_set and not getattr(self, needed):
                raise ValueError(Notice("setting.goes_with", key=key, needed=needed))
        if self.worktree and not self.is_code:
            raise ValueError(Notice("setting.worktree"))
        if self.state and not self.gets_request:
            raise ValueError(Notice("setting.state_with_args"))
        if self.state and (self.recorded or self.judge):
            raise ValueError(Notice("setting.state_without_tools", agent=self.kind))
        if self.state and self.kind == "tools" and not any(tool.python for tool in self.tools):
            raise ValueError(Notice("setting.state_without_functions"))
        names = [tool.name for tool in self.tools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(Notice("setting.repeated_tool", name=repeated[0]))
        return self

    @property
    def kind(self) -> str:
        """The key that chooses the agent. For the built-in one it is "tools", even if there are none."""
        return next((kind for kind in AGENT_KINDS if getattr(self, kind)), "tools")

    @property
    def is_own(self) -> bool:
        """Whether the user's own code calls the model, rather than promptvet."""
        return self.kind not in ("tools", "judge")

    @property
    def is_code(self) -> bool:
        """Whether promptvet starts the agent's code, and so can run another version of it."""
        return self.kind in ("python", "command")

    @property
    def gets_request(self) -> bool:
        """Whether the agent is sent promptvet's request. If not, it gets its `args`, or its command's placeholders."""
        return self.args is None and not fields_in(self.command)


class SimulatedUserSettings(Section, frozen=True):
    """A model that plays the user.

    Attributes:
        model: That model. The default is the experiment's `model`.
        goal: The field that says what the user wants. A case that leaves it empty is an ordinary one.
        max_turns: The most replies from the agent. An unfinished conversation is scored as it stands, and flagged
            `out_of_turns` and `truncated`.
        stop: The marker with which the user ends the conversation.
    """

    model: String | None = None
    goal: String = "user_goal"
    max_turns: PositiveInt = 12
    stop: String = "###DONE###"

    @field_validator("stop")
    @classmethod
    def _check_stop(cls, stop: str) -> str:
        if not stop.strip():
            raise ValueError(Notice("setting.blank_stop"))
        return stop.strip()


class Columns(Section, frozen=True):
    """What the case files call a case's input, its expected answer and its id.

    Attributes:
        input: The input's column.
        expected: The expected answer's column.
        id: The id's column.
    """

    input: String = "input"
    expected: String = "expected"
    id: String = "id"


ShareOrPaths = Annotated[Annotated[float, Field(ge=0, le=1)] | Strings | None, or_else(Notice("setting.share_or_path"))]


class Cases(Section, frozen=True):
    """The case files. A bare path means `path`.

    Attributes:
        path: A file, a glob, or a list of them.
        train: For a split of your own, the train files, in place of `path`.
        holdout: The share that the search never sees, or with `train` the held-out files. The default is 0.3, raised to
            hold out 30 cases but never more than half. 1 holds out every case that no run has scored or shown.
        columns: Your files' names for these fields. A dotted path reaches into JSON.
        slices: Fields by which to break down results. A winner that is significantly worse on one value is not
            confirmed.
        group_by: A field that marks related cases, such as a customer's id.
        attachments: Fields that hold the path of an image or a PDF, or a list of them.
        sheet: A workbook's sheet. The default is the one visible sheet that has the input column.
        encoding: The files' encoding, such as `gbk`. It is never guessed.
    """

    path: Strings = Field(default_factory=list)
    train: Strings = Field(default_factory=list)
    holdout: ShareOrPaths = Field(default=None, union_mode="left_to_right")
    columns: Columns = Columns()
    slices: Strings = Field(default_factory=list)
    group_by: String | None = None
    attachments: Strings = Field(default_factory=list)
    sheet: String | None = None
    encoding: Annotated[String, AfterValidator(checked_encoding)] = "utf-8-sig"

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        has_holdout_files = isinstance(self.holdout, list)
        is_split_by_share = self.path and not self.train and not has_holdout_files
        is_split_by_file = self.train and has_holdout_files and not self.path
        if not (is_split_by_share or is_split_by_file):
            raise ValueError(Notice("setting.case_sources"))
        return self

    @property
    def patterns(self) -> list[str]:
        """The paths and globs of all the case files."""
        return [*self.path, *self.train, *(self.holdout if isinstance(self.holdout, list) else [])]


class ObjectiveSettings(Section, frozen=True):
    """The number that the search raises and the verdict tests. A bare name means `mean`, or `macro_f1: true`.

    Attributes:
        mean: `score` (the default), `pass_rate`, or `pass^k`: the chance that k attempts at a case all pass.
        macro_f1: Use the mean F1 of the labels in `expected`, so that rare labels count as much as common ones.
        recall: Use the recall of this label.
        max_false_positive_rate: A cap that goes with `recall`. It becomes a veto called `false_positives`.
        of: A JMESPath to the label that the agent gave.
    """

    mean: String | None = None
    macro_f1: bool = False
    recall: String | None = None
    max_false_positive_rate: Share | None = None
    of: TranscriptPath = "output"

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        chosen = [kind for kind in (self.mean, self.macro_f1, self.recall) if kind]
        is_unknown_mean = self.mean and not re.fullmatch(r"score|pass_rate|pass\^[1-9][0-9]*", self.mean)
        if len(chosen) != 1 or is_unknown_mean:
            raise ValueError(Notice("setting.objective"))
        if (self.recall is None) != (self.max_false_positive_rate is None):
            raise ValueError(Notice("setting.recall"))
        return self


def _expand_objective(value: Any) -> Any:
    """Expands the short form of an objective: `pass_rate` means `{mean: pass_rate}`."""
    if isinstance(value, dict):
        return value
    return {"macro_f1": True} if value == "macro_f1" else {"mean": value}


SliceMinimum = Annotated[Share | dict[str, Share], or_else(Notice("setting.slice_minimum"))]


class Gate(Section, frozen=True):
    """What makes `eval` fail, besides vetoes and errors. The last three keys need `--baseline`.

    Attributes:
        min_pass_rate: The lowest pass rate.
        min_score: The lowest score.
        min_objective: The lowest objective.
        min_metrics: The lowest mean of each named metric.
        min_slices: For a field in `cases.slices`, the lowest score of all its values, or of each that you name.
        max_drop: The largest fall in the objective or the score.
        no_new_failures: Fail if any case that passed now fails. It suits a deterministic agent.
        keep_fixed: Fail if a case from `cases add` that passed now fails three attempts.
    """

    min_pass_rate: Share | None = None
    min_score: Share | None = None
    min_objective: Share | None = None
    min_metrics: dict[str, Share] = Field(default_factory=dict)
    min_slices: dict[str, SliceMinimum] = Field(default_factory=dict)
    max_drop: Share | None = None
    no_new_failures: bool = False
    keep_fixed: bool = True

    @property
    def has_limits(self) -> bool:
        """Whether the experiment has a gate. `keep_fixed` alone does not make one, since it is on by default."""
        return bool(self.model_dump(exclude_defaults=True, exclude={"keep_fixed"}))

    @property
    def limits_any_drop(self) -> bool:
        """Whether a drop from the baseline can fail the gate without being statistically significant."""
        return self.max_drop is not None or self.no_new_failures


class RunSettings(Section, frozen=True):
    """How cases are run.

    Attributes:
        repeat: The attempts at each case. Results list the cases that pass only sometimes.
        concurrency: How many calls to make at a time.
        timeout_s: The seconds allowed for one call to your agent or a tool. Local models have no limit.
        executor: `local` or `ray`.
        address: The Ray cluster's head node.
    """

    repeat: PositiveInt = Field(default=1, le=MAX_REPEATS)
    concurrency: PositiveInt = Field(default=8, le=MAX_CONCURRENCY)
    timeout_s: float = Field(default=60, gt=0, le=MAX_TIMEOUT_S)
    executor: Literal["local", "ray"] = "local"
    address: String | None = None

    @model_validator(mode="after")
    def _check_cluster(self) -> Self:
        if self.executor == "ray" and not re.fullmatch(r"[\w.-]+:[0-9]{1,5}", self.address or ""):
            raise ValueError(Notice("setting.ray_address"))
        return self


class Budget(Section, frozen=True):
    """The most that one run may spend.

    Attributes:
        calls: Answered requests, including refusals. The default is 2,000 for `optimize`, and otherwise no cap.
        usd: US dollars.
        minutes: The time after which no call or retry starts.
    """

    calls: PositiveInt | None = None
    usd: PositiveFloat | None = None
    minutes: PositiveFloat | None = None


class Range(Section, frozen=True):
    """A range of values to try. They are integers if both ends are and `high` is above 2, as for `max_tokens`.

    Attributes:
        low: The lowest value.
        high: The highest. The values are integers if both ends are and this is above 2.
    """

    low: int | float
    high: int | float

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError(Notice("setting.range"))
        return self


ParamChoices = Annotated[
    Annotated[list[Any], Field(min_length=1)] | Range,
    BeforeValidator(as_json),
    or_else(Notice("setting.param_choices")),
]
PromptVariants = Annotated[
    list[PromptFiles], BeforeValidator(wrap_in_list, json_schema_input_type=list[PromptFiles] | PromptFiles)
]


class SearchSettings(Section, frozen=True):
    """What the search may try, and what it must leave alone.

    Attributes:
        strategy: `native`, `one-rewrite`, `gepa`, `miprov2` or `random-examples`.
        seed: The seed of its random choices.
        models: Other models to try.
        params: For each parameter, a list of choices or a range.
        prompts: Files with your own variants, each of which is tried.
        examples: The most few-shot examples in a prompt, up to a third of the train cases. A skill or a workspace gets
            none unless you set this.
        keep: Texts that every candidate must contain verbatim.
        frozen: Prompt parts that must not change, or files of a folder, as `skill/scripts/check.py`.
        max_prompt_chars: The longest prompt, with its examples. The default is the baseline's length plus 12,000.
        guidance: Instructions for the proposer. Nothing checks that it follows them.
        proposer_tokens: The longest request to the proposer, at three UTF-8 bytes a token. The default is 50,000, or
            2,000 for a `local/` model.
        goal: `quality` raises the score. `cost` lowers the cost and keeps the score.
    """

    strategy: Literal["native", "one-rewrite", "gepa", "miprov2", "random-examples"] = "native"
    seed: int = 0
    models: Strings = Field(default_factory=list)
    params: Annotated[dict[str, ParamChoices], AfterValidator(checked_params)] = Field(default_factory=dict)
    prompts: PromptVariants = Field(default_factory=list)
    examples: NonNegativeInt = 16
    keep: Strings = Field(default_factory=list)
    frozen: Strings = Field(default_factory=list)
    max_prompt_chars: PositiveInt | None = None
    guidance: String | None = None
    proposer_tokens: Annotated[int, Field(ge=1500)] | None = None
    goal: Literal["quality", "cost"] = "quality"


class Confirm(Section, frozen=True):
    """How strict the verdict is.

    Attributes:
        alpha: The significance level: the chance that each bound is wrong.
        min_gain: The gain that the winner must be proven to exceed.
        margin: With `--no-worse` or `goal: cost`, the largest loss that you accept.
        repeat: The attempts at each held-out case. The default is `run.repeat`.
    """

    alpha: float = Field(default=0.05, gt=0, lt=0.5)
    min_gain: Share = 0
    margin: Share = 0.05
    repeat: PositiveInt | None = Field(default=None, le=MAX_REPEATS)


class TrackingSettings(Section, frozen=True):
    """Where MLflow keeps runs.

    Attributes:
        uri: The store. The default is `MLFLOW_TRACKING_URI`, or else a local SQLite file.
        experiment: The experiment's name there. The default is `name`.
        prompt: The exported prompt's name there. The default is `name`.
    """

    uri: Annotated[String, AfterValidator(checked_tracking_uri)] | None = None
    experiment: String | None = None
    prompt: String | None = None


class Export(Section, frozen=True):
    """Where `export` writes.

    Attributes:
        to: A folder. By default, each part goes where it came from.
    """

    to: String | None = None


class Settings(Section, frozen=True):
    """An experiment: the prompt and agent to test, the cases to run, and the metrics that score them.

    Attributes:
        name: The experiment's name. The default is the file's, without its extension.
        prompt: A prompt file, a string in source such as `agent.py::PROMPT`, or a skill's folder. Or a mapping of
            several, by name.
        template: The prompt's syntax, `format` or `jinja`. Without it, only `{{field}}` is filled.
        model: The model under test.
        params: Parameters for each request to that model.
        proposer: The model that writes new instructions, or `none`. The default is `model`.
        generator: The model that drafts cases. The default is `proposer`.
        judge: The model that scores judged metrics, or a list of them. The default is `model`.
        embedder: The embedding model for `similar`.
        metrics: The checks on each answer, by name.
        history: The earlier replies that the agent sees in a conversation: its `own`, or the `reference` ones.
        pass_threshold: The score that a case needs to pass.
        lang: The language that results are shown in: `en` (the default) or `zh`.
    """

    name: String | None = None
    prompt: PromptFiles = Field(default_factory=dict)
    template: Template | None = None
    model: String | None = None
    params: Params = Field(default_factory=dict)
    models: dict[str, Annotated[Model, shorthand_for("name", Model | str)]] = Field(default_factory=dict)
    proposer: String | None = None
    generator: String | None = None
    judge: Strings = Field(default_factory=list)
    embedder: String | None = None
    agent: AgentSettings = AgentSettings()
    simulated_user: SimulatedUserSettings | None = None
    cases: Annotated[Cases, shorthand_for("path", Cases | list[str] | str)]
    metrics: dict[str, Any]  # As written. `loading.read_metrics` checks and builds them.
    history: Literal["own", "reference"] = "own"
    pass_threshold: Share = 0.75
    objective: Annotated[
        ObjectiveSettings, BeforeValidator(_expand_objective, json_schema_input_type=ObjectiveSettings | str)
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
        """Returns the entry of `models` with this alias. Any other text is taken as a model's name."""
        return self.models.get(alias) or Model(name=alias)

    def agent_params(self, alias: str | None) -> dict[str, Any]:
        """Returns the parameters that a model is tested with: its own go over the shared ones."""
        return overridden(self.params, self.rival_params(alias))

    def rival_params(self, alias: str | None) -> dict[str, Any]:
        """Returns those of a model's own parameters that it is tested with. The experiment's `model` has none."""
        return self.endpoint(alias).params if alias and alias != self.model and self.agent.gets_request else {}

    def model_name(self, alias: str | None) -> str | None:
        """Returns the name of the model with this alias, or None if there is no alias."""
        return self.endpoint(alias).name if alias else None

    @property
    def in_worktree(self) -> bool:
        """Whether each candidate runs in its own copy of the repository, with its parts written in place.

        By default it does if a part is a string in a source file, or if the parts could not reach the agent otherwise.
        """
        agent = self.agent
        if agent.worktree is not None or not agent.is_code:
            return bool(agent.worktree)
        places = [place for part, place in self.prompt.items() if part not in agent.install]
        return any("::" in place or not (agent.gets_request or agent.workspace) for place in places)

    @property
    def key_variables(self) -> list[str | None]:
        """The `api_key_env` of the agent and of each model."""
        return [self.agent.api_key_env, *(model.api_key_env for model in self.models.values())]

    @property
    def syntax(self) -> Syntax:
        """The template syntax of the prompts."""
        return syntax_for(self.template, self.cases.columns.input)

    @property
    def proposer_model(self) -> str | None:
        """The model that writes new instructions, by default the model under test. None if `proposer` is "none"."""
        if self.proposer == "none":
            return None
        return self.proposer or self.model

    @property
    def generator_model(self) -> str | None:
        """The model that writes new test cases."""
        return self.generator or self.proposer_model or self.model

    @property
    def confirm_repeat(self) -> int:
        """How many attempts a verdict makes at each held-out case."""
        return self.confirm.repeat or self.run.repeat

    @property
    def judge_models(self) -> list[str]:
        """The default judges, for LLM-judged metrics that have no `judge` option."""
        if self.judge:
            return self.judge
        return [self.model] if self.model else []

    @property
    def user_model(self) -> str | None:
        """The model that plays the user, if one is simulated."""
        return (self.simulated_user.model or self.model) if self.simulated_user else None

    @property
    def goal_field(self) -> str | None:
        """The field of a case that holds the simulated user's goal, if there is such a user."""
        return self.simulated_user.goal if self.simulated_user else None

    @property
    def searched_models(self) -> list[str]:
        """The model under test, and then the others that the search may try."""
        return list(dict.fromkeys(filter(None, [self.model, *self.search.models])))
