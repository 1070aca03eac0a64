"""Judged metrics with a yes or no for each thing asked: `llm-rubric`, `checklist` and `faithfulness`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, model_validator

from promptvet_metrics.judging.judged import Example, Judged
from promptvet_metrics.judging.panel import Judge, Worked
from promptvet_metrics.judging.ready_rubrics import known_rubric, ready_made
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import as_phrases, listed, normal, numbered

VERDICTS = {"pass": 1, "fail": 0, "solved": 1, "partly solved": 0.5, "failed": 0}
_NO_CLAIM = re.compile(
    r"\W*(?:none|n/a|(?:there (?:is|are) )?no (?:\w+ )?claims?(?: found)?"
    r"|(?:暂?无|没有)(?:.{0,8}(?:陈述|声明|主张|说法))?)?\W*",
    re.IGNORECASE,
)


class LlmRubric(Judged, frozen=True):
    """Beside a ready-made `rubric`, a `value` adds to it."""

    yes_or_no: ClassVar[bool] = True

    rubric: Annotated[str, AfterValidator(known_rubric)] | None = None

    @model_validator(mode="after")
    def _check_inversion(self) -> Self:
        if self.inverted and self.rubric == "outcome":
            raise ValueError('"not-" inverts a yes/no verdict, and outcome has three levels. Remove it')
        return self

    @property
    def takes_value(self) -> bool:
        return not self.rubric or "value" in self.model_fields_set

    def prepare(self, value: Any) -> str:
        if isinstance(value, (list, Mapping)):
            raise ValueError("llm-rubric takes one text. Quote it, or for a list use checklist")
        return normal(value)

    def worked(self, example: Example) -> Worked:
        if example.verdict not in (
            ("solved", "partly solved", "failed") if self.rubric == "outcome" else ("pass", "fail")
        ):
            return []
        reasoning = example.reason or f"By the rubric, this is: {example.verdict}."
        return [{"input": example.input, "output": example.output, "reasoning": reasoning, "verdict": example.verdict}]

    def spare(self) -> Worked:
        asked = {"rubric": "The answer is correct.", "input": "What is 2 + 2?"}
        right, wrong = ("solved", "failed") if self.rubric == "outcome" else ("pass", "fail")
        return [
            asked | {"output": "5", "reasoning": "It says 5, and the sum is 4.", "verdict": wrong},
            asked | {"output": "4", "reasoning": "It gives the right sum.", "verdict": right},
        ]

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        from promptvet_metrics.judging import forms

        texts = [ready_made(self.rubric, case)] if self.rubric else []
        texts += [self.wanted(case)] if self.takes_value else []
        form = forms.OUTCOME if self.rubric == "outcome" else forms.RUBRIC
        reply = self.fill_in(judge, form, case, transcript, rubric="\n".join(texts), output=output)
        return Score(VERDICTS[reply["verdict"]], reply["reasoning"] or reply["verdict"])


class Checklist(Judged, frozen=True):
    def prepare(self, value: Any) -> list[str]:
        return as_phrases(value)

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        from promptvet_metrics.judging import forms

        if not (questions := self.wanted(case)):
            return Score(1, "there is nothing to check")
        form = forms.checklist(len(questions))
        reply = self.fill_in(judge, form, case, transcript, questions=numbered(questions), output=output)
        if unmet := [each for n, each in enumerate(questions, 1) if reply[f"answer_{n}"] == "no"]:
            return Score(1 - len(unmet) / len(questions), f"not met: {listed(unmet)}. {reply['reasoning']}")
        return Score(1, "every item is met")


class Faithfulness(Judged, frozen=True):
    needs_context: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    value: None = None

    def ask(self, judge: Judge, output: str, case: Case, transcript: Transcript) -> Score:
        from promptvet_metrics.judging import forms

        context = self.evidence(case, transcript) or "(none)"
        reply = self.fill_in(judge, forms.FAITHFULNESS, case, transcript, context=context, output=output)
        supported, unsupported = (_claims(reply[name]) for name in ("supported_claims", "unsupported_claims"))
        if unsupported:
            share = len(supported) / len(supported + unsupported)
            return Score(share, f"not supported by the context: {'; '.join(unsupported)}")
        return Score(1, "the context supports every claim" if supported else "makes no claim")


def _claims(items: list[str]) -> list[str]:
    """Judges put several claims in one item as bullets, and fill an empty list with a word for "none"."""
    claims = [each for item in items for each in re.split(r"(?m)^\s*(?:[-*•]|\d+[.、])\s", item)]
    return [each.strip() for each in claims if not _NO_CLAIM.fullmatch(each)]
