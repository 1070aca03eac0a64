"""Low-level access to xlsx files for `workbook`: reading the cells of sheets, and then editing a sheet's XML.

An xlsx file is a zip archive of XML files, called parts, with one part for each sheet. A small file can declare a huge
range, such as a merge of A1:XFD1048576. So this code visits only the cells that are stored, and its time and memory
never depend on the size of a range.
"""

import gc
import io
import re
import warnings
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import IO, Any
from xml.parsers import expat
from xml.sax.saxutils import escape

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter
from openpyxl.worksheet.cell_range import CellRange
from openpyxl.xml.constants import REL_NS, SHEET_MAIN_NS

from promptvet.config.files import MAX_CELLS, MAX_FILE_BYTES
from promptvet.errors import InputError
from promptvet.notices import Notice

# Excel's limits on the size of a sheet.
LAST_ROW = 1_048_576
LAST_COLUMN = 16_384
# openpyxl pads each row up to its last cell. A gap costs far less than a cell does, so this is higher than MAX_CELLS.
MAX_PADDED_CELLS = 100_000_000
_LARGE_BYTES = 500_000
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
    """

    title: str
    part: str
    is_visible: bool
    rows: CellsByRow
    merged: list[Any]

    def cell(self, row: int, column: int) -> Any:
        """Returns a cell, or None if it holds nothing."""
        return self.rows.get(row, {}).get(column)

    @property
    def has_formulas(self) -> bool:
        """Whether any cell is a formula."""
        return any(cell.data_type == "f" for cells in self.rows.values() for cell in cells.values())


def read_sheets(content: bytes, path: Path, results: bool = False) -> list[Worksheet]:
    """Returns a workbook's sheets. A formula's cell holds the formula or, with `results`, its saved result.

    Raises InputError if the workbook is damaged or too large.
    """
    with refusing_damage(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
            raise InputError(Notice("case_file.unpacks_too_large", file=str(path), limit=MAX_FILE_BYTES))
        if len(content) > _LARGE_BYTES:
            # The XML parsers of earlier reads are in reference cycles, and each holds a whole sheet.
            gc.collect()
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
        raise InputError(Notice("case_file.damaged", file=str(path))) from None


def between(numbers: Sequence[int], first: int, last: int) -> Sequence[int]:
    """Returns those of the sorted `numbers` that are from `first` to `last`, inclusive."""
    return numbers[bisect_left(numbers, first) : bisect_right(numbers, last)]


@dataclass
class _SheetOutline:
    """The facts about a sheet that openpyxl's read-only mode does not give."""

    stored_cells: int = 0
    merged: list[Any] = field(default_factory=list)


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
    return Worksheet(source.title, part, is_visible, shown_rows, outline.merged)


def _read_outline(xml: IO[bytes], place: str) -> _SheetOutline:
    """Scans a sheet's XML for its cell count and merges. Raises InputError for too many cells."""
    outline = _SheetOutline()
    cell_tag, merge_tag = f"{SHEET_MAIN_NS} c", f"{SHEET_MAIN_NS} mergeCell"

    def on_element(tag: str, attributes: dict[str, str]) -> None:
        if tag == cell_tag:
            outline.stored_cells += 1
            if outline.stored_cells > MAX_CELLS:
                raise InputError(Notice("case_file.many_cells", place=place, limit=MAX_CELLS))
        elif tag == merge_tag:
            outline.merged.append(CellRange(attributes["ref"]))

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
            raise InputError(Notice("case_file.many_padded_cells", place=place, limit=MAX_PADDED_CELLS))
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


def set_cells(xml: bytes, texts: Mapping[int, Mapping[int, str]], styled_like: int = 0) -> bytes:
    """Returns a sheet's XML with cells set to `texts`, which are by row and then by column.

    A cell keeps its style. A new one takes the style of its column in the row `styled_like`. The text is stored as an
    inline string, so it is never read as a formula or a number. "Hi" in B3 becomes:

        <c r="B3" t="inlineStr"><is><t xml:space="preserve">Hi</t></is></c>
    """
    data = _SheetData(xml, {*texts, styled_like})
    pieces = []
    position = 0
    for row in sorted(texts):
        for start, end, new_xml in data.replacements(row, texts[row], styled_like):
            pieces += [xml[position:start], new_xml.encode()]
            position = end
    new_sheet = b"".join([*pieces, xml[position:]])
    return _widen_dimension(new_sheet, max(texts), max(max(cells, default=1) for cells in texts.values()))


def grown_tables(archive: zipfile.ZipFile, sheet_part: str, last_row: int, new_last_row: int) -> dict[str, bytes]:
    """Returns the parts of the ranges that are formatted as a table and end at `last_row`, extended to the new row.

    A query's table is left as it is, since refreshing the query would wipe out any row that was added to it. So is a
    table that ends in a row of totals.
    """
    relations = get_rels_path(sheet_part)
    if relations not in archive.namelist():
        return {}
    tables = {}
    for relation in get_dependents(archive, relations).find(f"{REL_NS}/table"):
        xml = archive.read(relation.target)
        if not re.search(rb'tableType="queryTable"|totalsRowCount="1"', xml):
            range_end = rb'(\sref="[A-Z]+[0-9]+:[A-Z]+)%d"' % last_row
            tables[relation.target] = re.sub(range_end, rb'\g<1>%d"' % new_last_row, xml)
    return tables


