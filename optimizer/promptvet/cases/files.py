"""The interface to case files: `case_file` picks a `CaseFile` by suffix, which reads, appends to and edits rows.

Label files and other tools' exports are read through the same classes. Appending and editing return the file's new
content. The caller saves it, once its own checks have passed, through `CaseFile.writing`.

>>> file = case_file(Path("cases.jsonl"))
>>> content = file.create([{"input": "Hi", "expected": "greeting"}])
>>> content, rows = file.edit(content, file.rows_in(content), 0, {("expected",): "other"})
>>> rows[0].place, rows[0].values
('cases.jsonl:1', {'input': 'Hi', 'expected': 'other'})
"""

import codecs
import io
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from promptvet.cases.lock import exclusive_access
from promptvet.config.files import MAX_CASE_CHARS, MAX_FILE_BYTES, decode, read_bytes, write_files
from promptvet.errors import InputError, Problems
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, digest, is_empty

# The classes are named and not imported, so that openpyxl is loaded only when a workbook is met.
FORMATS = {
    ".csv": "promptvet.cases.tables:CsvFile",
    ".tsv": "promptvet.cases.tables:TsvFile",
    ".xlsx": "promptvet.cases.workbook:WorkbookFile",
    ".jsonl": "promptvet.cases.json_yaml:JsonLinesFile",
    ".json": "promptvet.cases.json_yaml:JsonFile",
    ".yaml": "promptvet.cases.json_yaml:YamlFile",
    ".yml": "promptvet.cases.json_yaml:YamlFile",
}
BYTE_ORDER_MARK = "\ufeff"
_BLOCK_BYTES = 1 << 16

NewRows = Sequence[Mapping[str, Any]]
"""Rows to write, each as its values by field name."""
Keys = tuple[str, ...]
"""The path to a value in a row, spelled as in the file: `("order", "id")` for `row["order"]["id"]`."""
Changes = Mapping[Keys, Any]
"""The new values for one row."""
Save = Callable[[Mapping[Path, bytes]], None]
"""Replaces the content of all of these files, or of none."""


@dataclass(frozen=True)
class Row:
    """One row of a file.

    Attributes:
        place: Where the row is, for messages, such as "cases.csv:12".
        values: What the row holds. For a valid case it is a dict.
        line: The line on which the row starts. It is 0 if the file cannot be cut into rows by lines, as in a JSON list.
    """

    place: str
    values: Any
    line: int = 0

    @cached_property
    def content_hash(self) -> str:
        """A hash of the row's values, which an empty column does not change."""
        return digest(without_empty_fields(self.values))


@dataclass(frozen=True)
class Layout:
    """The settings for reading and writing a file.

    Attributes:
        columns: Names by which to find a table's header, which may be below a title. The first is the input's name.
        encoding: The encoding of a text file.
        encoding_option: The option that a decoding error tells the user to set.
        sheet: The sheet of a workbook. By default, the one visible sheet that has a header.
        foreign: Whether another tool wrote the file. A CSV header then need not have any of the `columns`, and a single
            top-level object counts as one row.
    """

    columns: Sequence[str] = ("input",)
    encoding: str = "utf-8-sig"
    encoding_option: str = "--encoding"
    sheet: str | None = None
    foreign: bool = False


@dataclass(frozen=True)
class FileVersion:
    """A file's content at one moment, and the rows in it."""

    file: "CaseFile"
    content: bytes
    rows: list[Row]

    def edited(self, indexes: Sequence[int], changes: Changes) -> "FileVersion":
        """Returns the version with the same changes in each of these rows. Raises InputError if one cannot be made."""
        version = self
        for index in indexes:
            version = FileVersion(self.file, *self.file.edit(version.content, version.rows, index, changes))
        return version


_shared_versions: ContextVar[dict[Path, FileVersion]] = ContextVar("shared_versions")


@contextmanager
def sharing_rows(versions: dict[Path, FileVersion]) -> Iterator[None]:
    """Within the block, reading a file adds it to `versions`, and one that is there and unchanged is not parsed again.

    So the review page and the experiment that it loads hold one copy of the rows between them.
    """
    token = _shared_versions.set(versions)
    try:
        yield
    finally:
        _shared_versions.reset(token)


