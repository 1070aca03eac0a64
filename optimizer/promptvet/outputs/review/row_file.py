"""The review page's three queues: drafts to approve, suspect labels to check, and answers to label."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from promptvet.cases.editing import Changes, edit_row, filled, rows_in
from promptvet.cases.formats import Layout
from promptvet.cases.tables import Row
from promptvet.config.files import read_bytes, write_files
from promptvet.errors import InputError
from promptvet.hashing import digest


class Refused(Exception):
    """Nothing was saved. `why` is a key of the catalogue."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why


@dataclass(frozen=True)
class FileVersion:
    """A file's content at one moment."""

    path: Path
    layout: Layout
    content: bytes
    rows: list[Row]

    @classmethod
    def of(cls, path: Path, layout: Layout, content: bytes) -> "FileVersion":
        return cls(path, layout, content, rows_in(content, path, layout))

    @cached_property
    def keys(self) -> list[str]:
        return [digest([str(self.path), filled(row.values)]) for row in self.rows]

    def edited(self, indexes: Sequence[int], changes: Changes) -> "FileVersion":
        content, rows = self.content, self.rows
        for index in indexes:
            content, rows = edit_row(content, self.path, self.layout, rows, index, changes)
        return FileVersion(self.path, self.layout, content, rows)


class RowFile:
    def __init__(self, path: Path, layout: Layout, unsaved: bytes | None = None) -> None:
        """With `unsaved`, the file does not exist yet, and starts from this content when it is first saved."""
        self.path = path
        self._stored = None if unsaved else read_bytes(path)
        self.now = FileVersion.of(path, layout, self._stored or unsaved or b"")

    def has_changed(self) -> bool:
        return (read_bytes(self.path) if self.path.exists() else None) != self._stored

    def is_open_elsewhere(self) -> bool:
        """Whether Excel or LibreOffice has it open, and would save its own older copy over it."""
        return any(self.path.with_name(each).exists() for each in (f"~${self.path.name}", f".~lock.{self.path.name}#"))

    def save(self, version: FileVersion) -> None:
        """Replaces the file in one step, so that it is whole whenever the program stops."""
        if self.has_changed():
            raise Refused("changed")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(f"{self.path}: is read-only. Make it writable.")
        write_files({self.path: version.content})
        self._stored, self.now = version.content, version
