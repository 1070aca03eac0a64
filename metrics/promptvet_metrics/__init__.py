"""promptvet's metrics, usable without the optimiser."""

from promptvet_metrics.grading import Grade, Mark, grade
from promptvet_metrics.judges import Judges, Question
from promptvet_metrics.metric import Metric
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.registry import build_metric

__all__ = [
    "Case",
    "Grade",
    "Judges",
    "Mark",
    "Metric",
    "MetricError",
    "Question",
    "Score",
    "Transcript",
    "build_metric",
    "grade",
]
