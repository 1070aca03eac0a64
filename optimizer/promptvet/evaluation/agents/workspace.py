"""Workspaces: the folders that a command-line agent works in, and the tests that are run there afterwards.

Each attempt gets a fresh copy of the case's `agent.workspace`, with the candidate's parts installed in it. When the
agent has finished, its changes are taken as a diff, and each `command` metric runs with its own `files` copied in.
"""

import difflib
import filecmp
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from promptvet.cases.fields import steps_of
from promptvet.config.folders import (
    NOT_COPIED,
    Entry,
    copy_entries,
    entries_in,
    files_of,
    folder_hash,
    hash_entries,
    ignored_in,
    is_under,
    make_folder,
    remove,
    remove_changed,
    stamp,
    unlock,
)
from promptvet.config.loading import Source
from promptvet.config.parts import Parts, holds
from promptvet.config.prompts import Content, prompt_file_text, text_of
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.agents.protocol import Checkout
from promptvet.models.command import COLOUR_CODE, Runner, find_program, program_hashes, without_project
from promptvet.notices import Notice
from promptvet_metrics import Case, Metric
from promptvet_metrics.execution import COMMAND_RESULTS, Command
from promptvet_metrics.records import as_text, digest, fields_in, fill, is_empty

MetricsFor = Callable[[Case], Mapping[str, Metric]]

# The key of a reply's `data` that has the `task_hash` of its workspace.
WORKSPACE_HASH = "workspace_hash"
MAX_DIFF_CHARS = 20_000
MAX_DIFF_CHARS_PER_FILE = 8_000
MAX_DIFFED_BYTES = 200_000
MAX_TEST_OUTPUT_CHARS = 3_000

_NOT_DIFFED = NOT_COPIED | {"node_modules", ".venv", "venv", ".tox", ".cache", ".hypothesis", ".gradle"}
# What test runners print that differs between equal runs: "in 0.12s", "(3 ms)", "duration_ms: 1.2", and addresses.
_INCIDENTAL = re.compile(r" in \d+\.\d+ ?m?s\b| \([\d.]+ ?m?s\)|(?<=duration_ms):? [\d.]+| at 0x[0-9a-f]{6,}(?=>)")


def command_metrics(metrics: Mapping[str, Metric], case: Case) -> Iterator[tuple[str, Command]]:
    """Yields each `command` metric with its name, including those that are checkpoints of another metric."""
    for name, metric in metrics.items():
        if isinstance(metric, Command):
            yield name, metric
        elif metric.applies(case):
            for _, checkpoint in command_metrics(metric.inner(case), case):
                yield name, checkpoint


def folder_for(template: str | None, folder: Path, case: Case) -> Path | None:
    """Returns the resolved path that a setting such as "tests/{{id}}" names, or None if the case lacks its field."""
    if not template or any(is_empty(case.get(name)) for name in fields_in(template)):
        return None
    return (folder / as_text(fill(template, case)).strip().replace("\0", "")).resolve()


def files_folders(folder: Path, metrics_for: MetricsFor, cases: Iterable[Case]) -> dict[str, set[Path]]:
    """Returns the folders that each `files` setting of a `command` metric names, for all of the cases."""
    folders: dict[str, set[Path]] = {}
    for step in (step for case in cases for step in steps_of(case)):
        for _, metric in command_metrics(metrics_for(step), step):
            if path := folder_for(metric.files, folder, step):
                folders.setdefault(metric.files or "", set()).add(path)
    return folders


def task_hash(folder: Path, parts: Parts, hidden: Collection[Path]) -> str:
    """Returns a hash of a folder of tests, or of a workspace without the parts and what git ignores."""
    if is_under(folder, hidden) and folder.is_dir():
        return folder_hash(folder)
    return hash_entries(files_of(folder, {*hidden, *parts.whole_files(), *ignored_in(folder)}).values())


def files_hashes(metrics: Mapping[str, Metric], case: Case) -> list[str]:
    """Returns a hash of each `files` folder that tests a case. Editing one edits the case, as its expected answer."""
    folders = [folder_for(metric.files, metric.folder, case) for _, metric in command_metrics(metrics, case)]
    return [folder_hash(folder) for folder in folders if folder and folder.is_dir()]


