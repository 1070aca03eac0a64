"""The file of saved scores that `eval --save-baseline` writes, and `--baseline` compares with."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import cache
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from promptvet.cases.identity import CaseIdentity, expectation_hash
from promptvet.config.files import parse_json, read_text
from promptvet.config.prompts import Candidate
from promptvet.config.validation import dotted
from promptvet.errors import InputError
from promptvet.evaluation.evaluator import unanswered_attempt
from promptvet.evaluation.objectives import BY_SCORE, SAVED_LABEL, LabelObjective, MacroF1, Objective, pass_hat_k
from promptvet.evaluation.scoring import Scoring
from promptvet.records import Attempt, CaseResult, Evaluation, MetricResult
from promptvet_metrics import Case
from promptvet_metrics.metric import Share
from promptvet_metrics.records import as_text, digest

FORMAT = 2
DIGITS = 6
MAX_ATTEMPTS = 200


class SavedCase(BaseModel, frozen=True, extra="forbid"):
    """One line of the file. It quotes no case, so labels are hashed.

    `point` is the case's share in an objective other than the score. Macro-F1 also needs the `expected` label, and the
    one `given` in each attempt. `added` marks a case from `cases add`. Format 1 has none of these four.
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

    @classmethod
    def of(cls, result: CaseResult, objective: Objective, added: bool = False) -> Self:
        """Returns the line for a result that has no error."""
        line = cls(
            content=result.content,
            score=round(result.score, DIGITS),
            passed=result.passed,
            metrics={name: round(score, DIGITS) for name, score in result.metrics.items()},
            vetoes=result.violations,
            added=added,
        )
        if objective == BY_SCORE or not objective.counts(result.case):
            return line
        line = line.model_copy(update={"point": round(objective.point(result), DIGITS)})
        if not isinstance(objective, MacroF1):
            return line
        expected = _label_hash(objective.label_text(result.case.expected))
        given = [_label_hash(label) for label in objective.given(result.attempts)]
        return line.model_copy(update={"expected": expected, "given": given})

    def lacks_share(self, case: Case, objective: Objective) -> bool:
        """Returns whether the objective needs a figure that the line does not have, as in a file of format 1."""
        if objective == BY_SCORE or not objective.counts(case):
            return False
        return not self.given if isinstance(objective, MacroF1) else self.point is None

    def estimated(self, case: Case, objective: Objective) -> Self:
        """Returns the line with an estimate of its share in the objective: a case that passed gave the right label."""
        label = objective.label_text(case.expected) if isinstance(objective, LabelObjective) else None
        given = [_label_hash(label) if self.passed else ""]
        return self.model_copy(update={"point": float(self.passed), "given": given})


class BaselineFile(BaseModel, frozen=True, extra="forbid"):
    """The whole file. `scored_by` hashes the parts of the experiment that give a score its meaning.

    A file need not say which `model` the scores are of, or when they were saved.
    """

    format: Literal[1, 2]
    scored_by: dict[str, str] = Field(min_length=1)
    objective: float | None
    model: str | None = None
    saved_on: date | None = None
    cases: dict[str, SavedCase]

    def text(self) -> str:
        """Returns the file's JSON, with a line for each case, so that a diff shows which changed."""
        lines = [
            f"  {as_text([case_id])[1:-1]}: {saved.model_dump_json(exclude_defaults=True)}"
            for case_id, saved in self.cases.items()
        ]
        head = as_text(self.model_dump(mode="json", exclude={"cases"}, exclude_defaults=True)).removesuffix("}")
        return head + ', "cases": {\n' + ",\n".join(lines) + "\n}}\n"

    def lines_for(self, cases: Iterable[Case]) -> dict[str, SavedCase]:
        """Returns the lines of these cases. One whose input or expectation has changed since has none."""
        return {
            case.id: self.cases[case.id]
            for case in cases
            if case.id in self.cases and self.cases[case.id].content == expectation_hash(case)
        }

    def changed_parts(self, fingerprint: Mapping[str, str]) -> list[str]:
        """Returns the parts of the experiment that give these scores another meaning than today's."""
        return [part for part, saved in self.scored_by.items() if fingerprint.get(part) != saved]


