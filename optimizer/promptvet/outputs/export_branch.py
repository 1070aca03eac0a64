"""Commits an export on a new git branch, for `export --git-branch`, and words the commit's message."""

import hashlib
import stat
import textwrap
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from promptvet.config.files import Git, read_if_present
from promptvet.config.parts import Files
from promptvet.config.repository import FILE_MODE, PROGRAM_MODE, top_folder
from promptvet.errors import ExportRefused, InputError
from promptvet.notices import Notice
from promptvet.outputs.export_manifest import Manifest
from promptvet.outputs.wording import is_worded_neutrally
from promptvet.results import OptimizeResult, VetResult
from promptvet_metrics.records import as_text, one_line

BRANCH_OPTION = "--git-branch"
COMMIT_MESSAGE_WIDTH = 72


class Branch(Files):
    """A new git branch with one commit on top of HEAD. Making it touches neither the working tree nor the index.

    It is in the repository that holds `folder`, which need not exist, and whose top folder is `root`. It reads HEAD's
    files, by their absolute paths, as git would check them out. Raises InputError if there is no repository or the name
    is invalid, and ExportRefused if the branch exists.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.root = top_folder(folder, BRANCH_OPTION, why=Notice("git.no_repository", folder=folder))
        self._name = name
        self._git = git = Git(self.root, BRANCH_OPTION)
        self._parent = git.text("rev-parse", "--verify", "HEAD", why=Notice("git.no_commit"))
        git.text("check-ref-format", "--branch", name, why=Notice("git.bad_branch_name", name=name))
        if git.text("branch", "--list", name):
            raise ExportRefused(Notice("export_error.branch_exists", name=name))

        self._modes: dict[str, str] = {}
        self._blobs: dict[str, str] = {}
        self._contents: dict[str, bytes] = {}
        for entry in git.records("ls-tree", "-r", "-t", self._parent):
            details, _, file = entry.partition("\t")
            self._modes[file], _, self._blobs[file] = details.split()

    def find(self, path: Path) -> bytes | None:
        """Returns a file's content in HEAD, or None if HEAD has no such file."""
        name = self._name_of(path.resolve())
        if name not in self._blobs:
            return None
        if self._modes[name] not in (FILE_MODE, PROGRAM_MODE):
            raise ExportRefused(Notice("export_error.not_a_file", path=name))
        if name not in self._contents:
            # Most files are unedited, and asking git for each one of a large folder would take seconds.
            content = read_if_present(path) or b""
            if _blob_hash(content) != self._blobs[name]:
                content = self._git.run("cat-file", "--filters", f"--path={name}", self._blobs[name])
            self._contents[name] = content
        return self._contents[name]

    def read(self, path: Path) -> bytes:
        """Returns a file's content in HEAD. Raises InputError if there is none."""
        content = self.find(path)
        if content is None:
            raise InputError(Notice("export_error.not_in_head", path=path))
        return content

    def under(self, path: Path) -> list[Path] | None:
        """Returns the regular files at any depth of a folder in HEAD, or None if it has none."""
        name = self._name_of(path.resolve())
        prefix = "" if name == "." else f"{name}/"
        files = [file for file, mode in self._modes.items() if mode in (FILE_MODE, PROGRAM_MODE)]
        return [path / file.removeprefix(prefix) for file in files if file.startswith(prefix)] or None

    def uncommitted(self) -> list[Path]:
        """Returns the tracked files that differ from HEAD."""
        # Otherwise git would refresh the user's index.
        git = Git(self.root, BRANCH_OPTION, {"GIT_OPTIONAL_LOCKS": "0"})
        status = git.records("status", "--porcelain", "--no-renames", "-uno")
        return [self.root / line[len("XY ") :] for line in status]

    def commit(self, changes: Mapping[Path, bytes | None], modes: Mapping[Path, int], message: str) -> str:
        """Creates the branch, whose commit is HEAD with these files written, or removed for None. Returns its hash.

        A file keeps its mode unless it is in `modes`.
        """
        git = self._git
        # The tree is built in a temporary index, so that whatever the user has staged is left alone.
        with TemporaryDirectory() as scratch:
            entries = []
            for path, content in changes.items():
                name = self._name_of(path)
                mode = self._modes.get(name, FILE_MODE)
                if path in modes:
                    mode = PROGRAM_MODE if modes[path] & stat.S_IXUSR else FILE_MODE
                if content is None:
                    entries.append(f"0 {self._blobs[name]}\t{name}\0")
                else:
                    entries.append(f"{mode} {self._store(name, content, Path(scratch) / 'blob')}\t{name}\0")
            scratch_index = {"GIT_INDEX_FILE": str(Path(scratch) / "index")}
            git.run("read-tree", self._parent, env=scratch_index)
            git.run("update-index", "-z", "--index-info", text="".join(entries), env=scratch_index)
            tree = git.text("write-tree", env=scratch_index)
        commit = git.text("commit-tree", tree, "-p", self._parent, text=message)
        # The empty old value has git refuse a branch that was made in the meantime.
        git.run("update-ref", f"refs/heads/{self._name}", commit, "")
        return commit

    def _store(self, name: str, content: bytes, scratch: Path) -> str:
        """Stores a file's content with git's conversions, such as that of line ends, and returns its hash."""
        conversion = f"--path={name}"
        if name in self._blobs:
            scratch.write_bytes(self.read(self.root / name))
            # If the file was committed before a conversion was set, applying that now would change every line.
            if self._git.text("hash-object", conversion, str(scratch)) != self._blobs[name]:
                conversion = "--no-filters"
        scratch.write_bytes(content)
        return self._git.text("hash-object", "-w", conversion, str(scratch))

    def _name_of(self, path: Path) -> str:
        """Returns git's name for a path. Raises InputError if this repository cannot commit it."""
        if path.is_relative_to(self.root):
            name = path.relative_to(self.root)
            if not any((self.root / folder / ".git").exists() for folder in (name, *name.parents) if folder.name):
                return name.as_posix()
        raise InputError(Notice("export_error.other_repository", path=path, root=self.root, option=BRANCH_OPTION))


