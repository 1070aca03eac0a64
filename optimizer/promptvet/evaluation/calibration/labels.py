"""Label files: which answers are most worth a person's label, and how the labels are read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from promptvet.cases.fields import steps_of
from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.reading import read_input
from promptvet.cases.tables import Row, header_key
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.records import Attempt, Evaluation, MetricResult, attempts_by_id
from promptvet_metrics import Case, Mark, Transcript
from promptvet_metrics.judged import Judged
from promptvet_metrics.rubrics import Pairwise, Scale
from promptvet_metrics.values import as_text, is_empty, normal, quote

Kind = Literal["yes/no", "score", "pairs"]

OWN_COLUMNS = ["id", "input", "metric", "label", "preferred"]
OWN_COLUMNS += [name + suffix for name in ("output", "model") for suffix in ("", "_1", "_2")]
VERDICTS = dict.fromkeys(("pass", "passed", "yes", "y", "true", "solved", "是", "对", "通过", "合格"), 1.0)
VERDICTS |= dict.fromkeys(("fail", "failed", "no", "n", "false", "否", "错", "不通过", "未通过", "不合格"), 0.0)
VERDICTS |= {"partly solved": 0.5}
CHOICES = dict.fromkeys(("1", "1.0", "a", "output 1"), 1.0) | dict.fromkeys(("2", "2.0", "b", "output 2"), 0.0)
TIES = ("tie", "平局", "持平")


@dataclass(frozen=True)
class Labelled:
    """`label` runs from 0 to 1. For a pair, it is 1 if the first output is preferred.

    `declared` is the metric as the experiment has it, and `metric` is a copy that reads this row's columns.
    `in_words` says that the label was a word, such as "pass", and not a number.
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


@dataclass(frozen=True)
class Labels:
    """Rows by metric and kind. Those `skipped` have no label, or a tie."""

    groups: dict[tuple[str, Kind], list[Labelled]]
    skipped: int


@dataclass(frozen=True)
class Asked:
    """A row as a question to a person: its `values` in promptvet's spelling, and its label so far as a `word`."""

    values: Mapping[str, Any]
    case: Case
    name: str
    metric: Judged
    is_pair: bool
    word: str


class LabelReader:
    """A row takes the fields that it lacks from the one of these `cases` that has the same input."""

    def __init__(self, scoring: Scoring, cases: Sequence[Case]) -> None:
        self._scoring = scoring
        self._by_input: dict[str, list[Case]] = defaultdict(list)
        for case in cases:
            self._by_input[normal(case.input)] += steps_of(case)[-1:]
        used = [name for _, metric in scoring.judged for name in metric.fields()]
        self._spelling = {header_key(name): name for name in (*used, "expected", "context", *OWN_COLUMNS)}

    def case(self, row: Row, number: int) -> tuple[dict[str, Any], Case]:
        if not isinstance(row.values, dict):
            raise InputError("is not a row. Write it as an object with input, output, metric and label.")
        values = {self._spelling.get(header_key(key)) or key: each for key, each in row.values.items()}
        case = _case(values, self._by_input, number)
        if lacking := [key for each in _suffixes(values) if (key := f"output{each}") not in values]:
            raise InputError(f'has no "{lacking[0]}". Give each row an output, or an output_1 and an output_2.')
        return values, case

    def asked(self, values: Mapping[str, Any], case: Case) -> Asked:
        """Raises InputError unless the metric could judge the row."""
        is_pair = _is_pair(values)
        name, metric = _metric(values.get("metric"), is_pair, _judged(self._scoring, case))
        if isinstance(metric, Pairwise) and not is_pair and not metric.takes_value:
            raise InputError(f'"{name}" compares two answers. Give them as output_1 and output_2.')
        used = _as_used(metric, is_pair)
        if lacking := [each for each in used.fields() + ["context"] * used.needs_context if is_empty(case.get(each))]:
            raise InputError(f'has no "{lacking[0]}", which "{name}" needs. Add that column.')
        try:
            used.check(case)
        except ValueError as error:
            raise InputError(f"metrics.{name}: {error}.") from None
        return Asked(values, case, name, metric, is_pair, _word(values))