class Workspaces:
    """An experiment's workspaces. They are made in the folder that `scratch` returns, without the `hidden` paths."""

    def __init__(
        self, source: Source, metrics_for: MetricsFor, hidden: Collection[Path], scratch: Callable[[], Path]
    ) -> None:
        self._agent = source.settings.agent
        self._folder = source.folder.resolve()
        self._parts = Parts(source.settings.prompt, self._folder)
        self._metrics_for = metrics_for
        # The experiment's file says where the tests are.
        self.hidden = {*hidden, source.path.resolve()}
        self._scratch = scratch
        self._ignored = cache(ignored_in)
        self._files = lru_cache(self._list_files)
        self._workspace_hash = cache(self._hash_workspace)
        self._task_hash = cache(lambda folder: task_hash(folder, self._parts, self.hidden))
        self._files_hash = cache(folder_hash)
        self._program_hashes = cache(lambda command: program_hashes(command, self._folder))
        self._installed_hashes = cache(self._hash_installed)
        self._keeps_history = cache(self._can_keep_history)

    def key(self, case: Case) -> Any:
        """Returns, as JSON, all that decides an attempt besides the agent and its request."""
        tests = {}
        for key, metric in self._metrics(case).items():
            files = folder_for(metric.files, self._folder, case)
            tests[key] = [files and self._files_hash(files), self._program_hashes(tuple(metric.value))]
        return [self._workspace_hash(self._original(case)), tests, self._agent.install, self._installed_hashes()]

    def private_fields(self, case: Case) -> set[str]:
        """Returns the fields of a case that say where its workspace and its tests are."""
        files = [metric.files for _, metric in command_metrics(self._metrics_for(case), case)]
        names = fields_in([self._agent.workspace, *files])
        return {*names, *(name.split(".")[0] for name in names)}

    def is_private(self, path: Path) -> bool:
        """Returns whether a path would lead the agent to something hidden, or to the original of an installed part."""
        places = [self._parts.place(part) for part in self._agent.install]
        private = self.hidden | {place.file.resolve() for place in places if not place.key}
        path = path.resolve()
        return is_under(path, private) or any(other.is_relative_to(path) for other in private)

    @contextmanager
    def fresh(self, case: Case, prompts: Mapping[str, Content], checkout: Checkout | None) -> Iterator["Workspace"]:
        """Yields a new workspace with the prompts installed, and then removes it.

        Folders that git ignores are slow to copy. So from a workspace that has one, the thread keeps the files that are
        unchanged, for its next attempt.
        """
        original = self._original(case)
        spare = self._scratch() / f"spare{threading.get_ident()}" / digest(str(original))
        with TemporaryDirectory(dir=self._scratch(), ignore_cleanup_errors=True) as attempt:
            root = Path(attempt).resolve() / original.name
            with suppress(OSError):
                spare.rename(root)
            try:
                yield self._make(original, root, prompts, checkout)
            finally:
                unlock(Path(attempt))
                if any(path.is_dir() for path in self._ignored(original)) and not root.is_symlink():
                    with suppress(OSError):
                        remove_changed(root, {entry.name: entry for entry in self._files(original)})
                        remove(spare.parent)
                        spare.parent.mkdir()
                        root.rename(spare)

    def results(self, workspace: "Workspace", case: Case, runner: Runner) -> dict[str, Any]:
        """Returns the reply's `data` for a workspace that the agent has left: its diff, and each command's result."""
        metrics = self._metrics(case)
        results = {}
        try:
            make_folder(workspace.root)
            unlock(workspace.root)
            diff = workspace.diff()
            for number, (key, metric) in enumerate(metrics.items(), 1):
                with workspace.restored(is_needed=number < len(metrics)):
                    results[key] = self._run(metric, workspace, case, runner)
        except OSError as error:
            raise CaseError(Notice("error.workspace_untestable", cause=error), answered=True) from None
        # Tests that an interrupt has killed must not be stored as tests that fail.
        if runner.is_closed:
            raise CaseError(Notice("error.tests_cut_short"), outage=True)
        return {"diff": diff, COMMAND_RESULTS: results, WORKSPACE_HASH: self._task_hash(workspace.original)}

    def _original(self, case: Case) -> Path:
        original = folder_for(self._agent.workspace, self._folder, case)
        if not original or not original.is_dir():
            raise CaseError(Notice("error.no_workspace", path=str(original or self._agent.workspace)))
        return original

    def _metrics(self, case: Case) -> dict[str, Command]:
        metrics = command_metrics(self._metrics_for(case), case)
        return {metric.key(case): metric for _, metric in metrics if metric.applies(case)}

    def _list_files(self, original: Path) -> list[Entry]:
        keys = {path for path in self._ignored(original) if path.name.startswith(".env") and path.is_file()}
        installed = {self._parts.place(part).file.resolve(): target for part, target in self._agent.install.items()}
        return list(entries_in(original, self.hidden | keys, installed))

    def _hash_workspace(self, original: Path) -> str:
        """Hashes all that is copied. What git ignores is known by its size and date, since reading it takes long."""
        ignored = tuple(f"{path.relative_to(original).as_posix()}/" for path in self._ignored(original))
        rows = [
            [entry.name, stamp(entry.path.stat())]
            if entry.is_file and f"{entry.name}/".startswith(ignored)
            else hash_entries([entry])
            for entry in self._entries(original)
        ]
        return digest(rows)

    def _entries(self, original: Path) -> Iterator[Entry]:
        yield from self._files(original)
        if self._keeps_history(original):
            history = original / ".git"
            yield Entry(".git", history, is_folder=True)
            for entry in entries_in(history, {history / "worktrees"}):
                yield entry._replace(name=f".git/{entry.name}")

    def _can_keep_history(self, original: Path) -> bool:
        """Returns whether a workspace has a `.git` that leads nowhere else, and holds nothing to hide or to replace."""
        config = original / ".git" / "config"
        if config.parent.is_symlink() or not config.is_file() or re.search(rb"(?i)\sworktree *=", config.read_bytes()):
            return False
        own_copies = [original / path for part in self._agent.install for path in self._targets(part, original)]
        return not any(path.is_relative_to(original) and path.exists() for path in [*self.hidden, *own_copies])

    def _targets(self, part: str, original: Path) -> list[Path]:
        """Returns where a part goes: its `install` path, and wherever the workspace has it, or a link to it."""
        place = self._parts.place(part)
        own = None if place.key else place.file.resolve()
        names = [entry.name for entry in self._files(original) if entry.path == own and not entry.link]
        return [Path(name) for name in (self._agent.install[part], *names)]

    def _hash_installed(self) -> list[str]:
        """Hashes the installed folders, but for the texts that a candidate replaces, which are in the request."""
        tuned = {self._parts.place(name).file.resolve() for name in self._parts.read()}
        places = [self._parts.place(part).file for part in self._agent.install]
        return [hash_entries(entries_in(place, self.hidden), tuned) for place in places if place.is_dir()]

    def _make(
        self, original: Path, root: Path, prompts: Mapping[str, Content], checkout: Checkout | None
    ) -> "Workspace":
        try:
            entries = list(self._entries(original))
            copy_entries([entry for entry in entries if not os.path.lexists(f"{root}/{entry.name}")], root)
            before: dict[str, Path | bytes] = {entry.name: entry.path for entry in entries if entry.is_file}
            targets = [(root / path, part) for part in self._agent.install for path in self._targets(part, original)]
            # A part may go inside another's folder, so all are cleared first, and the outer one is installed first.
            resolved = sorted({(target.resolve(), part) for target, part in targets})
            for target, _ in resolved:
                remove(target)
            for target, part in resolved:
                install(self._parts, part, prompts, target, checkout, self.hidden)
            for target, _ in targets:
                if not target.exists():
                    # It may be a link to a part that is left out.
                    remove(target)
            for target, _ in resolved:
                name = target.relative_to(root).as_posix()
                before = {other: old for other, old in before.items() if not f"{other}/".startswith(f"{name}/")}
                before |= {other: _content(file) for other, file in diffed_files(root, target).items()}
            if os.path.lexists(original / ".git") and not self._keeps_history(original):
                _start_repository(root)
        except OSError as error:
            raise EvaluationError(Notice("agent.cannot_copy_workspace", path=original, cause=error)) from None
        return Workspace(original, root, before)

    def _run(self, metric: Command, workspace: "Workspace", case: Case, runner: Runner) -> dict[str, Any]:
        original = workspace.original
        files = folder_for(metric.files, self._folder, case)
        if files:
            copy_entries(entries_in(files), workspace.root, shutil.copy)
        # The tests must import the workspace's code, even if the original is installed in editable mode.
        environment = workspace.environment(Checkout(original, workspace.root).environment())
        del environment["UV_NO_SYNC"]
        program, *arguments = metric.words(case)
        try:
            home = workspace.root if is_supplied(program, [original, files]) else self._folder
            command = [find_program(program, home), *arguments]
            result = runner.run(
                command, workspace.root, environment, metric.timeout_s, only_logs=True, within=workspace.root.parent
            )
        except (ValueError, EvaluationError) as error:
            # The agent may have removed or broken the program.
            return {"status": None, "output": workspace.tail(str(error)), "timed_out": False}
        return {"status": result.status, "output": workspace.tail(result.stderr), "timed_out": result.status is None}


