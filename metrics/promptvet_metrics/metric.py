"""`Metric` and `ValueMetric`, the base classes of all metrics. The types of their shared options come first.

A metric is a pydantic model whose fields are its options in the experiment's YAML file. It scores a "target": the part
of the agent's transcript that its `of` option selects, by default the output. A type's docstring and its
"Attributes" describe it to users, in the JSON Schema and, after `make reference`, in the manual. A minimal metric:

    >>> class EndsWith(ValueMetric, frozen=True):
    ...     def measure(self, target, case, transcript):
    ...         return Score(target.endswith(self.wanted(case)))
    >>> EndsWith(type="ends-with").score(Case("1", "2 + 2?", expected="4"), Transcript("It is 4")).value
    1.0

Callers use `score`, which skips cases that lack a needed field, gives 0 to an empty target, and inverts `not-` types.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, WrapValidator, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.reasons import Reason, recognised
from promptvet_metrics.records import REPLY_GAP, Case, Score, Transcript, fields_in, fill, is_empty

Share = Annotated[float, Field(ge=0, le=1)]
TRANSCRIPT_PARTS = ("output", "messages", "data")

# The tolerance for floating-point error: 0.3 / 0.4 is just under 0.75, and must still reach that threshold.
ROUNDING = 1e-9


class MaxRate(BaseModel, frozen=True, extra="forbid"):
    """A veto that tolerates some violations.

    Attributes:
        max_rate: The share of cases that may fail.
    """

    max_rate: Share


def or_else(advice: str) -> WrapValidator:
    """Returns a validator that gives a union of types one error message, in place of one for each member."""

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(advice) from None

    return WrapValidator(validate)


def cause_of(mistake: Mapping[str, Any]) -> str:
    """Returns the message of one of pydantic's errors, as a `Reason` if the catalogue has it."""
    if mistake["type"] == "value_error":
        return recognised(str(mistake["ctx"]["error"]))
    return recognised(mistake["msg"].replace("Input should", "must"))


def _function_names(node: Any) -> list[str]:
    """Returns the names of the functions that a parsed JMESPath calls."""
    if not isinstance(node, dict):
        return []
    names = [node["value"]] if node["type"] == "function_expression" else []
    for child in node["children"]:
        names += _function_names(child)
    return names


def _checked_path(path: str) -> str:
    """Returns a JMESPath unchanged. Raises ValueError if it is invalid, or starts at a key that no transcript has."""
    try:
        node: Any = jmespath.compile(path).parsed
    except JMESPathError:
        raise ValueError(Reason("metric_option.not_a_path", path=path)) from None
    if unknown := set(_function_names(node)) - vars(Functions)["FUNCTION_TABLE"].keys():
        raise ValueError(Reason("metric_option.unknown_function", name=min(unknown)))
    # The leftmost field is where the path starts.
    while node["type"] not in ("field", "function_expression") and node["children"]:
        node = node["children"][0]
    if node["type"] == "field" and node["value"] not in TRANSCRIPT_PARTS:
        raise ValueError(Reason("metric_option.unknown_start", name=node["value"]))
    return path


TranscriptPath = Annotated[str, AfterValidator(_checked_path)]
"""A JMESPath into a transcript, such as `data.route`."""
# A veto is a hard rule. Over a set of cases, `true` allows no failures, "no-worse" allows as many as the original
# prompt has, and `MaxRate` allows a share.
Veto = Annotated[
    bool | Literal["no-worse"] | MaxRate,
    # Numbers are made invalid: `veto: 0` looks like "no violations", but pydantic would read it as false.
    BeforeValidator(lambda veto: None if type(veto) in (int, float) else veto),
    or_else(Reason("metric_option.veto")),
]


def read(transcript: Transcript, path: str) -> Any:
    """Returns what a JMESPath selects in a transcript."""
    if path == "output":
        return transcript.output
    return jmespath.search(path, {part: getattr(transcript, part) for part in TRANSCRIPT_PARTS})


