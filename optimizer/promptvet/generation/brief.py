"""All that the generator may know of an experiment. It holds no held-out case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptvet.cases.own_fields import DRAFT, status_of
from promptvet.cases.usual_names import ANSWERS, INPUTS
from promptvet.experiment.cases import Columns
from promptvet.generation.documents import Passage
from promptvet.generation.fields import Fields
from promptvet.stats.sampling import stable_sample
from promptvet_metrics import Case, Metric
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import as_text, is_chinese, is_empty

MOST_EXAMPLES = 15
EXAMPLE_CHARS = 1500


@dataclass(frozen=True)
class Brief:
    prompt: str
    tools: Sequence[Mapping[str, Any]]
    metrics: Mapping[str, Metric]
    fields: Fields
    train: Sequence[Case]
    passages: Sequence[Passage]
    columns: Columns

    @property
    def input_keys(self) -> list[str]:
        """A generator may name a draft's parts as the prompt does, or as is usual, whatever it was asked."""
        return ["input", self.columns.input, *INPUTS]

    @property
    def answer_keys(self) -> list[str]:
        keys = ["expected", self.columns.expected, *ANSWERS, "output"]
        return [each for each in keys if each not in (*self.fields.shown, *self.fields.others)]

    @cached_property
    def reviewed(self) -> list[Case]:
        """A draft is no model for other drafts, and may yet be held out."""
        return [case for case in self.train if status_of(case) != DRAFT]

    @cached_property
    def labels(self) -> list[str]:
        labels = labels_of([case for case in self.reviewed if isinstance(case.expected, str)])
        return sorted(set(labels.values()) - {""})

    @cached_property
    def examples(self) -> list[Case]:
        labels = labels_of(self.reviewed)
        return stable_sample(self.reviewed, MOST_EXAMPLES, lambda case: (labels[case.id],)) if labels else []

    @cached_property
    def is_chinese(self) -> bool:
        others = [case.text for case in self.examples] + [each.text for each in self.passages[:5]]
        return is_chinese(self.prompt or " ".join(others))

    @property
    def language(self) -> str:
        usual = "Chinese" if self.is_chinese else "the language that the prompt is written in"
        return f"{usual}, unless the prompt or the examples show that its users write another"

    def agent(self) -> list[str]:
        """The blocks of a request that tell what the agent is."""
        tools = "\n".join(map(as_text, self.tools))
        return [block("prompt", self.prompt), block("tools", tools)]

    def in_full(self) -> list[str]:
        """With how it is scored, and real cases."""
        metrics = [as_text({"name": name} | _options(each)) for name, each in self.metrics.items()]
        examples = [self._example(number, case) for number, case in enumerate(self.examples, 1)]
        return [*self.agent(), block("metrics", "\n".join(metrics)), block("examples", "\n".join(examples))]

    def _example(self, number: int, case: Case) -> str:
        names = [*self.fields.shown, *self.fields.others, "expected"]
        values = {"input": case.text} | {name: case.get(name) for name in names if not is_empty(case.get(name))}
        cut = {
            k: v if len(as_text(v)) <= EXAMPLE_CHARS else f"{as_text(v)[:EXAMPLE_CHARS]}…" for k, v in values.items()
        }
        return as_text({"example": number} | cut)


def block(name: str, text: str) -> str:
    return f"<{name}>\n{text.strip()}\n</{name}>" if text.strip() else ""


def request(*paragraphs: str) -> str:
    return "\n\n".join(each.strip() for each in paragraphs if each)


def _options(metric: Metric) -> dict[str, Any]:
    """Those that say what is wanted. A judge's worked examples and a function's path do not."""
    return metric.model_dump(mode="json", include={"type", "value", "rubric", "veto", "of"}, exclude_defaults=True)
