"""The metrics that run code: `code-runs` for the code in an answer, and `command` for an agent's workspace.

    runs: {type: code-runs, allow_execution: true, value: "assert add(1, 2) == 3"}
    tests: {type: command, value: [pytest, -q], files: "{{tests}}"}

`code-runs` runs the code and the user's checks in a subprocess, with a temporary folder, an empty environment and a
time limit. Neither metric is a sandbox: the code can do whatever the user can.
"""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, ValueMetric
from promptvet_metrics.processes import Processes
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import (
    Case,
    Score,
    Transcript,
    as_text,
    digest,
    excerpt,
    fields_in,
    fill,
    from_cell,
    wrap_in_list,
)
from promptvet_metrics.text import code_blocks

MAX_STDERR_BYTES = 4000
# Written to standard error after the checks. Without it, code that exits with 0 before the checks would pass.
END_MARKER = "the checks have run"
# The key of a transcript's `data` that holds the result of each `command` metric.
COMMAND_RESULTS = "commands"


@dataclass(frozen=True)
class CodeLanguage:
    """How to run one language's code.

    Attributes:
        program: The interpreter.
        file: The name of the file that the code is saved in.
        tags: The language's names on a Markdown code fence.
        as_script: The interpreter's arguments for running the file.
        as_library: The arguments for running it with its main block skipped, used when there are checks.
        finish: A line of code that writes END_MARKER to standard error.
    """

    program: str
    file: str
    tags: tuple[str, ...]
    as_script: tuple[str, ...]
    as_library: tuple[str, ...]
    finish: str


LANGUAGES = {
    "python": CodeLanguage(
        program=sys.executable,
        file="main.py",
        tags=("python", "python3", "py"),
        as_script=("-I", "-X", "utf8", "main.py"),
        as_library=("-I", "-X", "utf8", "-c", "import runpy; runpy.run_path('main.py')"),
        finish=f"__import__('os').write(2, b'{END_MARKER}')",
    ),
    "javascript": CodeLanguage(
        program="node",
        file="main.js",
        tags=("javascript", "js", "node"),
        as_script=("main.js",),
        as_library=("-e", "import('./main.js')"),
        finish=f";console.error('{END_MARKER}')",
    ),
}


