"""Turns labelled rows into the cases on which `calibrate --improve` tunes a rubric, and splits them.

The split has a lock file of its own, such as `experiment.rubric.lock`, which also counts the looks at the held-out
rows. It lists rows by the hash of their group, so no other experiment can take a row for one of its own cases.
"""

from collections.abc import Sequence
from dataclasses import replace

from promptvet.cases.fields import LabelledAnswer
from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.lock import Lock
from promptvet.cases.split import CaseSet, excluding, split_cases
from promptvet.config.settings import Settings
from promptvet.evaluation.calibration.labels import LabelledRow
from promptvet.records import notes_of
from promptvet_metrics import Case
from promptvet_metrics.records import digest

ANSWER_FIELD = "judged_answer"
GROUP_FIELD = "judged_case"


def source_case(row: LabelledRow, cases: Sequence[Case]) -> Case | None:
    """Returns the one of `cases` that a row answers, if any. A simulated conversation is known only by its id."""
    same_id = (case for case in cases if case.id == row.case.id)
    return next((case for case in same_id if not case.input or case.messages[0] == row.case.messages[0]), None)


def group_of(row: LabelledRow, cases: CaseSet) -> str:
    """Returns a hash that is the same for all the rows of one case, or of one group of cases."""
    case = source_case(row, cases.train)
    if case and cases.identity.settings.cases.group_by:
        return cases.identity.group(case)
    return input_hash(case or row.case)


def split_rows(rows: Sequence[LabelledRow], cases: CaseSet, settings: Settings, lock: Lock) -> CaseSet:
    """Returns the rows of one metric as split cases, and pins the sides of new ones in `lock`."""
    # In these cases `expected` and `id` are the row's, so the values that a rubric reads by those names need others.
    names = {name: f"{{{{{name}}}}}" if name in ("expected", "id") else name for name in rows[0].metric.fields()}
    options = rows[0].metric.model_dump(
        mode="json", include={"type", "examples", "rubric", "value"}, exclude_unset=True
    )
    answers = []
    for number, row in enumerate(rows, 1):
        fields = {shown: row.case.get(name) for name, shown in names.items()} | notes_of(row.case)
        fields |= {ANSWER_FIELD: row.outputs[0], GROUP_FIELD: group_of(row, cases), "context": row.case.get("context")}
        label = "pass" if row.label else "fail"
        case_id = f"{row.case.id} #{number}"
        answers.append(LabelledAnswer(case_id, row.case.input, label, fields, answered=row.case, options=options))
    identity = CaseIdentity.of(settings, list(names.values()), answers)

    by_key = {digest([answer.id, answer.get(GROUP_FIELD)]): answer for answer in answers}
    stand_ins = [Case(key, answer.get(GROUP_FIELD), answer.expected) for key, answer in by_key.items()]
    near = identity.near([replace(answer, id=key) for key, answer in by_key.items()])
    split = split_cases(stand_ins, settings.cases, input_hash, lock, near=lambda _: near)
    train: list[Case] = [by_key[case.id] for case in split.train]
    lock.train.setdefault(_first_rubric_key(rows[0]), _rubric_hash(rows[0]))
    places = {answer.id: row.place for answer, row in zip(answers, rows, strict=True)}
    return CaseSet(train, excluding(answers, train), identity, places)


def has_tuned(row: LabelledRow, cases: CaseSet, lock: Lock) -> bool:
    """Returns whether the row's case was in train for `--improve`, and its metric's rubric has changed since."""
    if lock.train.get(_first_rubric_key(row)) in (None, _rubric_hash(row)):
        return False
    return input_hash(Case("", group_of(row, cases))) in lock.train.values()


def _first_rubric_key(row: LabelledRow) -> str:
    return f"first rubric of {row.name}"


def _rubric_hash(row: LabelledRow) -> str:
    return digest(row.metric.value)
