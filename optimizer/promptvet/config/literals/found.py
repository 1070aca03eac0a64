"""What a reader finds under each key of a file: a string literal, or the reason why the value there is none."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# Characters that are written as escapes, since an editor or a parser would drop them or take them for a line's end.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]")
# Where the file's style is to wrap a long text, it is wrapped at about this many characters.
WRAP_CHARS = 80


class Literal(NamedTuple):
    """A string whose value is `text`, and whose source runs from `start` to `end` in the file's characters.

    Attributes:
        spellings: Yields sources that may stand for a new text in this place, the most natural first.
        expressions: Those of an f-string, as its text shows them.
        comment: A YAML comment between `start` and `end`, which every spelling keeps.
        parentheses: The start and end of any parentheses that hold only this string.
        is_description: It describes a field of a pydantic model or a DSPy signature.
    """

    text: str
    line: int
    start: int
    end: int
    spellings: Callable[[str], Iterator[str]]
    expressions: tuple[str, ...] = ()
    comment: str = ""
    parentheses: tuple[int, int] | None = None
    is_description: bool = False


class Refusal(NamedTuple):
    """A value that cannot be tuned. `why` follows the key in an error, and gives the cause and the fix."""

    line: int
    why: str


# Each time that a key is set. "a.*" stands for every key under "a" that has no entry of its own.
Found = dict[str, list[Literal | Refusal]]