def without_unused_strings(archive: zipfile.ZipFile, new_parts: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the part in which cells share their texts, with those emptied that no cell uses after `new_parts`."""
    used: set[int] = set()
    for name in archive.namelist():
        xml = new_parts.get(name) or archive.read(name)
        used.update(map(int, re.findall(rb"""\st=["']s["'][^>]*>\s*<(?:[\w.-]+:)?v>\s*(\d+)""", xml)))
    numbers = count()

    def emptied(item: re.Match[bytes]) -> bytes:
        return item[0] if next(numbers) in used else b"<%bsi><%bt/></%bsi>" % (item[1], item[1], item[1])

    item_pattern = re.compile(rb"<([\w.-]+:|)si\s*(?:/>|>.*?</\1si\s*>)", re.DOTALL)
    names = [name for name in archive.namelist() if name.lower().endswith("sharedstrings.xml")]
    return {name: item_pattern.sub(emptied, archive.read(name)) for name in names}


def recalculate_on_opening(workbook_xml: bytes) -> bytes:
    """Returns the workbook's XML with a request that a spreadsheet calculates every formula when it opens the file."""
    if b"fullCalcOnLoad" in workbook_xml:
        return workbook_xml
    return re.sub(rb"<(\w+:)?calcPr\b", rb'\g<0> fullCalcOnLoad="1"', workbook_xml, count=1)


def repack(archive: zipfile.ZipFile, new_parts: Mapping[str, bytes]) -> bytes:
    """Returns a copy of the archive with some of its files replaced."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as copy:
        copy.comment = archive.comment
        for member in archive.infolist():
            copy.writestr(member, new_parts.get(member.filename) or archive.read(member))
    return content.getvalue()


def _widen_dimension(xml: bytes, row: int, column: int) -> bytes:
    """Returns a sheet's XML with its declared range reaching this cell. Some programs read no further than that."""

    def widen(match: re.Match[bytes]) -> bytes:
        last_row, last_column = coordinate_to_tuple((match[3] or match[2]).decode())
        return match[1] + match[2] + f":{get_column_letter(max(column, last_column))}{max(row, last_row)}".encode()

    return re.sub(rb'(dimension ref=")([A-Z]+[0-9]+)(?::([A-Z]+[0-9]+))?', widen, xml, count=1)


@dataclass(frozen=True)
class _CellElement:
    """The byte range of a cell's `<c>` element, and the number of its style."""

    start: int
    end: int
    style: str | None


class _SheetData:
    """Where each row is in a sheet's XML, and each cell of the `wanted_rows`. Raises ValueError if it has no rows."""

    def __init__(self, xml: bytes, wanted_rows: Collection[int]) -> None:
        closing_tag = re.search(rb"</([\w.-]+:|)sheetData\s*>", xml)
        if not closing_tag:
            raise ValueError("the sheet has no rows")
        self._xml = xml
        self._end = closing_tag.start()
        # The namespace prefix of the tags, such as "x:". It is usually empty.
        self._prefix = closing_tag[1].decode()
        self._row_starts: dict[int, int] = {}
        self._cells: dict[int, dict[int, _CellElement]] = defaultdict(dict)
        self._scan(wanted_rows)
        self._rows = sorted(self._row_starts)

    def replacements(self, row: int, texts: Mapping[int, str], styled_like: int) -> Iterator[tuple[int, int, str]]:
        """Yields, in order, the start and end of each piece of XML to replace to set a row's cells, and the new XML."""
        cells = self._cells[row]
        new_cells = {}
        for column in sorted(texts):
            model = cells.get(column) or self._cells[styled_like].get(column)
            new_cells[column] = self._cell_xml(row, column, texts[column], model.style if model else None)
        whole_content = f"{''.join(new_cells.values())}</{self._prefix}row>"
        if row not in self._row_starts:
            # Rows must be in order, and formatted but empty rows may follow.
            following = bisect_left(self._rows, row)
            position = self._row_starts[self._rows[following]] if following < len(self._rows) else self._end
            yield position, position, f'<{self._prefix}row r="{row}">{whole_content}'
            return
        content_start = self._xml.index(b">", self._row_starts[row]) + 1
        if self._xml.endswith(b"/>", 0, content_start):
            yield content_start - len(b"/>"), content_start, f">{whole_content}"
            return
        for column, new_cell in new_cells.items():
            if column in cells:
                yield cells[column].start, cells[column].end, new_cell
            else:
                position = max((cell.end for other, cell in cells.items() if other < column), default=content_start)
                yield position, position, new_cell

    def _cell_xml(self, row: int, column: int, text: str, style: str | None) -> str:
        prefix = self._prefix
        opening = f'<{prefix}c r="{get_column_letter(column)}{row}"' + (f' s="{int(style)}"' if style else "")
        string = f'<{prefix}is><{prefix}t xml:space="preserve">{escape(text)}</{prefix}t></{prefix}is>'
        return f'{opening} t="inlineStr">{string}</{prefix}c>' if text else f"{opening}/>"

    def _scan(self, wanted_rows: Collection[int]) -> None:
        """Finds the rows and cells. One that has no address follows the one before it."""
        parser = expat.ParserCreate()
        row_tag, cell_tag = f"{self._prefix}row", f"{self._prefix}c"
        whole_cell = re.compile(rb"<[^>]*/>|.*?</%s\s*>" % cell_tag.encode(), re.DOTALL)
        row = column = 0

        def on_element(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column
            if tag == row_tag:
                row = int(attributes.get("r", row + 1))
                column = 0
                self._row_starts[row] = parser.CurrentByteIndex
            elif tag == cell_tag and row in wanted_rows:
                column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else column + 1
                if match := whole_cell.match(self._xml, parser.CurrentByteIndex):
                    self._cells[row][column] = _CellElement(*match.span(), attributes.get("s"))

        parser.StartElementHandler = on_element
        parser.Parse(self._xml, True)
