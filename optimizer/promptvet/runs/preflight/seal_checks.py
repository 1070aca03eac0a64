"""Checks that a sealed experiment is still as its holder sealed it, and that sealing leaves no case readable."""

import io
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from promptvet.cases.fields import steps_of, with_secret_goal
from promptvet.cases.identity import expectation_hash
from promptvet.cases.lock import lock_path, read_lock
from promptvet.cases.sealed import Seal, last_sealed_at, note_sealed_at, read_sealed, require_seal, sealed_path
from promptvet.cases.split import CaseSet
from promptvet.config.files import Git
from promptvet.config.folders import relative_name
from promptvet.config.keys import holders_key
from promptvet.config.loading import Source
from promptvet.errors import InputError, Problems, some
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice, Warn
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.goal import (
    attached_files,
    file_hashes,
    files_of,
    goal_of,
    project_root,
    with_imports,
)
from promptvet.verdict.locks import was_ever_sealed
from promptvet_metrics import Case
from promptvet_metrics.custom import import_check
from promptvet_metrics.records import digest

# Limits on the search for leftovers: the cases and git objects to look at, a case's shortest phrase, and a file's size.
MAX_SOUGHT = 200
MIN_PHRASE_BYTES = 12
MAX_SEARCHED_BYTES = 50_000_000

Options = ParamSpec("Options")
Loaded = TypeVar("Loaded")


def check_can_give_verdict(experiment: Experiment) -> None:
    """Raises InputError if the held-out cases are or were sealed, unless all is as their holder left it."""
    path = experiment.source.path
    if not experiment.is_sealed:
        check_seal_not_lost(path)
        return
    seal = require_seal(path)
    problems = Problems()
    if changed := changes_since(seal, experiment):
        problems.append(Notice("sealing.changed", file=str(path), changes=some(changed)))
    if knocked_out := set(unusable_ids(experiment.cases)) - set(seal.contents.left_out):
        problems.append(Notice("sealing.knocked_out", file=str(path), count=len(knocked_out)))
    if seal.contents.sealed_at < (last_sealed_at(path) or 0):
        problems.append(Notice("sealing.outdated", file=str(seal.path)))
    problems.raise_any()
    note_sealed_at(path, seal.contents.sealed_at)


def check_seal_not_lost(experiment: Path) -> None:
    """Raises InputError if an experiment that has no sealed file had one, and its holder did not unseal it."""
    lock = lock_path(experiment)
    is_lost = bool(read_lock(lock).sealed)
    if holders_key() and not is_lost:
        sealed_at = last_sealed_at(experiment)
        is_lost = was_ever_sealed(lock) if sealed_at is None else sealed_at > 0
    if is_lost:
        raise InputError(Notice("sealing.missing", file=str(sealed_path(experiment))))


class _ImportRefused(Exception):
    """Carries an InputError past the code that collects an experiment's mistakes, so that loading stops at once."""


def _only_sealed_code(source: Source) -> AbstractContextManager[None]:
    """With the key, has the block raise InputError before it imports a file that is not as its holder sealed it.

    A metric, a tool and a state function run in this very process, from the moment that their file is imported.
    """
    imported: set[Path] = set()

    def check(file: Path) -> None:
        if not holders_key() or file in imported:
            return
        if not sealed_path(source.path).exists():
            check_seal_not_lost(source.path)
            return
        goal = require_seal(source.path).contents.goal
        # These include the modules that were found only by running the code.
        recorded = {path for name in goal if name.endswith(".py") and (path := source.folder / name).is_file()}
        hashes = file_hashes(source, recorded | with_imports(source, {*imported, file}))
        if changed := sorted(name for name, hashed in hashes.items() if goal.get(name) != hashed):
            raise InputError(Notice("sealing.changed", file=str(source.path), changes=some(changed)))
        imported.add(file)

    return checking_imports(check)


def loading_only_sealed_code(
    load: Callable[Concatenate[Source, Options], Loaded],
) -> Callable[Concatenate[Source, Options], Loaded]:
    """Returns a function that runs `load` under `_only_sealed_code`."""

    @wraps(load)
    def checked(source: Source, /, *arguments: Options.args, **options: Options.kwargs) -> Loaded:
        with _only_sealed_code(source):
            return load(source, *arguments, **options)

    return checked


@contextmanager
def checking_imports(check: Callable[[Path], None]) -> Iterator[None]:
    """Calls `check`, which may raise InputError, before the block imports a user's file. An outer block's prevails."""

    def refusing(file: Path) -> None:
        try:
            check(file)
        except InputError as error:
            raise _ImportRefused(error) from None

    token = import_check.set(import_check.get() or refusing)
    try:
        yield
    except _ImportRefused as refused:
        raise refused.args[0] from None
    finally:
        import_check.reset(token)


def goal_warnings(experiment: Experiment) -> Iterator[Notice]:
    """Yields what would bar a verdict on a sealed experiment, as far as that shows without the key."""
    path = experiment.source.path
    if file := read_sealed(path):
        changed = [name for name, hashed in _goal_now(experiment).items() if file.goal.get(digest(name)) != hashed]
        if changed:
            yield Notice("sealing.changed", file=str(path), changes=some(_most_exact(changed)))


