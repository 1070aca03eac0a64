"""Takes the baseline from a git revision, for `vet --against`.

The prompt, the model, the parameters and the tools' descriptions are the revision's. So is the code of a `python` or
`command` agent, if any file of the repository has changed. The cases and the metrics are today's, for both sides.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from promptvet.cases.reading import CaseReader
from promptvet.config.files import decode, parse_json, parse_yaml, read_bytes
from promptvet.config.loading import MANIFEST, Source
from promptvet.config.parts import SOURCE_SUFFIXES, Parts, belongs_to, read_part
from promptvet.config.prompts import Candidate, Content, same_params
from promptvet.config.repository import Revision, Store, differences, root_of, without_hidden
from promptvet.config.settings import AgentSettings, Settings, Tool
from promptvet.errors import InputError, Problems, some
from promptvet.evaluation.agents.builtin import check_agent
from promptvet.evaluation.agents.copies import Code
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.experiment import Baseline, Experiment
from promptvet.runs.journal.records import RunHeader
from promptvet.runs.preflight.challengers import check_model, check_prompts
from promptvet.runs.preflight.code import START_KEYS, code_in, codebase, with_code
from promptvet.runs.preflight.workspaces import folders_at, names_under, uncompared_files, workspace_folders
from promptvet_metrics.records import as_text, digest, reach

KEYS_FROM_REVISION = ("prompt", "template", "model", "models", "params")


def at_revision(
    experiment: Experiment, name: str, url: str | None, warn: Warn = log_warning, earlier: RunHeader | None = None
) -> tuple[Experiment, Baseline]:
    """Returns the experiment with its baseline taken from the git revision `name`, and that baseline.

    `url` is where a `url` agent of that revision is served. `earlier` is a run that this one carries on.

    If the old baseline's model alias now means another model, or is gone, the old model is added under a new alias,
    "<model name>@<hash>". That alias depends only on the model, and not on the revision, so evidence recorded against a
    winner still applies after further commits.

    Raises InputError if the revision cannot be read, or its baseline cannot be run on today's cases.
    """
    source, now = experiment.source, experiment.settings
    root = root_of(source.folder)
    if not root:
        raise InputError(Notice("against.no_repository", path=source.path))
    revision = Revision(root, name)
    then = _settings_at(revision, source)
    if then.template != now.template and not now.in_worktree:
        raise InputError(Notice("against.template_changed", revision=name))
    has_other_parts = then.prompt.keys() - now.prompt.keys() or (
        now.agent.url and now.prompt.keys() - then.prompt.keys()
    )
    if has_other_parts and not (now.agent.is_code or url):
        raise InputError(
            Notice("against.other_parts", revision=name, parts=", ".join(then.prompt) or Notice("input.none"))
        )

    parts, prompts = _parts_at(revision, Parts(then.prompt, source.folder), experiment)
    alias = then.model
    if alias and _model_identity(then, alias) != _model_identity(now, alias):
        model = then.endpoint(alias)
        alias = f"{model.name}@{digest(_model_identity(then, alias), 4)}"
        source = source.with_settings(models=now.models | {alias: model})
    is_reordered = then.params == now.params and not same_params(then.params, now.params)
    key_order = digest(as_text(then.params)) if is_reordered else ""
    tools_then, tools_now = ({} if now.agent.is_own else _tools_of(settings) for settings in (then, now))
    candidate = Candidate(prompts, alias, then.params, _earlier_declarations(tools_then, tools_now), key_order)

    is_same = candidate == replace(experiment.baseline, code="")
    workspaces, tests = folders_at(revision, experiment, then, _case_files(then, source, revision))
    experiment = replace(experiment, hidden=experiment.hidden | tests)
    code = None
    changed: list[Path] = []
    if not earlier or "code" in earlier.fingerprint:
        code, changed = _code_at(revision, experiment, then, parts, candidate, url, earlier, workspaces | tests)
    not_compared = uncompared_files(experiment, then, changed, is_all=is_same and not (code and code.earlier))
    if code and code.earlier and not now.agent.is_code:
        code = _check_cannot_run(code, source, name, url, is_same)
    if is_same and _schemas_of(tools_then) != _schemas_of(tools_now):
        raise _only_tools_changed(name)
    if code and not code.earlier and not experiment.code:
        # Only the parts have changed, and the agent takes those from the request, so it needs no copy.
        code = None
    if code:
        candidate = replace(candidate, code=(code.earlier or code.today).candidate.code)
    experiment = replace(experiment, source=source, baseline=candidate, code=code)

    problems = Problems()
    if not code:
        with problems.collect():
            check_agent(source)
    with problems.collect(f"--against {name}"):
        check_model(experiment, candidate, "model", warn)
        check_prompts(experiment, candidate, now.prompt)
    problems.raise_any()
    fresh_cases = [Path(earlier.cases_file).resolve()] if earlier and earlier.cases_file else []
    diff = _diff(code, source, fresh_cases) if code else None
    return experiment, Baseline(candidate, revision.commit, url, diff, not_compared=not_compared)


def _settings_at(revision: Revision, source: Source) -> Settings:
    """Returns today's settings with the revision's `KEYS_FROM_REVISION`, and its `agent` and `cases` if they are valid.

    An agent's code may be older than its experiment file, and today's settings then stand for the revision's.
    """
    now = source.settings
    if now.agent.is_code and not revision.has(source.path):
        return now
    place = revision.name(source.path)
    written = parse_yaml(decode(revision.read(source.path), place), place).value
    written = written if isinstance(written, dict) else {}

    def validated(*keys: str) -> dict[str, Any]:
        # `Settings` requires these two keys, so they get dummy values.
        given = {"cases": "not read", "metrics": {}} | {key: written[key] for key in keys if key in written}
        settings = Settings.model_validate(given)
        return {key: getattr(settings, key) for key in keys}

    try:
        changes = validated(*KEYS_FROM_REVISION)
    except ValidationError as error:
        raise InputError(Notice("against.invalid_key", place=place, key=error.errors()[0]["loc"][0])) from None
    if not now.agent.is_own and not (changes["prompt"] and changes["model"]):
        raise InputError(Notice("against.lacks_prompt", place=place))
    for key in ("agent", "cases"):
        with suppress(ValidationError):
            changes |= validated(key)
    return now.model_copy(update=changes)


def _parts_at(revision: Revision, parts: Parts, experiment: Experiment) -> tuple[Parts, dict[str, Content]]:
    """Returns the parts that the revision has, and their content. A file that a folder has gained since is blank."""
    prompts: dict[str, Content] = {}
    found = {}
    problems = Problems()
    for part, written in parts.written.items():
        place = parts.place(part)
        with problems.collect():
            try:
                prompts |= read_part(part, place, revision)
            except InputError:
                # The revision's own code is run, and it may have done without this string or file.
                may_be_new = place.is_instructions or place.file.is_dir() or not revision.has(experiment.source.path)
                if experiment.settings.agent.is_code and may_be_new and (place.key or not revision.has(place.file)):
                    continue
                raise
            found[part] = written
    problems.raise_any()
    added = [name for name in experiment.baseline.prompts if name not in prompts and name not in found]
    blanks = {name: "" for name in added if any(belongs_to(name, part) for part in found)}
    return Parts(found, parts.folder), prompts | blanks


# The agent's code


def _code_at(
    revision: Revision,
    experiment: Experiment,
    then: Settings,
    parts: Parts,
    candidate: Candidate,
    url: str | None,
    earlier: RunHeader | None,
    task_folders: set[Path],
) -> tuple[Code | None, list[Path]]:
    """Returns today's code and, if it differs, the revision's, or None if the agent runs no code at all.

    Both get today's workspaces and `task_folders`. It also returns the files that have changed in those.
    """
    source, agent = experiment.source, experiment.settings.agent
    if url and not agent.url:
        raise InputError(Notice("against.url_not_needed"))
    if not (agent.is_own or agent.state or any(tool.python for tool in agent.tools)):
        return None, []
    code = with_code(experiment, earlier).code
    assert code
    repository = code.repository
    if repository.root != revision.root:
        raise InputError(Notice("against.two_repositories", agent=repository.root, experiment=revision.root))

    if agent.is_code and then.agent.is_code:
        agent = agent.model_copy(update=then.agent.model_dump(include=START_KEYS))
    if url:
        agent = _served_at(agent, url)
    tree = without_hidden(revision.tree, repository.root, {*experiment.hidden, *_case_files(then, source, revision)})
    workspaces, today = workspace_folders(experiment), code.today.tree
    of_cases = names_under({*tree, *today}, repository.root, workspaces | task_folders, source)
    differing = differences(*(code_in(source, repository, side) for side in (tree, today)))
    changed = [repository.root / name for name in differing if name in of_cases]
    tree = {name: tree[name] for name in tree.keys() - of_cases}
    tree |= {name: today[name] for name in today.keys() & of_cases}
    installed = {part: path for part, path in agent.install.items() if part in parts.written}
    source_then = source.with_settings(prompt=parts.written, agent=agent.model_copy(update={"install": installed}))
    old = codebase(source_then, repository, tree, candidate, workspaces, revision)
    # What a service runs is not known from the repository. And an agent may load its parameters from an export.
    if agent.url != source.settings.agent.url or (agent.is_code and _ships_other_model(revision, code)):
        old = replace(old, candidate=replace(old.candidate, code=digest([old.candidate.code, "earlier"])))
    if old.candidate.code == code.today.candidate.code:
        if replace(candidate, code="") == replace(experiment.baseline, code=""):
            _check_is_in_repository(source, revision)
        return code, changed
    code = replace(code, earlier=old)
    if agent.is_code:
        _check_runs_from_git(code, source)
    return code, changed


def _ships_other_model(revision: Revision, code: Code) -> bool:
    """Returns whether an export's manifest named another model or other parameters at the revision."""
    for name, entry in code.today.tree.items():
        if name.endswith(MANIFEST) and revision.tree.get(name, entry) != entry:
            path = revision.root / name
            then, now = (parse_json(decode(content, path), path) for content in (revision.read(path), read_bytes(path)))
            if any(reach(then, key) != reach(now, key) for key in ("endpoint", "params")):
                return True
    return False


