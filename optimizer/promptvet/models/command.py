"""Runs a user's program as a model.

`CommandModel` is the back end that the gateway uses for a model with a `command` setting. It writes the messages to the
program's standard input, and takes the standard output as the reply. `Runner`, further down, runs the subprocess
within limits of time and output size. Agents that are commands use it too. The last functions find the files that a
command names, for its cache key and so that it can start in another folder.
"""

import errno
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from promptvet.config.files import MAX_FILE_BYTES, MAX_REPLY_BYTES, too_large, write_files
from promptvet.config.folders import file_hash
from promptvet.config.parts import SOURCE_SUFFIXES
from promptvet.config.settings import Model
from promptvet.errors import CaseError, EvaluationError, TimedOut
from promptvet.models.apis.chat import parts_of, text_of
from promptvet.notices import Notice, Warn
from promptvet_metrics import Transcript
from promptvet_metrics.processes import Processes
from promptvet_metrics.records import Message, one_line
from promptvet_metrics.tool_calls import calls_in

# How often the size of a running program's output is checked.
SIZE_CHECK_SECONDS = 0.2
# How much is read from each end of a program's standard error, and how much of it an error message quotes.
LOG_END_BYTES = 20_000
SHOWN_CHARS = 400

COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# The variables by which shells, git, CI services and promptvet itself say where the project is, or unlock its cases.
_PROJECT_VARIABLE = re.compile(
    r"_|OLDPWD|INIT_CWD|PROMPTVET_(HOME|KEY)|MLFLOW_TRACKING_URI|GIT_(DIR|WORK_TREE|INDEX_FILE)|DIRENV_.*"
    r"|(GITHUB_|RUNNER_)?WORKSPACE|(.*_)?PROJECT_(DIR|ROOT)"
)
SHELL = re.compile(r"r?(?:ba|da|fi|ya|po|mk|t?c|[akz])?sh")
# A program that runs a script, and the endings of a script's name.
_RUNS_SCRIPT = re.compile(
    rf"{SHELL.pattern}|(python|pypy|perl|ruby|php|lua)[\d.]*|py|uv|node|npx|bun|deno|tsx|ts-node|java|go|julia|Rscript"
)
_SCRIPT_SUFFIXES = (*SOURCE_SUFFIXES, ".sh", ".bash", ".pl", ".php", ".lua", ".jl", ".R", ".jar", ".mts")
# A word of a shell script, or the value in its `--config=x.json`, with the `>` that redirects output to it, if any.
_SHELL_WORD = re.compile(r"""(?P<redirect>>\s*)?(?:"[^"]*"|'[^']*'|\\.|\$\(pwd\)|[^\s=;&|()<>'"\\])+""")
_WORKING_FOLDER = re.compile(r"^(?:\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`)")


class CommandModel:
    """The back end for a model that is a program, which reads the messages as text and prints its reply."""

    def __init__(self, model: Model, folder: Path, timeout_seconds: float, warn: Warn, isolated: bool) -> None:
        """Raises EvaluationError if there is no such program. `isolated` is as in `Program`."""
        self._name = model.name
        self._warn = warn
        self._isolated = isolated
        try:
            self._program = Program(model.command, folder, timeout_seconds, Notice("call.the_command"), isolated)
        except ValueError as error:
            raise EvaluationError(Notice("input.sentence", problem=error)) from None

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """Runs the program once. Raises TimedOut if it hangs, and CaseError if it fails or prints nothing.

        The CaseError counts as an outage, as the prompt is not to blame, and as answered, as the run may be billed.
        """
        if params:
            self._warn(Notice("warning.command_params", command=self._name, params=", ".join(params)))
        result = self._program.run(as_plain_text(messages))
        reply = COLOUR_CODE.sub("", result.stdout).strip()
        if reply and result.status == 0:
            return Transcript(reply)
        log = COLOUR_CODE.sub("", result.stderr).strip() or reply
        if result.status is None:
            cause = Notice("call.command_hangs", seconds=self._program.timeout_seconds)
        else:
            cause = Notice("call.command_exited" if result.status else "call.command_silent", status=result.status)
        if log:
            cause = Notice("error.with_log", cause=cause, log=one_line(log[-SHOWN_CHARS:]))
        if result.status is None:
            raise TimedOut(cause)
        if self._isolated:
            cause = Notice("call.empty_folder", cause=cause)
        raise CaseError(cause, outage=True, answered=True)

    def close(self) -> None:
        """Ends every run of the program that is under way."""
        self._program.close()


def command_obstacles(model: Model, params: Collection[str], folder: Path) -> Iterator[str]:
    """Yields whatever would stop the first call to a `command` model, each with its fix."""
    try:
        find_program(model.command[0], folder)
    except ValueError as error:
        yield Notice("input.sentence", problem=error)
    if "tools" in params:
        yield Notice("call.command_tools")


