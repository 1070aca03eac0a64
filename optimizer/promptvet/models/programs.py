"""Runs a user's program once for each call, with text on its input and the reply on its output."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from promptvet.errors import EvaluationError
from promptvet.files.text import write_files
from promptvet_metrics.processes import kill_tree


def find_program(name: str, folder: Path) -> str:
    """A name with a folder in it is relative to the experiment. Raises ValueError."""
    if not (found := shutil.which(folder.resolve() / name if Path(name).name != name else name)):
        raise ValueError(f'"{name}" is no program that can be run. Install it, or for a file of yours write ./{name}')
    return str(found)


@dataclass(frozen=True)
class Ended:
    """`status` is None if the program was stopped at its time limit."""

    status: int | None
    out: str
    err: str


class Program:
    def __init__(self, command: Sequence[str], folder: Path, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._command = [find_program(command[0], folder), *command[1:]]
        self._folder = folder
        self._running: set[subprocess.Popen[bytes]] = set()

    def run(self, text: str, variables: Mapping[str, str] = {}) -> Ended:
        """Its streams are files, since a pipe would stay open as long as any child of the program lives."""
        with TemporaryDirectory(ignore_cleanup_errors=True) as name:
            scratch = Path(name)
            write_files({scratch / "in": text})
            status = self._wait(self._start(scratch, variables))
            out, err = ((scratch / each).read_text("utf-8-sig", errors="replace") for each in ("out", "err"))
        return Ended(status, out, err)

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

    def _wait(self, process: "subprocess.Popen[bytes]") -> int | None:
        self._running.add(process)
        try:
            return process.wait(self.timeout_seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            kill_tree(process)
            process.wait()
            self._running.discard(process)
