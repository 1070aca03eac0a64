"""The baseline file: the saved scores that `eval --save-baseline` writes, and that `--baseline` compares with.

The file is JSON with one line for each case. It holds scores and hashes, but no input or reply. Shortened:

    {"format": 3, "scored_by": {"metrics": "9c1e...", "judge": "4f53..."}, "objective": 0.5, "cases": {
      "late": {"content":"b71a...","score":1.0,"passed":true,"metrics":{"equals":1.0},"fields":"5d02..."},
      "lost": {"content":"03d8...","score":0.0,"passed":false,"metrics":{"equals":0.0},"fields":"e9a4..."}
    }}

This module reads and writes that format, and works out which of a case's fields its score depends on. From
`read_results` on, it rebuilds an `Evaluation` from the lines, so that saved scores can be compared like live results.
The objective is the figure being optimised, and a case's "point", or share, is its contribution to that figure.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from promptvet.cases.fields import OWN_FIELDS, TURN_METRICS_FIELD, Conversation, steps_of
from promptvet.cases.identity import CaseIdentity, expectation_hash
from promptvet.cases.reading import SCORING_FIELDS, root, variables
from promptvet.config.files import parse_json, read_text
from promptvet.config.prompts import Candidate
from promptvet.config.validation import dotted
from promptvet.errors import InputError
from promptvet.evaluation.agents.workspace import WORKSPACE_HASH, files_hashes
from promptvet.evaluation.evaluator import unanswered_attempt
from promptvet.evaluation.objectives import BY_SCORE, SAVED_LABEL, LabelObjective, MacroF1, Objective, pass_hat_k
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation, MetricResult
from promptvet_metrics import Case, Metric
from promptvet_metrics.custom import Python
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.metric import Share
from promptvet_metrics.records import as_text, digest, from_cell, is_empty, normal

FORMAT = 3
# The decimal places of a case's saved figures.
DIGITS = 6
# How many different numbers of attempts `_fewest_attempts` tries.
MAX_ATTEMPTS = 200

AgentFields = list[str] | Literal["any"]
"""The fields of a case that an agent reads, besides the input. The user's own code may read "any"."""


class SavedCase(BaseModel, frozen=True, extra="forbid"):
    """One case's line in the file. Labels are hashed, so that the file quotes no case.

    `content` hashes the case's input and expectations, and `vetoes` names the hard rules that the case violated.

    Format 2 added the next four fields. `point` is saved when the objective is not the mean score. Macro-F1 also needs
    the `expected` label, and the label `given` in each attempt. `added` marks a case from `cases add`.

    Format 3 added `fields`, which hashes whatever else the score depends on, and is None if there is nothing else.
    `workspace` hashes the folder that the agent worked in, if any.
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
    fields: str | None = None
    workspace: str | None = None

    @classmethod
    def of(cls, result: CaseResult, objective: Objective, added: bool = False, fields: str | None = None) -> Self:
        """Returns the line for a result that has no error."""
        line = cls(
            content=result.content,
            score=round(result.score, DIGITS),
            passed=result.passed,
            metrics={name: round(score, DIGITS) for name, score in result.metrics.items()},
            vetoes=result.violations,
            added=added,
            fields=fields,
            workspace=result.attempts[0].data.get(WORKSPACE_HASH),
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

    `model` and `saved_on` are optional. `agent_fields` is from format 3, and describes the agent that was scored.
    """

    format: Literal[1, 2, 3]
    scored_by: dict[str, str] = Field(min_length=1)
    objective: float | None
    model: str | None = None
    saved_on: date | None = None
    agent_fields: AgentFields = []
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

    def without_edited(
        self, cases: Iterable[Case], scoring: Scoring, identity: CaseIdentity, workspaces: Mapping[str, str] = {}
    ) -> Self:
        """Returns the file without the lines of the cases in which a field that the score depends on has changed.

        `workspaces` has, by id, the hash of each workspace whose change counts as well.

        An older format cannot tell, and keeps every line. `unverifiable` lists those that may be out of date.
        """
        if self.format < 3:
            return self
        read = FieldsRead(scoring, identity, self.agent_fields)
        edited = {case.id for case in cases if case.id in self.cases and self.cases[case.id].fields != read.hash(case)}
        edited |= {
            case_id for case_id, line in self.cases.items() if workspaces.get(case_id, line.workspace) != line.workspace
        }
        lines = {case_id: line for case_id, line in self.cases.items() if case_id not in edited}
        return self.model_copy(update={"cases": lines})

    def unverifiable(self, cases: Sequence[Case], scoring: Scoring, identity: CaseIdentity) -> set[str]:
        """Returns the ids of the cases whose saved score depends on a field that an older format has no hash of."""
        if self.format >= 3:
            return set()
        read = FieldsRead.now(scoring, identity, cases)
        return {case.id for case in cases if case.id in self.cases and read.hash(case)}

    def changed_parts(self, fingerprint: Mapping[str, str]) -> list[str]:
        """Returns the names of the scoring settings, such as "metrics", that have changed since the file was saved."""
        return [part for part, saved in self.scored_by.items() if fingerprint.get(part) != saved]


