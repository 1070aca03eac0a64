"""promptvet's metrics, usable without the optimiser."""

from promptvet_metrics.grading import Grade, Mark, build_metric, grade
from promptvet_metrics.judges import Judges, Question
from promptvet_metrics.metric import Metric
from promptvet_metrics.records import Case, MetricError, Score, Transcript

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
