"""Commits an export on a new branch, with git's plumbing so that the work tree, the index and HEAD stay as they are."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from promptvet.config.files import Git
from promptvet.errors import ExportRefused
from promptvet.outputs.export import Manifest
from promptvet.results import Gain, OptimizeResult, VetResult
from promptvet_metrics.values import as_text, one_line


def commit_message(name: str, result: OptimizeResult, manifest: Manifest) -> str:
    old, new, gain = result.baseline.holdout, result.winner and result.winner.holdout, result.gain
    assert old and new and gain
    figures = {"score": (old.score, new.score)} | {each: (old.metrics[each], new.metrics[each]) for each in new.metrics}
    up, down = ("up", "down") if result.claim == "no_worse" else ("better", "worse")
    verb = "Vet" if isinstance(result, VetResult) else "Optimise"
    lines = [
        f"{verb} {one_line(name)}: {manifest.verdict}, {_finding(result, gain, manifest.verdict == 'confirmed')}",
        "",
        *(textwrap.fill(each, 72) for each in result.reasons),
        "",
        f"Gain: {gain.mean:+.3f} ({gain.low:+.3f} to {gain.high:+.3f} at alpha {gain.alpha:g})",
        f"Held-out cases: {new.cases}; {gain.better} {up}, {gain.worse} {down}",
        *(f"  {k}: {a:.3f} -> {b:.3f}" for k, (a, b) in figures.items() if a is not None and b is not None),
        *(f"  veto {each}: {old.vetoes[each]} -> {new.vetoes[each]} violations" for each in new.vetoes),
        *(f"Accepted veto: {each}" for each in manifest.accepted_vetoes),
        f"Model: {manifest.model} {as_text(manifest.params)}",
        f"Run: {result.run}",
    ]
    return "\n".join(lines) + "\n"


def _finding(result: OptimizeResult, gain: Gain, is_confirmed: bool) -> str:
    if not is_confirmed or result.claim == "better":
        return f"{gain.mean:+.3f} held out"
    return f"{result.saving.percent:.3g}% cheaper and no worse" if result.saving else "no worse"


OPTION = "--git-branch"
PLAIN_FILE = "100644"


class Branch:
    def __init__(self, folder: Path, name: str) -> None:
        """Raises unless `folder`, which need not exist, is in a repository that can take this new branch."""
        self._name, target = name, folder.resolve()
        nearest = Git(next(each for each in (target, *target.parents) if each.is_dir()), OPTION)
        why = f"{folder} is in no git repository. Give `--to` one"
        self.top = Path(nearest.text("rev-parse", "--show-toplevel", why=why)).resolve()
        self._git = Git(self.top, OPTION).text
        self._prefix = target.relative_to(self.top)
        self._parent = self._git("rev-parse", "--verify", "HEAD", why="the repository has no commit. Make one first")
        self._git("check-ref-format", "--branch", name, why=f'"{name}" is no branch name. Give another')
        if self._git("branch", "--list", name):
            raise ExportRefused(f'The branch "{name}" exists already. Give a new name.')

    def read(self, name: str) -> bytes | None:
        """A file as the last commit has it."""
        return Git(self.top, OPTION).run("cat-file", "blob", entry[2]) if (entry := self._entry(name)) else None

    def commit(self, files: Mapping[str, str], message: str) -> str:
        with TemporaryDirectory() as scratch:
            index = {"GIT_INDEX_FILE": str(Path(scratch) / "index")}
            self._git("read-tree", self._parent, env=index)
            for name, text in files.items():
                blob = self._git("hash-object", "-w", "--no-filters", "--stdin", text=text)
                mode = entry[0] if (entry := self._entry(name)) else PLAIN_FILE
                self._git("update-index", "--add", "--cacheinfo", mode, blob, self._path(name), env=index)
            tree = self._git("write-tree", env=index)
        commit = self._git("commit-tree", tree, "-p", self._parent, text=message)
        self._git("update-ref", f"refs/heads/{self._name}", commit, "")
        return commit

    def _path(self, name: str) -> str:
        return Path(os.path.normpath(self._prefix / name)).as_posix()

    def _entry(self, name: str) -> list[str]:
        """Its mode, kind and hash."""
        entry = self._git("--literal-pathspecs", "ls-tree", self._parent, "--", self._path(name)).split()[:3]
        if entry and not entry[0].startswith("100"):
            raise ExportRefused(f"{self._path(name)}: is a link or a folder in git. Export to where the file is.")
        return entry
