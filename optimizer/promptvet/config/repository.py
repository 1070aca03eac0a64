"""Reads the agent's repository: its files as they are now, uncommitted and untracked work included, or at a revision.

A `Tree` lists files by their git hashes, so it is quick to read, to compare and to hash. A `Store` can then check a
tree out, or diff two. It keeps its own index and objects in a scratch folder, so the user's work tree, index, branches
and objects never change. A folder that is in no repository is read as one in which every file is untracked.
"""

import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from promptvet.config.files import Git
from promptvet.config.parts import Files
from promptvet.errors import InputError
from promptvet.notices import Notice

FILE_MODE, PROGRAM_MODE, LINK_MODE, SUBMODULE_MODE = "100644", "100755", "120000", "160000"
# Limits on the files that git does not have yet, since each must be read, and then copied for every candidate.
MAX_NEW_FILES = 100_000
MAX_NEW_BYTES = 1_000_000_000
# Python would take stale bytecode from a `__pycache__`, and through a link would write its own there.
NEVER_COPIED = ("__pycache__", ".promptvet", ".git")
# These are treated as ignored even where nobody has told git so.
GENERATED_FOLDERS = (*NEVER_COPIED, "node_modules", ".venv", ".pytest_cache", ".mypy_cache", ".ruff_cache")
# The user's settings must not reach into submodules, leave files out, or write beside the user's own index.
_SETTINGS = ("submodule.recurse", "core.sparseCheckout", "core.splitIndex", "core.fsmonitor", "core.safecrlf")


class Entry(NamedTuple):
    """A file as git knows it."""

    mode: str
    blob: str


Tree = dict[str, Entry]
"""Files by their paths from the repository's root. A submodule's files are listed like any others."""


@dataclass
class Repository:
    """The state of a work tree. `option` is the setting or the option that its errors name."""

    root: Path
    option: str
    git_folder: Path | None
    """None if the root is in no repository."""
    tree: Tree = field(default_factory=dict)
    uncommitted: set[str] = field(default_factory=set)
    """The files whose content git may not have."""
    untracked: set[str] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)
    untracked_folders: list[str] = field(default_factory=list)
    """These may be empty, and so have no file in the tree."""
    object_folders: list[str] = field(default_factory=list)
    other_roots: list[Path] = field(default_factory=list)
    """The repository's other work trees. A virtualenv that they share may lead to one of them."""

    def name_of(self, path: Path) -> str | None:
        """Returns a path as a tree names it, or None if it is outside the repository."""
        resolved = path.resolve()
        return resolved.relative_to(self.root).as_posix() if resolved.is_relative_to(self.root) else None

    def is_ignored(self, path: Path) -> bool:
        """Returns whether git ignores a path, or a folder above it."""
        name = self.name_of(path)
        return name is not None and any(f"{name}/".startswith(f"{ignored}/") for ignored in self.ignored)


def top_folder(path: Path, option: str, why: str = "") -> Path:
    """Returns the root of the repository that holds a path, which need not exist. Raises InputError as `Git` does."""
    folder = next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.is_dir())
    return Path(Git(folder, option).text("rev-parse", "--show-toplevel", why=why)).resolve()


def root_of(path: Path) -> Path | None:
    """Returns the `top_folder` of a path, if it is in a repository."""
    try:
        return top_folder(path, "git")
    except InputError:
        return None


def read_repository(root: Path, option: str, hidden: Collection[Path], has_git: bool = True) -> Repository:
    """Returns a work tree as it is now, without the `hidden` paths. Raises InputError if it is too large."""
    is_left_out = _hiding(root, hidden)
    if has_git:
        git = Git(root, option)
        repository = Repository(root, option, Path(git.text("rev-parse", "--absolute-git-dir")))
        _add_work_tree(repository, git, "", is_left_out)
        listed = re.findall(r"(?m)^worktree (.*)", git.text("worktree", "list", "--porcelain"))
        repository.other_roots = [Path(folder).resolve() for folder in listed if Path(folder).resolve() != root]
        return repository
    repository = Repository(root, option, git_folder=None)
    with TemporaryDirectory() as scratch:
        _add_work_tree(repository, Store(repository, Path(scratch)).git, "", is_left_out)
    repository.object_folders.clear()
    return repository


def without_hidden(tree: Tree, root: Path, hidden: Collection[Path]) -> Tree:
    """Returns a tree without the `hidden` files and folders."""
    is_left_out = _hiding(root, hidden)
    return {name: entry for name, entry in tree.items() if not is_left_out(name)}


def _hiding(root: Path, hidden: Collection[Path]) -> Callable[[str], bool]:
    """Returns a test of whether a path in a tree is hidden, or lies in a folder that is hidden or is never copied."""
    names = {path.relative_to(root).as_posix() for path in hidden if path.is_relative_to(root)}

    @cache
    def is_left_out(name: str) -> bool:
        folder, _, last = name.rpartition("/")
        return name in names or last in NEVER_COPIED or (bool(folder) and is_left_out(folder))

    return is_left_out


