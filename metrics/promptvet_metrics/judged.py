"""`Judged`, the base class of the metrics that an LLM judge scores. The metrics themselves are in `rubrics.py`.

A metric's "panel" is the list of models that judge it, and its score is the mean of theirs. For each model, `assess`
calls the subclass's `ask`, which calls `request_verdict` to send one request. Users can add few-shot examples:

    polite:
      type: llm-rubric
      value: The answer is polite.
      judge: [small, large]
      examples: [{output: Go away., verdict: fail, reason: It is rude.}]
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from promptvet_metrics.attachments import media_in, with_paths
from promptvet_metrics.conversations import text_of
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.judges import FewShotExamples, Judge, Judges
from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import Case, MetricError, Score, Transcript, as_text, is_chinese, one_line, wrap_in_list
from promptvet_metrics.tool_calls import calls_in

FILE_PREFIX = "file://"


def _verdict_as_text(value: Any) -> str:
    """Returns an example's verdict as text. Users may write `true` for "pass" and `false` for "fail"."""
    if isinstance(value, bool):
        return "pass" if value else "fail"
    return as_text(value)


class JudgeExample(BaseModel, frozen=True, extra="forbid"):
    """An answer with the verdict that it deserves, to show to a judge.

    Attributes:
        input: The question.
        output: The answer.
        against: For `pairwise`, the other answer.
        reason: Why it gets that verdict.
        verdict: Your verdict, such as pass or fail.
    """

    input: Annotated[str, BeforeValidator(as_text)] = ""
    output: Annotated[str, BeforeValidator(as_text)]
    against: Annotated[str, BeforeValidator(as_text)] = ""
    reason: str = ""
    verdict: Annotated[str, BeforeValidator(_verdict_as_text)]

    def __str__(self) -> str:
        return "\n".join(f"{key.capitalize()}: {value}" for key, value in self if value)


class Judged(Grounded, ValueMetric, frozen=True):
    """A metric that a model judges. A `value` that starts with file:// is read from that file.

    Attributes:
        judge: A model, or a list of them, in place of the experiment's `judge`.
        examples: Answers that show the judge how you would decide. They are chat turns for `llm-rubric` and pairs, and
            otherwise text.
    """

    questions: ClassVar[int] = 1
    """How many calls each judge usually needs for a case."""

    judge: Annotated[list[str], BeforeValidator(wrap_in_list)] = Field(default_factory=list)
    examples: list[JudgeExample] = Field(default_factory=list)
    _file: str | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _note_file(cls, options: Any, validate: Callable[[Any], Self]) -> Self:
        metric = validate(options)
        if isinstance(options, Mapping) and str(options.get("value")).startswith(FILE_PREFIX):
            metric._file = options["value"]
        return metric

    @field_validator("value", mode="before")
    @classmethod
    def _read_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str) or not value.startswith(FILE_PREFIX):
            return value
        path = (info.context or {}).get("folder", Path()) / value.removeprefix(FILE_PREFIX)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise ValueError(Reason("metric_option.not_a_text_file", path=str(path))) from None

    @property
    def is_from_file(self) -> bool:
        return self._file is not None

    def description(self) -> Any:
        """Returns the options, with the name of a file in place of its text."""
        return super().description() | ({"value": self._file} if self._file else {})

    def panel(self, default: Any) -> list[str]:
        """Returns the models that judge this metric: those in its `judge` option, or else the `default` ones."""
        return list(dict.fromkeys(self.judge or default))

    def targets(self, transcript: Transcript) -> list[Any]:
        """Returns the values to judge. A whole conversation is one text, with both sides and the tool calls."""
        if self.of != "output" or self.searches_text or not "".join(transcript.replies).strip():
            return super().targets(transcript)
        lines = []
        for message in transcript.messages:
            role = message.get("role")
            if role != "tool" and text_of(message):
                lines.append(f"{role}: {text_of(message)}")
            lines += [f"(the assistant calls {call})" for call in calls_in([message])]
        return ["\n".join(lines)]

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        """Returns the mean of the panel's scores. Raises MetricError if there is no judge, or one gives no verdict."""
        models = self.panel(judges.models) if judges else []
        if not judges or not models:
            raise MetricError(Reason("metric_error.needs_judge", type=self.type))
        output = as_text(target).strip()
        votes = {}
        reasons = {}
        for model in models:
            score = self.ask(Judge(judges, model, attempt), output, with_paths(case), transcript)
            votes[model] = score.value
            reasons[model] = _on_one_line(score.reason)
        mean = fmean(votes.values())
        if len(set(votes.values())) == 1:
            return Score(mean, reasons[models[0]], votes)
        views = [
            Reason("metric_phrase.vote", model=model, score=votes[model], reason=reasons[model]) for model in models
        ]
        return Score(mean, Reason("judged.disagree", votes=views), votes)

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        """Returns one judge's score for the output."""
        raise NotImplementedError

    def as_few_shot(self, example: JudgeExample) -> FewShotExamples:
        """Returns an example as few-shot chat turns, which small models follow far better than prose.

        Subclasses override this. If it returns no turns, the example is shown as prose instead.
        """
        return []

    def format_examples(self) -> FewShotExamples:
        """Returns trivial examples that show the reply format, for a retry after a reply that could not be parsed."""
        return []

    def evidence(self, case: Case, transcript: Transcript) -> str:
        """Returns the passages and tool results, as the judge reads them."""
        return "\n\n".join(map(as_text, self.passages(case, transcript)))

    def request_verdict(self, judge: Judge, signature: Any, case: Case, transcript: Transcript, **inputs: str) -> Any:
        """Asks one judge, and returns the output fields of the DSPy `signature` by name.

        The user's examples, the passages and the case's input are added to `inputs`. Empty fields are left out of the
        request. The judge is told to reason in the language of the case.
        """
        few_shot: FewShotExamples = []
        as_prose = []
        for example in self.examples:
            if turns := self.as_few_shot(example):
                few_shot += [{name: text for name, text in turn.items() if text} for turn in turns]
            else:
                as_prose.append(str(example))
        examples = "\n\n".join(as_prose)
        inputs = {"examples": examples, "context": self.evidence(case, transcript), "input": case.text, **inputs}
        language = (
            "用中文写 reasoning。" if is_chinese(case.text) else "Write the reasoning in the language of the input."
        )
        signature = _adapted(signature, tuple(name for name, text in inputs.items() if not text), language)
        shown_inputs = {name: inputs[name] for name in signature.input_fields}
        return judge.request_verdict(signature, shown_inputs, few_shot, self.format_examples(), media_in(case.messages))


# Cached, since DSPy builds a new pydantic class for each change to a signature.
@lru_cache
def _adapted(signature: Any, without: tuple[str, ...], language: str) -> Any:
    """Returns the signature without some fields, and with the sentence that says which language to reason in."""
    for name in without:
        signature = signature.delete(name)
    return signature.with_instructions(f"{one_line(signature.instructions)} {language}")


def _on_one_line(reason: str) -> str:
    return reason.map_text(one_line) if isinstance(reason, Reason) else one_line(reason)
