"""Compares two evaluations, case by case."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.records import Evaluation, Outcome, pair_up
from promptvet.notices import Notice
from promptvet_metrics.grading import ROUNDING
from promptvet_metrics.metric import MaxRate, Veto


@dataclass(frozen=True)
class VetoCount:
    """One veto on one set of cases. `cases` are those that it applies to, and `answered` those with no error."""

    name: str
    rule: Veto
    cases: int
    violators: tuple[str, ...]
    baseline_violations: int
    answered: tuple[str, ...]

    @property
    def allowed(self) -> int:
        return allowed_violations(self.rule, self.cases, self.baseline_violations)

    @property
    def broken(self) -> bool:
        return len(self.violators) > self.allowed

    def describe(self, where: Literal["cases", "train", "holdout"]) -> Notice:
        return Notice(
            "veto.over_baseline" if self.rule == "no-worse" else "veto.over_limit",
            veto=self.name,
            violations=len(self.violators),
            cases=self.cases,
            where=Notice(f"veto.{where}"),
            examples=", ".join(self.violators[:3]) + (", …" if len(self.violators) > 3 else ""),
            allowed=self.allowed,
        )


def allowed_violations(rule: Veto, cases: int, baseline_violations: int) -> int:
    if isinstance(rule, MaxRate):
        return math.floor(rule.max_rate * cases + ROUNDING)
    return baseline_violations if rule == "no-worse" else 0


def count_vetoes(rules: Mapping[str, Veto], evaluation: Evaluation, baseline: Evaluation) -> list[VetoCount]:
    """An error where the baseline has none breaks every veto, or crashing would hide a violation."""
    counts = []
    for name, rule in rules.items():
        pairs = [
            (baseline.outcomes[each], outcome)
            for each, outcome in evaluation.outcomes.items()
            if name in outcome.vetoes
        ]
        violators = [new.case.id for old, new in pairs if new.vetoes[name] or (new.error and not old.error)]
        before = sum(old.vetoes.get(name, False) for old, _ in pairs)
        answered = tuple(new.case.id for _, new in pairs if not new.error)
        if pairs:
            counts.append(VetoCount(name, rule, len(pairs), tuple(violators), before, answered))
    return counts


def fixed_and_broken(before: Evaluation, after: Evaluation, objective: Objective) -> tuple[list[str], list[str]]:
    """Ids, of the cases that both have seen. A veto counts before the objective, and that before the score."""

    def standing(outcome: Outcome) -> tuple[float, ...]:
        point = objective.point(outcome) if objective.counts(outcome.case) else 0
        return -sum(outcome.vetoes.values()), point, outcome.score

    pairs = pair_up(before, after.on(sorted(after.outcomes.keys() & before.outcomes.keys())))
    return (
        [old.case.id for old, new in pairs if standing(new) > standing(old)],
        [old.case.id for old, new in pairs if standing(new) < standing(old)],
    )
