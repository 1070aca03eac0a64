"""The command line. It parses arguments and prints; `commands/` does the rest."""

from promptvet.cli.app import main

__all__ = ["main"]
