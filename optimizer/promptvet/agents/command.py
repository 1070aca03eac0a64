"""The `command` agent: a process for each call, with the request on its input and the reply on its output."""

import os
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.agents.protocol import parse_body, tail
from promptvet.errors import CaseError, EvaluationError
from promptvet.files.limits import MOST_FILE_BYTES, MOST_REPLY_BYTES, too_large
from promptvet.files.text import write_files
from promptvet.prompts.forms import write_prompt
from promptvet_metrics.processes import kill_tree
from promptvet_metrics.values import as_text

SIZE_CHECK_SECONDS = 0.2
LOG_END_BYTES = 20_000


def find_program(name: str, folder: Path) -> str:
    """A name with a folder in it is relative to the experiment. Raises ValueError."""
    if not (found := shutil.which(folder.resolve() / name if Path(name).name != name else name)):
        raise ValueError(f'"{name}" is no program that can be run. Install it, or for a file of yours write ./{name}')
    return str(found)


class CommandTransport:
    def __init__(self, command: Sequence[str], folder: Path, files: Mapping[str, str], timeout_seconds: float) -> None:
        """`files` names each prompt part's file."""
        self._command = [find_program(command[0], folder), *command[1:]]
        self._folder = folder
        self._files = files
        self._timeout_seconds = timeout_seconds
        self._running: set[subprocess.Popen[bytes]] = set()

    def prepare(self) -> None:
        pass

    def send(self, request: Any) -> Any:
        with TemporaryDirectory(ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            (prompts := scratch / "prompts").mkdir()
            texts = {prompts / file: write_prompt(request["prompts"][part], file) for part, file in self._files.items()}
            write_files(texts | {scratch / "in": as_text(request) + "\n"})
            status = self._run(scratch)
            _check_size(scratch)
            out, err = (scratch / "out").read_text("utf-8-sig", errors="replace"), _ends(scratch / "err")
        if status is None:
            limit = f"no reply in {self._timeout_seconds:g} s (`run.timeout_s`)"
            raise CaseError(f"the agent timed out: {limit}{err.strip() and f'. It said: {tail(err)}'}")
        if status:
            raise CaseError(f"the agent exited with code {status}: {tail(err.strip() or out) or 'no message'}")
        return parse_body(out, f"Print logs to standard error{err.strip() and f', where it said: {tail(err)}'}")

    def _run(self, scratch: Path) -> int | None:
        """Its streams are files, since a pipe would stay open as long as any child of the agent lives."""
        environment = os.environ | {"PROMPTVET_PROMPT_DIR": str(scratch / "prompts")}
        with (
            (scratch / "in").open("rb") as stdin,
            (scratch / "out").open("wb") as out,
            (scratch / "err").open("wb") as err,
        ):
            try:
                process = subprocess.Popen(
                    self._command,
                    cwd=self._folder,
                    env=environment,
                    stdin=stdin,
                    stdout=out,
                    stderr=err,
                    start_new_session=True,
                )
            except OSError as error:
                raise EvaluationError(
                    f"{self._command[0]} cannot be started: {error.strerror}. Check that file."
                ) from None
        self._running.add(process)
        try:
            deadline = time.monotonic() + self._timeout_seconds
            while (seconds_left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(seconds_left, SIZE_CHECK_SECONDS))
                _check_size(scratch)
            return None
        finally:
            kill_tree(process)
            process.wait()
            self._running.discard(process)

    def close(self) -> None:
        for process in list(self._running):
            kill_tree(process)


def _check_size(scratch: Path) -> None:
    if (scratch / "out").stat().st_size > MOST_REPLY_BYTES:
        raise too_large("the agent's reply")
    if (scratch / "err").stat().st_size > MOST_FILE_BYTES:
        raise CaseError(f"the agent wrote over {MOST_FILE_BYTES:,} bytes to standard error. Log less", answered=True)


def _ends(log: Path) -> str:
    """Only the start and the end of a long log are ever shown."""
    with log.open("rb") as file:
        start = file.read(LOG_END_BYTES)
        file.seek(max(len(start), log.stat().st_size - LOG_END_BYTES))
        return (start + file.read(LOG_END_BYTES)).decode("utf-8-sig", errors="replace")
