"""Runs an agent that is a command.

A command without placeholders reads promptvet's request on its standard input, and prints a JSON reply. One with
placeholders, such as `[mycli, -p, "{{input}}"]`, gets the case as arguments, and what it prints is the output. It
starts in the experiment's folder, in that folder's counterpart in a `Checkout`, or in a workspace (`workspace.py`).
"""

import os
import re
import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.config.files import write_files
from promptvet.config.parts import Parts
from promptvet.config.prompts import Content, prompt_file_text
from promptvet.config.settings import AgentSettings
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import Checkout, Transport, excerpt, parse_reply
from promptvet.evaluation.agents.workspace import (
    Workspace,
    Workspaces,
    install,
)
from promptvet.models.command import COLOUR_CODE, Arguments, ProgramResult, Runner, find_program
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import PLACEHOLDER, as_text, fields_in, text_in


class CommandTransport(Transport):
    """Runs a command once for each request, with the prompt's parts as files in $PROMPTVET_PROMPT_DIR."""

    def __init__(
        self,
        agent: AgentSettings,
        parts: Parts,
        timeout_seconds: float,
        checkout: Checkout | None = None,
        workspaces: Workspaces | None = None,
    ) -> None:
        """Raises ValueError if there is no such program."""
        self._agent = agent
        self._parts = parts
        self._timeout_seconds = timeout_seconds
        self._checkout = checkout
        self._workspaces = workspaces
        self._home = parts.folder.resolve()
        self._folder = self._home
        if checkout:
            self._folder = checkout.path(self._home)
            # The experiment's folder may hold nothing that is copied.
            self._folder.mkdir(parents=True, exist_ok=True)
        program = self._path_for(None, agent.command[0], agent.command[0])
        self._program = find_program(self._in_checkout(find_program(program, self._folder)), self._folder)
        self._prompt_paths = _prompt_paths(parts)
        self._runner = Runner(Notice("call.the_agent"))

    def send(self, request: Any, case: Case) -> Any:
        """Returns the command's reply. Raises CaseError if it fails, hangs, or owes JSON and prints anything else.

        After work in a workspace, the reply's `data` has the diff and the tests' results, and its `latency_ms` is the
        time that the agent alone took.
        """
        if not self._workspaces:
            return self._reply(self._run(request, case, None))
        private = self._workspaces.private_fields(case)
        request = request | {"vars": {name: value for name, value in request["vars"].items() if name not in private}}
        with self._workspaces.fresh(case, request["prompts"], self._checkout) as workspace:
            started = time.perf_counter()
            reply = self._reply(self._run(request, case, workspace))
            latency_ms = round(1000 * (time.perf_counter() - started), 1)
            if isinstance(reply, str):
                reply = {"output": reply}
            if not isinstance(reply, dict) or not isinstance(reply.get("data") or {}, dict):
                # `read_reply` says what is wrong with it.
                return reply
            data = (reply.get("data") or {}) | self._workspaces.results(workspace, case, self._runner)
        return reply | {"data": data, "latency_ms": latency_ms}

    def close(self) -> None:
        """Ends every run of the command, or of a metric's, that is under way."""
        self._runner.close()

    def _run(self, request: Any, case: Case, workspace: Workspace | None) -> ProgramResult:
        words = self._agent.command[1:]
        environment = dict(os.environ)
        if self._checkout:
            environment = self._checkout.environment()
            environment["PATH"] = os.pathsep.join(map(self._in_checkout, os.get_exec_path()))
        if workspace or self._checkout:
            # Paths are found before the placeholders are filled, so a case's text is never taken for one.
            arguments = Arguments(self._agent.command, self._folder, partial(self._locate, workspace))
            words = arguments.absolute
            if workspace:
                environment = workspace.environment(environment) | arguments.module_path(environment)
        command = [self._program, *(self._argument(word, request, case, workspace) for word in words)]
        text = as_text(request) + "\n" if self._agent.gets_request else ""
        # The run's scratch folder, which holds the workspace, is removed even after a kill.
        within = workspace.root.parent if workspace else None
        with TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as prompts:
            self._write_prompts(request["prompts"], Path(prompts))
            environment["PROMPTVET_PROMPT_DIR"] = prompts
            folder = workspace.root if workspace else self._folder
            return self._runner.run(command, folder, environment, self._timeout_seconds, text, within=within)

    def _argument(self, word: str, request: Any, case: Case, workspace: Workspace | None) -> str:
        """Returns a word with its placeholders filled. A path that they give in the workspace becomes the copy's."""
        if not workspace:
            return _filled(word, request, case)
        template = self._agent.workspace or ""
        if PLACEHOLDER.fullmatch(template):
            word = PLACEHOLDER.sub(
                lambda match: str(workspace.root) if [match[1]] == list(fields_in(template)) else match[0], word
            )
        option, value = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"[-\w]+=", word) else ("", word)
        fields, value = set(fields_in(value)), _filled(value, request, case)
        if fields - {"input", "messages"} and (value.startswith(("/", "~")) or fields & set(fields_in(template))):
            value = workspace.counterpart(value, self._home) or value
        return option + value

    def _write_prompts(self, prompts: Mapping[str, Content], folder: Path) -> None:
        hidden = self._workspaces.hidden if self._workspaces else ()
        for part, path in self._prompt_paths.items():
            if part in prompts:
                write_files({folder / path: prompt_file_text(prompts[part], path.name)})
            else:
                install(self._parts, part, prompts, folder / path, self._checkout, hidden)

    def _locate(self, workspace: Workspace | None, word: str, found: str, is_code: bool) -> str:
        """Returns what to pass for a word of the command. `found` is its absolute path, if it names a file.

        An agent in a workspace may write to any file that it is given, so it gets a copy of all but code.
        """
        path = self._path_for(workspace, word, found)
        is_users = path != word and not word.startswith(("/", "~")) and os.path.exists(path)  # noqa: PTH110
        if (
            workspace
            and self._workspaces
            and is_users
            and not is_code
            and not Path(path).is_relative_to(workspace.root)
        ):
            return workspace.take_in(word, Path(path).resolve(), self._workspaces.hidden)
        return path

    def _path_for(self, workspace: Workspace | None, word: str, found: str) -> str:
        in_workspace = workspace and not fields_in(word) and workspace.counterpart(word, self._home)
        if Path(word).is_absolute():
            return in_workspace or self._in_checkout(word)
        if workspace and self._workspaces:
            is_installed = any(Path(word).is_relative_to(target) for target in self._agent.install.values())
            is_there = not word.startswith("..") and os.path.lexists(workspace.root / word)
            if is_installed or is_there:
                return word
            if in_workspace or self._workspaces.is_private(self._home / word):
                return in_workspace or word
        if self._checkout:
            leaves_copy = not Path(os.path.normpath(self._folder / word)).is_relative_to(self._checkout.copy)
            if leaves_copy and os.path.lexists(self._home / word):
                return self._in_checkout(str(self._home / word))
        return self._in_checkout(found) if workspace else word

    def _in_checkout(self, word: str) -> str:
        """Returns the copy's counterpart of an absolute path in the repository, and any other word as it is."""
        path = Path(word)
        # In a shell's script, the new path would be quoted, and then no longer expanded.
        if not self._checkout or not path.is_absolute() or re.search(r"[$*`]", word):
            return word
        if path.is_relative_to(self._checkout.copy):
            return word
        # The last step is not resolved, since a virtualenv's `python` is a link that leads out of it.
        if path.name != ".." and path.parent.resolve().is_relative_to(self._checkout.root):
            moved = self._checkout.path(path.parent) / path.name
        elif path.resolve().is_relative_to(self._checkout.root):
            moved = self._checkout.path(path)
        else:
            return word
        return f"{moved}/" if word.endswith("/") else str(moved)

    def _reply(self, result: ProgramResult) -> Any:
        log = result.stderr.strip()
        if result.status is None:
            no_reply = Notice("error.no_reply", seconds=self._timeout_seconds)
            raise CaseError(Notice("error.with_log", cause=no_reply, log=excerpt(result.stderr)) if log else no_reply)
        if result.status:
            said = excerpt(log or result.stdout) or Notice("error.no_message")
            raise CaseError(Notice("error.exited", status=result.status, said=said))
        if not self._agent.gets_request:
            return {"output": COLOUR_CODE.sub("", result.stdout).removesuffix("\n")}
        advice = (
            Notice("error.log_to_stderr_said", log=excerpt(result.stderr)) if log else Notice("error.log_to_stderr")
        )
        return parse_reply(result.stdout, advice)


