"""The file of saved scores that `--baseline` compares with."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from promptvet.config.files import parse_json, read_text
from promptvet.config.validation import dotted
from promptvet.errors import InputError
from promptvet.evaluation.objectives import MacroF1, Objective
from promptvet.evaluation.records import Attempt, Outcome
from promptvet.hashing import digest
from promptvet.results import CaseResult, attempts_by_id
from promptvet_metrics import Case, Grade, Transcript
from promptvet_metrics.metric import Share
from promptvet_metrics.values import as_text

BY_SCORE = Objective("score")
DIGITS = 6


class Standing(BaseModel, frozen=True, extra="forbid"):
    """One case over its attempts. Baseline files hold these, so labels are hashed: those files quote no case.

    `point` is its share in an objective other than the score. Macro-F1 also needs the `expected` label, and the one
    `given` in each attempt. `added` marks a case from `cases add`.
    """

    content: str
    score: Share
    passed: bool
    metrics: dict[str, Share]
    vetoes: list[str] = []
    point: Share | None = None
    expected: str | None = None
    given: list[str] = []
    added: bool = False

    def by_passing(self, expected: str | None) -> "Standing":
        """With an estimate of its share in the objective: a case that passed gave the right label."""
        given = [expected if self.passed and expected else ""]
        return self.model_copy(update={"point": float(self.passed), "expected": expected, "given": given})

    def as_labelled(self) -> Outcome:
        """With only the labels, for macro-F1."""
        grade = Grade(self.score, self.passed, {}, ())
        return Outcome(Case("", "", self.expected), tuple(Attempt(Transcript(each), grade) for each in self.given), {})


def standings(
    cases: Iterable[CaseResult], objective: Objective = BY_SCORE, added: Collection[str] = ()
) -> dict[str, Standing]:
    """Of the cases with no error."""
    return {
        name: Standing(
            content=attempts[0].content,
            score=round(fmean(each.score or 0 for each in attempts), DIGITS),
            passed=all(each.passed for each in attempts),
            metrics={
                metric: round(fmean(each.metrics[metric].score for each in attempts if metric in each.metrics), DIGITS)
                for metric in {metric: None for each in attempts for metric in each.metrics}
            },
            vetoes=sorted({veto for each in attempts for veto in each.vetoes}),
            added=name in added,
            **_share_in(objective, attempts),
        )
        for name, attempts in attempts_by_id(cases).items()
        if not any(each.error for each in attempts)
    }


def _share_in(objective: Objective, results: Sequence[CaseResult]) -> dict[str, Any]:
    if objective == BY_SCORE or not objective.counts(case := Case("", "", results[0].expected)):
        return {}
    attempts = tuple(
        Attempt(Transcript(each.output or "", each.messages, each.data), Grade(0, bool(each.passed), {}, ()))
        for each in results
    )
    point = round(objective.point(Outcome(case, attempts, {})), DIGITS)
    if not isinstance(objective, MacroF1):
        return {"point": point}
    expected, *given = (digest(each, 8) for each in (objective.label_text(case.expected), *objective.given(attempts)))
    return {"point": point, "expected": expected, "given": given}


FORMAT = 2


class Baseline(BaseModel, frozen=True, extra="forbid"):
    """`scored_by` hashes the parts of the experiment that give a score its meaning.

    Format 1 differs only in that its cases lack `point`, `expected`, `given` and `added`. Early files do not
    say which `model` the scores are of, or when they were saved.
    """

    format: Literal[1, 2]
    scored_by: dict[str, str] = Field(min_length=1)
    objective: float | None
    model: str | None = None
    saved_on: date | None = None
    cases: dict[str, Standing]

    def text(self) -> str:
        """A line for each case, so that a diff shows which changed."""
        cases = ",\n".join(
            f"  {as_text([k])[1:-1]}: {v.model_dump_json(exclude_defaults=True)}" for k, v in self.cases.items()
        )
        head = as_text(self.model_dump(mode="json", exclude={"cases"}, exclude_defaults=True)).removesuffix("}")
        return f'{head}, "cases": {{\n{cases}\n}}}}\n'


def read_baseline_file(path: Path) -> Baseline:
    content = parse_json(read_text(path), path)
    try:
        return Baseline.model_validate(content)
    except ValidationError as error:
        version, first = content.get("format") if isinstance(content, dict) else None, error.errors()[0]
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path}: a newer promptvet wrote it. Upgrade promptvet.") from None
        cause = f" ({dotted(first['loc'])}: {first['msg']})" if version else ""
        advice = "Name one that `eval --save-baseline` wrote"
        raise InputError(f"{path}: is not a baseline file{cause}. {advice}.") from None


def read_comparable(path: Path, fingerprint: Mapping[str, str]) -> Baseline:
    """Raises InputError if its scores mean something else than this experiment's."""
    baseline = read_baseline_file(path)
    if changed := [part for part, saved in baseline.scored_by.items() if fingerprint.get(part) != saved]:
        raise InputError(f"{path}: {' and '.join(changed)} changed since it was saved. {save_again(path)}.")
    return baseline


def save_again(path: Path) -> str:
    return f"Run the accepted prompt with `--save-baseline {path}` again"
