"""The `command` agent: a process for each call, with the request on its input and the reply on its output."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.agents.protocol import parse_body, tail
from promptvet.errors import CaseError
from promptvet.files.text import write_files
from promptvet.models.programs import Program
from promptvet.prompts.forms import write_prompt
from promptvet_metrics.values import as_text


class CommandTransport:
    def __init__(self, command: Sequence[str], folder: Path, files: Mapping[str, str], timeout_seconds: float) -> None:
        """`files` names each prompt part's file."""
        self._program = Program(command, folder, timeout_seconds, "the agent")
        self._files = files

    def prepare(self) -> None:
        pass

    def send(self, request: Any) -> Any:
        with TemporaryDirectory(ignore_cleanup_errors=True) as prompts:
            parts = request["prompts"]
            write_files({Path(prompts, file): write_prompt(parts[part], file) for part, file in self._files.items()})
            status, out, err = self._program.run(as_text(request) + "\n", {"PROMPTVET_PROMPT_DIR": prompts})
        if status is None:
            limit = f"no reply in {self._program.timeout_seconds:g} s (`run.timeout_s`)"
            raise CaseError(f"the agent timed out: {limit}{err.strip() and f'. It said: {tail(err)}'}")
        if status:
            raise CaseError(f"the agent exited with code {status}: {tail(err.strip() or out) or 'no message'}")
        return parse_body(out, f"Print logs to standard error{err.strip() and f', where it said: {tail(err)}'}")

    def close(self) -> None:
        self._program.close()
