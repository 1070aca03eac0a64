"""The `similar` metric: how close two texts are, by an embedding model."""

from collections.abc import Mapping
from typing import Any

from promptvet_metrics.judging.panel import Judges
from promptvet_metrics.metric import Comparison, Metric, Share
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.values import as_phrases, from_cell, normal, quote


class Similar(Comparison, frozen=True):
    """With a list of texts as `value`, the closest counts."""

    threshold: Share = 0.8

    def prepare(self, value: Any) -> list[str]:
        if isinstance(value, Mapping) or from_cell(value) == []:
            raise ValueError("similar takes a text, or a list of texts. Give one")
        return as_phrases(value) if isinstance(from_cell(value), list) else [normal(value)]

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        if not judges or not judges.cosines:
            raise MetricError("similar needs an embedder. Give the judges their `cosines`")
        wanted = self.wanted(case)
        cosine, closest = max(zip(judges.cosines(normal(target), wanted), wanted, strict=True))
        return Score(min(1, max(0, cosine)), f"has a similarity of {cosine:.2f} to {quote(closest)}")


def embedding_calls(metric: Metric, case: Case) -> int:
    """One for each `similar` that applies: the metric itself, or its checkpoints."""
    if not metric.applies(case):
        return 0
    return isinstance(metric, Similar) + sum(embedding_calls(each, case) for each in metric.inner(case).values())
