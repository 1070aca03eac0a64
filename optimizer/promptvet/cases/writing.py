"""Writes rows in the formats that cases are read from: as a new file, or at the end of one."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from promptvet.cases.formats import READERS, Layout, has_lines
from promptvet.cases.tables import Header, csv_header, guarded, header_key
from promptvet.config.files import parse_yaml, read_bytes, to_json, to_yaml
from promptvet.errors import InputError, suggest
from promptvet_metrics.values import as_text

DELIMITERS = {".csv": ",", ".tsv": "\t"}

Rows = Sequence[Mapping[str, Any]]


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in READERS:
        raise InputError(f"{path}: is not a format that promptvet writes. End its name in: {', '.join(READERS)}.")
    if path.exists():
        raise InputError(f"{path}: already exists, and may hold someone's work. Give a new name.")


def write_rows(rows: Rows, path: Path, sheet: str | None = None) -> str | bytes:
    """The content of a new file."""
    match suffix := path.suffix.lower():
        case ".jsonl":
            return _lines(rows)
        case ".json":
            return to_json(rows)
        case ".yaml" | ".yml":
            return to_yaml(rows)
    names = list({name: None for row in rows for name in row})
    records = [names, *([cell_text(row.get(name)) for name in names] for row in rows)]
    if suffix == ".xlsx":
        from promptvet.cases.workbook import new_workbook

        return new_workbook(records, path, sheet)
    # Without the mark at the start, Excel does not read the file as UTF-8.
    return "\ufeff" + _csv(records, DELIMITERS[suffix], "\r\n")


def append_rows(rows: Rows, path: Path, layout: Layout) -> bytes:
    """The content of the file with the rows at its end. Its comments, encoding and line ends stay."""
    if path.suffix.lower() == ".xlsx":
        from promptvet.cases.workbook import extended_workbook, workbook_header

        records = _under(workbook_header(path, layout.sheet, layout.columns), rows, path)
        return extended_workbook(path, layout.sheet, layout.columns, records)
    codec = layout.encoding.removesuffix("-sig")
    stored, (closing, addition) = read_bytes(path).decode(codec), _addition(rows, path, layout)
    line_end = line_end_of(stored)
    if closing:
        stored = stored.rstrip().removesuffix(closing).rstrip().removesuffix(",") + ","
    stored += "" if stored.endswith(("\r", "\n")) else line_end
    return encoded(stored + addition.replace("\n", line_end), codec, path)


def line_end_of(text: str) -> str:
    return next((each for each in ("\r\n", "\n", "\r") if each in text), "\n")


def encoded(text: str, codec: str, path: Path) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: {codec} cannot hold {error.object[error.start]!r}. Save it as UTF-8.") from None


def _addition(rows: Rows, path: Path, layout: Layout) -> tuple[str, str]:
    """The bracket that must come off the file's end, if any, and the text to add."""
    text, suffix = layout.text(path), path.suffix.lower()
    if suffix in DELIMITERS:
        header = csv_header(text, path, layout.columns)
        return "", _csv(_under(header, rows, path), header.delimiter, "\n")
    if suffix == ".jsonl" or has_lines(text):
        return "", _lines(rows)
    if suffix != ".json" and (root := parse_yaml(text, path).root) and not getattr(root, "flow_style", False):
        return "", textwrap.indent(to_yaml(rows), " " * root.start_mark.column)
    return "]", to_json(rows).removeprefix("[\n")


def _under(header: Header, rows: Rows, path: Path) -> list[list[str]]:
    keys = list(map(header_key, header.names))
    if lacking := [name for row in rows for name in row if header_key(name) not in keys]:
        advice = suggest(lacking[0], filter(None, header.names), "columns")
        raise InputError(f'{path}:{header.line}: has no column "{lacking[0]}". Add it to the header. {advice}')
    respelled = [{header_key(name): value for name, value in row.items()} for row in rows]
    return [[cell_text(row.get(key)) for key in keys] for row in respelled]


def cell_text(value: Any) -> str:
    return "" if value is None else as_text(value).replace("\r\n", "\n")


def _lines(rows: Rows) -> str:
    return "".join(as_text(row) + "\n" for row in rows)


def _csv(records: Sequence[Sequence[str]], delimiter: str, line_end: str) -> str:
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator=line_end)
    writer.writerows(map(guarded, cells) for cells in records)
    return text.getvalue()
