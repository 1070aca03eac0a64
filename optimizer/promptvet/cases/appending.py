"""Adds rows from another file to a case file, which may be new, or lack the columns that mark a draft."""

from pathlib import Path
from tempfile import TemporaryDirectory

from promptvet.cases.editing import edit_row, filled, rows_in
from promptvet.cases.formats import READERS, Layout
from promptvet.cases.tables import Row, csv_header, header_key
from promptvet.cases.writing import DELIMITERS, Rows, append_rows, check_writable, write_rows
from promptvet.config.files import read_bytes
from promptvet.errors import InputError
from promptvet_metrics.values import is_empty


def new_file(rows: Rows, path: Path, layout: Layout) -> bytes:
    """In the encoding that the experiment reads. A character that it lacks, such as an emoji, becomes "?"."""
    if isinstance(content := write_rows(rows, path, layout.sheet), bytes):
        return content
    is_usual = layout.encoding == "utf-8-sig"
    return content.encode() if is_usual else content.removeprefix("\ufeff").encode(layout.encoding, "replace")


def extended(rows: Rows, path: Path, layout: Layout, may_add: list[str]) -> tuple[bytes, list[Row]]:
    """The file's new content, and the new rows as they read back. A table may gain the columns of `may_add`."""
    if not path.exists():
        check_writable(path)
    before = READERS[path.suffix.lower()](path, layout) if path.exists() else []
    if before:
        content = _appended(rows, path, layout, before, may_add)
    elif path.exists() and path.suffix.lower() == ".xlsx":
        # Its other sheets may hold someone's work.
        content = append_rows(rows, path, layout)
    else:
        content = new_file([_own_columns(path, layout, rows) | dict(rows[0]), *rows[1:]], path, layout)
    after = rows_in(content, path, layout)
    if [filled(row.values) for row in after[: -len(rows)]] != [filled(row.values) for row in before]:
        raise InputError(f"{path}: adding to it would change its other cases. Check the file's last line.")
    return content, after[-len(rows) :]


def _own_columns(path: Path, layout: Layout, rows: Rows) -> dict[str, str]:
    """Those of a table with a header and no rows, which the new rows lack."""
    if not path.exists() or path.suffix.lower() not in DELIMITERS or not (text := layout.text(path)).strip():
        return {}
    given = {header_key(name) for row in rows for name in row}
    return {name: "" for name in csv_header(text, path, layout.columns).names if name and header_key(name) not in given}


def _appended(rows: Rows, path: Path, layout: Layout, before: list[Row], may_add: list[str]) -> bytes:
    if path.suffix.lower() not in (*DELIMITERS, ".xlsx"):
        return append_rows(rows, path, layout)
    rows = [{name: value for name, value in row.items() if not is_empty(value)} for row in rows]
    columns = set(map(header_key, before[0].values))
    lacking = [name for name in may_add if header_key(name) not in columns and any(name in row for row in rows)]
    content, _ = edit_row(read_bytes(path), path, layout, before, 0, {(name,): "" for name in lacking})
    with TemporaryDirectory() as folder:
        (widened := Path(folder) / path.name).write_bytes(content)
        try:
            return append_rows(rows, widened, layout)
        except InputError as error:
            raise InputError(str(error).replace(str(widened), str(path))) from None
