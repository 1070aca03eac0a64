r"""Finds the numbers in English or Chinese text, however they are written, so that metrics can compare them by value.

    >>> [written(number) for number in numbers_in(r"$1,280.00, \frac{3}{4}, 1.2万, 三百二十八, forty-two")]
    ['1280', '0.75', '12000', '328', '42']

`numbers_in` is a pipeline. Each step rewrites one kind of notation as "figures", meaning plain digits with an optional
decimal point, and the last step reads the figures. A "scale" is a word that multiplies, such as "million" or 万. Words
that only look like numbers are replaced with "…", so that later steps skip them.

The patterns come first, grouped by notation, and then the functions, in the order of the pipeline.
"""

import re
from decimal import Decimal
from enum import IntEnum

# 12, 12.5 or .5. The possessive `++` and `*+`, here and below, prevent slow backtracking.
FIGURE = r"(?:(?<!\d)\d++(?:\.\d++)?+|(?<![\dA-Za-z_.])\.\d++)"
CURRENCY = r"(?:(?:US|HK|NT|CN|[ACS])?[$¥€£₹₩]|USD|RMB|CNY|EUR|GBP|JPY|HKD|人民币)"


# --- Separators between groups of digits ---

# How many characters before a text such as 42，399 are read to decide whether it is one number or two.
CONTEXT_CHARS = 24

_WIDE_COMMA = re.compile(r"(?<=[０-９])，(?=[０-９]{3})")
_NO_BREAK = "[\u00a0\u2007\u2008\u2009\u200a\u202f]"
# Digits that are surely one number: 1,280, 1'280, or India's ₹1,23,456. Straight after a comma, 100,200 is left
# alone, as two cells of a table.
_GROUPED = re.compile(
    rf"(?<![\d,])(?<!\d\.)\d{{1,3}}(?:(?:,{_NO_BREAK}?|{_NO_BREAK}|['’])\d{{3}}(?!\d))+"
    r"|(?<=₹)\d\d?(?:,\d\d){1,8},\d{3}(?!\d)"
)
_GROUPED_DECIMALS = re.compile(rf"(?<=\.)\d{{3}}(?:{_NO_BREAK}\d{{3}})*{_NO_BREAK}\d{{1,3}}(?!\d)")
# A Chinese comma or a space also separates list items and clauses, so the words around it decide.
_MAYBE_GROUPED = re.compile(r"(?<!\d)(?<!\d[.,，:/ -])[1-9]\d{0,2}([， ])\d{3}(?:\1\d{3})*+(?!\d|\1\d++(?! ?\w))")
# Those words: "respectively" or "phone" for a list, "total" or a currency for an amount, "is" or "about" for a value,
# and a Latin letter or the ordinal 第 for a name such as A4.
_BEFORE_LIST = re.compile(r"(?:分别|依次|各自?|编号|号码|电话|热线)[是为有：: ]*$")
_BEFORE_AMOUNT = re.compile(
    rf"(?:{CURRENCY}|共有?|[合总共]计|答案[是为：:]*|[总金]额[是为：:]*|等于|=|\b(?:[Aa]nswer|[Tt]otal)(?::| is))[ -]*$"
)
_BEFORE_VALUE = re.compile(r"(?:[是为约达：:]|\b(?:is|are|was|costs?|about))[ -]*$")
_BEFORE_NAME = re.compile(r"[A-Za-z] ?$|第 ?$")
_AFTER_AMOUNT = re.compile(
    rf"\.\d| ?(?:[元圆块万亿人个件名次米吨]|[美欧日港]元|公[里斤]|{CURRENCY}|(?:dollar|euro|yuan)s?\b)"
)


# --- LaTeX, powers, roots and fractions ---

MAX_NESTING = 5
THIN_SPACE = "\u2009"

