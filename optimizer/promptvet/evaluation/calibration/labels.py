"""Reads label files, and picks the answers for a new one.

A label file holds people's verdicts on answers, to test a judge by. A row has one answer, or a pair to choose between:

    {"input": "Can I get a refund?", "output": "No idea.", "metric": "helpful", "label": "fail"}
    {"input": "Can I get a refund?", "output_1": "No idea.", "output_2": "Yes, within 30 days.", "preferred": 2}

A sheet is a label file with an empty `label` column, for a person to fill in.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from promptvet.cases.attachments import detached
from promptvet.cases.fields import steps_of
from promptvet.cases.files import Layout, Row, case_file, header_key
from promptvet.cases.reading import read_input
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.records import Attempt, MetricResult, attempts_by_id
from promptvet_metrics import Case, Mark, Transcript
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import as_text, digest, is_empty, normal, quote
from promptvet_metrics.rubrics import Pairwise, Scale

LabelKind = Literal["yes/no", "score", "pairs"]

# The columns that belong to a label file. Any other is a field of the case.
LABEL_COLUMNS = (
    *("id", "input", "metric", "label", "preferred"),
    *("output", "output_1", "output_2", "model", "model_1", "model_2"),
)
# The first columns of a sheet that promptvet writes, in order.
SHEET_COLUMNS = (
    *("id", "metric", "input", "context", "output", "output_1", "output_2"),
    *("label", "model", "model_1", "model_2"),
)
# The labels that people write for a single answer, and their scores.
VERDICT_WORDS = {
    **dict.fromkeys(("pass", "passed", "yes", "y", "true", "solved", "是", "对", "通过", "合格"), 1.0),
    **dict.fromkeys(("fail", "failed", "no", "n", "false", "否", "错", "不通过", "未通过", "不合格"), 0.0),
    "partly solved": 0.5,
}
# What an `agent.judge` must answer, for each label of a pass or a fail.
JUDGE_VERDICTS = {
    word: "pass" if score else "fail" for word, score in (VERDICT_WORDS | {"1": 1, "0": 0}).items() if score != 0.5
}
# The labels for a pair: 1.0 if the first output is preferred, and 0.0 if the second is.
CHOICE_WORDS = {
    **dict.fromkeys(("1", "1.0", "a", "output 1"), 1.0),
    **dict.fromkeys(("2", "2.0", "b", "output 2"), 0.0),
}
TIE_WORDS = ("tie", "平局", "持平")
# What a spreadsheet's row of totals is called.
_TOTALS = re.compile(
    r"(grand |sub ?|overall )?(totals?|sum|average|avg|mean|median|count|overall|pass rate)( score)?"
    r"|[合总小][计数分和]|求和|汇总|总?平?均[值分数]?|通过率|gesamt\w*|summe|mittelwert|moyenne|promedio"
)


@dataclass(frozen=True)
class LabelQuestion:
    """A row of a label file that is ready to be labelled, and may already have been.

    Attributes:
        values: The row's values, with column names normalised: "Output" becomes "output".
        name: The name of the `metric` that the row is for.
        word: The label as the person wrote it, such as "pass" or "4". It is empty if there is none yet.
    """

    values: Mapping[str, Any]
    case: Case
    name: str
    metric: Judged
    is_pair: bool
    word: str


@dataclass(frozen=True)
class LabelledRow:
    """An answer, or a pair of answers, with a person's label.

    Attributes:
        place: Where the row is in its file, for messages.
        name: The metric's name.
        declared: The metric as the experiment declares it.
        metric: A copy of that metric which reads the answer and the context from this row's columns.
        authors: The model that wrote each of the `outputs`, or "" if the row does not say.
        label: From 0 to 1. For a pair, it is 1 if the first output is preferred.
        in_words: Whether the label was a word, such as "pass", and not a number.
        is_held_out: Whether the row answers a held-out case, so that nothing a judge says of it may be shown.
    """

    place: str
    name: str
    declared: Judged
    metric: Judged
    case: Case
    outputs: tuple[str, ...]
    authors: tuple[str, ...]
    label: float
    in_words: bool
    is_held_out: bool = False


@dataclass(frozen=True)
class LabelSet:
    """A file's labelled rows, by metric and kind of label. `skipped` counts the rows with no label or a tie."""

    groups: dict[tuple[str, LabelKind], list[LabelledRow]]
    skipped: int


