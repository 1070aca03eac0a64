"""Case files that are tables: `TableFile`, which CSV files and workbooks share, and then CSV and TSV themselves.

Tables are read as people save them. Title rows above the header, blank rows and repeated headers are skipped, and the
delimiter is detected. This file has one row, `{"input": "Where is it?", "expected": "shipping"}`:

    Tickets from March
    input;expected
    Where is it?;shipping

A CSV cell that a spreadsheet would run as a formula is written with a leading apostrophe, which reading removes.
"""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, TextIO

from promptvet.cases.files import BYTE_ORDER_MARK, CaseFile, Keys, NewRows, Row, TextFile, header_key, without_lines
from promptvet.config.files import MAX_FILE_BYTES
from promptvet.errors import InputError, Problems, suggest
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, is_empty

# The header must be among this many non-blank rows at the top.
MAX_TITLE_ROWS = 10
# It must also start within this many characters, as the rest is read only line by line.
MAX_TITLE_CHARS = 1_000_000
# A cell that starts with =, +, - or @, and is not a negative number. It may have leading apostrophes already, so that
# escaping such a cell can be undone.
_FORMULA = re.compile(r"'*(?!-[0-9.]+\Z)\s*[=+\-@]")
_LINE_END = re.compile(r"\r\n?|\n")

TableLine = tuple[int, list[str]]
"""The line number and the cells of one row of a table."""


@dataclass(frozen=True)
class Header:
    """The row of a table that names its columns. A workbook's has no `delimiter`."""

    line: int
    names: list[str]
    delimiter: str = ""

    @property
    def width(self) -> int:
        """The number of columns, up to the last one that has a name."""
        return max(number for number, name in enumerate(self.names, 1) if name)


def find_header(lines: Iterable[TableLine], known: Sequence[str], delimiter: str = "") -> Header | None:
    """Returns the first row that has one of the `known` column names. If `known` is empty, any non-blank row will do.

    Returns None if there is none among the first MAX_TITLE_ROWS rows that are not blank.
    """
    known_keys = set(map(header_key, known))
    filled_lines = ((line, cells) for line, cells in lines if not _is_blank(cells))
    for line, cells in islice(filled_lines, MAX_TITLE_ROWS):
        if not known or known_keys & set(map(header_key, cells)):
            return Header(line, [_unescape_formula(cell).strip() for cell in cells], delimiter)
    return None


def cell_text(value: Any) -> str:
    """Returns the text that a cell holds for a value. A list or an object is written as JSON."""
    return "" if value is None else as_text(value).replace("\r\n", "\n")


class TableFile(CaseFile):
    """A case file with a header that names its columns, and text in every cell."""

    def _add_after(self, content: bytes, old_rows: list[Row], rows: NewRows, may_add: Sequence[str]) -> bytes:
        """Appends the rows, after adding the columns of `may_add` that the rows fill and the table lacks."""
        # An empty value needs no column.
        rows = [{name: value for name, value in row.items() if not is_empty(value)} for row in rows]
        columns = set(map(header_key, old_rows[0].values))
        missing = [name for name in may_add if header_key(name) not in columns and any(name in row for row in rows)]
        if missing:
            spellings = {header_key(name): name for name in missing}
            content, _ = self.edit(content, old_rows, 0, {(name,): "" for name in spellings.values()})
        return self.append(content, rows)

    def _rows_under(self, header: Header, lines: Iterable[TableLine], place: str) -> list[Row]:
        """Returns the rows below the header, without blank ones and repeats of the header."""
        named = [name for name in header.names if name]
        if repeated := [name for name in named if named.count(name) > 1]:
            raise InputError(Notice("table.same_columns", place=f"{place}:{header.line}", name=repeated[0]))
        header_keys = list(map(header_key, header.names))
        width = header.width
        rows = []
        problems = Problems()
        for line, cells in lines:
            if line <= header.line or _is_blank(cells) or _repeats_header(cells, header_keys):
                continue
            # A row that is too long or too short has its cells under the wrong names.
            if len(cells) < width or not _is_blank(cells[width:]):
                problems.append(_wrong_width(f"{place}:{line}", cells, header))
            elif header.delimiter == "\t" and (count := _swallowed_rows(cells, width)):
                problems.append(Notice("table.stray_quote", place=f"{place}:{line}", count=count))
            values = {name: cell for name, cell in zip(header.names, cells, strict=False) if name}
            rows.append(Row(f"{place}:{line}", values, line))
        problems.raise_any()
        return rows

    def _new_table(self, rows: NewRows) -> list[list[str]]:
        """Returns the cells of a new table: a header with every field of the rows, and then the rows."""
        names = list(dict.fromkeys(name for row in rows for name in row))
        return [names, *([cell_text(row.get(name)) for name in names] for row in rows)]

    def _cells_under(self, header: Header, rows: NewRows) -> list[list[str]]:
        """Returns each row's cells in the header's order. Raises InputError for a field that has no column."""
        keys = list(map(header_key, header.names))
        if missing := [name for row in rows for name in row if header_key(name) not in keys]:
            advice = suggest(missing[0], filter(None, header.names), "columns")
            raise InputError(
                Notice("table.no_column", place=f"{self.path}:{header.line}", name=missing[0], advice=advice)
            )
        rows_by_key = [{header_key(name): value for name, value in row.items()} for row in rows]
        return [[cell_text(row.get(key)) for key in keys] for row in rows_by_key]


