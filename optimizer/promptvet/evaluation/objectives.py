"""What the search raises and the confirmation tests."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from promptvet.config.settings import ObjectiveSettings
from promptvet.evaluation.records import Attempt, Evaluation, Outcome
from promptvet_metrics import Case, Metric, Transcript
from promptvet_metrics.metric import read
from promptvet_metrics.text import Equals
from promptvet_metrics.values import SHEET_TRUTHS, normal, truth

FALSE_POSITIVES = "false_positives"
# Saved scores have no reply to read a label from, so they carry it in `data`, under this key.
SAVED_LABEL = "promptvet_saved_label"


def pass_hat_k(outcome: Outcome, k: int) -> float:
    return comb(outcome.passes, k) / comb(len(outcome.attempts), k)


def pass_at_k(outcome: Outcome, k: int) -> float:
    attempts = len(outcome.attempts)
    return 1 - comb(attempts - outcome.passes, k) / comb(attempts, k)


@dataclass(frozen=True)
class Objective:
    """The mean over cases of `score`, `pass_rate` or `pass^k`."""

    name: str

    @property
    def attempts_needed(self) -> int:
        return int(self.name.removeprefix("pass^")) if self.name.startswith("pass^") else 1

    def counts(self, case: Case) -> bool:
        return True

    def point(self, outcome: Outcome) -> float:
        """One case's share in the objective, from 0 to 1."""
        return outcome.score if self.name == "score" else pass_hat_k(outcome, self.attempts_needed)

    def value(self, outcomes: Sequence[Outcome]) -> float | None:
        points = [self.point(outcome) for outcome in outcomes if self.counts(outcome.case)]
        return fmean(points) if points else None

    def gain(self, pairs: Sequence[tuple[Outcome, Outcome]]) -> float:
        before, after = (self.value([pair[side] for pair in pairs]) or 0 for side in (0, 1))
        return round(after - before, 12)

    def vetoes(self, case: Case, attempts: Sequence[Attempt]) -> dict[str, bool]:
        return {}


@dataclass(frozen=True)
class LabelObjective(Objective):
    """Compares what `of` points to with the case's `expected`."""

    of: str
    ignore_case: bool

    def label_text(self, label: Any) -> str:
        """A label as it is compared. A field of `data` may be a boolean, which a sheet spells in many ways."""
        text = normal(label, self.ignore_case)
        is_boolean = text.upper() in SHEET_TRUTHS or (self.of != "output" and truth(text) is not None)
        return normal(truth(text)) if is_boolean else text

    def counts(self, case: Case) -> bool:
        return case.expected is not None

    def given(self, attempts: Sequence[Attempt]) -> list[str | None]:
        return [self._label_in(each.transcript) if each.transcript and each.grade else None for each in attempts]

    def _label_in(self, reply: Transcript) -> str:
        return self.label_text(reply.data[SAVED_LABEL] if SAVED_LABEL in reply.data else read(reply, self.of))

    def point(self, outcome: Outcome) -> float:
        return self.given(outcome.attempts).count(self.label_text(outcome.case.expected)) / len(outcome.attempts)

    def labels(self, outcomes: Sequence[Outcome]) -> list[str]:
        return sorted(
            {self.label_text(outcome.case.expected) for outcome in outcomes if outcome.case.expected is not None}
        )


@dataclass(frozen=True)
class Recall(LabelObjective):
    """Recall of one label. The cap on false positives is a veto on the other cases."""

    label: str

    def counts(self, case: Case) -> bool:
        return case.expected is not None and self.label_text(case.expected) == self.label_text(self.label)

    def labels(self, outcomes: Sequence[Outcome]) -> list[str]:
        return sorted({self.label_text(self.label), *super().labels(outcomes)})

    def vetoes(self, case: Case, attempts: Sequence[Attempt]) -> dict[str, bool]:
        if case.expected is None or self.counts(case):
            return {}
        return {FALSE_POSITIVES: self.label_text(self.label) in self.given(attempts)}


@dataclass(frozen=True)
class MacroF1(LabelObjective):
    """The mean F1 of the expected labels. An output that is none of them is a miss, and adds no class."""

    def value(self, outcomes: Sequence[Outcome]) -> float | None:
        labels = self.labels(outcomes)
        return float(self.of_tallies(self.tally(outcomes, labels))) if labels else None

    def tally(self, outcomes: Sequence[Outcome], labels: list[str]) -> NDArray[np.float64]:
        """Hits, times given and times expected, for each label. Tallies add, so resampling is quick."""
        columns = {label: index for index, label in enumerate(labels)}
        tally = np.zeros((3, len(labels)))
        for outcome in outcomes:
            if self.counts(outcome.case):
                expected = columns[self.label_text(outcome.case.expected)]
                tally[0, expected] += self.point(outcome)
                tally[2, expected] += 1
                for given in self.given(outcome.attempts):
                    if given in columns:
                        tally[1, columns[given]] += 1 / len(outcome.attempts)
        return tally

    @staticmethod
    def of_tallies(tallies: NDArray[np.float64]) -> NDArray[np.float64]:
        hits, given, expected = np.moveaxis(tallies, -2, 0)
        present = expected > 0
        f1 = np.divide(2 * hits, given + expected, out=np.zeros_like(hits), where=present)
        return np.asarray(f1.sum(-1) / present.sum(-1))


def build_objective(settings: ObjectiveSettings, metrics: Iterable[Metric]) -> Objective:
    """Labels match whatever their case if an `equals` metric on the same target says so."""
    loose = any(isinstance(each, Equals) and each.ignore_case and each.of == settings.of for each in metrics)
    if settings.recall:
        return Recall(f"recall of {settings.recall}", settings.of, loose, normal(settings.recall, loose))
    return Objective(settings.mean) if settings.mean else MacroF1("macro-F1", settings.of, loose)


def failures_of(evaluation: Evaluation, objective: Objective) -> list[Outcome]:
    """The answered cases that fall short in their score, a veto or the objective."""
    return [
        each
        for each in sorted(evaluation.answered, key=lambda outcome: outcome.case.id)
        if each.score < 1 or any(each.vetoes.values()) or (objective.counts(each.case) and objective.point(each) < 1)
    ]