class LabelReader:
    """Reads a label file's rows. Fields that a row lacks are taken from the experiment's case with the same input."""

    def __init__(self, scoring: Scoring, cases: Sequence[Case]) -> None:
        self._scoring = scoring
        self._cases_by_input: dict[str, list[Case]] = defaultdict(list)
        for case in cases:
            for written in {normal(case.input), normal(detached(case.input))}:
                self._cases_by_input[written] += steps_of(case)[-1:]
        used = [name for _, metric in scoring.judged for name in metric.fields()]
        self._spellings = {header_key(name): name for name in (*used, "expected", "context", *LABEL_COLUMNS)}

    def is_totals(self, row: Row) -> bool:
        """Returns whether a row only sums up the others: it holds numbers, and at most a word such as "Total"."""
        cells = row.values if isinstance(row.values, dict) else {}
        texts = {header_key(key): normal(value) for key, value in cells.items() if not is_empty(value)}
        if texts.get("input") in self._cases_by_input:
            return False
        words = {key: text for key, text in texts.items() if _number(text) is None and not text.startswith("=")}
        is_named = any(_TOTALS.fullmatch(header_key(text).rstrip(":： ")) for text in words.values())
        if is_named:
            return not words.keys() & {"output", "output 1", "output 2"} or "input" not in texts
        return bool(texts) and not words and not texts.keys() & {"input", "output", "output 1", "output 2"}

    def case(self, row: Row, number: int) -> tuple[dict[str, Any], Case]:
        """Returns a row's values, under normalised names, and its case. Raises InputError if it lacks a column."""
        if not isinstance(row.values, dict):
            raise InputError(Notice("labels.not_a_row"))
        values = {self._spellings.get(header_key(key)) or key: value for key, value in row.values.items()}
        case = self._case_in(values, number)
        for column in _columns_for("output", _is_pair(values)):
            if column not in values:
                raise InputError(Notice("labels.no_output", column=column))
        return values, case

    def question(self, values: Mapping[str, Any], case: Case) -> LabelQuestion:
        """Matches a row with its metric. Raises InputError if there is none, or the row lacks what the metric needs."""
        is_pair = _is_pair(values)
        # Different cases may each define a metric with the same name. This case's definition wins.
        metrics = dict(self._scoring.judged) | self._scoring.judged_for(case)
        name = _metric_name(values.get("metric"), is_pair, metrics)
        metric = metrics[name]
        if isinstance(metric, Pairwise) and not is_pair and not metric.takes_value:
            raise InputError(Notice("labels.needs_pair", metric=name))
        row_metric = _metric_for_row(metric, is_pair)
        needed = [*row_metric.fields(), "context"] if row_metric.needs_context else row_metric.fields()
        for field in needed:
            if is_empty(case.get(field)):
                raise InputError(Notice("labels.no_field", field=field, metric=name))
        try:
            row_metric.check(case)
        except ValueError as error:
            raise InputError(Notice("labels.bad_value", metric=name, error=str(error))) from None
        return LabelQuestion(values, case, name, metric, is_pair, _written_label(values))

    def _case_in(self, values: Mapping[str, Any], number: int) -> Case:
        """Returns the case for a row: the experiment's matching case, if any, overlaid with the row's own fields.

        A case matches if it is the only one with the row's input, or if it has both the row's input and its id.
        """
        row_input = read_input({"input": None, **values}, "input")
        row_id = Notice("phrase.place_row", number=number) if is_empty(values.get("id")) else normal(values["id"])
        same_input = self._cases_by_input.get(normal(row_input), [])
        fallback = same_input[0] if len(same_input) == 1 else Case(row_id, row_input)
        known = next((case for case in same_input if case.id == row_id), fallback)
        if same_input and all(case.attachments for case in same_input) and not known.attachments:
            raise InputError(Notice("attachment.which_case"))
        row_fields = {key: value for key, value in values.items() if key not in LABEL_COLUMNS and not is_empty(value)}
        return replace(
            known,
            id=known.id or row_id,
            input=known.input if known.attachments else row_input,
            expected=row_fields.get("expected", known.expected),
            fields={**known.fields, **row_fields},
        )


def read_labels(path: Path, encoding: str, scoring: Scoring, cases: Sequence[Case]) -> LabelSet:
    """Returns the labelled rows of a file. Raises InputError with every mistake in them, or if there are none."""
    reader = LabelReader(scoring, cases)
    rows = [row for row in case_file(path, Layout(encoding=encoding)).read() if not reader.is_totals(row)]
    labelled = defaultdict(list)
    problems = Problems()
    for number, row in enumerate(rows, 1):
        with problems.collect(row.place):
            values, case = reader.case(row, number)
            word = _written_label(values)
            is_tie = _is_pair(values) and header_key(word) in TIE_WORDS
            if word and not is_tie:
                question = reader.question(values, case)
                labelled[question.name, question.is_pair].append(_labelled_row(row.place, question))
    problems.raise_any()
    if not labelled:
        raise InputError(Notice("labels.none", file=str(path)))
    groups = {(group[0].name, _kind_of(group)): _from_zero_to_one(group) for group in labelled.values()}
    return LabelSet(groups, skipped=len(rows) - sum(map(len, groups.values())))