def as_plain_text(messages: list[Message]) -> str:
    """Returns the messages as the text that a command reads. Raises CaseError if a message has a non-text part.

    A single message is sent as its bare text. Several messages each get a heading with their role:

        System:
        Be brief.

        User:
        Hi
    """
    other_kinds = {part.get("type", "text") for message in messages for part in parts_of(message)} - {"text"}
    if other_kinds:
        raise CaseError(Notice("call.command_part", type=min(other_kinds)))
    if len(messages) == 1:
        return f"{_text_with_calls(messages[0])}\n"
    return "\n".join(f"{message['role'].capitalize()}:\n{_text_with_calls(message)}\n" for message in messages)


def _text_with_calls(message: Message) -> str:
    lines = [text_of(message), *map(str, calls_in([message]))]
    return "\n".join(line for line in lines if line)


def find_program(name: str, folder: Path) -> str:
    """Returns a program's path. A name with a folder in it is relative to `folder`. Raises ValueError if none."""
    has_folder = Path(name).name != name
    path = shutil.which(folder.resolve() / name if has_folder else name)
    if not path:
        raise ValueError(Notice("call.no_program", name=name))
    return str(Path(path).absolute())


class ProgramResult(NamedTuple):
    """How one run of a program ended. `status` is its exit code, or None if it was stopped at its time limit."""

    status: int | None
    stdout: str
    stderr: str


class Program:
    """A user's program, which is started in `folder` once for each call. `who` names it in errors, as "the command".

    An `isolated` one starts in a new, empty folder instead, and is not told where the project is. So a coding agent
    that looks around finds no held-out cases. This is no sandbox: the program can read whatever the user can.
    """

    def __init__(
        self, command: Sequence[str], folder: Path, timeout_seconds: float, who: str, isolated: bool = False
    ) -> None:
        """Raises ValueError if there is no such program."""
        self.timeout_seconds = timeout_seconds
        self._folder = folder.resolve()
        self._isolated = isolated
        self._arguments = Arguments(command, self._folder)
        self._command = [find_program(command[0], folder), *(self._arguments.absolute if isolated else command[1:])]
        self._runner = Runner(who)

    def run(self, text: str) -> ProgramResult:
        """Runs the program with `text` as its input. Raises as `Runner.run` does."""
        if not self._isolated:
            return self._runner.run(self._command, self._folder, os.environ, self.timeout_seconds, text)
        environment = without_project(os.environ) | self._arguments.module_path(os.environ)
        with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            return self._runner.run(self._command, Path(empty), environment, self.timeout_seconds, text)

    def close(self) -> None:
        """Ends every run that is under way, with its children."""
        self._runner.close()


