"""Case files that are xlsx workbooks. `sheets` does the low-level reading and editing.

Every cell is read as text, much as a spreadsheet shows it, so that a workbook reads like a CSV file:

    7 in the format 000    ->  "007"
    0.25 in the format 0%  ->  "25%"
    a date at midnight     ->  "2026-03-01"

Cells are written as text too, so a value is never run as a formula. A change is made in the sheet's own XML, and the
rest of the file is copied, since openpyxl drops what it does not know, such as queries and the sensitivity label.
"""

import io
import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from typing import Any

import openpyxl
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils.escape import unescape

from promptvet.cases.files import Changes, NewRows, Row
from promptvet.cases.sheets import (
    LAST_ROW,
    Worksheet,
    between,
    grown_tables,
    read_sheets,
    recalculate_on_opening,
    refusing_damage,
    repack,
    set_cells,
    without_unused_strings,
)
from promptvet.cases.tables import Header, TableFile, TableLine, cell_text, find_header
from promptvet.config.files import MAX_CELLS
from promptvet.errors import InputError, Problems, suggest
from promptvet.notices import Notice

MAX_CELL_CHARS = 32_767
# Excel keeps this many significant digits of a number.
EXCEL_DIGITS = 15
_TEXT_FORMAT = "@"
_WORKBOOK_PART = "xl/workbook.xml"
# Excel stores a control character as a code, such as "_x000D_". Only these codes are decoded: for any other, openpyxl
# does not tell whether the user typed the code as text.
_CONTROL_CODE = re.compile("_x00[01][0-9A-Fa-f]_")