def _filled(word: str, request: Any, case: Case) -> str:
    """Returns an argument with its placeholders filled, in one pass. A field that the case lacks is left blank."""

    def field_text(match: re.Match[str]) -> str:
        if match[1] == "input":
            asked = [message for message in request["messages"] if message.get("role") == "user"]
            return text_in(asked[-1]) if asked else ""
        value = request["messages"] if match[1] == "messages" else case.get(match[1])
        return "" if value is None else as_text(value)

    return PLACEHOLDER.sub(field_text, word)


def _prompt_paths(parts: Parts) -> dict[str, Path]:
    """Returns each part's path in $PROMPTVET_PROMPT_DIR.

    A file goes by its name, and a string in a file by its part's name. A folder, and files that share a name, keep
    their paths from the experiment's folder or, if any is outside it, from the nearest folder that has them all.
    """
    places = {part: parts.place(part) for part in parts.written}
    paths = {part: Path(part if place.key else place.file.name) for part, place in places.items()}
    counts = Counter(paths.values())
    whole = {
        part: os.path.abspath(place.file)  # noqa: PTH100
        for part, place in places.items()
        if not place.key and (place.file.is_dir() or counts[paths[part]] > 1)
    }
    top = os.path.commonpath([os.path.abspath(parts.folder), *whole.values()])  # noqa: PTH100
    return paths | {part: Path(path).relative_to(top) for part, path in whole.items()}
