"""Hashes an experiment's goal: every setting and file that bears on a score or on the verdict.

`seal` records these hashes, and no verdict is given while one differs. A setting is part of the goal unless it is
listed here as the author's, so a new one is covered by default.
"""

import ast
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptvet.cases.fields import steps_of
from promptvet.cases.reading import root
from promptvet.config.folders import entries_in, relative_name
from promptvet.config.loading import Source
from promptvet.config.prompts import Content, all_fields
from promptvet.config.repository import root_of
from promptvet.config.settings import SearchSettings, Settings
from promptvet.evaluation.agents.workspace import files_folders, folder_for
from promptvet.evaluation.scoring import Scoring
from promptvet.models.command import Arguments
from promptvet.runs.experiment import Experiment
from promptvet.runs.preflight.case_checks import argument_fields
from promptvet.runs.preflight.code import START_KEYS
from promptvet_metrics import Case, Metric
from promptvet_metrics.custom import Python, load_function, locate
from promptvet_metrics.execution import Command
from promptvet_metrics.judged import FILE_PREFIX, Judged
from promptvet_metrics.records import digest
from promptvet_metrics.tool_metrics import Cost

# What the author may change, in the form of pydantic's `exclude`. Of `models`, those that score are hashed apart.
AUTHORS_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("prompt", "template", "model", "params", "models", "proposer", "generator"), True),
    **dict.fromkeys(("name", "lang", "budget", "tracking", "export"), True),
    "agent": {**dict.fromkeys((*START_KEYS, "worktree"), True), "tools": {"__all__": {"description"}}},
    "search": SearchSettings.model_fields.keys() - {"goal"},
    "run": {"concurrency"},
}


def goal_of(experiment: Experiment) -> dict[str, str]:
    """Returns a hash of each part of the goal, by a name such as "confirm.alpha" or "checks.py"."""
    source, scoring = experiment.source, experiment.scoring
    # As in the file, since an option such as `--repeat` is the holder's own.
    settings = Settings.model_validate(source.document.value)
    parts: dict[str, Any] = {}
    for key, value in settings.model_dump(mode="json", exclude=AUTHORS_SETTINGS, exclude_defaults=True).items():
        parts |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    # So that a key which is removed shows even to one who cannot read the names that were recorded.
    parts["settings"] = sorted(name for name in parts)

    cases = experiment.cases.all
    metrics = [metric for metric, _ in _metrics_on(scoring, cases)] + list(experiment.metrics.values())
    judges = [
        alias for metric in metrics if isinstance(metric, Judged) for alias in metric.panel(settings.judge_models)
    ]
    aliases = set(filter(None, [*judges, settings.embedder, settings.user_model]))
    parts |= {f"models.{alias}": settings.endpoint(alias).model_dump(exclude_defaults=True) for alias in aliases}
    if settings.search.goal == "cost" or any(isinstance(metric, Cost) for metric in metrics):
        priced = [model for model in settings.models.values() if model.price]
        parts["price"] = sorted(digest(model.model_dump(include={"name", "price"})) for model in priced)

    versions = [experiment.baseline.prompts, *experiment.variants.values()]
    if given := {name for prompts in versions for name in scoring_fields_given(experiment, prompts)}:
        parts["the fields that the agent is given"] = sorted(given)

    functions = {metric.value for metric in metrics if isinstance(metric, Python)}
    functions.update(filter(None, [settings.agent.state, *(tool.python for tool in settings.agent.tools)]))
    commands = {tuple(settings.endpoint(alias).command) for alias in aliases}
    commands |= {
        tuple(metric.words(case)) for metric, case in _metrics_on(scoring, cases) if isinstance(metric, Command)
    }
    paths = _code_files(source, functions, commands) | _rubric_files(source, metrics)
    paths |= {path for case in cases for path in files_of(case, source, scoring)}
    paths |= {path for case in experiment.cases.holdout for path in attached_files(case)}
    # A workspace may be the whole project, which is then the author's.
    paths = {path for path in paths if not source.path.resolve().is_relative_to(path)}
    hashes = {name: digest(value) for name, value in parts.items()} | file_hashes(source, paths)
    return dict(sorted(hashes.items()))


def file_hashes(source: Source, paths: Iterable[Path]) -> dict[str, str]:
    """Returns what a goal has for these files and folders. The prompt's parts in a folder are the author's."""
    authors = set(source.parts.paths())
    return {relative_name(path, source.folder): digest(_content_hash(path, authors)) for path in paths}


def scoring_fields_given(experiment: Experiment, prompts: Mapping[str, Content]) -> set[str]:
    """Returns the cases' fields that the agent is given and a metric may read, since one could hold the answer."""
    settings, metrics = experiment.settings, experiment.metrics.values()
    read = {root(name) for metric in metrics for name in metric.fields()} - {"input", "id", "expected"}
    reads_any = any(isinstance(metric, Python) for metric in metrics)
    if settings.agent.is_own and settings.agent.gets_request:
        return {"*"} if reads_any else read
    names = argument_fields(settings) if settings.agent.is_own else all_fields(prompts.values(), settings.syntax)
    given = set(map(root, names)) - {"input", "id"}
    return given if reads_any else given & read


