"""A stored run's objective, ready to measure its cases again."""

from typing import Any

from promptvet.evaluation.objectives import MacroF1, Objective, Recall
from promptvet.journal.records import Run


def objective_of(run: Run) -> Objective:
    """An early run kept only its name. That is too little for a label objective, so the score stands in."""
    fields: dict[str, Any] = run.objective_fields
    if not fields:
        return Objective(run.objective if run.objective.startswith("pass") else "score")
    kind = Recall if "label" in fields else MacroF1 if "of" in fields else Objective
    return kind(**fields)
