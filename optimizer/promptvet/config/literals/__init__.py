"""Reads and replaces one string in a file of Python, YAML or JSON, and keeps the rest of the file byte for byte.

`python.py` and `yaml_json.py` each find a file's strings, and offer ways to spell a new text in the place of one. The
first spelling that reads back exactly, and disturbs nothing around it, is the one that is written.
"""

import io
import re
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from promptvet.config.literals.found import Found, Literal, Refusal
from promptvet.config.literals.yaml_json import find_in_json, find_in_yaml
from promptvet.errors import InputError, some
from promptvet.notices import Notice

SUFFIXES = (".py", ".yaml", ".yml", ".json")
# A search asks about the same few files for every candidate.
MAX_CACHED_FILES = 64


def read_literal(source: bytes, path: Path, key: str) -> str:
    """Returns the string that `key` names. Raises InputError if there is none, or it is not a literal."""
    return _literal(source, path, key).text


def literals_in(source: bytes, path: Path) -> dict[str, Literal]:
    """Returns every string that a key can name, in the file's order."""
    found = _parse(source, path).found
    return {key: first for key, (first, *others) in found.items() if isinstance(first, Literal) and not others}


def with_literal(source: bytes, path: Path, key: str, text: str) -> bytes:
    """Returns the file with `text` as the string that `key` names."""
    old = _literal(source, path, key)
    if text == old.text:
        return source
    file = _parse(source, path)
    before, after = file.code[: old.start], file.code[old.end :]
    head = source[: len(before.encode(file.encoding))]
    encoding = file.encoding.removesuffix("-sig")
    tail = source[len(source) - len(after.encode(encoding)) :]
    for spelling in old.spellings(text):
        written = head + spelling.replace("\n", file.newline).encode(encoding, "backslashreplace") + tail
        with suppress(InputError):
            new = _literal(written, path, key)
            code = _parse(written, path).code
            if new.text == text and (code[: new.start], new.comment, code[new.end :]) == (before, old.comment, after):
                return written
    raise InputError(Notice("literal.cannot_hold", path=path, line=old.line, key=key))


def expressions_in(source: bytes, path: Path, key: str) -> list[str]:
    """Returns an f-string's expressions as its text shows them, such as "{today}". Any other string has none."""
    return list(_literal(source, path, key).expressions)


def without_literals(source: bytes, path: Path, keys: Iterable[str]) -> bytes:
    """Returns the rest of the file, to be hashed. It is the same whatever texts `with_literal` has written there.

    An f-string's expressions are code, so they count as part of the rest.
    """
    literals = {literal.start: literal for literal in (_literal(source, path, key) for key in keys)}
    if not literals:
        return source
    code = _parse(source, path).code
    for _, literal in sorted(literals.items(), reverse=True):
        start, end = literal.parentheses or (literal.start, literal.end)
        code = "\0".join([code[:start], *sorted(literal.expressions), literal.comment + code[end:]])
    return code.encode()


class _File(NamedTuple):
    code: str
    encoding: str
    newline: str
    found: Found


@lru_cache(MAX_CACHED_FILES)
def _parse(source: bytes, path: Path) -> _File:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(Notice("literal.wrong_file_type", path=path))
    code, encoding = source_code(source, path)
    if suffix == ".py":
        # Imported late, since libcst is slow to load.
        from promptvet.config.literals.python import find_in_python

        found = find_in_python(code, path)
    else:
        found = find_in_json(code, path) if suffix == ".json" else find_in_yaml(code, path)
    newline = re.search(r"\r\n?|\n", code)
    return _File(code, encoding, newline[0] if newline else "\n", found)


def source_code(source: bytes, path: Path) -> tuple[str, str]:
    """Returns a file's text, with its line ends as they are, and its encoding. Only Python can declare one."""
    first_lines = source if path.suffix.lower() == ".py" else source[:3].decode(errors="ignore").encode()
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(first_lines).readline)
        return source.decode(encoding), encoding
    except (SyntaxError, UnicodeError, LookupError):
        raise InputError(Notice("literal.not_utf8", path=path)) from None


def _literal(source: bytes, path: Path, key: str) -> Literal:
    found = _parse(source, path).found
    name = key if key in found else re.sub(r"\[(\d+)\]", r".\1", key).removeprefix(".")
    parents = [f"{name[: dot.start()]}.*" for dot in re.finditer(r"\.", name)]
    values = next((found[known] for known in (name, *reversed(parents)) if known in found), None)
    if not values:
        raise InputError(
            Notice("literal.unknown", path=path, key=key, advice=_suggestion(key, list(literals_in(source, path))))
        )
    first, *others = values
    if others:
        raise InputError(Notice("literal.set_twice", path=path, line=others[0].line, key=key, first=first.line))
    if isinstance(first, Refusal):
        raise InputError(Notice("literal.refused", path=path, line=first.line, key=key, why=first.why))
    return first


def _suggestion(key: str, names: list[str]) -> str:
    if close := [name for name in names if f".{name}".casefold().endswith(f".{key}".casefold())] or get_close_matches(
        key, names, n=1
    ):
        return Notice("input.did_you_mean", name=close[0])
    return Notice("literal.strings", names=some(names) or Notice("input.none"))