def without_project(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment without the variables that say where the project is."""
    return {name: value for name, value in environment.items() if not _PROJECT_VARIABLE.fullmatch(name)}


class Runner:
    """Runs commands within limits of time and output size. `who` names them in errors, as "the agent"."""

    def __init__(self, who: str) -> None:
        self._who = who
        self._processes = Processes()
        self.is_closed = False

    def run(
        self,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        timeout_seconds: float,
        text: str = "",
        only_logs: bool = False,
        within: Path | None = None,
    ) -> ProgramResult:
        """Runs a command in `folder` with `text` as its input, then kills its children.

        With `only_logs`, its standard output joins its standard error. Both are kept `within` that folder, if given.
        Raises CaseError if it writes too much or cannot be given these arguments, and EvaluationError if the program
        cannot be started.
        """
        # Its streams are files, since a pipe would stay open as long as any child of the program lives.
        with TemporaryDirectory(dir=within, ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            write_files({scratch / "in": text})
            with (
                (scratch / "in").open("rb") as stdin,
                (scratch / "out").open("wb") as stdout,
                (scratch / "err").open("wb") as stderr,
            ):
                streams = {"stdin": stdin, "stdout": stderr if only_logs else stdout, "stderr": stderr}
                process = self._start(command, cwd=folder, env={**environment, "PWD": str(folder)}, **streams)
            status = self._wait(process, scratch, timeout_seconds)
            self._check_size(scratch)
            printed = (scratch / "out").read_text("utf-8-sig", errors="replace")
            return ProgramResult(status, printed, _read_head_and_tail(scratch / "err"))

    def close(self) -> None:
        """Ends every run that is under way, with its children."""
        self.is_closed = True
        self._processes.close()

    def _start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        try:
            return self._processes.start(command, **options)
        except ValueError as error:
            raise CaseError(Notice("call.bad_argument", who=self._who, cause=error)) from None
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise CaseError(Notice("call.long_arguments", who=self._who)) from None
            raise EvaluationError(Notice("call.cannot_start", program=command[0], cause=str(error.strerror))) from None

    def _wait(self, process: "subprocess.Popen[bytes]", scratch: Path, timeout_seconds: float) -> int | None:
        """Returns the exit code, or None at the time limit. In either case, kills the process and its children."""
        try:
            deadline = time.monotonic() + timeout_seconds
            while (seconds_left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(seconds_left, SIZE_CHECK_SECONDS))
                self._check_size(scratch)
            return None
        finally:
            self._processes.end(process)

    def _check_size(self, scratch: Path) -> None:
        if (scratch / "out").stat().st_size > MAX_REPLY_BYTES:
            raise too_large(Notice("call.reply_of", who=self._who))
        if (scratch / "err").stat().st_size > MAX_FILE_BYTES:
            why = Notice("call.long_log", who=self._who, most=MAX_FILE_BYTES)
            raise CaseError(why, answered=True)


def _read_head_and_tail(log: Path) -> str:
    """Reads only the start and the end of a long log, since no more of it is ever shown."""
    with log.open("rb") as file:
        start = file.read(LOG_END_BYTES)
        file.seek(max(len(start), log.stat().st_size - LOG_END_BYTES))
        return (start + file.read(LOG_END_BYTES)).decode("utf-8-sig", errors="replace")


def program_hashes(command: Sequence[str], folder: Path) -> list[str]:
    """Returns a hash of a command's program and of each file that its arguments name, except for logs."""
    if not command:
        return []
    arguments = Arguments(command, folder.resolve())
    files = [*arguments.paths, *arguments.modules]
    with suppress(ValueError):
        files.append(Path(find_program(command[0], folder)))
    return [file_hash(file) for file in files if file.is_file() and file.suffix != ".log"]


class Arguments:
    """The `paths` that a command's arguments name, and the arguments with those paths made `absolute`.

    A path is a whole argument, the value in `--config=x.json`, or a word of the script in `sh -c SCRIPT`. `modules` has
    the source of the module in `python -m MODULE`, if that is in the folder.

    `choose` has the last say. It gets each word, its absolute path or the word again, and whether that is code to be
    run. It returns what to pass.
    """

    def __init__(
        self, command: Sequence[str], folder: Path, choose: Callable[[str, str, bool], str] | None = None
    ) -> None:
        self._choose = choose
        self._project = folder
        self._folder = folder
        """Where relative paths start. A script's `cd` moves it."""
        self._previous = command[0]
        self._awaits_script = False
        self.paths: list[Path] = []
        self.modules: list[Path] = []
        self.absolute: list[str] = []
        for index, argument in enumerate(command[1:], 1):
            has_shell = any(SHELL.fullmatch(Path(word).stem) for word in command[:index])
            if has_shell and re.fullmatch(r"-[a-z]*c", command[index - 1]):
                self.absolute.append(_SHELL_WORD.sub(self._locate_in_script, argument))
            else:
                is_setting = re.match(r"-|[A-Z_]+=", argument)
                option, equals, value = argument.partition("=") if is_setting else ("", "", argument)
                self.absolute.append(option + equals + self._locate(value))
                self._previous = argument

    def module_path(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns the variable, if any is needed, by which `python -m` finds its module from another folder."""
        if not self.modules:
            return {}
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self._project), environment.get("PYTHONPATH")]))}

    def _locate_in_script(self, match: re.Match[str]) -> str:
        written = match[0]
        if match["redirect"]:
            return written
        try:
            word = "".join(shlex.split(written))
        except ValueError:
            return written
        word = os.path.expandvars(_WORKING_FOLDER.sub(".", word))
        located = self._locate(word)
        self._previous = word
        if located != word:
            return shlex.quote(located)
        # Quotes may hold another script, as in "$(cat rules.txt)".
        if written[0] in "'\"" and written[-1] == written[0] and " " in written:
            return written[0] + _SHELL_WORD.sub(self._locate_in_script, written[1:-1]) + written[-1]
        return written

    def _locate(self, word: str) -> str:
        found = self._find(word)
        follows_interpreter = bool(_RUNS_SCRIPT.fullmatch(Path(self._previous).name))
        self._awaits_script |= follows_interpreter
        is_script = self._awaits_script and found != word and (follows_interpreter or word.endswith(_SCRIPT_SUFFIXES))
        if is_script or self._previous == "-m":
            self._awaits_script = False
        is_program = found != word and Path(found).is_file() and os.access(found, os.X_OK)
        return self._choose(word, found, is_script or is_program) if self._choose else found

    def _find(self, word: str) -> str:
        """Notes the files that a word names. Returns its absolute path, or the word itself if it is no path."""
        if self._previous == "-m" and (files := _module_files(word, self._folder)):
            self.modules += files
            return word
        path = self._folder / os.path.expanduser(word)  # noqa: PTH111
        # Unlike `Path.exists`, this does not raise for an argument that is too long to be a path.
        if not word or not os.path.exists(path):  # noqa: PTH110
            return word
        if path.is_dir():
            # `./` is wherever the program starts.
            if self._project.is_relative_to(path.resolve()):
                return word
            if self._previous == "cd":
                self._folder = path
            elif os.path.exists(path / "__main__.py"):  # noqa: PTH110
                self.paths += sorted(path.rglob("*.py"))
            elif "/" not in word:
                # A bare word such as `run` is not meant as a folder.
                return word
        self.paths.append(path)
        return str(path)


def _module_files(module: str, folder: Path) -> list[Path]:
    """Returns the source of a Python module, if it is in `folder`."""
    if not all(name.isidentifier() for name in module.split(".")):
        return []
    path = folder.joinpath(*module.split("."))
    return [file for file in (path.with_suffix(".py"), *sorted(path.rglob("*.py"))) if file.is_file()]