class CodeRuns(ValueMetric, frozen=True):
    """`code-runs`: whether the output's fenced code, or else all of it, runs and exits 0.

    Attributes:
        value: Test code that must then run to its end. The output's own main block is skipped.
        allow_execution: Must be true, as the code runs with no sandbox.
        language: `python` or `javascript`.
        timeout_s: The seconds allowed.
    """

    yes_or_no: ClassVar[bool] = True

    value: str | list[str] | None = None
    allow_execution: bool = False
    language: Literal["python", "javascript"] = "python"
    timeout_s: float = Field(default=5, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_can_run(self) -> Self:
        if not self.allow_execution:
            raise ValueError(Reason("metric_option.no_sandbox"))
        if not shutil.which(program := LANGUAGES[self.language].program):
            raise ValueError(Reason("metric_option.no_program", program=program))
        return self

    def prepare(self, value: Any) -> str:
        """Returns the checks as one text, which is empty if there are none."""
        lines = from_cell(value) or []
        return "\n".join(map(as_text, wrap_in_list(lines)))

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        checks = self.wanted(case)
        code = self._code_in(as_text(target))
        if not code.strip():
            return Score(0, Reason("metric.no_code", language=self.language))
        if checks:
            code = f"{code}\n{checks}\n{LANGUAGES[self.language].finish}\n"
        try:
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                status, stderr = self._run(code, has_checks=bool(checks), folder=Path(folder))
        except subprocess.TimeoutExpired:
            return Score(0, Reason("metric.code_timed_out", seconds=self.timeout_s))
        if status:
            return Score(0, _failure(status, stderr))
        if checks and END_MARKER not in "".join(stderr):
            return Score(0, Reason("metric.code_exits_early"))
        return Score(1, Reason("metric.code_runs"))

    def _code_in(self, text: str) -> str:
        """Returns the code in a reply's fenced blocks, or the whole reply if it has none. Skips `>>>` sessions."""
        blocks = [(tag, code) for tag, code in code_blocks(text) if not code.startswith(">>>")]
        if not blocks:
            return text.strip()
        tagged = [code for tag, code in blocks if tag in LANGUAGES[self.language].tags]
        untagged = [code for tag, code in blocks if not tag]
        # When some blocks name the language, an untagged block is usually the program's output.
        return "\n".join(tagged or untagged)

    def _run(self, code: str, has_checks: bool, folder: Path) -> tuple[int, list[str]]:
        """Runs the code, and returns its exit status and the last lines of its stderr. Raises TimeoutExpired."""
        language = LANGUAGES[self.language]
        arguments = language.as_library if has_checks else language.as_script
        (folder / language.file).write_bytes(code.encode(errors="replace"))
        # Standard error goes to a file, since a pipe would stay open as long as any child of the code lives.
        with TemporaryFile() as errors:
            processes = Processes()
            process = processes.start(
                [shutil.which(language.program) or language.program, *arguments],
                cwd=folder,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )
            try:
                status = process.wait(self.timeout_s)
            finally:
                processes.end(process)
            size = errors.seek(0, os.SEEK_END)
            errors.seek(max(0, size - MAX_STDERR_BYTES))
            stderr = errors.read().decode(errors="replace")
        return status, stderr.replace(str(folder), ".").strip().splitlines()


def _failure(status: int, stderr: list[str]) -> Reason:
    """Returns why the code failed: the last line that names an error, or else the last line."""
    if not stderr:
        return Reason("metric.code_fails_silently", status=status)
    lines = [line for line in stderr if "Error" in line] or stderr
    return Reason("metric.code_fails", status=status, message=excerpt(lines[-1], 300))


class Command(Metric, frozen=True):
    """`command`: whether a program exits 0 in the workspace that the agent has left.

    Attributes:
        value: The program and its arguments.
        files: A folder that is first copied over the workspace.
        timeout_s: The seconds allowed.
    """

    # Whoever runs the agent runs the command too, while the workspace exists, and stores the result with the reply:
    #     data[COMMAND_RESULTS][metric.key(case)] = {"status": 1, "output": "...", "timed_out": False}
    # So a cached reply scores the same. `status` is None if the command did not start, or did not end.

    yes_or_no: ClassVar[bool] = True

    value: list[str] = Field(min_length=1)
    files: str | None = Field(default=None, min_length=1)
    timeout_s: float = Field(default=300, gt=0, allow_inf_nan=False)
    _folder: Path = PrivateAttr()

    @field_validator("value", mode="before", json_schema_input_type=list[str | float | bool] | str)
    @classmethod
    def _as_words(cls, value: Any) -> Any:
        if isinstance(value, list):
            return [as_text(word) if isinstance(word, int | float) else word for word in value]
        return shlex.split(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_target(self, info: ValidationInfo) -> Self:
        self._folder = (info.context or {}).get("folder", Path())
        if self.of != "output" or self.per != "turn":
            raise ValueError(Reason("metric_option.command_target"))
        return self

    def fields(self) -> list[str]:
        return fields_in([self.value, self.files])

    @property
    def folder(self) -> Path:
        """The folder that `files` is relative to."""
        return self._folder

    def words(self, case: Case) -> list[str]:
        """Returns the program and its arguments for a case."""
        return [as_text(word) for word in fill(self.value, case)]

    def key(self, case: Case) -> str:
        """Returns the name that this metric's result is stored under."""
        return digest([self.words(case), fill(self.files, case), float(self.timeout_s)])

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Scores the stored result, whatever the agent printed. A command that did not end fails even with `not-`."""
        if not self.applies(case):
            return None
        result = transcript.data.get(COMMAND_RESULTS, {}).get(self.key(case))
        if not result:
            return Score(0, Reason("metric.command_not_run"))
        status, output = result["status"], result["output"]
        if result["timed_out"]:
            reason = Reason("metric.command_timed_out", seconds=self.timeout_s)
        elif status is None:
            reason = Reason("metric.command_not_run")
        else:
            reason = Reason("metric.command_exits", status=status)
        if status is not None and (status == 0) != self.inverted:
            return Score(1, reason)
        return Score(0, Reason("metric.command_output", outcome=reason, output=output) if output else reason)
