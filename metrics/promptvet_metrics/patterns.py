r"""Runs users' regular expressions with limits on time and size, so that a bad pattern cannot hang a run.

The `regex` and `citations` metrics and JSON Schema validation use it. Patterns have the syntax of Python's `re`, but
run on the `regex` package, which has a timeout.

    >>> compile_pattern(r"T-\d{4}").findall("See T-1024.")
    ['T-1024']
"""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import regex

from promptvet_metrics.reasons import Reason, recognised
from promptvet_metrics.records import MAX_DEPTH, MetricError, quote

MAX_SECONDS = 1
# The most items in a pattern once repeats are expanded. `regex` compiles a{1000} to 1,000 items of up to 1 kB each.
MAX_SIZE = 100_000

# One token of a pattern: an escape, a character class, a count such as {2,5}, a comment, or any other character.
_TOKEN = re.compile(
    r"\\N\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(?:(?P<minimum>\d+)(?:,\d*)?|,\d*)\}|\(\?#[^)]*\)|.", re.DOTALL
)


class Pattern:
    """A compiled regular expression whose searches raise MetricError if their time runs out."""

    def __init__(self, text: str, ignore_case: bool = False) -> None:
        """Raises ValueError if the pattern is wrong or too large."""
        self.text = text
        self._compiled = _compile(text, ignore_case)
        self.groups: int = self._compiled.groups

    def search(self, text: str) -> Any:
        return self._timed(self._compiled.search, text)

    def findall(self, text: str) -> Any:
        return self._timed(self._compiled.findall, text)

    def _timed(self, method: Callable[..., Any], text: str) -> Any:
        try:
            # The limit is on the whole process's CPU time, so other threads must not run meanwhile.
            return method(text, timeout=MAX_SECONDS, concurrent=False)
        except TimeoutError:
            quoted = {"pattern": quote(self.text), "text": quote(text, 60)}
            raise MetricError(Reason("metric_error.pattern_timed_out", seconds=MAX_SECONDS, **quoted)) from None


def compile_pattern(text: str, ignore_case: bool = False) -> Pattern:
    """Returns a pattern for searching text in Unicode's composed form. Raises ValueError if it is wrong."""
    return Pattern(unicodedata.normalize("NFC", text), ignore_case)


@lru_cache(maxsize=64)
def _compile(text: str, ignore_case: bool) -> Any:
    _check_size(text)
    # To `regex`, braces such as {e} or {id} ask for a fuzzy match. To Python they are text.
    literal = _TOKEN.sub(lambda token: r"\{" if token[0] == "{" else token[0], text)
    try:
        # `regex` accepts more than Python's syntax, so `re` checks the pattern first.
        re.compile(text)
        return regex.compile(literal, regex.V0 | (regex.IGNORECASE if ignore_case else 0), cache_pattern=False)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(
            Reason("metric_option.not_a_pattern", pattern=quote(text), cause=recognised(str(error)))
        ) from None


def _check_size(text: str) -> None:
    """Raises ValueError if the pattern is nested too deeply, or too large once its repeats are expanded.

    Nested counts multiply: `(a{1000}){1000}` has about a million items.
    """
    sizes = [0]  # Of each group that is still open, outermost first.
    last_size = 0  # Of the item that a count would repeat.
    for token in _TOKEN.finditer(text):
        if token[0] == "(":
            sizes.append(0)
        elif token["minimum"]:
            # Twelve digits are past the limit already, and `int` refuses thousands of them.
            count = int(token["minimum"].lstrip("0")[:12] or 0)
            sizes[-1] += last_size * max(0, count - 1)
        else:
            closes_group = token[0] == ")" and len(sizes) > 1
            last_size = sizes.pop() + 1 if closes_group else 1
            sizes[-1] += last_size
        if len(sizes) > MAX_DEPTH + 1:
            raise ValueError(Reason("metric_option.pattern_too_deep", pattern=quote(text, 40), limit=MAX_DEPTH))
        if sizes[-1] > MAX_SIZE:
            raise ValueError(Reason("metric_option.pattern_too_large", pattern=quote(text, 40), limit=MAX_SIZE))