def is_supplied(program: str, folders: Iterable[Path | None]) -> bool:
    """Returns whether a metric's program, such as `./check.sh`, comes with its workspace or its `files`."""
    return Path(program).name != program and any(folder and (folder / program).is_file() for folder in folders)


class Workspace(NamedTuple):
    """One attempt's copy of an `original`. `before` has each file as the agent found it: its source, or its content."""

    original: Path
    root: Path
    before: dict[str, Path | bytes]

    def counterpart(self, word: str, home: Path) -> str | None:
        """Returns the copy's path for an argument, from the folder `home`, that is at or under the original."""
        path = home / os.path.expanduser(word)  # noqa: PTH111
        # From within the original, any word at all would be under it.
        is_path = word.startswith(("/", "~")) or not home.is_relative_to(self.original) or os.path.lexists(path)
        if is_path and not re.search(r"[$*`\0]", word):
            for full in (Path(os.path.normpath(path)), Path(os.path.realpath(path))):
                if full.is_relative_to(self.original):
                    return str(self.root / full.relative_to(self.original)) + "/" * word.endswith("/")
        return None

    def take_in(self, word: str, source: Path, hidden: Collection[Path]) -> str:
        """Copies a file or a folder that a relative argument names, to that name if it can. Returns the copy's path."""
        target = Path(os.path.normpath(self.root / word))
        if not target.is_relative_to(self.root):
            target = self.root.parent / digest(word) / source.name
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            copy_entries(entries_in(source, {*hidden, *ignored_in(source)}), target)
        else:
            shutil.copy2(source, target)
        if target.is_relative_to(self.root):
            self.before.update({name: _content(file) for name, file in diffed_files(self.root, target).items()})
        return str(target)

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Returns the environment for a process in the workspace, in which git finds no repository further up."""
        return without_project(variables) | {"GIT_CEILING_DIRECTORIES": str(self.root.parent)}

    def diff(self) -> str:
        """Returns the start of a unified diff of what the agent has changed."""
        before = {name: old for name, old in self.before.items() if _NOT_DIFFED.isdisjoint(name.split("/"))}
        after = diffed_files(self.root, self.root)
        diff = ""
        # Changed files come first, since the agent may have added any number of them by a build.
        for name in [*sorted(before), *sorted(after.keys() - before.keys())]:
            diff += _shortened(_file_diff(name, before.get(name), after.get(name)), MAX_DIFF_CHARS_PER_FILE)
            if len(diff) > MAX_DIFF_CHARS:
                break
        return _shortened(diff, MAX_DIFF_CHARS)

    def tail(self, output: str) -> str:
        """Returns the end of a command's output, without what would differ in an equal attempt."""
        output = COLOUR_CODE.sub("", output).replace(f"{self.root}{os.sep}", "").replace(str(self.root), ".")
        output = re.sub(r"([=_-])\1{3,}", r"\1\1\1", _INCIDENTAL.sub("", output)).strip()
        return output if len(output) <= MAX_TEST_OUTPUT_CHARS else f"…{output[-MAX_TEST_OUTPUT_CHARS:]}"

    @contextmanager
    def restored(self, is_needed: bool) -> Iterator[None]:
        """Undoes what happens in the block. The path stays the same, as the agent may have written it into a file."""
        if not is_needed:
            yield
            return
        saved = self.root.with_name(f"{self.root.name}.saved")
        remove(saved)
        shutil.copytree(self.root, saved, symlinks=True, copy_function=_copy_if_regular)
        yield
        remove(self.root)
        saved.rename(self.root)


