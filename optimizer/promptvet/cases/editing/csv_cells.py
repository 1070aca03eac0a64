"""Sets one cell in the text of a CSV file."""

import re
from collections.abc import Sequence
from pathlib import Path

from promptvet.cases.tables import csv_header, csv_records, guarded, table_rows

LINE_END = re.compile(r"\r\n?|\n")


def with_cell(text: str, path: Path, known: Sequence[str], index: int, name: str, value: str) -> str:
    """A column that the file lacks is added after its last."""
    plain = LINE_END.sub("\n", text)
    header = csv_header(plain, path, known)
    records = list(csv_records(plain, path, header.delimiter))
    lines = [row.line for row in table_rows(records, header, str(path))]
    if name in header.names:
        column, cells = header.names.index(name), {lines[index]: value}
    else:
        column = max(number for number, each in enumerate(header.names, 1) if each)
        # What is filled and is no row is the header, or a repeat of it.
        cells = {line: name for line, each in records if line >= header.line and "".join(each).strip()}
        cells |= dict.fromkeys(lines, "") | {lines[index]: value}
    starts = [0, *(each.end() for each in LINE_END.finditer(text))]
    pieces, done = [], 0
    for line, cell in sorted(cells.items()):
        start, end, written = _replacement(text, starts[line - 1], header.delimiter, column, cell)
        pieces += [text[done:start], written]
        done = end
    return "".join(pieces) + text[done:]


def _replacement(text: str, row_start: int, delimiter: str, column: int, value: str) -> tuple[int, int, str]:
    """The span to replace, and its new text. A cell that was in quotes stays in quotes."""
    pattern = re.compile(rf' *("[^"]*(?:""[^"]*)*"|[^{re.escape(delimiter)}\r\n]*)')
    cell = pattern.match(text, row_start)
    assert cell
    for _ in range(column):
        if not text.startswith(delimiter, cell.end()):
            return cell.end(), cell.end(), delimiter + _written(value, delimiter, is_quoted=False)
        cell = pattern.match(text, cell.end() + 1)
        assert cell
    return cell.start(1), cell.end(), _written(value, delimiter, is_quoted=cell[1].startswith('"'))


def _written(value: str, delimiter: str, is_quoted: bool) -> str:
    value = guarded(value)
    if is_quoted or value != value.strip() or any(each in value for each in (delimiter, '"', "\n")):
        return '"{}"'.format(value.replace('"', '""'))
    return value
