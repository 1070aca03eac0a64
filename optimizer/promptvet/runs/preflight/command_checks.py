"""Checks the commands of an experiment before a run: its agent's, with its workspaces, and its `command` metrics'."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import dropwhile, takewhile
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from promptvet.cases.fields import Conversation, SimulatedCase, rows_of, steps_of
from promptvet.cases.reading import CaseEntry
from promptvet.config.files import state_folder
from promptvet.config.folders import entries_in
from promptvet.config.loading import Source
from promptvet.errors import at, suggest
from promptvet.evaluation.agents.workspace import (
    MetricsFor,
    command_metrics,
    folder_for,
    is_supplied,
)
from promptvet.models.command import SHELL, find_program
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.execution import Command
from promptvet_metrics.records import PLACEHOLDER, fields_in

# Limits on a folder that is copied for every attempt.
MAX_COPIED_FILES = 100_000
MAX_COPIED_BYTES = 2_000_000_000


def command_problems(source: Source, metrics_for: MetricsFor, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields each mistake in the agent's command, its workspaces and the `command` metrics, with its place and fix."""
    agent = source.settings.agent
    if problem := _placeholder_problem(agent.command):
        yield at(source.place("agent", "command"), problem)
    yield from _install_problems(source)
    folder_problem = cache(_folder_problem)
    seen = set()
    for entry in entries:
        for problem in _case_problems(source, metrics_for, entry, folder_problem):
            if problem not in seen:
                seen.add(problem)
                yield problem


def _install_problems(source: Source) -> Iterator[str]:
    settings = source.settings
    targets = settings.agent.install
    for part, target in targets.items():
        place = source.place("agent", "install", part)
        steps = Path(os.path.normpath(target)).parts
        if part not in settings.prompt:
            yield Notice("part.unknown_at", place=place, part=part, advice=suggest(part, settings.prompt, "parts"))
        elif not steps or ".." in Path(target).parts or PureWindowsPath(target).anchor or target.startswith("~"):
            yield Notice("agent.install_outside", place=place, target=target)
        elif target.endswith("/") and not source.parts.place(part).file.is_dir():
            yield Notice("agent.install_is_folder", place=place)
        elif fields_in(target):
            yield Notice("agent.install_placeholder", place=place)
        elif sum(Path(other) == Path(target) for other in targets.values()) > 1:
            yield Notice("agent.install_twice", place=place, target=target)
    if settings.agent.workspace and not settings.in_worktree:
        for part in settings.prompt:
            if part not in targets:
                yield Notice("agent.not_installed", place=source.place("prompt", part), part=part)


def _case_problems(
    source: Source, metrics_for: MetricsFor, entry: CaseEntry, folder_problem: Callable[[Path], str | None]
) -> Iterator[str]:
    def place(template: Any, *keys: str) -> str:
        """Names the case if the mistake is its own, and otherwise the setting."""
        is_shared = keys[0] == "agent" or keys[1] in source.document.value.get("metrics", {})
        return source.place(*keys) if is_shared and not fields_in(template) else at(entry.place, ".".join(keys))

    template = source.settings.agent.workspace
    if template and any(isinstance(row, Conversation | SimulatedCase) for row in rows_of(entry.case)):
        yield Notice("agent.conversation", place=entry.place)
        return
    for case in steps_of(entry.case):
        workspace = folder_for(template, source.folder, case)
        if template and not workspace:
            yield Notice("agent.no_workspace_field", place=entry.place, template=template)
        if workspace and (problem := folder_problem(workspace)):
            yield at(place(template, "agent", "workspace"), problem)
        for name, metric in command_metrics(metrics_for(case), case):
            if problem := _metric_problem(source, metric, case, workspace):
                yield at(place(None, "metrics", name), problem)
            files = folder_for(metric.files, source.folder, case)
            if files and (problem := folder_problem(files)):
                yield at(place(metric.files, "metrics", name, "files"), problem)
            elif files and files == workspace:
                yield Notice("agent.tests_are_workspace", place=place(metric.files, "metrics", name, "files"))


def _metric_problem(source: Source, metric: Command, case: Case, workspace: Path | None) -> str | None:
    agent = source.settings.agent
    if not agent.workspace:
        return Notice("agent.needs_workspace")
    if problem := _placeholder_problem(metric.value):
        return problem
    field = PLACEHOLDER.fullmatch(metric.files or "")
    if field and field[1] in fields_in(agent.command):
        return Notice("agent.sees_tests", field=field[0])
    folders = [folder_for(metric.files, source.folder, case), workspace]
    if workspace and metric.applies(case):
        home = next((folder for folder in folders if folder and is_supplied(metric.value[0], [folder])), source.folder)
        try:
            find_program(metric.value[0], home)
        except ValueError as error:
            return Notice("input.sentence", problem=error)
    return None