def files_of(case: Case, source: Source, scoring: Scoring) -> set[Path]:
    """Returns the files and folders that hold a case's further text: its workspace, its tests and its rubrics."""
    workspace = folder_for(source.settings.agent.workspace, source.folder, case)
    paths = {workspace} if workspace else set()
    paths = paths.union(*files_folders(source.folder, scoring.metrics_for, [case]).values())
    return paths | _rubric_files(source, [metric for metric, _ in _metrics_on(scoring, [case])])


def attached_files(case: Case) -> set[Path]:
    """Returns the case's images and PDFs."""
    return {Path(attachment["path"]) for attachment in case.attachments}


def project_root(source: Source) -> Path:
    """Returns the folder that the author is given: the git repository, or else the experiment's folder."""
    return root_of(source.folder) or source.folder.resolve()


def _metrics_on(scoring: Scoring, cases: Sequence[Case]) -> Iterator[tuple[Metric, Case]]:
    """Yields each metric, nested ones too, with each case or turn that it scores."""

    def with_inner(metrics: Mapping[str, Metric], step: Case) -> Iterator[tuple[Metric, Case]]:
        for metric in metrics.values():
            if metric.applies(step):
                yield metric, step
                yield from with_inner(metric.inner(step), step)

    for case in cases:
        for step in steps_of(case):
            yield from with_inner(scoring.metrics_for(step), step)


def _rubric_files(source: Source, metrics: Iterable[Metric]) -> set[Path]:
    names = {metric.description()["value"] for metric in metrics if isinstance(metric, Judged) and metric.is_from_file}
    return {(source.folder / name.removeprefix(FILE_PREFIX)).resolve() for name in names}


def _code_files(source: Source, functions: Iterable[str], commands: Iterable[Sequence[str]]) -> set[Path]:
    """Returns the files of these functions and commands, and the project's own modules that they import."""
    project, folder = project_root(source), source.folder.resolve()
    files = set()
    for reference in functions:
        with suppress(ValueError):
            path, name = locate(reference, folder)
            files.add(path)
            # The file may add to `sys.path`, and only importing it shows where its modules are then found.
            load_function(path, name)
    for command in filter(None, commands):
        arguments = Arguments(command, folder)
        files |= {path for path in [folder / command[0], *arguments.paths, *arguments.modules] if _is_in(project, path)}
    return with_imports(source, files)


def with_imports(source: Source, files: set[Path]) -> set[Path]:
    """Returns the files, and the project's own modules that they import. No code is run."""
    project = project_root(source)
    found = set(files)
    import_roots = {project, project / "src", source.folder.resolve(), *(path.parent for path in found)}
    waiting = [path for path in found if path.suffix == ".py"]
    while waiting:
        imported = {path for path in _possible_imports(waiting.pop(), import_roots) if _is_in(project, path)} - found
        found |= imported
        waiting += imported
    return found


def _is_in(project: Path, file: Path) -> bool:
    is_installed = "site-packages" in file.parts or (file.parent.parent / "pyvenv.cfg").exists()
    return file.is_relative_to(project) and os.path.isfile(file) and not is_installed  # noqa: PTH113


def _possible_imports(file: Path, roots: set[Path]) -> Iterator[Path]:
    """Yields every path at which a module that the file imports could lie, so that one put in its way counts too.

    Folders that the file may add to `sys.path` are added to `roots`.
    """
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return
    if any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.path" for node in nodes):
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        folders = [base / text for base in (*roots, *file.parents[:2]) for text in texts]
        roots.update(folder.resolve() for folder in folders if os.path.isdir(folder))  # noqa: PTH112
    for level, name in _imported_names(nodes):
        words = name.strip(".").split(".")
        for end in range(1, len(words) + 1):
            for folder in file.parents[level - 1 : level] if level else [*roots, file.parent]:
                module = folder.joinpath(*words[:end])
                yield from (module.with_suffix(".py"), module / "__init__.py")
            loaded = getattr(sys.modules.get(".".join(words[:end])), "__file__", None)
            if loaded and not words[0].startswith("promptvet"):
                yield Path(loaded).resolve()


def _imported_names(nodes: Iterable[ast.AST]) -> Iterator[tuple[int, str]]:
    """Yields how many leading dots each import has, and its dotted name."""
    for node in nodes:
        match node:
            case ast.Import():
                yield from ((0, alias.name) for alias in node.names)
            case ast.ImportFrom():
                yield from ((node.level, f"{node.module or ''}.{alias.name}") for alias in node.names)
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if name.strip("."):
                if ast.unparse(node.func).endswith(("import_module", "__import__")):
                    yield len(name) - len(name.lstrip(".")), name


def _content_hash(path: Path, left_out: set[Path]) -> Any:
    """Returns a hash of a file, or of each file in a folder, whatever line ends git has checked it out with."""
    if path.is_dir():
        entries = [entry for entry in entries_in(path, left_out) if not entry.is_folder]
        return {entry.name: entry.link or _content_hash(entry.path, left_out) for entry in entries}
    return path.is_file() and hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
