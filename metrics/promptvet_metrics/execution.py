"""The `code-runs` metric. It is no sandbox: the code can do whatever the user can."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.text import code_blocks
from promptvet_metrics.values import as_text, from_cell, quote


def kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """For a process started with `start_new_session`. Where there are no process groups, its children live on."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


ERROR_BYTES = 4000
FINISHED = "the checks have run"


@dataclass(frozen=True)
class CodeLanguage:
    """`as_library` runs the file with its main block skipped. `finish` writes FINISHED to standard error."""

    program: str
    file: str
    tags: tuple[str, ...]
    as_script: tuple[str, ...]
    as_library: tuple[str, ...]
    finish: str


LANGUAGES = {
    "python": CodeLanguage(
        sys.executable,
        "main.py",
        ("python", "python3", "py"),
        ("-I", "-X", "utf8", "main.py"),
        ("-I", "-X", "utf8", "-c", "import runpy; runpy.run_path('main.py')"),
        f"__import__('os').write(2, b'{FINISHED}')",
    ),
    "javascript": CodeLanguage(
        "node",
        "main.js",
        ("javascript", "js", "node"),
        ("main.js",),
        ("-e", "import('./main.js')"),
        f";console.error('{FINISHED}')",
    ),
}


class CodeRuns(ValueMetric, frozen=True):
    """`value` is code to run after the output's own, such as assertions."""

    yes_or_no: ClassVar[bool] = True

    value: str | list[str] | None = None
    allow_execution: bool = False
    language: Literal["python", "javascript"] = "python"
    timeout_s: float = Field(default=5, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_can_run(self) -> Self:
        if not self.allow_execution:
            raise ValueError("code-runs runs the model's code with no sandbox. To accept that: `allow_execution: true`")
        if not shutil.which(program := LANGUAGES[self.language].program):
            raise ValueError(f"{program} is not on the PATH. Install it")
        return self

    def prepare(self, value: Any) -> str:
        lines = from_cell(value) or []
        return "\n".join(map(as_text, lines if isinstance(lines, list) else [lines]))

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        text, language, checks = as_text(target), LANGUAGES[self.language], self.wanted(case)
        blocks = [each for each in code_blocks(text) if not each[1].startswith(">>>")] or [("", text.strip())]
        # A block with no language beside one that has it is usually the program's output.
        named = [code for tag, code in blocks if tag in language.tags]
        code = "\n".join(named or [code for tag, code in blocks if not tag])
        if not code.strip():
            return Score(0, f"holds no {self.language} code")
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return self._run(f"{code}\n{checks}\n{language.finish}\n" if checks else code, bool(checks), Path(folder))

    def _run(self, code: str, has_checks: bool, folder: Path) -> Score:
        language = LANGUAGES[self.language]
        arguments = language.as_library if has_checks else language.as_script
        (folder / language.file).write_bytes(code.encode(errors="replace"))
        # A file, since a pipe would stay open as long as any child of the code lives.
        with TemporaryFile() as errors:
            process = subprocess.Popen(
                [shutil.which(language.program) or language.program, *arguments],
                cwd=folder,
                env={},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
            try:
                status = process.wait(self.timeout_s)
            except subprocess.TimeoutExpired:
                return Score(0, f"the code did not end in {self.timeout_s:g} s")
            finally:
                kill_tree(process)
                process.wait()
            errors.seek(max(0, errors.seek(0, 2) - ERROR_BYTES))
            lines = errors.read().decode(errors="replace").replace(str(folder), ".").strip().splitlines()
        if not status and has_checks and FINISHED not in "".join(lines):
            return Score(0, "the code exits before the checks have run")
        if not status:
            return Score(1, "the code runs")
        cause = [line for line in lines if "Error" in line] or lines or ["no message"]
        return Score(0, f"the code exits with status {status}: {quote(cause[-1], 300)}")
