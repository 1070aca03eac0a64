"""Sets cells in a sheet's own XML. openpyxl would write the workbook anew, and lose charts and formulas' results."""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.parsers import expat
from xml.sax.saxutils import escape

from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter

from promptvet.cases.formats import Layout
from promptvet.cases.sheets import read_sheets, refusing_damage
from promptvet.cases.workbook import find_table, stored_text
from promptvet.errors import InputError

WORKBOOK = "xl/workbook.xml"


@dataclass(frozen=True)
class _Cell:
    """`prefix` is its namespace's, with the colon, which some programs write."""

    start: int
    end: int
    prefix: str
    style: str | None


def with_cells(content: bytes, path: Path, layout: Layout, row: int, cells: Mapping[str, str]) -> bytes:
    """`cells` are by the name of their column. One that the sheet lacks is added to the right of all that it holds."""
    sheets = read_sheets(path, content=content)
    table = find_table(sheets, path, layout.sheet, layout.columns)
    sheet, header = table.sheet, table.header
    last_column = max([*map(max, sheet.rows.values()), *(each.max_col for each in sheet.merged)])
    with refusing_damage(path), zipfile.ZipFile(io.BytesIO(content)) as archive:
        xml = archive.read(sheet.part)
        for name, text in cells.items():
            if name in header.names:
                column = header.names.index(name) + 1
            else:
                column = last_column = last_column + 1
                xml = _widened(_with_cell(xml, header.line, column, name), column)
            place = f"{path} [{sheet.title}]:{row}"
            if (old := sheet.cell(row, column)) and old.data_type == "f":
                raise InputError(f"{place}: cell {old.coordinate} is a formula. Change it in a spreadsheet.")
            xml = _with_cell(xml, row, column, stored_text(text, place))
        parts = {sheet.part: xml}
        if any(each.has_formulas for each in sheets):
            parts[WORKBOOK] = _calculated_on_opening(archive.read(WORKBOOK))
        return _repacked(archive, parts)


def _with_cell(xml: bytes, row: int, column: int, text: str) -> bytes:
    """Stored as a string, so that it is never a formula or a number. The cell keeps its style."""
    cells = _cells_of(xml, row)
    if not (cell := cells.get(column)):
        before = [each for number, each in cells.items() if number < column]
        at = before[-1].end if before else cells[min(cells)].start
        cell = _Cell(at, at, cells[min(cells)].prefix, None)
    x, style = cell.prefix, f' s="{int(cell.style)}"' if cell.style else ""
    opening = f'<{x}c r="{get_column_letter(column)}{row}"{style}'
    inner = f'<{x}is><{x}t xml:space="preserve">{escape(text)}</{x}t></{x}is>'
    written = f'{opening} t="inlineStr">{inner}</{x}c>' if text else f"{opening}/>"
    return xml[: cell.start] + written.encode() + xml[cell.end :]


def _cells_of(xml: bytes, wanted: int) -> dict[int, _Cell]:
    """By column. A row or a cell with no address follows the one before it."""
    parser, cells = expat.ParserCreate(), {}
    row = column = 0

    def opened(name: str, attributes: dict[str, str]) -> None:
        nonlocal row, column
        tag = name.rpartition(":")[2]
        if tag == "row":
            row, column = int(attributes.get("r", row + 1)), 0
        elif tag == "c" and row == wanted:
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else column + 1
            element = re.compile(rb"<[^>]*/>|.*?</%s\s*>" % name.encode(), re.DOTALL)
            if found := element.match(xml, parser.CurrentByteIndex):
                cells[column] = _Cell(*found.span(), name.removesuffix(tag), attributes.get("s"))

    parser.StartElementHandler = opened
    parser.Parse(xml, True)
    return cells


def _widened(xml: bytes, column: int) -> bytes:
    """Some programs read no further than the range that a sheet declares."""

    def widen(found: re.Match[bytes]) -> bytes:
        row, last_column = coordinate_to_tuple(found[2].decode())
        return found[1] + f"{get_column_letter(max(column, last_column))}{row}".encode()

    return re.sub(rb'(dimension ref="[A-Z]+[0-9]+:)([A-Z]+[0-9]+)', widen, xml, count=1)


def _calculated_on_opening(xml: bytes) -> bytes:
    """A formula's saved result may rest on a cell that has changed."""
    if b"fullCalcOnLoad" in xml:
        return xml
    return re.sub(rb"<(\w+:)?calcPr\b", rb'\g<0> fullCalcOnLoad="1"', xml, count=1)


def _repacked(archive: zipfile.ZipFile, parts: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as new:
        for each in archive.infolist():
            new.writestr(each, parts.get(each.filename) or archive.read(each))
    return content.getvalue()
