"""A user's regular expressions: Python's syntax, with limits on their size and on the time that they may take."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex

from promptvet_metrics.records import MetricError
from promptvet_metrics.values import MOST_DEPTH, quote

MOST_SECONDS = 1
# `regex` writes out the repeats that a count demands, at up to a kilobyte each.
MOST_SIZE = 100_000

_PIECE = re.compile(
    r"\\N\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(?:(?P<least>\d+)(?:,\d*)?|,\d*)\}|\(\?#[^)]*\)|.", re.DOTALL
)


class Pattern:
    def __init__(self, text: str, ignore_case: bool = False) -> None:
        """Raises ValueError if the pattern is wrong or too large."""
        self.text = text
        self._compiled = _compile(text, ignore_case)
        self.groups: int = self._compiled.groups

    def search(self, text: str) -> Any:
        """The first match, or None. Raises MetricError if the time runs out, as `findall` does."""
        return self._timed(self._compiled.search, text)

    def findall(self, text: str) -> Any:
        return self._timed(self._compiled.findall, text)

    def _timed(self, method: Callable[..., Any], text: str) -> Any:
        try:
            # The limit is on the whole process's CPU time, so other threads must not run meanwhile.
            return method(text, timeout=MOST_SECONDS, concurrent=False)
        except TimeoutError:
            raise MetricError(
                f"the pattern {quote(self.text)} timed out after {MOST_SECONDS} s on {quote(text, 60)}. "
                "Simplify it: the usual cause is a repeat inside a repeat, such as (a+)+"
            ) from None


def compile_pattern(text: str, ignore_case: bool = False) -> Pattern:
    """For text that is compared in Unicode's composed form."""
    return Pattern(unicodedata.normalize("NFC", text), ignore_case)


@lru_cache(maxsize=64)
def _compile(text: str, ignore_case: bool) -> Any:
    _check_size(text)
    # To `regex`, braces such as {e} or {id} ask for a fuzzy match. To Python they are text.
    literal = _PIECE.sub(lambda piece: r"\{" if piece[0] == "{" else piece[0], text)
    try:
        re.compile(text)
        return regex.compile(literal, regex.V0 | (regex.IGNORECASE if ignore_case else 0), cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{quote(text)} is not a regular expression: {error}. Correct it") from None


def _check_size(text: str) -> None:
    sizes, last = [0], 0
    for piece in _PIECE.finditer(text):
        if piece[0] == "(":
            sizes.append(0)
        elif piece["least"]:
            sizes[-1] += last * max(0, int(piece["least"].lstrip("0")[:12] or 0) - 1)
        else:
            last = sizes.pop() + 1 if piece[0] == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
        if len(sizes) > MOST_DEPTH + 1:
            raise ValueError(f"the pattern {quote(text, 40)} is nested over {MOST_DEPTH} deep. Flatten it")
        if sizes[-1] > MOST_SIZE:
            raise ValueError(
                f"the pattern {quote(text, 40)} has over {MOST_SIZE:,} items once its repeats are written out. "
                "Shorten it, or lower its counts"
            )
