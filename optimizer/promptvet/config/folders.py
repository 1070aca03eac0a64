"""Lists, hashes and copies folders. Workspaces, installed skills and exports all hold what `entries_in` yields."""

import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from promptvet.config.files import Git
from promptvet.errors import InputError
from promptvet_metrics.records import digest

# A larger file, such as a model's weights, is known by its size and its date, since reading it would take long.
MAX_HASHED_BYTES = 100_000_000
# A cache may hold a compiled copy of a hidden test. `Workspaces` copies `.git` by itself, where that is safe.
NOT_COPIED = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".DS_Store"}


class Entry(NamedTuple):
    """One thing to copy, by its `name` in the folder: the file or folder at `path`, or a `link` to another entry."""

    name: str
    path: Path
    is_folder: bool = False
    link: str = ""

    @property
    def is_file(self) -> bool:
        """Whether it has content of its own."""
        return not (self.is_folder or self.link)


def entries_in(folder: Path, hidden: Collection[Path] = (), moved: Mapping[Path, str] = {}) -> Iterator[Entry]:
    """Yields what a copy of a folder holds, each folder before its content.

    A link within the folder stays a link. One that leaves it stands for what it leads to, so that nothing can be
    changed through the copy. If it leads into a folder that is `moved`, it leads to that name in the copy.
    """
    root = folder.resolve()

    def walk(here: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[Entry]:
        for found in sorted(os.scandir(here), key=lambda found: found.name):
            name, path = prefix + found.name, here / found.name
            if found.name in NOT_COPIED or path in hidden:
                continue
            if found.is_symlink():
                path = Path(os.path.realpath(path))
                if outer := next((parent for parent in path.parents if parent in moved), None):
                    path = root / moved[outer] / path.relative_to(outer)
                if path.is_relative_to(root):
                    yield Entry(name, path, link=os.path.relpath(path, (root / name).parent))
                    continue
                if is_under(path, hidden) or any(parent.is_relative_to(path) for parent in above):
                    continue
            if found.is_dir():
                yield Entry(name, path, is_folder=True)
                yield from walk(path, f"{name}/", (*above, path))
            elif found.is_file():
                yield Entry(name, path)

    return walk(root, "", (root,))


def files_of(folder: Path, hidden: Collection[Path] = ()) -> dict[str, Entry]:
    """Returns a folder's files and links by name, without the record of an export."""
    entries = entries_in(folder, hidden) if folder.is_dir() else ()
    return {entry.name: entry for entry in entries if not entry.is_folder and entry.path.name != "promptvet.json"}


def folder_hash(folder: Path) -> str:
    """Returns a hash of all that a copy of a folder would hold."""
    return hash_entries(entries_in(folder))


def hash_entries(entries: Iterable[Entry], by_name: Collection[Path] = ()) -> str:
    """Hashes each entry's name, content and right to be run. Of the files in `by_name`, the content is left out."""
    rows: list[Any] = []
    for entry in entries:
        rows.append([entry.name, entry.link])
        if entry.is_file:
            rows.append([os.access(entry.path, os.X_OK), entry.path in by_name or file_hash(entry.path)])
    return digest(rows)


def copy_entries(entries: Iterable[Entry], root: Path, copy: Callable[[Path, Path], Any] = shutil.copy2) -> None:
    """Copies entries into `root`, in place of whatever has their names there."""
    make_folder(root)
    for entry in entries:
        target = root / entry.name
        if entry.is_folder:
            make_folder(target)
            continue
        remove(target)
        if entry.link:
            target.symlink_to(entry.link)
        else:
            copy(entry.path, target)


def relative_name(path: Path, folder: Path) -> str:
    """Returns a path from a folder, which is the same in every clone."""
    return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()


def is_under(path: Path, others: Collection[Path]) -> bool:
    """Returns whether a path is one of the others, or lies in one."""
    return any(parent in others for parent in (path, *path.parents))


def make_folder(path: Path) -> None:
    """Sees to it that a path is a real folder, and not a link to one."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        path.mkdir()


def remove(path: Path) -> None:
    """Removes a file, a link or a folder, if it is there."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    else:
        unlock(path)
        shutil.rmtree(path)


def unlock(folder: Path) -> None:
    """Lets the owner read and change a folder and those in it, which an agent may have made read-only."""
    with suppress(OSError):
        folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
        for found in list(os.scandir(folder)):
            if found.is_dir(follow_symlinks=False):
                unlock(Path(found.path))


def file_hash(path: Path) -> str:
    """Returns a hash of a file's content or, if that is too large or cannot be read, its size and date."""
    status = path.stat()
    if status.st_size > MAX_HASHED_BYTES or not os.access(path, os.R_OK):
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def ignored_in(folder: Path) -> set[Path]:
    """Returns what git ignores in a folder. That is nothing if it ignores the folder itself."""
    # Most tasks' folders have none of these, and there may be too many folders to start git for each.
    if not any((folder / name).exists() for name in (".git", ".gitignore", ".env", ".venv", "node_modules")):
        return set()
    names = git_names(folder, "--others", "--ignored", "--exclude-standard", "--directory")
    return set() if folder in names else names


def git_names(folder: Path, *options: str) -> set[Path]:
    """Returns what `git ls-files` lists in a folder, or nothing outside a repository."""
    with suppress(InputError):
        return {folder / name for name in Git(folder, "git").records("ls-files", *options)}
    return set()


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Returns what shows, without reading a file, that it has been edited. A copy has its original's."""
    return status.st_size, status.st_mtime_ns, status.st_mode


def remove_changed(folder: str | Path, entries: Mapping[str, Entry], prefix: str = "") -> None:
    """Removes from a copy whatever is no longer as one of the `entries`, which are by name, has it."""
    for found in list(os.scandir(folder)):
        entry = entries.get(prefix + found.name)
        if entry and entry.is_folder and found.is_dir(follow_symlinks=False):
            remove_changed(found.path, entries, f"{entry.name}/")
        elif not entry or entry.link or stamp(found.stat(follow_symlinks=False)) != stamp(entry.path.stat()):
            remove(Path(found.path))
