"""Runs an agent that is a command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.config.files import write_files
from promptvet.config.prompts import prompt_file_text
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import excerpt, parse_reply
from promptvet.models.command import Program
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.records import as_text


class CommandTransport:
    """Runs a command once for each request, with the request as its input and the prompt's parts as files."""

    def __init__(self, command: Sequence[str], folder: Path, files: Mapping[str, str], timeout_seconds: float) -> None:
        """`files` names each prompt part's file. Raises ValueError if there is no such program."""
        self._program = Program(command, folder, timeout_seconds, "the agent")
        self._files = files

    def prepare(self) -> None:
        """Does nothing, as there is nothing to start ahead of a request."""

    def send(self, request: Any, case: Case) -> Any:
        """Returns the JSON that the command prints. Raises CaseError if it fails, hangs or prints anything else."""
        with TemporaryDirectory(ignore_cleanup_errors=True) as prompts:
            parts = request["prompts"]
            write_files(
                {Path(prompts, file): prompt_file_text(parts[part], file) for part, file in self._files.items()}
            )
            result = self._program.run(as_text(request) + "\n", {"PROMPTVET_PROMPT_DIR": prompts})
        log = result.stderr.strip()
        if result.status is None:
            no_reply = Notice("error.no_reply", seconds=self._program.timeout_seconds)
            raise CaseError(Notice("error.with_log", cause=no_reply, log=excerpt(result.stderr)) if log else no_reply)
        if result.status:
            said = excerpt(log or result.stdout) or "no message"
            raise CaseError(f"the agent exited with code {result.status}: {said}")
        advice = "Print logs to standard error"
        if log:
            advice += f", where it said: {excerpt(result.stderr)}"
        return parse_reply(result.stdout, advice)

    def close(self) -> None:
        """Ends every run of the command that is under way."""
        self._program.close()