def read_baseline_file(path: Path) -> BaselineFile:
    """Reads a baseline file. Raises InputError if it is none, or is of a later format."""
    content = parse_json(read_text(path), path)
    try:
        return BaselineFile.model_validate(content)
    except ValidationError as error:
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(f"{path}: a newer promptvet wrote it. Upgrade promptvet.") from None
        first = error.errors()[0]
        cause = f" ({dotted(first['loc'])}: {first['msg']})" if version else ""
        advice = "Name one that `eval --save-baseline` wrote"
        raise InputError(f"{path}: is not a baseline file{cause}. {advice}.") from None


def read_comparable(path: Path, fingerprint: Mapping[str, str]) -> BaselineFile:
    """Reads a baseline file. Raises InputError if its scores mean something other than this experiment's."""
    file = read_baseline_file(path)
    if changed := file.changed_parts(fingerprint):
        raise InputError(f"{path}: {' and '.join(changed)} changed since it was saved. {save_again(path)}.")
    return file


def save_again(path: Path) -> str:
    """Returns the advice for a file that no longer fits the experiment."""
    return f"Run the accepted prompt with `--save-baseline {path}` again"


def saved_lines(evaluation: Evaluation, objective: Objective, added: Collection[str] = ()) -> dict[str, SavedCase]:
    """Returns a line for each case that has no error. `added` are the ids of those from `cases add`."""
    answered = evaluation.sorted().answered
    return {result.case.id: SavedCase.of(result, objective, result.case.id in added) for result in answered}


def read_results(
    lines: Mapping[str, SavedCase], cases: Collection[Case], scoring: Scoring, identity: CaseIdentity, name: str = ""
) -> Evaluation:
    """Returns saved scores as an evaluation of these cases, whose attempts have scores but no replies.

    A case with no line has an error, and so is a tie in any comparison. No line may lack its share in the objective.
    """
    objective = scoring.objective
    labels = {}
    if isinstance(objective, MacroF1):
        labels = {_label_hash(text): text for text in (objective.label_text(case.expected) for case in cases)}
    results = {}
    for case in cases:
        blank = unanswered_attempt(case, 0, identity)
        if case.id in lines:
            attempts = _attempts(blank, lines[case.id], _outcomes(lines[case.id], case, objective, labels), scoring)
        else:
            numbers = range(objective.attempts_needed)
            failed: dict[str, object] = {"error": "has no saved score"}
            attempts = [blank.model_copy(update=failed | {"attempt": number}) for number in numbers]
        results[case.id] = scoring.case_result(case, attempts)
    return Evaluation(Candidate({}, name), results)


def _outcomes(
    line: SavedCase, case: Case, objective: Objective, labels: Mapping[str, str]
) -> Sequence[tuple[bool, str | None]]:
    """Returns whether each attempt passed, and the label that it gave, for the fewest attempts that fit the line."""
    if objective == BY_SCORE or not objective.counts(case):
        return [(line.passed, None)]
    if isinstance(objective, MacroF1):
        return [(line.passed, labels.get(hashed, "")) for hashed in line.given]
    hits, misses = _fewest_attempts(line.point or 0, objective.attempts_needed)
    if isinstance(objective, LabelObjective):
        return [(line.passed, objective.label_text(case.expected))] * hits + [(line.passed, "")] * misses
    return [(True, None)] * hits + [(False, None)] * misses


@cache
def _fewest_attempts(point: float, k: int) -> tuple[int, int]:
    """Returns the fewest hits and misses whose pass^k rounds to `point`, or else those that come closest."""
    closest = (1.0, k, 0)
    for attempts in range(k, MAX_ATTEMPTS + k):
        for hits in range(attempts + 1):
            share = round(pass_hat_k(hits, attempts, k), DIGITS)
            if share == point:
                return hits, attempts - hits
            closest = min(closest, (abs(share - point), hits, attempts - hits))
    return closest[1:]


def _attempts(
    blank: Attempt, line: SavedCase, outcomes: Sequence[tuple[bool, str | None]], scoring: Scoring
) -> list[Attempt]:
    metrics = {
        name: MetricResult(
            score=score,
            passed=score >= scoring.names[name].threshold and name not in line.vetoes,
            reason="a saved score",
            judges={},
        )
        for name, score in line.metrics.items()
        if name in scoring.names
    }
    attempts = []
    for number, (passed, label) in enumerate(outcomes):
        fields = {"attempt": number, "score": line.score, "passed": passed, "metrics": metrics, "vetoes": line.vetoes}
        if label is not None:
            fields |= {"output": "", "data": {SAVED_LABEL: label}}
        attempts.append(blank.model_copy(update=fields))
    return attempts


def _label_hash(label: str | None) -> str:
    return digest(label, 8)
