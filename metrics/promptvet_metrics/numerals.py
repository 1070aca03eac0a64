"""Finds the numbers in a text, however they are written: 1,280.00, \\frac{3}{4}, 1.2万, 三百二十八, forty-two."""

import re
from decimal import Decimal
from enum import IntEnum

FIGURE = r"(?:(?<!\d)\d++(?:\.\d++)?+|(?<![\dA-Za-z_.])\.\d++)"
CURRENCY = r"(?:(?:US|HK|NT|CN|[ACS])?[$¥€£₹₩]|USD|RMB|CNY|EUR|GBP|JPY|HKD|人民币)"


def in_place(number: Decimal, found: re.Match[str]) -> str:
    """The figure that replaces a match. It touches a sign before it, and never a neighbour's digits."""
    before, after = found.string[max(0, found.start() - 1) : found.start()], found.string[found.end() : found.end() + 2]
    left, right = re.search(r"[\d.零一二三四五六七八九十百千万亿]$", before), re.match(r"\.?\d", after)
    return f"{' ' if left else ''}{number:f}{' ' if right else ''}"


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


MOST_NESTING = 5
THIN_SPACE = "\u2009"

_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_BOX = re.compile(rf"\\(?:boxed|fbox) *{_BRACED}")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|mbox|emph|underline|num|SI|qty"
    r"|(?:text)?color *\{\w+\}) *\{([^{}]*)\}"
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LATEX_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![a-z])\{([,.-])\}", r"\1"),
        (r"\{，\}", ","),
        (r"\\!|\\(?:left|right|displaystyle)\b", ""),
        (r"(?<=\d)(,?) ?(?:\\[,;: ]|\\thinspace|\{\\,\}) ?(?=\d)", rf"\1{THIN_SPACE}"),
        (r"(?<=\d)~(?=0\d\d(?!\d))", THIN_SPACE),
        (r"(?<![\w)}\s,;:])(?<!\\)( ?)-(?:\\[,;: ])+(?=\d)", r"\1-"),
        (r"\\[,;: ]|\\q?quad\b|\\thinspace|\\[()\[\]]", " "),
        (r"\\([$%])", r"\1"),
        (r"\\(?:text)?(?:yen|dollar|euro|pounds|sterling)(?![a-z])(?:\{\})? ?", "$"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:times|cdot)(?![a-z])", "×"),
        (r"\\(?:approx|sim|[lg]eq?|to)(?![a-z])", "="),
    ]
]
_AFTER_STYLES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=[\d-]) {2,}", " "),
        # A unit's power and a variable's index are no amounts: cm^2, x_1.
        (r"(?<=[A-Za-z米])(?:\^(?:\{-?\d\}|-?\d(?!\d))|_\{\d+\})|(?<=\b[A-Za-z])_\d(?!\d)", " "),
        (r"(?<=[={(])( ?)- (?=[\d$\\])", r"\1-"),
        # The dollars that close a formula, between a figure and its scale.
        (r"(?<=\d)\$(?= ?(?:[万亿]|[mb]illion))", ""),
    ]
]
_EXPONENT = r"(?:\^ ?(?:[{(] ?([-+]?\d\d?) ?[})]|([-+]?\d\d?)(?!\.?\d))|(⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,2}))"
_POWER_OF_TEN = re.compile(rf"({FIGURE}) ?[×x*·] ?10{_EXPONENT}")
_POWER = re.compile(r"(?<![\d.])([1-9]\d{0,3})\^(?:\{(-?\d\d?)\}|(-?\d\d?)(?!\.?\d))")
_SCIENTIFIC = re.compile(r"(?<![\dA-Za-z_.])(?<![\dA-Za-z]-)\d(?:\.\d+)?[eE][-+]?\d\d?(?![\dA-Za-z_-])")
_ROOT = re.compile(rf"({FIGURE})?\\sqrt ?\{{({FIGURE})\}}")
_FRACTION = re.compile(rf"(?:(?<![\d.])(\d++) ?)?\\frac ?\{{ ?(-?{FIGURE}) ?\}} ?\{{ ?(-?{FIGURE}) ?\}}")


def last_box(text: str) -> str:
    """The last \\boxed{…}, which is how models mark their answer, or "" if there is none."""
    return ["", *(found[0] for found in _BOX.finditer(text))][-1]


