"""The review page's queues. Each decides which rows a person sees, and how a decision is written to the row.

- `DraftQueue` has the drafts: generated cases that nobody has approved yet. "approve" writes
  `promptvet_status: approved`.
- `ImportQueue` has the train cases from a log, which may become examples only once approved. It writes the same.
- `SuspectQueue` has the train cases whose expected answer a run found doubtful. "keep" writes
  `promptvet_checked: kept`.
- `AnswerQueue` has the agent's answers in a label file, which `calibrate` uses to test the LLM judges. "pass" writes
  `label: pass`.

`session.py` builds the queues and saves their changes. An item is a row with its case, and a card is an item as the
page shows it. The helpers of each queue follow that queue.
"""

import shlex
import string
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatch
from pathlib import Path
from typing import Protocol

from promptvet.cases.attachments import detached
from promptvet.cases.fields import (
    CHECKED_FIELD,
    DOUBT_FIELD,
    DRAFT,
    KIND_FIELD,
    REJECTED,
    TESTS_FIELD,
    status_of,
)
from promptvet.cases.files import Changes, FileVersion, Layout, case_file
from promptvet.config.approval import APPROVED, STATUS_FIELD, awaits_approval
from promptvet.errors import Problems
from promptvet.evaluation.calibration.labels import LabelQuestion, LabelReader, label_value, stored_rows_to_label
from promptvet.outputs.review.cards import (
    EXPECTATION_ROLES,
    Card,
    CardField,
    Listing,
    ReviewDecision,
    RowValue,
    card_for,
    changes_from,
    display_text,
    keys_of,
    message_parts,
    row_values,
)
from promptvet.outputs.review.sources import (
    DecisionRefused,
    ExperimentFiles,
    HoldoutFilter,
    LatestRuns,
    QueueItem,
    ReviewedFile,
    RowKeys,
    model_of,
)
from promptvet.records import Attempt, worst_by_id
from promptvet.results import OptimizeResult
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import Run
from promptvet.runs.preflight.loading import holdout_patterns, train_patterns
from promptvet_metrics import Case
from promptvet_metrics.attachments import is_same_input
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import as_text, fill, is_empty, normal, wrap_in_list
from promptvet_metrics.rubrics import Axis, LlmRubric, Pairwise, Scale, ready_made


class ReviewQueue(Protocol):
    """Rows on which a person makes one kind of decision."""

    def items(self) -> Sequence[QueueItem]:
        """Returns the queue's rows. The page can neither show nor change any other row."""

    def listing(self) -> Listing:
        """Returns all of its cards, in the order in which they are shown."""

    def card(self, item: QueueItem) -> Card:
        """Returns one item's card."""

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        """Returns the changes to the item's row that record a decision."""


DIGITS = "123456789"