def read_labels(path: Path, encoding: str, scoring: Scoring, cases: Sequence[Case]) -> Labels:
    reader, rows = LabelReader(scoring, cases), read_rows(path, Layout(["input"], encoding))
    found, problems = defaultdict(list), Problems()
    for number, row in enumerate(rows, 1):
        with problems.collect(row.place):
            values, case = reader.case(row, number)
            if (word := _word(values)) and not (_is_pair(values) and header_key(word) in TIES):
                labelled = _labelled(row.place, reader.asked(values, case))
                found[labelled.name, len(labelled.outputs)].append(labelled)
    problems.raise_any()
    if not found:
        raise InputError(f'{path}: no row has a label. Fill in the "label" column.')
    groups = {(each[0].name, _kind(each)): _on_one_scale(each) for each in found.values()}
    return Labels(groups, len(rows) - sum(map(len, groups.values())))


def _case(values: Mapping[str, Any], by_input: Mapping[str, list[Case]], number: int) -> Case:
    asked = read_input({"input": None, **values}, "input")
    name = f"row {number}" if is_empty(values.get("id")) else normal(values["id"])
    alike = by_input.get(normal(asked), [])
    known = next((each for each in alike if each.id == name), alike[0] if len(alike) == 1 else Case(name, asked))
    known = replace(known, id=known.id or name, input=asked)
    own = {key: each for key, each in values.items() if key not in OWN_COLUMNS and not is_empty(each)}
    return replace(known, expected=own.get("expected", known.expected), fields={**known.fields, **own})


def _is_pair(values: Mapping[str, Any]) -> bool:
    return not all(is_empty(values.get(key)) for key in ("output_1", "output_2"))


def _suffixes(values: Mapping[str, Any]) -> tuple[str, ...]:
    return ("_1", "_2") if _is_pair(values) else ("",)


def _word(values: Mapping[str, Any]) -> str:
    return next((normal(values[key]) for key in ("label", "preferred") if not is_empty(values.get(key))), "")


def _as_used(metric: Judged, is_pair: bool) -> Judged:
    """The row holds the other answer of a pair, and what `of` and `context` pointed to."""
    rival = {"against": "baseline"} if isinstance(metric, Pairwise) and is_pair else {}
    return metric.model_copy(update={"of": "output", "context": None, **rival})


def _labelled(place: str, row: Asked) -> Labelled:
    outputs, authors = (
        tuple(
            "" if is_empty(each := row.values.get(key + end)) else as_text(each).strip()
            for end in _suffixes(row.values)
        )
        for key in ("output", "model")
    )
    if (label := meaning(row.word, row.is_pair)) is None:
        advice = "is no verdict. Write pass, fail, or a score from 0 to 1 or 1 to 5"
        raise InputError(
            f"the label {quote(row.word)} {'names no output. Write 1, 2 or tie' if row.is_pair else advice}."
        )
    metric, in_words = _as_used(row.metric, row.is_pair), header_key(row.word) in VERDICTS
    return Labelled(place, row.name, row.metric, metric, row.case, outputs, authors, label, in_words)


def _judged(scoring: Scoring, case: Case) -> dict[str, Judged]:
    """Where several cases have their own metric of one name, this case's counts."""
    return dict(scoring.judged) | scoring.judged_for(case)


def _metric(written: Any, is_pair: bool, judged: Mapping[str, Judged]) -> tuple[str, Judged]:
    if is_empty(written):
        fitting = [name for name, each in judged.items() if isinstance(each, Pairwise) == is_pair] or list(judged)
        if len(fitting) != 1:
            raise InputError(f'has no "metric". Name one of these in that column: {", ".join(judged)}.')
        return fitting[0], judged[fitting[0]]
    if (name := normal(written)) not in judged:
        raise InputError(f'the experiment has no judged metric "{name}". {suggest(name, judged, "judged metrics")}')
    return name, judged[name]


def meaning(word: str, is_pair: bool) -> float | None:
    """A label as a number from 0 to 5. None if it is no label."""
    if is_pair:
        return 0.5 if header_key(word) in TIES else CHOICES.get(header_key(word))
    try:
        return float(word) if 0 <= float(word) <= 5 else None
    except ValueError:
        return VERDICTS.get(header_key(word))


def _kind(rows: Sequence[Labelled]) -> Kind:
    if len(rows[0].outputs) == 2:
        return "pairs"
    return "score" if _are_ratings(rows) or any(row.label not in (0, 1) for row in rows) else "yes/no"