def _folder_problem(folder: Path) -> str | None:
    """Returns why a folder cannot be copied for each attempt, or None."""
    if not os.path.isdir(folder):  # noqa: PTH112
        return Notice("agent.no_folder", folder=folder)
    size = 0
    try:
        for count, entry in enumerate(entries_in(folder, {state_folder()}), 1):
            if entry.is_file:
                size += entry.path.stat().st_size
            if count > MAX_COPIED_FILES or size > MAX_COPIED_BYTES:
                return Notice("agent.folder_too_large", folder=folder, files=MAX_COPIED_FILES, size=MAX_COPIED_BYTES)
    except OSError as error:
        return Notice("agent.unreadable", path=error.filename, cause=str(error.strerror))
    return None


class _Interpreter(NamedTuple):
    """Patterns for an interpreter's name, its options that code follows, and its other options that take a value."""

    name: str
    code_option: str
    value_option: str = ""
    options_end_at_code: bool = False


_INTERPRETERS = (
    _Interpreter(rf"{SHELL.pattern}|nu", r"-[a-zA-Z]*c[a-zA-Z]*|--command", r"[-+][a-z]*[oO]|--\S*file", True),
    _Interpreter(r"(python|pypy|py)[\d.]*w?", r"-[a-zA-Z]*c", r"-[a-zA-Z]*[WX]", True),
    _Interpreter(
        r"node(js)?|bun|deno|tsx|ts-node",
        r"-[pe]+|(--)?eval|--print",
        r"-[rC]|--(require|import|loader|input-type|env-file|conditions)",
    ),
    _Interpreter(r"(perl|ruby|lua)[\d.]*|rscript|osascript|julia", r"-[a-zA-Z]*[eE]|--eval", r"-[Irl]"),
    _Interpreter(r"php[\d.]*", r"-[rBRE]", r"-[cd]"),
    _Interpreter(r"npx", r"-c|--call", r"-p|--package", True),
)
# These give the rest of their arguments to a shell. Each name has a pattern for the argument where that starts.
_SHELL_FROM = {
    **dict.fromkeys(("ssh", "rsh", "watch", "sg", "parallel"), ""),
    "cmd": "/[cCkK]",
    "env": "-[a-z]*S|--split-string",
    **dict.fromkeys(("su", "runuser", "script", "flock"), "-[a-z]*c$|--command"),
}


def _placeholder_problem(command: Sequence[str]) -> str | None:
    """Returns the mistake if a case's text would be run: as the program, or as code for a shell or an interpreter."""
    if command and fields_in(command[0]):
        return Notice("agent.case_chooses_program")
    # Any word may be an interpreter, after `env`, `sudo`, `timeout 60` or `docker run`.
    for index, word in enumerate(command):
        name = PureWindowsPath(word).name.lower().removesuffix(".exe")
        if names := fields_in(list(_code_arguments(name, command[index + 1 :], is_program=index == 0))):
            placeholder = f"{{{{{names[0]}}}}}"
            return Notice("agent.placeholder_as_code", program=word, placeholder=placeholder)
    return None


def _code_arguments(name: str, arguments: Sequence[str], is_program: bool) -> Iterator[str]:
    """Yields those of a program's arguments that it reads as code, or as options that could bring in code."""
    if is_program and name.endswith((".bat", ".cmd")):
        yield from arguments
    if name in ("powershell", "pwsh"):
        yield from takewhile(lambda argument: argument.lower() not in ("-f", "-file"), arguments)
    if name in _SHELL_FROM:
        yield from dropwhile(lambda argument: not re.match(_SHELL_FROM[name], argument), arguments)
    interpreter = next((known for known in _INTERPRETERS if re.fullmatch(known.name, name)), None)
    if not interpreter:
        return
    code_follows = value_follows = False
    for argument in arguments:
        if value_follows:
            value_follows = False
            yield argument
        elif re.fullmatch(interpreter.code_option, argument) or argument.startswith(("-", "+")):
            if argument == "--" and not code_follows:
                return
            code_follows = code_follows or bool(re.fullmatch(interpreter.code_option, argument))
            value_follows = bool(re.fullmatch(interpreter.value_option, argument))
            yield argument
        elif code_follows:
            code_follows = False
            yield argument
            if interpreter.options_end_at_code:
                return
        else:
            # This is the script's file, which a field may name. The user's own words must not.
            if is_program and argument.startswith(("{{input}}", "{{messages}}")):
                yield argument
            return
