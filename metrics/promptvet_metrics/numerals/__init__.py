"""Finds the numbers in a text, however they are written: 1,280.00, \\frac{3}{4}, 1.2万, 三百二十八, forty-two.

Each step rewrites one kind of spelling in plain figures, and the last one reads those.
"""

import re
from decimal import Decimal
from enum import IntEnum

from promptvet_metrics.numerals import chinese, english, latex, separators
from promptvet_metrics.numerals.figures import CURRENCY, FIGURE


class Lone(IntEnum):
    """Which number words count when they stand alone, with no unit after them. The value is the least that does."""

    ALL = 0
    ABOVE_ONE = 2
    NONE = 11


_NARROW = str.maketrans("０１２３４５６７８９．％＄￥￡－−–﹣‐‑", "0123456789.%$¥£------")
# Straight after an amount, a hyphen makes a range: 3-5, 10%-20%, 3元-5元.
_MINUS = r"(?<![\dA-Za-z)%-])(?<!\d[元块天年月日号个岁度米℃])-"
# 负 also counts lost games, and ends words.
_MINUS_WORD = r"(?:(?<![\d胜正担抱欺辜])[负負]的?|零下|\b[Nn]egative|(?<!\d )\b[Mm]inus) ?"
_SIGNED = re.compile(rf"((?:{_MINUS}|{_MINUS_WORD})(?:{CURRENCY} ?)?)?({FIGURE})")
_EMPHASIS = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")


def numbers_in(text: str, lone: Lone = Lone.NONE, *, apart: bool = False) -> list[Decimal]:
    """In order. With `apart`, what could be one number or several is several: 42，399, a fraction, a power."""
    text = latex.as_plain(_EMPHASIS.sub("", separators.with_narrow_commas(text)).translate(_NARROW))
    text = separators.without_separators(text, apart)
    if not apart:
        text = latex.worked_out(text)
    text = english.in_figures(chinese.in_figures(text, lone, apart), lone)
    return [Decimal(f"-{figure}" if sign else figure) for sign, figure in _SIGNED.findall(text)]


def numbers_either_way(text: str) -> set[Decimal]:
    """All that the text can be read to hold. Without signs, since a hyphen may be a range, a date or a bullet."""
    return {each.copy_abs() for apart in (False, True) for each in numbers_in(text, Lone.ALL, apart=apart)}


def written(number: Decimal) -> str:
    return f"{number.normalize():f}"