@dataclass(frozen=True)
class FieldsRead:
    """The fields of a case that can change its score, besides those that `expectation_hash` covers.

    They are those that the metrics read and, in `by_agent`, those that the agent read when the score was saved.
    """

    scoring: Scoring
    identity: CaseIdentity
    by_agent: AgentFields

    @classmethod
    def now(cls, scoring: Scoring, identity: CaseIdentity, cases: Iterable[Case]) -> Self:
        """Returns the fields that are read in a run of the experiment as it is now."""
        agent = identity.settings.agent
        if agent.state or (agent.is_own and not agent.recorded):
            return cls(scoring, identity, "any")
        return cls(scoring, identity, sorted({name for case in cases for name in identity.shown(case)}))

    def hash(self, case: Case) -> str | None:
        """Returns a hash of the case's values for these fields, or None if it has none."""
        values = [self._values(step) for step in steps_of(case)]
        if isinstance(case, Conversation):
            turns = [[expectation_hash(turn.case), turn.reference, turn.correction] for turn in case.turns]
            return digest([turns, values], 8)
        # A case that was recorded several times has a row for each, and their number may change.
        return digest(sorted(set(map(digest, values))), 8) if any(values) else None

    def _values(self, step: Case) -> dict[str, str]:
        names = {TURN_METRICS_FIELD, *self._read_by_metrics(self.scoring.metrics_for(step).values(), step)}
        names.update(variables(step, self.identity.settings.cases.columns) if self.by_agent == "any" else self.by_agent)
        values = {name: step.get(name) for name in names if not self._is_covered(name)}
        values["(tests)"] = " ".join(files_hashes(self.scoring.metrics_for(step), step))
        return {name: normal(from_cell(value)) for name, value in values.items() if not is_empty(value)}

    def _read_by_metrics(self, metrics: Iterable[Metric], step: Case) -> Iterator[str]:
        for metric in metrics:
            yield from metric.fields()
            if isinstance(metric, Grounded) and not metric.context:
                yield "context"
            if isinstance(metric, Python):
                # It is handed the whole case.
                yield from step.fields.keys() - {*OWN_FIELDS, *self._recorded_reply}
            if metric.applies(step):
                yield from self._read_by_metrics(metric.inner(step).values(), step)

    @cached_property
    def _recorded_reply(self) -> set[str]:
        """The fields that hold a recorded reply. They are what is under test, so changing them edits no case."""
        settings = self.identity.settings
        if not settings.agent.recorded:
            return set()
        paths = [settings.objective.of, *(metric.of for _, metric in self.scoring.all_metrics())]
        return {root(settings.agent.recorded), "tools_called", *re.findall(r'data\."?(\w+)', " ".join(paths))}

    def _is_covered(self, name: str) -> bool:
        """Returns whether `expectation_hash` covers a field already."""
        settings = self.identity.settings
        columns = settings.cases.columns
        if name in (columns.id, columns.input, columns.expected, settings.goal_field, *settings.cases.attachments):
            return True
        return root(name) in ("id", "input", "expected", *SCORING_FIELDS) or name.casefold().startswith("expected_")


def read_baseline_file(path: Path) -> BaselineFile:
    """Reads a baseline file. Raises InputError if the file is invalid, or was written in a later format."""
    content = parse_json(read_text(path), path)
    try:
        return BaselineFile.model_validate(content)
    except ValidationError as error:
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(Notice("file.newer", path=path)) from None
        first = error.errors()[0]
        cause = f" ({dotted(first['loc'])}: {first['msg']})" if version else ""
        raise InputError(Notice("baseline_file.invalid", path=path, cause=cause)) from None


def read_comparable(path: Path, fingerprint: Mapping[str, str]) -> BaselineFile:
    """Reads a baseline file. Raises InputError if it was scored differently from the experiment's `fingerprint`."""
    file = read_baseline_file(path)
    if changed := file.changed_parts(fingerprint):
        raise InputError(
            Notice(
                "baseline_file.changed", path=path, changes=Notice("input.all", names=changed), advice=save_again(path)
            )
        )
    return file


def save_again(path: Path) -> str:
    """Returns the advice for a file that no longer fits the experiment."""
    return Notice("baseline_file.save_again", path=path)


def saved_lines(
    evaluation: Evaluation, objective: Objective, added: Collection[str] = (), read: FieldsRead | None = None
) -> dict[str, SavedCase]:
    """Returns a line for each case that has no error. `added` are the ids of those from `cases add`."""
    return {
        result.case.id: SavedCase.of(
            result, objective, result.case.id in added, read.hash(result.case) if read else None
        )
        for result in evaluation.sorted().answered
    }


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
            failed: dict[str, object] = {"error": Notice("baseline_file.no_score")}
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
            reason=Notice("baseline_file.saved_score"),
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