class Metric(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A way to score a transcript from 0 to 1.

    A subclass overrides `measure` or, if it needs a model, `assess`.

    Attributes:
        type: One of the types of metric.
        of: What to check: a JMESPath into the agent's `output`, `messages` or `data`, such as `data.route`.
        weight: The metric's share in the case's score. With 0, it is reported but not counted.
        threshold: The lowest score that passes.
        veto: Makes it a hard rule. `true` allows no failures, and `no-worse` as many as the baseline has.
        part: The prompt part to change when it fails. By default that is guessed.
        per: Whether each `turn` is scored, or the `conversation` as a whole.
    """

    yes_or_no: ClassVar[bool] = False
    """Whether `not-` can invert the type. Its reasons must then be neutral facts, such as "contains: refund"."""
    searches_text: ClassVar[bool] = False
    """Whether the metric searches the text. If so, the replies of a whole conversation are joined into one target."""
    joins_answers: ClassVar[bool] = False
    """Whether an output that is a conversation's last two replies is one target. Otherwise the better reply counts."""
    checks_form: ClassVar[bool] = False
    """Whether it asks for a form that any reply can have. As a veto, it must then hold for both of those replies."""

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
        """Returns everything that decides this metric's scores, as JSON. Its hash is stored, to detect later edits."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def description(self) -> Any:
        """Returns the options as JSON, for a model to read. Unlike `identity`, it holds nothing from any file."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def applies(self, case: Case) -> bool:
        """Returns whether the case has every field that this metric reads."""
        return not any(is_empty(case.get(name)) for name in self.fields())

    def inner(self, case: Case) -> dict[str, "Metric"]:
        """Returns the metrics nested in this one, by name. Only `progress` has any."""
        return {}

    def check(self, case: Case) -> None:
        """Raises ValueError if this metric cannot use the case's fields. It runs before any model call is paid for."""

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
        if self.veto and self.checks_form:
            return min(scores, key=lambda score: score.value)
        return best

    def targets(self, transcript: Transcript) -> list[Any]:
        """Returns the values to score, of which the best counts. Usually that is the one value that `of` selects.

        In a whole conversation, a `not-` metric must hold for each reply, so every reply is a target. Where the
        output is the last two replies, either may be the answer.
        """
        if self.of == "output" and transcript.replies:
            if self.searches_text:
                return [REPLY_GAP.join(transcript.replies)]
            if self.inverted:
                return list(transcript.replies)
        last_two = transcript.replies[-2:]
        if self.joins_answers or len(last_two) < 2 or transcript.output != REPLY_GAP.join(last_two):
            return [read(transcript, self.of)]
        earlier, later = (read(replace(transcript, output=reply), self.of) for reply in last_two)
        return [later] if earlier == later else [later, earlier]

    @property
    def inverted(self) -> bool:
        """Whether the type starts with `not-`, which turns a score of 1 into 0 and back."""
        return self.type.startswith("not-")

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        """Returns one target's score, before any inversion. Unlike `measure`, it has access to the judges."""
        return self.measure(target, case, transcript)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        """Returns one target's score, without calling a model. The target is never empty."""
        raise NotImplementedError


class ValueMetric(Metric, frozen=True):
    """A metric that compares the target with its `value` option.

    A value without placeholders is validated once, when the metric is built.

    Attributes:
        value: What to compare with, if the type needs it. `{{field}}` is filled from the case, and on its own keeps its
            type.
    """

    value: Any = "{{expected}}"

    @model_validator(mode="after")
    def _check_fixed_value(self) -> Self:
        if "value" in self.model_fields_set and is_empty(self.value):
            raise ValueError(Reason("metric_option.empty_value"))
        if not fields_in(self.value):
            self.prepare(self.value)
        return self

    @property
    def takes_value(self) -> bool:
        """Whether `value` is used. Another option may replace it, as `rubric` does in `llm-rubric`."""
        return True

    def fields(self) -> list[str]:
        return fields_in(self.value) if self.takes_value else []

    def check(self, case: Case) -> None:
        """Raises ValueError if `value` cannot be used once it is filled in from the case."""
        if self.takes_value and fields_in(self.value):
            self.wanted(case)

    def wanted(self, case: Case) -> Any:
        """Returns what to compare with for this case: `value`, filled in from the case and passed through `prepare`."""
        return self.prepare(fill(self.value, case))

    def prepare(self, value: Any) -> Any:
        """Turns `value` into what `measure` compares with. Raises ValueError with the cause and the fix."""
        return value


def passes(metric: Metric, score: float) -> bool:
    """Returns whether a score reaches the metric's threshold."""
    return score >= metric.threshold - ROUNDING