def label_value(word: str, is_pair: bool) -> float | None:
    """Returns a written label as a number from 0 to 5, or None if it is no label."""
    if is_pair:
        return 0.5 if header_key(word) in TIE_WORDS else CHOICE_WORDS.get(header_key(word))
    number = _number(word)
    if number is None:
        return VERDICT_WORDS.get(header_key(word))
    return number if 0 <= number <= (1 if word.endswith(("%", "％")) else 5) else None


def _number(text: str) -> float | None:
    """Returns a number as a spreadsheet may show it, such as 0,75 or 75%. No label is large enough for a separator."""
    text = unicodedata.normalize("NFKC", text).replace(",", ".")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None


def _is_pair(values: Mapping[str, Any]) -> bool:
    return not all(is_empty(values.get(key)) for key in ("output_1", "output_2"))


def _columns_for(name: str, is_pair: bool) -> tuple[str, ...]:
    return (f"{name}_1", f"{name}_2") if is_pair else (name,)


def _written_label(values: Mapping[str, Any]) -> str:
    return next((normal(values[key]) for key in ("label", "preferred") if not is_empty(values.get(key))), "")


def _metric_name(written: Any, is_pair: bool, metrics: Mapping[str, Judged]) -> str:
    """Returns the metric that a row names, or else the only one that fits it."""
    if is_empty(written):
        fitting = [name for name, metric in metrics.items() if isinstance(metric, Pairwise) == is_pair] or list(metrics)
        if len(fitting) != 1:
            raise InputError(Notice("labels.no_metric", metrics=list(metrics)))
        return fitting[0]
    name = normal(written)
    if name not in metrics:
        raise InputError(Notice("labels.unknown_metric", metric=name, advice=suggest(name, metrics, "judged metrics")))
    return name


def _metric_for_row(metric: Judged, is_pair: bool) -> Judged:
    """Returns a copy of a metric that reads the row's columns, and not an agent's transcript.

    The row already holds the values that `of` and `context` pointed to. A pair also holds the answer to compare with,
    so a pairwise metric is set not to look for a reference answer.
    """
    changes = {"of": "output", "context": None}
    if isinstance(metric, Pairwise) and is_pair:
        changes["against"] = "baseline"
    return metric.model_copy(update=changes)


def _labelled_row(place: str, question: LabelQuestion) -> LabelledRow:
    label = label_value(question.word, question.is_pair)
    if label is None:
        word = quote(question.word)
        raise InputError(Notice("labels.no_choice" if question.is_pair else "labels.no_verdict", label=word))

    def texts_under(name: str) -> tuple[str, ...]:
        values = [question.values.get(column) for column in _columns_for(name, question.is_pair)]
        return tuple("" if is_empty(value) else as_text(value).strip() for value in values)

    return LabelledRow(
        place=place,
        name=question.name,
        declared=question.metric,
        metric=_metric_for_row(question.metric, question.is_pair),
        case=question.case,
        outputs=texts_under("output"),
        authors=texts_under("model"),
        label=label,
        in_words=header_key(question.word) in VERDICT_WORDS,
    )


def _kind_of(rows: Sequence[LabelledRow]) -> LabelKind:
    if len(rows[0].outputs) == 2:
        return "pairs"
    return "score" if _are_ratings(rows) or any(row.label not in (0, 1) for row in rows) else "yes/no"


def _are_ratings(rows: Sequence[LabelledRow]) -> bool:
    """Returns whether the labels are ratings from 1 to 5.

    Labels that are all 1 could be the bottom of that scale or the top of 0 to 1. They are ratings for a `Scale` metric.
    """
    all_ones = all(row.label == 1 and not row.in_words and len(row.outputs) == 1 for row in rows)
    return any(row.label > 1 for row in rows) or (all_ones and isinstance(rows[0].metric, Scale))


def _from_zero_to_one(rows: list[LabelledRow]) -> list[LabelledRow]:
    """Rescales ratings from 1–5 to 0–1. Raises InputError if ratings are mixed with other labels."""
    if not _are_ratings(rows):
        return rows
    if odd := [row for row in rows if row.label < 1 or row.in_words]:
        raise InputError(*(Notice("labels.mixed_scales", place=row.place) for row in odd))
    return [replace(row, label=(row.label - 1) / 4) for row in rows]


