"""Low-level access to xlsx files for `workbook`: reading the cells of sheets, and then editing a sheet's XML.

An xlsx file is a zip archive of XML files, called parts, with one part for each sheet. A small file can declare a huge
range, such as a merge of A1:XFD1048576. So this code visits only the cells that are stored, and its time and memory
never depend on the size of a range.
"""

import io
import re
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat
from xml.sax.saxutils import escape

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import SHEET_MAIN_NS

from promptvet.config.files import MAX_CELLS, MAX_FILE_BYTES
from promptvet.errors import InputError

# Excel's limits on the size of a sheet.
LAST_ROW = 1_048_576
LAST_COLUMN = 16_384
# openpyxl pads each row up to its last cell. A gap costs far less than a cell does, so this is higher than MAX_CELLS.
MAX_PADDED_CELLS = 100_000_000
# openpyxl has no error type for a damaged file, and may raise any of these.
_DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, expat.ExpatError),
    *(LookupError, ValueError, TypeError, SyntaxError, OSError, RuntimeError),
)

CellsByRow = dict[int, dict[int, Any]]
"""openpyxl's cells, by row and then by column. Both count from 1."""


@dataclass(frozen=True)
class Worksheet:
    """The stored cells of one sheet.

    Attributes:
        part: The name of the sheet's XML file in the archive.
        rows: The non-empty cells. Of a merged range, only the top left cell is here.
        merged: The merged ranges, as openpyxl's `CellRange`.
        linked_cells: The number of cells in the ranges that are hyperlinks.
    """

    title: str
    part: str
    is_visible: bool
    rows: CellsByRow
    merged: list[Any]
    linked_cells: int

    def cell(self, row: int, column: int) -> Any:
        """Returns a cell, or None if it holds nothing."""
        return self.rows.get(row, {}).get(column)

    @property
    def has_formulas(self) -> bool:
        """Whether any cell is a formula."""
        return any(cell.data_type == "f" for cells in self.rows.values() for cell in cells.values())

    @property
    def cells_in_ranges(self) -> int:
        """The number of cells in merged or linked ranges."""
        return self.linked_cells + sum(map(_area, self.merged))


def read_sheets(content: bytes, path: Path, results: bool = False) -> list[Worksheet]:
    """Returns a workbook's sheets. A formula's cell holds the formula or, with `results`, its saved result.

    Raises InputError if the workbook is damaged or too large.
    """
    with refusing_damage(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(f"{path}: unpacks to over {MAX_FILE_BYTES:,} bytes. Split it.")
        # In any other mode, openpyxl makes an object for each cell of a merged or linked range.
        reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=results, keep_links=False)
        reader.read()
        parts = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
        return [_read_sheet(source, archive, parts[source.title], results, path) for source in reader.wb.worksheets]


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turns the errors that a damaged workbook causes in the block into InputError, and mutes openpyxl's warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except _DAMAGE_ERRORS:
        raise InputError(f"{path}: is not an xlsx workbook, or has a password. Save it as a plain .xlsx.") from None


def between(numbers: Sequence[int], first: int, last: int) -> Sequence[int]:
    """Returns those of the sorted `numbers` that are from `first` to `last`, inclusive."""
    return numbers[bisect_left(numbers, first) : bisect_right(numbers, last)]


@dataclass
class _SheetOutline:
    """The facts about a sheet that openpyxl's read-only mode does not give."""

    stored_cells: int = 0
    merged: list[Any] = field(default_factory=list)
    linked_cells: int = 0


def _read_sheet(source: Any, archive: zipfile.ZipFile, part: str, results: bool, path: Path) -> Worksheet:
    """Reads one of openpyxl's read-only sheets. Raises ValueError if cells are repeated or out of order."""
    place = f"{path} [{source.title}]"
    with archive.open(part) as xml:
        outline = _read_outline(xml, place)
    rows: CellsByRow = {}
    cells_read = 0
    for cell in _stored_cells(source, place):
        cells_read += 1
        # A formula whose result is "" has no value, only a type.
        if cell.value is not None or (results and cell.data_type != "n"):
            rows.setdefault(cell.row, {})[cell.column] = cell
    if cells_read != outline.stored_cells:
        # openpyxl passes over such cells in silence, and Excel calls the file corrupt.
        raise ValueError("a cell is repeated or out of order")
    is_visible = source.sheet_state == "visible"
    shown_rows = _without_hidden_cells(rows, outline.merged)
    return Worksheet(source.title, part, is_visible, shown_rows, outline.merged, outline.linked_cells)


def _read_outline(xml: IO[bytes], place: str) -> _SheetOutline:
    """Scans a sheet's XML for its cell count, merges and hyperlinks. Raises InputError for too many cells."""
    outline = _SheetOutline()
    cell_tag, merge_tag, link_tag = (f"{SHEET_MAIN_NS} {tag}" for tag in ("c", "mergeCell", "hyperlink"))

    def on_element(tag: str, attributes: dict[str, str]) -> None:
        if tag == cell_tag:
            outline.stored_cells += 1
            if outline.stored_cells > MAX_CELLS:
                raise InputError(f"{place}: has over {MAX_CELLS:,} cells. Split it.")
        elif tag == merge_tag:
            outline.merged.append(CellRange(attributes["ref"]))
        elif tag == link_tag and ":" in attributes["ref"]:
            outline.linked_cells += _area(CellRange(attributes["ref"]))

    parser = expat.ParserCreate(namespace_separator=" ")
    parser.StartElementHandler = on_element
    parser.ParseFile(xml)
    return outline