def _are_ratings(rows: Sequence[Labelled]) -> bool:
    """A 1 is the top of 0 to 1, and the bottom of 1 to 5. The other labels, or else the metric, say which."""
    all_ones = all(row.label == 1 and not row.in_words and len(row.outputs) == 1 for row in rows)
    return any(row.label > 1 for row in rows) or (all_ones and isinstance(rows[0].metric, Scale))


def _on_one_scale(rows: list[Labelled]) -> list[Labelled]:
    if not _are_ratings(rows):
        return rows
    if odd := [row for row in rows if row.label < 1 or row.in_words]:
        raise InputError(*(f"{row.place}: other labels of this metric run from 1 to 5. Use that scale." for row in odd))
    return [replace(row, label=(row.label - 1) / 4) for row in rows]


COLUMNS = ("id", "metric", "input", "context", "output", "output_1", "output_2", "label", "model", "model_1", "model_2")


Answer = tuple[Case, Transcript, Mapping[str, Mark | MetricResult]]


def choose(evaluation: Evaluation, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    steps = [step for outcome in evaluation.answered for step in outcome.attempts[0].steps]
    answers: list[Answer] = [(step.case, step.transcript, step.marks) for step in steps]
    return _chosen(answers, evaluation.candidate.model or "", scoring, size)


def choose_from_results(
    results: Sequence[Attempt], cases: Mapping[str, Case], model: str, scoring: Scoring, size: int
) -> list[dict[str, Any]]:
    """From a stored run. It lacks some of what the judge was shown in a conversation, so those are left out."""
    answers: list[Answer] = [
        (cases[each.id], Transcript(each.output or "", each.messages, each.data), each.metrics)
        for each, *_ in attempts_by_id(results).values()
        if not each.turns
    ]
    return _chosen(answers, model, scoring, size)


def _chosen(answers: Sequence[Answer], model: str, scoring: Scoring, size: int) -> list[dict[str, Any]]:
    """First where a panel disagreed, then scores near the threshold, then passes and failures in turn.

    The rows come shuffled and without the judge's verdict, which would sway the person.
    """
    ranked = []
    clear_so_far: Counter[tuple[str, bool]] = Counter()
    for case, transcript, name, metric, mark in sorted(_marks(answers, scoring), key=lambda m: digest(m[0].id)):
        spread = max(mark.judges.values()) - min(mark.judges.values())
        # A score of 0 or 1 is a clear verdict, even where the threshold is 1.
        distance = abs(mark.score - metric.threshold) if 0 < mark.score < 1 else 1
        clear_so_far[name, mark.passed] += distance == 1
        row = _row(case, transcript, metric, model) | {"metric": name}
        ranked.append(((-spread, distance, clear_so_far[name, mark.passed]), row))
    rows = sorted((row for _, row in sorted(ranked, key=lambda each: each[0])[:size]), key=digest)
    columns = [name for name in COLUMNS if name == "label" or any(row.get(name) for row in rows)]
    columns += sorted({name for row in rows for name in row} - set(COLUMNS))
    return [{name: row.get(name, "") for name in columns} for row in rows]


def _marks(
    answers: Sequence[Answer], scoring: Scoring
) -> Iterator[tuple[Case, Transcript, str, Judged, Mark | MetricResult]]:
    for case, transcript, marks in answers:
        for name, metric in scoring.judged_for(case).items():
            # Only the baseline has run, so a metric that compares with the baseline has no second answer to show.
            has_rival = not isinstance(metric, Pairwise) or metric.takes_value
            if has_rival and (mark := marks.get(name)) and mark.judges:
                yield case, transcript, name, metric, mark


def _row(case: Case, transcript: Transcript, metric: Judged, model: str) -> dict[str, Any]:
    row = {
        "id": case.id,
        "input": case.input,
        "context": metric.evidence(case, transcript) or "(none)" * metric.needs_context,
    }
    output = as_text(metric.targets(transcript)[0]).strip()
    if not isinstance(metric, Pairwise):
        return {name: case.get(name) for name in metric.fields()} | row | {"output": output, "model": model}
    first, second = sorted([output, as_text(metric.wanted(case)).strip()], key=digest)
    return row | {"output_1": first, "output_2": second, "model_1" if first == output else "model_2": model}