class WorkbookFile(TableFile):
    """An xlsx workbook, in which one sheet holds the rows."""

    def parse(self, content: bytes) -> list[Row]:
        """Returns the rows of the sheet. Raises InputError for a cell without a usable value, such as #REF!."""
        sheet, header = self._find_table(read_sheets(content, self.path))
        place = f"{self.path} [{sheet.title}]"
        results = sheet
        if sheet.has_formulas:
            sheets = read_sheets(content, self.path, results=True)
            results = next(other for other in sheets if other.title == sheet.title)
        names = {column: name for column, name in enumerate(header.names, 1) if name}
        rows = [row for row in sheet.rows if row > header.line]
        if len(rows) * len(names) > MAX_CELLS:
            raise InputError(
                Notice("case_file.large_table", place=place, rows=len(rows), columns=len(names), limit=MAX_CELLS)
            )
        top_rows = _tops_of_merges(sheet, header, rows, names)
        problems = Problems()

        def text_at(row: int, column: int) -> str:
            source_row = top_rows.get((row, column), row)
            if cell := sheet.cell(source_row, column):
                try:
                    return _shown_text(results.cell(source_row, column))
                except InputError as error:
                    problems.append(
                        Notice("case_file.in_cell", place=f"{place}:{row}", cell=cell.coordinate, problem=str(error))
                    )
            return ""

        with refusing_damage(self.path):
            lines = [(row, [text_at(row, column) for column in names]) for row in rows]
        problems.raise_any()
        return self._rows_under(Header(header.line, list(names.values())), lines, place)

    def create(self, rows: NewRows) -> bytes:
        """Returns a new workbook with one sheet. Raises InputError for a value that is too long for a cell."""
        book = openpyxl.Workbook()
        if self.layout.sheet:
            book.active.title = self.layout.sheet
        for row, texts in self._stored_texts(self._new_table(rows), first_row=1).items():
            for column, text in texts.items():
                cell = book.active.cell(row, column, text)
                cell.data_type = "s"
                cell.number_format = _TEXT_FORMAT
        content = io.BytesIO()
        book.save(content)
        return content.getvalue()

    def append(self, content: bytes, rows: NewRows) -> bytes:
        """Returns the workbook with the rows below its last, and formatted like it."""
        sheets = read_sheets(content, self.path)
        sheet, header = self._find_table(sheets)
        last_row = max([*sheet.rows, *(merge.max_row for merge in sheet.merged)])
        new_last_row = last_row + len(rows)
        if new_last_row > LAST_ROW:
            raise InputError(Notice("case_file.sheet_is_full", file=str(self.path), limit=LAST_ROW))
        texts = self._stored_texts(self._cells_under(header, rows), first_row=last_row + 1)
        with refusing_damage(self.path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            xml = set_cells(archive.read(sheet.part), texts, styled_like=last_row if last_row > header.line else 0)
            tables = grown_tables(archive, sheet.part, last_row, new_last_row)
            return _with_parts(archive, {sheet.part: xml, **tables}, sheets)

    def _add_to_empty(self, content: bytes, rows: NewRows) -> bytes:
        # The other sheets may hold someone's work, so the workbook is not replaced by a new one.
        return self.append(content, rows)

    def _apply(self, content: bytes, row: Row, index: int, changes: Changes) -> bytes:
        """Sets some cells of a row. A column that the sheet lacks is added to the right of all its content."""
        sheets = read_sheets(content, self.path)
        sheet, header = self._find_table(sheets)
        place = f"{self.path} [{sheet.title}]:{row.line}"
        last_column = max([*map(max, sheet.rows.values()), *(merge.max_col for merge in sheet.merged)])
        texts: dict[int, dict[int, str]] = {header.line: {}, row.line: {}}
        for (name,), value in changes.items():
            if name in header.names:
                column = header.names.index(name) + 1
            else:
                last_column += 1
                column = last_column
                texts[header.line][column] = name
            old_cell = sheet.cell(row.line, column)
            if old_cell and old_cell.data_type == "f":
                raise InputError(Notice("case_file.editing_formula", place=place, cell=old_cell.coordinate))
            texts[row.line][column] = _stored_text(cell_text(value), place)
        with refusing_damage(self.path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _with_parts(archive, {sheet.part: set_cells(archive.read(sheet.part), texts)}, sheets)

    def _without(self, content: bytes, rows: Sequence[Row], indexes: Collection[int]) -> bytes:
        """Empties the rows' cells. No other cell moves, so whatever refers to one stays right."""
        sheets = read_sheets(content, self.path)
        sheet, header = self._find_table(sheets)
        columns = {column for column, name in enumerate(header.names, 1) if name}
        texts = {
            rows[index].line: dict.fromkeys(columns & sheet.rows[rows[index].line].keys(), "") for index in indexes
        }
        for cell in (sheet.cell(row, column) for row in texts for column in texts[row]):
            if cell.data_type == "f":
                raise InputError(Notice("case_file.removing_formula", file=str(self.path), cell=cell.coordinate))
        with refusing_damage(self.path), zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts = {sheet.part: set_cells(archive.read(sheet.part), texts)}
            return _with_parts(archive, parts | without_unused_strings(archive, parts), sheets)

    def _find_table(self, sheets: Sequence[Worksheet]) -> tuple[Worksheet, Header]:
        """Returns the sheet that holds the rows, and its header. Raises InputError unless there is exactly one."""
        title = self.layout.sheet
        if title:
            candidates = [sheet for sheet in sheets if sheet.title == title]
            if not candidates:
                advice = suggest(title, [sheet.title for sheet in sheets], "sheets")
                raise InputError(Notice("case_file.no_such_sheet", file=str(self.path), title=title, advice=advice))
        else:
            candidates = [sheet for sheet in sheets if sheet.is_visible]
        tables = []
        for sheet in candidates:
            if header := find_header(_raw_lines(sheet), self.layout.columns):
                tables.append((sheet, header))
        if not tables:
            raise InputError(Notice("case_file.no_table", file=str(self.path), column=self.layout.columns[0]))
        if len(tables) > 1:
            titles = ", ".join(sheet.title for sheet, _ in tables)
            raise InputError(Notice("case_file.several_tables", file=str(self.path), titles=titles))
        return tables[0]

    def _stored_texts(self, table: Sequence[Sequence[str]], first_row: int) -> dict[int, dict[int, str]]:
        """Returns what to store for each of a table's cells that is not empty, by row and then by column."""
        return {
            row: {column: _stored_text(text, f"{self.path}:{row}") for column, text in enumerate(texts, 1) if text}
            for row, texts in enumerate(table, first_row)
        }


def _with_parts(archive: zipfile.ZipFile, new_parts: Mapping[str, bytes], sheets: Sequence[Worksheet]) -> bytes:
    """Returns the workbook with some of its parts replaced."""
    # A formula's saved result may rest on a cell that has changed.
    if any(sheet.has_formulas for sheet in sheets):
        new_parts = {**new_parts, _WORKBOOK_PART: recalculate_on_opening(archive.read(_WORKBOOK_PART))}
    return repack(archive, new_parts)


def _raw_lines(sheet: Worksheet) -> Iterator[TableLine]:
    """Yields the rows that are not blank, with unformatted values, which is enough to find the header."""
    for row, cells in sheet.rows.items():
        if any(str(cell.value).strip() for cell in cells.values()):
            yield row, [str(cells[column].value) if column in cells else "" for column in range(1, max(cells) + 1)]


def _tops_of_merges(
    sheet: Worksheet, header: Header, rows: Sequence[int], columns: Collection[int]
) -> dict[tuple[int, int], int]:
    """Maps each (row, column) in a vertical merge to the merge's top row, whose value applies to all its rows."""
    top_rows = {}
    for merge in sheet.merged:
        if merge.min_row > header.line and merge.min_col in columns:
            for row in between(rows, merge.min_row, merge.max_row):
                top_rows[row, merge.min_col] = merge.min_row
    return top_rows


def _shown_text(cell: Any) -> str:
    """Returns a cell's value as a spreadsheet shows it. `cell` is None for a formula that has no saved result."""
    if not cell:
        raise InputError(Notice("case_file.no_result"))
    value = cell.value
    match value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            raise InputError(Notice("case_file.formula_error", error=value))
        case str():
            text = _CONTROL_CODE.sub(lambda code: unescape(code[0]), value)
            text = re.sub(r"\r\n?", "\n", text)
            return text if cell.number_format == _TEXT_FORMAT or "\n" in text else text.strip()
        case bool():
            return str(value).upper()
        case datetime() | date() | time() | timedelta():
            # Without a time of midnight, and without seconds of zero.
            return re.sub(r" 00:00:00$|(?<=:[0-9]{2}):00$", "", str(value))
    return _shown_number(value, cell.number_format)


def _shown_number(value: float, number_format: str) -> str:
    """Returns a number with the leading zeros or per cent sign that the sheet shows, and all of its decimals."""
    if abs(value) >= 10**EXCEL_DIGITS:
        raise InputError(Notice("case_file.long_number", limit=EXCEL_DIGITS))
    if number_format.endswith("%"):
        return f"{100 * value:.{EXCEL_DIGITS}g}%"
    # Sections are separated by ";", and the first is for positive numbers. "_x" is padding, and \ and " are escapes.
    pattern = re.sub(r'_.|[\\"]', "", number_format.partition(";")[0])
    # Digits in groups, as in the format 000-0000 for a postcode or a phone number.
    if re.fullmatch("0+([ -]0+)+", pattern):
        digits = f"{value:0{pattern.count('0')}}"
        if len(digits) == pattern.count("0"):
            return pattern.replace("0", "{}").format(*digits)
    # A format such as 000 or 0.00. It is applied only if it does not round the value.
    if fixed_point := re.fullmatch(r"0+(?:\.(0+))?", pattern):
        decimals = len(fixed_point[1] or "")
        shown = f"{value:0{len(pattern)}.{decimals}f}"
        if float(shown) == value:
            return shown
    return f"{value:.{EXCEL_DIGITS}g}"


def _stored_text(text: str, place: str) -> str:
    """Returns text with its control characters as Excel's codes. Raises InputError if it is too long for a cell."""
    stored: str = ILLEGAL_CHARACTERS_RE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
    if len(stored) > MAX_CELL_CHARS:
        raise InputError(Notice("case_file.long_cell", place=place, limit=MAX_CELL_CHARS))
    return stored