class CaseFile(ABC):
    """A file of rows in one format. `case_file` picks the subclass. Mistakes in the file raise InputError."""

    def __init__(self, path: Path, layout: Layout) -> None:
        self.path = path
        self.layout = layout

    @abstractmethod
    def parse(self, content: bytes) -> list[Row]:
        """Returns the rows in `content`, which may be none, without the checks of `rows_in`."""

    @abstractmethod
    def create(self, rows: NewRows) -> bytes:
        """Returns the content of a new file that holds the rows."""

    @abstractmethod
    def append(self, content: bytes, rows: NewRows) -> bytes:
        """Returns `content` with the rows at its end. Its comments, encoding and line ends stay."""

    @abstractmethod
    def _apply(self, content: bytes, row: Row, index: int, changes: Changes) -> bytes:
        """Returns `content` with the changes made to `row`, which is at `index`. `edit` checks the result."""

    @abstractmethod
    def _without(self, content: bytes, rows: Sequence[Row], indexes: Collection[int]) -> bytes:
        """Returns `content` without those of its `rows` that are at the `indexes`. `remove` checks the result."""

    def read(self) -> list[Row]:
        """Returns the rows of the file on disk. Raises InputError as `rows_in` does, or if it cannot be read."""
        return self.read_version().rows

    def read_version(self) -> FileVersion:
        """Like `read`, but returns the content too."""
        versions = _shared_versions.get({})
        known = versions.get(self.path)
        if not (known and known.file.layout == self.layout and has_content(self.path, known.content)):
            content = read_bytes(self.path)
            versions[self.path] = FileVersion(self, content, self.rows_in(content))
        return versions[self.path]

    @staticmethod
    @contextmanager
    def writing(paths: Iterable[Path]) -> Iterator[Save]:
        """Keeps promptvet's other writers away from these files, and yields the function that saves them.

        Read the files inside the block. An editor or a script does not wait its turn, so saving raises InputError, and
        writes nothing, if a file has changed since the block began.
        """
        # Always in the same order, so that two writers cannot each hold a file that the other waits for.
        real_paths = sorted({path.resolve() for path in paths})
        with ExitStack() as mutexes:
            for real_path in real_paths:
                mutexes.enter_context(exclusive_access(real_path))
            before = {path: read_bytes(path) if path.exists() else None for path in real_paths}

            def save(contents: Mapping[Path, bytes]) -> None:
                for path in contents:
                    if path.resolve() not in before or not has_content(path, before[path.resolve()]):
                        raise InputError(Notice("case_file.just_changed", file=str(path)))
                write_files(contents)

            yield save

    def save_new(self, rows: NewRows) -> None:
        """Writes the rows as a new file. Raises InputError if the file exists by now."""
        content = self.create(rows)
        with self.writing([self.path]) as save:
            check_writable(self.path)
            save({self.path: content})

    def has_rows(self) -> bool:
        """Returns whether the file exists and holds a row."""
        return self.path.exists() and bool(self.parse(read_bytes(self.path)))

    def rows_in(self, content: bytes) -> list[Row]:
        """Returns the rows that the file would have with this content.

        Raises InputError if there are none, or one is too long or is not valid Unicode.
        """
        if len(content) > MAX_FILE_BYTES:
            raise InputError(
                Notice("case_file.too_large", file=str(self.path), size=len(content), limit=MAX_FILE_BYTES)
            )
        rows = self.parse(content)
        if not rows:
            raise InputError(Notice("case_file.empty", file=str(self.path), column=self.layout.columns[0]))
        # One row of another tool's file may be a whole export, so its cases are checked once they are imported.
        if not self.layout.foreign:
            _check_rows(rows)
        return rows

    def extend(self, rows: NewRows, may_add: Sequence[str]) -> tuple[bytes, list[Row]]:
        """Like `append`, but for the file on disk, which may be missing or empty.

        Returns the new content, and all the rows as they read back from it. A table that lacks a column named in
        `may_add` gains the column if a new row fills it. Raises InputError if the existing rows would read differently.
        """
        if self.path.exists():
            content = read_bytes(self.path)
            old_rows = self.parse(content)
            if old_rows:
                content = self._add_after(content, old_rows, rows, may_add)
            else:
                content = self._add_to_empty(content, rows)
        else:
            old_rows = []
            content = self.create(rows)
        all_rows = self.rows_in(content)
        if _filled_values(all_rows[: -len(rows)]) != _filled_values(old_rows):
            raise InputError(Notice("case_file.cannot_add", file=str(self.path)))
        return content, all_rows

    def edit(self, content: bytes, rows: Sequence[Row], index: int, changes: Changes) -> tuple[bytes, list[Row]]:
        """Changes some values of one of the `rows` in `content`, and returns the new content and its rows.

        Every other character stays as it was. Raises InputError unless the result reads back with just these changes.
        """
        content = self._apply(content, rows[index], index, changes)
        wanted = [row.values for row in rows]
        for keys, value in changes.items():
            wanted[index] = _with_value(wanted[index], keys, value)
        try:
            new_rows = self.rows_in(content)
        except InputError:
            new_rows = []
        if _filled_values(new_rows) != [without_empty_fields(values) for values in wanted]:
            raise InputError(Notice("case_file.cannot_edit", place=rows[index].place))
        # The old values are used where they can be, so that the versions of a file share their memory.
        for position, (old, new) in enumerate(zip(rows, new_rows, strict=True)):
            if position != index and old.values == new.values:
                new_rows[position] = old if old == new else replace(new, values=old.values)
        return content, new_rows

    def remove(self, content: bytes, indexes: Collection[int]) -> bytes:
        """Returns `content` with no trace of some rows. Raises InputError unless the others read back as they were."""
        rows = self.parse(content)
        kept = [row for index, row in enumerate(rows) if index not in indexes]
        content = self._without(content, rows, indexes)
        with suppress(InputError):
            if _filled_values(self.parse(content)) == _filled_values(kept):
                return content
        raise InputError(Notice("case_file.cannot_remove", file=str(self.path)))

    def _add_after(self, content: bytes, old_rows: list[Row], rows: NewRows, may_add: Sequence[str]) -> bytes:
        """Does the work of `extend` for a file that has rows."""
        return self.append(content, rows)

    def _add_to_empty(self, content: bytes, rows: NewRows) -> bytes:
        """Does the work of `extend` for a file that exists and has no rows."""
        return self.create(rows)


