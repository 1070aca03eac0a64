"""Every case that changed or fails, with the worst first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Outcome
from promptvet.journal.objective import objective_of
from promptvet.journal.records import Run
from promptvet.reporting.compared import Compared, Split
from promptvet.results import CaseResult, EvalResult
from promptvet.results.attempts import attempts_by_id
from promptvet.verdict.evidence import as_attempt
from promptvet_metrics import Case

DIRECTIONS = ("worse", "broken", "better", "moved", "failing", "passing")
# As many as the verdict rounds a difference to.
DIGITS = 12


@dataclass(frozen=True)
class Answers:
    """One version's attempts at one case, the worst first. `point` is its share in the objective, if it counts."""

    attempts: list[CaseResult]
    score: float
    point: float | None
    metrics: dict[str, float]
    failed: list[str]
    vetoes: list[str]

    @property
    def worst(self) -> CaseResult:
        return self.attempts[0]

    @property
    def passes(self) -> int:
        return sum(bool(each.passed) for each in self.attempts)

    @property
    def distinct(self) -> list[CaseResult]:
        """Of attempts with the same answer and the same faults, the first."""
        found: dict[object, CaseResult] = {}
        for each in self.attempts:
            found.setdefault((each.output, str(each.messages), each.why, *each.vetoes), each)
        return list(found.values())


@dataclass(frozen=True)
class Row:
    """`vetoes` are those that it counts against."""

    split: str
    before: Answers | None
    after: Answers
    vetoes: list[str]
    flags: list[str]
    is_newly_failing: bool
    is_generated: bool

    @property
    def id(self) -> str:
        return self.after.worst.id

    @property
    def change(self) -> float:
        """In the objective, as the verdict counts it: where the old version has an error, it is a tie."""
        old, new = self.before, self.after
        if not old or old.worst.error or old.point is None or new.point is None:
            return 0
        return round(new.point - old.point, DIGITS)

    @property
    def moves(self) -> dict[str, float]:
        """How much each metric changed, if it did."""
        old, new = self.before.metrics if self.before else {}, self.after.metrics
        return {name: by for name in new if name in old and (by := round(new[name] - old[name], DIGITS))}

    @property
    def direction(self) -> str:
        old, new = self.before, self.after
        if self.change:
            return "better" if self.change > 0 else "worse"
        if self.is_newly_failing:
            return "broken"
        if old and (self.moves or old.vetoes != new.vetoes or bool(old.worst.error) != bool(new.worst.error)):
            return "moved"
        return "failing" if new.failed or self.vetoes or new.passes < len(new.attempts) else "passing"

    @property
    def metrics_to_explain(self) -> set[str]:
        return {*self.after.failed, *self.moves, *(self.before.failed if self.before else ())}


def case_list(run: Run, compared: Compared) -> list[Row]:
    rows = [row for split in compared.splits for row in _rows(run, split) if row.direction != "passing" or row.flags]
    return sorted(
        rows, key=lambda row: (not row.vetoes, DIRECTIONS.index(row.direction), row.split != "holdout", row.change)
    )


def _rows(run: Run, split: Split) -> Iterator[Row]:
    objective, earlier = objective_of(run), attempts_by_id(split.before.cases if split.before else [])
    breaches = run.findings.decision.breaches if run.findings else []
    breached = {each.veto for each in breaches if each.held_out == (split.name == "holdout")}
    newly_failing = set(run.result.newly_failing if isinstance(run.result, EvalResult) else ())
    held_out, look = set(run.held_out), run.findings and run.findings.look
    generated = set(look.generated if look and split.name == "holdout" else ())
    for name, attempts in attempts_by_id(split.after.cases).items():
        old, new = _answers(earlier[name], objective) if name in earlier else None, _answers(attempts, objective)
        row = Row(split.name, old, new, new.vetoes, list(_flags(old, new)), name in newly_failing, name in generated)
        if old and new.worst.error and not old.worst.error:
            # The verdict counts a new error against every veto.
            row = replace(row, vetoes=sorted({*new.vetoes, *breached}))
        if held_out:
            row = replace(row, split="holdout" if name in held_out else "train")
        yield row


def _answers(attempts: Sequence[CaseResult], objective: Objective) -> Answers:
    case = Case(attempts[0].id, attempts[0].input, attempts[0].expected)
    outcome = Outcome(case, tuple(map(as_attempt, attempts)), {})
    marks = [(name, mark) for each in attempts for name, mark in each.metrics.items()]
    of_objective = [name for name, is_broken in objective.vetoes(case, outcome.attempts).items() if is_broken]
    return Answers(
        attempts=sorted(attempts, key=lambda a: (not a.error, not a.vetoes, bool(a.passed), a.score or 0)),
        score=outcome.score,
        point=objective.point(outcome) if objective.counts(case) else None,
        metrics={name: fmean(mark.score for each, mark in marks if each == name) for name in dict(marks)},
        failed=list(dict.fromkeys(name for name, mark in marks if not mark.passed)),
        vetoes=sorted({*of_objective, *(name for each in attempts for name in each.vetoes)}),
    )


def _flags(old: Answers | None, new: Answers) -> Iterator[str]:
    if new.worst.error:
        yield "error"
    elif 0 < new.passes < len(new.attempts):
        yield "flaky"
    if any(each.out_of_turns for each in new.attempts):
        yield "out_of_turns"
    elif any(each.truncated for each in new.attempts):
        yield "truncated"
    # Saved scores come with no answer to compare.
    if old and old.worst.output and old.score == new.score and old.worst.output != new.worst.output:
        yield "reworded"
