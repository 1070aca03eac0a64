"""Reads the agent's code for a run whose candidates each get a copy of the repository, and hashes it.

A candidate's `code` is the hash of everything but its parts, so it stays the same when a winner is exported. The hash
leaves out the experiment file and the case files, which are today's for every version, and what promptvet has written.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from promptvet.cases.sealed import SUFFIX as SEALED_SUFFIX
from promptvet.config.folders import file_hash, git_names
from promptvet.config.literals import without_literals
from promptvet.config.loading import MANIFEST, SCHEMA_FILE, Source
from promptvet.config.parts import Files
from promptvet.config.prompts import Candidate
from promptvet.config.repository import Repository, Tree, read_repository, root_of, without_hidden
from promptvet.errors import InputError
from promptvet.evaluation.agents.copies import Code, Codebase
from promptvet.evaluation.agents.workspace import diffed_files
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import RunHeader
from promptvet.runs.preflight.workspaces import names_under, workspace_folders
from promptvet_metrics.records import as_text, digest

# The keys of `agent` that say how its code is started, and so belong to a version of that code.
START_KEYS = {"python", "args", "interpreter", "command", "install"}

# The marks of a report, a result in JSON, a baseline file and a JUnit file. They may hold held-out cases.
_OWN_OUTPUT = re.compile(
    rb'<!-- A promptvet report|\A\{"format":\d+,"(run|name)":|"scored_by": ?\{"metrics"|<testsuite'
)
_OUTPUT_SUFFIXES = (".html", ".htm", ".md", ".json", ".xml")
_LOCK_START = b'{\n  "format": '
_END_BYTES = 500


def with_code(experiment: Experiment, earlier: RunHeader | None = None) -> Experiment:
    """Returns the experiment with today's code, which its baseline then names. Raises InputError.

    Files may have been added since an `earlier` run that this one carries on, such as fresh cases or a log. If they are
    untracked, and nothing else has changed, the code is the same as that run's.
    """
    source = experiment.source
    if source.settings.run.executor == "ray" and source.settings.agent.is_code:
        raise InputError(Notice("experiment.ray_with_copies", place=source.place("run", "executor")))
    repository = experiment.code.repository if experiment.code else repository_of(experiment)
    workspaces = workspace_folders(experiment)
    today = codebase(source, repository, repository.tree, experiment.baseline, workspaces)
    if earlier and earlier.fingerprint.get("code") != digest(today.candidate.code):
        for added in _perhaps_added(repository, earlier):
            tree = {name: entry for name, entry in repository.tree.items() if name not in added}
            as_before = codebase(source, repository, tree, experiment.baseline, workspaces)
            if earlier.fingerprint.get("code") == digest(as_before.candidate.code):
                today = as_before
                break
    return replace(experiment, baseline=today.candidate, code=Code(repository, today))


def with_baseline_version(experiment: Experiment, revision: str | None, challenger_files: Iterable[Path]) -> Experiment:
    """Returns the experiment with a hash of its baseline's code, so that a later try on train need not run it again.

    The hash covers any `.env`, and not the files of challengers. There is none for a service, or for a huge folder.
    """
    source, code = experiment.source, experiment.code
    if not source.settings.agent.is_code or source.objects.agent:
        return experiment
    with suppress(InputError):
        repository = code.repository if code else repository_of(experiment)
        version = experiment.baseline.code if revision else ""
        if not version:
            tree = without_hidden(repository.tree, repository.root, [file.resolve() for file in challenger_files])
            today = codebase(source, repository, tree, experiment.baseline, workspace_folders(experiment))
            version = today.candidate.code
        dotenv = [repository.root / name for name in repository.ignored if Path(name).name.startswith(".env")]
        hashes = [file_hash(file) for file in dotenv if file.is_file()]
        return replace(experiment, baseline_version=digest([version, hashes]))
    return experiment


def repository_of(experiment: Experiment) -> Repository:
    """Reads the repository that holds the prompt's parts, or else the agent's file, or else the experiment."""
    source, agent = experiment.source, experiment.settings.agent
    paths = source.parts.paths()
    if agent.python:
        paths.append((source.folder / agent.python.rpartition(":")[0]).resolve())
    paths.append(source.path.resolve())

    def read(root: Path, has_git: bool) -> Repository:
        repository = read_repository(root, source.place("agent"), experiment.hidden, has_git)
        for name in repository.untracked & repository.tree.keys():
            if _is_own_output(root / name):
                del repository.tree[name]
                if name.endswith(".log"):
                    repository.ignored.append(name)
        return repository

    root = root_of(paths[0])
    repository = read(root, has_git=True) if root else None
    # A project may lie in an ignored folder of another one's repository.
    if not repository or all(map(repository.is_ignored, paths)):
        repository = read(Path(os.path.commonpath([path.parent for path in paths])), has_git=False)
    if source.settings.in_worktree:
        for part in source.settings.prompt:
            if repository.name_of(file := source.parts.place(part).file) is None:
                raise InputError(
                    Notice(
                        "part.outside_repository", place=source.place("prompt", part), file=file, root=repository.root
                    )
                )
    return repository


def codebase(
    source: Source,
    repository: Repository,
    tree: Tree,
    candidate: Candidate,
    workspaces: set[Path],
    files: Files | None = None,
) -> Codebase:
    """Returns a version of the agent. Its `candidate` is what the `tree` holds, which `files` reads."""
    hashed: dict[str, object] = dict(code_in(source, repository, tree))
    for name in names_under(hashed, repository.root, workspaces, source):
        del hashed[name]
    keys_by_file: dict[Path, list[str]] = defaultdict(list)
    for name in candidate.prompts:
        place = source.parts.place(name)
        keys_by_file[place.file] += [place.key] if place.key else []
    for file, keys in keys_by_file.items():
        name_in_tree = repository.name_of(file) or ""
        hashed.pop(name_in_tree, None)
        if keys:
            rest = without_literals((files or Files()).read(file), file, sorted(keys))
            # Git may have checked the file out with other line ends than it stores.
            hashed[name_in_tree] = digest(rest.replace(b"\r\n", b"\n").hex())
    started_as = as_text(source.settings.agent.model_dump(include=START_KEYS))
    code = digest([sorted(hashed.items()), sorted(source.settings.prompt), started_as])
    return Codebase(tree, source, replace(candidate, code=code))


def code_in(source: Source, repository: Repository, tree: Tree) -> Tree:
    """Returns a tree without the files that an agent may find in its copy, but that are no part of its code."""
    experiment = repository.name_of(source.path)

    def is_code(name: str) -> bool:
        if name.endswith(".lock"):
            return not _ends_of(repository.root / name).startswith(_LOCK_START)
        return name != experiment and not name.endswith((MANIFEST, SCHEMA_FILE, SEALED_SUFFIX))

    return {name: entry for name, entry in tree.items() if is_code(name)}


def _is_own_output(path: Path) -> bool:
    """Returns whether an untracked file is a log, is where this command's output goes, or is an earlier one's."""
    for stream in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(stream)):
                return True
    if path.suffix in _OUTPUT_SUFFIXES and path.name != MANIFEST:
        return bool(_OWN_OUTPUT.search(_ends_of(path)))
    return path.suffix == ".log" or path.name == "nohup.out"


def own_outputs(workspace: Path) -> list[Path]:
    """Returns promptvet's outputs in a workspace. A committed log or XML file is taken for the user's own data."""
    tracked = git_names(workspace)
    files = diffed_files(workspace, workspace).values()
    return [file for file in files if (file.suffix == ".json" or file not in tracked) and _is_own_output(file)]


def _ends_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(0, path.stat().st_size - _END_BYTES))
        return start + file.read()
    return b""


def _perhaps_added(repository: Repository, run: RunHeader) -> Iterator[set[str | None]]:
    """Yields sets of the files that may be new since a run: untracked ones by their times, and its fresh cases."""
    statuses = {name: (repository.root / name).lstat() for name in repository.untracked & repository.tree.keys()}
    # A file that was moved or unpacked keeps the time of its last edit.
    for time in ("st_mtime", "st_ctime"):
        newer: set[str | None] = {name for name, status in statuses.items() if getattr(status, time) > run.started}
        yield newer
        if run.cases_file:
            yield newer | {repository.name_of(Path(run.cases_file))}