def _stored_cells(source: Any, place: str) -> Iterator[Any]:
    """Yields the cells that the file stores, and skips the padding that openpyxl puts between them."""
    # The size that a sheet claims may be far too large, or too small.
    source.reset_dimensions()
    padded_cells = 0
    for number, row in enumerate(source.iter_rows(), 1):
        if number > LAST_ROW or len(row) > LAST_COLUMN:
            raise ValueError("a cell is outside the sheet")
        padded_cells += len(row)
        if padded_cells > MAX_PADDED_CELLS:
            raise InputError(
                f"{place}: has over {MAX_PADDED_CELLS:,} cells, counting the empty ones within its rows. "
                "Delete the unused columns on the right."
            )
        for cell in row:
            if cell is not EMPTY_CELL:
                yield cell


def _without_hidden_cells(rows: CellsByRow, merged: list[Any]) -> CellsByRow:
    """Returns the rows in order, with only the top left cell of each merged range."""
    rows_by_column = defaultdict(list)
    for row in sorted(rows):
        for column in rows[row]:
            rows_by_column[column].append(row)
    columns = sorted(rows_by_column)
    for merge in merged:
        for column in between(columns, merge.min_col, merge.max_col):
            first_hidden = merge.min_row + 1 if column == merge.min_col else merge.min_row
            for row in between(rows_by_column[column], first_hidden, merge.max_row):
                rows[row].pop(column, None)
    return {row: rows[row] for row in sorted(rows) if rows[row]}


def _area(cell_range: Any) -> int:
    return int(cell_range.size["rows"] * cell_range.size["columns"])


def set_cell(xml: bytes, row: int, column: int, text: str) -> bytes:
    """Returns a sheet's XML with one cell set to `text`. The row must have a cell already. The cell keeps its style.

    The text is stored as an inline string, so it is never read as a formula or a number. "Hi" in B3 becomes:

        <c r="B3" t="inlineStr"><is><t xml:space="preserve">Hi</t></is></c>
    """
    cells = _cell_elements(xml, row)
    cell = cells.get(column)
    if not cell:
        # Cells must be in column order, so the new element goes after the last cell to its left.
        first = cells[min(cells)]
        to_the_left = [element for number, element in cells.items() if number < column]
        position = to_the_left[-1].end if to_the_left else first.start
        cell = _CellElement(position, position, first.prefix, None)
    prefix = cell.prefix
    style = f' s="{int(cell.style)}"' if cell.style else ""
    opening = f'<{prefix}c r="{get_column_letter(column)}{row}"{style}'
    string = f'<{prefix}is><{prefix}t xml:space="preserve">{escape(text)}</{prefix}t></{prefix}is>'
    new_element = f'{opening} t="inlineStr">{string}</{prefix}c>' if text else f"{opening}/>"
    return xml[: cell.start] + new_element.encode() + xml[cell.end :]


def widen_dimension(xml: bytes, column: int) -> bytes:
    """Returns a sheet's XML with its declared range reaching `column`. Some programs read no further than that."""

    def widen(match: re.Match[bytes]) -> bytes:
        last_row, last_column = coordinate_to_tuple(match[2].decode())
        return match[1] + f"{get_column_letter(max(column, last_column))}{last_row}".encode()

    return re.sub(rb'(dimension ref="[A-Z]+[0-9]+:)([A-Z]+[0-9]+)', widen, xml, count=1)


def recalculate_on_opening(workbook_xml: bytes) -> bytes:
    """Returns the workbook's XML with a request that a spreadsheet calculates every formula when it opens the file."""
    if b"fullCalcOnLoad" in workbook_xml:
        return workbook_xml
    return re.sub(rb"<(\w+:)?calcPr\b", rb'\g<0> fullCalcOnLoad="1"', workbook_xml, count=1)


def repack(archive: zipfile.ZipFile, new_parts: Mapping[str, bytes]) -> bytes:
    """Returns a copy of the archive with some of its files replaced."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as copy:
        for member in archive.infolist():
            copy.writestr(member, new_parts.get(member.filename) or archive.read(member))
    return content.getvalue()


@dataclass(frozen=True)
class _CellElement:
    """The byte range of a cell's `<c>` element. `prefix` is its namespace prefix, such as "x:", or else empty."""

    start: int
    end: int
    prefix: str
    style: str | None


def _cell_elements(xml: bytes, wanted_row: int) -> dict[int, _CellElement]:
    """Returns the cells of one row, by column. A row or a cell with no address follows the one before it."""
    parser = expat.ParserCreate()
    cells = {}
    row = column = 0

    def on_element(name: str, attributes: dict[str, str]) -> None:
        nonlocal row, column
        tag = name.rpartition(":")[2]
        if tag == "row":
            row = int(attributes.get("r", row + 1))
            column = 0
        elif tag == "c" and row == wanted_row:
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else column + 1
            whole_element = re.compile(rb"<[^>]*/>|.*?</%s\s*>" % name.encode(), re.DOTALL)
            if match := whole_element.match(xml, parser.CurrentByteIndex):
                cells[column] = _CellElement(*match.span(), name.removesuffix(tag), attributes.get("s"))

    parser.StartElementHandler = on_element
    parser.Parse(xml, True)
    return cells
