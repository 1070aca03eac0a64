"""The review page's three queues: drafts to approve, suspect labels to check, and answers to label."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Protocol

from promptvet.cases.editing import Changes
from promptvet.cases.fields import APPROVED, CHECKED, DOUBT, DRAFT, KIND, REJECTED, STATUS, TESTS, status_of
from promptvet.cases.formats import Layout
from promptvet.cases.writing import write_rows
from promptvet.errors import Problems
from promptvet.evaluation.calibration import labels as sheet
from promptvet.evaluation.calibration.labels import Asked, LabelReader, meaning
from promptvet.outputs.review.fields import (
    EXPECTATIONS,
    Card,
    Field,
    Listing,
    QueueItem,
    ReviewDecision,
    Slot,
    changes_from,
    keys_of,
    said_in,
    shown,
    slots_of,
)
from promptvet.outputs.review.row_file import RowFile
from promptvet.outputs.review.sources import CaseFiles, RunFindings, Showable, model_of
from promptvet.records import Attempt, worst_by_id
from promptvet.results import OptimizeResult
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import Run
from promptvet_metrics import Case
from promptvet_metrics.judged import Judged
from promptvet_metrics.rubrics import Axis, LlmRubric, Pairwise, Scale, ready_made
from promptvet_metrics.values import as_text, fill, is_empty, normal


class Queue(Protocol):
    def items(self) -> Sequence[QueueItem]:
        """Only these can be seen or decided."""

    def card(self, item: QueueItem) -> Card: ...

    def listing(self) -> Listing: ...

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes: ...


STATUS_BY_ACTION = {"approve": APPROVED, "reject": REJECTED}
NOTES = {"doubt": DOUBT, "tests": TESTS, "kind": KIND}


class Drafts:
    def __init__(self, files: CaseFiles, decided: Collection[str]) -> None:
        """An approved case stays only while its key is in `decided`: once a run has seen it, it is no draft."""
        self._files = files
        self._decided = decided
        self._held_out = {case.id for case in files.setup.cases.holdout}

    def items(self) -> list[QueueItem]:
        return [each for each in self._files.items() if status_of(each.case) != APPROVED or each.key in self._decided]

    def listing(self) -> Listing:
        """Those that the second call doubted come first."""
        items = sorted(self.items(), key=lambda each: not shown(each.case.fields.get(DOUBT)).strip())
        return Listing(cards=list(map(self.card, items)), labels=self._files.labels())

    def card(self, item: QueueItem) -> Card:
        case, status = item.case, status_of(item.case)
        notes = {note: shown(case.fields.get(name)).strip() for note, name in NOTES.items()}
        if case.id in self._held_out:
            # It is a model's answer too.
            del notes["doubt"]
        return item.card(
            state="" if status == DRAFT else "approve" if status == APPROVED else "reject",
            actions=list(STATUS_BY_ACTION),
            fields=[each.field(case, editable=True) for each in slots_of(item, self._files.setup.settings)],
            notes=[each for each in notes.items() if each[1]],
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        edits = changes_from(decision.edits, slots_of(item, self._files.setup.settings), item)
        return {**edits, keys_of(item.values, STATUS): STATUS_BY_ACTION[decision.action]}


KEPT, CORRECTED = "kept", "corrected"


@dataclass(frozen=True)
class Doubt:
    """`notes` are keys of the catalogue, each with the proposer's words if it had any."""

    result: Attempt
    notes: dict[str, str]


def doubts_in(runs: Sequence[Run], showable: Showable) -> dict[str, Doubt]:
    """By case id, with the answer from the newest of the `runs` that doubts the case."""
    doubts: dict[str, Doubt] = {}
    for run in runs:
        results = worst_by_id(showable.results(run))
        for name, note, text in _notes(run):
            if name in results:
                doubt = doubts.setdefault(name, Doubt(results[name], {}))
                if doubt.result.content == results[name].content:
                    doubt.notes.setdefault(note, text)
    return doubts