# A group in braces, with up to two more levels of braces inside.
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_BOX = re.compile(rf"\\(?:boxed|fbox) *{_BRACED}")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|mbox|emph|underline|num|SI|qty"
    r"|(?:text)?color *\{\w+\}) *\{([^{}]*)\}"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LATEX_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Braces round a separator, as in 12{,}400, and commands that only affect layout.
        (r"(?<![a-z])\{([,.-])\}", r"\1"),
        (r"\{，\}", ","),
        (r"\\!|\\(?:left|right|displaystyle)\b", ""),
        # Spacing between digits groups them, as in 12\,400. After a minus it is dropped, and elsewhere it is a space.
        (r"(?<=\d)(,?) ?(?:\\[,;: ]|\\thinspace|\{\\,\}) ?(?=\d)", rf"\1{THIN_SPACE}"),
        (r"(?<=\d)~(?=0\d\d(?!\d))", THIN_SPACE),
        (r"(?<![\w)}\s,;:])(?<!\\)( ?)-(?:\\[,;: ])+(?=\d)", r"\1-"),
        (r"\\[,;: ]|\\q?quad\b|\\thinspace|\\[()\[\]]", " "),
        # Each symbol and operator is reduced to one spelling.
        (r"\\([$%])", r"\1"),
        (r"\\(?:text)?(?:yen|dollar|euro|pounds|sterling)(?![a-z])(?:\{\})? ?", "$"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:times|cdot)(?![a-z])", "×"),
        (r"\\(?:approx|sim|[lg]eq?|to)(?![a-z])", "="),
    ]
]
_REWRITES_AFTER_STYLES = [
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


# --- English number words ---

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"({FIGURE}) ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_WORD_AND_UNIT = re.compile(
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten)"
    r"(?=[ -](?:business |working )?(?:dollar|euro|pound|cent|yuan|percent|minute|hour|day|week|month|year)s?\b)",
    re.IGNORECASE,
)
_DOLLARS_AND_CENTS = re.compile(r"(?<![\d.])(\d+) (?:dollar|euro)s?,? (?:and )?(\d\d?) cents?")
# A scale that the last rewrite below has marked with "_", as in "one point five _million".
_HELD_SCALE = re.compile(r"(?<= )_([mb]illion)")
_ENGLISH_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # These ordinals are usually not numbers. The next rewrites expand 5k, $5M and $5bn.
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


# --- Chinese numerals ---

_DIGITS = str.maketrans("零一二三四五六七八九", "0123456789")
_CHINESE_SCALES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
# Traditional, financial and variant characters, as the everyday ones.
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
# Words and idioms that hold a numeral but are not numbers.
_LOOK_ALIKES = re.compile(
    r"一五一十|一点一[点滴]|双十[一二]|十一(?=假|长假|黄金周)|零[件售食]|[大登][陆陸]|[陆陸][续續]|[队隊]伍|收拾"
    r"|(?:[唯统]一|(?:周|星期|礼拜)[一二三四五六])(?![百千万十])"
    rf"|{_NOT_AFTER_NUMERAL}(?:十分(?![钟鐘之])|万一(?![百千万十]))|(?<![十百千万零])一[起下定般些直样切旦致会共]"
    # After a figure or a scale, 两 is the weight.
    r"|(?<=[\d十])两(?![百千万亿])|百(?=分[比点位率制号])"
)
_CHINESE_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # 参 and ○ as variants of the digits 三 and 零.
        (r"[参參](?=[十百千万亿])|(?<=[十百千万零])[参參](?=[元角分])", "三"),
        (rf"(?<={_ANY_DIGIT})[○Ｏ]", "零"),
        # The discount 8.5折 is also written 85折.
        (r"(?<!\d)(\d)\.(\d) ?折", r"\1\2折"),
        # An implied "one": 百元 is 一百元.
        (rf"(?<![ 几数多余]){_NOT_AFTER_NUMERAL}([百千万][元块])|(?<=百分之)(百)", r"一\1\2"),
        # Filler before a scale: 三十多万, 两个亿.
        (rf"(?<=[\d十百千]) ?[多余](?=[万亿])|(?:(?<=[\d十百千])|(?<={_DIGIT})) ?个(?=亿)", ""),
    ]
]
# 千 starts a unit in 5千米, 十五千米 and 五千克. It is a thousand in 两千米 and 一万二千克.
_KILO = re.compile(r"千(?=[米克瓦卡焦帕赫伏])")
_THOUSANDS = re.compile(rf"(?:(?:{_NOT_AFTER_NUMERAL}(?<!点){_DIGIT}(?=千米))|[万亿]零?[\d一二三四五六七八九])(?=千)")
# Models put spaces around figures: 1 亿 2000 万.
_SPACED = re.compile(r"(?<![\d.])\d++(?: [千万亿] \d{1,4}(?![\d.]| ?[年月日]))+")