def install(
    parts: Parts,
    part: str,
    prompts: Mapping[str, Content],
    target: Path,
    checkout: Checkout | None,
    hidden: Collection[Path] = (),
) -> None:
    """Writes a candidate's part at `target`: a file, or a folder with all its files. A blank part writes nothing."""
    contents = {name: content for name, content in prompts.items() if parts.part_of(name) == part}
    if not any(text_of(content).strip() for content in contents.values()):
        return
    origin = parts.place(part).file
    if checkout:
        origin = checkout.path(origin)
    target.parent.mkdir(parents=True, exist_ok=True)
    if origin.is_dir():
        copy_entries(entries_in(origin, hidden), target)
    for name, content in contents.items():
        place = parts.place(name)
        inner = name.removeprefix(part).lstrip("/")
        old, new = origin / inner, target / inner
        remove(new)
        if content == "" or (inner and is_under(place.file.resolve(), hidden)):
            continue
        new.parent.mkdir(parents=True, exist_ok=True)
        has_file = not place.key and old.is_file()
        if has_file and holds(old.read_bytes(), place, content):
            shutil.copyfile(old, new)
        else:
            new.write_bytes(prompt_file_text(content, place.file.name).encode())
        if has_file:
            shutil.copymode(old, new)


def _start_repository(root: Path) -> None:
    """Makes a workspace a git repository with one commit, since some agents work only in a repository."""
    environment = without_project(os.environ) | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=promptvet", "-c", "user.email=promptvet@localhost", "-c", "gc.auto=0"]
    for words in (["init"], ["add", "--all"], ["commit", "--allow-empty", "--message", "Start"]):
        subprocess.run([*git, *words], cwd=root, env=environment, capture_output=True, check=False)


