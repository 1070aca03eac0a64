"""Each case file format, read into rows."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptvet.cases.tables import Row, csv_header, csv_records, table_rows
from promptvet.config.files import MAX_CASE_CHARS, as_field, parse_json, parse_yaml, read_text
from promptvet.errors import InputError, Problems
from promptvet.notices import Notice, Warn, log_warning
from promptvet_metrics.values import as_text


@dataclass(frozen=True)
class Layout:
    """How to read a file. A table's header has one of the `columns`, the input's first.

    A `foreign` file is another tool's: its header may have none of them, and one object counts as one row.
    """

    columns: Sequence[str]
    encoding: str = "utf-8-sig"
    encoding_option: str = "--encoding"
    sheet: str | None = None
    foreign: bool = False
    warn: Warn = log_warning

    def text(self, path: Path) -> str:
        return read_text(path, self.encoding, f"Save it as UTF-8, or set `{self.encoding_option}` (such as gbk)")


def read_csv(path: Path, layout: Layout) -> list[Row]:
    if not (text := layout.text(path)).strip():
        return []
    header = csv_header(text, path, layout.columns, required=not layout.foreign)
    return table_rows(csv_records(text, path, header.delimiter), header, str(path))


def read_xlsx(path: Path, layout: Layout) -> list[Row]:
    from promptvet.cases.workbook import read_workbook

    return read_workbook(path, layout.sheet, layout.columns)


def read_jsonl(path: Path, layout: Layout) -> list[Row]:
    rows, problems, text = [], Problems(), layout.text(path)
    if layout.foreign and re.match(r"\s*[\[{][ \r]*\n", text):
        return read_json(path, layout)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with problems.collect():
                rows.append(Row(f"{path}:{number}", parse_json(line, path, number)))
    problems.raise_any()
    return rows


def has_lines(text: str) -> bool:
    """Whether a .json file holds JSON Lines, as many tools write it."""
    return bool(re.match(r"\s*\{.*\}\s*\n\{", text))


def read_json(path: Path, layout: Layout) -> list[Row]:
    if not (text := layout.text(path)).strip() or has_lines(text):
        return read_jsonl(path, layout)
    items = _list_of_cases(parse_json(text, path), path, layout)
    return [Row(f"{path}: case {number}", item) for number, item in enumerate(items, 1)]


def read_yaml(path: Path, layout: Layout) -> list[Row]:
    document = parse_yaml(text := layout.text(path), path)
    # A quoted or block value may hold the sign. After a bare one, "order #12" is cut to "order".
    found = re.search(r"""^[ -]*(\w+: +[^\s'"|>\[{#][^#\n]* #[^\s#])""", text, re.MULTILINE)
    if found and found[1] not in as_text(document.value):
        line = text.count("\n", 0, found.end()) + 1
        layout.warn(Notice("warning.yaml_comment", place=f"{path}:{line}"))
    return [
        Row(f"{path}:{document.line([index])}", _as_typed(item, layout))
        for index, item in enumerate(_list_of_cases(document.value or [], path, layout))
    ]


def _as_typed(item: Any, layout: Layout) -> Any:
    """Another tool's labels sit deeper than a case's, so its importer decides which values are JSON."""
    return (
        {key: as_field(value) for key, value in item.items()} if isinstance(item, dict) and not layout.foreign else item
    )


def _list_of_cases(value: Any, path: Path, layout: Layout) -> list[Any]:
    if isinstance(value, dict) and layout.foreign:
        return [value]
    if not isinstance(value, list):
        raise InputError(f"{path}: must be a list of cases. Put the list at the top level of the file.")
    return value


READERS: dict[str, Callable[[Path, Layout], list[Row]]] = {
    ".csv": read_csv,
    ".tsv": read_csv,
    ".xlsx": read_xlsx,
    ".jsonl": read_jsonl,
    ".json": read_json,
    ".yaml": read_yaml,
    ".yml": read_yaml,
}


def read_rows(path: Path, layout: Layout) -> list[Row]:
    """Raises InputError unless there is at least one."""
    if not (reader := READERS.get(path.suffix.lower())):
        raise InputError(f"{path}: is not a case file. Save it as one of: {', '.join(READERS)}.")
    if not (rows := reader(path, layout)):
        raise InputError(f'{path}: is empty: it holds no cases. Add rows, each with its "{layout.columns[0]}".')
    problems = Problems()
    for row in rows:
        # One row of another tool's file may be a whole export.
        if len(content := as_text(row.values)) > MAX_CASE_CHARS and not layout.foreign:
            limit = f"has {len(content):,} characters, and the limit for a case is {MAX_CASE_CHARS:,}"
            problems.append(f"{row.place}: {limit}. Shorten it.")
        elif re.search("[\ud800-\udfff]", content) and not layout.foreign:
            problems.append(f"{row.place}: holds half of a surrogate pair, such as a cut emoji. Remove it.")
    problems.raise_any()
    return rows
