"""Numbers in figures: the marks that group their digits, and the mark before their decimals."""

import re
from decimal import Decimal

# 12, 12.5 or .5. The possessive `++` and `*+`, here and below, prevent slow backtracking.
FIGURE = r"(?:(?<!\d)\d++(?:\.\d++)?+|(?<![\dA-Za-z_.])\.\d++)"
CURRENCY = r"(?:(?:US|HK|NT|CN|[ACS])?[$¥€£₹₩]|USD|RMB|CNY|EUR|GBP|JPY|HKD|人民币)"

# How many characters before a text such as 42，399 are read to decide whether it is one number or two.
CONTEXT_CHARS = 24

_NO_BREAK = "[\u00a0\u2007\u2008\u2009\u200a\u202f]"
# Digits that are surely one number: 1,280, 1'280, or India's ₹1,23,456. Straight after a comma, 100,200 is left
# alone, as two cells of a table.
_GROUPED = re.compile(
    rf"(?<![\d,])(?<!\d\.)\d{{1,3}}(?:(?:,{_NO_BREAK}?|{_NO_BREAK}|['’])\d{{3}}(?!\d))+"
    r"|(?<=₹)\d\d?(?:,\d\d){1,8},\d{3}(?!\d)"
)
# The ends of a number that is not part of a name, a version, a time or a longer list.
_START = r"(?<![\dA-Za-z_])(?<![\dA-Za-z][.,])(?<!\d[:/'’])"
_END = r"(?!\d|[.,:/]\d|,[A-Za-z])"
# India's groups with no currency sign. Round numbers, as in 25,50,100, are a list.
_INDIAN = re.compile(rf"{_START}(?!\d\d?(?:,[1-9][05])+,[1-9]\d[05])[1-9]\d?(?:,\d\d){{1,8}},\d{{3}}(?!,?\d)")
# Groups before a decimal comma, as in 1.234,56 and 1 234,56.
_GROUPED_WITH_COMMA = re.compile(
    rf"{_START}[1-9]\d{{0,2}}(?:(?:\.\d{{3}})++|(?:(?:[ '’]|{_NO_BREAK})\d{{3}}){{1,8}}+(?!,\d{{3}})),\d++{_END}"
)
# 1.234.567, but not an IP address.
_GROUPED_BY_POINTS = re.compile(rf"{_START}(?![12]?\d?\d(?:\.[12]\d\d){{3}})[1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}}+{_END}")
# 12,5, 0,125 and 3,14159, but not the point (3,4) or the date May 5,2024.
_DECIMAL_COMMA = re.compile(
    rf"{_START}(?!(?<=[(\[])\d+,\d+[)\]])(?:\d++,\d\d?|0,\d++|\d,(?!(?:19|20)\d\d\b)\d{{4,}}+){_END}"
)
# Either 1234 or 1.234, except as a percentage, or in a currency whose countries all write a decimal point.
_EITHER_MARK = re.compile(
    rf"{_START}(?<![$¥￥£₹])(?<!\d )([1-9]\d{{0,2}})([.,])(\d{{3}}){_END}(?! ?[%元块万亿]|[eE][-+]?\d)"
)
_GROUPED_DECIMALS = re.compile(rf"(?<=\.)\d{{3}}(?:{_NO_BREAK}\d{{3}})*{_NO_BREAK}\d{{1,3}}(?!\d)")
# A Chinese comma or a space also separates list items and clauses, so the words around it decide.
_MAYBE_GROUPED = re.compile(r"(?<!\d)(?<!\d[.,，:/ -])[1-9]\d{0,2}([， ])\d{3}(?:\1\d{3})*+(?!\d|\1\d++(?! ?\w))")
# Those words: "respectively" or "phone" for a list, "total" or a currency for an amount, "is" or "about" for a value,
# and a Latin letter, a capitalised word, the ordinal 第 or a dialling code's plus for a name such as A4.
_BEFORE_LIST = re.compile(r"(?:分别|依次|各自?|编号|号码|电话|热线)[是为有：: ]*$")
_BEFORE_AMOUNT = re.compile(
    rf"(?:{CURRENCY}|共有?|[合总共]计|答案[是为：:]*|[总金]额[是为：:]*|等于|=|\b(?:[Aa]nswer|[Tt]otal)(?::| is))[ -]*$"
)
_BEFORE_VALUE = re.compile(r"(?:[是为约达：:]|\b(?:is|are|was|costs?|[Aa]bout))[ -]*$")
_BEFORE_NAME = re.compile(r"(?:[A-Za-z]|[A-Z][a-z]* |第 ?|\+)$")
_AFTER_AMOUNT = re.compile(
    rf"\.\d| ?(?:[元圆块万亿人个件名次米吨]|[美欧日港]元|公[里斤]|{CURRENCY}|(?:dollar|euro|yuan)s?\b)"
)
_AFTER_MEASURE = re.compile(r" ?(?:[%°]|(?:[kcm]?[gml]|kWh|hours?|percent|[Ee]uros?|[mb]illion)\b)")


