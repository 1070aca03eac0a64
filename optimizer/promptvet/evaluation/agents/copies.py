"""Runs each candidate in its own copy of the repository, with its parts written in place.

A `Codebase` is one version of the agent's code. A candidate names one by its `code`, and is a patch to it. `Copies`
checks the code out, links the paths that git ignores, and applies the patch. Only a few copies exist at a time: one
that is no longer in use is reset, and goes to the next candidate.

All of them are in a `Scratch` folder, which is removed after the run or, after a kill, by the next run or `clean`.
"""

import secrets
import shutil
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import gettempdir

from filelock import FileLock, Timeout

from promptvet.config.files import Git, read_if_present
from promptvet.config.folders import unlock
from promptvet.config.loading import Source
from promptvet.config.parts import SOURCE_SUFFIXES
from promptvet.config.prompts import Candidate
from promptvet.config.repository import LINK_MODE, NEVER_COPIED, Repository, Store, Tree, without_hidden
from promptvet.errors import EvaluationError, InputError
from promptvet.evaluation.agents.protocol import Checkout, Transport
from promptvet.notices import Notice

# How many copies stay open, with their agents' processes, unless more are in use at once.
OPEN_COPIES = 4
# Through a link, an ignored module would find the user's own tree, and an agent would add to the user's own log.
COPIED_SUFFIXES = (*SOURCE_SUFFIXES, ".log")
SCRATCH_PREFIX = "promptvet-copies-"


@dataclass(frozen=True)
class Codebase:
    """One version of the agent: its files, the settings that go with them, and the `candidate` that they hold."""

    tree: Tree
    source: Source
    candidate: Candidate


@dataclass(frozen=True)
class Code:
    """The versions of an agent that a run may start: `today`'s and, with `vet --against`, an `earlier` one."""

    repository: Repository
    today: Codebase
    earlier: Codebase | None = None

    @property
    def versions(self) -> dict[str, Codebase]:
        """Each version, by the `code` of its candidates."""
        versions = [self.today, self.earlier, self.empty] if self.earlier else [self.today]
        return {version.candidate.code: version for version in versions}

    @property
    def empty(self) -> Codebase:
        """A version with no files. An agent that still answers as before does not run the code in its copy."""
        return replace(self.today, tree={}, candidate=replace(self.today.candidate, code="empty"))


class Scratch:
    """A run's temporary folder, which is made when it is first needed. A lock shows that the run is still alive."""

    def __init__(self) -> None:
        self._folder = Path(gettempdir()).resolve() / f"{SCRATCH_PREFIX}{secrets.token_hex(6)}"
        self._file_lock = _lock_of(self._folder)
        self._lock = threading.Lock()
        self._is_closed = False

    def folder(self) -> Path:
        """Returns the folder. Raises EvaluationError once the run has ended."""
        with self._lock:
            if self._is_closed:
                raise EvaluationError(Notice("stopped.ended"))
            if not self._file_lock.is_locked:
                self._file_lock.acquire()
                self._folder.mkdir(mode=0o700)
        return self._folder

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._file_lock.is_locked:
                _remove(self._folder, self._file_lock)


def remove_abandoned_copies() -> None:
    """Removes the scratch folders of runs that were killed."""
    for folder in Path(gettempdir()).glob(f"{SCRATCH_PREFIX}*"):
        # Another user's lock cannot be opened.
        with suppress(Timeout, OSError):
            if folder.is_dir() and not folder.is_symlink():
                lock = _lock_of(folder)
                lock.acquire()
                _remove(folder, lock)


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)


