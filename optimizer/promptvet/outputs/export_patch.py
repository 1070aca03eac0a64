"""Works out which files an export changes, and refuses to overwrite anyone's work.

The `source` parts are where the experiment reads its prompt, and the `target` parts are where the export writes it. If
they are not the same places, the export is a copy.
"""

import codecs
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from promptvet.config.files import read_bytes, read_if_present, write_files
from promptvet.config.folders import files_of
from promptvet.config.parts import KEY_MARK, NEVER_TUNED, Files, Parts, Place, content_in, holds
from promptvet.config.prompts import Content, text_of
from promptvet.errors import ExportRefused, InputError
from promptvet.notices import Notice
from promptvet.outputs.export_branch import Branch
from promptvet.outputs.export_manifest import (
    Manifest,
    name_in,
    place_at,
    possible_hashes,
    sha256,
    text_files,
    text_hash,
)
from promptvet_metrics.records import digest


def places_from(folder: Path, source: Parts) -> dict[str, str]:
    """Returns the parts' own places, as paths that start at a folder."""
    places = {}
    for part in source.written:
        place = source.place(part)
        # Only the folders are resolved, so that a file that is a link keeps its name.
        file = place.file.resolve() if place.file.is_dir() else place.file.parent.resolve() / place.file.name
        places[part] = name_in(folder, Place(file, place.key))
    return places


def places_in(folder: Path, source: Parts, exports: list[Manifest]) -> dict[str, str]:
    """Returns where the parts go in a folder that already has these `exports`."""
    flat = {part: Path(place).name for part, place in source.written.items()}
    own = places_from(folder, source)
    recorded = [manifest.parts for manifest in exports]
    # An agent may be loading an earlier export's files from there.
    if own not in recorded and flat in recorded and not (exports[0].strings or exports[0].folders):
        return flat
    if not any(Path(place).parts[:1] == ("..",) for place in own.values()):
        return own
    names = source.file_names(source.written)
    return {part: names[part] + "".join(place.partition(KEY_MARK)[1:]) for part, place in source.written.items()}


