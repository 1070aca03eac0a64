"""The command line. It parses arguments and prints, and leaves the work to the public API.

`app.py` and `commands.py` declare the commands. They import everything else late, so that `--help` starts quickly.
"""

from promptvet.cli import commands  # noqa: F401 (importing it adds its commands to the program)
from promptvet.cli.entry import main

__all__ = ["main"]