def _remove(folder: Path, lock: FileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # What is left lies in folders that an agent has made read-only.
    unlock(folder)
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    Path(lock.lock_file).unlink(missing_ok=True)


@dataclass
class _Slot:
    """The place of one copy, and the transport to the agent in it. `patched` are the files that were last written."""

    folder: Path
    transport: Transport | None = None
    candidate_id: str = ""
    patched: list[Path] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Copies:
    """Gives each candidate a copy, and a transport to the agent in it. No copy has the `hidden` paths.

    `open_transport` is called with a candidate's `code` and its copy. Safe to call from any thread.
    """

    def __init__(
        self,
        code: Code,
        hidden: Collection[Path],
        scratch: Scratch,
        open_transport: Callable[[str, Checkout], Transport],
    ) -> None:
        self._versions = code.versions
        self._repository = code.repository
        self._hidden = set(hidden)
        self._scratch = scratch
        self._open_transport = open_transport
        self._store = Store(code.repository, scratch.folder())
        self._tree_hashes = {
            name: self._store.add(without_hidden(version.tree, code.repository.root, hidden))
            for name, version in self._versions.items()
        }
        self._slots: OrderedDict[str, _Slot] = OrderedDict()
        """By candidate id, with the one that was used longest ago first."""
        self._used_by_thread: dict[int, str] = {}
        self._lock = threading.Lock()

    def transport(self, candidate: Candidate) -> Transport:
        """Returns the transport to a candidate's copy, which stays open until this thread asks for another.

        Raises ValueError if the agent cannot be found in the copy, and EvaluationError if the copy cannot be made.
        """
        slot = self._slot_for(candidate)
        with slot.lock:
            if slot.transport and slot.candidate_id == candidate.id:
                return slot.transport
            if slot.transport:
                slot.transport.close()
                slot.transport = None
            root = self._repository.root
            checkout = Checkout(root, slot.folder / (root.name or "root"), self._repository.other_roots)
            try:
                self._fill(slot, checkout, candidate)
            except (OSError, InputError) as error:
                raise EvaluationError(
                    Notice("git.cannot_copy", folder=slot.folder, cause=str(error).rstrip("."))
                ) from None
            slot.transport = self._open_transport(candidate.code, checkout)
            slot.candidate_id = candidate.id
            return slot.transport

    def close(self) -> None:
        """Ends the agents' processes."""
        for slot in list(self._slots.values()):
            if slot.transport:
                slot.transport.close()

    def _slot_for(self, candidate: Candidate) -> _Slot:
        with self._lock:
            self._used_by_thread[threading.get_ident()] = candidate.id
            if candidate.id not in self._slots:
                unused = [name for name in self._slots if name not in self._used_by_thread.values()]
                if unused and len(self._slots) >= OPEN_COPIES:
                    self._slots[candidate.id] = self._slots.pop(unused[0])
                else:
                    self._slots[candidate.id] = _Slot(self._scratch.folder() / f"copy{len(self._slots)}")
            self._slots.move_to_end(candidate.id)
            return self._slots[candidate.id]

    def _fill(self, slot: _Slot, checkout: Checkout, candidate: Candidate) -> None:
        """Makes the copy hold the candidate, and nothing that an earlier one has left there."""
        version = self._versions[candidate.code]
        # Git tells an edited file by its size and its time, which two candidates' files could share.
        for path in slot.patched:
            path.unlink(missing_ok=True)
        shutil.rmtree(checkout.copy / ".git", ignore_errors=True)
        checkout.copy.mkdir(parents=True, exist_ok=True)
        self._store.check_out(self._tree_hashes[candidate.code], checkout.copy, slot.folder / "index")
        # Programs look for their project's root and its commit. The real history would hold the case files.
        git = Git(
            checkout.copy, self._repository.option, settings=["user.name=promptvet", "user.email=promptvet@localhost"]
        )
        git.run("init", "--quiet", "--template=")
        git.run("update-ref", "HEAD", git.text("commit-tree", "--no-gpg-sign", "-m", "A copy", git.text("write-tree")))

        held = version.candidate.prompts
        changes = {name: content for name, content in candidate.prompts.items() if content != held.get(name)}
        # A part that is outside the repository reaches the agent only in its request.
        files = {name: version.source.parts.place(name).file.resolve() for name in changes}
        changes = {name: changes[name] for name, file in files.items() if file.is_relative_to(checkout.root)}
        self._link(checkout, version.tree, files.values())
        patch = version.source.parts.patch(changes, lambda path: read_if_present(checkout.path(path)))
        slot.patched = _apply(patch, checkout)

    def _link(self, checkout: Checkout, tree: Tree, patched: Collection[Path]) -> None:
        """Links the ignored paths into the copy, and points the repository's own links at the copy."""
        root = checkout.root
        packages = _linked_packages(self._repository)
        # A folder that holds one of these cannot be one link, so its entries are linked one by one.
        opened = {folder for path in (*self._hidden, *patched, *packages) for folder in path.parents}

        def link(source: Path) -> None:
            target = checkout.copy / source.relative_to(root)
            if source in self._hidden or source.name in NEVER_COPIED or target.is_symlink():
                return
            if source.is_dir() and not source.is_symlink() and (source in opened or target.is_dir()):
                target.mkdir(parents=True, exist_ok=True)
                for child in source.iterdir():
                    link(child)
            elif not target.exists() and not any(parent.is_file() for parent in target.parents):
                target.parent.mkdir(parents=True, exist_ok=True)
                if source.suffix in COPIED_SUFFIXES and source.is_file() and not source.is_symlink():
                    shutil.copy2(source, target)
                else:
                    target.symlink_to(checkout.path(source) if source in packages else source)

        for name in self._repository.untracked_folders:
            with suppress(FileExistsError, NotADirectoryError):
                (checkout.copy / name).mkdir(parents=True, exist_ok=True)
        for name in self._repository.ignored:
            link(root / name)
        for name in (name for name, entry in tree.items() if entry.mode == LINK_MODE):
            own_link = checkout.copy / name
            if own_link.is_symlink() and not own_link.resolve().is_relative_to(checkout.copy):
                destination = checkout.path((root / name).parent / own_link.readlink())
                own_link.unlink()
                own_link.symlink_to(destination)


def _linked_packages(repository: Repository) -> set[Path]:
    """Returns the links by which a `node_modules` leads to packages of the repository itself, as in a workspace."""
    folders = [repository.root / name for name in repository.ignored if Path(name).name == "node_modules"]
    entries = [path for folder in folders for pattern in ("*", "@*/*", ".bin/*") for path in folder.glob(pattern)]
    return {
        link
        for link in filter(Path.is_symlink, entries)
        if repository.name_of(link) and not repository.is_ignored(link)
    }


def _apply(patch: Mapping[Path, bytes | None], checkout: Checkout) -> list[Path]:
    """Writes a patch into the copy, and returns the files. A link is replaced, so nothing is written through it."""
    files = []
    for path, content in patch.items():
        file = checkout.path(path)
        if not file.parent.resolve().is_relative_to(checkout.copy):
            raise InputError(Notice("git.behind_link", path=path))
        mode = file.stat().st_mode if file.exists() else None
        file.unlink(missing_ok=True)
        if content is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            if mode:
                file.chmod(mode)
        files.append(file)
    return files
