"""Keeps the cases' folders, which are their workspaces and their tests, apart from the agent's code.

These folders are today's for both sides of a comparison. Scores from before and after a change to them are not mixed.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from promptvet.cases.files import case_file
from promptvet.cases.reading import CaseReader
from promptvet.config.files import decode, parse_yaml, write_files
from promptvet.config.folders import files_of, is_under
from promptvet.config.loading import Source
from promptvet.config.repository import Revision
from promptvet.config.settings import Settings
from promptvet.errors import InputError, some
from promptvet.evaluation.agents.workspace import folder_for
from promptvet.models.command import Arguments
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.records import RunHeader
from promptvet_metrics.records import as_text, digest, fields_in


def agent_files(source: Source) -> set[Path]:
    """Returns the files that the agent's command names, from the experiment's folder."""
    command = source.settings.agent.command
    arguments = Arguments(["env", *command], source.folder.resolve())
    return {path.resolve() for path in [*arguments.paths, *arguments.modules] if path.is_file()}


def with_parents(source: Source, named: Mapping[str, set[Path]], keep: Collection[Path] = ()) -> set[Path]:
    """Returns the folders that are `named` by each template, and the one that would hold those of other cases too.

    That is `hidden` for "hidden/{{id}}", and the common parent for "{{tests}}". It is left out if it holds the
    experiment, a part, a file of the agent, or a path to `keep`.
    """
    folders: set[Path] = set().union(*named.values())
    needed = [*keep, *source.parts.paths(), *agent_files(source), source.path.resolve()]
    for template, paths in named.items():
        prefix = template.partition("{{")[0].rpartition("/")[0] if fields_in(template) else template
        parent = (source.folder / prefix).resolve() if prefix or not paths else Path(os.path.commonpath(paths))
        if not any(path.is_relative_to(parent) for path in needed):
            folders.add(parent)
    return folders


def workspace_folders(experiment: Experiment) -> set[Path]:
    """Returns the folders whose files belong to the cases, and so are no part of the agent's code."""
    template = experiment.settings.agent.workspace
    return with_parents(experiment.source, {template: set(experiment.workspaces().values())}) if template else set()


def names_under(tree: Iterable[str], root: Path, folders: Collection[Path], source: Source) -> set[str]:
    """Returns the names in a tree that lie in one of the folders, and in no part."""
    inside, outside = (tuple(f"{path.as_posix()}/" for path in paths) for paths in (folders, source.parts.paths()))
    paths = {name: f"{root.as_posix()}/{name}/" for name in tree}
    return {name for name, path in paths.items() if path.startswith(inside) and not path.startswith(outside)}


def folders_at(
    revision: Revision, experiment: Experiment, then: Settings, case_files: Iterable[Path]
) -> tuple[set[Path], set[Path]]:
    """Returns the folders of a revision's workspaces, and those of its tests. They may since have been moved."""
    source = experiment.source
    if not then.agent.workspace or not revision.has(source.path):
        return set(), set()
    cases = []
    with TemporaryDirectory() as scratch:
        for file in case_files:
            with suppress(InputError):
                write_files({Path(scratch, file.name): revision.read(file)})
                reader = CaseReader(then.cases, Path(scratch), [], None)
                rows = case_file(Path(scratch, file.name), reader.layout).read()
                cases += reader.read_rows(rows, [file] * len(rows))

    def named(*templates: str) -> dict[str, set[Path]]:
        return {
            template: {path for entry in cases if (path := folder_for(template, source.folder, entry.case))}
            for template in templates
        }

    written = parse_yaml(decode(revision.read(source.path), source.path), source.path).value
    workspaces = with_parents(source, named(then.agent.workspace))
    templates = re.findall(r'"files": ?"([^"]+)"', as_text([written, [entry.case.fields for entry in cases]]))
    return workspaces, with_parents(source, named(*set(templates)), [*workspaces, *experiment.workspaces().values()])


def uncompared_files(experiment: Experiment, then: Settings, changed: Collection[Path], is_all: bool) -> list[str]:
    """Returns the names of the `changed` files of the cases' folders that are in a shared workspace.

    Raises InputError if the agent's command names a changed file, or if these are all that has changed (`is_all`).
    """
    source, shared = experiment.source, experiment.shared_workspaces()
    # The revision's command may name a file that is gone.
    named = agent_files(source) | {source.folder.resolve() / word for word in then.agent.command}
    for folder in {parent for path in changed for parent in path.parents} & set(experiment.workspaces().values()):
        named |= {path.resolve() for path in Arguments(["env", *source.settings.agent.command], folder).paths}
    in_shared = [os.path.relpath(path, source.folder) for path in changed if is_under(path, shared)]
    if run := [os.path.relpath(path, source.folder) for path in changed if path in named]:
        raise InputError(Notice("against.command_in_workspace", files=some(run)))
    if in_shared and is_all:
        raise InputError(Notice("against.only_workspace", files=some(in_shared)))
    return in_shared


def with_folders_of(earlier: RunHeader, experiment: Experiment, hidden_before: frozenset[Path]) -> Experiment:
    """Returns the experiment with an earlier run's task folders too. Raises InputError if one has changed since.

    So it does for a part's files that are not tuned. `hidden_before` lacks the fresh cases, which that run may have had
    in a workspace.
    """
    home = experiment.source.folder
    folders = {(home / name).resolve(): hashed for name, hashed in earlier.fingerprint.items() if name.endswith("/")}
    untuned = experiment.source.parts.untuned(experiment.baseline.prompts, experiment.hidden)
    names = sorted({*untuned, *(name for name in earlier.fingerprint if "/" in name and not name.endswith("/"))})
    changed = [name for name in names if earlier.fingerprint.get(name) != digest(untuned.get(name))]
    versions = experiment, replace(experiment, hidden=hidden_before)
    for folder, hashed in folders.items():
        if all(digest(version.folder_hash(folder)) != hashed for version in versions):
            files = [entry.path for entry in files_of(folder, experiment.hidden).values() if entry.is_file]
            newer = (file for file in files if file.stat().st_mtime > earlier.started)
            changed.append(os.path.relpath(next(newer, folder), home))
    if changed:
        raise InputError(
            Notice("journal.changed_since_run", experiment=earlier.experiment, files=some(changed), run=earlier.id)
        )
    return replace(experiment, task_folders=experiment.task_folders.union(folders))