class TextFile(CaseFile):
    """A case file that is text. This class handles the encoding and the line ends, and a subclass the syntax."""

    @abstractmethod
    def _parse_text(self, stream: TextIO) -> list[Row]:
        """Returns the rows in the text, whose lines all end in a line feed."""

    @abstractmethod
    def _new_text(self, rows: NewRows) -> str:
        """Returns the text of a new file."""

    @abstractmethod
    def _addition(self, text: str, rows: NewRows) -> tuple[str, str]:
        """Returns the closing bracket to remove from the end of `text` ("" if none), and the text to append."""

    @abstractmethod
    def _set_value(self, text: str, index: int, keys: Keys, value: Any) -> str:
        """Returns the text, which has the file's own line ends, with one value of the row at `index` set."""

    @abstractmethod
    def _text_without(self, text: str, rows: Sequence[Row], indexes: Collection[int]) -> str:
        """Returns the text, which has the file's own line ends, without the rows at the `indexes`."""

    def parse(self, content: bytes) -> list[Row]:
        """Returns the rows in `content`. Raises InputError if it is not in the layout's encoding."""
        try:
            # As a stream, since one emoji makes Python store a whole text at four bytes a character.
            return self._parse_text(io.TextIOWrapper(io.BytesIO(content), self.layout.encoding))
        except UnicodeError:
            # This raises the error that says what to do.
            self._decode(content)
            raise

    def create(self, rows: NewRows) -> bytes:
        """Returns a new file in the layout's encoding. A character that it lacks, such as an emoji, becomes "?"."""
        text = self._new_text(rows)
        if self.layout.encoding == "utf-8-sig":
            return text.encode()
        return text.removeprefix(BYTE_ORDER_MARK).encode(self.layout.encoding, "replace")

    def append(self, content: bytes, rows: NewRows) -> bytes:
        """Returns `content` with the rows at its end. Raises InputError if its encoding cannot hold them."""
        bracket, addition = self._addition(self._decode(content), rows)
        codec = self.layout.encoding.removesuffix("-sig")
        text = content.decode(codec)
        line_end = line_end_of(text)
        if bracket:
            text = text.rstrip().removesuffix(bracket).rstrip().removesuffix(",") + ","
        if not text.endswith(("\r", "\n")):
            text += line_end
        return self._encode(text + addition.replace("\n", line_end), codec)

    def edit(self, content: bytes, rows: Sequence[Row], index: int, changes: Changes) -> tuple[bytes, list[Row]]:
        """Like `CaseFile.edit`, but parses the whole file only if the change reaches past the row's own lines."""
        with suppress(InputError):
            if rows[index].line and (edited := self._edit_lines(content, rows, index, changes)):
                return edited
        return super().edit(content, rows, index, changes)

    def _edit_lines(
        self, content: bytes, rows: Sequence[Row], index: int, changes: Changes
    ) -> tuple[bytes, list[Row]] | None:
        """Edits an excerpt, which is the top of the file with its first row, and then this row's lines.

        Returns None if the row reads differently there, or if the top changes too, as when a table gains a column.
        """
        row, later_rows, position = rows[index], rows[index + 1 :], min(index, 1)
        codec = self._lossless_codec(content)
        lines = [rows[position].line, row.line, later_rows[0].line if later_rows else None]
        top_end, start, end = _line_offsets(content, codec, lines)
        excerpt = content[:top_end] + content[start:end]
        excerpt_rows = self.parse(excerpt)
        if [parsed.values for parsed in excerpt_rows[position:]] != [row.values]:
            return None
        new_excerpt, new_rows = super().edit(excerpt, excerpt_rows, position, changes)
        if not new_excerpt.startswith(content[:top_end]):
            return None
        if shift := _count_lines(new_excerpt.decode(codec)) - _count_lines(excerpt.decode(codec)):
            later_rows = [Row(f"{self.path}:{old.line + shift}", old.values, old.line + shift) for old in later_rows]
        new_row = replace(row, values=new_rows[position].values)
        return spliced(content, start, end, new_excerpt[top_end:]), [*rows[:index], new_row, *later_rows]

    def _apply(self, content: bytes, row: Row, index: int, changes: Changes) -> bytes:
        codec = self._lossless_codec(content)
        text = content.decode(codec)
        mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
        text = text.removeprefix(mark)
        for keys, value in changes.items():
            text = self._set_value(text, index, keys, value)
        return self._encode(mark + text, codec)

    def _without(self, content: bytes, rows: Sequence[Row], indexes: Collection[int]) -> bytes:
        codec = self._lossless_codec(content)
        text = content.decode(codec)
        mark = BYTE_ORDER_MARK if text.startswith(BYTE_ORDER_MARK) else ""
        return self._encode(mark + self._text_without(text.removeprefix(mark), rows, indexes), codec)

    def _lossless_codec(self, content: bytes) -> str:
        """Returns a codec under which decoding and encoding `content` keeps its byte order and byte order mark."""
        name = codecs.lookup(self.layout.encoding).name
        if name == "utf-16" and content.startswith(codecs.BOM_UTF16_BE):
            return "utf-16-be"
        return name.removesuffix("-sig")

    def _decode(self, content: bytes) -> str:
        advice = Notice("case_file.encoding_advice", option=self.layout.encoding_option)
        return decode(content, self.path, self.layout.encoding, advice)

    def _encode(self, text: str, codec: str) -> bytes:
        try:
            return text.encode(codec)
        except UnicodeEncodeError as error:
            problem = Notice(
                "case_file.cannot_encode", file=str(self.path), codec=codec, character=repr(error.object[error.start])
            )
            raise InputError(problem) from None