_TIMES = rf"(?:{_DIGIT}|{FIGURE})"
# A number below 10,000. Larger ones are such sections, with 万 and 亿 between them.
_SECTION = (
    rf"(?=[\d.十]|{_DIGIT})(?:{_TIMES} ?千零?)?(?:{_TIMES} ?百零?)?(?:{_DIGIT}?十)?"
    rf"(?:{_DIGIT}|(?<!十){FIGURE})?(?<=[\d一二三四五六七八九十百千])"
)
# A number below 亿, which is 100 million.
_BELOW_YI = rf"{_SECTION}(?: ?万(?:零?{_SECTION})?)?"
_WHOLE = rf"{_BELOW_YI}(?: ?亿(?:零?{_BELOW_YI})?)?(?![百千万亿])"
# Either digit by digit, as in 二零二四, or with scales, as in 三百二十八.
_NUMERAL = re.compile(
    rf"(?:(?P<digits>{_ANY_DIGIT}{{2,}}+)(?![十百千万亿])|(?P<whole>{_WHOLE}|零(?!下)))"
    rf"(?:(?<!\d)点(?P<decimals>{_ANY_DIGIT}++)(?![十分刻])(?P<scale>[百千]?万?亿?))?"
)
_ENDS_IN_SHORT_FORM = re.compile(r"([百千万亿])[1-9]$")
# Units that make a lone numeral before them a number, as in 三年.
_UNIT = re.compile("元|块钱|块[二三四五六七八九]|美元|欧元|折|年|周|个月|小时|分钟|倍|分之|又.{1,8}分之")
# Units that do so for any numeral but 一, which is often idiomatic before them: 一块儿, 美好的一天.
_LESSER_UNIT = re.compile("[块毛角天日岁斤]|个工作日|公里|公斤|…[克米]")
_BEFORE_CHINESE_AMOUNT = ("分之", "负", "負", "零下")

# "Percent" and the like, which are dropped: 百分之五 is read as 5, just as 5% is.
_PER_HUNDRED = re.compile(r"(?<!\d)[百千万]分之 ?")
_CHINESE_FRACTION = re.compile(rf"(?<![\d.])(?:(\d++) ?又 ?)?(\d++) ?分之 ?({FIGURE})")
_CENT = r"[\d一二三四五六七八九]"
# Yuan, jiao and fen, as in 3块5 or 3元5角2分.
_PRICE = re.compile(
    rf"(?<![\d.])(\d++) ?[块元] ?(?:[零0]? ?({_CENT}) ?[毛角](?: ?({_CENT})(?: ?分|(?!\w)))?"
    rf"|[零0] ?({_CENT})(?: ?分|(?!\w))|({_CENT})(?! ?\w|[.,]\d))"
)


# --- Signs, and the final reading ---

_NARROW = str.maketrans("０１２３４５６７８９．％＄￥￡－−–﹣‐‑", "0123456789.%$¥£------")
# Straight after an amount, a hyphen makes a range: 3-5, 10%-20%, 3元-5元.
_MINUS = r"(?<![\dA-Za-z)%-])(?<!\d[元块天年月日号个岁度米℃])-"
# 负 also counts lost games, and ends words.
_MINUS_WORD = r"(?:(?<![\d胜正担抱欺辜])[负負]的?|零下|\b[Nn]egative|(?<!\d )\b[Mm]inus) ?"
_SIGNED = re.compile(rf"((?:{_MINUS}|{_MINUS_WORD})(?:{CURRENCY} ?)?)?({FIGURE})")
_EMPHASIS = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")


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
    text = _EMPHASIS.sub("", _with_narrow_commas(text)).translate(_NARROW)
    text = _without_latex(text)
    text = _without_separators(text, apart)
    if not apart:
        text = _evaluate_math(text)
    text = _chinese_in_figures(text, lone, apart)
    text = _english_in_figures(text, lone)
    return [Decimal(f"-{figure}" if sign else figure) for sign, figure in _SIGNED.findall(text)]


def numbers_either_way(text: str) -> set[Decimal]:
    """Returns the numbers from both readings of the text, with and without `apart`, and with all number words.

    Signs are dropped, since a hyphen may mark a range, a date or a bullet.
    """
    numbers = numbers_in(text, Lone.ALL) + numbers_in(text, Lone.ALL, apart=True)
    return {number.copy_abs() for number in numbers}


def last_box(text: str) -> str:
    """Returns the last \\boxed{…}, which is how models mark their answer, or "" if there is none."""
    boxes = [match[0] for match in _BOX.finditer(text)]
    return boxes[-1] if boxes else ""


def written(number: Decimal) -> str:
    """Returns a number in plain figures, with no exponent and no trailing zeros."""
    return f"{number.normalize():f}"