def _blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def commit_message(name: str, result: OptimizeResult, manifest: Manifest) -> str:
    """Returns a message with the verdict in its subject, and the held-out evidence in its body."""
    assert result.winner and result.winner.holdout and result.baseline.holdout and result.gain
    old, new = result.baseline.holdout, result.winner.holdout
    gain = result.gain

    verb = "Vet" if isinstance(result, VetResult) else "Optimise"
    if manifest.verdict != "confirmed" or manifest.claim == "better":
        finding = f"{gain.mean:+.3f} held out"
    elif result.saving:
        finding = f"{result.saving.percent:.3g}% cheaper and no worse"
    else:
        finding = "no worse"
    up, down = ("up", "down") if is_worded_neutrally(result) else ("better", "worse")
    lines = [
        f"{verb} {one_line(name)}: {manifest.verdict}, {finding}",
        "",
        *(textwrap.fill(reason, COMMIT_MESSAGE_WIDTH) for reason in result.reasons),
        "",
        f"Gain: {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f} at alpha {gain.alpha:g})",
        f"Held-out cases: {new.cases}; {gain.better} {up}, {gain.worse} {down}",
    ]

    means = {"score": (old.score, new.score)}
    means |= {metric: (old.metrics[metric], mean) for metric, mean in new.metrics.items()}
    for label, (before, after) in means.items():
        if before is not None and after is not None:
            lines.append(f"  {label}: {before:.3f} -> {after:.3f}")
    lines += [f"  veto {veto}: {old.vetoes[veto]} -> {count} violations" for veto, count in new.vetoes.items()]
    lines += [f"Accepted veto: {veto}" for veto in manifest.accepted_vetoes]
    if manifest.model or manifest.params:
        lines.append(f"Model: {manifest.model or 'unnamed'} {as_text(manifest.params)}")
    lines.append(f"Run: {result.run}")
    return "\n".join(lines) + "\n"
