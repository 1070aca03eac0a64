"""The base classes of all metrics: the options that every metric takes, and the rules that every one follows."""

from typing import Annotated, Any, ClassVar, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, Score, Transcript, fields_in, fill, is_empty

Share = Annotated[float, Field(ge=0, le=1)]
TRANSCRIPT_PARTS = ("output", "messages", "data")

# A mean such as 0.3 / 0.4 must reach a threshold of 0.75.
ROUNDING = 1e-9


class MaxRate(BaseModel, frozen=True, extra="forbid"):
    """A veto that tolerates violations on up to this share of the cases."""

    max_rate: Share


def or_else(advice: str) -> WrapValidator:
    """Returns a validator that gives a union of types one error message, in place of one for each member."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(validate)


def _functions(node: Any) -> list[str]:
    """Returns the names of the functions that a parsed JMESPath calls."""
    if not isinstance(node, dict):
        return []
    names = [node["value"]] if node["type"] == "function_expression" else []
    for child in node["children"]:
        names += _functions(child)
    return names


def _checked_path(path: str) -> str:
    try:
        node: Any = jmespath.compile(path).parsed
    except JMESPathError:
        raise ValueError(f'"{path}" is not a JMESPath. Quote keys in other scripts: data."路由"') from None
    if unknown := set(_functions(node)) - vars(Functions)["FUNCTION_TABLE"].keys():
        raise ValueError(f'JMESPath has no function "{min(unknown)}". Correct the name')
    # The leftmost field is where the path starts.
    while node["type"] not in ("field", "function_expression") and node["children"]:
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
    """Returns what a JMESPath selects in a transcript."""
    if path == "output":
        return transcript.output
    return jmespath.search(path, {part: getattr(transcript, part) for part in TRANSCRIPT_PARTS})


class Metric(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A way to score a transcript from 0 to 1. Its fields are its options in the experiment file.

    `of` is the JMESPath of what is scored. `weight` is the metric's weight in the case's score, and `threshold` is
    the score from which it passes. `veto` makes its failure fail the case. `part` names the part of the prompt that
    it gives feedback on, and `per` says whether a conversation is scored by turn or as a whole.

    A rule overrides `measure`, and a metric that needs a model overrides `assess`.
    """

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
        """Returns the names of the case's fields that this metric reads."""
        return []

    def identity(self) -> Any:
        """Returns all that decides this metric's scores, as JSON. Stored hashes are made from it."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def applies(self, case: Case) -> bool:
        """Returns whether the case has every field that this metric reads."""
        return not any(is_empty(case.get(name)) for name in self.fields())

    def inner(self, case: Case) -> dict[str, "Metric"]:
        """Returns the metrics that this one is made of, by name."""
        return {}

    def check(self, case: Case) -> None:
        """Raises ValueError if what the case supplies cannot be used, so that no call is wasted."""

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the transcript's score, or None if the metric does not apply to the case.

        Only metrics that ask a model use `judges`. Another `attempt` asks for a fresh verdict.
        """
        if not self.applies(case):
            return None
        # Before any inversion, or saying nothing would pass every `not-` metric.
        targets = [target for target in self.targets(transcript) if not is_empty(target)]
        if not targets:
            reason = Reason("metric.empty_output") if self.of == "output" else Reason("metric.empty", path=self.of)
            return Score(0, reason)
        scores = [self.assess(target, case, transcript, judges, attempt) for target in targets]
        best = max(scores, key=lambda score: score.value)
        if self.inverted:
            return Score(1 - best.value, best.reason, {model: 1 - vote for model, vote in best.judges.items()})
        return best

    def targets(self, transcript: Transcript) -> list[Any]:
        """Returns the values to score: what `of` points to.

        In a whole conversation, a `not-` metric must hold for each reply, so every reply is a target.
        """
        if self.of != "output" or not transcript.replies:
            return [read(transcript, self.of)]
        if self.searches_text:
            return ["\n\n".join(transcript.replies)]
        return list(transcript.replies) if self.inverted else [transcript.output]

    @property
    def inverted(self) -> bool:
        """Whether the type starts with `not-`, which turns a score of 1 into 0 and back."""
        return self.type.startswith("not-")

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        """Returns one target's score, before any inversion, with the judges at hand."""
        return self.measure(target, case, transcript)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        """Returns a rule's score for one target, which is never empty."""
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
        """Whether `value` is used. Some options of a metric replace it."""
        return True

    def fields(self) -> list[str]:
        """Returns the names of the placeholders in `value`."""
        return fields_in(self.value) if self.takes_value else []

    def check(self, case: Case) -> None:
        """Raises ValueError if `value` cannot be used once it is filled in from the case."""
        if self.takes_value and fields_in(self.value):
            self.wanted(case)

    def wanted(self, case: Case) -> Any:
        """Returns `value`, filled in from the case and prepared."""
        return self.prepare(fill(self.value, case))

    def prepare(self, value: Any) -> Any:
        """Turns `value` into what `measure` compares with. Raises ValueError with the cause and the fix."""
        return value


def passes(metric: Metric, score: float) -> bool:
    """Returns whether a score reaches the metric's threshold."""
    return score >= metric.threshold - ROUNDING