def as_plain(text: str) -> str:
    """Without the commands that only style or space a number."""
    for pattern, replacement in _LATEX_RESPELLINGS:
        text = pattern.sub(replacement, text)
    for _ in range(MOST_NESTING):
        text = _STYLED.sub(r"\1", text)
    text = _BOX.sub(_unboxed, text)
    for pattern, replacement in _AFTER_STYLES:
        text = pattern.sub(replacement, text)
    return text


def _unboxed(found: re.Match[str]) -> str:
    """A box holds one answer, so a slash in it is a fraction, and a space or a Chinese comma groups digits."""
    inside = re.sub(r"^(-?)(\d+) ?/ ?(\d+)$", r"\1\\frac{\2}{\3}", found[1].strip())
    return "{" + re.sub(r"(?<=\d)[ ~，](?=\d{3}(?!\d))", THIN_SPACE, inside) + "}"


def worked_out(text: str) -> str:
    """With each power, root and fraction of plain figures as its value."""
    text = _POWER_OF_TEN.sub(lambda found: in_place(Decimal(found[1]).scaleb(_exponent(found)), found), text)
    text = _POWER.sub(lambda found: in_place(Decimal(found[1]) ** _exponent(found), found), text)
    text = _SCIENTIFIC.sub(lambda found: in_place(Decimal(found[0]), found), text)
    text = _ROOT.sub(lambda found: in_place(Decimal(found[1] or 1) * Decimal(found[2]).sqrt(), found), text)
    return _FRACTION.sub(_divided, text)


def _exponent(found: re.Match[str]) -> int:
    return int(next(filter(None, found.groups()[1:])).translate(_RAISED))


def _divided(found: re.Match[str]) -> str:
    whole, above, below = (Decimal(each or 0) for each in found.groups())
    return in_place(whole + above / below, found) if below else found[0]


_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"({FIGURE}) ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_WORD_AND_UNIT = re.compile(
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten)"
    r"(?=[ -](?:business |working )?(?:dollar|euro|pound|cent|yuan|percent|minute|hour|day|week|month|year)s?\b)",
    re.IGNORECASE,
)
_DOLLARS_AND_CENTS = re.compile(r"(?<![\d.])(\d+) (?:dollar|euro)s?,? (?:and )?(\d\d?) cents?")
_HELD_SCALE = re.compile(r"(?<= )_([mb]illion)")
_ENGLISH_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?i:\b(?:first|second)\b)", "…"),
        (r"(?<=\d)k\b", " thousand"),
        (r"([$¥€£][\d.]+) ?K\b", r"\1 thousand"),
        (r"([$¥€£][\d.]+)(?:m| ?M)\b", r"\1 million"),
        (r"([$¥€£][\d.]+) ?(?:B|bn)\b", r"\1 billion"),
        (r" and a half(?= [mb]illion)", " point five"),
        # Keeps the scale a word until the decimal before it is in figures.
        (r"(point(?: [a-z]{3,5}){1,3}) ([mb]illion)", r"\1 _\2"),
    ]
]


def english_in_figures(text: str, least_alone: int) -> str:
    """A word that stands alone, with no unit, stays a word if it is below `least_alone`."""
    # Imported late, since few experiments read numbers.
    from text_to_num import alpha2digit

    for pattern, replacement in _ENGLISH_RESPELLINGS:
        text = pattern.sub(replacement, text)
    pieces = _HELD_SCALE.split(_multiplied(text))
    pieces[::2] = [alpha2digit(each, "en", threshold=least_alone) for each in pieces[::2]]
    text = _WORD_AND_UNIT.sub(lambda found: alpha2digit(found[0], "en", threshold=0), "".join(pieces))
    return _DOLLARS_AND_CENTS.sub(lambda found: f"{found[1]}.{found[2]:0>2}", _multiplied(text))


def _multiplied(text: str) -> str:
    return _SCALED.sub(lambda found: in_place(Decimal(found[1]) * _SCALES[found[2].lower()], found), text)


_DIGITS = str.maketrans("零一二三四五六七八九", "0123456789")
_CHINESE_SCALES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
_COMMON_FORMS = str.maketrans(
    dict(
        zip(
            "〇壹两兩贰貳叁叄肆伍陆陸柒捌玖拾佰仟萬億點塊圓圆",
            "零一二二二二三三四五六六七八九十百千万亿点块元元",
            strict=True,
        )
    )
    | {"廿": "二十", "卅": "三十"}
)