class Labels:
    """The class labels to choose from, and the label of each digit key. A key never changes its label.

    There are no keys if there are too many labels at first. If the labels are themselves digits, each is its own key.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.digits: dict[str, str] = {}

    def add(self, names: Sequence[str]) -> None:
        """Adds those that are new, after the others."""
        has_keys = self.digits if self.names else len(names) <= len(DIGITS)
        new_names = [name for name in names if name not in self.names]
        self.names += new_names
        if all(len(name) == 1 and name in string.digits for name in self.names):
            self.digits |= {name: name for name in new_names}
        elif has_keys:
            self.digits |= zip([digit for digit in DIGITS if digit not in self.digits], new_names, strict=False)

    def check(self, changes: Changes, values: Sequence[RowValue], decision: ReviewDecision) -> None:
        """Raises DecisionRefused, with the likeliest label, if the changes bring in a label that was not confirmed."""
        expected = next(value for value in values if value.role == "expected")
        label = normal(changes.get(expected.keys, ""))
        if len(self.names) < 2 or not label or label in self.names or decision.adds_label:
            return
        by_lower_case = {name.casefold(): name for name in self.names}
        typed = label.casefold()
        close = sorted(name for name in by_lower_case if name.startswith(typed)) or get_close_matches(
            typed, by_lower_case
        )
        raise DecisionRefused("new_label", label=label, close=by_lower_case[close[0]] if close else None)


# Drafts and imported cases

# The status that each action writes, the card's state for each status, and the case field behind each note.
STATUS_BY_ACTION = {"approve": APPROVED, "reject": REJECTED}
STATE_BY_STATUS = {DRAFT: "", APPROVED: "approve", REJECTED: "reject"}
FIELD_BY_NOTE = {"doubt": DOUBT_FIELD, "tests": TESTS_FIELD, "kind": KIND_FIELD}


class DraftQueue:
    """The drafts and the rejected cases, for a person to approve or reject.

    `decided` has the keys of the rows that were decided in this session. Such a case stays in the queue after approval,
    so that the person can change their mind, until the session clears `decided` because a run may have used the case.
    """

    def __init__(self, files: ExperimentFiles, labels: Labels, decided: Collection[str]) -> None:
        self._files = files
        self._labels = labels
        self._decided = decided
        self._settings = files.experiment.settings
        self._held_out_ids = {case.id for case in files.experiment.cases.holdout}

    def items(self) -> list[QueueItem]:
        """Returns the cases that belong here, and those that were approved on this page."""
        return [item for item in self._files.items if self._belongs(item.case) or item.key in self._decided]

    def listing(self) -> Listing:
        """Returns the cards. Drafts come first if the generator's own check disagreed with their expected answer."""
        items = sorted(self.items(), key=lambda item: not display_text(item.case.fields.get(DOUBT_FIELD)).strip())
        return Listing(cards=map(self.card, items), labels=self._labels.names, digits=self._labels.digits)

    def card(self, item: QueueItem) -> Card:
        """Returns a card on which every field can be edited."""
        case = item.case
        status = status_of(case)
        notes = {note: display_text(case.fields.get(field)).strip() for note, field in FIELD_BY_NOTE.items()}
        if case.id in self._held_out_ids:
            # The doubt quotes a model's answer to the case, and the page shows no answer to a held-out case.
            del notes["doubt"]
        return card_for(
            item,
            state="" if status == APPROVED and awaits_approval(case) else STATE_BY_STATUS[status],
            actions=list(STATUS_BY_ACTION),
            fields=[value.field(case, editable=True) for value in row_values(item, self._settings)],
            notes=[(note, text) for note, text in notes.items() if text],
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        """Returns the edits and the new status."""
        values = row_values(item, self._settings)
        edits = changes_from(decision.edits, values, item)
        self._labels.check(edits, values, decision)
        return {**edits, keys_of(item.values, STATUS_FIELD): STATUS_BY_ACTION[decision.action]}

    def _belongs(self, case: Case) -> bool:
        return status_of(case) == DRAFT or (status_of(case) == REJECTED and not awaits_approval(case))


class ImportQueue(DraftQueue):
    """The cases from a log that nobody has approved, for a person to check for names and other private details.

    They are not drafts: they are split and scored like any case. Those that are held out, or are due to be, never serve
    as examples, so they need no approval and are not shown.
    """

    def __init__(self, files: ExperimentFiles, labels: Labels, decided: Collection[str]) -> None:
        super().__init__(files, labels, decided)
        self._held_out_ids |= files.experiment.cases.waiting_ids

    def _belongs(self, case: Case) -> bool:
        return awaits_approval(case) and status_of(case) != DRAFT and case.id not in self._held_out_ids


# Suspect expected answers

# The values of CHECKED_FIELD.
KEPT = "kept"
CORRECTED = "corrected"


@dataclass(frozen=True)
class LabelDoubt:
    """The evidence that a case's expected answer may be wrong.

    Attributes:
        expected: The expected answer that was doubted.
        attempt: The agent's answer to the case, or None if the proposer read the case and the search did not score it.
        notes: What raised the doubt: "diagnosis" (the run's analysis of failures), with no text, or "proposer" (the
            model that rewrites the prompt), with that model's reason.
    """

    expected: object
    attempt: Attempt | None
    notes: dict[str, str]


def label_doubts(runs: Sequence[Run], holdout_filter: HoldoutFilter) -> dict[str, LabelDoubt]:
    """Returns the doubts by case id. `runs` are newest first, and the newest that doubts a case supplies the answer."""
    doubts: dict[str, LabelDoubt] = {}
    for run in runs:
        attempts = worst_by_id(holdout_filter.attempts(run))
        for case_id, note, text in _doubts_of(run):
            if case_id in attempts:
                attempt = attempts[case_id]
                doubt = doubts.setdefault(case_id, LabelDoubt(attempt.expected, attempt, {}))
                # An older run's note holds only if the case was the same then.
                if doubt.attempt and doubt.attempt.content == attempt.content:
                    doubt.notes.setdefault(note, text)
        for suspect in run.result.suspects if isinstance(run.result, OptimizeResult) else ():
            case = holdout_filter.train.get(suspect.id)
            if case and is_same_input(case.input, suspect.input):
                doubts.setdefault(case.id, LabelDoubt(suspect.expected, None, {"proposer": suspect.why}))
    return doubts


class SuspectQueue:
    """The train cases whose expected answer a run has doubted."""

    def __init__(self, files: ExperimentFiles, labels: Labels, doubts: dict[str, LabelDoubt]) -> None:
        self._files = files
        self._doubts = doubts
        self._settings = files.experiment.settings
        self._labels = labels

    def items(self) -> list[QueueItem]:
        """Returns the doubted cases, without those whose label was changed in the file since the run."""
        items = []
        for item in self._files.items:
            doubt = self._doubts.get(item.case.id)
            if not doubt or status_of(item.case) == REJECTED:
                continue
            if _checked_state(item) or normal(item.case.expected) == normal(doubt.expected):
                items.append(item)
        return items

    def listing(self) -> Listing:
        """Returns the cards in the order of the files."""
        return Listing(cards=map(self.card, self.items()), labels=self._labels.names, digits=self._labels.digits)

    def card(self, item: QueueItem) -> Card:
        """Returns a card that shows the agent's answer. Only the fields that say what is expected can be edited.

        The card suggests the agent's answer as the correction if it is a known label, or if the diagnosis raised the
        doubt.
        """
        doubt = self._doubts[item.case.id]
        answer = (doubt.attempt.output or "").strip() if doubt.attempt else ""
        answer_key = normal(answer, ignore_case=True)
        suggestion = next((name for name in self._labels.names if normal(name, ignore_case=True) == answer_key), None)
        if not suggestion:
            suggestion = answer if "diagnosis" in doubt.notes else None
        fields = [value.field(item.case, value.role in EXPECTATION_ROLES) for value in row_values(item, self._settings)]
        if doubt.attempt:
            fields.append(CardField(name="answer", role="answer", text=answer))
        return card_for(
            item,
            state=_checked_state(item),
            actions=["keep", "correct"],
            fields=fields,
            notes=list(doubt.notes.items()),
            suggestion=None if suggestion == display_text(item.case.expected) else suggestion,
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        """Returns any correction, and the mark that the label was checked."""
        editable = [value for value in row_values(item, self._settings) if value.role in EXPECTATION_ROLES]
        edits = changes_from(decision.edits if decision.action == "correct" else {}, editable, item)
        self._labels.check(edits, editable, decision)
        is_corrected = edits or _checked_state(item) == "correct"
        return {**edits, keys_of(item.values, CHECKED_FIELD): CORRECTED if is_corrected else KEPT}


def _doubts_of(run: Run) -> Iterator[tuple[str, str, str]]:
    """Yields `(case id, source, reason)` for each doubt in a finished run. See `LabelDoubt.notes`."""
    assert run.result
    for cause in run.result.diagnosis:
        if cause.where == "case":
            for case_id in cause.cases:
                yield case_id, "diagnosis", ""
    if isinstance(run.result, OptimizeResult):
        for suspect in run.result.suspects:
            yield suspect.id, "proposer", suspect.why


def _checked_state(item: QueueItem) -> str:
    """Returns the action that the row's CHECKED_FIELD records: "keep", "correct", or "" if there is none."""
    checked = item.case.fields.get(CHECKED_FIELD)
    if is_empty(checked):
        return ""
    return "correct" if normal(checked, ignore_case=True) == CORRECTED else "keep"


# Answers to label

NEW_LABEL_ROWS = 50  # The most rows that a new label file starts with.
# The label that each action writes, for each kind of question.
VERDICT_LABELS = {"pass": "pass", "fail": "fail"}
OUTCOME_LABELS = {"solved": "solved", "partly": "partly solved", "failed": "failed"}
RATING_LABELS = {rating: rating for rating in "12345"}
PAIR_LABELS = {"first": "1", "second": "2", "tie": "tie"}


@dataclass(frozen=True)
class LabelFile:
    """The label file that the user named, if they did, and its encoding."""

    path: Path | None
    encoding: str


def open_label_file(
    experiment: Experiment,
    wanted: LabelFile,
    latest: LatestRuns,
    holdout_filter: HoldoutFilter,
    keys: Mapping[Path, RowKeys],
) -> ReviewedFile | None:
    """Opens the label file: the one that the user named, or the last from `calibrate --sample`, or the default.

    If the file does not exist yet, it is prepared in memory from the latest run's answers. Returns None if there are
    none.
    """
    sampled = latest.sheet if latest.sheet and latest.sheet.exists() else None
    path = wanted.path or sampled or _default_label_path(experiment)
    if path.exists():
        return ReviewedFile(case_file(path, Layout(encoding=wanted.encoding)).read_version(), keys)
    for run in latest.runs:
        attempts = holdout_filter.attempts(run)
        rows = stored_rows_to_label(attempts, holdout_filter.train, model_of(run), experiment.scoring, NEW_LABEL_ROWS)
        if rows:
            file = case_file(path)
            content = file.create(rows)
            return ReviewedFile(FileVersion(file, content, file.rows_in(content)), keys, is_new=True)
    return None


class AnswerQueue:
    """The rows of the label file, which a person labels without seeing the judge's verdict.

    `failures` are the answers that `SuspectQueue` shows. The person knows that those failed, so they are left out here,
    as are answers to held-out cases. Raises InputError for a row that cannot be judged.
    """

    def __init__(
        self,
        experiment: Experiment,
        file: ReviewedFile | None,
        holdout_filter: HoldoutFilter,
        failures: Iterable[Attempt],
    ) -> None:
        self._experiment = experiment
        self._file = file
        self._reader = LabelReader(experiment.scoring, experiment.cases.all)
        rows = dict(enumerate(file.current.rows if file else []))
        indexes = [index for index, row in rows.items() if not self._reader.is_totals(row)]
        questions = []
        problems = Problems()
        for index in indexes:
            with problems.collect(rows[index].place):
                questions.append(self._question(index))
        problems.raise_any()
        can_show = holdout_filter.can_show(questions)
        failed = {(normal(attempt.input), normal(attempt.output)) for attempt in failures}
        self._withheld = can_show.count(False)
        self._shown_indexes = [
            index
            for index, question, is_safe in zip(indexes, questions, can_show, strict=True)
            if is_safe and (normal(question.case.input), normal(question.values.get("output"))) not in failed
        ]
        self._known_failures = len(questions) - self._withheld - len(self._shown_indexes)
        self._rated_metrics = _rated_metrics(questions)

    def items(self) -> list[QueueItem]:
        """Returns the rows that may be shown."""
        if not self._file:
            return []
        return [QueueItem(self._file, index, self._question(index).case) for index in self._shown_indexes]

    def listing(self) -> Listing:
        """Returns the cards, and the `calibrate` command that uses their labels."""
        if not self._file:
            return Listing(cards=[])
        command = ["promptvet", "calibrate", str(self._experiment.source.path), "--labels", str(self._file.path)]
        encoding = self._file.current.file.layout.encoding
        if encoding != "utf-8-sig":
            command += ["--encoding", encoding]
        return Listing(
            cards=map(self.card, self.items()),
            withheld=self._withheld,
            known_failures=self._known_failures,
            command=shlex.join(command),
        )

    def card(self, item: QueueItem) -> Card:
        """Returns a card with only the fields that the judge saw, since another column may hold its verdict."""
        question = self._question(item.index)
        case = question.case
        fields = [
            CardField(
                name="input", role="input", text=display_text(detached(case.input)), parts=message_parts(case.input)
            )
        ]
        for name in dict.fromkeys(["context", *question.metric.fields()]):
            # The expected answer would give away which of a pair is the reference.
            if name != "input" and not (name == "expected" and question.is_pair):
                role = name if name in ("context", "expected") else None
                fields.append(CardField(name=name, role=role, text=display_text(case.get(name))))
        for name in ("output_1", "output_2") if question.is_pair else ("output",):
            fields.append(CardField(name=name, role=name, text=display_text(question.values[name]).strip()))
        return card_for(
            item,
            state=self._state(question),
            actions=list(self._labels_by_action(question)),
            fields=fields,
            notes=[(_criteria_note(question.metric), _criteria(question.metric, case))],
        )

    def changes(self, item: QueueItem, decision: ReviewDecision) -> Changes:
        """Returns the label, in whichever column the file keeps it."""
        question = self._question(item.index)
        column = "preferred" if "preferred" in question.values and is_empty(question.values.get("label")) else "label"
        return {keys_of(item.values, column): self._labels_by_action(question)[decision.action]}

    def _question(self, index: int) -> LabelQuestion:
        assert self._file
        values, case = self._reader.case(self._file.current.rows[index], index + 1)
        return self._reader.question(values, case)

    def _labels_by_action(self, question: LabelQuestion) -> dict[str, str]:
        if question.is_pair:
            return PAIR_LABELS
        if question.name in self._rated_metrics:
            return RATING_LABELS
        has_three_levels = isinstance(question.metric, LlmRubric) and question.metric.rubric == "outcome"
        return OUTCOME_LABELS if has_three_levels else VERDICT_LABELS

    def _state(self, question: LabelQuestion) -> str:
        """Returns the action that matches the row's label, "labelled" if none does, or "" if it has no label."""
        if not question.word:
            return ""
        labels = self._labels_by_action(question)
        actions = {label_value(label, question.is_pair): action for action, label in labels.items()}
        return actions.get(label_value(question.word, question.is_pair), "labelled")


def _default_label_path(experiment: Experiment) -> Path:
    """Returns `<experiment>.labels.csv`, or `.tsv` if a pattern such as `*.csv` would read that file as cases."""
    source = experiment.source
    path = source.path.with_suffix(".labels.csv")
    for pattern in map(Path, [*train_patterns(source), *holdout_patterns(source)]):
        if pattern.parent in (Path(), Path("**")) and fnmatch(path.name, pattern.name):
            return path.with_suffix(".tsv")
    return path


def _rated_metrics(questions: Collection[LabelQuestion]) -> set[str]:
    """Returns the names of the metrics to label from 1 to 5, rather than as pass or fail.

    `calibrate` needs all of a metric's labels on one scale, so existing labels decide. A metric is rated if any label
    is above 1. A `Scale` metric is rated by default, unless it has a label that is a word or is below 1. The label "1"
    fits both scales, and decides nothing.
    """
    scale_metrics = set()
    with_ratings = set()
    with_other_labels = set()
    for question in questions:
        if question.is_pair:
            continue
        if isinstance(question.metric, Scale):
            scale_metrics.add(question.name)
        if question.word:
            label = label_value(question.word, is_pair=False) or 0
            if label > 1:
                with_ratings.add(question.name)
            if label < 1 or not question.word[0].isdigit():
                with_other_labels.add(question.name)
    return (scale_metrics - with_other_labels) | with_ratings


def _criteria_note(metric: Judged) -> str:
    """Returns the catalogue key of the heading that the page shows above a metric's criteria."""
    if metric.inverted:
        return "inverted"
    return "faithful" if metric.needs_context else "criteria"


def _criteria(metric: Judged, case: Case) -> str:
    """Returns what the judge is asked about a case."""
    if isinstance(metric, Pairwise):
        return as_text(fill(metric.criteria, case))
    criteria = [ready_made(metric.rubric, case)] if isinstance(metric, LlmRubric) and metric.rubric else []
    if metric.takes_value:
        wanted = metric.wanted(case)
        criteria += wrap_in_list(wanted)
    return "\n".join(item.describe(case) if isinstance(item, Axis) else as_text(item) for item in criteria)
