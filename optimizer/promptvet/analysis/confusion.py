"""Which labels are taken for which."""

from collections import Counter
from collections.abc import Sequence

from promptvet.evaluation.objectives import LabelObjective
from promptvet.evaluation.outcome import Outcome

NO_LABEL = "(no label)"


def confusion(objective: LabelObjective, outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]]:
    """Counts attempts by expected label, then by given label."""
    table: dict[str, Counter[str]] = {label: Counter() for label in objective.labels(outcomes)}
    for outcome in outcomes:
        if outcome.case.expected is not None:
            given = [each if each in table else NO_LABEL for each in objective.given(outcome.attempts)]
            table[objective.label_text(outcome.case.expected)].update(given)
    return {label: dict(sorted(row.items())) for label, row in table.items()}