_DIGIT = "[一二三四五六七八九]"
_ANY_DIGIT = "[零一二三四五六七八九]"
_NOT_AFTER_NUMERAL = r"(?<![\d零一二两三四五六七八九十百千万亿])"
_LOOK_ALIKES = re.compile(
    r"一五一十|一点一[点滴]|双十[一二]|十一(?=假|长假|黄金周)|零[件售食]|[大登][陆陸]|[陆陸][续續]|[队隊]伍|收拾"
    r"|(?:[唯统]一|(?:周|星期|礼拜)[一二三四五六])(?![百千万十])"
    rf"|{_NOT_AFTER_NUMERAL}(?:十分(?![钟鐘之])|万一(?![百千万十]))|(?<![十百千万零])一[起下定般些直样切旦致会共]"
    # After a figure or a scale, 两 is the weight.
    r"|(?<=[\d十])两(?![百千万亿])|百(?=分[比点位率制号])"
)
_CHINESE_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"[参參](?=[十百千万亿])|(?<=[十百千万零])[参參](?=[元角分])", "三"),
        (rf"(?<={_ANY_DIGIT})[○Ｏ]", "零"),
        (r"(?<!\d)(\d)\.(\d) ?折", r"\1\2折"),
        (rf"(?<![ 几数多余]){_NOT_AFTER_NUMERAL}([百千万][元块])|(?<=百分之)(百)", r"一\1\2"),
        (rf"(?<=[\d十百千]) ?[多余](?=[万亿])|(?:(?<=[\d十百千])|(?<={_DIGIT})) ?个(?=亿)", ""),
    ]
]
# 千 starts a unit in 5千米, 十五千米 and 五千克. It is a thousand in 两千米 and 一万二千克.
_KILO = re.compile(r"千(?=[米克瓦卡焦帕赫伏])")
_THOUSANDS = re.compile(rf"(?:(?:{_NOT_AFTER_NUMERAL}(?<!点){_DIGIT}(?=千米))|[万亿]零?[\d一二三四五六七八九])(?=千)")
# Models put spaces round figures: 1 亿 2000 万.
_SPACED = re.compile(r"(?<![\d.])\d++(?: [千万亿] \d{1,4}(?![\d.]| ?[年月日]))+")

_TIMES = rf"(?:{_DIGIT}|{FIGURE})"
_SECTION = (
    rf"(?=[\d.十]|{_DIGIT})(?:{_TIMES} ?千零?)?(?:{_TIMES} ?百零?)?(?:{_DIGIT}?十)?"
    rf"(?:{_DIGIT}|(?<!十){FIGURE})?(?<=[\d一二三四五六七八九十百千])"
)
_BELOW_YI = rf"{_SECTION}(?: ?万(?:零?{_SECTION})?)?"
_WHOLE = rf"{_BELOW_YI}(?: ?亿(?:零?{_BELOW_YI})?)?(?![百千万亿])"
_NUMERAL = re.compile(
    rf"(?:(?P<spelt>{_ANY_DIGIT}{{2,}}+)(?![十百千万亿])|(?P<whole>{_WHOLE}|零(?!下)))"
    rf"(?:(?<!\d)点(?P<decimals>{_ANY_DIGIT}++)(?![十分刻])(?P<scale>[百千]?万?亿?))?"
)
_ENDS_IN_SHORT_FORM = re.compile(r"([百千万亿])[1-9]$")
_UNIT = re.compile("元|块钱|块[二三四五六七八九]|美元|欧元|折|年|周|个月|小时|分钟|倍|分之|又.{1,8}分之")
# After 一 these are seldom amounts: 一块儿, 美好的一天.
_LESSER_UNIT = re.compile("[块毛角天日岁斤]|个工作日|公里|公斤|…[克米]")
_BEFORE_CHINESE_AMOUNT = ("分之", "负", "負", "零下")

_PER_HUNDRED = re.compile(r"(?<!\d)[百千万]分之 ?")
_CHINESE_FRACTION = re.compile(rf"(?<![\d.])(?:(\d++) ?又 ?)?(\d++) ?分之 ?({FIGURE})")
_CENT = r"[\d一二三四五六七八九]"
_PRICE = re.compile(
    rf"(?<![\d.])(\d++) ?[块元] ?(?:[零0]? ?({_CENT}) ?[毛角](?: ?({_CENT})(?: ?分|(?!\w)))?"
    rf"|[零0] ?({_CENT})(?: ?分|(?!\w))|({_CENT})(?! ?\w|[.,]\d))"
)


