"""How many violations each veto tolerates, and whether an evaluation has more."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from promptvet.evaluation.outcome import Evaluation
from promptvet.results.reasons import Reason, reason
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

    def describe(self, where: Literal["cases", "train", "holdout"]) -> Reason:
        return reason(
            "veto.over_baseline" if self.rule == "no-worse" else "veto.over_limit",
            veto=self.name,
            violations=len(self.violators),
            cases=self.cases,
            where=reason(f"veto.{where}"),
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
