"""Runs git."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from promptvet.errors import InputError


@dataclass(frozen=True)
class Git:
    """A command that fails raises InputError about `option`, with `why` or else git's own words."""

    folder: Path
    option: str

    def text(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> str:
        return os.fsdecode(self.run(*arguments, why=why, text=text, env=env)).strip()

    def run(self, *arguments: str, why: str = "", text: str = "", env: Mapping[str, str] = {}) -> bytes:
        try:
            command = ["git", "-c", f"core.hooksPath={os.devnull}", *arguments]
            done = subprocess.run(
                command, cwd=self.folder, input=text.encode(), env={**os.environ, **env}, capture_output=True
            )
        except FileNotFoundError:
            raise InputError(f"{self.option}: git is not installed. Install it, or leave that option out.") from None
        if done.returncode:
            raise InputError(f"{self.option}: {why or done.stderr.decode(errors='replace').strip().rstrip('.')}.")
        return done.stdout
