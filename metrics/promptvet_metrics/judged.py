"""What every judged metric shares: its panel, its examples, and what the judge is shown."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo, field_validator

from promptvet_metrics.conversations import text_of
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.judges import Judge, Judges, Worked
from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, is_chinese, one_line

FILE = "file://"


def _verdict(value: Any) -> str:
    return ("fail", "pass")[value] if isinstance(value, bool) else as_text(value)


class JudgeExample(BaseModel, frozen=True, extra="forbid"):
    """`against` is the other answer of a pair."""

    input: Annotated[str, BeforeValidator(as_text)] = ""
    output: Annotated[str, BeforeValidator(as_text)]
    against: Annotated[str, BeforeValidator(as_text)] = ""
    reason: str = ""
    verdict: Annotated[str, BeforeValidator(_verdict)]

    def __str__(self) -> str:
        return "\n".join(f"{key.capitalize()}: {value}" for key, value in self if value)


class Judged(Grounded, ValueMetric, frozen=True):
    questions: ClassVar[int] = 1
    """How many calls each judge usually needs for a case."""

    judge: Annotated[list[str], BeforeValidator(lambda each: each if isinstance(each, list) else [each])] = Field(
        default_factory=list
    )
    examples: list[JudgeExample] = Field(default_factory=list)

    @field_validator("value", mode="before")
    @classmethod
    def _read_file(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str) or not value.startswith(FILE):
            return value
        path = (info.context or {}).get("folder", Path()) / value.removeprefix(FILE)
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError):
            raise ValueError(f"{path} is no UTF-8 text file. Paths are relative to the experiment file") from None

    def panel(self, default: Any) -> list[str]:
        return list(dict.fromkeys(self.judge or default))

    def targets(self, transcript: Transcript) -> list[Any]:
        """A judge reads a whole conversation as one text, with both sides and the tool calls."""
        if self.of != "output" or self.searches_text or not "".join(transcript.replies).strip():
            return super().targets(transcript)
        lines = []
        for each in transcript.messages:
            lines += [f"{role}: {text_of(each)}"] if (role := each.get("role")) != "tool" and text_of(each) else []
            lines += [f"(the assistant calls {call})" for call in calls_in([each])]
        return ["\n".join(lines)]

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        """The mean of the panel's scores."""
        if not judges or not (models := self.panel(judges.models)):
            raise MetricError(f"{self.type} needs a judge. Give one")
        scores = {
            model: self.ask(Judge(judges, model, attempt), as_text(target).strip(), case, transcript)
            for model in models
        }
        votes = {model: score.value for model, score in scores.items()}
        reason = one_line(scores[models[0]].reason)
        if len(set(votes.values())) > 1:
            views = [f"{model} gave {each.value:.3g}: {one_line(each.reason)}" for model, each in scores.items()]
            reason = f"the judges disagree. {' | '.join(views)}"
        return Score(fmean(votes.values()), reason, votes)

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        """One judge's score."""
        raise NotImplementedError

    def worked(self, example: JudgeExample) -> Worked:
        """The example as turns of the chat, which small models follow far better. With none, it goes as text."""
        return []

    def spare(self) -> Worked:
        """Examples of the format alone, for a judge that did not keep to it."""
        return []

    def evidence(self, case: Case, transcript: Transcript) -> str:
        """The passages and tool results, as the judge reads them."""
        return "\n\n".join(map(as_text, self.passages(case, transcript)))

    def fill_in(self, judge: Judge, signature: Any, case: Case, transcript: Transcript, **inputs: str) -> Any:
        """Shows the judge the case beside `inputs`, and leaves out the optional fields that are empty."""
        examples = "\n\n".join(str(each) for each in self.examples if not self.worked(each))
        worked = [
            {key: text for key, text in turn.items() if text} for each in self.examples for turn in self.worked(each)
        ]
        inputs = {"examples": examples, "context": self.evidence(case, transcript), "input": case.text, **inputs}
        for name in [name for name, text in inputs.items() if not text]:
            signature = signature.delete(name)
        language = (
            "用中文写 reasoning。" if is_chinese(case.text) else "Write the reasoning in the language of the input."
        )
        signature = signature.with_instructions(f"{one_line(signature.instructions)} {language}")
        return judge.fill_in(signature, {name: inputs[name] for name in signature.input_fields}, worked, self.spare())