def chinese_in_figures(text: str, least_alone: int, apart: bool) -> str:
    """A digit that stands alone, with no unit, stays a word if it is below `least_alone`."""
    text = _LOOK_ALIKES.sub("…", text).translate(_COMMON_FORMS)
    for pattern, replacement in _CHINESE_RESPELLINGS:
        text = pattern.sub(replacement, text)
    text = _SPACED.sub(lambda found: found[0].replace(" ", ""), text)
    thousands = set() if apart else {found.end() for found in _THOUSANDS.finditer(text)}
    text = _KILO.sub(lambda found: "千" if found.start() in thousands else "…", text)
    text = _PER_HUNDRED.sub("", _NUMERAL.sub(lambda found: _figure(found, least_alone), text))
    if not apart:
        text = _CHINESE_FRACTION.sub(_chinese_divided, text)
    return _PRICE.sub(_price, text)


def _figure(found: re.Match[str], least_alone: int) -> str:
    if re.fullmatch(f"{FIGURE}?", found[0]) or not _counts(found, least_alone):
        return found[0]
    number = _value(_ENDS_IN_SHORT_FORM.sub(_in_full, (found["spelt"] or found["whole"]).translate(_DIGITS)))
    if found["decimals"]:
        number += Decimal(f"0.{found['decimals'].translate(_DIGITS)}")
        for each in found["scale"]:
            number *= _CHINESE_SCALES[each]
    return in_place(number, found)


def _in_full(found: re.Match[str]) -> str:
    """A last digit straight after a scale is of the next one down: 三百五 is 350, and 一万二 is 12000."""
    return found[0] + str(_CHINESE_SCALES[found[1]] // 10)[1:]


def _value(numeral: str) -> Decimal:
    """What is before the largest scale multiplies it, and what is after adds to it."""
    for scale, size in _CHINESE_SCALES.items():
        times, found, rest = numeral.partition(scale)
        if found:
            return (_value(times) or int(scale == "十")) * size + _value(rest)
    return Decimal(numeral.strip() or 0)


def _counts(found: re.Match[str], least_alone: int) -> bool:
    numeral, text = found[0], found.string
    # Two bare digits are a rough count or an idiom (两三, 一一), except in a discount.
    if found["spelt"] and len(numeral) == 2:
        return text.startswith("折", found.end())
    if len(numeral) > 1 or text.endswith(_BEFORE_CHINESE_AMOUNT, 0, found.start()) or _UNIT.match(text, found.end()):
        return True
    if numeral != "一" and _LESSER_UNIT.match(text, found.end()):
        return True
    return _value(numeral.translate(_DIGITS)) >= least_alone


def _chinese_divided(found: re.Match[str]) -> str:
    whole, below, above = (Decimal(each or 0) for each in found.groups())
    return in_place(whole + above / below, found) if below else found[0]


def _price(found: re.Match[str]) -> str:
    yuan, jiao, fen, only_fen, only_jiao = found.groups()
    return f"{yuan}.{jiao or only_jiao or 0}{fen or only_fen or ''} ".translate(_DIGITS)


# Finds the numbers in a text, however they are written: 1,280.00, \frac{3}{4}, 1.2万, 三百二十八, forty-two.
#
# Each step rewrites one kind of spelling in plain figures, and the last one reads those.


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
    text = as_plain(_EMPHASIS.sub("", with_narrow_commas(text)).translate(_NARROW))
    text = without_separators(text, apart)
    if not apart:
        text = worked_out(text)
    text = english_in_figures(chinese_in_figures(text, lone, apart), lone)
    return [Decimal(f"-{figure}" if sign else figure) for sign, figure in _SIGNED.findall(text)]


def numbers_either_way(text: str) -> set[Decimal]:
    """All that the text can be read to hold. Without signs, since a hyphen may be a range, a date or a bullet."""
    return {each.copy_abs() for apart in (False, True) for each in numbers_in(text, Lone.ALL, apart=apart)}


def written(number: Decimal) -> str:
    return f"{number.normalize():f}"
