"""Which labels are taken for which."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from os.path import commonprefix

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


def shortfall_by_label(
    failures: Sequence[Outcome], answers: Sequence[tuple[str, str]], labels: Mapping[str, str]
) -> dict[str, float]:
    """How often each label was missed, less how often it was given wrongly.

    `answers` are texts with their labels. A wrong output gives the label of the text that it begins most like.
    """
    shortfall = defaultdict[str, float](float)
    for failure in failures:
        shortfall[labels[failure.case.id]] += 1
        output = failure.worst.transcript.output.strip() if failure.worst.transcript else ""
        likeness = [(len(commonprefix([output, answer])), label) for answer, label in answers]  # noqa: RUF071
        given = {label for length, label in likeness if length == max(likeness)[0]}
        for label in given - {labels[failure.case.id]}:
            shortfall[label] -= 1 / len(given)
    return shortfall
