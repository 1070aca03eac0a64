"""A DSPy program that triages bug reports in two steps. It knows nothing of promptvet."""

import os
from typing import Literal

import dspy

os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or DSPy downloads a price list

dspy.configure(
    lm=dspy.LM(
        "hosted_vllm/qwen2.5:14b",  # the prefix is DSPy's for any OpenAI-compatible server
        api_base=os.getenv("OPENAI_BASE_URL", "http://localhost:11434/v1"),
        api_key=os.getenv("OPENAI_API_KEY", "none"),
    )
)


class Summarise(dspy.Signature):
    """Summarise the bug report."""

    report: str = dspy.InputField()
    summary: str = dspy.OutputField()


class Prioritise(dspy.Signature):
    """Give the bug a priority."""

    summary: str = dspy.InputField()
    priority: Literal["high", "medium", "low"] = dspy.OutputField(desc="How soon to fix it.")


class Triage(dspy.Module):
    def __init__(self) -> None:
        super().__init__()
        self.summarise = dspy.Predict(Summarise)
        self.prioritise = dspy.Predict(Prioritise)

    def forward(self, report: str) -> dspy.Prediction:
        summary = self.summarise(report=report).summary
        return dspy.Prediction(summary=summary, priority=self.prioritise(summary=summary).priority)


triage = Triage()