class Rewrites:
    """Pairs of a pattern and its replacement, to apply in order."""

    def __init__(self, *rules: tuple[str, str]) -> None:
        self._rules = [(re.compile(pattern), rewritten) for pattern, rewritten in rules]

    def apply(self, text: str) -> str:
        for pattern, rewritten in self._rules:
            text = pattern.sub(rewritten, text)
        return text


def with_other_marks(text: str) -> str:
    """Returns the text with each ambiguous mark read the less likely way: 1.234 as 1234, and 1,234 as 1.234."""
    return _EITHER_MARK.sub(lambda match: match.expand(r"\1\3" if match[2] == "." else r"\1.\3"), text)


def without_separators(text: str, apart: bool) -> str:
    """Returns the text with each number's groups of digits joined, and a point before its decimals."""
    text = _GROUPED_WITH_COMMA.sub(lambda match: re.sub(r"[^\d,]", "", match[0]).replace(",", "."), text)
    text = _INDIAN.sub(_digits, _GROUPED_BY_POINTS.sub(_digits, text))
    text = _DECIMAL_COMMA.sub(lambda match: match[0].replace(",", ".") if _is_decimal(match, apart) else match[0], text)
    text = _GROUPED_DECIMALS.sub(_digits, _GROUPED.sub(_digits, text))
    text = re.sub(_NO_BREAK, " ", text)
    return _MAYBE_GROUPED.sub(lambda match: _digits(match) if _is_one_number(match, apart) else match[0], text)


def _digits(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]


def _is_decimal(match: re.Match[str], apart: bool) -> bool:
    """Guesses whether a text such as "12,5" is one number. With `apart`, it is so only as an amount or a measure."""
    if re.search(r"^0,\d\d|,0\d", match[0]):
        return True
    if _BEFORE_LIST.search(_before(match)):
        return False
    is_amount = _BEFORE_AMOUNT.search(_before(match)) or _AFTER_AMOUNT.match(match.string, match.end())
    return not apart or bool(is_amount or _AFTER_MEASURE.match(match.string, match.end()))


def _is_one_number(match: re.Match[str], apart: bool) -> bool:
    """Guesses from the surrounding words whether digit groups such as "42 399" or "42，399" are one number.

    The clues are tried from the strongest to the weakest.
    """
    first, *groups = match[0].split(match[1])
    before = _before(match)
    if _BEFORE_LIST.search(before):
        return False
    # A separate number would not start with 0.
    if _BEFORE_AMOUNT.search(before) or any(group.startswith("0") for group in groups):
        return True
    if len(first) < 3 and len(groups) > 1 and not before.endswith("+"):
        return True
    # Round hundreds, such as "100 200 300", are a list.
    if apart or (len(first) == 3 and all(group.endswith("00") for group in (first, *groups))):
        return False
    if _BEFORE_VALUE.search(before):
        return True
    if _BEFORE_NAME.search(before):
        return False
    if _AFTER_AMOUNT.match(match.string, match.end()):
        return True
    # After a space, the last group may start a compound: "5 100-metre runs".
    starts_compound = re.match("[A-Za-z-]", match.string[match.end() : match.end() + 1])
    return len(first) < 3 and (match[1] == "，" or not starts_compound)


def replacement(number: Decimal, match: re.Match[str]) -> str:
    """Returns the number as the text to put in place of a match.

    A space is added only where the figure would run into neighbouring digits, so a minus sign stays attached.
    """
    before = match.string[max(0, match.start() - 1) : match.start()]
    after = match.string[match.end() : match.end() + 2]
    left_gap = " " if re.search(r"[\d.零一二三四五六七八九十百千万亿]$", before) else ""
    right_gap = " " if re.match(r"\.?\d", after) else ""
    return f"{left_gap}{number:f}{right_gap}"
