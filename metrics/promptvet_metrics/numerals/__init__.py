r"""Finds the numbers in English or Chinese text, however they are written, so that metrics can compare them by value.

    >>> [written(number) for number in numbers_in(r"$1,280.00, \frac{3}{4}, 1.2万, 三百二十八, forty-two")]
    ['1280', '0.75', '12000', '328', '42']

`numbers_in` is a pipeline. Each step, from one of this package's modules, rewrites one kind of notation as "figures",
meaning plain digits with an optional decimal point, and the last step reads the figures. Words that only look like
numbers are replaced with "…", so that later steps skip them.

Some text can be read in two ways. `numbers_in` gives the likelier one, and the functions after it allow for both.
"""

import math
import re
from collections.abc import Collection
from decimal import Decimal
from enum import IntEnum

from promptvet_metrics.numerals.chinese import chinese_in_figures
from promptvet_metrics.numerals.english import english_in_figures
from promptvet_metrics.numerals.figures import CURRENCY, FIGURE, with_other_marks, without_separators
from promptvet_metrics.numerals.formulas import SLASHED, evaluate_math, without_latex

# Between full-width digits, a comma is never punctuation.
_WIDE_COMMA = re.compile(r"(?<=[０-９])，(?=[０-９]{3})")
_NARROW = str.maketrans("０１２３４５６７８９．％＄￥￡／−－–﹣‐‑", "0123456789.%$¥£/------")
# Straight after an amount, a hyphen makes a range: 3-5, 10%-20%, 3元-5元.
_MINUS = r"(?<![\dA-Za-z)%-])(?<!\d[元块天年月日号个岁度米℃])-"
# 负 also counts lost games, and ends words.
_MINUS_WORD = r"(?:(?<![\d胜正担抱欺辜])[负負]的?|零下|\b[Nn]egative|(?<!\d )\b[Mm]inus) ?"
_SIGNED = re.compile(rf"((?:{_MINUS}|{_MINUS_WORD})(?:{CURRENCY} ?)?)?({FIGURE})")
_EMPHASIS = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")

_BEFORE_DATE = re.compile(
    r"(?:\b(?:on|by|due|until|from|before|after|dated?)|日期|截止|[于至到])[ :：]*$", re.IGNORECASE
)
# A number as a day, a rating or a step: "the 4th", 4号, "4 stars", "step 1".
_POSITION = re.compile(
    r"(?:\b(?:step|page|part|rated|rating|scored?)(?: is| of|:)? |第 ?|[评得]分[是为：:]?)\w+"
    r"|(?:\b[a-z]{3,5}|\d{1,2}|[一二两三四五六七八九十])"
    r"(?:(?:st|nd|rd|th)\b|[ -]?(?:stars?\b|points?\b|[号日星]|颗星|分(?![钟之])))",
    re.IGNORECASE,
)
_FRACTION_WORD = re.compile("半|half|quarter", re.IGNORECASE)
# How many of a smaller unit each unit holds.
_UNIT_SIZES = {
    "小时|钟头|分钟|hour|minute": (60,),
    "天|day": (24,),
    "月|month": (30,),
    "年|year": (12, 360),
    "斤": (500,),
    "米|met(?:er|re)": (100,),
    "公[斤里]|[吨升]|kilo|lit(?:er|re)": (1000,),
}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_MONTH = re.compile(rf"\b({'|'.join(_MONTHS)})(?:r?uary|ch|il|[ey]|ust|t|t?ember|ober)?\b")


class Lone(IntEnum):
    """Which number words up to ten count when they have no unit, since words such as "one" are often not numbers.

    Each member's value is the smallest such word that counts.
    """

    ALL = 0
    ABOVE_ONE = 2
    NONE = 11