def changes_since(seal: Seal, experiment: Experiment) -> list[str]:
    """Returns the names of the parts of the goal that are not as they were sealed."""
    changed = {name for name, _ in _goal_now(experiment).items() ^ seal.contents.goal.items()}
    lost = seal.contents.added.items() - case_hashes(experiment.cases.train).items()
    return _most_exact(sorted(changed)) + sorted(f'case "{case_id}"' for case_id, _ in lost)


def _goal_now(experiment: Experiment) -> dict[str, str]:
    with _only_sealed_code(experiment.source):
        return goal_of(experiment)


def case_hashes(cases: Sequence[Case]) -> dict[str, str]:
    """Returns a hash of what each case asks and expects, by its id."""
    return {case.id: expectation_hash(case) for case in cases}


def _most_exact(changed: list[str]) -> list[str]:
    return [name for name in changed if name != "settings"] or changed


def unusable_ids(cases: CaseSet) -> list[str]:
    """Returns the ids of the held-out cases that have a copy or a group mate in train, or had one in an earlier run."""
    with past_runs() as past:
        trained = past.train_keys()
    usable = {case.id for case in cases.identity.unrepeated(cases.confirmable, [], trained)}
    return [case.id for case in cases.holdout if case.id not in usable]


def check_can_hide(source: Source, scoring: Scoring, sealed: Sequence[Case], train: Sequence[Case]) -> None:
    """Raises InputError if a case to be sealed has files of its own in the project, which would stay readable."""
    root = project_root(source)
    files = {case.id: files_of(case, source, scoring) | attached_files(case) for case in [*sealed, *train]}
    shared = set.intersection(*files.values()).union(*(files[case.id] for case in train))
    Problems(
        Notice("sealing.own_files", case=case.id, path=str(path))
        for case in sealed
        for path in sorted(files[case.id] - shared)
        if path.is_relative_to(root)
    ).raise_any()


def warn_of_leftovers(source: Source, cases: CaseSet, case_files: Sequence[Path], warn: Warn) -> None:
    """Warns if git, or a file in the project, still holds the text of the held-out cases, which have been sealed."""
    phrases = _phrases_of(cases, source.settings.cases.encoding)
    root = project_root(source)
    holding = []
    for path in _files_under(root):
        with suppress(OSError):
            if path.stat().st_size <= MAX_SEARCHED_BYTES and _holds(path.read_bytes(), phrases):
                holding.append(path)
    if holding:
        warn(Notice("sealing.still_in_files", files=some([relative_name(path, source.folder) for path in holding])))
    # Outside a repository, git fails.
    with suppress(InputError):
        git = Git(root, "git")
        paths = [*case_files, *holding]
        names, suffixes = {path.name for path in paths}, {path.suffix for path in paths}
        in_index = git.text("-c", "core.quotePath=false", "ls-files", "--stage")
        in_history = git.text("rev-list", "--all", "--reflog", "--objects")
        listed = re.findall(r"([0-9a-f]{40,}) (?:\d\t)?(.+)", f"{in_index}\n{in_history}")
        # A file may have had another name. Those with today's come first, as a repository may have many others.
        listed.sort(key=lambda blob: Path(blob[1]).name not in names)
        blobs = [blob for blob, name in listed if Path(name).suffix in suffixes][:MAX_SOUGHT]
        if any(_holds(git.run("cat-file", "-p", blob), phrases) for blob in blobs):
            warn(Notice("sealing.still_in_git"))


def _phrases_of(cases: CaseSet, encoding: str) -> set[bytes]:
    """Returns a phrase of each held-out case that is in no train case, as it would be spelled in a file."""
    train_text = "\n".join(with_secret_goal(case).text for case in cases.train)
    phrases = set()
    for case in cases.holdout[:: 1 + len(cases.holdout) // MAX_SOUGHT]:
        # No format escapes these characters, but for JSON's way with other scripts.
        runs = re.findall(r"\w[\w ,.?!，。？！-]*", with_secret_goal(steps_of(case)[0]).text)
        phrase = next((run for run in sorted(runs, key=len, reverse=True) if run not in train_text), "").strip()
        if len(phrase.encode()) >= MIN_PHRASE_BYTES:
            in_case_file = phrase.encode(encoding, "replace").removeprefix("".encode(encoding))
            phrases |= {phrase.encode(), json.dumps(phrase)[1:-1].encode(), in_case_file}
    return phrases


def _holds(content: bytes, phrases: set[bytes]) -> bool:
    if content.startswith(b"PK"):
        with suppress(zipfile.BadZipFile, RuntimeError), zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts = [part for part in archive.infolist() if part.file_size <= MAX_SEARCHED_BYTES]
            content = b"".join(archive.read(part) for part in parts if part.filename.endswith(".xml"))
    return any(phrase in content for phrase in phrases)


def _files_under(root: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        is_installed = "pyvenv.cfg" in names
        folders[:] = [] if is_installed else sorted(set(folders) - {".git", "node_modules"})
        yield from filter(Path.is_file, (Path(folder, name) for name in sorted(names)))
