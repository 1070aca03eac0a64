"""The options that every metric takes, and the rules that every metric follows."""

from typing import Annotated, Any, ClassVar, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import fields_in, fill, is_empty

Share = Annotated[float, Field(ge=0, le=1)]
TRANSCRIPT_PARTS = ("output", "messages", "data")


class MaxRate(BaseModel, frozen=True, extra="forbid"):
    max_rate: Share


def or_else(advice: str) -> WrapValidator:
    """Gives a union of types one error message, in place of one for each member."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(validate)


def _functions(node: Any) -> list[str]:
    if not isinstance(node, dict):
        return []
    own = [node["value"]] if node["type"] == "function_expression" else []
    return own + [name for child in node["children"] for name in _functions(child)]


def _checked_path(path: str) -> str:
    try:
        node: Any = jmespath.compile(path).parsed
    except JMESPathError:
        raise ValueError(f'"{path}" is not a JMESPath. Quote keys in other scripts: data."路由"') from None
    if unknown := set(_functions(node)) - vars(Functions)["FUNCTION_TABLE"].keys():
        raise ValueError(f'JMESPath has no function "{min(unknown)}". Correct the name')
    while node["type"] != "field" and node["children"] and node["type"] != "function_expression":
        node = node["children"][0]
    if node["type"] == "field" and node["value"] not in TRANSCRIPT_PARTS:
        raise ValueError(f'a transcript has no "{node["value"]}". Start with output, messages or data')
    return path


TranscriptPath = Annotated[str, AfterValidator(_checked_path)]
Veto = Annotated[
    bool | Literal["no-worse"] | MaxRate,
    # `veto: 0` looks like "no violations" and would read as false.
    BeforeValidator(lambda veto: None if type(veto) in (int, float) else veto),
    or_else("write true, no-worse, or a share such as {max_rate: 0.02}"),
]


def read(transcript: Transcript, path: str) -> Any:
    if path == "output":
        return transcript.output
    return jmespath.search(path, {part: getattr(transcript, part) for part in TRANSCRIPT_PARTS})


class Metric(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A metric's fields are its options in the experiment file."""

    yes_or_no: ClassVar[bool] = False
    """Whether `not-` can invert the type. Such a type's reason states a fact that serves either way."""
    searches_text: ClassVar[bool] = False
    """Whether it looks for something anywhere in the text, and so in any reply of a conversation."""

    type: str
    of: TranscriptPath = "output"
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    threshold: Share = 1
    veto: Veto = False
    part: str | None = None
    per: Literal["turn", "conversation"] = "turn"

    def fields(self) -> list[str]:
        """The case's fields that this metric names."""
        return []

    def identity(self) -> Any:
        """All that decides this metric's scores, as JSON."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def applies(self, case: Case) -> bool:
        return not any(is_empty(case.get(name)) for name in self.fields())

    def inner(self, case: Case) -> dict[str, "Metric"]:
        """The metrics that this one is made of."""
        return {}

    def check(self, case: Case) -> None:
        """Raises ValueError if what the case supplies cannot be used, so that no call is wasted."""

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns None where the metric does not apply to the case. Only judged types use the last two."""
        if not self.applies(case):
            return None
        # Before any inversion, or saying nothing would pass every `not-` metric.
        if not (targets := [each for each in self.targets(transcript) if not is_empty(each)]):
            return Score(0, f"{self.of} is empty")
        scores = [self.assess(each, case, transcript, judges, attempt) for each in targets]
        score = max(scores, key=lambda each: each.value)
        if self.inverted:
            return Score(1 - score.value, score.reason, {model: 1 - each for model, each in score.judges.items()})
        return score

    def targets(self, transcript: Transcript) -> list[Any]:
        """What `of` points to. In a whole conversation, a `not-` metric must hold for each reply."""
        if self.of != "output" or not transcript.replies:
            return [read(transcript, self.of)]
        if self.searches_text:
            return ["\n\n".join(transcript.replies)]
        return list(transcript.replies) if self.inverted else [transcript.output]

    @property
    def inverted(self) -> bool:
        return self.type.startswith("not-")

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        return self.measure(target, case, transcript)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        """A rule's score for what `of` points to, which is never empty."""
        raise NotImplementedError


class ValueMetric(Metric, frozen=True):
    """A metric that compares with a `value`, which may come from the case."""

    value: Any = "{{expected}}"

    @model_validator(mode="after")
    def _check_fixed_value(self) -> Self:
        if "value" in self.model_fields_set and is_empty(self.value):
            raise ValueError("value is empty. Give one, or remove the key")
        if not fields_in(self.value):
            self.prepare(self.value)
        return self

    @property
    def takes_value(self) -> bool:
        return True

    def fields(self) -> list[str]:
        return fields_in(self.value) if self.takes_value else []

    def check(self, case: Case) -> None:
        if self.takes_value and fields_in(self.value):
            self.wanted(case)

    def wanted(self, case: Case) -> Any:
        return self.prepare(fill(self.value, case))

    def prepare(self, value: Any) -> Any:
        """Turns `value` into what `measure` compares with. Raises ValueError with the cause and the fix."""
        return value
