"""Objectives: the one figure that the search maximises and the verdict tests.

`build_objective` makes one from the experiment's `objective` key. Most objectives are a mean over cases, and one case's
contribution to that mean is called its "point". `Recall` and `MacroF1` are for classifiers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promptvet.config.settings import ObjectiveSettings
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.metric import read
from promptvet_metrics.records import SHEET_TRUTHS, normal, truth
from promptvet_metrics.text import Equals

# The name of the veto that caps false positives, under a recall objective.
FALSE_POSITIVES = "false_positives"
# Results rebuilt from a baseline file have no reply to read a label from, so they carry it in `data`, under this key.
SAVED_LABEL = "promptvet_saved_label"


def pass_hat_k(passes: int, attempts: int, k: int) -> float:
    """Estimates pass^k, the chance that all of `k` attempts pass, given `passes` out of `attempts`.

    >>> pass_hat_k(passes=3, attempts=4, k=2)
    0.5
    """
    return comb(passes, k) / comb(attempts, k)


def pass_at_k(passes: int, attempts: int, k: int) -> float:
    """Estimates pass@k, the chance that at least one of `k` attempts passes.

    >>> pass_at_k(passes=1, attempts=4, k=2)
    0.5
    """
    return 1 - comb(attempts - passes, k) / comb(attempts, k)


@dataclass(frozen=True)
class Objective:
    """A mean over cases, and the base class of the others. `name` is "score", "pass_rate", or like "pass^3"."""

    name: str

    @property
    def attempts_needed(self) -> int:
        """How many attempts each case must have."""
        return int(self.name.removeprefix("pass^")) if self.name.startswith("pass^") else 1

    def counts(self, case: Case) -> bool:
        """Returns whether a case counts towards the objective."""
        return True

    def point(self, result: CaseResult) -> float:
        """Returns one case's contribution to the objective, from 0 to 1."""
        if self.name == "score":
            return result.score
        return pass_hat_k(result.passes, len(result.attempts), self.attempts_needed)

    def value(self, results: Sequence[CaseResult]) -> float | None:
        """Returns the objective on these results, or None if none of them counts."""
        points = [self.point(result) for result in results if self.counts(result.case)]
        return fmean(points) if points else None

    def vetoes(self, case: Case, attempts: Sequence[Attempt]) -> dict[str, bool]:
        """Returns the objective's own vetoes that apply to a case, and whether each is broken."""
        return {}


BY_SCORE = Objective("score")


@dataclass(frozen=True)
class LabelObjective(Objective):
    """An objective for a classifier, which compares the predicted label with the case's `expected`.

    `of` says where the reply holds the prediction: "output", or a path into the reply's data.
    """

    of: str
    ignore_case: bool

    def label_text(self, label: Any) -> str:
        """Normalises a label for comparison. Booleans get one spelling, since spreadsheets write them in many ways."""
        text = normal(label, self.ignore_case)
        is_boolean = text.upper() in SHEET_TRUTHS or (self.of != "output" and truth(text) is not None)
        return normal(truth(text)) if is_boolean else text

    def counts(self, case: Case) -> bool:
        """Returns whether the case has an expected label."""
        return case.expected is not None

    def given(self, attempts: Sequence[Attempt]) -> list[str | None]:
        """Returns the label that each attempt predicted, or None for an attempt with an error."""
        return [None if attempt.score is None else self._label_in(attempt) for attempt in attempts]

    def point(self, result: CaseResult) -> float:
        """Returns the share of attempts that gave the expected label."""
        return self.given(result.attempts).count(self.label_text(result.case.expected)) / len(result.attempts)

    def labels(self, results: Sequence[CaseResult]) -> list[str]:
        """Returns the labels that these cases expect, in order."""
        return sorted({self.label_text(result.case.expected) for result in results if result.case.expected is not None})

    def _label_in(self, attempt: Attempt) -> str | None:
        if SAVED_LABEL in attempt.data:
            return self.label_text(attempt.data[SAVED_LABEL])
        if attempt.output is None:
            return None
        return self.label_text(read(Transcript(attempt.output, attempt.messages, attempt.data), self.of))


@dataclass(frozen=True)
class Recall(LabelObjective):
    """The recall of one label. The cap on false positives is a veto on the other cases."""

    label: str

    def counts(self, case: Case) -> bool:
        """Returns whether the case expects the target label."""
        return case.expected is not None and self.label_text(case.expected) == self.label_text(self.label)

    def labels(self, results: Sequence[CaseResult]) -> list[str]:
        """Returns the labels that these cases expect, together with the target label."""
        return sorted({self.label_text(self.label), *super().labels(results)})

    def vetoes(self, case: Case, attempts: Sequence[Attempt]) -> dict[str, bool]:
        """Returns the false-positives veto for a case that expects another label: True if the target was predicted."""
        if case.expected is None or self.counts(case):
            return {}
        return {FALSE_POSITIVES: self.label_text(self.label) in self.given(attempts)}


@dataclass(frozen=True)
class MacroF1(LabelObjective):
    """The mean F1 over the expected labels. Any other output is a miss, and does not become a new class."""

    def value(self, results: Sequence[CaseResult]) -> float | None:
        """Returns macro-F1 on these results, or None if none has an expected label."""
        labels = self.labels(results)
        return float(self.of_tallies(self.tally(results, labels))) if labels else None

    def tally(self, results: Sequence[CaseResult], labels: list[str]) -> NDArray[np.float64]:
        """Returns an array with a column for each label, and three rows: true positives, predicted and expected.

        Each case has a weight of 1, shared among its attempts. Tallies can be summed, which makes the bootstrap fast.
        """
        columns = {label: index for index, label in enumerate(labels)}
        tally = np.zeros((3, len(labels)))
        # Each row is a view, so adding to it fills in `tally`.
        true_positives, times_predicted, times_expected = tally
        for result in results:
            if self.counts(result.case):
                expected = columns[self.label_text(result.case.expected)]
                true_positives[expected] += self.point(result)
                times_expected[expected] += 1
                for given in self.given(result.attempts):
                    if given in columns:
                        times_predicted[columns[given]] += 1 / len(result.attempts)
        return tally

    @staticmethod
    def of_tallies(tallies: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns the macro-F1 of a tally, or of each in an array of them."""
        hits, given, expected = np.moveaxis(tallies, -2, 0)
        present = expected > 0
        f1 = np.divide(2 * hits, given + expected, out=np.zeros_like(hits), where=present)
        return np.asarray(f1.sum(-1) / present.sum(-1))


def build_objective(settings: ObjectiveSettings, metrics: Iterable[Metric]) -> Objective:
    """Returns the experiment's objective. Labels ignore case if an `equals` metric on the same target does."""
    ignore_case = any(
        isinstance(metric, Equals) and metric.ignore_case and metric.of == settings.of for metric in metrics
    )
    if settings.recall:
        return Recall(f"recall of {settings.recall}", settings.of, ignore_case, normal(settings.recall, ignore_case))
    return Objective(settings.mean) if settings.mean else MacroF1("macro-F1", settings.of, ignore_case)


def failures_of(evaluation: Evaluation, objective: Objective) -> list[CaseResult]:
    """Returns the answered cases that fall short in their score, a veto or the objective, in the order of their ids."""

    def falls_short(result: CaseResult) -> bool:
        if result.score < 1 or any(result.vetoes.values()):
            return True
        return objective.counts(result.case) and objective.point(result) < 1

    return [result for result in evaluation.sorted().answered if falls_short(result)]
