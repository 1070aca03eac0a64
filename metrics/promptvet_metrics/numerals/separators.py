"""Takes the thousands separators out of figures."""

import re

from promptvet_metrics.numerals.figures import CURRENCY

CONTEXT_CHARS = 24

_WIDE_COMMA = re.compile(r"(?<=[０-９])，(?=[０-９]{3})")
_NO_BREAK = "[\u00a0\u2007\u2008\u2009\u200a\u202f]"
# After a comma, 100,200 is two cells of a table.
_GROUPED = re.compile(
    rf"(?<![\d,])(?<!\d\.)\d{{1,3}}(?:(?:,{_NO_BREAK}?|{_NO_BREAK}|['’])\d{{3}}(?!\d))+"
    r"|(?<=₹)\d\d?(?:,\d\d){1,8},\d{3}(?!\d)"
)
_GROUPED_DECIMALS = re.compile(rf"(?<=\.)\d{{3}}(?:{_NO_BREAK}\d{{3}})*{_NO_BREAK}\d{{1,3}}(?!\d)")
# A Chinese comma or a space also parts a list or two clauses, so the words round it decide.
_MAYBE_GROUPED = re.compile(r"(?<!\d)(?<!\d[.,，:/ -])[1-9]\d{0,2}([， ])\d{3}(?:\1\d{3})*+(?!\d|\1\d++(?! ?\w))")
_BEFORE_LIST = re.compile(r"(?:分别|依次|各自?|编号|号码|电话|热线)[是为有：: ]*$")
_BEFORE_AMOUNT = re.compile(
    rf"(?:{CURRENCY}|共有?|[合总共]计|答案[是为：:]*|[总金]额[是为：:]*|等于|=|\b(?:[Aa]nswer|[Tt]otal)(?::| is))[ -]*$"
)
_BEFORE_VALUE = re.compile(r"(?:[是为约达：:]|\b(?:is|are|was|costs?|about))[ -]*$")
_BEFORE_NAME = re.compile(r"[A-Za-z] ?$|第 ?$")
_AFTER_AMOUNT = re.compile(
    rf"\.\d| ?(?:[元圆块万亿人个件名次米吨]|[美欧日港]元|公[里斤]|{CURRENCY}|(?:dollar|euro|yuan)s?\b)"
)


def with_narrow_commas(text: str) -> str:
    """Among full-width digits, a full-width comma is no pause."""
    return _WIDE_COMMA.sub(",", text)


def without_separators(text: str, apart: bool) -> str:
    text = _GROUPED_DECIMALS.sub(_digits, _GROUPED.sub(_digits, text))
    text = re.sub(_NO_BREAK, " ", text)
    return _MAYBE_GROUPED.sub(lambda found: _digits(found) if _is_one_number(found, apart) else found[0], text)


def _digits(found: re.Match[str]) -> str:
    return re.sub(r"\D", "", found[0])


def _is_one_number(found: re.Match[str], apart: bool) -> bool:
    first, *groups = found[0].split(found[1])
    before = found.string[max(0, found.start() - CONTEXT_CHARS) : found.start()]
    if _BEFORE_LIST.search(before):
        return False
    if _BEFORE_AMOUNT.search(before) or any(each.startswith("0") for each in groups):
        return True
    if apart or (len(first) == 3 and all(each.endswith("00") for each in (first, *groups))):
        return False
    if _BEFORE_VALUE.search(before):
        return True
    if _BEFORE_NAME.search(before):
        return False
    is_alone = found.string.strip(" \n.。") == found[0] if len(found.string) < 2 * CONTEXT_CHARS else False
    return bool(_AFTER_AMOUNT.match(found.string, found.end())) or (len(first) < 3 and (found[1] == "，" or is_alone))