class CsvFile(TableFile, TextFile):
    """Delimited text. A file may use any of the `delimiters`. The first is the default, and is used for new files."""

    delimiters = ",;\t|"

    def _parse_text(self, stream: TextIO) -> list[Row]:
        text = stream.read(MAX_TITLE_CHARS) + stream.readline()
        if not text.strip():
            return []
        header = self._header(text, required=not self.layout.foreign)
        return self._rows_under(header, self._lines(text, header.delimiter, rest=stream), str(self.path))

    def _new_text(self, rows: NewRows) -> str:
        # Without the mark at the start, Excel does not read the file as UTF-8.
        return BYTE_ORDER_MARK + _to_csv(self._new_table(rows), self.delimiters[0], "\r\n")

    def _addition(self, text: str, rows: NewRows) -> tuple[str, str]:
        header = self._header(text)
        return "", _to_csv(self._cells_under(header, rows), header.delimiter, "\n")

    def _add_to_empty(self, content: bytes, rows: NewRows) -> bytes:
        """Writes the file anew, and keeps the columns of any header that it has."""
        text = self._decode(content)
        names = self._header(text).names if text.strip() else []
        filled_keys = {header_key(name) for row in rows for name in row}
        other_columns = {name: "" for name in names if name and header_key(name) not in filled_keys}
        return self.create([other_columns | dict(rows[0]), *rows[1:]])

    def _set_value(self, text: str, index: int, keys: Keys, value: Any) -> str:
        """Sets one cell. A column that the file lacks is added after its last."""
        name = keys[0]
        plain_text = _LINE_END.sub("\n", text)
        header = self._header(plain_text)
        lines = list(self._lines(plain_text, header.delimiter))
        row_lines = [row.line for row in self._rows_under(header, lines, str(self.path))]
        new_cells = {}
        if name in header.names:
            column = header.names.index(name)
        else:
            column = header.width
            # A line that is neither blank nor a row is the header, or a repeat of it.
            new_cells = {line: name for line, cells in lines if line >= header.line and not _is_blank(cells)}
            new_cells |= dict.fromkeys(row_lines, "")
        new_cells[row_lines[index]] = cell_text(value)
        return _replace_cells(text, header.delimiter, column, new_cells)

    def _text_without(self, text: str, rows: Sequence[Row], indexes: Collection[int]) -> str:
        plain_text = _LINE_END.sub("\n", text)
        starts = [line for line, _ in self._lines(plain_text, self._header(plain_text).delimiter)]
        ends = dict(pairwise([*starts, plain_text.count("\n") + 2]))
        return without_lines(
            text, {line for index in indexes for line in range(rows[index].line, ends[rows[index].line])}
        )

    def _header(self, text: str, required: bool = True) -> Header:
        """Returns the header, or raises InputError. If not `required`, it need not have any of the layout's columns."""
        # By default, the csv module refuses a cell of over 128 KiB.
        csv.field_size_limit(max(MAX_FILE_BYTES, csv.field_size_limit()))
        header = self._best_header(text, self.layout.columns)
        if header:
            return header
        if required:
            raise self._no_header(text, self.layout.columns[0])
        header = self._best_header(text, [])
        if not header:
            raise self._no_header(text, "input")
        return header

    def _best_header(self, text: str, known: Sequence[str]) -> Header | None:
        """Tries each delimiter, and returns the header that comes earliest. A tie goes to the one with most columns."""
        headers = [
            find_header(self._lines(text, delimiter, strict=False), known, delimiter) for delimiter in self.delimiters
        ]
        return min(filter(None, headers), key=lambda header: (header.line, -len(header.names)), default=None)

    def _no_header(self, text: str, column: str) -> InputError:
        """Returns the error for a file without a header, with advice on the likely cause."""
        first_line = text.strip().splitlines()[0][:120]
        if "“" in first_line:
            advice = Notice("table.curly_quotes")
        elif "，" in first_line:
            advice = Notice("table.wide_commas")
        else:
            advice = Notice("table.name_the_input")
        return InputError(Notice("table.no_header", file=str(self.path), name=column, line=first_line, advice=advice))

    def _lines(self, text: str, delimiter: str, strict: bool = True, rest: Iterable[str] = ()) -> Iterator[TableLine]:
        """Yields each row's line number and cells. Spaces around a cell are dropped, unless they are inside quotes.

        `strict=False` is for trying out a delimiter: bad quoting is tolerated, and escaped formulas stay escaped.
        `rest` has any lines that follow the text.
        """
        # The csv module does not say which cells were quoted, so the text of the current row is kept.
        source_lines: list[str] = []

        def remembered_lines() -> Iterator[str]:
            for source_line in chain(io.StringIO(text), rest):
                source_lines.append(source_line)
                yield source_line

        def tidy(cell: str) -> str:
            if cell != cell.strip() and _quote(cell) not in "".join(source_lines):
                cell = cell.strip()
            return _unescape_formula(cell) if strict else cell

        reader = csv.reader(remembered_lines(), delimiter=delimiter, strict=strict, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                yield line, [tidy(cell) for cell in cells]
                line = reader.line_num + 1
                source_lines.clear()
        except csv.Error as error:
            raise InputError(Notice("table.open_quote", place=f"{self.path}:{line}", cause=str(error))) from None


class TsvFile(CsvFile):
    """Delimited text in which the tab is the first choice of delimiter."""

    delimiters = "\t,;|"


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _repeats_header(cells: Sequence[str], header_keys: list[str]) -> bool:
    """Returns whether a row is the header again, as it is where two files were joined."""
    return [header_key(cell.lstrip(BYTE_ORDER_MARK).strip('"')) for cell in cells] == header_keys


def _swallowed_rows(cells: Sequence[str], width: int) -> int:
    """Returns how many rows a stray quote has joined to this row of a TSV file. Each has a cell for every column."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n") if line.strip()]
    is_indented_text = not any(line[0] for line in lines[1:])
    are_rows = all(len(line) >= width > 1 and _is_blank(line[width:]) for line in lines)
    return len(lines) - 1 if are_rows and not is_indented_text else 0


def _wrong_width(place: str, cells: Sequence[str], header: Header) -> str:
    problem = Notice("table.width", place=place, cells=len(cells), width=header.width, delimiter=repr(header.delimiter))
    has_curly_quotes = any("“" in cell for cell in cells)
    return Notice("list.sentences", items=[problem, Notice("table.curly_quotes")]) if has_curly_quotes else problem


def _to_csv(table: Sequence[Sequence[str]], delimiter: str, line_end: str) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator=line_end)
    writer.writerows(map(_escape_formula, cells) for cells in table)
    return text.getvalue()


def _replace_cells(text: str, delimiter: str, column: int, new_cells: dict[int, str]) -> str:
    """Returns the text with one column set in some rows. `new_cells` is keyed by the line on which a row starts."""
    line_starts = [0, *(line_end.end() for line_end in _LINE_END.finditer(text))]
    pieces = []
    position = 0
    for line, value in sorted(new_cells.items()):
        start, end, new_text = _cell_edit(text, line_starts[line - 1], delimiter, column, value)
        pieces += [text[position:start], new_text]
        position = end
    return "".join(pieces) + text[position:]


def _cell_edit(text: str, row_start: int, delimiter: str, column: int, value: str) -> tuple[int, int, str]:
    """Returns the start and end of the text to replace to set one cell, and the replacement.

    A quoted cell stays quoted. If the row ends before `column`, a new cell is added at the row's end.
    """
    # A quoted cell, in which "" is a quote, or else everything up to the next delimiter or line end.
    cell_pattern = re.compile(rf' *("[^"]*(?:""[^"]*)*"|[^{re.escape(delimiter)}\r\n]*)')
    cell = cell_pattern.match(text, row_start)
    assert cell
    for _ in range(column):
        if not text.startswith(delimiter, cell.end()):
            return cell.end(), cell.end(), delimiter + _format_cell(value, delimiter, is_quoted=False)
        cell = cell_pattern.match(text, cell.end() + 1)
        assert cell
    return cell.start(1), cell.end(), _format_cell(value, delimiter, is_quoted=cell[1].startswith('"'))


def _format_cell(value: str, delimiter: str, is_quoted: bool) -> str:
    value = _escape_formula(value)
    needs_quotes = value != value.strip() or any(character in value for character in (delimiter, '"', "\n"))
    return _quote(value) if is_quoted or needs_quotes else value


def _quote(cell: str) -> str:
    return '"{}"'.format(cell.replace('"', '""'))


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
