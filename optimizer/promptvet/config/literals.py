"""Reads and replaces one string in a file of Python, YAML or JSON, and keeps the rest of the file byte for byte."""

from collections.abc import Iterable
from pathlib import Path


def read_literal(source: bytes, path: Path, key: str) -> str:
    """Returns the string that `key` names. Raises InputError if there is none, or it is not a literal."""
    raise NotImplementedError


def with_literal(source: bytes, path: Path, key: str, text: str) -> bytes:
    """Returns the file with `text` as the string that `key` names."""
    raise NotImplementedError


def expressions_in(source: bytes, path: Path, key: str) -> list[str]:
    """Returns an f-string's expressions as its text shows them, such as "{today}". Any other string has none."""
    raise NotImplementedError


def line_of(source: bytes, path: Path, key: str) -> int:
    """Returns the line on which the string starts."""
    raise NotImplementedError


def without_literals(source: bytes, path: Path, keys: Iterable[str]) -> bytes:
    """Returns the rest of the file, to be hashed. It is the same whatever texts `with_literal` has written there."""
    raise NotImplementedError