def _with_narrow_commas(text: str) -> str:
    """Returns the text with ASCII commas between full-width digits, where a comma is never punctuation."""
    return _WIDE_COMMA.sub(",", text)


def _without_latex(text: str) -> str:
    """Returns the text without the commands that only style or space a number."""
    for pattern, replacement in _LATEX_REWRITES:
        text = pattern.sub(replacement, text)
    for _ in range(MAX_NESTING):
        text = _STYLED.sub(r"\1", text)
    text = _BOX.sub(_unboxed, text)
    for pattern, replacement in _REWRITES_AFTER_STYLES:
        text = pattern.sub(replacement, text)
    return text


def _unboxed(match: re.Match[str]) -> str:
    """Returns a box's content. It is one answer, so a slash is a fraction, and a space or a comma groups digits."""
    inside = re.sub(r"^(-?)(\d+) ?/ ?(\d+)$", r"\1\\frac{\2}{\3}", match[1].strip())
    return "{" + re.sub(r"(?<=\d)[ ~，](?=\d{3}(?!\d))", THIN_SPACE, inside) + "}"


def _without_separators(text: str, apart: bool) -> str:
    """Returns the text with each number's groups of digits joined, as 1280 for 1,280."""
    text = _GROUPED_DECIMALS.sub(_digits, _GROUPED.sub(_digits, text))
    text = re.sub(_NO_BREAK, " ", text)
    return _MAYBE_GROUPED.sub(lambda match: _digits(match) if _is_one_number(match, apart) else match[0], text)


def _digits(match: re.Match[str]) -> str:
    return re.sub(r"\D", "", match[0])


def _is_one_number(match: re.Match[str], apart: bool) -> bool:
    """Guesses from the surrounding words whether digit groups such as "42 399" or "42，399" are one number.

    The clues are tried from the strongest to the weakest.
    """
    first, *groups = match[0].split(match[1])
    before = match.string[max(0, match.start() - CONTEXT_CHARS) : match.start()]
    if _BEFORE_LIST.search(before):
        return False
    # A separate number would not start with 0.
    if _BEFORE_AMOUNT.search(before) or any(group.startswith("0") for group in groups):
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
    is_alone = len(match.string) < 2 * CONTEXT_CHARS and match.string.strip(" \n.。") == match[0]
    return len(first) < 3 and (match[1] == "，" or is_alone)


def _evaluate_math(text: str) -> str:
    """Returns the text with each power, root and fraction of plain figures replaced by its value."""
    text = _POWER_OF_TEN.sub(lambda match: _replacement(Decimal(match[1]).scaleb(_exponent(match)), match), text)
    text = _POWER.sub(lambda match: _replacement(Decimal(match[1]) ** _exponent(match), match), text)
    text = _SCIENTIFIC.sub(lambda match: _replacement(Decimal(match[0]), match), text)
    text = _ROOT.sub(lambda match: _replacement(Decimal(match[1] or 1) * Decimal(match[2]).sqrt(), match), text)
    return _FRACTION.sub(_evaluate_fraction, text)


def _exponent(match: re.Match[str]) -> int:
    return int(next(filter(None, match.groups()[1:])).translate(_SUPERSCRIPTS))


def _evaluate_fraction(match: re.Match[str]) -> str:
    whole, numerator, denominator = (Decimal(group or 0) for group in match.groups())
    return _replacement(whole + numerator / denominator, match) if denominator else match[0]


def _chinese_in_figures(text: str, min_alone: int, apart: bool) -> str:
    """Returns the text with Chinese numerals as figures. A lone digit below `min_alone` stays a word."""
    text = _LOOK_ALIKES.sub("…", text).translate(_COMMON_FORMS)
    for pattern, replacement in _CHINESE_REWRITES:
        text = pattern.sub(replacement, text)
    text = _SPACED.sub(lambda match: match[0].replace(" ", ""), text)
    thousands = set() if apart else {match.end() for match in _THOUSANDS.finditer(text)}
    text = _KILO.sub(lambda match: "千" if match.start() in thousands else "…", text)
    text = _PER_HUNDRED.sub("", _NUMERAL.sub(lambda match: _numeral_as_figure(match, min_alone), text))
    if not apart:
        text = _CHINESE_FRACTION.sub(_evaluate_chinese_fraction, text)
    return _PRICE.sub(_price_as_figure, text)


