"""`cases import`: writes promptvet's own cases from another tool's file, or from production."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases import fields as choosing
from promptvet.cases.fields import slice_value
from promptvet.cases.formats import Layout, read_rows
from promptvet.cases.identity import input_hash
from promptvet.cases.importing import FORMATS
from promptvet.cases.importing.source import Fields, ImportedRow, Masker
from promptvet.cases.reading import CaseReader
from promptvet.cases.tables import Row
from promptvet.cases.writing import check_writable, write_rows
from promptvet.config.files import encoding_option, write_files
from promptvet.config.settings import Cases
from promptvet.errors import InputError, suggest
from promptvet.records import Record
from promptvet.stats import stable_sample
from promptvet_metrics import Case
from promptvet_metrics.values import quote, whole_characters


class LeftOut(Record, frozen=True):
    """What an import could not carry over: a `whole_row`, or a part of one."""

    place: str
    whole_row: bool
    what: str


class Imported(Record, frozen=True):
    """`masked` counts each kind of personal data, duplicates included."""

    format: Literal[1] = 1
    out: str
    rows: int
    cases: int
    duplicates: int
    masked: dict[str, int]
    left_out: list[LeftOut]


# A row in a shape that its tool never writes.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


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
    """What has no equivalent is listed in `left_out`. Raises InputError if no row makes a case."""
    if source not in FORMATS:
        raise InputError(f'--from: there is no format "{source}". {suggest(source, FORMATS, "formats")}')
    if (slice and not sample) or (sample is not None and sample < 1):
        raise InputError("--sample: give the number of cases to keep, 1 or more.")
    check_writable(target := Path(out))
    form, left_out, masker = FORMATS[source], list[LeftOut](), Masker()
    layout = Layout([*filter(None, [input]), *form.columns], encoding_option(encoding), sheet=sheet, foreign=True)
    try:
        rows = list(form.unwrap(read_rows(Path(file), layout)))
    except MALFORMED as error:
        raise InputError(f"{file}: is not in the {source} format ({error!r}). Check `--from`.") from None
    converted = [each for row in rows for each in _convert(row, source, input, expected, left_out)]
    if not converted:
        raise InputError(*(f"{each.place}: {each.what}" for each in left_out), f"{file}: no row makes a case.")
    if expected and not any("expected" in each for each in converted):
        raise InputError(f'--expected: no row has "{expected}". {suggest(expected, converted[0], "fields")}')
    if form.production and mask:
        converted = [_masked(each, masker) for each in converted]
    found = _read(converted)
    distinct = _distinct(found) if form.production else found
    cases = [case for case, _ in distinct]
    if sample:
        field = slice and choosing.field_named(slice, cases, "--slice")
        cases = stable_sample(cases, sample, lambda case: field and slice_value(case, field))
    kept = {case.id for case in cases}
    write_files({target: write_rows([fields for case, fields in distinct if case.id in kept], target)})
    return Imported(
        out=str(target),
        rows=len(rows),
        cases=len(cases),
        duplicates=len(found) - len(distinct),
        masked=masker.counts if form.production and mask else {},
        left_out=left_out,
    )


def _reader() -> CaseReader:
    return CaseReader(Cases(path=["."]), Path(), [], None)


def _convert(row: Row, source: str, input: str | None, expected: str | None, left_out: list[LeftOut]) -> list[Fields]:
    try:
        if not isinstance(row.values, dict):
            raise InputError(f"is not a case: {quote(row.values, 60)}. If it names a file, import that.")
        item = ImportedRow(dict(row.values), input, expected)
        cases: list[Fields] = whole_characters(list(FORMATS[source].convert(item)))
        for each in cases:
            _reader().case(Row(row.place, each))
    except (InputError, *MALFORMED) as error:
        why = str(error) if isinstance(error, InputError) else f"is not in the {source} format ({error!r})."
        left_out.append(LeftOut(place=row.place, whole_row=True, what=why))
        return []
    left_out += [LeftOut(place=row.place, whole_row=False, what=each) for each in dict.fromkeys(item.lost)]
    return cases


def _masked(fields: Fields, masker: Masker) -> Fields:
    """A trace's id has long runs of digits by chance, so each of its words is judged whole."""
    own = {name: masker.mask(value) for name, value in fields.items() if name != "id"}
    words = [Masker().mask(each) for each in re.split("[_:/]", str(fields.get("id")))]
    is_personal = "id" not in fields or any(re.fullmatch(r"\[[A-Z]+\]|.*\[EMAIL\].*", each) for each in words)
    return own if is_personal else {"id": fields["id"], **own}


def _read(converted: list[Fields]) -> list[tuple[Case, Fields]]:
    reader = _reader()
    return [(reader.case(Row("", each)), each) for each in _with_own_ids(converted)]


def _with_own_ids(converted: list[Fields]) -> Iterator[Fields]:
    seen: Counter[str] = Counter()
    for fields in converted:
        seen[name := str(fields.get("id"))] += 1
        yield fields | {"id": f"{name}-{seen[name]}"} if "id" in fields and seen[name] > 1 else fields


def _distinct(found: list[tuple[Case, Fields]]) -> list[tuple[Case, Fields]]:
    """For each input, the first of the cases whose reply went furthest."""
    first: dict[str, tuple[Case, Fields]] = {}
    for case, fields in found:
        if (key := input_hash(case)) not in first or _progress(fields) > _progress(first[key][1]):
            first[key] = case, fields
    return list(first.values())


def _progress(fields: Fields) -> float:
    """Each request of a tool loop may have a row of its own, and only the last one ends in the answer."""
    if "output" not in fields:
        return 0
    reply = fields["output"]
    is_unfinished = isinstance(reply, list) and (reply[-1]["role"] != "assistant" or "tool_calls" in reply[-1])
    return len(reply) if is_unfinished else math.inf
