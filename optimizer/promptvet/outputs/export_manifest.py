"""The record of an export, `promptvet.json`, and `export --check`, which compares the real files with it.

Every path in a manifest starts at the manifest's folder. Shortened, one looks like this:

    {"format": 2, "run": "20261229-010714-fb8f", "verdict": "confirmed", "gain": {"mean": 1.0, ...},
     "parts": {"rules": "rules.md", "system": "app/agent.py::SYSTEM"},
     "files": {"rules.md": "5babb4e1..."}, "strings": {"app/agent.py::SYSTEM": "0c1d77a2..."}}

A commit on a branch may have no manifest, so the state folder keeps a log of them too.
"""

import codecs
import hashlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from promptvet.config.files import decode, parse_json, read_bytes, read_if_present, state_folder, to_json, write_files
from promptvet.config.loading import MANIFEST
from promptvet.config.parts import KEY_MARK, MAX_FOLDER_FILES, Files, Place, content_in, read_part
from promptvet.config.prompts import text_of
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.results import ClaimName, ExportResult, Gain, Verdict
from promptvet.runs.journal.records import Endpoint

FORMAT_2_KEYS = ("strings", "sources", "folders", "others")
LOG_FILE = "exports.json"

Model = TypeVar("Model", bound=BaseModel)


class Manifest(BaseModel, frozen=True):
    """The content of `promptvet.json`.

    Attributes:
        parts: Each part's place.
        files: Each whole file's SHA-256.
        strings: The SHA-256 of each string in a source file, by `file::KEY`.
        sources: The same for the real source, if the export went into a copy of it.
        folders: The parts that are folders. These hold no text file but those in `files`.
        others: The exports of other experiments in the same folder.
    """

    format: Literal[1, 2]
    run: str
    verdict: Verdict
    claim: ClaimName = "better"
    accepted_vetoes: list[str]
    gain: Gain | None
    model: str | None
    endpoint: Endpoint | None
    params: dict[str, Any]
    parts: dict[str, str]
    files: dict[str, str]
    strings: dict[str, str] = {}
    sources: dict[str, str] = {}
    folders: list[str] = []
    others: list["Manifest"] = []

    @property
    def hashes(self) -> dict[str, str]:
        """The hash of every file and string that a check compares."""
        return self.files | self.strings | self.sources


class LoggedExport(BaseModel, frozen=True):
    """An export that was made from this state folder. `to` starts at the experiment's folder, which may move."""

    to: str
    is_on_branch: bool
    manifest: Manifest


class _Log(BaseModel, frozen=True):
    format: Literal[1] = 1
    exports: list[LoggedExport] = []


def manifest_text(exports: list[Manifest]) -> str:
    """Returns the text of a manifest that records these exports, in the earliest format that can hold them."""

    def as_written(manifest: Manifest, others: list[dict[str, Any]]) -> dict[str, Any]:
        values = manifest.model_dump() | {"others": others}
        values = {key: value for key, value in values.items() if value or key not in FORMAT_2_KEYS}
        return values | {"format": 2 if values.keys() & FORMAT_2_KEYS else 1}

    return to_json(as_written(exports[0], [as_written(other, []) for other in exports[1:]]))


def exports_in(content: bytes | None, folder: Path) -> list[Manifest]:
    """Returns the exports that a folder's manifest records, if it has one. Raises InputError if it is unreadable."""
    if not content:
        return []
    manifest = _parse(Manifest, content, folder / MANIFEST)
    return [manifest, *manifest.others]


def read_exports(folder: Path) -> list[Manifest]:
    """Returns what `exports_in` does, for a folder on disk."""
    return exports_in(read_if_present(folder / MANIFEST), folder)


def logged_exports(runs: Collection[str]) -> list[LoggedExport]:
    """Returns the exports of these runs, with the latest last."""
    return [logged for logged in _read_log() if logged.manifest.run in runs]


def log_export(new: LoggedExport) -> None:
    """Adds an export to the log."""
    exports = [logged for logged in _read_log() if logged != new]
    write_files({state_folder() / LOG_FILE: _Log(exports=[*exports, new]).model_dump_json()})


def check_exports(folder: Path, exports: list[Manifest]) -> ExportResult:
    """Compares the files and strings of a folder's `exports` with their hashes. Raises InputError if there are none."""
    if not exports:
        raise InputError(Notice("export_error.nothing_to_check", path=folder / MANIFEST))
    files: dict[str, str] = {}
    changed: list[str] = []
    for manifest in exports:
        files |= manifest.files | manifest.strings
        for name, recorded in manifest.hashes.items():
            place = Place(folder / name) if name in manifest.files else place_at(folder, name)
            if recorded not in possible_hashes(read_if_present(place.file), place):
                changed.append(name)
        for name in manifest.folders:
            present = [(Path(name) / file).as_posix() for file in text_files(folder / name, Files())]
            changed += [file for file in present if file not in manifest.files]
    first = exports[0]
    return ExportResult(
        run=first.run, verdict=first.verdict, to=str(folder), files=files, changed=list(dict.fromkeys(changed))
    )


def text_files(folder: Path, files: Files) -> list[str]:
    """Returns the names, within a folder, of the files that it would hold as a part."""
    paths = files.under(folder) or []
    try:
        return [name.removeprefix("./") for name in read_part(".", Place(folder), files)] if paths else []
    except InputError:
        # Otherwise the folder has no text file, or a SKILL.md that is no longer text.
        if len(paths) > MAX_FOLDER_FILES:
            raise
        return []


def place_at(folder: Path, name: str) -> Place:
    """Returns the place that a name in a folder's manifest stands for."""
    file, _, key = name.partition(KEY_MARK)
    return Place(Path(os.path.normpath(folder.resolve() / file)), key)


def name_in(folder: Path, place: Place) -> str:
    """Returns what a folder's manifest calls a place."""
    file = Path(os.path.relpath(place.file, folder.resolve())).as_posix()
    return f"{file}{KEY_MARK}{place.key}" if place.key else file


def sha256(content: bytes) -> str:
    """Returns the hash of exactly these bytes."""
    return hashlib.sha256(content).hexdigest()


def text_hash(content: bytes) -> str:
    """Returns a text file's hash with Unix line ends and no byte order mark, which vary between checkouts."""
    return sha256(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n"))


def possible_hashes(content: bytes | None, place: Place) -> set[str]:
    """Returns the hashes that a manifest may have for what a file holds at a place. There are none if it is missing."""
    if content is None:
        return set()
    if not place.key:
        return {sha256(content), text_hash(content)}
    try:
        return {sha256(text_of(content_in(content, place)).encode())}
    except InputError:
        return set()


def _read_log() -> list[LoggedExport]:
    path = state_folder() / LOG_FILE
    return _parse(_Log, read_bytes(path), path).exports if path.is_file() else []


def _parse(model: type[Model], content: bytes, path: Path) -> Model:
    try:
        return model.model_validate(parse_json(decode(content, path), path))
    except ValidationError:
        raise InputError(Notice("export_error.bad_manifest", path=path)) from None
