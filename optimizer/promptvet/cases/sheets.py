"""A workbook's sheets, as the cells that they store. Time and memory follow the file's size, never a range's."""

import io
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.worksheet.cell_range import CellRange

from promptvet.config.files import MAX_CELLS, MAX_FILE_BYTES, read_bytes
from promptvet.errors import InputError

LAST_ROW, LAST_COLUMN = 1_048_576, 16_384
_DAMAGE = (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError, OSError, RuntimeError)


@dataclass(frozen=True)
class Worksheet:
    """`rows` has the cells that hold something, by row and column. `linked_cells` counts those under a hyperlink.

    `part` is its file's name in the archive.
    """

    title: str
    part: str
    is_visible: bool
    rows: dict[int, dict[int, Any]]
    merged: list[Any]
    linked_cells: int

    def cell(self, row: int, column: int) -> Any:
        return self.rows.get(row, {}).get(column)

    @property
    def has_formulas(self) -> bool:
        return any(cell.data_type == "f" for cells in self.rows.values() for cell in cells.values())

    @property
    def cells_in_ranges(self) -> int:
        return self.linked_cells + sum(map(_area, self.merged))


def read_sheets(path: Path, results: bool = False, content: bytes | None = None) -> list[Worksheet]:
    """With `results`, a formula's cell holds its saved result. `content` is the file's, if it is already read."""
    stored = io.BytesIO(content or read_bytes(path))
    with refusing_damage(path):
        with zipfile.ZipFile(stored) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"{path}: unpacks to over {MAX_FILE_BYTES:,} bytes. Split it.")
        book = openpyxl.load_workbook(stored, read_only=True, keep_links=False)
        return [_read(each, results, path) for each in book.worksheets]


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _DAMAGE:
        raise InputError(f"{path}: is not an xlsx workbook, or has a password. Save it as a plain .xlsx.") from None


def within(numbers: Sequence[int], first: int, last: int) -> Sequence[int]:
    """Those of the sorted `numbers` from `first` to `last`."""
    return numbers[bisect_left(numbers, first) : bisect_right(numbers, last)]


def _read(source: Any, results: bool, path: Path) -> Worksheet:
    """With openpyxl's own parser. Its worksheets either make a cell for every place in a range, or omit merges."""
    book, count = source.parent, 0
    rows: dict[int, dict[int, Any]] = {}
    with source._get_source() as xml:
        formats = book.epoch, book._date_formats, book._timedelta_formats
        parser = WorkSheetParser(xml, source._shared_strings, results, *formats)
        for _, cells in parser.parse():
            for cell in cells:
                if cell["column"] > LAST_COLUMN or cell["row"] > LAST_ROW:
                    raise ValueError("a cell is outside the sheet")
                # A formula whose result is "" has no value, only a type.
                if cell["value"] is not None or (results and cell["data_type"] != "n"):
                    rows.setdefault(cell["row"], {})[cell["column"]] = ReadOnlyCell(source, **cell)
            if (count := count + len(cells)) > MAX_CELLS:
                raise InputError(f"{path} [{source.title}]: has over {MAX_CELLS:,} cells. Split it.")
    merged = [CellRange(each.ref) for each in parser.merged_cells.mergeCell] if parser.merged_cells else []
    linked = sum(_area(CellRange(each.ref)) for each in parser.hyperlinks.hyperlink if ":" in each.ref)
    is_visible = source.sheet_state == "visible"
    return Worksheet(source.title, source._worksheet_path, is_visible, _shown(rows, merged), merged, linked)


def _shown(rows: dict[int, dict[int, Any]], merged: list[Any]) -> dict[int, dict[int, Any]]:
    """In order, and without the values that a merge hides."""
    filled_rows = defaultdict(list)
    for row in sorted(rows):
        for column in rows[row]:
            filled_rows[column].append(row)
    columns = sorted(filled_rows)
    for each in merged:
        for column in within(columns, each.min_col, each.max_col):
            first_hidden = each.min_row + (column == each.min_col)
            for row in within(filled_rows[column], first_hidden, each.max_row):
                rows[row].pop(column, None)
    return {row: rows[row] for row in sorted(rows) if rows[row]}


def _area(cells: Any) -> int:
    return int(cells.size["rows"] * cells.size["columns"])