def _add_work_tree(repository: Repository, git: Git, prefix: str, is_left_out: Callable[[str], bool]) -> None:
    """Adds the files of the repository or, with a `prefix` such as "vendor/lib/", those of a submodule."""
    repository.object_folders.append(str(git.folder / git.text("rev-parse", "--git-path", "objects")))
    tracked = {}
    for line in git.records("ls-files", "--stage"):
        details, _, name = line.partition("\t")
        tracked[name] = Entry(*details.split()[:2])
    # Unlike `git diff` and `git status`, this does not refresh the user's index.
    changed = set(git.records("diff-files", "--name-only", "--ignore-submodules"))
    # Git does not look at a file that is marked as "assume unchanged" or "skip worktree".
    marked = [line[2:] for line in git.records("ls-files", "-v") if line[0] != "H"]
    changed |= {name for name in marked if os.path.lexists(git.folder / name)}

    others = ["ls-files", "--others", "--exclude-standard", *(f"--exclude={name}" for name in GENERATED_FOLDERS)]
    untracked = git.records(*others)
    if environments := [name.removesuffix("pyvenv.cfg") for name in untracked if name.endswith("/pyvenv.cfg")]:
        others += [f"--exclude=/{name}" for name in environments]
        untracked = git.records(*others)
    # Git lists another repository that lies within this one as a folder.
    nested = [name for name in untracked if name.endswith("/")]
    repository.ignored += [
        prefix + name.rstrip("/") for name in git.records(*others, "--ignored", "--directory") + nested
    ]
    folders = [name for name in git.records(*others, "--directory") if name.endswith("/") and name not in nested]
    repository.untracked_folders += [prefix + name for name in folders if not is_left_out(prefix + name.rstrip("/"))]
    repository.untracked |= {prefix + name for name in untracked}

    for name, entry in tracked.items():
        if entry.mode == SUBMODULE_MODE and (git.folder / name / ".git").exists():
            _add_work_tree(repository, Git(git.folder / name, git.option), f"{prefix}{name}/", is_left_out)
        elif name not in changed and not is_left_out(prefix + name):
            repository.tree[prefix + name] = entry
    new = _hash_files(git, [name for name in [*changed, *untracked] if not is_left_out(prefix + name)])
    repository.tree |= {prefix + name: entry for name, entry in new.items()}
    repository.uncommitted |= {prefix + name for name, entry in new.items() if entry != tracked.get(name)}