@dataclass
class Patch:
    """The changes that put a winner at the `target`, on disk or in a `branch`. `add_winner` fills it in.

    Attributes:
        in_place: Whether no folder was named, so that each part must still be where it was read from.
        earlier: Earlier exports, each with its folder. What they wrote may be overwritten.
        tested: The run's fingerprint, which has a hash of each file of a folder part that is not tuned.
        changes: Each file's new content, or None to remove it.
        modes: The permissions of the files that are copied from a folder part.
        files, strings, sources, folders: As in the manifest.
        data: The content of the files that are copied from a folder part, and are not tuned.
        untested: The text files in a target folder that the winner does not have. They are left there.
        left_out: The unchanged files of a folder part that the branch lacks, as they were never committed.
        not_copied: The hidden files of a folder part, which may hold keys, and its links to its own folders.
    """

    source: Parts
    target: Parts
    branch: Branch | None
    in_place: bool
    force: bool
    earlier: list[tuple[Path, Manifest]]
    tested: Mapping[str, str]
    changes: dict[Path, bytes | None] = field(default_factory=dict)
    modes: dict[Path, int] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    data: dict[str, bytes] = field(default_factory=dict)
    untested: list[str] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    not_copied: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._exported: dict[Place, set[str]] = {}
        for folder, manifest in self.earlier:
            for name, recorded in manifest.hashes.items():
                self._exported.setdefault(place_at(folder, name), set()).add(recorded)
        self._own_places = places_from(self.target.folder, self.source)
        self._is_copy = self._own_places != self.target.written

    def read(self, path: Path) -> bytes | None:
        """Returns a file's content with the changes so far, or None if there is no such file."""
        path = path.resolve()
        if path in self.changes:
            return self.changes[path]
        return self.branch.find(path) if self.branch else read_if_present(path)

    def write(self, path: Path, content: bytes) -> None:
        """Sets a file's content, unless it has that already."""
        if content != self.read(path):
            self.changes[path.resolve()] = content

    def add_winner(
        self,
        baseline: Mapping[str, Content],
        winner: Mapping[str, Content],
        chat_text: Callable[[str, Path, bytes | None], str],
    ) -> None:
        """Adds every part of the winner. `chat_text` gives a chat prompt's file, from its name, path and old content.

        Raises ExportRefused if, without `force`, that would overwrite someone's work.
        """
        folders = dict.fromkeys(self.target.part_of(name) for name in winner if name not in self.target.written)
        prefixes = tuple(f"{part}/" for part in folders)
        dropped = {name: "" for name in baseline if name not in winner and name.startswith(prefixes)}
        strings = {name: content for name, content in winner.items() if self.target.place(name).key}
        self._add_strings(baseline, strings)
        for name, content in {**winner, **dropped}.items():
            if name not in strings:
                self._add_file(name, baseline.get(name, ""), content, chat_text)
        for part in folders:
            self._add_rest_of_folder(part, {*baseline, *winner})

    def apply(self) -> None:
        """Makes all the changes on disk, or makes none and raises InputError."""
        set_aside: dict[Path, Path] = {}
        try:
            for path, content in self.changes.items():
                if content is None:
                    set_aside[path] = path.replace(path.with_name(f".{path.name}.{os.getpid()}.old"))
            write_files({path: content for path, content in self.changes.items() if content is not None})
        except BaseException as error:
            for original, backup in set_aside.items():
                backup.replace(original)
            if isinstance(error, OSError):
                raise InputError(Notice("file.cannot_remove", path=error.filename, cause=str(error.strerror))) from None
            raise
        for backup in set_aside.values():
            backup.unlink()
        for path, mode in self.modes.items():
            path.chmod(mode)

    def _add_strings(self, baseline: Mapping[str, Content], strings: Mapping[str, Content]) -> None:
        copies: dict[Path, bytes] = {}
        for name, content in strings.items():
            place = self.target.place(name)
            old = self.read(place.file)
            if old is None and self._is_copy:
                copies[place.file.resolve()] = read_bytes(self.source.place(name).file)
            else:
                self._check_string_is_there(place)
                self._protect(place, old, baseline.get(name, ""), content)
            recorded = sha256(text_of(content).encode())
            self.strings[self.target.written[name]] = recorded
            if self._is_copy:
                self.sources[self._own_places[name]] = recorded
        self.changes |= copies
        self.changes |= self.target.patch(strings, self.read)

    def _check_string_is_there(self, place: Place) -> None:
        source = self.read(place.file) or (self.branch or Files()).read(place.file)
        try:
            content_in(source, place)
        except InputError as error:
            if self.branch:
                raise InputError(Notice("export_error.not_in_head", path=str(place))) from error
            raise

    def _add_file(
        self, name: str, baseline: Content, content: Content, chat_text: Callable[[str, Path, bytes | None], str]
    ) -> None:
        place = self.target.place(name)
        old = self.read(place.file)
        if content == "":
            if old:
                self._protect(place, old, baseline, content)
                self._remove(place.file)
            return
        if old is None and baseline and self.in_place and not self._was_removed_by_export(place):
            if self.branch and place.folder and content == baseline:
                self.left_out.append(place.file)
                self.files[self._name(place.file)] = text_hash(text_of(content).encode())
                return
            if self.branch:
                self.branch.read(place.file)  # Raises, as HEAD lacks it.
            if not self.force:
                raise ExportRefused(Notice("export_error.moved", place=str(place)))
        self._protect(place, old, baseline, content)

        # A chat prompt's file may be due new comments, even if it has the messages.
        if old is not None and holds(old, place, content) and (isinstance(content, str) or content == baseline):
            new = old
        else:
            new = _saved_like(old, content if isinstance(content, str) else chat_text(name, place.file, old))
            self.write(place.file, new)
        self.files[self._name(place.file)] = text_hash(new)
        if place.folder and (self._is_copy or old is None):
            self._copy_mode(self.source.place(name).file, place.file, new)

    def _add_rest_of_folder(self, part: str, tuned: set[str]) -> None:
        """Copies the files of a folder that are not tuned, and removes what only an earlier export had there."""
        source, target = self.source.place(part).file, self.target.place(part).file
        tree = self.branch or Files()
        present = tree.under(target)
        self.folders.append(self._name(target))
        if self._is_copy or not present:
            self._copy_untuned(part, tuned)
        texts_there = {target / name for name in text_files(target, tree)}
        # A file that is not tuned goes only from a copy, and only if the source has lost it.
        follows_source = self._is_copy and source.is_dir()
        for file in sorted(present or []):
            if self._name(file) in self.files or _entry(file) in self.changes:
                continue
            may_go = file in texts_there or (follows_source and not (source / file.relative_to(target)).exists())
            if may_go and self._is_earlier_export(Place(file)):
                self._remove(file)
            elif file in texts_there:
                self.untested.append(self._name(file))

    def _copy_untuned(self, part: str, tuned: set[str]) -> None:
        source, target = self.source.place(part).file, self.target.place(part).file
        files = files_of(source)
        now = self.source.untuned(tuned | {f"{part}/{name}" for name in text_files(source, Files())})
        for full_name in sorted(name for name in {*now, *self.tested} - tuned if name.startswith(f"{part}/")):
            name = full_name.removeprefix(f"{part}/")
            if NEVER_TUNED.search(name) or (name in files and not files[name].path.is_file()):
                self.not_copied.append(str(source / name))
            elif self.tested.get(full_name) != digest(now.get(full_name)) and not self.force:
                raise ExportRefused(Notice("export_error.not_as_tested", path=source / name))
            elif full_name in now:
                self._copy(files[name].path, target / name)

    def _copy(self, source: Path, target: Path) -> None:
        content, old = read_bytes(source), self.read(target)
        if old != content:
            self._protect(Place(target), old)
        self.write(target, content)
        self._copy_mode(source, target, content)
        self.data[self._name(target)] = content
        if self._is_copy:
            self.files[self._name(target)] = sha256(content)

    def _copy_mode(self, source: Path, target: Path, content: bytes) -> None:
        if source.is_file():
            self.changes[target.resolve()] = content
            self.modes[target.resolve()] = stat.S_IMODE(source.stat().st_mode)

    def _remove(self, file: Path) -> None:
        self.changes[_entry(file)] = None

    def _protect(self, place: Place, old: bytes | None, *expected: Content) -> None:
        if self.force or old is None or any(holds(old, place, content) for content in expected):
            return
        if not self._is_earlier_export(place):
            kind = "export_error.edited_in_head" if self.branch else "export_error.edited"
            raise ExportRefused(Notice(kind, place=str(place)))

    def _is_earlier_export(self, place: Place) -> bool:
        recorded = self._exported.get(place_at(self.target.folder, name_in(self.target.folder, place)))
        return bool(recorded and recorded & possible_hashes(self.read(place.file), place))

    def _was_removed_by_export(self, place: Place) -> bool:
        return place.folder is not None and any(
            name_in(folder, Place(place.folder)) in manifest.folders and name_in(folder, place) not in manifest.files
            for folder, manifest in self.earlier
        )

    def _name(self, file: Path) -> str:
        return name_in(self.target.folder, Place(file))


def _entry(file: Path) -> Path:
    """Returns the path by which to remove a file. For a link, that is the link, and not what it leads to."""
    return file.parent.resolve() / file.name


def _saved_like(old: bytes | None, text: str) -> bytes:
    """Returns a text's bytes, with the line ends and the byte order mark of the file that it replaces."""
    old = old or b""
    if 2 * old.count(b"\r\n") > old.count(b"\n"):
        text = re.sub(r"\r?\n", "\r\n", text)
    return (codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b"") + text.encode()
