"""The program's entry: it runs a command, and only then waits for MLflow."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from promptvet.cli import commands
from promptvet.cli.shared import watching
from promptvet.tracking.afterwards import putting_off_waits

# A run keeps every outcome, and each collection stops all threads to walk them. Python's default is a few hundred.
ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    with putting_off_waits(for_a_script="--json" in sys.argv) as waits:
        try:
            commands.main()
        except SystemExit:
            if waits:
                _wait(waits)
            raise


def _wait(waits: Sequence[Callable[[], None]]) -> None:
    """Ctrl-C ends the wait and keeps the exit code. MLflow's process goes on alone."""
    sys.stdout.flush()
    with suppress(KeyboardInterrupt), watching():
        for wait in waits:
            wait()