def _started_files(source: Source) -> list[Path]:
    """Returns the programs and scripts that the agent's settings name."""
    agent = source.settings.agent
    paths = [source.folder / word for word in ([agent.python.rpartition(":")[0]] if agent.python else agent.command)]
    programs = [
        path for path in paths if path.suffix in ("", ".jar", ".exe", *SOURCE_SUFFIXES) and path.name[:1] != "."
    ]
    return list(filter(os.path.isfile, programs))


def _check_is_in_repository(source: Source, revision: Revision) -> None:
    """Raises InputError if the agent lies in a repository beside this one, where it may well have changed."""
    for path in _started_files(source):
        if ".." in path.parts and not path.resolve().is_relative_to(revision.root) and root_of(path):
            raise InputError(Notice("against.code_elsewhere", path=path))


def _case_files(then: Settings, source: Source, revision: Revision) -> set[Path]:
    """Returns the revision's case files, which may since have been renamed or removed."""
    patterns = then.cases.patterns
    files = {path.resolve() for path in CaseReader(then.cases, source.folder, [], None).files(patterns)}
    globs = [str((source.folder / pattern).resolve()) for pattern in patterns if "*" in pattern]
    return files | {path for glob in globs for name in revision.tree if (path := revision.root / name).match(glob)}


def _served_at(agent: AgentSettings, url: str) -> AgentSettings:
    try:
        return agent.model_copy(update={"url": AgentSettings(url=url).url})
    except ValidationError:
        raise InputError(Notice("against.bad_url")) from None