class _ScoredAnswer(NamedTuple):
    case: Case
    transcript: Transcript
    marks: Mapping[str, Mark | MetricResult]


def rows_to_label(attempts: Sequence[Attempt], model: str, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    """Returns the rows of a sheet with at most `size` different answers of a `model`, for a person to label."""
    steps = [step for attempt in attempts if not attempt.error for step in attempt.steps]
    answers = [_ScoredAnswer(step.case, step.transcript, step.marks) for step in steps]
    return _sheet_rows(answers, model, scoring, size)


def stored_rows_to_label(
    attempts: Sequence[Attempt], cases: Mapping[str, Case], model: str, scoring: Scoring, size: int
) -> list[dict[str, Any]]:
    """Like `rows_to_label`, but from the attempts of a stored run.

    Conversations are left out, as a stored run lacks some of what their judge was shown.
    """
    answers = [
        _ScoredAnswer(cases[first.id], Transcript(first.output or "", first.messages, first.data), first.metrics)
        for first, *_ in attempts_by_id(attempts).values()
        if not first.turns
    ]
    return _sheet_rows(answers, model, scoring, size)


def _sheet_rows(answers: Sequence[_ScoredAnswer], model: str, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    """Returns sheet rows for the `size` answers whose labels would say most about the judges.

    Answers on which the judges disagreed come first, then scores near the pass threshold, then clear passes and
    failures alternately, and last those that no judge saw, as they broke a veto. The rows are shuffled, and omit the
    judge's verdict, which would sway the person.
    """
    ranked: dict[str, tuple[tuple[float, float, int], dict[str, Any]]] = {}
    # Numbering the clear passes and the clear failures separately makes them alternate once sorted.
    clear_verdicts: Counter[tuple[str, bool]] = Counter()
    # Here and below, sorting by a hash is a shuffle that gives the same order each time.
    for answer in sorted(answers, key=lambda answer: digest(answer.case.id)):
        for name, metric, mark in _judged_marks(answer, scoring):
            row = _sheet_row(answer, metric, model) | {"metric": name}
            if not mark or not mark.judges:
                ranked.setdefault(digest(row), ((0.0, math.inf, 0), row))
                continue
            disagreement = max(mark.judges.values()) - min(mark.judges.values())
            # A score of 0 or 1 is a clear verdict, even where the threshold is 1.
            distance = abs(mark.score - metric.threshold) if 0 < mark.score < 1 else 1
            if distance == 1:
                clear_verdicts[name, mark.passed] += 1
            rank = (-disagreement, distance, clear_verdicts[name, mark.passed])
            ranked.setdefault(digest(row), (rank, row))
    best = sorted(ranked.values(), key=lambda pair: pair[0])[:size]
    rows = sorted((row for _, row in best), key=digest)
    columns = [name for name in SHEET_COLUMNS if name == "label" or any(row.get(name) for row in rows)]
    columns += sorted({name for row in rows for name in row} - set(SHEET_COLUMNS))
    return [{name: row.get(name, "") for name in columns} for row in rows]


def _judged_marks(answer: _ScoredAnswer, scoring: Scoring) -> Iterator[tuple[str, Judged, Mark | MetricResult | None]]:
    """Yields the name, metric and any mark of each judged metric that has an answer to read."""
    for name, metric in scoring.judged_for(answer.case).items():
        # Only the baseline (the unchanged prompt) has run, so a metric that compares with it has no second answer.
        lacks_rival = isinstance(metric, Pairwise) and not metric.takes_value
        if metric.applies(answer.case) and not lacks_rival and not is_empty(metric.targets(answer.transcript)[0]):
            yield name, metric, answer.marks.get(name)


def _sheet_row(answer: _ScoredAnswer, metric: Judged, model: str) -> dict[str, Any]:
    case = answer.case
    context = metric.evidence(case, answer.transcript) or ("(none)" if metric.needs_context else "")
    row = {"id": case.id, "input": case.input, "context": context}
    output = as_text(metric.targets(answer.transcript)[0]).strip()
    if not isinstance(metric, Pairwise):
        return {name: case.get(name) for name in metric.fields()} | row | {"output": output, "model": model}
    # Ordered by hash, so that the position does not give away which answer is the agent's.
    first, second = sorted([output, as_text(metric.wanted(case)).strip()], key=digest)
    return row | {"output_1": first, "output_2": second, "model_1" if first == output else "model_2": model}
