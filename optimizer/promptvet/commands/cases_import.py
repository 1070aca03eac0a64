"""The `cases import` command, which converts another tool's test cases, or production logs, to a new case file.

    import_cases("log.jsonl", source="chat", out="cases.jsonl", sample=200)

The importers in `cases.importing` convert the rows. Cases from production then have their private values masked and
their duplicates dropped, and are marked as imported. A row that cannot be converted is reported in the result, and
does not stop the import.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.fields import field_named, slice_value
from promptvet.cases.files import Layout, Row, case_file, check_writable
from promptvet.cases.identity import input_hash
from promptvet.cases.importing import FORMATS
from promptvet.cases.importing.masking import Masker
from promptvet.cases.importing.source import Fields, ImportedRow
from promptvet.cases.importing.stand_ins import masking_key
from promptvet.cases.reading import CaseReader
from promptvet.config.approval import IMPORTED_FIELD
from promptvet.config.files import encoding_option
from promptvet.config.settings import Cases
from promptvet.errors import InputError, suggest
from promptvet.notices import Notice, Text
from promptvet.records import Record
from promptvet.stats import stable_sample
from promptvet_metrics import Case
from promptvet_metrics.records import digest, excerpt, replace_surrogates

# What an importer raises for a row in a shape that its tool never writes.
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


class LeftOut(Record, frozen=True):
    """Something that an import left out: a whole row, or a part of one. `place` locates the row in the file."""

    place: Text
    whole_row: bool
    what: Text


class Imported(Record, frozen=True):
    """The result of `cases import`.

    Attributes:
        rows: The number of rows read.
        cases: The number of cases written.
        masked: How many private values of each kind were masked, including those in dropped duplicates.
    """

    format: Literal[1] = 1
    out: str
    rows: int
    cases: int
    duplicates: int
    masked: dict[str, int]
    left_out: list[LeftOut]


def import_cases(
    file: str | PathLike[str],
    *,
    source: str,
    out: str | PathLike[str],
    input: str | None = None,
    expected: str | None = None,
    sample: int | None = None,
    slice: str | None = None,
    mask: bool = True,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Imported:
    """Writes the cases in `file`, which is in the format `source`, to the new file `out`.

    What has no equivalent is listed in the result's `left_out`. Raises InputError if no row makes a case.
    """
    if source not in FORMATS:
        raise InputError(Notice("importing.no_format", format=source, advice=suggest(source, FORMATS, "formats")))
    if (slice and not sample) or (sample is not None and sample < 1):
        raise InputError(Notice("importing.bad_sample"))
    target = Path(out)
    check_writable(target)
    source_format = FORMATS[source]
    columns = [*filter(None, [input]), *source_format.columns]
    layout = Layout(columns, encoding_option(encoding), sheet=sheet, foreign=True)
    try:
        rows = list(source_format.unwrap(list(source_format.read(case_file(Path(file), layout)))))
    except _MALFORMED as error:
        raise InputError(Notice("importing.other_format", file=str(file), format=source, error=repr(error))) from None

    converted: list[Fields] = []
    left_out: list[LeftOut] = []
    checker = _plain_reader()
    for row in rows:
        row_cases, row_left_out = _convert(row, source, ImportedRow({}, input, expected, Path(file).parent), checker)
        converted += row_cases
        left_out += row_left_out
    if not converted:
        causes = [Notice("list.named", name=item.place, reason=item.what) for item in left_out]
        raise InputError(*causes, Notice("importing.no_cases", file=str(file)))
    if expected and not any("expected" in fields for fields in converted):
        advice = suggest(expected, converted[0], "fields")
        raise InputError(Notice("importing.no_expected", name=expected, advice=advice))

    masked_counts: dict[str, int] = {}
    if source_format.production and mask:
        masker = Masker(masking_key())
        converted = masker.mask_cases(converted)
        masked_counts = masker.counts
    if source_format.production:
        converted = [fields | {IMPORTED_FIELD: source} for fields in converted]
    # A reader numbers the copies that it has seen, so the ids must come from a new one.
    reader = _plain_reader()
    pairs = [(reader.case(Row("", fields)), fields) for fields in _with_unique_ids(converted)]
    distinct = _without_duplicates(pairs) if source_format.production else pairs
    kept = _sample([case for case, _ in distinct], sample, slice)
    kept_ids = {case.id for case in kept}
    case_file(target).save_new([fields for case, fields in distinct if case.id in kept_ids])
    return Imported(
        out=str(target),
        rows=len(rows),
        cases=len(kept),
        duplicates=len(pairs) - len(distinct),
        masked=masked_counts,
        left_out=left_out,
    )


def _plain_reader() -> CaseReader:
    """Returns the reader of an experiment with default settings."""
    return CaseReader(Cases(path=["."]), folder=Path(), fields_used=[], recorded=None)


def _convert(row: Row, source: str, blank: ImportedRow, checker: CaseReader) -> tuple[list[Fields], list[LeftOut]]:
    """Returns the cases that a row makes, and what was left out. If any case is invalid, the whole row is left out."""
    try:
        if isinstance(row.values, InputError):
            raise row.values
        if not isinstance(row.values, dict):
            raise InputError(Notice("importing.row_not_a_case", text=excerpt(row.values, 60)))
        imported_row = replace(blank, values=dict(row.values), lost=[])
        cases: list[Fields] = replace_surrogates(list(FORMATS[source].convert(imported_row)))
        for fields in cases:
            checker.case(Row(row.place, fields))
    except InputError as error:
        return [], [LeftOut(place=row.place, whole_row=True, what=str(error))]
    except _MALFORMED as error:
        why = Notice("importing.row_other_format", format=source, error=repr(error))
        return [], [LeftOut(place=row.place, whole_row=True, what=why)]
    return cases, [LeftOut(place=row.place, whole_row=False, what=part) for part in dict.fromkeys(imported_row.lost)]


def _with_unique_ids(cases: list[Fields]) -> list[Fields]:
    """Returns the cases with repeated ids numbered, as in "a", "a-2", "a-3"."""
    counts: Counter[str] = Counter()
    unique = []
    for fields in cases:
        case_id = str(fields.get("id"))
        counts[case_id] += 1
        if "id" in fields and counts[case_id] > 1:
            fields = fields | {"id": f"{case_id}-{counts[case_id]}"}
        unique.append(fields)
    return unique


def _without_duplicates(pairs: list[tuple[Case, Fields]]) -> list[tuple[Case, Fields]]:
    """Keeps the first case for each input and reply. A different reply is no duplicate: it may be the wrong one.

    A log may have a row for each request of a tool loop. A reply that is missing, or that another row completes, is
    dropped too.
    """
    keys = [(input_hash(case), _steps(fields)) for case, fields in pairs]
    completed: defaultdict[str, set[tuple[str, ...]]] = defaultdict(set)
    for question, steps in keys:
        completed[question].update(steps[:end] for end in range(len(steps)))
    distinct: dict[str, tuple[Case, Fields]] = {}
    for (question, steps), (case, fields) in zip(keys, pairs, strict=True):
        if steps not in completed[question]:
            # The same reply can be right for one context or expected answer, and wrong for another.
            distinct.setdefault(digest([question, steps, case.expected, fields.get("context")]), (case, fields))
    return list(distinct.values())


def _steps(fields: Fields) -> tuple[str, ...]:
    """Returns a hash of each message in a recorded reply, without the ids of its calls, which differ every time."""
    reply = fields.get("output", [])
    steps = []
    for message in reply if isinstance(reply, list) else [{"content": reply}]:
        calls = [call.get("function") for call in message.get("tool_calls", [])]
        steps.append(digest([message.get("content"), message.get("function_call"), calls]))
    return tuple(steps)


def _sample(cases: list[Case], size: int | None, slice_name: str | None) -> list[Case]:
    """Returns a fixed sample, stratified by any slice. Without a `size`, it is all of the cases."""
    if not size:
        return cases
    field = slice_name and field_named(slice_name, cases, "--slice")
    return stable_sample(cases, size, lambda case: field and slice_value(case, field))