def _numeral_as_figure(match: re.Match[str], min_alone: int) -> str:
    """Returns the figure for a match of `_NUMERAL`. A match that is a figure already, or part of a word, stays."""
    if re.fullmatch(f"{FIGURE}?", match[0]) or not _is_number(match, min_alone):
        return match[0]
    numeral = (match["digits"] or match["whole"]).translate(_DIGITS)
    number = _numeral_value(_ENDS_IN_SHORT_FORM.sub(_expand_short_form, numeral))
    if match["decimals"]:
        number += Decimal(f"0.{match['decimals'].translate(_DIGITS)}")
        for scale in match["scale"]:
            number *= _CHINESE_SCALES[scale]
    return _replacement(number, match)


def _expand_short_form(match: re.Match[str]) -> str:
    """Expands a last digit straight after a scale, which is of the next scale down: 三百五 is 350, 一万二 is 12000."""
    return match[0] + str(_CHINESE_SCALES[match[1]] // 10)[1:]


def _numeral_value(numeral: str) -> Decimal:
    """Returns the value of a numeral whose digits are ASCII already, such as 3百2十8.

    The part before the largest scale multiplies that scale, and the part after it is added.
    """
    for scale, size in _CHINESE_SCALES.items():
        times, has_scale, rest = numeral.partition(scale)
        if has_scale:
            # Only 十 implies a multiplier: 十五 is 15.
            implied = 1 if scale == "十" else 0
            return (_numeral_value(times) or implied) * size + _numeral_value(rest)
    return Decimal(numeral.strip() or 0)


def _is_number(match: re.Match[str], min_alone: int) -> bool:
    """Returns whether a Chinese numeral is meant as a number, and not as part of a word."""
    numeral = match[0]
    text = match.string
    # Two bare digits are a rough count or an idiom (两三, 一一), except in a discount.
    if match["digits"] and len(numeral) == 2:
        return text.startswith("折", match.end())
    if len(numeral) > 1 or text.endswith(_BEFORE_CHINESE_AMOUNT, 0, match.start()) or _UNIT.match(text, match.end()):
        return True
    if numeral != "一" and _LESSER_UNIT.match(text, match.end()):
        return True
    return _numeral_value(numeral.translate(_DIGITS)) >= min_alone


def _evaluate_chinese_fraction(match: re.Match[str]) -> str:
    whole, denominator, numerator = (Decimal(group or 0) for group in match.groups())
    return _replacement(whole + numerator / denominator, match) if denominator else match[0]


def _price_as_figure(match: re.Match[str]) -> str:
    yuan, jiao, fen, only_fen, only_jiao = match.groups()
    return f"{yuan}.{jiao or only_jiao or 0}{fen or only_fen or ''} ".translate(_DIGITS)


def _english_in_figures(text: str, min_alone: int) -> str:
    """Returns the text with English number words as figures. A lone one below `min_alone` stays a word."""
    # Imported late, since few experiments read numbers.
    from text_to_num import alpha2digit

    for pattern, replacement in _ENGLISH_REWRITES:
        text = pattern.sub(replacement, text)
    # The odd pieces are the marked scales. They skip `alpha2digit`, and are applied once the decimal is in figures.
    pieces = _HELD_SCALE.split(_apply_scales(text))
    pieces[::2] = [alpha2digit(piece, "en", threshold=min_alone) for piece in pieces[::2]]
    text = _WORD_AND_UNIT.sub(lambda match: alpha2digit(match[0], "en", threshold=0), "".join(pieces))
    return _DOLLARS_AND_CENTS.sub(lambda match: f"{match[1]}.{match[2]:0>2}", _apply_scales(text))


def _apply_scales(text: str) -> str:
    """Multiplies each figure by the English scale after it: "2 million" becomes "2000000"."""
    return _SCALED.sub(lambda match: _replacement(Decimal(match[1]) * _SCALES[match[2].lower()], match), text)


def _replacement(number: Decimal, match: re.Match[str]) -> str:
    """Returns the number as the text to put in place of a match.

    A space is added only where the figure would run into neighbouring digits, so a minus sign stays attached.
    """
    before = match.string[max(0, match.start() - 1) : match.start()]
    after = match.string[match.end() : match.end() + 2]
    left_gap = " " if re.search(r"[\d.零一二三四五六七八九十百千万亿]$", before) else ""
    right_gap = " " if re.match(r"\.?\d", after) else ""
    return f"{left_gap}{number:f}{right_gap}"
