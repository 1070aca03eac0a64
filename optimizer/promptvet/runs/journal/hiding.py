"""Removes the text of held-out cases from a run, before any of it is printed or written outside the journal.

Whoever has read a held-out case can write a rule for it, and the case then proves nothing. So a hidden case keeps its
id and its scores, and loses its input, its fields, its expected answer, the replies and the reasons. `Run.visible`
applies this to a whole run.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import Summary
from promptvet_metrics.records import normal


@dataclass(frozen=True)
class HiddenCases:
    """The cases that a run must not show, by their `ids`.

    `results` has the run's result on each hidden case, and `others` on every other case. They are needed because the
    name of a slice or a label is only a class if several cases have it. If a single hidden case has it, it is that
    case's own text.
    """

    ids: Collection[str]
    results: Sequence[CaseResult]
    others: Sequence[CaseResult]

    def attempts(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        """Returns the attempts, without text at the hidden cases."""
        return [attempt.without_text() if attempt.id in self.ids else attempt for attempt in attempts]

    def evaluation(self, evaluation: Evaluation) -> Evaluation:
        """Returns the evaluation, without text at the hidden cases."""
        results = dict(evaluation.results)
        for case_id, result in evaluation.results.items():
            if case_id in self.ids:
                results[case_id] = CaseResult.from_attempts(self.attempts(result.attempts), result.vetoes)
        return Evaluation(evaluation.candidate, results)

    def summary(self, summary: Summary) -> Summary:
        """Returns the same figures, with a number for each slice's value or label that is a hidden case's own."""
        slices = {}
        for field, by_value in summary.slices.items():
            names = _stand_ins([value for value in by_value if f"{field} = {value}" in self.private_slices])
            slices[field] = {names.get(value, value): scores for value, scores in by_value.items()}
        confusion = summary.confusion
        if confusion:
            private = self._private(lambda result: [normal(result.case.expected, ignore_case=True)])
            names = _stand_ins([label for label in confusion if normal(label, ignore_case=True) in private])
            confusion = {
                names.get(expected, expected): {names.get(given, given): count for given, count in row.items()}
                for expected, row in confusion.items()
            }
        return summary.model_copy(update={"slices": slices, "confusion": confusion})

    @cached_property
    def private_slices(self) -> set[str]:
        """The slices, named as in "city = Oslo", that would give away a hidden case's field."""
        return self._private(lambda result: [f"{field} = {value}" for field, value in result.worst.slices.items()])

    def _private(self, names_of: Callable[[CaseResult], list[str]]) -> set[str]:
        """Returns the names that only one hidden case has, or one group of related cases, and no other case."""
        groups = defaultdict(set)
        for result in self.results:
            for name in names_of(result):
                groups[name].add(result.group)
        private = {name for name, having in groups.items() if len(having) == 1}
        return private.difference(name for result in self.others for name in names_of(result)) if private else private


def is_hidden(attempt: Attempt) -> bool:
    """Returns whether an attempt has no text, as after `Attempt.without_text`."""
    return attempt.output is None and attempt == attempt.without_text()


def why_it_failed(attempt: Attempt) -> str:
    """Returns `Attempt.why`. A hidden attempt has no reasons, so it names the metrics that it failed."""
    failed = [name for name, metric in attempt.metrics.items() if not metric.passed]
    if failed and attempt.passed is False and is_hidden(attempt):
        return Notice("phrase.held_out_failure", metrics=", ".join(failed))
    return attempt.why


def _stand_ins(names: Sequence[str]) -> dict[str, str]:
    return {name: f"(hidden {number})" for number, name in enumerate(names, 1)}
