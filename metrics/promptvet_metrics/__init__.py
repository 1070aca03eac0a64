"""promptvet's metrics, usable without the optimiser. A metric scores an agent's answer to one test case, from 0 to 1.

>>> metrics = {"correct": build_metric({"type": "equals"})}
>>> grade(Case(id="1", input="2 + 2?", expected="4"), Transcript(output="4"), metrics).score
1.0
"""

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
