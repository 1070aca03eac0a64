"""The baseline file: the saved scores that `eval --save-baseline` writes, and that `--baseline` compares with.

The file is JSON with one line for each case. It holds scores and hashes, but no input or reply. Shortened:

    {"format": 2, "scored_by": {"metrics": "9c1e...", "judge": "4f53..."}, "objective": 0.5, "cases": {
      "late": {"content":"b71a...","score":1.0,"passed":true,"metrics":{"equals":1.0}},
      "lost": {"content":"03d8...","score":0.0,"passed":false,"metrics":{"equals":0.0}}
    }}

The first half of this module reads and writes that format. The second, from `read_results` on, rebuilds an `Evaluation`
from the lines, so that saved scores can be compared like live results. The objective is the figure being optimised, and
a case's "point", or share, is its contribution to that figure.
"""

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
# The decimal places of a case's saved figures.
DIGITS = 6
# How many different numbers of attempts `_fewest_attempts` tries.
MAX_ATTEMPTS = 200


class SavedCase(BaseModel, frozen=True, extra="forbid"):
    """One case's line in the file. Labels are hashed, so that the file quotes no case.

    `content` hashes the case's input and expectations, and `vetoes` names the hard rules that the case violated.

    Format 2 added the last four fields. `point` is saved when the objective is not the mean score. Macro-F1 also needs
    the `expected` label, and the label `given` in each attempt. `added` marks a case from `cases add`.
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
        """Returns the line with `point` and `given` estimated, by assuming that only a passing case was right."""
        label = objective.label_text(case.expected) if isinstance(objective, LabelObjective) else None
        given = [_label_hash(label) if self.passed else ""]
        return self.model_copy(update={"point": float(self.passed), "given": given})


class BaselineFile(BaseModel, frozen=True, extra="forbid"):
    """The whole file. `scored_by` hashes the parts of the experiment that give a score its meaning.

    `model` and `saved_on` are optional.
    """

    format: Literal[1, 2]
    scored_by: dict[str, str] = Field(min_length=1)
    objective: float | None
    model: str | None = None
    saved_on: date | None = None
    cases: dict[str, SavedCase]

    def text(self) -> str:
        """Returns the file's JSON, with a line for each case, so that a diff shows which changed."""
        # `as_text` leaves a bare string unquoted, so each id is dumped in a list, and the brackets are cut off.
        lines = [
            f"  {as_text([case_id])[1:-1]}: {saved.model_dump_json(exclude_defaults=True)}"
            for case_id, saved in self.cases.items()
        ]
        head = as_text(self.model_dump(mode="json", exclude={"cases"}, exclude_defaults=True)).removesuffix("}")
        return head + ', "cases": {\n' + ",\n".join(lines) + "\n}}\n"

    def lines_for(self, cases: Iterable[Case]) -> dict[str, SavedCase]:
        """Returns the lines of these cases, skipping any case whose input or expectation has changed since."""
        return {
            case.id: self.cases[case.id]
            for case in cases
            if case.id in self.cases and self.cases[case.id].content == expectation_hash(case)
        }

    def changed_parts(self, fingerprint: Mapping[str, str]) -> list[str]:
        """Returns the names of the scoring settings, such as "metrics", that have changed since the file was saved."""
        return [part for part, saved in self.scored_by.items() if fingerprint.get(part) != saved]


def read_baseline_file(path: Path) -> BaselineFile:
    """Reads a baseline file. Raises InputError if the file is invalid, or was written in a later format."""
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
    """Reads a baseline file. Raises InputError if it was scored differently from the experiment's `fingerprint`."""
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
    """Rebuilds an evaluation of these cases from saved lines. Its attempts have scores but no replies.

    A case with no line gets an error, which makes it a tie in any comparison. Where `SavedCase.lacks_share` is true,
    the caller must first replace the line with `SavedCase.estimated`.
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
    """Returns (passed, label) for each of the fewest attempts that reproduce the line's point.

    The file does not store attempts, but objectives are computed from them. `labels` maps a hash back to its label.
    """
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
    """Returns the fewest (hits, misses) whose pass^k rounds to `point`, or else the pair that comes closest.

    >>> _fewest_attempts(0.75, k=1)
    (3, 1)
    """
    closest = (1.0, k, 0)  # Distance from `point`, hits, misses.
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
    """Returns a copy of `blank` for each outcome, filled in with the line's scores."""
    metrics = {
        name: MetricResult(
            score=score,
            passed=score >= scoring.metric_by_name[name].threshold and name not in line.vetoes,
            reason="a saved score",
            judges={},
        )
        for name, score in line.metrics.items()
        if name in scoring.metric_by_name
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
