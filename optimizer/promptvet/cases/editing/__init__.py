"""Changes some values of one row, and leaves every other character of the file as it was."""

import codecs
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.cases.editing.csv_cells import with_cell
from promptvet.cases.editing.json_values import with_json_value
from promptvet.cases.editing.yaml_values import with_yaml_value
from promptvet.cases.formats import Layout, has_lines, read_rows
from promptvet.cases.tables import Row
from promptvet.cases.writing import DELIMITERS, cell_text, encoded
from promptvet.errors import InputError
from promptvet_metrics.values import is_empty

Keys = tuple[str, ...]
"""The way to a value in a row, in the file's own spelling."""
Changes = Mapping[Keys, Any]


def edit_row(
    content: bytes, path: Path, layout: Layout, rows: Sequence[Row], index: int, changes: Changes
) -> tuple[bytes, list[Row]]:
    """The new content and its rows, from the old. Raises InputError unless it reads back with just these changes."""
    if path.suffix.lower() == ".xlsx":
        from promptvet.cases.editing.xlsx_cells import with_cells

        cells = {name: cell_text(value) for (name,), value in changes.items()}
        content = with_cells(content, path, layout, rows[index].line, cells)
    else:
        codec = _codec(content, layout.encoding)
        text = content.decode(codec)
        for keys, value in changes.items():
            text = _with_value(text, path, layout, index, keys, value)
        content = encoded(text, codec, path)
    wanted = [row.values for row in rows]
    for keys, value in changes.items():
        wanted[index] = _changed(wanted[index], keys, value)
    try:
        found = rows_in(content, path, layout)
    except InputError:
        found = []
    if [filled(row.values) for row in found] != list(map(filled, wanted)):
        raise InputError(
            f"{rows[index].place}: cannot be changed by itself, as with a merged cell or a YAML anchor. "
            "Make this change in the file."
        )
    return content, found


def rows_in(content: bytes, path: Path, layout: Layout) -> list[Row]:
    """The rows that `path` would have with this content."""
    with TemporaryDirectory() as folder:
        (copy := Path(folder) / path.name).write_bytes(content)
        try:
            rows = read_rows(copy, layout)
        except InputError as error:
            raise InputError(*(each.replace(str(copy), str(path)) for each in error.problems)) from None
    return [Row(row.place.replace(str(copy), str(path)), row.values, row.line) for row in rows]


def filled(values: Any) -> Any:
    """Without the empty fields, as a new column gives every row one."""
    if not isinstance(values, dict):
        return values
    return {name: filled(value) for name, value in values.items() if not is_empty(value)}


def _changed(values: Any, keys: Keys, value: Any) -> Any:
    return {**values, keys[0]: _changed(values.get(keys[0]), keys[1:], value)} if keys else value


def _codec(content: bytes, encoding: str) -> str:
    """One that writes the same bytes again, with the mark at the start or without."""
    name = codecs.lookup(encoding).name
    return "utf-16-be" if name == "utf-16" and content.startswith(codecs.BOM_UTF16_BE) else name.removesuffix("-sig")


def _with_value(text: str, path: Path, layout: Layout, index: int, keys: Keys, value: Any) -> str:
    body, suffix = text.removeprefix("\ufeff"), path.suffix.lower()
    mark = text[: len(text) - len(body)]
    if suffix in DELIMITERS:
        return mark + with_cell(body, path, layout.columns, index, keys[0], cell_text(value))
    if suffix in (".json", ".jsonl"):
        return mark + with_json_value(body, suffix == ".jsonl" or has_lines(body), index, keys, value)
    return mark + with_yaml_value(body, index, keys, value)