def case_file(path: Path, layout: Layout | None = None) -> CaseFile:
    """Returns the `CaseFile` for the path's suffix, without opening it. Raises InputError for an unknown suffix."""
    if not has_known_format(path):
        raise InputError(Notice("case_file.unknown_format", file=str(path), formats=", ".join(FORMATS)))
    file_class: type[CaseFile] = pkgutil.resolve_name(FORMATS[path.suffix.lower()])
    return file_class(path, layout or Layout())


def has_known_format(path: Path) -> bool:
    """Returns whether the path's suffix is that of a case file."""
    return path.suffix.lower() in FORMATS


def check_writable(path: Path) -> None:
    """Raises InputError unless a new case file can go at the path: it has a known format, and does not exist."""
    if not has_known_format(path):
        raise InputError(Notice("case_file.unwritable_format", file=str(path), formats=", ".join(FORMATS)))
    if path.exists():
        raise InputError(Notice("case_file.exists", file=str(path)))


def has_content(path: Path, content: bytes | None) -> bool:
    """Returns whether a file holds exactly `content` or, if that is None, does not exist."""
    if content is None:
        return not path.exists()
    with suppress(OSError), path.open("rb") as file:
        # In blocks, so that a large file is not in memory twice.
        starts = range(0, len(content) + 1, _BLOCK_BYTES)
        return all(file.read(_BLOCK_BYTES) == content[start : start + _BLOCK_BYTES] for start in starts)
    return False