def numbers_in(text: str, lone: Lone = Lone.NONE, *, apart: bool = False) -> list[Decimal]:
    """Returns the numbers in a text, in order.

    `lone` says which small number words count. With `apart`, text that could be one number or several is read as
    several:

        >>> numbers_in("2^3"), numbers_in("2^3", apart=True)
        ([Decimal('8')], [Decimal('2'), Decimal('3')])
    """
    text = _EMPHASIS.sub("", _WIDE_COMMA.sub(",", text)).translate(_NARROW)
    text = without_latex(text)
    text = without_separators(text, apart)
    text = evaluate_math(text, apart)
    text = chinese_in_figures(text, lone, apart)
    text = english_in_figures(text, lone, apart)
    return [Decimal(f"-{figure}" if sign else figure) for sign, figure in _SIGNED.findall(text)]


def readings_in(text: str, lone: Lone = Lone.NONE, *, apart: bool = False) -> list[list[Decimal]]:
    """Returns the values that each of the `numbers_in` a text may have, the likeliest first.

    >>> readings_in("1.234 or 1.234,5")
    [[Decimal('1.234'), Decimal('1234')], [Decimal('1234.5')]]
    """
    numbers = numbers_in(text, lone, apart=apart)
    other_text = with_other_marks(text)
    others = numbers if other_text == text else numbers_in(other_text, lone, apart=apart)
    if len(others) != len(numbers):
        others = numbers
    return [list(dict.fromkeys(pair)) for pair in zip(numbers, others, strict=True)]


def numbers_either_way(
    text: str, quoted: Collection[Decimal] = (), positions: Collection[Decimal] = ()
) -> set[Decimal]:
    """Returns the numbers from every reading of the text, with all number words.

    Signs are dropped, since a hyphen may mark a range, a date or a bullet. 3/4 may be a date or a score, but a lone 4
    is a fragment of it. So its 3 and 4 count only after a word such as "due", if both are among `quoted`, or if
    either is among `positions`.
    """

    def without_fragments(match: re.Match[str]) -> str:
        above, below = int(match["above"]), int(match["below"])
        # 5/2, the sizes 4/8 and the date 7/15 are no everyday fractions, and may be two numbers.
        is_pair = above >= below or below > 10 or math.gcd(above, below) > 1
        is_date = _BEFORE_DATE.search(text, max(0, match.start() - 12), match.start())
        is_quoted = (above in quoted and below in quoted) or above in positions or below in positions
        return match[0] if is_pair or is_date or is_quoted else "…"

    # The time 三点半 is also written 3:30.
    separate = SLASHED.sub(without_fragments, text).replace("点半", "点30分")
    readings = readings_in(text, Lone.ALL) + readings_in(separate, Lone.ALL, apart=True)
    return {number.copy_abs() for values in readings for number in values}


def numbers_quoted(text: str) -> set[Decimal]:
    """Returns the separate numbers in a text, with that of each month that it names: 3 and 4 for "March 4"."""
    months = {Decimal(_MONTHS.index(month) + 1) for month in _MONTH.findall(text)}
    return months | {number.copy_abs() for number in numbers_in(text, Lone.ALL, apart=True)}


def positions_in(text: str) -> set[Decimal]:
    """Returns the numbers that a text gives as a day, a rating or a step, which may be one side of a slash."""
    return set(numbers_in("; ".join(_POSITION.findall(text)), Lone.ALL, apart=True))


def in_smaller_units(number: Decimal, sentence: str) -> list[Decimal]:
    """Returns what a fraction in words comes to in smaller units than those of its sentence.

    >>> in_smaller_units(Decimal("0.5"), "It takes half an hour.")
    [Decimal('30.0')]
    """
    if number == int(number) or number * 4 != int(number * 4) or not _FRACTION_WORD.search(sentence):
        return []
    return [number * size for unit, sizes in _UNIT_SIZES.items() if re.search(unit, sentence.lower()) for size in sizes]


def written(number: Decimal) -> str:
    """Returns a number in plain figures, with no exponent and no trailing zeros."""
    return f"{number.normalize():f}"