def _check_runs_from_git(code: Code, source: Source) -> None:
    """Raises InputError if the agent is started from a built file. Both sides would then run today's build."""
    for path in _started_files(source):
        is_installed = "node_modules" in path.parts or (path.parent.parent / "pyvenv.cfg").exists()
        if code.repository.is_ignored(path) and not is_installed:
            raise InputError(Notice("against.ignored", path=path))


def _check_cannot_run(code: Code, source: Source, name: str, url: str | None, is_same: bool) -> Code | None:
    """Raises InputError if the code has changed in a way that would go untested, as promptvet cannot start it.

    Returns the code if a second address serves the earlier version. `is_same` says that nothing else has changed.
    """
    assert code.earlier
    if code.earlier.source.settings.agent.url != source.settings.agent.url:
        return code
    changed = list(differences(*(code_in(source, code.repository, side.tree) for side in (code.earlier, code.today))))
    if not source.settings.agent.url:
        if is_same and any(file.endswith(".py") for file in changed):
            raise _only_tools_changed(name)
    elif is_same or not url:
        problem = Notice("against.url_agent", revision=name, files=some(changed))
        raise InputError(problem if is_same else Notice("against.or_own_url", problem=problem))
    return None


def _diff(code: Code, source: Source, left_out: list[Path]) -> str | None:
    """Returns the git diff from the earlier code to today's, if any file differs."""
    if not code.earlier:
        return None
    trees = [without_hidden(side.tree, code.repository.root, left_out) for side in (code.earlier, code.today)]
    then, now = (side.source.settings.agent.model_dump(include=START_KEYS) for side in (code.earlier, code.today))
    if then == now and code_in(source, code.repository, trees[0]) != code_in(source, code.repository, trees[1]):
        trees = [code_in(source, code.repository, tree) for tree in trees]
    with TemporaryDirectory() as scratch:
        return Store(code.repository, Path(scratch)).diff(*trees) or None


# The built-in agent's model and tools


def _model_identity(settings: Settings, alias: str) -> dict[str, Any]:
    return settings.endpoint(alias).model_dump(include={"name", "base_url", "command"})


def _tools_of(settings: Settings) -> dict[str, Tool]:
    return {tool.name: tool for tool in settings.agent.tools}


def _schemas_of(tools: Mapping[str, Tool]) -> dict[str, Any]:
    return {name: tool.parameters for name, tool in tools.items()}


def _earlier_declarations(then: Mapping[str, Tool], today: Mapping[str, Tool]) -> dict[str, dict[str, Any]]:
    """Returns the tools that had another description, or their schema in another order, by name.

    Today's tools answer both sides, so a tool whose schema has changed in any other way is declared as it is today.
    """
    return {
        name: {"description": tool.description, "parameters": tool.parameters}
        for name, tool in then.items()
        if name in today
        and tool.parameters == today[name].parameters
        and not same_params(tool.declared(), today[name].declared())
    }


def _only_tools_changed(name: str) -> InputError:
    return InputError(Notice("against.only_tools", revision=name))
