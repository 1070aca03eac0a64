"""Tables, from CSV or a workbook: where the header is, and which cell is under which name."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from promptvet.errors import InputError, Problems
from promptvet.notices import Notice

log = logging.getLogger(__name__)

MOST_TITLE_ROWS = 10
CURLY = "Curly quotes (“ ”) do not quote a cell: use straight ones."
# A spreadsheet runs a cell that starts like this as a formula, unless an apostrophe comes first.
FORMULA = re.compile(r"'*(?!-[0-9.]+\Z)\s*[=+\-@]")

Record = tuple[int, list[str]]
"""A row's line number and cells."""


@dataclass(frozen=True)
class Row:
    """Only a table's row has a `line`."""

    place: str
    values: Any
    line: int = 0


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str = ""


def header_key(name: str) -> str:
    """Headers match whatever their case and spacing."""
    return " ".join(name.replace("_", " ").casefold().split())


def find_header(records: Iterable[Record], known: Sequence[str], delimiter: str = "") -> Header | None:
    """The first row that has one of the `known` names. With none known, the first that is not empty."""
    wanted = set(map(header_key, known))
    for line, cells in islice((each for each in records if "".join(each[1]).strip()), MOST_TITLE_ROWS):
        if not known or wanted & set(map(header_key, cells)):
            return Header(line, [unguarded(cell).strip() for cell in cells], delimiter)
    return None


def csv_header(text: str, path: Path, known: Sequence[str], required: bool = True) -> Header:
    """Under whichever separator gives the earliest header, and then the widest."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    found = [find_header(csv_records(text, path, each, strict=False), known, each) for each in delimiters]
    if any(found):
        return min(filter(None, found), key=lambda each: (each.line, -len(each.names)))
    if known and not required:
        return csv_header(text, path, [])
    first = text.strip().splitlines()[0][:120]
    advice = "Name the column that holds the input in `cases.columns.input`."
    advice = (
        CURLY if "“" in first else "Full-width commas (，) separate no cells: use `,`." if "，" in first else advice
    )
    raise InputError(f'{path}:1: has no column "{[*known, "input"][0]}". Its first line is: {first}. {advice}')


def csv_records(text: str, path: Path, delimiter: str, strict: bool = True) -> Iterator[Record]:
    """Spaces round a cell are stray, unless they are inside its quotes."""
    lines: list[str] = []

    def noted() -> Iterator[str]:
        for each in io.StringIO(text):
            lines.append(each)
            yield each

    def tidy(cell: str) -> str:
        return (
            cell if cell == cell.strip() or '"{}"'.format(cell.replace('"', '""')) in "".join(lines) else cell.strip()
        )

    reader, line = csv.reader(noted(), delimiter=delimiter, strict=strict, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, [unguarded(tidy(cell)) if strict else tidy(cell) for cell in cells]
            line = reader.line_num + 1
            lines.clear()
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: a quoted cell is not closed properly ({error}). "
            'Write a " inside a cell as "", and put nothing between its last quote and the separator.'
        ) from None


def table_rows(records: Iterable[Record], header: Header, place: str) -> list[Row]:
    names, rows, problems = header.names, [], Problems()
    named = [name for name in names if name]
    if repeated := [name for name in named if named.count(name) > 1]:
        raise InputError(f'{place}:{header.line}: two columns are called "{repeated[0]}". Rename one.')
    keys = list(map(header_key, names))
    width = max(index for index, name in enumerate(names, 1) if name)
    for line, cells in records:
        if (
            line <= header.line
            or not "".join(cells).strip()
            or [header_key(c.lstrip("\ufeff").strip('"')) for c in cells] == keys
        ):
            continue
        # A row that is too long or too short has its cells under the wrong headers.
        if len(cells) < width or "".join(cells[width:]).strip():
            advice = f"put double quotes round a cell that holds {header.delimiter!r} or a line break."
            problems.append(
                f"{place}:{line}: has {len(cells)} cells, and the header has {width}. Give it one for each "
                f"column, and {advice}{f' {CURLY}' * any('“' in cell for cell in cells)}"
            )
        elif header.delimiter == "\t" and any(cell.count("\t") >= width - 1 > 0 and "\n" in cell for cell in cells):
            log.warning(Notice("warning.swallowed_rows", place=f"{place}:{line}"))
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        rows.append(Row(f"{place}:{line}", values, line))
    problems.raise_any()
    return rows


def guarded(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