def _notes(run: Run) -> Iterator[tuple[str, str, str]]:
    assert run.result
    for cause in run.result.diagnosis:
        yield from ((name, "diagnosis", "") for name in cause.cases if cause.where == "case")
    if isinstance(run.result, OptimizeResult):
        yield from ((each.id, "proposer", each.why) for each in run.result.suspects)


class Suspects:
    def __init__(self, files: CaseFiles, doubts: dict[str, Doubt]) -> None:
        self._files = files
        self._doubts = doubts
        self._labels = files.labels()

    def items(self) -> list[QueueItem]:
        """Not those whose label was changed in the file since the run."""
        return [
            each
            for each in self._files.items()
            if (doubt := self._doubts.get(each.case.id)) and status_of(each.case) != REJECTED
            if _state(each) or normal(each.case.expected) == normal(doubt.result.expected)
        ]

    def listing(self) -> Listing:
        return Listing(cards=list(map(self.card, self.items())), labels=self._labels)

    def card(self, item: QueueItem) -> Card:
        doubt = self._doubts[item.case.id]
        answer = (doubt.result.output or "").strip()
        label = next((each for each in self._labels if normal(each, True) == normal(answer, True)), None)
        suggestion = label or (answer if "diagnosis" in doubt.notes else None)
        editable = self._editable(item)
        fields = [each.field(item.case, each in editable) for each in slots_of(item, self._files.setup.settings)]
        return item.card(
            state=_state(item),
            actions=["keep", "correct"],
            fields=[*fields, Field(name="answer", role="answer", text=answer)],
            notes=list(doubt.notes.items()),
            suggestion=None if suggestion == shown(item.case.expected) else suggestion,
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        edits = changes_from(decision.edits if decision.action == "correct" else {}, self._editable(item), item)
        return {**edits, keys_of(item.values, CHECKED): CORRECTED if edits or _state(item) == "correct" else KEPT}

    def _editable(self, item: QueueItem) -> list[Slot]:
        return [each for each in slots_of(item, self._files.setup.settings) if each.role in EXPECTATIONS]


def _state(item: QueueItem) -> str:
    checked = item.case.fields.get(CHECKED)
    return "" if is_empty(checked) else "correct" if normal(checked, True) == CORRECTED else "keep"


NEW_ROWS = 50
# Each action, and the label that it writes.
VERDICTS = {"pass": "pass", "fail": "fail"}
RATINGS = {each: each for each in "12345"}
CHOICES = {"first": "1", "second": "2", "tie": "tie"}


@dataclass(frozen=True)
class LabelFile:
    """The file that the user named, if they did."""

    path: Path | None
    encoding: str


def open_labels(setup: Experiment, wanted: LabelFile, history: RunFindings, showable: Showable) -> RowFile | None:
    """A file that does not exist yet starts from the latest run's answers. None if there are none."""
    sampled = history.sheet if history.sheet and history.sheet.exists() else None
    if (path := wanted.path or sampled or _usual_path(setup)).exists():
        return RowFile(path, Layout(["input"], wanted.encoding))
    for run in history.runs:
        results, model = showable.results(run), model_of(run)
        if rows := sheet.choose_from_results(results, showable.train, model, setup.scoring, NEW_ROWS):
            content = write_rows(rows, path)
            return RowFile(path, Layout(["input"]), content.encode() if isinstance(content, str) else content)
    return None


def _usual_path(setup: Experiment) -> Path:
    """Never one that the experiment would read cases from, as by `*.csv`."""
    cases = setup.settings.cases
    patterns = [*cases.path, *cases.train, *(cases.holdout if isinstance(cases.holdout, list) else [])]
    path = setup.source.path.with_suffix(".labels.csv")
    is_taken = any(
        fnmatch(path.name, Path(each).name) for each in patterns if Path(each).parent in (Path(), Path("**"))
    )
    return path.with_suffix(".tsv") if is_taken else path


class AnswerQueue:
    def __init__(
        self, setup: Experiment, file: RowFile | None, showable: Showable, failures: Iterable[Attempt]
    ) -> None:
        """`failures` are answers that the second queue shows, which gives the judge's verdict on them away."""
        self._setup, self._file = setup, file
        self._reader = LabelReader(setup.scoring, setup.cases.all)
        asked, problems = [], Problems()
        for index, row in enumerate(file.now.rows if file else []):
            with problems.collect(row.place):
                asked.append(self._asked(index))
        problems.raise_any()
        safe = showable.among([each.case for each in asked])
        failed = {(normal(each.input), normal(each.output)) for each in failures}
        self._withheld = safe.count(False)
        self._shown = [
            index
            for index, each in enumerate(asked)
            if safe[index] and (normal(each.case.input), normal(each.values.get("output"))) not in failed
        ]
        self._rated = _rated_metrics(asked)

    def items(self) -> list[QueueItem]:
        return [QueueItem(self._file, index, self._asked(index).case) for index in self._shown if self._file]

    def listing(self) -> Listing:
        if not self._file:
            return Listing(cards=[])
        words = ["promptvet", "calibrate", str(self._setup.source.path), "--labels", str(self._file.path)]
        if (encoding := self._file.now.layout.encoding) != "utf-8-sig":
            words += ["--encoding", encoding]
        return Listing(cards=list(map(self.card, self.items())), withheld=self._withheld, command=shlex.join(words))

    def card(self, item: QueueItem) -> Card:
        """Columns that the judge was not shown stay out, since one of them may hold its verdict."""
        asked = self._asked(item.index)
        case, metric, labels = asked.case, asked.metric, self._labels(asked)
        fields = [Field(name="input", role="input", text=shown(case.input), parts=said_in(case.input))]
        for name in dict.fromkeys(["context", *metric.fields()]):
            if name != "input" and not (name == "expected" and asked.is_pair):
                role = name if name in ("context", "expected") else None
                fields.append(Field(name=name, role=role, text=shown(case.get(name))))
        for name in ("output_1", "output_2") if asked.is_pair else ("output",):
            fields.append(Field(name=name, role=name, text=shown(asked.values[name]).strip()))
        note = "inverted" if metric.inverted else "faithful" if metric.needs_context else "criteria"
        known = {meaning(label, asked.is_pair): action for action, label in labels.items()}
        return item.card(
            state=asked.word and known.get(meaning(asked.word, asked.is_pair), "labelled"),
            actions=list(labels),
            fields=fields,
            notes=[(note, _criteria(metric, case))],
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        asked = self._asked(item.index)
        column = "preferred" if "preferred" in asked.values and is_empty(asked.values.get("label")) else "label"
        return {keys_of(item.values, column): self._labels(asked)[decision.action]}

    def _asked(self, index: int) -> Asked:
        assert self._file
        return self._reader.asked(*self._reader.case(self._file.now.rows[index], index + 1))

    def _labels(self, asked: Asked) -> dict[str, str]:
        return CHOICES if asked.is_pair else RATINGS if asked.name in self._rated else VERDICTS


def _rated_metrics(rows: Collection[Asked]) -> set[str]:
    """Those to label from 1 to 5. `calibrate` takes one scale for a metric, so the labels so far decide."""
    single = [each for each in rows if not each.is_pair]
    labels = [(each.name, each.word, meaning(each.word, False) or 0) for each in single if each.word]
    scales = {each.name for each in single if isinstance(each.metric, Scale)}
    not_ratings = {name for name, word, number in labels if number < 1 or not word[0].isdigit()}
    return (scales - not_ratings) | {name for name, _, number in labels if number > 1}


def _criteria(metric: Judged, case: Case) -> str:
    """What the judge is asked."""
    if isinstance(metric, Pairwise):
        return as_text(fill(metric.criteria, case))
    texts = [ready_made(metric.rubric, case)] if isinstance(metric, LlmRubric) and metric.rubric else []
    if metric.takes_value:
        wanted = metric.wanted(case)
        texts += wanted if isinstance(wanted, list) else [wanted]
    return "\n".join(each.describe(case) if isinstance(each, Axis) else as_text(each) for each in texts)