def header_key(name: str) -> str:
    """Returns the form in which names of columns and fields are compared: "User_ Tier" becomes "user tier"."""
    return " ".join(name.replace("_", " ").casefold().split())


def line_end_of(text: str) -> str:
    """Returns the line end that the text uses, or a line feed if it has none."""
    return next((line_end for line_end in ("\r\n", "\n", "\r") if line_end in text), "\n")


def without_lines(text: str, numbers: Collection[int]) -> str:
    """Returns the text without the lines that have these numbers, from 1."""
    return "".join(line for number, line in enumerate(io.StringIO(text, newline=""), 1) if number not in numbers)


def spliced(content: bytes, start: int, end: int, piece: bytes) -> bytes:
    """Returns `content` with `piece` in place of a range. Unlike slices, the views make no further copy."""
    view = memoryview(content)
    return b"".join([view[:start], piece, view[end:]])


def _line_offsets(content: bytes, codec: str, numbers: Iterable[int | None]) -> Iterator[int]:
    """Yields the byte at which each of these lines starts. The numbers are in order, and None stands for the end."""
    lines = io.TextIOWrapper(io.BytesIO(content), codec, newline="")
    encode = codecs.getincrementalencoder(codec)().encode
    offset, current = 0, 1
    for number in numbers:
        if number is None:
            yield len(content)
        else:
            offset += sum(len(encode(line)) for line in islice(lines, number - current))
            current = number
            yield offset


def _count_lines(text: str) -> int:
    return len(io.StringIO(text, newline="").readlines())


def without_empty_fields(values: Any) -> Any:
    """Returns a row's values without the empty ones, so that adding an empty column does not count as a change."""
    if not isinstance(values, dict):
        return values
    return {name: without_empty_fields(value) for name, value in values.items() if not is_empty(value)}


def _filled_values(rows: Sequence[Row]) -> list[Any]:
    return [without_empty_fields(row.values) for row in rows]


def _with_value(values: Any, keys: Keys, value: Any) -> Any:
    """Returns a copy of `values` that has `value` under `keys`."""
    if not keys:
        return value
    return {**values, keys[0]: _with_value(values.get(keys[0]), keys[1:], value)}


def _check_rows(rows: Sequence[Row]) -> None:
    """Raises InputError for every row that is too long, or is not valid Unicode."""
    problems = Problems()
    for row in rows:
        text = as_text(row.values)
        if len(text) > MAX_CASE_CHARS:
            problems.append(Notice("case_file.long_case", place=row.place, size=len(text), limit=MAX_CASE_CHARS))
        elif re.search("[\ud800-\udfff]", text):
            problems.append(Notice("case_file.surrogate", place=row.place))
    problems.raise_any()
