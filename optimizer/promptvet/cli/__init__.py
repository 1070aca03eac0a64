"""The command line. It parses arguments and prints; `commands/` does the rest."""

from promptvet.cli.commands import main

__all__ = ["main"]