def _hash_files(git: Git, names: list[str], *options: str) -> Tree:
    """Returns the entries of those of the paths that are files or links. Raises InputError if they are too large."""
    statuses = {name: (git.folder / name).lstat() for name in names if os.path.lexists(git.folder / name)}
    files = {name: status for name, status in statuses.items() if stat.S_ISREG(status.st_mode)}
    if len(files) > MAX_NEW_FILES or sum(status.st_size for status in files.values()) > MAX_NEW_BYTES:
        largest = max(files, key=lambda name: files[name].st_size)
        raise InputError(
            Notice(
                "git.too_much_uncommitted",
                option=git.option,
                folder=git.folder,
                files=MAX_NEW_FILES,
                size=MAX_NEW_BYTES,
                largest=largest,
            )
        )
    quoted = ('"' + name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"\n' for name in files)
    blobs = git.text("hash-object", *options, "--stdin-paths", text="".join(quoted)).split() if files else []
    tree = {
        name: Entry(PROGRAM_MODE if status.st_mode & stat.S_IXUSR else FILE_MODE, blob)
        for (name, status), blob in zip(files.items(), blobs, strict=True)
    }
    for name, status in statuses.items():
        if stat.S_ISLNK(status.st_mode):
            target = os.readlink(git.folder / name)  # noqa: PTH115 (`Path.readlink` would tidy the text)
            tree[name] = Entry(LINK_MODE, git.text("hash-object", *options, "--stdin", text=target))
    return tree


class Revision(Files):
    """The files of one commit, which `name` is the user's word for. Raises InputError if there is no such commit."""

    def __init__(self, root: Path, name: str) -> None:
        self.root = root
        self._name = name
        self._git = Git(root, "--against")
        why = Notice("git.unknown_revision", name=name)
        self.commit = self._git.text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", why=why)

    @cached_property
    def tree(self) -> Tree:
        """All the commit's files. Raises InputError if a submodule's commit has not been fetched."""
        tree: Tree = {}
        for name, entry in self._entries.items():
            if entry.mode == SUBMODULE_MODE and (submodule := self._submodule(name)):
                tree |= {f"{name}/{inner}": inner_entry for inner, inner_entry in submodule.tree.items()}
            else:
                tree[name] = entry
        return tree

    def has(self, path: Path) -> bool:
        """Returns whether the commit has a file or a folder at this path."""
        return self._find(path)[0] in (b"blob", b"tree")

    def read(self, path: Path) -> bytes:
        """Returns a file's content. Raises InputError if the commit does not have it."""
        kind, content = self._find(path)
        if kind != b"blob":
            raise InputError(Notice("against.not_in_git", path=path, revision=self._name))
        return content

    def under(self, path: Path) -> list[Path] | None:
        """Returns the files at any depth of a folder, or None if the path is no folder in this commit."""
        if self._find(path)[0] != b"tree":
            return None
        prefix = f"{self._relative(path.resolve())}/"
        names = [name for name, entry in self.tree.items() if name.startswith(prefix) and entry.mode != LINK_MODE]
        return [path / name.removeprefix(prefix) for name in names]

    def name(self, path: Path) -> Path:
        """Returns what an error message calls a file of this commit, such as "main:prompt.md"."""
        return Path(f"{self._name}:{path}")

    @cached_property
    def _entries(self) -> Tree:
        lines = (line.partition("\t") for line in self._git.records("ls-tree", "-r", self.commit))
        return {name: Entry(*details.split()[::2]) for details, _, name in lines}

    def _submodule(self, name: str) -> "Revision | None":
        """Returns a submodule as this commit has it, or None if it is not checked out."""
        if not (self.root / name / ".git").exists():
            return None
        try:
            return Revision(self.root / name, self._entries[name].blob)
        except InputError:
            raise InputError(Notice("against.submodule_lacks_commit", name=name, revision=self._name)) from None

    def _relative(self, path: Path) -> str:
        # Only the folder is resolved. The file may be a symlink, now or in the commit, and git follows the old link.
        absolute = path.parent.resolve() / path.name
        if not absolute.is_relative_to(self.root):
            raise InputError(Notice("against.outside_repository", path=path, root=self.root))
        return absolute.relative_to(self.root).as_posix()

    def _find(self, path: Path) -> tuple[bytes, bytes]:
        """Returns the kind of thing at a path, such as "blob", and its content."""
        name = self._relative(path)
        for parent in (parent.as_posix() for parent in Path(name).parents[:-1]):
            if parent in self._entries and (submodule := self._submodule(parent)):
                return submodule._find(path)
        printed = self._git.run("cat-file", "--batch", "--follow-symlinks", text=f"{self.commit}:{name}\n")
        # Git prints "<hash> <kind> <size>", and then the content and one extra newline.
        header, _, content = printed.partition(b"\n")
        return header.split()[-2], content[:-1]


class Store:
    """Holds the repository's trees in a `scratch` folder, so that later edits to the work tree do not reach them."""

    def __init__(self, repository: Repository, scratch: Path) -> None:
        """Raises InputError if a file has been edited since the repository was read."""
        self._scratch = scratch
        git_folder = repository.git_folder or scratch / "git"
        if not repository.git_folder:
            Git(scratch, repository.option).run("init", "--quiet", "--bare", "--template=", str(git_folder))
        (scratch / "objects/info").mkdir(parents=True)
        (scratch / "objects/info/alternates").write_bytes(os.fsencode("\n".join(repository.object_folders)))
        variables = {
            "GIT_DIR": str(git_folder),
            "GIT_WORK_TREE": str(repository.root),
            "GIT_INDEX_FILE": str(scratch / "index"),
            "GIT_OBJECT_DIRECTORY": str(scratch / "objects"),
        }
        settings = [f"{name}=false" for name in _SETTINGS] + ["checkout.workers=0", "core.quotePath=false"]
        self.git = Git(repository.root, repository.option, variables, settings)

        names = [name for name in repository.uncommitted if name in repository.tree]
        stored = _hash_files(self.git, names, "-w")
        if edited := [name for name in names if stored.get(name) != repository.tree[name]]:
            raise InputError(
                Notice("git.changed_while_starting", option=repository.option, path=repository.root / edited[0])
            )

    def add(self, tree: Tree) -> str:
        """Returns the hash by which git knows a tree."""
        (self._scratch / "index").unlink(missing_ok=True)
        entries = "".join(f"{entry.mode} {entry.blob}\t{name}\0" for name, entry in sorted(tree.items()))
        self.git.run("update-index", "-z", "--index-info", text=entries)
        return self.git.text("write-tree", "--missing-ok")

    def check_out(self, tree_hash: str, folder: Path, index: Path) -> None:
        """Makes a folder hold exactly a tree. Given the same `index` again, it writes only the files that differ."""
        variables = {**self.git.variables, "GIT_WORK_TREE": str(folder), "GIT_INDEX_FILE": str(index)}
        git = replace(self.git, folder=folder, variables=variables)
        if index.exists():
            git.run("clean", "-ffdxq")
        git.run("read-tree", "--reset", "-u", tree_hash)

    def diff(self, before: Tree, after: Tree) -> str:
        """Returns the git diff between two trees."""
        changed = set(differences(before, after))
        hashes = [self.add({name: tree[name] for name in changed & tree.keys()}) for tree in (before, after)]
        # With no work tree or index, no `.gitattributes` can keep a text file out of the diff.
        (self._scratch / "index").unlink()
        git = replace(self.git, folder=self._scratch)
        patch = git.run("diff-tree", "--patch", "--find-renames", *hashes, env={"GIT_WORK_TREE": str(self._scratch)})
        return patch.decode(errors="replace")


def differences(before: Tree, after: Tree) -> Iterator[str]:
    """Yields the paths at which two trees differ, in order."""
    return (name for name in sorted(before.keys() | after.keys()) if before.get(name) != after.get(name))
