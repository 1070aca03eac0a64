"""A `command` model, and how a user's program is run once for each call."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from promptvet.config.agent_settings import Model
from promptvet.config.files import MOST_FILE_BYTES, MOST_REPLY_BYTES, too_large, write_files
from promptvet.errors import CaseError, EvaluationError, TimedOut
from promptvet.models.apis.protocol import parts_of, text_of, warn_once
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.execution import kill_tree
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import one_line

SIZE_CHECK_SECONDS = 0.2
LOG_END_BYTES = 20_000


def find_program(name: str, folder: Path) -> str:
    """A name with a folder in it is relative to the experiment. Raises ValueError."""
    if not (found := shutil.which(folder.resolve() / name if Path(name).name != name else name)):
        raise ValueError(f'"{name}" is no program that can be run. Install it, or for a file of yours write ./{name}')
    return str(found)


class Ended(NamedTuple):
    """`status` is None if the program was stopped at its time limit."""

    status: int | None
    out: str
    err: str


class Program:
    def __init__(self, command: Sequence[str], folder: Path, timeout_seconds: float, who: str) -> None:
        """`who` is what errors call it."""
        self._who = who
        self.timeout_seconds = timeout_seconds
        self._command = [find_program(command[0], folder), *command[1:]]
        self._folder = folder
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, text: str, variables: Mapping[str, str] = {}) -> Ended:
        """Its streams are files, since a pipe would stay open as long as any child of the program lives."""
        with TemporaryDirectory(ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            write_files({scratch / "in": text})
            status = self._wait(self._start(scratch, variables), scratch)
            self._check_size(scratch)
            return Ended(status, (scratch / "out").read_text("utf-8-sig", errors="replace"), _ends(scratch / "err"))

    def close(self) -> None:
        for process in list(self._running):
            kill_tree(process)

    def _start(self, scratch: Path, variables: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        with (
            (scratch / "in").open("rb") as stdin,
            (scratch / "out").open("wb") as out,
            (scratch / "err").open("wb") as err,
        ):
            try:
                return subprocess.Popen(
                    self._command,
                    cwd=self._folder,
                    env={**os.environ, **variables},
                    stdin=stdin,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                raise EvaluationError(
                    f"{self._command[0]} cannot be started: {error.strerror}. Check that file."
                ) from None

    def _wait(self, process: "subprocess.Popen[bytes]", scratch: Path) -> int | None:
        self._running.add(process)
        try:
            deadline = time.monotonic() + self.timeout_seconds
            while (seconds_left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(seconds_left, SIZE_CHECK_SECONDS))
                self._check_size(scratch)
            return None
        finally:
            kill_tree(process)
            process.wait()
            self._running.discard(process)

    def _check_size(self, scratch: Path) -> None:
        if (scratch / "out").stat().st_size > MOST_REPLY_BYTES:
            raise too_large(f"{self._who}'s reply")
        if (scratch / "err").stat().st_size > MOST_FILE_BYTES:
            why = f"{self._who} wrote over {MOST_FILE_BYTES:,} bytes to standard error. Log less"
            raise CaseError(why, answered=True)


def _ends(log: Path) -> str:
    """Only the start and the end of a long log are ever shown."""
    with log.open("rb") as file:
        start = file.read(LOG_END_BYTES)
        file.seek(max(len(start), log.stat().st_size - LOG_END_BYTES))
        return (start + file.read(LOG_END_BYTES)).decode("utf-8-sig", errors="replace")


SHOWN_CHARS = 400
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def command_obstacles(model: Model, params: Collection[str], folder: Path) -> Iterator[str]:
    try:
        find_program(model.command[0], folder)
    except ValueError as error:
        yield f"{error}."
    if "tools" in params:
        yield "a `command` model reads and writes only text, so it cannot call tools. Test a served model instead."


def as_plain_text(messages: list[Message]) -> str:
    """A lone message is sent bare. Several each get their role on a line above."""
    if kinds := {part.get("type", "text") for each in messages for part in parts_of(each)} - {"text"}:
        raise CaseError(f"a `command` model reads only text, and the request has a part of type {min(kinds)}")
    texts = ["\n".join(filter(None, [text_of(each), *map(str, calls_in([each]))])) for each in messages]
    if len(messages) == 1:
        return texts[0] + "\n"
    return "\n".join(f"{each['role'].capitalize()}:\n{text}\n" for each, text in zip(messages, texts, strict=True))


class CommandModel:
    def __init__(self, model: Model, folder: Path, timeout_seconds: float) -> None:
        self._name = model.name
        try:
            self._program = Program(model.command, folder, timeout_seconds, "the command")
        except ValueError as error:
            raise EvaluationError(f"{error}.") from None

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """A run that fails may have been billed, and is no fault of the prompt."""
        if params:
            warn_once(Notice("warning.command_params", command=self._name, params=", ".join(params)))
        ended = self._program.run(as_plain_text(messages))
        reply, log = (_COLOUR.sub("", each).strip() for each in (ended.out, ended.err))
        if reply and ended.status == 0:
            return Transcript(reply)
        said = log or reply
        said = f". It said: {one_line(said[-SHOWN_CHARS:])}" if said else ""
        if ended.status is None:
            raise TimedOut(f"the command did not end in {self._program.timeout_seconds:g} s{said}")
        what = f"exited with code {ended.status}" if ended.status else "printed no reply"
        raise CaseError(f"the command {what}{said}", outage=True, answered=True)

    def close(self) -> None:
        self._program.close()