def _copy_if_regular(file: str, target: str) -> None:
    if Path(file).is_file():
        shutil.copy2(file, target)


# --- Diffs ---


def diffed_files(root: Path, start: Path) -> dict[str, Path]:
    """Returns the files at or under `start` that a diff covers, by their names in `root`. No link is followed."""
    paths = [start]
    for folder, folders, names in os.walk(start):
        folders[:] = set(folders) - _NOT_DIFFED
        paths += [Path(folder, name) for name in set(names) - _NOT_DIFFED]
    return {path.relative_to(root).as_posix(): path for path in paths if not path.is_symlink() and path.is_file()}


def _content(file: Path | bytes | None) -> bytes:
    """Returns a file's content, or enough of it to show that it is too large to diff."""
    if not isinstance(file, Path):
        return file or b""
    with file.open("rb") as opened:
        return opened.read(MAX_DIFFED_BYTES + 1)


def _file_diff(name: str, old: Path | bytes | None, new: Path | None) -> str:
    header = f"--- {'/dev/null' if old is None else f'a/{name}'}\n+++ {f'b/{name}' if new else '/dev/null'}\n"
    try:
        if new and old is not None and (filecmp.cmp(old, new) if isinstance(old, Path) else old == _content(new)):
            return ""
        contents = [_content(old), _content(new)]
        if not any(len(content) > MAX_DIFFED_BYTES or b"\0" in content for content in contents):
            old_lines, new_lines = (content.decode().splitlines() for content in contents)
            hunks = list(difflib.unified_diff(old_lines, new_lines, lineterm=""))[2:]
            return header + "".join(f"{line}\n" for line in hunks)
    except (OSError, UnicodeDecodeError):
        pass
    return f"{header}(binary or large file)\n"


def _shortened(diff: str, max_chars: int) -> str:
    return diff if len(diff) <= max_chars else f"{diff[:max_chars]}\n(the rest is left out)\n"
