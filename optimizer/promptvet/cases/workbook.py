"""xlsx files. Each cell reads as text, as it would from a CSV file, and is written as text."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils.escape import unescape

from promptvet.cases.sheets import LAST_ROW, Worksheet, read_sheets, refusing_damage, within
from promptvet.cases.tables import Header, Record, Row, find_header, table_rows
from promptvet.config.files import MAX_CELLS, read_bytes
from promptvet.errors import InputError, Problems, suggest

TEXT_FORMAT = "@"
MOST_CELL_CHARS = 32_767
EXCEL_DIGITS = 15
# To save a workbook, openpyxl makes an object for each cell of a merged or linked range.
MAX_CELLS_IN_RANGES = 200_000
ELSEWHERE = "List a second case file in the experiment, and name it in `--to`."
# Parts that openpyxl would drop when it saves a workbook.
NOT_KEPT = ("xl/drawings/drawing", "xl/media", "xl/pivot", "xl/threadedComments", "xl/slicer", "xl/ctrlProps")
# Excel stores a control character as its code. openpyxl hides whether another code was typed as text.
_CONTROL_CODE = re.compile("_x00[01][0-9A-Fa-f]_")


@dataclass(frozen=True)
class Table:
    sheet: Worksheet
    header: Header


def read_workbook(path: Path, sheet: str | None, known: Sequence[str]) -> list[Row]:
    table, problems = find_table(read_sheets(path), path, sheet, known), Problems()
    place, results = f"{path} [{table.sheet.title}]", table.sheet
    if table.sheet.has_formulas:
        results = next(each for each in read_sheets(path, results=True) if each.title == table.sheet.title)
    names = {column: name for column, name in enumerate(table.header.names, 1) if name}
    lines = [row for row in table.sheet.rows if row > table.header.line]
    if len(lines) * len(names) > MAX_CELLS:
        raise InputError(
            f"{place}: {len(lines):,} rows of {len(names):,} columns are over {MAX_CELLS:,} cells. Split it."
        )
    # A label that is merged down over several rows is meant for each of them.
    tops = {
        (row, merged.min_col): merged.min_row
        for merged in table.sheet.merged
        if merged.min_row > table.header.line and merged.min_col in names
        for row in within(lines, merged.min_row, merged.max_row)
    }

    def text(row: int, column: int) -> str:
        at = tops.get((row, column), row), column
        if not (stored := table.sheet.cell(*at)):
            return ""
        with problems.collect(f"{place}:{row}: cell {stored.coordinate}"):
            if not (cell := results.cell(*at)):
                raise InputError("is a formula with no saved result. Open the file in a spreadsheet, and save it.")
            return _text(cell)
        return ""

    with refusing_damage(path):
        records = [(row, [text(row, column) for column in names]) for row in lines]
    problems.raise_any()
    return table_rows(records, Header(table.header.line, list(names.values())), place)


def new_workbook(records: Sequence[Sequence[str]], path: Path, sheet: str | None = None) -> bytes:
    book = openpyxl.Workbook()
    book.active.title = sheet or book.active.title
    _write(book.active, 1, records, path)
    return _saved(book)


def workbook_header(path: Path, sheet: str | None, known: Sequence[str]) -> Header:
    return find_table(read_sheets(path), path, sheet, known).header


def extended_workbook(path: Path, sheet: str | None, known: Sequence[str], records: Sequence[Sequence[str]]) -> bytes:
    sheets = read_sheets(path)
    _check_can_save(path, sheets)
    table = find_table(sheets, path, sheet, known)
    last = max([*table.sheet.rows, *(each.max_row for each in table.sheet.merged)])
    if last + len(records) > LAST_ROW:
        raise InputError(f"{path}: a sheet holds at most {LAST_ROW:,} rows. {ELSEWHERE}")
    with refusing_damage(path):
        book = openpyxl.load_workbook(io.BytesIO(read_bytes(path)), rich_text=True)
    _write(book[table.sheet.title], last + 1, records, path)
    for styled in book[table.sheet.title].tables.values():
        styled.ref = re.sub(f"(?<=[A-Z]){last}$", str(last + len(records)), styled.ref)
        if styled.autoFilter:
            styled.autoFilter.ref = styled.ref
    return _saved(book)


def _check_can_save(path: Path, sheets: Sequence[Worksheet]) -> None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        extended = any(b"<extLst" in archive.read(name) for name in names if name.startswith("xl/worksheets/"))
    if extended or any(each.has_formulas for each in sheets) or any(name.startswith(NOT_KEPT) for name in names):
        raise InputError(
            f"{path}: holds formulas, pictures, charts or drop-down lists, which saving it here would damage. "
            + ELSEWHERE
        )
    if sum(each.cells_in_ranges for each in sheets) > MAX_CELLS_IN_RANGES:
        raise InputError(
            f"{path}: has over {MAX_CELLS_IN_RANGES:,} merged or linked cells, too many to save it here. {ELSEWHERE}"
        )


def find_table(sheets: Sequence[Worksheet], path: Path, title: str | None, known: Sequence[str]) -> Table:
    titles = [each.title for each in sheets]
    if title and title not in titles:
        raise InputError(f'{path}: has no sheet "{title}". {suggest(title, titles, "sheets")}')
    chosen = [each for each in sheets if (each.title == title if title else each.is_visible)]
    tables = [Table(each, header) for each in chosen if (header := find_header(_records(each), known))]
    if not tables:
        column = [*known, "input"][0]
        raise InputError(f'{path}: no sheet has a column "{column}". Name the input\'s in `cases.columns.input`.')
    if len(tables) > 1:
        names = ", ".join(each.sheet.title for each in tables)
        raise InputError(f"{path}: several sheets hold cases ({names}). Name one in `cases.sheet` or `--sheet`.")
    return tables[0]


def _records(sheet: Worksheet) -> Iterator[Record]:
    for row, cells in sheet.rows.items():
        if any(str(cell.value).strip() for cell in cells.values()):
            yield row, [str(cells[column].value) if column in cells else "" for column in range(1, max(cells) + 1)]


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            raise InputError(f"holds the error {value}. Correct its formula.")
        case str():
            text = re.sub(r"\r\n?", "\n", _CONTROL_CODE.sub(lambda found: unescape(found[0]), value))
            return text if cell.number_format == TEXT_FORMAT or "\n" in text else text.strip()
        case bool():
            return str(value).upper()
        case datetime() | date() | time() | timedelta():
            return re.sub(r" 00:00:00$|(?<=:[0-9]{2}):00$", "", str(value))
    return _number(value, cell.number_format)


def _number(value: float, form: str) -> str:
    """With the leading zeros or the per cent sign that the sheet shows, and never fewer decimals than it has."""
    if abs(value) >= 10**EXCEL_DIGITS:
        raise InputError(f"is a number of over {EXCEL_DIGITS} digits, which Excel rounds. Type it again as Text.")
    if form.endswith("%"):
        return f"{100 * value:.{EXCEL_DIGITS}g}%"
    form = re.sub(r'_.|[\\"]', "", form.partition(";")[0])
    if re.fullmatch("0+([ -]0+)+", form) and len(digits := f"{value:0{form.count('0')}}") == form.count("0"):
        return form.replace("0", "{}").format(*digits)
    if plain := re.fullmatch(r"(0+)(?:\.(0+))?", form):
        shown = f"{value:0{len(form)}.{len(plain[2] or '')}f}"
        if float(shown) == value:
            return shown
    return f"{value:.{EXCEL_DIGITS}g}"


def stored_text(text: str, place: str) -> str:
    stored: str = ILLEGAL_CHARACTERS_RE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
    if len(stored) > MOST_CELL_CHARS:
        raise InputError(f"{place}: a cell holds at most {MOST_CELL_CHARS:,} characters. Use .jsonl.")
    return stored


def _write(sheet: Any, first_row: int, records: Sequence[Sequence[str]], path: Path) -> None:
    for row, texts in enumerate(records, first_row):
        for column, text in enumerate(texts, 1):
            if text:
                cell = sheet.cell(row, column, stored_text(text, f"{path}:{row}"))
                cell.data_type, cell.number_format = "s", TEXT_FORMAT


def _saved(book: Any) -> bytes:
    book.save(content := io.BytesIO())
    return content.getvalue()
